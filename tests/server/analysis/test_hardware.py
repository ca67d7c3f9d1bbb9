"""Hardware evidence: which findings carry it, what they then advise, and the kind `hardware`."""

import signal

import pytest

from rankwatch.protocol.metadata import DeviceError, Error, HardwareEvent
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server.analysis import Finding, JobState, Limits
from rankwatch.server.analysis.hardware import is_hardware_fault
from rankwatch.server.analysis.hardware_evidence import with_hardware
from tests.server.analysis.scene import Scene, us

XID_79, THERMAL, OOM = ("xid", "79"), ("nvml", "thermal"), ("cgroup", "memory_limit")
MAYBE = "may be unrelated"


def report(scene, rank, what, text="figures", first_s=None, **fields):
    times = us(first_s or scene.now), us(scene.now)
    event = HardwareEvent(
        rank, [rank], what[0], "0000:a3:00", what[1], text, *times, "GPU 3", **fields
    )
    scene.tell(event)
    return event


def train(scene, seconds):
    for _ in range(seconds):
        scene.finish(scene.enter(scene.ranks))
        scene.wait(1)
    return scene.verdict


def codes(finding):
    return [entry["code"] for entry in finding.evidence.get("hardware", ())]


def kill(scene, rank=2, **how):
    scene.enter(set(scene.ranks) - {rank})
    scene.end([rank], **(how or {"signal": signal.SIGKILL}))


@pytest.mark.parametrize(
    ("source", "code", "text", "is_fault"),
    [
        *(("xid", code, "", True) for code in (48, 64, 74, 79, 94, 95, 119, 140)),
        *(("xid", code, "", False) for code in (13, 31, 32, 43, 45, 63, 109, 137, 154, 9999)),
        ("xid", 145, "RLW_CTRL Fatal XC0", True),
        ("xid", 145, "RLW_CTRL Nonfatal XC0", False),
        ("xid", "no number", "", False),
        ("nvml", "thermal", "", True),
        ("nvml", "warm", "", False),
        ("nvml", "of_a_newer_agent", "", False),
        ("infiniband", "down", "", True),
        ("ethernet", "disabled", "", False),
        *(("cgroup", code, "", False) for code in ("memory_limit", "oom_kill", "cpu_quota")),
        ("kernel", "oom_kill", "", False),
    ],
)
def test_whose_fault_it_is(source, code, text, is_fault):
    assert is_hardware_fault({"source": source, "code": code, "text": text}) is is_fault


def test_a_dead_rank_carries_its_own_gpu_s_xid():
    scene = Scene(4)
    report(scene, 2, ("xid", "45"))
    report(scene, 2, XID_79, "the line")
    kill(scene, signal=signal.SIGABRT)
    scene.wait(20)
    assert scene.history == [("dead_rank", [2], True)]
    assert scene.finding.summary.endswith(
        " GPU 3 on node2 reported Xid 79: the GPU has fallen off the bus."
    )
    assert scene.finding.advice.startswith("That points at the hardware")
    assert codes(scene.finding) == [79, 45]
    expected = {"host": "node2", "device": "0000:a3:00", "source": "xid", "text": "the line"}
    assert scene.finding.evidence["hardware"][0].items() >= expected.items()


def test_another_rank_s_fault_is_a_finding_of_its_own():
    scene = Scene(4)
    report(scene, 1, XID_79)
    kill(scene)
    death, hardware = (each.finding for each in scene.wait(5).records)
    assert (death.kind, codes(death)) == ("dead_rank", [])
    assert (hardware.kind, hardware.culprits, codes(hardware)) == ("hardware", [1], [79])


@pytest.mark.parametrize("what", [XID_79, OOM, ("infiniband", "flapped")])
def test_what_a_rank_has_long_survived_does_not_explain_its_death(what):
    scene = Scene(4)
    report(scene, 2, what)
    train(scene, 40)
    kill(scene)
    assert codes(scene.wait(3).records[0].finding) == []


@pytest.mark.parametrize("what", [THERMAL, ("cgroup", "cpu_quota"), ("xid", "45")])
def test_what_cannot_end_a_rank_does_not_explain_its_death(what):
    scene = Scene(4)
    report(scene, 2, what)
    kill(scene)
    assert codes(scene.wait(3).records[0].finding) == []


def test_a_memory_limit_explains_a_kill_but_not_an_exception():
    killed, raised = Scene(4), Scene(4)
    kill(killed)
    kill(raised, code=1, error=Error("ValueError", "bad label"))
    for scene in (killed, raised):
        report(scene, 2, OOM, "256 MiB")
        scene.wait(3)
    assert "killed by the cgroup's memory limit (256 MiB)" in killed.finding.summary
    assert killed.finding.advice.startswith("Ask for more memory")
    assert raised.finding.advice.startswith("Fix that exception")
    assert MAYBE in raised.finding.advice


def test_another_program_s_kill_in_a_shared_cgroup_is_left_out():
    scene = Scene(4)
    report(scene, 2, ("cgroup", "oom_kill"))
    kill(scene, signal=signal.SIGSEGV)
    scene.wait(3)
    assert codes(scene.finding) == []


