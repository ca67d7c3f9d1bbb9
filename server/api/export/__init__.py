"""Writes a job's events for other tools, piece by piece, so that no size needs more memory."""

from rankwatch.server.api.export.route import router

__all__ = ["router"]
