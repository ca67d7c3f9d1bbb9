"""Finds one collective, or one send with its receive, and describes it on every member."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from fastapi import HTTPException, Query

from rankwatch.matching.arrays import mask_of, medians_by
from rankwatch.matching.blocked_time import starts_of
from rankwatch.matching.lateness import SYMMETRIC_OPS
from rankwatch.protocol.columns import Events
from rankwatch.protocol.names import format_ranks, parse_ranks
from rankwatch.protocol.tables import EVENT, Column, Table, concatenate
from rankwatch.protocol.validation import MAX_NUMBER
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Flag, LaneKind, Op, State
from rankwatch.server.api import schemas
from rankwatch.server.api.queries.operations import Labels, open_in, reports_of, rows_of
from rankwatch.server.api.queries.performance import bandwidths_gb_per_s, size_in_bytes
from rankwatch.server.api.queries.rank_states import read_rank_reports
from rankwatch.server.api.queries.selection import find_blocks, load, may_hold, members_mask
from rankwatch.server.api.queries.spans import is_queued
from rankwatch.server.api.routes.parameters import OpFilter, Paging, RankFilter, Time, paged
from rankwatch.server.rollups.query import BLOCK_WEIGHT, weight_of
from rankwatch.server.store import Job, Reader

_MAX_VARIANTS = 16
_RANKS_TRIED = 3
_ARGUMENTS = ("op", "dtype", "count", "reduction", "peer", "ndim")
_SHAPE = ("dim0", "dim1", "dim2", "dim3")
_MAX_WEIGHT = 6_000_000  # of the blocks that one request reads, in events
_WEIGHT_AT_ONCE = 100_000
_PROBE_US = 1_000_000
_RADII_US = (300_000, 3_000_000, 60_000_000, 3_600_000_000)


@dataclass(frozen=True)
class CollectiveKey:
    """A sequence number among groups' collectives or, given both ends, among their messages."""

    group_ids: list[int]
    seq: int
    ends: tuple[int, int] | None = None  # the sender and the receiver
    ends_as_peers: tuple[int, int] | None = None  # as events name them, if that differs

    def in_lane(self, events: Events | Table) -> Column:
        op = events["op"]
        own = np.isin(events["group"], self.group_ids) & (events["flags"] & Flag.REFUSED == 0)
        return self._of_ends(events, own, op < FIRST_POINT_TO_POINT, op == Op.SEND, op == Op.RECV)

    def is_lane(self, lanes: Table) -> Column:
        own = np.isin(lanes["group"], self.group_ids)
        kinds = (LaneKind.COLLECTIVE, LaneKind.SEND, LaneKind.RECV)
        return self._of_ends(lanes, own, *(lanes["kind"] == kind for kind in kinds))

    def _of_ends(
        self, rows: Events | Table, own: Column, collective: Column, sends: Column, receives: Column
    ) -> Column:
        if self.ends is None:
            return own & collective
        sender, receiver = self.ends
        source, target = self.ends_as_peers or self.ends
        sends = sends & (rows["rank"] == sender) & (rows["peer"] == target)
        receives = receives & (rows["rank"] == receiver) & (rows["peer"] == source)
        matches: Column = own & (sends | receives)
        return matches


