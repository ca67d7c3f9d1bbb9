"""What the rules need to know of a job's finished events, from the events or their summaries."""

from rankwatch.matching.blocked_time import BlockedTime
from rankwatch.matching.buffer import Matches
from rankwatch.matching.groups import Groups
from rankwatch.matching.lateness import Lateness
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import BlockSummary
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE
from rankwatch.server.analysis.matching.differences import Differences
from rankwatch.server.analysis.matching.member_totals import MemberTotals
from rankwatch.server.analysis.matching.swaps import Swaps
from rankwatch.server.analysis.state.call_stacks import CallStacks
from rankwatch.server.analysis.state.pace import Pace
from rankwatch.server.analysis.state.rhythm import Rhythm
from rankwatch.server.analysis.state.work import RecentWork


class EventHistory:
    def __init__(self, world_size: int, sites: CallStacks, is_summarized: bool) -> None:
        self.differences = Differences(world_size, is_summarized)
        self.swaps = Swaps(sites)
        self.member_totals = MemberTotals()
        self.work = RecentWork(world_size)
        self.pace = Pace()
        self.rhythm = Rhythm()
        self._lateness = Lateness()
        self._blocked_time = BlockedTime()

    def compare(self, events: Events, groups: Groups) -> Matches:
        """Looks only for calls that differ. Returns the matches that are now complete."""
        complete = self.differences.add(events, groups)
        self.swaps.add(complete)
        return complete

    def add(self, events: Events, groups: Groups, host: Column) -> None:
        complete = self.compare(events, groups)
        late = self._lateness.find(complete, groups, host)
        # Calls whose end was seen late count too: a rank that may have waited is not blamed.
        communicates = (events.calls["op"] < FIRST_LIFECYCLE).take(events["call"])
        blocked = self._blocked_time.measure(events, communicates)
        self.member_totals.add(events, blocked, complete, late)
        self.work.add(events, blocked)
        self.pace.add(events, blocked, complete)
        self.rhythm.add(events)

    def add_sums(self, summary: BlockSummary, groups: Groups) -> None:
        """Takes a summary whose calls have all been settled."""
        self.member_totals.add_summary(summary, groups)
        self.work.add_summary(summary)
        self.pace.add_summary(summary)
        self.rhythm.add(Events.of(summary.followed))
