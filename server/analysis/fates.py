"""Sorts the ranks by how they ended: who failed first, who failed because of it, who just left."""

import re
import signal
from dataclasses import dataclass

import numpy as np

from rankwatch.protocol.facts import Ending, Error
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, Activity, Flag, Op, State
from rankwatch.server.analysis.arrays import NEVER, least_by, mask_of
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.analysis.snapshot import Snapshot

_COMMUNICATION_ERROR = re.compile(
    r"^Dist(Backend|Network|Store)Error"
    r"|^RuntimeError.*(gloo/transport|NCCL|monitoredBarrier|Operation timed out)",
    re.DOTALL,
)
_TIMEOUT = re.compile(r"timed out|timeout|monitoredBarrier in", re.IGNORECASE)
_ASKED_TO_STOP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_TOGETHER_US = 5_000_000  # a failure later than this after the first is its consequence
_AT_ONCE_US = 10_000  # sooner than a launcher can react
_JUST_BEFORE_US = 100_000  # an exception this close before the last operation was still in flight


@dataclass(frozen=True)
class Fates:
    """Masks and times, by rank."""

    reported: Column
    silent: Column  # alive when last heard of, which was too long ago
    exited: Column
    left: Column  # its script ended well
    left_abruptly: Column  # by sys.exit or os._exit, not by running to its end
    abnormal: Column
    dead: Column  # the first to fail
    killed: Column  # by a signal from outside
    victim: Column  # its communication failed before it did
    timed_out: Column
    ended_us: Column  # NEVER while it runs
    observed_us: Column  # until when we know what it did
    trouble_us: int  # the job's first failure, or NEVER


def error_in_flight(snapshot: Snapshot, rank: int) -> Error | None:
    """The exception that ended the rank, or that it was handling when last seen."""
    ending = snapshot.endings.get(rank)
    if ending is not None and ending.error is not None:
        return ending.error
    pulse, offset_us = snapshot.pulses[rank], snapshot.offset_us[rank]
    handling = snapshot.handlings.get(rank)
    last_us = pulse["began_us"] or pulse["progress_us"]
    if handling is not None and handling.at_us + offset_us >= last_us - _JUST_BEFORE_US:
        return handling.error
    stack = snapshot.stacks.get(rank)
    return stack.handling if stack and stack.taken_us + offset_us >= pulse["progress_us"] else None


def is_unexplained(ending: Ending) -> bool:
    """It was killed or called os._exit, and was reaped before the agent saw which."""
    return not ending.script_ended_us and ending.code is None and ending.signal is None


def _script_ended_well(ending: Ending, was_waiting: bool) -> bool:
    """A crash while Python shuts down is no early end, nor is an unknown status alone."""
    if ending.error or ending.code or (was_waiting and is_unexplained(ending)):
        return False
    return bool(ending.script_ended_us) or ending.signal is None


