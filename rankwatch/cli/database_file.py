"""Opens the server's database. A SQLite file is kept private, and to one host at a time."""

import contextlib
import fcntl
import os
import re
import socket
import stat
import struct
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from rankwatch.cli import UserError
from rankwatch.cli.local_server import DATABASE_LINE
from rankwatch.server.store import OpenError, Store
from rankwatch.server.store.location import sqlite_path
from rankwatch.server.store.segments.health import has_objects, open_objects

_NAME = "rankwatch.db"
_PRIVATE_MODE = 0o600
_SQLITE_DEFAULT_MODE = 0o644
_ROOM_BYTES = 8 << 20
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # unlike plain locks, these outlast SQLite's own unlocking
_FLOCK = struct.Struct("hhqqi4x")
_FIRST_LOCK_BYTE = 1 << 56  # far from the bytes that SQLite locks
_BYTES_PER_KERNEL = 1 << 20
_HOST_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "noflock"}


@contextlib.contextmanager
def open_store(location: str | None, *, for_run: bool, per_host: bool) -> Iterator[Store]:
    """Opens the store, in another file if the default one is unusable. Raises UserError.

    With `for_run`, a job is under way, so any file is better than none.
    """
    with contextlib.ExitStack() as held:
        try:
            named = sqlite_path(location) if location else None
            if location and named is None:
                store = Store.open(location)
            elif named and not for_run:
                held.enter_context(reserve(named, share_with_containers=True))
                store = Store.open(str(named))
            else:
                store = _open_first(held, named, for_run, per_host)
        except OpenError as error:
            raise UserError(str(error)) from None
        except OSError as error:
            raise UserError(f"cannot open the database {named}: {error.strerror}") from None
        with contextlib.closing(store):
            yield store


def use_objects(store: Store, bucket_and_prefix: tuple[str, str] | None, *, for_run: bool) -> None:
    """Connects the store to the bucket of --blocks, or warns if it needs one. Raises UserError.

    With `for_run`, a job is under way, so a refusal only keeps its events in the database.
    """
    if bucket_and_prefix is not None:
        try:
            store.objects = open_objects(store.database, *bucket_and_prefix)
        except OpenError as error:
            if not for_run:
                raise UserError(str(error)) from None
            print(f"rankwatch: {error}; events stay in the database", file=sys.stderr)
    elif has_objects(store.database):
        print(
            "rankwatch: this database has events in object storage. To read them, and to remove "
            "those that expire, start this server with --blocks s3://BUCKET/PREFIX as before",
            file=sys.stderr,
        )


def _open_first(
    held: contextlib.ExitStack, named: Path | None, for_run: bool, per_host: bool
) -> Store:
    wanted = named or default_path()
    failures = []
    for path in candidates(named, per_host):
        with contextlib.ExitStack() as trial:
            try:
                if for_run and not named:
                    check_room(path.parent)
                trial.enter_context(reserve(path))
                store = Store.open(str(path))
            except OSError as error:
                failures.append(f"cannot open the database {path}: {error.strerror}")
                if named and not isinstance(error, OtherHostError):
                    break
                continue
            except OpenError as error:
                if named or not for_run:
                    raise
                failures.append(str(error))
                continue
            held.push(trial.pop_all())
        if path != wanted:
            for line in (*failures[:1], f"{DATABASE_LINE}{path}"):
                print(f"rankwatch: {line}", file=sys.stderr)
        return store
    reason = failures[0] if failures else "no folder can hold the database"
    raise UserError(f"{reason}; name another file with --db")


class OtherHostError(OSError):
    """Another host uses the file. SQLite's log needs shared memory, so two would corrupt it."""


def default_path() -> Path:
    base = os.environ.get("XDG_DATA_HOME", "")
    folder = Path(base if os.path.isabs(base) else os.path.expanduser("~/.local/share"))
    return folder / "rankwatch" / _NAME


