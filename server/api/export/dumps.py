"""Writes a ZIP archive of the ranks' last stacks, and the Flight Recorder dumps of a killed job."""

import base64
import contextlib
import io
import pickle
import zipfile
from collections.abc import Iterator

import msgspec

from rankwatch.protocol.blocks import inflate
from rankwatch.protocol.metadata import FlightDump, Stack
from rankwatch.server.api.export.source import ExportSource

_MAX_DUMP_BYTES = 64 << 20


def write_dumps(source: ExportSource) -> Iterator[bytes]:
    """The archive, in pieces. Each dump is a pickle, named as PyTorch's own tools expect."""
    sink = _Sink()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("stacks.txt", "w", force_zip64=True) as stacks:
            for stack in source.metadata_of(Stack):
                stacks.write(_stack_text(stack, source.hosts.get(stack.rank, "")).encode())
                yield sink.take()
        for dump in source.metadata_of(FlightDump):
            name = f"{dump.backend}/rank_{dump.rank}"
            try:
                archive.writestr(name, _pickled(dump))
            except (ValueError, RecursionError) as error:
                archive.writestr(f"damaged/{name}.txt", f"This dump cannot be read: {error}\n")
            yield sink.take()
    yield sink.take()


def _pickled(dump: FlightDump) -> bytes:
    """Made here from JSON, so that it holds nothing which runs code when it is loaded."""
    text = inflate(base64.b64decode(dump.packed), _MAX_DUMP_BYTES, "it")
    document = msgspec.json.decode(text)
    with contextlib.suppress(LookupError, TypeError):
        for entry in document["entries"]:  # JSON has no tuples
            entry["process_group"] = tuple(entry["process_group"])
    return pickle.dumps(document, protocol=2)


def _stack_text(stack: Stack, host: str) -> str:
    threads = [(stack.thread, stack.frames), *((each.name, each.frames) for each in stack.threads)]
    lines = [f"rank {stack.rank} on {host}, innermost call last"]
    if stack.handling:
        lines.append(f"  handling {stack.handling.type}: {stack.handling.message}")
    for name, frames in threads:
        lines += [f"  thread {name}".rstrip(), *(f"    {frame}" for frame in frames)]
    return "\n".join(lines) + "\n\n"


class _Sink(io.RawIOBase):
    """A file that cannot seek, so that `zipfile` writes each member once."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._written += data
        return len(data)

    def take(self) -> bytes:
        taken, self._written = bytes(self._written), bytearray()
        return taken
