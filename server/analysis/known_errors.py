"""The error messages that we know: what each means, whose fault it is, and what to do.

Live findings and imported logs share this table. A new message is one row. The first match counts.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from rankwatch.server.analysis.wording import sentence

Blame = Literal[
    "hardware",
    "program",
    "memory",  # of the host or the device
    "setup",  # of the host or the container
    "network",
    "rendezvous",  # some process never came
    "scheduler",  # or a person: the job was stopped from outside
    "peer",  # this rank only lost another
    "timeout",  # this rank only waited for another
    "unknown",
    "nobody",  # the message reports no fault of its own
]


@dataclass(frozen=True)
class KnownError:
    pattern: str  # searched for in "Type: message", in a line of a log, or in a signal's name
    meaning: str
    blame: Blame
    advice: str

    @property
    def explanation(self) -> str:
        return f"{sentence(self.meaning)} {self.advice}"


OWN_EXCEPTION_ADVICE = "Fix that exception. The other ranks' errors only follow from it."

HARDWARE_ADVICE = (
    "That points at the hardware, not the program. Restart the job without that host, and have "
    "the GPU reset and checked."
)
NVLINK_ADVICE = (
    "That points at the hardware, not the program. Check `nvidia-smi nvlink -e` and the kernel "
    "log: the bad GPU can be another one on that host."
)
_KERNEL = (
    "That points at the program. CUDA_LAUNCH_BLOCKING=1 shows which kernel failed. Suspect the "
    "hardware only if it is the same GPU each time."
)
_EITHER = (
    "That can be the program or the hardware. CUDA_LAUNCH_BLOCKING=1 shows which kernel failed. "
    "If the same GPU fails again, look for an Xid in its host's kernel log."
)
_REPEATS = (
    "That can be the program or the hardware. Suspect the hardware if it is the same GPU each time."
)
HOST_MEMORY_ADVICE = (
    "Ask for more memory (Slurm's --mem, or the container's limit), or use less: each DataLoader "
    "worker and each checkpoint that is gathered on the CPU counts."
)
_SHARED_MEMORY = (
    "Enlarge it: `docker run --shm-size=8g` or --ipc=host, or in Kubernetes an emptyDir with "
    "medium: Memory at /dev/shm. Files left there by dead jobs count too."
)
_FABRIC = (
    "If the peer was still running, check both hosts' ports, cables and switch (ibstat, "
    "ib_write_bw), and on RoCE NCCL_IB_GID_INDEX. A larger NCCL_IB_TIMEOUT rides out congestion."
)
_ABSENT = (
    "Read the output of the hosts that did not join. Check that all were started, with the same "
    "world size, and that each reaches MASTER_ADDR and MASTER_PORT."
)
_OTHER_LOGS = "Add the output of the other ranks and of the launcher, and the hosts' kernel logs."
_RESUME = "No rank is to blame. Resume from the last checkpoint."
_TORCH = r"^(Runtime|Dist\w*)Error.*"

GRADED_XIDS = range(144, 151)  # NVLink 5's, whose lines say "Fatal" or "Nonfatal"

# fmt: off
KNOWN_ERRORS = [KnownError(*row) for row in (
    # The NVIDIA driver's codes, as in its Xid catalog.
    (r"^Xid 79\b", "the GPU has fallen off the bus", "hardware", HARDWARE_ADVICE),
    (r"^Xid (48|171|172)\b", "the GPU's memory had a double-bit ECC error", "hardware",
     HARDWARE_ADVICE),
    (r"^Xid 94\b", "the GPU's memory had a contained ECC error", "hardware", HARDWARE_ADVICE),
    (r"^Xid (95|140)\b", "the GPU's memory had an uncontained or unrecovered ECC error",
     "hardware", HARDWARE_ADVICE),
    (r"^Xid 64\b", "the GPU failed to retire bad memory", "hardware", HARDWARE_ADVICE),
    (r"^Xid \d+ Nonfatal", "the GPU corrected an error on an NVLink", "nobody", ""),
    (r"^Xid (74|136|14[4-9]|150)\b", "an NVLink failed", "hardware", NVLINK_ADVICE),
    (r"^Xid (119|120)\b", "the GPU's system processor (GSP) failed", "hardware", HARDWARE_ADVICE),
    (r"^Xid (62|169)\b", "a microcontroller in the GPU halted", "hardware", HARDWARE_ADVICE),
    (r"^Xid 143\b", "the GPU failed to initialise", "hardware", HARDWARE_ADVICE),
    (r"^Xid (158|167)\b", "the GPU or its PCIe link timed out fatally", "hardware",
     HARDWARE_ADVICE),
    (r"^Xid 54\b", "the GPU's auxiliary power is not connected", "hardware", HARDWARE_ADVICE),
    (r"^Xid 13\b", "a kernel hit an exception, such as an access out of range", "program", _KERNEL),
    (r"^Xid 31\b", "a kernel accessed an illegal address", "program", _KERNEL),
    (r"^Xid 43\b", "the GPU stopped a process's work after a software fault", "program", _KERNEL),
    (r"^Xid 137\b", "a kernel made an illegal access over NVLink", "program", _KERNEL),
    (r"^Xid (11|25|32|69|80)\b", "the GPU was sent invalid commands", "unknown", _REPEATS),
    (r"^Xid (8|46|109)\b", "the GPU stopped processing, and timed out", "unknown", _REPEATS),
    (r"^Xid 45\b", "the driver cleaned up after a process that had ended", "nobody", ""),
    (r"^Xid (63|156|160)\b", "the GPU set bad memory aside, and wants a reset", "nobody", ""),
    (r"^Xid 92\b", "the GPU corrects many single-bit ECC errors", "nobody", ""),
    (r"^Xid 121\b", "the GPU corrected an error on its link to the CPU", "nobody", ""),
    (r"^Xid 154\b", "the driver names the recovery that another Xid needs", "nobody", ""),
    (r"^Xid ", "the driver reported an error that NVIDIA's Xid catalog explains", "unknown",
     "Look the code up there, to learn whether it points at the hardware or the program."),
    # CUDA
    (r"uncorrectable ECC error|(?i:ECC_?UNCORRECTABLE)",
     "the GPU's memory had an ECC error that could not be corrected", "hardware", HARDWARE_ADVICE),
    (r"uncorrectable NVLink error|(?i:NVLINK_?UNCORRECTABLE)|peer GPU memory over nvlink",
     "an access over NVLink failed", "hardware", NVLINK_ADVICE),
    (r"GPU (is lost|has fallen off the bus)", "the GPU has fallen off the bus", "hardware",
     HARDWARE_ADVICE),
    (r"\nLast error:.*out of memory|Cuda failure.{0,8}out of memory|Failed to CUDA \w*alloc",
     "the GPU had no memory left for NCCL", "memory",
     "NCCL allocates outside PyTorch's cache, so leave some GPU memory free."),
    (r"(CUDA|HIP)( error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED",
     "the GPU ran out of memory", "memory",
     "Use a smaller batch, activation checkpointing or more sharding, and check that no other "
     "process holds that GPU."),
    (r"device-side assert|CUDA_ERROR_ASSERT", "an assertion in a kernel failed, most often on an "
     "index or a label that is out of range", "program", _KERNEL),
    (r"illegal memory access|misaligned address|CUDA_ERROR_(ILLEGAL|MISALIGNED)_ADDRESS",
     "a kernel accessed an illegal address", "program", _KERNEL),
    (r"CUDA error|CUDA_ERROR_|ncclUnhandledCudaError", "a CUDA call or an earlier kernel failed",
     "unknown", _EITHER),
    # The host
    (r"(failed to extend|shared memory (segment|file)) (/dev/shm/)?nccl-(?!.*No such file)"
     r"|posix_fallocate failed", "/dev/shm is too small for NCCL's buffers", "setup",
     _SHARED_MEMORY),
    (r"DataLoader worker.*Bus error|insufficient shared memory|unable to write to file </torch_"
     r"|unable to allocate shared memory", "/dev/shm is too small for the DataLoader's batches",
     "memory", _SHARED_MEMORY),
    (r"DataLoader worker.*signal: Killed",
     "a DataLoader worker was killed, most often for lack of memory", "memory", HOST_MEMORY_ADVICE),
    (r"^OOMKilled", "the container passed its memory limit (OOMKilled)", "memory",
     HOST_MEMORY_ADVICE),
    (r"^slurm.*(oom.kill event|Out Of Memory|xceeded.* memory limit)",
     "the job ran out of the memory that Slurm gave it", "memory", HOST_MEMORY_ADVICE),
    (r"^oom-kill|^MemoryError|DefaultCPUAllocator: (can't allocate|not enough) memory",
     "the host or the container ran out of memory", "memory", HOST_MEMORY_ADVICE),
    (r"Duplicate GPU detected|Multiple Ranks are using the same GPU", "two ranks use one GPU",
     "setup", "Call torch.cuda.set_device(LOCAL_RANK) first, and start one rank for each GPU."),
    (r"server socket has failed to listen|^(Runtime|Dist\w*)Error.*ddress already in use",
     "the rendezvous port is taken", "setup",
     "End the job that holds it, or choose another MASTER_PORT."),
    (r"ibv_(reg_mr|create_[cq][qp])\w* failed", "InfiniBand could not pin memory", "setup",
     "Lift the limit on locked memory: `ulimit -l unlimited`, or `--ulimit memlock=-1`."),
    # The network. Status 5 only says that an earlier request on the connection failed.
    (r"Got completion.{0,200}(status=|error )(12\b|IBV_WC_RETRY_EXC_ERR)",
     "InfiniBand gave up retrying, because the peer did not answer", "network", _FABRIC),
    (r"Got completion.{0,200}(status=|error )(13\b|IBV_WC_RNR_RETRY_EXC_ERR)",
     "InfiniBand gave up retrying, because the peer was not ready", "network", _FABRIC),
    (r"NET/IB.*(Got completion|async fatal event)", "an InfiniBand transfer failed", "network",
     _FABRIC),
    (r"(socket\w*Connect|Net ?: Connect).*(No route to host|unreachable|timed out)",
     "NCCL could not reach a peer's address", "network",
     "Set NCCL_SOCKET_IFNAME to an interface that all hosts share, and check the firewall."),
    (r"connectFullMesh failed", "Gloo could not connect the ranks to each other", "rendezvous",
     "Set GLOO_SOCKET_IFNAME to an interface that all hosts share, and check that all ranks run."),
    (r"clients joined|Timed out initializing process group|^RendezvousTimeoutError",
     "the rendezvous timed out before everyone had joined", "rendezvous", _ABSENT),
    (r"client socket has (timed out|failed to connect)",
     "the rendezvous at MASTER_ADDR could not be reached", "rendezvous",
     "Check that rank 0's host was started, and that this host reaches MASTER_ADDR and "
     "MASTER_PORT."),
    # Stops from outside
    (r"DUE TO TIME LIMIT|^DeadlineExceeded", "the job reached its time limit", "scheduler",
     "Ask for more time, or resume from the last checkpoint. If its output had stopped long "
     "before, it was hung: `rankwatch run` shows where."),
    (r"DUE TO (PREEMPTION|JOB REQUEUE)", "the job was preempted or requeued", "scheduler", _RESUME),
    (r"^slurm.*Node failure on|DUE TO NODE FAILURE", "a node of the job failed", "hardware",
     "`sinfo -R` and slurmctld's log say why. Restart the job without that node."),
    (r"^Evicted", "Kubernetes evicted the pod", "scheduler",
     "The pod's events say which resource its node lacked. Request more of it."),
    (r"^slurm.*CANCELLED AT", "the job was cancelled", "scheduler",
     "`sacct` shows who cancelled it. srun also does, when one of its tasks fails."),
    (r"^SIGHUP", "the terminal was closed", "scheduler", "Start the job under tmux or setsid."),
    (r"^SIG(TERM|INT|QUIT|USR\d)", "the signal came from outside", "scheduler",
     "Find what sent the signal: the scheduler, a person or another process."),
    # Other signals
    (r"^SIGKILL", "SIGKILL most often means that memory ran out", "unknown",
     "Look for the out-of-memory killer in that host's kernel log, then at the scheduler's "
     "limits."),
    (r"^SIGBUS", "SIGBUS most often means that /dev/shm is full, or a mapped file was cut",
     "unknown", "Check `df /dev/shm`, and run with PYTHONFAULTHANDLER=1."),
    (r"^SIG(SEGV|FPE|ILL)", "native code crashed", "program",
     "Read that rank's output, and run with PYTHONFAULTHANDLER=1."),
    (r"^SIGABRT", "native code aborted, as PyTorch's watchdog also does after a timeout", "unknown",
     "The lines before the abort say why."),
    # What the other ranks then print
    (r"op\.preamble\.length <= op\.nbytes", "Gloo received more data than this rank expected",
     "peer", "The ranks' sizes differ. TORCH_DISTRIBUTED_DEBUG=DETAIL shows whose."),
    (r"Watchdog caught|watchdog got stuck|" + _TORCH + r"(Timed out waiting|Operation timed out"
     r"|monitoredBarrier in|Socket Timeout|wait timeout after)", "it waited for another rank",
     "timeout", _OTHER_LOGS),
    (r"^Dist(Backend|Network|Store)Error(?!.*ncclInvalid(Argument|Usage))|^Collective(Error|Timeout)"
     r"|^Rendezvous(Connection|Closed)Error|^RuntimeError.*(gloo/transport|NCCL (error|comm)"
     r"|monitoredBarrier|Connection (closed|reset) by peer|Broken pipe)",
     "it lost a peer, which most often means that the peer had ended", "peer", _OTHER_LOGS),
)]
# fmt: on
_PATTERNS = [(re.compile(row.pattern, re.DOTALL), row) for row in KNOWN_ERRORS]


@lru_cache(1024)
def look_up(message: str) -> KnownError | None:
    return next((row for pattern, row in _PATTERNS if pattern.search(message[:2000])), None)


def xid_message(code: int, line: str) -> str:
    """What is looked up for an Xid. `line` is the kernel's, if that is known."""
    return f"Xid {code}" + " Nonfatal" * (code in GRADED_XIDS and "Nonfatal" in line)


def advice_on(message: str) -> str:
    """Returns what the table says of a message that names a cause, or else nothing."""
    known = look_up(message)
    names_a_cause = known and known.blame not in ("peer", "timeout", "nobody")
    return known.explanation if known and names_a_cause else ""
