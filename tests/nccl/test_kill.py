"""`--on-hang kill` on NCCL, where the waiting hosts spin and no peer notices a death."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.nccl.case import JOBS
from tests.rig import build
from tests.support.jobs import RANKWATCH, Job, run_to_end, torchrun, unique_name, watched


@pytest.mark.either_hook
def test_a_hung_kernels_job_is_killed_and_its_dumps_can_be_read(harness, hook, tmp_path):
    server, name = harness.server, unique_name("train")
    flags = ("--on-hang", "kill", "--kill-after", 1)
    command = watched(server.url, name, torchrun(3, JOBS / "train.py"), *flags)
    with Job(tmp_path, command, build.environment("A") | {"RIG_SPIN": "1"}) as job:
        assert job.wait(90) == 124, job.output
    (finding,) = server.wait_for_health(name, lambda each: each["status"] == "failed")["findings"]
    assert (finding["kind"], finding["culprits"]) == ("stall", [2])
    kill = finding["evidence"]["kill"]
    assert (kill["ranks"], kill["stacks"], kill["dumps"]) == ([0, 1, 2], 3, 3)

    run_to_end(tmp_path, [*RANKWATCH, "export", name, "--server", server.url, "-o", "hang.zip"])
    zipfile.ZipFile(tmp_path / "hang.zip").extractall(tmp_path)
    analysis = [Path(sys.executable).with_name("torchfrtrace"), tmp_path / "nccl", "-p", "rank_"]
    listing = subprocess.run(analysis, capture_output=True, text=True, check=True)
    assert "missing ranks: {2}" in listing.stdout + listing.stderr
    ours = run_to_end(tmp_path, [*RANKWATCH, "analyze", "hang.zip"])
    assert "stall: Rank 2 " in ours.output
    assert "dispatcher.py" not in ours.output  # the Python hook's own frame
