"""The commands, as a team and the administrator use them."""

import json
import signal

import pytest

from rankwatch.cli.doctor.network import check_server
from rankwatch.cli.main import main
from rankwatch.cli.relayed_verdicts import RelayedVerdicts
from rankwatch.client.agent.status_pipe import AgentStatus
from rankwatch.client.settings import Settings
from tests.cli.test_run_server import EXAMPLE
from tests.support.batches import Host, event
from tests.support.jobs import Job, forked, watched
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
    rows = [row for row in rows if row[0] in ("JOB", "train")]
    assert sorted(rows) == [["JOB", "TEAM"], ["train", "alpha"], ["train", "bravo"]]
    exported = command("export", "train", "--team", "bravo", "--format", "csv")[1]
    assert exported.count("all_reduce") == 2
    cluster.send(Host("train", (0,)), "")
    assert command("status", "train")[1] == command("status", "train", "--team", "")[1]
    assert "(1 rank)" in command("status", "train")[1]


def test_run_with_a_report_token_names_the_culprit_and_complains_of_nothing(cluster, tmp_path):
    url, token = cluster.server.url, cluster.token("alpha", "report")
    training = forked(2, EXAMPLE, "--stall-rank", 1, "--stall-step", 3)
    command = watched(url, "stalls", training, "--hang-after", 2)
    with Job(tmp_path, command, {"RANKWATCH_TOKEN": token}) as job:
        job.wait_for_output("rankwatch: hung: Rank 1 on ")
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() != 0
    page = f"{url}/jobs/stalls?team=alpha"
    first, *verdicts, last = job.messages
    assert (first, last) == (f"watching stalls at {page}", f"for the verdict: {page}&attempt=1")
    assert {each.partition(":")[0] for each in verdicts} <= {"hung", "failed"}
    assert cluster.server.health("stalls")["team"] == "alpha"
    server, _ = check_server(url, token)
    assert (server.result, server.detail.endswith("takes reports for team alpha")) == ("ok", True)


def test_a_relayed_verdict_is_said_once_while_it_lasts():
    said = []
    relayed = RelayedVerdicts(
        Settings(server="http://a", job="j"), lambda line, *_: said.append(line)
    )
    for wait in ("900 ms", "3 s", "2 min", "", "1,000 ms"):
        relayed.read(AgentStatus(attempt=1, verdict=wait and f"hung: rank 0 has waited {wait}."))
    relayed.close(AgentStatus(attempt=1), has_failed=False)
    assert said == ["hung: rank 0 has waited 900 ms.", "hung: rank 0 has waited 1,000 ms."]


def test_only_a_host_of_the_troubled_attempt_is_told_its_verdict(cluster):
    cluster.hang((host := Host(), "alpha"))
    assert cluster.send(host, "alpha")["verdict"].startswith("hung: Rank 1")
    without_ranks = Host(host.job, (), 2)
    assert "verdict" not in cluster.send(without_ranks, "alpha")
    assert "verdict" not in cluster.send(host, "bravo")
