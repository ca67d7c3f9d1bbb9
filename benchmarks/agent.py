"""What the host's side costs: the agent, a recording, a process that joins no job, and an exit.

    python benchmarks/agent.py [--seconds 20] [steady gpus summaries flood record start exit]

The ranks are real processes that write real rings through the recorder, with no framework. With
`gpus` each also names a GPU of the rig's NVML model. The agent's figures include its NVML process.
"""

import argparse
import contextlib
import gc
import os
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import rankwatch
from rankwatch.cli.remote import RemoteError, get_json, job_path
from rankwatch.client import boot, session
from rankwatch.client.recorder.operation import Call
from rankwatch.demo.processes import run_server
from rankwatch.protocol.metadata import Group
from rankwatch.protocol.vocabulary import Dtype, Op, Reduction, State

sys.path.insert(0, str(Path(__file__).parents[1]))

RANKS = 8
_SUMMARIZED_WORLD = 4096  # a job so small reports every second, which costs the agent most
_WARM_UP_S = 4.0
_START_LIMIT_S = 60.0
_WINDOWS = 5
_RANKWATCH = [sys.executable, "-m", "rankwatch"]


def be_rank(rank: int, world_size: int, rate: float, count: int) -> None:
    gc.disable()
    rankwatch.init()
    joined = session.join(rank, world_size, os.__file__)
    assert joined is not None
    joined.report_process("python", {})
    recorder, members = joined.recorder, list(range(world_size))
    if "RIG_NVML" in os.environ:
        from tests.rig.health import bus_of, uuid_of

        recorder.writer.append_note("gpu", {"bus": bus_of(rank), "uuid": uuid_of(rank)})
    text = ",".join(map(str, members))
    groups = [recorder.add_group(Group(n + 1, str(n), text), members) for n in range(3)]
    sites = [recorder.sites.intern(f"train.py:{line} in main") for line in range(12)]
    sizes = random.Random(0).sample(range(1, 1 << 20), len(sites))
    calls = [Call(n, 4 * n, -1, 0, Op.ALL_REDUCE, Dtype.FLOAT32, Reduction.SUM) for n in sizes]
    began_s = time.monotonic()
    for number in range(count):
        kind = number % len(calls)
        operation = recorder.begin(groups[kind % len(groups)], calls[kind], sites[kind])
        if (early_s := began_s + number / rate - time.monotonic()) > 0.005:
            time.sleep(early_s)
        recorder.finish(operation, State.COMPLETED)
    print(time.monotonic(), flush=True)


def rank_command(rank: int, world_size: int, rate: float, count: int) -> list[str]:
    return [sys.executable, __file__, "--rank", *map(str, (rank, world_size, rate, count))]


def cpu_s(process: psutil.Process) -> float:
    folders = (Path(f"/proc/{each.pid}/task") for each in (process, *process.children()))
    tasks = (task for each in folders for task in each.glob("*/schedstat"))  # finer than ticks
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def share_of_a_core(process: psutil.Process, window_s: float) -> float:
    began_s, began_cpu_s = time.monotonic(), cpu_s(process)
    time.sleep(window_s)
    return (cpu_s(process) - began_cpu_s) / (time.monotonic() - began_s)


def measure_agent(label: str, rate: float, seconds: float, settings: dict[str, str]) -> int:
    """Returns the number of events."""
    count = int(rate * (_WARM_UP_S + seconds + 1))
    world_size = _SUMMARIZED_WORLD if label == "summaries" else RANKS
    job = f"{label}-{os.getpid()}"
    environ = os.environ | settings | {"RANKWATCH_JOB": job}
    ranks = [
        subprocess.Popen(
            rank_command(rank, world_size, rate, count), env=environ, stdout=subprocess.DEVNULL
        )
        for rank in range(RANKS)
    ]
    agent = wait_for_agent(job)
    time.sleep(_WARM_UP_S)
    shares = [share_of_a_core(agent, seconds / _WINDOWS) for _ in range(_WINDOWS)]
    resident_mb = sum(each.memory_info().rss for each in (agent, *agent.children())) / 1e6
    for rank in ranks:
        rank.wait()
    while agent.is_running() and agent.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.1)
    dropped = ""
    if url := settings.get("RANKWATCH_SERVER"):
        with contextlib.suppress(RemoteError):
            dropped = f", {get_json(url, job_path(job, 'health'))['dropped_events']} dropped"
    print(
        f"{label}: {RANKS} ranks, {RANKS * rate:,.0f} events/s: the agent takes "
        f"{statistics.median(shares):.2%} of a core (the median of {_WINDOWS} windows, from "
        f"{min(shares):.2%} to {max(shares):.2%}) and {resident_mb:.0f} MB{dropped}"
    )
    return RANKS * count


