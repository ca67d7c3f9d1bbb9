"""Decides which hosts are suspect: by hardware evidence, or by being the culprit too often.

The second is a one-sided exact test. Each job in which some host was blamed is a trial for all of
its hosts, and a sound host is blamed in it with the chance that faults.py gives. The tail of that
Poisson binomial distribution is corrected for the number of hosts, by Bonferroni's method.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rankwatch.server.store.summaries import AttemptSummary, HostFault

DAY_US = 86_400_000_000
WINDOW_US = 30 * DAY_US
SUSPECT_FOR_US = 7 * DAY_US
# For the whole cluster. It is well under 1%, since the test is made again after each fault.
SIGNIFICANCE = 0.003
_MIN_JOBS = 3
_MIN_TEAMS = 2
_MIN_TIMES_EXPECTED = 2
_MAX_HARDWARE_REASONS = 3

Located = tuple[HostFault, AttemptSummary]


@dataclass
class HostHistory:
    host: str
    cleared_us: int | None = None
    faults: list[Located] = field(default_factory=list)  # oldest first
    reasons: list[str] = field(default_factory=list)  # empty unless it is suspect
    suspect_until_us: int | None = None

    def suspect(self, reason: str, latest_us: int) -> None:
        self.reasons.append(reason)
        self.suspect_until_us = max(self.suspect_until_us or 0, latest_us + SUSPECT_FOR_US)

    def counts(self, fault: HostFault, summary: AttemptSummary) -> bool:
        """Imports do not: their times may be those of a copy, and their hosts another cluster's."""
        return not summary.imported and fault.at_us > (self.cleared_us or 0)


def judge_hosts(
    summaries: Sequence[AttemptSummary], cleared_us: Mapping[str, int], now_us: int
) -> list[HostHistory]:
    """The hosts of these attempts, with their faults of the last 30 days."""
    names = set[str]().union(*(each.hosts for each in summaries))
    hosts = {name: HostHistory(name, cleared_us.get(name)) for name in names}
    faults = [
        (fault, summary)
        for summary in summaries
        for fault in summary.faults
        if fault.at_us >= now_us - WINDOW_US and fault.host in hosts
    ]
    faults.sort(key=lambda each: each[0].at_us)
    for fault, summary in faults:
        hosts[fault.host].faults.append((fault, summary))
    for host in (each for each in hosts.values() if each.faults):
        _judge_hardware(host, now_us)
    for name, trials in _trials_by_host(_independent(faults)).items():
        _judge_frequency(hosts[name], trials, len(hosts), now_us)
    return list(hosts.values())


def judge_hosts_for_team(
    summaries: Sequence[AttemptSummary], cleared_us: Mapping[str, int], now_us: int, team: str
) -> list[HostHistory]:
    """The team's hosts, judged by its own attempts, and those that several others find suspect.

    A job can report anything, so no single team can keep another off a host.
    """
    by_team = defaultdict[str, list[AttemptSummary]](list)
    for summary in summaries:
        by_team[summary.team].append(summary)
    hosts = {each.host: each for each in judge_hosts(by_team.pop(team, []), cleared_us, now_us)}
    accused = defaultdict[str, list[HostHistory]](list)
    for attempts in by_team.values():
        for each in filter(lambda each: each.reasons, judge_hosts(attempts, cleared_us, now_us)):
            accused[each.host].append(each)
    for name, others in accused.items():
        if len(others) >= _MIN_TEAMS:
            host = hosts.setdefault(name, HostHistory(name, cleared_us.get(name)))
            reasons = (reason for each in (host, *others) for reason in each.reasons)
            host.reasons = list(dict.fromkeys(reasons))
            agreed_until_us = sorted(each.suspect_until_us or 0 for each in others)[-_MIN_TEAMS]
            host.suspect_until_us = max(host.suspect_until_us or 0, agreed_until_us)
    return list(hosts.values())


def _judge_hardware(host: HostHistory, now_us: int) -> None:
    latest_us = {
        text: fault.at_us
        for fault, summary in host.faults
        if host.counts(fault, summary) and fault.at_us > now_us - SUSPECT_FOR_US
        for text in fault.hardware
    }
    for text in sorted(latest_us, key=lambda each: -latest_us[each])[:_MAX_HARDWARE_REASONS]:
        host.suspect(text, latest_us[text])


def _independent(faults: Iterable[Located]) -> list[Located]:
    """The faults that say something new: a host counts once for a job, and once for a bug."""
    seen: set[tuple[str, int]] = set()
    kept = []
    for fault, summary in faults:
        if fault.chance < 1 and not summary.imported:
            keys = {(fault.host, key) for key in (fault.job_key, *fault.repeat_keys)}
            if seen.isdisjoint(keys):
                kept.append((fault, summary))
            seen |= keys
    return kept


def _trials_by_host(faults: Sequence[Located]) -> dict[str, list[Located]]:
    """For each host that was blamed often enough to be tested, the faults of its attempts."""
    blamed = Counter(fault.host for fault, _ in faults)
    trials: dict[str, list[Located]] = {
        host: [] for host, count in blamed.items() if count >= _MIN_JOBS
    }
    for located in faults:
        for host in trials.keys() & located[1].hosts:
            trials[host].append(located)
    return trials


def _judge_frequency(
    host: HostHistory, trials: Sequence[Located], tested_hosts: int, now_us: int
) -> None:
    chances: defaultdict[int, float] = defaultdict(float)  # by job
    own = []
    for fault, summary in trials:
        if host.counts(fault, summary):
            chances[fault.job_key] = min(1.0, chances[fault.job_key] + fault.chance)
            own += [fault] * (fault.host == host.host)
    expected = sum(chances.values())
    if (
        len(own) >= max(_MIN_JOBS, _MIN_TIMES_EXPECTED * expected)
        and own[-1].at_us > now_us - SUSPECT_FOR_US
        and tail_probability(chances.values(), len(own)) * tested_hosts <= SIGNIFICANCE
    ):
        kinds = Counter(fault.kind for fault in own).most_common()
        reason = (
            f"It was the culprit in {len(own)} of its {len(chances)} jobs that had one "
            f"({', '.join(f'{count} {kind}' for kind, count in kinds)}), "
            f"where chance would give {expected:.2g}."
        )
        host.suspect(reason, own[-1].at_us)


def tail_probability(chances: Iterable[float], least: int) -> float:
    """The probability that at least so many of some independent events happen."""
    exactly = np.zeros(least)  # for each smaller number
    exactly[0], tail = 1.0, 0.0
    for chance in chances:
        tail += exactly[-1] * chance
        exactly = exactly * (1 - chance) + np.append(0.0, exactly[:-1]) * chance
    return float(tail)
