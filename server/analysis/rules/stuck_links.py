"""Words the stuck links for a finding: their two hosts, or the one that all of them share.

Its rule is `transport` where a link broke within a collective, which then ended on some members
only. The others would be taken for stalled ranks.
"""

from typing import NamedTuple

import numpy as np

from rankwatch.matching.arrays import listed, mask_of
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import Rule, hang_finding
from rankwatch.server.analysis.state.links import find_stuck_links

_MAX_LINKS = 32


class LinkReport(NamedTuple):
    clause: str
    advice: str
    details: evidence.Evidence


def describe_stuck_links(context: Context) -> LinkReport | None:
    snapshot = context.snapshot
    if not (links := find_stuck_links(snapshot)):
        return None
    ends = [[snapshot.host_of(rank) or "an unknown host" for rank in link] for link in links]
    shared = sorted(set(ends[0]).intersection(*ends))
    if len(links) == 1:
        clause = (
            f"data from {snapshot.who(links[0].sender)} does not reach "
            f"{snapshot.who(links[0].receiver)}"
        )
    elif len(shared) == 2:
        clause = f"data does not get through between {wording.join(shared)}"
    elif shared:
        clause = f"data does not get through on {len(links)} links, all to or from {shared[0]}"
    else:
        clause = f"data does not get through on {len(links)} links, which share no host"
    advice = "Check the switches that those links share."
    if shared:
        advice = f"Check the network cards, cables and switch ports of {wording.join(shared)}."
    rows = [
        {**link._asdict(), "sender_host": hosts[0], "receiver_host": hosts[1]}
        for link, hosts in zip(links[:_MAX_LINKS], ends, strict=False)
    ]
    return LinkReport(clause, advice, {"links": rows, "hosts": shared})


def find_cut_off_ranks(context: Context) -> list[Finding]:
    waits = context.waits
    lagging = waits.lag_op >= 0
    if context.has_root_cause or not lagging.any() or not (links := describe_stuck_links(context)):
        return []
    ends = [rank for link in find_stuck_links(context.snapshot) for rank in link]
    cut_off = np.flatnonzero(lagging & mask_of(ends, waits.size))
    ops = waits.lag_op[cut_off]
    if (stuck_us := int(waits.still_us[ops].max(initial=-1))) < context.hang_after_us:
        return []
    op, explained = int(ops[np.argmax(waits.still_us[ops])]), mask_of(ops, waits.ops.count)
    held = waits.laggards_in(explained)
    context.blamed |= held
    context.explained |= explained
    waiting, hops = waits.behind(held)
    summary = (
        f"{wording.subject(listed(held), 'has', 'have')} not finished "
        f"{evidence.place_phrase(waits, op, with_site=True)} in {wording.duration(stuck_us)}: "
        f"{links.clause}"
    )
    finding = hang_finding(
        context,
        "transport",
        [],
        summary,
        links.advice,
        waiting=waiting | held,
        hops=hops,
        stuck_us=stuck_us,
        op=op,
        details=links.details | {"ranks": evidence.describe_ranks(context.snapshot, listed(held))},
    )
    return [finding]


RULE = Rule("transport", "hang", find_cut_off_ranks)
