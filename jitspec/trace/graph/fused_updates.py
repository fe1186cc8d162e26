"""The `_fused_` operators of torch.optim, written out as ordinary nodes.

The call itself runs torch's kernel. The nodes follow its arithmetic: factors are computed in float64, and no
version counter changes. The native back end fuses them again, together with the clipping before them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ...core import ir, tensor_spec
from ...core.ir import Node, Value
from ...host import torch_private
from .operators import Operators

aten = torch.ops.aten

Number = Any  # a float, or the value of one that varies
# The kernels for half precision keep more digits between their steps than separate operators would.
_DTYPES = (torch.float32, torch.float64)
_STEPS = "state_steps"


def can_open(node: Node) -> bool:
    if not torch_private.is_aten(node.op) or torch_private.name_of(node.op) not in _UPDATES:
        return False
    named = torch_private.bind(node.op, node.args, node.kwargs)
    if node.tracked or named["grad_scale"] is not None or named["found_inf"] is not None:
        return False
    if named.get("amsgrad"):  # whether torch's maximum keeps a NaN depends on where it is in the tensor
        return False
    if any(value.tensor.trait or value.tensor.device.type != "cpu" for value in node.inputs):
        return False
    numbers = [*named.get(_STEPS, ()), *ir.values_in(named["lr"])]
    if not all(value.tensor.dtype in _DTYPES and math.prod(value.tensor.shape) == 1 for value in numbers):
        return False
    return all(_are_alike([value for name, value in row.items() if name != _STEPS]) for row in _rows(named))


def _rows(named: dict[str, Any]) -> list[dict[str, Value]]:
    """The tensors of each parameter, by the names of their lists."""
    lists = {name: values for name, values in named.items() if type(values) in (list, tuple) and values}
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _layout(value: Value) -> tuple[Any, ...]:
    spec = value.tensor
    strides = tuple(stride for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1)
    return spec.dtype, spec.shape, strides


def _are_alike(values: list[Value]) -> bool:
    """The kernels go through memory in order, whatever the strides say."""
    first = values[0].tensor
    layouts = {_layout(value) for value in values}
    is_dense = tensor_spec.extent(first.shape, first.strides) == math.prod(first.shape)
    are_apart = len({value.base for value in values}) == len(values)
    return len(layouts) == 1 and first.dtype in _DTYPES and is_dense and are_apart


def open_last(operators: Operators, varying: dict[str, Value]) -> None:
    """Replace the latest node. `varying` has the values of those of its floats that vary, by name."""
    node = operators.nodes.pop()
    named = torch_private.bind(node.op, node.args, node.kwargs)
    nodes, options = _Nodes(operators), named | varying
    if type(named["lr"]) is Value:
        # Kernels take a number from a tensor that they have computed, but call torch for an input's.
        options["lr"] = nodes.item(nodes.compute(aten.clone.default, named["lr"]))
    for name in ("weight_decay", "momentum"):
        if name in options and not nodes.is_nonzero(options[name], named[name]):
            options[name] = None
    update = _UPDATES[torch_private.name_of(node.op)]
    for row in _rows(named):
        update(nodes, {name: nodes.data(value) for name, value in row.items()}, options)


class _Nodes:
    """Adds nodes without running them."""

    def __init__(self, operators: Operators) -> None:
        self._operators = operators

    def data(self, tensor: Value) -> Value:
        value = self._like(tensor)
        value.view_of(tensor, 0)
        value.versioned = False
        return self._operators.emit(ir.data_of, tensor, result=value)

    def _like(self, tensor: Value) -> Value:
        return Value(tensor.tensor._replace(type=torch.Tensor, requires_grad=False))

    def compute(self, op: torch_private.Operator, first: Value, *args: Any, **kwargs: Any) -> Value:
        """A pointwise operator on tensors that are alike. In place, it returns its first."""
        if torch_private.signature(op).written:
            self._operators.emit(op, first, *args, writes=(first,))
        else:
            first = self._operators.emit(op, first, *args, result=self._like(first))
        self._operators.nodes[-1].kwargs = kwargs
        return first

    def item(self, tensor: Value) -> Value:
        return self._operators.emit(aten._local_scalar_dense.default, tensor, result=Value(is_float=True))

    def number(self, function: Callable[..., float], *args: Number) -> Number:
        if not ir.values_in(args):
            return function(*args)
        may_fail = function not in (operator.add, operator.sub, operator.mul, operator.neg)
        return self._operators.emit(function, *args, result=Value(is_float=True), may_fail=may_fail)

    def is_nonzero(self, number: Number, now: float) -> bool:
        if type(number) is Value:
            answer = self._operators.emit(operator.ne, number, 0, result=Value())
            self._operators.emit(ir.expect, answer, now != 0, may_fail=True)
        return now != 0


def _gradient(nodes: _Nodes, row: dict[str, Value], options: dict[str, Any], decay: Number) -> Value:
    grad = nodes.compute(aten.neg.default, row["grads"]) if options["maximize"] else row["grads"]
    return grad if decay is None else nodes.compute(aten.add.Tensor, grad, row["self"], alpha=decay)


def _sgd(nodes: _Nodes, row: dict[str, Value], options: dict[str, Any]) -> None:
    compute, number, momentum = nodes.compute, nodes.number, options["momentum"]
    grad = _gradient(nodes, row, options, options["weight_decay"])
    if momentum is not None:
        velocity = row["momentum_buffer_list"]
        if options["is_first_step"]:
            compute(aten.copy_.default, velocity, grad)
        else:
            compute(aten.mul_.Tensor, velocity, momentum)
            compute(aten.add_.Tensor, velocity, grad, alpha=number(operator.sub, 1, options["dampening"]))
        grad = compute(aten.add.Tensor, grad, velocity, alpha=momentum) if options["nesterov"] else velocity
    compute(aten.add_.Tensor, row["self"], grad, alpha=number(operator.neg, options["lr"]))


def _adagrad(nodes: _Nodes, row: dict[str, Value], options: dict[str, Any]) -> None:
    compute, number = nodes.compute, nodes.number
    decay = number(operator.mul, number(operator.sub, nodes.item(row[_STEPS]), 1), options["lr_decay"])
    rate = number(operator.truediv, options["lr"], number(operator.add, 1, decay))
    grad = _gradient(nodes, row, options, options["weight_decay"])
    total = compute(aten.addcmul_.default, row["state_sums"], grad, grad)
    spread = compute(aten.add.Tensor, compute(aten.sqrt.default, total), options["eps"])
    compute(aten.addcdiv_.default, row["self"], grad, spread, value=number(operator.neg, rate))


def _adam(nodes: _Nodes, row: dict[str, Value], options: dict[str, Any]) -> None:
    compute, number, beta1, beta2 = nodes.compute, nodes.number, options["beta1"], options["beta2"]
    step = nodes.item(row[_STEPS])
    correction1 = number(operator.sub, 1, number(math.pow, beta1, step))
    correction2 = number(operator.sub, 1, number(math.pow, beta2, step))
    rate = number(operator.truediv, options["lr"], correction1)
    grad = _gradient(nodes, row, options, options["weight_decay"])
    mean = compute(aten.lerp_.Scalar, row["exp_avgs"], grad, number(operator.sub, 1, beta1))
    squares = compute(aten.mul_.Tensor, row["exp_avg_sqs"], beta2)
    compute(aten.addcmul_.default, squares, grad, grad, value=number(operator.sub, 1, beta2))
    spread = compute(aten.div.Tensor, compute(aten.sqrt.default, squares), number(math.sqrt, correction2))
    spread = compute(aten.add.Tensor, spread, options["eps"])
    compute(aten.addcdiv_.default, row["self"], mean, spread, value=number(operator.neg, rate))


def _adamw(nodes: _Nodes, row: dict[str, Value], options: dict[str, Any]) -> None:
    if options["weight_decay"] is not None:
        decay = nodes.number(operator.mul, options["lr"], options["weight_decay"])
        nodes.compute(aten.mul_.Tensor, row["self"], nodes.number(operator.sub, 1, decay))
    _adam(nodes, row, options | {"weight_decay": None})


_UPDATES = {"_fused_sgd_": _sgd, "_fused_adagrad_": _adagrad, "_fused_adam_": _adam, "_fused_adamw_": _adamw}
NAMES = frozenset(_UPDATES)
