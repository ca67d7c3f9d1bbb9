"""One connected group's life: posting its operations, and closing or aborting it."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from rankwatch.collectives.arguments import PreparedCall
from rankwatch.collectives.barrier import StoreBarrier
from rankwatch.collectives.errors import CollectiveError, CollectiveTimeout
from rankwatch.collectives.rendezvous.connect import GroupConnection
from rankwatch.collectives.work import Handle, PendingWork
from rankwatch.protocol.vocabulary import Flag, Op


class GroupState:
    def __init__(
        self, connection: GroupConnection, timeout_s: float, parent: "GroupState | None"
    ) -> None:
        self.connection = connection
        self.timeout_s = timeout_s
        self._parent = parent
        self._children: dict[GroupState, None] = {}
        self._unfinished: dict[PendingWork, None] = {}
        self._telemetry = connection.telemetry
        self._barrier = StoreBarrier(
            connection.store, connection.name, connection.members, connection.telemetry
        )
        self._posting = threading.RLock()  # the recorder and the backend must see one order
        self._pid = os.getpid()
        self._ending = ""
        if parent is None:
            atexit.register(self._close_at_exit)
        else:
            parent._children[self] = None

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise CollectiveError("a forked process cannot use its parent's communicator")
        if self._ending:
            raise CollectiveError(
                f"the communicator of group {self.connection.name} {self._ending}"
            )

    def run(self, call: PreparedCall, async_op: bool, timeout_s: float) -> Any:
        deliver = call.delivery()
        what = (
            f"{'_'.join(each.op.word for each in call.transfers)} on group {self.connection.name}"
        )
        with self._posting:
            self.check_open()
            self._barrier.abandon()
            flags = self.connection.backend.flags
            begun = [self._telemetry.begin(each, flags) for each in call.calls]
            operations = [operation for operation in begun if operation is not None]
            pending = PendingWork(what, self._telemetry, operations, timeout_s, self._unfinished)
            pending.is_blocking = not async_op
            try:
                self.connection.transport.post(call.transfers, pending)
            except Exception as error:
                pending.settle(error)
        if async_op:
            return Handle(pending, call.result, deliver)
        first_wait, pending.first_wait = pending.first_wait, None
        if first_wait is not None:
            first_wait()
        pending.wait(timeout_s)
        if deliver is not None:
            deliver()
        return call.result

    def barrier(self, async_op: bool, timeout_s: float) -> Handle | None:
        self.check_open()
        if async_op:
            return self._barrier.post(timeout_s, self._unfinished)
        self._barrier.wait(timeout_s)
        return None

    def close(self) -> None:
        """Wait for what is in flight, and disconnect. What has timed out is cut off."""
        if self._ending or os.getpid() != self._pid:
            return
        try:
            for child in reversed(list(self._children)):
                child.close()
            for pending in list(self._unfinished):
                if not pending.has_timed_out:
                    pending.wait(pending.timeout_s)
        except BaseException:
            self.abort("was closed")
            raise
        if self._unfinished or self._barrier.is_interrupted:
            self.abort("was closed")
        elif self._claim_ending("is closed"):
            with self._teardown(linger=True):
                try:
                    self.connection.transport.close(self.timeout_s)
                except TimeoutError:
                    raise CollectiveTimeout(
                        f"closing group {self.connection.name} timed out after {self.timeout_s:g} s"
                    ) from None

    def abort(self, ending: str = "was aborted") -> None:
        if os.getpid() != self._pid or not self._claim_ending(ending):
            return
        reason = CollectiveError(f"the communicator of group {self.connection.name} {ending}")
        unfinished = list(self._unfinished)
        for pending in unfinished:
            pending.set_flags(Flag.TIMED_OUT * pending.has_timed_out)
        for child in reversed(list(self._children)):
            child.abort(ending)
        with self._teardown(linger=False):
            for pending in unfinished:
                pending.settle(reason)
            self.connection.transport.abort(reason)

    def close_after(self, error: BaseException | None) -> None:
        """Closes, or aborts after an error: waiting for peers that never come would hide it."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.abort("was closed")

    def _claim_ending(self, ending: str) -> bool:
        with self._posting:
            is_first, self._ending = not self._ending, self._ending or ending
        return is_first

    @contextlib.contextmanager
    def _teardown(self, *, linger: bool) -> Iterator[None]:
        self._barrier.close()
        try:
            with self._telemetry.timing(Op.DESTROY_GROUP):
                self._telemetry.retire()
                yield
        finally:
            if self._parent is not None:
                self._parent._children.pop(self, None)
            else:
                atexit.unregister(self._close_at_exit)
                # Rank 0 serves the store, which two other ranks may still need for their own group.
                needed = linger and len(self.connection.members) > 2
                self.connection.store.close(self.timeout_s if needed else 0.0)

    def _close_at_exit(self) -> None:
        """Closes at exit. A thread left inside Gloo aborts Python, and NCCL waits for ever."""
        error = getattr(sys, "last_value", None)
        if error is not None and (recorder := self._telemetry.recorder) is not None:
            recorder.errors.report_handling(error)  # before the peers fail because we have left
        with contextlib.suppress(CollectiveError):
            self.close_after(error)
