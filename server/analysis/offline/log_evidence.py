"""What logs say in words: exceptions, exits, and messages of the kernel and the scheduler."""

from dataclasses import dataclass, field
from typing import Literal

from rankwatch.protocol.metadata import Error
from rankwatch.server.analysis.known_errors import Blame, KnownError, look_up

FailureSource = Literal["exception", "warning", "exit", "kernel", "scheduler", "ras"]

_MAX_FAILURES = 100_000


@dataclass(frozen=True)
class LogLine:
    file: str
    line: int  # counted from 1
    text: str

    def is_after(self, other: "LogLine") -> bool:
        return self.file == other.file and self.line > other.line


@dataclass(kw_only=True, eq=False)
class LoggedProcess:
    """A process as a log names it. Each tool knows only some of these fields."""

    rank: int | None = None
    host: str = ""
    pid: int = 0
    bus: str = ""  # its GPU's PCI address, as 0000:38:00
    local_rank: int | None = None
    task: int | None = None  # of srun or mpirun


@dataclass(kw_only=True, eq=False)
class LoggedFailure(LoggedProcess):
    source: FailureSource
    line: LogLine
    message: str  # what is looked up among the known errors
    at_us: int = 0
    has_own_time: bool = False  # or else `at_us` is that of an earlier line, or of the file
    error: Error | None = None
    signal: int = 0
    code: int = 0
    is_certain: bool = True  # false if it may have been caught, or may be of another job
    is_last: bool = False  # its file ends soon after it
    is_quoted: bool = False  # by a launcher, which may leave out other ranks' exceptions
    is_late: bool = False  # it was printed after a launcher had begun to stop the job
    may_be_old: bool = False  # an Xid of a rank's GPU that no pid or time ties to this job
    suspects: frozenset[int] = frozenset()  # the ranks that it may be of, if `rank` is unknown

    @property
    def known(self) -> KnownError | None:
        return look_up(self.message)

    @property
    def blame(self) -> Blame:
        return self.known.blame if self.known else "program"


@dataclass
class LogEvidence:
    """Filled in by all readers of one import."""

    failures: list[LoggedFailure] = field(default_factory=list)
    processes: list[LoggedProcess] = field(default_factory=list)  # those whose rank is known
    pod_ranks: list[LoggedProcess] = field(default_factory=list)  # RANK in a pod's settings
    ranks_by_file: dict[str, set[int]] = field(default_factory=dict)
    world_sizes: set[int] = field(default_factory=set)
    waits: dict[int, LogLine] = field(default_factory=dict)  # each rank's first timeout
    counts: dict[int, LogLine] = field(default_factory=dict)  # how far a rank had got
    hosts_by_address: dict[str, str] = field(default_factory=dict)
    stopped_pids: set[tuple[str, int]] = field(default_factory=set)  # by a launcher; with its file
    stop_lines: dict[str, LogLine] = field(default_factory=dict)  # a launcher's first, by file
    has_launcher: bool = False  # one that starts several ranks on a host
    has_completed_work: bool = False  # some collective of the whole job has ended
    times_us: list[int] = field(default_factory=list)  # each job log's first and last
    notes: list[str] = field(default_factory=list)
    _seen: set[tuple[object, ...]] = field(default_factory=set)

    def add(self, failure: LoggedFailure) -> bool:
        """Keeps a failure, unless it repeats one. Returns True, as a reader does for its lines."""
        who = (failure.rank, failure.host, failure.pid, failure.bus, failure.task)
        # A kernel's log goes back weeks, so an old line must not hide the same one of this job.
        is_dated = failure.source == "kernel" and failure.has_own_time
        minute = failure.at_us // 60_000_000 * is_dated
        key = (failure.line.file, failure.source, failure.message, minute, *who)
        if key not in self._seen and len(self.failures) < _MAX_FAILURES:
            self._seen.add(key)
            self.failures.append(failure)
        return True

    def drop_attempt(self, last: LogLine) -> None:
        """Forgets the failures of a file up to this line, after which the job was restarted."""
        self.failures = [
            each
            for each in self.failures
            if each.line.file != last.file or each.line.is_after(last)
        ]
        self._seen.clear()
        self.stop_lines.pop(last.file, None)
        self.note("The job was restarted; only the errors of its last attempt were read.")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def ranks(self) -> set[int]:
        named = {each.rank for each in (*self.processes, *self.failures) if each.rank is not None}
        return named.union(*self.ranks_by_file.values())


def short_host(host: str) -> str:
    """Drops the domain, which some tools print and others do not. An address stays whole."""
    return host if host[:1].isdigit() else host.partition(".")[0]
