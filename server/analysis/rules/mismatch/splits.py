"""Finds all_to_all calls in which a rank sends a peer more or less than that one expects."""

from collections import Counter
from dataclasses import replace

import numpy as np

from rankwatch.matching.arrays import mask_of, runs
from rankwatch.matching.compare import collective_key, sides_of
from rankwatch.matching.splits import (
    Disagreement,
    exact_pairs,
    have_splits,
    only_pair,
    only_rank,
    total_surplus,
    unbalanced_by,
)
from rankwatch.protocol.metadata import CallSplits
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.mismatch.calls import compared_calls, effect_of
from rankwatch.server.analysis.rules.mismatch.conflicts import (
    MAX_CONFLICTS,
    Conflict,
    minority_ranks,
)
from rankwatch.server.analysis.state.snapshot import Snapshot

_MAX_PAIRS = 16
_MAX_CALLS = 4
_ADVICE = (
    "What a rank sends to a peer must be what that peer expects from it. Exchange the counts "
    "after the last step that drops, pads or reroutes tokens, and check that the input and output "
    "splits are not swapped."
)


def conflicts_of_splits(context: Context) -> list[Conflict]:
    """One for each group: the first call that halts the job, or else the first."""
    snapshot = context.snapshot
    if not have_splits(snapshot.open).any() and not have_splits(snapshot.unmatched).any():
        return []
    calls, group = compared_calls(context)
    calls, group = calls.compress(kept := have_splits(calls)), group[kept]
    if not len(calls):
        return []
    key = collective_key(group, calls["seq"])
    order = np.lexsort((calls["rank"], key))  # it is stable, so a finished call is before its copy
    order = order[runs(key[order], calls["rank"][order])[0]]
    calls, group = calls.take(order), group[order]
    starts, run = runs(key[order])
    is_whole = np.bincount(run) == snapshot.groups.sizes[group[starts]]
    # A rank can crash on a message before all have come. Then only exact splits tell.
    crashed_in = (calls["finished_us"] == 0) & context.exits.abnormal[calls["rank"]]
    suspect = np.where(
        is_whole, unbalanced_by(run, calls, len(starts)), mask_of(run[crashed_in], len(starts))
    )
    by_group: dict[int, Conflict] = {}
    for each in np.flatnonzero(suspect)[:MAX_CONFLICTS]:
        own, its_group = calls.compress(run == each), int(group[starts[each]])
        earlier = by_group.get(its_group)
        if earlier is not None and earlier.halts:
            ops = earlier.ops | effect_of(context, own, its_group).ops
            by_group[its_group] = replace(earlier, ops=ops)
        elif conflict := _conflict_of(context, own, its_group, is_whole=is_whole[each]):
            by_group[its_group] = conflict if conflict.halts else earlier or conflict
    return list(by_group.values())


def _conflict_of(context: Context, calls: Table, group: int, *, is_whole: bool) -> Conflict | None:
    snapshot = context.snapshot
    if len(sides_of(calls)) > 1:  # they differ in more, which is reported instead
        return None
    exact = _exact_splits(snapshot, calls)
    pair = only_pair(calls, exact) if is_whole else None
    pairs = [pair] if pair else exact_pairs(exact)
    if not pairs and not is_whole:
        return None
    effect = effect_of(context, calls, group)
    sender, receiver = (
        only_rank(calls, as_sender=as_sender) if is_whole and not pair else None
        for as_sender in (True, False)
    )
    lone = [rank for rank in (sender, receiver) if rank is not None]
    # Stuck ranks report their splits soon, and those may name the culprit.
    is_due = context.now_us - effect.at_us >= context.hang_after_us or not snapshot.has_clock
    awaits_splits = effect.halts and not pair and not lone and len(exact) < len(calls)
    if effect.crashed:  # they report them as they end
        awaits_splits &= not context.exits.exited[calls["rank"]].all()
    if effect.in_flight or (awaits_splits and not is_due):
        context.explained |= effect.ops
        context.has_root_cause |= effect.crashed
        context.is_undecided |= effect.halts
        return None

    name, seq = snapshot.groups.name(group), int(calls["seq"][0])
    lines = _by_line(snapshot, calls)
    culprits, advice = sorted(set(lone)) or _ranks_at_fault(pairs, lines), _ADVICE
    if len(lines) > 1:
        said = (f"{wording.ranks_phrase(ranks)}{wording.at(site)}" for site, ranks in lines[:3])
        advice += (
            f" They called it from different lines, so one may have skipped a call: "
            f"{wording.join(list(said))}."
        )
    shown = [pairs[0].sender, pairs[0].receiver] if pairs else culprits[:_MAX_CALLS]
    sides = [calls.compress(calls["rank"] == rank) for rank in dict.fromkeys(shown)]
    site = wording.at(snapshot.site(sides[0]["site"][0]))
    finding = Finding(
        kind="mismatch",
        culprits=culprits,
        group=name,
        seq=seq,
        op=Op.ALL_TO_ALL.word,
        summary=f"The splits of all_to_all #{seq} of group {name}{site} disagree: "
        f"{_difference(pairs, calls, sender, receiver)}.",
        advice=advice,
        evidence={
            "calls": evidence.describe_sides(snapshot, sides, name),
            "splits": [each._asdict() for each in pairs[:_MAX_PAIRS]],
        },
    )
    return Conflict(finding, int(calls["enqueued_us"].min()), effect.ops, effect.halts)


