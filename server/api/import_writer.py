"""Stores an upload that has been read: in the attempts that it completes, or as a new one."""

import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar

from rankwatch.protocol.batch import Origin
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.masking import mask_fields
from rankwatch.protocol.names import MAX_JOB_NAME_CHARS
from rankwatch.server.importers import upload
from rankwatch.server.importers.formats.recording import EARLIER_ATTEMPT, RecordedStream
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.store import Job, Store, ValidBatch
from rankwatch.server.store.backfill import BackfillResult, LateStream, backfill

_VERDICT_WAIT_S = 10.0
_POLL_PERIOD_S = 0.1

Item = TypeVar("Item")
_naming = threading.Lock()  # or two imports could pick one free name


class AbandonedError(Exception):
    """The client has left. Raised inside a transaction, it undoes it."""


@dataclass(frozen=True)
class StoredUpload:
    job: Job
    files: list[dict[str, Any]]
    note: str = ""  # for this answer alone


def store_upload(store: Store, folder: Path, team: str, abandoned: threading.Event) -> StoredUpload:
    """Store the upload in a folder. Raises UnusableError, TooLargeError and AbandonedError."""
    outcome, encoded = upload.read_answer(folder)
    recorded = [each for each in outcome.streams if each.recording.origin.job == outcome.name]
    files = {file["path"]: file for file in outcome.files}
    late = [_late_stream(each, team, files, abandoned) for each in recorded]
    added = backfill(store, late) if late else {}
    for stream in recorded:
        for file in (files[path] for path in stream.shown_paths):
            if stream.recording.origin in added and file["problem"] == EARLIER_ATTEMPT:
                file.update(format="recording", problem=None)
    ended = {each.recording.origin for each in recorded if each.has_ended}
    if job_ids := {added[origin].job_id for origin in ended & added.keys()}:
        _wait_for_verdicts(store, job_ids, abandoned)
    if late and late[-1].origin in added:
        for stream in (each for each in recorded if each.recording.origin not in added):
            for path in stream.shown_paths:
                files[path].update(format=None, problem="it fits no attempt on this server")
        with store.reading() as reader:
            job = reader.job_by_id(added[late[-1].origin].job_id)
        return StoredUpload(job, outcome.files, _added_note(added))
    with _naming:
        name = _free_name(store, outcome, team)
        batches = (
            _renamed(validate_batch(each, team), name) for each in _until(abandoned, encoded)
        )
        job = store.import_job(batches, outcome.verdict)
    notes = [_added_note(added)] if added else []
    if outcome.is_named and name != outcome.name:
        notes.append(f"{outcome.name} is live, so this import is stored as {name}.")
    return StoredUpload(job, outcome.files, " ".join(notes))


def _until(abandoned: threading.Event, items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        if abandoned.is_set():
            raise AbandonedError
        yield item
    if abandoned.is_set():  # while the last item, often the only one, was written
        raise AbandonedError


def _late_stream(
    stream: RecordedStream, team: str, files: dict[str, dict[str, Any]], abandoned: threading.Event
) -> LateStream:
    return LateStream(
        team=team,
        origin=stream.recording.origin,
        ranks=stream.ranks,
        started_us=stream.started_us,
        last_taken_us=stream.last_taken_us,
        offset_us=stream.recording.offset_us,
        batches=partial(_recorded_batches, stream, files[stream.shown_paths[0]], abandoned),
    )


def _recorded_batches(
    stream: RecordedStream, file: dict[str, Any], abandoned: threading.Event
) -> Iterator[ValidBatch]:
    """A stream's batches with nothing filled in: what a recording lacks, the server may have."""
    for data in _until(abandoned, stream.recording.encoded_batches()):
        try:
            batch = validate_batch(data)
        except FormatError as error:
            file["problem"] = f"a batch of its host was left out ({error})"
            continue
        if batch.origin == stream.recording.origin:
            batch.metadata = mask_fields(batch.metadata, ())
            yield batch


def _wait_for_verdicts(store: Store, job_ids: set[int], abandoned: threading.Event) -> None:
    """Wait a while for the monitor to settle attempts. One that lacks an ending never is."""
    deadline_s = time.monotonic() + _VERDICT_WAIT_S
    while time.monotonic() < deadline_s and not abandoned.wait(_POLL_PERIOD_S):
        with store.reading() as reader:
            if job_ids.isdisjoint(job.id for job in reader.unsettled_jobs()):
                return


def _added_note(added: dict[Origin, BackfillResult]) -> str:
    events = sum(each.events for each in added.values())
    attempts = len({each.job_id for each in added.values()})
    where = "the attempt" if attempts == 1 else f"{attempts} attempts"
    return f"Added {events:,} event{'s' * (events != 1)} to {where} that this server watched."


def _free_name(store: Store, outcome: upload.ImportResult, team: str) -> str:
    """Name an import. Only a given name is shared with other attempts, and with no live one."""
    with store.reading() as reader:
        stem, suffix = outcome.name, ""
        if outcome.is_named:
            if all(job.settled or job.imported for job in reader.jobs.attempts(stem, team)):
                return stem
            suffix = "-imported"
        suffixes = chain([suffix], (f"{suffix}-{number}" for number in count(2)))
        names = (stem[: MAX_JOB_NAME_CHARS - len(each)] + each for each in suffixes)
        return next(name for name in names if reader.job(name, team=team) is None)


def _renamed(batch: ValidBatch, name: str) -> ValidBatch:
    batch.origin = replace(batch.origin, job=name)
    return batch
