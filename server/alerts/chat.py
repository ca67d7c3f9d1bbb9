"""Converts a message for Slack, Discord or Microsoft Teams.

A job's text stays plain in each, so it cannot format, link or mention anything.
"""

import html
import re
from collections.abc import Callable
from typing import Any

from rankwatch.protocol.names import storable
from rankwatch.server.analysis import wording

Document = dict[str, Any]

_MAX_SLACK_CHARS = 3000  # of a section's text
_CUT_ENTITY = re.compile(r"&[a-z]*(?=…$)")
# Discord takes 2,000 UTF-16 units of content and 4,096 of description. A character, with its
# escape, takes at most two.
_MAX_DISCORD_HEADLINE_CHARS = 350
_MAX_DISCORD_URL_CHARS = 1200
_MAX_DISCORD_CHARS = 1000
_DISCORD_MARKUP = re.compile(r"[\\*_~`|<>#@:\[\]/-]|^[.+]")
_DISCORD_COLORS = {"opened": 0xD1242F, "killed": 0xD1242F, "closed": 0x1A7F37}
_DISCORD_GRAY = 0x6E7781
_MAX_TEAMS_CHARS = 1500  # of a paragraph. Teams takes 28 KB, and JSON up to 6 bytes a character.


def _paragraphs(message: Document) -> list[str]:
    """The headline, and then what was found."""
    finding = message["finding"]
    kind = finding["kind"].replace("_", " ")
    subject = message["job"] or "rankwatch"
    if team := message.get("team"):
        subject += f" (team {team})"
    status = f" The job is {message['status']}." if message["job"] else ""
    if message["event"] == "opened":
        headline = f"🔴 {subject}: {kind}.{status}"
        paragraphs = [headline, finding["summary"], finding["advice"]]
    elif message["event"] == "killed":
        headline = f"🛑 {subject}: {kind}. rankwatch has killed the job."
        paragraphs = [headline, finding["summary"], finding["advice"]]
    else:
        lasted = finding.get("lasted_s")  # a message that waits since an upgrade has none
        after = f" after {wording.duration(round(lasted) * 1e6)}" if lasted and lasted >= 1 else ""
        headline = f"🟢 {subject}: {kind} is over{after}.{status}"
        if reason := _cut_short(message):
            headline = f"⚪ {subject}: {kind} lasted until {reason}.{status}"
        paragraphs = [headline, f"It was: {finding['summary']}"]
    return [each for each in paragraphs if each]


def _cut_short(message: Document) -> str | None:
    """Why the finding closed, unless it recovered."""
    reason: str | None = message["finding"].get("evidence", {}).get("cut_short")
    return reason


def for_slack(message: Document) -> Document:
    paragraphs = _paragraphs(message)
    texts: list[Document] = [
        {"type": "plain_text", "text": _slack_text(each), "emoji": False} for each in paragraphs
    ]
    link = f"<{_slack_text(message['url'])}|Open in rankwatch>"
    texts.append({"type": "mrkdwn", "text": link, "verbatim": True})
    return {
        "text": _slack_text(" ".join(paragraphs[:2])),  # for notifications
        "mrkdwn": False,
        "unfurl_links": False,
        "blocks": [{"type": "section", "text": text} for text in texts],
    }


def _slack_text(text: str) -> str:
    return _CUT_ENTITY.sub("", storable(html.escape(text, quote=False), _MAX_SLACK_CHARS))


def for_discord(message: Document) -> Document:
    headline, *paragraphs = _paragraphs(message)
    content = _discord_text(headline, _MAX_DISCORD_HEADLINE_CHARS)
    # An embed's `url` would fail the whole message if Discord did not accept the address.
    if len(url := message["url"]) <= _MAX_DISCORD_URL_CHARS:
        content += f" [Open in rankwatch](<{url}>)"
    description = "\n\n".join(_discord_text(each, _MAX_DISCORD_CHARS) for each in paragraphs)
    color = _DISCORD_GRAY if _cut_short(message) else _DISCORD_COLORS[message["event"]]
    return {
        "content": content,
        "embeds": [{"description": description, "color": color}],
        "allowed_mentions": {"parse": []},
    }


def _discord_text(text: str, max_chars: int) -> str:
    """One line, with a backslash before each character that could start markup or a link."""
    return _DISCORD_MARKUP.sub(r"\\\g<0>", storable(" ".join(text.split()), max_chars))


def for_teams(message: Document) -> Document:
    """An Adaptive Card, for a workflow's webhook. A TextRun, unlike a TextBlock, is no Markdown."""
    runs = [{"type": "TextRun", "text": _teams_text(each)} for each in _paragraphs(message)]
    runs[0]["weight"] = "Bolder"
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "inlines": [run]} for run in runs],
        "actions": [
            {"type": "Action.OpenUrl", "title": "Open in rankwatch", "url": message["url"]}
        ],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None}
    return {"type": "message", "attachments": [attachment | {"content": card}]}


def _teams_text(text: str) -> str:
    """A zero-width space keeps {{DATE(...)}} from being evaluated, and <at> from being a tag."""
    return storable(re.sub(r"\{(?=\{)|<(?=/?at>)", "\\g<0>\u200b", text), _MAX_TEAMS_CHARS)


CONVERTERS: dict[str, Callable[[Document], Document]] = {
    "slack": for_slack,
    "discord": for_discord,
    "teams": for_teams,
}
