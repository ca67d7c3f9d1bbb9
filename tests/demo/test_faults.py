"""Every faulty job of the zoo gets one finding: the right kind, culprits and evidence."""

import pytest

from rankwatch.demo.catalog import SCENARIOS
from rankwatch.server.analysis.rules import kinds_of
from tests.demo.observing import names_of, run_and_check


def test_the_zoo_has_every_kind():
    # No job can make a device fail. tests/nccl/test_hardware_evidence.py has that kind, on the rig.
    assert {scenario.kind for scenario in SCENARIOS.values()} == {None, *kinds_of()} - {"hardware"}


@pytest.mark.either_hook
@pytest.mark.parametrize("name", names_of(*kinds_of()))
def test_a_fault_gets_its_one_finding(server, hook, name):
    run_and_check(server, name, hook)
