"""Rank-hours run and lost, against planted times. Every job here has 32 ranks."""

import gzip
import random
from contextlib import closing
from pathlib import Path

import pytest

from rankwatch.protocol.vocabulary import Activity, Op
from rankwatch.server.analysis.findings import Record
from rankwatch.server.history.losses import find_losses
from rankwatch.server.store import Store
from tests.server.analysis.scene import Scene, us
from tests.server.history.planted import HOUR_US, ago_us, death, finding, plant
from tests.server.store import test_schema
from tests.support.batches import event, heartbeat
from tests.support.history import Api, Run, collective

ORIGIN_US = ago_us(100)


def at(hours):
    return ORIGIN_US + round(hours * HOUR_US)


def hang(began, ended=None, kind="stall", **more):
    """It is found 0.1 h after it began, and closed 0.1 h after it ended."""
    ended_us = ended and at(ended)
    stuck = finding(kind, [5], began_us=at(began), ended_us=ended_us, **more)
    return Record(
        id=0, finding=stuck, opened_us=at(began + 0.1), closed_us=ended and at(ended + 0.1)
    )


def straggler(began, ended, share):
    return hang(began, ended, "straggler", halts=False, lateness=[{"share": share}])


def attempt(api, start, end, *findings, name="train", **more):
    return plant(api.store, name, *findings, start_us=at(start), end_us=at(end), **more)


def roll_up(api, job):
    """Has the monitor read the attempt's events, and give it up."""
    for hours_later in (2, 3):
        api.monitor.tick(job.updated_us + hours_later * HOUR_US)


def hours(api, since=None, until=None):
    """Run, and lost by kind, in hours of the whole job."""
    usage = api.get("/api/v1/usage", since_us=since and at(since), until_us=until and at(until))
    assert usage["lost_rank_hours"] == pytest.approx(sum(usage["by_kind"].values()))
    assert usage["lost_rank_hours"] == pytest.approx(sum(usage["by_cause"].values()))
    by_kind = {kind: round(each / 32, 4) for kind, each in usage["by_kind"].items()}
    return round(usage["rank_hours"] / 32, 4), by_kind


def test_a_hang_counts_from_its_start_to_its_end_or_the_jobs(each_api):
    attempt(each_api, 0, 10, hang(1, 1.5), hang(8, kind="deadlock"))
    assert hours(each_api) == (10, {"deadlock": 2, "stall": 0.5})
    assert hours(each_api, 1.25, 8.5) == (7.25, {"deadlock": 0.5, "stall": 0.25})
    assert hours(each_api, 11) == (0, {})


def test_a_live_job_counts_up_to_its_last_report(api):
    attempt(api, 0, 3, hang(2), status="hung", settle=False)
    assert hours(api) == (3, {"stall": 1})


def test_no_moment_is_lost_twice(api):
    overlapping = [hang(2, 4), hang(3, 5, "transport"), straggler(1, 7, 0.25), straggler(6, 8, 0.5)]
    attempt(api, 0, 10, *overlapping, status="finished")
    assert hours(api) == (10, {"stall": 2, "transport": 1, "straggler": 0.25 * 2 + 0.5 * 2})
    causes = api.get("/api/v1/jobs/train/usage")["by_cause"]
    assert causes == pytest.approx({"hangs": 3 * 32, "restarts": 0, "stragglers": 1.5 * 32})


def test_what_does_not_halt_a_job_is_no_hang(api):
    harmless = [hang(1, 2, kind, halts=False) for kind in ("busy", "leak", "mismatch", "silent")]
    attempt(api, 0, 10, *harmless, hang(5, 6, "busy", halts=False, has_halted=True))
    assert hours(api) == (10, {"stall": 1})


def test_a_restart_costs_from_the_failure_to_the_first_step(api):
    attempt(api, 0, 5, death(5, began_us=at(4.9)))
    steps = [event(0, 0, at(5.3 + n / 10), op=Op.STEP, step=n + 1) for n in range(3)]
    job = attempt(api, 5.05, 9, events=[event(0, 1, at(5.1)), *steps], settle=False)
    roll_up(api, job)
    assert hours(api) == (9, {"restart": 0.3, "dead_rank": 0.1})
    usage = api.get("/api/v1/jobs/train/usage")
    assert [(each["attempt"], each["rank_hours"]) for each in usage["attempts"]] == [
        (2, pytest.approx(4 * 32)),
        (1, pytest.approx(5 * 32)),
    ]


