"""`rankwatch status`: a job's health, for a person or a script."""

import argparse
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rankwatch.cli import UserError, options
from rankwatch.cli.remote import RemoteError, add_server_options, add_team_option, not_rankwatch
from rankwatch.cli.report import exit_status, format_health, format_jobs, print_text, printable
from rankwatch.client.rest.api import Api
from rankwatch.protocol.teams import NO_TEAM

_PERIOD_S = 1.0
_TIMEOUT_S = 10.0
_ENDED = ("finished", "failed")
_STUCK = ("hung", "failed")

Document = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With a JOB, the exit status is 0 if it is healthy, starting or finished, 1 if degraded, "
        "3 if hung or failed, and 4 if unknown. 2 means an error."
    )
    parser.add_argument(
        "job", nargs="?", type=options.job, metavar="JOB", help="without one, all jobs are listed"
    )
    add_server_options(parser)
    add_team_option(parser)
    parser.add_argument("--attempt", type=int, metavar="N", help="instead of the latest attempt")
    parser.add_argument("--json", action="store_true", help="print the API's document")
    parser.add_argument(
        "--watch",
        action="store_true",
        help="print each change until the job has finished or failed; with --json, one a line",
    )
    options.add_setting(
        parser,
        "--hung-for",
        type=options.seconds,
        metavar="SECONDS",
        help="with --watch: exit with 3 only when a running job has been stuck this long",
    )


def execute(args: argparse.Namespace) -> int:
    if args.job is None and args.attempt is not None:
        raise UserError("--attempt needs a JOB")
    if args.hung_for and not args.watch and "RANKWATCH_HUNG_FOR" not in os.environ:
        print("rankwatch: ignoring --hung-for: it needs --watch", file=sys.stderr)
    try:
        if args.watch:
            return _watch(args)
        document = _fetch(args)
        text = _format(document, args)
        print_text(json.dumps(document, indent=2) if args.json else text)
        return 0 if args.job is None else exit_status(document)
    except (KeyError, TypeError):
        raise not_rankwatch(args.server) from None


def _fetch(args: argparse.Namespace) -> Document:
    api = Api(args.server, args.token, timeout_s=_TIMEOUT_S)
    if args.job is None:
        return api.jobs(order="trouble", team=args.team)
    return api.health(args.job, attempt=args.attempt, team=args.team)


def _format(document: Document, args: argparse.Namespace) -> str:
    if args.job is None:
        rows = Counter((job["job"], job.get("team")) for job in document["jobs"])
        return format_jobs(
            [
                _numbered(job) if rows[job["job"], job.get("team")] > 1 else job
                for job in document["jobs"]
            ]
        )
    others = [
        f"Also running under this name: --attempt {each['attempt']}, which is {each['status']}."
        for each in document.get("concurrent_attempts", ())
    ]
    return "\n".join([format_health(document, args.server), *map(printable, others)])


def _numbered(job: Document) -> Document:
    return job | {"job": f"{job['job']} (attempt {job['attempt']})"}


def _watch(args: argparse.Namespace) -> int:
    watchdog = Watchdog(args.hung_for) if args.hung_for else None
    shown = None
    documents = _poll(args)
    while True:
        document = next(documents)
        if args.job is None:
            signature, done = [_signature(job) for job in document["jobs"]], False
        else:
            signature = [_signature(document)]
            done = watchdog.is_done(document) if watchdog else document["status"] in _ENDED
        if signature != shown or done:
            shown = signature
            text = f"[{time.strftime('%F %T')}]\n{_format(document, args)}\n"
            print_text(json.dumps(document) if args.json else text)
        if done:
            return exit_status(document)


def _signature(job: Document) -> object:
    """The fields whose change is printed. Not the summary, whose seconds always change."""
    findings = [
        [each[field] for field in ("id", "kind", "open", "culprits")]
        for each in job.get("findings", ())
    ]
    return job["job"], job.get("team"), job["attempt"], job["status"], findings


def _poll(args: argparse.Namespace) -> Iterator[Document]:
    """Yields a document each second. It waits out an absent server, or a job not yet known."""
    last_error = ""
    while True:
        try:
            document = _fetch(args)
        except RemoteError as error:
            if error.status is not None and error.status != 404 and error.status < 500:
                raise
            if str(error) != last_error:
                last_error = str(error)
                print(f"rankwatch: waiting: {printable(last_error)}", file=sys.stderr, flush=True)
        else:
            last_error = ""
            if args.job is not None:  # a job of this name that another team starts is not ours
                args.team = document.get("team") or NO_TEAM
            yield document
        time.sleep(_PERIOD_S)


class Watchdog:
    """Tells when a job has finished, or has been stuck for long enough to be cancelled.

    Time passes only by the job's own reports. So an earlier attempt of a requeued job never counts,
    nor does one that its launcher has torn down and is about to restart.
    """

    def __init__(self, limit_s: float) -> None:
        self._limit_us = limit_s * 1e6
        self._first_report_us: int | None = None
        self._hang: object = None
        self._hang_seen_us = 0

    def is_done(self, health: Document) -> bool:
        reported_us: int = health["updated_us"]
        if self._first_report_us is None:
            self._first_report_us = reported_us
        if health["status"] not in _STUCK:
            self._hang = None
            return health["status"] == "finished" and reported_us != self._first_report_us
        hang = (health["attempt"], [each["id"] for each in health["findings"][:1]])
        if hang != self._hang:
            self._hang, self._hang_seen_us = hang, reported_us
        return reported_us - self._hang_seen_us >= self._limit_us
