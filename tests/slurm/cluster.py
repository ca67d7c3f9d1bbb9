"""A real Slurm on this machine: munged, slurmctld, and one slurmd for each of three nodes.

Each node has a host name and a loopback address of its own. It needs the namespaces that
`make test-slurm` makes, since it mounts over /etc/hosts.
"""

import os
import subprocess
from pathlib import Path

from tests.support.jobs import job_environment
from tests.support.server import wait_until

NODES = ("node1", "node2", "node3")
_HOSTS = {"localhost": "127.0.0.1", "head": "127.0.0.10"} | {
    name: f"127.0.0.{11 + index}" for index, name in enumerate(NODES)
}
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
# A requeued job waits until its credential has expired, two minutes by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
ReturnToService=2
KillWait=5
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=node[1-3] Port=17001-17003 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._daemons: list[subprocess.Popen[bytes]] = []
        self.environment = job_environment(folder) | {"SLURM_CONF": str(folder / "slurm.conf")}

    def __enter__(self) -> "Cluster":
        folder = self._folder
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in _HOSTS.items()))
        subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
        # With 127.0.0.1 alone, the C library takes the machine to have no IPv4, and Slurm stops.
        subprocess.run(["ip", "address", "add", f"{_HOSTS['head']}/8", "dev", "lo"], check=True)
        subprocess.run(["hostname", "head"], check=True)
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        # Slurm only counts these files. The jobs run on Gloo.
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for name in ("gpu0", "gpu1"):
            (folder / name).touch()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = ("key-file", "munge.key"), ("socket", "munge.socket"), ("pid-file", "munge.pid")
        options = [f"--{flag}={folder / name}" for flag, name in (*files, ("seed-file", "seed"))]
        self._start("munged", ["munged", "--foreground", "--force", *options])
        wait_until((folder / "munge.socket").exists)
        self._start("slurmctld", ["slurmctld", "-D"])
        for node in NODES:
            script = f"hostname {node} && exec slurmd -D -N {node}"
            self._start(node, ["unshare", "--uts", "sh", "-c", script])
        self.wait_until_idle()
        return self

    def __exit__(self, *exception: object) -> None:
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def _start(self, name: str, command: list[str]) -> None:
        with (self._folder / f"{name}.log").open("wb") as log:
            self._daemons.append(
                subprocess.Popen(command, stdout=log, stderr=log, env=self.environment)
            )

    def shell(self, line: str, folder: Path | None = None, **variables: str):
        """Runs a line as a user would type it on the head node."""
        return subprocess.run(
            ["bash", "-c", line],
            cwd=folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=150,
        )

    def field(self, job_id: str, name: str) -> str:
        """A field of `scontrol show job`."""
        words = self.shell(f"scontrol show job {job_id}").stdout.split()
        return dict(word.partition("=")[::2] for word in words)[name]

    def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            if any(daemon.poll() is not None for daemon in self._daemons):
                logs = (f"{each.name}:\n{each.read_text()}" for each in self._folder.glob("*.log"))
                raise AssertionError("a daemon has stopped\n" + "\n".join(logs))
            return self.shell("sinfo -h -o '%D %t'").stdout == f"{len(NODES)} idle\n"

        wait_until(is_idle)
