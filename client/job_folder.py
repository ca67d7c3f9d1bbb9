"""The private folder where a job's ranks on this host meet their agent.

The agent holds a lock on the folder for as long as it lives, and removes the folder last. Removal
fails while a ring is in it, so a rank that arrives just then is never left without an agent.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time

import rankwatch
from rankwatch.client.settings import Settings
from rankwatch.protocol.names import content_id

_NOTICE_PREFIX = "notice-"
_SAID_PREFIX = "said-"
MESSAGE_PREFIXES = (_NOTICE_PREFIX, _SAID_PREFIX)
_SHARED_MEMORY = "/dev/shm"
# A container's 64 MB belongs to NCCL and the DataLoader. The size, not the free space, decides,
# because every rank must come to the same answer.
_SMALLEST_SHARED_MEMORY_BYTES = 512 << 20


def folder_of(settings: Settings) -> str:
    # Containers can share /dev/shm, but an agent can watch only the pids of its own namespace.
    namespace = str(os.stat("/proc/self/ns/pid").st_ino)
    key = content_id(settings.server, settings.job, settings.token, socket.gethostname(), namespace)
    return os.path.join(base_folder(), f"rankwatch-{os.getuid()}-{key:016x}")


def base_folder() -> str:
    if chosen := os.environ.get("RANKWATCH_RING_DIR"):
        return os.path.abspath(chosen)
    with contextlib.suppress(OSError):
        space = os.statvfs(_SHARED_MEMORY)
        roomy = space.f_blocks * space.f_frsize >= _SMALLEST_SHARED_MEMORY_BYTES
        if roomy and os.access(_SHARED_MEMORY, os.W_OK):
            return _SHARED_MEMORY
    return tempfile.gettempdir()


def create_file(path: str) -> int:
    """Create a private file, and its folder if need be. Returns the descriptor."""
    folder = os.path.dirname(path)
    for _ in range(3):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        with contextlib.suppress(FileNotFoundError):  # an agent that was leaving removed it
            status = os.lstat(folder)
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
                raise PermissionError(f"{folder} belongs to someone else")
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    raise FileNotFoundError(f"{folder} keeps disappearing")


def ensure_agent(folder: str, settings: Settings) -> bool:
    """Start an agent unless one holds the folder. Returns whether one was started."""
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        environ = os.environ | settings.as_environment() | {"OPENBLAS_NUM_THREADS": "1"}
        environ.pop("RANKWATCH_HOME", None)
        # That of `rankwatch run` has NumPy, but may be missing in a container or on another host.
        python = shutil.which(environ.get("RANKWATCH_PYTHON", "")) or sys.executable
        home = os.path.dirname(os.path.dirname(os.path.abspath(rankwatch.__file__)))
        # Appended, so that the folder we came from cannot shadow that Python's own packages.
        program = (
            f"import sys; sys.path.append({home!r}); "
            "from rankwatch.client.agent.start import start; start()"
        )
        # Through a shell's `&` and in a session of its own, the agent is nobody's child, holds
        # none of the job's pipes, and outlives a launcher that kills the rank's process group.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", python, "-c", program, "rankwatch-agent", folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=environ,
            pass_fds=[lock],
            start_new_session=True,
            check=False,
        )
        return True
    finally:
        os.close(lock)


def is_first_to_say(folder: str, topic: str) -> bool:
    """False if another rank has given this warning. In doubt, it is given again."""
    path = os.path.join(folder, f"{_SAID_PREFIX}{content_id(topic):016x}")
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def post_notice(folder: str, message: str) -> None:
    """Leave a warning for a rank to print, since the agent has no terminal."""
    path = os.path.join(folder, f"{_NOTICE_PREFIX}{time.monotonic_ns():020}")
    with contextlib.suppress(OSError):
        with open(f"{path}.new", "w", encoding="utf-8") as file:
            file.write(message)
        os.rename(f"{path}.new", path)


def claim_notices(folder: str) -> list[str]:
    """The agent's warnings, oldest first. Of all the ranks that ask, one gets each."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    messages = []
    for name in names:
        if name.startswith(_NOTICE_PREFIX) and not name.endswith(".new"):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError), open(path, encoding="utf-8") as file:
                message = file.read()
                os.unlink(path)
                messages.append(message)
    return messages
