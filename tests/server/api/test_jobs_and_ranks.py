import time

from rankwatch.cli.remote import job_path
from rankwatch.protocol.batch import encode_batch
from rankwatch.protocol.metadata import Connection, Ending, Error, Group, Stack
from rankwatch.protocol.vocabulary import LeakKind
from rankwatch.server.analysis import Finding, Record, Verdict
from rankwatch.server.ingest.validate import validate_batch
from tests.support.batches import (
    SITE,
    WORLD,
    Host,
    deliver,
    event,
    heartbeat,
    lane,
    monotonic_us,
    open_event,
)
from tests.support.history import SECOND_US, Run, steady


def record(number, kind, culprits, closed_us=None, **fields):
    finding = Finding(kind=kind, culprits=culprits, advice="", **{"summary": f"A {kind}."} | fields)
    return Record(id=number, finding=finding, opened_us=number, closed_us=closed_us)


def judge(api, name, status, *records):
    with api.store.reading() as reader:
        job = reader.job(name)
    api.store.save_verdict(job.id, Verdict(status=status, records=list(records)), job.position)


def pages(api, path, key, **params):
    items, cursor = [], None
    while True:
        page = api.get(path, cursor=cursor, **params)
        items += page[key]
        if (cursor := page["next_cursor"]) is None:
            return items


def test_jobs_are_searched_and_paged_with_trouble_first(each_api):
    api = each_api
    for name in ("llama", "100%_Vit", "bert", "llama", "done"):
        host = Host(name)
        host.started_us = monotonic_us()  # after the last report of an earlier attempt
        deliver(api.store, host.batch())
    judge(api, "100%_Vit", "hung", record(1, "stall", [1]))
    judge(api, "bert", "degraded", record(1, "leak", [0, 1]))
    judge(api, "done", "finished")

    def names(**params):
        return [job["job"] for job in pages(api, "/api/v1/jobs", "jobs", **params)]

    assert names(limit=1) == ["done", "llama", "bert", "100%_Vit"]
    assert names(limit=1, order="trouble") == ["100%_Vit", "bert", "llama", "done"]
    assert names(search="%") == names(search="_vIT") == names(search="stall") == ["100%_Vit"]
    assert names(status="finished") == ["done"]
    first = api.get("/api/v1/jobs", order="trouble", limit=1)
    assert (first["total"], first["jobs"][0]["kind"], first["jobs"][0]["culprits"]) == (
        4,
        "stall",
        "1",
    )
    attempts = pages(api, job_path("llama", "attempts"), "jobs", limit=1)
    assert [(each["attempt"], each["attempts"]) for each in attempts] == [(2, 2), (1, 2)]


