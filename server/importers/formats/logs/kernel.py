"""Reads a kernel log, from dmesg, journalctl or syslog: Xid errors and out-of-memory kills."""

import re

from rankwatch.protocol.kernel_log import WORDS, parse_kernel_line
from rankwatch.server.analysis.known_errors import xid_message
from rankwatch.server.analysis.offline.log_evidence import LoggedProcess
from rankwatch.server.importers.cursor import LogCursor
from rankwatch.server.importers.formats.logs.prefixes import process_of
from rankwatch.server.importers.reader import LineReader

_HOST = re.compile(r"(?<!\S)([\w.-]{1,200}) kernel: ")
_SINCE_BOOT = re.compile(r"\[ *\d{1,8}\.\d{1,6}\] ")


class KernelReader(LineReader):
    words = WORDS

    def read_line(self, line: str, cursor: LogCursor) -> bool:
        line = line[:2000]
        if (parsed := parse_kernel_line(line)) is None:
            return False
        named = _HOST.search(line)
        host = named[1] if named else process_of(line).host
        process = LoggedProcess(host=host, pid=parsed.pid, bus=parsed.bus)
        message = "oom-kill" if parsed.xid is None else xid_message(parsed.xid, line)
        clock = cursor.first_us, cursor.last_us, cursor.stamps
        failure = cursor.failure("kernel", line, message, process)
        cursor.first_us, cursor.last_us, cursor.stamps = clock  # it does not tell when the job ran
        # A time before dmesg's seconds since boot is when a job printed the line.
        failure.has_own_time &= bool(named) or not _SINCE_BOOT.search(line)
        return self.logged.add(failure)
