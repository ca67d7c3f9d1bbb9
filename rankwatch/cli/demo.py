"""`rankwatch demo`: run a real job that meets a fault, and show its diagnosis."""

import argparse
import contextlib
import importlib.util
import secrets
import signal
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from rankwatch.cli import UserError
from rankwatch.cli.local_server import LocalServer
from rankwatch.cli.options import add_setting
from rankwatch.cli.remote import RemoteError, get_json, job_path
from rankwatch.cli.report import format_health, print_text
from rankwatch.demo.catalog import DEFAULT_SCENARIO, HANG_AFTER_S, SCENARIOS, Scenario
from rankwatch.demo.processes import FAULT_LINE, RunningJob, plain_environment, run_job, run_server
from rankwatch.protocol.endpoint import DEFAULT_PORT, check_server_url, check_token, job_page_url
from rankwatch.protocol.teams import team_of_token

_POLL_S = 0.1
_REQUEST_LIMIT_S = 60.0
_VERDICT_LIMIT_S = 180.0
_LAST_REPORT_LIMIT_S = 15.0  # after the job has exited
_FINDING_LIMIT_S = 4 * HANG_AFTER_S  # from a fault to its finding
_STACK_LIMIT_S = 1.0  # a culprit's stack can arrive just after its finding
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class _Target:
    """The server that the demo's job reports to, and the job's name there."""

    server: str
    job: str
    token: str = field(default="", repr=False)
    verdict_limit_s: float = _VERDICT_LIMIT_S

    @property
    def page_url(self) -> str:
        return job_page_url(self.server, self.job, team=team_of_token(self.token))

    def health(self) -> Any:
        """None until the job has reported."""
        try:
            path = job_path(self.job, "health")
            return get_json(self.server, path, self.token, _REQUEST_LIMIT_S)
        except RemoteError as error:
            if error.status == 404:
                return None
            raise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scenario",
        nargs="?",
        default=DEFAULT_SCENARIO,
        metavar="SCENARIO",
        help=f"the job to run (default: {DEFAULT_SCENARIO})",
    )
    parser.add_argument("--list", action="store_true", help="list the scenarios")
    parser.add_argument("--exit", action="store_true", help="exit after the verdict")
    parser.add_argument(
        "--any-port", action="store_true", help="serve on a free port, not the default one"
    )
    # RANKWATCH_SERVER is not read: a demo's hang would then set off a team's alerts unasked.
    parser.add_argument(
        "--server", metavar="URL", help="report to this server, instead of starting one"
    )
    add_setting(parser, "--token", type=check_token, help="with --server: its token")


def execute(args: argparse.Namespace) -> int:
    if args.list:
        for each in SCENARIOS.values():
            print(f"{each.name:22} {each.kind or 'healthy':10} {each.title}")
        return 0
    scenario = SCENARIOS.get(args.scenario)
    if scenario is None:
        raise UserError(f"there is no scenario {args.scenario!r}; see `rankwatch demo --list`")
    if not sys.platform.startswith("linux"):
        raise UserError("the demo watches a real job, which needs Linux")
    if importlib.util.find_spec("torch") is None:
        raise UserError("the demo trains with PyTorch, which is not installed: pip install torch")
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)
    try:
        if args.server is None:
            _run_on_own_server(scenario, 0 if args.any_port else DEFAULT_PORT, not args.exit)
        else:
            _run_on_given_server(scenario, args.server, args.token or "", not args.exit)
    except KeyboardInterrupt:
        return 130
    return 0


def _run_on_own_server(scenario: Scenario, port: int, stays: bool) -> None:
    with (
        run_server(port) as server,
        run_job(scenario, server.url, environment=plain_environment()) as job,
    ):
        _await_server(server)
        target = _Target(server.url, scenario.name)
        _introduce(scenario, target)
        print_text("\n" + format_health(_await_verdict(scenario, target, job), server.url))
        if stays:
            with contextlib.suppress(KeyboardInterrupt):
                print_text(f"\nThe dashboard stays at {target.page_url} until Ctrl-C.")
                server.process.wait()
                raise UserError(f"the demo's server stopped: {server.failure()}")


