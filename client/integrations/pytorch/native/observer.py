"""The native hook's Python side. C++ calls it only for what it meets for the first time."""

import functools
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

from rankwatch.client.cuda import driver, trace
from rankwatch.client.integrations.pytorch import launches
from rankwatch.client.integrations.pytorch.communicators import GroupTraits
from rankwatch.client.integrations.pytorch.dispatcher import hide_from_dynamo
from rankwatch.client.integrations.pytorch.operators import (
    Codes,
    Operator,
    is_autograd_engine,
    is_call_through,
)
from rankwatch.client.integrations.pytorch.polled_handles import PolledHandles
from rankwatch.client.integrations.pytorch.tracker import TorchTracker
from rankwatch.client.integrations.pytorch.works import following_methods
from rankwatch.client.recorder.call_sites import masked
from rankwatch.client.recorder.operation import RecordedGroup
from rankwatch.client.recorder.ring_writer import Slots
from rankwatch.client.safety import contain, guarded
from rankwatch.protocol.names import content_id


def install(
    torch: Any, module: ModuleType, operators: list[Operator], codes: Codes
) -> Callable[[TorchTracker], "NativeObserver"]:
    """Hook every operator, for as long as the process lives."""
    work_class = torch._C._distributed_c10d.Work
    for callback in ("adopt", "describe", "failed", "handling", "has_no_driver", "site", "thread"):
        hide_from_dynamo(torch, getattr(NativeObserver, callback))
    module.install(operators, codes, work_class, following_methods(work_class))
    return functools.partial(NativeObserver, module, operators)


class NativeObserver:
    def __init__(
        self, module: ModuleType, operators: list[Operator], tracker: TorchTracker
    ) -> None:
        self._module = module
        self._operators = operators
        self._tracker = tracker
        recorder = self._recorder = tracker.recorder
        self._addresses: dict[int, int] = {}  # of each group's ProcessGroup
        # Those of the NCCL groups, for as long as PyTorch has them.
        self._launches: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self.gpu = self._hook = module.Hook(
            recorder.rank,
            recorder.writer.ring_path,
            recorder.writer.notes_path,
            self,
            threading.main_thread().ident,
            "" if launches.is_trace_off() else driver.LIBRARY,
            driver.may_time_events(),
        )
        self.polled_handles = PolledHandles(recorder, self._hook)
        recorder.share_ring(self._start)
        trace.native_events = self._hook.events
        tracker.session.poll_thread.add_poller(self._notice_removals, self._finalize)
        tracker.session.on_leaving.append(self._hook.leave)

    def _start(self, own: Slots) -> Slots:
        self._hook.start([list(free) for free in own.free], own.communications, own.transfers)
        slots: Slots = self._hook
        return slots

    def adopt(self, address: int, is_cpu_side: bool = False) -> bool:
        """Hand over the group at this address, unless its calls are not to be recorded."""
        try:
            known = list(self._tracker.c10d._world.pg_names)
            found = (each for each in reversed(known) if self._module.address_of(each) == address)
            process_group = next(found, None)
            group = self._tracker.group_to_record(process_group)
            if group is not None and is_cpu_side:
                self._add_group(address + 1, self._tracker.cpu_side(process_group, group))
            elif group is not None:
                self._hand_over(process_group, group)
        except Exception as error:
            self._recorder.count_lost(incomplete=True)
            contain(error)
            return False
        return group is not None

    def _hand_over(self, process_group: Any, group: RecordedGroup) -> None:
        tracker = self._tracker
        if tracker.runs_nccl(process_group):
            traits = GroupTraits.of(tracker.torch, process_group, self._recorder.rank)
            new = self._module.Launches(*traits, launches.waits_block())
            self._launches.setdefault(group.entry.id, (weakref.ref(process_group), new))
        has_cpu_side = bool(tracker.own_cpu_backend(process_group))
        self._add_group(self._module.address_of(process_group), group, has_cpu_side)

    def _add_group(self, address: int, group: RecordedGroup, has_cpu_side: bool = False) -> None:
        key, lane, followed = group.entry.id, group.collectives, self._followed(group)
        self._addresses[key] = address
        self._hook.add_group(
            address, key, group.members, group.used, lane.offset, lane.entered, followed,
            has_cpu_side,
        )  # fmt: skip
        lane.offset = 0  # its row is no longer ours to write

    @guarded
    def describe(self, frame: FrameType) -> tuple[int, bool, bool, int]:
        code = frame.f_code
        named = sum(each.is_named_in(code) << bit for bit, each in enumerate(self._operators[:64]))
        owner = self._recorder.sites.owner(frame)
        return owner, is_call_through(code), is_autograd_engine(code), named

    @guarded
    def site(self, stack: list[tuple[CodeType, int]], is_borrowed: bool) -> int:
        return self._recorder.sites.of_stack(stack, is_borrowed)

    @guarded
    def thread(self) -> int:
        """A number that stands for the calling thread's name."""
        return content_id(self._recorder.sites.threads.current())

    @guarded
    def handling(self, error: BaseException) -> None:
        self._recorder.errors.report_handling(error)

    def failed(self, message: bytes) -> None:
        contain(RuntimeError(message.decode(errors="replace")))

    def has_no_driver(self, problem: bytes) -> None:
        launches.warn_of_driver(problem.decode(errors="replace"))

    def forget(self, group: RecordedGroup) -> None:
        if followed := self._followed(group):
            followed.let_go()
        self._hook.retire(self._addresses.pop(group.entry.id, 0))

    @guarded
    def batch_began(self, process_group: Any) -> None:
        if followed := self._launches_of(process_group):
            self._hook.batch_began(followed)

    @guarded
    def batch_ended(self, process_group: Any, work: Any, error: BaseException | None) -> None:
        if followed := self._launches_of(process_group):
            message = None if error is None else masked(str(error)).encode(errors="replace")
            self._hook.batch_ended(followed, work, message)

    @guarded
    def aborting(self, process_group: Any) -> None:
        if followed := self._launches_of(process_group):
            self._hook.aborting(followed)

    def _launches_of(self, process_group: Any) -> Any:
        group = self._tracker.known_group(process_group)
        if group is None or not self._tracker.runs_nccl(process_group):
            return None
        if group.entry.id not in self._addresses:
            self._hand_over(process_group, group)
        return self._followed(group)

    def _followed(self, group: RecordedGroup) -> Any:
        return self._launches.get(group.entry.id, (None, None))[1]

    @guarded
    def _notice_removals(self) -> None:
        """Close the launches of removed groups, whose watchdog no longer reports their ends."""
        for key, (process_group, followed) in list(self._launches.items()):
            if process_group() not in self._tracker.c10d._world.pg_names:
                del self._launches[key]
                followed.let_go()
                followed.note_gone()

    def _finalize(self) -> None:
        self._hook.finalize()
        for _, followed in list(self._launches.values()):
            followed.let_go()
