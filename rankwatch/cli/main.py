"""The `rankwatch` command: picks a subcommand, and turns errors into one line."""

import argparse
import importlib
import keyword
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import rankwatch
from rankwatch.cli import UserError
from rankwatch.cli.report import printable
from rankwatch.client.rest.http import RemoteError

_COMMANDS = {
    "run": "run a training command and watch every rank that it starts",
    "serve": "start the server: the dashboard, the REST API and the database",
    "status": "print the health of a job, or list the jobs",
    "hosts": "list the hosts and their faults, or only the suspects, for sbatch --exclude",
    "analyze": "diagnose the dumps, logs, traces or recordings that a job left; needs no server",
    "import": "store such files on a server, as a job to browse",
    "export": "write a job's events as a Perfetto trace or as CSV",
    "token": "create, list or revoke teams' tokens",
    "webhook": "set, list or remove teams' webhooks",
    "doctor": "check that this node is ready to be watched",
    "demo": "train a small job that meets a fault, and diagnose it",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def _build_parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rankwatch",
        description="Names the rank and the line that hang a distributed training job.",
    )
    parser.add_argument("--version", action="version", version=f"rankwatch {rankwatch.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description)
        if name == chosen:  # a command does not pay for the imports of the others
            suffix = "_" if keyword.iskeyword(name) else ""
            try:
                module = importlib.import_module(f"rankwatch.cli.{name}{suffix}")
            except ModuleNotFoundError as error:  # as after `pip install --no-deps`
                raise UserError(f"{name} needs the package {error.name}; install it") from None
            module.add_arguments(subparser)
            subparser.set_defaults(execute=module.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        parser = _build_parser(words[0] if words else None)
        args = parser.parse_args(words)
        if "execute" not in args:
            parser.print_help(sys.stderr)
            return 2
        status: int = args.execute(args)
        if sys.stdout is not None:
            sys.stdout.flush()
    except (UserError, RemoteError) as error:
        print("rankwatch:", *map(printable, str(error).splitlines()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `rankwatch status | head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
