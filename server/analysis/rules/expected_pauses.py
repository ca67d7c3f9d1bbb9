"""Decides how long a rank may pause before that is a stall. `stall` and `busy` share this.

A pause is expected in a span that has `expect_s`, for that long. It is also expected at a place
where a pause has ended before, for three times its usual length.
"""

import re
from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import listed
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import SETTLE_US
from rankwatch.server.analysis.state.pauses import (
    MAX_PLACES_A_PAUSE,
    Pause,
    span_place,
    stack_place,
)

_LINE = re.compile(r":\d+ in ")
_TIMES_THE_USUAL = 3
_SHARE_OF_TIMEOUT = 0.9
_MAX_RANKS_NOTED = 16
# Under a framework's own loop, the line that tells a checkpoint from a load is this far in.
_FRAMES_BEYOND_THE_SITE = 3


@dataclass(frozen=True)
class ExpectedPauses:
    """By rank, and 0 where nothing is known."""

    declared_us: Column  # by a span
    usual_us: Column
    allowed_us: Column

    def shared_by_all(self) -> "ExpectedPauses":
        """The longest of any rank, for every rank."""
        columns = (self.declared_us, self.usual_us, self.allowed_us)
        return ExpectedPauses(*(np.full_like(each, each.max()) for each in columns))


def expect_pauses(context: Context, ranks: Column, paused_us: Column) -> ExpectedPauses:
    """What is expected of these ranks' pauses. It also notes them, to learn from if they end."""
    snapshot, history = context.snapshot, context.snapshot.pause_history
    # Nobody plans to be stopped by a signal.
    ranks = ranks & (paused_us > SETTLE_US) & (snapshot.heartbeats["activity"] != Activity.STOPPED)
    declared_us, usual_us = np.zeros((2, snapshot.world_size), np.int64)
    if ranks.any():
        np.maximum.at(declared_us, snapshot.spans["rank"], snapshot.spans["count"] * 1000)
        spans = _spans_of_the_pause(context, ranks)
        if history:
            _look_up(context, ranks, spans, usual_us)
        context.pauses += [
            Pause(rank, places, int(context.waits.progress_us[rank]), int(paused_us[rank]))
            for rank in np.flatnonzero(ranks)[:_MAX_RANKS_NOTED].tolist()
            if (places := [*map(span_place, spans.get(rank, ())), *_stack_places(context, rank)])
        ]
    learned_us = np.minimum(_TIMES_THE_USUAL * usual_us, _SHARE_OF_TIMEOUT * context.timeout_us)
    allowed_us = np.where(declared_us > 0, declared_us, learned_us.astype(np.int64))
    return ExpectedPauses(declared_us * ranks, usual_us, allowed_us * ranks)


def _spans_of_the_pause(context: Context, ranks: Column) -> dict[int, tuple[str, ...]]:
    """The open spans that began in this step. One that holds a whole epoch is no place."""
    snapshot = context.snapshot
    spans = snapshot.spans.compress(ranks[snapshot.spans["rank"]])
    step = snapshot.heartbeats["step"][spans["rank"]]
    is_new = spans["enqueued_us"] >= context.waits.progress_us[spans["rank"]]
    names: dict[int, tuple[str, ...]] = {}
    for span in spans.compress(is_new | (step > 0) & (spans["step"] == step)):
        if name := snapshot.site(span["site"]):
            names[int(span["rank"])] = (*names.get(int(span["rank"]), ()), name)
    return names


def _look_up(
    context: Context, ranks: Column, spans: dict[int, tuple[str, ...]], usual_us: Column
) -> None:
    snapshot = context.snapshot
    known: dict[object, int] = {}
    for rank in listed(ranks):
        stack = evidence.present_stack(snapshot, rank)
        place = spans.get(rank, ()), tuple(stack.frames if stack else ())
        if place not in known:
            known[place] = snapshot.pause_history.usual_us(*place)
        usual_us[rank] = known[place]
        # A pause that began at a known place may go on to lines that were never sampled.
        usual_us[rank] = usual_us[rank] or snapshot.pause_history.usual_so_far_us(rank)


def _stack_places(context: Context, rank: int) -> list[str]:
    """The rank's stack, as far as the line where it parts from that of a rank that waits."""
    snapshot = context.snapshot
    if not (stack := evidence.present_stack(snapshot, rank)) or not stack.frames:
        return []
    frames = stack.frames
    at_site = [depth for depth, frame in enumerate(frames) if frame.endswith(stack.site)]
    depth = max(at_site, default=len(frames)) + 1 + _FRAMES_BEYOND_THE_SITE
    for waiter in context.waits.row_rank[:1].tolist():
        if other := evidence.present_stack(snapshot, waiter):
            for shared, (own, theirs) in enumerate(zip(frames, other.frames, strict=False)):
                if own != theirs:  # in another function, it is another thread or another script
                    depth = shared + 1 if _LINE.sub("", own) == _LINE.sub("", theirs) else depth
                    break
    return [stack_place(frames[:depth])]


def describe_pause(
    context: Context, pauses: ExpectedPauses, culprits: list[int], paused_us: int, *, is_busy: bool
) -> tuple[str, evidence.Evidence]:
    """A sentence on what was expected of this pause, or none, and the finding's evidence for it."""
    first, history = culprits[0], context.snapshot.pause_history
    seen = (place for rank in culprits[:_MAX_RANKS_NOTED] for place in history.places_of(rank))
    now = (
        place
        for pause in context.pauses
        if pause.rank in culprits[:_MAX_RANKS_NOTED]
        for place in pause.places
    )
    declared_us, usual_us = int(pauses.declared_us[first]), int(pauses.usual_us[first])
    details: evidence.Evidence = {
        "expected": bool(is_busy and (pauses.allowed_us[culprits] > paused_us).all()),
        "pause": {
            "span": evidence.span_of(context.snapshot, first),
            "expect_s": declared_us / 1e6 or None,
            "usual_s": round(usual_us / 1e6, 1) or None,
            "length_s": paused_us // 1_000_000,
            "places": list(dict.fromkeys([*seen, *now]))[:MAX_PLACES_A_PAUSE],
        },
    }
    if declared_us:
        text = f"Its span allows {wording.duration(declared_us)}. "
    elif usual_us:
        text = f"A pause here has ended before, after about {wording.duration(usual_us)}. "
    else:
        text = ""
    return text, details
