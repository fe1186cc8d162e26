"""Takes a trace to a back end, with a compiled backward pass where autograd records it."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import backends
from ..backends import Backend, CompiledProgram, replay
from ..backends.loop import CompiledLoop
from ..core.ir import Node, Trace, expect_no_sibling, expect_other_storage
from ..host import signals
from .loops import ScanRunner, with_loops
from .second_order import PassCounts, with_switch

if TYPE_CHECKING:
    from ..autograd.splitting import Split

__all__ = ["ScanRunner", "compile_replay", "compile_trace"]

_logger = logging.getLogger("jitspec")


def compile_replay(trace: Trace, backend_name: str) -> replay.Run:
    """The first tier. Its scans, which other entries may share, move to the back end by themselves."""
    return replay.compile_trace(dataclasses.replace(trace, graph=with_loops(trace.graph, backend_name)))


def compile_trace(trace: Trace, backend_name: str) -> CompiledProgram:
    backend = backends.choose(backend_name)
    assert backend is not None
    trace = dataclasses.replace(trace, graph=with_loops(trace.graph, backend_name))
    if trace.graph.tracked:
        program = _with_backward(trace, backend, backend_name)
    else:
        program = backend.compile_trace(trace, trace, "")
    checks = expect_no_sibling, expect_other_storage
    for each in (program, *program.segments):
        loops = {node: loop for node, _ in each.left_to_torch if (loop := _compiled_loop(node))}
        program.loops += [loop.program for loop in loops.values()]
        not_torch = {*loops, *(node for node, _ in each.left_to_torch if node.op in checks)}
        each.left_to_torch = [(node, why) for node, why in each.left_to_torch if node not in not_torch]
    return program


def _with_backward(trace: Trace, backend: Backend, backend_name: str) -> CompiledProgram:
    from .. import autograd  # on first use, to keep `import jitspec` quick

    counts, compile_replay = PassCounts(), functools.partial(backend.compile_trace, trace, trace, "")

    def both_passes(original: Trace) -> Callable[[], CompiledProgram]:
        """Raises unless the backward pass is compiled. Returns what compiles the forward pass."""
        graph = with_loops(autograd.open_composites(original.graph), backend_name)
        opened = dataclasses.replace(original, graph=graph)
        forward, backward = autograd.differentiable(opened, backend, _differentiable_loop, counts.note)
        return lambda: dataclasses.replace(backend.compile_trace(forward, original, ""), backward=backward)

    try:
        compile_forward = both_passes(trace)
    except Exception as error:  # autograd then goes through the replayed operators
        signals.pass_on(error)
        _logger.info("a backward pass is left to autograd", exc_info=error)
        if isinstance(error, autograd.Obstacle) and not trace.graph.verbatim:
            split = autograd.split(trace.graph, error, lambda segment: both_passes(segment)())
            if split.programs:
                return with_switch(_around_segments(trace, split, backend), counts, compile_replay)
        return backend.compile_trace(trace, trace, f"its backward pass is not compiled: {error}")
    return with_switch(compile_forward(), counts, compile_replay)


def _around_segments(trace: Trace, split: Split, backend: Backend) -> CompiledProgram:
    """Replays what is left to autograd, and calls the segments that lie between."""
    return dataclasses.replace(
        backend.compile_trace(dataclasses.replace(trace, graph=split.graph), trace, ""),
        left_to_torch=split.left_to_torch,
        segments=split.programs,
        backward=[program for segment in split.programs for program in segment.backward],
        failures=split.failures,
    )


def _differentiable_loop(node: Node, needs_grad: tuple[bool, ...]) -> Any:
    return node.op.compiled(needs_grad) if type(node.op) is ScanRunner else None


def _compiled_loop(node: Node) -> CompiledLoop | None:
    if type(node.op) is ScanRunner and not node.tracked:
        return node.op.compiled(())
    return node.op if type(node.op) is CompiledLoop else None
