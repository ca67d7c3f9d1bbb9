"""The formats of Discord and Teams, as a receiver on loopback gets them."""

import json
import re
from dataclasses import replace

import pytest

from rankwatch.protocol.webhooks import format_of_url
from tests.server.alerts.receiver import CLOSED, OPEN, STALL, after, notifier_of, save

MARKUP = "@everyone <@1> **b** [a](http://a.example) `c` <at>Al</at> {{DATE(2017-02-14T06:00:00Z)}}"


def sent(store, receiver, format, job, summary, advice):
    notifier = notifier_of(store, receiver, job, format)
    finding = replace(STALL, summary=summary, advice=advice)
    for record in (OPEN, CLOSED):
        save(store, replace(record, finding=finding))
    notifier.send_due()
    return receiver.taken


@pytest.mark.parametrize(
    ("url", "format"),
    [
        ("https://hooks.slack.com/services/a", "slack"),
        ("https://discord.com/api/webhooks/1/a?thread_id=2", "discord"),
        ("https://canary.discordapp.com/api/v10/webhooks/1/a", "discord"),
        ("https://discord.com/api/webhooks/1/a/slack", "slack"),
        ("https://a.0b.environment.api.powerplatform.com:443/powerautomate/a?sig=b", "teams"),
        ("https://prod-1.westus.logic.azure.com/workflows/a", "json"),
        ("https://notdiscord.com/api/webhooks/1/a", "json"),
        ("https://discord.com.example/hooks.slack.com", "json"),
    ],
)
def test_the_address_tells_the_format(url, format):
    assert format_of_url(url) == format


def test_in_discord_a_jobs_text_stays_text(sqlite, receiver):
    opened, closed = sent(sqlite, receiver, "discord", "a_b) @here", MARKUP, "# Look\n> at it")
    assert {path for path, _ in receiver.tries} == {"/hook/s3cret?a=1&wait=true"}
    assert opened["allowed_mentions"] == closed["allowed_mentions"] == {"parse": []}
    assert opened["content"] == (
        r"🔴 a\_b) \@here\: stall. The job is hung. [Open in rankwatch]"
        "(<https://ops.example/watch/jobs/a_b%29%20%40here?attempt=1&finding=1>)"
    )
    description = opened["embeds"][0]["description"]
    assert re.sub(r"\\(.)", r"\1", description) == f"{MARKUP}\n\n# Look > at it"
    assert not set(re.sub(r"\\.", "", description)) & set("@<>*[]`#/")
    assert closed["embeds"][0]["color"] != opened["embeds"][0]["color"]


def test_in_teams_a_jobs_text_stays_text(sqlite, receiver):
    opened, _ = sent(sqlite, receiver, "teams", "a_b", MARKUP, "Look.")
    (attachment,) = opened["attachments"]
    card = attachment["content"]
    assert (opened["type"], card["type"]) == ("message", "AdaptiveCard")
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert {block["type"] for block in card["body"]} == {"RichTextBlock"}
    texts = [run["text"] for block in card["body"] for run in block["inlines"]]
    shown = [text.replace("\u200b", "") for text in texts]
    assert shown == ["🔴 a_b: stall. The job is hung.", MARKUP, "Look."]
    assert not re.search(r"\{\{|</?at>", texts[1])
    assert card["actions"][0]["url"] == "https://ops.example/watch/jobs/a_b?attempt=1&finding=1"


@pytest.mark.parametrize("character", ["😀", "*", '"'])
@pytest.mark.parametrize("format", ["discord", "teams"])
def test_the_longest_message_fits(sqlite, receiver, format, character):
    def units(text):
        return len(text.encode("utf-16-le")) // 2

    texts = character * 200, character * 9000, "\x01" * 9000
    opened, closed = sent(sqlite, receiver, format, *texts)
    for message in (opened, closed):
        assert len(json.dumps(message, ensure_ascii=False).encode()) < 28_000
        if format == "discord":
            assert units(message["content"]) <= 2000
            assert units(message["embeds"][0]["description"]) <= 4096


def test_a_fraction_of_a_second_in_retry_after_is_kept(sqlite, receiver):
    receiver.statuses, receiver.retry_after = [429], "30.5"
    notifier = notifier_of(sqlite, receiver, "a", "discord")
    save(sqlite, OPEN)
    for seconds, taken in ((0, 0), (20, 0), (31, 1)):
        notifier.send_due(after(seconds))
        assert len(receiver.taken) == taken
