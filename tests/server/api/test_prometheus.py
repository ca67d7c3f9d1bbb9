"""The Grafana dashboard's queries and the alert rules, on a real Prometheus and a real server."""

import json
import re
import shutil
import subprocess
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest

from rankwatch.protocol.vocabulary import Op
from tests.support.batches import Host, event, heartbeat, lane, monotonic_us, open_event
from tests.support.history import collective
from tests.support.paths import ROOT
from tests.support.ports import free_port
from tests.support.programs import skip_or_fail_in_ci
from tests.support.server import ServerProcess, wait_until

DASHBOARD = json.loads((ROOT / "examples/deploy/grafana.json").read_text())
TOKEN, READ_TOKEN = "the-administrators-token", "the-token-of-prometheus"
STEP_US, LATE_US, TRANSFER_US, BYTES = 200_000, 8_000, 20_000, 1 << 20


def report(server, stopping):
    """Two jobs of two ranks. In `steady`, rank 1 is always a little late. In `stuck`, it sleeps."""
    steady, stuck = Host("steady"), Host("stuck")
    began_us, step = monotonic_us(), 0
    while not stopping.wait(0.2):
        events = []
        while (at_us := began_us + step * STEP_US) + STEP_US < monotonic_us():
            step += 1
            events += collective(step, [at_us, at_us + LATE_US], TRANSFER_US, bytes=BYTES)
            events += [event(rank, 0, at_us, op=Op.STEP, group=0, step=step) for rank in (0, 1)]
        beats = [heartbeat(rank, step=step, progress_us=at_us) for rank in (0, 1)]
        lanes = [lane(rank, step, step) for rank in (0, 1)]
        steady.send(server, *[events] * bool(events), heartbeats=beats, lanes=lanes)
        stuck.send(server, open=[open_event(0, 1, began_us)], lanes=[lane(0, 1, 0), lane(1, 0, 0)])


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Asks a Prometheus that is set up as in docs/alerts.md, but whose alerts fire at once."""
    if shutil.which("prometheus") is None:
        skip_or_fail_in_ci("Prometheus is not installed (apt-get install prometheus)")
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    flags = ("--token", TOKEN, "--read-token", READ_TOKEN, "--hang-after", "2")
    with ExitStack() as stack:
        server = stack.enter_context(ServerProcess(folder, *flags))
        rules = (ROOT / "examples/deploy/alerts.yml").read_text()
        (folder / "alerts.yml").write_text(re.sub(r"for: \d+m", "for: 0s", rules))
        scrape = {
            "job_name": "rankwatch",
            "authorization": {"credentials": READ_TOKEN},
            "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
        }
        periods = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        settings = {"global": periods, "scrape_configs": [scrape], "rule_files": ["alerts.yml"]}
        (folder / "prometheus.yml").write_text(json.dumps(settings))
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command += [f"--web.listen-address=127.0.0.1:{port}", "--log.level=warn"]
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder)).kill)
        stopping = threading.Event()
        (reporter := threading.Thread(target=report, args=(server, stopping))).start()
        stack.callback(reporter.join)
        stack.callback(stopping.set)
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=30))

        def ask(path, **params):
            return http.get(f"http://127.0.0.1:{port}/api/v1/{path}", params=params).json()["data"]

        def has_data():
            with suppress(httpx.TransportError, ValueError):  # until it is ready
                return ask("query", query="rankwatch_job_step > 40")["result"]

        wait_until(has_data)
        yield ask


def test_each_panel_of_the_dashboard_shows_the_planted_figures(prometheus):
    shown = {}
    for panel in DASHBOARD["panels"]:
        (target,) = panel["targets"]
        query = target["expr"].replace("$job_name", ".+").replace("$__rate_interval", "1m")
        result = prometheus("query", query=query)["result"]
        shown[panel["title"]] = {e["metric"].get("job_name"): float(e["value"][1]) for e in result}
    assert shown.pop("Step")["steady"] > 40
    assert shown.pop("Events stored")[None] > 0
    assert shown.pop("Verdicts' lag")[None] < 30
    assert shown == {
        **{title: {None: 0} for title in ("Failed", "Degraded", "Unknown")},
        **{title: {None: 1} for title in ("Hung", "Healthy")},
        "Ranks running": {None: 2},
        "Culprits": {"stuck": 1},
        "Step rate": {"steady": pytest.approx(1e6 / STEP_US, rel=0.2)},
        "Waiting share": {"steady": pytest.approx(LATE_US / 2 / STEP_US, rel=0.1)},
        "Bus bandwidth": {"steady": pytest.approx(BYTES / TRANSFER_US * 1e6)},
        "Open findings": {"stuck": 1},
        "Attempt": {"steady": 1, "stuck": 1},
    }


def test_every_rule_runs_and_only_the_hung_job_alerts(prometheus):
    def rules():
        return [rule for group in prometheus("rules")["groups"] for rule in group["rules"]]

    wait_until(lambda: {rule["health"] for rule in rules()} == {"ok"})
    (alert,) = wait_until(lambda: prometheus("alerts")["alerts"])
    assert (alert["labels"]["alertname"], alert["state"]) == ("TrainingJobHung", "firing")
    assert alert["annotations"]["description"].startswith("Rank 1 is to blame (stall).")
