"""Jobs with known times and findings, written into a running server's database."""

from contextlib import closing
from dataclasses import dataclass

from rankwatch.protocol.batch import encode_batch
from rankwatch.protocol.metadata import Connection, Group, Site
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.analysis import Finding, Record, Verdict
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.store import Store
from tests.support.batches import WORLD, Host, event, lane, monotonic_us

PAIR = 12  # the id of the group named "1", of ranks 0 and 1
LONG_SITE = Site(22, "tensor_parallel/cross_entropy.py:1041 in vocab_parallel_cross_entropy")
LAST_SEQ = 20
DROPPED_SEQ = 8


@dataclass(frozen=True)
class Planted:
    name: str
    url: str


def record(number, kind, culprit, closed=False, **evidence):
    summary = f"Finding {number} blames rank {culprit}."
    finding = Finding(kind=kind, culprits=[culprit], summary=summary, advice="", evidence=evidence)
    at_us = 1_700_000_000_000_000 + number
    closed_us = at_us + 1_000_000 if closed else None
    return Record(id=number, finding=finding, opened_us=at_us, closed_us=closed_us)


def plant(server, *records, status="finished", name=None):
    """Four ranks call a collective each 100 ms. Every fifth is an all_gather, and one is lost.

    Between them, ranks 0 and 1 call one in a group of their own.
    """
    host = Host(name, range(4), name="gpu-node-0087.cluster.example.org")
    first_us = monotonic_us() - 3_000_000
    rows = []
    for seq in range(1, LAST_SEQ + 1):
        at_us = first_us + seq * 100_000
        call = {"op": Op.ALL_REDUCE if seq % 5 else Op.ALL_GATHER, "site": LONG_SITE.id}
        if seq != DROPPED_SEQ:
            rows += [event(r, seq, at_us, finished_us=at_us + 30_000, **call) for r in host.ranks]
        rows += [event(rank, seq, at_us + 60_000, group=PAIR) for rank in (0, 1)]
    connections = [
        Connection(rank, WORLD, "create_group", "completed", first_us, 10**7 * (1 + 3 * rank))
        for rank in host.ranks
    ]
    metadata = [*host.introductions(), Group(PAIR, "1", "0-1", "gloo"), LONG_SITE, *connections]
    lanes = [lane(rank, LAST_SEQ, LAST_SEQ) for rank in host.ranks]
    lanes += [lane(rank, LAST_SEQ, LAST_SEQ, group=PAIR) for rank in (0, 1)]
    batch = validate_batch(encode_batch(host.batch(rows, metadata=metadata, lanes=lanes)))
    with closing(Store.open(str(server.db))) as store:
        store.import_job([batch], Verdict(status=status, records=list(records)))
    return Planted(host.job, f"{server.url}/jobs/{host.job}")
