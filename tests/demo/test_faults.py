"""Every faulty job of the zoo gets one finding: the right kind, culprits and evidence."""

import pytest

from rankwatch.demo.catalog import SCENARIOS
from rankwatch.server.analysis.rules import kinds_of
from tests.demo.observing import names_of, run_and_check
from tests.nccl.cases.zoo import LEFT_OUT


def test_the_zoo_has_every_kind():
    # No job can make a device fail. tests/nccl/test_hardware_evidence.py has that kind, on the rig.
    assert {scenario.kind for scenario in SCENARIOS.values()} == {None, *kinds_of()} - {"hardware"}


def faults():
    """Of the jobs that tests/nccl runs too, each kind's first two run here without --thorough."""
    for kind in kinds_of():
        for place, name in enumerate(names_of(kind)):
            is_optional = place >= 2 and name not in LEFT_OUT
            yield pytest.param(name, marks=[pytest.mark.thorough] * is_optional)


@pytest.mark.either_hook
@pytest.mark.parametrize("name", list(faults()))
def test_a_fault_gets_its_one_finding(server, hook, name):
    run_and_check(server, name, hook)
