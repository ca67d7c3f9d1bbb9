"""Runs this rank's part of a graph, in the calling thread."""

import itertools
import os
import warnings
from collections import defaultdict, deque
from time import monotonic_ns
from typing import Any

from rankwatch.client.safety import guarded
from rankwatch.collectives.barrier import StoreBarrier
from rankwatch.collectives.carrier import connect
from rankwatch.collectives.carrier.channels import LocalChannel, RemoteChannel
from rankwatch.collectives.carrier.graph import Edge, Graph, Node
from rankwatch.collectives.carrier.schedule import Action, schedule_step, upstream_first
from rankwatch.collectives.cpu_barrier import BarrierContext, numbered
from rankwatch.collectives.errors import BarrierTimeout, CollectiveError, CollectiveTimeout
from rankwatch.collectives.rendezvous.config import RendezvousConfig, checked_timeout
from rankwatch.collectives.telemetry import GroupTelemetry
from rankwatch.protocol.ring import Word
from rankwatch.protocol.vocabulary import Op

_carriers = itertools.count(1)


class Carrier:
    def __init__(self, graph: Graph, *, timeout: float = 1800) -> None:
        """Check the graph and connect its edges. Every rank of the job makes this call.

        It uses the CPU barrier's connection, or opens one from the launcher's variables.
        `timeout` is the longest wait, in seconds, for an item, for room or at a barrier.
        """
        self._timeout_s = checked_timeout(timeout)
        schedule = schedule_step(graph)
        shared = BarrierContext.current
        config = shared.store.config if shared else _config(graph)
        for node in graph.nodes.values():
            if (node.rank or 0) >= config.world_size:
                raise ValueError(
                    f"node {node.name!r} is on rank {node.rank}, "
                    f"but the world size is {config.world_size}"
                )
        context = shared or BarrierContext(config, self._timeout_s)
        self.rank, self.world_size = config.rank, config.world_size
        self._own_context = None if shared else context
        self._store, self._key = context.store, next(context.carrier_keys)
        self._schedule = [action for action in schedule if action.node.is_on(self.rank)]
        self._running = deque(node for node in upstream_first(graph) if node.is_on(self.rank))
        self._taken: defaultdict[Edge, list[Any]] = defaultdict(list)
        self._made: defaultdict[Node, deque[Any]] = defaultdict(deque)
        self._remote: dict[Edge, RemoteChannel] = {}
        self._channels: dict[Edge, RemoteChannel | LocalChannel] = {
            edge: LocalChannel()
            for edge in graph.edges
            if edge.producer.is_on(self.rank) and edge.consumer.is_on(self.rank)
        }
        self._last_step: int | None = None
        self._stopped = False
        number = next(_carriers)
        self._name = numbered("carrier", number)
        everyone = list(range(self.world_size))
        self._telemetry = GroupTelemetry(config, self._name, everyone, "tcp", 0.0)
        self._barrier = StoreBarrier(self._store, self._key, everyone, self._telemetry)
        connections = connect.connect(graph, self._store, self._key, self._barrier, self._timeout_s)
        try:
            for edge, connection, peer in connections:
                ends = sorted([self.rank, peer])
                telemetry = GroupTelemetry(config, numbered(edge.name, number), ends, "tcp", 0.0)
                self._channels[edge] = self._remote[edge] = RemoteChannel(
                    edge, connection, peer, telemetry
                )
        except BaseException as error:
            self._close(error)
            raise

    def __enter__(self) -> "Carrier":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.stop()
        else:
            self._close(error)

    def run(self, timeout: float | None = None) -> dict[str, list[Any]]:
        """Run one step, and return when every sink on every rank has finished it.

        The result has what this rank's sinks returned, by name. A node's exception is raised as it
        is, and the other ranks get a CollectiveError. After any error the carrier is stopped.
        """
        timeout_s = self._timeout_s if timeout is None else checked_timeout(timeout)
        if self._stopped:
            raise CollectiveError("the carrier has stopped")
        self._mark_step()
        began_ns = monotonic_ns()
        try:
            for action in self._schedule:
                self._perform(action, timeout_s)
            self._barrier.wait(timeout_s)
        except BaseException as error:
            self._close(error)
            raise
        self._mark(Op.PIPELINE, began_ns, self._name)
        sinks = [node for node in self._running if node.kind == "sink"]
        return {node.name: list(self._made.pop(node)) for node in sinks}

    def stop(self) -> None:
        """Stop each node once: after its producers have stopped and its items were all used."""
        if self._stopped:
            return
        try:
            while self._running:
                node = self._running[0]
                for channel in self._remote_channels(node.inputs):
                    channel.wait_for_stop(self._timeout_s)
                for channel in self._remote_channels(node.outputs):
                    channel.drain(self._timeout_s)
                self._stop_next_node()
                for channel in self._remote_channels(node.outputs):
                    channel.send_stop(self._timeout_s)
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)

    def _perform(self, action: Action, timeout_s: float) -> None:
        node = action.node
        inputs = [edge for edge in node.inputs if action.takes and edge in self._channels]
        outputs = [edge for edge in node.outputs if action.gives and edge in self._channels]
        for channel in self._remote_channels(outputs):
            channel.wait_for_room(timeout_s)
        for edge in inputs:
            self._taken[edge].append(self._channels[edge].take(timeout_s))
        if action.works:
            self._work(action, [self._taken.pop(edge) for edge in inputs], timeout_s)
        for channel in self._remote_channels(inputs):
            channel.return_credit(timeout_s)
        if action.gives and node.kind != "sink":
            item = self._made[node].popleft()
            for edge in outputs:
                self._channels[edge].put(item, timeout_s)

    def _work(self, action: Action, taken: list[list[Any]], timeout_s: float) -> None:
        node = action.node
        arguments = [items if node.takes > 1 else items[0] for items in taken]
        if node.kind == "barrier":
            self._barrier.wait(timeout_s)
            self._made[node].append(node.work(*arguments))
            return
        began_ns = monotonic_ns()
        try:
            result = (
                node.work(action.micro_step) if node.kind == "source" else node.work(*arguments)
            )
            items = list(result) if node.gives > 1 else [result]
        finally:
            self._mark(Op.MICRO_STEP, began_ns, node.name, action.micro_step + 1)
        if len(items) != node.gives:
            raise ValueError(f"{node.name!r} gives {node.gives} items, but returned {len(items)}")
        self._made[node].extend(items)
        if self.world_size == 1 and monotonic_ns() - began_ns > timeout_s * 1e9:
            raise _overrun(node, timeout_s)  # no other rank is there to notice

    def _remote_channels(self, edges: list[Edge]) -> list[RemoteChannel]:
        return [self._remote[edge] for edge in edges if edge in self._remote]

    def _stop_next_node(self) -> None:
        if (on_stop := self._running.popleft().on_stop) is not None:
            on_stop()

    def _close(self, error: BaseException | None) -> None:
        """Cut the edges, so that the other ranks fail too. Then stop the nodes that still run."""
        if self._stopped:
            return
        self._stopped = True
        if not isinstance(error, BarrierTimeout):  # the others are about to get their own
            reason = f"failed with {type(error).__name__}: {error}" if error else "has stopped"
            self._store.cancel(self._key, f"the carrier of rank {self.rank} {reason}")
        self._barrier.close()
        with self._telemetry.timing(Op.DESTROY_GROUP):
            for channel in self._remote.values():
                channel.close()
            self._telemetry.retire()
        if self._own_context is not None:
            self._own_context.release()
        for held in (self._channels, self._taken, self._made):
            held.clear()
        while self._running:
            name = self._running[0].name
            try:
                self._stop_next_node()
            except Exception as later:  # it must not hide the error that brought us here
                warnings.warn(f"on_stop of {name!r} raised {later!r}", RuntimeWarning, 3)

    @guarded
    def _mark(self, op: Op, began_ns: int, label: str, seq: int = 0) -> None:
        if recorder := self._telemetry.recorder:
            recorder.marks.log(op, began_ns, recorder.sites.intern(label), seq)

    @guarded
    def _mark_step(self) -> None:
        """A run is a step, unless the program or an optimizer has counted one since the last."""
        if (recorder := self._telemetry.recorder) and not recorder.marks.steps_are_marked:
            if self._last_step in (None, recorder.writer.words[Word.STEP]):
                recorder.marks.step()
            self._last_step = recorder.writer.words[Word.STEP]


def _config(graph: Graph) -> RendezvousConfig:
    alone = "WORLD_SIZE" not in os.environ and not any(node.rank for node in graph.nodes.values())
    return RendezvousConfig.resolve(0, 1) if alone else RendezvousConfig.resolve()


def _overrun(node: Node, timeout_s: float) -> CollectiveTimeout:
    edge, state = (node.outputs[0], "starved") if node.outputs else (node.inputs[0], "held up")
    return CollectiveTimeout(
        f"timed out after {timeout_s:g} s: edge {edge.name!r} is {state}, waiting for {node.name!r}"
    )
