"""What the agent learns of a process from outside."""

import os
import select
import subprocess

from rankwatch.client.agent.processes import WatchedProcess, monotonic_us


def test_an_exit_is_followed_on_a_python_built_without_pidfd_open(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        watched = WatchedProcess(child.pid, monotonic_us())
        assert not select.select([watched.exit_descriptor], [], [], 0)[0]
        child.kill()
        assert select.select([watched.exit_descriptor], [], [], 60)[0]
        assert watched.check_exit()
        assert watched.wait_status == 9
