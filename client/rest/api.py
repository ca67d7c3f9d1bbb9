"""`rankwatch.Api`: the REST API's documents, for scripts and notebooks."""

import os
from collections.abc import Iterator
from typing import Any

from rankwatch.client.rest.http import (
    OwnServer,
    default_server,
    get_json,
    job_path,
    not_rankwatch,
    with_query,
)
from rankwatch.protocol.endpoint import check_server_url, check_token
from rankwatch.protocol.names import check_job_name

Document = dict[str, Any]

_PAGE_ITEMS = 10_000


class Api:
    """Reads a rankwatch server. Each method returns the document that docs/api.md describes.

    `server` and `token` default to RANKWATCH_SERVER and RANKWATCH_TOKEN, and the server then to
    your own on this host. Keyword arguments are the route's parameters. A list comes whole, or up
    to `limit` items. A request that fails raises `rankwatch.RemoteError`.
    """

    def __init__(
        self, server: str | None = None, token: str | None = None, *, timeout_s: float = 60.0
    ) -> None:
        named = server or os.environ.get("RANKWATCH_SERVER")
        if not named:
            self.server = default_server()
        elif named == os.environ.get("RANKWATCH_OWN_SERVER", "").partition(" ")[2]:
            self.server = OwnServer(named)  # `rankwatch run` set it
        else:
            self.server = named if isinstance(named, OwnServer) else check_server_url(named)
        self._token = check_token((token or os.environ.get("RANKWATCH_TOKEN", "")).strip())
        self._timeout_s = timeout_s

    def __repr__(self) -> str:
        return f"rankwatch.Api({self.server!r})"

    def jobs(self, **parameters: Any) -> Document:
        """The current attempts, under "jobs". Takes `search`, `status`, `order` and `team`."""
        return self._list("/api/v1/jobs", "jobs", parameters)

    def health(self, job: str, **parameters: Any) -> Document:
        """A job's status and findings. Takes `attempt` and `team`, as all of a job's routes do."""
        return self.get(job_path(check_job_name(job), "health"), **parameters)

    def findings(self, job: str, **parameters: Any) -> Document:
        """A job's findings, newest first, under "findings". Takes `kind`, `open` and `rank`."""
        return self._list(self._pin(job, "findings", parameters), "findings", parameters)

    def events(self, job: str, **parameters: Any) -> Document:
        """A job's collectives, sends and receives, under "events". Takes `rank`, `group`, `op`."""
        return self._list(self._pin(job, "events", parameters), "events", parameters)

    def iter_events(self, job: str, **parameters: Any) -> Iterator[Document]:
        """The same events one by one, for a job that has too many to hold in memory."""
        for page in self._pages(self._pin(job, "events", parameters), "events", parameters):
            yield from page["events"]

    def hosts(self, **parameters: Any) -> Document:
        """The hosts that jobs ran on, with their faults, under "hosts"."""
        return self._list("/api/v1/hosts", "hosts", parameters)

    def get(self, path: str, **parameters: Any) -> Document:
        """One answer of any route, such as "/api/v1/server"."""
        document: Document = get_json(
            self.server, with_query(path, parameters), self._token, self._timeout_s
        )
        return document

    def _pin(self, job: str, resource: str, parameters: dict[str, Any]) -> str:
        """The resource's path. Sets `attempt` and `team`, so that a restart cannot mix pages."""
        health = self.health(job, attempt=parameters.get("attempt"), team=parameters.get("team"))
        parameters.update(attempt=health.get("attempt"), team=health.get("team") or "")
        return job_path(job, resource)

    def _list(self, path: str, key: str, parameters: dict[str, Any]) -> Document:
        items: list[Document] = []
        for page in self._pages(path, key, parameters):
            items += page[key]
        return page | {key: items}

    def _pages(self, path: str, key: str, parameters: dict[str, Any]) -> Iterator[Document]:
        left = parameters.get("limit")
        while True:
            limit = _PAGE_ITEMS if left is None else min(left, _PAGE_ITEMS)
            page = self.get(path, **parameters | {"limit": limit})
            if not isinstance(page.get(key), list):
                raise not_rankwatch(self.server)
            yield page
            if left is not None:
                left -= len(page[key])
            if page.get("next_cursor") is None or (left is not None and left <= 0):
                return
            parameters = parameters | {"cursor": page["next_cursor"]}
