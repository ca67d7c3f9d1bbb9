"""What a server needs to hold a large job, with its analysis, rollups and readers.

    python benchmarks/scale.py [--ranks 32768] [--seconds 40] [--json] [--db POSTGRESQL_URL]
                               [--workers N] [--slowdown N] [--page]

The job's batches are made beforehand, so that making them does not take the server's cores. While
it runs, some of its ranks make a wrong call, a host reports 20 s late, a small job stalls and a
reader polls. Then the large job stalls too. Without --db, each size gets a new SQLite file; with
it, the database should be an empty one. With --slowdown, the job and --hang-after are so many times
slower, for a job that is too large for this machine. With --page, Chromium opens the large job's
page once its stall is named.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import baseline
import httpx
import numpy as np
import psutil
import sqlalchemy as sa
import uvloop
from cluster import EVENTS_A_STEP, Cluster
from load import Sent, send
from scale_plan import HANG_AFTER_S, WARM_UP_S, Plan

from rankwatch.protocol import summary
from rankwatch.server.monitor.cadence import rest_us
from rankwatch.server.monitor.loop import ROUND_S
from rankwatch.server.store import Store
from rankwatch.server.store.schema import blocks

BASELINE_BLOCKS = 128
HEALTH_PERIOD_S = 0.5
VIEW_PERIOD_S = 1.5
VIEWS = ("timeline", "timeline", "hosts")  # in turn, much as an open dashboard asks for them
TOKEN = secrets.token_hex(16)
HTTP = {"headers": {"Authorization": f"Bearer {TOKEN}"}, "timeout": 60, "trust_env": False}
GRACE_S = 6  # after the job's last event, by when events must be compared and rolled up
_UNCOMPARED = re.compile(r"([\d,]+) operations were not compared")


@dataclass
class Seen:
    health_s: list[float] = field(default_factory=list)
    view_s: list[float] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    page_ms: dict[str, float] = field(default_factory=dict)
    # By job: when each finding was first seen.
    findings: dict[str, dict[tuple[str, tuple[int, ...]], float]] = field(default_factory=dict)


def read(url: str, jobs: list[str], opens_page: bool, pipe: Connection) -> None:
    """Runs in a process of its own, so that the generator does not delay it."""
    seen, is_over = Seen(findings={job: {} for job in jobs}), threading.Event()
    http = httpx.Client(base_url=f"{url}/api/v1/jobs/", **HTTP)

    def view() -> None:
        names = itertools.cycle(VIEWS)
        while not is_over.wait(VIEW_PERIOD_S):
            began_s = time.monotonic()
            http.get(f"{jobs[0]}/{next(names)}").raise_for_status()
            seen.view_s.append(time.monotonic() - began_s)

    with http, ThreadPoolExecutor(1) as pool:
        viewer = pool.submit(view)
        try:
            while not pipe.poll(HEALTH_PERIOD_S):
                for job in jobs:
                    ask_health(http, job, seen)
                is_hung = any(kind == "stall" for kind, _ in seen.findings[jobs[0]])
                if opens_page and is_hung and not is_over.is_set():
                    is_over.set()  # the page asks for the views from now on
                    seen.page_ms = time_page(f"{url}/jobs/{jobs[0]}")
        finally:
            is_over.set()
        viewer.result()
    pipe.send(seen)


def time_page(url: str) -> dict[str, float]:
    from page_timing import chromium, load_page  # only --page needs Playwright

    with chromium() as browser:
        return load_page(browser, url, TOKEN)


def ask_health(http: httpx.Client, job: str, seen: Seen) -> None:
    began_s = time.monotonic()
    response = http.get(f"{job}/health")
    if response.status_code != 404:  # it has yet to report
        seen.health_s.append(time.monotonic() - began_s)
        health = response.raise_for_status().json()
        seen.notes[job] = health["note"]
        for each in health["findings"]:
            seen.findings[job].setdefault((each["kind"], tuple(each["culprits"])), time.monotonic())


@contextmanager
def running_server(location: str, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "rankwatch", "serve", "--port", "0", "--db", location]
    command += flags
    os.environ["RANKWATCH_TOKEN"] = TOKEN  # for the server and the hosts, as on a cluster
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "a") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while not (address := re.search(r"at (http://\S+)\n", Path(log.name).read_text())):
                if server.poll() is not None:
                    raise SystemExit(log.read())
                time.sleep(0.1)
            httpx.get(f"{address[1]}/healthz", **HTTP)
            log.read()
            yield address[1], psutil.Process(server.pid)
        finally:
            server.terminate()
            server.wait()
            print(log.read(), end="", file=sys.stderr)


def stored_events(location: str) -> int:
    with closing(Store.open(location)) as store, store.database.reading() as connection:
        return int(connection.scalar(sa.select(sa.func.sum(blocks.c.events))) or 0)


def stall_s(seen: Seen, cluster: Cluster, sent: Sent) -> float:
    named_s = seen.findings[cluster.job].get(("stall", (cluster.culprit,)), np.inf)
    return named_s - sent.moment_s(cluster.stall_us)


def mismatches_s(seen: Seen, plan: Plan, sent: Sent) -> list[float]:
    found = [
        (key[1], at_s)
        for key, at_s in seen.findings[plan.large.job].items()
        if key[0] == "mismatch"
    ]
    return [
        min((at_s for culprits, at_s in found if wrong.rank in culprits), default=np.inf)
        - sent.moment_s(since_us)
        for wrong, since_us in plan.mismatches_us.items()
    ]


def wrong_findings(seen: Seen, plan: Plan) -> list[str]:
    """Those that nothing planted explains. A wrong message is the fault of both its ends."""
    guilty = {rank for wrong in plan.mismatches_us for rank in plan.large.ends_of(wrong)}
    right = {("stall", (each.culprit,)) for each in (plan.large, plan.small)}
    right |= {("silent", ())} if plan.late_ranks else set()
    return [
        f"{kind} of {str(culprits)[:80]}"
        for findings in seen.findings.values()
        for kind, culprits in findings.keys() - right
        if kind != "mismatch" or not guilty.issuperset(culprits)
    ]


def counters(url: str, server: psutil.Process) -> dict[str, float]:
    """The server's counters, and the CPU time of all its processes."""
    metrics = httpx.get(f"{url}/metrics", **HTTP).text
    values = {
        name: float(value)
        for name, value in re.findall(r"^rankwatch_(\w+)_total (.*)", metrics, re.M)
    }
    cpu_s = sum(sum(each.cpu_times()[:2]) for each in (server, *server.children(recursive=True)))
    return values | {"cpu_s": cpu_s, "wall_s": time.monotonic()}


