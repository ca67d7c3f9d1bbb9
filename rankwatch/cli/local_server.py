"""Finds the rankwatch server on a local port, or starts one there."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping

import rankwatch
from rankwatch.cli.errors import UserError
from rankwatch.cli.remote import RemoteError, get_json

_HOST = "127.0.0.1"
_PROBE_LIMIT_S = 10.0  # another run may have just bound the port, with its server still loading
_BACKLOG = 1024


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
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as we do)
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


def find_or_start(port: int, settings: Mapping[str, str]) -> tuple[str, StartedServer | None]:
    """The server's URL, and the server if we started it.

    Binding comes first: of several runs one wins the port, and its job need not wait for the
    server to load, because the socket already queues connections.
    """
    listener = _listen(port)
    if listener is None and _is_rankwatch(port):
        return f"http://{_HOST}:{port}", None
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
