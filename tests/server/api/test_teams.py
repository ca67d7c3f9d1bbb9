"""Teams' names, tokens and imports."""

import asyncio
import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from fastapi import Request

from rankwatch.protocol.batch import encode_batch
from rankwatch.server import clock
from rankwatch.server.api import token_cache
from rankwatch.server.api.auth import Authorizer, Caller
from rankwatch.server.api.token_cache import TokenCache
from rankwatch.server.incidents import IncidentLog
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.store import Store, UnavailableError, tokens
from rankwatch.server.store.removal import Remover
from tests.support.batches import Host, event
from tests.support.server import ServerProcess, wait_until
from tests.support.teams import ADMINISTRATOR, Cluster

LOG = b"""[rank0]:[E101 00:00:00.000000000 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught \
collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, \
Timeout(ms)=600000) ran for 600001 milliseconds before timing out.
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("teams")) as running:
        yield running


def store_for(store, *sent):
    """Store each (team, batch) in one transaction."""
    batches = [validate_batch(encode_batch(batch), team) for team, batch in sent]
    return store.ingest([(batch, clock.now_us()) for batch in batches])


def test_one_name_launch_and_stream_make_a_job_for_each_team(store):
    host = Host("train", launch="same")
    batch = host.batch([event(0, 1)])
    results = store_for(store, ("a", batch), ("b", batch), ("", batch), ("a", batch))
    assert [(each.attempt, each.new_events) for each in results] == [(1, 1)] * 3 + [(1, 0)]
    assert len({each.job_id for each in results}) == 3
    (restart,) = store_for(store, ("b", Host("train", launch="same").batch()))
    assert restart.attempt == 2

    log = IncidentLog()
    log.add(("a", host.origin), "batch_refused")
    store.save_incidents(log)
    with store.reading() as reader:
        jobs = [reader.job("train", 1, team) for team in ("a", "b", "")]
        assert [bool(reader.incidents(job.id)) for job in jobs] == [True, False, False]
        assert [reader.jobs.listing(job.id).latest_attempt for job in jobs] == [1, 2, 1]
        assert reader.jobs.concurrent(jobs[0], 10) == []
    assert Remover(store.database, log).delete(jobs[0])
    again = store_for(store, ("a", batch), ("c", batch))
    assert [each.attempt for each in again] == [2, 1]


def test_a_namesake_can_neither_end_nor_delete_a_job(cluster):
    host = Host()
    cluster.hang((host, "alpha"))
    cluster.finish(host, "bravo")
    path = f"/api/v1/jobs/{host.job}"
    refused = cluster.request(ADMINISTRATOR, "DELETE", path)
    assert (refused.status_code, refused.text.count("alpha, bravo")) == (409, 1)
    deleted = cluster.request(cluster.token("bravo", "admin"), "DELETE", path)
    assert deleted.json() == {"job": host.job, "team": "bravo", "attempts": [1]}
    assert cluster.request(cluster.token("bravo", "admin"), "DELETE", path).status_code == 404
    cluster.hang((host, "alpha"))
    health = cluster.server.health(host.job)
    assert (health["team"], health["attempts"]) == ("alpha", 1)


def test_an_import_is_the_teams_and_takes_no_name_from_another(cluster):
    cluster.send(host := Host(), "alpha")
    for token, params in ((cluster.token("bravo", "admin"), {}), (ADMINISTRATOR, {"team": "c"})):
        answer = cluster.request(
            token, "POST", "/api/v1/imports", params={"job": host.job} | params, content=LOG
        ).json()
        owner = params.get("team", "bravo")
        assert (answer["job"], answer["team"], answer["attempt"]) == (host.job, owner, 1)


def test_no_token_is_stored_listed_or_logged(cluster):
    new = cluster.create_token("delta", "read")
    secret = new["token"][-48:]
    assert cluster.request(new["token"], "GET", "/api/v1/server").json()["team"] == "delta"
    stored = b"".join(path.read_bytes() for path in cluster.server.db.parent.iterdir())
    assert new["id"].encode() in stored
    assert secret.encode() not in stored
    listed = cluster.server.get("/api/v1/tokens")["tokens"]
    assert {key: value for key, value in new.items() if key != "token"} in listed


def test_a_token_works_at_once_and_is_revoked_on_every_replica(tmp_path, postgres):
    flags = ("--db", postgres.new_database())
    with Cluster(tmp_path / "a", *flags) as a, Cluster(tmp_path / "b", *flags) as b:
        for role, method, path in (("report", "POST", "/ingest"), ("read", "GET", "/jobs")):
            new, body = a.create_token("alpha", role), encode_batch(Host().batch())

            def status(replica, token=new["token"], method=method, path=path, body=body):
                return replica.request(token, method, f"/api/v1{path}", content=body).status_code

            assert (status(a), status(b)) == (200, 200)
            a.server.request("DELETE", f"/api/v1/tokens/{new['id']}")
            assert status(a) == 401
            wait_until(lambda status=status: status(b) == 401, timeout_s=10)


def test_the_cache_asks_seldom_and_only_batches_pass_on_old_knowledge(api, monkeypatch):
    def read_tokens(database):
        loads.append(1)
        if is_away:
            raise UnavailableError("away")
        return tokens.read_tokens(database)

    async def story():
        nonlocal is_away
        await asyncio.gather(*(cache.find(read[:-1] + "x") for _ in range(100)))
        assert loads == []  # it does not have the form of a token
        wrong = await asyncio.gather(*(cache.find(read[:-8] + "0" * 8) for _ in range(100)))
        assert (set(wrong), len(loads) <= 2) == ({None}, True)
        loads.clear()
        assert {(await cache.find(report)).role for _ in range(100)} == {"report"}
        assert loads == []
        is_away = True
        monkeypatch.setattr(token_cache, "_MAX_AGE_S", 0)
        assert (await cache.find(report)).team == "a"
        with pytest.raises(UnavailableError):
            await cache.find(read)

    database, loads, is_away = api.store.database, [], False
    report, read = (tokens.create_token(database, "a", role, "")[0] for role in ("report", "read"))
    monkeypatch.setattr(token_cache, "read_tokens", read_tokens)
    monkeypatch.setattr(token_cache, "_RELOAD_AFTER_S", 600)
    monkeypatch.setattr(token_cache, "_MAX_AGE_S", 600)
    cache = TokenCache(database)
    asyncio.run(story())


def test_an_anonymous_server_shows_no_teams_job_and_manages_no_team(api):
    store_for(api.store, ("alpha", Host("theirs").batch()), ("", Host("open").batch()))
    assert [job["job"] for job in api.get("/api/v1/jobs")["jobs"]] == ["open"]
    for path in ("/metrics", "/api/v1/usage", "/api/v1/hosts"):
        assert "theirs" not in api.request("GET", path).text
    for method, path in (("GET", "/theirs/health"), ("DELETE", "/theirs")):
        for team in (None, "alpha"):
            assert api.request(method, f"/api/v1/jobs{path}", team=team).status_code == 404
    for method in ("GET", "POST"):
        answer = api.request(method, "/api/v1/tokens")
        assert (answer.status_code, "--token" in answer.text) == (403, True)


def test_without_a_token_of_its_own_a_server_keeps_to_a_teams(api):
    token, stored = tokens.create_token(api.store.database, "alpha", "report", "")
    headers = [(b"authorization", f"Bearer {token}".encode())]
    scope = {"method": "POST", "path": "/api/v1/ingest", "headers": headers}
    anonymous = Authorizer(allow_anonymous=True)
    assert anonymous.admit(scope, stored) == Caller("alpha", "report")
    assert anonymous.admit(scope, None).status_code == 401  # else the job would be everyone's
    assert Authorizer().admit(scope, stored).status_code == 403  # it is not our own user


def test_a_server_may_have_a_token_that_looks_like_a_teams(tmp_path):
    """`rankwatch run` gives its own server the token in the environment."""
    with ServerProcess(tmp_path, "--token", f"rw_alpha_{'0' * 60}") as server:
        (host := Host()).send(server)
        assert server.health(host.job)["team"] is None


def test_a_new_route_is_refused_to_teams_until_it_takes_their_scope(api):
    def forgetful(request: Request):
        return "every team's jobs"

    api._app._api.get("/api/v1/new")(forgetful)
    token, _ = tokens.create_token(api.store.database, "alpha", "admin", "")
    assert api.request("GET", "/api/v1/new").status_code == 200
    assert api.request("GET", "/api/v1/new", token=token).status_code == 403


def test_the_upgrade_keeps_every_reference_and_reuses_no_id(tmp_path):
    path = tmp_path / "old.db"
    packed = Path(__file__).parents[1] / "store/schema-1-attempts.sqlite.gz"
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    with closing(sqlite3.connect(path)) as old, old:
        old.execute("UPDATE sqlite_sequence SET seq = 70 WHERE name = 'jobs'")
    with closing(Store.open(str(path))) as store:
        (result,) = store_for(store, ("alpha", Host("train").batch()))
    assert (result.job_id, result.attempt) == (71, 1)
    with closing(sqlite3.connect(path)) as new:
        assert new.execute("PRAGMA foreign_key_check").fetchall() == []
        assert new.execute("SELECT team FROM jobs ORDER BY id").fetchall() == [("",)] * 3 + [
            ("alpha",)
        ]
