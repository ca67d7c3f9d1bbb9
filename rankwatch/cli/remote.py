"""The flags that name a server, and the requests that commands make to it."""

import argparse

from rankwatch.cli.options import Unconverted, add_setting
from rankwatch.client.rest.http import (
    OwnServer,
    RemoteError,
    default_server,
    get_json,
    job_path,
    not_rankwatch,
    open_response,
    read_chunks,
    request_json,
)
from rankwatch.protocol.endpoint import check_server_url, check_token
from rankwatch.protocol.teams import NO_TEAM, check_team_name

__all__ = [
    "OwnServer",
    "RemoteError",
    "add_server_options",
    "add_team_option",
    "default_server",
    "get_json",
    "job_path",
    "not_rankwatch",
    "open_response",
    "read_chunks",
    "request_json",
]


class _DefaultServer(OwnServer, Unconverted):
    """Passes through argparse as the OwnServer that it is."""


def add_server_options(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    if default is None and isinstance(default := default_server(), OwnServer):
        default = _DefaultServer(default)
    add_setting(
        parser,
        "--server",
        type=check_server_url,
        default=default,
        metavar="URL",
        help="the server's address",
    )
    add_setting(parser, "--token", type=check_token, help="the server's token, or a team's")


def add_team_option(parser: argparse.ArgumentParser) -> None:
    add_setting(
        parser,
        "--team",
        type=lambda text: text if text == NO_TEAM else check_team_name(text),
        help="with the server's tokens, whose job is meant; '' is no team's",
    )
