"""Takes a trace to native code, with a native backward pass where autograd records it."""

from __future__ import annotations

import logging

from . import _signals, training
from .backends import native
from .ir import Trace

_logger = logging.getLogger("jitspec")


def compile_trace(trace: Trace) -> native.Program:
    if not trace.graph.tracked:
        return native.compile_trace(trace)
    try:
        forward, backward = training.differentiable(trace)
    except Exception as error:  # autograd then goes through the replayed operators
        _signals.pass_on(error)
        _logger.info("a backward pass is left to autograd", exc_info=error)
        return native.compile_trace(trace, f"its backward pass is not compiled: {error}")
    program = native.compile_trace(forward, original=trace)
    program.backward = backward
    return program
