"""Logs that state the cause in words. Each scenario has its first finding's kind and culprits."""

import json
import os
from datetime import datetime, timezone

import pytest

from tests.server.importers.files import (
    analyze,
    nccl_end,
    nccl_init,
    nccl_job,
    nccl_prefix,
    skipping,
    text,
    timeout,
    traceback_of,
    verdict,
    write,
)
from tests.server.importers.log_lines import (
    CLOSED,
    cancelled,
    deepspeed,
    fingerprint,
    nccl_warning,
    oom_kill,
    plain_traceback,
    pod,
    ras_text,
    spawned,
    torchrun,
    xid,
)
from tests.server.importers.test_logs import DECORATIONS, timeouts

RANKS = range(4)
DEAD, NOBODY_KNOWN = ("dead_rank", [2]), ("dead_rank", [])
BAD_BATCH = "ValueError: bad batch"
WATCHDOG = (
    "[rank2]:[E312 03:04:01.1 ProcessGroupNCCL.cpp:1895] [PG ID 0 PG GUID 0(default_pg) Rank 2] "
    "Process group watchdog thread terminated with exception: "
)
OOM_EVENT = "slurmstepd: error: Detected 1 oom_kill event in StepId=55.0. Some of the step tasks"
RETRY = "NET/IB : Got completion from peer 192.0.2.11<41877> with error 12, opcode 0, len 0"
NEW_RETRY = (
    "NET/IB: Got completion from peer 192.0.2.11<41877> with status=IBV_WC_RETRY_EXC_ERR(12) "
    "opcode=IBV_WC_SEND(0) vendor_err=129  hca mlx5_1"
)
ADDRESS = f"{nccl_prefix(2)}Bootstrap : Using eth0:192.0.2.11<0>"
NAME_A_HOST = ("mpirun", "pdsh", "kubernetes", "ray")
HUNG = nccl_job(0) + timeouts(RANKS)
SYSLOG = "Mar 21 02:00:00 {} kernel: "
NODE_1 = SYSLOG.format("node1")
MISSING = ["#0-0 (7be1) INCOMPLETE", "  Missing communicator data from 1 rank"]
RANK_2 = "-- GPU 0 managed by process 102 on node 192.0.2.11"
BEHIND = [
    "#0-0 (7be1) MISMATCH",
    "  Communicator ranks have different AllReduce operation counts",
    "  3 ranks have launched up to operation 9",
    f"  Rank 2 has launched up to operation 8 {RANK_2}",
]


def lost(*ranks):
    return [line for rank in ranks for line in traceback_of(rank, CLOSED)]


