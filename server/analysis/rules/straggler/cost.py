"""Keeps a straggler's mean cost since it began. Its other figures are of the last seconds."""

from dataclasses import replace

from rankwatch.server.analysis.findings import Finding


def with_cost(finding: Finding, share: float, until_us: int) -> Finding:
    cost = {"mean_share": float(share), "until_us": int(until_us)}
    return replace(finding, evidence=finding.evidence | {"cost": cost})


def add_earlier_cost(old: Finding, new: Finding) -> Finding:
    """The new finding, whose share counts only for the time since the old one's."""
    before, now = old.evidence.get("cost"), new.evidence["cost"]
    if before is None or old.began_us is None:
        return new
    earlier_us, added_us = before["until_us"] - old.began_us, now["until_us"] - before["until_us"]
    if added_us <= 0 or earlier_us < 0:
        return with_cost(new, before["mean_share"], before["until_us"])
    lost_us = before["mean_share"] * earlier_us + now["mean_share"] * added_us
    return with_cost(new, lost_us / (earlier_us + added_us), now["until_us"])
