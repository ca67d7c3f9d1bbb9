"""The layout of a rank's ring file. docs/formats.md gives the rules for writing it."""

import struct
from dataclasses import dataclass

from rankwatch.protocol.metadata import Error

MAGIC = int.from_bytes(b"RWRING\0\0", "little")
VERSION = 1
RING_SUFFIX = ".ring"
NOTES_SUFFIX = ".notes"
# Only the latest note of these kinds counts, and a long job makes no end of them. So each kind
# has a file of its own, with the kind as its suffix, which is replaced and does not grow.
REPLACED_KINDS = ("stack", "handling", "thread_dump")
# The NCCL plugin's files: its ring, if a hook has the rank's own, and its network connections.
DIRECT_SUFFIX = ".direct"
LINKS_SUFFIX = ".links"
DUMP_KIND = "flight_dump"  # a file like those of REPLACED_KINDS, which is read only before a kill
SUFFIXES = (
    *(RING_SUFFIX, NOTES_SUFFIX, DIRECT_SUFFIX, DIRECT_SUFFIX + NOTES_SUFFIX, LINKS_SUFFIX),
    *(f".{kind}" for kind in (*REPLACED_KINDS, DUMP_KIND)),
)
HEADER_BYTES = 512
SPLITS_BYTES = 1 << 17  # after the log: the splits of the latest all_to_all calls


class Word:
    """The header's 64-bit words, by index. Each is stored whole, by one side only."""

    MAGIC = 0
    VERSION = 1
    LOG_SLOTS = 2
    OPEN_SLOTS = 3
    LANE_SLOTS = 4
    LEAK_SLOTS = 5
    # The rank writes these.
    HEAD = 8  # log records written; a hint, which racing threads may leave a little low
    OPERATIONS = 9  # operations begun
    STEP = 10
    PROGRESS_NS = 11  # when an operation last began or ended; queueing more on a device is neither
    HEARTBEAT_NS = 12  # when our thread last held the GIL
    LANES_USED = 13
    LOST = 14  # operations that were not recorded
    INCOMPLETE = 15  # not 0 while the tables may be missing something
    CLOSING = 16  # 1 once the rank waits for its last report to leave
    REPLACED_NS = 17  # when a note that has a file of its own was last replaced
    POLLED_NS = 18  # when a poll of the device's events last ended
    DEVICE_BUSY_NS = 19  # since when a stream of a quiet rank has finished nothing; else 0
    DEVICE_MOVED_NS = 20  # when such a stream last finished work
    MAIN_STREAM_IDLE_NS = 21  # when the rank's main stream was last seen with nothing to do
    SYNCHRONIZING_NS = 22  # when the main thread was last seen waiting for the whole device
    # These count what found no room; `OVERFLOWS` says what each costs.
    WITHOUT_LANE = 23
    WITHOUT_OPEN_ROW = 24
    WITHOUT_LEAK_ROW = 25
    WITHOUT_TASK = 26
    STEPPING_THREAD = 30  # the system's id of the thread that made the last step
    # The agent writes these.
    STACK_REQUEST = 32  # changes when the agent wants a stack from inside
    FLUSHED = 33  # 1 once the last report has left, or cannot
    # The rest let a new agent go on where a killed one stopped.
    STREAM = 34
    RETIRED = 35  # the stream's id again, once its files are being removed
    EXITED_US = 36
    WAIT_STATUS = 37  # plus 1, or 0 if it is unknown
    POSITION = 38  # log records that were put in blocks or lost
    SEALED = 39  # those that were put in blocks
    SERVER_OFFSETS = 40  # three words: events delivered, events skipped, the last block posted
    RECORDING_OFFSETS = 43
    # The agent's: when the training thread last moved, while only side threads have since; else 0.
    TRAINING_PROGRESS_NS = 56
    DUMP_REQUEST = 57  # the agent's: changes when it wants the Flight Recorder's dumps
    # The NCCL plugin writes these.
    HAS_DIRECT_RING = 62  # 1 once it has a ring beside this one
    UNLAUNCHED_NS = 63  # since when a call that only its launch will describe has not launched


@dataclass(frozen=True)
class ThreadNote:
    """A thread that communicates or steps. Only the agent reads it."""

    name: str  # as in its sites
    native_id: int
    is_main: bool
    is_daemon: bool


