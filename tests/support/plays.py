"""Many small jobs from one set of imports: each play is a function that every rank runs.

A module ends with `perform(globals())`, and `Plays` runs it. Each play is a job of its own. A rank
leaves what its function returned or raised in a file, and then ends as a script does.
"""

import atexit
import gc
import json
import os
import sys
import time
from pathlib import Path

import rankwatch
from tests.support.ports import free_port


def perform(functions):
    """Arguments: a server's URL or "-", a prefix for the jobs' names, and NAME:RANKS for each."""
    server, prefix, *plays = sys.argv[1:]
    gc.freeze()
    children = {}
    for play in plays:
        port = free_port()
        name, _, size = play.partition(":")
        for rank in range(int(size)):
            if (pid := os.fork()) == 0:
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=size)
                os.environ.update(RANK=str(rank), PLAY_JOB=prefix + play, PLAY_SERVER=server)
                if server != "-" and not name.startswith("exit_"):
                    atexit.register(_skip_teardown)  # first, so that it runs after rankwatch's
                if server != "-" and not name.endswith("watched_late"):
                    watch()
                _act(functions[name], rank, f"{play}-{rank}")
                return
            children[pid] = f"{play}-{rank}"
    while children:
        pid, status = os.wait()
        _leave(f"{children.pop(pid)}.exit", os.waitstatus_to_exitcode(status))


def watch():
    rankwatch.init(os.environ["PLAY_SERVER"], os.environ["PLAY_JOB"])


def sleep_for_ever():
    while True:
        time.sleep(60)


def wait_for_cue(name):
    while not Path(f"{os.environ['PLAY_JOB']}.{name}").exists():
        time.sleep(0.05)


def _act(function, rank, stem):
    try:
        _leave(f"{stem}.result", function(rank))
    except Exception as error:
        _leave(f"{stem}.result", f"{type(error).__name__}: {error}")
        raise


def _skip_teardown():
    """Unloading torch costs each rank more than its play."""
    os._exit(1 if hasattr(sys, "last_value") else 0)


def _leave(name, value):
    Path(f"{name}.new").write_text(json.dumps(value))
    os.rename(f"{name}.new", name)
