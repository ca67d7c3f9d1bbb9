"""`rankwatch hosts` against a real server, as the administrator and as two teams."""

import json
from contextlib import closing

import httpx
import pytest

from rankwatch.cli.main import main
from rankwatch.server.store import Store
from tests.server.history.planted import NODES, hardware_death, plant
from tests.support.ports import free_port
from tests.support.server import ServerProcess

TOKEN = "the-administrators-token"
ODD = "x --wrap=y"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("hosts"), "--token", TOKEN) as server:
        with closing(Store.open(str(server.db))) as store:
            plant(store, "secret", hardware_death("node-1"), team="red")
            plant(store, "mine", hosts=["node-0", "blue-0"], team="blue", status="finished")
            for host in ("gpu7.cluster.example", "laptop", ODD):
                plant(store, "other", hardware_death(host), hosts=[NODES[0], host])
        yield server


@pytest.fixture
def hosts(cluster, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))  # where there is no Slurm

    def run(*flags, token=TOKEN, server=cluster.url):
        status = main(["hosts", "--server", server, "--token", token, *flags])
        return status, *capsys.readouterr()

    return run


def token_of(cluster, team, role):
    wanted = {"team": team, "role": role}
    return cluster.request("POST", "/api/v1/tokens", json=wanted).json()["token"]


def test_the_suspects_are_one_word_for_a_shell(hosts):
    status, out, err = hosts("--suspect")
    assert (status, out) == (0, "gpu7.cluster.example,laptop,node-1\n")
    assert ODD in err


def test_beside_slurm_the_suspects_have_its_names(hosts, tmp_path):
    """`sinfo` is a test double here."""
    sinfo = tmp_path / "sinfo"
    sinfo.write_text("#!/bin/sh\necho 'n1 node-1'; echo 'n1 node-1'; echo 'gpu7 gpu7'\n")
    sinfo.chmod(0o755)
    status, out, err = hosts("--suspect")
    assert (status, out) == (0, "gpu7,n1\n")
    assert "'laptop': Slurm has no such node" in err


def test_the_table_says_why(hosts):
    lines = hosts()[1].splitlines()
    at = next(index for index, line in enumerate(lines) if line.startswith("node-1"))
    assert lines[at].split()[:4] == ["node-1", "1", "1", "until"]
    assert lines[at + 1] == "  GPU 3 fell off the bus (Xid 79)."


def test_a_server_that_is_down_excludes_nothing_and_says_so(hosts):
    status, out, err = hosts("--suspect", server=f"http://127.0.0.1:{free_port()}")
    assert (status, out, "no server answers" in err) == (2, "", True)


def test_a_team_learns_of_no_other_teams_job_or_of_suspects_that_only_one_team_makes(
    hosts, cluster
):
    token = token_of(cluster, "blue", "admin")
    out = hosts("--json", token=token)[1]
    seen = {each["host"]: each for each in json.loads(out)["hosts"]}
    assert seen.keys() == {"blue-0", "node-0"}
    assert (seen["node-0"]["attempts"], "secret" in out, "red" in out.split('"')) == (
        1,
        False,
        False,
    )
    headers = {"Authorization": f"Bearer {token}"}
    usage = httpx.get(f"{cluster.url}/api/v1/usage", headers=headers, trust_env=False).json()
    assert (usage["rank_hours"], [each["job"] for each in usage["jobs"]]) == (8, ["mine"])
    assert hosts("--clear", "node-1", token=token)[0] == 2


def test_with_all_suspects_cleared_the_list_is_empty(hosts):
    """It comes last, since it changes the cluster."""
    for each in json.loads(hosts("--suspect", "--json")[1])["hosts"]:
        assert hosts("--clear", each["host"])[:2] == (
            0,
            f"Cleared {each['host']}. Only new faults can make it suspect.\n",
        )
    assert hosts("--suspect") == (0, "\n", "")
    assert "no host named 'nod-1'" in hosts("--clear", "nod-1")[2]
