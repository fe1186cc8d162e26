"""The native back end: guards, kernels and the calls between them, run by one native function.

A graph is lowered to statements (`lower`, `ir`), which `PASSES` rewrite (`optimise`). Each statement becomes
a kernel (`codegen`), and the entry a table of instructions (`assemble`) for the `machine`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...core.ir import MISS, Graph, Node, Scan, Trace, Unsupported
from ...core.paths import ARGS
from ...host import building
from .. import CompiledProgram, Listing, replay
from .assemble import guarding
from .assemble.assembler import Assembler
from .assemble.schedule import Schedule
from .assemble.unwinding import diverge
from .codegen import target
from .codegen.library import Library
from .ir.printer import Printer, origins
from .ir.statements import Lowered
from .lower import looping, lowering
from .machine.disassembler import disassemble
from .optimise.batching import batch_matmuls
from .optimise.chunking import chunk_batches
from .optimise.copy_elision import elide_copies
from .optimise.fusion import fuse
from .optimise.packing import plan_contractions
from .optimise.undo_log import protect_inputs
from .packed_key import key_packer

__all__ = ["PASSES", "compile_graph", "compile_loop", "compile_trace", "key_packer", "stages"]

Rewrite = Callable[[Lowered], None]  # a pass, which changes the statements in place

# To hunt a wrong result, leave out any that is not marked as required.
PASSES: Sequence[Rewrite] = (
    fuse,  # drops what is dead and sees through copies, for the passes that follow
    batch_matmuls,
    plan_contractions,  # required: a contraction's kernel needs a tiling
    fuse,  # merges the copies that planning added
    protect_inputs,  # required: an abandoned hit must be undone
    chunk_batches,
    elide_copies,  # last, because it makes buffers overlap
)


def stages(lowered: Lowered, passes: Sequence[Rewrite]) -> Iterator[str]:
    """Run the passes. Yields the name of each stage when `lowered` has reached it."""
    yield "lowering"
    for step in passes:
        step(lowered)
        yield step.__name__


def compile_trace(trace: Trace, original: Trace, why_tracked: str) -> CompiledProgram:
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

    lower = functools.partial(lowering.lower, graph)
    try:
        if graph.tracked:
            raise Unsupported(why_tracked)
        lowered = lower()
    except Unsupported as reason:
        assembler.node(Node(replay.compile_graph(graph), tuple(graph.inputs), results=tuple(graph.outputs)))
        finish()
        run = assembler.finish(scratch_bytes=0)
        left = [(node, str(reason)) for node in graph.nodes]
        return CompiledProgram(run, graph, left, listings=functools.partial(_code_listings, run, [], []))
    build = functools.partial(replay.compile_trace, original)
    replayed = functools.cache(lambda: building.attempt("generating the replay", build))

    def run_replay(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = replayed()
        return diverge() if isinstance(run, building.Failure) else run(args, kwargs)

    def fall_back() -> None:
        assembler.emit("return", assembler.call(run_replay, assembler.call_arguments))

    return _assemble(assembler, lowered, lower, fall_back, finish)


def compile_graph(graph: Graph) -> CompiledProgram:
    return _compile_plain(functools.partial(lowering.lower, graph))


def compile_loop(scan: Scan) -> CompiledProgram:
    return _compile_plain(
        functools.partial(looping.lower_loop, scan.body, scan.carried, scan.scanned, scan.reverse)
    )


def _compile_plain(lower: Callable[[], Lowered]) -> CompiledProgram:
    """A program without guards, from a tuple of inputs to a tuple of outputs."""
    assembler, lowered = Assembler(), lower()
    graph = lowered.graph

    def refuse() -> None:
        assembler.call(diverge, [])

    assembler.handler(refuse)()
    for position, value in enumerate(graph.inputs):
        assembler.objects[value] = guarding.fetch(assembler, ARGS.then(tuple.__getitem__, position))

    def finish() -> None:
        assembler.emit("return", assembler.operand(tuple(graph.outputs)))

    return _assemble(assembler, lowered, lower, refuse, finish)


def _assemble(
    assembler: Assembler,
    lowered: Lowered,
    lower: Callable[[], Lowered],
    fall_back: Callable[[], None],
    finish: Callable[[], None],
) -> CompiledProgram:
    """`lower` gives the statements afresh, so that no stage has to be kept for `explain`."""
    passes, threads = PASSES, lowered.threads
    for _ in stages(lowered, passes):
        pass
    schedule = Schedule(assembler, lowered, target.host())
    schedule.emit(assembler.handler(fall_back))
    finish()
    run = assembler.finish(schedule.scratch_bytes)
    groups = [statement.origin for statement in schedule.launches]
    libraries = list(dict.fromkeys(schedule.libraries.values()))

    def listings() -> Iterator[Listing]:
        yield from _statement_listings(dataclasses.replace(lower(), threads=threads), passes)
        yield from _code_listings(run, libraries, groups)

    return CompiledProgram(
        run,
        lowered.graph,
        left_to_torch=list(lowered.left_to_torch.items()),
        groups=groups,
        distinct_kernels=len(schedule.libraries),
        scratch_bytes=schedule.scratch_bytes,
        code=tuple(library.text for library in libraries),
        listings=listings,
    )


def _statement_listings(lowered: Lowered, passes: Sequence[Rewrite]) -> Iterator[Listing]:
    yield Listing("graph to lower", str(lowered.step or lowered.graph))
    printer = Printer(lowered)
    previous: list[str] = []
    for stage in stages(lowered, passes):
        lines = printer.program().splitlines()
        if lines != previous:
            declared = {line for line in previous if line.startswith("buffer ")}
            yield Listing(
                f"statements after {stage}", "\n".join(line for line in lines if line not in declared)
            )
        previous = lines


def _code_listings(run: Any, libraries: list[Library], groups: list[tuple[Node, ...]]) -> Iterator[Listing]:
    yield Listing("machine table", disassemble(run.__self__, libraries, list(map(origins, groups))))
    if libraries:
        modules = [f"; module{number}\n{library.text}" for number, library in enumerate(libraries)]
        yield Listing("LLVM IR", "\n".join(modules))
