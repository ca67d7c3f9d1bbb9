"""Teams' webhooks, on a real server with receivers on loopback."""

import io
import socket

from rankwatch.cli.main import main
from rankwatch.protocol.batch import encode_batch
from rankwatch.server import clock
from rankwatch.server.alerts.notifier import Notifier
from rankwatch.server.alerts.webhook import Webhook
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.metrics import Counters
from rankwatch.server.store.team_webhooks import StoredWebhook, remove_webhook, set_webhook
from rankwatch.server.store.tokens import create_token
from rankwatch.server.store.webhook_outbox import claim_message, teams_with_due_messages
from tests.server.alerts.receiver import CLOSED, receiving, save
from tests.support.batches import Host
from tests.support.server import wait_until
from tests.support.teams import ADMINISTRATOR, Cluster


def test_a_team_hears_of_its_jobs_alone_and_the_server_of_all(
    tmp_path, receiver, capsys, monkeypatch
):
    with (
        receiving() as alphas,
        Cluster(tmp_path, "--webhook", receiver.url) as cluster,
        socket.create_server(("127.0.0.1", 0)) as mute,
    ):
        monkeypatch.setenv("RANKWATCH_SERVER", cluster.server.url)
        monkeypatch.setenv("RANKWATCH_TOKEN", ADMINISTRATOR)
        assert main(["webhook", "set", "alpha", alphas.url]) == 2
        assert "create a token" in capsys.readouterr().err
        for team in ("alpha", "bravo"):
            cluster.token(team, "report")
        assert main(["webhook", "set", "alpha", "file:///s3cret"]) == 2
        saved = io.BytesIO(f"\ufeff{alphas.url}\r\n".encode())
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(saved))
        assert main(["webhook", "set", "alpha"]) == 0
        mute_url = f"http://127.0.0.1:{mute.getsockname()[1]}/s3cret"
        assert main(["webhook", "set", "bravo", mute_url, "--format", "teams"]) == 0

        jobs = [(Host("train"), team) for team in ("bravo", "", "alpha")]
        cluster.hang(jobs[0])
        mute.settimeout(60)
        with mute.accept()[0] as waiting:
            cluster.hang(*jobs)
            wait_until(lambda: alphas.taken and len({each["team"] for each in receiver.taken}) == 3)
            waiting.setblocking(False)  # bravo's first try still waits, so it held up no other
            assert waiting.recv(1 << 16).startswith(b"POST /s3cret")
            assert "team bravo" not in cluster.server.log
        assert {each["team"] for each in receiver.taken} == {"alpha", "bravo", None}
        assert {each["team"] for each in alphas.taken} == {"alpha"}
        assert alphas.taken[0]["url"].endswith("/jobs/train?team=alpha&attempt=1&finding=1")

        assert main(["webhook", "remove", "bravo"]) == main(["webhook", "list"]) == 0
        said = capsys.readouterr()
        assert said.out.splitlines()[-2:] == ["TEAM   FORMAT  HOST", "alpha  json    127.0.0.1"]
        assert "s3cret" not in said.out + said.err + cluster.server.log


def test_each_webhook_has_its_own_queue_which_goes_with_it(store, receiver):
    database = store.database
    create_token(database, "alpha", "report", "")
    assert set_webhook(database, StoredWebhook("alpha", receiver.url, None))
    store.ingest([(validate_batch(encode_batch(Host().batch()), "alpha"), clock.now_us())])
    notifier = Notifier(store, Counters(), Webhook(receiver.url), "")
    save(store, CLOSED)
    notifier.send_due()
    assert receiver.events() == ["opened", "closed"]
    assert teams_with_due_messages(database, clock.now_us()) == ["alpha"]
    assert remove_webhook(database, "alpha").url == receiver.url
    assert claim_message(database, clock.now_us(), 0, "alpha") is None
