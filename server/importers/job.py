"""Reads a job's files, and returns its verdict, its health document and batches for the store."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, permutations
from typing import Any

import numpy as np

from rankwatch.protocol.batch import Batch, Clock, HostState, Origin
from rankwatch.protocol.blocks import FormatError, TooLargeError, encode_block
from rankwatch.protocol.metadata import Connection, Ending, Metadata, RankMetadata
from rankwatch.protocol.names import storable
from rankwatch.protocol.tables import EVENT, EVENT_TIMES, HEARTBEAT, LANE, LEAKS
from rankwatch.protocol.vocabulary import State
from rankwatch.server.analysis import Verdict
from rankwatch.server.analysis.offline.input import OfflineInput, RankEvidence, states_by_host
from rankwatch.server.analysis.offline.log_evidence import LogEvidence
from rankwatch.server.analysis.offline.log_findings import with_log_evidence
from rankwatch.server.analysis.offline.undecided import is_undecided
from rankwatch.server.analysis.offline.verdict import analyze_offline
from rankwatch.server.analysis.rules import finding_document
from rankwatch.server.analysis.wording import join
from rankwatch.server.importers import sources
from rankwatch.server.importers.formats.recording import RecordedAttempt, RecordedStream
from rankwatch.server.importers.parsed_job import ParsedJob
from rankwatch.server.importers.registry import Readers
from rankwatch.server.importers.sources import FileReport, UnusableError

_NAMED_PROBLEMS = 3
_MAX_NOTE_CHARS = 4000
_METADATA_A_BATCH = 5000
_EVENTS_A_BLOCK = 4000  # so that a short window of the timeline needs few
_BLOCKS_A_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class ImportedJob:
    name: str
    world_size: int
    verdict: Verdict
    notes: list[str]  # what the files cannot show
    events: int
    dropped: dict[str, int]
    started_us: int
    updated_us: int
    files: list[FileReport]
    batches: Callable[[], Iterator[Batch]]
    streams: Sequence[RecordedStream] = ()  # if the files are recordings

    def health(self) -> dict[str, Any]:
        """Returns the API's health document, with what became of each file."""
        findings = [finding_document(record) for record in self.verdict.records]
        return {
            "job": self.name,
            "status": self.verdict.status,
            "world_size": self.world_size,
            "attempt": 1,
            "started_us": self.started_us,
            "updated_us": self.updated_us,
            "team": None,
            "attempts": 1,
            "imported": True,
            "step": None,  # steps are counted by a server's rollups
            "steps_per_s": None,
            "last_steps_per_s": None,
            "note": self.verdict.note,
            "dropped_events": sum(self.dropped.values()),
            "dropped_by_reason": self.dropped,
            "incidents": {},
            "findings": json.loads(json.dumps(findings, default=lambda numpy: numpy.tolist())),
            "closed_findings": sum(not record.open for record in self.verdict.records),
            "concurrent_attempts": [],
            "events": self.events,
            "files": [asdict(report) for report in self.files],
        }


def read_job(
    files: Sequence[tuple[str, str]],
    scratch_folder: str,
    *,
    name: str | None = None,
    fallback: str = "imported",
    progress: sources.ProgressCallback = lambda done, total: None,
) -> ImportedJob:
    """Reads `files`, pairs of a name to show and a path. Raises UnusableError and TooLargeError.

    The job is called `name`, or else what its recording calls it, or else `fallback`.
    """
    inputs, readers = sources.InputFiles(files, progress), Readers(scratch_folder)
    for source in inputs:
        readers.read(source)
    reports = inputs.reports
    attempt = readers.recordings.latest_attempt()
    if attempt and (verdict := attempt.judge()):
        job = _from_recordings(attempt, verdict, name or attempt.origin.job, reports)
    elif jobs := readers.jobs(reports):
        job = _judge(jobs, readers.logged, name or fallback, reports)
    else:
        reasons = " ".join(_problems(reports)) or (
            "No line shows a fault." if reports else "There are no files."
        )
        raise UnusableError(f"nothing here can be analysed. {reasons}")
    counts = Counter(report.format for report in reports)
    nouns = {reader.format: reader.noun for reader in readers.all}
    read = [f"{n:,} {word}{'s' * (n > 1)}" for key, word in nouns.items() if (n := counts[key])]
    summary = f"Read {join(read)}, with {job.events:,} operation{'s' * (job.events != 1)}."
    summary = summary if job.events else f"Read {join(read)}."
    note = " ".join(filter(None, [summary, job.verdict.note, *job.notes, *_problems(reports)]))
    return replace(job, verdict=replace(job.verdict, note=storable(note, _MAX_NOTE_CHARS)))


