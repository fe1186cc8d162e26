"""Computes the gradients of a part, for each kind of backward pass that comes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..backends import CompiledProgram, replay
from ..core import ir, passes
from ..core.evaluator import evaluate
from ..core.ir import need
from ..core.tensor_spec import TensorSpec, significant_strides
from ..host import building, torch_autograd, torch_private
from ..host.lock import lock
from . import backward
from .backward import BackwardGraph
from .matmul_sums import merge_matmul_sums
from .partition import Part, partition, whole
from .saved import SavedLayout
from .tape import Edge

MAX_LAYOUTS = 8  # of tangents, for one plan. Later ones are made contiguous, so that compiling ends.
MAX_STRIDES = 4 * MAX_LAYOUTS  # one layout has several, if it has dimensions of size 1
_UNWANTED = Edge(None, 0)

Tangents = Sequence[torch.Tensor | None]


class _Compiled(NamedTuple):
    program: CompiledProgram
    reached: list[int]  # as in `BackwardGraph`


class _Replayed(NamedTuple):
    function: Callable[..., Sequence[Any]]
    backward: BackwardGraph


class Plan:
    """The nodes of a part that a pass runs if it wants the gradients of certain inputs, under some autocast.

    Eager skips a tangent that is None, and lays a gradient out like the tangent that it comes from. So
    there is a program for each combination of layouts.
    """

    def __init__(self, owner: CompiledPart, wanted: frozenset[int], autocast: torch.dtype | None) -> None:
        self.layout = layout = owner.layout
        self._autocast = autocast
        self._failures = owner.failures
        nodes = [node for node in owner.part.nodes if not wanted.isdisjoint(owner.reach[node])]
        inputs = [edge if i in wanted else _UNWANTED for i, edge in enumerate(owner.part.inputs)]
        self.part = dataclasses.replace(owner.part, nodes=nodes, inputs=inputs)
        self.single_use = owner.single_use.intersection(nodes)
        self.checked = {layout.locations[index].holder for index in layout.saved_in(nodes)}
        self.unfolding: list[CompiledPart] | None = None
        self._compiled: dict[Any, _Compiled | None] = {}  # by `_layouts`
        self._by_strides: dict[Any, _Compiled | None] = {}  # the same under a key that is quicker to make
        self._replayed: dict[Any, _Replayed] = {}
        self._uncompiled_passes = 0
        self._backoff = building.Backoff()

    def compile(self, specs: Sequence[TensorSpec | None], recorded: BackwardGraph) -> CompiledProgram:
        need(not recorded.depends_on_values, "it reads values")
        graph = merge_matmul_sums(backward.on_holders(recorded, self.layout))
        program = self.layout.backend.compile_graph(passes.optimise(graph))
        program.failures = self._failures
        self._compiled[_layouts(specs)] = _Compiled(program, recorded.reached)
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
            return [None] * len(self.part.inputs)
        if torch_autograd.is_observed():
            return self.by_torch(tangents, holders)
        compiled = self._by_strides.get(tuple(strides))
        if compiled is None:
            tangents, specs = _limited(tangents, self._compiled)
            given = [tangent for tangent in tangents if tangent is not None]
            compiled = self._compiled_for(specs)
            if len(self._by_strides) < MAX_STRIDES:
                self._by_strides[tuple([spec and spec.strides for spec in specs])] = compiled
        if compiled is not None:
            try:
                return self._spread(compiled.program.run((*given, *holders), None), compiled.reached)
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
            recorded = backward.record(self.layout.tape, self.part, specs, self._autocast, saved)
            replayed = _Replayed(_replay(recorded.graph), recorded)
            if not recorded.depends_on_values:
                self._replayed[_layouts(specs)] = replayed
        given = [tangent for tangent in tangents if tangent is not None]
        results = replayed.function(*given, *map(saved, replayed.backward.saved))
        return self._spread(results, replayed.backward.reached)

    def _spread(self, results: Sequence[Any], reached: list[int]) -> Sequence[Any]:
        """A gradient for each input of the part, with None for those not reached."""
        if len(reached) == len(self.part.inputs):
            return results
        found = dict(zip(reached, results, strict=True))
        return [found.get(index) for index in range(len(self.part.inputs))]

    def _compiled_for(self, specs: Sequence[TensorSpec | None]) -> _Compiled | None:
        def build() -> None:
            with torch_private.outside_transforms():
                self.compile(specs, backward.record(self.layout.tape, self.part, specs, self._autocast))

        with lock:
            if _layouts(specs) not in self._compiled:
                self._uncompiled_passes += 1
                if self._uncompiled_passes < self._backoff.until:
                    return None
                self._backoff.begin(self._uncompiled_passes)
                failure = building.attempt("compiling a backward pass for other tangents", build)
                self._backoff = building.Backoff()
                if failure is not None:
                    self._failures[failure.reason] = None
            return self._compiled.setdefault(_layouts(specs), None)


def _replay(graph: ir.Graph) -> Callable[..., Sequence[Any]]:
    built = building.attempt("building a replay", lambda: replay.compile_graph(graph, undoes=False))
    if isinstance(built, building.Failure):
        return lambda *inputs: evaluate(graph, inputs)
    return built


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


class CompiledPart:
    """A part, and what its autograd node needs to know in every call.

    A second derivative needs the history of saved intermediates. It gets that from finer parts, which
    have the one that they divide as their `parent`.
    """

    def __init__(self, part: Part, layout: SavedLayout, parent: CompiledPart | None = None) -> None:
        self.part, self.layout, self.parent = part, layout, parent
        self.failures: dict[str, None] = parent.failures if parent else {}  # of later compiles, for `explain`
        self.reach = part.reach()
        self.single_use = frozenset(filter(torch_autograd.runs_only_once, part.nodes))
        self.all_inputs = frozenset(range(len(part.inputs)))
        self.everything = Plan(self, self.all_inputs, autocast=None)
        self.everything.single_use = self.single_use  # the same object, which is quick to compare
        self._plans: dict[tuple[frozenset[int], torch.dtype | None], Plan] = {
            (self.all_inputs, None): self.everything
        }
        self.cover = self._cover()
        # The inputs and outputs that the history of saved tensors leads to, by position.
        self.history_inputs: list[int] = []
        self.history_outputs: list[int] = []
        if parent is None:
            self._find_histories()

    def plan(self, wanted: frozenset[int]) -> Plan:
        """The plan for the running pass."""
        key = wanted, torch_autograd.autocast_dtype()
        return self._plans.get(key) or self._plans.setdefault(key, Plan(self, *key))

    def _cover(self) -> list[int]:
        """A few inputs such that a pass which wants them all runs every node that it would check or free."""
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
        inputs, outputs = set(part.inputs), set(() if part.is_inner else part.outputs)
        below = whole([edge for edge in edges if edge not in inputs], inputs)
        # Such as the copy that an in-place operator saves of its target.
        for node in set(below.nodes).difference(part.nodes):
            is_simple = node.next_functions and not torch_autograd.runs_only_once(node)
            need(is_simple, "it saves a tensor that it does not differentiate")
        above = whole([edge for edge in edges if edge not in inputs | outputs], inputs | outputs)
        reached = {*edges, *below.inputs, *above.inputs}
        self.history_inputs = [i for i, edge in enumerate(part.inputs) if edge in reached]
        reached_outputs = reached & outputs
        self.history_outputs = [i for i, edge in enumerate(part.outputs) if edge in reached_outputs]

    def unfolding(self, plan: Plan) -> list[CompiledPart]:
        """The finer parts whose outputs are the intermediates that a plan's nodes saved."""
        if plan.unfolding is None:
            parent = self.parent or self
            starts = {*parent.part.inputs, *(self.part.outputs[i] for i in self.history_outputs)}
            ends = [edge for edge in self._saved_edges(plan.part.nodes) if edge not in starts]
            parts = [dataclasses.replace(part, is_inner=True) for part in partition(ends, starts)]
            plan.unfolding = [CompiledPart(part, self.layout, parent) for part in parts]
        return plan.unfolding
