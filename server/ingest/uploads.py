"""Puts a large job's blocks in an object before their transaction, so the database never sees them.

Only the batches whose blocks are on their way wait, for UPLOAD_WAIT_S at most, and the writer goes
on meanwhile. If the object is late or fails, their blocks go to the database as any others do.
"""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from rankwatch.server.store.segments.bucket import CONNECTIONS
from rankwatch.server.store.segments.objects import UPLOAD_BYTES, UPLOAD_WAIT_S, ObjectStore
from rankwatch.server.store.segments.placement import UploadedObject

Item = TypeVar("Item")


class Uploadable(NamedTuple):
    """What an upload needs to know of a batch."""

    launch: Hashable  # batches with different ones never share an object
    stream: str
    blocks: Sequence[tuple[int, bytes]]  # each with its number


@dataclass
class _Upload(Generic[Item]):
    items: list[Item]
    contents: dict[tuple[str, int], tuple[int, bytes]]
    segment: Future[int]
    began_s: float


class UploadQueue(Generic[Item]):
    """Holds batches while their object is written. Only the writer's thread uses it."""

    def __init__(
        self,
        objects: ObjectStore | None,
        describe: Callable[[Item], Uploadable],
        wake: Callable[[], None],
    ) -> None:
        self._objects = objects
        self._describe = describe
        self._wake = wake
        self._uploads: list[_Upload[Item]] = []
        self._succeeded_s = 0.0  # when the latest upload that came in time began

    def hold(self, items: list[Item]) -> list[Item]:
        """Start the uploads that are worth it. Returns the batches that are in none."""
        objects = self._objects
        if objects is None or not (objects.takes_uploads and objects.is_checked):
            return items
        by_launch: dict[Hashable, list[tuple[Item, Uploadable]]] = {}
        for item in items:
            if (batch := self._describe(item)).blocks:
                by_launch.setdefault(batch.launch, []).append((item, batch))
        started = [own for own in by_launch.values() if self._start(objects, own)]
        held = {id(item) for own in started for item, _ in own}
        return [item for item in items if id(item) not in held]

    def take_due(
        self, *, every: bool = False
    ) -> Iterator[tuple[list[Item], UploadedObject | None]]:
        """The batches that wait no longer, by upload, with their object if it was written."""
        for upload in list(self._uploads):
            is_late = time.monotonic() - upload.began_s >= UPLOAD_WAIT_S
            if not (upload.segment.done() or is_late or every):
                continue
            self._uploads = [each for each in self._uploads if each is not upload]
            if upload.segment.done() and upload.segment.exception() is None:
                self._succeeded_s = max(self._succeeded_s, upload.began_s)
                yield upload.items, UploadedObject(upload.segment.result(), upload.contents)
            else:
                if self._objects and self._succeeded_s < upload.began_s:  # else it is one straggler
                    self._objects.takes_uploads = False
                yield upload.items, None

    def wait_s(self, longest_s: float) -> float:
        """How long the writer may sleep. A finished upload wakes it."""
        if not self._uploads:
            return longest_s
        if any(upload.segment.done() for upload in self._uploads):
            return 0
        return min(longest_s, max(0, self._uploads[0].began_s + UPLOAD_WAIT_S - time.monotonic()))

    def _start(self, objects: ObjectStore, batches: list[tuple[Item, Uploadable]]) -> bool:
        contents: dict[tuple[str, int], tuple[int, bytes]] = {}
        size_bytes = 0
        for _, batch in batches:
            for number, data in batch.blocks:
                if (batch.stream, number) not in contents:
                    contents[batch.stream, number] = size_bytes, data
                    size_bytes += len(data)
        if size_bytes < UPLOAD_BYTES or len(self._uploads) >= CONNECTIONS:
            return False
        body = b"".join(data for _, data in contents.values())
        segment = objects.writers.submit(objects.put, body)
        segment.add_done_callback(lambda _: self._wake())
        items = [item for item, _ in batches]
        self._uploads.append(_Upload(items, contents, segment, time.monotonic()))
        return True
