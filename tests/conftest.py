"""What all tests share: one real server, and a client that hides no error."""

import os
from collections.abc import Iterator

import pytest

from tests.support.server import ServerProcess

# A developer's own settings would send the tests' jobs to a real server.
for _setting in ("SERVER", "TOKEN", "JOB", "DB", "HOST", "PORT", "HANG_AFTER", "STARTUP_AFTER"):
    os.environ.pop(f"RANKWATCH_{_setting}", None)
os.environ.pop("RANKWATCH_RECORD", None)
for _setting in ("READ_TOKEN", "PUBLIC_URL", "TLS_CERT", "TLS_KEY", "WEBHOOK"):
    os.environ.pop(f"RANKWATCH_{_setting}", None)
os.environ["RANKWATCH_STRICT"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="session")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ServerProcess]:
    """Shared, so give each test's job a name of its own."""
    flags = ("--hang-after", "2", "--startup-after", "8")
    with ServerProcess(tmp_path_factory.mktemp("server"), *flags) as running:
        yield running
    assert "Traceback" not in running.log, running.log
