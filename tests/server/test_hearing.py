from types import SimpleNamespace

import pytest

from rankwatch.server import hearing as module
from rankwatch.server.hearing import Hearing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=100.0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_pause_is_noticed_whichever_thread_wakes_first(clock):
    hearing = Hearing()
    hearing.beat()
    clock.now_s += 0.5
    assert not hearing.was_interrupted()
    clock.now_s += 5
    assert hearing.was_interrupted()
    hearing.beat()
    assert [hearing.was_interrupted() for _ in range(2)] == [True, False]


def test_a_slow_batch_counts_while_it_waits_and_once_after(clock):
    hearing = Hearing()
    with hearing.storing():
        assert not hearing.was_interrupted()
        clock.now_s += 5
        assert hearing.was_interrupted()
    assert [hearing.was_interrupted() for _ in range(2)] == [True, False]
