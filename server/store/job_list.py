"""The order and the search of the list of jobs, as SQL."""

import re
from enum import IntEnum

import sqlalchemy as sa

from rankwatch.server.analysis.rules import kinds_of
from rankwatch.server.store.schema import findings, jobs

_REPORTING_US = 300_000_000
_RECENT_US = 3 * 86_400_000_000  # so that Friday's failure is still on top on Monday
_PHRASES = [kind.replace("_", " ") for kind in kinds_of() if "_" in kind]
_TERM = re.compile("|".join([*_PHRASES, r"ranks? \d\S*", r"\S+"]), re.IGNORECASE)
_MAX_TERMS = 16


class Urgency(IntEnum):
    """An attempt's place in the list. The highest comes first."""

    PAST = 0  # imported, finished, or last heard of days ago
    RUNNING = 1
    ENDED_IN_TROUBLE = 2
    RUNNING_IN_TROUBLE = 3
    HUNG = 4


def urgency_of(status: sa.ColumnElement[str], now_us: int) -> sa.ColumnElement[int]:
    is_reporting = jobs.c.updated_us >= now_us - _REPORTING_US
    has_wrong_numbers = (status == "finished") & _has_top_finding(
        findings.c.kind.in_(kinds_of("error"))
    )
    is_silent = (status == "unknown") & jobs.c.summary.is_not(None)
    places = [
        (jobs.c.imported | (jobs.c.updated_us < now_us - _RECENT_US), Urgency.PAST),
        (is_reporting & (status == "hung"), Urgency.HUNG),
        (is_reporting & ((status == "degraded") | is_silent), Urgency.RUNNING_IN_TROUBLE),
        (status.in_(("hung", "failed")) | has_wrong_numbers | is_silent, Urgency.ENDED_IN_TROUBLE),
        (is_reporting & (status != "finished"), Urgency.RUNNING),
    ]
    return sa.case(*((when, place.value) for when, place in places), else_=Urgency.PAST.value)


def matches(search: str, status: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """Whether each word is somewhere in what the list shows of an attempt.

    `rank 2` and `dead rank` are one word each, since nearly every summary has "rank" in it.
    """
    terms = _TERM.findall(" ".join(search.split()))[:_MAX_TERMS]
    origin = sa.case((jobs.c.imported, "imported"), else_="")
    texts = (*jobs.c["name", "team", "summary"], status, origin)
    found = (
        sa.or_(
            *(text.icontains(term, autoescape=True) for text in texts),
            _has_top_finding(findings.c.kind.icontains(term.replace(" ", "_"), autoescape=True)),
        )
        for term in terms
    )
    return sa.and_(sa.true(), *found)


def _has_top_finding(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    is_top = (findings.c.place == 0) & findings.c.closed_us.is_(None)
    return sa.exists().where(findings.c.job_id == jobs.c.id, is_top, condition)
