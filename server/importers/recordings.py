"""Replays rankwatch's own recordings through the judge, as a server would have heard them."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from rankwatch.protocol import validation
from rankwatch.protocol.batch import Batch
from rankwatch.protocol.blocks import decode_block
from rankwatch.protocol.recording import Part, Recording, join_parts, open_part, replay
from rankwatch.protocol.tables import EVENT_TIMES, LOSS_REASONS, shift_times
from rankwatch.server.analysis import Judge, Limits, Verdict
from rankwatch.server.analysis.findings import SETTLE_US
from rankwatch.server.importers.errors import FormatError, UnusableError
from rankwatch.server.importers.sources import FileReport, Source

_JUDGING_PERIOD_US = 1_000_000


class Recordings:
    def __init__(self, scratch_folder: str) -> None:
        self._scratch_folder = scratch_folder
        self._parts: list[Part] = []
        self._reports: dict[str, FileReport] = {}

    def read(self, source: Source) -> None:
        """Raises FormatError."""
        path = source.disk_path
        if path is None:  # a replay reads its streams side by side
            with tempfile.NamedTemporaryFile(dir=self._scratch_folder, delete=False) as copy:
                shutil.copyfileobj(source, copy)
            path = copy.name
        self._parts.append(open_part(path))
        self._reports[path] = source.report

    def latest_attempt(self) -> "Replay | None":
        recordings = join_parts(self._parts)
        if not recordings:
            return None
        if len(names := sorted({each.origin.job for each in recordings})) > 1:
            raise UnusableError(
                f"these are recordings of {len(names)} jobs ({', '.join(names[:5])}); "
                "name the files of one"
            )
        attempt: list[Recording] = []
        ranks: set[int] = set()
        latest = recordings[-1].origin
        for recording in reversed(recordings):
            origin, own = recording.origin, _joined_ranks(recording)
            is_alike = (origin.launch, origin.world_size) == (latest.launch, latest.world_size)
            if is_alike and ranks.isdisjoint(own):  # a restart brings a rank again
                attempt.append(recording)
                ranks |= own
                continue
            for part in recording.parts:
                report = self._reports[os.fspath(part.path)]
                report.format = None
                report.complain("it records an earlier attempt of the job")
        return Replay(attempt, self._reports)


def _joined_ranks(recording: Recording) -> set[int]:
    ranks: set[int] = set()
    for batch in Recording(recording.origin, recording.parts[-1:]).batches():
        pulses = batch.state.pulses
        ranks.update(pulses["rank"][pulses["joined"] != 0].tolist())
    return ranks


class Replay:
    """One attempt. Judging it fills in the counts."""

    def __init__(self, recordings: list[Recording], reports: dict[str, FileReport]) -> None:
        self._recordings, self._reports = recordings, reports
        self.origin = recordings[0].origin
        self.events = self.started_us = self.updated_us = 0
        self.dropped: dict[str, int] = {}

    def batches(self) -> Iterator[Batch]:
        """Without the blocks that a server would refuse."""
        for batch in replay(self._recordings):
            kept = [block for block in batch.blocks if self._is_valid(block[1])]
            yield replace(batch, blocks=kept)

    def _is_valid(self, block: bytes) -> bool:
        try:
            validation.check_events(decode_block(block), self.origin.world_size)
        except FormatError:
            return False
        return True

    def judge(self) -> Verdict | None:
        """None if it holds no batch. It is judged at its last one, which may not be the end."""
        judge: Judge | None = None
        latest: dict[str, Batch] = {}
        judged_us = 0
        for batch in self.batches():
            clock, origin = batch.clock, batch.origin
            now_us, offset_us = clock.sent_epoch_us, clock.sent_epoch_us - clock.sent_us
            if judge is None:
                judge, self.started_us = Judge(origin.world_size, Limits(), (), now_us), now_us
            elif now_us - judged_us >= _JUDGING_PERIOD_US:
                judge.judge(judged_us := self.updated_us)
            latest[origin.stream], self.updated_us = batch, max(self.updated_us, now_us)
            judge.observe_host(
                origin.stream, origin.host, batch.state, clock.taken_us, offset_us, batch.behind
            )
            judge.observe_facts(batch.facts, offset_us)
            for _, block in batch.blocks:
                events = shift_times(decode_block(block), EVENT_TIMES, offset_us)
                self.events += len(events)
                judge.observe_events(events)
        self._report_problems()
        if judge is None:
            return None
        for name, reason in LOSS_REASONS.items():
            self.dropped[reason] = sum(int(b.state.pulses[name].sum()) for b in latest.values())
        judge.judge(self.updated_us)
        return judge.judge(self.updated_us + SETTLE_US)

    def _report_problems(self) -> None:
        for recording in self._recordings:
            for problem in recording.problems:
                for path in (os.fspath(part.path) for part in recording.parts):
                    if problem.startswith(f"{path}: "):
                        self._reports[path].complain(problem.removeprefix(f"{path}: "))
