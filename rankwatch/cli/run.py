"""`rankwatch run`: run a command, and watch every process below it that joins a job."""

import argparse
import os
import re
import shlex
import sys
import time
from collections.abc import Mapping, Sequence

import rankwatch
from rankwatch.cli import UserError
from rankwatch.cli.options import add_setting, one_of, port, seconds
from rankwatch.client.launch_key import launcher_spans_hosts
from rankwatch.client.settings import (
    DEFAULT_KILL_AFTER_S,
    HOOKS,
    ON_HANG,
    Settings,
    default_job_name,
)
from rankwatch.protocol.endpoint import DEFAULT_PORT

KILLED_STATUS = 124  # as of timeout(1). A script can tell it from a crash, and requeue.
_CLOSING_LIMIT_S = 1.0  # a rank may have waited 0.4 s already, and we may add 2 s in all
_STUCK_LIMIT_S = 0.4
_SERVER_SETTINGS = ("startup_after", "db")
_ONE_VIEW = (
    "this job spans several hosts, and each one's server sees only its own ranks; for one view, "
    "start `rankwatch serve --host 0.0.0.0 --token T` on one host and add "
    "`--server http://HOST:8642 --token T`, or add `--record DIR` on a shared disk"
)
_NODES_FLAG = re.compile(r"(?:^| )--(?:nnodes|num[-_]nodes|num[-_]machines)[= ](?:\d+:)?(\d+)\b")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rankwatch run [OPTION...] -- COMMAND..."
    add_setting(parser, "--server", metavar="URL", help="the server's address")
    add_setting(
        parser,
        "--job",
        metavar="NAME",
        help="the job's name; else Slurm's, torchrun's or the script's",
    )
    add_setting(parser, "--token", help="the server's token")
    add_setting(
        parser,
        "--record",
        metavar="DIR",
        help="write a recording there, for `analyze` and `import`; without --server, only that",
    )
    add_setting(
        parser,
        "--port",
        type=port,
        default=DEFAULT_PORT,
        help="with no --server, the local port on which to find a server or start one",
    )
    add_setting(
        parser,
        "--hook",
        type=one_of(*HOOKS),
        default="auto",
        help="PyTorch's hook: native, python, or auto for the native one once it is built",
    )
    add_setting(
        parser,
        "--hang-after",
        type=seconds,
        metavar="SECONDS",
        help="seconds without progress that make a hang in this job; else the server's",
    )
    add_setting(
        parser,
        "--on-hang",
        type=one_of(*ON_HANG),
        default="report",
        metavar="ACTION",
        help="report, or kill: save the ranks' stacks and dumps, and end them for a restart",
    )
    add_setting(
        parser,
        "--kill-after",
        type=seconds,
        default=DEFAULT_KILL_AFTER_S,
        metavar="SECONDS",
        help="with --on-hang kill, seconds for which the job must have been hung",
    )
    started = "for a server that this command starts:"
    add_setting(
        parser,
        "--startup-after",
        type=seconds,
        metavar="SECONDS",
        help=f"{started} seconds that a rendezvous may take",
    )
    add_setting(parser, "--db", metavar="PATH_OR_URL", help=f"{started} its file or database URL")
    parser.add_argument(
        "command_line",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="what to run, such as: torchrun --nproc-per-node 4 train.py",
    )


