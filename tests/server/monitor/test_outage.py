from types import SimpleNamespace

import pytest

from rankwatch.server.monitor import outage
from rankwatch.server.monitor.outage import OutageDetector
from tests.support.batches import Host


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=100.0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(outage, "time", clock)
    return clock


def test_a_pause_is_noticed_whichever_thread_wakes_first(clock):
    outages = OutageDetector()
    outages.beat()
    clock.now_s += 0.5
    assert not outages.was_interrupted()
    clock.now_s += 5
    assert outages.was_interrupted()
    outages.beat()
    assert [outages.was_interrupted() for _ in range(2)] == [True, False]


def test_a_slow_batch_excuses_its_own_stream_while_it_waits_and_once_after(clock):
    outages, host = OutageDetector(), Host()
    delayed = {"vision": {host.origin.stream}}
    with outages.storing("vision", lambda: host.origin):
        assert outages.take_delayed_streams() == {}
        clock.now_s += 5
        assert outages.take_delayed_streams() == delayed
    assert [outages.take_delayed_streams() for _ in range(2)] == [delayed, {}]
    assert not outages.was_interrupted()