def _from_recordings(
    attempt: RecordedAttempt, verdict: Verdict, name: str, reports: list[FileReport]
) -> ImportedJob:
    for report in reports:
        if report.format not in (None, "recording", "archive"):
            report.format = None
            report.add_problem("the recordings beside it say more")
    return ImportedJob(
        name=name,
        world_size=attempt.origin.world_size,
        verdict=verdict,
        notes=["The recording stops before the job's end."] * (not verdict.ended),
        events=attempt.events,
        dropped=attempt.dropped,
        started_us=attempt.started_us,
        updated_us=attempt.updated_us,
        files=reports,
        batches=lambda: (replace(b, origin=replace(b.origin, job=name)) for b in attempt.batches()),
        streams=attempt.streams,
    )


def bytes_to_send(path: str) -> int:
    """Returns a file's size, or only its head's if no reader wants it, as with a checkpoint."""
    if not sources.is_regular(path):
        return 0
    try:
        with open(path, "rb") as file:
            source = sources.InputFile(FileReport(path), file, lambda size: None)
        if not sources.is_packed(source.head):
            Readers("").reader_of(source)
        return os.path.getsize(path)
    except FormatError:
        return len(source.head)
    except OSError as error:
        raise UnusableError(f"cannot read {path}: {error.strerror}") from None


def default_name(paths: Sequence[str]) -> str:
    """Returns the one file's name, or that of the folder that holds them all."""
    parts = [path.split("/") for path in paths]
    common = [names[0] for names in zip(*parts, strict=False) if len(set(names)) == 1]
    name = "".join(each for each in (common[-1] if common else "") if each.isprintable())
    return storable(name, 100) if name.strip(".") else "imported"


def _judge(
    jobs: list[ParsedJob], logged: LogEvidence, name: str, reports: list[FileReport]
) -> ImportedJob:
    """Judges each format apart, since they hold the same operations, and takes the best verdict."""
    if sum(job.count_events() for job in jobs) > sources.MAX_EVENTS:
        raise TooLargeError(f"the files hold more than {sources.MAX_EVENTS:,} operations")
    for job, other in permutations(jobs, 2):
        _copy_missing(job, other)
    # A job that is too small to hold a rank that failed cannot carry the verdict.
    last_rank = max((each.rank or 0 for each in logged.failures), default=0)
    fitting = [job for job in jobs if job.world_size > last_rank]
    judged = [(job, offline := job.offline_input(), analyze_offline(offline)) for job in fitting]
    job, offline, verdict = min(
        judged, key=lambda each: (*_sort_key(each[2]), not each[0].count_events())
    )
    verdict, is_stated = with_log_evidence(verdict, logged, offline.end_us)
    # What a format cannot show matters little once a log has named the cause.
    notes = logged.notes + [n for n in job.notes if not is_stated or "job's size" in n]
    others = [each for each in jobs if each is not job]
    if any(each.count_events() for each in others) and not is_stated:
        notes.append(f"The verdict and the events are those of {job.title}.")
    if not is_stated:
        notes += [note for each in others for note in each.notes if note.startswith("NCCL warned")]
    for other in others:
        _copy_connections(job, other)
    firsts_us = [int(own.rows[:1]["enqueued_us"][0]) for own in job.ended]
    return ImportedJob(
        name=name,
        world_size=job.world_size,
        verdict=verdict,
        notes=notes,
        events=job.count_events(),
        dropped={},
        started_us=int(offline.open["enqueued_us"].min(initial=min([offline.end_us, *firsts_us]))),
        updated_us=offline.end_us,
        files=reports,
        batches=lambda: _batches(name, job, offline),
    )


def _sort_key(verdict: Verdict) -> tuple[bool, ...]:
    """Sorts the verdict that explains most to the front."""
    findings = [each.finding for each in verdict.records if not is_undecided(each.finding)]
    is_bad = verdict.status in ("hung", "failed")
    # Calls that are seen to differ explain the waits that other formats can only describe.
    differ = any("calls" in finding.evidence for finding in findings)
    is_unknown = verdict.status == "unknown"
    return (not (is_bad and findings), not differ, not findings, not is_bad, is_unknown)


