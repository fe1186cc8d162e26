"""`Tensor.detach_`, which autograd serves before the dispatcher sees it.

The graph gets a plain `detach`, whose result stands for the tensor from then on. A tensor from outside
is detached for real after the graph has run, so an abandoned hit has nothing to undo.
"""

from __future__ import annotations

import torch

from ...core.ir import Graph, Node, Value
from ...host import torch_private
from ..refusal import Refusal
from .operators import Operators

aten = torch.ops.aten


def record(operators: Operators, tensor: torch.Tensor) -> None:
    if torch.is_inference_mode_enabled():  # where it does nothing
        return
    old = operators.value(tensor)
    if old in operators.inputs:
        operators.facts[old, torch_private.is_view] = False  # a view would raise
    elif tensor.is_inference() and old.base in operators.inputs:
        operators.facts[old.base, torch_private.TensorBase.is_inference] = True  # or this one would be a view
    new = Value(old.tensor._replace(type=torch.Tensor, requires_grad=False))
    new.view_of(old, 0)
    operators.bind(tensor, operators.emit(aten.detach.default, old, result=new))
    operators.detaches[operators.nodes[-1]] = torch_private.has_other_owner(tensor)


def reaches_outside(operators: Operators, nodes: list[Node]) -> bool:
    """Whether these nodes detach in place a tensor that they did not make."""
    made = {value for node in nodes for value in node.outputs}
    return any(node in operators.detaches and node.args[0] not in made for node in nodes)


def settle(operators: Operators) -> list[Value]:
    """Bind the inputs to their own values again. Returns those that the epilogue has to detach."""
    if not operators.detaches:
        return []
    nodes = operators.nodes
    stands_for = {value: value for value in operators.inputs}
    later: dict[Value, None] = {}
    for position, node in enumerate(nodes):
        if node in operators.detaches:
            outside = stands_for.get(node.args[0])
            if outside is not None:
                stands_for[node.results] = outside
            if _alias_would_differ(operators, position, outside is not None):
                node.op = aten.detach_.default
            elif outside is not None:
                later[outside] = None
    for value, tensor in operators.tensors().items():
        operators.bind(tensor, stands_for.get(value, value))
    return list(later)


def mark(operators: Operators, graph: Graph) -> None:
    """A graph that calls `detach_` itself runs as it is, unless a compiled backward pass can stand in."""
    real = [node for node in graph.nodes if node.op is aten.detach_.default]
    tensors = tuple(node.args[0] for node in real)
    uses = [value for node in graph.nodes for value in node.inputs if value in tensors]
    are_unused_inputs = len(uses) == len(tensors) and all(value in operators.inputs for value in tensors)
    if are_unused_inputs and not graph.verbatim:
        graph.detached = tensors
    graph.verbatim |= bool(real)


def _alias_would_differ(operators: Operators, position: int, is_input: bool) -> bool:
    """Whether a later step needs the tensor itself to be detached, and not an alias of it."""
    before, (node, *after) = operators.nodes[:position], operators.nodes[position:]
    (old,) = node.args
    writes = [other for other in after if any(value.base is old.base for value in other.writes)]
    uses = [other for other in before if old in other.inputs]
    gains_history = any(write.tracked for write in writes)
    has_views = any(value.base is old.base for use in uses for value in use.outputs)
    # The backward pass of an earlier use that saved it raises. An earlier view shares in the history
    # that a later write gives it.
    may_be_saved = any(
        use.tracked and (operators.detaches[node] or not isinstance(use.op, torch_private.Operator))
        for use in uses
    )
    differs = may_be_saved or (gains_history and has_views)
    if not is_input:
        return differs
    # The epilogue would run under inference mode, where `detach_` does nothing.
    differs |= gains_history or torch.is_inference_mode_enabled()
    if differs and uses and any(other.may_fail for other in after):
        raise Refusal(
            "it uses an input and then detaches it in place, before a step that can fail",
            "Use `h = h.detach()`.",
        )
    return differs
