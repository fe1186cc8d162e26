"""Divides a graph into the fewest autograd nodes that keep eager's graph between its outputs.

Each differentiable operator is labelled with the outputs that it reaches without passing through
another output. Operators with the same label form a *piece*. So an output that feeds another is a
boundary where hooks see its gradient, and independent outputs can be differentiated one at a time.
Views belong to no piece: whoever needs one takes it again from its root.
"""

from __future__ import annotations

import collections
import graphlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _torch, effects, ir
from ..backends.native.builder import need
from ..ir import Graph, Node, Value

Label = frozenset[Value]
Runner = Callable[[Node, Callable[[Value], Any]], Any]  # runs a node, given how to fetch its inputs
NONE: Label = frozenset()


def is_view(node: Node) -> bool:
    return node.op is ir.data_of or (
        isinstance(node.op, _torch.Operator) and _torch.signature(node.op).is_view
    )


def passes_gradient(node: Node) -> bool:
    return node.mode.grad and node.op is not torch.ops.aten.detach.default and node.op is not ir.data_of


def tracked_writes(node: Node) -> tuple[Value, ...]:
    """The writes that autograd knows of. Batch norm updates its statistics behind its back."""
    return node.writes if isinstance(node.op, _torch.Operator) and _torch.signature(node.op).written else ()


class Pieces:
    """With `whole`, everything is one piece."""

    def __init__(self, graph: Graph, whole: bool = False) -> None:
        self.graph = graph
        self.views = {value: node for node in graph.nodes if is_view(node) for value in node.outputs}
        self._keep_used_outputs()
        self.ends = {root for value in graph.outputs if (root := self.root(value)) is not None}
        self.labels: dict[Node, Label] = {}
        self.homes: dict[Value, Label] = {}  # the piece that makes each root
        reached: dict[Value, Label] = collections.defaultdict(frozenset)
        for node in reversed(graph.nodes):
            if node.tracked and not self.is_free(node):
                made = self._roots((*node.outputs, *tracked_writes(node)))
                need(
                    len(made) >= len(node.outputs) + len(tracked_writes(node)),
                    "it writes through a detached view",
                )
                label = NONE.union(*({root} if root in self.ends else reached[root] for root in made))
                label = self.labels[node] = frozenset(self.ends) if whole and label else label
                for root in self._roots(node.inputs):
                    reached[root] |= NONE if root in made else label
                self.homes.update(dict.fromkeys(made if label else (), label))
        need(self.homes.keys().isdisjoint(graph.inputs), "it changes an input that autograd tracks")
        for node, label in self.labels.items():
            for root in self._roots(tracked_writes(node)):
                if label and label != self.homes[root]:
                    # As when `nn.LSTMCell` squashes its gates in place. Nothing else gains a gradient by it.
                    is_simple = self._roots(node.inputs) == [root] and root not in self.ends
                    need(is_simple, "a tensor changes between its uses")
                    self.labels[node] = self.homes[root]

    def _keep_used_outputs(self) -> None:
        """An output that is a view, and that the graph goes on to use, is a boundary like any other."""
        graph = self.graph
        used: set[Value] = set()
        for node in reversed(graph.nodes):
            if (node.tracked and not self.is_free(node)) or (
                passes_gradient(node) and used.intersection(node.outputs)
            ):
                used.update(node.inputs)
        for value in graph.outputs:
            if value in used and value in self.views and self.views[value].tracked:
                is_alone = sum(other.base is value.base for other in graph.outputs) == 1
                need(is_alone and value.base not in graph.inputs, "it uses an output that shares memory")
                for sibling in self.views[value].outputs:
                    del self.views[sibling]

    def is_free(self, node: Node) -> bool:
        """Whether it is a view that belongs to no piece."""
        return is_view(node) and all(value in self.views for value in node.outputs)

    def _roots(self, values: Iterable[Value]) -> list[Value]:
        return [root for value in values if (root := self.root(value)) is not None]

    def root(self, value: Value) -> Value | None:
        """The tensor that `value` is a view of, or None if no gradient flows from one to the other."""
        while value in self.views:
            if not passes_gradient(self.views[value]):
                return None
            value = self.views[value].inputs[0]
        return value


class Walk:
    """Runs a graph with torch so that each piece starts from tensors of its own.

    `cut` makes such a tensor. `run_tracked` runs the nodes in pieces, and `run_untracked` the others.
    """

    def __init__(
        self,
        pieces: Pieces,
        inputs: list[Any],
        cut: Callable[[torch.Tensor], torch.Tensor],
        run_tracked: Runner,
        run_untracked: Runner,
    ) -> None:
        self.pieces, self._cut, self._run = pieces, cut, run_tracked
        self.roots: dict[Value, Any] = dict(zip(pieces.graph.inputs, inputs, strict=True))
        self.entries: dict[Label, dict[Value, torch.Tensor]] = collections.defaultdict(dict)
        self._views: dict[tuple[Label, Value], torch.Tensor] = {}
        read_outside: set[Value] = set()
        for node in pieces.graph.nodes:
            if pieces.is_free(node):
                continue
            label = pieces.labels.get(node, NONE)
            if label:
                need(
                    read_outside.isdisjoint(map(pieces.root, tracked_writes(node))),
                    "a tensor changes between its uses",
                )
                result = run_tracked(node, lambda value: self.fetch(value, label))  # noqa: B023
                read_outside.update(self.entries[label])
            else:
                result = run_untracked(node, lambda value: self.fetch(value, NONE))
            self.roots.update(ir.pair_results(node.results, result))

    def fetch(self, value: Value, label: Label) -> Any:
        """The tensor that the piece `label` uses for a value."""
        node = self.pieces.views.get(value)
        if node is not None:
            if (label, value) not in self._views:
                result = self._run(
                    node, lambda source: self.fetch(source, label if passes_gradient(node) else NONE)
                )
                self._views.update({(label, v): t for v, t in ir.pair_results(node.results, result)})
            return self._views[label, value]
        tensor = self.roots[value]
        if not label or self.pieces.homes.get(value) == label or not getattr(tensor, "requires_grad", False):
            return tensor
        if value not in self.entries[label]:
            self.entries[label][value] = self._cut(tensor)
        return self.entries[label][value]

    def order(self) -> list[Label]:
        """The pieces, each after those that it takes from."""
        homes, sorter = self.pieces.homes, graphlib.TopologicalSorter[Label]()
        for label in filter(None, dict.fromkeys(reversed(self.pieces.labels.values()))):
            sorter.add(label, *(homes[value] for value in self.entries[label] if value in homes))
        return list(sorter.static_order())

    def exits(self, label: Label) -> list[Value]:
        """The differentiable roots that leave a piece."""
        wanted = self.pieces.ends.union(*self.entries.values())
        homes = self.pieces.homes
        return [v for v, t in self.roots.items() if homes.get(v) == label and v in wanted and t.requires_grad]


def run(node: Node, fetch: Callable[[Value], Any]) -> Any:
    args, kwargs = ir.substitute((node.args, node.kwargs), fetch)
    if node.mode == ir.Mode.current():
        return node.op(*args, **kwargs)
    with effects.switched(node.mode):
        return node.op(*args, **kwargs)
