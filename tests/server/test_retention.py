import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import sqlalchemy as sa

from rankwatch.cli.remote import job_path
from rankwatch.server import clock
from rankwatch.server.analysis import Finding, Record, Verdict
from rankwatch.server.metrics import Counters
from rankwatch.server.retention import RetentionWorker
from rankwatch.server.store import Store, space
from rankwatch.server.store.schema import TABLES, blocks
from tests.support.batches import Host, deliver, event, post
from tests.support.history import NO_LIMITS, SECOND_US, Run, steady
from tests.support.server import ServerProcess, clean_environment, wait_until

DAY_US = 86_400 * SECOND_US
MS = 1000


def sweep(store, now_us, **limits):
    RetentionWorker(store, Counters(), replace(NO_LIMITS, **limits)).sweep(now_us)


def settle(run, *records):
    run.api.monitor.tick(clock.now_us() + DAY_US)
    job = run.job
    verdict = Verdict(status="finished", records=list(records))
    run.api.store.save_verdict(job.id, verdict, job.position, settle=True)


def stored_seqs(run):
    return [each["seq"] for each in run.get("events", rank=0, limit=10_000)["events"]]


def rows_by_table(store):
    with store.database.reading() as connection:
        count = sa.select(sa.func.count())
        lasting = ("deleted_attempts", "reserve", "summaries")
        tables = [t for t in TABLES.sorted_tables if t.name not in lasting]
        rows = {t.name: connection.scalar(count.select_from(t)) for t in tables}
        if not store.database.is_sqlite:
            rows["segments"] -= 1  # the open partition
        return rows


def noise(run, first_s, seconds):
    """Blocks of about 8 kB, which no compression shrinks."""
    for at_s in range(first_s, first_s + seconds):
        rows = [
            event(0, at_s * 1000 + n, at_s * SECOND_US + n, count=random.getrandbits(52))
            for n in range(1000)
        ]
        run.report((at_s + 1) * SECOND_US, rows)


def test_events_expire_by_age_but_not_rollups_findings_or_the_events_around_them(each_api):
    run = Run(each_api, 2)
    events = steady(2, 100, 10 * SECOND_US, 2 * SECOND_US, SECOND_US)
    run.play(events[:-2], 30 * SECOND_US)
    run.play(events[-2:])  # at once, or the job would seem to have stopped
    finding = Finding(kind="stall", culprits=[1], summary="A stall.", advice="")
    opened_us = run.origin_us + 300 * SECOND_US
    settle(run, Record(id=1, finding=finding, opened_us=opened_us, closed_us=opened_us + 1))
    before = run.get("performance")

    sweep(each_api.store, run.origin_us + DAY_US + 600 * SECOND_US, keep_events_days=1)
    around = stored_seqs(run)[:-40]
    assert stored_seqs(run)[-40:] == list(range(61, 101))
    assert set(range(25, 37)) <= set(around) <= set(range(20, 42))
    old = run.get("timeline", start_us=0, end_us=100 * SECOND_US)
    assert old["expired_us"] == run.origin_us + 600 * SECOND_US
    assert sum(old["heatmap"]["share"][0]) * old["heatmap"]["bin_us"] == pytest.approx(30e6, 0.01)
    assert len(run.get("timeline", start_us=280 * SECOND_US, end_us=319 * SECOND_US)["spans"]) == 8

    rollups = rows_by_table(each_api.store)["rollups"]
    sweep(each_api.store, run.origin_us + 1000 * DAY_US, keep_events_days=1)
    assert (stored_seqs(run), len(run.get("health")["findings"])) == (around, 1)
    assert rows_by_table(each_api.store)["rollups"] < rollups / 2
    after = run.get("performance")
    assert (after["shares"], after["operations"]) == (pytest.approx(before["shares"]), 200)
    heatmap = run.get("timeline", start_us=0)["heatmap"]
    assert sum(heatmap["share"][0]) * heatmap["bin_us"] == pytest.approx(300e6, 0.02)


def test_events_that_the_monitor_has_not_read_do_not_expire(api):
    run = Run(api, 2, age_s=10**7)
    run.play(steady(2, 3, SECOND_US, 0, MS), watch=False)
    sweep(api.store, clock.now_us(), keep_events_days=1)
    assert stored_seqs(run) == [1, 2, 3]
    settle(run)
    sweep(api.store, clock.now_us(), keep_events_days=1)
    assert stored_seqs(run) == []