def _run_on_given_server(scenario: Scenario, address: str, token: str, stays: bool) -> None:
    try:
        server = check_server_url(address)
    except ValueError as error:
        raise UserError(f"--server: {error}") from None
    try:  # before the job starts, so that a wrong address or token fails at once
        startup_after_s = get_json(server, "/api/v1/server", token)["startup_after_s"]
    except RemoteError as error:
        if error.status != 403 or not token:
            raise
        startup_after_s = None  # the token may only report
    # A name of its own, so that it is never taken for a restart of someone's job.
    name = f"demo-{scenario.name}-{secrets.token_hex(2)}"
    target = _Target(server, name, token, _VERDICT_LIMIT_S + (startup_after_s or 0))
    settings = {"RANKWATCH_TOKEN": token, "RANKWATCH_HANG_AFTER": str(HANG_AFTER_S)}
    with run_job(scenario, server, name, plain_environment() | settings, reports_end=True) as job:
        _introduce(scenario, target)
        if startup_after_s is None:
            _await_fault(job)
            print_text("\nThis token cannot read, so the verdict is only on the dashboard.")
        else:
            print_text("\n" + format_health(_await_verdict(scenario, target, job), server))
        if stays and not job.exited:
            with contextlib.suppress(KeyboardInterrupt):
                print_text(f"\nThe job stays as it is until Ctrl-C. See it at {target.page_url}")
                job.process.wait()


def _introduce(scenario: Scenario, target: _Target) -> None:
    print_text(f"{scenario.title} ({scenario.world_size} ranks, --hang-after {HANG_AFTER_S})")
    print_text(f"Dashboard: {target.page_url}")


def _interrupt(number: int, frame: object) -> None:
    for each in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


def _await_server(server: LocalServer) -> None:
    try:
        get_json(server.url, "/healthz", "", _REQUEST_LIMIT_S)
    except RemoteError as error:
        raise UserError(f"the demo's server did not start: {server.failure() or error}") from None


def _relay_progress(job: RunningJob, relayed: set[str]) -> None:
    for line in job.output().split("\n")[:-1]:
        fault = FAULT_LINE.match(line)
        text = f"fault: {fault[2]}" if fault else line
        if (fault or line.startswith("step ")) and text not in relayed:
            relayed.add(text)
            print_text(f"  {text}")


def _await_fault(job: RunningJob) -> None:
    """Relay the job's progress until it has ended, or its fault is old enough to be found."""
    deadline_s = time.monotonic() + _VERDICT_LIMIT_S
    relayed: set[str] = set()
    while time.monotonic() < deadline_s and not job.exited:
        _relay_progress(job, relayed)
        if FAULT_LINE.search(job.output()):
            deadline_s = min(deadline_s, time.monotonic() + _FINDING_LIMIT_S)
        time.sleep(_POLL_S)


def _await_verdict(scenario: Scenario, target: _Target, job: RunningJob) -> Any:
    """Relay the job's progress until it has a finding or has ended."""
    deadline_s = time.monotonic() + target.verdict_limit_s
    relayed: set[str] = set()
    while time.monotonic() < deadline_s:
        health = target.health()
        _relay_progress(job, relayed)
        if health and any(each["kind"] != scenario.earlier_kind for each in health["findings"]):
            time.sleep(_STACK_LIMIT_S)
            return target.health()
        if health and health["status"] in ("finished", "failed"):
            return health
        if job.exited:
            deadline_s = min(deadline_s, time.monotonic() + _LAST_REPORT_LIMIT_S)
        time.sleep(_POLL_S)
    last_line = job.output().strip().rpartition("\n")[2] or "it printed nothing"
    raise UserError(f"the job got no verdict. Its last line: {last_line}")
