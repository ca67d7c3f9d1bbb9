import http.client
import socket

import httpx
import pytest

from rankwatch.cli.main import main
from rankwatch.server.api.auth import Authorizer, Caller
from tests.cli.users import OTHER_UID, as_user, needs_root
from tests.support.batches import Host
from tests.support.server import ServerProcess


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    flags = ("--token", "s3cret", "--read-token", "l00k")
    with ServerProcess(tmp_path_factory.mktemp("guarded"), *flags) as running:
        yield running


@pytest.mark.parametrize(
    "header", [None, b"Bearer", b"Bearer s3cre", b"Basic s3cret", b"Bearer \xff"]
)
def test_data_needs_the_token_and_the_page_does_not(guarded, header):
    headers = {b"Authorization": header} if header else {}
    with httpx.Client(base_url=guarded.url, headers=headers, trust_env=False) as client:
        for path in ("/api/v1/jobs", "/api/v1/jobs/a/health", "/openapi.json", "/metrics", "/x"):
            assert client.get(path).status_code == 401
        assert client.post("/api/v1/ingest", content=b"x").status_code == 401
        for path in ("/", "/jobs/a", "/docs", "/healthz", "/static/plotly.min.js"):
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
        ({"Origin": "http://localhost:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 200),  # a link
    ],
)
def test_without_a_token_other_sites_pages_are_refused(server, headers, status):
    assert server.request("GET", "/api/v1/jobs", headers=headers).status_code == status


def test_every_route_of_the_schema_needs_the_token_and_every_write_the_first(guarded):
    paths = guarded.get("/openapi.json")["paths"]
    assert paths.pop("/healthz")["get"]["security"] == []
    with httpx.Client(base_url=guarded.url, trust_env=False) as client:
        for path, methods in paths.items():
            for method in methods:
                assert client.request(method, path).status_code == 401
                answer = client.request(method, path, headers={"Authorization": "Bearer l00k"})
                if method == "get":
                    is_secret = "teams" in methods[method]["tags"]
                    assert answer.status_code in ((403,) if is_secret else (200, 404, 422))
                else:
                    assert answer.status_code == 403
                    assert answer.json() == {"detail": "this token is read-only"}


def test_no_other_site_can_frame_the_page(server):
    assert server.request("GET", "/").headers["X-Frame-Options"] == "SAMEORIGIN"


ANONYMOUS = Authorizer(allow_anonymous=True)
PROXIED = Authorizer(public_url="https://Ops.example:443/watch")


@pytest.mark.parametrize(
    ("access", "method", "host", "origin", "passes"),
    [
        (ANONYMOUS, "GET", "10.1.2.3:8642", None, True),
        (ANONYMOUS, "GET", "login1:8642", None, True),
        (ANONYMOUS, "GET", "rankwatch.ml.svc.cluster.local.", None, True),
        (ANONYMOUS, "POST", "watch.example", None, True),  # an agent
        (ANONYMOUS, "DELETE", "login1:8642", "http://login1:8642", True),
        (ANONYMOUS, "POST", "login1:8642", "http://site.example", False),
        (ANONYMOUS, "GET", "site.example:8642", None, False),  # a name pointed at us
        (ANONYMOUS, "POST", "site.example:8642", "http://site.example:8642", False),
        (Authorizer(), "POST", "login1", None, False),
        (Authorizer(allowed_hosts=("watch.example",)), "GET", "Watch.example:80", None, True),
        (Authorizer(allowed_hosts=("watch.example",)), "GET", "a.watch.example", None, False),
        (Authorizer(allowed_hosts=("*",)), "GET", "watch.example", None, True),
        (Authorizer(allowed_hosts=("*",)), "GET", "watch.example", "http://site.example", False),
        (PROXIED, "GET", "ops.example", None, True),
        (PROXIED, "DELETE", "127.0.0.1:8642", "https://ops.example", True),  # Host rewritten
        (PROXIED, "DELETE", "127.0.0.1:8642", "https://ops.example:444", False),
    ],
)
def test_the_names_and_pages_that_pass_with_no_token(access, method, host, origin, passes):
    headers = [(b"host", host.encode())] + [(b"origin", (origin or "").encode())] * bool(origin)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        ends = {"client": client.getsockname(), "server": listener.getsockname()}
        scope = {"method": method, "path": "/api/v1/jobs", "headers": headers} | ends
        assert isinstance(access.admit(scope), Caller) == passes


@pytest.mark.parametrize("client", [None, ("127.0.0.1", 1), ("192.0.2.1", 1)])
def test_a_request_whose_user_is_unknown_is_refused(client):
    scope = {"method": "GET", "path": "/", "headers": [], "server": ("127.0.0.1", 2)}
    assert Authorizer().admit(scope | {"client": client}).status_code == 403
    assert isinstance(ANONYMOUS.admit(scope | {"client": client}), Caller)


def status_for_another_user(server, method, path, headers=None):
    line = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    with as_user(OTHER_UID):
        line.sock = socket.socket()
    with line.sock:
        line.sock.connect(("127.0.0.1", server.port))
        line.request(method, path, headers=headers or {})
        return line.getresponse().status


@needs_root
def test_with_no_token_another_user_gets_only_the_liveness(server, guarded):
    (host := Host()).send(server)
    for method, path in (
        ("GET", "/api/v1/jobs"),
        ("GET", "/metrics"),
        ("POST", "/api/v1/ingest"),
        ("DELETE", f"/api/v1/jobs/{host.job}"),
    ):
        assert status_for_another_user(server, method, path) == 403
    assert server.health(host.job)["attempt"] == 1
    assert status_for_another_user(server, "GET", "/healthz") == 200
    token = {"Authorization": "Bearer l00k"}
    assert status_for_another_user(guarded, "GET", "/api/v1/jobs", token) == 200
