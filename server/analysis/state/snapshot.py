"""Everything that is known of a job at one moment. Tables are on the server's clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rankwatch.matching.groups import Groups
from rankwatch.protocol import tables
from rankwatch.protocol.metadata import (
    Connection,
    DeviceError,
    Ending,
    Handling,
    Links,
    Loss,
    Process,
    RasReport,
    Splits,
    Stack,
)
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import LaneFlag, LaneKind
from rankwatch.server.analysis.matching.swaps import Swap
from rankwatch.server.analysis.state.call_stacks import CallStacks
from rankwatch.server.analysis.state.hardware_log import HardwareLog
from rankwatch.server.analysis.state.pace import POINT
from rankwatch.server.analysis.state.pauses import PauseHistory
from rankwatch.server.analysis.state.rhythm import Rhythm
from rankwatch.server.analysis.state.work import Work


@dataclass(frozen=True)
class Frontier:
    """How far each member has got in its group, by slot; -1 if it has not begun to create it."""

    entered: Column
    started: Column
    finished: Column
    destroyed: Column
    joined: Column  # whether it has begun to build or use the group's own communicator
    splits: Column  # how many splits of the group it has entered
    peer_lanes: Table  # those of sends and receives
    peer_lane_slot: Column

    @classmethod
    def of(cls, lanes: Table, groups: Groups) -> "Frontier":
        slot = groups.slot_of(groups.index_of(lanes["group"]), lanes["rank"])
        collective = (slot >= 0) & (lanes["kind"] == LaneKind.COLLECTIVE)
        split = (slot >= 0) & (lanes["kind"] == LaneKind.SPLIT)
        to_peer = (slot >= 0) & ~collective & ~split

        def by_slot(values: Column, missing: int, rows: Column = collective) -> Column:
            column = np.full(len(groups.slot_rank), missing)
            column[slot[rows]] = values[rows]
            return column

        entered, flags = by_slot(lanes["entered"], -1), by_slot(lanes["flags"], 0)
        return cls(
            entered,
            by_slot(lanes["started"], -1),
            by_slot(lanes["finished"], -1),
            flags & LaneFlag.DESTROYED != 0,
            (flags & LaneFlag.JOINED != 0) | (entered > 0),
            by_slot(lanes["entered"], 0, split),
            lanes.compress(to_peer),
            slot[to_peer],
        )


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    # By rank. A rank that has never reported has `taken_us` 0.
    heartbeats: Table
    taken_us: Column
    offset_us: Column  # add it to the times in that rank's metadata
    host: Column  # an index into `hosts`
    hosts: Sequence[str]

    groups: Groups
    frontier: Frontier
    open: Table  # and each rank's failures since it last communicated
    open_slot: Column  # -1 while the operation's group is unknown
    unmatched: Table  # finished calls of the collectives in which one call may differ
    diverged: Sequence[Table] = ()  # each group's first collective that came from differing lines
    swaps: Sequence[Swap] = ()
    messages: Table  # finished sends and receives that may differ from their other end
    member_totals: Sequence[Table] = ()  # MEMBER_TOTAL rows, to be added up
    work: Sequence[Work] = ()  # the recent epochs
    pace: Table = field(default_factory=lambda: np.zeros(0, POINT))
    leaks: Table = field(default_factory=lambda: np.zeros(0, tables.LEAKS))
    spans: Table = field(default_factory=lambda: np.zeros(0, tables.EVENT))  # those that are open
    rhythm: Rhythm = field(default_factory=Rhythm)
    pause_history: PauseHistory = field(default_factory=PauseHistory)

    sites: CallStacks = field(default_factory=CallStacks)
    processes: Mapping[int, Process] = field(default_factory=dict)
    endings: Mapping[int, Ending] = field(default_factory=dict)
    handlings: Mapping[int, Handling] = field(default_factory=dict)
    device_errors: Mapping[int, DeviceError] = field(default_factory=dict)
    stacks: Mapping[int, Stack] = field(default_factory=dict)
    splits: Mapping[int, Splits] = field(default_factory=dict)
    links: Mapping[int, Links] = field(default_factory=dict)
    ras: Mapping[int, RasReport] = field(default_factory=dict)
    hardware: HardwareLog = field(default_factory=HardwareLog)
    failed_connections: Mapping[int, Connection] = field(default_factory=dict)

    losses: Mapping[str, Loss] = field(default_factory=dict)  # by key
    uncompared: int = 0  # operations that were given up on before every member had reported
    ignored_groups: int = 0
    ignored_sites: int = 0

    # Files hold one final moment, on clocks that cannot be compared. So without a clock every wait
    # counts as having lasted, all exits as simultaneous, and findings give no measured duration.
    has_clock: bool = True
    timeout_us: int = 0  # without a clock: how long the ranks waited, if their timeout says so

    behind: bool = False  # an agent has more to send
    watching_since_us: int = 0  # silence before this was the server's, not a host's
    known_silent_us: int = 0  # but a host that last reported before this had been found silent
    open_culprits: Sequence[list[int]] = ()  # by open finding

    @property
    def world_size(self) -> int:
        return len(self.heartbeats)

    def host_of(self, rank: int) -> str | None:
        return (self.hosts[self.host[rank]] or None) if self.taken_us[rank] else None

    def who(self, rank: int) -> str:
        """The rank as "rank 2 on node7", or without its host if that is unknown."""
        return f"rank {rank} on {host}" if (host := self.host_of(rank)) else f"rank {rank}"

    def site(self, site_id: int) -> str | None:
        """The frame that tells this call from the job's others."""
        return self.sites.get(int(site_id))

    def site_phrase(self, site_id: int) -> str | None:
        """That frame for a sentence, followed by the user's nearest line if that is another."""
        return self.sites.phrase(int(site_id))
