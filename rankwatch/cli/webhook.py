"""`rankwatch webhook`: sets, lists and removes teams' webhooks."""

import argparse
import getpass
import sys
from typing import get_args

from rankwatch.cli import UserError, options
from rankwatch.cli.remote import add_server_options
from rankwatch.cli.report import format_table, print_text
from rankwatch.client.rest.http import get_json, request_json, send_json
from rankwatch.protocol.webhooks import WebhookFormat, check_webhook_url

_PATH = "/api/v1/webhooks"
_MAX_LINE_BYTES = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each action needs the server's own --token."
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    setting = actions.add_parser("set", help="post the findings of a team's jobs to an address")
    listing = actions.add_parser("list", help="list the webhooks, without their addresses")
    removing = actions.add_parser("remove", help="stop posting for a team")
    for each in (setting, removing):
        each.add_argument("team", type=options.team, metavar="TEAM")
    setting.add_argument(
        "url", nargs="?", metavar="URL", help="else it is read from standard input, unseen by ps"
    )
    setting.add_argument("--format", choices=get_args(WebhookFormat), help="else by the address")
    for each, action in ((setting, _set), (listing, _list), (removing, _remove)):
        add_server_options(each)
        each.set_defaults(action=action)


def execute(args: argparse.Namespace) -> int:
    print_text(args.action(args))
    return 0


def _set(args: argparse.Namespace) -> str:
    try:
        url = check_webhook_url(args.url or _read_url())
    except ValueError as error:
        raise UserError(f"the webhook's address {error}") from None
    wanted = {"url": url, "format": args.format}
    stored = send_json(args.server, f"{_PATH}/{args.team}", args.token, "PUT", wanted)
    return f"The findings of team {args.team} go to {stored['host']}, as {stored['format']}."


def _read_url() -> str:
    if sys.stdin.isatty():
        return getpass.getpass("The webhook's address: ").strip()
    return sys.stdin.buffer.readline(_MAX_LINE_BYTES).decode("utf-8-sig", "replace").strip()


def _list(args: argparse.Namespace) -> str:
    webhooks = get_json(args.server, _PATH, args.token)["webhooks"]
    rows = [(each["team"], each["format"], each["host"]) for each in webhooks]
    return format_table(("TEAM", "FORMAT", "HOST"), rows) if rows else "No team has a webhook."


def _remove(args: argparse.Namespace) -> str:
    request_json(args.server, f"{_PATH}/{args.team}", args.token, method="DELETE")
    return f"Team {args.team} no longer has a webhook."
