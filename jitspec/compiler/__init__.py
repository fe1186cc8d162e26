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
    loops = {node: loop for node, _ in program.left_to_torch if (loop := _compiled_loop(node))}
    program.loops = [loop.program for loop in loops.values()]
    checks = expect_no_sibling, expect_other_storage
    not_torch = {*loops, *(node for node, _ in program.left_to_torch if node.op in checks)}
    program.left_to_torch = [(node, why) for node, why in program.left_to_torch if node not in not_torch]
    return program


def _with_backward(trace: Trace, backend: Backend, backend_name: str) -> CompiledProgram:
    from .. import autograd  # on first use, to keep `import jitspec` quick

    try:
        graph = with_loops(autograd.open_composites(trace.graph), backend_name)
        rewritten = dataclasses.replace(trace, graph=graph)
        forward, backward = autograd.differentiable(rewritten, backend, _differentiable_loop)
    except Exception as error:  # autograd then goes through the replayed operators
        signals.pass_on(error)
        _logger.info("a backward pass is left to autograd", exc_info=error)
        return backend.compile_trace(trace, trace, f"its backward pass is not compiled: {error}")
    program = backend.compile_trace(forward, trace, "")
    program.backward = backward
    return program


def _differentiable_loop(node: Node, needs_grad: tuple[bool, ...]) -> Any:
    return node.op.compiled(needs_grad) if type(node.op) is ScanRunner else None


def _compiled_loop(node: Node) -> CompiledLoop | None:
    if type(node.op) is ScanRunner and not node.tracked:
        return node.op.compiled(())
    return node.op if type(node.op) is CompiledLoop else None
