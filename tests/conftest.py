"""What all tests share: one real server, and a client that hides no error."""

import os
import re
from pathlib import Path

import pytest

from tests.support.fast import FastOnly
from tests.support.hooks import CACHE, HOOKS, built_hook, hook_for

# A developer's own settings would send the tests' jobs to a real server.
for _setting in ("SERVER", "TOKEN", "JOB", "DB", "HOST", "PORT", "HANG_AFTER", "STARTUP_AFTER"):
    os.environ.pop(f"RANKWATCH_{_setting}", None)
for _setting in ("RECORD", "BLOCKS"):
    os.environ.pop(f"RANKWATCH_{_setting}", None)
for _setting in ("READ_TOKEN", "PUBLIC_URL", "TLS_CERT", "TLS_KEY", "WEBHOOK", "ON_HANG"):
    os.environ.pop(f"RANKWATCH_{_setting}", None)
os.environ["RANKWATCH_STRICT"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["RANKWATCH_CACHE_DIR"] = str(CACHE)
os.environ["RANKWATCH_HOOK"] = "python"  # unless a test asks for `hook`; so none starts a build

pytest.register_assert_rewrite("tests.nccl.cases")
collect_ignore = ["frameworks", "slurm"]  # each has a target of its own in the Makefile


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--thorough",
        action="store_true",
        help="also run the tests marked thorough, either_hook on both, and repeated jobs 100 times",
    )
    parser.addoption("--fast", action="store_true", help="skip the tests that start a process")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("fast"):
        config.pluginmanager.register(FastOnly())


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Leaves out the `thorough` tests and one hook of each `either_hook` test, to keep CI short."""
    if config.getoption("thorough"):
        return
    left_out = {item for item in items if item.get_closest_marker("thorough")}
    for item in items:
        if item.get_closest_marker("either_hook"):
            # Without the hook, a test has the same name on both.
            name = re.sub(rf"\b({'|'.join(HOOKS)})\b", "", item.name)
            if item.callspec.params["hook"] != hook_for(name):
                left_out.add(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """The hardware check runs where the other tests' packages are not installed."""
    if config.option.markexpr == "gpu" and collection_path.parent == Path(__file__).parent:
        return collection_path.name != "gpu"
    return None


@pytest.fixture(scope="session")
def server(tmp_path_factory: pytest.TempPathFactory):
    """Shared, so give each test's job a name of its own."""
    from tests.support.server import ServerProcess  # here, for the same reason

    flags = ("--hang-after", "2", "--startup-after", "8")
    with ServerProcess(tmp_path_factory.mktemp("server"), *flags) as running:
        yield running
    assert "Traceback" not in running.log, running.log


@pytest.fixture(scope="module", params=HOOKS)
def hook(request: pytest.FixtureRequest):
    """Runs a test once on each hook, which the jobs that it starts inherit."""
    if request.param == "native":
        built_hook()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANKWATCH_HOOK", request.param)
        yield request.param
