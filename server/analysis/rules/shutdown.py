"""`shutdown`: a job does not finish ending.

A rank has been in destroy_process_group for --hang-after, with nothing left for its device to do;
the members that have not called it are the culprits. Or every script has ended, and an idle
process is still there after --startup-after.
"""

import numpy as np

from rankwatch.matching.arrays import distinct, listed
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import Op, State
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import Rule

_RECENT_WORK_US = 5_000_000


def find_shutdown_faults(context: Context) -> list[Finding]:
    snapshot, exits = context.snapshot, context.exits
    events, heartbeats = snapshot.open, snapshot.heartbeats
    live = exits.reported & ~exits.exited & ~exits.silent & ~exits.abnormal & ~context.blamed
    if context.has_root_cause:
        live &= ~context.waits.blocked
    destroying = (events["op"] == Op.DESTROY_GROUP) & (events["state"] != State.FAILED)
    rows = np.flatnonzero(destroying & (snapshot.open_slot >= 0))
    rows = rows[live[events["rank"][rows]]]
    # A teardown waits for the device, which may be far behind and still at work.
    rows = rows[
        ~context.waits.has_queue[events["rank"][rows]]
        & ~context.waits.blocked[events["rank"][rows]]
    ]
    rank = events["rank"][rows]
    age_us = snapshot.taken_us[rank] - np.maximum(
        events["enqueued_us"][rows], heartbeats["progress_us"][rank]
    )
    if (age_us >= context.limits.hang_after_us).any():
        return [_stuck_teardown(context, rows, int(rows[np.argmax(age_us)]), int(age_us.max()))]
    # Exit handlers may upload for a while, so a process that lingers gets the longer limit.
    idle = live & exits.ended_well & (snapshot.taken_us - heartbeats["worked_us"] > _RECENT_WORK_US)
    age_us = snapshot.taken_us - np.where(idle, exits.ended_us, snapshot.taken_us)
    lingering = age_us >= context.limits.startup_after_us
    if not lingering.any() or (live & ~exits.ended_well).any():
        return []
    ranks = listed(lingering)
    summary = (
        f"the script ended {wording.duration(age_us.max())} ago, "
        f"but {wording.subject(ranks, 'has', 'have')} not exited"
    )
    finding = Finding(
        kind="shutdown",
        culprits=ranks if len(ranks) < snapshot.world_size else [],
        summary=wording.sentence(summary),
        advice="Look for a thread that is no daemon, a blocked exit handler or an open collective.",
        evidence={
            "stuck_s": int(age_us.max() // 1_000_000),
            "ranks": evidence.describe_ranks(snapshot, ranks),
        },
        began_us=int(exits.ended_us[lingering].min()),
    )
    return [finding]


def _stuck_teardown(context: Context, rows: Column, oldest: int, stuck_us: int) -> Finding:
    snapshot, exits = context.snapshot, context.exits
    groups = snapshot.groups
    group = int(groups.slot_group[snapshot.open_slot[oldest]])
    inside = distinct(snapshot.open["rank"][rows])
    members = groups.members(group)
    absent = members[~snapshot.frontier.destroyed[groups.slots(group)] & exits.reported[members]]
    absent = np.setdiff1d(absent[~exits.silent[absent]], inside)
    summary = (
        f"{wording.subject(inside, 'has', 'have')} been in destroy_process_group"
        f"{wording.at(snapshot.site(snapshot.open['site'][oldest]))} "
        f"for {wording.duration(stuck_us)}"
    )
    advice = (
        "Wait for every handle, and free any CUDA graphs that use the group, before destroying it."
    )
    if len(absent):
        summary += f", and {wording.subject(absent, 'has', 'have')} not called it"
        advice = "Call destroy_process_group on every rank, after its last collective."
    return Finding(
        kind="shutdown",
        culprits=absent.tolist(),
        waiting=inside.tolist(),
        group=groups.name(group),
        op="destroy_group",
        summary=wording.sentence(summary),
        advice=advice,
        evidence={
            "stuck_s": stuck_us // 1_000_000,
            "ranks": evidence.describe_ranks(
                snapshot, (absent if len(absent) else inside).tolist()
            ),
        },
        began_us=int(snapshot.taken_us[snapshot.open["rank"][oldest]]) - stuck_us,
    )


RULE = Rule("shutdown", "hang", find_shutdown_faults)
