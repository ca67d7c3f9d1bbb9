"""One connection of the real libnccl is cut, between hosts that are network namespaces."""

import json
import sys

import pytest

from tests.client.agent.scripted_job import in_namespaces
from tests.support.jobs import Job
from tests.support.paths import ROOT


@pytest.mark.parametrize("program", [pytest.param("c", marks=pytest.mark.thorough), "torch"])
def test_transport_names_the_link(tmp_path, program):
    unshare = in_namespaces(["--net"], "ip link add name switch type bridge")
    command = [*unshare, sys.executable, "-m", "tests.nccl.plugin.cut_link", tmp_path, program]
    with Job(tmp_path, command, {"PYTHONPATH": ROOT}) as story:
        assert story.wait() == 0, story.output
    finding = json.loads(story.output)
    assert (finding["kind"], finding["culprits"]) == ("transport", []), finding
    assert "data from rank 1 on host-1 does not reach rank 2 on host-2" in finding["summary"]
    assert finding["evidence"]["hosts"] == ["host-1", "host-2"]
    assert any("AllReduce" in line for line in finding["evidence"]["ras"])
