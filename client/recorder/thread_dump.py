"""Takes the stacks of all threads from inside a rank, with what each is known to wait for."""

import contextlib
import threading
import time
import traceback
from types import FrameType
from typing import Any

from rankwatch.client.recorder.call_sites import CodeMap, frames_from, masked
from rankwatch.client.recorder.thread_frames import current_exceptions, current_frames
from rankwatch.protocol.ring import DumpedThread, ThreadDump

MAX_THREADS = 256
_OUTER_FRAMES, _INNER_FRAMES = 40, 200


def dump_threads(code_map: CodeMap) -> ThreadDump:
    innermost, handled = current_frames(), current_exceptions()
    known = {thread.ident: thread for thread in threading.enumerate()}
    main = threading.main_thread().ident
    idents = sorted(innermost, key=lambda each: each != main)
    running = {
        id(future): ident
        for ident in idents
        if (item := _self_of(innermost[ident], "/concurrent/futures/thread.py", "run"))
        and (future := getattr(item, "future", None))
    }
    threads = []
    for ident in idents[:MAX_THREADS]:
        frame, thread, info = innermost[ident], known.get(ident), handled.get(ident)
        error = info[1] if isinstance(info, tuple) else info  # a tuple before 3.12
        joined = _self_of(frame, "/threading.py", "join")
        future = _self_of(frame, "/concurrent/futures/_base.py", "result", "exception")
        frames = [f"{path}:{line} in {name}" for path, line, name in frames_from(frame)]
        del frames[_OUTER_FRAMES:-_INNER_FRAMES]
        threads.append(
            DumpedThread(
                ident=ident,
                native_id=getattr(thread, "native_id", None) or 0,
                name=masked(thread.name) if thread else "",
                frames=frames,
                is_main=ident == main,
                waits_for=getattr(joined, "ident", None) or running.get(id(future), 0),
                worker_pid=_awaited_worker(frame),
                handling=code_map.describe(error) if isinstance(error, Exception) else None,
            )
        )
    return ThreadDump(time.monotonic_ns() // 1000, threads)


def _self_of(innermost: FrameType, file: str, *methods: str) -> Any:
    """The object of the innermost such method. The locals of the user's frames are never read."""
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code.co_name in methods and frame.f_code.co_filename.endswith(file):
            return frame.f_locals.get("self")
    return None


def _awaited_worker(innermost: FrameType) -> int:
    """The process that owes a DataLoader its next batch, or 0. These are private names."""
    batches = _self_of(innermost, "dataloader.py", "_get_data")
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        return int(batches._workers[batches._task_info[batches._rcvd_idx][0]].pid)
    return 0
