"""Says what the files show of a culprit. The live rules build the finding around that."""

from dataclasses import replace

import numpy as np

from rankwatch.matching.arrays import listed, mask_of
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Flag, Op, State
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.offline.input import OfflineInput
from rankwatch.server.analysis.rules.absent_ranks import blame
from rankwatch.server.analysis.rules.mismatch.conflicts import extra_collective
from rankwatch.server.analysis.rules.transport import nobody_finishes
from rankwatch.server.analysis.state.blocked_ops import are_point_to_point
from rankwatch.server.analysis.state.snapshot import Snapshot

_DEVICE_ADVICE = "Its device or its link finishes nothing. Check that host's GPU and kernel log."
_ALL_DEVICES_ADVICE = (
    "Look at what was queued before: a kernel that does not end, a CUDA graph's replay, or "
    "communication that PyTorch does not record."
)
_IDLE_ADVICE = (
    "It skipped the call, or is stuck outside communication: in data loading, a lock or the GIL. "
    "Read its output; under `rankwatch run` its stack is taken."
)
_UNDECIDED_ADVICE = (
    "At least one of them is stuck, and the others may only be waiting for it. Read their output; "
    "under `rankwatch run` the wait is followed to its end."
)
_MISSING_ADVICE = (
    "A rank that was killed, crashed or froze leaves nothing: read its output and its host's "
    "kernel log. If its file was only left out, add it, since that can change this verdict."
)
_UNKNOWN_STARTS_ADVICE = (
    "The files do not say which devices started it, so one may be stuck in earlier work; "
    "TORCH_NCCL_ENABLE_TIMING=1 records that."
)
_UNCOMPARED_ADVICE = (
    "Some members finished it, so their calls may have differed; whole Flight Recorder dumps "
    "show that."
)


