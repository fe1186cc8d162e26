"""Turns what a recording saw into a trace, once the call has returned."""

from __future__ import annotations

from typing import Any

import torch

from .. import _cpython, _torch, effects, ir, spec
from ..guards import IS
from ..ir import Graph, Mode, Trace
from . import ambient
from .epilogue import Epilogue
from .refusal import Refusal
from .special import Special
from .state import State


def build_trace(state: State, special: Special, result: Any, arguments: spec.ArgumentSpec) -> Trace:
    operators = state.operators
    if any(special.context_depth.values()):
        raise Refusal("it leaves a context variable changed", "Reset it before returning.")
    state.verify()
    for code in state.codes.values():
        state.scalars.pin_all(code.co_consts)
    epilogue = Epilogue(state)
    for *warning, namespace in special.warnings:
        state.hold(namespace, "")
        epilogue.emit(effects.warn, *warning, state.source(state.known[id(namespace)].path))
    if special.changed_filters:
        epilogue.emit(_cpython.filters_mutated)
    for record in list(state.written.values()):
        epilogue.write_back(record)
    returned = epilogue.operand(result)
    ambient.guard_settings(state, special)
    _guard_tensors(state)
    sources = {value: path for path, value in state.sources.items()}
    used = ir.values_in((returned, *(node.args for node in epilogue.nodes)))
    made = {value for node in operators.nodes for value in node.outputs}
    outputs = [value for value in dict.fromkeys(used) if value in made]
    # What only the epilogue needs stays out, or an autograd node would keep it alive.
    read = {value for node in operators.nodes for value in node.inputs}
    inputs = [value for value in sources if value.spec is not None or value in read]
    graph = Graph(inputs, operators.nodes, outputs, Mode.current(), operators.verbatim, _torch.any_autocast())
    operators.check_writes(graph)
    return Trace(state.assumptions(arguments), sources, graph, epilogue.nodes, returned)


def _guard_tensors(state: State) -> None:
    """Guard what a tensor's spec leaves out, where the call depends on it."""
    operators = state.operators
    enables_grad = not torch.is_grad_enabled() and any(node.mode.grad for node in operators.nodes)
    for record in list(state.known.values()):
        if spec.is_tensor(record.obj):
            if (state.reads_requires_grad or enables_grad) and not torch.is_grad_enabled():
                path = record.path.field(_torch.TensorBase, "requires_grad")
                state.guard(path, IS, record.obj.requires_grad)
            if operators.value(record.obj) in operators.written_inputs:
                path = record.path.then(_torch.TensorBase.is_inference, label="{}.is_inference()")
                state.guard(path, IS, record.obj.is_inference())
