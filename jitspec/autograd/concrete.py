"""The autograd nodes of a symbolic tape for one call, for the passes that torch has to run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from ..core import general, ir
from ..core.ir import Graph
from ..host import torch_autograd
from .partition import Part
from .tape import Edge, FindLoop, Tape, record_any

MAX_TAPES = 8  # for one entry. A tape holds no tensor data.

Counterparts = dict[torch_autograd.Node, torch_autograd.Node]


class ConcreteTapes:
    """Such a tape's nodes have saved symbolic numbers, so they cannot run on real tensors."""

    def __init__(self, graph: Graph, tape: Tape, find_loop: FindLoop) -> None:
        self._at = functools.lru_cache(MAX_TAPES)(functools.partial(_record_at, graph, tape, find_loop))

    def part(self, part: Part, variables: Sequence[int]) -> tuple[Tape, Part]:
        """The tape for these values, and the same part of it. Saved tensors keep their indices."""
        tape, nodes = self._at(tuple(variables))

        def edges(old: list[Edge]) -> list[Edge]:
            return [Edge(nodes[edge.node], edge.number) for edge in old]

        new_nodes = [nodes[node] for node in part.nodes]
        return tape, dataclasses.replace(
            part, nodes=new_nodes, outputs=edges(part.outputs), inputs=edges(part.inputs)
        )


def _record_at(
    graph: Graph, tape: Tape, find_loop: FindLoop, variables: tuple[int, ...]
) -> tuple[Tape, Counterparts]:
    concrete, new = general.with_sizes(graph, lambda size: tape.evaluate(size, variables))
    floats = dict(zip([new[value] for value in tape.floats], variables[len(tape.variables) :], strict=True))
    for node in concrete.nodes:
        node.args, node.kwargs = ir.substitute((node.args, node.kwargs), lambda v: floats.get(v, v))
    with (
        torch_autograd.outside_func_transforms(),
        torch_autograd.allowing_saved_tensor_hooks(),
        torch_autograd.allowing_random_operators(),
    ):
        found = record_any(dataclasses.replace(concrete, conditions=()), find_loop)
    return found, _counterparts(tape, found)


def _counterparts(first: Tape, second: Tape) -> Counterparts:
    """The same operators make the same nodes at every size, so the two graphs can be walked side by side."""
    nodes: Counterparts = {None: None}
    pending = list(zip(_roots(first), _roots(second), strict=True))
    while pending:
        old, new = pending.pop()
        if old not in nodes:
            assert old.name() == new.name(), f"{old.name()} has become {new.name()}"
            nodes[old] = new
            pairs = zip(old.next_functions, new.next_functions, strict=True)
            pending += [(old_below, new_below) for (old_below, _), (new_below, _) in pairs]
    return nodes


def _roots(tape: Tape) -> Iterator[torch_autograd.Node]:
    histories = [history.edge for history in tape.histories.values()]
    for edge in (*tape.starts.values(), *histories, *(saved.edge for saved in tape.saved)):
        yield edge and edge.node
