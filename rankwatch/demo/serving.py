"""A private server for the demo, with a database that is thrown away."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rankwatch.demo.catalog import HANG_AFTER_S, STARTUP_AFTER_S

_STOP_LIMIT_S = 10.0


@dataclass(frozen=True)
class RunningServer:
    url: str
    process: subprocess.Popen[bytes]
    log: Path


def plain_environment() -> dict[str, str]:
    """Ours, without the settings that are meant for the user's real server and jobs."""
    return {
        name: text
        for name, text in os.environ.items()
        if not name.startswith("RANKWATCH_") or name in ("RANKWATCH_CACHE_DIR", "RANKWATCH_HOOK")
    }


@contextlib.contextmanager
def run_server(preferred_port: int = 0) -> Iterator[RunningServer]:
    """Serve on the port, or on a free one. Requests queue until the server has started."""
    try:
        listener = socket.create_server(("127.0.0.1", preferred_port))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with tempfile.TemporaryDirectory(prefix="rankwatch-demo-") as folder:
        log = Path(folder, "output")
        with listener, log.open("wb") as output:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            flags = {
                "--fd": listener.fileno(),
                "--db": Path(folder, "demo.db"),
                "--hang-after": HANG_AFTER_S,
                "--startup-after": STARTUP_AFTER_S,
                "--exit-with": os.getpid(),
            }
            process = subprocess.Popen(
                [sys.executable, "-m", "rankwatch", "serve"]
                + [f"{flag}={value}" for flag, value in flags.items()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=plain_environment(),
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        try:
            yield RunningServer(url, process, log)
        finally:
            process.terminate()
            try:
                process.wait(_STOP_LIMIT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
