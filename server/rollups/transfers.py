"""The transfer times of large meetings, so that drawing a few ranks need not read all the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankwatch.protocol.tables import Column
from rankwatch.server.rollups.packing import pack, unpack

FEWEST_MEMBERS = 17  # smaller meetings would take too much room, and are cheap to read again


@dataclass(frozen=True)
class Transfers:
    keys: Column
    least_us: Column

    @classmethod
    def merge(cls, parts: Sequence["Transfers"]) -> "Transfers":
        """In order of key."""
        keys, firsts = np.unique(np.concatenate([each.keys for each in parts]), return_index=True)
        return cls(keys, np.concatenate([each.least_us for each in parts]).take(firsts))

    def pack(self) -> bytes:
        return pack(self.keys, self.least_us)

    @classmethod
    def unpack(cls, data: bytes) -> "Transfers":
        return cls(*unpack(data))
