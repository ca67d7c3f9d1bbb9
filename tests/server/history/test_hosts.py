"""Which hosts are suspect, through the API."""

import pytest

from rankwatch.protocol.metadata import HardwareEvent
from rankwatch.server import clock
from rankwatch.server.analysis.findings import Record
from rankwatch.server.api.queries.history import HostCatalog
from rankwatch.server.api.routes.parameters import Paging
from rankwatch.server.metrics import Counters
from rankwatch.server.retention import RetentionPolicy, RetentionWorker
from rankwatch.server.store.schema import summaries
from tests.server.history.planted import (
    DAY_US,
    NODES,
    XID_79,
    ago_us,
    death,
    finding,
    hardware_death,
    plant,
)
from tests.support.history import SECOND_US, Run

PROGRAMS = ["bert", "llama", "vit", "whisper", "mamba", "clip"]
ECC = {"type": "RuntimeError", "message": "CUDA error: uncorrectable ECC error encountered"}
BUG = {"type": "ValueError", "message": "the GPU is lost in thought"}


def hosts(api):
    return {each["host"]: each for each in api.get("/api/v1/hosts")["hosts"]}


def suspects(api):
    return [each["host"] for each in api.get("/api/v1/hosts", suspect=True)["hosts"]]


def sweep(api, now_us=None, keep_jobs_days=None):
    policy = RetentionPolicy(keep_events_days=None, keep_jobs_days=keep_jobs_days, max_bytes=None)
    RetentionWorker(api.store, Counters(), policy).sweep(now_us or clock.now_us())


def stall(rank, site=None):
    return finding("stall", [rank], ranks=[{"rank": rank, "state": "asleep", "site": site}])


def test_hardware_evidence_makes_its_host_suspect_for_a_week(each_api):
    job = plant(each_api.store, "train", hardware_death("node-1"))
    plant(each_api.store, "other", hosts=NODES[:2], status="finished")
    before = hosts(each_api)
    sweep(each_api)
    assert hosts(each_api) == before  # now from the stored summaries
    assert list(before) == ["node-1", "node-0", *NODES[2:]]
    bad = before["node-1"]
    assert (bad["attempts"], bad["faults"], bad["suspect"]) == (2, 1, True)
    assert bad["reasons"] == ["GPU 3 fell off the bus (Xid 79)."]
    assert bad["suspect_until_us"] == job.updated_us + 7 * DAY_US
    assert [(each["job"], each["attempt"], each["finding"]) for each in bad["recent_faults"]] == [
        ("train", 1, 1)
    ]
    sound = before["node-7"]
    assert [sound[key] for key in ("attempts", "faults", "suspect", "reasons")] == [1, 0, False, []]


@pytest.mark.parametrize(("code", "expected"), [("79", ["node-1"]), ("31", [])])
def test_an_agents_xid_reaches_the_list_through_the_monitor(api, code, expected):
    run = Run(api, 3)
    at_us, line = run.local_us(1, SECOND_US), f"NVRM: Xid (PCI:0000:3b:00): {code}, name=secret"
    run.metadata = [HardwareEvent(1, [1], "xid", "0000:3b:00.0", code, line, at_us, at_us, "GPU 3")]
    for second in range(2, 9):
        run.report(second * SECOND_US)
        api.monitor.tick(run.origin_us + second * SECOND_US)
    assert suspects(api) == expected
    assert hosts(api)["node-1"]["reasons"] == len(expected) * [
        "GPU 3 on node-1 reported Xid 79: the GPU has fallen off the bus."
    ]


def test_a_suspicion_expires_and_later_the_fault_does(api):
    for host, days in (("node-1", 6.9), ("node-2", 7.1), ("node-3", 31)):
        plant(api.store, host, hardware_death(host), end_us=ago_us(24 * days))
    assert suspects(api) == ["node-1"]
    assert [hosts(api)[each]["faults"] for each in NODES[1:4]] == [1, 1, 0]


def test_a_device_that_still_fails_counts_however_long_ago_it_began(api):
    failing = finding("hardware", [5], halts=False, hardware=[XID_79 | {"host": "node-1"}])
    record = Record(id=1, finding=failing, opened_us=ago_us(24 * 40))
    plant(api.store, "long", record, start_us=ago_us(24 * 41), status="degraded", settle=False)
    assert suspects(api) == ["node-1"]


