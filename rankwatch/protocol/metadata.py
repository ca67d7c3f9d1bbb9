"""Metadata entries: a rank's process, groups, call sites, connections, stacks and ending.

An entry replaces the earlier one of its kind with the same `key`. Times are microseconds on the
host's monotonic clock. Readers ignore fields that they do not know, so new ones need defaults.
"""

from dataclasses import dataclass, field
from typing import Literal

MAX_SETTING_S = 10**7
HARDWARE_REFRESH_US = 30_000_000  # a hardware event that lasts is reported again after this

Phase = Literal[
    "rendezvous",
    "id_exchange",
    "create_group",
    "split_group",
    "create_communicator",
    "first_collective",
    "destroy_group",
    "fleet_init",
    # Parts of `create_group`, which only NCCL's logs give.
    "load_kernels",
    "bootstrap",
    "topology",
    "transports",
]


@dataclass(frozen=True, slots=True)
class Error:
    type: str
    message: str
    site: str = ""
    traceback: str = ""


@dataclass(frozen=True, slots=True)
class Group:
    id: int
    name: str
    members: str  # global ranks, as `names.format_ranks` writes them
    backend: str = ""
    description: str = ""
    timeout_s: float = 0.0
    site: str = ""

    @property
    def key(self) -> str:
        return str(self.id)


@dataclass(frozen=True, slots=True)
class Site:
    """A call site, or the name of a span."""

    id: int
    text: str  # the user's nearest line, or else the nearest library's
    path: str = ""
    stack: str = ""  # that line and the frames around it, innermost first, one on each line
    thread: str = ""  # empty if unknown, or if it works for the training thread, as autograd's does
    is_implicit: bool = False  # the framework communicates inside that line, as DDP in backward

    @property
    def key(self) -> str:
        return str(self.id)


@dataclass(frozen=True, slots=True)
class RankMetadata:
    rank: int

    @property
    def key(self) -> str:
        return f"{self.rank:07}"


@dataclass(frozen=True, slots=True)
class Process(RankMetadata):
    host: str
    pid: int
    started_us: int
    hook: str = "python"  # "none" when collectives cannot be seen
    joined: bool = True  # false for a process that was launched as this rank and has not joined
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    address: str = ""  # what the host's name resolves to; looked up when a connection is stuck
    hang_after_s: float = 0.0  # the job's own threshold, or 0 for the server's
    kill_after_s: float = 0.0  # how long a hang may last, or 0 if the rank is only observed


@dataclass(frozen=True, slots=True)
class Connection(RankMetadata):
    group: int
    phase: Phase
    state: Literal["started", "completed", "failed", "unknown"]
    started_us: int
    duration_ns: int = 0
    error: str = ""
    peer: int = -1  # the other rank, if the communicator is a pair's

    @property
    def key(self) -> str:
        return f"{self.rank:07}/{self.started_us:020}/{self.group}/{self.phase}"


@dataclass(frozen=True, slots=True)
class Ending(RankMetadata):
    """How a rank's script ended, and how its process did. Either may be known alone."""

    script_ended_us: int = 0
    error: Error | None = None  # the exception that ended the script
    exit_site: str = ""  # where the user's code called sys.exit
    exited_us: int = 0
    code: int | None = None
    signal: int | None = None
    in_worker: bool = False  # the script is a function in a worker, which Ray ends with status 1
    interrupted: bool = False  # the worker left in good order while that function still ran


@dataclass(frozen=True, slots=True)
class Handling(RankMetadata):
    """An exception that was in flight when the rank entered a collective or a teardown."""

    at_us: int
    error: Error


@dataclass(frozen=True, slots=True)
class DeviceError(RankMetadata):
    """A CUDA error after which the rank's device runs nothing more."""

    at_us: int
    message: str


ThreadRole = Literal["waiting", "worker", "other"]


@dataclass(frozen=True, slots=True)
class ThreadStack:
    """A thread beside the leading one: it waits for that, is the worker that it awaits, or not."""

    name: str
    role: ThreadRole
    frames: list[str]
    site: str = ""
    pid: int = 0  # of a DataLoader's worker


@dataclass(frozen=True, slots=True)
class Stack(RankMetadata):
    """Where a rank stands. The leading thread is the one that communicates, or that it awaits."""

    taken_us: int
    source: Literal["py-spy", "inside"]
    frames: list[str]  # of the leading thread, outermost first
    site: str = ""
    handling: Error | None = None
    thread: str = ""  # the leading thread's name
    threads: list[ThreadStack] = field(default_factory=list)
    omitted_threads: int = 0  # those past the limit, or with the stack of another


