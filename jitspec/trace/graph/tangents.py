"""What forward-mode autograd dispatches besides ordinary operators.

A missing tangent is a *zero tensor*, which has no memory. Arithmetic on one takes a short cut above the
recorder: it finds the shape of its result on the meta device, and then makes another zero tensor or copies
its other operand. The graph gets ordinary zeros, and the copy.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ...core import tensor_spec
from ...core.ir import Graph, Node, Value
from ...core.tensor_spec import TensorSpec
from ...host import torch_func, torch_private
from ..refusal import Refusal
from .dispatch import tensors_in

if TYPE_CHECKING:
    from .operators import Operators

aten = torch.ops.aten

_SHORT_CUT_STEPS = (aten._to_copy.default, aten.mul.Tensor)  # which follow an `expand`, below autograd

_KEEP_ZERO = (aten.mul.Scalar, aten.dot.default, aten.vdot.default)  # whose short cuts lie below the recorder


class Tangents:
    """Exists from the time that a call enters forward mode, or a transform that takes gradients."""

    def __init__(self) -> None:
        self._zeros: list[Value] = []  # the zero tensors that have history
        self._operands: list[Value] = []  # those with history, of the short cut that is running
        self._unseen: dict[Node, list[Value]] = {}  # what a node's results have history from, but do not read
        self._compared: set[Value] = set()  # the bases of primals and tangents, where either is an input
        self._copies: set[Value] = set()  # the bases of the tangents that were copied to fit their primals

    def record(self, operators: Operators, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self._meet_zero_tensors(operators, args)
        results = list(tensors_in(result))
        if results and all(tensor.is_meta for tensor in results):
            self._operands += _with_history(operators, args)
        elif op is aten._has_same_storage_numel.default:
            bases = {operators.value(tensor).base for tensor in args}
            if not bases.isdisjoint(operators.inputs):
                self._compared |= bases
        elif op is aten._new_zeros_with_same_feature_meta.default:
            # Memory for a copy of a tangent, which lies in its storage as the primal does.
            count = torch_func.storage_bytes(result) // result.element_size()
            self._copies.add(_record_zeros(operators, result, count, result.storage_offset()).base)
        elif op in _KEEP_ZERO and torch_func.is_zero_tensor(result):
            self._stand_for_zero(operators, result, _with_history(operators, args))
        elif op is not aten.is_same_size.default:  # whose answer follows from the specs
            self._record_node(operators, op, args, kwargs, result)

    def _record_node(self, operators: Operators, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        start, is_zero = len(operators.nodes), op is aten._efficientzerotensor.default
        operators.record_as_is(aten.zeros.default if is_zero else op, args, kwargs, result)
        if len(operators.nodes) == start:
            return
        node = operators.nodes[start]
        if op in _SHORT_CUT_STEPS and node.mode.grad:
            self._carry_history(operators.nodes[start - 1], node)
        if self._operands:  # this node makes the result of a short cut
            self._unseen[node], self._operands = self._operands, []
            if is_zero:
                self._zeros += node.outputs
        elif op is aten.zeros.default and not args[0] and self._zeros:
            # An operator with no short cut gets `zeros(())`, expanded, in place of a zero tensor.
            self._unseen[node] = list(self._zeros)

    def _carry_history(self, previous: Node, step: Node) -> None:
        """A short cut's steps run below autograd, so their operands do not show that they need gradients."""
        if previous.results is not step.args[0]:
            return
        if previous.tracked and previous.op in (aten.expand.default, *_SHORT_CUT_STEPS):
            dtype = step.results.tensor.dtype
            step.tracked |= dtype.is_floating_point or dtype.is_complex
        if previous in self._unseen:
            self._unseen[step] = [previous.results]

    def _meet_zero_tensors(self, operators: Operators, args: Any) -> None:
        """Their `view` and `as_strided` are served above the recorder."""
        for tensor in tensors_in(args):
            if not tensor.is_meta and torch_func.is_zero_tensor(tensor) and operators.lookup(tensor) is None:
                self._stand_for_zero(operators, tensor, list(self._zeros) if tensor.requires_grad else [])

    def _stand_for_zero(self, operators: Operators, tensor: torch.Tensor, sources: list[Value]) -> None:
        value = _record_zeros(operators, tensor, tensor_spec.extent(tensor.shape, tensor.stride()), 0)
        if sources:
            self._unseen[operators.nodes[-1]] = sources
            self._zeros.append(value)

    def check(self, operators: Operators, graph: Graph) -> None:
        """Refuse a graph whose results would differ from eager's in more than their values."""
        tensors = operators.tensors()
        if any(value in tensors and torch_func.is_zero_tensor(tensors[value]) for value in graph.outputs):
            raise Refusal(
                "it returns or stores a derivative that torch holds as an immutable zero",
                "Leave that result out.",
            )
        if not any(node.mode.grad for node in self._unseen):  # as when a backward pass has spent it all
            return
        roots = [value.base for value in graph.outputs if value in tensors and tensors[value].requires_grad]
        if _sources(graph, roots, self._unseen) != _sources(graph, roots, {}):
            raise Refusal(
                "it returns a tangent that has history only through a zero tangent",
                "Detach it, or call the function under torch.no_grad().",
            )

    def note_storages(self, operators: Operators, used: list[Value]) -> None:
        """Whether a tangent is copied depends on storages. That shows only if one is written or gets out."""
        written = {value.base for node in operators.nodes for value in node.writes}
        shown = {value.base for value in used}
        if self._compared.isdisjoint(written | shown) and self._copies.isdisjoint(shown):
            return
        tensors = operators.tensors()
        for value in self._compared.intersection(operators.inputs):
            for question in (torch_private.TensorBase.storage_offset, torch_func.storage_bytes):
                operators.facts[value, question] = question(tensors[value])


def _with_history(operators: Operators, args: Any) -> list[Value]:
    tensors = [tensor for tensor in tensors_in(args) if tensor.requires_grad and not tensor.is_meta]
    return list(map(operators.value, tensors)) if torch.is_grad_enabled() else []


def _record_zeros(operators: Operators, tensor: torch.Tensor, count: int, offset: int) -> Value:
    """Make the tensor a view of `count` new zeros."""
    memory = Value(TensorSpec(torch.Tensor, (count,), (1,), tensor.dtype, tensor.device))
    operators.emit(aten.zeros.default, [count], result=memory)
    operators.nodes[-1].kwargs = {"dtype": tensor.dtype, "device": tensor.device}
    value = operators.results(tensor, [])
    value.view_of(memory, offset)
    layout = list(tensor.shape), list(tensor.stride()), offset
    return operators.emit(aten.as_strided.default, memory, *layout, result=value)


def _sources(graph: Graph, roots: list[Value], unseen: dict[Node, list[Value]]) -> list[set[Value]]:
    """For each root, the inputs and the other roots that its history leads to."""
    ends = set(roots)
    found = {value: {value} for value in graph.inputs if value.spec and value.spec.requires_grad}
    for node in graph.nodes:
        operands = [*(node.inputs if node.tracked else ()), *unseen.get(node, ())]
        behind = {source for value in operands for source in found.get(value.base, ())}
        for value in (*node.outputs, *node.writes) if behind else ():
            found.setdefault(value.base, ends & {value.base}).update(behind)
    return [found.get(root, set()) for root in roots]
