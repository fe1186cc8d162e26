"""Operators on complex tensors, which arrive as `Parts`. A real operand counts as complex, as in torch."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from .....core.ir import need
from .....core.sizes import hint, is_symbolic
from ...codegen import target
from ...ir.complex_numbers import Complex, Parts, polar
from ...ir.expressions import Expr, constant, load, where
from ...ir.statements import Map
from ...ir.views import View
from ..builder import Builder, Rule, shape_of
from . import reductions

# Taking the parts of a tensor apart is a pass over memory that torch does not make. With more elements than
# this it has to fuse with the operator, or else torch is faster.
MAX_PARTED = 1 << 11
# A matmul repays that pass if it uses each element this often. A transposed operand has to be gathered.
MIN_REUSE, MIN_TRANSPOSED_REUSE = 8, 64
TINY_BMM = 400  # multiplications for each matrix, below which torch does not call BLAS
MAX_UNROLLED = 16  # terms
MANY_PART_BYTES = 1 << 20  # from here on, a cheap operator gains only by fusing
FEWEST_VECTORISED = 16  # elements. Torch takes two vectors at a time.


def _part(builder: Builder, operand: Any, is_imaginary: bool) -> Any:
    if type(operand) in (list, tuple):
        return [_part(builder, item, is_imaginary) for item in operand]
    if type(operand) in (Parts, complex):
        return operand.imag if is_imaginary else operand.real
    if is_imaginary and type(operand) is View:
        return builder.compute(constant(0, operand.dtype), operand.dtype).expand(operand.shape)
    return 0 if is_imaginary else operand


def _is_dear_to_part(operand: Any) -> bool:
    if type(operand) in (list, tuple):
        return any(map(_is_dear_to_part, operand))
    return type(operand) is Parts and operand.is_interleaved and hint(operand.real.numel) > MAX_PARTED


def by_parts(rule: Rule, linear_in: tuple[int, ...]) -> Rule:
    """Apply an operator's rule to the real parts of these arguments, and then to their imaginary parts."""

    def lower(builder: Builder, out: View | Parts, *args: Any) -> None:
        others = [arg for position, arg in enumerate(args) if position not in linear_in]
        need(not any(type(arg) is complex for arg in others), "it has a complex argument")
        if isinstance(out, View):  # it resolves a negative bit, or takes only a shape
            need(not any(type(args[i]) is Parts for i in linear_in), "it discards imaginary parts")
        for is_imaginary, part in enumerate([out] if isinstance(out, View) else out):
            operands = [
                _part(builder, arg, bool(is_imaginary))
                if position in linear_in or type(arg) is Parts
                else arg
                for position, arg in enumerate(args)
            ]
            start = len(builder.statements)
            rule(builder, part, *operands)
            stores = [s for s in builder.statements[start:] if s.writes]
            fuses = len(stores) <= 1 and all(isinstance(s, Map) and s.is_pointwise for s in stores)
            is_dear = any(_is_dear_to_part(args[position]) for position in linear_in)
            need(fuses or builder.in_place or not is_dear, "torch is faster on a large complex tensor")

    return lower


def _as_complex(operand: Any, dtype: torch.dtype) -> Complex:
    if type(operand) is Parts:
        return operand.load().map(lambda part: part.to(dtype))
    if type(operand) is complex:
        return Complex(constant(operand.real, dtype), constant(operand.imag, dtype))
    real = load(operand).to(dtype) if type(operand) is View else constant(operand, dtype)
    return Complex(real, constant(0, dtype))


def _store(builder: Builder, out: View | Parts, value: Expr | Complex) -> None:
    if isinstance(value, Expr):
        need(isinstance(out, View), "it stores a real result in a complex tensor")
        return builder.store(out, value)  # type: ignore[arg-type]
    assert isinstance(out, Parts)
    if builder.in_place:  # each part may read both of the old ones
        value = value.map(lambda part: load(builder.compute(part)))
    builder.store(out.real, value.real)
    builder.store(out.imag, value.imag)


def _elementwise(formula: Callable[..., Expr | Complex]) -> Rule:
    """`formula` gets tensors and numbers as complex numbers, with the precision of the result."""

    def lower(builder: Builder, out: View | Parts, *args: Any) -> None:
        dtype = (out.real if isinstance(out, Parts) else out).dtype
        views = [arg.real if type(arg) is Parts else arg for arg in args if type(arg) in (Parts, View)]
        is_wider = any(view.dtype is torch.float64 and not view.is_python_float for view in views)
        need(dtype is torch.float64 or not (is_wider and builder.in_place), "it rounds a wider result")
        _store(builder, out, formula(*(_as_complex(arg, dtype) for arg in args if arg is not None)))

    return lower


def _cheap(rule: Rule) -> Rule:
    """For an operator that memory limits. Torch's kernel for it never takes the parts apart."""

    def lower(builder: Builder, out: Parts, *args: Any) -> None:
        builder.leave_if_alone(out.real.numel * out.real.dtype.itemsize, MANY_PART_BYTES)
        rule(builder, out, *args)

    return lower


def _sum(formula: Callable[[Complex, Complex, Complex], Complex], subtracts: bool = False) -> Rule:
    """Torch multiplies by `alpha` even if it is 1, which turns the other part of an infinity into NaN."""

    def lower(builder: Builder, out: Parts, a: Any, b: Any, alpha: Any = 1) -> None:
        need(type(alpha) is not View, "its factor varies")
        _elementwise(formula)(builder, out, a, b, -alpha if subtracts else alpha)

    return _cheap(lower)


def _negative(z: Complex) -> Complex:
    """Torch's vector loop for x86 subtracts from zero. The sign of a zero part decides `angle`."""
    is_vectorised = hint(math.prod(shape_of(z.real))) >= FEWEST_VECTORISED and target.host().vector_bytes > 16
    return z.map(lambda part: 0 - part if is_vectorised else -part)


