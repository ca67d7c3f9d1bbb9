"""The store's queries. One reader sees one moment of the database."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
import sqlalchemy as sa

from rankwatch.matching.groups import Groups
from rankwatch.protocol.metadata import (
    METADATA_KINDS,
    METADATA_TYPES,
    Connection,
    FlightDump,
    Group,
    Member,
    Metadata,
    RankMetadata,
)
from rankwatch.protocol.teams import NO_TEAM
from rankwatch.server.analysis.findings import Record
from rankwatch.server.analysis.state.communicators import Communicators
from rankwatch.server.incidents import LOST_EVENTS, Incident, Reason
from rankwatch.server.store.block_index import PAGE_BLOCKS, BlockIndex
from rankwatch.server.store.bulk import read_rows
from rankwatch.server.store.jobs import Freshness, JobReader, is_named
from rankwatch.server.store.metadata_cache import MetadataCache
from rankwatch.server.store.range_summaries import RangeSummary, read_summaries
from rankwatch.server.store.rollups import RollupReader
from rankwatch.server.store.rows import Block, Job, StoredMetadata, Stream
from rankwatch.server.store.schema import (
    HAS_LOSSES,
    blocks,
    incidents,
    jobs,
    metadata,
    rollup_progress,
    streams,
)
from rankwatch.server.store.segments.loader import BlockLoader
from rankwatch.server.store.summaries import SummaryReader

SomeMetadata = TypeVar("SomeMetadata", bound=Metadata)
_Value = TypeVar("_Value")

_METADATA_DECODERS = {kind: msgspec.json.Decoder(each) for kind, each in METADATA_TYPES.items()}
_STREAMS = sa.select(*streams.c["stream", "host", "taken_us", "offset_us", "behind", "state"])
_METADATA = sa.select(
    metadata.c.kind, metadata.c.body, metadata.c.stream, streams.c.offset_us
).join(
    streams, sa.and_(streams.c.job_id == metadata.c.job_id, streams.c.stream == metadata.c.stream)
)


class JobGroups(NamedTuple):
    """With the groups that the members of NCCL's communicators make up."""

    by_id: dict[int, Group]
    slots: Groups
    communicators: Communicators


