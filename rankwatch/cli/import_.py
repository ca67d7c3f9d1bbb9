"""`rankwatch import`: sends the files that a job left to a server, as a job to browse."""

import argparse
import json
import os
import secrets
from collections.abc import Callable, Iterator
from urllib.parse import quote, urlencode

from rankwatch.cli import UserError
from rankwatch.cli.analyze import PATH_HELP, format_import, name_of
from rankwatch.cli.options import add_setting
from rankwatch.cli.remote import (
    add_server_options,
    add_team_option,
    get_json,
    not_rankwatch,
    request_json,
)
from rankwatch.cli.report import print_text, printable, progress_bar
from rankwatch.protocol.endpoint import IMPORT_PATH, job_page_url
from rankwatch.protocol.names import check_job_name
from rankwatch.server.importers import TooLargeError, UnusableError, find_files
from rankwatch.server.importers.job import bytes_to_send
from rankwatch.server.importers.sources import MAX_UPLOAD_BYTES, STDIN, is_regular

_TIMEOUT_S = 3600.0
_READ_BYTES = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help=PATH_HELP)
    add_setting(
        parser,
        "--job",
        type=check_job_name,
        metavar="NAME",
        help="its name; by default the folder's, or a recording's own",
    )
    add_server_options(parser)
    add_team_option(parser)
    parser.add_argument("--json", action="store_true", help="print the server's answer")


def execute(args: argparse.Namespace) -> int:
    try:
        sizes = {path: bytes_to_send(path) for _, path in find_files(args.paths)}
    except (UnusableError, TooLargeError) as error:
        raise UserError(printable(str(error))) from None
    if sum(sizes.values()) > MAX_UPLOAD_BYTES:
        raise UserError(f"the files hold more than {MAX_UPLOAD_BYTES >> 30} GB; compress them")
    _check_access(args)  # before a long upload
    naming = {"job": args.job} if args.job else {"name_hint": name_of(args.paths)}
    naming |= {"team": args.team} if args.team else {}
    boundary = secrets.token_hex(16)
    with progress_bar("Sending", "The server is reading") as bar:
        answer = request_json(
            args.server,
            f"{IMPORT_PATH}?{urlencode(naming)}",
            args.token,
            method="POST",
            body=_form(sizes, boundary, bar),
            headers={"Content-Type": f"multipart/form-data; boundary={boundary}"},
            timeout_s=_TIMEOUT_S,
        )
    try:
        url = job_page_url(args.server, answer["job"], answer["attempt"], answer.get("team"))
        text = f"{format_import(answer)}\n\nBrowse it at {url}"
    except (KeyError, TypeError):
        raise not_rankwatch(args.server) from None
    print_text(json.dumps(answer, indent=2) if args.json else text)
    return 0


def _check_access(args: argparse.Namespace) -> None:
    if get_json(args.server, "/api/v1/server", args.token).get("role") == "read":
        raise UserError("this token is read-only")


def _form(sizes: dict[str, int], boundary: str, bar: Callable[[int, int], None]) -> Iterator[bytes]:
    done, total = 0, sum(sizes.values())
    for path, size_bytes in sizes.items():
        name = "stdin" if path == STDIN else path
        yield (
            f'--{boundary}\r\nContent-Disposition: form-data; name="files"; '
            f'filename="{quote(os.fsencode(name))}"\r\n\r\n'
        ).encode()
        try:
            with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
                # A pipe has no size, and a log that is still growing is sent as it was.
                left = size_bytes if is_regular(path) else MAX_UPLOAD_BYTES
                while chunk := file.read(min(left, _READ_BYTES)):
                    yield chunk
                    left -= len(chunk)
                    bar(done := done + len(chunk), total)
        except OSError as error:
            raise UserError(printable(f"cannot read {path}: {error.strerror}")) from None
        yield b"\r\n"
    yield f"--{boundary}--\r\n".encode()
