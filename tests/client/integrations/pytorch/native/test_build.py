"""How the native hook comes to be in the cache, and what serves while it is not.

A real compiler takes most of a minute, so a script stands in for it here, and hands over the
library that `built_hook` really compiled. The self-test is the real one.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from rankwatch.cli.doctor.hook import check_native
from rankwatch.client.integrations.pytorch.native import builder
from rankwatch.client.integrations.pytorch.native.build import SOURCE, Build
from rankwatch.client.library_cache import NotBuiltError
from tests.client.programs import SCRIPTS, run_watched, scenario, wait_for_status, warnings_of
from tests.support.hooks import built_hook, this_build
from tests.support.jobs import Job, forked, unique_name, watched, with_word
from tests.support.server import wait_until

COMPILER = """#!/bin/sh
echo started >> {folder}/starts
while [ "$1" != -o ]; do shift; done
{action}
"""


class Node:
    """A cache with nothing in it, and a compiler that does as it is told."""

    def __init__(self, server, folder, monkeypatch):
        self.real = built_hook()
        self._server, self._folder = server, folder
        monkeypatch.setenv("RANKWATCH_CACHE_DIR", str(folder / "cache"))
        monkeypatch.setenv("CXX", str(folder / "compiler"))
        monkeypatch.setenv("RANKWATCH_HOOK", "auto")
        self.build = this_build()

    @property
    def compilations(self):
        starts = self._folder / "starts"
        return starts.read_text().count("started") if starts.exists() else 0

    def compiles_by(self, action):
        (self._folder / "compiler").write_text(COMPILER.format(folder=self._folder, action=action))
        (self._folder / "compiler").chmod(0o755)

    def has_a_copy(self):
        shutil.copytree(self.real.folder, self.build.folder)

    def run(self, *flags):
        """The hooks of a job, and its warnings, once it and all that it started have ended."""
        name = unique_name("build")
        command = watched(self._server.url, name, scenario("short"), *flags)
        job = run_watched(self._server, name, self._folder, command)
        assert len(self._server.events(name)) == 2 * 20
        return self.hooks_of(name), warnings_of(job)

    def hooks_of(self, name):
        return self._server.get(f"/api/v1/jobs/{name}/hosts")["hooks"]


@pytest.fixture
def node(server, tmp_path, monkeypatch):
    return Node(server, tmp_path, monkeypatch)


def test_one_process_builds_it_for_the_next_run_and_the_job_does_not_wait(node, server, tmp_path):
    if builder.free_memory_bytes() < builder.NEEDED_MEMORY_BYTES:
        pytest.skip("with so little memory, nothing is built in the background")
    node.compiles_by(f'until [ -e {tmp_path}/go ]; do sleep 0.1; done; cp {node.real.library} "$2"')
    name = unique_name("first")
    with Job(tmp_path, watched(server.url, name, scenario("short", ranks=4))) as job:
        assert job.wait() == 0, job.output
        wait_for_status(server, name)
        assert (node.hooks_of(name), warnings_of(job)) == ({"python": 4}, [])
        wait_until(lambda: node.compilations)
        [process] = with_word(job.processes(), "rankwatch-builder")
        assert os.sched_getscheduler(process.pid) == os.SCHED_IDLE or process.nice() == 19
        process.kill()  # as a scheduler may, when the job is over
    node.compiles_by(f'cp {node.real.library} "$2"')
    # The other tests' load would starve a builder that takes only idle time.
    builder.build_now(node.build)
    assert (node.run(), node.compilations) == (({"native": 2}, []), 2)


def test_the_background_builder_ends_with_a_tested_library(node, monkeypatch):
    node.compiles_by(f'cp {node.real.library} "$2"')
    monkeypatch.setattr(builder, "_stand_back", lambda: None)
    monkeypatch.setattr(sys, "argv", [str(node.build.torch_folder)])
    node.build.folder.mkdir(parents=True)
    for needed_bytes, is_built in ((1 << 60, False), (0, True)):
        monkeypatch.setattr(builder, "NEEDED_MEMORY_BYTES", needed_bytes)
        builder.build_in_background()
        assert builder.is_built(node.build) == is_built
    assert sorted(each.name for each in node.build.folder.iterdir()) == [
        "rankwatch_hook.so",
        "sha256",
    ]


def test_without_a_compiler_the_python_hook_serves_and_only_a_forced_choice_warns(node):
    assert node.run() == ({"python": 2}, [])
    hooks, [warning] = node.run("--hook", "native")
    assert (hooks, "`rankwatch doctor` builds it" in warning) == ({"python": 2}, True)
    assert not node.build.folder.exists()
    check = check_native()
    assert (check.result, "CXX names" in check.detail) == ("warn", True)


def test_a_setting_forces_the_python_hook(node):
    node.has_a_copy()
    assert node.run("--hook", "python") == ({"python": 2}, [])


@pytest.mark.parametrize(
    ("action", "trouble", "detail"),
    [
        ("echo no such header; exit 1", "does not compile", "no such header"),
        ('echo not a library > "$2"', "failed its self-test", "cannot use the native hook"),
    ],
)
def test_a_build_that_fails_is_never_loaded_nor_tried_at_every_run(node, action, trouble, detail):
    node.compiles_by(action)
    check = check_native()
    assert (check.result, trouble in check.detail) == ("warn", True)
    assert detail in node.build.failure.read_text()
    assert (node.run(), node.compilations) == (({"python": 2}, []), 1)


def test_a_library_that_was_cut_short_is_not_loaded_and_doctor_builds_it_again(node):
    node.has_a_copy()
    os.truncate(node.build.library, 20_000)
    assert node.run() == ({"python": 2}, [])
    node.compiles_by(f'cp {node.real.library} "$2"')
    assert [check_native().result for _ in range(2)] == ["ok", "ok"]
    assert (builder.is_built(node.build), node.compilations) == (True, 1)


def test_a_library_that_others_can_replace_is_refused(node):
    node.has_a_copy()
    node.build.check()
    node.build.folder.chmod(0o777)
    with pytest.raises(PermissionError, match="another user can change"):
        node.build.check()


def test_each_torch_python_and_source_has_a_build_of_its_own(tmp_path, monkeypatch):
    def folder_for(place, version):
        (tmp_path / place / "lib").mkdir(parents=True)
        (tmp_path / place / "lib" / "libtorch_cpu.so").touch()
        (tmp_path / place / "version.py").write_text(version)
        return Build(str(tmp_path / place)).folder

    folders = [folder_for("first", "2.13.0"), folder_for("newer", "2.14.0")]
    assert folder_for("moved", "2.13.0") == folders[0]
    source = shutil.copytree(SOURCE, tmp_path / "source")
    monkeypatch.setattr(f"{Build.__module__}.SOURCE", source)
    (source / "ring.h").write_text("// another")
    folders.append(folder_for("source", "2.13.0"))
    monkeypatch.setattr(sys, "hexversion", sys.hexversion + 1)
    folders.append(folder_for("python", "2.13.0"))
    assert len(set(folders)) == 4
    with pytest.raises(NotBuiltError, match="headers are not in"):
        Build(str(tmp_path / "first")).compiler()


@pytest.mark.parametrize(
    ("line", "files", "free_bytes"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/step/memory.current": 1}, 9000 << 10),
        ("0::/job/step", {"job/memory.max": 5000, "job/memory.current": 2000}, 3000),
        (
            "4:memory:/outside",
            {"memory/memory.limit_in_bytes": 700, "memory/memory.usage_in_bytes": 100},
            600,
        ),
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(tmp_path, line, files, free_bytes):
    files = files | {"self/cgroup": line, "meminfo": "MemFree: 1 kB\nMemAvailable: 9000 kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert builder.free_memory_bytes(tmp_path, tmp_path) == free_bytes


def test_ranks_on_different_hooks_agree_on_every_operation(node, server, tmp_path):
    node.has_a_copy()
    script = tmp_path / "mixed.py"
    script.write_text(
        "import os, runpy\n"
        "os.environ['RANKWATCH_HOOK'] = 'python' if os.environ['RANK'] == '1' else 'native'\n"
        f"runpy.run_path({json.dumps(str(Path(SCRIPTS, 'operations.py')))})"
    )
    name = unique_name("mixed")
    run_watched(server, name, tmp_path, watched(server.url, name, forked(3, script)))
    assert node.hooks_of(name) == {"native": 2, "python": 1}
    health = server.health(name)
    assert (health["findings"], health["dropped_events"]) == ([], 0)
