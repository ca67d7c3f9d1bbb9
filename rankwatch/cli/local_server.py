"""Finds the rankwatch server on a local port, or starts one there."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import IO

import rankwatch
from rankwatch.cli.errors import UserError
from rankwatch.cli.remote import RemoteError, get_json

_HOST = "127.0.0.1"
_PROBE_LIMIT_S = 10.0  # another run may have just bound the port, with its server still loading
_BACKLOG = 1024
_LISTENING = "0A"  # a state in /proc/net/tcp


class StartedServer:
    """A detached `rankwatch serve`. It leaves by itself, once we and every live job are gone."""

    def __init__(self, listener: socket.socket, settings: Mapping[str, str]) -> None:
        # In the environment, where `ps` does not show a token or a database's password.
        environ = os.environ | {
            f"RANKWATCH_{name.upper()}": value for name, value in settings.items() if value
        }
        home = os.path.dirname(os.path.dirname(os.path.abspath(rankwatch.__file__)))
        # Not `-m`, with which a module in the user's folder could shadow one of ours.
        program = (
            f"import sys; sys.path[:] = [*filter(None, sys.path), {home!r}]; "
            "from rankwatch.cli.main import main; sys.exit(main())"
        )
        flags = ["--fd", str(listener.fileno()), "--exit-with", str(os.getpid())]
        self._log = _open_log()
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, "serve", *flags],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=environ,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )

    def failure(self) -> str | None:
        """Why it stopped, in one line; None while it runs."""
        status = self._process.poll()
        if status is None:
            return None
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        if status > 0 and lines:
            return lines[-1].removeprefix("rankwatch: ")
        return f"it ended with status {status}"


def _open_log() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError:  # a full disk must not keep the job from starting
        return open(os.devnull, "r+b")


def find_or_start(
    port: int, settings: Mapping[str, str], say: Callable[[str], None]
) -> tuple[str, StartedServer | None]:
    """The server's URL, and the server if we started it.

    Binding comes first: of several runs one wins the port, and its job need not wait for the
    server to load, because the socket already queues connections.
    """
    listener = _listen(port)
    if listener is None and _is_rankwatch(port):
        url = f"http://{_HOST}:{port}"
        # Our token must not go to another user unasked, and without theirs we would be refused.
        if not (_is_another_users(port) and (settings["token"] or _needs_token(url))):
            return url, None
        say(f"the server on port {port} is another user's; to use it, add --server {url}")
    listener = listener or _listen(port) or _listen(0)  # a server may have been just leaving
    if listener is None:
        raise UserError(f"cannot listen on {_HOST}; name a server with --server")
    with listener:
        return f"http://{_HOST}:{listener.getsockname()[1]}", StartedServer(listener, settings)


def _listen(port: int) -> socket.socket | None:
    try:
        return socket.create_server((_HOST, port), backlog=_BACKLOG)
    except OSError:
        return None


def _is_rankwatch(port: int) -> bool:
    try:
        answer = get_json(f"http://{_HOST}:{port}", "/healthz", None, _PROBE_LIMIT_S)
    except RemoteError:
        return False
    return bool(answer.get("service") == "rankwatch")


def _is_another_users(port: int) -> bool:
    """Root does not count: it can read our token anyway, and it owns a container's ports."""
    rows: list[list[str]] = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as file:
            rows += map(str.split, file)
    listeners = [row for row in rows if row[1].endswith(f":{port:04X}") and row[3] == _LISTENING]
    return any(int(row[7]) not in (0, os.geteuid()) for row in listeners)


def _needs_token(url: str) -> bool:
    try:
        get_json(url, "/api/v1/jobs", None, _PROBE_LIMIT_S)
    except RemoteError as error:
        return error.status == 401
    return False
