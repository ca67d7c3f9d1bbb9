"""A test that is parametrized by `case` and `hook` gets that job's `outcome`."""

import pytest

from tests.nccl.harness import HANG_AFTER_S, STARTUP_AFTER_S, Harness
from tests.nccl.launching import search_path
from tests.nccl.selection import submit_selected
from tests.support.server import ServerProcess


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nccl")
    limits = ("--hang-after", str(HANG_AFTER_S), "--startup-after", str(STARTUP_AFTER_S))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", search_path())
        with ServerProcess(folder / "server", *limits) as server:
            running = Harness(folder, server)
            yield running
            running.close()
    assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="module")
def futures(request, harness):
    yield from submit_selected(request, harness)


@pytest.fixture
def outcome(request, harness, futures, case, hook):
    return (futures.get(request.node.nodeid) or harness.submit(case, hook)).result()
