"""Turns what a recording saw into a trace, once the call has returned."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from ..core import constants, guards, ir, spec, tensor_spec
from ..core.guards import IS
from ..core.ir import Assumptions, Graph, Mode, Trace, Value
from ..host import cpython, torch_private
from ..runtime import write_back
from . import declining, shared_memory
from .epilogue import Epilogue
from .gradients import dropping, engine, history
from .graph import detaching, padding
from .graph.operators import Operators
from .output import snapshots, text
from .python import random_rules
from .python.stateful_builtins import StatefulBuiltins
from .refusal import Refusal, refusal_for
from .sizes import rewrite
from .state import State, class_writes, identities, races
from .tensors import ambient


def build_trace(state: State, stateful: StatefulBuiltins, result: Any, arguments: spec.ArgumentSpec) -> Trace:
    operators = state.operators
    if state.unless_backward is not None:
        raise refusal_for(state.unless_backward)
    if any(stateful.context_depth.values()):
        raise Refusal("it leaves a context variable changed", "Reset it before returning.")
    if stateful.waiting:
        raise Refusal("it leaves a generator waiting inside a try or with block", "Exhaust or close it.")
    class_writes.check_restored(state)
    races.check_everything(state)
    for code in state.codes.values():
        state.scalars.pin_all(code.co_consts)
    if state.sizes.is_active:
        state.sizes.catch_up()
    epilogue = Epilogue(state)
    _add_effects(epilogue, state, stateful)
    returned = epilogue.operand(result)
    text.move_out(state, epilogue.nodes, returned)
    snapshots.drop_large_copies(state, epilogue.nodes)
    stateful.settings.guard()
    _check_copied_lists(operators, epilogue)
    used = ir.values_in((returned, *(node.args for node in epilogue.nodes)))
    if operators.tangents is not None:
        operators.tangents.note_storages(operators, used)
    _guard_tensors(state)
    returned = history.settle(state, epilogue, returned)
    engine.unroll_layers(operators.nodes)
    state.varying_arrays.settle()
    sources = {value: path for path, value in state.sources.items()}
    shared_memory.settle(state)
    graph = _build_graph(state, sources, used)
    trace = Trace(assumptions_of(state, arguments), sources, graph, epilogue.nodes, returned)
    trace.dropped = dropping.dropped(state, graph)
    return rewrite.generalise(trace, state.sizes) if state.sizes.variables else trace


def _add_effects(epilogue: Epilogue, state: State, stateful: StatefulBuiltins) -> None:
    """What a hit does to the world once its graph has run."""
    for value in detaching.settle(state.operators):
        epilogue.emit(torch_private.TensorBase.detach_, value)
    warned = 0
    for count in itertools.chain(stateful.effects.repeat(epilogue), [len(stateful.warnings)]):
        for message, category, site in stateful.warnings[warned:count]:
            namespace = state.source(state.hold_dict(site.namespace, "").path)
            epilogue.emit(write_back.warn, message, category, site.file, site.line, namespace)
        warned = count
    if state.operators.changed_filters:
        epilogue.emit(cpython.filters_mutated)
    for record in list(state.written.values()):
        epilogue.write_back(record)


def _build_graph(state: State, sources: Iterable[Value], used: Iterable[Value]) -> Graph:
    """`used` has the values that the epilogue and the result need."""
    operators = state.operators
    made = {value for node in operators.nodes for value in node.outputs}
    outputs = [value for value in dict.fromkeys(used) if value in made]
    operators.nodes = operators.dense_twins.drop_unused(operators.nodes, outputs)
    operators.verbatim |= padding.makes_nested(operators.nodes)
    # What only the epilogue needs stays out, or an autograd node would keep it alive.
    read = {value for node in operators.nodes for value in node.inputs}
    inputs = [value for value in sources if value.spec is not None or value in read]
    graph = Graph(
        inputs, operators.nodes, outputs, Mode.current(), operators.verbatim, torch_private.any_autocast()
    )
    ambient.apply_settings(graph)
    operators.note_overlaps(graph)
    declining.settle(state)
    random_rules.add_drafts(state)
    operators.check_writes(graph)
    operators.check_run_once(graph)
    detaching.mark(operators, graph)
    history.mark_flags(graph)
    if operators.tangents is not None:
        operators.tangents.check(operators, graph)
    return graph


def assumptions_of(state: State, arguments: spec.ArgumentSpec) -> Assumptions:
    """All that the call has relied on so far."""
    distinct = identities.distinct_paths(state, arguments)
    log = state.log
    if asked_at := state.questions.places(state.sources):
        for guard in log.guards:
            guard.place = asked_at.get(guard.path, guard.place)
    return Assumptions(arguments, list(log.guards), list(log.classes.values()), distinct, state.grad_on_entry)


def _check_copied_lists(operators: Operators, epilogue: Epilogue) -> None:
    """An `autograd.Function` gets a copy of a list that the call made, so nobody else may use the list."""
    lists = [original for original, _ in operators.copied_lists]
    is_changed = any(list(map(id, now)) != list(map(id, then)) for now, then in operators.copied_lists)
    if is_changed or any(map(epilogue.builds, lists)):
        raise Refusal("it shares a list that it made with an autograd.Function", "Pass a tuple.")


def _guard_tensors(state: State) -> None:
    """Guard what a tensor's spec leaves out, where the call depends on it."""
    operators = state.operators
    # Under `no_grad` a spec leaves out `requires_grad`, but the call may read it or turn grad mode on.
    needs_flags = not torch.is_grad_enabled() and (
        state.questions.reads_requires_grad or any(node.mode.grad for node in operators.nodes)
    )
    records = {operators.value(r.obj): r for r in state.known.values() if tensor_spec.is_tensor(r.obj)}
    if needs_flags:
        for value, record in records.items():
            path = record.path.field(torch_private.TensorBase, "requires_grad")
            state.guard(path, IS, operators.required_grad[value])
    _note_restrictions(operators, {value: record.obj for value, record in records.items()})
    for (value, question), answer in operators.facts.items():
        path = records[value].path.then(question, label=f"{{}}.{question.__name__}()")
        state.guard(path, IS if constants.is_singleton(answer) else guards.EQUALS, answer)


def _note_restrictions(operators: Operators, inputs: dict[Value, torch.Tensor]) -> None:
    """Whether torch lets a tensor be written or saved depends on how it was made."""
    # An input that is detached for real is known to be no view, and no longer needs a gradient.
    detached: set[Value] = set()
    is_tracked = any(node.tracked for node in operators.nodes)
    for node in operators.nodes:
        for base in [value.base for value in node.inputs if value.base in inputs]:
            if node.tracked and not operators.required_grad[base]:  # autograd cannot save an inference tensor
                operators.facts[base, torch_private.TensorBase.is_inference] = inputs[base].is_inference()
        if node.op is torch.ops.aten.detach_.default:
            detached.add(node.args[0])
        for base in [value.base for value in node.writes if value.base in inputs]:
            questions = [torch_private.TensorBase.is_inference]
            # Batch norm's statistics never get history. Even a write that autograd does not record makes
            # some views unfit for later use.
            gets_history = node.tracked and (inputs[base].requires_grad or bool(operators.detaches))
            may_be_unfit = is_tracked and operators.required_grad[base] and base not in operators.plain_leaves
            if base not in detached and (gets_history or may_be_unfit):
                questions.append(torch_private.write_hazard)
            for question in questions:
                operators.facts.setdefault((base, question), question(inputs[base]))
