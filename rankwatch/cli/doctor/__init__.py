"""`rankwatch doctor`: tries on this node what a watched job will need."""

import argparse
import json
import socket
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

from rankwatch.cli import UserError
from rankwatch.cli.remote import add_server_options
from rankwatch.cli.report import print_text, printable


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "warn", "fail", "skip"]  # with "warn" a job is watched, but less well
    detail: str
    advice: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Run it with the Python, in the container and as the user of your job. The exit status "
        "is 1 if a check fails; a warning leaves it 0."
    )
    add_server_options(parser, default="")
    parser.add_argument("--json", action="store_true", help="print the checks as one line of JSON")


def execute(args: argparse.Namespace) -> int:
    if not sys.platform.startswith("linux"):
        raise UserError("jobs can be watched only on Linux")
    checks = []
    for check in _checks(args):
        checks.append(check)
        if not args.json:
            print_text(printable(f"{check.result:4}  {check.name:6}  {check.detail}"))
            if check.advice:
                print_text(printable(f"{'':14}{check.advice}"))
    passed = all(check.result != "fail" for check in checks)
    if args.json:
        results = [asdict(check) for check in checks]
        print_text(json.dumps({"host": socket.gethostname(), "ok": passed, "checks": results}))
    return 0 if passed else 1


def _checks(args: argparse.Namespace) -> Iterator[Check]:
    from rankwatch.cli.doctor.hardware import check_hardware
    from rankwatch.cli.doctor.hook import check_hook, check_native, check_plugin
    from rankwatch.cli.doctor.network import check_server
    from rankwatch.cli.doctor.node import check_ring, check_stacks

    yield from check_server(args.server, args.token)
    yield (ring := check_ring())
    yield check_stacks()
    yield (native := check_native())
    yield check_plugin()
    yield from check_hardware()
    if ring.result == "fail":
        yield Check("hook", "skip", "it needs a ring")
    else:
        yield check_hook("" if native.result == "ok" else "python")
