"""Tells a webhook when a finding opens and when it closes."""

from rankwatch.server.alerts.notifier import Notifier
from rankwatch.server.alerts.webhook import Webhook

__all__ = ["Notifier", "Webhook"]
