"""Classifies how ranks ended: who failed first, who failed because of that, and who ended well."""

import re
import signal
from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import NEVER, least_by, mask_of
from rankwatch.protocol.metadata import Ending, Error
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, Activity, Flag, Op, State
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.analysis.state.snapshot import Snapshot

_COMMUNICATION_ERROR = re.compile(
    r"^Dist(Backend|Network|Store)Error"
    r"|^Collective(Error|Timeout)(?!.*CUDA_ERROR)|^BarrierTimeout"
    r"|^RuntimeError.*(gloo/transport|NCCL|monitoredBarrier|Operation timed out)",
    re.DOTALL,
)
# NCCL's errors that come from the rank's own device, memory or arguments.
_OWN_ERROR = re.compile(
    r"ncclUnhandledCudaError|ncclInvalidArgument|CUDA error|out of memory|No space left on device"
)
_TIMEOUT = re.compile(r"timed out|timeout|monitoredBarrier in", re.IGNORECASE)
_ASKED_TO_STOP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_BROKEN_DEVICE = Flag.DEVICE | Flag.OPAQUE  # on a failed operation
_FOREVER_US = 1 << 60  # how long a state is known to last if there is no clock
_TOGETHER_US = 5_000_000  # a failure later than this after the first is its consequence
_AT_ONCE_US = 10_000  # sooner than a launcher can react
_JUST_BEFORE_US = 100_000  # an exception this close before the last operation was still in flight


@dataclass(frozen=True)
class Exits:
    """Masks and times, by rank."""

    reported: Column
    silent: Column  # alive at its last report, which was too long ago
    exited: Column
    ended_well: Column  # its script ended well
    called_exit: Column  # by sys.exit or os._exit, not by running to its end
    abnormal: Column
    dead: Column  # the first to fail
    killed: Column  # by a signal from outside
    aborted: Column  # by SIGABRT, with no exception or CUDA error of its own
    victim: Column  # its communication failed before it did
    timed_out: Column
    ended_us: Column  # NEVER while it runs
    observed_us: Column  # until when we know what it did
    failure_us: int  # the job's first failure, or NEVER


def error_in_flight(snapshot: Snapshot, rank: int) -> Error | None:
    """The exception that ended the rank, or that it was handling when last seen."""
    ending = snapshot.endings.get(rank)
    if ending is not None and ending.error is not None:
        return ending.error
    heartbeat, offset_us = snapshot.heartbeats[rank], snapshot.offset_us[rank]
    handling = snapshot.handlings.get(rank)
    last_us = heartbeat["began_us"] or heartbeat["progress_us"]
    if handling is not None and handling.at_us + offset_us >= last_us - _JUST_BEFORE_US:
        return handling.error
    stack = snapshot.stacks.get(rank)
    return (
        stack.handling if stack and stack.taken_us + offset_us >= heartbeat["progress_us"] else None
    )


def is_unexplained(ending: Ending) -> bool:
    """Whether the process was reaped before the agent saw its signal or its exit status."""
    return not ending.script_ended_us and ending.code is None and ending.signal is None


def are_opaque_regions(flags: Column) -> Column:
    """Marks stretches of work with a collective somewhere inside, as Paddle's backward pass."""
    mask: Column = flags == Flag.OPAQUE
    return mask


def _script_ended_well(ending: Ending, was_waiting: bool) -> bool:
    """Whether the script ran to a clean end. A crash while Python shuts down does not count."""
    if ending.interrupted:
        return False
    if ending.error or ending.code or (was_waiting and is_unexplained(ending)):
        return False
    return bool(ending.script_ended_us) or ending.signal is None


