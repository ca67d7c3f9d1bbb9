"""The plugin under a stand-in for NCCL: each interface, a site's own plugin, and the sanitizers."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from rankwatch.client import job_folder
from rankwatch.client.agent.collect.ring_reader import RingReader, column
from rankwatch.client.integrations import nccl
from rankwatch.client.integrations.nccl import launching
from rankwatch.client.integrations.nccl.build import SOURCE, PluginBuild, compile_plugin
from rankwatch.client.settings import Settings
from rankwatch.protocol.vocabulary import Op, State
from tests.client.agent.scripted_job import in_namespaces
from tests.support.hooks import CACHE

HERE = Path(__file__).parent
SETTINGS = Settings(server="", job="job", record="/records")
CALLS = 3000


def compiled(name, *flags):
    """Kept for as long as the plugin's sources are the same."""
    source = HERE / name
    key = f"{PluginBuild().folder.name}-{source.stat().st_mtime_ns}" + "".join(flags)
    built = CACHE / "nccl-doubles" / key / source.stem
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        command = ["g++", "-std=c++17", "-pthread", f"-I{SOURCE}", *flags, source, "-o"]
        subprocess.run([*command, built.with_suffix(".new")], check=True)
        built.with_suffix(".new").rename(built)
    return built


@pytest.fixture
def variables(tmp_path, monkeypatch):
    """Those of `rankwatch run` on a host with a GPU, except that no agent can start."""
    monkeypatch.setenv("RANKWATCH_RING_DIR", str(tmp_path))
    given = launching.plugin_variables({"LD_PRELOAD": "libcuda.so.1"}, SETTINGS, pytest.fail)
    given[nccl.BROADCAST_VARIABLE] = "0"  # the driver's communicators span two hosts
    return given | {"RANK": "0", "WORLD_SIZE": "2", "RANKWATCH_PYTHON": "true"}


def drive(variables, version, calls=0, flags=()):
    command = [compiled("driver.cpp", *flags), str(version), str(calls)]
    if flags:  # ThreadSanitizer knows only some layouts of memory
        command = ["setarch", "-R", *command]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def recorded():
    (ring,) = Path(job_folder.folders_of(SETTINGS)[0]).glob("*.ring")
    rows = RingReader(str(ring)).read_rows(0)
    assert not rows.open
    return Counter(zip(column(rows.finished, "op"), column(rows.finished, "state"), strict=True))


def all_of(calls):
    return {(Op.ALL_REDUCE, State.COMPLETED): 2 * calls, (Op.CREATE_GROUP, State.COMPLETED): 2}


def test_a_setting_that_other_hosts_may_lack_is_not_changed(variables):
    drive(variables | {nccl.BROADCAST_VARIABLE: ""}, 6, CALLS)
    assert recorded()[Op.ALL_REDUCE, State.UNKNOWN] == 2 * CALLS


def test_a_later_rank_needs_no_room_for_the_rings_that_are_made(variables, tmp_path):
    """A fifth of the file system holds two rings and their links, and not three."""
    mount = f"mount -t tmpfs -o size=64m none {tmp_path}"
    script = f'{mount} && "$@" && RANK=1 "$@" && ls {tmp_path}/*'
    driver = [compiled("driver.cpp"), "6", "1"]
    command = [*in_namespaces(["--mount"], mount), "sh", "-c", script, "sh", *driver]
    assert subprocess.check_output(command, env=os.environ | variables).count(b".ring") == 2


@pytest.mark.parametrize("version", [4, 5, 8])
def test_each_interface_records_every_call(variables, version):
    done = drive(variables, version, CALLS)
    assert (done.stdout, done.stderr) == (f"loaded rankwatch v{min(version, 6)}\n", "")
    assert recorded() == all_of(CALLS)


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_sanitizers_find_nothing(variables, tmp_path, sanitizer):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    compile_plugin(tmp_path / "plugin.so", [*flags, "-O0"])
    variables |= {nccl.PLUGIN_VARIABLE: str(tmp_path / "plugin.so")}
    assert drive(variables, 6, CALLS, flags).stderr == ""
    assert recorded() == all_of(CALLS)


def with_site_plugin(variables, *flags):
    site = compiled("site_plugin.cpp", "-shared", "-fPIC", *flags)
    return variables | {nccl.SITE_PLUGIN_VARIABLE: str(site)}


def test_an_old_nccl_costs_one_line(variables):
    done = drive(variables, 3)
    assert done.stdout == "loaded nothing v0\n"
    assert (
        done.stderr == "rankwatch: NCCL's calls are not recorded: that needs NCCL 2.27 or later.\n"
    )


@pytest.mark.parametrize(("site_version", "nccl_version"), [(3, 3), (3, 6), (7, 8)])
def test_a_plugin_that_cannot_be_chained_runs_in_our_place(variables, site_version, nccl_version):
    done = drive(with_site_plugin(variables, f"-DVERSION={site_version}"), nccl_version)
    assert done.stdout == f"loaded site v{site_version}\n"
    assert done.stderr.count("\n") == 1


def test_no_place_for_the_ring_costs_one_line(variables):
    done = drive(variables | {launching.BASE_FOLDERS_VARIABLE: "/proc/nowhere"}, 6, 10)
    assert done.stderr.count("\n") == 1
    assert "The job goes on" in done.stderr


def test_no_compiler_costs_one_line_and_leaves_the_sites_plugin(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKWATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    said = []
    given = launching.plugin_variables({"LD_PRELOAD": "libcuda.so.1"}, SETTINGS, said.append)
    assert nccl.PLUGIN_VARIABLE not in given
    assert len(said) == 1
    assert "no-such-compiler" in said[0]


def test_the_sites_settings_in_nccls_own_file_stand(variables, tmp_path):
    path = tmp_path / "nccl.conf"
    path.write_text("# ours\nNCCL_PROFILER_PLUGIN=inspector\nNCCL_ALLGATHERV_ENABLE=1\n")
    given = launching.plugin_variables({"NCCL_CONF_FILE": str(path)}, SETTINGS, pytest.fail)
    assert given[nccl.SITE_PLUGIN_VARIABLE] == "inspector"
    assert given[nccl.BROADCAST_VARIABLE] == "1"


@pytest.mark.parametrize(
    "environ", [{"NCCL_PROFILER_PLUGIN": "None"}, {"RANKWATCH_NCCL_PLUGIN": "off"}]
)
def test_it_can_be_turned_off(variables, environ):
    assert launching.plugin_variables(environ, SETTINGS, pytest.fail) == {}
