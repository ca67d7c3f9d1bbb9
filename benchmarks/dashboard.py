"""How soon the verdict is on screen, with an hour of 1,024 ranks stored.

    python benchmarks/dashboard.py [--db PATH] [--ranks 1024] [--minutes 60]

The hour is that of history.py, and --db shares it. A second job of that size reports all the while,
and stalls. Its verdict is copied to the long job, so both pages have a hang to draw. Each load is
by a Chromium with an empty cache. Exits with 1 if a median misses the target.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

from history import build
from page_timing import PARTS, chromium, load_page

from rankwatch.server.analysis import Verdict
from rankwatch.server.store import Store

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.server import ServerProcess

TARGET_MS = 1000
REPEATS = 5


def copy_verdict(store: Store, source: str, target: str) -> None:
    with store.reading() as reader:
        records, job = reader.records(reader.job(source).id), reader.job(target)
    store.save_verdict(job.id, Verdict(status="hung", records=records), job.position, settle=True)


def time_pages(server: ServerProcess, jobs: dict[str, str]) -> bool:
    met = True
    with chromium() as browser:
        for title, job in jobs.items():
            loads = [load_page(browser, f"{server.url}/jobs/{job}") for _ in range(REPEATS)]
            print(f"{title}: median and slowest of {REPEATS}")
            for part in PARTS:
                times_ms = [load[part] for load in loads]
                print(f"  {part:10}{statistics.median(times_ms):6.0f}{max(times_ms):6.0f} ms")
            met &= statistics.median(load["verdict"] for load in loads) <= TARGET_MS
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--db")
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--minutes", type=int, default=60)
    args = parser.parse_args()
    long, live = f"{args.ranks}-ranks-{args.minutes}-minutes", f"live-{uuid.uuid4().hex[:6]}"
    with tempfile.TemporaryDirectory() as folder:
        location = args.db or f"{folder}/history.db"
        with closing(Store.open(location)) as store:
            build(store, long, args.ranks, 60 * args.minutes)
            flags = ("--db", location, "--max-size", "unlimited")
            with ServerProcess(Path(folder), *flags) as server:
                load = [sys.executable, Path(__file__).with_name("load.py"), "--server", server.url]
                load += f"--job {live} --ranks {args.ranks} --seconds 600 --stall-at 5".split()
                with subprocess.Popen(load) as hosts:
                    try:
                        server.wait_for_health(live, lambda health: health["status"] == "hung")
                        copy_verdict(store, live, long)
                        jobs = {f"{args.minutes} minutes stored": long, "reporting now": live}
                        return 0 if time_pages(server, jobs) else 1
                    finally:
                        hosts.terminate()


if __name__ == "__main__":
    sys.exit(main())
