"""A pipe on which an agent tells `rankwatch run` which attempt its job is, and how delivery ended.

The agent opens it through /proc, so it needs no disk, and no file is left if the command is killed.
"""

import contextlib
import json
import os
import threading
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class AgentStatus:
    attempt: int = 0  # as the server numbers them; 0 until it has answered
    has_rank_0: bool = False
    is_over: bool = False  # every rank has ended
    is_final: bool = False  # and waiting for the agent will bring nothing more
    messages: list[str] = field(default_factory=list)
    kill: str = ""  # what to tell the user, if the agent has killed the latest ranks
    verdict: str = ""  # of that attempt, if the server's last answer had one


class StatusListener:
    def __init__(self) -> None:
        # Our own writing end stays open, so that reading never meets the end of the file.
        self._descriptor, _ = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.address = f"{path} pipe:[{os.fstat(self._descriptor).st_ino}]"
        self._latest: AgentStatus | None = None
        self._lock = threading.Lock()
        self._kills: list[str] = []

    def latest(self) -> AgentStatus | None:
        with self._lock, contextlib.suppress(BlockingIOError, TypeError, ValueError):
            for line in os.read(self._descriptor, 1 << 16).splitlines():
                earlier, self._latest = self._latest, AgentStatus(**json.loads(line))
                if self._latest.kill and not (earlier and earlier.kill):
                    self._kills.append(self._latest.kill)
        return self._latest

    def take_kills(self) -> list[str]:
        """Each kill's message once, even if the next attempt has begun since."""
        self.latest()
        with self._lock:
            kills, self._kills = self._kills, []
        return kills


def send(address: str, report: AgentStatus) -> None:
    path, _, pipe = address.partition(" ")
    with contextlib.suppress(OSError, ValueError):
        if os.readlink(path) == pipe:  # on another host, or later, that path is someone else's
            with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as line:
                line.write(json.dumps(asdict(report)).encode() + b"\n")
