"""`rankwatch token`: creates, lists and revokes teams' tokens."""

import argparse
import json
import sys
import time
from typing import Any, get_args

from rankwatch.cli import UserError, options
from rankwatch.cli.remote import add_server_options
from rankwatch.cli.report import format_table, print_text
from rankwatch.client.rest.http import get_json, request_json, send_json
from rankwatch.protocol.teams import Role, check_token_id

_PATH = "/api/v1/tokens"
_ROLES = (
    "report: for jobs, which can only send their events; read: sees the team's jobs; "
    "admin: does both, and imports and deletes the team's jobs"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each action needs the server's own --token."
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    create = actions.add_parser("create", help="print a new token, which is never shown again")
    create.add_argument("team", type=options.team, metavar="TEAM", help="a new or existing team")
    create.add_argument("--role", choices=get_args(Role), required=True, help=_ROLES)
    create.add_argument("--note", default="", metavar="TEXT", help="who or what it is for")
    listing = actions.add_parser("list", help="list the tokens, without their secrets")
    listing.add_argument("team", nargs="?", type=options.team, metavar="TEAM", help="else all")
    revoke = actions.add_parser("revoke", help="make a token useless; its jobs stay")
    revoke.add_argument("id", metavar="ID", help="its id in the list, or the token itself")
    for each, action in ((create, _create), (listing, _list), (revoke, _revoke)):
        add_server_options(each)
        each.add_argument("--json", action="store_true", help="print the API's document")
        each.set_defaults(action=action)


def execute(args: argparse.Namespace) -> int:
    document, text = args.action(args)
    print_text(json.dumps(document, indent=2) if args.json else text)
    return 0


def _create(args: argparse.Namespace) -> tuple[Any, str]:
    wanted = {"team": args.team, "role": args.role, "note": args.note}
    new = send_json(args.server, _PATH, args.token, "POST", wanted)
    # Standard output holds the token alone, for $(...).
    print(f"rankwatch: created {_describe(new)}; it is shown only now", file=sys.stderr)
    return new, new["token"]


def _list(args: argparse.Namespace) -> tuple[Any, str]:
    stored = get_json(args.server, _PATH, args.token)["tokens"]
    tokens = [each for each in stored if args.team in (None, each["team"])]
    rows = [
        (t["id"], t["team"], t["role"], _day(t["created_us"]), _day(t["revoked_us"]), t["note"])
        for t in tokens
    ]
    table = format_table(("ID", "TEAM", "ROLE", "CREATED", "REVOKED", "NOTE"), rows)
    return {"tokens": tokens}, table if rows else "No tokens. `rankwatch token create` makes one."


def _revoke(args: argparse.Namespace) -> tuple[Any, str]:
    try:
        token_id = check_token_id(args.id)
    except ValueError as error:
        raise UserError(f"{error}; see `rankwatch token list`") from None
    revoked = request_json(args.server, f"{_PATH}/{token_id}", args.token, method="DELETE")
    return revoked, f"Revoked {_describe(revoked)}."


def _describe(token: dict[str, Any]) -> str:
    return f"the {token['role']} token {token['id']} of team {token['team']}"


def _day(time_us: int | None) -> str:
    return time.strftime("%F", time.localtime(time_us / 1e6)) if time_us else "-"