class _RankExits:
    """Classifies each rank's exit alone, before they are compared. Masks and times, by rank."""

    def __init__(self, snapshot: Snapshot) -> None:
        size, events = snapshot.world_size, snapshot.open
        # A rank whose own device broke is no victim.
        by_device = events["flags"] & _BROKEN_DEVICE == _BROKEN_DEVICE
        self.failures = events.compress((events["state"] == State.FAILED) & ~by_device)
        rank = self.failures["rank"]
        self.failed_us = least_by(rank, self.failures["finished_us"], size)
        is_queued = events["state"] == State.ENQUEUED
        timed_out = (events["flags"] & Flag.TIMED_OUT != 0) & (~by_device | is_queued)
        # One that its device never started stays open, with the flag.
        self.timed_out = mask_of(events["rank"][timed_out], size)
        self.ended_well, self.called_exit, self.abnormal, self.victim = np.zeros((4, size), bool)
        self.crashed, self.killed, self.stopped, self.gave_no_reason = np.zeros((4, size), bool)
        self.aborted = np.zeros(size, bool)
        self.ended_us, self.exited_us, self.failure_us = np.full((3, size), NEVER)
        self.signature: dict[int, object] = {}
        if snapshot.endings:
            self._add_endings(snapshot)
        for each, error in snapshot.device_errors.items():
            at_us = error.at_us + int(snapshot.offset_us[each])
            # One that follows the failure of its communication, as over NVLink, is no cause.
            is_cause = at_us < self.failed_us[each] and not self.timed_out[each]
            if is_cause and snapshot.taken_us[each] and not self.ended_well[each]:
                self.abnormal[each] = self.crashed[each] = True
                self.victim[each] = self.killed[each] = self.stopped[each] = False
                self.gave_no_reason[each], self.signature[each] = False, error.message
                self.failure_us[each] = min(self.failure_us[each], at_us)

    def _add_endings(self, snapshot: Snapshot) -> None:
        size, events, overdue = snapshot.world_size, snapshot.open, _past_timeout(snapshot)
        waiting = mask_of(events["rank"][events["flags"] & Flag.WAITING != 0], size)
        for each, ending in snapshot.endings.items():
            if not snapshot.taken_us[each] or not (ending.script_ended_us or ending.exited_us):
                continue
            offset_us = int(snapshot.offset_us[each])
            self.ended_us[each] = (ending.script_ended_us or ending.exited_us) + offset_us
            self.exited_us[each] = ending.exited_us + offset_us if ending.exited_us else NEVER
            if not snapshot.has_clock:
                self.ended_us[each] = self.exited_us[each] = _FOREVER_US
            if _script_ended_well(ending, waiting[each]):
                self.victim[each] = self.failed_us[each] <= self.ended_us[each]  # it caught that
                self.ended_well[each] = not self.victim[each]
                self.called_exit[each] = bool(ending.exit_site) or not ending.script_ended_us
            else:
                self._add_bad_end(snapshot, ending, overdue[each])

    def _add_bad_end(self, snapshot: Snapshot, ending: Ending, overdue: bool) -> None:
        rank = ending.rank
        self.abnormal[rank] = True
        has_own_error = ending.error is not None or rank in snapshot.device_errors
        self.aborted[rank] = ending.signal == signal.SIGABRT and not has_own_error
        self.failure_us[rank] = self.ended_us[rank]
        error = error_in_flight(snapshot, rank)
        if (handling := snapshot.handlings.get(rank)) and handling.error == error:
            self.failure_us[rank] = handling.at_us + snapshot.offset_us[rank]
        if error and error.type == "KeyboardInterrupt":
            return
        self.gave_no_reason[rank] = error is None and ending.signal is None
        self.signature[rank] = (
            (error.type, error.site) if error else (ending.signal, ending.code, ending.exit_site)
        )
        text = f"{error.type}: {error.message}" if error else ""
        cut_off = _COMMUNICATION_ERROR.search(text) or (
            error and "/gloo/transport/" in error.traceback
        )
        if error and error.type == "DistBackendError" and _OWN_ERROR.search(text):
            self.crashed[rank] = True
        elif cut_off or self.failed_us[rank] <= self.failure_us[rank]:
            self.victim[rank] = True
            self.timed_out[rank] |= bool(_TIMEOUT.search(text))
        elif ending.signal == signal.SIGABRT and (
            overdue or self.timed_out[rank]
        ):  # by the framework's watchdog
            self.victim[rank] = self.timed_out[rank] = True
        elif error or ending.signal not in (*_ASKED_TO_STOP, signal.SIGKILL):
            # A handler that turns SIGTERM into an exit conventionally uses this status.
            is_stopped = ending.code == 128 + signal.SIGTERM
            is_stopped |= (
                ending.interrupted or (ending.in_worker and ending.code == 1)
            ) and not error
            (self.stopped if is_stopped else self.crashed)[rank] = True
        else:
            (self.killed if ending.signal == signal.SIGKILL else self.stopped)[rank] = True


def classify_exits(snapshot: Snapshot, now_us: int, limits: Limits) -> Exits:
    ends = _RankExits(snapshot)
    reported = snapshot.taken_us > 0
    dead = np.zeros_like(reported)
    if ends.abnormal.any():
        ends.victim |= _quick_victims(snapshot, ends)
        dead = _first_to_fail(snapshot, ends, reported)
    unheard_us = now_us - np.maximum(snapshot.taken_us, snapshot.watching_since_us)
    unheard = (unheard_us > limits.silent_after_us) | (snapshot.taken_us < snapshot.known_silent_us)
    # A container can end with its rank's script, so that the agent never sees the exit.
    exited = (ends.exited_us < NEVER) | (ends.ended_us < NEVER) & unheard & snapshot.has_clock
    gone = exited | (snapshot.heartbeats["activity"] == Activity.ENDED)
    observed_us = np.where(exited, np.minimum(snapshot.taken_us, ends.ended_us), snapshot.taken_us)
    return Exits(
        reported=reported,
        silent=reported & ~gone & unheard & snapshot.has_clock,
        exited=exited,
        ended_well=ends.ended_well,
        called_exit=ends.called_exit,
        abnormal=ends.abnormal,
        dead=dead,
        killed=ends.killed | ends.stopped,
        aborted=ends.aborted,
        victim=ends.victim & ~dead,
        timed_out=ends.timed_out,
        ended_us=ends.ended_us,
        observed_us=observed_us if snapshot.has_clock else reported * _FOREVER_US,
        failure_us=int(min(ends.failure_us.min(), ends.failed_us.min())),
    )


