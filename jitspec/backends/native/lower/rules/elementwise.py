"""The rule for an elementwise operator: converts its arguments as torch does, then applies a formula."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .....core.ir import need
from .....core.sizes import Size
from ...ir.expressions import HALVES, constant, load, working
from ...ir.views import View
from ..builder import Builder

Formula = Callable[..., Any]
# What type promotion looks at: a number's type, or whether a tensor has dimensions, and its dtype.
Kind = type | tuple[bool, torch.dtype]


class Dtype(enum.Enum):
    """What the operands are converted to."""

    RESULT = enum.auto()
    COMMON = enum.auto()  # what the first two promote to
    BOOL = enum.auto()


class Numbers(enum.Enum):
    """What torch's kernel does with a Python number beside half-precision tensors."""

    ROUNDED = enum.auto()  # rounds it to the half type
    EXACT = enum.auto()  # keeps it as a float32
    EXACT_FACTOR = enum.auto()  # keeps it, and also a second tensor that has one element


class Context(NamedTuple):
    """For a formula that requires something of its operands, or that rounds half way as torch's does."""

    builder: Builder
    dtype: torch.dtype  # of the operands. Their expressions hold a half type as float32.


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """`formula` gets tensors as expressions of one dtype, and the other arguments as Python values."""

    formula: Formula
    dtype: Dtype = Dtype.RESULT
    numbers: Numbers = Numbers.ROUNDED
    mask: int | None = None  # the position of an argument that stays boolean
    must_fit: int | None = None  # the position of a value that torch raises for, unless the dtype can hold it
    floats_must_fit: bool = False  # the same for each Python float, wherever it stands
    takes_context: bool = False  # as its first argument

    def __call__(self, builder: Builder, out: View, *args: Any) -> None:
        dtype = self._choose_dtype(out, args, builder.in_place)
        operands = [self._operand(builder, position, arg, dtype) for position, arg in enumerate(args)]
        if self.takes_context:
            operands.insert(0, Context(builder, dtype))
        builder.store(out, self.formula(*operands))

    def _choose_dtype(self, out: View, args: tuple[Any, ...], in_place: bool) -> torch.dtype:
        if self.dtype is Dtype.BOOL:
            return torch.bool
        is_binary = len(args) > 1 and type(args[1]) is View and self.mask is None
        if self.dtype is Dtype.COMMON or (in_place and is_binary):
            return _common_dtype(*args[:2])
        return out.dtype

    def _operand(self, builder: Builder, position: int, arg: Any, dtype: torch.dtype) -> Any:
        need(type(arg) is not complex, "it has a complex argument")
        if position == self.mask:
            return load(arg).to(torch.bool)
        if type(arg) is View:
            if position == self.must_fit or (self.floats_must_fit and arg.is_python_float):
                builder.require_fits(arg, dtype)
            is_exact = self.numbers is Numbers.EXACT_FACTOR and position == 1 and arg.numel == 1
            is_exact |= self.numbers is Numbers.EXACT and arg.is_python_float
            return load(arg).to(working(dtype) if is_exact else dtype)
        if position == 0:
            return constant(arg, dtype)
        if type(arg) is Size:  # its shape rule has checked that it fits
            return constant(arg, dtype if self.numbers is Numbers.ROUNDED else working(dtype))
        if type(arg) in (int, float) and dtype in HALVES and self.numbers is Numbers.ROUNDED:
            return constant(arg, dtype).detail
        return arg


@functools.cache
def _result_type(a: Kind, b: Kind, default: torch.dtype) -> torch.dtype:
    """The answer depends on the default dtype, which therefore is part of the cache's key."""
    return torch.result_type(_example(a), _example(b))


def _example(kind: Kind) -> Any:
    if isinstance(kind, type):
        return kind(1)
    has_dims, dtype = kind
    return torch.empty([1] if has_dims else [], dtype=dtype, device="cpu")


def _kind(operand: Any) -> Kind:
    if type(operand) is not View:
        return int if type(operand) is Size else type(operand)
    return float if operand.is_python_float else (operand.rank > 0, operand.dtype)


def _common_dtype(a: Any, b: Any) -> torch.dtype:
    return _result_type(_kind(a), _kind(b), torch.get_default_dtype())