@pytest.mark.parametrize(
    ("first", "start", "launch", "expected"),
    [
        pytest.param("failed", 5.05, "", (9, {"restart": 0.15}), id="restarted"),
        pytest.param("failed", 4.995, "", (9, {"restart": 0.095}), id="during the teardown"),
        pytest.param("hung", 7, "", (7, {"restart": 0.1}), id="requeued"),
        pytest.param("failed", 5.05, "new", (8.95, {"restart": 0.1}), id="launched again"),
        pytest.param("failed", 7, "new", (7, {}), id="another day's run"),
        pytest.param("finished", 5.05, "", (8.95, {}), id="after a good one"),
        pytest.param("failed", 3, "new", (11, {}), id="side by side"),
    ],
)
def test_a_job_without_steps_restarts_at_its_first_call(api, first, start, launch, expected):
    attempt(api, 0, 5, status=first)
    calls = [event(rank, 1, at(start + 0.1)) for rank in range(32)]
    roll_up(api, attempt(api, start, 9, events=calls, launch=launch, settle=False))
    assert hours(api) == expected


def test_a_restart_that_fails_before_its_first_step_is_lost_whole(api):
    attempt(api, 0, 5, step=100)
    attempt(api, 5.05, 5.5, events=[event(0, 1, at(5.1))])
    assert hours(api) == (5.5, {"restart": 0.5})


def test_jobs_are_listed_by_loss_and_imports_add_nothing(api):
    attempt(api, 0, 10, name="sound", status="finished")
    attempt(api, 0, 2, hang(1), name="hung")
    attempt(api, 0, 2, hang(1), name="hung", imported=True)
    usage = api.get("/api/v1/usage", limit=1)
    assert (usage["rank_hours"], usage["total_jobs"]) == (pytest.approx(12 * 32), 2)
    assert [(each["job"], each["lost_rank_hours"]) for each in usage["jobs"]] == [("hung", 32)]
    assert api.request("GET", "/api/v1/usage", since_us=5, until_us=5).status_code == 422


def test_losses_agree_with_counting_each_moment():
    for seed in range(200):
        rng = random.Random(seed)
        spans = [sorted(rng.sample(range(1, 40), 2)) for _ in range(rng.randrange(6))]
        shares = [rng.choice([1, 0.2, 0.5]) for _ in spans]
        records = [
            hang(*span) if share == 1 else straggler(*span, share)
            for span, share in zip(spans, shares, strict=True)
        ]
        losses = find_losses(records, at(5), at(35), at(8))
        expected = sum(
            max([hour < 8, *(s for s, (a, b) in zip(shares, spans, strict=True) if a <= hour < b)])
            for hour in range(5, 35)
        )
        lost = sum(each.share * (each.end_us - each.start_us) for each in losses) / HOUR_US
        assert lost == pytest.approx(expected), seed


def test_the_job_list_tells_how_earlier_attempts_ended(each_api):
    outcomes = [
        ("failed", [death(5)]),
        ("finished", []),
        ("failed", [death(5)]),
        ("failed", [hang(3.2)]),
        ("failed", [death(6)]),
        ("failed", []),
        ("finished", []),
    ]
    for start, (status, findings) in enumerate(outcomes):
        attempt(each_api, start, start + 0.9, *findings, status=status)
    (job,) = each_api.get("/api/v1/jobs")["jobs"]
    assert job["earlier_failures"] == {"crashed": 2, "hung": 1, "stopped": 1}
    listed = each_api.get("/api/v1/jobs/train/attempts")["jobs"]
    assert [sum(each["earlier_failures"].values()) for each in listed] == [4, 3, 2, 1, 0, 1, 0]


