"""`rankwatch status`: a job's health, for a person or a script."""

import argparse
import json
import sys

from rankwatch.cli.errors import UserError
from rankwatch.cli.options import add_setting
from rankwatch.cli.remote import get_json, job_path
from rankwatch.cli.report import format_health, format_jobs
from rankwatch.protocol.endpoint import DEFAULT_SERVER, check_server_url, check_token
from rankwatch.protocol.names import check_job_name

_EXIT_STATUS = {"healthy": 0, "starting": 0, "finished": 0, "degraded": 1, "hung": 3, "failed": 3}
_EXIT_UNKNOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With a JOB, the exit status is 0 if it is healthy, starting or finished, 1 if degraded, "
        "3 if hung or failed, and 4 if unknown. 2 means an error."
    )
    parser.add_argument("job", nargs="?", metavar="JOB", help="without one, all jobs are listed")
    add_setting(
        parser,
        "--server",
        type=check_server_url,
        default=DEFAULT_SERVER,
        metavar="URL",
        help="the server to ask",
    )
    add_setting(parser, "--token", type=check_token, help="the server's token")
    parser.add_argument("--attempt", type=int, metavar="N", help="instead of the latest attempt")
    parser.add_argument("--json", action="store_true", help="print the API's document")


def execute(args: argparse.Namespace) -> int:
    document = get_json(args.server, _path_of(args), args.token)
    try:
        if args.job is None:
            text, status = format_jobs(document["jobs"]), 0
        else:
            text = format_health(document)
            status = _EXIT_STATUS.get(document["status"], _EXIT_UNKNOWN)
    except (KeyError, TypeError):
        raise UserError(f"what answers at {args.server} is not a rankwatch server") from None
    encoding = sys.stdout.encoding or "utf-8"
    text = json.dumps(document, indent=2) if args.json else text
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return status


def _path_of(args: argparse.Namespace) -> str:
    if args.job is None:
        if args.attempt is not None:
            raise UserError("--attempt needs a JOB")
        return "/api/v1/jobs"
    try:
        path = job_path(check_job_name(args.job), "health")
    except ValueError as error:
        raise UserError(str(error)) from None
    return path if args.attempt is None else f"{path}?attempt={args.attempt}"
