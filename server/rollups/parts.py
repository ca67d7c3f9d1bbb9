"""A part: what is kept of some of the events in one tile of one level."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rankwatch.protocol.tables import Column
from rankwatch.server.rollups.cells import Cells
from rankwatch.server.rollups.markers import Marks
from rankwatch.server.rollups.packing import pack, unpack
from rankwatch.server.rollups.totals import Totals
from rankwatch.server.store.rollups import Rollup

FEWEST_MEMBERS = 17  # of a stored transfer; smaller collectives are cheap to read again


@dataclass(frozen=True)
class Transfers:
    """Large collectives' transfer times, so that drawing a few ranks need not read the rest."""

    keys: Column
    transfer_us: Column

    @classmethod
    def merge(cls, parts: Sequence["Transfers"]) -> "Transfers":
        """In order of key."""
        keys, firsts = np.unique(np.concatenate([each.keys for each in parts]), return_index=True)
        return cls(keys, np.concatenate([each.transfer_us for each in parts]).take(firsts))

    def pack(self) -> bytes:
        return pack(self.keys, self.transfer_us)


@dataclass
class Part:
    """Pieces that add up. They are merged only to be stored or shown."""

    cells: list[Cells] = field(default_factory=list)
    totals: list[Totals] = field(default_factory=list)
    marks: list[Marks] = field(default_factory=list)
    transfers: list[Transfers] = field(default_factory=list)

    @classmethod
    def of(cls, stored: Rollup, *, by_row: bool = False) -> "Part":
        return cls(
            [Cells.unpack(stored.cells, by_row=by_row)] if stored.cells else [],
            [Totals.unpack(stored.totals)] if stored.totals else [],
            [Marks.unpack(stored.marks)] if stored.marks else [],
            [Transfers(*unpack(stored.transfers))] if stored.transfers else [],
        )

    @classmethod
    def above(cls, children: Sequence[Rollup]) -> "Part":
        """Their sum, one level up. Transfers serve only close views, so they stay behind."""
        return cls(
            [Cells.unpack(each.cells).coarser() for each in children if each.cells],
            [Totals.unpack(each.totals) for each in children if each.totals],
            [Marks.unpack(each.marks) for each in children if each.marks],
        )

    def to_store(
        self, level: int, number: int, tile: int, world_size: int, *, direct: bool
    ) -> Rollup:
        return Rollup(
            level=level,
            part=number,
            tile=tile,
            direct=direct,
            marks=Marks.merge(self.marks).pack() if self.marks else b"",
            totals=Totals.merge(self.totals).pack() if self.totals else b"",
            transfers=Transfers.merge(self.transfers).pack() if self.transfers else b"",
            cells=Cells.merge(self.cells).pack(world_size) if self.cells else b"",
        )
