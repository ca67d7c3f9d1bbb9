"""The hosts across jobs, and the time that jobs ran and lost."""

from collections import Counter, defaultdict
from typing import Any

from rankwatch.server.api import schemas
from rankwatch.server.api.routes.parameters import MAX_TIME_US, Paging
from rankwatch.server.history.summary import read_summaries
from rankwatch.server.history.suspects import (
    WINDOW_US,
    HostHistory,
    judge_hosts,
    judge_hosts_for_team,
)
from rankwatch.server.history.usage import RankHours, add_up_hours
from rankwatch.server.store import Job, Reader
from rankwatch.server.store.summaries import AttemptSummary, HostFault

_RECENT_FAULTS = 5


class HostCatalog:
    """The hosts that a team has used, and its suspects. `team` is None for every team."""

    def __init__(self, reader: Reader, team: str | None) -> None:
        now_us = reader.freshness.now_us
        summaries = read_summaries(reader, now_us - WINDOW_US, with_hosts=True)
        self._team = team
        self._attempts: Counter[str] = Counter()
        self._last_seen_us: dict[str, int] = {}
        for summary in sorted(filter(self._is_own, summaries), key=lambda each: each.ended_us):
            self._attempts.update(summary.hosts)
            self._last_seen_us.update(dict.fromkeys(summary.hosts, summary.ended_us))
        cleared_us = reader.summaries.cleared_us()
        if team is None:
            judged = judge_hosts(summaries, cleared_us, now_us)
        else:
            judged = judge_hosts_for_team(summaries, cleared_us, now_us, team)
        self._hosts = {each.host: each for each in judged}

    def __contains__(self, host: str) -> bool:
        return host in self._hosts

    def page(self, only_suspect: bool, search: str, paging: Paging) -> schemas.ClusterHosts:
        hosts = [
            each
            for each in self._hosts.values()
            if (each.reasons or not only_suspect) and search.lower() in each.host.lower()
        ]
        hosts.sort(key=lambda each: (not each.reasons, -len(each.faults), each.host))
        return schemas.ClusterHosts(
            hosts=[self.describe(each.host) for each in paging.of(hosts)],
            total=len(hosts),
            suspects=sum(bool(each.reasons) for each in hosts),
            next_cursor=paging.next_cursor(len(hosts)),
        )

    def describe(self, host: str) -> schemas.ClusterHost:
        history = self._hosts.get(host) or HostHistory(host)
        return schemas.ClusterHost(
            host=host,
            attempts=self._attempts[host],
            faults=len(history.faults),
            suspect=bool(history.reasons),
            reasons=history.reasons,
            suspect_until_us=history.suspect_until_us,
            cleared_us=history.cleared_us,
            last_seen_us=self._last_seen_us.get(host),
            recent_faults=[_fault(*each) for each in reversed(history.faults[-_RECENT_FAULTS:])],
        )

    def _is_own(self, summary: AttemptSummary) -> bool:
        return self._team in (None, summary.team)


def _fault(fault: HostFault, summary: AttemptSummary) -> schemas.RecentFault:
    is_named = bool(summary.name)
    return schemas.RecentFault(
        kind=fault.kind,
        at_us=fault.at_us,
        hardware=fault.hardware,
        imported=summary.imported,
        job=summary.name if is_named else None,
        team=summary.team or None,
        attempt=summary.attempt if is_named else None,
        finding=fault.finding_id if is_named else None,
    )


def read_usage(
    reader: Reader, since_us: int, until_us: int, team: str | None, limit: int
) -> schemas.Usage:
    summaries = [
        each
        for each in read_summaries(reader, since_us, until_us, team)
        if not each.imported and each.started_us < until_us and each.ended_us > since_us
    ]
    by_name = defaultdict(list)
    for summary in summaries:
        by_name[summary.name, summary.team].append(summary)
    hours = {name: add_up_hours(own, since_us, until_us) for name, own in by_name.items()}
    names = sorted(hours, key=lambda name: (-hours[name].lost, -hours[name].run, name))
    return schemas.Usage(
        **_hours(add_up_hours(summaries, since_us, until_us)),
        since_us=since_us,
        until_us=until_us,
        jobs=[
            schemas.JobHours(
                **_hours(hours[name]),
                job=name[0] or None,
                team=name[1] or None,
                attempts=len(by_name[name]),
            )
            for name in names[:limit]
        ],
        total_jobs=len(names),
    )


def read_job_usage(reader: Reader, job: Job) -> schemas.JobUsage:
    summaries = [
        each for each in read_summaries(reader, team=job.team, name=job.name) if not each.imported
    ]
    summaries.sort(key=lambda each: -each.attempt)
    return schemas.JobUsage(
        **_hours(add_up_hours(summaries, 0, MAX_TIME_US)),
        job=job.name,
        team=job.team or None,
        attempts=[
            schemas.AttemptHours(
                **_hours(add_up_hours([each], 0, MAX_TIME_US)), attempt=each.attempt
            )
            for each in summaries
        ],
    )


def _hours(hours: RankHours) -> dict[str, Any]:
    return {
        "rank_hours": hours.run,
        "lost_rank_hours": hours.lost,
        "by_kind": hours.by_kind,
        "by_cause": hours.by_cause,
    }