def peak_memory_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def serial_cores(steady: dict[str, float], full_rate_s: float, ranks: int) -> dict[str, float]:
    """What the job's two own threads would need if its events had come within `full_rate_s`.

    Verdicts are counted as often as a job in trouble gets them. `other` is the small job and the
    loop, which go by the clock. All else grows with the load.
    """
    cpu_s = {name: steady[f"{name}_cpu_seconds"] for name in ("matching", "states", "verdicts")}
    cores = {name: cpu_s[name] / full_rate_s for name in ("matching", "states")}
    verdict_period_s = max(rest_us(ranks, is_alert=True) / 1e6, ROUND_S)
    cores["verdicts"] = cpu_s["verdicts"] / max(steady["verdicts"], 1) / verdict_period_s
    cores["other"] = (steady["monitor_cpu_seconds"] - sum(cpu_s.values())) / steady["wall_s"]
    cores["monitor"] = sum(cores.values())
    cores["rollups"] = steady["rollups_cpu_seconds"] / full_rate_s
    return {name: round(each, 2) for name, each in cores.items()}


def measure(plan: Plan, location: str, workers: int, opens_page: bool) -> dict[str, object]:
    events_before = stored_events(location)
    flags = ["--hang-after", str(HANG_AFTER_S * plan.slowdown)]
    flags += ["--workers", str(workers)] if workers > 1 else []
    with running_server(location, *flags) as (url, server):
        ours, theirs = multiprocessing.Pipe()
        arguments = (url, [plan.large.job, plan.small.job], opens_page, theirs)
        reader = multiprocessing.Process(target=read, args=arguments, daemon=True)
        reader.start()
        theirs.close()
        sent, marks = Sent(time.monotonic() + plan.launch_s), []
        for at_s in (WARM_UP_S, plan.seconds, plan.seconds + 1 + GRACE_S):
            mark = threading.Timer(
                plan.launch_s + at_s * plan.slowdown, lambda: marks.append(counters(url, server))
            )
            mark.start()
        uvloop.run(send(url, plan.packets, sent))
        ours.send("stop")
        seen: Seen = ours.recv()
        peak_mb = sum(map(peak_memory_mb, (server, *server.children(recursive=True))))
    planned = sum(packet.events for packet in plan.packets)
    first, last, final = marks
    steady = {name: last[name] - first[name] for name in first}
    done = min(steady[f"{name}_events"] for name in ("ingest", "monitor", "rollup"))
    full_rate_s = done / (EVENTS_A_STEP * plan.large.ranks)
    parts = (data for each in plan.packets[len(plan.packets) // 3 :] for _, data in each.blocks)
    samples = (data for data in parts if not data.startswith(summary.MAGIC))
    slow = baseline.events_a_cpu_second(location, list(itertools.islice(samples, BASELINE_BLOCKS)))
    uncompared = _UNCOMPARED.search(seen.notes[plan.large.job])
    compared = final["monitor_events"] - int(uncompared[1].replace(",", "") if uncompared else 0)
    return {
        "ranks": plan.large.ranks,
        "events": planned,
        "stored_once": stored_events(location) - events_before == planned,
        "times_baseline": round(done / steady["cpu_s"] / slow, 1),
        "compared_share": round(compared / planned, 4),
        "rolled_up_share": round(final["rollup_events"] / planned, 4),
        "stall_s": round(stall_s(seen, plan.large, sent), 1),
        "mismatch_s": round(max(mismatches_s(seen, plan, sent)), 1),
        "each_mismatch_s": [round(each, 1) for each in mismatches_s(seen, plan, sent)],
        "small_stall_s": round(stall_s(seen, plan.small, sent), 1),
        "hang_after_s": HANG_AFTER_S * plan.slowdown,
        "wrong_findings": wrong_findings(seen, plan),
        "events_per_s": round(steady["ingest_events"] / steady["wall_s"]),
        "events_per_cpu_s": round(done / steady["cpu_s"]),
        "baseline_per_cpu_s": round(slow),
        "cores": round(steady["cpu_s"] / steady["wall_s"], 2),
        "serial_cores": serial_cores(steady, full_rate_s, plan.large.ranks),
        "shards_cores": round(steady["shards_cpu_seconds"] / full_rate_s, 2),
        "peak_mb": round(peak_mb),
        "health_p99_s": round(np.quantile(seen.health_s, 0.99), 3),
        "view_median_s": round(np.median(seen.view_s), 2),
        "view_longest_s": round(max(seen.view_s), 2),
        "acknowledgement_p99_s": round(np.quantile(sent.delays_s, 0.99), 2),
        "page_s": {part: round(each_ms / 1000, 1) for part, each_ms in seen.page_ms.items()},
        "retries": sent.retries,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[32_768])
    parser.add_argument("--seconds", type=int, default=40)
    parser.add_argument("--db", metavar="POSTGRESQL_URL")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--slowdown", type=int, default=1)
    parser.add_argument("--page", action="store_true")
    parser.add_argument("--json", action="store_true", help="print one line a size")
    args = parser.parse_args()
    if args.seconds < 2 * WARM_UP_S or any(ranks < 256 or ranks % 32 for ranks in args.ranks):
        parser.error(f"--seconds must be {2 * WARM_UP_S} or more, and --ranks 256, 288, 320...")
    for ranks in args.ranks:
        plan = Plan.of(ranks, args.seconds, args.slowdown)
        gc.freeze()  # a collection over all the packets would hold up the hosts
        with tempfile.TemporaryDirectory() as folder:
            result = measure(plan, args.db or f"{folder}/scale.db", args.workers, args.page)
        text = json.dumps(result, indent=None if args.json else 1)
        print(text.replace("Infinity", "null"), flush=True)  # a fault that was never named
        if not result["stored_once"] or result["wrong_findings"] or "Infinity" in text:
            raise SystemExit("events were lost or stored twice, or the findings are not right")


if __name__ == "__main__":
    main()