class Reader:
    def __init__(
        self,
        connection: sa.Connection,
        freshness: Freshness,
        loader: BlockLoader,
        cache: MetadataCache,
    ) -> None:
        self._connection = connection
        self._cache = cache
        self.freshness = freshness
        self.jobs = JobReader(connection, freshness)
        self.rollups = RollupReader(connection)
        self.summaries = SummaryReader(connection)
        self.block_index = BlockIndex(connection, loader)

    def unsettled_jobs(self) -> list[Job]:
        return self._jobs(sa.select(jobs).where(jobs.c.settled == sa.false()).order_by(jobs.c.id))

    def job(self, name: str, attempt: int | None = None, team: str = NO_TEAM) -> Job | None:
        """A name's attempt. By default the latest, but no import that came while another ran."""
        query = sa.select(jobs).where(is_named(name, team)).order_by(jobs.c.attempt.desc()).limit(1)
        if attempt is not None:
            query = query.where(jobs.c.attempt == attempt)
        job = next(iter(self._jobs(query)), None)
        if job is None or attempt is not None or not job.imported:
            return job
        imported_us = sa.select(rollup_progress.c.saved_us).where(
            rollup_progress.c.job_id == job.id
        )
        ran = ~jobs.c.settled | (jobs.c.updated_us > imported_us.scalar_subquery())
        return next(iter(self._jobs(query.where(~jobs.c.imported, ran))), job)

    def job_by_id(self, job_id: int) -> Job:
        return self._jobs(sa.select(jobs).where(jobs.c.id == job_id))[0]

    def streams(self, job_id: int, after: int = 0) -> list[Stream]:
        query = _STREAMS.where(streams.c.job_id == job_id, streams.c.position > after)
        rows = sorted(read_rows(self._connection, query, "state"))
        return [
            Stream(name, host, taken_us, offset_us, bool(behind), state)
            for name, host, taken_us, offset_us, behind, state in rows
        ]

    def dropped(self, job_id: int) -> dict[str, int]:
        """Lost events by reason, without the reasons that lost none."""
        total: Counter[str] = Counter()
        query = sa.select(streams.c.dropped).where(streams.c.job_id == job_id, HAS_LOSSES)
        for (text,), hosts in Counter(read_rows(self._connection, query)).items():
            total.update({key: hosts * each for key, each in msgspec.json.decode(text).items()})
        total.update(
            {key: each.count for key, each in self.incidents(job_id).items() if key in LOST_EVENTS}
        )
        return dict(+total)

    def incidents(self, job_id: int) -> dict[Reason, Incident]:
        query = sa.select(*incidents.c["reason", "count", "detail"])
        query = query.where(incidents.c.job_id == job_id).order_by(incidents.c.reason)
        rows = self._connection.execute(query)
        return {reason: Incident(count, detail) for reason, count, detail in rows}

    def metadata(self, job_id: int, after: int = 0) -> list[StoredMetadata[Metadata]]:
        """The metadata written after a position, oldest first, as far as rules need it."""
        query = _METADATA.where(metadata.c.job_id == job_id, metadata.c.position > after)
        query = query.where(metadata.c.kind != METADATA_KINDS[FlightDump])
        has_failed = metadata.c.body.contains('"state":"failed"')
        query = query.where((metadata.c.kind != METADATA_KINDS[Connection]) | has_failed)
        return self._metadata(query.order_by(metadata.c.position, metadata.c.kind, metadata.c.key))

    def metadata_of(
        self, job_id: int, metadata_type: type[SomeMetadata], ranks: range | None = None
    ) -> list[StoredMetadata[SomeMetadata]]:
        kind = METADATA_KINDS[cast("type[Metadata]", metadata_type)]
        query = _METADATA.where(metadata.c.job_id == job_id, metadata.c.kind == kind)
        if ranks is not None:
            first, after = RankMetadata(ranks.start).key, RankMetadata(ranks.stop).key
            query = query.where(metadata.c.key >= first, metadata.c.key < after)
        return self._metadata(query)

    def cached(
        self, job: Job, compute: Callable[["Reader", Job], _Value], *types: type[Metadata]
    ) -> _Value:
        """What `compute` makes of the metadata of these types. It is shared: do not change it."""
        kinds = [METADATA_KINDS[each] for each in types]
        return self._cache.get(self._connection, job.id, kinds, compute, lambda: compute(self, job))

    def groups(self, job: Job) -> JobGroups:
        return self.cached(job, _read_groups, Group, Member)

    def blocks(
        self, job_id: int, after: int = 0, rank: int | None = None, *, until: int | None = None
    ) -> Iterator[Block]:
        """The blocks after a position, in order, less those that cannot hold `rank`.

        They end at `until`, or else at the job's position, beyond which some may still be missing.
        """
        wanted = [blocks.c.position <= (_position_of(job_id) if until is None else until)]
        if rank is not None:
            wanted += blocks.c.first_rank <= rank, blocks.c.last_rank >= rank
        while True:
            page = self.block_index.page(job_id, after, *wanted, is_dense=rank is None)
            yield from page
            if len(page) < PAGE_BLOCKS:
                return
            after = page[-1].position

    def range_summaries(
        self, job_id: int, after: int, until: int, max_bytes: int = 32 << 20
    ) -> list[RangeSummary]:
        """The first summaries that lie wholly between two positions, in order."""
        return read_summaries(self._connection, job_id, after, until, max_bytes)

    def count_events(self, job_id: int, after: int, until: int) -> int:
        query = sa.select(sa.func.sum(blocks.c.events)).where(
            blocks.c.job_id == job_id, blocks.c.position > after, blocks.c.position <= until
        )
        return int(self._connection.scalar(query) or 0)

    def tail_start(self, job_id: int, max_blocks: int, max_events: int) -> int:
        """The position after which the latest blocks that fit both limits lie."""
        query = sa.select(blocks.c.position, blocks.c.events).where(
            blocks.c.job_id == job_id, blocks.c.position <= _position_of(job_id)
        )
        rows = self._connection.execute(
            query.order_by(blocks.c.position.desc()).limit(max_blocks + 1)
        ).all()
        total = 0
        for index, (position, events) in enumerate(rows):
            total += events
            if total > max_events or index == max_blocks:
                return int(position)
        return 0

    def records(self, job_id: int) -> list[Record]:
        """A job's open findings in the order of its last verdict, then the rest, newest first."""
        return self.jobs.open_records(job_id) + self.jobs.history(job_id, is_open=False)

    def _jobs(self, query: sa.Executable) -> list[Job]:
        return [Job.from_row(row) for row in self._connection.execute(query)]

    def _metadata(self, query: sa.Select[Any]) -> list[StoredMetadata[Any]]:
        return [
            StoredMetadata(_METADATA_DECODERS[kind].decode(body), stream, offset_us)
            for kind, body, stream, offset_us in read_rows(self._connection, query)
        ]


def _read_groups(reader: Reader, job: Job) -> JobGroups:
    communicators = Communicators(each.entry for each in reader.metadata_of(job.id, Member))
    named = [each.entry for each in reader.metadata_of(job.id, Group)]
    by_id = {group.id: group for group in (*communicators.groups, *named)}
    return JobGroups(by_id, Groups(by_id.values(), job.world_size), communicators)


def _position_of(job_id: int) -> sa.ScalarSelect[int]:
    return sa.select(jobs.c.position).where(jobs.c.id == job_id).scalar_subquery()