def test_present_trouble_comes_first_and_search_reads_all_that_a_row_shows(each_api):
    api = each_api

    def add(name, status, *records, age_s=0):
        deliver(api.store, Host(name).batch(), time.time_ns() // 1000 - age_s * SECOND_US)
        judge(api, name, status, *records)

    add("live", "hung", record(1, "stall", [1], summary="Rank 1 sleeps at dead.py:2."))
    add("slow", "degraded", record(1, "straggler", [2], summary="Rank 2 is late by 1 s."))
    add("wrong", "finished", record(1, "mismatch", [1], summary="Types differ."))
    add("crashed", "failed", record(1, "dead_rank", [0], summary="It raised."))
    add("cancelled", "hung", record(1, "stall", [1]), age_s=3600)
    add("well", "healthy")
    add("leaky", "finished", record(1, "leak", [1]))
    add("ancient", "failed", record(1, "dead_rank", [0]), age_s=4 * 86_400)
    dump = validate_batch(encode_batch(Host("dump").batch()))
    api.store.import_job([dump], Verdict(status="hung", records=[record(1, "stall", [1])]))

    def listed(**params):
        return pages(api, "/api/v1/jobs", "jobs", order="trouble", limit=2, **params)

    troubled = ["live", "slow", "cancelled", "crashed", "wrong"]
    assert [job["job"] for job in listed()] == [*troubled, "well", "dump", "ancient", "leaky"]
    assert [job["job"] for job in listed() if job["in_trouble"]] == troubled
    searches = {
        "Mismatch": ["wrong"],
        "dead rank": ["crashed", "ancient"],
        "dead_rank crash": ["crashed"],
        " hung  live ": ["live"],
        "imported": ["dump"],
        "rank 2": ["slow"],
    }
    assert {text: [job["job"] for job in listed(search=text)] for text in searches} == searches


def test_the_history_of_findings_is_newest_first(api):
    deliver(api.store, Host("j").batch())
    closed = [record(2, "busy", [0], 5), record(1, "busy", [1], 5)]
    judge(api, "j", "hung", record(3, "stall", [1]), *closed)

    def ids(**params):
        return [each["id"] for each in pages(api, job_path("j", "findings"), "findings", **params)]

    assert ids(limit=1) == [3, 2, 1]
    assert (ids(kind="busy"), ids(open=True), ids(rank=1)) == ([2, 1], [3], [3, 1])
    assert api.get(job_path("j", "findings/2"))["culprits"] == [0]
    assert api.request("GET", job_path("j", "findings/4")).status_code == 404


def test_each_rank_has_a_state_under_its_host(api):
    first, second = Host("j", range(4), 9), Host("j", [4, 5], 9, name="node-b")
    ended = [Ending(2, script_ended_us=5), Ending(3, error=Error("ValueError", "x"))]
    deliver(api.store, first.batch(metadata=first.introductions() + ended))
    deliver(api.store, second.batch(heartbeats=[heartbeat(4, step=3), heartbeat(5, joined=0)]))
    judge(api, "j", "hung", record(1, "stall", [1], waiting=[0]))
    hosts = pages(api, job_path("j", "hosts"), "hosts", limit=2)
    assert [(each["host"], each["ranks"], each["states"]) for each in hosts] == [
        ("node-a", [0, 1, 2, 3], ["waiting", "culprit", "finished", "failed"]),
        ("node-b", [4, 5], ["running", "starting"]),
        (None, [6, 7, 8], ["unknown"] * 3),
    ]
    whole = api.get(job_path("j", "hosts"))
    assert (whole["counts"]["unknown"], whole["hooks"]) == (3, {"python": 6})
    assert [each["pid"] for each in pages(api, job_path("j", "ranks"), "ranks", limit=4)] == [
        1000 + rank for rank in range(6)
    ]
    assert api.request("GET", job_path("j", "ranks/7")).json() == {
        "detail": "rank 7 has never reported"
    }


def test_a_ranks_page_has_its_stack_its_operations_and_what_it_held_over_time(each_api):
    run = Run(each_api, 2)
    run.metadata = [Group(5, "tp", "1", description="Tensor")]
    run.play(steady(2, 60, 10_000, 0, 100), watch=False)
    for at_s, count in ((10, 3), (20, 3), (30, 40)):
        held = {"rank": 1, "kind": LeakKind.CUDA_EVENT, "site": SITE.id, "count": count}
        run.metadata = [Stack(1, run.local_us(1, at_s * SECOND_US), "py-spy", ["a.py:1 in f"])]
        run.report(
            at_s * SECOND_US,
            open=[open_event(1, 61, SECOND_US)],
            lanes=[lane(1, 61, 60)],
            leaks=[held],
        )
        each_api.monitor.tick(run.origin_us + at_s * SECOND_US)
    rank = run.get("ranks/1")
    assert (rank["host"], rank["stack"]["frames"]) == ("node-1", ["a.py:1 in f"])
    assert rank["stack"]["taken_us"] == run.origin_us + 30 * SECOND_US
    assert [each["seq"] for each in rank["open"] + rank["recent"]] == list(range(61, 10, -1))
    assert [(each["group"], each["entered"]) for each in rank["groups"]] == [("0", 61)]
    assert rank["held"] == [{"kind": "cuda_event", "site": SITE.text, "count": 40}]
    history = rank["held_history"]
    assert [at_us - run.origin_us for at_us in history["at_us"]] == [10e6, 30e6]
    assert (history["cuda_event"], history["group"]) == ([3, 40], [0, 0])
    assert [each["group"] for each in run.get("groups")["groups"]] == ["0", "tp"]
    assert [each["group"] for each in run.get("groups", rank=0)["groups"]] == ["0"]
    assert [each["size"] for each in run.get("groups", search="tensor")["groups"]] == [1]


def test_connections_name_the_slowest_the_unfinished_and_the_absent(api):
    host = Host("j", range(4))
    at_us = host.started_us
    metadata = [
        *(Connection(r, WORLD, "rendezvous", "completed", at_us + r, 9000 - r) for r in range(4)),
        Connection(0, WORLD, "create_group", "started", at_us + 20),
        Connection(1, WORLD, "create_group", "failed", at_us + 21, 5, "refused"),
    ]
    deliver(api.store, host.batch([event(0, 1)], metadata=host.introductions() + metadata))
    path = job_path("j", "connections")
    stuck, done = api.get(path, limit=1)["phases"]
    assert (stuck["unfinished"], stuck["failed"], stuck["absent"]) == ("0", "1", "2,3")
    assert (done["slowest"]["rank"], done["last_rank"], done["absent"]) == (0, 3, "")
    slowest = pages(api, path, "connections", order="slowest", limit=4)
    assert [each["rank"] for each in slowest] == [0, 1, 0, 1, 2, 3]
    assert api.get(path, ranks="1-3", phase="rendezvous")["total"] == 3
