"""Takes a trace to a back end, with a compiled backward pass where autograd records it."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from .. import backends
from ..backends import Backend, CompiledProgram, replay
from ..backends.loop import CompiledLoop
from ..core.ir import Node, Trace, expect_no_sibling, expect_other_storage
from ..host import signals
from .loops import ScanRunner, with_loops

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

    try:
        forward, backward = _both_passes(trace, backend, backend_name)
    except Exception as error:  # autograd then goes through the replayed operators
        signals.pass_on(error)
        _logger.info("a backward pass is left to autograd", exc_info=error)
        can_split = isinstance(error, autograd.Obstacle) and not trace.graph.verbatim
        if can_split and (program := _in_segments(trace, error, backend, backend_name)):
            return program
        return backend.compile_trace(trace, trace, f"its backward pass is not compiled: {error}")
    return _compile_forward(forward, backward, trace, backend)


def _both_passes(trace: Trace, backend: Backend, backend_name: str) -> tuple[Trace, list[CompiledProgram]]:
    from .. import autograd

    graph = with_loops(autograd.open_composites(trace.graph), backend_name)
    return autograd.differentiable(dataclasses.replace(trace, graph=graph), backend, _differentiable_loop)


def _in_segments(trace: Trace, obstacle: Any, backend: Backend, backend_name: str) -> CompiledProgram | None:
    """Replay the obstacles, and call compiled code for what lies between. None if there is too little."""
    from .. import autograd

    def compile_segment(segment: Trace) -> CompiledProgram:
        return _compile_forward(*_both_passes(segment, backend, backend_name), segment, backend)

    failures: dict[str, None] = {}
    split = autograd.split(trace.graph, obstacle, compile_segment, failures)
    if not split.programs:
        return None
    program = backend.compile_trace(dataclasses.replace(trace, graph=split.graph), trace, "")
    program.left_to_torch, program.segments, program.failures = split.left_to_torch, split.programs, failures
    program.backward = [each for segment in split.programs for each in segment.backward]
    return program


def _compile_forward(
    forward: Trace, backward: list[CompiledProgram], original: Trace, backend: Backend
) -> CompiledProgram:
    program = backend.compile_trace(forward, original, "")
    program.backward = backward
    return program


def _differentiable_loop(node: Node, needs_grad: tuple[bool, ...]) -> Any:
    return node.op.compiled(needs_grad) if type(node.op) is ScanRunner else None


def _compiled_loop(node: Node) -> CompiledLoop | None:
    if type(node.op) is ScanRunner and not node.tracked:
        return node.op.compiled(())
    return node.op if type(node.op) is CompiledLoop else None