def test_a_database_of_version_1_gives_hosts_and_usage(location, tmp_path, monkeypatch):
    path = tmp_path / "store.db"
    packed = Path(test_schema.__file__).parent / "schema-1-attempts.sqlite.gz"
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    if location != str(path):
        test_schema.copy_as_version_1(path, location)
    with closing(Store.open(location)) as store, closing(Api(store)) as api:
        attempts = api.get("/api/v1/jobs/train/attempts")["jobs"]
        monkeypatch.setattr("rankwatch.server.clock.now_us", lambda: attempts[0]["updated_us"] + 1)
        (stall,) = api.get("/api/v1/jobs/train/findings", attempt=1)["findings"]
        usage, hosts = api.get("/api/v1/usage"), api.get("/api/v1/hosts")["hosts"]
    ran_us = sum(e["world_size"] * (e["updated_us"] - e["started_us"]) for e in attempts)
    assert usage["rank_hours"] == pytest.approx(ran_us / HOUR_US)
    stuck_s = usage["by_kind"].pop("stall") * 3600 / attempts[-1]["world_size"]
    assert (stuck_s, usage["by_kind"]) == (pytest.approx(stall["evidence"]["stuck_s"]), {})
    assert [(each["attempts"], each["faults"]) for each in hosts] == [(3, 1)]


def test_a_straggler_that_changes_its_pace_costs_what_it_made_the_others_wait(api):
    """Under the real monitor, rank 3 is late by 100 ms in 120 steps, and then by 300 ms in 120."""
    run, events = Run(api, 4), []
    for step, late_ms in enumerate([0] * 60 + [100] * 120 + [300] * 120 + [0] * 100):
        start_us = 1 + step * 500_000
        events += collective(step + 1, [start_us] * 3 + [start_us + 1000 * late_ms], 50_000)
    for second in range(1, 201):
        beats = [
            heartbeat(rank, progress_us=run.local_us(rank, second * 10**6)) for rank in range(4)
        ]
        run.report(second * 10**6, events[8 * second - 8 : 8 * second], heartbeats=beats)
        api.monitor.tick(run.origin_us + second * 10**6)
    lost_s = run.get("usage")["by_kind"]["straggler"] * 3600 / 4
    assert lost_s == pytest.approx(120 * 0.1 + 120 * 0.3, rel=0.1)


def lost_s(scene, last_report_s):
    lost = {}
    for each in find_losses(scene.verdict.records, us(0), us(last_report_s), None):
        lost[each.kind] = lost.get(each.kind, 0) + (each.end_us - each.start_us) / 1e6
    return lost


@pytest.mark.parametrize(
    ("first", "then", "unheard", "expected"),
    [
        (Activity.ASLEEP, Activity.ASLEEP, {0, 1, 2}, {"stall": 70}),
        (Activity.ASLEEP, Activity.ASLEEP, {2}, {"stall": 100}),
        (Activity.ASLEEP, Activity.COMPUTING, {2}, {"stall": 80, "silent": 20}),
        (Activity.ASLEEP, Activity.COMPUTING, {0}, {"stall": 100}),
        (Activity.COMPUTING, Activity.COMPUTING, {2}, {"silent": 30}),
    ],
)
def test_silence_is_not_charged_with_the_wait_before_it(first, then, unheard, expected):
    scene = Scene(3)
    scene.enter([0, 1])
    for activity, seconds in ((first, 60), (then, 10)):
        scene.heartbeats[2]["activity"] = activity
        scene.wait(seconds)
    scene.unheard, silent_s = unheard, scene.now
    scene.wait(30)
    assert lost_s(scene, silent_s if len(unheard) == 3 else scene.now) == expected


def test_a_silent_host_costs_only_the_time_in_which_others_wait_for_it():
    scene = Scene(2)
    scene.wait(1)
    scene.unheard = {1}
    scene.wait(100)
    calls = scene.enter([0])
    scene.wait(20)
    assert lost_s(scene, scene.now) == {"silent": 20}
    scene.finish(calls)
    scene.wait(100)
    assert lost_s(scene, scene.now) == {"silent": 20}
    scene.enter([1])
    scene.unheard = set()
    scene.finish(scene.enter([0]))
    scene.wait(2)
    assert lost_s(scene, scene.now) == {"silent": 20}
