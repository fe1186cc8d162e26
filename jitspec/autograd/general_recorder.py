"""Records a general graph: autograd sees symbolic sizes, and the operators run at their hints.

Autograd's nodes save `SymInt`s, and its derivative formulas compute with them. So a backward pass comes out
with sizes among its operands, and the shape rules give its results.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from ..core import ir, ops, shapes, sizes
from ..core.ir import Node, Unsupported, Value, need
from ..core.ops import FloatOperand
from ..host import torch_private
from ..trace.graph.dispatch import tensors_in
from ..trace.sizes import table
from ..trace.sizes.matmul import symbolic_matmul
from ..trace.sizes.shadows import FloatNode, NeedsInt, float_operand, plain_shadow, size_of
from .recorder import Recorder

_AT_HINTS = "_jitspec_at_hints"  # the attribute of a shadow that holds its real tensor
ANY_FLOAT = 1.0  # stands for one that varies, which has no say in a shape


@contextlib.contextmanager
def on_sizes(name: str) -> Iterator[None]:
    """Says so if torch's C++ cannot take the symbolic numbers that it gets in here."""
    try:
        yield
    except (NeedsInt, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("symbolic|SymFloat", str(error)):
            raise
        raise Unsupported(f"torch's {name} needs fixed sizes and floats") from error


def symbolic_float(value: Value) -> Any:
    """What torch takes for a float that varies."""
    return torch.SymFloat(FloatNode(value))


def _convert(operand: Any, change: Any) -> Any:
    if type(operand) in (tuple, list):
        return type(operand)([_convert(item, change) for item in operand])
    if type(operand) is dict:
        return {key: _convert(item, change) for key, item in operand.items()}
    return change(operand)


def _at_hint(operand: Any) -> Any:
    if isinstance(operand, torch.Tensor):
        return getattr(operand, _AT_HINTS, operand)
    return ANY_FLOAT if type(operand) is torch.SymFloat else sizes.hint(size_of(operand))


class GeneralRecorder(Recorder):
    """Its values have general specs. A tensor with sizes is a shadow, except while an operator runs.

    It has to be used inside `sizes.Conditions`.
    """

    @contextlib.contextmanager
    def installed(self, grad: bool) -> Iterator[None]:
        with super().installed(grad), symbolic_matmul():
            yield

    def stand_in(self, value: Value) -> Any:
        return self._shadowed(super().stand_in(value)) if value.spec else value

    def _shadowed(self, tensor: Any) -> Any:
        """What autograd gets for a real tensor."""
        if not isinstance(tensor, torch.Tensor):
            return tensor
        value = self.value(tensor)
        if not sizes.is_symbolic((value.tensor.shape, value.tensor.strides, value.offset)):
            return tensor
        shadow = plain_shadow(value.tensor, value.offset or 0)
        setattr(shadow, _AT_HINTS, tensor)
        self.bind(shadow, value)
        return shadow

    def data_of(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        data = tensor.data  # which the dispatcher takes for `detach`
        self.nodes.pop()
        self.bind(data, value)
        self.bind(_at_hint(data), value)
        return data

    def _intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch_private.signature(op).is_composite:
            return super()._intercept(op, args, kwargs)
        if op is torch.ops.aten.size.default:  # C++ asks for plain ints
            shape = self.value(args[0]).tensor.shape
            if sizes.is_symbolic(shape):
                raise NeedsInt
            return shape
        position = len(self.nodes)
        result = super()._intercept(op, *_convert((args, kwargs), _at_hint))
        if self.errors:
            raise self.errors[0]
        if len(self.nodes) > position and self.nodes[position].op is op:
            node = self.nodes[position]
            following = self.nodes[position:]
            del self.nodes[position:]  # its floats are computed first
            node.args, node.kwargs = _convert((args, kwargs), self._general_operand)
            self.nodes += following
            if any(value.is_float for value in node.inputs):
                floats = ops.of(op).floats
                need(floats, f"{node.name} takes a float that varies")
                node.may_fail |= floats is FloatOperand.MUST_FIT
            self._derive(node)
        given = {id(_at_hint(tensor)): tensor for tensor in tensors_in((args, tuple(kwargs.values())))}
        return _convert(result, lambda item: given[id(item)] if id(item) in given else self._shadowed(item))

    def _general_operand(self, operand: Any) -> Any:
        if type(operand) is torch.SymFloat:
            return float_operand(operand.node.operand, self.emit)
        return self.value(operand) if isinstance(operand, torch.Tensor) else size_of(operand)

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.index_put.default and op not in self.answers:
            return torch.clone(args[0])  # a mask of zeros would select too few elements
        return _convert(super()._run(op, args, kwargs), _at_hint)

    def is_reshaped(self, tensor: torch.Tensor) -> bool:
        spec = self.value(tensor).tensor
        return (tuple(tensor.shape), tensor.stride()) != sizes.hints((spec.shape, spec.strides))

    def _derive(self, node: Node) -> None:
        """Give general specs and offsets to a node's results, which have those of the real tensors."""
        known = self.known
        if known is not None and known.op is node.op:
            self.known = None
            for value, original in zip(node.outputs, known.outputs, strict=True):
                value.spec, value.offset = original.spec, original.offset
            node.may_fail, node.unsure = known.may_fail, known.unsure
        elif sizes.is_symbolic([node.args, node.kwargs, *(v.spec for v in node.inputs)]):
            self._apply_rule(node)

    def _apply_rule(self, node: Node) -> None:
        def from_data(_: int) -> int:
            raise shapes.NoRule

        results = list(table.flat_results(node))
        args, kwargs = ir.substitute((node.args, node.kwargs), lambda value: value.spec or ANY_FLOAT)
        recorded = [None if value is None else sizes.hints(value.spec) for value in results]
        try:
            layouts = shapes.infer(node.op, args, kwargs, recorded, from_data)
        except shapes.NoRule:
            raise Unsupported(f"no shape rule covers {node.name} at sizes that vary") from None
        for value, layout in zip(results, layouts, strict=True):
            if value is None or layout is None or value in node.inputs:
                continue
            value.spec = value.tensor._replace(shape=tuple(layout.shape), strides=tuple(layout.strides))
            if value.base is not value:
                source = node.inputs[0]
                start = value.in_own_elements(source.offset, source)
                offset = layout.shift + (0 if layout.from_storage else start or 0)
                is_placed = source.base is value.base and sizes.hint(offset) == sizes.hints(value.offset)
                need(is_placed and start is not None, f"no shape rule says where {node.name} looks")
                value.offset = offset
        node.unsure = False
