"""Tensors without data whose sizes are `torch.SymInt`s, so that torch's C++ computes with our sizes.

Torch calls the methods of a SymInt's *node* by name: see `torch/csrc/utils/python_symnode.h`. These nodes
need neither sympy nor a `ShapeEnv`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ...core import ir, sizes
from ...core.ir import Value
from ...core.shapes.results import larger, smaller
from ...core.tensor_spec import CHANNELS_LAST, LAZY_BITS, TensorSpec, is_channels_last
from ...host import torch_private

_LARGEST_INT = 2**63 - 1  # indexing compares each size with it, since it is the end of `x[a:]`

_QUERY_NAMES = """dim size sym_size stride sym_stride numel sym_numel storage_offset sym_storage_offset
    is_contiguous sym_is_contiguous is_strides_like_format is_non_overlapping_and_dense""".split()
LAYOUT_QUERIES = {getattr(torch.ops.aten, name).default for name in _QUERY_NAMES} | {
    torch.ops.aten.is_contiguous.memory_format
}


class NeedsInt(Exception):
    """Torch wants a plain number where it has a size that varies."""

    def __init__(self, size: int = 0) -> None:
        self.size = size


class _Node:
    def is_int(self) -> bool:
        return type(self) is IntNode

    def is_bool(self) -> bool:
        return type(self) is BoolNode

    def is_float(self) -> bool:
        return type(self) is FloatNode

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def clone(self) -> _Node:
        return self

    def wrap_int(self, number: int) -> IntNode:
        return IntNode(number)

    def wrap_bool(self, truth: bool) -> BoolNode:
        return BoolNode(truth, lambda: truth)

    def wrap_float(self, number: float) -> FloatNode:
        return FloatNode(number)


class BoolNode(_Node):
    """`ask` makes the comparison, and so leaves its condition. Torch builds many that it never asks."""

    def __init__(self, hint: bool, ask: Callable[[], bool]) -> None:
        self.hint, self._ask = hint, ask

    def bool_(self, *where: Any) -> bool:
        return self._ask()

    # Torch has these for sizes without a hint. Eager knows every size, so each is a plain question.
    guard_bool = expect_true = guard_size_oblivious = bool_
    guard_or_false = guard_or_true = statically_known_true = bool_

    def sym_not(self) -> BoolNode:
        return BoolNode(not self.hint, lambda: not self._ask())

    def sym_and(self, other: BoolNode) -> BoolNode:
        if self.hint and other.hint:
            return BoolNode(True, lambda: self._ask() and other._ask())
        return other if self.hint else self

    def sym_or(self, other: BoolNode) -> BoolNode:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    def sym_ite(self, then: _Node, otherwise: _Node) -> _Node:
        return then if self._ask() else otherwise

    def str(self) -> Any:
        return repr(self.hint)

    _graph_repr = str


def _arithmetic(function: Callable[..., int]) -> Callable[..., IntNode]:
    return lambda *nodes: IntNode(function(*[node.size for node in nodes]))


def _comparison(function: Callable[[int, int], bool]) -> Callable[[IntNode, IntNode], BoolNode]:
    def compare(left: IntNode, right: IntNode) -> BoolNode:
        hint = function(sizes.hint(left.size), sizes.hint(right.size))
        if function is operator.le and sizes.same(right.size, _LARGEST_INT):
            return BoolNode(True, lambda: True)
        return BoolNode(hint, functools.partial(function, left.size, right.size))

    return compare


def _layout_question(function: Callable[[Sequence[int], Sequence[int]], bool]) -> Callable[..., BoolNode]:
    def question(_: IntNode, shape: list[IntNode], strides: list[IntNode]) -> BoolNode:
        layout = [node.size for node in shape], [node.size for node in strides]
        return BoolNode(function(*sizes.hints(layout)), functools.partial(function, *layout))

    return question


def _is_dense_in(order: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> bool:
    step = 1
    for dim in order:
        if shape[dim] != 1:
            if strides[dim] != step:
                return False
            step *= shape[dim]
    return True


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 in shape or _is_dense_in(range(len(shape))[::-1], shape, strides)


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    order = sorted((d for d in range(len(shape)) if shape[d] > 1), key=lambda d: sizes.hint(strides[d]))
    return _is_dense_in(order, shape, strides)


def _is_channels_last_contiguous(rank: int, shape: Sequence[int], strides: Sequence[int]) -> bool:
    return len(shape) == rank and _is_dense_in(CHANNELS_LAST[rank], shape, strides)


def _has_channels_last_strides(rank: int, shape: Sequence[int], strides: Sequence[int]) -> bool:
    return len(shape) == rank and is_channels_last(shape, strides)


def _divide(dividend: int, divisor: int) -> int:
    """On plain ints, C++ rounds towards zero."""
    if dividend >= 0 and divisor > 0:
        return dividend // divisor
    raise NeedsInt


class IntNode(_Node):
    def __init__(self, size: int) -> None:
        self.size = size

    add, sub, mul = map(_arithmetic, (operator.add, operator.sub, operator.mul))
    neg = _arithmetic(operator.neg)
    sym_min, sym_max = _arithmetic(smaller), _arithmetic(larger)
    floordiv = int_floordiv = _arithmetic(_divide)
    mod = _arithmetic(lambda a, b: a - _divide(a, b) * b)
    eq, ne, lt = map(_comparison, (operator.eq, operator.ne, operator.lt))
    le, gt, ge = map(_comparison, (operator.le, operator.gt, operator.ge))

    is_contiguous = _layout_question(_is_contiguous)
    is_non_overlapping_and_dense = _layout_question(_is_dense)
    is_channels_last_contiguous_2d = _layout_question(functools.partial(_is_channels_last_contiguous, 4))
    is_channels_last_contiguous_3d = _layout_question(functools.partial(_is_channels_last_contiguous, 5))
    is_channels_last_strides_2d = _layout_question(functools.partial(_has_channels_last_strides, 4))
    is_channels_last_strides_3d = _layout_question(functools.partial(_has_channels_last_strides, 5))

    def maybe_as_int(self) -> int | None:
        return None if type(self.size) is sizes.Size else self.size

    def guard_int(self, *where: Any) -> int:
        if type(self.size) is sizes.Size:
            raise NeedsInt(self.size)
        return self.size

    int_ = guard_int

    def sym_float(self) -> FloatNode:
        return FloatNode(self.size)

    def str(self) -> Any:
        return repr(self.size)

    _graph_repr = str


class Formula(NamedTuple):
    """`function(*operands)`, which is a float."""

    function: Callable[..., float]
    operands: tuple[Any, ...]  # as in `FloatNode`


def _whole(operand: Any) -> int | None:
    """The size that a float is equal to, if any."""
    if type(operand) is Formula and operand.function in (operator.add, operator.sub):
        left, right = map(_whole, operand.operands)
        return None if left is None or right is None else operand.function(left, right)  # type: ignore[return-value]
    if type(operand) is float:
        return int(operand) if operand.is_integer() else None
    return operand if type(operand) in (int, sizes.Size) else None


def _formula(function: Any) -> Callable[..., FloatNode]:
    return lambda *nodes: FloatNode(Formula(function, tuple([node.operand for node in nodes])))


def _float_comparison(compare: Callable[[IntNode, IntNode], BoolNode]) -> Callable[..., BoolNode]:
    def compare_floats(*nodes: FloatNode) -> BoolNode:
        return compare(*[node.as_size() for node in nodes])

    return compare_floats


class FloatNode(_Node):
    """`operand` is a constant, a size, a graph's value or a `Formula`. Only sizes can be compared."""

    def __init__(self, operand: Any) -> None:
        self.operand = operand

    add, sub, mul, neg = map(_formula, (operator.add, operator.sub, operator.mul, operator.neg))
    truediv = float_truediv = _formula(operator.truediv)
    eq, ne, lt = map(_float_comparison, (IntNode.eq, IntNode.ne, IntNode.lt))
    le, gt, ge = map(_float_comparison, (IntNode.le, IntNode.gt, IntNode.ge))

    def as_size(self) -> IntNode:
        size = _whole(self.operand)
        return self.guard_float() if size is None else IntNode(size)

    def guard_float(self, *where: Any) -> NoReturn:
        raise NeedsInt(next(sizes.sizes_in(self.operand), 0))

    def str(self) -> Any:
        return repr(self.operand)

    _graph_repr = str


