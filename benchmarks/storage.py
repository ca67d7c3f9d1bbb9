"""How fast blocks are stored and expired, and how many bytes of log PostgreSQL writes for them.

    python benchmarks/storage.py --db POSTGRESQL_URL [--blocks BUCKET] [--megabytes 500]

It drives the store alone, without HTTP or decoding: transactions of 200 hosts, each with one block
of 10 kB. The database should be an empty one. The AWS_* variables say where the bucket is.
"""

import argparse
import json
import os
import threading
import time
from contextlib import closing

import sqlalchemy as sa

from rankwatch.protocol.batch import Clock, Origin
from rankwatch.server import clock
from rankwatch.server.analysis import Verdict
from rankwatch.server.ingest.uploads import Uploadable, UploadQueue
from rankwatch.server.metrics import Counters
from rankwatch.server.retention import DAY_US, RetentionPolicy, RetentionWorker
from rankwatch.server.store import Store, ValidBatch
from rankwatch.server.store.rows import SentBlock
from rankwatch.server.store.schema import blocks
from rankwatch.server.store.segments.health import open_objects
from rankwatch.server.store.segments.worker import ObjectWorker

HOSTS = 200
BLOCK_BYTES = 10_000
IN_FLIGHT = 4  # transactions' worth of batches that wait for an answer


def batches(number: int, data: bytes) -> list[ValidBatch]:
    now_us = clock.now_us()
    return [
        ValidBatch(
            origin=Origin("storage", f"stream-{host}", f"host-{host}", HOSTS, ""),
            clock=Clock(now_us, now_us, now_us),
            behind=False,
            state=b"",
            metadata=[],
            blocks=[SentBlock(number, data, 1600, now_us - 1000, now_us, host, host)],
            joined_ranks=frozenset([host]),
            dropped={},
            first_event_us=now_us - 1000,
            first_start_us=None,
            first_exit_us=None,
        )
        for host in range(HOSTS)
    ]


def describe(batch: ValidBatch) -> Uploadable:
    return Uploadable("", batch.origin.stream, [block[:2] for block in batch.blocks])


def write(store: Store, transactions: int) -> None:
    data, woken = os.urandom(BLOCK_BYTES), threading.Event()
    uploads = UploadQueue(store.objects, describe, woken.set)
    sent = stored = 0
    while stored < transactions:
        woken.clear()
        due = list(uploads.take_due())
        if sent < min(transactions, stored + IN_FLIGHT):
            sent += 1
            due.append((uploads.hold(batches(sent, data)), None))
        elif not due:
            woken.wait(uploads.wait_s(1))
        for group, upload in due:
            for batch in group:
                batch.upload = upload
            if group:
                store.ingest([(batch, clock.now_us()) for batch in group])
                stored += 1


def scalar(store: Store, query: sa.Executable) -> int:
    with store.database.reading() as connection:
        return int(connection.scalar(query))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", required=True, metavar="POSTGRESQL_URL")
    parser.add_argument("--blocks", metavar="BUCKET")
    parser.add_argument("--megabytes", type=int, default=500)
    args = parser.parse_args()
    transactions = args.megabytes * 1_000_000 // (HOSTS * BLOCK_BYTES)
    size_bytes = transactions * HOSTS * BLOCK_BYTES
    logged = sa.text("SELECT pg_current_wal_insert_lsn() - '0/0'")
    with closing(Store.open(args.db)) as store:
        if args.blocks:
            store.objects = open_objects(store.database, args.blocks, "benchmark")
        before_bytes, began_s, began_cpu_s = (
            scalar(store, logged),
            time.monotonic(),
            time.process_time(),
        )
        write(store, transactions)
        result = {
            "stored_mb_per_s": size_bytes / 1e6 / (time.monotonic() - began_s),
            "server_cpu_s_per_gb": (time.process_time() - began_cpu_s) / (size_bytes / 1e9),
            "logged_share": (scalar(store, logged) - before_bytes) / size_bytes,
            "share_in_objects": scalar(store, sa.select(sa.func.count(blocks.c.segment_start)))
            / (transactions * HOSTS),
        }
        with store.reading() as reader:
            (job,) = reader.unsettled_jobs()
        store.save_verdict(
            job.id, Verdict(status="finished", records=[]), job.position, settle=True
        )
        policy = RetentionPolicy(keep_events_days=1, keep_jobs_days=None, max_bytes=None)
        before_bytes, began_s = scalar(store, logged), time.monotonic()
        RetentionWorker(store, Counters(), policy).sweep(clock.now_us() + 2 * DAY_US)
        if store.objects is not None:
            worker = ObjectWorker(store.database, store.objects, Counters(), None)
            while worker.work(clock.now_us()):
                pass
        result["expired_mb_per_s"] = size_bytes / 1e6 / (time.monotonic() - began_s)
        result["logged_share_of_expiry"] = (scalar(store, logged) - before_bytes) / size_bytes
        if left := scalar(store, sa.select(sa.func.count()).select_from(blocks)):
            raise SystemExit(f"{left} blocks did not expire")
    print(json.dumps({name: round(value, 3) for name, value in result.items()}))


if __name__ == "__main__":
    main()
