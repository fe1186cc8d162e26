"""Computes the gradients of a part, for each kind of backward pass that comes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..backends import CompiledProgram
from ..core import ir, passes
from ..core.ir import need
from ..host import building, torch_autograd, torch_private
from ..host.lock import lock
from . import backward
from .backward import BackwardGraph
from .obstacles import blamed_on
from .partition import Part, partition, whole
from .saved import SavedLayout
from .segment import replay_of
from .tangents import MAX_LAYOUTS, GeneralLayouts, Key, Layouts, Specs, Tangents
from .tape import Edge, Tape

MAX_STRIDES = 4 * MAX_LAYOUTS  # one layout has several, if it has dimensions of size 1
_UNWANTED = Edge(None, 0)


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
        self._layouts = Layouts()
        if layout.tape.is_general:
            self._layouts = GeneralLayouts(list(map(backward.tangent_spec, self.part.outputs)))
        self._compiled: dict[Key, _Compiled | None] = {}
        self._by_strides: dict[Any, _Compiled | None] = {}  # the same under a key that is quicker to make
        self._replayed: dict[Key, _Replayed | None] = {}
        self._uncompiled_passes = 0
        self._backoff = building.Backoff()

    def compile(self, specs: Specs, recorded: BackwardGraph) -> CompiledProgram:
        for node in recorded.reading_values:
            with blamed_on(self.layout.tape.maker(node)):
                raise ir.Unsupported(f"torch's {node.name()} reads values")
        graph = backward.on_holders(recorded, self.layout)
        program = self.layout.backend.compile_graph(passes.optimise(graph))
        program.failures = self._failures
        self._compiled[self._layouts.key(specs)] = _Compiled(program, recorded.reached)
        return program

    def gradients(
        self, tangents: Tangents, holders: Sequence[torch.Tensor], variables: Sequence[int]
    ) -> Sequence[Any]:
        given: list[torch.Tensor] = []
        strides: list[tuple[int, ...] | None] = []
        for tangent in tangents:
            if tangent is None:
                strides.append(None)
            elif not torch_private.is_wrapper(tangent):  # nor sparse, nor batched
                given.append(tangent)
                strides.append(tangent.stride())
            else:
                return self.by_torch(tangents, holders, variables)
        if not given:
            return [None] * len(self.part.inputs)
        if torch_autograd.is_observed():
            return self.by_torch(tangents, holders, variables)
        compiled = self._by_strides.get(tuple(strides))
        if compiled is None:
            tangents, key = self._layouts.limit(tangents, self._compiled)
            given = [tangent for tangent in tangents if tangent is not None]
            compiled = self._compiled.get(key) or self._compiled_for(tangents, key)
            # Where sizes vary, equal strides may be another layout.
            if not self.layout.tape.is_general and len(self._by_strides) < MAX_STRIDES:
                self._by_strides[tuple([None if t is None else t.stride() for t in tangents])] = compiled
        if compiled is not None:
            try:
                results = compiled.program.run((*variables, *given, *holders), None)
                return self._spread(results, compiled.reached)
            except ir.Diverged:  # torch raises the right error, or copes with what kernels cannot take
                pass
        return self.by_torch(tangents, holders, variables)

    def by_torch(
        self, tangents: Tangents, holders: Sequence[torch.Tensor], variables: Sequence[int]
    ) -> list[Any]:
        _, part = self._concrete(variables)
        return backward.run(
            part, tangents, functools.partial(self.layout.unpack, holders, variables=variables)
        )

    def _concrete(self, variables: Sequence[int]) -> tuple[Tape, Part]:
        tapes = self.layout.concrete
        return tapes.part(self.part, variables) if tapes else (self.layout.tape, self.part)

    def differentiable_gradients(
        self, tangents: Tangents, saved: backward.Unpack, variables: Sequence[int]
    ) -> Sequence[Any]:
        """For `create_graph=True`. `saved` gives the saved tensors with their history."""
        dense = [t if t is None or t.layout is torch.strided else t.to_dense() for t in tangents]
        tangents, key = self._layouts.limit(dense, self._replayed)
        if self.layout.concrete and key not in self._replayed:
            self._replayed[key] = self._general_replay(tangents)
        if replayed := self._replayed.get(key):
            try:
                return self._run_replay(replayed, variables, tangents, saved)
            except ir.Diverged:  # its conditions on sizes do not hold
                if not variables:
                    raise
        tape, part = self._concrete(variables)
        recorded = backward.record(tape, part, Layouts().specs(tangents), self._autocast, True, saved)
        replayed = _Replayed(replay_of(recorded.graph), recorded)
        if not (recorded.depends_on_values or self.layout.concrete):
            self._replayed[key] = replayed
        return self._run_replay(replayed, (), tangents, saved)

    def _general_replay(self, tangents: Tangents) -> _Replayed | None:
        """None if each pass has to be recorded for itself."""
        build = functools.partial(self._record, tangents, create=True)
        recorded = building.attempt("recording a differentiable backward pass", build)
        if isinstance(recorded, building.Failure) or recorded.depends_on_values:
            return None
        return _Replayed(replay_of(recorded.graph), recorded)

    def _run_replay(
        self, replayed: _Replayed, variables: Sequence[int], tangents: Tangents, saved: backward.Unpack
    ) -> Sequence[Any]:
        given = [tangent for tangent in tangents if tangent is not None]
        results = replayed.function(*variables, *given, *map(saved, replayed.backward.saved))
        return self._spread(results, replayed.backward.reached)

    def _record(self, tangents: Tangents, create: bool = False) -> BackwardGraph:
        specs = self._layouts.specs(tangents)
        return backward.record(self.layout.tape, self.part, specs, self._autocast, create)

    def _spread(self, results: Sequence[Any], reached: list[int]) -> Sequence[Any]:
        """A gradient for each input of the part, with None for those not reached."""
        if len(reached) == len(self.part.inputs):
            return results
        found = dict(zip(reached, results, strict=True))
        return [found.get(index) for index in range(len(self.part.inputs))]

    def _compiled_for(self, tangents: Tangents, key: Key) -> _Compiled | None:
        def build() -> None:
            with torch_private.outside_transforms():
                self.compile(self._layouts.specs(tangents), self._record(tangents))

        with lock:
            if key not in self._compiled:
                self._uncompiled_passes += 1
                if self._uncompiled_passes < self._backoff.until:
                    return None
                self._backoff.begin(self._uncompiled_passes)
                failure = building.attempt("compiling a backward pass for other tangents", build)
                self._backoff = building.Backoff()
                if failure is not None:
                    self._failures[failure.reason] = None
            return self._compiled.setdefault(key, None)


class CompiledPart:
    """A part, and what its autograd node needs to know in every call.

    A second derivative needs the history of saved intermediates. It gets that from finer parts, which
    have the one that they divide as their `parent`.
    """

    def __init__(self, part: Part, layout: SavedLayout, parent: CompiledPart | None = None) -> None:
        self.part, self.layout, self.parent = part, layout, parent
        self.failures: dict[str, None] = parent.failures if parent else {}  # of later compiles, for `explain`
        self.reach = part.reach()
        self.single_use = frozenset(
            node
            for node in part.nodes
            if node in layout.tape.checked_by or torch_autograd.runs_only_once(node)
        )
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
