"""Finds, creates and removes the private folder that a job's ranks share with their agent.

The agent holds a lock on the folder for as long as it lives, and removes the folder last. Removal
fails while a ring is in it, so a rank that arrives just then is never left without an agent.
"""

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import socket
import stat
import time
from pathlib import Path

from rankwatch.client.settings import Settings
from rankwatch.protocol.names import content_id
from rankwatch.protocol.ring import NOTES_SUFFIX, RING_SUFFIX

FOLDER_ID_FACTOR = 0x100000001B3  # that of FNV-1a
_NOTICE_PREFIX = "notice-"
_WARNED_PREFIX = "said-"
_SERVER_CONFIRMED = "server-exists"
_SHARED_MEMORY = "/dev/shm"
# A container's 64 MB belongs to NCCL and the DataLoader. The size, not the free space, decides,
# so that every rank comes to the same answer.
SMALLEST_SHARED_MEMORY_BYTES = 512 << 20
_ABANDONED_AFTER_S = 3600.0
SPARE_BYTES = 256 << 20
# What stays free of a file system that is too small for that. A small one for rings is shared
# memory, which a job fills as it runs.
_SPARE_SHARE = 0.05
SPARE_SHARE_BESIDE_RINGS = 0.8


def folders_of(settings: Settings) -> list[str]:
    """Where the job's folder may be, best first. A rank that finds one full tries the next."""
    # Containers can share /dev/shm, but an agent can watch only the pids of its own namespace.
    place = socket.gethostname() + str(os.stat("/proc/self/ns/pid").st_ino)
    number = job_id(settings)
    for byte in os.fsencode(place):  # simple enough for the NCCL plugin to repeat on another host
        number = (number ^ byte) * FOLDER_ID_FACTOR % 2**64
    return [os.path.join(base, f"{name_prefix()}{number:016x}") for base in base_folders()]


def job_id(settings: Settings) -> int:
    """The part of the folder's name that all hosts share."""
    # Others can list the name, so it holds too little of the token to test a guess against.
    token = str(content_id(settings.token) % 256)
    return content_id(settings.job, token, settings.server, settings.record)


def name_prefix() -> str:
    return f"rankwatch-{os.getuid()}-"


def spool_of(folder: str) -> str:
    """Where the agent of a job's folder keeps a backlog."""
    base = os.environ.get("RANKWATCH_SPOOL_DIR") or _temporary_folder()
    return os.path.join(os.path.abspath(base), f"{name_prefix()}{content_id(folder):016x}-spool")


def base_folders() -> list[str]:
    if chosen := os.environ.get("RANKWATCH_RING_DIR"):
        return [os.path.abspath(chosen)]
    with contextlib.suppress(OSError):
        space = os.statvfs(_SHARED_MEMORY)
        roomy = space.f_blocks * space.f_frsize >= SMALLEST_SHARED_MEMORY_BYTES
        if roomy and os.access(_SHARED_MEMORY, os.W_OK):
            return [_SHARED_MEMORY, _temporary_folder()]
    return [_temporary_folder(), _SHARED_MEMORY]


def _temporary_folder() -> str:
    """TMPDIR or /tmp. On a full disk, `tempfile` would give the working folder, or an error."""
    chosen = os.environ.get("TMPDIR", "")
    return os.path.abspath(chosen) if os.path.isdir(chosen) else "/tmp"


def is_ours(folder: str) -> bool:
    try:
        return _is_our_folder(os.lstat(folder))
    except OSError:
        return False