@pytest.mark.parametrize(
    ("code", "message", "advice"),
    [
        ("31", "unspecified launch failure", "That points at the program"),
        ("48", "an illegal memory access was encountered", "That points at the hardware"),
        ("31", "uncorrectable ECC error encountered", "The GPU's memory had an ECC error"),
    ],
)
def test_an_xid_settles_a_cuda_error(code, message, advice):
    scene = Scene(2)
    scene.enter([0])
    scene.tell(DeviceError(1, us(scene.now), message))
    report(scene, 1, ("xid", code))
    scene.wait(5)
    assert scene.finding.advice.startswith(advice)


def test_evidence_that_comes_after_a_hung_job_was_ended_reaches_its_finding_once():
    scene = Scene(4)
    scene.enter([0, 1, 3])
    scene.wait(12)
    scene.end(scene.ranks, signal=signal.SIGTERM)
    scene.wait(2)
    assert (scene.finding.kind, codes(scene.finding)) == ("stall", [])
    told = [report(scene, 2, ("nvml", "unresponsive"))]
    scene.wait(2)
    assert scene.finding.advice.count(MAYBE) == 1
    told.append(report(scene, 2, XID_79))
    before = scene.wait(5).records
    assert codes(scene.finding) == [79, "unresponsive"]
    assert scene.finding.summary.count("node2") == 2
    assert scene.finding.advice.startswith("That points at the hardware")
    scene.job_state = JobState(4, Limits(), before, us(scene.now))
    scene.end(scene.ranks, signal=signal.SIGTERM)
    scene.tell(*told)
    assert scene.wait(5).records == before


def test_a_stopped_process_keeps_its_own_advice():
    scene = Scene(4)
    scene.enter([0, 1, 3])
    scene.heartbeats[2]["activity"] = Activity.STOPPED
    report(scene, 2, ("xid", "94"))
    assert MAYBE in scene.wait(12).records[0].finding.advice


def test_a_driver_that_was_only_slow_is_forgotten():
    scene = Scene(4)
    scene.enter([0, 1, 3])
    report(scene, 2, ("nvml", "unresponsive"))
    scene.wait(12)
    assert codes(scene.finding) == ["unresponsive"]
    report(scene, 2, ("nvml", "unresponsive"), is_over=True)
    scene.wait(30)
    assert codes(scene.finding) == []


def test_a_port_that_is_down_explains_a_transport_without_culprits():
    scene = Scene(4)
    scene.enter(scene.ranks)
    report(scene, 1, ("infiniband", "down"))
    transport = scene.wait(15).records[0].finding
    assert (transport.kind, codes(transport)) == ("transport", ["down"])
    assert "cable" in transport.advice
    assert "GLOO_SOCKET_IFNAME" not in transport.advice


def test_a_silent_host_carries_what_it_last_reported():
    scene = Scene(4)
    scene.wait(1)
    report(scene, 2, ("ethernet", "flapped"))
    scene.unheard.add(2)
    train(scene, 15)
    assert (scene.finding.kind, codes(scene.finding)) == ("silent", ["flapped"])


def test_a_mismatch_is_never_laid_to_the_hardware():
    scene = Scene(3)
    report(scene, 2, XID_79)
    scene.enter([0, 1], count=1)
    scene.enter([2], count=2)
    mismatch = scene.wait(12).records[0].finding
    assert (mismatch.kind, mismatch.culprits, codes(mismatch)) == ("mismatch", [2], [])


@pytest.mark.parametrize(
    ("what", "advice"),
    [
        (THERMAL, "Have that host's cooling"),
        (("nvml", "warm"), "Its own."),
        (("cgroup", "cpu_quota"), "Its own."),
    ],
)
def test_a_straggler_carries_what_slows_it_now(what, advice):
    scene = Scene(4)
    late = Finding(kind="straggler", halts=False, culprits=[2], summary="Late.", advice="Its own.")
    report(scene, 2, what)
    scene.wait(1)
    explained = with_hardware(scene.job_state.snapshot(), late)
    assert codes(explained) == [what[1]]
    assert explained.advice.startswith(advice)
    train(scene, 80)
    assert with_hardware(scene.job_state.snapshot(), late) == late


def test_a_throttled_gpu_degrades_the_job_until_it_is_over():
    scene = Scene(4)
    report(scene, 2, THERMAL, "400 of 1410 MHz")
    assert train(scene, 4).status == "degraded"
    assert scene.finding.summary == "GPU 3 on node2 is throttled by heat (400 of 1410 MHz)."
    report(scene, 2, THERMAL, first_s=1, is_over=True)
    assert train(scene, 7).status == "healthy"
    assert scene.history == [("hardware", [2], False)]


def test_a_broken_gpu_stays_reported_and_a_port_s_errors_expire():
    scene = Scene(4)
    report(scene, 1, ("nvml", "remap_failed"))
    report(scene, 2, ("infiniband", "errors"))
    train(scene, 90)
    assert scene.history == [("hardware", [1], True), ("hardware", [2], False)]


@pytest.mark.parametrize(
    "what", [("xid", "31"), ("xid", "63"), ("xid", "145"), OOM, ("cgroup", "cpu_quota"), ("x", "y")]
)
def test_a_job_s_own_doing_and_harmless_events_are_no_finding(what):
    scene = Scene(2)
    report(scene, 1, what)
    assert (train(scene, 30).status, scene.history) == ("healthy", [])


def test_many_failing_hosts_make_few_findings():
    scene = Scene(20)
    for rank in scene.ranks:
        report(scene, rank, ("infiniband", "errors"))
    train(scene, 10)
    assert [len(culprits) for _, culprits, _ in scene.history] == [1] * 7 + [13]
