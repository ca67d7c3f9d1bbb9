"""When polls count as waiting. The recorder is real; the handle stands in for a Work."""

import os
import threading
import time

import pytest

from rankwatch.client.integrations.pytorch import polled_handles
from rankwatch.client.integrations.pytorch.polled_handles import PolledHandles
from rankwatch.client.recorder.call_sites import CodeMap
from rankwatch.client.recorder.operation import Call
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.recorder.ring_writer import RingWriter
from rankwatch.protocol.metadata import Group
from rankwatch.protocol.ring import Layout
from rankwatch.protocol.vocabulary import DeviceFlag, Flag, Op, State
from tests.support.server import wait_until


class PollingRank:
    def __init__(self, folder):
        code_map = CodeMap(__file__, [], os.path.dirname(os.__file__))
        self.recorder = Recorder(0, RingWriter(str(folder), Layout(), {}), code_map)
        self.group = self.recorder.add_group(Group(1, "0", "0-1"), [0, 1])
        self.receive = self.recorder.begin(self.group, Call(op=Op.RECV, peer=1), 0)
        self.recorder.set_flags(self.receive, Flag.HANDLE, Flag.WAITING)
        self.handles = PolledHandles(self.recorder, self)

    def operations_of(self, work):
        return [self.receive]

    def mark_polled(self, operations, flag):
        return self.recorder.mark_polled(operations[0], flag)

    def poll(self, between):
        """Polls with this between, and returns the flag that the receive then has."""
        for _ in range(4):
            between(self)
            self.handles.note_poll(self, is_work=True, is_done=False)
        return self.flag()

    def flag(self):
        self.handles.review()
        return self.receive.device_flags


def sleep(rank):
    time.sleep(0.02)


def compute(rank):
    until_s = time.thread_time() + 0.02
    while time.thread_time() < until_s:
        pass


def communicate(rank):
    rank.recorder.finish(rank.recorder.begin(rank.group, Call(), 0), State.COMPLETED)


def step(rank):
    rank.recorder.marks.step()


@pytest.fixture
def rank(tmp_path, monkeypatch):
    monkeypatch.setattr(polled_handles, "_REVIEW_PERIOD_NS", 0)
    return PollingRank(tmp_path)


@pytest.mark.parametrize("work", [compute, communicate, step])
def test_a_rank_waits_only_while_it_does_nothing_else_between_its_polls(rank, work):
    assert (rank.poll(work), rank.receive.blocked_ns) == (DeviceFlag.CHECKED, 0)
    assert rank.poll(sleep) == DeviceFlag.POLLED
    since_ns = rank.receive.blocked_ns
    assert rank.poll(sleep) == DeviceFlag.POLLED
    assert rank.receive.blocked_ns == since_ns > 0
    assert (rank.poll(work), rank.receive.blocked_ns) == (DeviceFlag.CHECKED, 0)


def test_a_rank_that_has_left_its_loop_waits_no_longer(rank):
    assert rank.poll(sleep) == DeviceFlag.POLLED
    wait_until(lambda: rank.flag() == 0)
    assert rank.receive.blocked_ns == 0


def test_another_thread_holds_the_rank_up_only_if_the_main_one_waits_for_threads(rank):
    flags, is_joined = [], threading.Event()

    def listen():
        flags.append(rank.poll(sleep))
        is_joined.set()
        wait_until(lambda: rank.poll(sleep) == DeviceFlag.POLLED, 10)
        flags.append(rank.receive.device_flags)

    listener = threading.Thread(target=listen)
    listener.start()
    is_joined.wait()
    listener.join()
    assert flags == [DeviceFlag.CHECKED, DeviceFlag.POLLED]