@pytest.mark.parametrize(
    "fault",
    [
        death(5, "raised ValueError", error=BUG, host="node-1"),
        death(5, "exited with status 1"),
        death(5, "killed by SIGTERM"),
        hardware_death("node-1", {"source": "cgroup", "code": "oom_kill", "text": "memory limit"}),
        hardware_death("node-1", {"source": "kernel", "code": "oom_kill", "text": "Killed"}),
        hardware_death("node-1", XID_79 | {"code": 31}),
        finding("mismatch", [5]),
        finding("deadlock", [5]),
        finding("leak", [5], halts=False),
        finding("busy", [5], halts=False),
        finding("straggler", [5], halts=False, lateness=[{"share": 0.3, "gc_share": 0.9}]),
        finding("stall", [5, 9]),
    ],
    ids=lambda each: each.kind,
)
def test_what_a_job_does_itself_is_no_fault_of_a_host(api, fault):
    plant(api.store, "train", fault)
    assert {each["faults"] for each in hosts(api).values()} == {0}


@pytest.mark.parametrize(
    "fault",
    [
        stall(5),
        death(5),
        finding("silent", range(4, 8)),
        finding("straggler", [4, 6], halts=False, lateness=[{"share": 0.3, "gc_share": 0}]),
        finding("transport", hosts=["node-1"]),
    ],
    ids=lambda each: each.kind,
)
def test_one_fault_is_listed_and_makes_no_suspect(api, fault):
    plant(api.store, "train", fault)
    assert [(name, each["suspect"]) for name, each in hosts(api).items() if each["faults"]] == [
        ("node-1", False)
    ]


@pytest.mark.parametrize(("ports", "expected"), [(2, NODES[:2]), (5, [])])
def test_ports_that_fail_together_on_many_hosts_make_none_suspect(api, ports, expected):
    down = {"source": "infiniband", "code": "down", "text": "DOWN", "summary": "mlx5_0 is down."}
    failing = [finding("hardware", halts=False, hardware=[down | {"host": h}]) for h in NODES]
    plant(api.store, "train", *failing[:ports])
    assert suspects(api) == expected


def test_an_error_that_only_hardware_causes_is_evidence(api):
    plant(api.store, "train", death(5, "raised RuntimeError", error=ECC, host="node-1"))
    assert "ECC error" in hosts(api)["node-1"]["reasons"][0]


def test_the_culprit_of_different_jobs_is_suspect_once_chance_cannot_explain_it(api):
    seen = []
    for index, name in enumerate(PROGRAMS[:4]):
        plant(api.store, name, stall(4 + index))
        seen.append(suspects(api))
    # Of the 30 inner ranks it has 4, and 8 hosts are tested: 8 * (4 / 30) ** 4 = 0.0025.
    assert seen == [[], [], [], ["node-1"]]
    assert hosts(api)["node-1"]["reasons"] == [
        "It was the culprit in 4 of its 4 jobs that had one (4 stall), "
        "where chance would give 0.53."
    ]
    assert api.request("POST", "/api/v1/hosts/node-1/clear").json()["suspect"] is False
    plant(api.store, "clip", stall(5), end_us=clock.now_us())
    assert suspects(api) == []


@pytest.mark.parametrize(
    ("name_of", "fault_of", "layout"),
    [
        pytest.param(PROGRAMS.__getitem__, lambda n: stall(0), {}, id="rank 0"),
        pytest.param(PROGRAMS.__getitem__, lambda n: stall(31), {}, id="the last rank"),
        pytest.param(lambda n: "train", lambda n: stall(4 + n % 4), {}, id="restarts"),
        pytest.param(lambda n: f"train-8{n}", lambda n: stall(5), {}, id="submitted again"),
        pytest.param(PROGRAMS.__getitem__, lambda n: stall(5, "a.py:9"), {}, id="one line"),
        pytest.param(
            PROGRAMS.__getitem__,
            lambda n: stall(1 + n),
            {"hosts": ["a"], "per_host": 8},
            id="one host",
        ),
        pytest.param(
            PROGRAMS.__getitem__,
            lambda n: stall(1),
            {"hosts": NODES[:3], "per_host": 1},
            id="the only inner rank",
        ),
    ],
)
def test_being_the_culprit_for_another_reason_makes_no_suspect(api, name_of, fault_of, layout):
    for index in range(6):
        plant(api.store, name_of(index), fault_of(index), **layout)
    assert max(each["faults"] for each in hosts(api).values()) == 6
    assert suspects(api) == []


