"""Computes the gradients of a part, for each kind of backward pass that comes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..backends import Program, replay
from ..core import ir, passes
from ..core.evaluator import evaluate
from ..core.ir import need
from ..core.tensor_spec import TensorSpec, significant_strides
from ..host import building, torch_autograd, torch_private
from ..host.lock import lock
from . import backward
from .backward import Backward
from .partition import Part, partition, whole
from .saved import Layout
from .sums import merge_product_sums
from .tape import Edge

MAX_LAYOUTS = 8  # of tangents, for one plan. Later ones are made contiguous, so that compiling ends.
_UNWANTED = Edge(None, 0)

Tangents = Sequence[torch.Tensor | None]


class Compiled(NamedTuple):
    program: Program
    entries: list[int]  # the position among the part's entries of each result


class Replayed(NamedTuple):
    function: Callable[..., Sequence[Any]]
    backward: Backward


class Plan:
    """The nodes of a piece that a pass runs if it wants the gradients of certain entries.

    Eager skips a tangent that is None, and lays a gradient out like the tangent that it comes from. So
    there is a program for each combination of layouts.
    """

    def __init__(self, piece: Piece, wanted: frozenset[int]) -> None:
        self.layout = layout = piece.layout
        self._failures = piece.failures
        nodes = [node for node in piece.part.nodes if not wanted.isdisjoint(piece.reach[node])]
        entries = [edge if i in wanted else _UNWANTED for i, edge in enumerate(piece.part.entries)]
        self.part = dataclasses.replace(piece.part, nodes=nodes, entries=entries)
        self.single_use = piece.single_use.intersection(nodes)
        self.checked = {layout.locations[index].holder for index in layout.saved_in(nodes)}
        self.unfolding: list[Piece] | None = None
        self._compiled: dict[Any, Compiled | None] = {}  # by `_layouts`
        self._by_strides: dict[Any, Compiled | None] = {}  # the same under a key that is quicker to make
        self._replayed: dict[Any, Replayed] = {}

    def compile(self, specs: Sequence[TensorSpec | None], recorded: Backward) -> Program:
        need(not recorded.depends_on_values, "it reads values")
        graph = merge_product_sums(backward.on_holders(recorded, self.layout))
        program = self.layout.backend.compile_graph(passes.optimise(graph))
        program.failures = self._failures
        self._compiled[_layouts(specs)] = Compiled(program, recorded.entries)
        return program

    def gradients(self, tangents: Tangents, holders: Sequence[torch.Tensor]) -> Sequence[Any]:
        given: list[torch.Tensor] = []
        strides: list[tuple[int, ...] | None] = []
        for tangent in tangents:
            if tangent is None:
                strides.append(None)
            elif not torch_private.is_wrapper(tangent):  # nor sparse, nor batched
                given.append(tangent)
                strides.append(tangent.stride())
            else:
                return self.by_torch(tangents, holders)
        if not given:
            return [None] * len(self.part.entries)
        if torch_autograd.is_observed():
            return self.by_torch(tangents, holders)
        compiled = self._by_strides.get(tuple(strides))
        if compiled is None:
            tangents, specs = _limited(tangents, self._compiled)
            given, compiled = [t for t in tangents if t is not None], self._compiled_for(specs)
            if len(self._by_strides) < 4 * MAX_LAYOUTS:
                self._by_strides[tuple([spec and spec.strides for spec in specs])] = compiled
        if compiled is not None:
            try:
                return self._spread(compiled.program.run((*given, *holders), None), compiled.entries)
            except ir.Diverged:  # torch raises the right error, or copes with what kernels cannot take
                pass
        return self.by_torch(tangents, holders)

    def by_torch(self, tangents: Tangents, holders: Sequence[torch.Tensor]) -> list[Any]:
        return backward.run(self.part, tangents, functools.partial(self.layout.unpack, holders))

    def differentiable_gradients(
        self, tangents: Tangents, saved: Callable[[int], torch.Tensor]
    ) -> Sequence[Any]:
        """For `create_graph=True`. `saved` gives the saved tensors with their history."""
        dense = [t if t is None or t.layout is torch.strided else t.to_dense() for t in tangents]
        tangents, specs = _limited(dense, self._replayed)
        replayed = self._replayed.get(_layouts(specs))
        if replayed is None:
            recorded = backward.record(self.layout.tape, self.part, specs, saved)
            replayed = Replayed(_replay(recorded.graph), recorded)
            if not recorded.depends_on_values:
                self._replayed[_layouts(specs)] = replayed
        given = [tangent for tangent in tangents if tangent is not None]
        results = replayed.function(*given, *map(saved, replayed.backward.saved))
        return self._spread(results, replayed.backward.entries)

    def _spread(self, results: Sequence[Any], entries: list[int]) -> Sequence[Any]:
        if len(entries) == len(self.part.entries):
            return results
        found = dict(zip(entries, results, strict=True))
        return [found.get(index) for index in range(len(self.part.entries))]

    def _compiled_for(self, specs: Sequence[TensorSpec | None]) -> Compiled | None:
        def build() -> None:
            with torch_private.outside_transforms():
                self.compile(specs, backward.record(self.layout.tape, self.part, specs))

        with lock:
            if _layouts(specs) not in self._compiled:
                failure = building.attempt("compiling a backward pass for other tangents", build)
                if failure is not None:
                    self._failures[failure.reason] = None
            return self._compiled.setdefault(_layouts(specs), None)


def _replay(graph: ir.Graph) -> Callable[..., Sequence[Any]]:
    built = building.attempt("building a replay", lambda: replay.compile_graph(graph, undoes=False))
    return (lambda *inputs: evaluate(graph, inputs)) if isinstance(built, building.Failure) else built


def _specs(tangents: Tangents) -> list[TensorSpec | None]:
    return [
        None if t is None else TensorSpec(torch.Tensor, tuple(t.shape), t.stride(), t.dtype, t.device)
        for t in tangents
    ]


def _layouts(specs: Sequence[TensorSpec | None]) -> tuple[Any, ...]:
    return tuple([spec and tuple(significant_strides(spec.shape, spec.strides)) for spec in specs])


def _limited(tangents: Tangents, known: dict[Any, Any]) -> tuple[Tangents, list[TensorSpec | None]]:
    if len(known) >= MAX_LAYOUTS and _layouts(_specs(tangents)) not in known:
        tangents = [None if tangent is None else tangent.contiguous() for tangent in tangents]
    return tangents, _specs(tangents)


class Piece:
    """A part, and what its autograd node needs to know in every call.

    A second derivative needs the history of saved intermediates. It gets that from finer pieces, which
    have the piece that they divide as their `parent`.
    """

    def __init__(self, part: Part, layout: Layout, parent: Piece | None = None) -> None:
        self.part, self.layout, self.parent = part, layout, parent
        self.failures: dict[str, None] = parent.failures if parent else {}  # of later compiles, for `explain`
        self.reach = part.reach()
        self.single_use = frozenset(filter(torch_autograd.runs_only_once, part.nodes))
        self.everything = Plan(self, frozenset(range(len(part.entries))))
        self.everything.single_use = self.single_use  # the same object, which is quick to compare
        self._plans: dict[frozenset[int], Plan] = {}
        self.cover = self._cover()
        # The entries and exits that the history of saved tensors leads to, by position.
        self.history_entries: list[int] = []
        self.history_exits: list[int] = []
        if parent is None:
            self._find_histories()

    def plan(self, wanted: frozenset[int]) -> Plan:
        if len(wanted) == len(self.part.entries):
            return self.everything
        return self._plans.get(wanted) or self._plans.setdefault(wanted, Plan(self, wanted))

    def _cover(self) -> list[int]:
        """A few entries such that a pass which wants them all runs every node that it would check or free."""
        cover: list[int] = []
        for node in reversed(self.part.nodes):
            if node in self.single_use and self.reach[node].isdisjoint(cover):
                cover.append(min(self.reach[node]))
        return cover

    def _saved_edges(self, nodes: list[torch_autograd.Node]) -> list[Edge]:
        layout = self.layout
        edges = (layout.tape.saved[i].edge for i in layout.saved_in(nodes) if i not in layout.originals)
        return [edge for edge in dict.fromkeys(edges) if edge is not None]

    def _find_histories(self) -> None:
        part, edges = self.part, self._saved_edges(self.part.nodes)
        entries, exits = set(part.entries), set(() if part.is_inner else part.exits)
        below = whole([edge for edge in edges if edge not in entries], entries)
        # Such as the copy that an in-place operator saves of its target.
        for node in set(below.nodes).difference(part.nodes):
            is_simple = node.next_functions and not torch_autograd.runs_only_once(node)
            need(is_simple, "it saves a tensor that it does not differentiate")
        above = whole([edge for edge in edges if edge not in entries | exits], entries | exits)
        reached = {*edges, *below.entries, *above.entries}
        self.history_entries = [i for i, edge in enumerate(part.entries) if edge in reached]
        self.history_exits = [i for i, edge in enumerate(part.exits) if edge in reached and edge in exits]

    def unfolding(self, plan: Plan) -> list[Piece]:
        """The finer pieces whose exits are the intermediates that a plan's nodes saved."""
        if plan.unfolding is None:
            parent = self.parent or self
            starts = {*parent.part.entries, *(self.part.exits[i] for i in self.history_exits)}
            ends = [edge for edge in self._saved_edges(plan.part.nodes) if edge not in starts]
            parts = [dataclasses.replace(part, is_inner=True) for part in partition(ends, starts, {})]
            plan.unfolding = [Piece(part, self.layout, parent) for part in parts]
        return plan.unfolding
