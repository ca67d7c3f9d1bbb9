"""Every part of a verdict reaches the page as text. Made-up answers hold them all at once."""

from typing import Any

from playwright.sync_api import Page, expect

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
    "transport": {
        "stuck_s": 75,
        "timeout_in_s": 4000,
        "settings": {"NCCL_SOCKET_IFNAME": MARKUP},
        "stacks": [{"ranks": [0, 1], "site": "a.py:1 in f", "frames": [MARKUP, "a.py:1 in f"]}],
    },
    "leak": {
        "leaks": [{"ranks": [1], "what": "group", "site": MARKUP, "count": 1200, "per_minute": 60}]
    },
    "straggler": {
        "lateness": [{"rank": 1, "group": MARKUP, "late_ms": 250, "share": 0.4, "gc_share": 0.9}]
    },
}


def finding(number: int, kind: str) -> dict[str, Any]:
    return {
        "id": number,
        "kind": kind,
        "open": True,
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


def test_all_kinds_of_evidence_and_caveats_are_shown(page: Page, server: ServerProcess) -> None:
    host = Host()
    host.send(server)
    health = server.health(host.job) | {
        "status": "failed",
        "note": f"Note {MARKUP}",
        "dropped_events": 1500,
        "dropped_by_reason": {"ring_full": 1500},
        "findings": [finding(number, kind) for number, kind in enumerate(EVIDENCE, 1)],
    }
    page.route("**/health", lambda route: route.fulfill(json=health))
    page.goto(f"{server.url}/jobs/{host.job}")

    expect(page.get_by_text(f"Note {MARKUP}")).to_be_visible()
    expect(page.get_by_text("1,500 events dropped (ring full: 1,500)")).to_be_visible()
    expect(page.locator("mark")).to_have_text(["float32", "int32"])
    expected = {
        "mismatch": ["ranks 0, 2–4", "1,024", "[32, 32]"],  # noqa: RUF001
        "dead_rank": [f"ValueError: bad batch {MARKUP}", "data.py:9 in load", "Traceback"],
        "transport": ["1 min 15 s", "1 h 6 min", "NCCL_SOCKET_IFNAME", "ranks 0, 1 at a.py:1"],
        "leak": ["1,200", "60"],
        "straggler": ["250 ms", "40%", "90%"],
    }
    for kind, texts in expected.items():
        for text in [f"Summary {MARKUP}", f"Advice {MARKUP}", *texts]:
            expect(page.locator(f"[data-kind={kind}]")).to_contain_text(text)
    expect(page.locator("main img")).to_have_count(0)


def test_jobs_in_trouble_are_listed_first(page: Page, server: ServerProcess) -> None:
    host = Host()
    host.send(server)
    (job,) = [job for job in server.get("/api/v1/jobs")["jobs"] if job["job"] == host.job]
    order = ["hung", "failed", "degraded", "unknown", "starting", "healthy", "finished"]
    jobs = [job | {"job": status, "status": status, "summary": MARKUP} for status in sorted(order)]
    page.route("**/api/v1/jobs", lambda route: route.fulfill(json={"jobs": jobs}))
    page.goto(server.url)

    expect(page.locator("tbody a")).to_have_text(order)
    expect(page.get_by_text("7 jobs, 3 in trouble")).to_be_visible()
    expect(page.get_by_role("cell", name=MARKUP)).to_have_count(7)