class OfflineFindings:
    """Has one method for each kind of evidence. In `context` every open operation blocks.
    `elsewhere` marks the ranks that wait in something that cannot be placed."""

    def __init__(
        self, job: OfflineInput, snapshot: Snapshot, context: Context, elsewhere: Column
    ) -> None:
        self._job, self._snapshot, self._context = job, snapshot, context
        self._elsewhere = elsewhere

    def given_up_on(self, lost: Column, *, dead: bool) -> Finding:
        what = "declared dead by NCCL" if dead else "not answering NCCL's queries"
        summary = f"{self._who(lost)} {'was' if lost.sum() == 1 else 'were'} {what}"
        advice = "Read that rank's output, and its host's kernel log."
        return self._blame(self._context, "dead_rank" if dead else "stall", lost, summary, advice)

    def left_no_evidence(self, culprits: Column) -> Finding:
        summary = f"{self._who(culprits)} left no evidence"
        return self._blame(self._context, "stall", culprits, summary, _MISSING_ADVICE)

    def stuck_device(self, context: Context, culprits: Column, rows: Column) -> Finding:
        snapshot = self._snapshot
        row = int(np.argmax(rows))
        call, groups = snapshot.open[row], snapshot.groups
        group = int(groups.slot_group[snapshot.open_slot[row]])
        is_collective = bool(call["op"] < FIRST_POINT_TO_POINT)
        finished = (snapshot.frontier.finished[groups.slots(group)] >= call["seq"]).any()
        summary = (
            f"{snapshot.who(int(call['rank']))} never "
            f"{'finished' if finished and is_collective else 'started'} "
            f"{wording.operation(call, groups.name(group))}"
            f"{wording.at(snapshot.site(call['site']))}{', which its peers did' * is_collective}"
        )
        summary = wording.several(listed(culprits), "have stalled", summary)
        finding = self._blame(context, "stall", culprits, summary, _DEVICE_ADVICE, names_op=True)
        place = {"group": groups.name(group), "op": wording.word(Op, call["op"])}
        return replace(finding, seq=int(call["seq"]), **place)  # type: ignore[arg-type]

    def device_starts_nothing(self, culprits: Column) -> Finding:
        summary = f"{self._who(culprits)} timed out in a call that the device never started"
        return self._blame(self._context, "stall", culprits, summary, _DEVICE_ADVICE)

    def all_devices(self, culprits: Column) -> Finding:
        op = self._nearest_op(self._context, culprits)
        where = evidence.place_phrase(self._context.waits, op, with_site=True)
        summary = f"every device of {self._who(culprits)} is stuck in earlier work: none started "
        return self._blame(self._context, "stall", culprits, summary + where, _ALL_DEVICES_ADVICE)

    def idle(self, culprits: Column) -> Finding:
        snapshot, last = self._snapshot, self._job.last
        summary = f"{self._who(culprits)} stopped communicating"
        calls = last.compress(
            (last["rank"] == np.argmax(culprits)) & (last["state"] != State.FAILED)
        )
        if culprits.sum() == 1 and len(calls):
            group = snapshot.groups.name(int(snapshot.groups.index_of(calls["group"])[0]))
            summary += f" after {wording.operation(calls[0], group)}"
            summary += wording.at(snapshot.site(calls[0]["site"]))
        return self._blame(self._context, "stall", culprits, summary, _IDLE_ADVICE)

    def one_of(self, suspects: Column) -> Finding:
        summary = f"the files cannot show which of {self._who(suspects)} stopped communicating"
        finding = self._blame(self._context, "stall", suspects, summary, _UNDECIDED_ADVICE)
        return replace(finding, culprits=[])

    def extra_collective(self, idle: Column) -> Finding | None:
        """A `mismatch`, if fewer ranks entered the collective than stayed away from it."""
        waits = self._context.waits
        op = self._nearest_op(self._context, idle)
        entered, absent = waits.waiters(op), np.sort(waits.missing(op))
        absent = absent[idle[absent]]
        if len(entered) >= len(absent) or waits.op_code[op] >= FIRST_POINT_TO_POINT:
            return None
        others, ops = f"{wording.ranks_phrase(absent)} never did", mask_of([op], waits.ops.count)
        return extra_collective(
            self._context, op, ops, entered.tolist(), entered, len(absent), others
        )

    def transport(self, ops: Column) -> Finding:
        waits = self._context.waits
        op = int(np.flatnonzero(ops)[np.argmin(waits.since_us[ops])])
        kind = "startup" if waits.is_connecting[op] else "transport"
        return nobody_finishes(self._context, kind, ops, self._other_causes(op))

    def _other_causes(self, op: int) -> str:
        """What else, besides the network, these files cannot rule out."""
        waits, job = self._context.waits, self._job
        members_by_op = waits.ops.member_op == op
        finished = self._snapshot.frontier.finished[waits.ops.member_slot[members_by_op]]
        call = self._snapshot.open[waits.ops.first_row[op]]
        is_collective = bool(call["op"] < FIRST_POINT_TO_POINT)
        if is_collective and (finished >= call["seq"]).any() and not job.shows_history:
            return _UNCOMPARED_ADVICE
        is_queued = call["flags"] & Flag.DEVICE and not waits.is_connecting[op]
        if is_queued and not job.shows_starts and call["state"] != State.STARTED:
            return _UNKNOWN_STARTS_ADVICE
        return "No rank is to blame."

    def _who(self, ranks: Column) -> str:
        if ranks.sum() == 1:
            return self._snapshot.who(int(np.argmax(ranks)))
        return wording.ranks_phrase(listed(ranks))

    def _nearest_op(self, context: Context, culprits: Column) -> int:
        """The oldest op that waits for a culprit, or the oldest of all if none does."""
        waits = context.waits
        direct = waits.missing_op[culprits[waits.missing_rank]]
        direct = direct if len(direct) else np.arange(waits.ops.count)
        to_peer = are_point_to_point(waits.op_code[direct])
        return int(direct[np.lexsort((waits.since_us[direct], to_peer))[0]])

    def _blame(
        self,
        context: Context,
        kind: str,
        culprits: Column,
        summary: str,
        advice: str,
        *,
        names_op: bool = False,
    ) -> Finding:
        waits = context.waits
        op = self._nearest_op(context, culprits) if waits.ops.count else None
        if kind == "stall" and op is not None and waits.is_connecting[op]:
            kind = "startup"
        waiting = (waits.blocked | self._elsewhere) & ~culprits
        return blame(
            context, kind, culprits, op, summary, advice, 0, waiting=waiting, names_op=names_op
        )