def sort_fates(snapshot: Snapshot, now_us: int, limits: Limits) -> Fates:
    size = snapshot.world_size
    failures = snapshot.open.compress(snapshot.open["state"] == State.FAILED)
    failed_us = least_by(failures["rank"], failures["finished_us"], size)
    timed_out = mask_of(failures["rank"][failures["flags"] & Flag.TIMED_OUT != 0], size)
    exited, left, abruptly, abnormal, victim, crashed, killed, stopped = np.zeros((8, size), bool)
    ended_us, own_trouble_us = np.full((2, size), NEVER)
    overdue = _past_timeout(snapshot) if snapshot.endings else exited
    waiting = mask_of(snapshot.open["rank"][snapshot.open["flags"] & Flag.WAITING != 0], size)
    wordless = np.zeros(size, bool)
    for rank, ending in snapshot.endings.items():
        offset_us = int(snapshot.offset_us[rank])
        if not snapshot.taken_us[rank] or not (ending.script_ended_us or ending.exited_us):
            continue
        exited[rank] = bool(ending.exited_us)
        at_us = ended_us[rank] = (ending.script_ended_us or ending.exited_us) + offset_us
        if _script_ended_well(ending, waiting[rank]):
            victim[rank] = failed_us[rank] <= at_us  # it caught the failure
            left[rank] = not victim[rank]
            abruptly[rank] = bool(ending.exit_site) or not ending.script_ended_us
            continue
        abnormal[rank] = True
        error = error_in_flight(snapshot, rank)
        if (handling := snapshot.handlings.get(rank)) and handling.error == error:
            at_us = handling.at_us + offset_us
        own_trouble_us[rank] = at_us
        text = f"{error.type}: {error.message}" if error else ""
        if error and error.type == "KeyboardInterrupt":
            continue
        wordless[rank] = error is None and ending.signal is None
        wraps_one = error is not None and "/gloo/transport/" in error.traceback
        if failed_us[rank] <= at_us or wraps_one or _COMMUNICATION_ERROR.search(text):
            victim[rank] = True
            timed_out[rank] |= bool(_TIMEOUT.search(text))
        elif ending.signal == signal.SIGABRT and overdue[rank]:  # by the framework's watchdog
            victim[rank] = timed_out[rank] = True
        elif error or ending.signal not in (*_ASKED_TO_STOP, signal.SIGKILL):
            # A handler that turns SIGTERM into an exit conventionally uses this status.
            (stopped if ending.code == 128 + signal.SIGTERM else crashed)[rank] = True
        else:
            (killed if ending.signal == signal.SIGKILL else stopped)[rank] = True
    # A handler that calls os._exit can be quicker than our poll of the operation that failed.
    holding = crashed & wordless & mask_of(snapshot.open["rank"], size)
    if ((crashed | killed | left) & ~holding & ~victim).any():
        first_cause_us = np.minimum(own_trouble_us, ended_us)[
            (crashed | killed | left) & ~holding
        ].min()
        victim |= holding & (own_trouble_us + _JUST_BEFORE_US >= first_cause_us)
    else:
        victim |= holding & (own_trouble_us > own_trouble_us.min())
    crashed &= ~victim
    trouble_us = int(min(own_trouble_us.min(), failed_us.min()))
    reported = snapshot.taken_us > 0
    # Only a failure that ended a rank starts the clock: one that was caught may be long past.
    first_us = int(min(own_trouble_us.min(), failed_us[abnormal].min(initial=NEVER)))
    early = own_trouble_us - _TOGETHER_US <= first_us
    dead = (crashed | killed) & early
    if size > 1 and not (reported & ~killed).any():
        dead = np.zeros(size, bool)  # the whole job was killed
    if not dead.any() and not timed_out.any():
        dead = _first_not_to_connect(snapshot, failures, victim & abnormal)
        victim &= ~dead
    if not dead.any() and not timed_out.any() and not left.any():
        # A launcher stops the others once one has exited, so only an earlier stop is a cause.
        cut_off = (failed_us < NEVER) | victim
        first = own_trouble_us <= own_trouble_us[victim].min(initial=NEVER)
        first &= own_trouble_us - _AT_ONCE_US <= own_trouble_us[stopped].min(initial=NEVER)
        if cut_off.any() or (reported & ~abnormal).any():
            dead = stopped & early & first
    unheard_us = now_us - np.maximum(snapshot.taken_us, snapshot.watching_since_us)
    unheard = (unheard_us > limits.silent_after_us) | (snapshot.taken_us < snapshot.known_silent_us)
    gone = exited | (snapshot.pulses["activity"] == Activity.ENDED)
    return Fates(
        reported=reported,
        silent=reported & ~gone & unheard,
        exited=exited,
        left=left,
        left_abruptly=abruptly,
        abnormal=abnormal,
        dead=dead,
        killed=killed | stopped,
        victim=victim,
        timed_out=timed_out,
        ended_us=ended_us,
        observed_us=np.where(exited, np.minimum(snapshot.taken_us, ended_us), snapshot.taken_us),
        trouble_us=trouble_us,
    )


def _first_not_to_connect(snapshot: Snapshot, failures: Table, ended: Column) -> Column:
    """With nobody dead before it, a failure to connect is a rank's own, unless all fail alike."""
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
    return mask_of(rank[overdue], snapshot.world_size)