def test_a_cleared_host_keeps_its_history_and_a_new_fault_counts(each_api):
    plant(each_api.store, "train", hardware_death("node-1"))
    cleared = each_api.request("POST", "/api/v1/hosts/node-1/clear").json()
    assert (cleared["suspect"], cleared["faults"], cleared["reasons"]) == (False, 1, [])
    assert each_api.request("POST", "/api/v1/hosts/node-99/clear").status_code == 404
    plant(each_api.store, "train", hardware_death("node-1"), end_us=clock.now_us())
    assert suspects(each_api) == ["node-1"]


def test_an_import_is_listed_and_makes_no_suspect(api):
    plant(api.store, "copied logs", hardware_death("node-1"), imported=True)
    host = hosts(api)["node-1"]
    assert (host["suspect"], host["recent_faults"][0]["imported"]) == (False, True)


@pytest.mark.parametrize("how", ["deleted", "expired"])
def test_a_job_that_is_gone_leaves_its_figures_and_none_of_its_words(each_api, how):
    plant(each_api.store, "secret", hardware_death("node-1"), end_us=ago_us(48))
    plant(
        each_api.store, "secret", stall(9, "secret.py:1"), start_us=ago_us(47.99), end_us=ago_us(40)
    )
    before = each_api.get("/api/v1/usage")
    if how == "deleted":
        assert each_api.request("DELETE", "/api/v1/jobs/secret").status_code == 200
    sweep(each_api, keep_jobs_days=1)
    assert each_api.get("/api/v1/jobs")["jobs"] == []
    after = each_api.get("/api/v1/usage")
    assert (after["rank_hours"], after["by_kind"]) == (before["rank_hours"], before["by_kind"])
    assert "restart" in after["by_kind"]
    assert [(each["job"], each["attempts"]) for each in after["jobs"]] == [(None, 2)]
    assert suspects(each_api) == ["node-1"]
    assert hosts(each_api)["node-1"]["recent_faults"][0]["job"] is None
    with each_api.store.database.reading() as connection:
        assert "secret" not in str(connection.execute(summaries.select()).all()).lower()
    sweep(each_api, clock.now_us() + 400 * DAY_US)
    assert each_api.get("/api/v1/usage")["rank_hours"] == 0


def test_the_list_has_pages_and_a_search(api):
    plant(api.store, "train", hardware_death("node-6"))
    first = api.get("/api/v1/hosts", limit=5)
    rest = api.get("/api/v1/hosts", limit=5, cursor=first["next_cursor"])
    assert (first["total"], first["suspects"], rest["next_cursor"]) == (8, 1, None)
    assert sorted(each["host"] for each in first["hosts"] + rest["hosts"]) == NODES
    assert [each["host"] for each in api.get("/api/v1/hosts", search="E-3")["hosts"]] == ["node-3"]


def test_one_team_alone_cannot_make_a_host_suspect_for_another(api):
    def seen_by(team):
        with api.store.reading() as reader:
            found = HostCatalog(reader, team).page(True, "", Paging(None, 100)).hosts
        return {each.host: each.faults for each in found}

    plant(api.store, "sound", team="c", status="finished")
    for index, name in enumerate(PROGRAMS):
        plant(api.store, name, stall(8 + index % 4), team="a")
    plant(api.store, "train", hardware_death("node-1"), team="a")
    assert seen_by("a") == seen_by(None) == {"node-1": 1, "node-2": 6}
    assert seen_by("c") == {}
    assert suspects(api) == []  # this caller has no team
    plant(api.store, "train", hardware_death("node-1"), stall(9), team="b")
    assert seen_by("b") == {"node-1": 1}
    assert seen_by("c") == seen_by("new") == {"node-1": 0}
    api.request("POST", "/api/v1/hosts/node-1/clear")
    assert seen_by("c") == {}
