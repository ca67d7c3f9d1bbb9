"""Follows the server's kill orders for one stream, and checks each against what it sees itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rankwatch.client.agent.collect.host import HostStream
from rankwatch.client.agent.collect.process import environment_of, monotonic_us
from rankwatch.client.agent.collect.rank import LaunchedRank
from rankwatch.client.agent.kill.evidence import EvidenceCollector
from rankwatch.client.agent.kill.signals import kill_processes
from rankwatch.protocol.kill_order import ORDER_LIFETIME_US, KillOrder
from rankwatch.protocol.metadata import HostKill
from rankwatch.protocol.names import format_ranks
from rankwatch.protocol.tables import Table
from rankwatch.protocol.vocabulary import Activity

_POSITION = ["rank", "progress_us", "began_us", "step"]
_WORKING = (Activity.COMPUTING, Activity.DOING_IO)
_WAKING_US = 3_000_000  # the reports behind an order must cover so much of a woken rank's work


@dataclass
class _Preparation:
    order: KillOrder  # as it first came
    heartbeats: Table  # when the order first came
    evidence: EvidenceCollector
    report: HostKill | None = None  # once the evidence is queued
    woke_us: int = 0


class KillExecutor:
    def __init__(self, stream: HostStream, collect: Callable[[], None]) -> None:
        """`collect` reads the ranks again."""
        self._stream = stream
        self._collect = collect
        self._preparation: _Preparation | None = None

    def follow(self, order: KillOrder) -> str:
        """Does what the order allows by now. After a kill it returns a line for the user."""
        stream, current = self._stream, self._preparation
        if not all(rank.identity.kill_after_s for rank in stream.ranks.values()):
            return ""
        if monotonic_us() >= order.expires_us or (current and _has_killed(current)):
            return ""
        if current is None or current.order.id != order.id:
            # A stream that had no part in the hang may be the job's restart.
            if order.step != "finish":
                heartbeats = stream.heartbeats.copy()
                self._preparation = _Preparation(order, heartbeats, EvidenceCollector(stream))
            return ""
        if current.report is None and (current.evidence.poll() or order.step == "finish"):
            self._collect()  # so that the stacks are queued before the report
            stacks, dumps = current.evidence.stacks, current.evidence.dumps
            current.report = HostKill(min(stream.ranks), order.id, stacks, dumps)
            stream.queue.add_metadata(current.report)
        if current.report is None or order.step == "prepare":
            return ""
        self._collect()
        if order.step == "kill" and not self._is_still(current, order):
            return ""
        if monotonic_us() >= order.expires_us or not (killed := self._kill(current)):
            return ""
        current.report = replace(current.report, killed_us=monotonic_us(), killed=killed)
        stream.queue.add_metadata(current.report)
        ranks = f"rank{'s' * (len(killed) > 1)} {format_ranks(killed, strides=False)}"
        return f"killed {ranks}, as --on-hang asks. {current.order.reason}"

    def _is_still(self, current: _Preparation, order: KillOrder) -> bool:
        """Whether no rank has moved since the order first came, or has just begun to work."""
        before, now, now_us = current.heartbeats, self._stream.heartbeats, monotonic_us()
        if before[_POSITION].tolist() != now[_POSITION].tolist():
            return False
        has_woken = np.isin(now["activity"], _WORKING) & ~np.isin(before["activity"], _WORKING)
        has_woken |= (before["activity"] == Activity.STOPPED) & (
            now["activity"] != Activity.STOPPED
        )
        if has_woken.any():
            before["activity"][has_woken], current.woke_us = now["activity"][has_woken], now_us
        after_s = max(rank.identity.kill_after_s for rank in self._stream.ranks.values())
        still_us = now_us - int(now["progress_us"].max())
        # A large job's reports and verdicts are seconds apart, so the time here would not do.
        reported_us = order.expires_us - ORDER_LIFETIME_US
        return still_us >= after_s * 1e6 and reported_us - current.woke_us > _WAKING_US

    def _kill(self, current: _Preparation) -> list[int]:
        stream, known = self._stream, set(current.heartbeats["rank"].tolist())
        ranks = [*stream.ranks.values(), *filter(self._has_asked, stream.launched.values())]
        pids = kill_processes([rank.process for rank in ranks if rank.rank in known])
        return sorted(rank.rank for rank in ranks if rank.process.pid in pids)

    def _has_asked(self, launched: LaunchedRank) -> bool:
        """Whether a process that has not joined was started for this job, and with this option."""
        environ = environment_of(launched.process.pid)
        asked = environ.get("RANKWATCH_JOB"), environ.get("RANKWATCH_ON_HANG")
        return asked == (self._stream.origin.job, "kill")


def _has_killed(preparation: _Preparation) -> bool:
    return preparation.report is not None and bool(preparation.report.killed_us)
