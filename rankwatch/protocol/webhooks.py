"""Checks a webhook's address, and tells from it which format the receiver takes."""

from typing import Literal
from urllib.parse import urlsplit

from rankwatch.protocol.endpoint import check_server_url, check_token

WebhookFormat = Literal["json", "slack", "discord", "teams"]

_MAX_URL_CHARS = 4096
_DOMAINS: dict[WebhookFormat, tuple[str, ...]] = {
    "slack": (".hooks.slack.com", ".hooks.slack-gov.com"),
    "discord": (".discord.com", ".discordapp.com"),
    # Not logic.azure.com, where any Logic App may be waiting for the plain document.
    "teams": (".api.powerplatform.com", ".webhook.office.com"),
}


def check_webhook_url(text: str) -> str:
    """An address needs a scheme and may have a query. The error never repeats it."""
    try:
        url = urlsplit(text)
        check_server_url(f"{url.scheme}://{url.netloc}")
        check_token(text)
    except ValueError:
        raise ValueError("must be an http:// or https:// address, with no user or space") from None
    if len(text) > _MAX_URL_CHARS:
        raise ValueError(f"must be at most {_MAX_URL_CHARS} characters long")
    return text


def format_of_url(url: str) -> WebhookFormat:
    parts = urlsplit(url)
    host = f".{parts.hostname}"
    for name, domains in _DOMAINS.items():
        if host.endswith(domains):
            return "slack" if name == "discord" and parts.path.endswith("/slack") else name
    return "json"