def test_an_import_is_as_old_as_its_arrival(api):
    run = Run(api, 2, age_s=10**8)
    run.import_whole(
        9 * SECOND_US, steady(2, 3, SECOND_US, 0, MS), Verdict(status="hung", records=[])
    )
    for _ in range(2):
        sweep(api.store, clock.now_us(), keep_events_days=1, keep_jobs_days=3)
        assert stored_seqs(run) == [1, 2, 3]
        api.monitor.tick()
    sweep(api.store, clock.now_us() + 2 * DAY_US, keep_events_days=1, keep_jobs_days=3)
    assert (stored_seqs(run), run.get("performance")["operations"]) == ([], 6)
    sweep(api.store, clock.now_us() + 4 * DAY_US, keep_events_days=1, keep_jobs_days=3)
    assert not any(rows_by_table(api.store).values())


@pytest.mark.slow
def test_two_servers_hold_the_size_and_the_room_is_used_again(each_api, location):
    store = each_api.store
    run = Run(each_api, 1, age_s=10_000)
    data_bytes = space.data_bytes(store.database) + 600_000
    max_bytes = 2 * data_bytes
    assert space.data_limit_bytes(max_bytes) == data_bytes
    file_bytes = []
    with closing(Store.open(location)) as replica, ThreadPoolExecutor(2) as pool:
        for lap in range(4):
            noise(run, 1 + 40 * lap, 40)
            settle(run)
            stores = (store, replica)
            list(pool.map(lambda each: sweep(each, clock.now_us(), max_bytes=max_bytes), stores))
            assert data_bytes - 300_000 < space.data_bytes(store.database) <= data_bytes
            with store.database.reading() as connection:
                size = (
                    "SELECT sum(pg_total_relation_size(oid)) FROM pg_class "
                    "WHERE relkind = 'r' AND relname ~ '^block(s|_data_.*)$'"
                )
                if store.database.is_sqlite:
                    size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                file_bytes.append(connection.exec_driver_sql(size).scalar())
                newest_us = connection.scalar(sa.select(sa.func.max(blocks.c.last_us)))
            assert newest_us > run.origin_us + 40 * (lap + 1) * SECOND_US
    assert file_bytes[3] < file_bytes[1] + 300_000  # two more laps wrote 1.3 MB


def shrink_by(store, size_bytes, now_us):
    counters = Counters()
    assert RetentionWorker(store, counters, NO_LIMITS).shrink(
        now_us, space.data_bytes(store.database) - size_bytes
    )
    return counters


def finding_at(run, at_s, kind, id=1):
    finding = Finding(kind=kind, culprits=[0], summary="", advice="")
    opened_us = run.origin_us + at_s * SECOND_US
    return Record(id=id, finding=finding, opened_us=opened_us, closed_us=opened_us + 1)