def _is_our_folder(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()


def check_room(descriptor: int, size_bytes: int) -> None:
    """Raises OSError rather than take the last of a disk: the job's checkpoint may need it."""
    if not _has_room(os.fstatvfs(descriptor), size_bytes, _SPARE_SHARE):
        raise OSError(errno.ENOSPC, "the disk is nearly full")


def check_room_for_rings(folder: str, ring_bytes: int, host_ranks: int) -> None:
    """Raises OSError rather than take room that the job may need.

    It counts the rings that the host's other ranks are about to make, since all ask at once.
    """
    base = os.path.dirname(folder)
    # A rank makes its notes before its ring. Free space is read first, so no ring counts twice.
    space = os.statvfs(base)
    names = os.listdir(folder) if is_ours(folder) else []
    begun = {name.partition(".")[0] for name in names if name.endswith(NOTES_SUFFIX)}
    if not _has_room(space, max(1, host_ranks - len(begun)) * ring_bytes, SPARE_SHARE_BESIDE_RINGS):
        raise OSError(errno.ENOSPC, f"the room in {base} is left to the job")


def _has_room(space: os.statvfs_result, size_bytes: int, spare_share: float) -> bool:
    spare_bytes = min(SPARE_BYTES, space.f_blocks * space.f_frsize * spare_share)
    return not space.f_blocks or space.f_bavail * space.f_frsize - size_bytes >= spare_bytes


def create_file(path: str) -> int:
    """Create a private file, and its folder if need be. Returns the descriptor."""
    folder = os.path.dirname(path)
    for _ in range(3):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        with contextlib.suppress(FileNotFoundError):  # an agent that was leaving removed it
            if not _is_our_folder(os.lstat(folder)):
                raise PermissionError(f"{folder} belongs to someone else")
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    raise FileNotFoundError(f"{folder} keeps disappearing")


def has_agent(folder: str) -> bool:
    with contextlib.suppress(OSError):
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(lock)
    return False


def rank_files(folder: str) -> dict[str, int]:
    """The names of the files that ranks made, with their pids."""
    pids = {name: name.partition("-")[0] for name in os.listdir(folder)}
    return {name: int(pid) for name, pid in pids.items() if pid.isdecimal()}


def remove_if_unused(folder: str) -> bool:
    """Remove a job's folder and its spool, unless a rank has files there. True if it is gone."""
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
        if is_ours(folder) and not rank_files(folder):
            if is_ours(spool := spool_of(folder)):
                shutil.rmtree(spool, ignore_errors=True)
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, name))
            os.rmdir(folder)
    return not os.path.exists(folder)


def clean_up(folder: str, *, rings_too: bool = False) -> bool:
    """Remove the files of dead ranks, and then the folder. False if a rank still needs it."""
    with contextlib.suppress(OSError):
        for name, pid in rank_files(folder).items():
            # A new ring needs its notes, even if its rank is dead already.
            ring = os.path.join(folder, name.partition(".")[0] + RING_SUFFIX)
            if not _is_alive(pid) and (rings_too or not os.path.exists(ring)):
                os.unlink(os.path.join(folder, name))
    return remove_if_unused(folder)


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] not in b"ZX"
    except OSError:
        return False


def remove_abandoned(own_folder: str) -> None:
    """Remove this user's other folders whose jobs were killed together with their agents."""
    with contextlib.suppress(OSError):
        for path in Path(own_folder).parent.glob(name_prefix() + "?" * 16):
            is_old = is_ours(str(path)) and time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S
            if is_old and not has_agent(str(path)):
                clean_up(str(path), rings_too=True)


def is_first_to_warn(folder: str, topic: str) -> bool:
    """False if another rank has given this warning. In doubt, it is given again."""
    try:
        Path(folder, f"{_WARNED_PREFIX}{content_id(topic):016x}").touch(0o600, exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def confirm_server(folder: str) -> None:
    """Record that the server exists, so that its silence is not taken for a wrong address."""
    with contextlib.suppress(OSError):
        Path(folder, _SERVER_CONFIRMED).touch(0o600)


def is_server_confirmed(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _SERVER_CONFIRMED))


def post_notice(folder: str, message: str) -> None:
    """Leave a warning for a rank to print, since the agent has no terminal."""
    path = os.path.join(folder, f"{_NOTICE_PREFIX}{time.monotonic_ns():020}")
    with contextlib.suppress(OSError):
        Path(f"{path}.new").write_text(message, encoding="utf-8")
        os.rename(f"{path}.new", path)


def claim_notices(folder: str) -> list[str]:
    """The agent's warnings, oldest first. Of all the ranks that ask, one gets each."""
    messages = []
    for path in sorted(glob.glob(f"{glob.escape(folder)}/{_NOTICE_PREFIX}*[0-9]")):
        with contextlib.suppress(OSError):  # another rank has claimed it
            message = Path(path).read_text(encoding="utf-8")
            os.unlink(path)
            messages.append(message)
    return messages
