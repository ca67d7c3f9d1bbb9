"""`rankwatch serve`: the dashboard, the REST API and the database."""

import argparse
import contextlib
import functools
import ipaddress
import os
import re
import socket
import ssl
import sys
from errno import EADDRINUSE
from pathlib import Path
from typing import NoReturn, get_args
from urllib.parse import urlsplit

from rankwatch.cli import UserError, options
from rankwatch.protocol.endpoint import DEFAULT_PORT, check_server_url, check_token
from rankwatch.protocol.own_server import LOOPBACK, expected_port
from rankwatch.protocol.sockets import is_own, owner_of_listener
from rankwatch.protocol.webhooks import WebhookFormat, check_webhook_url

_BACKLOG = 4096  # after an outage, every host's agent connects at once
_MAX_WORKERS = 256
_HOST_NAME = re.compile(r"[a-z0-9_.-]+|\*")
_SUB_PATH = re.compile(r"(/[\w~-][\w.~-]*)*")
_S3_URL = re.compile(r"s3://([a-zA-Z0-9][\w.-]{1,254})((?:/[\w.=+@!~-]+)*)/*", re.ASCII)
_OUR_FOLDERS = ("/api", "/api/v1", "/jobs", "/static", "/docs", "/metrics", "/healthz")


class _DefaultPort(int):
    """A port that the user did not choose, so the server may take another."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = functools.partial(options.add_setting, parser)
    add_seconds = functools.partial(add, type=options.seconds, metavar="SECONDS")
    add_days = functools.partial(add, type=options.days, metavar="DAYS")
    add("--host", default="127.0.0.1", help="the address to listen on")
    port = _DefaultPort(DEFAULT_PORT)
    add("--port", type=options.port, default=port, help="0 picks a free one")
    add(
        "--db",
        metavar="PATH_OR_URL",
        help="a SQLite file or a postgresql:// URL; else ~/.local/share/rankwatch/rankwatch.db",
    )
    add(
        "--blocks",
        type=_bucket_and_prefix,
        metavar="s3://BUCKET/PREFIX",
        help="keep the raw events in object storage, which the AWS_* variables say how to reach",
    )
    add("--token", type=check_token, help="the administrator's secret, which can do everything")
    add("--read-token", type=check_token, help="a second secret, which reads every job")
    add_seconds("--hang-after", default=10, help="how long ranks may wait without progress")
    add_seconds("--startup-after", default=60, help="how long a rendezvous may take")
    add(
        "--summarize-above",
        type=options.ranks,
        default="2048",
        metavar="RANKS",
        help="a larger job is analysed from summaries that its agents make",
    )
    add_days(
        "--keep-events",
        default="7",
        help="how long single events are kept, or unlimited; rollups and findings outlast them",
    )
    add_days("--keep-jobs", default="unlimited", help="delete a job this long after its end")
    add(
        "--max-size",
        type=options.size,
        default="10GB",
        metavar="SIZE",
        help="the most for the database and its objects, the oldest data going first; or unlimited",
    )
    add(
        "--workers",
        type=_workers,
        default="1",
        metavar="N",
        help="processes that take requests; from 2 on, one more judges the jobs",
    )
    options.add_switch(
        parser, "--no-monitor", help="leave the verdicts to another server on the same database"
    )
    options.add_switch(
        parser, "--allow-anonymous", help="serve anyone who can reach the port, with no token"
    )
    add(
        "--allowed-hosts",
        type=_host_names,
        default="",
        metavar="NAME,...",
        help="with no token, more names that the server answers to",
    )
    add(
        "--public-url",
        type=_public_url,
        default="",
        metavar="URL",
        help="where people reach the server, with a proxy's sub-path; the webhook links to it",
    )
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="its key, unless that file holds it too")
    add(
        "--webhook",
        type=check_webhook_url,
        metavar="URL",
        help="post there when a finding opens and when it closes",
    )
    add(
        "--webhook-format",
        type=options.one_of(*get_args(WebhookFormat)),
        metavar="|".join(get_args(WebhookFormat)),
        help="else that of the service which the address names, and json for any other",
    )
    # For the server that `rankwatch run` starts.
    parser.add_argument("--fd", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--exit-with", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--per-host", action="store_true", help=argparse.SUPPRESS)


def execute(args: argparse.Namespace) -> int:
    _check_tokens(args)
    tls = _tls_files(args) if args.fd is None else None  # `rankwatch run` speaks HTTP to its own
    # First the port: agents that connect early then wait in its queue instead of being refused.
    with contextlib.ExitStack() as held:
        listener = held.enter_context(_listen(args) if args.fd is None else _adopt(args))
        others = range(args.workers - 1 if args.fd is None else 0)
        listeners = [listener, *(held.enter_context(_listen_beside(listener)) for _ in others)]
        _check_users_are_known(listener, args)
        try:
            from rankwatch.cli.database_file import open_store, use_objects
            from rankwatch.server.alerts.webhook import Webhook
            from rankwatch.server.analysis.findings import Limits
            from rankwatch.server.api.auth import Authorizer
            from rankwatch.server.retention import RetentionPolicy
            from rankwatch.server.serve import serve
        except ModuleNotFoundError as error:
            raise UserError(
                f"the server needs the package {error.name}; "
                "install rankwatch with its dependencies, without --no-deps"
            ) from None
        with open_store(args.db, for_run=args.fd is not None, per_host=args.per_host) as store:
            use_objects(store, args.blocks, for_run=args.fd is not None)
            limits = Limits(
                hang_after_s=args.hang_after,
                startup_after_s=args.startup_after,
                summarize_above_ranks=args.summarize_above,
            )
            authorizer = Authorizer(
                token=args.token or "",
                read_token=args.read_token or "",
                allow_anonymous=args.allow_anonymous,
                host=args.host,
                allowed_hosts=args.allowed_hosts or (),
                public_url=args.public_url,
            )
            url = _url_of(listener, "https" if tls else "http")
            if args.no_monitor:
                print("rankwatch: verdicts need another server on this database", file=sys.stderr)
            print(f"rankwatch: dashboard at {url}", file=sys.stderr, flush=True)
            serve(
                listeners,
                store,
                limits,
                authorizer,
                exit_with_pid=args.exit_with,
                retention=RetentionPolicy(
                    keep_events_days=args.keep_events,
                    keep_jobs_days=args.keep_jobs,
                    max_bytes=args.max_size,
                ),
                webhook=Webhook(args.webhook, args.webhook_format) if args.webhook else None,
                dashboard_url=args.public_url or url,
                monitors=not args.no_monitor,
                tls=tls,
            )
    return 0


def _workers(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_WORKERS):
        raise ValueError(f"{text!r} is not a number from 1 to {_MAX_WORKERS}")
    return int(text)


def _bucket_and_prefix(text: str) -> tuple[str, str]:
    found = _S3_URL.fullmatch(text.strip())
    if found is None or {".", ".."} & set(found[2].split("/")):
        raise ValueError(
            "must be s3://BUCKET or s3://BUCKET/PREFIX; an endpoint goes in AWS_ENDPOINT_URL, "
            "and credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return found[1], found[2].removeprefix("/")


def _host_names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip().removesuffix(".") for name in text.lower().split(","))
    if not all(map(_HOST_NAME.fullmatch, names)):
        raise ValueError("must be host names with commas between them, and no scheme or port")
    return names


def _public_url(text: str) -> str:
    url = check_server_url(text)
    sub_path = urlsplit(url).path
    if not _SUB_PATH.fullmatch(sub_path):
        raise ValueError("its path can hold only letters, digits and - _ . ~ between the slashes")
    if sub_path in _OUR_FOLDERS:
        raise ValueError(f"the server has a {sub_path} of its own; choose another sub-path")
    return url


def _check_tokens(args: argparse.Namespace) -> None:
    if args.read_token and not args.token:
        raise UserError("--read-token needs --token, or everyone could write")
    if args.read_token and args.read_token == args.token:
        raise UserError("--read-token must differ from --token, or it could write")


def _tls_files(args: argparse.Namespace) -> tuple[str, str] | None:
    """Returns the certificate and key, once they load. Uvicorn would fail with a traceback."""
    if not args.tls_cert:
        if args.tls_key:
            raise UserError("--tls-key needs --tls-cert")
        return None

    def ask_for_password() -> NoReturn:
        raise UserError("--tls-key: the key must not be encrypted")

    files = (args.tls_cert, args.tls_key or args.tls_cert)
    try:
        for name in files:
            Path(name).open("rb").close()
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*files, ask_for_password)
    except ssl.SSLError:
        raise UserError("--tls-cert and --tls-key must be a PEM certificate and its key") from None
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    return files


def _port_for(args: argparse.Namespace) -> int:
    """The port to listen on. If another user has the default, the next one that agents try."""
    if isinstance(args.port, _DefaultPort) and args.host == LOOPBACK:
        owner = owner_of_listener((LOOPBACK, args.port))
        if owner is not None and not is_own(owner):
            return expected_port(args.port, os.geteuid())
    return int(args.port)


def _listen(args: argparse.Namespace) -> socket.socket:
    port = _port_for(args)
    try:
        found = socket.getaddrinfo(args.host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UserError(f"--host: {args.host!r} is not an address or a known name") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    _check_exposure(str(address[0]), args)
    try:
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        if error.errno == EADDRINUSE:
            raise UserError(f"port {port} is in use; choose another with --port") from None
        raise UserError(f"cannot listen on {args.host}:{port}: {error.strerror}") from None
    return listener


def _listen_beside(first: socket.socket) -> socket.socket:
    """Another listener on the same port. The kernel spreads connections over them all.

    The first was bound without SO_REUSEPORT, so a second server still finds the port in use.
    """
    first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    listener = socket.socket(first.family, first.type, first.proto)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        listener.setsockopt(socket.SOL_SOCKET, option, 1)
    listener.bind(first.getsockname())
    listener.listen(_BACKLOG)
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


def _check_users_are_known(listener: socket.socket, args: argparse.Namespace) -> None:
    if not (args.token or args.allow_anonymous or owner_of_listener(listener.getsockname()[:2])):
        raise UserError(
            "this system does not tell which user a connection is from; "
            "set --token, or pass --allow-anonymous"
        )


def _url_of(listener: socket.socket, scheme: str) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