@dataclass(frozen=True)
class GpuNote:
    """A GPU on which the rank communicates, as CUDA identifies it. Only the agent reads it."""

    bus: str  # its PCI address, as 0000:3B:00.0
    uuid: str  # without "GPU-" or "MIG-"; under MIG, that of the instance


@dataclass(frozen=True)
class DumpedThread:
    ident: int  # Python's id of it
    native_id: int  # the system's, or 0
    name: str
    frames: list[str]  # outermost first, each as "path:line in function"
    is_main: bool = False
    waits_for: int = 0  # the `ident` of the thread that it joins, or that runs its future
    worker_pid: int = 0  # the process that owes its DataLoader the next batch
    handling: Error | None = None
    holds_gil: bool = False


@dataclass(frozen=True)
class ThreadDump:
    """A rank's answer to STACK_REQUEST. The agent makes a `stack` entry of it."""

    taken_us: int
    threads: list[DumpedThread]


# By word: the cause and the detail of its `loss` entry.
OVERFLOWS = {
    Word.WITHOUT_LANE: (
        "lanes_full",
        "a rank has too many live groups and peers, so a hang in the newest can be missed",
    ),
    Word.WITHOUT_OPEN_ROW: (
        "open_table_full",
        "a rank had too many operations in flight, so a hang in those can be missed",
    ),
    Word.WITHOUT_LEAK_ROW: (
        "backlog_full",
        "too many call sites hold handles or groups, so a leak at the others is not counted",
    ),
    Word.WITHOUT_TASK: (
        "trace_full",
        "a host ran too far ahead of its GPU, so the ends of some operations are unknown",
    ),
}

# The fields that change while an operation is open come first.
RECORD_FIELDS = (
    ("stamp", "Q"),
    ("started_ns", "q"),
    ("blocked_ns", "q"),
    ("finished_ns", "q"),
    ("state", "B"),
    ("flags", "B"),
    ("device_flags", "H"),
    ("step", "I"),
    ("id", "Q"),
    ("enqueued_ns", "q"),
    ("group", "Q"),
    ("seq", "q"),
    ("site", "Q"),
    ("count", "q"),
    ("bytes", "q"),
    ("peer", "i"),
    ("tag", "i"),
    ("op", "B"),
    ("dtype", "B"),
    ("reduction", "B"),
    ("ndim", "B"),
    ("dim0", "I"),
    ("dim1", "I"),
    ("dim2", "I"),
    ("dim3", "I"),
    ("check", "I"),
)
LANE_FIELDS = (
    ("group", "Q"),
    ("peer", "i"),
    ("kind", "H"),
    ("flags", "H"),
    ("entered", "q"),
    ("finished", "q"),
)
LEAK_FIELDS = (
    ("site", "Q"),
    ("kind", "I"),
    ("rounds", "I"),
    ("count", "q"),
    ("first_ns", "q"),
    ("last_ns", "q"),
    ("first_operation", "q"),
    ("last_operation", "q"),
    ("steps", "q"),
)
LINK_FIELDS = (
    ("group", "Q"),
    ("rank", "i"),
    ("index", "i"),
    ("peer", "i"),
    ("channel", "h"),
    ("is_send", "h"),
    ("offered", "q"),
    ("passed", "q"),
)
RECORD, LANE, LEAKS = (
    struct.Struct("<" + "".join(code for _, code in fields))
    for fields in (RECORD_FIELDS, LANE_FIELDS, LEAK_FIELDS)
)
CHECK_MASK = 0xFFFFFFFF


@dataclass(frozen=True)
class Layout:
    """How many slots each table has, and so where it lies."""

    log_slots: int = 16384
    open_slots: int = 2048
    lane_slots: int = 65536 + 4096  # as many groups as a server follows, and peers
    leak_slots: int = 256

    @property
    def lanes_offset(self) -> int:
        return HEADER_BYTES

    @property
    def leaks_offset(self) -> int:
        return self.lanes_offset + self.lane_slots * LANE.size

    @property
    def open_offset(self) -> int:
        return self.leaks_offset + self.leak_slots * LEAKS.size

    @property
    def log_offset(self) -> int:
        return self.open_offset + self.open_slots * RECORD.size

    @property
    def splits_offset(self) -> int:
        return self.log_offset + self.log_slots * RECORD.size

    @property
    def total_bytes(self) -> int:
        return self.splits_offset + SPLITS_BYTES
