"""A graph as a function that autograd can go through, with both of its passes compiled."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..backends import CompiledProgram, replay
from ..core import general, object_guards
from ..core.constants import Permanent
from ..core.evaluator import evaluate
from ..core.guards import Guard
from ..core.ir import MISS, Assumptions, Graph, Trace
from ..core.paths import ARGS
from ..core.spec import ArgumentSpec
from ..host import building, torch_private
from ..host.lock import lock

MAX_VARIANTS = 4  # of one segment, so that compiling ends. Further ones replay.
WARMUP_CALLS = 2  # as for an entry, the third call is compiled

Compile = Callable[[Trace], CompiledProgram]  # raises unless the backward pass is compiled too
Variant = tuple[tuple[type, bool] | None, ...]  # the type and `requires_grad` of each input that is a tensor


class Segment(Permanent):
    """It is compiled like a call of its own, so autograd cannot tell it from its operators.

    The graph must not write to its inputs. It has to be called under grad mode.
    """

    __name__ = "segment"

    def __init__(self, graph: Graph, compile_trace: Compile, failures: dict[str, None]) -> None:
        self._graph, self._compile_trace, self._failures = graph, compile_trace, failures
        self._programs: dict[Variant, CompiledProgram | None] = {}
        self._latest: Callable[..., Any] = lambda *_: MISS
        self._calls = 0
        self._backoff = building.Backoff()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        results = self._latest(inputs, {})
        if results is MISS and (program := self._program_for(inputs)):
            self._latest = program.run
            results = program.run(inputs, {})
        return self.replay(*inputs) if results is MISS else results

    @functools.cached_property
    def replay(self) -> Callable[..., Sequence[Any]]:
        return replay_of(self._graph)

    def compile(self, variant: Variant) -> CompiledProgram:
        program = self._programs[variant] = self._compile_trace(_as_trace(self._graph, variant))
        self._latest = program.run
        return program

    def _program_for(self, inputs: Sequence[Any]) -> CompiledProgram | None:
        variant = tuple([(type(x), x.requires_grad) if isinstance(x, torch.Tensor) else None for x in inputs])

        def build() -> None:
            with torch_private.outside_transforms():
                self.compile(variant)

        with lock:
            if variant not in self._programs and len(self._programs) < MAX_VARIANTS:
                self._calls += 1
                if self._calls <= WARMUP_CALLS or self._calls < self._backoff.until:
                    return None
                self._backoff.begin(self._calls)
                failure = building.attempt("compiling a segment", build)
                self._backoff = building.Backoff()
                if failure is not None:
                    self._programs[variant] = self._failures[failure.reason] = None
            return self._programs.get(variant)


def replay_of(graph: Graph) -> Callable[..., Sequence[Any]]:
    """The graph's operators through torch. An error passes through it."""
    built = building.attempt("building a replay", lambda: replay.compile_graph(graph, undoes=False))
    if isinstance(built, building.Failure):
        return lambda *inputs: evaluate(graph, inputs)
    return built


def _as_trace(graph: Graph, variant: Variant) -> Trace:
    """A call that takes the graph's inputs as its arguments, and returns its outputs."""
    graph = graph.copy()
    sources = {value: ARGS.then(tuple.__getitem__, index) for index, value in enumerate(graph.inputs)}
    sized = {value: path for value, path in sources.items() if general.is_sized(value)}
    guards = []
    for value, kind in zip(graph.inputs, variant, strict=True):
        if kind is not None:
            value.spec = value.tensor._replace(type=kind[0], requires_grad=kind[1])
            test = object_guards.GENERAL_TENSOR if value in sized else object_guards.TENSOR
            guards.append(Guard(sources[value], test, value.spec))
    assumptions = Assumptions(ArgumentSpec(()), guards, [], [], True, sized, graph.conditions)
    computed = [value for value in dict.fromkeys(graph.outputs) if value not in sources]
    return Trace(assumptions, sources, dataclasses.replace(graph, outputs=computed), [], tuple(graph.outputs))
