"""A real job under torchrun that crashes, is restarted, stalls for a known time, and finishes."""

import pytest

from tests.support.jobs import Job, torchrun, unique_name, watched
from tests.support.server import wait_until

STALL_S = 5
SCRIPT = f"""
import os, pathlib, time
import torch, torch.distributed as dist
import rankwatch

restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo", init_method=f"file://{{os.getcwd()}}/store-{{restarts}}",
                        rank=int(os.environ["RANK"]), world_size=2)
time.sleep(restarts)  # as if it loaded a checkpoint
for step in range(10):
    dist.all_reduce(torch.ones(8))
    rankwatch.step()
    if dist.get_rank() == 1:
        pathlib.Path(f"{{restarts}}-{{step}}").write_text(str(time.time()))
        if step == 3 and not restarts:
            raise ValueError("a bug")
        time.sleep({STALL_S} * (step == 5))
dist.destroy_process_group()
"""


def test_usage_agrees_with_the_jobs_own_clock(server, tmp_path):
    name, script = unique_name("usage"), tmp_path / "train.py"
    script.write_text(SCRIPT)
    command = torchrun(2, script, flags=["--max-restarts", 1])
    with Job(tmp_path, watched(server.url, name, command), {"RANKWATCH_NODE_NAME": name}) as job:
        assert job.wait() == 0, job.output
    server.wait_for_health(name, lambda health: health["status"] == "finished")
    wait_until(lambda: server.get(f"/api/v1/jobs/{name}/performance")["step_ms"])
    usage = server.get(f"/api/v1/jobs/{name}/usage")
    lost_s = {kind: hours * 3600 / 2 for kind, hours in usage["by_kind"].items()}
    crashed_s, resumed_s = (float((tmp_path / each).read_text()) for each in ("0-3", "1-0"))
    assert lost_s.pop("stall") == pytest.approx(STALL_S, abs=1)
    assert lost_s.keys() == {"dead_rank", "restart"}
    assert sum(lost_s.values()) == pytest.approx(resumed_s - crashed_s, abs=1)
    (listed,) = server.get("/api/v1/jobs", search=name)["jobs"]
    assert (listed["status"], listed["earlier_failures"]) == ("finished", {"crashed": 1})
    (host,) = server.get("/api/v1/hosts", search=name)["hosts"]
    assert (host["attempts"], [each["kind"] for each in host["recent_faults"]]) == (2, ["stall"])
