"""Closes finished streams, reports what was not delivered, and saves it for `rankwatch import`."""

import contextlib
import os
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from rankwatch.client.agent import status_pipe
from rankwatch.client.agent.collect.host import HostStream
from rankwatch.client.agent.export.file import FileDestination, file_name_part
from rankwatch.client.agent.export.queue import DestinationQueue
from rankwatch.client.agent.export.sender import DeliveryError, Sender
from rankwatch.client.agent.status_pipe import AgentStatus
from rankwatch.protocol import recording
from rankwatch.protocol.batch import Origin
from rankwatch.protocol.endpoint import DEFAULT_SERVER
from rankwatch.protocol.names import content_id

_KEPT_S = 30 * 86400.0
_LIMIT_BYTES = 1 << 30
_BATCH_BYTES = 2 << 20

_NO_RUN = ""


class Shutdown:
    def __init__(self, senders: Sequence[Sender], warn: Callable[[str], None]) -> None:
        self._senders = senders
        self._warn = warn
        self._saved_folder = ""  # set once something is saved there
        self._save_error = ""
        # By the address of the `rankwatch run` above a rank. Several can share an agent.
        self._undelivered: defaultdict[str, Counter[Sender]] = defaultdict(Counter)
        self._sent: dict[str, AgentStatus] = {}
        self._kills: dict[str, str] = {}  # of each address's latest stream
        self._has_warned = False

    def note_kill(self, stream: HostStream, message: str) -> None:
        self._kills |= dict.fromkeys(_addresses(stream), message)

    def note_restart(self, address: str) -> None:
        self._kills.pop(address, None)

    def retire(self, stream: HostStream) -> None:
        for address in _addresses(stream):
            self._undelivered[address].update(self._count(stream))
        for sender in self._senders:
            if self._can_save(sender) and _lacks(sender, stream):
                self._save(sender, stream)
        stream.close()

    def report_status(self, streams: Sequence[HostStream]) -> None:
        """Send each `rankwatch run` its job's status. Without one, the last rank prints it."""
        by_address: dict[str, list[HostStream]] = {address: [] for address in self._undelivered}
        for stream in streams:
            for address in _addresses(stream):
                by_address.setdefault(address, []).append(stream)
        for address, own in by_address.items():
            if address == _NO_RUN:
                self._warn_through_ranks(own)
                continue
            earlier = self._sent.get(address, AgentStatus())
            queues = [each.pending(stream) for each in self._senders for stream in own]
            attempt = max([earlier.attempt, *(each.attempt for each in queues)])
            verdicts = (each.verdict for each in queues if each.attempt == attempt)
            is_over = all(stream.is_over for stream in own)
            report = AgentStatus(
                attempt=attempt,
                has_rank_0=any(0 in stream.ranks for stream in own),
                is_over=is_over,
                is_final=is_over and all(each.is_done_or_stuck(own) for each in self._senders),
                messages=self._messages(address, own) if is_over else [],
                kill=self._kills.get(address, ""),
                verdict=max(verdicts, default=""),
            )
            if report != self._sent.get(address):
                self._sent[address] = report
                status_pipe.send(address, report)

    def _warn_through_ranks(self, streams: Sequence[HostStream]) -> None:
        if self._has_warned or not any(sender.is_unreachable for sender in self._senders):
            return
        if all(
            rank.rank in stream.closing or rank.process.exited_us
            for stream in streams
            for rank in stream.ranks.values()
        ):
            for message in self._messages(_NO_RUN, streams):
                self._has_warned = True
                self._warn(message)

    def _messages(self, address: str, streams: Sequence[HostStream]) -> list[str]:
        counts = sum(map(self._count, streams), self._undelivered.get(address, Counter()))
        messages = []
        for sender in self._senders:
            is_waiting = not all(map(sender.has_delivered, streams))
            what = f"{counts[sender]} events" if counts[sender] else "the job's last report"
            text = f"{what} did not reach {sender.destination.address}"
            folder = self._saved_folder
            if is_waiting and sender.is_unreachable:
                folder = _undelivered_folder(streams[0].origin, sender.destination.address)
            if self._save_error:
                messages.append(f"{text}, and cannot be saved ({self._save_error})")
            elif self._can_save(sender) and folder:
                command = _import_command(folder, sender.destination.address)
                messages.append(f"{text}; if it is not back in a moment, use `{command}`")
            elif counts[sender]:
                messages.append(f"{text} yet" if is_waiting and not sender.is_unreachable else text)
        return messages

    def _count(self, stream: HostStream) -> Counter[Sender]:
        return Counter(
            {each: stream.queue.undelivered(each.pending(stream)) for each in self._senders}
        )

    def _can_save(self, sender: Sender) -> bool:
        """Whether to save: only in an outage, or a wrong address would leave files at each run."""
        has_recording = any(isinstance(each.destination, FileDestination) for each in self._senders)
        return not has_recording and sender.destination.is_known_to_exist

    def _save(self, sender: Sender, stream: HostStream) -> None:
        folder = _undelivered_folder(stream.origin, sender.destination.address)
        try:
            _save_undelivered(stream, sender.pending(stream), folder)
        except DeliveryError as error:
            self._save_error = f"{folder}: {error}"
        else:
            self._saved_folder = folder


def _lacks(sender: Sender, stream: HostStream) -> bool:
    return not sender.has_delivered(stream) or bool(sender.pending(stream).refused_metadata)


def _import_command(folder: str, server: str) -> str:
    where = [] if server == DEFAULT_SERVER else ["--server", server]
    return shlex.join(["rankwatch", "import", folder, *where])


def _addresses(stream: HostStream) -> set[str]:
    return {rank.join.report for rank in stream.ranks.values()}


def _undelivered_folder(origin: Origin, server: str) -> str:
    """Where to save. It is the same on all hosts, so with a shared home one command imports all.

    The launch is left out, because it can change when torchrun restarts the job.
    """
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    name = f"{file_name_part(origin.job)}-{content_id(origin.job, server) % 16**8:08x}"
    return os.path.join(data, "rankwatch", "undelivered", name)


def _save_undelivered(stream: HostStream, pending: DestinationQueue, folder: str) -> None:
    """Write a recording of the last state, all metadata and unsent blocks. Raises DeliveryError."""
    _remove_expired(os.path.dirname(folder))
    destination = FileDestination(folder, _LIMIT_BYTES)
    pending.refusals.reset()
    pending.retry_refused_metadata()
    stream.queue.resend_metadata(pending)
    while not pending.is_empty:
        batch, blocks = stream.next_batch(pending, _BATCH_BYTES)
        answer = destination.post(batch, pending.delivered)
        stream.queue.acknowledge(pending, blocks, batch.metadata)
        if answer.wants_metadata and not pending.is_empty:
            stream.queue.resend_metadata(pending)


def _remove_expired(parent: str) -> None:
    """Remove old recordings. Only age counts: one outage could reach any limit on their number."""
    expired_s = time.time() - _KEPT_S
    for folder, _, names in os.walk(parent):
        with contextlib.suppress(OSError):  # another host is removing the same files
            is_unused = os.path.getmtime(folder) < expired_s
            for path in (os.path.join(folder, name) for name in names):
                if path.endswith(recording.SUFFIX) and os.path.getmtime(path) < expired_s:
                    os.unlink(path)
            if is_unused and folder != parent:
                os.rmdir(folder)
