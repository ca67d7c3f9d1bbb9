"""Monitors one attempt: feeds its analysis and its rollups, and saves its verdicts."""

import time
from dataclasses import replace
from itertools import groupby
from statistics import median_high

from rankwatch.protocol.vocabulary import Activity
from rankwatch.server.analysis import JobState, Limits, Verdict
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.cadence import Cadence
from rankwatch.server.monitor.event_reader import EventReader
from rankwatch.server.monitor.feed import EventFeed, Feed
from rankwatch.server.monitor.step_progress import StepProgress
from rankwatch.server.monitor.summary_feed import SummaryFeed
from rankwatch.server.store import Job, SupersededError
from rankwatch.server.store.rows import Steps

GIVE_UP_US = 3_600_000_000  # an attempt that has been silent for this long is settled
_REPLAYED_BLOCKS = 4096  # after a restart, the analysis reads so many of the latest again
_REPLAYED_EVENTS = 500_000
_EARLIER_PAUSES = 64  # so many findings of earlier attempts teach where the job pauses
_CHECKPOINT_US = 10_000_000
_LONGEST_FEED_US = 1_000_000  # before a verdict is given without the rest of the events
_LONGEST_LAG_US = 30_000_000
_CLOCK_SLACK_US = 60_000_000
_RENEWAL_US = 5_000_000  # at most, between two saves of a verdict's expiry
_FRESH_SLACK_US = 3_000_000  # so that a running monitor finds a silent host before the expiry


