"""Reads what the NCCL plugin writes beside a rank's ring: a second ring, and its connections.

The plugin has a ring of its own where a hook writes the rank's. Its rows are added to the hook's.
"""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

import rankwatch
from rankwatch.client.agent.collect.ring_reader import RingReader, RingRows
from rankwatch.client.agent.export.offsets import ReadOffsets
from rankwatch.client.recorder.call_sites import CodeMap
from rankwatch.client.safety import seconds_of
from rankwatch.client.settings import kill_after_in, reported_settings
from rankwatch.protocol import ring
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.metadata import LinkEnd, Links, Process
from rankwatch.protocol.ring import Word
from rankwatch.protocol.validation import MAX_ID, MAX_NUMBER

# For a rank that has not described its code. Its standard library is probably ours.
PLAIN_CODE_MAP = CodeMap("", [], os.path.dirname(os.__file__) + "/")
_LINK = np.dtype([(name, "<" + code) for name, code in ring.LINK_FIELDS])
_MAX_LINK_ENDS = 512
_LAUNCH_LIMIT_US = 500_000


def plugin_process(seen: Process, variables: Mapping[str, str]) -> Process:
    """Completes what is seen from outside of a rank that only the plugin records."""
    try:
        kill_after_s = kill_after_in(variables)
    except ValueError:
        kill_after_s = 0.0
    return replace(
        seen,
        hook="nccl",
        versions={"rankwatch": rankwatch.__version__},
        settings=reported_settings(variables),
        hang_after_s=seconds_of("RANKWATCH_HANG_AFTER", os.environ.get("RANKWATCH_HANG_AFTER")),
        kill_after_s=kill_after_s,
    )


class PluginFiles:
    def __init__(self, ring_path: str, main: RingReader) -> None:
        self._stem = ring_path.removesuffix(ring.RING_SUFFIX)
        self._main = main
        self._direct: RingReader | None = None
        self._link_ends: list[LinkEnd] = []  # as last read
        self._sent = Links(0, 0, [])

    @property
    def position(self) -> int:
        """The records that were read or lost, of both rings."""
        return self._main.position + (self._direct.position if self._direct else 0)

    @property
    def is_filling(self) -> bool:
        """Whether either ring should be read soon."""
        self._open()
        return self._main.is_filling or (self._direct is not None and self._direct.is_filling)

    def count(self, word: int) -> int:
        """A word of the second ring's header."""
        return min(self._direct.words[word], MAX_ID) if self._direct else 0

    def resume(self, offsets: ReadOffsets) -> bytes:
        """Go on where an earlier agent stopped. Returns the last records that it had read.

        One position cannot say how far each of two rings was sealed. So both go on from where they
        were last read, and what was not sealed then counts as lost.
        """
        self._open()
        direct = self._direct
        if direct is None or not direct.words[Word.POSITION]:
            return self._main.resume(offsets.position, offsets.position - offsets.sealed)
        direct.resume(direct.count(Word.POSITION), 0)
        position = direct.count(Word.SEALED)
        return self._main.resume(position, max(0, position + direct.position - offsets.sealed))

    def add_rows(self, rows: RingRows) -> RingRows:
        self._open()
        if (direct := self._direct) is None:
            return rows
        more = direct.read_rows(rows.rank)
        direct.words[Word.SEALED], direct.words[Word.POSITION] = (
            self._main.position,
            direct.position,
        )
        self._main.lost, direct.lost = self._main.lost + direct.lost, 0
        return rows._replace(
            lanes=rows.lanes + more.lanes,
            open=rows.open + more.open,
            finished=rows.finished + more.finished,
        )

    def read_notes(self) -> list[tuple[str, object]]:
        return self._direct.read_notes() if self._direct else []

    def is_incomplete(self, now_us: int) -> bool:
        """Also while NCCL connects for a call that is recorded only at its launch."""
        unlaunched_us = (self._direct or self._main).words[Word.UNLAUNCHED_NS] // 1000
        return bool(self.count(Word.INCOMPLETE)) or 0 < unlaunched_us < now_us - _LAUNCH_LIMIT_US

    def changed_links(self, rank: int, progress_us: int, now_us: int) -> list[Links]:
        """A quiet rank's connections, once they stand still. One that moves is left out."""
        earlier, self._link_ends = self._link_ends, self._read_link_ends(rank)
        steady = set(earlier)
        ends = [end for end in self._link_ends if end in steady]
        if ends == self._sent.ends and (not ends or self._sent.taken_us >= progress_us):
            return []
        self._sent = Links(rank, now_us, ends)
        return [self._sent]

    def _read_link_ends(self, rank: int) -> list[LinkEnd]:
        try:
            rows = np.frombuffer(Path(self._stem + ring.LINKS_SUFFIX).read_bytes(), _LINK)
        except (OSError, ValueError):
            return []
        is_sound = (rows["rank"] == rank) & (rows["group"] > 0) & (rows["group"] <= MAX_ID)
        for name in ("offered", "passed"):
            is_sound &= (rows[name] >= 0) & (rows[name] <= MAX_NUMBER)
        waits = rows["offered"] > rows["passed"]
        kept = [rows[is_sound & waits], rows[is_sound & ~waits & (rows["is_send"] != 0)]]
        return [
            LinkEnd(group, index, peer, channel, bool(is_send), *counts)
            for group, _, index, peer, channel, is_send, *counts in (
                np.concatenate(kept)[:_MAX_LINK_ENDS].tolist()
            )
        ]

    def _open(self) -> None:
        if self._direct is None and self._main.words[Word.HAS_DIRECT_RING]:
            with contextlib.suppress(OSError, FormatError):
                self._direct = RingReader(self._stem + ring.DIRECT_SUFFIX)
