"""Reports one group's operations to this rank's recorder, if it has one. It never raises."""

import contextlib
import dataclasses
import importlib.util
import os
import sys
from collections import Counter
from collections.abc import Iterator

from rankwatch.client import activation, session
from rankwatch.client.integrations import nccl
from rankwatch.client.recorder.operation import Call, Operation, RecordedGroup
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.safety import guarded, warn_once
from rankwatch.collectives.rendezvous.config import RendezvousConfig
from rankwatch.protocol.metadata import Group, Phase
from rankwatch.protocol.names import content_id, format_ranks, storable
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, NO_PEER, Flag, LeakKind, Op, State


class GroupTelemetry:
    """Records one group. All `members` (global ranks) pass the same `name`, never reused."""

    def __init__(
        self,
        config: RendezvousConfig,
        name: str,
        members: list[int],
        backend: str,
        timeout_s: float,
    ) -> None:
        self._config = config
        self._members = members
        text = format_ranks(members)
        self._metadata = Group(
            content_id(name, text), storable(name, 200), text, backend, "", timeout_s
        )
        self._session: session.Session | None = None
        self._group: RecordedGroup | None = None
        self._site = 0
        self._unrecorded: Counter[tuple[int, int]] = Counter()  # by lane
        asked = {"RANKWATCH_HOME", "RANKWATCH_SERVER", "RANKWATCH_RECORD"} & set(os.environ)
        if session.settings is None and asked:
            activation.activate(None, None, None)
        if session.settings is None:
            activation.on_activation.append(self._attach)
        else:
            self._attach()

    @property
    def recorder(self) -> Recorder | None:
        """None while nobody watches, and in a forked child."""
        joined = self._session
        return joined.recorder if joined is not None and joined is session.current else None

    @guarded
    def begin(self, call: Call, flags: int = 0, phase: Phase | None = None) -> Operation | None:
        """Record an operation that the calling thread is about to enter."""
        recorder = self.recorder
        if recorder is None or self._group is None:
            self._count_unrecorded(call, 1)
            return None
        if (in_flight := sys.exc_info()[1]) is not None:
            recorder.errors.report_handling(in_flight)
        site = recorder.sites.find(sys._getframe())
        return recorder.begin(self._group, call, site, flags, phase)

    @guarded
    def finish(self, operation: Operation | None, error: BaseException | None = None) -> None:
        if operation and (recorder := self.recorder):
            recorder.finish(operation, State.FAILED if error else State.COMPLETED, error)

    @guarded
    def cancel(self, operation: Operation | None, call: Call, error: BaseException) -> None:
        """End an operation that the peers no longer count. The next one gets its number."""
        if operation is None:
            self._count_unrecorded(call, -1)
        elif recorder := self.recorder:
            recorder.refuse(operation, error)

    @guarded
    def set_flags(self, operation: Operation | None, add: int = 0, remove: int = 0) -> None:
        if operation and (recorder := self.recorder):
            recorder.set_flags(operation, add, remove)

    @guarded
    def hold(self, operation: Operation | None, kind: LeakKind) -> None:
        if operation and (recorder := self.recorder):
            recorder.leaks.add(operation.site, kind, operation.id)

    @guarded
    def release(self, operation: Operation | None, kind: LeakKind) -> None:
        if operation and (recorder := self.recorder):
            recorder.leaks.release(operation.site, kind)

    @contextlib.contextmanager
    def timing(self, op: Op, phase: Phase | None = None) -> Iterator[None]:
        """Record a rendezvous, a part of the group's creation, or its teardown."""
        operation = self.begin(Call(op=op), phase=phase)
        try:
            yield
        except BaseException as error:
            if isinstance(error, TimeoutError):
                self.set_flags(operation, Flag.TIMED_OUT)
            self.finish(operation, error)
            raise
        self.finish(operation)

    @guarded
    def retire(self) -> None:
        """Say that this rank has left the group."""
        with contextlib.suppress(ValueError):
            activation.on_activation.remove(self._attach)
        group, self._group = self._group, None
        if group is not None and (recorder := self.recorder):
            recorder.retire_group(group)
            recorder.leaks.release(self._site, LeakKind.GROUP)

    def _count_unrecorded(self, call: Call, change: int) -> None:
        if call.op < FIRST_POINT_TO_POINT:
            self._unrecorded[Op.OTHER, NO_PEER] += change
        elif call.op in (Op.SEND, Op.RECV):
            self._unrecorded[call.op, call.peer] += change

    @guarded
    def _attach(self) -> None:
        if self._session is not None or (joined := _join(self._config)) is None:
            return
        recorder = joined.recorder
        self._site = recorder.sites.find(sys._getframe())
        entry = dataclasses.replace(self._metadata, site=recorder.sites.text(self._site))
        self._session, self._group = joined, recorder.add_group(entry, self._members)
        recorder.leaks.add(self._site, LeakKind.GROUP, recorder.transfers)
        for (op, peer), count in self._unrecorded.items():
            recorder.count_earlier(self._group, Call(op=op, peer=peer), count)


def _join(config: RendezvousConfig) -> session.Session | None:
    place, earlier = (config.rank, config.world_size), session.current
    if earlier is not None and (earlier.recorder.rank, earlier.world_size) != place:
        distributed = sys.modules.get("torch.distributed")
        if distributed is not None and distributed.is_initialized():
            warn_once(
                "second numbering",
                "a communicator numbers the ranks otherwise than torch.distributed does. "
                "Training goes on; its collectives are not recorded.",
            )
            return None
    torch = importlib.util.find_spec("torch")  # the program may yet import it
    joined = session.join(*place, (torch and torch.origin) or __file__)
    nccl.leave_to_hook("/cupy")  # whose binding makes our calls
    if joined is not None and joined is not earlier:
        loaded = (name for name in ("cupy", "torch") if name in sys.modules)
        joined.report_process(
            "python", {name: str(sys.modules[name].__version__) for name in loaded}
        )
    return joined
