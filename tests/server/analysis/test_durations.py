"""A finding lasts from when its trouble began until it was over, not from when it was noticed."""

from dataclasses import replace

import pytest

from rankwatch.cli.report import format_health
from rankwatch.protocol.vocabulary import Activity, LeakKind
from rankwatch.server.alerts.chat import for_slack
from rankwatch.server.analysis import JobState, Limits
from rankwatch.server.analysis.rules import finding_document
from tests.server.analysis.scene import Scene, us
from tests.server.analysis.test_trends import meet, train


def only_record(scene):
    (record,) = scene.verdict.records
    return record


def stalled(seconds, activity=Activity.ASLEEP):
    """Rank 2 keeps the others waiting from the time 5 s on."""
    scene = Scene(3)
    scene.wait(4)
    scene.heartbeats[2]["activity"] = activity
    calls = scene.enter([0, 1])
    scene.wait(seconds)
    return scene, calls


@pytest.mark.parametrize("activity", [Activity.ASLEEP, Activity.COMPUTING])
def test_a_wait_lasts_from_its_start_in_the_api_the_alert_and_the_terminal(activity):
    scene, calls = stalled(17, activity)
    scene.finish(calls + scene.enter([2]))
    scene.wait(3)
    finding = finding_document(only_record(scene))
    times = [finding[name] for name in ("began_us", "opened_us", "ended_us", "closed_us")]
    assert (times, finding["lasted_s"]) == ([us(5), us(15), us(22), us(23)], 17)
    job = {"job": "j", "status": "healthy", "world_size": 3}
    alert = for_slack(job | {"event": "closed", "url": "", "finding": finding})
    assert "is over after 17 s." in alert["text"]
    health = job | {"findings": [finding], "closed_findings": 1}
    assert f"{finding['kind']}, which lasted 17 s: " in format_health(health)


def test_a_stalled_rank_that_dies_keeps_the_start_of_its_stall():
    scene, _ = stalled(12)
    scene.end([2], signal=11)
    scene.wait(3)
    record = only_record(scene)
    assert (record.finding.kind, record.began_us, record.lasted_s) == ("dead_rank", us(5), None)


def test_the_time_in_which_the_server_was_away_is_not_added():
    scene, calls = stalled(17)
    scene.finish(calls + scene.enter([2]))
    scene.now += 3600
    scene.job_state = JobState(3, Limits(), scene.verdict.records, us(scene.now))
    scene.wait(1)
    assert only_record(scene).lasted_s == 17


def test_a_finding_that_was_stored_without_its_start_counts_from_its_detection():
    record = only_record(stalled(12)[0])
    old = replace(record, finding=replace(record.finding, began_us=None), closed_us=us(19))
    assert (old.began_us, old.lasted_s) == (us(15), 4)


def test_silence_begins_with_the_last_report():
    scene = Scene(2)
    scene.wait(4)
    scene.unheard = {1}
    scene.wait(20)
    scene.unheard = set()
    scene.wait(2)
    record = only_record(scene)
    assert (record.finding.kind, record.began_us, record.lasted_s) == ("silent", us(5), 20)


def test_a_mismatch_begins_with_its_first_call():
    scene = Scene(3)
    scene.wait(4)
    scene.enter([0, 1])
    scene.wait(2)
    scene.enter([2], count=5)
    scene.wait(3)
    assert only_record(scene).began_us == us(5)


def test_a_straggler_lasts_from_its_first_late_call_to_its_last():
    scene = Scene(2)
    for late_s, steps in ((0, 20), (0.05, 80), (0, 150)):
        train(scene, steps, lambda _, late_s=late_s: meet(scene, {0: 0.099 - late_s, 1: 0.099}))
    record = only_record(scene)
    assert (record.began_us, record.ended_us) == (us(3.099), us(10.999))
    assert record.closed_us >= us(20)


def test_handles_that_are_dropped_at_the_end_keep_the_rate_at_which_they_were_made():
    scene = Scene(1)
    row = {"rank": 0, "site": scene.site("t.py:5 in f"), "count": 251, "rounds": 251}
    held = {"kind": LeakKind.UNWAITED_WORK, "first_us": us(1), "last_us": us(7)}
    dropped = {"kind": LeakKind.DROPPED_WORK, "first_us": us(7), "last_us": us(7.004)}
    scene.leaks = [row | held | {"last_operation": 500}]
    scene.heartbeats[0]["operations"] = 500
    scene.wait(6)
    assert scene.finding.summary.endswith("the number grows by 2,500 a minute.")
    at_the_end = [row | dropped | {"first_operation": 500, "last_operation": 500}]
    scene.leaks = at_the_end
    scene.end([0], code=0)
    scene.wait(2)
    assert scene.finding.summary.endswith("in f, and the number grew by 2,500 a minute.")
    assert (scene.finding.evidence["leaks"][0]["per_minute"], only_record(scene).began_us) == (
        2500,
        us(1),
    )

    scene.job_state = JobState(1, Limits(), [], us(scene.now))  # it never saw them grow
    scene.site("t.py:5 in f")
    scene.end([0], code=0)
    scene.wait(2)
    assert scene.finding.summary.endswith("without a wait, made at t.py:5 in f.")


def stopped_straggler():
    scene = Scene(2)
    train(scene, 60, lambda _: meet(scene, {0: 0.05, 1: 0.1}))
    scene.end(scene.ranks, signal=15)
    return scene


def killed_leak():
    scene = Scene(1)
    row = {"rank": 0, "site": scene.site("t.py:5 in f"), "count": 251, "rounds": 251}
    scene.leaks = [row | {"kind": LeakKind.DROPPED_WORK, "first_us": us(1), "last_us": us(7)}]
    scene.wait(6)
    scene.end([0], signal=15)
    return scene


def unheard_pause():
    scene, _ = stalled(17, Activity.COMPUTING)
    scene.unheard = {2}
    return scene


@pytest.mark.parametrize(
    ("make", "kind", "reason"),
    [
        (stopped_straggler, "straggler", "the job ended"),
        (killed_leak, "leak", "the job ended"),
        (unheard_pause, "busy", "reports stopped"),
    ],
)
def test_a_finding_that_is_cut_short_has_not_recovered(make, kind, reason):
    (record,) = (each for each in make().wait(15).records if not each.open)
    finding = finding_document(record)
    assert (finding["kind"], finding["evidence"]["cut_short"]) == (kind, reason)
    job = {"job": "j", "status": "failed", "world_size": 3}
    alert = for_slack(job | {"event": "closed", "url": "", "finding": finding})
    assert f"{kind} lasted until {reason}." in alert["text"]
    printed = format_health(job | {"findings": [finding], "closed_findings": 1})
    assert f"until {reason}: " in printed
    assert "recovered" not in printed.lower()