# By name: the lines, the answer, and words of its summary.
CAUSES = {
    "torchrun, killed": (torchrun({2: -9}, stopped=(0, 1, 3)), DEAD, "2 on node0"),
    "torchrun, its root cause only lost a peer": (
        lost(0) + torchrun({0: 1, 2: -11}, stopped=(1, 3)),
        DEAD,
        "SIGSEGV",
    ),
    "torchrun killed a rank that ignored SIGTERM": (
        lost(1) + torchrun({2: 3, 0: -9}, stopped=(0, 1)),
        DEAD,
        "status 3",
    ),
    "torchrun on a second host": (torchrun({10: -9}, first_rank=8), ("dead_rank", [10]), "KILL"),
    "torchrun without its summary": (torchrun({2: -9}, summary=False), DEAD, "SIGKILL"),
    "a local rank of a second host": (
        lost(8, 9) + torchrun({10: -9}, first_rank=8, summary=False),
        NOBODY_KNOWN,
        "Local rank 2",
    ),
    "an abort may be the watchdog's": (torchrun({2: -6}), NOBODY_KNOWN, "SIGABRT"),
    "a traceback without a rank": (
        plain_traceback(BAD_BATCH) + torchrun({2: 1}, stopped=(0, 1, 3)),
        DEAD,
        "bad batch) at train.py:77",
    ),
    "tracebacks without ranks, and all exit with 1": (
        plain_traceback(BAD_BATCH) + plain_traceback(CLOSED) + torchrun({0: 1, 1: 1}),
        NOBODY_KNOWN,
        "bad batch",
    ),
    "a caught exception before a kill": (
        plain_traceback("OSError: retrying") + torchrun({2: -9}),
        DEAD,
        "SIGKILL",
    ),
    "an exception while torchrun stops the rest": (
        torchrun({2: -9}, stopped=(0,))[:1]
        + traceback_of(0, "FileNotFoundError: /dev/shm/torch_1")
        + torchrun({2: -9}),
        DEAD,
        "SIGKILL",
    ),
    "a restart": (
        traceback_of(0, "KeyError: 1") + torchrun({0: 1}, summary=False) + torchrun({2: -9}),
        DEAD,
        "SIGKILL",
    ),
    "only a rank that lost its peer": (lost(1), NOBODY_KNOWN, "do not show"),
    "spawn, an exception": (spawned(2, BAD_BATCH), DEAD, "bad batch) at train.py:77"),
    "spawn quotes a rank that lost its peer": (spawned(1, CLOSED), NOBODY_KNOWN, "do not show"),
    "spawn, killed": (
        ["spawn.ProcessExitedException: process 2 terminated with signal SIGKILL"],
        DEAD,
        "SIGKILL",
    ),
    "DeepSpeed names its last rank": (deepspeed(-9), NOBODY_KNOWN, "SIGKILL"),
    "DeepSpeed, and the kernel's pid": ([*deepspeed(-9), oom_kill(102)], DEAD, "out of memory"),
    "DeepSpeed, and the peers' errors": (lost(0, 1, 3) + deepspeed(-9), DEAD, "SIGKILL"),
    "DeepSpeed, an exception": (traceback_of(2, BAD_BATCH) + deepspeed(1), DEAD, "bad batch"),
    "mpirun": (
        ["mpirun noticed that process rank 2 with PID 0 on node node1 exited on signal 9"],
        DEAD,
        "node1",
    ),
    "Slurm, a task for each rank": (
        [OOM_EVENT, "srun: error: node1: task 2: Out Of Memory", *lost(0, 1, 3)],
        DEAD,
        "memory",
    ),
    "Slurm, a task for each host": (
        [*torchrun({2: -9}), OOM_EVENT, "srun: error: node0: task 0: Out Of Memory"],
        DEAD,
        "memory",
    ),
    "Slurm, a task that may be a host": (
        [OOM_EVENT, "srun: error: node1: task 1: Out Of Memory"],
        NOBODY_KNOWN,
        "Task 1 on node1",
    ),
    "Slurm kills the rest": (
        [
            "srun: error: node1: task 2: Segmentation fault (core dumped)",
            "srun: Terminating StepId=55.0",
            "srun: error: node0: tasks 0-1: Killed",
        ],
        DEAD,
        "SIGSEGV",
    ),
    "Slurm cancels a step after its first failure": (
        ["srun: error: node1: task 1: Exited with exit code 1", cancelled("")],
        NOBODY_KNOWN,
        "Task 1 on node1 exited with status 1",
    ),
    "Slurm's time limit": (
        [cancelled(), *lost(0, 1, 3), *torchrun({2: -9})],
        NOBODY_KNOWN,
        "time limit",
    ),
    "a hang until the time limit": ([*timeouts((0, 1, 3)), cancelled()], ("stall", [2]), "Rank 2"),
    "an exception before the time limit": ([*traceback_of(2, BAD_BATCH), cancelled()], DEAD, "bad"),
    "preemption": ([cancelled(" DUE TO PREEMPTION")], NOBODY_KNOWN, "preempted"),
    "ECC": ([WATCHDOG + "CUDA error: uncorrectable ECC error encountered"], DEAD, "ECC"),
    "ECC, after a bystander's error": (
        [
            *traceback_of(0, "RuntimeError: CUDA error: unspecified launch failure"),
            WATCHDOG + "CUDA error: uncorrectable ECC error encountered",
        ],
        DEAD,
        "ECC",
    ),
    "a CUDA error before ranks had prefixes": (
        ["  what():  CUDA error: an illegal memory access", *torchrun({2: -6}, stopped=(0, 1))],
        DEAD,
        "illegal memory",
    ),
    "Xid, by pid": ([*HUNG, xid(79, 2, pid=102)], DEAD, "Xid 79 on GPU 0000:12:00: the GPU has"),
    "Xid, by bus and time": ([*HUNG, xid(48, 2, prefix=NODE_1)], DEAD, "double-bit"),
    "Xid, by bus alone": ([*HUNG, xid(48, 2)], ("transport", []), "all_reduce"),
    "Xid explains an abort": (
        [*nccl_job(0), *torchrun({2: -6}), xid(48, 2, pid=102)],
        DEAD,
        "Xid 48",
    ),
    "Xid, under a neighbour's pid": ([*HUNG, xid(79, 2, pid=103)], DEAD, "Xid 79"),
    "Xid, in syslog": ([*HUNG, xid(95, 2, prefix=SYSLOG.format("node1"))], DEAD, "Xid 95"),
    "Xid explains an exception": (
        [
            *nccl_job(0),
            *traceback_of(2, "RuntimeError: CUDA error: unknown error"),
            xid(79, 2, pid=102),
        ],
        DEAD,
        "fallen off",
    ),
    "Xid of another host": (
        [*HUNG, xid(79, 2, prefix=SYSLOG.format("node7"))],
        ("transport", []),
        "all_reduce",
    ),
    "Xid of another GPU": ([*HUNG, xid(79)], ("transport", []), "all_reduce"),
    "Xid of another program": ([*HUNG, xid(31, 2, pid=777)], ("transport", []), "all_reduce"),
    "Xid that only cleans up": ([*HUNG, xid(45, 2, pid=102)], ("transport", []), "all_reduce"),
    "Xid alone": ([xid(79, 2, pid=102)], NOBODY_KNOWN, "Xid 79"),
    "the kernel killed another program": (
        [*timeouts((0, 1, 3)), oom_kill(777)],
        ("stall", [2]),
        "Rank 2",
    ),
    "InfiniBand": (
        [*HUNG, ADDRESS, nccl_warning(0, RETRY)],
        ("transport", []),
        "between node0 and node1",
    ),
    "InfiniBand, one host's log": (
        [*nccl_init(0), nccl_warning(0, NEW_RETRY), *timeout(0)],
        ("transport", []),
        "between node0 and 192.0.2.11",
    ),
    "InfiniBand, to a rank that died": ([nccl_warning(0, RETRY), *torchrun({2: -9})], DEAD, "KILL"),
    "InfiniBand, without NCCL_DEBUG": (
        [
            WATCHDOG + "NCCL error: remote process exited or there was a network error",
            "ncclRemoteError: A call failed possibly due to a network error",
            "Last error:",
            RETRY,
            *torchrun({2: -6}),
        ],
        ("transport", []),
        "NET/IB",
    ),
    "shared memory": (
        [nccl_warning(2, "Error while creating shared memory segment nccl-shm-recv-1 (size 96)")],
        ("startup", []),
        "/dev/shm",
    ),
    "shared memory, without NCCL_DEBUG": (
        [
            *traceback_of(2, "torch.distributed.DistBackendError: NCCL error in: a.cpp:77"),
            "[rank2]: Last error:",
            "[rank2]: Error while creating shared memory segment /dev/shm/nccl-aB (size 96)",
        ],
        ("startup", []),
        "/dev/shm",
    ),
    "the rendezvous": (
        [
            *plain_traceback("DistStoreError: Timed out after 601 seconds. 3/4 clients joined."),
            *torchrun({0: 1}),
        ],
        ("startup", []),
        "3/4 clients",
    ),
    "DETAIL": (
        traceback_of(0, fingerprint(0, 32, 2, 16)) + torchrun({0: 1}),
        ("mismatch", [2]),
        "shape [16]",
    ),
    "DETAIL, one against one": (spawned(3, fingerprint(3, 32, 0, 16)), ("mismatch", []), "[16]"),
    "RAS, a dead process": (
        ras_text(
            [
                *("DEAD", "  1 job process is considered dead (unreachable via the RAS network)"),
                *("  Process 102 on node 192.0.2.11 managing GPU 0", ""),
                *MISSING,
                f"  Rank 2 {RANK_2}",
            ]
        ),
        DEAD,
        "declared dead",
    ),
    "RAS, no answer": (ras_text([*MISSING, f"  Rank 2 {RANK_2}"]), ("stall", [2]), "not answering"),
    "RAS, behind twice": (ras_text((), BEHIND) * 2, ("stall", [2]), "all_reduce"),
    "broadcasts that timed out far apart": (
        nccl_job(0)
        + [line for r, seq in enumerate((31, 4, 27, 6)) for line in timeout(r, seq, "BROADCAST")],
        ("transport", []),
        "rank 1 furthest behind, in broadcast #4",
    ),
    "lost lines of a start-up that succeeded": (
        nccl_init(0, 8, complete=False) + nccl_init(1, 8) + timeouts((0, 1)),
        ("stall", []),
        "all_reduce #6",
    ),
    "one rank's timeout alone": (timeout(1), ("stall", []), "Rank 1 entered"),
}