def float_operand(operand: Any, emit: Callable[..., Value]) -> Any:
    """A constant or a value, for what a `FloatNode` holds. `emit` is as in `Operators`."""
    if type(operand) is sizes.Size:
        operand = Formula(float, (emit(ir.integer, operand, result=Value()),))
    if type(operand) is not Formula:
        return operand
    operands = [float_operand(part, emit) for part in operand.operands]
    may_fail = operand.function is operator.truediv
    return emit(operand.function, *operands, result=Value(is_float=True), may_fail=may_fail)


def symbolic(size: int) -> Any:
    """What torch takes for a size."""
    return torch.SymInt(IntNode(size)) if type(size) is sizes.Size else size


def size_of(number: Any) -> Any:
    """The inverse of `symbolic`. A `SymFloat` raises `NeedsInt`, and anything else stays as it is."""
    if type(number) is torch.SymFloat:
        number.node.guard_float()
    return number.node.size if type(number) is torch.SymInt else number


class Shadow(torch.Tensor):
    """It has no operators of its own, so a dispatch mode has to answer for it."""

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in LAYOUT_QUERIES:
            return usual_answer(op, args[0])
        raise NotImplementedError(f"{op} got a tensor without data")

    @staticmethod
    def of(spec: TensorSpec, requires_grad: bool = False, offset: int = 0, asks: bool = False) -> Shadow:
        """If it `asks`, C++ dispatches one of `LAYOUT_QUERIES` each time that it reads the layout."""
        shape, strides = ([symbolic(size) for size in part] for part in (spec.shape, spec.strides))
        shadow = torch_private.make_wrapper(
            Shadow,
            shape,
            strides,
            symbolic(offset),
            dtype=spec.dtype,
            device=spec.device,
            requires_grad=requires_grad,
            dispatch_sizes_strides_policy="sizes" if asks else None,
        )
        if spec.trait in LAZY_BITS:  # torch then resolves the bit with the same copies
            (torch_private.set_conj_bit if spec.trait == "conj" else torch_private.set_neg_bit)(shadow, True)
        return shadow


def usual_answer(query: Any, shadow: Shadow) -> int | None:
    """To one of `LAYOUT_QUERIES`. None leaves it to C++, which has no default for `dim`."""
    return len(shadow.shape) if query is torch.ops.aten.dim.default else None


def plain_shadow(spec: TensorSpec, offset: int) -> torch.Tensor:
    """A shadow of type `Tensor`. For views of a subclass, autograd would build other nodes than eager has."""
    with torch_private.without_python_dispatch():
        plain = torch.empty(0, device=spec.device)
        plain.data = Shadow.of(spec, offset=offset)
    return plain
