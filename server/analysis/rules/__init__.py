"""The registry of rules. Each kind of finding has a file here, named after it.

To add a kind, write a file that defines a `Rule`, and add one line to the list below.
"""

from pkgutil import resolve_name
from typing import Any

from rankwatch.server.analysis.findings import Record
from rankwatch.server.analysis.rules.base import Category, Rule

# In order of precedence: a rule leaves alone the ranks and ops that earlier ones have explained.
_NAMES = [
    "mismatch:RULE",
    "dead_rank:RULE",
    "deadlock:RULE",
    "stuck_links:RULE",
    "stall:RULE",
    "startup:ABSENT_RANK",
    "busy:RULE",
    "silent:RULE",
    "transport:RULE",
    "startup:NO_CONNECTION",
    "device_stall:RULE",
    "shutdown:RULE",
    "job_stall:RULE",
    "straggler:RULE",
    "slowdown:RULE",
    "hardware:RULE",
    "leak:RULE",
]
RULES: list[Rule] = [resolve_name(f"{__name__}.{name}") for name in _NAMES]


def rule_of(kind: str) -> Rule:
    """The first rule of this kind. A stored finding may be of a kind whose rule was removed."""
    known = (rule for rule in RULES if rule.kind == kind)
    return next(known, None) or Rule(kind, "no_data", lambda _: [])


def category_of(kind: str) -> Category:
    return rule_of(kind).category


def kinds_of(*categories: Category) -> list[str]:
    """The kinds in these categories, or all kinds."""
    chosen = (rule.kind for rule in RULES if not categories or rule.category in categories)
    return list(dict.fromkeys(chosen))


def finding_document(record: Record) -> dict[str, Any]:
    """A finding as the API, the webhook and `rankwatch analyze` give it."""
    names = ("open", "began_us", "opened_us", "ended_us", "closed_us", "lasted_s")
    times = {name: getattr(record, name) for name in names}
    category = category_of(record.finding.kind)
    return {"id": record.id, **vars(record.finding), "category": category, **times}
