"""`rankwatch serve`: the dashboard, the REST API and the database."""

import argparse
import ipaddress
import os
import socket
import sys
from contextlib import closing
from errno import EADDRINUSE
from pathlib import Path

from rankwatch import __version__
from rankwatch.cli import options
from rankwatch.cli.errors import UserError
from rankwatch.protocol.endpoint import DEFAULT_PORT, check_token

_BACKLOG = 4096  # after an outage, every host's agent connects at once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = options.add_setting
    add(parser, "--host", default="127.0.0.1", help="the address to listen on")
    add(parser, "--port", type=options.port, default=DEFAULT_PORT, help="0 picks a free one")
    add(
        parser,
        "--db",
        metavar="PATH_OR_URL",
        help="a SQLite file or a postgresql:// URL; else ~/.local/share/rankwatch/rankwatch.db",
    )
    add(parser, "--token", type=check_token, help="the secret that agents and readers must send")
    add(
        parser,
        "--hang-after",
        type=options.seconds,
        default=10,
        metavar="SECONDS",
        help="how long ranks may wait without progress",
    )
    add(
        parser,
        "--startup-after",
        type=options.seconds,
        default=60,
        metavar="SECONDS",
        help="how long a rendezvous may take",
    )
    options.add_switch(
        parser, "--allow-anonymous", help="serve anyone who can reach the port, with no token"
    )
    # For the server that `rankwatch run` starts.
    parser.add_argument("--fd", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--exit-with", type=int, help=argparse.SUPPRESS)


def execute(args: argparse.Namespace) -> int:
    # First the port: agents that connect early then wait in its queue instead of being refused.
    with _listen(args) if args.fd is None else _adopt(args) as listener:
        try:
            from rankwatch.server.analysis.findings import Limits
            from rankwatch.server.api.access import Access
            from rankwatch.server.serving import serve
            from rankwatch.server.store import OpenError, Store
        except ModuleNotFoundError as error:
            raise UserError(
                f"the server needs the package {error.name}; "
                "install rankwatch with its dependencies, without --no-deps"
            ) from None
        try:
            store = Store.open(args.db or _default_database())
        except OpenError as error:
            raise UserError(str(error)) from None
        with closing(store):
            limits = Limits(hang_after_s=args.hang_after, startup_after_s=args.startup_after)
            access = Access(args.token or "", args.allow_anonymous, args.host)
            print(f"rankwatch: dashboard at {_url_of(listener)}", file=sys.stderr, flush=True)
            serve(listener, store, limits, access, __version__, exit_with_pid=args.exit_with)
    return 0


def _default_database() -> str:
    base = os.environ.get("XDG_DATA_HOME", "")
    try:
        folder = (Path(base) if os.path.isabs(base) else Path.home() / ".local/share") / "rankwatch"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        raise UserError(f"no folder for the database ({error}); name a file with --db") from None
    return str(folder / "rankwatch.db")


def _listen(args: argparse.Namespace) -> socket.socket:
    try:
        found = socket.getaddrinfo(args.host.strip("[]"), args.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UserError(f"--host: {args.host!r} is not an address or a known name") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    _check_exposure(str(address[0]), args)
    listener = None
    try:
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        if listener is not None:
            listener.close()
        if error.errno == EADDRINUSE:
            raise UserError(f"port {args.port} is in use; choose another with --port") from None
        raise UserError(f"cannot listen on {args.host}:{args.port}: {error.strerror}") from None
    return listener


def _adopt(args: argparse.Namespace) -> socket.socket:
    try:
        listener = socket.socket(fileno=args.fd)
    except (OSError, ValueError, OverflowError):
        raise UserError(f"--fd: {args.fd} is not a socket") from None
    if listener.family not in (socket.AF_INET, socket.AF_INET6):
        raise UserError(f"--fd: {args.fd} is not a TCP socket")
    _check_exposure(listener.getsockname()[0], args)
    return listener


def _check_exposure(address: str, args: argparse.Namespace) -> None:
    if not (ipaddress.ip_address(address).is_loopback or args.token or args.allow_anonymous):
        raise UserError(
            f"other machines can reach {address}, and jobs' stacks and settings would be open "
            "to them; set --token, or pass --allow-anonymous"
        )


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