def execute(args: argparse.Namespace) -> int:
    if not sys.platform.startswith("linux"):
        raise UserError("run works only on Linux")
    from rankwatch.cli import child, local_server
    from rankwatch.cli.agent_supervisor import AgentSupervisor
    from rankwatch.cli.health_poller import HealthPoller, say
    from rankwatch.cli.remote import OwnServer
    from rankwatch.client.agent.status_pipe import StatusListener
    from rankwatch.client.integrations.nccl.launching import plugin_variables
    from rankwatch.protocol.endpoint import check_server_url, check_token, job_page_url
    from rankwatch.protocol.names import check_job_name

    command = args.command_line[1:] if args.command_line[:1] == ["--"] else args.command_line
    if not command:
        raise UserError("name a command: rankwatch run -- torchrun --nproc-per-node 4 train.py")
    try:
        job = check_job_name(args.job or default_job_name(os.environ, command))
        token = check_token(args.token or "")
        url = check_server_url(args.server) if args.server else ""
    except ValueError as error:
        raise UserError(str(error)) from None
    if not child.exists(command[0]):
        say(f"{command[0]!r}: command not found")
        return 127

    record = _prepare_recording(args.record) if args.record else ""
    child.hide_from_ps([token, args.db if "@" in (args.db or "") else ""])

    given = {name: str(value) for name in _SERVER_SETTINGS if (value := vars(args)[name])}
    started = None
    is_partial = not url and not record and spans_hosts(os.environ, command)
    if not url and not record:
        per_host = is_partial and not args.db
        url, started = local_server.find_or_start(
            args.port, given | {"token": token}, say, per_host
        )
        url = OwnServer(url)
    server_uid = os.geteuid() if isinstance(url, OwnServer) else None
    settings = Settings(
        server=url,
        job=job,
        token=token,
        record=record,
        server_uid=server_uid,
        hang_after_s=args.hang_after or 0.0,
        kill_after_s=args.kill_after if args.on_hang == "kill" and url else 0.0,
    )
    if url:
        say(f"watching {job} at {job_page_url(url, job, team=settings.team)}")
    if is_partial:
        say(_ONE_VIEW)
    if record:
        say(f"recording {job} in {record}")
    if args.on_hang == "kill" and (is_partial or not url):
        say("--on-hang kill can act only with a server that sees all ranks; add --server")
    # A variable may be meant for the server's own command, so only flags earn this note.
    flags = [name for name in given if f"RANKWATCH_{name.upper()}" not in os.environ]
    if flags and started is None:
        ignored = ", ".join("--" + name.replace("_", "-") for name in flags)
        reason = "that server keeps its own settings" if url else "no server is started"
        say(f"ignoring {ignored}: {reason}")

    listener = StatusListener()
    poller = HealthPoller(settings, started, listener)
    supervisor = AgentSupervisor(settings, listener, poller.server_exists)
    ours = settings.as_environment()
    ours |= {"RANKWATCH_REPORT": listener.address, "RANKWATCH_HOOK": args.hook}
    ours |= plugin_variables(os.environ, settings, say)
    try:
        pid = child.start(command, _instrumented(os.environ) | ours)
    except OSError as error:
        say(f"cannot run {command[0]!r}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    poller.start()
    supervisor.start()
    status = child.wait(pid)

    ended_s = time.monotonic()
    report = supervisor.close(ended_s)
    is_stuck = report is not None and report.is_final and bool(report.messages)
    poller.close(
        ended_s + (_STUCK_LIMIT_S if is_stuck else _CLOSING_LIMIT_S), has_failed=status != 0
    )
    for message in report.messages if report else ():
        say(message)
    if started is not None and poller.saw_job:
        say(f"to see this job again: {_serve_command(started.other_database() or args.db)}")
    if record and report is not None:
        say(f"for the verdict: rankwatch analyze {shlex.quote(record)}")
    return KILLED_STATUS if report is not None and report.kill else status


def _prepare_recording(folder: str) -> str:
    """Creates the folder and checks it, so that a mistake shows before the job starts."""
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise UserError(f"cannot record in {folder}: it is not a folder") from None
    except OSError as error:
        raise UserError(f"cannot record in {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"cannot record in {folder}: it is not writable")
    return os.path.abspath(folder)


def _instrumented(environ: Mapping[str, str]) -> dict[str, str]:
    from rankwatch.client import boot

    search_path = [os.path.dirname(os.path.abspath(boot.__file__)), environ.get("PYTHONPATH", "")]
    return {
        **environ,
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "RANKWATCH_HOME": os.path.dirname(os.path.dirname(os.path.abspath(rankwatch.__file__))),
        "RANKWATCH_PYTHON": sys.executable,
    }


def _serve_command(db: str | None) -> str:
    if not db:
        return "rankwatch serve"
    # A URL can hold a password, and a job's output ends up in shared logs.
    return f"rankwatch serve --db {'URL' if '://' in db else shlex.quote(os.path.abspath(db))}"


def spans_hosts(environ: Mapping[str, str], command: Sequence[str]) -> bool:
    """Tells from the launcher's variables and flags whether the job runs on several hosts."""
    nodes = [
        *_NODES_FLAG.findall(" ".join(command)),
        environ.get("PET_NNODES", "").rpartition(":")[2],
    ]
    return any(each.isdecimal() and int(each) > 1 for each in nodes) or launcher_spans_hosts(
        environ
    )
