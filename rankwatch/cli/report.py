"""Writes to the terminal: the API's documents as plain text, and a progress bar."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rankwatch.protocol.endpoint import finding_page_url
from rankwatch.protocol.names import format_ranks

_SHOWN_RANKS = 3
_SHOWN_FRAMES = 6
_SHOWN_THREADS = 4
_SHOWN_CALLS = 6
_SHOWN_FAULTS = 6
_SHOWN_CLOSED = 5
_EXIT_STATUS = {"healthy": 0, "starting": 0, "finished": 0, "degraded": 1, "hung": 3, "failed": 3}
_EXIT_UNKNOWN = 4


def exit_status(health: Mapping[str, Any]) -> int:
    return _EXIT_STATUS.get(health["status"], _EXIT_UNKNOWN)


def print_text(text: str) -> None:
    """Print at once, with escapes for what the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextlib.contextmanager
def progress_bar(doing: str, finishing: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a bar on a terminal. It yields the function that takes bytes done and in all."""
    # An install with NumPy alone can analyse files, and has no Rich.
    if not (sys.stderr and sys.stderr.isatty() and importlib.util.find_spec("rich")):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(doing)
        yield lambda done, total: bar.update(
            task, completed=done, total=total, description=doing if done < total else finishing
        )


def format_health(health: Mapping[str, Any], server: str = "") -> str:
    """A job's status, then each open finding with its evidence, then the latest closed ones.

    Given the job's server, each open finding ends with its link.
    """
    size = health["world_size"]
    details = f"{size} rank{'s' * (size != 1)}"
    if team := health.get("team"):
        details = f"team {team}, {details}"
    if health.get("attempts", 1) > 1:
        details += f", attempt {health['attempt']} of {health['attempts']}"
    lines = [f"{health['job']}: {health['status']} ({details})"]
    if health.get("note"):
        lines.append(f"  {health['note']}")
    if health.get("dropped_events"):
        reasons = health.get("dropped_by_reason", {})
        why = ", ".join(f"{reason} {count}" for reason, count in reasons.items() if count)
        lines.append(f"  dropped events: {health['dropped_events']}" + (why and f" ({why})"))
    for finding in health["findings"]:
        if finding["open"]:
            lines += ["", f"{finding['kind']}: {finding['summary']}"]
            lines += [f"  {line}" for line in _details(finding)]
            if server:
                url = finding_page_url(
                    server, health["job"], health["attempt"], finding["id"], team
                )
                lines.append(f"  link: {url}")
    closed = [finding for finding in health["findings"] if not finding["open"]]
    if closed:
        closed.sort(key=lambda finding: finding.get("opened_us", 0))
        lines += ["", f"Earlier findings ({health['closed_findings']}):"]
        lines += [
            f"  {each['kind']}{_lasted(each)}: {each['summary']}"
            for each in closed[-_SHOWN_CLOSED:]
        ]
    return "\n".join(map(printable, lines))


def format_jobs(jobs: Sequence[Mapping[str, Any]]) -> str:
    if not jobs:
        return "No jobs yet. Start one with `rankwatch run -- COMMAND`."
    names = [("JOB", "TEAM"), *((job["job"], job.get("team") or "-") for job in jobs)]
    columns = 2 if any(job.get("team") for job in jobs) else 1
    labels = _aligned([each[:columns] for each in names])
    rows: list[tuple[Any, ...]] = [("STATUS", "RANKS", "FINDING")]
    rows += [(job["status"], job["world_size"], job.get("summary")) for job in jobs]
    return "\n".join(
        printable(f"{label}  {status:8}  {size:>5}  {summary or ''}".rstrip())
        for label, (status, size, summary) in zip(labels, rows, strict=True)
    )


def format_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(printable(line.rstrip()) for line in _aligned([headings, *rows]))


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]


def _lasted(finding: Mapping[str, Any]) -> str:
    seconds = round(finding.get("lasted_s") or 0)
    parts = [f"{seconds} s" if seconds < 120 else f"{seconds // 60} min"] * bool(seconds)
    if reason := finding.get("evidence", {}).get("cut_short"):
        parts.append(f"until {reason}")
    return f", which lasted {', '.join(parts)}" if parts else ""


def _details(finding: Mapping[str, Any]) -> Iterator[str]:
    evidence = finding.get("evidence") or {}
    for line in evidence.get("lines") or []:
        yield f"{line['file']}:{line['line']}: {line['text']}"
    # Of imported logs, an Xid's line is among those above.
    for entry in [] if evidence.get("lines") else (evidence.get("hardware") or [])[:_SHOWN_FAULTS]:
        if entry["text"] not in finding["summary"]:
            yield f"{entry['source']}: {entry['text']}"
    for field in ("culprits", "waiting"):
        if finding.get(field):
            yield f"{field}: {format_ranks(finding[field], strides=False)}"
    for call in (evidence.get("calls") or [])[:_SHOWN_CALLS]:
        arguments = ("dtype", "count", "reduction", "peer")
        given = ", ".join(f"{key}={call[key]}" for key in arguments if call.get(key) is not None)
        given += f", shape={call['shape']}" if len(call.get("shape") or ()) > 1 else ""
        yield f"{_ranks(call['ranks'])}: {call.get('op') or 'no call'}({given}){_at(call)}"
    for rank in (evidence.get("ranks") or [])[:_SHOWN_RANKS]:
        place = f" on {rank['host']}" if rank.get("host") else ""
        place += f", pid {rank['pid']}" if rank.get("pid") else ""
        state = str(rank.get("state") or "unknown").replace("_", " ")
        yield f"rank {rank['rank']}{place}: {state}{_at(rank)}"
        if error := rank.get("error"):
            first_line = next(iter(error["message"].splitlines()), "")
            yield f"    {error['type']}: {first_line}"
        yield from _threads(rank)
    if kill := evidence.get("kill"):
        yield f"killed: {format_ranks(kill['ranks'], strides=False)}, after {kill['after_s']:g} s"
        saved = f"{kill['stacks']} stacks and {kill['dumps']} Flight Recorder dumps"
        yield f"saved first: {saved}; `rankwatch export JOB --attempt N -o hang.zip` gets them"
    if finding.get("advice"):
        yield f"advice: {finding['advice']}"


def _threads(rank: Mapping[str, Any]) -> Iterator[str]:
    """The leading thread's frames, an awaited worker's, and one line for each other thread."""
    others = rank.get("threads") or []
    if others and rank.get("thread"):
        yield f"  thread {rank['thread']}:"
    yield from (f"    {frame}" for frame in (rank.get("stack") or [])[-_SHOWN_FRAMES:])
    for each in others[:_SHOWN_THREADS]:
        if each["role"] == "worker":
            yield f"  it waits for {each['name']}, pid {each['pid']}{_at(each)}"
            yield from (f"    {frame}" for frame in each["frames"][-_SHOWN_FRAMES:])
        else:
            does = "waits for it" if each["role"] == "waiting" else "is"
            yield f"  thread {each['name'] or 'without a name'} {does}{_at(each)}"
    if more := len(others[_SHOWN_THREADS:]) + rank.get("omitted_threads", 0):
        yield f"  and {more} more thread{'s' * (more != 1)}"


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) != 1)} {format_ranks(ranks, strides=False)}"


def _at(item: Mapping[str, Any]) -> str:
    return f" at {item['site']}" if item.get("site") else ""


def printable(line: str) -> str:
    """Escapes control characters, so that text from a job cannot drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)
