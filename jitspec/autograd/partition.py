"""Groups autograd nodes into the fewest parts that look the same from outside.

The *ends* are the tensors that the caller gets. Each node is labelled with the ends whose gradients reach
it without passing another end, and the nodes with one label form a part. So an end that feeds another is a
boundary, where hooks see its whole gradient, and a part depends on exactly what eager's nodes depend on.
"""

from __future__ import annotations

import collections
import dataclasses
import heapq
from collections.abc import Collection, Iterator, Mapping

from ..host import torch_autograd
from .tape import Edge


@dataclasses.dataclass(eq=False)
class Part:
    """It takes the gradients of `outputs` to those of `inputs`."""

    nodes: list[torch_autograd.Node]  # in the order that a backward pass runs them
    outputs: list[Edge]
    inputs: list[Edge]
    is_inner: bool  # no caller sees its outputs

    def reach(self) -> dict[torch_autograd.Node, frozenset[int]]:
        """For each node, the positions of the inputs that its gradients flow to."""
        inputs = {edge: frozenset([index]) for index, edge in enumerate(self.inputs)}
        found: dict[torch_autograd.Node, frozenset[int]] = {}
        for node in reversed(self.nodes):
            below = [inputs.get(edge) or found[edge.node] for edge in edges_from(node)]
            found[node] = frozenset().union(*below)
        return found


def edges_from(node: torch_autograd.Node) -> Iterator[Edge]:
    return (Edge(*pair) for pair in node.next_functions if pair[0] is not None)


def backward_order(ends: Collection[Edge], starts: Collection[Edge]) -> list[torch_autograd.Node]:
    """The nodes between `ends` and `starts`, as torch's engine orders them: the newest that is ready."""
    waiting: dict[torch_autograd.Node, int] = dict.fromkeys((edge.node for edge in ends), 0)
    pending = list(waiting)
    while pending:
        for edge in edges_from(pending.pop()):
            if edge not in starts:
                if edge.node not in waiting:
                    pending.append(edge.node)
                waiting[edge.node] = waiting.get(edge.node, 0) + 1
    nodes = sorted(waiting, key=torch_autograd.creation_order, reverse=True)
    rank = {node: index for index, node in enumerate(nodes)}
    ready, order = [rank[node] for node in nodes if not waiting[node]], []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for edge in edges_from(order[-1]):
            if edge not in starts:
                waiting[edge.node] -= 1
                if not waiting[edge.node]:
                    heapq.heappush(ready, rank[edge.node])
    return order


def whole(ends: Collection[Edge], starts: Collection[Edge]) -> Part:
    """Everything between `ends` and `starts` as one part."""
    nodes = backward_order(ends, starts)
    inputs = dict.fromkeys(edge for node in nodes for edge in edges_from(node) if edge in starts)
    return Part(nodes, list(ends), list(inputs), is_inner=False)


def partition(
    ends: Collection[Edge],
    starts: Collection[Edge],
    layers: Mapping[torch_autograd.Node, list[Edge]] | None = None,
    loops: Collection[torch_autograd.Node] = (),
) -> list[Part]:
    """The parts between `ends` and `starts`, each after those whose outputs it takes.

    The steps of each of a tape's `layers` stay together, and each of its `loops` is a part by itself.
    """
    end_nodes = {edge.node for edge in ends}
    # A label has one bit for each end. The last end has the lowest.
    labels: dict[torch_autograd.Node, int] = collections.defaultdict(int)
    parts: dict[int, Part] = {}
    bit = 1
    for node in backward_order(ends, starts):
        if node in end_nodes or node in loops:
            labels[node], bit = bit, bit << 1
        part = parts.setdefault(labels[node], Part([], [], [], is_inner=node not in end_nodes))
        part.nodes.append(node)
        label = labels[node]
        if node in loops:
            label, bit = bit, bit << 1
        for edge in layers[node] if layers and node in layers else edges_from(node):
            if edge not in starts:
                labels[edge.node] |= label
    outputs = dict.fromkeys(ends)
    for label, part in parts.items():
        edges = dict.fromkeys(edge for node in part.nodes for edge in edges_from(node))
        part.inputs = [edge for edge in edges if edge in starts or labels[edge.node] != label]
        outputs.update((edge, None) for edge in part.inputs if edge not in starts)
    for edge in outputs:
        parts[labels[edge.node]].outputs.append(edge)
    # A part takes from an earlier end, with a higher bit, or from a part whose label includes its own.
    return [parts[label] for label in sorted(parts, reverse=True)]
