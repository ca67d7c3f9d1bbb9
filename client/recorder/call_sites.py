"""Finds the line of the user's own code in a stack or a traceback."""

import os
import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from types import FrameType

import rankwatch
from rankwatch import client
from rankwatch.client import integrations
from rankwatch.protocol.masking import mask, secrets_in
from rankwatch.protocol.metadata import Error
from rankwatch.protocol.names import storable

MAX_SITE_CHARS = 300
MAX_FRAMES = 60
# "<string>" is a dataclass's methods, a spawned process's start, or text given to exec or -c.
# Cython's frames have the paths of their build.
_LIBRARY = re.compile(r"/(site|dist)-packages/|^<string>$|\.(pyx|pxd|pxi)$")
_GENERATED = re.compile(r"^<(?!string>|stdin>|ipython)|/torchinductor_[^/]*/")

Frame = tuple[str, int, str]  # path, line, function


class CodeOwner(IntEnum):
    """Whose code a file is. A site is the nearest frame of the highest owner present."""

    INTERNAL = 0  # Python, the framework, generated code and rankwatch
    LIBRARY = 1
    USER = 2


@dataclass(frozen=True)
class CodeMap:
    """Where one process keeps its code. The agent gets a copy, to read stacks from outside."""

    script: str
    plumbing: list[str]  # the folders of internal code; the name is part of the ring's format
    standard_library: str
    in_worker: bool = False  # a service such as Ray owns the process, and runs the user's functions
    ends_with_function: bool = False  # it is Ray Train's, so only the function's return is success

    @classmethod
    def of_this_process(cls, framework_file: str) -> "CodeMap":
        script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        in_worker = integrations.is_worker(script)
        if in_worker or not script.endswith(".py") or script.endswith("/__main__.py"):
            script = ""  # an installed tool's entry point
        files = [
            framework_file,
            rankwatch.__file__,
            client.__file__,
            os.path.join(os.path.dirname(os.path.dirname(client.__file__)), "collectives", ""),
            os.environ.get("TORCHINDUCTOR_CACHE_DIR", "") + "/",
        ]
        folders = [os.path.dirname(file) + "/" for file in files if file != "/"]
        in_trainer = in_worker and "ray.train.torch" in sys.modules
        return cls(script, folders, os.path.dirname(os.__file__) + "/", in_worker, in_trainer)

    def owner(self, path: str) -> CodeOwner:
        if path == self.script:
            return CodeOwner.USER
        if path.startswith(tuple(self.plumbing)) or _GENERATED.search(path):
            return CodeOwner.INTERNAL
        if _LIBRARY.search(path):
            return CodeOwner.LIBRARY
        return CodeOwner.INTERNAL if path.startswith(self.standard_library) else CodeOwner.USER

    def site_of(self, frames: Iterable[Frame]) -> str:
        """The site of a stack that is given outermost first."""
        best = max(reversed(list(frames)), key=lambda frame: self.owner(frame[0]), default=None)
        return site_text(best) if best else ""

    def describe(self, error: BaseException) -> Error:
        frames = [_frame(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        message = traceback.format_exception_only(type(error), error)[0].partition(": ")[2]
        return Error(
            type=storable(type(error).__name__, 100),
            message=storable(masked(message.strip()), 1000),
            site=self.site_of(frames),
            traceback=storable(masked("".join(lines))[-8000:], 10000),
        )


def masked(text: str) -> str:
    """Mask secrets here as well as in the agent: only the rank knows the variables that it set."""
    return mask(text, secrets_in(os.environ))


def frames_from(innermost: FrameType | None) -> list[Frame]:
    """A live stack, outermost first."""
    stack = traceback.walk_stack(innermost) if innermost else ()
    return [_frame(frame, line) for frame, line in stack][::-1]


def _frame(frame: FrameType, line: int | None) -> Frame:
    return frame.f_code.co_filename, line or 0, frame.f_code.co_name


def site_text(frame: Frame) -> str:
    path, line, function = frame
    return storable(f"{os.path.basename(path)}:{line} in {function}", MAX_SITE_CHARS)


def stack_text(frames: list[Frame]) -> list[str]:
    return [storable(f"{path}:{line} in {name}", 500) for path, line, name in frames[-MAX_FRAMES:]]
