"""The native back end: guards, kernels and the calls between them, run by one native function.

graph -> lowering -> batching -> tiling -> fusion -> codegen -> schedule -> machine
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ...ir import MISS, Graph, Node, Trace
from .. import replay
from .assembler import Assembler
from .batching import batch_products
from .codegen import target
from .fusion import fuse
from .lowering import Lowered, lower
from .schedule import Schedule
from .tiling import plan_products
from .views import Unsupported


@dataclasses.dataclass
class Program:
    """A compiled entry, and what `explain` says about it."""

    run: Callable[..., Any]
    groups: list[tuple[str, ...]] = dataclasses.field(
        default_factory=list
    )  # the operators in each kernel call
    left_to_torch: list[tuple[Node, str]] = dataclasses.field(default_factory=list)
    distinct_kernels: int = 0
    scratch_bytes: int = 0
    code: tuple[str, ...] = ()  # LLVM IR


def optimised(graph: Graph) -> Lowered:
    lowered = lower(graph)
    fuse(lowered.segments)  # first drop what is dead, and see through copies
    for segment in lowered.segments:
        segment.statements = plan_products(batch_products(segment.statements), target.host())
    fuse(lowered.segments)
    return lowered


def _compute(assembler: Assembler, graph: Graph, fall_back: Callable[[], None]) -> Program:
    """Assemble the graph's part of a program. Its `run` is filled in later."""
    try:
        if graph.tracked:
            raise Unsupported("autograd records it")
        if graph.verbatim:
            raise Unsupported("the graph reshapes tensors in place, or has some that are not plain")
        lowered = optimised(graph)
    except Unsupported as reason:
        assembler.node(Node(replay.compile_graph(graph), tuple(graph.inputs), results=tuple(graph.outputs)))
        return Program(replay.compile_graph, left_to_torch=[(node, str(reason)) for node in graph.nodes])
    schedule = Schedule(assembler, lowered, target.host())
    schedule.emit(fall_back)
    return Program(
        replay.compile_graph,
        [statement.name for statement in schedule.launches],
        list(lowered.left_to_torch.items()),
        len(schedule.libraries),
        schedule.scratch_bytes,
        tuple({library.text: None for library in schedule.libraries.values()}),
    )


class _Lazy:
    """Generates a trace's replay code when it is first needed."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._run: replay.Run | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._run = self._run or replay.compile_trace(self._trace)
        return self._run(args, kwargs)


def compile_trace(trace: Trace) -> Program:
    assembler = Assembler()
    assembler.handler(lambda: assembler.emit("return", assembler.address(MISS)))()
    sources = trace.sources
    assembler.assumptions(trace.assumptions, sources.values())
    assembler.objects.update({value: assembler.path(path) for value, path in sources.items()})
    fall_back = assembler.handler(lambda: assembler.emit("return", assembler.call(_Lazy(trace), [1, 3])))
    program = _compute(assembler, trace.graph, fall_back)
    for node in trace.epilogue:
        assembler.node(node)
    assembler.emit("return", assembler.operand(trace.result))
    program.run = assembler.finish(program.scratch_bytes)
    return program
