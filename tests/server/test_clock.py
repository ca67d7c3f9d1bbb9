import pytest

from rankwatch.protocol.batch import Clock
from rankwatch.server.clock import estimate_offset

TRUE_US = 1_800_000_000_000_000
SECOND_US = 1_000_000


def errors(transits_us, wall_error_us=0, step_us=0):
    """Each estimate's error, for a batch a second. Our clock steps before the second batch."""
    offset, found = None, []
    for index, transit_us in enumerate(transits_us):
        sent_us = (index + 1) * SECOND_US
        true_us = TRUE_US + step_us * (index > 0)
        clock = Clock(sent_us, sent_us, sent_us + true_us + wall_error_us)
        offset = estimate_offset(clock, sent_us + true_us + transit_us, offset)
        found.append(offset.value_us - true_us)
    return found


def test_a_wall_clock_that_agrees_is_taken_exactly_however_slow_a_batch():
    assert errors([900, 200, 3 * SECOND_US, 400]) == [0, 0, 0, 0]


def test_slow_first_batches_do_not_put_their_events_after_later_ones():
    assert errors([900_000, 400_000, 200]) == [0, 0, 0]


def test_a_wall_clock_that_is_a_little_behind_is_ignored_once_two_batches_agree():
    assert errors([900, 200, 90_000], -SECOND_US) == [-SECOND_US, 200, 309]


@pytest.mark.parametrize("wall_error_us", [-5 * SECOND_US, 5 * SECOND_US])
def test_a_wrong_wall_clock_is_ignored_for_the_quickest_batch_plus_drift(wall_error_us):
    assert errors([900, 200, 5000], wall_error_us) == [900, 200, 300]


def test_a_suspend_does_not_leave_the_host_in_the_past():
    assert errors([200, 200], step_us=20 * SECOND_US) == [0, 0]


@pytest.mark.parametrize("step_us", [-3600 * SECOND_US, 3600 * SECOND_US])
def test_a_step_of_the_servers_clock_is_followed(step_us):
    assert errors([200, 300], 5 * SECOND_US, step_us) == [200, 300]


def test_a_small_step_that_the_host_does_not_share_is_followed_after_two_batches():
    step_us = 30 * SECOND_US
    assert errors([200, 200, 300, 200], -90 * SECOND_US, step_us)[2:] == [300, 200]
