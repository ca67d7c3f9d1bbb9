"""How fast, and in how much memory, `rankwatch analyze` reads a large job's files.

    python benchmarks/importing.py dumps [--ranks 1024] [--entries 2000] [--frames 0] [--alone]
    python benchmarks/importing.py log [--megabytes 1000]

`dumps` runs PyTorch's torchfrtrace on the same files, unless --alone: it needs about 5 GB. One rank
never enters the last collective. The files are made in a temporary folder and deleted afterwards.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SHARDS = 8
CULPRIT = 5
PATHS = ("/env/site-packages/torch/distributed/distributed_c10d.py", "/job/train.py")
START_NS = 1_750_000_000_000_000_000
UNPICKLE = """
import gc, pathlib, pickle, sys
gc.disable()
for path in pathlib.Path(sys.argv[1]).iterdir():
    pickle.loads(path.read_bytes())
"""


@dataclass(frozen=True)
class Run:
    cpu_s: float
    wall_s: float
    peak_mb: float
    output: str


def run(name: str, *command: str | Path) -> Run:
    began_s = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{name} failed:\n{text[-2000:]}")
    cpu_s = usage.ru_utime + usage.ru_stime
    result = Run(cpu_s, time.monotonic() - began_s, usage.ru_maxrss * 1024 / 1e6, text)
    print(f"{name:18} {cpu_s:6.1f} s CPU {result.wall_s:6.1f} s wall {result.peak_mb:7,.0f} MB")
    return result


def analyze(folder: Path) -> tuple[Run, dict]:
    command = (sys.executable, "-m", "rankwatch", "analyze", "--json", folder)
    result = run("rankwatch analyze", *command)
    return result, json.loads(result.output[result.output.index("{") :])


def entries_of(count: int, frames: int) -> list[dict]:
    """Each step has three collectives among a host's shards, and then one among all."""
    entries, seqs = [], [0, 0]
    for record in range(count):
        pg_id = int((count - 1 - record) % 4 != 0)
        seqs[pg_id] += 1
        shape = [4096, 1024 * (1 + record % 4)]
        entries.append(
            {
                "record_id": record,
                "pg_id": pg_id,
                "process_group": ("0", "default_pg"),
                "thread_name": "python",
                "thread_id": "1",
                "collective_seq_id": seqs[pg_id],
                "p2p_seq_id": 0,
                "op_id": seqs[pg_id],
                "profiling_name": "nccl:all_reduce",
                "time_created_ns": START_NS + record * 5_000_000,
                "input_sizes": [shape],
                "input_dtypes": ["BFloat16"],
                "output_sizes": [list(shape)],
                "output_dtypes": ["BFloat16"],
                "state": "completed",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": START_NS + (record + 1) * 5_000_000,
                "retired": True,
                "timeout_ms": 600_000,
                "is_p2p": False,
                "frames": [
                    {"name": "call", "filename": PATHS[depth > 1], "line": 10 + depth}
                    for depth in range(frames)
                ],
            }
        )
    entries[-1] |= {"state": "scheduled", "retired": False, "time_discovered_completed_ns": None}
    return entries


def write_dumps(folder: Path, ranks: int, entries: list[dict]) -> None:
    for first in range(0, ranks, SHARDS):
        name = str(1 + first // SHARDS)
        members = {"0": range(ranks), name: range(first, first + SHARDS)}
        config = {
            each: {"name": each, "desc": "default_pg" if each == "0" else "tp", "ranks": str([*r])}
            for each, r in members.items()
        }
        for entry in entries:
            if entry["pg_id"]:
                entry["process_group"] = (name, "tp")
        document = {"version": "2.10", "pg_config": config, "pg_status": {}}
        whole = pickle.dumps(document | {"entries": entries}, protocol=2)
        for rank in members[name]:
            short = rank == CULPRIT and pickle.dumps(document | {"entries": entries[:-1]}, 2)
            (folder / f"trace_{rank}").write_bytes(short or whole)


def compare_on_dumps(folder: Path, args: argparse.Namespace) -> None:
    write_dumps(folder, args.ranks, entries_of(args.entries, args.frames))
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    print(f"{args.ranks:,} dumps of {args.entries:,} entries, {megabytes:,.0f} MB")
    run("unpickling alone", sys.executable, "-c", UNPICKLE, folder)
    ours, health = analyze(folder)
    found = [(finding["kind"], finding["culprits"]) for finding in health["findings"]]
    assert found == [("stall", [CULPRIT])], found
    if not args.alone:
        theirs = run("torchfrtrace", Path(sys.executable).with_name("torchfrtrace"), folder)
        print(
            f"{theirs.cpu_s / ours.cpu_s:.1f} times as fast (target 4), in "
            f"1/{theirs.peak_mb / ours.peak_mb:.1f} of the memory (target 1/5)"
        )


def read_a_log(folder: Path, args: argparse.Namespace) -> None:
    """Every line is a collective, which is the most that a log can ask us to keep."""
    ranks = range(64)
    prefixes = [
        f"node{rank // 8}:{900 + rank}:{900 + rank} [{rank % 8}] NCCL INFO" for rank in ranks
    ]
    step = "".join(
        f"{prefixes[rank]} AllReduce: opCount 0 sendbuff 0x7f3a00000000 recvbuff 0x7f3a00000000 "
        f"count {1024 << size} datatype 9 op 0 root 0 comm 0x55b6aa64a990 [nranks=64] "
        "stream 0x55b6\n"
        for size in range(10)
        for rank in ranks
    )
    steps = -(-args.megabytes * 10**6 // len(step))
    with (folder / "slurm.out").open("w") as log:

        def on_all(what: str) -> None:
            for rank in ranks:
                about = f"comm 0x55b6aa64a990 rank {rank} nranks 64 cudaDev {rank % 8} busId 1000"
                log.write(f"{prefixes[rank]} {about} commId 0x1 - {what}\n")

        on_all("Init COMPLETE")
        for _ in range(steps):
            log.write(step)
        on_all("Destroy COMPLETE")
        print(f"a log of {log.tell() / 1e6:,.0f} MB with {steps * 640:,} collectives")
    _, health = analyze(folder)
    assert (health["status"], health["events"]) == ("finished", steps * 640), health["note"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["dumps", "log"])
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--entries", type=int, default=2000)
    parser.add_argument("--frames", type=int, default=0, help="in each entry's stack")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--megabytes", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (compare_on_dumps if args.what == "dumps" else read_a_log)(Path(folder), args)


if __name__ == "__main__":
    main()
