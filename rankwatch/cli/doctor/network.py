"""Checks that this node can report to the server, and how far apart their clocks are."""

import time
from collections.abc import Iterator

from rankwatch import __version__
from rankwatch.cli.doctor import Check
from rankwatch.cli.remote import RemoteError, default_server, get_json, not_rankwatch, request_json
from rankwatch.protocol.endpoint import INGEST_PATH
from rankwatch.protocol.teams import team_of_token

_TIMEOUT_S = 5.0
_SAMPLES = 5
_TOLERATED_OFFSET_MS = 250  # up to this, the server draws a host's events by its wall clock


def check_server(named: str, token: str | None) -> Iterator[Check]:
    server = named or default_server()
    try:
        version, round_trip_ms, ahead_ms = min(
            (_sample(server) for _ in range(_SAMPLES)), key=lambda sample: sample[1]
        )
    except RemoteError as error:
        if not named:
            advice = "`rankwatch run` starts one. For several hosts, name one with --server."
            yield Check("server", "warn", f"none is named, and none is at {server}", advice)
        else:
            yield Check("server", "fail", str(error))
        yield Check("clock", "skip", "it needs a server")
        return
    detail = f"rankwatch {version} at {server} answers in {round_trip_ms:.0f} ms"
    if refusal := _why_batches_are_refused(server, token):
        yield Check("server", "fail", f"a job could not report: {refusal}")
    elif version != __version__:
        yield Check("server", "warn", detail, f"This node has {__version__}. Install one version.")
    else:
        owner = f" for team {team}" if named and (team := team_of_token(token)) else ""
        yield Check("server", "ok", f"{detail}, and takes reports{owner}")
    yield _check_clock(ahead_ms, round_trip_ms / 2)


def _sample(server: str) -> tuple[str, float, float]:
    """The server's version, the round trip, and how far our clock is ahead of the server's."""
    began_s = time.monotonic()
    answer = get_json(server, "/healthz", None, _TIMEOUT_S)
    round_trip_ms = (time.monotonic() - began_s) * 1000
    if answer.get("service") != "rankwatch" or not isinstance(answer.get("time_us"), int):
        raise not_rankwatch(server, 200)
    ahead_ms = time.time() * 1000 - round_trip_ms / 2 - answer["time_us"] / 1000
    return str(answer.get("version")), round_trip_ms, ahead_ms


def _why_batches_are_refused(server: str, token: str | None) -> str | None:
    """Posts an empty batch. It stores nothing, and gets 400 only if the token was accepted."""
    try:
        request_json(server, INGEST_PATH, token, method="POST", body=b"", timeout_s=_TIMEOUT_S)
    except RemoteError as error:
        if error.status != 400:
            return str(error)
    try:
        get_json(server, "/api/v1/jobs?limit=1", token, _TIMEOUT_S)
    except RemoteError as error:
        if error.status == 503:  # its database is away
            return str(error)
    return None


def _check_clock(ahead_ms: float, error_ms: float) -> Check:
    side = "ahead of" if ahead_ms >= 0 else "behind"
    detail = f"{abs(ahead_ms):,.0f} ms {side} the server's (± {error_ms:.0f} ms)"
    if abs(ahead_ms) - error_ms <= _TOLERATED_OFFSET_MS:
        return Check("clock", "ok", detail)
    advice = "Hangs are found all the same, but the timeline aligns hosts less exactly. Use NTP."
    return Check("clock", "warn", detail, advice)
