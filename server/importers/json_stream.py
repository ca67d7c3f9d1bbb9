"""Reads a large JSON document one value at a time, so that memory does not grow with it."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from rankwatch.server.importers import limits
from rankwatch.server.importers.errors import FormatError

_CONTENT = re.compile(r"[^\s,:]")
_READ_CHARS = 1 << 20
_LONGEST_TOKEN_CHARS = 1 << 16


class JsonStream:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._text, self._position = "", 0

    def members(self, long_list: str) -> Iterator[tuple[str, Any]]:
        """The outer object's keys and values, with one pair for each item of `long_list`.

        A document that is a list counts as that one. Raises FormatError where it breaks off.
        """
        if self._peek() == "[":
            yield from self._items(long_list)
            return
        self._position += 1
        while self._peek() != "}":
            key = self._value()
            if key == long_list and self._peek() == "[":
                yield from self._items(key)
            else:
                yield key, self._value()

    def values(self) -> Iterator[Any]:
        """The items of a list, or documents that follow one another."""
        if self._peek() == "[":
            yield from (value for _, value in self._items(""))
            return
        while self._skip_separators():
            yield self._value()

    def _items(self, key: str) -> Iterator[tuple[str, Any]]:
        self._position += 1
        while self._peek() != "]":
            yield key, self._value()
        self._position += 1

    def _fill(self) -> bool:
        kept = self._text[self._position :]
        if len(kept) > limits.MAX_DOCUMENT_BYTES:
            raise FormatError(f"one value in it is over {limits.MAX_DOCUMENT_BYTES >> 20} MB")
        more = self._stream.read(max(_READ_CHARS, len(kept)))
        self._text, self._position = kept + more, 0
        return bool(more)

    def _skip_separators(self) -> bool:
        """Whether anything follows them."""
        while (found := _CONTENT.search(self._text, self._position)) is None:
            self._position = len(self._text)
            if not self._fill():
                return False
        self._position = found.start()
        return True

    def _peek(self) -> str:
        if not self._skip_separators():
            raise FormatError("its JSON is cut short")
        return self._text[self._position]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_go_on = "Unterminated" in error.msg or (
                    len(self._text) - error.pos < _LONGEST_TOKEN_CHARS
                )
                if not may_go_on or not self._fill():
                    raise FormatError(f"its JSON is cut short or damaged ({error.msg})") from None
            except (ValueError, RecursionError):
                raise FormatError("its JSON is nested too deeply, or damaged") from None
            else:
                if end < len(self._text):  # else a number may go on in the next piece
                    self._position = end
                    return value
                length = end - self._position
                if not self._fill():
                    self._position = length
                    return value