def _exact_splits(snapshot: Snapshot, calls: Table) -> dict[int, CallSplits]:
    place = (int(calls["group"][0]), int(calls["seq"][0]))
    return {
        rank: call
        for rank in snapshot.splits.keys() & calls["rank"].tolist()
        for call in snapshot.splits[rank].calls
        if (call.group, call.seq) == place
    }


def _by_line(snapshot: Snapshot, calls: Table) -> list[tuple[str | None, Column]]:
    """The members by their call's line, the commonest first."""
    ranks: dict[str | None, list[int]] = {}
    for site, rank in calls[["site", "rank"]].tolist():
        ranks.setdefault(snapshot.site(site), []).append(rank)
    return sorted(((site, np.array(own)) for site, own in ranks.items()), key=lambda x: -len(x[1]))


def _ranks_at_fault(pairs: list[Disagreement], lines: list[tuple[str | None, Column]]) -> list[int]:
    """The rank that is in every pair, else those in any, else those on another line, else all."""
    if pairs:
        ends = Counter(rank for pair in pairs for rank in {pair.sender, pair.receiver})
        return sorted([rank for rank, count in ends.items() if count == len(pairs)] or ends)
    return minority_ranks([ranks for _, ranks in lines]) if lines[1:] else lines[0][1].tolist()


def _difference(
    pairs: list[Disagreement], calls: Table, sender: int | None, receiver: int | None
) -> str:
    """`sender` or `receiver` is the one rank that disagrees with several, if that is known."""
    if pairs:
        return _of_pairs(pairs, calls)
    surplus = total_surplus(calls)
    if sender is not None:
        return f"rank {sender} sends {_amount(surplus, calls[0], by=True)} than its peers expect"
    if receiver is not None:
        return f"rank {receiver} expects {_amount(-surplus, calls[0], by=True)} than its peers send"
    if surplus:
        return f"its members send {_amount(surplus, calls[0], by=True)} than they expect"
    return "its members send as much as they expect in all, but not to the ranks that expect it"


def _of_pairs(pairs: list[Disagreement], calls: Table) -> str:
    sender, receiver, surplus, sent, expected = pairs[0]
    call = calls[calls["rank"] == sender][0]
    if sent is None or expected is None:
        amount = _amount(surplus, call, by=True)
        text = f"rank {sender} sends {amount} than rank {receiver} expects from it"
    else:
        text = (
            f"rank {sender} sends {_amount(sent, call)} to rank {receiver}, "
            f"which expects {_amount(expected, call)}"
        )
    others = len(pairs) - 1
    return text + f", and {others} more pair{'s differ' if others > 1 else ' differs'}" * bool(
        others
    )


def _amount(elements: int, call: np.void, *, by: bool = False) -> str:
    """As "24 elements (3 rows)" or, `by` a difference, "24 fewer elements (3 rows)"."""
    size, sign = abs(elements), ("more " if elements > 0 else "fewer ") * by
    text = f"{size:,} {sign}element{'s' * (size != 1)}"
    row_elements = int(np.prod(wording.shape_of(call)[1:]))
    if row_elements > 1 and size % row_elements == 0:
        text += f" ({size // row_elements:,} row{'s' * (size != row_elements)})"
    return text