@pytest.fixture
def judge(tmp_path):
    return lambda lines: analyze(write(tmp_path, {"job.out": text(lines)}))


@pytest.mark.parametrize("name", CAUSES)
def test_the_cause_is_named_with_its_lines(judge, name):
    lines, answer, words = CAUSES[name]
    health = judge(lines)
    assert verdict(health) == [answer], health
    finding = health["findings"][0]
    assert words in finding["summary"]
    assert health["status"] in ("hung", "failed")
    assert finding["evidence"]["lines"]
    for cited in finding["evidence"]["lines"]:
        assert lines[cited["line"] - 1].strip().startswith(cited["text"].rstrip("…"))


# The others change what lines say: all become local rank 0's, or lose a host's name or a quote.
@pytest.mark.parametrize(
    "decoration", sorted(DECORATIONS.keys() - {"srun and torchrun", "table", "json"})
)
def test_decoration_changes_no_answer(tmp_path, decoration):
    answers = {}
    for name, (lines, _, _) in CAUSES.items():
        if not name.startswith("RAS") or decoration in ("crlf", "bom", "utf16", "kubernetes"):
            files = {"job.out": DECORATIONS[decoration](lines)}
            answers[name] = verdict(analyze(write(tmp_path, files)))[0]
    for name, (kind, culprits) in answers.items():
        if decoration in NAME_A_HOST:  # then a local rank need not be the global one
            assert set(culprits) <= set(CAUSES[name][1][1]), name
        else:
            assert (kind, culprits) == CAUSES[name][1], name


