"""Gathers the stacks and Flight Recorder dumps of a stream's ranks, and queues them for export."""

import contextlib
import json
from dataclasses import asdict
from pathlib import Path

from rankwatch.client.agent.collect.host import HostStream
from rankwatch.client.agent.collect.process import monotonic_us
from rankwatch.client.agent.collect.rank import JoinedRank
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.metadata import FlightDump
from rankwatch.protocol.parsing import parse_metadata
from rankwatch.protocol.ring import DUMP_KIND, RING_SUFFIX, Word

_LIMIT_US = 10_000_000
_FROZEN_US = 3_000_000  # without a heartbeat for this long, a rank is stopped or holds the GIL
_MAX_HOST_CHARS = 8 << 20  # so that all of a host's dumps fit in one batch


class EvidenceCollector:
    def __init__(self, stream: HostStream) -> None:
        self._stream = stream
        self._asked_us = monotonic_us()
        self._room_chars = _MAX_HOST_CHARS
        self.dumps = 0
        self._ranks = [*stream.ranks.values(), *stream.launched.values()]
        self._owing = [rank for rank in stream.ranks.values() if not rank.process.exited_us]
        for rank in self._ranks:
            if not rank.process.exited_us:
                rank.ask_for_stack(self._asked_us)
        for rank in self._owing:
            rank.ring.words[Word.DUMP_REQUEST] = self._asked_us

    @property
    def stacks(self) -> int:
        return sum(rank.stack_taken_us >= self._asked_us for rank in self._ranks)

    def poll(self) -> bool:
        """Queues the dumps that have come. Returns whether nothing more is worth waiting for."""
        self._owing = [rank for rank in self._owing if not self._take_dumps(rank)]
        now_us = monotonic_us()
        # A rank that only the NCCL plugin records has no heartbeat, and no Flight Recorder.
        can_answer = any(
            now_us - rank.ring.words[Word.HEARTBEAT_NS] // 1000 < _FROZEN_US for rank in self._owing
        )
        is_pending = can_answer or any(rank.stack_is_pending for rank in self._ranks)
        return not is_pending or now_us - self._asked_us > _LIMIT_US

    def _take_dumps(self, rank: JoinedRank) -> bool:
        """Returns whether the rank has answered this request."""
        try:
            path = Path(rank.ring.path.removesuffix(RING_SUFFIX) + f".{DUMP_KIND}")
            _, note = json.loads(path.read_bytes())
            if note["request"] != self._asked_us:
                return False
            packed = dict(note["packed"])
        except (OSError, ValueError, LookupError, TypeError):
            return False
        for backend, text in packed.items():
            with contextlib.suppress(FormatError):  # it is too large
                body = asdict(FlightDump(rank.rank, backend, text))
                entry = parse_metadata(DUMP_KIND, body, self._stream.origin.world_size)
                if entry and len(text) <= self._room_chars:
                    self._stream.queue.add_metadata(entry)
                    self._room_chars -= len(text)
                    self.dumps += 1
        return True
