"""Chooses the cause among the failures that logs state, and the ranks that it belongs to.

One fault makes many errors: peers lose their connections, and launchers kill the rest. So each
failure gets a strength, and the strongest counts. The order of lines only breaks ties.
"""

import re
import signal
from dataclasses import dataclass
from enum import IntEnum, auto

from rankwatch.server.analysis.known_errors import KNOWN_ERRORS
from rankwatch.server.analysis.offline.log_evidence import (
    LogEvidence,
    LoggedFailure,
    LogLine,
    short_host,
)

OWN_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_TRAINING_PROCESS = re.compile(r"(\(|task=)(python|pt_|ray::)")
_CONSEQUENCES = ("peer", "timeout", "network", "rendezvous")


class Strength(IntEnum):
    """The strongest comes first."""

    HARDWARE = auto()
    OUT_OF_MEMORY = auto()
    SETUP = auto()
    EXCEPTION = auto()
    SIGNAL = auto()
    UNPLACED_EXCEPTION = auto()  # of no known rank, or printed while the job was being stopped
    XID_BY_BUS = auto()  # of the rank's GPU and of the job's time, but not under its pid
    NETWORK = auto()
    EXIT_STATUS = auto()
    # From here on, a finding from the ranks' collectives says more.
    RENDEZVOUS = auto()
    STOP = auto()
    SYMPTOM = auto()
    BARE_EXIT = auto()
    UNCONFIRMED = auto()


@dataclass(frozen=True)
class LoggedCause:
    strength: Strength
    failures: list[LoggedFailure]  # alike; the first is the one to describe
    culprits: list[int]
    related: list[LoggedFailure]  # what else the logs say of the same processes


