"""The native back end: guards, kernels and the calls between them, run by one native function.

A graph is lowered to statements (`lower`, `ir`), which `PASSES` rewrite (`optimise`). Each statement becomes
a kernel (`codegen`), and the entry a table of instructions (`assemble`) for the `machine`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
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
from .ir.statements import Lowered
from .lower import looping, lowering
from .optimise.batching import batch_matmuls
from .optimise.chunking import chunk_batches
from .optimise.copy_elision import elide_copies
from .optimise.fusion import fuse
from .optimise.packing import plan_contractions
from .optimise.undo_log import protect_inputs

__all__ = ["PASSES", "compile_graph", "compile_loop", "compile_trace", "stages"]

# Each changes a `Lowered` in place. To hunt a wrong result, leave out any that is not marked as required.
PASSES = (
    fuse,  # drops what is dead and sees through copies, for the passes that follow
    batch_matmuls,
    plan_contractions,  # required: a contraction's kernel needs a tiling
    fuse,  # merges the copies that planning added
    protect_inputs,  # required: an abandoned hit must be undone
    chunk_batches,
    elide_copies,  # last, because it makes buffers overlap
)


def stages(lowered: Lowered) -> Iterator[str]:
    """Run the passes. Yields the name of each stage when `lowered` has reached it."""
    yield "lowering"
    for step in PASSES:
        step(lowered)
        yield step.__name__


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
        lowered = lowering.lower(graph)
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
    return _compile_plain(lowering.lower(graph))


def compile_loop(scan: Scan) -> Program:
    return _compile_plain(looping.lower_loop(scan.body, scan.carried, scan.scanned, scan.reverse))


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
    assembler: Assembler, lowered: Lowered, fall_back: Callable[[], None], finish: Callable[[], object]
) -> Program:
    for _ in stages(lowered):
        pass
    schedule = Schedule(assembler, lowered, target.host())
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
