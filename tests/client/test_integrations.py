"""The registry of frameworks: one file and one line add a framework."""

import shutil
import sys
from pathlib import Path

import pytest

import rankwatch
from rankwatch.client import integrations
from tests.client.programs import run_watched
from tests.support.jobs import unique_name

FRAMEWORK = """
def barrier():
    return "passed"
"""
INTEGRATION = """
import sys
from functools import partial

from rankwatch.client import session
from rankwatch.client.integrations.patching import call_and_report, wrap
from rankwatch.client.recorder.operation import Call
from rankwatch.protocol.metadata import Group
from rankwatch.protocol.vocabulary import Op, State


def attach(toy):
    recorder = session.join(0, 1, toy.__file__).recorder
    world = recorder.add_group(Group(1, "world", "0"), [0])

    def barrier(original):
        operation = recorder.begin(world, Call(op=Op.BARRIER), recorder.sites.find(sys._getframe()))
        return call_and_report(partial(recorder.finish, operation, State.COMPLETED), original)

    wrap(toy, "barrier", barrier)
"""
# Libraries ask whether an optional framework exists long before they import it.
SCRIPT = """import importlib.util, sys
{init}
assert importlib.util.find_spec("toy") and "rankwatch.client.integrations.toy" not in sys.modules
import toy
print(toy.barrier())
"""


@pytest.mark.parametrize("is_under_run", [True, False])
def test_a_framework_takes_one_file_and_one_line(server, tmp_path, is_under_run):
    home, package = tmp_path / "home", Path(rankwatch.__file__).parent
    for name in ("client", "protocol"):
        shutil.copytree(package / name, home / "rankwatch" / name)
    shutil.copy(rankwatch.__file__, home / "rankwatch")
    registry = home / "rankwatch/client/integrations/__init__.py"
    registry.with_name("toy.py").write_text(INTEGRATION)
    opening = "INTEGRATIONS = (\n"
    line = '    Integration("toy", "toy"),\n'
    registry.write_text(registry.read_text().replace(opening, opening + line))

    (tmp_path / "site" / "toy").mkdir(parents=True)
    (tmp_path / "site" / "toy" / "__init__.py").write_text(FRAMEWORK)
    script = tmp_path / "train.py"
    script.write_text(
        SCRIPT.format(init="" if is_under_run else "import rankwatch; rankwatch.init()")
    )
    name = unique_name("toy")
    path = home / "rankwatch/client/boot" if is_under_run else home
    env = {
        "RANKWATCH_SERVER": server.url,
        "RANKWATCH_JOB": name,
        "PYTHONPATH": f"{path}:{tmp_path / 'site'}",
    }
    env |= {"RANKWATCH_HOME": home} if is_under_run else {}
    assert run_watched(server, name, tmp_path, [sys.executable, script], env).output == "passed\n"
    sites = [each["site"] for each in server.events(name) if each["op"] == "barrier"]
    assert sites == ["train.py:5 in <module>"]


@pytest.mark.parametrize(
    ("environ", "rank", "master"),
    [
        ({}, "", ("", "")),
        ({"RANK": "0", "MASTER_ADDR": "::1", "MASTER_PORT": "7"}, "0", ("::1", "7")),
        ({"PADDLE_TRAINER_ID": "3", "PADDLE_MASTER": "node:8"}, "3", ("node", "8")),
        ({"MASTER_PORT": "7", "PADDLE_MASTER": "node:8"}, "", ("node", "7")),
    ],
)
def test_each_launchers_variables_are_read(environ, rank, master):
    assert (integrations.rank_in(environ), integrations.master_in(environ)) == (rank, master)
