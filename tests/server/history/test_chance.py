"""The test for suspects, on simulated clusters: how often it errs, and how soon it finds one."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest

from rankwatch.server.analysis.findings import Record
from rankwatch.server.history.faults import Placement, find_host_faults
from rankwatch.server.history.suspects import judge_hosts, tail_probability
from rankwatch.server.store.summaries import AttemptSummary
from tests.server.history.planted import DAY_US, finding

NOW_US = 100 * DAY_US
RANKS_A_HOST = 4


def month(rng, hosts, jobs, bad_host=None):
    """The attempts of jobs that all meet a fault, on hosts that a scheduler gives in order.

    Low hosts get the most jobs. A third of the programs have a bug at one rank, most often the
    first or the last, and are restarted or submitted again on the same hosts.
    """
    summaries = []
    for index in range(jobs):
        size = min(hosts, rng.choice([1, 2, 4, 8, 16]))
        first = int(rng.random() ** 2 * (hosts - size + 1))
        names = [f"n{number:04}" for number in range(first, first + size)]
        program = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=8))
        ranks = size * RANKS_A_HOST
        if bad_host in names:
            runs = [(program, names.index(bad_host) * RANKS_A_HOST + rng.randrange(RANKS_A_HOST))]
        elif rng.random() < 1 / 3:
            buggy = rng.choice([0, 0, ranks - 1, rng.randrange(ranks)])
            runs = [(f"{program}-{rng.randrange(3)}", buggy) for _ in range(rng.randint(1, 5))]
        else:
            runs = [(program, rng.randrange(ranks)) for _ in range(rng.choice([1, 1, 3]))]
        at_us = NOW_US - 6 * DAY_US + index
        summaries += [failed(name, names, culprit, at_us) for name, culprit in runs]
    return summaries


def failed(name, hosts, culprit, at_us):
    size = len(hosts) * RANKS_A_HOST
    starts = range(0, size, RANKS_A_HOST)
    streams = [(h, f"{n}-{n + RANKS_A_HOST - 1}") for h, n in zip(hosts, starts, strict=True)]
    record = Record(id=1, finding=finding("stall", [culprit]), opened_us=at_us)
    job = SimpleNamespace(name=name, team="")
    return AttemptSummary(
        **vars(job),
        id=0,
        attempt=1,
        imported=False,
        world_size=size,
        started_us=at_us,
        ended_us=at_us,
        losses=[],
        faults=find_host_faults(job, Placement(size, streams), [record]),
        hosts=hosts,
    )


def suspects(summaries):
    return [each.host for each in judge_hosts(summaries, {}, NOW_US) if each.reasons]


def test_the_tail_is_that_of_all_outcomes():
    chances = [0.1, 0.5, 0.25, 1.0, 0.03]
    for least in range(1, 7):
        outcomes = [each for each in itertools.product((0, 1), repeat=5) if sum(each) >= least]
        expected = sum(
            math.prod(p if hit else 1 - p for p, hit in zip(chances, each, strict=True))
            for each in outcomes
        )
        assert tail_probability(chances, least) == pytest.approx(expected)


@pytest.mark.parametrize(("hosts", "jobs"), [(1, 10), (4, 40), (8, 60), (64, 100)])
def test_a_sound_cluster_seldom_has_a_suspect(hosts, jobs, pytestconfig):
    """Each month is looked at ten times."""
    months = 2000 if pytestconfig.getoption("thorough") else 50
    alarms = 0
    for seed in range(months):
        attempts = month(random.Random(seed), hosts, jobs)
        alarms += any(suspects(attempts[: len(attempts) * look // 10]) for look in range(1, 11))
    print(f"{alarms} of {months} months had a false suspect")
    assert alarms <= 0.01 * months


def test_a_host_that_breaks_its_jobs_is_found_and_no_other():
    found = [suspects(month(random.Random(seed), 32, 40, "n0009")) for seed in range(50)]
    print(f"found in {found.count(['n0009'])} of 50")
    assert found.count(["n0009"]) >= 45
    assert {host for each in found for host in each} == {"n0009"}
