"""A large job is judged seldom while it is calm, and at every read while it may be in trouble."""

import pytest

from rankwatch.server.analysis import JobState
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.monitor.cadence import Cadence, rest_us
from rankwatch.server.monitor.loop import ROUND_S

JUDGED_US = 10**15
SIZES = [32_768, 131_072, 262_144]


def judged(world_size, was_calm):
    state = JobState(world_size, Limits(hang_after_s=60), [], JUDGED_US)
    state.was_calm = was_calm
    cadence = Cadence(state)
    cadence.note_verdict(JUDGED_US)
    return cadence


def next_read_us(world_size):
    return JUDGED_US + rest_us(world_size, is_alert=True) + round(ROUND_S * 1e6)


@pytest.mark.parametrize("world_size", SIZES)
@pytest.mark.parametrize("was_calm", [True, False])
def test_only_a_calm_job_goes_unjudged_at_its_next_read(world_size, was_calm):
    assert judged(world_size, was_calm).may_skip_verdict(next_read_us(world_size)) == was_calm


@pytest.mark.parametrize("world_size", SIZES)
def test_a_calm_job_is_judged_within_a_quarter_of_its_threshold(world_size):
    assert not judged(world_size, was_calm=True).may_skip_verdict(JUDGED_US + 15_000_000)
