"""One rank's view of PyTorch: its groups by name, and what the hook reports about them."""

import contextlib
import json
import sys
import weakref
from collections import Counter
from types import FrameType
from typing import Any

from rankwatch.client.pytorch.launches import Launches
from rankwatch.client.pytorch.operators import Operator
from rankwatch.client.pytorch.works import Works
from rankwatch.client.recorder import Operation, RecordedGroup
from rankwatch.client.safety import contain, guarded, warn_once
from rankwatch.client.session import Session
from rankwatch.client.user_code import Owner
from rankwatch.protocol.facts import Group
from rankwatch.protocol.names import content_id, format_ranks, storable
from rankwatch.protocol.ring import Word
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Flag, Held, Op, State

# Frames between a user's call of torch.distributed and the operator.
_CALL_THROUGH = ("distributed_c10d.py", "c10d_logger.py", "contextlib.py", "typing_extensions.py")
_BAD_ARGUMENTS = (TypeError, ValueError, NotImplementedError)


class Watch:
    def __init__(self, torch: Any, c10d: Any, session: Session, *, hooked: bool) -> None:
        self.session = session
        self.recorder = session.recorder
        self.groups: dict[str, RecordedGroup] = {}
        self.has_world = False
        self._torch = torch
        self._c10d = c10d
        # The user's TorchFunctionMode or tensor subclass must not see us read a tensor's size.
        self._unseen_by_modes = getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)
        self._generation = 1  # names start again after the world is destroyed
        self._uses_of_hashed_name: Counter[str] = Counter()
        self._created_at: dict[str, int] = {}
        self._backends: dict[int, str] = {}
        self._unseen: dict[int, int] = {}
        self._first_optimizer: Any = None
        self._launches = Launches(torch, c10d, session)
        self.works: Works | None = None
        if hooked:
            self.works = Works(torch, self.recorder, session.housekeeper.wake)
            session.housekeeper.add_poller(self.works.poll, self.works.finalize)
        else:
            self.recorder.writer.words[Word.BLIND] += 1
            session.housekeeper.add_poller(self._count_unseen, self._count_unseen)

    def group(
        self,
        name: str,
        members: list[int],
        site: int,
        *,
        backend: str = "",
        description: Any = None,
        timeout: Any = None,
        entered: int = 0,
    ) -> RecordedGroup:
        """The group of this name, recorded now if it is new."""
        known = self.groups.get(name)
        members_text = format_ranks(members)
        if known is not None and known.fact.members == members_text:
            label = known.fact.name
        else:
            known = None
            label = name if self._generation == 1 else f"{name}@{self._generation}"
            if not name.isdecimal():  # a hashed name comes back when its group is made again
                self._uses_of_hashed_name[label] += 1
                if (uses := self._uses_of_hashed_name[label]) > 1:
                    label = f"{label}.{uses}"
        fact = Group(
            id=content_id(label, members_text),
            name=storable(label, 200),
            members=members_text,
            backend=storable(backend, 100),
            description=storable(str(description), 200)
            if description not in (None, "undefined")
            else "",
            timeout_s=timeout.total_seconds() if timeout else 0.0,
            site=self.recorder.sites.text(site),
        )
        if known is None:
            known = self.groups[name] = self.recorder.add_group(fact, members, entered)
        else:
            known.fact = fact
            self.recorder.writer.tell(fact)
        self._backends[fact.id] = backend
        return known

    def count_created(self, name: str, site: int) -> None:
        if name not in self._created_at:
            self._created_at[name] = site
            self.recorder.backlog.add(site, Held.GROUP, self.recorder.transfers)

    def retire(self, name: str) -> None:
        if (group := self.groups.pop(name, None)) is not None:
            self.recorder.retire_group(group)
            self._backends.pop(group.fact.id, None)
            self._launches.forget(group.fact.id)
        if (site := self._created_at.pop(name, None)) is not None:
            self.recorder.backlog.release(site, Held.GROUP)

    def retire_world(self) -> None:
        for name in list(self.groups):
            self.retire(name)
        if self.has_world:
            self.has_world = False
            self._generation += 1

    def adopt_existing(self) -> None:
        """Take up the groups that were made before `init()`, with their true sequence numbers."""
        self.has_world = True
        entered = self._gloo_sequence_numbers()
        for process_group, name in list(self._c10d._world.pg_names.items()):
            self._adopt(process_group, entered.get(name, 0))

    def _gloo_sequence_numbers(self) -> dict[str, int]:
        # The group's own counter will not do: on Gloo it counts sends and receives too.
        dump = getattr(self._torch._C._distributed_c10d, "_dump_fr_trace_json", None)
        entries = json.loads(dump(True, False)).get("entries", []) if dump else []
        return {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries}

    def _adopt(self, process_group: Any, entered: int) -> RecordedGroup | None:
        world = self._c10d._world
        if process_group not in world.pg_group_ranks:
            return None
        ranks = world.pg_group_ranks[process_group]
        return self.group(
            process_group.group_name,
            sorted(ranks, key=ranks.get),
            0,
            backend=str(world.pg_map[process_group][0]),
            description=process_group.group_desc,
            entered=entered,
        )

    def enter(
        self, operator: Operator, args: tuple[Any, ...], caller: FrameType | None
    ) -> Operation | None:
        recorder = self.recorder
        try:
            process_group = self._c10d.ProcessGroup.unbox(args[operator.group_index])
            group = self._find_group(process_group)
            if group is None:
                return None
            if (in_flight := sys.exc_info()[1]) is not None:
                recorder.tell_handling(in_flight)
            with self._unseen_by_modes():
                call, flags = operator.describe(args, group.members)
                gpu = operator.gpu_of(args) if flags & Flag.DEVICE else None
            operation = recorder.begin(group, call, recorder.sites.find(caller), flags)
        except Exception as error:
            recorder.count_lost(blind=True)
            contain(error)
            return None
        if gpu is not None and self._runs_nccl(process_group):
            self._launches.entering(operation, process_group, gpu)
        return operation

    def _runs_nccl(self, process_group: Any) -> bool:
        """Gloo takes CUDA tensors too, and streams say nothing of its progress."""
        return "nccl" in self._c10d._world.pg_backend_config.get(process_group, "")

    def _find_group(self, process_group: Any) -> RecordedGroup | None:
        group = self._known_group(process_group)
        if group is None:
            self.recorder.count_lost(blind=False)
            warn_once(
                "foreign group",
                "a process group is unknown to torch.distributed, or was destroyed. Training goes "
                "on; its collectives are not recorded, and are counted.",
            )
        return group if group and group.fact.backend != "fake" else None

    def returned(
        self,
        operation: Operation,
        operator: Operator,
        args: tuple[Any, ...],
        result: Any,
        caller: FrameType | None,
    ) -> None:
        try:
            boxed = result[-1] if type(result) is tuple else result
            work = None if boxed is None else self._c10d.Work.unbox(boxed)
            on_device = operation.flags & Flag.DEVICE
            # Python gets the Work only if it called the group's method itself. DDP and the
            # functional collectives call it from C++, and wait there.
            handle = caller is not None and not operator.methods.isdisjoint(caller.f_code.co_names)
            launch = None
            if on_device:
                is_bucket = operator.op == Op.ALL_REDUCE and _is_autograd_engine(caller)
                launch = self._launches.returned(operation, work, is_bucket=is_bucket)
            elif work is None:
                self.recorder.finish(operation, State.COMPLETED)
            if work is None or self.works is None:
                return
            synchronous = operator.is_synchronous(args)
            # A device's sends and receives need no wait, and a batch has one handle for all.
            optional = on_device and (launch is None or operator.op >= FIRST_POINT_TO_POINT)
            may_leak = handle and not synchronous and not optional and self._issued_by_user(caller)
            if not on_device:
                backend = self._backends.get(operation.group, "")
                self.works.track(
                    operation,
                    work,
                    backend,
                    handle=handle,
                    synchronous=synchronous,
                    may_leak=may_leak,
                )
            elif handle and launch is not None:
                self.works.track_handle(operation, work, launch, may_leak=may_leak)
        except Exception as error:
            self.recorder.finish(operation, State.UNKNOWN)
            contain(error)

    def _issued_by_user(self, frame: FrameType | None) -> bool:
        """PyTorch's own modules, such as Join, hand their handles to C++."""
        while frame is not None and frame.f_code.co_filename.endswith(_CALL_THROUGH):
            frame = frame.f_back
        return frame is not None and self.recorder.sites.owner(frame) != Owner.PLUMBING

    @guarded
    def raised(self, operation: Operation, error: BaseException) -> None:
        # Gloo communicates on its own threads, so a collective that raises in the call was
        # refused for its arguments. Sends, receives and a device's connection do fail there.
        op = operation.call.op
        if operation.flags & Flag.DEVICE:
            is_refused = isinstance(error, _BAD_ARGUMENTS)
        else:
            is_refused = op != Op.MONITORED_BARRIER and (
                op < FIRST_POINT_TO_POINT or "gloo/transport" not in str(error)
            )
        if is_refused:
            self.recorder.refuse(operation, error)
        else:
            self.recorder.finish(operation, State.FAILED, error)
        self._launches.raised(operation)

    @guarded
    def batch_began(self, process_group: Any) -> None:
        if group := self._known_group(process_group):
            self._launches.batch_began(group.fact.id)

    @guarded
    def batch_ended(self, process_group: Any, work: Any, error: BaseException | None) -> None:
        group = self._known_group(process_group)
        launch = self._launches.batch_ended(group.fact.id, work, error) if group else None
        if launch is not None and self.works is not None:
            self.works.track_handle(launch.task.operations[0], work, launch, may_leak=False)

    @guarded
    def aborting(self, process_group: Any) -> None:
        if group := self._known_group(process_group):
            self._launches.aborting(group.fact.id)

    def _known_group(self, process_group: Any) -> RecordedGroup | None:
        name = self._c10d._world.pg_names.get(process_group)
        return self.groups.get(name) or self._adopt(process_group, 0)

    @guarded
    def optimizer_stepped(self, optimizer: object) -> None:
        """Count the steps of the first optimizer still alive, unless the user marks steps."""
        first = self._first_optimizer() if self._first_optimizer else None
        if first is None:
            first, self._first_optimizer = optimizer, weakref.ref(optimizer)
        if optimizer is first and not self.recorder.steps_are_marked:
            self.recorder.step()

    def before_teardown(self) -> None:
        if self.works is None:
            self._count_unseen()

    @guarded
    def _count_unseen(self) -> None:
        """With no hook, the groups' own counters still tell how many events we miss."""
        for process_group in list(self._c10d._world.pg_names):
            with contextlib.suppress(AttributeError, RuntimeError):
                self._unseen[id(process_group)] = process_group._get_sequence_number_for_group()
        self.recorder.writer.words[Word.LOST] = sum(self._unseen.values())


def _is_autograd_engine(caller: FrameType | None) -> bool:
    """True if no Python stands between backward and the call, as for DDP's buckets."""
    return caller is None or caller.f_code.co_name == "_engine_run_backward"
