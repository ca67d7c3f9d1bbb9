"""What rollups cost, and how long queries take with an hour of 1,024 ranks stored.

    python benchmarks/history.py [--db PATH_OR_URL] [--ranks 1024] [--minutes 60]

Twenty seconds of a simulated job go through ingest. To save time, their blocks are then stored
again and again at later times. All of them pass through the real rollups, and the queries go to a
real server. With --db the job is kept, and a later run goes on from it.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import httpx
import psutil
import sqlalchemy as sa
from cluster import BOOT_US, STEP_US, Cluster

from rankwatch.cli.remote import job_path
from rankwatch.demo.processes import plain_environment
from rankwatch.protocol.batch import Batch, Clock, encode_batch
from rankwatch.protocol.columns import Events
from rankwatch.server import clock
from rankwatch.server.analysis import Verdict
from rankwatch.server.incidents import IncidentLog
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.rollups.writer import RollupWriter
from rankwatch.server.store import Job, Store, decode_events
from rankwatch.server.store.schema import blocks, jobs, rollups, streams
from rankwatch.server.store.space import used_bytes

HEAD_S = 2  # in which the hosts introduce themselves
LAP_S = 20
ROUNDS_A_SECOND = 4  # as the monitor makes
REPEATS = 5


def build(store: Store, name: str, ranks: int, seconds: int) -> None:
    with store.reading() as reader:
        job = reader.job(name)
    if job is None:
        job = _ingest_a_lap(store, name, ranks, clock.now_us() - (HEAD_S + seconds) * STEP_US)
    writer = RollupWriter(store, job, IncidentLog())
    head = sum(1 for _ in Cluster(name, ranks).reports(HEAD_S))
    with store.reading() as reader:
        lap = []
        for block in reader.blocks(job.id, head):
            if lap and block.offset_us > lap[0].offset_us + STEP_US:  # it is of the second lap
                break
            lap.append(block)
        if not writer.position:
            writer.add(decode_events(reader.block_index.take(job.id, list(range(head + 1)))))
    size = max(1, len(lap) // LAP_S // ROUNDS_A_SECOND)
    rounds = [lap[first : first + size] for first in range(0, len(lap), size)]
    decoded = [decode_events(each) for each in rounds]
    spent_s, counted, laps = 0.0, 0, -(-seconds // LAP_S)
    for number in range(max(0, writer.position - head) // len(lap), laps):
        if job.position < head + (number + 1) * len(lap):
            _repeat_the_lap(store, job, number, head + 1, len(lap))
        for own, events in zip(rounds, decoded, strict=True):
            position, shift_us = own[-1].position + number * len(lap), number * LAP_S * STEP_US
            if position <= writer.position:
                continue
            later = Events(events.calls, events.numbers.copy())
            later.shift_times(shift_us)["step"][:] += number * LAP_S
            is_last = number == laps - 1 and own is rounds[-1]
            began_s = time.thread_time()
            writer.add(later)
            writer.save(position, own[-1].last_us + shift_us, final=is_last)
            spent_s += time.thread_time() - began_s
            counted += len(events)
    store.save_verdict(job.id, Verdict(status="healthy", records=[]), writer.position, settle=True)
    if counted:
        print(f"rollups: {spent_s / counted * 1e9:.0f} ns of CPU an event, over {counted:,} events")


def _ingest_a_lap(store: Store, name: str, ranks: int, first_us: int) -> Job:
    arrivals = []
    for report in Cluster(name, ranks, straggler=ranks // 2 + 3).reports(HEAD_S + LAP_S):
        epoch_us = report.due_us - BOOT_US + first_us
        times = Clock(report.taken_us, report.due_us, epoch_us)
        batch = Batch(report.origin, times, report.state, report.metadata, report.blocks)
        arrivals.append((validate_batch(encode_batch(batch)), epoch_us))
        if len(arrivals) == 128:
            store.ingest(arrivals)
            arrivals = []
    store.ingest(arrivals)
    with store.reading() as reader:
        return reader.job(name)


def _repeat_the_lap(store: Store, job: Job, number: int, first: int, count: int) -> None:
    shift_us = number * LAP_S * STEP_US
    shifts = dict.fromkeys(("offset_us", "first_us", "last_us"), shift_us)
    shifts |= {"position": number * count, "number": number * 2 * LAP_S}
    columns = [each + shifts[each.name] if each.name in shifts else each for each in blocks.c]
    if not store.database.is_sqlite:  # the copies keep their bytes in their own rows
        from_partition = (
            "coalesce((SELECT data FROM block_data AS source WHERE (source.job_id, source.position)"
            " = (blocks.job_id, blocks.position)), blocks.data)"
        )
        columns[-4:] = sa.literal_column(from_partition), sa.null(), sa.null(), sa.null()
    lap = sa.select(*columns).where(
        blocks.c.job_id == job.id, blocks.c.position.between(first, first + count - 1)
    )
    later = {"position": jobs.c.position + count, "updated_us": jobs.c.updated_us + LAP_S * STEP_US}
    with store.database.writing() as connection:
        connection.execute(blocks.insert().from_select(blocks.c.keys(), lap.order_by("position")))
        connection.execute(jobs.update().where(jobs.c.id == job.id).values(later))
        moved = streams.update().values(offset_us=streams.c.offset_us + LAP_S * STEP_US)
        connection.execute(moved.where(streams.c.job_id == job.id))


def report_size(store: Store) -> None:
    contents = rollups.c["marks", "totals", "transfers", "cells"]
    with store.database.reading() as connection:
        events = connection.scalar(sa.select(sa.func.sum(blocks.c.events)))
        summed = connection.scalar(sa.select(sa.func.sum(sum(map(sa.func.length, contents)))))
    print(
        f"{events:,} events take {used_bytes(store.database) / events:.2f} bytes each in all, "
        f"of which rollups {summed / events:.2f}"
    )


def queries(first_us: int, last_us: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    def window(start_s: float, length_s: float) -> dict[str, int]:
        start_us = (last_us if start_s < 0 else first_us) + round(start_s * 1e6)
        return {"start_us": start_us, "end_us": start_us + round(length_s * 1e6)}

    whole = {"start_us": first_us}
    yield "all of it", "timeline", whole
    yield "all of it, one group", "timeline", whole | {"group": "dp3"}
    yield "all of it, one operation", "timeline", whole | {"op": "all_gather"}
    yield "all of it, 8 ranks", "timeline", whole | {"ranks": "8-15"}
    for length_s in (1590, 395, 99, 30, 3, 1, 0.04):
        if length_s * 1e6 < last_us - first_us:
            yield f"the last {length_s} s", "timeline", {"last_s": length_s}
    yield "30 s at the start", "timeline", window(2, 30)
    yield "0.04 s at the start", "timeline", window(5.2, 0.04)
    yield "6 s of 8 ranks", "timeline", window(-10, 6) | {"ranks": "8-15"}
    yield "45 s of one rank", "timeline", window(-50, 45) | {"ranks": "9"}
    yield "3 s of one group", "timeline", window(-10, 3) | {"group": "dp3"}
    near = {"near_us": first_us + 5_000_000}
    yield "a collective of all ranks", "collective", {"group": "0", "seq": 5} | near
    yield "performance of all of it", "performance", {}
    for resource in ("health", "hosts", "ranks/9"):
        yield resource, resource, {}


def time_queries(client: httpx.Client, server: psutil.Process, name: str) -> None:
    extent = client.get(job_path(name, "timeline"), params={"last_s": 0.001}).json()
    print(f"{name}: median and slowest of {REPEATS}, and the server's CPU time")
    for title, resource, params in queries(extent["first_us"], extent["now_us"]):
        times_ms, cpu_ms = [], -_cpu_ms(server)
        for _ in range(REPEATS):
            began_s = time.perf_counter()
            response = client.get(job_path(name, resource), params=params)
            times_ms.append((time.perf_counter() - began_s) * 1e3)
        cpu_ms += _cpu_ms(server)
        answer, shape = response.raise_for_status().json(), ""
        if resource == "timeline":
            spans, share = answer["spans"], (answer["heatmap"] or {}).get("share")
            unsure = sum(span["waiting_us"] is None and span["group"] is not None for span in spans)
            shape = f"{len(spans)} spans, {unsure} without waiting"
            shape = f"{len(share)} x {len(share[0])} cells" if share else shape
        print(
            f"  {title:28}{statistics.median(times_ms):5.0f}{max(times_ms):5.0f}"
            f"{cpu_ms / REPEATS:5.0f} ms  {shape}"
        )


def _cpu_ms(server: psutil.Process) -> float:
    return 1e3 * sum(server.cpu_times()[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--db")
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--minutes", type=int, nargs="+", default=[2, 60], help="a job for each")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        location = args.db or f"{folder}/history.db"
        names = [f"{args.ranks}-ranks-{minutes}-minutes" for minutes in args.minutes]
        with closing(Store.open(location)) as store:
            for name, minutes in zip(names, args.minutes, strict=True):
                build(store, name, args.ranks, 60 * minutes)
            report_size(store)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
            flags = ["--db", location, "--max-size", "unlimited", "--fd", str(descriptor)]
            server = subprocess.Popen(
                [sys.executable, "-m", "rankwatch", "serve", *flags],
                env=plain_environment(),
                pass_fds=[descriptor],
            )
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                for name in names:
                    time_queries(client, psutil.Process(server.pid), name)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