class JobMonitor:
    """Holds one attempt's analysis and rollups, and how far each has read.

    Discard it after any exception, because it may have seen half of an update.
    """

    def __init__(
        self, events: EventReader, counters: Counters, job: Job, limits: Limits, now_us: int
    ) -> None:
        store = self._store = events.store
        self._limits = limits
        self._counters = counters
        self._job = job
        with store.reading() as reader:
            records = reader.records(job.id)
            earlier = reader.jobs.earlier_pauses(job, _EARLIER_PAUSES)
        self._job_state = JobState(job.world_size, limits, list(records), now_us, earlier)
        self._cadence = Cadence(self._job_state)
        self._saved = Verdict(status=job.status, records=records, note=job.note)
        self._saved_position = job.judged_position
        self._since_us = self._saved_us = self._news_us = self._caught_up_us = now_us
        self._read_us = 0  # when the states were last read, which is the time of their verdict
        self._owes_verdict = False
        self._position = 0  # of the states and metadata
        self._streams: dict[str, int] = {}  # when each last took its state
        self._fresh_until_us = job.fresh_until_us
        self._progress = StepProgress()
        self._saved_steps = Steps(None, None)
        start = job.position if job.imported else min(self._replay_start(), job.judged_position)
        is_summarized = self._job_state.is_summarized and not job.imported
        feed_type = SummaryFeed if is_summarized else EventFeed
        self._feed: Feed = feed_type(events, counters, job, self._job_state, start)

    @property
    def fencing_token(self) -> int:
        return self._job.fencing_token

    def has_any_stream(self, by_team: dict[str, set[str]]) -> bool:
        return not self._streams.keys().isdisjoint(by_team.get(self._job.team, ()))

    def resume(self, now_us: int) -> None:
        """Count the hosts' silence from now, because the server could not take their batches."""
        self._job_state.resume(now_us)
        self._since_us = now_us

    def update(self, job: Job, now_us: int) -> bool:
        """Read what is new, judge, and save the verdict. Returns whether the job is now settled.

        A large job's events take several calls, so that other jobs need not wait for them.
        """
        if not self._owes_verdict:
            has_news = job.position != self._position or not self._is_caught_up()
            idle_us = 0 if has_news else now_us - max(self._news_us, self._since_us)
            has_read_all = self._feed.position >= self._position
            if has_read_all and self._cadence.may_rest(now_us, self._read_us, idle_us):
                self._job_state.rest(now_us)
                if not self._is_caught_up():
                    self._feed.advance(self._position, self._read_us)
                    self._feed.save_rollups(now_us)
                return False
            self._read_us = now_us
            if has_news:
                self._news_us = now_us
                job = self._read_news(job, now_us)
        self._feed.advance(self._position, self._read_us)
        self._feed.skip_if_blocked(self._position, now_us)
        self._owes_verdict = (
            self._feed.position < self._position and now_us - self._read_us < _LONGEST_FEED_US
        )
        is_calm = self._feed.position >= self._position and self._cadence.may_skip_verdict(now_us)
        if self._owes_verdict or is_calm:
            self._feed.save_rollups(now_us)
            return False
        if job.imported:
            verdict, is_over = self._saved, True
        else:
            verdict = self._verdict(self._read_us)
            # The second condition gives agents time to find a server that was away for long.
            is_over = verdict.ended or (
                now_us - job.updated_us > GIVE_UP_US
                and now_us - self._since_us > 2 * self._limits.silent_after_us
            )
        settle = is_over and self._is_caught_up()
        self._feed.save_rollups(now_us, final=settle)
        return self._save(verdict, settle, now_us)

    def _is_caught_up(self) -> bool:
        return self._feed.is_caught_up(self._position)

    def _read_news(self, job: Job, now_us: int) -> Job:
        if job.imported:
            self._feed.position = job.position
        else:
            began_s = time.thread_time()
            job = self._read_states(now_us)
            self._counters.states_cpu_s += time.thread_time() - began_s
        self._position = job.position
        return job

    def _read_states(self, now_us: int) -> Job:
        """Give the analysis the hosts' new states and metadata. Returns the job as of then."""
        with self._store.reading() as reader:
            try:
                job = reader.job_by_id(self._job.id)  # as of this reader's moment
            except LookupError:
                raise SupersededError("the job has been deleted") from None
            streams = reader.streams(job.id, self._position)
            metadata = reader.metadata(job.id, self._position)
        periods_us = []
        for stream in streams:
            report = stream.report()
            if stream.reported_us > now_us + _CLOCK_SLACK_US:  # our clock has been set back since
                report = report._replace(offset_us=self._since_us - stream.taken_us)
            periods_us.append(stream.taken_us - self._streams.get(stream.stream, stream.taken_us))
            self._streams[stream.stream] = stream.taken_us
            self._job_state.observe_report(stream.stream, report)
        if streams:
            self._feed.report_period_us = median_high(periods_us)
        for offset_us, stored in groupby(metadata, lambda each: each.offset_us):
            self._job_state.observe_metadata([each.entry for each in stored], offset_us)
        return job

    def _verdict(self, now_us: int) -> Verdict:
        """Judge the job. An analysis that has lagged for long skips to the latest events."""
        self._feed.is_behind = self._feed.position < self._position
        if not self._feed.is_behind:
            self._caught_up_us = now_us
        elif now_us - self._caught_up_us > _LONGEST_LAG_US:
            # A hang is told from the states alone, but a proof waits for the events.
            if (tail := self._replay_start()) > self._feed.position:
                self._feed.skip_to(tail)
            self._caught_up_us = now_us
        began_s, reports = time.thread_time(), self._job_state.reports
        self._progress.observe(int(reports.heartbeats.rows["step"].max()), reports.latest_us)
        verdict = self._job_state.judge(now_us, events_are_missing=self._feed.is_behind)
        self._cadence.note_verdict(now_us)
        if self._job_state.is_summarized:
            self._counters.verdicts += 1
            self._counters.verdicts_cpu_s += time.thread_time() - began_s
        return verdict

    def _evidence_us(self, now_us: int) -> int:
        """The time of the reports that the verdict rests on.

        While the hosts' silence is excused, the analysis names no silent host. The oldest report
        of a running rank then counts.
        """
        latest_us = self._job_state.reports.latest_us
        if now_us - self._since_us > self._limits.silent_after_us:
            return latest_us
        rows, taken_us, *_ = self._job_state.reports.heartbeats
        is_running = (rows["joined"] != 0) & (rows["activity"] != Activity.ENDED)
        return int(taken_us[is_running].min(initial=latest_us))

    def _replay_start(self) -> int:
        with self._store.reading() as reader:
            return reader.tail_start(self._job.id, _REPLAYED_BLOCKS, _REPLAYED_EVENTS)

    def _save(self, verdict: Verdict, settle: bool, now_us: int) -> bool:
        """Save a verdict that has changed or is about to expire. Returns whether it settled."""
        position = self._feed.position
        checkpoint = position != self._saved_position and now_us - self._saved_us > _CHECKPOINT_US
        silent_after_us = self._limits.silent_after_us
        renewal_us = min(silent_after_us // 2, _RENEWAL_US)
        fresh_until_us = self._evidence_us(now_us) + silent_after_us + renewal_us + _FRESH_SLACK_US
        renew = abs(fresh_until_us - self._fresh_until_us) >= renewal_us and not self._job.imported
        steps = self._progress.steps(verdict.status)
        is_news = verdict != self._saved or steps.count(None) != self._saved_steps.count(None)
        if not (settle or checkpoint or renew or is_news):
            return False
        self._saved_steps = steps
        self._fresh_until_us = fresh_until_us
        saved = self._saved.records
        self._saved = replace(verdict, records=list(verdict.records))
        self._saved_position, self._saved_us = position, now_us
        return self._store.save_verdict(
            self._job.id,
            verdict,
            position,
            settle=settle,
            saved=saved,
            fencing_token=self.fencing_token,
            fresh_until_us=fresh_until_us,
            steps=steps,
        )
