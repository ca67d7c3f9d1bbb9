"""`rankwatch run`: run a command, and watch every Python process below it that joins a job."""

import argparse
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Mapping

import rankwatch
from rankwatch.cli.errors import UserError
from rankwatch.cli.options import add_setting, port, seconds
from rankwatch.protocol.endpoint import DEFAULT_PORT

# A rank may have waited 0.4 s already, and we may add 2 s to an exit in all.
_AGENT_LIMIT_S = 0.9
_CLOSING_LIMIT_S = 1.1
_SERVER_SETTINGS = ("hang_after", "startup_after", "db")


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
        "--port",
        type=port,
        default=DEFAULT_PORT,
        help="with no --server, the local port on which to find a server or start one",
    )
    started = "for a server that this command starts:"
    for flag, meaning in (
        ("--hang-after", "seconds without progress that make a hang"),
        ("--startup-after", "seconds that a rendezvous may take"),
    ):
        add_setting(parser, flag, type=seconds, metavar="SECONDS", help=f"{started} {meaning}")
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
    from rankwatch.cli.announcer import Announcer, say
    from rankwatch.client import job_folder
    from rankwatch.client.settings import Settings, default_job_name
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

    given = {name: str(value) for name in _SERVER_SETTINGS if (value := vars(args)[name])}
    started = None
    if not url:
        url, started = local_server.find_or_start(args.port, given | {"token": token})
    settings = Settings(server=url, job=job, token=token)
    say(f"watching {job} at {job_page_url(url, job)}")
    # A variable may be meant for the server's own command, so only flags earn this note.
    flags = [name for name in given if f"RANKWATCH_{name.upper()}" not in os.environ]
    if flags and started is None:
        ignored = ", ".join("--" + name.replace("_", "-") for name in flags)
        say(f"ignoring {ignored}: that server keeps its own settings")

    announcer = Announcer(settings, started)
    folder = job_folder.folder_of(settings)
    with tempfile.NamedTemporaryFile("r", prefix="rankwatch-report-") as report:
        ours = settings.as_environment() | {"RANKWATCH_REPORT": report.name}
        try:
            pid = child.start(command, _instrumented(os.environ) | ours)
        except OSError as error:
            say(f"cannot run {command[0]!r}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        announcer.start()
        status = child.wait(pid)
        ended_s = time.monotonic()
        while os.path.exists(folder) and time.monotonic() < ended_s + _AGENT_LIMIT_S:
            for warning in job_folder.claim_notices(folder):  # no rank is left to say it
                say(warning)
            time.sleep(0.01)
        counts = [int(word) for word in report.read().split() if word.isdecimal()]

    announcer.close(ended_s + _CLOSING_LIMIT_S, ranks_reported=bool(counts))
    if counts and counts[-1]:
        say(f"{counts[-1]} events did not reach {url}")
    if started is not None and announcer.saw_job:
        say(f"to see this job again: {_serve_command(args.db)}")
    return status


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
