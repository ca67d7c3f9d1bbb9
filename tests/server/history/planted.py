"""Attempts whose hosts, times and findings are planted."""

from dataclasses import replace

from rankwatch.protocol.batch import Clock, encode_batch
from rankwatch.server import clock
from rankwatch.server.analysis.findings import Finding, Record, Verdict
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.store.rows import Steps
from tests.support.batches import Host

SECOND_US = 1_000_000
HOUR_US = 3600 * SECOND_US
DAY_US = 24 * HOUR_US
NODES = [f"node-{number}" for number in range(8)]
XID_79 = {
    "source": "xid",
    "code": 79,
    "text": "NVRM: Xid 79, pid=7, name=secret",
    "summary": "GPU 3 fell off the bus (Xid 79).",
}
_BOOT_US = 1_500_000_000 * SECOND_US  # the hosts' monotonic clocks count from here


def ago_us(hours):
    return clock.now_us() - round(hours * HOUR_US)


def finding(kind, culprits=(), *, halts=True, began_us=None, ended_us=None, **evidence):
    times = {"began_us": began_us, "ended_us": ended_us}
    words = {"summary": "A secret of the job.", "advice": ""}
    return Finding(
        kind=kind, halts=halts, culprits=list(culprits), evidence=evidence, **times, **words
    )


def death(rank, state="killed by SIGKILL", *, error=None, host=None, **more):
    ranks = [{"rank": rank, "host": host, "state": state, "error": error, "site": None}]
    return finding("dead_rank", [rank], ranks=ranks, **more)


def hardware_death(host, entry=XID_79, rank=5):
    return death(rank, "hit a CUDA error", hardware=[entry | {"host": host}])


def plant(
    store,
    name,
    *findings,
    hosts=NODES,
    per_host=4,
    start_us=None,
    end_us=None,
    status="failed",
    launch="",
    team="",
    imported=False,
    settle=True,
    events=(),
    step=None,
):
    """One attempt. A finding that is no Record is opened at the end. Event times are epoch ones."""
    end_us = ago_us(1) if end_us is None else end_us
    start_us = end_us - HOUR_US if start_us is None else start_us
    batches = []
    for index, host_name in enumerate(hosts):
        ranks = range(index * per_host, (index + 1) * per_host)
        host = Host(name, ranks, len(hosts) * per_host, name=host_name, launch=launch)
        host.started_us = start_us - _BOOT_US
        own = [_on_host_clock(row) for row in events if row["rank"] in ranks]
        times = Clock(end_us - _BOOT_US, end_us - _BOOT_US, end_us)
        batches.append(validate_batch(encode_batch(host.batch(*[own] * bool(own), clock=times))))
        batches[-1].team = team
    records = [
        replace(each, id=id_)
        if isinstance(each, Record)
        else Record(id=id_, finding=each, opened_us=end_us)
        for id_, each in enumerate(findings, 1)
    ]
    verdict = Verdict(status=status, records=records)
    if imported:
        return store.import_job(batches, verdict)
    result = store.ingest([(batch, end_us) for batch in batches])[-1]
    steps = Steps(step, None)
    store.save_verdict(result.job_id, verdict, result.position, settle=settle, steps=steps)
    with store.reading() as reader:
        return reader.job_by_id(result.job_id)


def _on_host_clock(row):
    return {key: n - _BOOT_US if key.endswith("_us") and n else n for key, n in row.items()}
