"""Takes threads' frames and exceptions with the garbage collector off.

Python 3.11 allocates them while it holds the lock on its threads. A collection that starts there,
and frees a `threading.local`, waits for that lock for ever, with the GIL held.
"""

import gc
import sys
import threading
from collections.abc import Callable
from operator import methodcaller
from types import FrameType
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_CALL = methodcaller("__call__")


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of every thread but this one."""
    frames = _without_collections(sys._current_frames)
    # Our own frame refers to the result. That cycle would keep the others' tensors alive.
    del frames[threading.get_ident()]
    return frames


def current_exceptions() -> dict[int, Any]:
    return _without_collections(sys._current_exceptions)


def _without_collections(function: Callable[[], _Result]) -> _Result:
    if not gc.isenabled():
        return function()
    # No bytecode runs between the three, so no other thread sees the collector off.
    result: _Result = list(map(_CALL, (gc.disable, function, gc.enable)))[1]
    return result
