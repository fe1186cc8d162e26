"""Lowers `.item()` of a kernel's result, and what Python then does with the number.

Kernels compute with doubles as CPython does, through the same C library, and abandon the hit where Python
would raise. Arithmetic on numbers that no kernel has computed stays a call of Python's own function, which
takes no time to compile and runs ahead of the kernels.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ....core import ir
from ....core.ir import Node, Value
from ....core.sizes import same
from ..ir.expressions import INF, Expr, constant, in_order, load, where
from ..ir.views import FloatBuffer, View
from .builder import Builder

# A longer formula is stored, so that each use does not repeat it. Adam's bias corrections are shorter.
MAX_FORMULA = 24
EXACT_INTS = range(-(1 << 53), (1 << 53) + 1)  # a double holds each of these

Require = Callable[[Expr], None]


def _is_finite(x: Expr) -> Expr:
    return abs(x) < INF


def _divide(require: Require, a: Expr, b: Expr) -> Expr:
    if b.op != "constant" or not b.detail:
        require(b.ne(0))
    return a / b


def _power(require: Require, base: Expr, exponent: Expr) -> Expr:
    """Python raises, or gives a complex number, exactly where finite operands have no finite result."""
    result = base.apply("libm", exponent, detail="pow")
    require(_is_finite(result) | ~(_is_finite(base) & _is_finite(exponent)))
    return result


def _math(name: str, require: Require, x: Expr) -> Expr:
    """The rule for errors is that of `math_1` in CPython's mathmodule.c."""
    result = x.apply("sqrt") if name == "sqrt" else x.apply("libm", detail=name)
    require((~result.is_nan() | x.is_nan()) & (abs(result).ne(INF) | ~_is_finite(x)))
    return result


_PLAIN: dict[Any, Callable[..., Expr]] = {
    **dict.fromkeys((operator.add, operator.iadd), operator.add),
    **dict.fromkeys((operator.sub, operator.isub), operator.sub),
    **dict.fromkeys((operator.mul, operator.imul), operator.mul),
    operator.neg: operator.neg,
    abs: abs,
    float: lambda x: x,
    min: lambda a, b: where(b < a, b, a),
    max: lambda a, b: where(b > a, b, a),
}
_CHECKED: dict[Any, Callable[..., Expr]] = {
    **dict.fromkeys((operator.truediv, operator.itruediv), _divide),
    **dict.fromkeys((operator.pow, math.pow), _power),
    **{getattr(math, n): functools.partial(_math, n) for n in "sqrt exp log log2 sin cos tanh".split()},
}
_TESTS: dict[Any, Callable[..., Expr]] = {
    **{test: test for test in (operator.lt, operator.le, operator.gt, operator.ge)},
    operator.eq: Expr.eq,
    operator.ne: Expr.ne,
    bool: lambda x: x.to(torch.bool),
    math.isfinite: _is_finite,
    math.isinf: lambda x: abs(x).eq(INF),
    math.isnan: Expr.is_nan,
}


class Scalars:
    """The Python numbers that kernels compute. `view` finds a tensor, or a float that is in memory."""

    def __init__(
        self, users: Mapping[Value, list[Node]], outputs: list[Value], view: Callable[[Value], View]
    ) -> None:
        self._users, self._outputs, self._view = users, set(outputs), view
        self._formulas: dict[Value, Expr] = {}
        self.stored: dict[Value, View] = {}  # the floats that an operator or Python code may take

    def read(self, builder: Builder, node: Node, is_computed: bool) -> bool:
        """Lower `.item()` if kernels can take it from there. `is_computed`: one has written the tensor."""
        (tensor,), value = node.args, node.results
        is_float = tensor.tensor.dtype.is_floating_point
        if not (self._is_only_tested(value) or (is_float and is_computed)):
            return False
        element = load(self._view(tensor).with_unit_dims([]))
        if is_float:
            self._store(builder, value, element)
        else:
            self._formulas[value] = load(builder.compute(element))
        return True

    def compare(self, builder: Builder, node: Node) -> bool:
        """Lower `torch.equal` if its answer is only tested, as `istft` tests its window."""
        if not self._is_only_tested(node.results):
            return False
        a, b = map(self._view, node.args)
        if a.dtype is not b.dtype or not same(a.shape, b.shape) or a.is_empty:
            return False
        is_equal = builder.reduce("min", load(a).eq(load(b)), range(a.rank))
        self._formulas[node.results] = load(is_equal.with_unit_dims([]))
        return True

    def lower(self, builder: Builder, node: Node) -> bool:
        """Lower a Python function of such a number, if kernels can compute it."""
        if not self._formulas or self._formulas.keys().isdisjoint(node.inputs) or not self._takes(node):
            return False
        if node.op is ir.expect:
            builder.require(_is(self._formulas[node.args[0]], node.args[1]))
            return True
        operands, value = list(map(self._operand, node.args)), node.results
        if node.op in _TESTS:
            self._formulas[value] = _TESTS[node.op](*operands)
            return True
        formula = (
            _PLAIN[node.op](*operands) if node.op in _PLAIN else _CHECKED[node.op](builder.require, *operands)
        )
        self._formulas[value] = formula
        is_taken = value not in self._outputs and all(map(self._takes, self._users[value]))
        if not is_taken or len(in_order([formula])) > MAX_FORMULA:
            self._store(builder, value, formula)
        return True

    def _store(self, builder: Builder, value: Value, formula: Expr) -> None:
        view = self.stored[value] = View(FloatBuffer(), 0, (), ())
        builder.store(view, formula)
        self._formulas[value] = load(view)

    def _operand(self, operand: Any) -> Expr:
        if type(operand) is not Value:
            return constant(operand, torch.float64)
        if operand in self._formulas:
            return self._formulas[operand]
        return load(self._view(operand)) if operand.is_float else constant(operand.integer, torch.float64)

    def _takes(self, node: Node) -> bool:
        """Whether kernels can compute the node, given that they have computed one of its operands."""
        if node.op is ir.expect:
            return True
        if node.kwargs or type(node.results) is not Value or not callable(node.op):
            return False
        if node.op in _TESTS:
            # Python compares an int exactly, and a size could be too large for a double.
            return self._is_only_expected(node.results) and all(map(self._is_double, node.args))
        is_known = node.op in _PLAIN or node.op in _CHECKED
        return is_known and all(self._is_double(arg) or _is_size(arg) for arg in node.args)

    def _is_double(self, operand: Any) -> bool:
        if type(operand) is Value:
            return operand.is_float or operand in self._formulas
        return type(operand) is float or (type(operand) is int and operand in EXACT_INTS)

    def _is_only_expected(self, value: Value) -> bool:
        return value not in self._outputs and all(user.op is ir.expect for user in self._users[value])

    def _is_only_tested(self, value: Value) -> bool:
        """Whether a scalar is used only to compare it with the recorded one, perhaps as a bool."""
        return value not in self._outputs and all(
            user.op is ir.expect or (user.op is bool and self._is_only_expected(user.results))
            for user in self._users[value]
        )


def _is_size(operand: Any) -> bool:
    return type(operand) is Value and operand.integer is not None


def _is(number: Expr, expected: Any) -> Expr:
    """As `ir.expect` compares: a float by its bits."""
    if not number.is_float:
        return number.eq(expected)
    return number.bits_as(torch.int64).eq(number.like(expected).bits_as(torch.int64))
