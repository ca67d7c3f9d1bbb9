"""The commands, as a team and the administrator use them."""

import json

import pytest

from rankwatch.cli.main import main
from tests.support.batches import Host, event
from tests.support.teams import ADMINISTRATOR, READER, Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("teams")) as running:
        yield running


@pytest.fixture
def command(cluster, capsys):
    def run(*words, token=ADMINISTRATOR):
        status = main([*words, "--server", cluster.server.url, "--token", token])
        said = capsys.readouterr()
        return status, said.out, said.err

    return run


def test_a_token_is_created_listed_and_revoked(command):
    status, out, _ = command("token", "create", "Vision.2", "--role", "read", "--note", "Grafana")
    (token,) = out.splitlines()
    assert (status, command("status", token=token)[0]) == (0, 0)
    _, row = command("token", "list", "Vision.2")[1].splitlines()
    token_id, *cells = row.split()
    assert (cells[:2], cells[3:]) == (["Vision.2", "read"], ["-", "Grafana"])
    assert command("token", "revoke", token) == command("token", "revoke", token_id)
    (listed,) = json.loads(command("token", "list", "Vision.2", "--json")[1])["tokens"]
    assert listed["revoked_us"] >= listed["created_us"]
    status, _, error = command("status", token=token)
    assert (status, "has been revoked" in error) == (2, True)


@pytest.mark.parametrize(
    ("words", "token", "said"),
    [
        ("token create a/b --role read", ADMINISTRATOR, "a team's name has"),
        ("token create a", ADMINISTRATOR, "--role"),
        ("token create a --role admin", READER, "read-only"),
        ("token list", READER, "only the server's --token"),
        ("token revoke hunter2", ADMINISTRATOR, "neither a team's token nor"),
        ("token revoke 0123456789ab", ADMINISTRATOR, "no token has this id"),
        ("status", "report", "can only report"),
        (f"import {__file__}", "report", "can only report"),
        (f"import {__file__}", READER, "read-only"),
    ],
)
def test_a_refusal_is_one_line_that_says_why(cluster, command, words, token, said):
    token = cluster.token("alpha", token) if token == "report" else token
    status, out, error = command(*words.split(), token=token)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert said in error
    assert "hunter2" not in error


def test_the_administrator_tells_namesakes_apart(cluster, command):
    cluster.send(Host("train", (0, 1)), "alpha", [event(0, 1)])
    cluster.send(Host("train", (0, 1, 2)), "bravo", [event(0, 1), event(0, 2)])
    assert "choose a team: alpha, bravo" in command("status", "train")[2]
    assert "(team bravo, 3 ranks)" in command("status", "train", "--team", "bravo")[1]
    assert "(team alpha, 2" in command("status", "train", token=cluster.token("alpha", "read"))[1]
    rows = [line.split()[:2] for line in command("status")[1].splitlines()]
    assert sorted(rows) == [["JOB", "TEAM"], ["train", "alpha"], ["train", "bravo"]]
    exported = command("export", "train", "--team", "bravo", "--format", "csv")[1]
    assert exported.count("all_reduce") == 2
    cluster.send(Host("train", (0,)), "")
    assert command("status", "train")[1] == command("status", "train", "--team", "")[1]
    assert "(1 rank)" in command("status", "train")[1]