class CollectiveSearch:
    def __init__(self, reader: Reader, job: Job, key: CollectiveKey) -> None:
        self._reader = reader
        self._job = job
        self._key = key
        self._weight_left = _MAX_WEIGHT

    def time_on(self, rank: int, near_us: int | None) -> int | None:
        """When the rank finished the collective. It bisects, since `seq` rises with time."""
        only = mask_of([rank], self._job.world_size)
        low_us, high_us = self._job.first_event_us, self._job.updated_us + _PROBE_US
        guess_us = None if near_us is None else near_us - _PROBE_US // 2
        while low_us <= high_us and self._weight_left > 0:
            from_us = (low_us + high_us - _PROBE_US) // 2 if guess_us is None else guess_us
            from_us, guess_us = min(max(low_us, from_us), high_us), None
            events, read_us = self._first_after(from_us, high_us, only)
            if len(found := events[events["seq"] == self._key.seq]):
                return int(max(found["finished_us"][0], found["enqueued_us"][0]))
            earlier = events["seq"] < self._key.seq
            if earlier.any():
                low_us = read_us + 1
            if not (len(events) and earlier.all()):
                high_us = from_us - 1
        return None

    def members_near(self, at_us: int, ranks: Column) -> Table:
        """The events of a mask of ranks, looking ever farther from a time for those missing."""
        missing, tables = ranks.copy(), []
        read: list[int] = []
        for radius_us in _RADII_US:
            if not missing.any():
                break
            entries = self._find(at_us - radius_us, at_us + radius_us, missing)
            if entries is None:
                break
            entries = entries[~np.isin(entries["position"], read)]
            away_us = np.maximum(entries["first_us"] - at_us, at_us - entries["last_us"])
            entries = entries[np.argsort(away_us, kind="stable")]
            while len(entries) and self._weight_left > 0:
                count = 1 + int(
                    ((entries["events"] + BLOCK_WEIGHT).cumsum() < _WEIGHT_AT_ONCE).sum()
                )
                events = self._load(entries[:count])
                alike = events.compress(events["seq"] == self._key.seq).table()
                tables.append(alike[self._key.in_lane(alike) & missing[alike["rank"]]])
                missing[tables[-1]["rank"]] = False
                read += entries["position"][:count].tolist()
                entries = entries[count:][may_hold(entries[count:], missing)]
        return concatenate(tables, EVENT)

    def _first_after(self, from_us: int, until_us: int, rank: Column) -> tuple[Table, int]:
        """A rank's first few events in the lane after a time, and until when it has looked."""
        length_us = _PROBE_US
        while from_us <= until_us and self._weight_left > 0:
            entries = self._find(from_us, min(until_us, from_us + length_us), rank)
            if entries is None and length_us > _PROBE_US:
                length_us //= 2
                continue
            if entries is not None:
                events = self._load(entries)
                events = events.compress(self._key.in_lane(events) & rank[events["rank"]])
                if len(events):
                    return events.table(), from_us + length_us
            from_us, length_us = from_us + length_us + 1, 2 * length_us
        return np.zeros(0, EVENT), until_us

    def _find(self, start_us: int, end_us: int, ranks: Column) -> Table | None:
        entries = find_blocks(self._reader, self._job, start_us, end_us, ranks)
        self._weight_left -= 50 * BLOCK_WEIGHT
        return entries

    def _load(self, entries: Table) -> Events:
        entries = entries[(entries["events"] + BLOCK_WEIGHT).cumsum() <= _MAX_WEIGHT // 4]
        self._weight_left -= weight_of(entries)
        return load(self._reader, self._job, entries)


@dataclass
class CollectiveQuery:
    paging: Annotated[Paging, paged(1024)]
    group: Annotated[str, Query(description="A group's name.")]
    seq: Annotated[int, Query(ge=1, le=MAX_NUMBER)]
    op: OpFilter  # needed only for `send` and `recv`
    rank: Annotated[RankFilter, Query(description="A member, to tell namesakes apart.")] = None
    near_us: Annotated[Time, Query(description="About when it ended; it saves a search.")] = None
    peer: Annotated[RankFilter, Query(description="The other end of `rank`'s message.")] = None
    order: Literal["rank", "late"] = "rank"


def _key_of(query: CollectiveQuery, labels: Labels) -> CollectiveKey:
    group, rank, op, peer = query.group, query.rank, query.op, query.peer
    ids = labels.ids_of(group)
    if not ids:
        raise HTTPException(404, f"this job has no group named {group!r}")
    ends = None
    if op in (Op.SEND, Op.RECV):
        if rank is None or peer is None:
            raise HTTPException(422, "op: a send or a receive needs rank and peer")
        ends = (rank, peer) if op == Op.SEND else (peer, rank)
    for member in ends or ([] if rank is None else [rank]):
        ids = [
            group_id for group_id in ids if any(member in run for run in _runs(labels, group_id))
        ]
        if not ids:
            raise HTTPException(404, f"rank {member} is no member of group {group!r}")
    if ends is None:
        return CollectiveKey(ids, query.seq)
    source, target = (labels.communicators.index_of(ids[0], each) for each in ends)
    return CollectiveKey(ids, query.seq, ends, (source, target))


def _runs(labels: Labels, group_id: int) -> list[range]:
    return parse_ranks(labels.groups[group_id].members)


def read_collective(reader: Reader, job: Job, query: CollectiveQuery) -> schemas.Collective:
    labels = Labels(reader, job)
    key = _key_of(query, labels)
    members = members_mask((labels.groups[group_id] for group_id in key.group_ids), job.world_size)
    if key.ends:
        members = mask_of(list(key.ends), job.world_size)
    reports = read_rank_reports(reader, job)
    hosts = reports_of(reports.current_streams, job)
    lanes = hosts.table("lanes")
    lanes = lanes[key.is_lane(lanes)]
    # A rank forgets the lanes of groups that it destroyed long ago, and some files have none.
    absent = members & (len(lanes) > 0)
    absent[lanes["rank"][lanes["entered"] >= key.seq]] = False

    still_open, seen_us = open_in(hosts)
    here = key.in_lane(still_open) & (still_open["seq"] == key.seq)
    still_open, seen_us = still_open[here], seen_us[here]
    sought = members & ~mask_of(still_open["rank"], job.world_size)
    sought[lanes["rank"][lanes["entered"] < key.seq]] = False
    finished = _find_finished(CollectiveSearch(reader, job, key), sought, query)
    events = concatenate([finished, still_open], EVENT)
    name = labels.groups[key.group_ids[0]].name
    if not len(events):
        raise HTTPException(404, f"no event of #{key.seq} in group {name!r} is stored")
    found = mask_of(events["rank"], job.world_size)

    starts_us = starts_of(events)
    duration_us = (np.append(finished["finished_us"], seen_us) - starts_us).clip(0)
    timed = (events["state"] == State.COMPLETED) & (events["flags"] & Flag.LATE_END == 0)
    is_timed = bool((timed & (events["finished_us"] != 0)).all())
    is_whole = not (members & ~found).any()
    host_names = [reports[r].stream.host if r in reports else "" for r in events["rank"].tolist()]
    ends_together = is_timed and bool(np.isin(events["op"], SYMMETRIC_OPS).all())
    queued = is_queued(events)
    arrival_us, clock = _arrivals_us(events, host_names, ends_together=ends_together)
    waiting_us: Column | None = None
    transfer_us = None
    if is_timed and (is_whole or len(events) > 1):
        transfer_us = int(duration_us.min())
        waiting_us = duration_us - transfer_us
    elif (absent & ~found).any() or queued.any():
        waiting_us = duration_us
    elif len(still_open) and is_whole:
        waiting_us = np.minimum(arrival_us.max() - arrival_us, duration_us)

    variants = _variants(labels, events)
    op, size = int(np.bincount(events["op"]).argmax()), int(members.sum())
    size_bytes = size_in_bytes(op, size, float(events["bytes"].mean()))
    rates = bandwidths_gb_per_s(op, size, size_bytes, transfer_us or 0) or (None, None)
    lateness = np.where(queued, arrival_us.max() + 1, arrival_us)
    order = np.lexsort((events["rank"], -lateness * (query.order == "late")))[query.paging.slice]
    return schemas.Collective(
        group=name,
        seq=key.seq,
        op=variants[0].op,
        size=size,
        absent=format_ranks(np.flatnonzero(absent & ~found).tolist()),
        unseen=format_ranks(np.flatnonzero(members & ~absent & ~found).tolist()),
        queued=format_ranks(np.sort(events["rank"][queued]).tolist()),
        clock=clock,
        last_rank=int(events["rank"][(arrival_us - queued).argmax()]),
        spread_us=int(arrival_us.max()),
        transfer_us=transfer_us,
        algorithm_gb_per_s=rates[0],
        bus_gb_per_s=rates[1],
        variants=variants,
        members=[
            schemas.Member(
                **labels.detail(row),
                host=host_names[index] if row["rank"] in reports else None,
                arrival_us=None if queued[index] else int(arrival_us[index]),
                duration_us=int(duration_us[index]),
                waiting_us=None if waiting_us is None or queued[index] else int(waiting_us[index]),
            )
            for index, row in zip(order, rows_of(events[order]), strict=True)
        ],
        next_cursor=query.paging.next_cursor(len(events)),
    )


def _arrivals_us(
    events: Table, hosts: list[str], *, ends_together: bool
) -> tuple[Column, schemas.Clock]:
    """How long after the first member each arrived, or 0 if it has not; and by which clock."""
    starts_us, arrived = starts_of(events), ~is_queued(events)
    host = np.unique(hosts, return_inverse=True)[1]
    # Ranks whose host is unknown may each have a clock of their own.
    host = np.where(np.array(hosts) == "", -1 - np.arange(len(host)), host)
    host = np.unique(host, return_inverse=True)[1]
    clock: schemas.Clock = "shared" if not host.any() else "ends" if ends_together else "estimated"
    if clock == "ends":
        ends_us = events["finished_us"] - events["finished_us"].min()
        starts_us = starts_us - medians_by(host, ends_us)[1].take(host)
    return (starts_us - starts_us[arrived].min(initial=starts_us.max())) * arrived, clock


def _find_finished(search: CollectiveSearch, sought: Column, query: CollectiveQuery) -> Table:
    ranks = np.flatnonzero(sought).tolist()
    ranks.sort(key=lambda each: each != query.rank)
    for each in ranks[:_RANKS_TRIED]:
        if (at_us := search.time_on(each, query.near_us)) is not None:
            events = search.members_near(at_us, sought)
            return events.take(np.unique(events["rank"], return_index=True)[1])
    return np.zeros(0, EVENT)


def _variants(labels: Labels, events: Table) -> list[schemas.Variant]:
    alike: dict[object, list[int]] = {}
    for index, (site, *call) in enumerate(events[["site", *_ARGUMENTS, *_SHAPE]].tolist()):
        ndim = call[len(_ARGUMENTS) - 1]  # an all_to_all has other data past its dimensions
        alike.setdefault((labels.site(site), *call[: len(_ARGUMENTS) + ndim]), []).append(index)
    variants = []
    for rows in sorted(alike.values(), key=len, reverse=True)[:_MAX_VARIANTS]:
        call = labels.detail(next(rows_of(events[rows[:1]])))
        ranks = format_ranks(events["rank"][rows].tolist())
        variants.append(schemas.Variant(**call, ranks=ranks, size=len(rows)))
    return variants
