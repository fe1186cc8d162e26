"""The native back end: guards, kernels and the calls between them, run by one native function.

`_assemble` names the stages, and docs/architecture.md says what each does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...core.ir import MISS, Graph, Node, Scan, Trace, Unsupported
from ...core.paths import ARGS
from ...host import building
from .. import Program, replay
from .assemble import guarding
from .assemble.assembler import Assembler
from .assemble.schedule import Schedule
from .assemble.unwinding import diverge
from .codegen import target
from .ir.statements import blocks
from .lower.looping import lower_loop
from .lower.lowering import Lowered, lower
from .optimise.batching import batch_products
from .optimise.chunking import chunk_batches
from .optimise.copy_elision import forward_copies
from .optimise.fusion import fuse
from .optimise.packing import plan_products
from .optimise.undo_log import protect_inputs

__all__ = ["compile_graph", "compile_loop", "compile_trace"]


def compile_trace(trace: Trace, original: Trace, why_tracked: str) -> Program:
    """A graph that kernels cannot serve is replayed, between native guards and a native epilogue."""
    assembler, graph = Assembler(), trace.graph
    assembler.handler(lambda: assembler.emit("return", assembler.address(MISS)))()
    guarding.check(assembler, trace.assumptions, trace.sources.values())
    assembler.objects.update(
        {value: guarding.fetch(assembler, path) for value, path in trace.sources.items()}
    )

    def finish() -> None:
        for node in trace.epilogue:
            assembler.node(node)
        assembler.emit("return", assembler.operand(trace.result))

    try:
        if graph.tracked:
            raise Unsupported(why_tracked)
        lowered = lower(graph)
    except Unsupported as reason:
        assembler.node(Node(replay.compile_graph(graph), tuple(graph.inputs), results=tuple(graph.outputs)))
        finish()
        return Program(assembler.finish(0), graph, [(node, str(reason)) for node in graph.nodes])
    build = functools.partial(replay.compile_trace, original)
    replayed = functools.cache(lambda: building.attempt("generating the replay", build))

    def run_replay(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = replayed()
        return diverge() if isinstance(run, building.Failure) else run(args, kwargs)

    def fall_back() -> None:
        assembler.emit("return", assembler.call(run_replay, assembler.call_arguments))

    return _assemble(assembler, lowered, fall_back, finish)


def compile_graph(graph: Graph) -> Program:
    return _compile_plain(lower(graph))


def compile_loop(scan: Scan) -> Program:
    return _compile_plain(lower_loop(scan.body, scan.carried, scan.scanned, scan.reverse))


def _compile_plain(lowered: Lowered) -> Program:
    assembler, graph = Assembler(), lowered.graph

    def refuse() -> None:
        assembler.call(diverge, [])

    assembler.handler(refuse)()
    for position, value in enumerate(graph.inputs):
        assembler.objects[value] = guarding.fetch(assembler, ARGS.then(tuple.__getitem__, position))
    return _assemble(
        assembler, lowered, refuse, lambda: assembler.emit("return", assembler.operand(tuple(graph.outputs)))
    )


def _assemble(
    assembler: Assembler, lowered: Lowered, fall_back: Callable[[], None], finish: Callable[[], None]
) -> Program:
    fuse(lowered.segments)  # first drop what is dead, and see through copies
    for block in blocks(lowered.segments):
        block[:] = batch_products(block)
    for segment in lowered.segments:
        segment.statements = plan_products(segment.statements, target.host())
    fuse(lowered.segments)
    inputs = set(lowered.input_buffers.values())
    saved = protect_inputs(lowered.segments, inputs)
    chunk_batches(lowered.segments, target.host(), {s for w in saved for s in (*saved[w].save, w)})
    forward_copies(lowered.segments, inputs)
    schedule = Schedule(assembler, lowered, target.host(), saved)
    schedule.emit(assembler.handler(fall_back))
    finish()
    return Program(
        assembler.finish(schedule.scratch_bytes),
        lowered.graph,
        list(lowered.left_to_torch.items()),
        [statement.origin for statement in schedule.launches],
        len(schedule.libraries),
        schedule.scratch_bytes,
        tuple({library.text: None for library in schedule.libraries.values()}),
    )