@pytest.mark.parametrize("form", ["describe", "yaml", "json"])
def test_a_pod_that_ran_out_of_memory(judge, form):
    health = judge(pod(form))
    assert verdict(health) == [DEAD]
    assert "Rank 2 on train-worker-1" in health["findings"][0]["summary"]
    assert verdict(judge(pod(form, gpus=8))) == [NOBODY_KNOWN]  # its RANK is that of its node
    assert "evicted" in judge(pod(form, reason="Evicted"))["findings"][0]["summary"]


def test_a_pod_s_ranks_are_those_that_logged_under_its_name(judge):
    assert verdict(judge(HUNG + pod("table", "node1")))[0][0] == "dead_rank"
    assert verdict(judge(nccl_job(0) + pod("table", "node1"))) == [("dead_rank", [2, 3])]


@pytest.mark.parametrize(("code", "blame"), [(79, "hardware"), (31, "program")])
def test_an_xid_says_whose_fault_it_is(judge, code, blame):
    (finding,) = judge([*HUNG, xid(code, 2, pid=102)])["findings"]
    assert f"points at the {blame}" in finding["advice"]
    assert "bus id" not in finding["advice"]
    (hardware,) = finding["evidence"]["hardware"]
    assert (hardware["host"], hardware["device"], hardware["code"]) == ("node1", "0000:12:00", code)