def _sign(z: Complex) -> Complex:
    length = abs(z)
    return z.map(lambda part: where(length.eq(0), 0, part / length))


lower_add = _sum(lambda a, b, alpha: a + alpha * b)
lower_sub = _sum(lambda a, b, alpha: a + alpha * b, subtracts=True)
lower_rsub = _sum(lambda a, b, alpha: b + alpha * a, subtracts=True)
lower_neg = _cheap(_elementwise(_negative))
lower_mul = _cheap(_elementwise(operator.mul))
lower_div = _elementwise(operator.truediv)
lower_reciprocal = _elementwise(lambda z: _as_complex(1, z.real.dtype) / z)
lower_abs = _elementwise(abs)
lower_angle = _elementwise(Complex.angle)
lower_exp = _elementwise(Complex.exp)
lower_sgn = _elementwise(_sign)
lower_conj_physical = _cheap(_elementwise(Complex.conj))
lower_complex = _elementwise(lambda real, imag: Complex(real.real, imag.real))
lower_polar = _elementwise(lambda length, angle: polar(length.real, angle.real))
_POWERS = {
    1: _elementwise(lambda z: z),
    2: _elementwise(lambda z: z * z),
    3: _elementwise(lambda z: z * z * z),
}


def lower_pow(builder: Builder, out: Parts, z: Any, exponent: Any) -> None:
    is_small = type(exponent) in (int, float, complex) and exponent in _POWERS
    need(is_small and type(z) is Parts, "it is a general complex power")
    _POWERS[exponent](builder, out, z)


def lower_ones(builder: Builder, out: View | Parts, *_: Any) -> None:
    _store(builder, out, _as_complex(1, torch.float32) if isinstance(out, Parts) else constant(1, out.dtype))


def _comparison(is_equal: bool) -> Rule:
    def lower(builder: Builder, out: View, a: Any, b: Any) -> None:
        is_simple = type(a) is Parts and type(b) is not View and type(out) is View
        need(
            is_simple and (type(b) is not Parts or b.real.dtype is a.real.dtype),
            "it compares different dtypes",
        )
        x, y = (_as_complex(operand, a.real.dtype) for operand in (a, b))
        equal = x.real.eq(y.real) & x.imag.eq(y.imag)
        builder.store(out, equal if is_equal else ~equal)

    return lower


lower_eq = _comparison(is_equal=True)
lower_ne = _comparison(is_equal=False)


def lower_mean(builder: Builder, out: Parts, z: Parts, *rest: Any) -> None:
    need(
        type(out) is Parts and type(z) is Parts and z.real.dtype is out.real.dtype, "it converts its operand"
    )
    total = Parts.new(out.shape, out.real.dtype)
    by_parts(reductions.lower_sum, (0,))(builder, total, z, *rest)
    dims = rest[0] if rest and not isinstance(rest[0], torch.dtype) else None
    lower_div(builder, out, total, reductions.count_of(z.real, reductions.axes_of(z.real, dims)))


def _term_by_term(builder: Builder, out: Parts, a: Parts, b: Parts, init: Parts | None) -> None:
    """As torch's own loop for tiny matrices, which adds whole complex products in order."""
    columns, rows = (
        zip(*(view.chunks(a.shape[-1], dim) for view in z), strict=True) for z, dim in ((a, -1), (b, -2))
    )
    first, *others = (
        Parts(*column).load() * Parts(*row).load() for column, row in zip(columns, rows, strict=True)
    )
    total = sum(others, first)
    _store(builder, out, total if init is None else init.load() + total)


def _matmul(builder: Builder, out: Parts, a: Parts, b: Parts, init: Parts | None) -> None:
    sizes = *out.shape[1:], a.shape[-1]
    if (
        len(sizes) == 3
        and not is_symbolic(sizes)
        and math.prod(sizes) < TINY_BMM
        and sizes[2] <= MAX_UNROLLED
    ):
        return _term_by_term(builder, out, a, b, init)
    for matrices, reuse in ((a, out.shape[-1]), (b, out.shape[-2])):
        matrix = matrices.map(lambda view: view._replace(shape=view.shape[-2:], strides=view.strides[-2:]))
        least = MIN_REUSE if matrix.is_contiguous(-1) else MIN_TRANSPOSED_REUSE
        need(
            hint(reuse) >= least or not _is_dear_to_part(matrix), "torch reads a large complex matrix faster"
        )
    if hint(a.real.numel) <= hint(b.real.numel):
        negated = builder.compute(-load(a.imag)), b.imag
    else:
        negated = a.imag, builder.compute(-load(b.imag))
    first = Parts.new(out.shape, out.real.dtype)
    builder.matmul(first.real, a.real, b.real, init and init.real.expand(out.shape))
    builder.matmul(first.imag, a.real, b.imag, init and init.imag.expand(out.shape))
    builder.matmul(out.real, *negated, first.real)
    builder.matmul(out.imag, a.imag, b.real, first.imag)


def lower_mm(builder: Builder, out: Parts, a: Parts, b: Parts) -> None:
    _matmul(builder, out, a, b, None)


def lower_addmm(builder: Builder, out: Parts, bias: Parts, a: Parts, b: Parts, beta: Any, alpha: Any) -> None:
    need(
        alpha == 1 and beta in (0, 1) and not builder.in_place, "it has an unusual factor, or works in place"
    )
    _matmul(builder, out, a, b, bias if beta else None)


def lower_mv(builder: Builder, out: Parts, matrix: Parts, vector: Parts) -> None:
    out, vector = (z.map(lambda view: view.unsqueeze(1)) for z in (out, vector))
    _matmul(builder, out, matrix, vector, None)
