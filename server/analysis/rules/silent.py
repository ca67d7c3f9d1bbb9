"""`silent`: a host has stopped reporting, or ranks wait for a rank that has never reported.

A host is silent after --hang-after, and at least 5 s, in which the server was listening. Its ranks
are culprits, and the job halts, only if others wait for them: missing data alone is not a hang.
"""

from dataclasses import replace

import numpy as np

from rankwatch.matching.arrays import listed
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.absent_ranks import find_absent_ranks
from rankwatch.server.analysis.rules.base import Rule, hang_finding


def find_silent_hosts(context: Context) -> list[Finding]:
    snapshot, waits, exits = context.snapshot, context.waits, context.exits
    absent = context.shared(find_absent_ranks)
    culprits = listed(absent.unheard)
    if not culprits and not exits.silent.any():
        return []
    waiting, hops = waits.behind(absent.unheard)
    hosts = sorted({snapshot.hosts[host] for host in np.unique(snapshot.host[exits.silent])})
    if hosts:
        named = wording.join(hosts[:3] + [f"{len(hosts) - 3} more"] * (len(hosts) > 3))
        age = wording.duration(context.now_us - snapshot.taken_us[exits.silent].max())
        ranks = wording.ranks_phrase(listed(exits.silent))
        summary = f"nothing has come from {named} ({ranks}) for {age}"
        advice = "Check that the host is up, and that it reaches this server."
    else:
        summary = f"{wording.subject(culprits, 'has', 'have')} never reported"
        advice = "Run every rank under rankwatch, and check that each host reaches this server."
    op = int(np.argmax(hops == 1)) if (hops == 1).any() else None
    if op is None:
        advice += " Missing data alone is not a hang: the job may be running well."
    else:
        who_waits = wording.subject(waits.waiters(op), "waits", "wait")
        summary += f", and {who_waits} in {evidence.place_phrase(waits, op)}"
    stuck_us, details = int(absent.awaited_us[culprits].max(initial=0)), {"hosts": hosts[:100]}
    finding = hang_finding(
        context,
        "silent",
        culprits,
        summary,
        advice,
        waiting=waiting,
        hops=hops,
        stuck_us=stuck_us,
        op=op,
        details=details,
    )
    if culprits and (since_us := finding.began_us):
        halted = {"since_us": since_us, "until_us": since_us + stuck_us}
        finding = replace(finding, evidence=finding.evidence | {"halted": halted})
    if hosts:
        finding = replace(finding, began_us=int(snapshot.taken_us[exits.silent].min()))
    return [finding if culprits else replace(finding, halts=False, evidence=details)]


def _keep_halt(old: Finding, new: Finding) -> Finding:
    """Keeps the latest stretch in which ranks waited. A silent host may train before and after."""
    if "halted" in new.evidence or "halted" not in old.evidence:
        return new
    return replace(new, evidence=new.evidence | {"halted": old.evidence["halted"]})


RULE = Rule(
    "silent", "no_data", find_silent_hosts, is_same=lambda old, new: True, carry_over=_keep_halt
)
