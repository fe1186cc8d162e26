"""The native back end: guards, kernels and the calls between them, run by one native function.

A graph is lowered to statements (`lower`, `ir`), which `PASSES` rewrite (`optimise`). Each statement becomes
a kernel (`codegen`), and the entry a table of instructions (`assemble`) for the `machine`.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...core import general, sizes
from ...core.ir import MISS, Graph, Node, Scan, Trace, Unsupported, Value
from ...core.paths import ARGS
from .. import CompiledProgram, Listing, replay
from .assemble import guarding, recycling
from .assemble.assembler import Assembler
from .assemble.replaying import Replayer
from .assemble.schedule import Schedule, reads_size
from .assemble.unwinding import diverge
from .codegen import target
from .codegen.library import Library
from .ir.printer import Printer, origins
from .ir.statements import Lowered
from .lower import looping, lowering
from .machine import call_directly
from .machine.disassembler import disassemble
from .optimise.batching import batch_matmuls
from .optimise.broadcasts import pack_broadcasts
from .optimise.cache_bypass import bypass_caches
from .optimise.chunking import chunk_batches
from .optimise.convolutions import plan_convolutions
from .optimise.copy_elision import elide_copies, overwrite_temporaries
from .optimise.epilogues import fuse_epilogues
from .optimise.filterwise import fuse_filterwise
from .optimise.fusion import fuse
from .optimise.merging import merge_updates
from .optimise.packing import plan_contractions
from .optimise.pairing import pair_parts
from .optimise.transposes import remove_transposes
from .optimise.undo_log import protect_inputs
from .packed_key import key_packer

__all__ = [
    "PASSES",
    "call_directly",
    "compile_graph",
    "compile_loop",
    "compile_trace",
    "key_packer",
    "stages",
]

Rewrite = Callable[[Lowered], None]  # a pass, which changes the statements in place

# To hunt a wrong result, leave out any that is not marked as required.
PASSES: Sequence[Rewrite] = (
    fuse,  # drops what is dead and sees through copies, for the passes that follow
    batch_matmuls,
    plan_convolutions,  # required: a convolution's kernel needs a workspace
    plan_contractions,  # required: a contraction's kernel needs a tiling
    fuse,  # merges the copies that planning added
    remove_transposes,
    pack_broadcasts,  # after fusion, which would see through its copies
    protect_inputs,  # required: an abandoned hit must be undone
    merge_updates,  # after that, so that an update saves the old elements in the same pass
    chunk_batches,
    fuse_filterwise,
    fuse_epilogues,
    elide_copies,  # these two come late, because they make buffers overlap
    overwrite_temporaries,
    pair_parts,
    bypass_caches,
)


def stages(lowered: Lowered, passes: Sequence[Rewrite]) -> Iterator[str]:
    """Run the passes. Yields the name of each stage when `lowered` has reached it."""
    yield "lowering"
    for step in passes:
        step(lowered)
        yield step.__name__


def compile_trace(trace: Trace, original: Trace, why_tracked: str) -> CompiledProgram:
    """A graph that kernels cannot serve is replayed, between native guards and a native epilogue."""
    assembler, graph, sized = Assembler(), trace.graph, trace.assumptions.sized
    miss = assembler.handler(lambda: assembler.emit("return", assembler.address(MISS)))
    completed = ctypes.c_int64()
    assembler.kept.append(completed)
    replayer = Replayer(assembler, original, completed)
    replayed = replayer.tally
    fall_back = assembler.handler(lambda: assembler.emit("return", replayer.call()))
    miss()
    sources = trace.sources | sized
    targets = [node.args[0] for node in trace.epilogue if node.args and type(node.args[0]) is Value]
    written = [sources[value] for value in targets if value in sources]
    guarding.check(assembler, trace.assumptions, sources.values(), written)
    assembler.objects.update({value: guarding.fetch(assembler, path) for value, path in sources.items()})
    if sized:
        fall_back()  # replay can compute with ints of any size
        assembler.sizing.check(general.guard_check(trace.assumptions), on_mismatch=miss)

    def finish() -> None:
        for node in trace.epilogue:
            assembler.write(node)
        assembler.emit("tally", ctypes.addressof(completed))
        assembler.emit("return", assembler.operand(trace.result))

    lower = functools.partial(lowering.lower, graph)
    try:
        if graph.tracked:
            raise Unsupported(why_tracked)
        with sizes.Conditions(graph.conditions) as extra:
            lowered = lower()
    except Unsupported as reason:
        if sized:
            fall_back()
            assembler.sizing.begin_stage()
        assembler.node(Node(replay.compile_graph(graph), tuple(graph.inputs), results=tuple(graph.outputs)))
        finish()
        run = assembler.finish(scratch_bytes=0)
        left, variables = [(node, str(reason)) for node in graph.nodes], assembler.sizing.variables
        listings = functools.partial(_code_listings, run, variables, [], [])
        return CompiledProgram(run, graph, left, listings=listings, replayed=replayed, completed=completed)
    program = _assemble(assembler, lowered, extra, lower, fall_back, finish, trace, replayer)
    return dataclasses.replace(program, replayed=replayed, completed=completed)


def compile_graph(graph: Graph) -> CompiledProgram:
    return _compile_plain(functools.partial(lowering.lower, graph), graph.conditions)


def compile_loop(scan: Scan) -> CompiledProgram:
    return _compile_plain(
        functools.partial(looping.lower_loop, scan.body, scan.carried, scan.scanned, scan.reverse),
        scan.body.conditions,
    )


def _compile_plain(lower: Callable[[], Lowered], given: Sequence[sizes.Condition]) -> CompiledProgram:
    """A program without guards, from a tuple of inputs to a tuple of outputs."""
    with sizes.Conditions(given) as extra:
        lowered = lower()
    assembler, graph = Assembler(), lowered.graph
    refuse = assembler.handler(lambda: assembler.call(diverge, []))
    refuse()
    for position, value in enumerate(graph.inputs):
        assembler.objects[value] = guarding.fetch(assembler, ARGS.then(tuple.__getitem__, position))

    def finish() -> None:
        assembler.emit("return", assembler.operand(tuple(graph.outputs)))

    return _assemble(assembler, lowered, extra, lower, refuse, finish, trace=None)


def _assemble(
    assembler: Assembler,
    lowered: Lowered,
    extra: sizes.Conditions,
    lower: Callable[[], Lowered],
    fall_back: Callable[[], None],
    finish: Callable[[], None],
    trace: Trace | None,
    replayer: Replayer | None = None,
) -> CompiledProgram:
    """`extra` has what lowering has assumed of sizes, and gains the rest.

    `lower` gives the statements afresh, so that no stage has to be kept for `explain`.
    """
    passes, threads, given = PASSES, lowered.threads, lowered.graph.conditions
    with extra:
        for _ in stages(lowered, passes):
            pass
        schedule = Schedule(
            assembler, lowered, target.host(), recycling.spares(trace, lowered) if trace else {}
        )
        schedule.emit(fall_back, replayer)
        finish()
        run = assembler.finish(schedule.addresses.fixed_bytes, itertools.chain(given, extra.added))
    groups = [statement.origin for statement in schedule.launches]
    variables = assembler.sizing.variables
    libraries = list(dict.fromkeys(schedule.libraries.values()))

    def listings() -> list[Listing]:
        with sizes.Conditions(given):
            again = dataclasses.replace(lower(), threads=threads)
            return [*_statement_listings(again, passes), *_code_listings(run, variables, libraries, groups)]

    return CompiledProgram(
        run,
        lowered.graph,
        left_to_torch=[(node, why) for node, why in lowered.left_to_torch.items() if not reads_size(node)],
        groups=groups,
        distinct_kernels=len(schedule.libraries),
        scratch_bytes=schedule.addresses.scratch_bytes,
        conditions=tuple(extra.added),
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
            declared = {line for line in previous if line.startswith(("size ", "buffer "))}
            yield Listing(
                f"statements after {stage}", "\n".join(line for line in lines if line not in declared)
            )
        previous = lines


def _code_listings(
    run: Any, variables: dict[sizes.Variable, int], libraries: list[Library], groups: list[tuple[Node, ...]]
) -> Iterator[Listing]:
    yield Listing(
        "machine table", disassemble(run.__self__, variables, libraries, list(map(origins, groups)))
    )
    if libraries:
        modules = [f"; module{number}\n{library.text}" for number, library in enumerate(libraries)]
        yield Listing("LLVM IR", "\n".join(modules))
