import httpx
import pytest

from rankwatch.cli.main import main
from tests.support.batches import Host
from tests.support.server import ServerProcess


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("guarded"), "--token", "s3cret") as running:
        yield running


@pytest.mark.parametrize("header", [None, b"Bearer s3cre", b"Basic s3cret", b"Bearer \xff"])
def test_data_needs_the_token_and_the_page_does_not(guarded, header):
    headers = {b"Authorization": header} if header else {}
    with httpx.Client(base_url=guarded.url, headers=headers, trust_env=False) as client:
        for path in ("/api/v1/jobs", "/api/v1/jobs/a/health", "/openapi.json"):
            assert client.get(path).status_code == 401
        assert client.post("/api/v1/ingest", content=b"x").status_code == 401
        for path in ("/", "/jobs/a", "/healthz", "/static/plotly.min.js"):
            assert client.get(path).status_code == 200


def test_the_token_opens_ingest_and_status_by_any_host_name(guarded, capsys, monkeypatch):
    Host("private").send(guarded)
    assert guarded.request("GET", "/api/v1/jobs", headers={"Host": "a.example"}).status_code == 200
    assert main(["status", "--server", guarded.url]) == 2
    assert "needs a token" in capsys.readouterr().err
    monkeypatch.setenv("RANKWATCH_TOKEN", "s3cret")
    assert main(["status", "--server", guarded.url]) == 0
    assert "private" in capsys.readouterr().out
    assert "s3cret" not in guarded.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000"}, 200),  # an SSH tunnel
        ({"Host": "[::1]:9000", "Origin": "http://[::1]:9000"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_a_token_other_sites_pages_are_refused(server, headers, status):
    assert server.request("GET", "/api/v1/jobs", headers=headers).status_code == status


def test_allow_anonymous_serves_through_a_proxy(tmp_path):
    with ServerProcess(tmp_path, "--allow-anonymous") as server:
        response = server.request("GET", "/api/v1/jobs", headers={"Host": "proxy.example"})
    assert response.json() == {"jobs": []}
