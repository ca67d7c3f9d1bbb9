"""`stall`: ranks wait for a rank that is alive and does nothing.

Follow the waits, from rank to rank, until one waits for nobody. That rank has stalled if it has
been awaited for --hang-after, and it is asleep, stopped, holding the GIL, or its GPU finishes
nothing. If it uses its CPU or does I/O it is `busy` instead, for up to 60 times --hang-after and
half of the framework's timeout. So it is while its pause is expected (see expected_pauses.py).
"""

import numpy as np

from rankwatch.matching.arrays import listed
from rankwatch.protocol.vocabulary import Activity, State
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.known_errors import advice_on
from rankwatch.server.analysis.rules.absent_ranks import blame, find_absent_ranks, op_awaiting
from rankwatch.server.analysis.rules.base import Rule
from rankwatch.server.analysis.rules.device_stall import DEVICE_ADVICE
from rankwatch.server.analysis.rules.expected_pauses import describe_pause
from rankwatch.server.analysis.state.exits import error_in_flight
from rankwatch.server.analysis.state.snapshot import Snapshot

_FROZEN_ADVICE: dict[int, str] = {
    Activity.STOPPED: "A signal or a debugger stopped the process. Continue it with kill -CONT.",
    Activity.HOLDING_GIL: "A native call holds the GIL and does not return; see the stack's end.",
}


def find_stall(context: Context) -> list[Finding]:
    absent, waits = context.shared(find_absent_ranks), context.waits
    if not (culprits := listed(absent.stalled)):
        return []
    op = op_awaiting(context, culprits[0])
    doing, advice = describe_culprit(context, culprits[0], op)
    doing = wording.several(culprits, "have stalled", doing)
    uncalled = (waits.missing_op == op) & ~waits.missing_has_called
    if len(waits.waiters(op)) == 1 and uncalled.sum() > 1:
        site = context.snapshot.site(evidence.call_at(waits, op)["site"])
        advice += (
            f" Only rank {waits.waiters(op)[0]} entered this call{wording.at(site)}: if a "
            "check of the rank guards it, make it on every rank."
        )
    stuck_us, lags = int(absent.awaited_us[culprits].max()), waits.lag_op[culprits[0]] >= 0
    expectation, details = describe_pause(context, absent.pauses, culprits, stuck_us, is_busy=False)
    finding = blame(
        context,
        "stall",
        absent.stalled,
        op,
        doing,
        expectation + advice,
        stuck_us,
        names_op=lags,
        details=details,
    )
    return [finding]


def describe_culprit(
    context: Context, rank: int, op: int, usual_advice: str = ""
) -> tuple[str, str]:
    """What an absent rank does, and the advice. `usual_advice` serves if no cause is seen."""
    snapshot, waits = context.snapshot, context.waits
    who, site = snapshot.who(rank), evidence.whereabouts(snapshot, rank)
    activity = int(snapshot.heartbeats["activity"][rank])
    if error := error_in_flight(snapshot, rank) if not context.exits.victim[rank] else None:
        return (
            f"{who} {wording.raised(error)} and is still cleaning up{site}",
            (advice_on(f"{error.type}: {error.message}") or "Fix that exception.")
            + " Keep clean-up code from blocking, since it hides the error.",
        )
    if activity not in _FROZEN_ADVICE and waits.lag_op[rank] >= 0:
        return (
            f"{who} has not finished {evidence.place_phrase(waits, op)}, which its peers have",
            "Its device or its link finishes nothing. Check that host's GPU and kernel log.",
        )
    if activity not in _FROZEN_ADVICE and waits.has_queue[rank]:
        queued = snapshot.open.compress(
            (snapshot.open["rank"] == rank) & (snapshot.open["state"] == State.ENQUEUED)
        )
        first = snapshot.site(queued["site"][np.argmin(queued["enqueued_us"])])
        return (
            f"{who} has queued operations that its device has not started"
            + (f", the first at {first}" if first else ""),
            DEVICE_ADVICE,
        )
    if activity == Activity.WAITING_FOR_DEVICE:
        return (
            f"{who} is{site or ' alive'} with work that its device has not finished",
            DEVICE_ADVICE,
        )
    stack = evidence.present_stack(snapshot, rank)
    waiter = "that line" if stack else "that process"
    advice = _FROZEN_ADVICE.get(
        activity, f"Look at what {waiter} waits for: a lock, a queue, a file or the network."
    )
    if activity not in _FROZEN_ADVICE and (from_stack := advice_from_stack(snapshot, rank)):
        advice = from_stack
    elif activity in (Activity.COMPUTING, Activity.DOING_IO):
        advice = (
            "It may be in a loop that does not end. If this work does take so long, put it in "
            "rankwatch.span(name, expect_s=...)."
        )
    elif stack is None and activity != Activity.ENDED:
        advice += " No stack could be taken; allowing ptrace lets py-spy take one."
    advice = usual_advice or advice
    if activity == Activity.ENDED:
        return f"{who} did not come in time{site}", advice
    return f"{who} is {evidence.activity_phrase(activity)}{site}", advice


def advice_from_stack(snapshot: Snapshot, rank: int) -> str:
    """Advice for a rank that is inside PyTorch's DataLoader, or none."""
    stack = evidence.present_stack(snapshot, rank)
    frames = [frame for frame in (stack.frames if stack else []) if "/torch/utils/data/" in frame]
    if any("/_utils/fetch.py:" in frame for frame in frames):  # so the loader has no workers
        return "It is in the dataset's own code. Look at what that line reads or waits for."
    worker = (
        next((each for each in stack.threads if each.role == "worker"), None) if stack else None
    )
    if worker or any(frame.endswith((" in _get_data", " in _try_get_data")) for frame in frames):
        pid = f" (pid {worker.pid})" if worker else ""
        if worker and worker.site:
            first = f", which is at {worker.site}. Look at what that line reads or waits for"
        else:
            first = ". Try num_workers=0"
        return (
            f"It waits for a DataLoader's worker{pid}{first}; a worker forked while another "
            'thread held a lock freezes, which multiprocessing_context="spawn" avoids.'
        )
    return ""


RULE = Rule("stall", "hang", find_stall)
