"""`rankwatch hosts`: the hosts' faults across jobs, and the suspects for `sbatch --exclude`."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from rankwatch.cli.remote import add_server_options, get_json, not_rankwatch, request_json
from rankwatch.cli.report import print_text, printable

_SINFO = ("sinfo", "--all", "--noheader", "--Node", "--format=%N %n")
_SINFO_TIMEOUT_S = 5
# Anyone who reports can name a host. A shell would split other names, and Slurm expand them.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")

Document = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "To keep a job off the suspects: sbatch --exclude=$(rankwatch hosts --suspect). "
        "If the server is down, that excludes nothing, and says so."
    )
    add_server_options(parser)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--suspect", action="store_true", help="print only the suspects' names, with commas between"
    )
    choice.add_argument("--clear", metavar="HOST", help="say that a suspect host is repaired")
    parser.add_argument("--json", action="store_true", help="print the API's document")


def execute(args: argparse.Namespace) -> int:
    if args.clear is None:
        path = "/api/v1/hosts" + "?suspect=true" * args.suspect
        document = get_json(args.server, path, args.token)
    else:
        path = f"/api/v1/hosts/{quote(args.clear, safe='', errors='replace')}/clear"
        document = request_json(args.server, path, args.token, method="POST")
    try:
        print_text(json.dumps(document, indent=2) if args.json else _format(document, args))
    except (KeyError, TypeError):
        raise not_rankwatch(args.server) from None
    return 0


def _format(document: Document, args: argparse.Namespace) -> str:
    if args.clear is not None and document["suspect"]:
        reasons = " ".join(document["reasons"])
        return printable(f"{document['host']} stays suspect while a job reports this: {reasons}")
    if args.clear is not None:
        return printable(f"Cleared {document['host']}. Only new faults can make it suspect.")
    if args.suspect:
        return ",".join(_names_to_exclude([each["host"] for each in document["hosts"]]))
    return _table(document["hosts"])


def _table(hosts: Sequence[Document]) -> str:
    if not hosts:
        return "No host has run a job in the last 30 days."
    width = max(len("HOST"), *(len(each["host"]) for each in hosts))
    lines = [f"{'HOST':{width}}  ATTEMPTS  FAULTS  SUSPECT"]
    for each in hosts:
        line = f"{each['host']:{width}}  {each['attempts']:>8}  {each['faults']:>6}"
        if each["suspect"]:
            until = time.strftime("%F %R", time.localtime(each["suspect_until_us"] / 1e6))
            line += f"  until {until}"
        lines += [line, *(f"  {reason}" for reason in each["reasons"])]
    return "\n".join(map(printable, lines))


def _names_to_exclude(hosts: Sequence[str]) -> list[str]:
    """The names as Slurm knows them, if it is here: one that it does not know fails sbatch."""
    nodes = _slurm_nodes() if hosts else {}
    names = set()
    for host in hosts:
        found = (nodes.get(host) or nodes.get(host.partition(".")[0])) if nodes else {host}
        if found and _PLAIN_NAME.fullmatch(host):
            names |= found
        else:
            why = "Slurm has no such node" if nodes else "that is no plain host name"
            print(printable(f"rankwatch: leaving out the suspect {host!r}: {why}"), file=sys.stderr)
    return sorted(names)


def _slurm_nodes() -> dict[str, set[str]]:
    """Slurm's nodes, by their own names and by their hosts'. Empty if Slurm does not answer."""
    try:
        listing = subprocess.run(
            _SINFO, capture_output=True, text=True, timeout=_SINFO_TIMEOUT_S, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    pairs = [line.split() for line in listing.splitlines() if len(line.split()) == 2]
    by_host: dict[str, set[str]] = {}
    for node, host in pairs:
        for name in (host, host.partition(".")[0]):
            by_host.setdefault(name, set()).add(node)
    return by_host | {node: {node} for node, _ in pairs}
