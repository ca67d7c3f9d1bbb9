"""Every route, with every kind of token. A route that ROUTES lacks fails the first test."""

import re
from contextlib import closing

import pytest
from starlette.routing import Mount, Route

from rankwatch.protocol.batch import encode_batch
from rankwatch.server.api import app
from rankwatch.server.store import Store
from tests.support.batches import Host
from tests.support.server import wait_until
from tests.support.teams import ADMINISTRATOR, READER, Cluster

JOB = "/api/v1/jobs/{job}"
JOB_PARTS = (
    "attempts collective comparison connections events export findings findings/{id} groups "
    "health hosts performance ranks ranks/{rank} timeline usage"
)
PAGES = ("/", "/docs", "/healthz", "/hosts", "/jobs/{job}", "/static", "/usage")
ROUTES = {
    **{("GET", f"{JOB}/{part}"): "job" for part in JOB_PARTS.split()},
    ("GET", "/api/v1/jobs"): "overview",
    ("GET", "/api/v1/hosts"): "overview",
    ("GET", "/api/v1/usage"): "overview",
    ("GET", "/metrics"): "overview",
    ("GET", "/api/v1/server"): "general",
    ("GET", "/openapi.json"): "general",
    ("POST", "/api/v1/ingest"): "report",
    ("POST", "/api/v1/imports"): "change",
    ("DELETE", JOB): "change",
    ("POST", "/api/v1/hosts/{host}/clear"): "administer",
    ("GET", "/api/v1/tokens"): "administer",
    ("POST", "/api/v1/tokens"): "administer",
    ("DELETE", "/api/v1/tokens/{id}"): "administer",
    ("GET", "/api/v1/webhooks"): "administer",
    ("PUT", "/api/v1/webhooks/{team}"): "administer",
    ("DELETE", "/api/v1/webhooks/{team}"): "administer",
    **{("GET", path): "page" for path in PAGES},
}
READERS = {"read", "admin", "reader", "administrator"}
ALLOWED = {
    "job": READERS,
    "overview": READERS,
    "general": READERS,
    "report": {"report", "admin", "administrator"},
    "change": {"admin", "administrator"},
    "administer": {"administrator"},
    "page": {"none", "wrong", "revoked", "report", *READERS},
}
NEEDED = {"collective": {"group": "0", "seq": 1}, "comparison": {"base_attempt": 1}}
FOREIGN = re.compile("bravo|unowned")


