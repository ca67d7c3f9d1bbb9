"""Keeps what one attempt's agents have reported, in any order, and runs the analysis on it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from rankwatch.matching.buffer import are_messages
from rankwatch.matching.groups import Groups
from rankwatch.protocol.batch import HostState, is_newer, pack_state
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import (
    Connection,
    DeviceError,
    Ending,
    Group,
    Handling,
    HardwareEvent,
    HostKill,
    Links,
    Loss,
    Member,
    Metadata,
    Process,
    RasReport,
    Site,
    Splits,
    Stack,
)
from rankwatch.protocol.names import count_ranks
from rankwatch.protocol.tables import Table
from rankwatch.protocol.vocabulary import Activity, Op, State
from rankwatch.server.analysis.engine import analyze
from rankwatch.server.analysis.findings import Finding, Limits, Record, Verdict
from rankwatch.server.analysis.kill_planner import KillPlanner
from rankwatch.server.analysis.lifecycle import FindingHistory
from rankwatch.server.analysis.matching.summary_matcher import (
    Arrived,
    Map,
    Progress,
    SummaryMatcher,
)
from rankwatch.server.analysis.state.call_stacks import CallStacks
from rankwatch.server.analysis.state.communicators import Communicators
from rankwatch.server.analysis.state.event_history import EventHistory
from rankwatch.server.analysis.state.hardware_log import HardwareLog
from rankwatch.server.analysis.state.host_reports import Heartbeats, HostReports, Report
from rankwatch.server.analysis.state.pauses import PauseHistory
from rankwatch.server.analysis.state.snapshot import Frontier, Snapshot

# Beyond these, a job's further groups and sites are counted, and stay unknown.
MAX_GROUPS = 1 << 16
MAX_MEMBERS = 1 << 23  # summed over its groups
MAX_SITES = 1 << 18
MAX_LOSSES = 1 << 18
_RANKS_A_TREND_SECOND = 8192  # trends change slowly and cost much, so a huge job's are kept a while


class JobState:
    def __init__(
        self,
        world_size: int,
        limits: Limits,
        history: Sequence[Record],
        watching_since_us: int,
        earlier: Iterable[Record] = (),
    ) -> None:
        """`history` has this attempt's stored findings, and `earlier` those of earlier attempts."""
        self.world_size = world_size
        self.limits = limits
        self.is_summarized = world_size > limits.summarize_above_ranks
        self._history = FindingHistory(history)
        self._kill_planner = KillPlanner(self._history)
        self._pause_history = PauseHistory([*earlier, *history])
        self._own_hang_after_s = 0.0
        self._trends: list[Finding] | None = None
        self._trends_us = 0
        self.has_news = False  # metadata or differing calls have come since the last verdict
        self.was_calm = False  # at the last verdict, nothing hinted at trouble
        self._trend_period_us = world_size // _RANKS_A_TREND_SECOND * 1_000_000
        self._watching_since_us = self._judged_us = watching_since_us
        self._report_of_stream: dict[str, Report] = {}
        self._reports: HostReports | None = None
        self._group_metadata: dict[int, Group] = {}
        self._groups = Groups([], world_size)
        self._has_new_groups = False
        self._members = 0
        self._sites = CallStacks()
        self._processes: dict[int, Process] = {}
        self._endings: dict[int, Ending] = {}
        self._handlings: dict[int, Handling] = {}
        self._device_errors: dict[int, DeviceError] = {}
        self._stacks: dict[int, Stack] = {}
        self._splits: dict[int, Splits] = {}
        self._communicators = Communicators()
        self._links: dict[int, Links] = {}
        self._ras: dict[int, RasReport] = {}
        self._hardware = HardwareLog()
        self._failed_connections: dict[int, Connection] = {}
        self._losses: dict[str, Loss] = {}
        self._ignored_groups = self._ignored_sites = 0
        self._new_events: list[Events] = []
        self._events = EventHistory(world_size, self._sites, self.is_summarized)
        self._summaries = SummaryMatcher(world_size)

    def observe_host(
        self, stream: str, host: str, state: HostState, taken_us: int, offset_us: int, behind: bool
    ) -> None:
        """Takes a host's state. Its times are the host's; `offset_us` moves them to the
        server's."""
        packed_state = memoryview(pack_state(state))
        self.observe_report(stream, Report(host, packed_state, taken_us, offset_us, behind))

    def observe_report(self, stream: str, report: Report) -> None:
        known_us = self._report_of_stream.get(stream, report).taken_us
        if report.taken_us == known_us or is_newer(report.taken_us, known_us):
            self._report_of_stream[stream], self._reports = report, None

    @property
    def reports(self) -> HostReports:
        if self._reports is None:
            self._reports = HostReports(self._report_of_stream.values(), self.world_size)
        return self._reports

    def observe_metadata(self, metadata: Iterable[Metadata], offset_us: int = 0) -> None:
        """Takes metadata. It keeps its host's times, so a better estimate of that clock applies."""
        for entry in metadata:
            self.has_news = True
            if isinstance(entry, Group):
                if self._group_metadata.get(entry.id) != entry:
                    self._observe_group(entry)
            elif isinstance(entry, Site):
                if len(self._sites) < MAX_SITES:
                    self._sites.add(entry)
                else:
                    self._ignored_sites += entry.id not in self._sites
            elif isinstance(entry, Process):
                self._processes[entry.rank] = entry
                self._kill_planner.observe(entry)
                if entry.hang_after_s > self._own_hang_after_s:  # if ranks differ, the longest
                    self._own_hang_after_s = entry.hang_after_s
                    self.limits = self.limits.for_job(entry.hang_after_s)
            elif isinstance(entry, Ending):
                if entry.exited_us or not self._endings.get(entry.rank, entry).exited_us:
                    self._endings[entry.rank] = entry
            elif isinstance(entry, HostKill):
                self._kill_planner.observe(entry)
            elif isinstance(entry, Handling):
                self._handlings[entry.rank] = entry
            elif isinstance(entry, DeviceError):
                self._device_errors[entry.rank] = entry
            elif isinstance(entry, Loss):
                if len(self._losses) < MAX_LOSSES or entry.key in self._losses:
                    self._losses[entry.key] = entry
            elif isinstance(entry, Stack):
                self._stacks[entry.rank] = entry
            elif isinstance(entry, Splits):
                self._splits[entry.rank] = entry
            elif isinstance(entry, Member):
                if group := self._communicators.add(entry):
                    self._observe_group(group)
            elif isinstance(entry, Links):
                self._links[entry.rank] = entry
            elif isinstance(entry, HardwareEvent):
                self._hardware.add(entry, self.world_size)
            elif isinstance(entry, RasReport):
                self._ras[entry.rank] = entry
            elif isinstance(entry, Connection) and entry.state == "failed":
                self._failed_connections[entry.rank] = entry

    def _observe_group(self, entry: Group) -> None:
        earlier = self._group_metadata.get(entry.id)
        members = self._members + count_ranks(entry.members)
        members -= count_ranks(earlier.members) if earlier else 0
        if members <= MAX_MEMBERS and (earlier or len(self._group_metadata) < MAX_GROUPS):
            self._group_metadata[entry.id], self._members, self._has_new_groups = (
                entry,
                members,
                True,
            )
        else:
            self._ignored_groups += 1

    def observe_events(self, events: Events) -> None:
        """Finished events, each once, already on the server's clock."""
        self._new_events.append(events)

    def digest(self) -> None:
        """Work through the events observed so far, as `snapshot` would. It bounds their memory."""
        if self._has_new_groups:
            self._groups = Groups(self._group_metadata.values(), self.world_size)
        if self._new_events or self._has_new_groups:
            events = self._communicators.translate_events(Events.join(self._new_events))
            self._new_events, self._has_new_groups = [], False
            self._events.add(events, self._groups, self.reports.heartbeats.host)

    def observe_summaries(
        self, arrived: Sequence[Arrived], now_us: int, map_all: Map = map
    ) -> None:
        """A large job's events, as summaries. Their calls wait for `settle_summaries`."""
        self.digest()
        self._summaries.add(arrived, self._communicators.translate, self._groups, now_us, map_all)

    def settle_summaries(self, expired_us: int, map_all: Map = map) -> Progress:
        """Compares the calls whose peers have come, and those that were observed before a time."""
        progress = self._summaries.settle(expired_us, map_all)
        if len(progress.suspects):
            suspects = self._communicators.translate_events(progress.suspects)
            complete = self._events.compare(suspects, self._groups)
            self.has_news |= progress.has_differences or len(complete) > 0
        for summary in progress.finished:
            self._events.add_sums(summary, self._groups)
        return progress

    @property
    def groups(self) -> Groups:
        return self._groups

    def resume(self, now_us: int) -> None:
        """Count hosts' silence from now, because the server could take no reports before."""
        self._watching_since_us = now_us

    def rest(self, now_us: int) -> None:
        """Record that the server still takes reports, although it asks for no verdict now."""
        if now_us - self._judged_us > self.limits.silent_after_us:  # we were the ones away
            self.resume(now_us)
        self._judged_us = now_us

    def judge(self, now_us: int, *, events_are_missing: bool = False) -> Verdict:
        self.rest(now_us)
        snapshot = self.snapshot()
        if events_are_missing:
            snapshot = replace(snapshot, behind=True)
        if self._history.silence_found_us > now_us:  # our clock has been set back since
            snapshot = replace(snapshot, known_silent_us=0)
        has_ended = (snapshot.heartbeats["activity"] == Activity.ENDED).all()
        if has_ended or not 0 <= now_us - self._trends_us < self._trend_period_us:
            self._trends, self._trends_us = None, now_us
        diagnosis = analyze(snapshot, now_us, self.limits, self._trends)
        self.was_calm = not (self.has_news or snapshot.behind or diagnosis.may_be_in_trouble)
        self._trends, self.has_news = diagnosis.trends, False
        if not diagnosis.is_failing:  # a dying rank's last moves are no recovery
            ended = self._pause_history.end_pauses(diagnosis.progress_us)
            diagnosis = replace(diagnosis, ended_pauses=ended)
        self._pause_history.observe(diagnosis.pauses)
        return self._kill_planner.advance(diagnosis, now_us)

    def _suspects(self, open_events: Table, heartbeats: Heartbeats) -> tuple[Table, Table]:
        """With the peers of stuck calls that summaries hold: a verdict cannot wait."""
        unmatched, messages = self._events.differences.suspects(open_events)
        if self._summaries.is_empty:
            return unmatched, messages
        rank = open_events["rank"]
        open_us = heartbeats.taken_us.take(rank) - open_events["enqueued_us"]
        has_ended = (heartbeats.rows["activity"] == Activity.ENDED).take(rank)
        is_stuck = (open_us >= self.limits.hang_after_us // 4) | has_ended
        is_stuck |= open_events["state"] == State.FAILED
        peers = self._communicators.translate(self._summaries.peers_of(open_events[is_stuck]))
        is_message = are_messages(peers["op"])
        return np.append(unmatched, peers[~is_message]), np.append(messages, peers[is_message])

    def snapshot(self) -> Snapshot:
        self.digest()
        groups, reports, heartbeats = self._groups, self.reports.reports, self.reports.heartbeats
        open_events = self.reports.table("open")
        open_events = self._communicators.translate_open(open_events, self._processes)
        lanes = self._communicators.translate(self.reports.table("lanes"))
        is_span = open_events["op"] == Op.SPAN
        spans = open_events.compress(is_span)
        open_events = open_events.compress(~is_span) if len(spans) else open_events
        open_group = groups.index_of(open_events["group"])
        unmatched, messages = self._suspects(open_events, heartbeats)
        return Snapshot(
            heartbeats=heartbeats.rows,
            taken_us=heartbeats.taken_us,
            offset_us=heartbeats.offset_us,
            host=heartbeats.host,
            hosts=[report.host for report in reports],
            groups=groups,
            frontier=Frontier.of(lanes, groups),
            open=open_events,
            open_slot=groups.slot_of(open_group, open_events["rank"]),
            unmatched=unmatched,
            diverged=list(self._events.differences.diverged.values()),
            messages=messages,
            member_totals=self._events.member_totals.rows,
            work=self._events.work.epochs,
            pace=self._events.pace.points,
            leaks=self.reports.table("leaks"),
            spans=spans,
            rhythm=self._events.rhythm,
            pause_history=self._pause_history,
            swaps=self._events.swaps.found,
            sites=self._sites,
            processes=self._processes,
            endings=self._endings,
            handlings=self._handlings,
            device_errors=self._device_errors,
            stacks=self._stacks,
            splits=self._splits,
            links=self._links,
            ras=self._ras,
            hardware=self._hardware,
            failed_connections=self._failed_connections,
            losses=self._losses,
            uncompared=self._events.differences.uncompared,
            ignored_groups=self._ignored_groups,
            ignored_sites=self._ignored_sites,
            behind=any(report.behind for report in reports),
            watching_since_us=self._watching_since_us,
            known_silent_us=self._history.silence_found_us - self.limits.silent_after_us,
            open_culprits=self._history.open_culprits,
        )
