"""Jobs under Open MPI's mpirun, on the head node and in an allocation."""

import pytest

from tests.slurm.test_slurm import KILL, job_in, only_finding

MPIRUN = "mpirun --oversubscribe -n 2"
EXPORTS = "-x RANKWATCH_SERVER -x RANKWATCH_TOKEN"
LAUNCHES = {
    "around": f"rankwatch run {KILL} -- {MPIRUN} python train.py",
    "inside": f"{MPIRUN} {EXPORTS} rankwatch run {KILL} -- python train.py",
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_rank_that_never_joins_is_shown_with_its_line(cluster, server, tmp_path, launch):
    done = cluster.shell(f"{LAUNCHES[launch]} absent", tmp_path, RANKWATCH_JOB=launch)
    assert done.returncode != 0
    finding = only_finding(server, launch)
    assert finding["summary"].startswith("Rank 1 on head is asleep at train.py:")
    assert (finding["kind"], finding["evidence"]["kill"]["ranks"]) == ("startup", [0, 1])


def test_a_job_is_named_after_its_script_and_each_launch_is_an_attempt(cluster, server, tmp_path):
    line = f"{LAUNCHES['around']} asleep"
    assert [cluster.shell(line, tmp_path).returncode for _ in range(2)] == [124, 0]
    server.wait_for_health(
        "train", lambda each: (each["attempt"], each["status"]) == (2, "finished")
    )
    assert only_finding(server, "train", attempt=1)["kind"] == "stall"


def test_in_an_allocation_each_nodes_rank_is_killed(cluster, server, tmp_path):
    line = f"salloc -N 2 -J mpi mpirun -n 2 --map-by node rankwatch run {KILL} -- python train.py"
    done = cluster.shell(f"{line} stopped", tmp_path)
    assert done.returncode != 0
    assert job_in(done.stdout).startswith("mpi-")
    finding = only_finding(server, job_in(done.stdout))
    assert finding["summary"].startswith("Rank 1 on node2 is stopped at train.py:")
    assert 1 in finding["evidence"]["kill"]["ranks"]