def _copy_missing(job: ParsedJob, other: ParsedJob) -> None:
    """Copies what only the other format knows: hosts, exits, and which ranks timed out."""
    job.is_stuck |= job.needs_timeout and bool(other.waited_us)
    if not other.has_global_ranks or not job.has_global_ranks:
        return
    size = job.world_size
    for rank, process in other.processes.items():
        own = job.processes.get(rank)
        if rank < size and process.host and not (own and own.host):
            job.processes[rank] = process
    ended = {entry.rank for entry in job.metadata if isinstance(entry, Ending)}
    job.metadata += [
        entry
        for entry in other.metadata
        if isinstance(entry, Ending) and entry.rank < size and entry.rank not in ended
    ]
    job.waited_us = job.waited_us or other.waited_us
    job.shows_waits |= bool(other.timed_out_ranks)
    for rank in other.timed_out_ranks - job.ranks_with_open():
        if rank < size:
            known = job.evidence.get(rank, RankEvidence.NONE)
            job.evidence[rank] = max(known, RankEvidence.WAITING)


def _copy_connections(job: ParsedJob, other: ParsedJob) -> None:
    connections = [entry for entry in other.metadata if isinstance(entry, Connection)]
    if connections and other.world_size <= job.world_size:
        job.metadata += connections
        job.groups = other.groups | job.groups


def _problems(reports: list[FileReport]) -> list[str]:
    """Words the files' problems. Damage comes first, since it can change the verdict."""
    reports = [report for report in reports if report.problem]
    reports.sort(key=lambda each: "cut short" not in str(each.problem))
    told = [
        f"{'Read part of' if each.format else 'Skipped'} {each.path}: {each.problem}."
        for each in reports[:_NAMED_PROBLEMS]
    ]
    more = len(reports) - len(told)
    return told + [f"{more:,} more could not be read in full, or at all."] * bool(more)


def _batches(name: str, job: ParsedJob, offline: OfflineInput) -> Iterator[Batch]:
    """Yields the job as agents would have sent it. Times are epoch times, so no offset applies."""
    end_us = offline.end_us  # that of each rank's last call, but a file's times can be in any order
    for events in chain(job.chunks(), [offline.open]):
        end_us = max(end_us, *(int(events[name].max(initial=0)) for name in EVENT_TIMES))
    clock = Clock(end_us, end_us, end_us)
    states = states_by_host(offline)
    nothing = HostState(*(np.zeros(0, dtype) for dtype in (HEARTBEAT, LANE, EVENT, LEAKS)))
    by_rank: dict[int, list[Metadata]] = {}
    for entry in job.all_metadata():
        by_rank.setdefault(entry.rank if isinstance(entry, RankMetadata) else -1, []).append(entry)
    origins = []
    for index, (host, state) in enumerate(states or [("", nothing)]):
        origins.append(Origin(name, f"files-{index}", host, job.world_size))
        # A rank's metadata go with its host's stream, which is where readers look up the host.
        own = [
            entry for rank in state.heartbeats["rank"].tolist() for entry in by_rank.pop(rank, [])
        ]
        yield Batch(origins[-1], clock, state, own)
    shared = [entry for left in by_rank.values() for entry in left]
    for start in range(0, len(shared), _METADATA_A_BATCH):
        yield Batch(origins[0], clock, nothing, shared[start : start + _METADATA_A_BATCH])
    number = 0
    # As from an agent, an operation that failed is both in the state and among the events.
    failed = offline.open.compress(offline.open["state"] == State.FAILED)
    for events in chain(job.chunks(), [failed]):
        events = events.take(np.argsort(events["enqueued_us"], kind="stable"))
        blocks = [
            (number := number + 1, encode_block(events[start : start + _EVENTS_A_BLOCK]))
            for start in range(0, len(events), _EVENTS_A_BLOCK)
        ]
        for start in range(0, len(blocks), _BLOCKS_A_BATCH):
            yield Batch(origins[0], clock, nothing, blocks=blocks[start : start + _BLOCKS_A_BATCH])
