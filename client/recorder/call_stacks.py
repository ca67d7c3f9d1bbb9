"""Interns the call stack and the thread of each operation as one id, its site.

A stack holds the user's nearest frame, the library frames inside it, and a few of its callers.
native/source/callers.h walks the frames by the same rule. A known stack costs a microsecond or two,
because it is looked up by its code objects and instructions.
"""

import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType

from rankwatch.client.recorder.call_sites import MAX_SITE_CHARS, CodeMap, CodeOwner, site_text
from rankwatch.client.recorder.ring_writer import RingWriter
from rankwatch.client.recorder.thread_frames import current_frames
from rankwatch.client.recorder.thread_names import ThreadNames
from rankwatch.protocol.metadata import Site
from rankwatch.protocol.names import content_id, site_id, storable

MAX_LIBRARY_FRAMES = 8  # the innermost ones
MAX_CALLERS = 8  # frames beyond the user's nearest that are looked at, PyTorch's own included
MAX_STACKS = 4096  # after these, a new site has its line alone
MAX_CACHED = 20000  # also the most lines, and the most names of spans
OTHER_LINES = "<other>:0 in <too many lines>"
BACKWARD_FUNCTION = "_engine_run_backward"

_FRAMEWORK_PASSES = ("_wrapped_call_impl", "forward", "backward", BACKWARD_FUNCTION, "step")
_USER = int(CodeOwner.USER)  # an enum is slow to look up and to test
_CALLERS = range(MAX_CALLERS)
_LIBRARY_NUMBERS = 2 * MAX_LIBRARY_FRAMES


@dataclass(frozen=True, slots=True)
class _Cache:
    """It is replaced whole when it is full, so a walk on another thread keeps what it has seen."""

    owners: dict[int, int] = field(default_factory=dict)  # by the id of a code object
    codes: dict[int, CodeType] = field(default_factory=dict)  # kept, so that no id is used again
    sites: dict[tuple[object, ...], int] = field(default_factory=dict)


class CallSites:
    def __init__(self, code_map: CodeMap, writer: RingWriter) -> None:
        self.code_map = code_map
        self.threads = ThreadNames(writer)
        self._local = self.threads.local
        self._writer = writer
        self._cache = _Cache()
        self._texts: dict[int, str] = {}
        self._span_names = 0

    def owner(self, frame: FrameType) -> int:
        owner = self._cache.owners.get(id(frame.f_code))
        return self._learn(self._cache, frame.f_code) if owner is None else owner

    def find(self, frame: FrameType | None, is_borrowed: bool = False) -> int:
        """The site of the stack that ends in this frame, or 0 if no thread has one to show."""
        cache = self._cache
        owners = cache.owners
        found: tuple[int, ...] = ()  # the id of a code object and an instruction, for each frame
        while frame is not None:
            try:
                owner = owners[code := id(frame.f_code)]
            except KeyError:
                owner = self._learn(cache, frame.f_code)
            if owner == _USER:
                found += code, frame.f_lasti
                for _ in _CALLERS:
                    if (frame := frame.f_back) is None:
                        break
                    try:
                        owner = owners[code := id(frame.f_code)]
                    except KeyError:
                        owner = self._learn(cache, frame.f_code)
                    if owner:
                        found += code, frame.f_lasti
                break
            if owner and len(found) < _LIBRARY_NUMBERS:
                found += code, frame.f_lasti
            frame = frame.f_back
        if not found:
            return 0 if is_borrowed else self.find(_frame_of_backward(), True)
        try:
            key = (self._local.name, is_borrowed, found)
        except AttributeError:
            key = (self.threads.current(), is_borrowed, found)
        site = cache.sites.get(key)
        if site is None:
            pairs = zip(found[::2], found[1::2], strict=True)
            site = self.of_stack([(cache.codes[code], at) for code, at in pairs], is_borrowed)
            cache.sites[key] = site
            self._limit(cache)
        return site

    def of_stack(self, stack: Sequence[tuple[CodeType, int]], is_borrowed: bool) -> int:
        """The site of these code objects and instructions, innermost first, on this thread.

        `is_borrowed` says that they are another thread's, since this one has none to show.
        """
        thread = self.threads.current()
        frames = [_text_of(code, instruction) for code, instruction in stack]
        owners = [self.code_map.owner(code.co_filename) for code, _ in stack]
        nearest = owners.index(max(owners))
        line, path = frames[nearest], stack[nearest][0].co_filename
        if is_borrowed and thread:  # the main thread is anywhere when a side thread calls
            frames = []
        site, count = site_id(line, thread, frames), len(self._texts) - self._span_names
        if site not in self._texts and count >= MAX_STACKS:
            frames, site = [], site_id(line, thread)
        if site not in self._texts and count >= MAX_CACHED:
            line, path, site = OTHER_LINES, "", site_id(OTHER_LINES, thread)
        if site not in self._texts:
            # Written first, so that no other thread records a site which the agent cannot know.
            is_implicit = is_borrowed or self._is_implicit()
            self._writer.write_metadata(
                Site(site, line, storable(path, 500), "\n".join(frames), thread, is_implicit)
            )
            self._texts[site] = line
        return site

    def intern(self, text: str) -> int:
        """The id of a span's name, which is written once. Past the limit on those, it is 0."""
        text = storable(text, MAX_SITE_CHARS)
        site = content_id(text)
        if site not in self._texts:
            if self._span_names >= MAX_CACHED:
                return 0
            self._span_names += 1
            self._texts[site] = text
            self._writer.write_metadata(Site(site, text))
        return site

    def text(self, site: int) -> str:
        """The user's nearest line, or else the nearest library's."""
        return self._texts.get(site, "")

    def _is_implicit(self) -> bool:
        """Whether this thread's call comes from the framework's own forward, backward or step."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and self.owner(frame) == CodeOwner.INTERNAL:
            if frame.f_code.co_name in _FRAMEWORK_PASSES:
                return True
            frame = frame.f_back
        return False

    def _learn(self, cache: _Cache, code: CodeType) -> int:
        cache.codes[id(code)] = code
        owner = cache.owners[id(code)] = int(self.code_map.owner(code.co_filename))
        self._limit(cache)
        return owner

    def _limit(self, cache: _Cache) -> None:
        if max(len(cache.codes), len(cache.sites)) >= MAX_CACHED:
            self._cache = _Cache()


def _frame_of_backward() -> FrameType | None:
    """The frame that a device's autograd thread works for: in backward, else the main thread's."""
    frames = current_frames()
    main = frames.get(threading.main_thread().ident or 0)
    if main is None or main.f_code.co_name != BACKWARD_FUNCTION:
        for frame in frames.values():
            if frame.f_code.co_name == BACKWARD_FUNCTION:
                return frame
    return main


def _text_of(code: CodeType, instruction: int) -> str:
    # After a graph break, Dynamo renames the rest of the user's function.
    function = code.co_name
    while function.startswith("torch_dynamo_resume_in_"):
        function = function.removeprefix("torch_dynamo_resume_in_").rpartition("_at_")[0]
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end)
    line = next(lines, None) or code.co_firstlineno
    return site_text((code.co_filename, line, function)).replace("\n", " ")
