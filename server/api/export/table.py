"""CSV: a row for each collective, send and receive, with the fields of the events route."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from rankwatch.protocol.tables import Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE
from rankwatch.server.api.export.source import Source
from rankwatch.server.api.operations import rows_of

COLUMNS = (
    *("rank", "group", "seq", "op", "dtype", "count", "bytes", "state"),
    *("enqueued_us", "started_us", "finished_us", "site"),
    *("step", "reduction", "peer", "shape", "host"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def write_csv(source: Source) -> Iterator[bytes]:
    yield _encode([COLUMNS])
    for events in source.finished():
        yield _encode(_rows(source, events))
    still_open = source.open.copy()
    still_open["finished_us"] = 0
    yield _encode(_rows(source, still_open))


def _rows(source: Source, events: Table) -> Iterator[Sequence[object]]:
    for row in rows_of(events[events["op"] < FIRST_LIFECYCLE]):
        event = source.labels.detail(row)
        event["group"] = _inert(event["group"])
        event["site"] = _inert(event["site"])
        event["host"] = _inert(source.hosts.get(row["rank"]))
        event["shape"] = "x".join(map(str, event["shape"] or ()))
        yield [event[column] for column in COLUMNS]


@lru_cache(maxsize=4096)
def _inert(text: str | None) -> str:
    """A cell that no spreadsheet runs as a formula, and that drives no terminal."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text or "")
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _encode(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
