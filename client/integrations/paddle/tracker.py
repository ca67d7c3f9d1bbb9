"""Records one rank's Paddle groups, and the operations on them."""

import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rankwatch.client.integrations.paddle.methods import Method, describe, of_tensors
from rankwatch.client.recorder.operation import Call, Operation, RecordedGroup
from rankwatch.client.safety import guarded, warn_once
from rankwatch.client.session import Session
from rankwatch.protocol.metadata import Group
from rankwatch.protocol.names import content_id, format_ranks, storable
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, Flag, Op, Reduction, State

_GLOO_TIMEOUT_S = 30.0  # Paddle has no setting for it
# What Paddle raises for bad arguments, before anything is sent.
_REFUSALS = (TypeError, ValueError, NotImplementedError)


class PaddleTracker:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.recorder = session.recorder
        self._by_number: dict[int, RecordedGroup] = {}
        self._by_object: weakref.WeakKeyDictionary[Any, RecordedGroup] = weakref.WeakKeyDictionary()

    def group(self, number: int, members: list[int], backend: str, site: int = 0) -> RecordedGroup:
        """The group of this id, recorded now if it is new."""
        name, text = str(number) if number else "_default_pg", format_ranks(members)
        entry = Group(
            id=content_id("paddle", name, text),
            name=name,
            members=text,
            backend=storable(backend.lower(), 100),
            timeout_s=_GLOO_TIMEOUT_S if backend.lower() == "gloo" else 0.0,
            site=self.recorder.sites.text(site),
        )
        known = self._by_number.get(number)
        if known is None or known.entry.id != entry.id:
            known = self._by_number[number] = self.recorder.add_group(entry, members)
        elif not known.entry.backend:  # the rendezvous does not know it yet
            known.entry = entry
            self.recorder.writer.write_metadata(entry)
        return known

    def group_of(self, process_group: Any) -> RecordedGroup | None:
        if (known := self._by_object.get(process_group)) is not None:
            return known
        for each in sys.modules["paddle.distributed.collective"]._group_map_by_name.values():
            if each.process_group is process_group:
                members = [int(rank) for rank in each.ranks]
                known = self._by_object[process_group] = self.group(each.id, members, each.backend)
                return known
        self.recorder.count_lost(incomplete=False)
        warn_once(
            "foreign group",
            "a process group is unknown to paddle.distributed. Training goes on; "
            "its collectives are not recorded, and are counted.",
        )
        return None

    @guarded
    def enter(
        self, process_group: Any, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Operation | None:
        if (group := self.group_of(process_group)) is None:
            return None
        try:
            call, flags = describe(method, args, kwargs, group.members)
        except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
            return None  # `unread` judges it, once Paddle has
        return self.begin(group, call, flags)

    @guarded
    def unread(self, process_group: Any) -> None:
        """Count a call that Paddle ran and we could not read. Our numbering is now wrong."""
        if process_group in self._by_object:
            self.recorder.count_lost(incomplete=True)
            warn_once(
                "hook",
                "a call of Paddle's could not be read. Training goes on; it is counted as lost.",
            )

    def begin(self, group: RecordedGroup, call: Call, flags: int = 0) -> Operation:
        recorder = self.recorder
        if (in_flight := sys.exc_info()[1]) is not None:
            recorder.errors.report_handling(in_flight)
        if call.op < FIRST_LIFECYCLE and group.entry.backend != "gloo":
            flags |= Flag.DEVICE
        return recorder.begin(group, call, recorder.sites.find(sys._getframe()), flags)

    @guarded
    def end(self, operation: Operation, error: BaseException | None = None) -> None:
        """Record a call's end. Gloo's all block, even with sync_op=False. A GPU's only enqueue."""
        if error is None:
            on_device = operation.flags & Flag.DEVICE
            self.recorder.finish(operation, State.UNKNOWN if on_device else State.COMPLETED)
        elif isinstance(error, _REFUSALS) and operation.call.op < FIRST_LIFECYCLE:
            self.recorder.refuse(operation, error)
        else:
            self.recorder.finish(operation, State.FAILED, error)


@dataclass
class _Model:
    group: RecordedGroup
    call: Call
    armed: bool = False  # like the reducer, by a forward pass outside no_sync()


class Gradients:
    """Stands in for DataParallel's all-reduce of the gradients, which runs unhooked in C++.

    One `all_reduce` is recorded for all buckets: from when the backward pass reaches the model's
    output until it returns. The rank may be computing then, so its wait is marked as inferred.
    """

    def __init__(self, tracker: PaddleTracker) -> None:
        self._tracker = tracker
        self._models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
        self._passes: list[list[Operation]] = []  # recomputation runs one pass inside another

    @guarded
    def prepared(self, reducer: Any, layer: Any, outputs: Iterable[Any]) -> None:
        model = self._models.get(reducer)
        if model is None:
            if getattr(layer, "_reducer", None) is not reducer:
                return
            if (group := self._tracker.group_of(layer.group.process_group)) is None:
                return
            shared = [
                each
                for each in layer.parameters()
                if each.trainable and not getattr(each, "no_sync", False)
            ]
            if not shared:
                return
            model = _Model(group, of_tensors(Op.ALL_REDUCE, shared, Reduction.SUM))
            self._models[reducer] = model
        model.armed = True
        for output in outputs:
            if not output.stop_gradient and not output.is_leaf:  # so the hook dies with the graph
                output.register_hook(lambda gradient: self._reached(model))

    def begin_pass(self) -> None:
        self._passes.append([])

    @guarded
    def end_pass(self, error: BaseException | None) -> None:
        for operation in self._passes.pop():
            if error is None or "gloo/transport" in str(error):
                self._tracker.end(operation, error)
            else:  # the model's own error: this rank is no victim of its peers
                self._tracker.recorder.refuse(operation, error)

    @guarded
    def _reached(self, model: _Model) -> None:
        # paddle.grad() comes this way too, outside any pass, and reduces nothing.
        if model.armed and self._passes:
            model.armed = False
            operation = self._tracker.begin(model.group, model.call, Flag.OPAQUE)
            self._passes[0].append(operation)
            self._tracker.recorder.set_flags(operation, remove=Flag.WAITING)
