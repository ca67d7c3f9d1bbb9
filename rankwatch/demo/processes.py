"""Finds the agents that a zoo job started. They detach, so they are nobody's children."""

import contextlib
import os
from pathlib import Path


def agents_under(folder: Path) -> list[int]:
    """The pids of the agents whose ring folder is `folder`, or lies inside it."""
    pids = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = os.fsdecode((entry / "cmdline").read_bytes()).rstrip("\0").split("\0")
            if words[-2:-1] == ["rankwatch-agent"] and Path(words[-1]).is_relative_to(folder):
                pids.append(int(entry.name))
    return pids