def candidates(named: Path | None, per_host: bool) -> Iterator[Path]:
    """The files to try, best first: the wanted one, this host's own, and then temporary ones."""
    wanted = named or default_path()
    if named is None:
        with contextlib.suppress(OSError):
            if wanted.is_absolute():  # else the user has no home
                wanted.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if wanted.is_absolute():
        if not per_host and _locks_reach_other_hosts(wanted.parent):
            yield wanted
        yield _of_this_host(wanted)
    if named is None:
        for base in filter(None, (os.environ.get("TMPDIR"), "/var/tmp", "/tmp")):
            with contextlib.suppress(OSError):
                yield _of_this_host(_private_folder_in(os.path.abspath(base)) / _NAME)


@contextlib.contextmanager
def reserve(path: Path, *, share_with_containers: bool = False) -> Iterator[None]:
    """Create the file privately, and keep other hosts off it. Raises OSError.

    Leave the block only after SQLite has closed the file: any close drops its locks.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, _PRIVATE_MODE)
    try:
        if sys.platform == "linux" and _lock_finds_other_host(descriptor, share_with_containers):
            raise OtherHostError(0, "a server on another host is using it")
        _set_modes(path, descriptor)
        yield
    finally:
        os.close(descriptor)


def check_room(folder: Path) -> None:
    """Raises OSError if it is full. Only an allocation shows a quota."""
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, _ROOM_BYTES)


def _of_this_host(path: Path) -> Path:
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    return path.with_name(f"{path.stem}-{host}{path.suffix}")


def _private_folder_in(base: str) -> Path:
    folder = Path(base, f"rankwatch-data-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
        return folder
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=base))  # someone took the name


def _locks_reach_other_hosts(folder: Path) -> bool:
    """False where NFS or Lustre is mounted so that each host sees only its own locks."""
    with contextlib.suppress(OSError):
        device = folder.stat().st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        for row in map(str.split, _read_mounts().splitlines()):
            if row[2] == number:
                return not _HOST_LOCAL_LOCKS & set(row[-1].split(","))
    return True


def _read_mounts() -> str:
    return Path("/proc/self/mountinfo").read_text(errors="replace")


def _lock_finds_other_host(descriptor: int, share_with_containers: bool) -> bool:
    """Locks this host's byte, in a range for its kernel, and looks for other hosts' locks."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        kernel = _FIRST_LOCK_BYTE + (1 + zlib.crc32(boot_id)) * _BYTES_PER_KERNEL
        host = kernel + zlib.crc32(os.fsencode(socket.gethostname())) % _BYTES_PER_KERNEL
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, host, 1, 0))
        first, size = (kernel, _BYTES_PER_KERNEL) if share_with_containers else (host, 1)
        for start, length in ((_FIRST_LOCK_BYTE, first - _FIRST_LOCK_BYTE), (first + size, 0)):
            query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
            if _FLOCK.unpack(fcntl.fcntl(descriptor, _F_OFD_GETLK, query))[0] != fcntl.F_UNLCK:
                return True
    except OSError:  # SQLite itself refuses a file system that has no locks
        pass
    return False


def _set_modes(path: Path, descriptor: int) -> None:
    """Gives the files beside the database its mode, so that one chmod shares them all."""
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid():
        return
    mode = stat.S_IMODE(status.st_mode)
    is_default = path.parent == default_path().parent and path.name.startswith(Path(_NAME).stem)
    if is_default and mode == _SQLITE_DEFAULT_MODE and not _has_acl(descriptor):
        mode = _PRIVATE_MODE
        with contextlib.suppress(OSError):  # some file systems have no modes
            os.fchmod(descriptor, mode)
    real = os.path.realpath(path)
    of_sqlite = [(f"{real}-{end}", 0) for end in ("wal", "shm")]
    of_store = [(f"{path}-{end}", os.O_CREAT) for end in ("monitor", "reserve")]
    for name, flags in of_sqlite + of_store:
        with contextlib.suppress(OSError):
            beside = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, mode)
            try:
                os.fchmod(beside, mode)
            finally:
                os.close(beside)


def _has_acl(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and "system.posix_acl_access" in os.listxattr(descriptor)
    return False