def _quick_victims(snapshot: Snapshot, ends: _RankExits) -> Column:
    """The ranks that exited on a failed operation before our poll saw that it had failed."""
    holding = (
        ends.crashed & ends.gave_no_reason & mask_of(snapshot.open["rank"], snapshot.world_size)
    )
    # Paddle aborts when a peer is lost during its backward pass.
    for rank in snapshot.open["rank"][are_opaque_regions(snapshot.open["flags"])].tolist():
        ending = snapshot.endings.get(rank)
        holding[rank] |= bool(ends.crashed[rank] and ending and ending.signal == signal.SIGABRT)
    causes = (ends.crashed | ends.killed | ends.ended_well) & ~holding
    first_us = ends.failure_us.min()
    if causes.any():
        first_us = np.minimum(ends.failure_us, ends.ended_us)[causes].min() - _JUST_BEFORE_US
    victims: Column = holding & (ends.failure_us > first_us)
    return victims


def _first_to_fail(snapshot: Snapshot, ends: _RankExits, reported: Column) -> Column:
    """The ranks whose own failure came first."""
    # Only a failure that ended a rank starts the clock: one that was caught may be long past.
    first_us = min(ends.failure_us.min(), ends.failed_us[ends.abnormal].min())
    early = ends.failure_us - _TOGETHER_US <= first_us
    dead: Column = (ends.crashed | ends.killed) & ~ends.victim & early
    if snapshot.world_size > 1 and not (reported & ~ends.killed).any():
        return mask_of([], len(dead))  # the whole job was killed
    if dead.any():
        # Once one has exited the launcher stops the rest, and their handlers end them any way.
        first = int(np.argmin(np.where(dead, ends.failure_us, NEVER)))
        alike = [
            rank for rank, signature in ends.signature.items() if signature == ends.signature[first]
        ]
        dead &= (ends.failure_us - _AT_ONCE_US <= ends.exited_us[first]) | mask_of(alike, len(dead))
        return dead
    if ends.timed_out.any():
        return dead
    dead = _first_not_to_connect(snapshot, ends.failures, ends.victim & ends.abnormal)
    others_noticed = (
        (ends.failed_us < NEVER) | ends.victim | (reported & ~ends.abnormal & ~ends.ended_well)
    )
    groups = snapshot.groups
    failed_slots = np.isin(groups.ids, ends.failures["group"])[groups.slot_group]
    left_them_waiting = ends.ended_well[groups.slot_rank[failed_slots]].any()
    if dead.any() or left_them_waiting or not others_noticed.any():
        return dead
    # Only a stop that came before the launcher could react is a cause.
    stopped: Column = ends.stopped & early
    stopped &= ends.failure_us <= ends.failure_us[ends.victim].min(initial=NEVER)
    stopped &= ends.failure_us - _AT_ONCE_US <= ends.failure_us[ends.stopped].min(initial=NEVER)
    return stopped


def _first_not_to_connect(snapshot: Snapshot, failures: Table, ended: Column) -> Column:
    """The first ranks that failed to connect, unless all failed in the same way."""
    connecting = np.isin(failures["op"], (Op.RENDEZVOUS, Op.CREATE_GROUP)) & ended[failures["rank"]]
    ranks = failures["rank"][connecting][np.argsort(failures["finished_us"][connecting])].tolist()
    known = snapshot.failed_connections
    errors = [known[rank].error if rank in known else "" for rank in ranks]
    alike = mask_of(
        [rank for rank, error in zip(ranks, errors, strict=True) if error == errors[0]], len(ended)
    )
    return np.zeros_like(alike) if alike.all() else alike


def _past_timeout(snapshot: Snapshot) -> Column:
    """The ranks that hold an operation which is about as old as its group's timeout."""
    known = (snapshot.open_slot >= 0) & (snapshot.open["op"] < FIRST_LIFECYCLE)
    rank, enqueued_us = snapshot.open["rank"][known], snapshot.open["enqueued_us"][known]
    groups = snapshot.groups
    timeout_us = groups.timeouts_us[groups.slot_group[snapshot.open_slot[known]]]
    overdue = snapshot.taken_us[rank] - enqueued_us >= 0.9 * timeout_us
    overdue |= np.isfinite(timeout_us) & (not snapshot.has_clock)
    return mask_of(rank[overdue], snapshot.world_size)
