import socket
import subprocess
import sys

import pytest

import rankwatch
from rankwatch.client.rest import api as api_module
from tests.support.batches import Host, event
from tests.support.teams import Cluster

JOB = "a/b ?é"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("api")) as running:
        events = [event(rank, seq) for seq in range(1, 5) for rank in (0, 1)]
        for job in (JOB, "second", "third"):
            running.send(Host(job), "alpha", events)
        running.send(Host("theirs", name="node-b"), "bravo")
        yield running


@pytest.fixture
def api(cluster, monkeypatch):
    monkeypatch.setattr(api_module, "_PAGE_ITEMS", 2)
    monkeypatch.setenv("RANKWATCH_SERVER", f"127.0.0.1:{cluster.server.port}/")
    monkeypatch.setenv("RANKWATCH_TOKEN", cluster.token("alpha", "read") + "\n")
    return rankwatch.Api()


def test_each_document_is_the_rest_apis_with_all_its_pages(api, cluster):
    listed = api.jobs()
    assert {job["job"] for job in listed["jobs"]} == {"third", "second", JOB}
    assert (listed["total"], listed["next_cursor"]) == (len(listed["jobs"]), None)
    assert (api.health(JOB)["team"], api.health(JOB, attempt=1)["world_size"]) == ("alpha", 2)
    assert api.events(JOB)["events"] == cluster.server.events(JOB)
    assert [each["seq"] for each in api.events(JOB, rank=1)["events"]] == [1, 2, 3, 4]
    assert api.findings(JOB, kind="mismatch", open=True)["findings"] == []
    assert [host["host"] for host in api.hosts()["hosts"]] == ["node-a"]
    assert api.get("/api/v1/server")["role"] == "read"
    assert cluster.token("alpha", "read") not in repr(api)


def test_a_limit_gives_a_cursor_to_go_on_from(api):
    first = api.events(JOB, limit=3)
    rest = api.events(JOB, cursor=first["next_cursor"])
    assert len(first["events"]) == 3
    assert first["events"] + rest["events"] == api.events(JOB)["events"]


def test_a_restart_between_pages_mixes_nothing(api, cluster):
    events = api.iter_events("third")
    next(events)
    assert cluster.send(Host("third"), "alpha")["attempt"] == 2
    assert len(list(events)) == 7
    assert api.events("third")["events"] == []


def test_an_error_says_why_and_has_the_status(api, cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        away = rankwatch.Api(f"127.0.0.1:{closed.getsockname()[1]}")
        for call, status, words in (
            (lambda: api.health("theirs"), 404, "no job is named 'theirs'"),
            (lambda: api.events(JOB, op="nonsense"), 422, "op: must be one of"),
            (rankwatch.Api(token="wrong").jobs, 401, "refused the token"),
            (rankwatch.Api(token=cluster.token("alpha", "report")).jobs, 403, "can only report"),
            (away.jobs, None, "no server answers"),
        ):
            with pytest.raises(rankwatch.RemoteError, match=words) as caught:
                call()
            assert caught.value.status == status
    with pytest.raises(ValueError, match="must look like"):
        rankwatch.Api("ftp://watch")


def test_it_is_loaded_on_demand_and_needs_only_the_standard_library():
    program = """
import sys
before = set(sys.modules)
import rankwatch
assert set(sys.modules) - before <= {"rankwatch", "__future__"}
rankwatch.Api("127.0.0.1:1")
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
assert loaded - sys.stdlib_module_names == {"rankwatch"}, loaded
"""
    subprocess.run([sys.executable, "-c", program], check=True)