def modelled_gpus(folder: Path) -> dict[str, str]:
    from tests.rig.health import GpuFigures

    figures = GpuFigures(folder)
    for gpu in range(RANKS):
        figures.set(gpu, links=18)
    return figures.environment


def wait_for_agent(job: str) -> psutil.Process:
    deadline_s = time.monotonic() + _START_LIMIT_S
    while time.monotonic() < deadline_s:
        for each in psutil.process_iter(["cmdline"]):
            words = each.info["cmdline"] or ()
            if "rankwatch-agent" in words and words[0] != "/bin/sh" and _job_of(each) == job:
                return each
        time.sleep(0.1)
    raise SystemExit(f"no agent started within {_START_LIMIT_S:.0f} s")


def _job_of(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error):
        return process.environ().get("RANKWATCH_JOB")
    return None


def measure_start() -> None:
    def cpu_ms(program: str, environ: dict[str, str]) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-c", program], env=os.environ | environ, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return 1000 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)

    under_run = {
        "PYTHONPATH": os.path.dirname(boot.__file__),
        "RANKWATCH_HOME": str(Path(rankwatch.__file__).parents[1]),
    }
    for label, case in {
        "import rankwatch": ("import rankwatch", {}),
        "a process under `rankwatch run` that joins no job": ("pass", under_run),
    }.items():
        added_ms = [cpu_ms(*case) - cpu_ms("pass", {}) for _ in range(200)]
        low, median, high = statistics.quantiles(added_ms)
        print(f"{label}: {median:.1f} ms of CPU more (quartiles {low:.1f} and {high:.1f})")


def measure_exit() -> None:
    """From a script's last line to the command's end, with a server that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as mute:
        environ = os.environ | {"RANKWATCH_SERVER": f"127.0.0.1:{mute.getsockname()[1]}"}
        for label, prefix in (("init()", []), ("rankwatch run", [*_RANKWATCH, "run", "--"])):
            for length_s in (1, 4):
                command = [*prefix, *rank_command(0, 1, 100, 100 * length_s)]
                done = subprocess.run(
                    command,
                    env=environ | {"RANKWATCH_JOB": f"exit-{time.time_ns()}"},
                    capture_output=True,
                    check=True,
                )
                late_s = time.monotonic() - float(done.stdout)
                print(f"exit of a {length_s} s job under {label}: {late_s:.2f} s")


def main() -> None:
    parts = ("steady", "gpus", "summaries", "flood", "record", "start", "exit")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rank", nargs=4, type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        rank, world_size, rate, count = args.rank
        return be_rank(int(rank), int(world_size), rate, int(count))
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    chosen = args.parts or parts
    with tempfile.TemporaryDirectory() as folder:
        all_rates = {"steady": 100, "gpus": 100, "summaries": 100, "flood": 6250}
        if rates := {label: rate for label, rate in all_rates.items() if label in chosen}:
            with run_server() as server:
                get_json(server.url, "/healthz", timeout_s=120)
                for label, rate in rates.items():
                    settings = modelled_gpus(Path(folder, "nvml")) if label == "gpus" else {}
                    settings["RANKWATCH_SERVER"] = server.url
                    measure_agent(label, rate, args.seconds, settings)
        if "record" in chosen:
            events = measure_agent("record", 100, args.seconds, {"RANKWATCH_RECORD": folder})
            size = sum(path.stat().st_size for path in Path(folder).glob("*.rankwatch")) / events
            print(f"record: {size:.1f} bytes an event, {size * 800 * 3600 / 1e6:.0f} MB an hour")
    if "start" in chosen:
        measure_start()
    if "exit" in chosen:
        measure_exit()
    return None


if __name__ == "__main__":
    main()
