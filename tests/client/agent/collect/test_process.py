"""What the agent learns of a process from outside."""

import os
import select
import signal
import subprocess
import sys

import psutil
import pytest

from rankwatch.client.agent.collect.device import DeviceReading
from rankwatch.client.agent.collect.process import WatchedProcess, monotonic_us
from rankwatch.protocol.vocabulary import Activity
from tests.support.server import wait_until

WRITER = """
import os, sys, threading

def write():
    with open(os.devnull, "wb", buffering=0) as file:
        file.write(bytes(1_000_000))
        while sys.argv[1] == "lasting":
            file.write(bytes(1_000_000))

print(flush=True)
input()
write() if sys.argv[1] == "main" else threading.Thread(target=write).start()
print(flush=True)
input()
"""


def test_an_exit_is_followed_on_a_python_built_without_pidfd_open(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        watched = WatchedProcess(child.pid, monotonic_us())
        assert not select.select([watched.exit_descriptor], [], [], 0)[0]
        child.kill()
        assert select.select([watched.exit_descriptor], [], [], 60)[0]
        assert watched.check_exit()
        assert watched.wait_status == 9


def test_the_first_sample_after_a_stopped_process_is_resumed_shows_it():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        watched, process = WatchedProcess(child.pid, monotonic_us()), psutil.Process(child.pid)
        for number, is_stopped in ((signal.SIGSTOP, True), (signal.SIGCONT, False)):
            child.send_signal(number)
            wait_until(lambda is_stopped=is_stopped: (process.status() == "stopped") == is_stopped)
            watched.sample(DeviceReading(), holds_gil=False, disturbed=False)
            assert (watched.activity == Activity.STOPPED) == is_stopped


@pytest.mark.parametrize(
    ("writer", "is_work"), [("main", True), ("lasting", True), ("dump", False)]
)
def test_a_short_burst_on_another_thread_of_a_sleeping_rank_is_no_work(writer, is_work):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", WRITER, writer], **pipes) as child:
        try:
            child.stdout.readline()
            watched = WatchedProcess(child.pid, monotonic_us())

            def sampled():
                watched.sample(DeviceReading(), holds_gil=False, disturbed=False)
                return watched

            wait_until(lambda: sampled().activity == Activity.ASLEEP)
            child.stdin.write(b"\n")
            child.stdout.readline()
            until_us = monotonic_us() + (60 if is_work else 1.5) * 1e6
            wait_until(lambda: sampled().worked_us or monotonic_us() > until_us)
            assert bool(watched.worked_us) == is_work
        finally:
            child.kill()