@dataclass(frozen=True, slots=True)
class CallSplits:
    """The elements that one all_to_all sends to each peer, and expects from it."""

    group: int
    seq: int
    peers: list[int]  # global ranks
    sent: list[int]
    expected: list[int]


@dataclass(frozen=True, slots=True)
class Splits(RankMetadata):
    """The last all_to_all calls of a rank that is stuck or has ended."""

    calls: list[CallSplits]


@dataclass(frozen=True, slots=True)
class Loss(RankMetadata):
    """How often one cause has lost data on a host. A host-wide cause names its lowest rank."""

    cause: str  # a short snake_case word
    count: int
    detail: str  # one plain clause that a user can act on

    @property
    def key(self) -> str:
        return f"{self.rank:07}/{self.cause}"


@dataclass(frozen=True, slots=True)
class Member(RankMetadata):
    """A rank's place in an NCCL communicator. The entries of all its members make up a group."""

    group: int
    name: str
    index: int  # its rank in the communicator, which is how its operations name their peers
    size: int
    description: str = ""
    is_world: bool = False  # its group is known, and members whose index is their rank are silent

    @property
    def key(self) -> str:
        return f"{self.rank:07}/{self.group}"


@dataclass(frozen=True, slots=True)
class LinkEnd:
    """One end of a connection over the network. Its counts are of NCCL's steps."""

    group: int
    index: int  # this and `peer` are ranks in the communicator
    peer: int
    channel: int  # twice NCCL's, plus 1 for sends and receives
    is_send: bool
    offered: int  # ready to be sent, or asked for
    passed: int  # handed to the network, or received


@dataclass(frozen=True, slots=True)
class Links(RankMetadata):
    """A quiet rank's sending ends, and its receiving ends that wait."""

    taken_us: int
    ends: list[LinkEnd]


@dataclass(frozen=True, slots=True)
class RasReport(RankMetadata):
    """What NCCL's RAS said of the job while this rank waited."""

    taken_us: int
    lines: list[str]


@dataclass(frozen=True, slots=True)
class FlightDump(RankMetadata):
    """What PyTorch's Flight Recorder held before a hung job was killed."""

    backend: Literal["nccl", "gloo"]
    packed: str  # JSON, deflated, in Base64

    @property
    def key(self) -> str:
        return f"{self.rank:07}/{self.backend}"


@dataclass(frozen=True, slots=True)
class HostKill(RankMetadata):
    """How far a host has followed a kill order. It names the host's lowest rank."""

    order: int
    stacks: int  # how many of its ranks gave one
    dumps: int
    killed_us: int = 0  # 0 while it only has sent those
    killed: list[int] = field(default_factory=list)  # ranks


@dataclass(frozen=True, slots=True)
class HardwareEvent(RankMetadata):
    """What a source says of a device that ranks use. It names the host's lowest rank."""

    ranks: list[int]  # those that use the device
    source: str  # xid, nvml, infiniband, ethernet, kernel or cgroup
    device: str  # a GPU's PCI address, a port, an interface or a cgroup's path
    code: str  # an Xid's number, or a short snake_case word
    text: str  # the kernel's line, or the figures that were read
    first_us: int
    last_us: int
    name: str = ""  # what people call the device, as "GPU 3"
    is_over: bool = False

    @property
    def key(self) -> str:
        return f"{self.rank:07}/{self.source}/{self.code[:20]}/{self.device[-60:]}"


Metadata = (
    Group | Site | Process | Connection | Ending | Handling | DeviceError | Stack | Splits | Loss
    | Member | Links | RasReport | FlightDump | HostKill | HardwareEvent
)  # fmt: skip

METADATA_TYPES: dict[str, type[Metadata]] = {
    "group": Group,
    "site": Site,
    "process": Process,
    "connection": Connection,
    "ending": Ending,
    "handling": Handling,
    "device_error": DeviceError,
    "stack": Stack,
    "splits": Splits,
    "loss": Loss,
    "member": Member,
    "links": Links,
    "ras": RasReport,
    "flight_dump": FlightDump,
    "host_kill": HostKill,
    "hardware": HardwareEvent,
}
METADATA_KINDS = {metadata_type: kind for kind, metadata_type in METADATA_TYPES.items()}
