"""The notebook's panel against a real server. A stand-in for IPython takes what is displayed."""

import socket
import sys
import threading
from types import SimpleNamespace

import pytest

from rankwatch.client import activation, notebook
from rankwatch.client.settings import Settings
from tests.support.batches import Host
from tests.support.server import wait_until
from tests.support.teams import Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("notebook")) as running:
        yield running


@pytest.fixture
def shown(monkeypatch):
    bundles = []
    display = SimpleNamespace(display=lambda bundle, **how: bundles.append(bundle | how))
    shell = SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    monkeypatch.setattr(notebook, "_IDLE_PERIOD_S", 0.05)
    monkeypatch.setattr(notebook, "_PERIOD_S", 0.05)
    yield bundles
    notebook._stopping.set()
    for thread in threading.enumerate():  # or its last update would reach the next test's display
        if thread.name == "rankwatch-notebook":
            thread.join()


def test_the_link_comes_at_once_and_then_this_runs_findings_as_text(cluster, shown):
    job = "<b>train"
    cluster.finish(Host(job), "alpha")
    token = cluster.token("alpha", "admin")
    activation._show_in_notebook(Settings(server=cluster.server.url, job=job, token=token))
    assert f'href="{cluster.server.url}/jobs/%3Cb%3Etrain?team=alpha"' in shown[0]["text/html"]
    cluster.hang((Host(job, name="<img>"), "alpha"))
    last = wait_until(lambda: next((each for each in shown if "hung" in each["text/plain"]), None))
    assert "stall: Rank 1 on <img>" in last["text/plain"]
    assert "team=alpha&amp;attempt=2&amp;finding=1" in last["text/html"]
    assert "<img>" not in last["text/html"]
    assert [each for each in shown if "finished" in each["text/plain"] or token in str(each)] == []
    assert len({each["display_id"] for each in shown}) == 1
    assert [each["update"] for each in shown[:2]] == [False, True]


def test_a_report_token_keeps_the_link(cluster, shown):
    token = cluster.token("alpha", "report")
    activation._show_in_notebook(Settings(server=cluster.server.url, job="a", token=token))
    wait_until(lambda: "can only report" in shown[-1]["text/plain"])
    assert shown[-1]["text/plain"].endswith("/jobs/a?team=alpha")


def test_a_server_that_never_answers_does_not_hold_the_cell(shown):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        activation._show_in_notebook(Settings(server=url, job="a"))
        assert len(shown) == 1
    wait_until(lambda: len(shown) > 1)


def test_outside_a_kernel_nothing_is_shown(shown, monkeypatch):
    monkeypatch.setattr(sys.modules["IPython"], "get_ipython", object)  # a terminal's shell
    activation._show_in_notebook(Settings(server="http://127.0.0.1:1", job="a"))
    assert shown == []


def test_a_job_is_named_after_its_notebook(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/lib/ipykernel_launcher.py"])
    monkeypatch.setenv("JPY_SESSION_NAME", "/home/a/fine tune.ipynb")
    assert Settings.resolve(None, None, None).job == "fine-tune"
