"""Jobs under a real Slurm and a real mpirun. `make test-slurm` runs them in namespaces.

Both listen on every interface, so these tests refuse to run unless loopback is the only one. A PID
namespace ends whatever they leave.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.slurm.cluster import Cluster
from tests.support.server import ServerProcess

TOKEN = "the-clusters-token"


@pytest.fixture(scope="session")
def _loopback_only():
    links = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True).splitlines()
    if os.getpid() != 1 or any("LOOPBACK" not in link for link in links):
        pytest.exit("run these with `make test-slurm`, which cuts them off the network", 1)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@pytest.fixture(scope="session")
def server(_loopback_only, tmp_path_factory):
    flags = ("--host", "0.0.0.0", "--token", TOKEN, "--hang-after", "2", "--startup-after", "15")
    with ServerProcess(tmp_path_factory.mktemp("server"), *flags) as running:
        running.url = f"http://127.0.0.1:{running.port}"
        yield running
    assert "Traceback" not in running.log, running.log


@pytest.fixture(scope="session")
def _running_cluster(server):
    # Not in tmp_path, because sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, Cluster(Path(folder)) as running:
        running.environment |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RANKWATCH_SERVER": f"http://head:{server.port}",
            "RANKWATCH_TOKEN": TOKEN,
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
        yield running


@pytest.fixture
def cluster(_running_cluster, tmp_path):
    """The idle cluster. The test's folder has `train.py`."""
    shutil.copy(Path(__file__).with_name("train.py"), tmp_path)
    yield _running_cluster
    _running_cluster.shell("scancel --partition all")
    _running_cluster.wait_until_idle()
