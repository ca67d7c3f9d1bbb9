"""Starts a process of ours that a job neither waits for nor takes down with it."""

import os
import subprocess
from collections.abc import Mapping, Sequence

import rankwatch


def python_command(python: str, entry: str) -> list[str]:
    """Calls `module:function`, also in a Python that does not have rankwatch installed."""
    module, _, function = entry.partition(":")
    home = os.path.dirname(os.path.dirname(os.path.abspath(rankwatch.__file__)))
    # Appended, so that the folder we came from cannot shadow that Python's own packages.
    program = f"import sys; sys.path.append({home!r}); from {module} import {function}"
    return [python, "-c", f"{program}; {function}()"]


def start_detached(
    python: str, entry: str, arguments: Sequence[str], environ: Mapping[str, str], lock: int
) -> None:
    """The process inherits `lock`, and is not itself watched."""
    # Through a shell's `&` and in a session of its own, it is nobody's child, holds none of the
    # job's pipes, and outlives a launcher that kills the rank's process group.
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *python_command(python, entry), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={name: text for name, text in environ.items() if name != "RANKWATCH_HOME"},
        pass_fds=[lock],
        start_new_session=True,
        check=False,
    )
