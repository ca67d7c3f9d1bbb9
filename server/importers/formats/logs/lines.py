"""Reads job logs line by line, and hands each line to the reader that knows it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.masking import mask_urls
from rankwatch.server.importers.cursor import LogCursor
from rankwatch.server.importers.reader import FileReader, LineReader
from rankwatch.server.importers.sources import MAX_LINE_CHARS, InputFile, is_checkpoint

_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1b|\\033)\[[0-9;?]{0,20}[A-Za-z]|\0+")
_JSON_RECORD = re.compile(
    r'^\{[^\n]{0,1000}?"(?:log|message|MESSAGE|textPayload)" ?: ?("(?:[^"\\\n]|\\.)*") ?[,}].*',
    re.M,
)
_CONTROLS = re.compile("[\1-\6\16-\32\34-\37]")


class LogReader(FileReader):
    def __init__(self, readers: list[LineReader]) -> None:
        self._readers = readers

    def recognizes(self, source: InputFile) -> bool:
        """Any text may be a log."""
        text, sample = source.head_text, source.head_text[:8192]
        is_binary = 50 * len(_CONTROLS.findall(sample)) > len(sample) or not text.strip("\0")
        return not is_checkpoint(source.head) and (
            not is_binary or "NCCL" in text or "[rank" in text
        )

    def read(self, source: InputFile) -> None:
        cursor, found, text = LogCursor(source), False, ""
        damaged = sum(reader.damaged_lines for reader in self._readers)
        failures = len(self.logged.failures)
        for reader in self._readers:
            reader.follows_until = 0
            reader.begin_file(source.report.path)
        for text in _pieces(source.text()):
            found |= self._read_piece(text, cursor)
        for reader in self._readers:
            reader.end_file(cursor)
        own = self.logged.failures[failures:]
        is_kernel_log = own and not cursor.stamps and all(each.source == "kernel" for each in own)
        if cursor.first_us and not is_kernel_log:
            self.logged.times_us += [cursor.first_us, cursor.last_us] * found
        if damaged := sum(reader.damaged_lines for reader in self._readers) - damaged:
            source.report.add_problem(f"{damaged:,} of its lines on collectives are damaged")
        if not found and re.match(r'\s*\{\s*"[^\n]*[^}\s]\s*$', source.head_text):
            raise FormatError("its JSON is cut short or damaged")
        if not found:
            raise FormatError(
                "it has no line of NCCL, PyTorch or Paddle, and no failure of a launcher, Slurm, "
                "Kubernetes or the kernel"
            )
        if text.strip() and ("NCCL" in text or "group_key" in text):  # pasted text ends so, too
            source.report.add_problem("it ends inside a line, so it may be cut short")

    def _read_piece(self, text: str, cursor: LogCursor) -> bool:
        # A large log repeats a few lines with other numbers, so these say which readers it needs.
        kinds = b"\n".join(set(_without_digits(text).split(b"\n")))
        searches = [
            (reader, re.compile("|".join(words) or "(?!)").search)
            for reader in self._readers
            if (
                words := [
                    re.escape(word) for word in reader.words if _without_digits(word) in kinds
                ]
            )
            or reader.follows_until > cursor.number
        ]
        if not searches:
            cursor.number += text.count("\n")
            return False
        found, first = False, cursor.number + 1
        for cursor.number, whole in enumerate(mask_urls(text).split("\n"), first):
            # A progress bar's redraws are read as lines, but not counted.
            for line in whole.rstrip("\r").split("\r") if "\r" in whole else (whole,):
                for reader, search in searches:
                    if (cursor.number <= reader.follows_until and line) or search(line):
                        found |= reader.read_line(line, cursor)
        cursor.number -= 1  # what follows the last line end goes on in the next piece
        return found


def _without_digits(text: str) -> bytes:
    return text.encode(errors="replace").translate(None, b"0123456789")


def _pieces(stream: IO[str]) -> Iterator[str]:
    """Yields whole lines, a megabyte at a time. The last piece is the unfinished line."""
    rest = ""
    while more := stream.read(MAX_LINE_CHARS):
        text, newline, rest = (rest + more).rpartition("\n")
        if not newline and len(rest) > MAX_LINE_CHARS:
            text, _, rest = rest.rpartition("\r") if "\r" in rest[1:] else (rest, "", "")
        yield _plain(text + newline)
    yield _plain(rest)


def _unwrap(record: re.Match[str]) -> str:
    with suppress(ValueError):
        return str(json.loads(record[1], strict=False)).rstrip("\n").replace("\n", "\r")
    return record[0]


def _plain(text: str) -> str:
    """Drops colour codes, and the JSON in which Docker and log collectors wrap each line."""
    text = _JSON_RECORD.sub(_unwrap, text) if text.startswith("{") else text
    text = text.replace("\xa0", " ")  # as in a log that was copied from a web page
    is_plain = "\x1b" not in text and "\\" not in text and "\0" not in text
    return text if is_plain else _COLOUR.sub("", text)
