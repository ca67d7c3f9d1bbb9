"""Orders one step's work, by playing the graph through without doing any.

All ranks derive the same order and follow their part of it. So a step is repeatable, a rank waits
for one thing at a time, and a graph that could deadlock is refused before it runs.
"""

import graphlib
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.collectives.carrier.graph import Edge, Graph, Node


class Turn(NamedTuple):
    """A node's smallest move. Only an amplifier needs several for one call."""

    node: Node
    micro_step: int
    takes: bool
    works: bool
    gives: bool


def upstream_first(graph: Graph) -> list[Node]:
    producers = {node: [edge.producer for edge in node.inputs] for node in graph.nodes.values()}
    try:
        return list(graphlib.TopologicalSorter(producers).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(node.name for node in error.args[1])
        raise ValueError(f"the graph has a cycle: {cycle}") from None


def plan_step(graph: Graph) -> list[Turn]:
    """In each round, every node that has its items and room for its result takes one turn."""
    if not any(node.kind == "sink" for node in graph.nodes.values()):
        raise ValueError("the graph has no sink")
    calls: dict[Node, int] = {}
    for node in upstream_first(graph):
        calls[node] = _calls_a_step(node, calls)
    left = {node: deque(_turns(node, count)) for node, count in calls.items()}
    filled: Counter[Edge] = Counter()

    def starved(turn: Turn) -> list[Edge]:
        return [edge for edge in turn.node.inputs if turn.takes and not filled[edge]]

    def full(turn: Turn) -> list[Edge]:
        return [edge for edge in turn.node.outputs if turn.gives and filled[edge] == edge.capacity]

    plan = []
    while upcoming := [turns[0] for turns in left.values() if turns]:
        ready = [turn for turn in upcoming if not starved(turn) and not full(turn)]
        if not ready:
            raise ValueError(
                f"the graph would deadlock, with {_named(map(full, upcoming))} full "
                f"and {_named(map(starved, upcoming))} starved; raise a full edge's capacity"
            )
        for turn in ready:
            plan.append(left[turn.node].popleft())
            filled.subtract(turn.node.inputs if turn.takes else [])
            filled.update(turn.node.outputs if turn.gives else [])
    return plan


def _calls_a_step(node: Node, calls: dict[Node, int]) -> int:
    if node.kind == "source":
        return node.micro_steps
    items = {edge.name: calls[edge.producer] * edge.producer.gives for edge in node.inputs}
    if not items:
        raise ValueError(f"node {node.name!r} has no input")
    count, *others = set(items.values())
    if others:
        raise ValueError(f"the inputs of {node.name!r} carry different numbers of items: {items}")
    if count % node.takes:
        raise ValueError(f"{node.name!r} takes {node.takes} items a call, but a step has {count}")
    return count // node.takes


def _turns(node: Node, calls: int) -> Iterator[Turn]:
    for call in range(calls):
        for move in range(1 - node.takes, node.gives):
            yield Turn(node, call, takes=move <= 0, works=move == 0, gives=move >= 0)


def _named(edges_by_turn: Iterator[list[Edge]]) -> str:
    return ", ".join(repr(edge.name) for edges in edges_by_turn for edge in edges)