def stored_seconds(run):
    with run.api.store.reading() as reader:
        return [(each.last_us - run.origin_us) // SECOND_US for each in reader.blocks(run.job.id)]


def test_a_closed_busy_finding_keeps_no_events(api):
    run = Run(api, 1)
    noise(run, 1, 2)
    settle(run, finding_at(run, 2, "busy"))
    sweep(api.store, clock.now_us() + 2 * DAY_US, keep_events_days=1)
    assert stored_seconds(run) == []


def test_the_size_limit_takes_the_events_around_findings_after_all_others(each_api):
    run, store = Run(each_api, 1), each_api.store
    noise(run, 1, 20)
    noise(run, 72, 10)
    settle(run, finding_at(run, 10, "stall"))
    shrink_by(store, 30_000, clock.now_us())
    assert stored_seconds(run)[:20] == list(range(1, 21))
    shrink_by(store, 120_000, clock.now_us())
    assert (stored_seconds(run)[0] > 1, stored_seconds(run)[-1]) == (True, 20)
    assert run.get("timeline", start_us=0, end_us=2 * SECOND_US)["heatmap"]
    health = run.get("health")
    assert (len(health["findings"]), health["dropped_events"]) == (1, 0)


def test_the_size_limit_takes_recent_events_too_and_counts_them(each_api):
    run = Run(each_api, 1)
    noise(run, 1, 20)  # which the monitor has not read
    shrink_by(each_api.store, 50_000, run.origin_us + 22 * SECOND_US)
    health, lost = run.get("health"), 1000 * (20 - len(stored_seconds(run)))
    assert (lost > 0, health["dropped_by_reason"]) == (True, {"over_max_size": lost})
    assert "--max-size" in health["note"]


def test_without_events_to_take_the_size_limit_takes_old_findings_and_the_oldest_job(each_api):
    store = each_api.store
    oldest, old, live = (Run(each_api, 1, age_s=age_s) for age_s in (9000, 6000, 3000))
    for run, count in ((oldest, 50), (old, 50), (live, 300)):
        run.report(SECOND_US)
        records = [finding_at(run, 1, "busy", id) for id in range(count, 0, -1)]
        wordy = [
            replace(r, finding=replace(r.finding, advice=random.randbytes(500).hex()))
            for r in records
        ]
        verdict = Verdict(status="finished", records=wordy)
        store.save_verdict(run.job.id, verdict, run.job.position, settle=run is not live)
    shrink_by(store, 100_000, clock.now_us())
    health = live.get("health")
    assert (health["closed_findings"], health["incidents"]) == (100, {"history_over_max_size": 200})
    counters = shrink_by(store, 20_000, clock.now_us())
    assert (oldest.job, old.job.attempt, counters.attempts_over_max_size) == (None, 1, 1)


def test_a_servers_files_stay_within_the_size_limit(tmp_path):
    host = Host()
    counts = np.random.default_rng(0).integers(1 << 50, size=8000).tolist()
    batch = host.batch([event(0, n + 1, count=count) for n, count in enumerate(counts)])
    (_, block), max_bytes = batch.blocks[0], 5_000_000
    with ServerProcess(tmp_path, "--max-size", "5MB") as server:
        for number in range(2 * max_bytes // len(block)):
            assert post(server, replace(host.batch(), blocks=[(number, block)])).status_code == 200
        wait_until(lambda: sum(p.stat().st_size for p in tmp_path.glob("*.db*")) <= max_bytes)
        assert server.health(host.job)["dropped_by_reason"]["over_max_size"] > 0
    assert "Traceback" not in server.log


def test_a_deleted_job_is_gone_at_once_and_leaves_no_row(each_api, monkeypatch):
    api = each_api
    run = Run(api, 1)
    noise(run, 1, 30)
    api.monitor.tick(run.origin_us + 31 * SECOND_US)
    live = Host(run.name, launch="again")
    deliver(api.store, live.batch([event(0, 1)]))
    path = job_path(run.name, "health").removesuffix("/health")

    refusal = api.request("DELETE", path)
    assert (refusal.status_code, "attempt 2" in refusal.json()["detail"]) == (409, True)
    deletion = api.request("DELETE", path, attempt=1).json()
    assert deletion == {"job": run.name, "team": None, "attempts": [1]}
    assert api.request("GET", f"{path}/health", attempt=1).status_code == 404
    assert [job["attempt"] for job in api.get("/api/v1/jobs")["jobs"]] == [2]
    settle(run)
    assert api.request("DELETE", path).json()["attempts"] == [2]
    assert (api.request("DELETE", path).status_code, api.get("/api/v1/jobs")["total"]) == (404, 0)

    monkeypatch.setattr(space, "_SPARE_SQLITE_BYTES", 0)
    sweep(api.store, clock.now_us())
    assert not any(rows_by_table(api.store).values())
    if api.store.database.is_sqlite:
        with api.store.database.reading() as connection:
            assert connection.exec_driver_sql("PRAGMA freelist_count").scalar() == 0

    deliver(api.store, live.batch([event(0, 2)]))  # an agent that was cut off comes back
    api.monitor.tick()
    assert (run.job.attempt, api.counters.monitor_failures) == (3, 0)


def test_the_server_states_its_policy(server):
    retention = server.get("/api/v1/server")["retention"]
    assert (retention["keep_events_days"], retention["max_bytes"]) == (7, 10**10)
    assert retention["summary"].startswith("Events are kept for 7 days, or until the database")


def test_a_size_without_a_unit_is_refused(tmp_path):
    command = [
        sys.executable,
        "-m",
        "rankwatch",
        "serve",
        "--db",
        tmp_path / "a",
        "--max-size",
        "20",
    ]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert "--max-size: '20' is not a size such as 500MB" in result.stderr
