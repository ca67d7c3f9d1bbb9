"""Every part of a verdict reaches the page as text. Made-up answers hold them all at once."""

import zipfile
from typing import Any

from playwright.sync_api import Page, expect

from rankwatch.server.analysis.rules import category_of
from tests.support.batches import Host
from tests.support.server import ServerProcess

MARKUP = "<img src=x onerror=alert(1)>"
CALL = {"op": "all_reduce", "group": "0", "seq": 7, "count": 1024, "shape": [32, 32]}
ERROR = {
    "type": "ValueError",
    "message": f"bad batch {MARKUP}",
    "site": "data.py:9 in load",
    "traceback": "Traceback (most recent call last):\n  File 'data.py', line 9",
}
EVIDENCE = {
    "mismatch": {
        "calls": [
            {**CALL, "ranks": [0, 2, 3, 4], "dtype": "float32", "site": MARKUP},
            {**CALL, "ranks": [1], "dtype": "int32", "site": MARKUP},
        ]
    },
    "dead_rank": {"ranks": [{"rank": 1, "host": MARKUP, "pid": 42, "error": ERROR}]},
    "deadlock": {
        "chain": [
            {**CALL, "ranks": [rank], "site": MARKUP, "waits_for": [(rank + 1) % 3]}
            for rank in range(3)
        ]
    },
    "transport": {
        "stuck_s": 75,
        "timeout_in_s": 4000,
        "kill": {
            "at_us": 1_700_000_060_000_000,
            "after_s": 60,
            "ranks": [0, 1],
            "stacks": 2,
            "dumps": 1,
        },
        "settings": {"NCCL_SOCKET_IFNAME": MARKUP},
        "stacks": [{"ranks": [0, 1], "site": "a.py:1 in f", "frames": [MARKUP, "a.py:1 in f"]}],
    },
    "hardware": {
        "hardware": [
            {"host": "a", "device": MARKUP, "source": "xid", "code": 79, "text": f"Line {MARKUP}"}
            | {"blame": "hardware", "ranks": [1], "summary": f"Fell off {MARKUP}"}
        ]
    },
    "leak": {
        "leaks": [{"ranks": [1], "what": "group", "site": MARKUP, "count": 1200, "per_minute": 60}]
    },
    "straggler": {
        "lateness": [{"rank": 1, "group": MARKUP, "late_ms": 250, "share": 0.4, "gc_share": 0.9}],
        "late_at": MARKUP,
    },
}


def finding(number: int, kind: str) -> dict[str, Any]:
    return {
        "id": number,
        "kind": kind,
        "category": category_of(kind),
        "halts": category_of(kind) != "trend",
        "open": True,
        "began_us": 1_700_000_000_000_000,
        "ended_us": None,
        "lasted_s": None,
        "culprits": [1],
        "waiting": [0],
        "group": MARKUP,
        "seq": 7,
        "op": "all_reduce",
        "summary": f"Summary {MARKUP}",
        "advice": f"Advice {MARKUP}",
        "evidence": EVIDENCE[kind],
        "opened_us": 1_700_000_000_000_000,
        "closed_us": None,
    }


def test_all_kinds_of_evidence_are_shown(page: Page, server: ServerProcess) -> None:
    host = Host()
    host.send(server)
    health = server.health(host.job) | {
        "status": "hung",
        "note": f"Note {MARKUP}",
        "findings": [finding(number, kind) for number, kind in enumerate(EVIDENCE, 1)],
    }
    page.route("**/health*", lambda route: route.fulfill(json=health))
    page.goto(f"{server.url}/jobs/{host.job}")

    expect(page.get_by_text(f"Note {MARKUP}")).to_be_visible()
    expect(page.locator("mark")).to_have_text(["float32", "int32", "The hardware"])
    expected = {
        "mismatch": ["ranks 0, 2–4", "1,024", "[32, 32]"],  # noqa: RUF001
        "dead_rank": [f"ValueError: bad batch {MARKUP}", "data.py:9 in load", "Traceback"],
        "transport": ["1 min 15 s", "1 h 6 min", "NCCL_SOCKET_IFNAME", "a.py:1 in f"],
        "hardware": [f"Fell off {MARKUP}", f"Line {MARKUP}", "The hardware"],
        "leak": ["1,200", "60"],
        "straggler": ["250 ms", "40%", "90%"],
    }
    for kind, texts in expected.items():
        for text in [f"Summary {MARKUP}", f"Advice {MARKUP}", *texts]:
            expect(page.locator(f"[data-kind={kind}]")).to_contain_text(text)
    killed = page.get_by_label("What was done")
    expect(killed).to_contain_text("2 stacks and 1 Flight Recorder dump.")
    with page.expect_download() as saved:
        killed.get_by_role("button").click()
    assert zipfile.ZipFile(saved.value.path()).namelist() == ["stacks.txt"]
    cycle = page.locator("[data-kind=deadlock]")
    expect(cycle.locator(".box strong")).to_have_text(["rank 2", "rank 0", "rank 1"])
    expect(cycle.locator("[data-loop]")).to_have_count(1)
    expect(page.locator("main img")).to_have_count(0)


def test_the_line_is_that_of_the_fault_and_not_where_the_rank_is_now(page, server):
    page.goto(server.url)
    elsewhere = {"ranks": [{"rank": 1, "host": "a", "site": "now.py:9 in later"}]}
    findings = [
        finding(1, kind) | {"evidence": EVIDENCE[kind] | elsewhere}
        for kind in ("mismatch", "leak", "deadlock", "straggler")
    ]
    sites = page.evaluate(
        """async findings => {
            const { answersOf } = await import("/static/verdict/answers.js");
            return findings.map(finding => answersOf(finding, () => null).sites);
        }""",
        findings,
    )
    assert sites == [[MARKUP]] * 4
