"""Decides whether a job is surely stuck, so that killing it loses nothing.

A halting finding is not enough. It may linger after the job has gone on, rest on missing data, or
stand beside a rank that is saving its work. Every doubt keeps the job alive.
"""

import numpy as np

from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules import category_of

# After `shutdown` the training is done: a rank may be saving the result, and no restart is wanted.
_NEVER_KILLED = ("shutdown",)


def is_surely_stuck(context: Context, findings: list[Finding]) -> bool:
    """`findings` are those that the rules return now, without any that only stay open."""
    if any(category_of(each.kind) in ("pause", "no_data") for each in findings):
        return False
    hangs = [each for each in findings if each.halts and each.kind not in _NEVER_KILLED]
    exits, waits = context.exits, context.waits
    live = exits.reported & ~exits.exited
    if not hangs or not live.any() or not _is_all_seen(context, hangs):
        return False
    if (context.snapshot.heartbeats["activity"][live] == Activity.STOPPED).all():
        return False  # it is suspended, as by Ctrl-Z or `scontrol suspend`
    # In a stall of the whole job or of a device, nobody need be inside a call.
    if not (waits.blocked & live).any() and all(each.kind != "stall" for each in hangs):
        return False
    still_us = int(context.snapshot.taken_us[live].min() - waits.progress_us[live].max())
    spans = context.snapshot.spans
    if still_us < 1000 * int(spans["count"][live[spans["rank"]]].max(initial=0)):
        return False
    return still_us >= context.busy_until_us or not _may_be_working(context, hangs).any()


def _is_all_seen(context: Context, hangs: list[Finding]) -> bool:
    """Whether no rank can be training unseen. Only one that never joined may be unheard."""
    exits, frontier = context.exits, context.snapshot.frontier
    if exits.silent.any() or (context.waits.incomplete & exits.reported & ~exits.exited).any():
        return False
    has_communicated = (frontier.finished > 0).any() or frontier.peer_lanes["finished"].any()
    is_starting = not has_communicated and any(each.kind == "startup" for each in hangs)
    return bool(exits.reported.all() or is_starting)


def _may_be_working(context: Context, hangs: list[Finding]) -> Column:
    """The ranks that get as long as a `busy` one: downloading, saving, or in exit handlers."""
    exits = context.exits
    working: Column = (context.working & ~context.waits.blocked) | exits.ended_well
    for hang in hangs:
        working[hang.waiting] = False  # a host spins while it waits for its device
        if hang.kind == "stall":  # that rule has given them their time
            working[hang.culprits] = False
    return (working & ~exits.exited) | ~exits.reported


def positions_of(context: Context) -> Column:
    """Numbers that change when any rank moves or ends. They are on the hosts' own clocks."""
    heartbeats, offset_us = context.snapshot.heartbeats, context.snapshot.offset_us
    times_us = (heartbeats["progress_us"], heartbeats["began_us"])
    as_sent_us = [np.where(each != 0, each - offset_us, 0) for each in times_us]
    return np.stack([*as_sent_us, heartbeats["step"], context.exits.exited])