def test_hosts_share_pci_addresses(tmp_path):
    job = text(line.replace("busId 12", "busId 10") for line in HUNG)
    write(tmp_path, {"job.out": job, "dmesg.txt": xid(79, 0, prefix="[Sat Mar 21 02:00:00 2026] ")})
    health = analyze(tmp_path)
    assert verdict(health) == [("transport", [])]
    assert "dmesg.txt:1 also says: Xid 79" in health["note"]
    (tmp_path / "dmesg.txt").rename(tmp_path / "dmesg-node1.txt")
    health = analyze(tmp_path)
    assert verdict(health) == [DEAD]
    assert "check that it is of this run" in health["findings"][0]["advice"]


@pytest.mark.parametrize("job", [HUNG, [*nccl_job(0), *torchrun({2: -6})]])
@pytest.mark.parametrize("prefix", ["[912.1] ", "Mar 20 11:00:00 node1 kernel: "])
@pytest.mark.parametrize("pid", [None, 777])
def test_an_xid_that_fits_only_by_its_bus_id_is_noted_and_not_blamed(tmp_path, job, prefix, pid):
    without = analyze(write(tmp_path, {"job.out": text(job)}))["findings"]
    health = analyze(write(tmp_path, {"dmesg-node1.txt": xid(79, 2, pid=pid, prefix=prefix)}))
    assert [each["summary"] for each in health["findings"]] == [each["summary"] for each in without]
    assert "hardware" not in health["findings"][0]["evidence"]
    if job is HUNG:
        assert "neither a pid nor a time ties the line to this run" in health["note"]


def test_an_old_xid_does_not_hide_the_same_one_of_this_job(judge):
    old = xid(79, 2, prefix="Feb  2 02:00:00 node1 kernel: ")
    assert verdict(judge([*HUNG, old, xid(79, 2, prefix=NODE_1)])) == [DEAD]


def test_an_xid_of_another_day_is_left_out(tmp_path):
    old = xid(79, 2, prefix="Feb  2 02:00:00 node1 kernel: ")
    health = analyze(write(tmp_path, {"job.out": text(HUNG), "syslog": old}))
    assert verdict(health) == [("transport", [])]
    assert "other days" in health["note"]


def test_a_job_that_finished_is_not_failed_by_what_lies_beside_it(judge):
    lines = [*nccl_job(), *plain_traceback("OSError: retrying"), *map(nccl_end, RANKS), xid(79, 2)]
    health = judge(lines)
    assert (health["status"], verdict(health)) == ("finished", [])


@pytest.mark.parametrize("error", ["OSError: retrying", "RuntimeError: CUDA out of memory"])
def test_an_exception_after_which_the_job_went_on_is_only_noted(judge, error):
    health = judge([*plain_traceback(error), *nccl_job(20)])
    assert (health["status"], verdict(health)) == ("unknown", [])
    assert f"job.out:4 has an error that may have been caught: {error}" in health["note"]
    assert verdict(judge([*plain_traceback(error), *HUNG])) == [("transport", [])]
    assert verdict(judge([*nccl_job(20), *plain_traceback(error)])) == [NOBODY_KNOWN]


