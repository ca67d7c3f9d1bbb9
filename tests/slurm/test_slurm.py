"""docs/slurm.md, followed on a real Slurm."""

import json
import re
from contextlib import closing

import pytest

from rankwatch.server.store import Store
from tests.server.history.planted import hardware_death, plant
from tests.support.paths import ROOT
from tests.support.server import wait_until

RECIPE = ROOT / "examples" / "deploy" / "train.sbatch"
TORCHRUN = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29500"
KILL = "--on-hang kill --kill-after 1"


def only_finding(server, job, **params):
    (finding,) = server.health(job, **params)["findings"]
    return finding


def job_in(output):
    return re.search(r"rankwatch: watching (\S+) at", output)[1]


def test_doctor_checks_each_node(cluster, tmp_path):
    cluster.shell(
        "srun -N 3 --ntasks-per-node 1 -o doctor-%N.json rankwatch doctor --json", tmp_path
    )
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("doctor-*.json")]
    assert sorted((each["host"], each["ok"]) for each in reports) == [
        (f"node{number}", True) for number in (1, 2, 3)
    ]


def test_the_recipe_kills_a_hung_job_and_requeues_it(cluster, server, tmp_path):
    submit = f"sbatch --parsable --nodes 2 --gpus-per-node 2 {RECIPE} stopped"
    job_id = cluster.shell(submit, tmp_path, RANKWATCH_KILL_AFTER="1").stdout.strip()
    wait_until(lambda: cluster.field(job_id, "JobState") in ("COMPLETED", "FAILED"), 150)
    assert [cluster.field(job_id, name) for name in ("JobState", "Restarts")] == ["COMPLETED", "1"]

    name = f"train-{job_id}"
    health = server.wait_for_health(name, lambda health: health["status"] == "finished")
    assert (health["attempts"], health["world_size"], health["findings"]) == (2, 4, [])
    finding = only_finding(server, name, attempt=1)
    assert finding["summary"].startswith("Rank 3 on node2 is stopped at train.py:")
    assert finding["evidence"]["kill"]["stacks"] == 4
    output = (tmp_path / f"slurm-{job_id}.out").read_text()
    assert "rankwatch: stall: Rank 3 on node2 is stopped" in output
    assert output.count("has trained") == 4

    export = f"rankwatch export {name} --attempt 1 -o hang.zip && python -m zipfile -l hang.zip"
    assert "gloo/rank_0" in cluster.shell(export, tmp_path).stdout


def test_two_steps_of_one_allocation_are_two_attempts(cluster, server, tmp_path):
    step = "srun rankwatch run -- python train.py"
    done = cluster.shell(f"salloc -N 2 -J llama sh -c '{step} && {step}'", tmp_path)
    assert done.returncode == 0, done.stdout
    name = job_in(done.stdout)
    assert re.fullmatch(r"llama-\d+", name)
    server.wait_for_health(name, lambda each: (each["attempt"], each["status"]) == (2, "finished"))
    assert server.health(name, attempt=1)["status"] == "finished"


@pytest.mark.parametrize(
    ("tasks", "summary"),
    [
        ("-N 1 -n 2", "Rank 1 on node1 is asleep at train.py:"),
        ("-N 2", "Nothing was heard of rank 1"),
    ],
)
def test_a_rank_that_never_joins_is_named_and_the_step_ends(
    cluster, server, tmp_path, tasks, summary
):
    run = f"rankwatch run --hang-after 0.3 {KILL} -- python train.py absent"
    done = cluster.shell(f"srun --kill-on-bad-exit {tasks} {run}", tmp_path)
    assert done.returncode != 0
    finding = only_finding(server, job_in(done.stdout))
    assert (finding["kind"], finding["culprits"]) == ("startup", [1])
    assert finding["summary"].startswith(summary)
    assert "kill" in finding["evidence"]


def test_nodes_that_reach_no_server_write_a_recording(cluster, server, tmp_path):
    line = f"srun -N 2 -J offline rankwatch run --record shared -- {TORCHRUN} train.py"
    done = cluster.shell(line, tmp_path, RANKWATCH_SERVER="")
    assert done.returncode == 0, done.stdout
    verdict = cluster.shell("rankwatch analyze shared", tmp_path).stdout
    name = re.search(r"(offline-\d+): finished \(2 ranks\)", verdict)[1]
    assert cluster.shell("rankwatch import shared", tmp_path).returncode == 0
    assert server.health(name)["status"] == "finished"


def test_a_suspect_node_is_excluded_and_without_one_none_is(cluster, server, tmp_path):
    """The hardware's fault is planted in the database."""

    def nodes_of_job(count):
        exclude = "--exclude=$(rankwatch hosts --suspect)"
        done = cluster.shell(f"sbatch --wait --parsable {exclude} -N {count} --wrap true", tmp_path)
        assert done.returncode == 0, done.stdout
        return cluster.field(done.stdout.split()[-1], "NodeList")

    assert nodes_of_job(3) == "node[1-3]"  # the earlier tests' hangs have made no host suspect
    with closing(Store.open(str(server.db))) as store:
        for host in ("node1", "a-laptop"):  # sbatch refuses a name that it does not know
            plant(store, f"on-{host}", hardware_death(host), hosts=["node3", host])
    assert nodes_of_job(2) == "node[2-3]"
    for host in ("node1", "a-laptop"):
        assert cluster.shell(f"rankwatch hosts --clear {host}").returncode == 0
    assert nodes_of_job(3) == "node[1-3]"
