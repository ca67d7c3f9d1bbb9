"""Attaches to torch.distributed, and times the rendezvous and each group's creation and teardown.

The functions wrapped here are looked up when they are called, so the timing also works through
an alias of `init_process_group` or `new_group` that was imported before us. No device is touched.
"""

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qs, urlsplit

from rankwatch.client import session
from rankwatch.client.integrations.patching import Function, call_and_report, wrap
from rankwatch.client.integrations.pytorch.hooks import Hooks
from rankwatch.client.integrations.pytorch.tracker import TorchTracker
from rankwatch.client.recorder.operation import Call, Operation, RecordedGroup
from rankwatch.client.safety import guarded
from rankwatch.protocol.vocabulary import Op, State

# These run many ranks in one process, or pretend to.
_PRETEND_BACKENDS = ("fake", "threaded")


class _GroupHooks:
    def __init__(self, torch: Any, c10d: Any) -> None:
        self._torch = torch
        # Python clears a module that is still held at exit. This one's would then destroy the
        # groups, and Gloo's destructor waits for a hung collective where the process would exit.
        self._c10d = weakref.proxy(c10d)
        self._tracker: TorchTracker | None = None
        self._hooks = Hooks(torch, self.tracker)

    def tracker(self) -> TorchTracker | None:
        return self._tracker if self._tracker and self._tracker.session.is_current() else None

    def attach(self) -> None:
        c10d = self._c10d
        wrap(c10d, "rendezvous", self._timed_rendezvous)
        wrap(c10d, "_new_process_group_helper", self._timed_creation)
        wrap(c10d, "destroy_process_group", self._timed_teardown)
        wrap(c10d, "_unregister_process_group", self._noting_removal)
        # The method, since `split_group` itself is imported by name all over PyTorch.
        wrap(c10d.ProcessGroup, "split_group", self._timed_split)
        wrap(c10d.ProcessGroup, "set_timeout", self._noting_timeout)
        package = sys.modules["torch.distributed"]
        if hasattr(package, "destroy_process_group"):
            vars(package)["destroy_process_group"] = c10d.destroy_process_group
        pretending = not c10d.is_initialized() or c10d.get_backend() in _PRETEND_BACKENDS
        if not pretending and (tracker := self._join(c10d.get_rank(), c10d.get_world_size())):
            tracker.adopt_existing()

    def _join(self, rank: int, world_size: int, url: str = "") -> TorchTracker | None:
        joined = session.join(rank, world_size, self._torch.__file__, url)
        if joined is None:
            return None
        if self.tracker() is None:
            self._tracker, hook = self._hooks.new_tracker(self._c10d, joined)
            joined.report_process(hook, {"torch": str(self._torch.__version__)})
        return self.tracker()

    def _timed(self, operation: Operation | None, action: Callable[[], Any]) -> Any:
        return call_and_report(functools.partial(self._finish, operation), action)

    @guarded
    def _finish(self, operation: Operation | None, error: BaseException | None) -> None:
        if operation and (tracker := self.tracker()):
            tracker.recorder.finish(operation, State.FAILED if error else State.COMPLETED, error)

    def _timed_rendezvous(self, original: Function, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        steps = original(*args, **kwargs)  # a generator, which connects on its first step
        yield self._timed(self._begin_rendezvous(original, args, kwargs), lambda: next(steps))
        yield from steps

    @guarded
    def _begin_rendezvous(self, original: Any, args: Any, kwargs: Any) -> Operation | None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        query = parse_qs(urlsplit(given["url"]).query)

        def number(name: str) -> int:
            if given.get(name, -1) != -1:
                return int(given[name])
            text = query.get(name, [os.environ.get(name.upper(), "")])[0]
            return int(text) if text.isdecimal() else -1

        world_size = number("world_size")
        tracker = self._join(number("rank"), world_size, given["url"])
        if tracker is None:
            return None
        if tracker.has_world:  # it was destroyed through an alias that we could not wrap
            tracker.retire_world()
        site = tracker.recorder.sites.find(sys._getframe())
        timeout = given.get("kwargs", {}).get("timeout")
        group = tracker.group(
            "0", list(range(world_size)), site, description="default_pg", timeout=timeout
        )
        return tracker.recorder.begin(group, Call(op=Op.RENDEZVOUS), site)

    def _timed_creation(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        operation, created = self._begin_creation(original, args, kwargs) or (None, None)
        split = self._begin_implied_split(original, args, kwargs)
        result = self._timed(
            operation, lambda: self._timed(split, lambda: original(*args, **kwargs))
        )
        if created is not None:
            created(result)
        return result

    @guarded
    def _begin_implied_split(self, original: Any, args: Any, kwargs: Any) -> Operation | None:
        """With `device_id=`, `new_group` splits the world's communicator, on non-members too."""
        c10d, tracker = self._c10d, self.tracker()
        world = c10d.GroupMember.WORLD
        if tracker is None or world is None or world.bound_device_id is None:
            return None
        if not tracker.runs_nccl(world) or getattr(c10d, "_use_torchcomms_enabled", bool)():
            return None
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        backend = str(given["backend"])
        is_member = tracker.recorder.rank in given["global_ranks_in_group"]
        if is_member and "nccl" not in backend and backend != "undefined":
            return None
        return self._begin_split(world)

    def _timed_split(self, original: Function, /, parent: Any, *args: Any, **kwargs: Any) -> Any:
        operation = self._begin_split(parent)
        result = self._timed(operation, lambda: original(parent, *args, **kwargs))
        if operation is not None and result is not None:
            self._record_split(parent, result, operation.site, args, kwargs)
        return result

    @guarded
    def _begin_split(self, parent: Any) -> Operation | None:
        tracker = self.tracker()
        group = tracker.known_group(parent) if tracker else None
        if tracker is None or group is None:
            return None
        site = tracker.recorder.sites.find(sys._getframe())
        return tracker.recorder.begin(group, Call(op=Op.CREATE_GROUP), site, phase="split_group")

    @guarded
    def _record_split(self, parent: Any, child: Any, site: int, args: Any, kwargs: Any) -> None:
        tracker = self.tracker()
        if tracker is None or (group := tracker.known_group(parent)) is None:
            return
        tracker.group(
            child.group_name,
            [group.members[rank] for rank in (args[0] if args else kwargs["ranks"])],
            site,
            backend=group.entry.backend,
            description=child.group_desc,
            timeout=kwargs.get("timeout"),
        )
        tracker.count_created(child.group_name, site)

    @guarded
    def _begin_creation(
        self, original: Any, args: Any, kwargs: Any
    ) -> tuple[Operation, Callable[[Any], None]] | None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        name, backend = str(given["group_name"]), str(given["backend"])
        members = [int(rank) for rank in given["global_ranks_in_group"]]
        is_world = not members
        if is_world and backend not in _PRETEND_BACKENDS:
            members = list(range(given["group_size"]))
            tracker = self._join(given["group_rank"], given["group_size"])
            if tracker and tracker.has_world:
                tracker.retire_world()
        else:
            tracker = self.tracker()
        if tracker is None or tracker.recorder.rank not in members:
            return None
        site = tracker.recorder.sites.find(sys._getframe())
        group = tracker.group(
            name,
            members,
            site,
            backend=backend,
            description=given.get("group_desc"),
            timeout=given.get("timeout"),
        )

        @guarded
        def created(result: Any) -> None:
            tracker.has_world = True
            if self._c10d._world.pg_names.get(result[0]) == name:  # else an existing one was reused
                tracker.count_created(name, site)

        return tracker.recorder.begin(group, Call(op=Op.CREATE_GROUP), site), created

    def _timed_teardown(
        self, original: Function, /, group: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return self._timed(self._begin_teardown(group), lambda: original(group, *args, **kwargs))

    @guarded
    def _begin_teardown(self, process_group: Any) -> Operation | None:
        tracker = self.tracker()
        if tracker is None:
            return None
        world = self._c10d.GroupMember.WORLD
        name = self._c10d._world.pg_names.get(world if process_group is None else process_group)
        group: RecordedGroup | None = tracker.groups.get(name)
        if group is None:
            return None
        recorder = tracker.recorder
        if (in_flight := sys.exc_info()[1]) is not None:
            recorder.errors.report_handling(in_flight)
        tracker.before_teardown()
        operation = recorder.begin(
            group, Call(op=Op.DESTROY_GROUP), recorder.sites.find(sys._getframe())
        )
        if process_group is None or process_group is world:
            tracker.retire_world()
        else:
            tracker.retire(name)
        return operation

    def _noting_timeout(self, original: Function, /, process_group: Any, timeout: Any) -> Any:
        result = original(process_group, timeout)
        if tracker := self.tracker():
            tracker.change_timeout(process_group, timeout)
        return result

    def _noting_removal(self, original: Function, /, name: str) -> Any:
        if tracker := self.tracker():  # covers an alias of destroy_process_group
            guarded(tracker.retire)(name)
        return original(name)


def attach(c10d: Any) -> None:
    """Start recording the torch.distributed that the program has imported."""
    _GroupHooks(sys.modules["torch"], c10d).attach()