def test_a_file_for_each_rank_needs_no_prefixes(tmp_path):
    files = {f"rank_{r}.log": text(plain_traceback(BAD_BATCH if r == 2 else CLOSED)) for r in RANKS}
    assert verdict(analyze(write(tmp_path, files))) == [DEAD]


def test_the_kernel_s_kill_of_another_program_explains_nothing(judge):
    kill = oom_kill(777).replace("python", "firefox")
    assert "memory" not in judge([*torchrun({2: -9}), kill])["findings"][0]["summary"]


def test_an_unrelated_traceback_does_not_outrank_dumps(tmp_path):
    files = skipping() | {"pip.log": text(plain_traceback("OSError: no wheel"))}
    assert verdict(analyze(write(tmp_path, files))) == [("stall", [2])]


def test_one_ras_report_does_not_show_that_a_wait_lasted(judge):
    health = judge(ras_text((), BEHIND))
    assert (health["status"], verdict(health)) == ("unknown", [])
    assert "no sign of rank 2" in health["note"]


@pytest.mark.parametrize(("nodes", "expected"), [(1, [("stall", [2])]), (2, [])])
def test_ras_pairs_are_placed_by_their_gpus_on_one_host_only(judge, nodes, expected):
    pair = [
        *("#1-0 (78ca) MISMATCH", "  Communicator ranks have different AllReduce operation counts"),
        "  Rank 1 has launched up to operation 3 -- GPU 3 managed by process 103 on node a",
        "  Rank 0 has launched up to operation 2 -- GPU 2 managed by process 102 on node a",
    ]
    lines = ras_text((), pair)
    lines[14:15] = [
        f"  0  1  {nodes}  4  4  4  RUNNING  OK",
        "  1  2  1  2  2  4  RUNNING  MISMATCH",
    ]
    assert verdict(judge(lines * 2)) == expected


def test_the_watchdog_s_stack_gives_the_call_site(judge):
    def stack(rank):
        return [
            f"[rank{rank}]:[E321 02:07:08.4 a.cpp:733] Stack trace of the failed collective: ",
            "#0 all_reduce from /env/site-packages/torch/distributed/distributed_c10d.py:3068",
            "#1 reduce from /env/site-packages/trainer/sync.py:5",
            "#2 log_loss from /job/train.py:41",
            "#3 <module> from /job/train.py:90",
        ]

    health = judge([line for rank in (0, 1, 3) for line in timeout(rank) + stack(rank)])
    assert "all_reduce #6 of group 0 at train.py:41 in log_loss" in health["findings"][0]["summary"]


def test_a_job_is_dated_by_its_lines_even_if_its_file_is_not(tmp_path):
    path = write(tmp_path, {"job.out": text(torchrun({2: -9}))}) / "job.out"
    os.utime(path, (0, 0))
    started = datetime.fromtimestamp(analyze(path)["started_us"] / 1e6, timezone.utc)
    assert started.isoformat().startswith("2026-03-12T03:14:20")


def test_lines_are_numbered_as_in_an_editor(tmp_path):
    progress = "".join(f"\r{step}%" for step in range(100)) + "\n" + "step\n" * 400_000
    health = analyze(write(tmp_path, {"job.out": progress + text(torchrun({2: -9}))}))
    assert health["findings"][0]["evidence"]["lines"][0]["line"] == 400_002


def test_docker_s_json_lines(tmp_path):
    records = [json.dumps({"log": f"{line}\n"}) for line in spawned(2, BAD_BATCH)]
    health = analyze(write(tmp_path, {"job.out": text(records)}))
    assert "bad batch) at train.py:77" in health["findings"][0]["summary"]


def test_secrets_in_cited_lines_are_masked(judge):
    health = judge(traceback_of(2, "OSError: cannot read https://ann:hunter2@host/a"))
    assert verdict(health) == [DEAD]
    assert "hunter2" not in json.dumps(health)
