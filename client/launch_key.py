"""Derives a key that all ranks of one launch share, and another job of the same name does not."""

import contextlib
import re
import socket
from collections.abc import Mapping
from pathlib import Path

from rankwatch.client.integrations import master_in
from rankwatch.protocol.names import content_id, storable

_MPI_JOB_IDS = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PALS_APID")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# With the frameworks' rendezvous, these are all that a key depends on.
LAUNCH_VARIABLES = (
    *_MPI_JOB_IDS, *_MPI_SIZES, "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "LOCAL_WORLD_SIZE",
    "WORLD_SIZE", "KUBERNETES_SERVICE_HOST",
)  # fmt: skip
# A rank and the job's size. Under Slurm, mpirun's ranks inherit the variables of its daemons.
LAUNCHER_RANKS_AND_SIZES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# The first that is set decides: a step may use fewer nodes than its allocation.
NODE_COUNT_VARIABLES = ("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
ALL_AND_LOCAL_RANK_COUNTS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALNRANKS"),
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)
_OWN_ADDRESS = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0|\[?::1?\]?")
_TCP_HOST = re.compile(r"tcp://([^/?]+):\d+")
_CLUSTER_SUFFIX = re.compile(r"\.([^.]+)\.svc(\..*)?$")
_SEARCHED_NAMESPACE = re.compile(r"^search\s+([^.\s]+)\.svc\.", re.MULTILINE)
_RESOLVER_SETTINGS = Path("/etc/resolv.conf")


def launch_key(environ: Mapping[str, str], rendezvous_url: str = "") -> str:
    """The launch's key. It leaves out torchrun's restart count, which can differ between hosts."""
    port = master_in(environ)[1] or _port_or_file(rendezvous_url)
    parts = [environ.get("SLURM_JOB_ID", ""), environ.get("TORCHELASTIC_RUN_ID", ""), port]
    if identity := _mpi_job_id(environ) or _master(environ, rendezvous_url):
        parts.insert(0, f"{content_id(identity):016x}")
    if environ.get("LOCAL_WORLD_SIZE", "?") == environ.get("WORLD_SIZE"):
        parts.append(socket.gethostname())
    return storable("/".join(parts), 200)


def launcher_spans_hosts(environ: Mapping[str, str]) -> bool:
    """Whether these variables show a job on several hosts. The NCCL plugin has the same test."""
    nodes = next((environ[name] for name in NODE_COUNT_VARIABLES if name in environ), "1")
    return nodes != "1" or any(
        total in environ and local in environ and environ[total] != environ[local]
        for total, local in ALL_AND_LOCAL_RANK_COUNTS
    )


def _port_or_file(url: str) -> str:
    """The URL's port or file name. Other hosts may know its host or folder by another name."""
    return "" if url.startswith("env:") else re.split("[:/]", url.partition("?")[0].rstrip("/"))[-1]


def _mpi_job_id(environ: Mapping[str, str]) -> str:
    """MPI's job id, unless it is a Slurm step's or a lone process's: a job can have many such."""
    job_id = next(filter(None, map(environ.get, _MPI_JOB_IDS)), "")
    is_alone = any(environ.get(name) == "1" for name in _MPI_SIZES)
    return "" if is_alone or job_id.startswith(("slurm.", "singleton.")) else job_id


def _master(environ: Mapping[str, str], rendezvous_url: str) -> str:
    """The host where the ranks meet, under launchers that give every rank the same name for it.

    Elsewhere it is left out, because hosts may know it by different names.
    """
    in_kubernetes = "KUBERNETES_SERVICE_HOST" in environ
    if "SLURM_JOB_ID" in environ or not (in_kubernetes or environ.keys() & _MPI_SIZES):
        return ""
    in_url = _TCP_HOST.match(rendezvous_url)
    host = master_in(environ)[0] or (in_url[1] if in_url else "")
    if _OWN_ADDRESS.fullmatch(host):  # Kubeflow tells only its master pod so
        host = socket.gethostname()
    if not host or not in_kubernetes:
        return host
    if suffix := _CLUSTER_SUFFIX.search(host):
        return f"{host[: suffix.start()]}.{suffix[1]}"
    namespace = _kubernetes_namespace()
    return f"{host.removesuffix(f'.{namespace}')}.{namespace}"


def _kubernetes_namespace() -> str:
    """Read the pod's namespace from resolv.conf, which it has even without a service account."""
    with contextlib.suppress(OSError):
        if match := _SEARCHED_NAMESPACE.search(_RESOLVER_SETTINGS.read_text(errors="replace")):
            return match[1]
    return ""