class CauseSearch:
    def __init__(self, log: LogEvidence) -> None:
        self._log = log
        self._stops: dict[str, LogLine] = {}  # by file: where the job was stopped from outside
        self._first_waits: dict[str, LogLine] = {}
        for line in sorted(log.waits.values(), key=lambda each: each.line):
            self._first_waits.setdefault(line.file, line)
        first_errors: dict[int | None, LoggedFailure] = {}
        for each in log.failures:
            if each.source == "scheduler" and each.blame == "scheduler":
                self._stops.setdefault(each.line.file, each.line)
            elif each.source == "exception":
                first_errors.setdefault(each.rank, each)
        self._first_exits = {
            each.line.file: each.line for each in reversed(log.failures) if each.source == "exit"
        }
        lost = {rank for rank, each in first_errors.items() if each.blame in _CONSEQUENCES}
        self.victims = {rank for rank in lost if rank is not None} | log.waits.keys()
        self._has_unplaced_victims = any(
            each.rank is None and each.blame in _CONSEQUENCES for each in log.failures
        )
        self._exits = [e for e in log.failures if e.source == "exit" and not self._was_stopped(e)]
        self._ended = {each.rank for each in self._exits if each.rank is not None} - self.victims
        # An exception of no known rank counts if some process ended in a way that it explains.
        self._lacks_an_exception = not log.waits and any(
            (each.code or each.signal == signal.SIGABRT)
            and (each.rank is None or each.rank not in first_errors)
            for each in self._exits
        )

    def find(self) -> LoggedCause | None:
        rated = [(s, each) for each in self._log.failures if (s := self.strength_of(each))]
        if not rated:
            return None
        strength = min(s for s, _ in rated)
        best = [each for s, each in rated if s == strength]
        first = min(best, key=_preference)
        if strength >= Strength.UNPLACED_EXCEPTION and first.error and first.rank is None:
            # An earlier one may have been caught.
            first = [each for each in best if each.error and each.blame == first.blame][-1]
        alike = [first, *(e for e in best if e is not first and _kind(e) == _kind(first))]
        culprits = self._culprits(strength, alike)
        related = [e for e in self._log.failures if self._is_related(e, first, culprits)]
        return LoggedCause(strength, alike, sorted(culprits), related)

    def strength_of(self, failure: LoggedFailure) -> Strength | None:
        """Returns None for a failure that says nothing of the cause."""
        blame, source = failure.blame, failure.source
        if blame == "nobody":
            return None
        if source == "kernel":
            return _strength_of_kernel_line(failure)
        if source == "scheduler":
            earlier = self._first_exits.get(failure.line.file)
            is_bare = failure.signal or (
                "CANCELLED" in failure.message and "DUE" not in failure.message
            )
            if is_bare and earlier and failure.line.is_after(earlier):
                return None  # srun stops the job when a task has failed
            by_blame = {"memory": Strength.OUT_OF_MEMORY, "hardware": Strength.SIGNAL}
            return by_blame.get(blame, Strength.STOP)
        if source == "ras":
            return Strength.EXIT_STATUS
        if source == "exit":
            return self._strength_of_exit(failure)
        if blame == "hardware":
            return Strength.HARDWARE
        if self._follows_a_stop(failure):
            return None
        is_fatal = failure.is_certain or failure.is_last or self._lacks_an_exception
        if not is_fatal and blame not in ("peer", "timeout", "rendezvous"):
            return Strength.UNCONFIRMED
        if blame in ("setup", "network", "rendezvous"):
            return Strength[blame.upper()]
        if blame in _CONSEQUENCES or failure.rank in self.victims:
            return Strength.SYMPTOM
        if failure.rank is not None and failure.is_certain and not failure.is_late:
            return Strength.EXCEPTION
        return Strength.UNPLACED_EXCEPTION

    def _strength_of_exit(self, failure: LoggedFailure) -> Strength | None:
        if self._was_stopped(failure):
            return Strength.BARE_EXIT if failure.blame == "scheduler" else None
        waited = self._first_waits.get(failure.line.file)
        if failure.rank in self.victims or (
            failure.rank is None and waited and failure.line.is_after(waited)
        ):
            return Strength.BARE_EXIT
        if failure.signal in OWN_SIGNALS:
            return Strength.SIGNAL
        # Peers that only lost a connection end in the same way, so it needs more to be a cause.
        if failure.rank is None or self._has_unplaced_victims or self._log.waits:
            return Strength.BARE_EXIT
        is_usual = failure.code == 1 or failure.signal
        if (is_usual and len(self._ended) > 1) or (failure.signal and not self.victims):
            return Strength.BARE_EXIT
        return Strength.EXIT_STATUS

    def _was_stopped(self, failure: LoggedFailure) -> bool:
        """Whether a launcher or the scheduler ended this process."""
        return (
            self._was_signalled(failure)
            or failure.blame == "scheduler"
            or self._follows_a_stop(failure)
        )

    def _follows_a_stop(self, failure: LoggedFailure) -> bool:
        stop = self._stops.get(failure.line.file)
        return stop is not None and failure.line.is_after(stop)

    def _culprits(self, strength: Strength, alike: list[LoggedFailure]) -> set[int]:
        first = alike[0]
        if strength > Strength.EXIT_STATUS or strength in (Strength.SETUP, Strength.NETWORK):
            return set()
        ranks = {each.rank for each in alike if each.rank is not None}
        if strength == Strength.OUT_OF_MEMORY:
            # Slurm and Kubernetes name a task or a pod, and any of its processes may be the one.
            killed = {e.rank for e in self._log.failures if _shows_lack_of_memory(e, first)}
            killed -= {e.rank for e in self._log.failures if e.signal and self._was_signalled(e)}
            ranks = ranks.union(*(each.suspects for each in alike))
            is_exact = first.source == "kernel"
            placed = {rank for rank in killed if rank is not None and not is_exact}
            return placed or ranks - self.victims
        if not ranks and first.error:
            # One exception and one rank that failed belong together.
            return self._ended if len(self._ended) == len(alike) == 1 else set()
        return ranks

    def _was_signalled(self, failure: LoggedFailure) -> bool:
        return (failure.line.file, failure.pid) in self._log.stopped_pids

    def _is_related(self, each: LoggedFailure, first: LoggedFailure, culprits: set[int]) -> bool:
        if each is first or each.blame == "nobody":
            return False
        if each.rank in culprits or each.suspects & culprits:
            return True
        if each.rank is not None or not _may_share_host(each, first):
            return False
        if each.source in ("kernel", "scheduler") and each.blame == "memory":
            # In a container, the kernel's pids are not the job's, so the name has to fit.
            fits = each.source == "scheduler" or _TRAINING_PROCESS.search(each.line.text)
            return bool(fits) and (first.signal == signal.SIGKILL or first.blame == "memory")
        return each.source == "exit" and first.rank is None and each in self._exits[:1]


def _strength_of_kernel_line(failure: LoggedFailure) -> Strength:
    if failure.rank is None:
        return Strength.UNCONFIRMED
    if not failure.is_certain:
        return Strength.XID_BY_BUS if failure.blame == "hardware" else Strength.UNCONFIRMED
    by_blame = {"hardware": Strength.HARDWARE, "memory": Strength.OUT_OF_MEMORY}
    return by_blame.get(failure.blame, Strength.SIGNAL)


def _preference(failure: LoggedFailure) -> tuple[object, ...]:
    """Sorts failures of one strength. The table lists the more telling message first."""
    is_ranked_by_table = failure.known and failure.blame in ("hardware", "network", "scheduler")
    row = KNOWN_ERRORS.index(failure.known) if failure.known and is_ranked_by_table else 1000
    return (row, failure.rank is None, failure.source != "warning", not failure.host)


def _kind(failure: LoggedFailure) -> object:
    return failure.known or (failure.error.type if failure.error else failure.code)


def _may_share_host(one: LoggedFailure, other: LoggedFailure) -> bool:
    return not one.host or not other.host or short_host(one.host) == short_host(other.host)


def _shows_lack_of_memory(each: LoggedFailure, statement: LoggedFailure) -> bool:
    is_lost_worker = each.source == "exception" and "signal: Killed" in each.message
    return (each.signal == signal.SIGKILL or is_lost_worker) and _may_share_host(each, statement)
