"""/metrics, and the example alert rules in the hands of the real promtool."""

import json
import re
import shutil
import subprocess
from contextlib import closing

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from rankwatch.server.analysis.findings import Finding, Record, Verdict
from rankwatch.server.api.queries import live_figures
from rankwatch.server.api.routes import metrics
from rankwatch.server.metrics import Counters
from rankwatch.server.store import Store, UnavailableError
from rankwatch.server.store.schema import jobs
from tests.support.batches import Host, deliver, event, heartbeat
from tests.support.history import SECOND_US, Run, collective
from tests.support.paths import ROOT
from tests.support.programs import skip_or_fail_in_ci

RULES = ROOT / "examples/deploy/alerts.yml"
ODD_NAME = 'a"} 7 \\n{é'
STALL = Finding(kind="stall", culprits=[2, 3], summary="", advice="")
LEAK = Finding(kind="leak", culprits=[0], summary="", advice="")


def parse(text):
    families = text_string_to_metric_families(text)
    samples = [sample for family in families for sample in family.samples]
    return {(each.name, *each.labels.values()): each.value for each in samples}


def scrape(store, counters=None):
    return parse(generate_latest(metrics.StoreCollector(store, counters or Counters())).decode())


def add_job(store, name, status, *records):
    deliver(store, Host(name, range(4)).batch(heartbeats=[heartbeat(0, lost_ring=2)]))
    with store.reading() as reader:
        job = reader.job(name)
    store.save_verdict(job.id, Verdict(status=status, records=list(records)), job.position)


def add_hung_job(store, name):
    records = [Record(id=3, finding=STALL, opened_us=1), Record(id=2, finding=LEAK, opened_us=1)]
    add_job(store, name, "hung", *records, Record(id=1, finding=LEAK, opened_us=1, closed_us=2))


def promtool(*arguments, **options):
    if shutil.which("promtool") is None:
        skip_or_fail_in_ci("promtool is not installed (apt-get install prometheus)")
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_job_has_the_series_of_its_latest_attempt_under_its_own_name(store):
    add_job(store, ODD_NAME, "failed")
    add_hung_job(store, ODD_NAME)
    series = {(key[0], *key[2:]): n for key, n in scrape(store).items() if ODD_NAME in key}
    assert series.pop(("rankwatch_job_last_report_timestamp_seconds",)) > 1e9
    assert series == {
        ("rankwatch_job_status", "hung"): 1,
        ("rankwatch_job_ranks",): 4,
        ("rankwatch_job_attempt",): 2,
        ("rankwatch_job_dropped_events",): 2,
        ("rankwatch_job_open_findings", "stall"): 1,
        ("rankwatch_job_open_findings", "leak"): 1,
        ("rankwatch_job_culprit_rank", "stall"): 2,
    }


def test_only_so_many_recent_jobs_get_series_and_trouble_comes_first(store, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_JOBS", 2)
    add_hung_job(store, "old")
    with store.database.writing() as connection:
        connection.execute(jobs.update().values(updated_us=1))
    add_hung_job(store, "hung")
    for name in "abc":
        add_job(store, name, "healthy")
    series = scrape(store)
    assert [key[1] for key in series if key[0] == "rankwatch_job_status"] == ["hung", "c"]
    assert [series["rankwatch_jobs", each] for each in ("hung", "healthy", "failed")] == [1, 3, 0]
    assert series["rankwatch_jobs_omitted",] == 2


def test_a_scrape_says_that_the_database_is_away(tmp_path, monkeypatch):
    def away():
        raise UnavailableError("away")

    with closing(Store.open(str(tmp_path / "a.db"))) as store:
        monkeypatch.setattr(store.database, "reading", away)
        assert scrape(store)["rankwatch_database_up",] == 0


def test_the_server_counts_what_it_stores_and_has_each_metric_of_the_rules(server):
    before = parse(server.request("GET", "/metrics").text)
    Host().send(server, [event(0, 1), event(1, 1)])
    text = server.request("GET", "/metrics").text
    key = ("rankwatch_ingest_events_total",)
    assert parse(text)[key] >= before[key] + 2  # other tests' agents may still report
    manual = (RULES.parents[2] / "docs/metrics.md").read_text()
    names = set(re.findall(r"# TYPE (rankwatch_\w+)", text))
    assert set(re.findall(r"rankwatch_\w+", RULES.read_text())) <= names
    assert [name for name in names if f"`{name.removeprefix('rankwatch_')}" not in manual] == []


def test_promtool_accepts_the_metrics_and_the_rules(server):
    Host(ODD_NAME).send(server)
    promtool("check", "metrics", input=server.request("GET", "/metrics").text)
    promtool("check", "rules", RULES)


def test_promtool_fires_one_alert_that_names_the_culprit_for_two_replicas(tmp_path):
    with closing(Store.open(str(tmp_path / "a.db"))) as store:
        add_hung_job(store, "train")
        add_job(store, "fine", "healthy")
        lines = generate_latest(metrics.StoreCollector(store, Counters())).decode().splitlines()
    samples = [line.rsplit(" ", 1) for line in lines if line.startswith("rankwatch_job_")]
    alert = {
        "exp_labels": {"job_name": "train", "severity": "critical"},
        "exp_annotations": {
            "summary": "train is hung",
            "description": "Rank 2 is to blame (stall). `rankwatch status` has the evidence.",
        },
    }
    test = {
        "interval": "1m",
        "input_series": [
            {"series": name.replace("{", f'{{instance="{replica}",'), "values": f"{value}+0x20"}
            for name, value in samples
            for replica in "ab"
        ],
        "alert_rule_test": [
            {"eval_time": "15m", "alertname": name, "exp_alerts": [alert] * name.endswith("Hung")}
            for name in re.findall(r"alert: (\w+)", RULES.read_text())
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_a_running_job_has_the_figures_of_its_last_minute(api):
    """Rank 1 is late by 300 ms of each 500 for two minutes, and then by 100 ms."""
    run, events = Run(api, 2, age_s=300), []
    for step in range(400):
        at_us, late_us = 1 + step * 500_000, 300_000 if step < 240 else 100_000
        events += collective(step + 1, [at_us, at_us + late_us], 50_000, bytes=10**6)
    run.play(events, 10 * SECOND_US)
    job = run.job
    healthy = Verdict(status="healthy", records=[])
    api.store.save_verdict(job.id, healthy, job.position, fresh_until_us=2**60)
    names = ("rankwatch_job_time_share", "rankwatch_job_bus_bandwidth_bytes_per_second")
    series = {key[2]: n for key, n in scrape(api.store).items() if key[0] in names}
    shares = {"compute": 0.8, "waiting": 0.1, "transfer": 0.1, "untimed": 0}
    assert series == pytest.approx({"all_reduce": 2e7} | shares, rel=0.01)


def test_a_scrape_that_runs_out_of_time_leaves_the_other_jobs_to_the_next(api, monkeypatch):
    monkeypatch.setattr(live_figures, "_BUDGET_S", 0)
    cache, runs = live_figures.LiveFigureCache(), [Run(api, 1) for _ in range(3)]
    for run in runs:
        run.report(SECOND_US)
    assert [len(cache.refresh(api.store, [run.job for run in runs])) for _ in runs] == [1, 2, 3]
