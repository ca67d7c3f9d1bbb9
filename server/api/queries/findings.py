"""Finds the findings whose trouble touches a window of time."""

from rankwatch.server.analysis.findings import Record
from rankwatch.server.store import Job, Reader

_MAX_RECORDS = 200
_LONGEST_DETECTION_US = 3_600_000_000


def records_touching(reader: Reader, job: Job, start_us: int, end_us: int) -> list[Record]:
    """The latest 200, newest first. A finding may have been opened after the window's end."""
    windows = ((end_us, end_us + _LONGEST_DETECTION_US), (start_us, end_us))
    found = {
        record.id: record
        for window in windows
        for record in reader.jobs.records_between(job.id, *window, _MAX_RECORDS)
        if record.began_us <= end_us and (record.ended_us or start_us) >= start_us
    }
    return [found[id_] for id_ in sorted(found, reverse=True)[:_MAX_RECORDS]]
