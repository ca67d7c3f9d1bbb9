"""The agent's loop. It lives from a job's first rank on this host until the last has reported."""

import contextlib
import os
import select
import shutil
import time
import traceback
from functools import partial

from rankwatch.client import job_folder
from rankwatch.client.agent import processes
from rankwatch.client.agent.background import Background
from rankwatch.client.agent.courier import Courier
from rankwatch.client.agent.ranks import JoinedRank
from rankwatch.client.agent.streams import Stream
from rankwatch.client.safety import is_strict
from rankwatch.client.settings import Settings
from rankwatch.protocol.ring import RING_SUFFIX, Word

_TICK_S = 0.1
_REPORT_PERIOD_S = 0.5
_LAST_TRIES_S = 0.6  # after the last rank, for a server that is failing
_FIRST_ANSWER_S = 3.0  # for one that has not answered yet, and may be loading
_LAST_WAIT_S = 10.0  # and for one that has been answering, and is only slow
_LEFTOVER_AGE_S = 1.0  # a rank that is setting up renames its ring sooner than this
_MAX_FAILURES = 3


class Agent:
    def __init__(self, folder: str, settings: Settings) -> None:
        self._folder = folder
        self._job = settings.job
        self._warn = partial(job_folder.post_notice, folder)
        self._probes = Background()
        self._report_path = os.environ.get("RANKWATCH_REPORT", "")
        under_run = os.path.exists(self._report_path)
        self._courier = Courier(settings, self._warn, under_run=under_run)
        self._streams: list[Stream] = []
        self._seen: set[str] = set()
        self._next_report_s = 0.0
        self._idle_since_s = 0.0
        self._has_warned_of_overflow = False
        self._undelivered = 0  # of the streams that are closed
        self._reported: int | None = None

    def run(self) -> None:
        while True:
            urgent = self._find_new_ranks()
            if not self._streams and self._remove_folder():
                return
            if urgent or time.monotonic() >= self._next_report_s or self._ranks_need_reading():
                self._collect()
            self._courier.work(self._streams)
            self._close_finished_streams()
            if self._wait_for_exits():
                self._next_report_s = 0.0
                self._courier.hurry()

    def _find_new_ranks(self) -> bool:
        try:
            names = {name for name in os.listdir(self._folder) if name.endswith(RING_SUFFIX)}
        except FileNotFoundError:  # someone cleaned the folder; the mapped rings still work
            names = set()
        arrivals = []
        for name in names - self._seen:
            path = os.path.join(self._folder, name)
            try:
                arrivals.append(JoinedRank(path, self._probes))
            except (OSError, LookupError, TypeError, ValueError) as error:
                self._warn(f"cannot read a rank's ring ({error}). Training goes on, unobserved.")
                with contextlib.suppress(OSError):
                    os.unlink(path)
        self._seen = names
        for rank in sorted(arrivals, key=lambda each: each.process.started_us):
            stream = next((each for each in self._streams[::-1] if each.accepts(rank)), None)
            if stream is None:
                self._streams.append(Stream(self._job, rank, self._probes))
            else:
                stream.add(rank)
        return bool(arrivals)

    def _ranks_need_reading(self) -> bool:
        return any(
            rank.ring.is_filling or (rank.ring.words[Word.CLOSING] and rank not in stream.closing)
            for stream in self._streams
            for rank in stream.ranks.values()
        )

    def _collect(self) -> None:
        self._next_report_s = time.monotonic() + _REPORT_PERIOD_S
        stack_after_us = int(self._courier.hang_after_s * 1e6 / 2)
        stack_after_us = min(stack_after_us, 5_000_000)
        for stream in self._streams:
            if not stream.is_over:
                stream.collect(stack_after_us)
            if not self._has_warned_of_overflow and any(r.ring.lost for r in stream.ranks.values()):
                self._has_warned_of_overflow = True
                self._warn(
                    "the event ring is full; raise RANKWATCH_RING_EVENTS. Training goes on and "
                    "hangs are still found; the events that are lost are counted."
                )

    def _wait_for_exits(self) -> bool:
        """Sleep for a tick, or until a result or an exit. Returns whether a process has ended."""
        alive = [
            each for stream in self._streams for each in stream.processes() if not each.exited_us
        ]
        backgrounds = {each.ready_descriptor: each for each in (self._courier.posts, self._probes)}
        poller = select.poll()
        for descriptor in (*backgrounds, *(process.exit_descriptor for process in alive)):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        ready = {descriptor for descriptor, _ in poller.poll(_TICK_S * 1000)}
        suspects = [each for each in alive if each.exit_descriptor in (None, *ready)]
        exits = [process.check_exit() for process in suspects]
        for descriptor in ready & backgrounds.keys():
            backgrounds[descriptor].deliver_results()
        return any(exits)

    def _close_finished_streams(self) -> None:
        courier = self._courier
        now_s = time.monotonic()
        if all(stream.is_over for stream in self._streams):
            self._idle_since_s = max(self._idle_since_s or now_s, courier.acknowledged_s)
        else:
            self._idle_since_s = 0.0
        idle_s = now_s - (self._idle_since_s or now_s)
        if idle_s > _LAST_TRIES_S:  # `rankwatch run` will not wait for as long as we may
            self._report_undelivered()
        patience_s = _LAST_WAIT_S if courier.acknowledged_s else _FIRST_ANSWER_S
        out_of_time = idle_s > (_LAST_TRIES_S if courier.is_failing else patience_s)
        for stream in list(self._streams):
            delivered = (
                not stream.has_news and stream.outbox.is_empty and courier.in_flight is not stream
            )
            if stream.is_over and (delivered or out_of_time):
                self._undelivered += stream.undelivered
                stream.close()
                self._streams.remove(stream)

    def _remove_folder(self) -> bool:
        """False if a rank has just arrived."""
        self._report_undelivered()
        try:
            for entry in os.scandir(self._folder):
                is_notice = entry.name.startswith(job_folder.MESSAGE_PREFIXES)
                is_leftover = time.time() - entry.stat().st_mtime > _LEFTOVER_AGE_S
                if is_notice or (is_leftover and not entry.name.endswith(RING_SUFFIX)):
                    os.unlink(entry.path)
            os.rmdir(self._folder)
        except OSError:
            return not os.path.exists(self._folder)
        return True

    def _report_undelivered(self) -> None:
        """Tell `rankwatch run`, which reads the last line of its file."""
        count = self._undelivered + sum(stream.undelivered for stream in self._streams)
        if count == self._reported:
            return
        self._reported = count
        with (
            contextlib.suppress(OSError),
            open(os.open(self._report_path, os.O_WRONLY | os.O_APPEND), "w") as file,
        ):
            file.write(f"{count}\n")


def _clean_up_after_ranks(folder: str) -> None:
    """All that an agent which keeps failing can still do. A ring's name starts with its pid."""
    with contextlib.suppress(OSError):
        while any(
            name.endswith(RING_SUFFIX) and os.path.exists(f"/proc/{name.partition('-')[0]}")
            for name in os.listdir(folder)
        ):
            time.sleep(_REPORT_PERIOD_S)
        shutil.rmtree(folder)


def main(folder: str, early_descriptors: dict[int, int]) -> None:
    processes.early_descriptors = early_descriptors
    for _ in range(1 if is_strict() else _MAX_FAILURES):
        try:
            # Each one goes on from what the rings say was delivered.
            return Agent(folder, Settings.resolve(None, None, None)).run()
        except Exception as error:
            cause = traceback.format_exc() if is_strict() else f"{type(error).__name__}: {error}"
    job_folder.post_notice(folder, f"the agent failed ({cause}). Training goes on, unobserved.")
    return _clean_up_after_ranks(folder)
