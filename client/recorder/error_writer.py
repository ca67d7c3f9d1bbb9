"""Writes the errors that belong to no operation to a rank's notes."""

from time import monotonic_ns

from rankwatch.client.recorder.call_sites import CodeMap, masked
from rankwatch.client.recorder.ring_writer import RingWriter
from rankwatch.protocol.metadata import DeviceError, Handling
from rankwatch.protocol.names import storable

MAX_ERROR_CHARS = 1000


def message_of(error: BaseException) -> str:
    return storable(masked(str(error)), MAX_ERROR_CHARS)


class ErrorWriter:
    def __init__(self, rank: int, writer: RingWriter, code_map: CodeMap) -> None:
        self._rank = rank
        self._writer = writer
        self._code_map = code_map
        self._last_handled = (0, 0)
        self._has_reported_device_error = False

    def report_handling(self, error: BaseException) -> None:
        """Note an exception in flight: clean-up code that communicates hides the real error."""
        now_ns = monotonic_ns()
        last_id, last_ns = self._last_handled
        if isinstance(error, Exception) and (id(error) != last_id or now_ns - last_ns > 10**9):
            self._last_handled = (id(error), now_ns)
            self._writer.write_metadata(
                Handling(self._rank, now_ns // 1000, self._code_map.describe(error))
            )

    def report_device_error(self, error: BaseException) -> None:
        if not self._has_reported_device_error:
            self._has_reported_device_error = True
            message = message_of(error)
            self._writer.write_metadata(DeviceError(self._rank, monotonic_ns() // 1000, message))