def of_kind(*kinds):
    routes = [route for route, kind in ROUTES.items() if kind in kinds]
    return pytest.mark.parametrize("route", routes, ids=" ".join)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Each owner has a hung job of its own name, and one named train. Hosts tell whose they are."""
    with Cluster(tmp_path_factory.mktemp("teams")) as running:
        jobs = [
            (Host(job, name=f"node-{owner}"), team)
            for team, owner in (("alpha", "alpha"), ("bravo", "bravo"), ("", "unowned"))
            for job in (f"only-{owner}", "train")
        ]
        running.hang(*jobs)

        def is_silent(host, team):
            findings = running.server.health(host.job, team=team)["findings"]
            return "silent" in [each["kind"] for each in findings]

        # The hosts report no more. Their silence must not be found between two requests of a test.
        wait_until(lambda: all(is_silent(*each) for each in jobs))
        yield running


def ask(cluster, token, route, job="absent", **params):
    method, path = route
    params = NEEDED.get(path.rpartition("/")[2], {}) | params
    path = path.replace("/static", "/static/app.js")
    path = path.format(job=job, id=1, rank=0, host="absent", team="absent")
    return cluster.request(token, method, path, params=params)


def test_this_file_knows_every_route(cluster, tmp_path):
    paths = cluster.server.get("/openapi.json")["paths"]
    found = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    with closing(Store.open(str(tmp_path / "routes.db"))) as store:
        for route in app._build_api(store).routes:
            if isinstance(route, Mount):
                found.add(("GET", route.path))
            elif isinstance(route, Route):
                found |= {(method, route.path_format) for method in route.methods - {"HEAD"}}
            else:  # an included router, whose routes the schema has unless it hides them
                assert all(each.include_in_schema for each in route.original_router.routes)
    assert found == ROUTES.keys()


@of_kind(*ALLOWED)
def test_a_route_admits_exactly_its_roles(cluster, route):
    tokens = {role: cluster.token("alpha", role) for role in ("report", "read", "admin")}
    unknown = {"none": "", "wrong": tokens["admin"][:-8] + "0" * 8, "revoked": cluster.revoked}
    tokens |= unknown | {"reader": READER, "administrator": ADMINISTRATOR}
    statuses = {name: ask(cluster, token, route).status_code for name, token in tokens.items()}
    refused = {name: status for name, status in statuses.items() if status in (401, 403)}
    assert refused == {
        name: 401 if name in unknown else 403 for name in tokens.keys() - ALLOWED[ROUTES[route]]
    }
    assert max(statuses.values()) < 500


@pytest.mark.parametrize("route", [r for r in ROUTES if r[1].startswith(JOB)], ids=" ".join)
def test_another_teams_job_looks_like_no_job(cluster, route):
    for role in ("read", "admin") if route[0] == "GET" else ("admin",):
        token = cluster.token("alpha", role)
        for job, team in (("only-bravo", "bravo"), ("only-unowned", ""), ("train", "bravo")):
            queries = [{"team": team}] + [{}, {"attempt": 1}, {"attempt": 2}] * (job != "train")
            for query in queries:
                answer = ask(cluster, token, route, job, **query)
                absent = ask(
                    cluster, token, route, **query | ({"team": "x"} if query.get("team") else {})
                )
                assert answer.status_code == absent.status_code == 404
                assert answer.text.replace(job, "absent") == absent.text
            assert cluster.server.health(job, team=team)["attempt"] == 1


@of_kind("job")
def test_a_shared_name_means_the_callers_job_and_the_administrator_chooses(cluster, route):
    own = ask(cluster, cluster.token("alpha", "read"), route, "train")
    assert own.status_code == 200
    assert not FOREIGN.search(own.text)
    for token in (READER, ADMINISTRATOR):
        chosen = ask(cluster, token, route, "train", team="alpha")
        assert chosen.status_code == 200
        assert re.findall("alpha|bravo|unowned", chosen.text) == re.findall("alpha", own.text)
        assert ask(cluster, token, route, "only-bravo").status_code == 200
        assert not re.search("alpha|bravo", ask(cluster, token, route, "train").text)


def test_a_job_is_compared_only_with_those_of_its_team(cluster):
    token, route = cluster.token("alpha", "read"), ("GET", f"{JOB}/comparison")
    bases = ("train", "only-bravo", "only-unowned")
    statuses = [ask(cluster, token, route, "only-alpha", base=base).status_code for base in bases]
    assert statuses == [200, 404, 404]


@of_kind("overview")
def test_an_overview_holds_only_the_callers_jobs(cluster, route):
    for role in ("read", "admin"):
        token = cluster.token("alpha", role)
        text = ask(cluster, token, route).text
        assert "alpha" in text
        assert not FOREIGN.search(text)
        assert not FOREIGN.search(ask(cluster, token, route, search="bravo").text)
        assert ask(cluster, token, route, team="bravo").status_code == 404
    everything = ask(cluster, READER, route).text
    assert set(re.findall("alpha|bravo|unowned", everything)) == {"alpha", "bravo", "unowned"}
    assert not FOREIGN.search(ask(cluster, READER, route, team="alpha").text)


def test_a_teams_totals_count_only_its_jobs(cluster):
    token = cluster.token("alpha", "read")
    assert ask(cluster, token, ("GET", "/api/v1/jobs")).json()["total"] == 2
    assert ask(cluster, token, ("GET", "/api/v1/usage")).json()["total_jobs"] == 2
    lines = ask(cluster, token, ("GET", "/metrics")).text.splitlines()
    assert sum(float(each.split()[1]) for each in lines if each.startswith("rankwatch_jobs{")) == 2
    assert 'rankwatch_job_ranks{job_name="train",team="alpha"} 2.0' in lines
    assert [each for each in lines if re.match("rankwatch_(ingest|monitor)|process_", each)] == []


def test_a_report_token_learns_nothing_of_a_namesake(cluster):
    token = cluster.token("charlie", "report")
    answers = [
        cluster.request(token, "POST", "/api/v1/ingest", content=encode_batch(Host(job).batch()))
        for job in ("only-bravo", "never-seen")
    ]
    assert answers[0].json() == answers[1].json()
    assert answers[0].json()["attempt"] == 1
    assert ask(cluster, ADMINISTRATOR, ("GET", f"{JOB}/health"), "only-bravo").status_code == 409
