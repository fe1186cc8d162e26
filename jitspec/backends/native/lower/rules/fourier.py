"""FFTs, and the overlap-add of `istft`. A transform of several dimensions takes one after the other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from .....core.ir import need
from .....core.sizes import hint, is_symbolic, same
from ...codegen import butterflies, fourier_plan, target
from ...codegen.typical import typical
from ...ir.complex_numbers import Parts
from ...ir.expressions import load
from ...ir.statements import Fourier, FourierPlan
from ...ir.views import View, constant_view, simplify
from ..builder import Builder

# A kernel keeps a few copies of what it transforms on its stack. These are the bytes of one copy: of a row,
# and of as many transforms as a vector has lanes.
MAX_ROW_BYTES, MAX_COLUMN_BYTES = 64 << 10, 32 << 10
# Rows up to the first length fill few lanes, so even a few of them are transposed, to take a lane each. Up to
# the second that pays if they fill the lanes, and past it only if a row does not split into whole vectors.
SHORT_ROW, MEDIUM_ROW = 24, 128
SHORT_ODD_ROW = 64
FEW = 4  # so many transforms are worth a vector
_SHORT_ROWS = "torch is faster on so many short rows"

Tensor = TypeVar("Tensor", View, Parts)


def _scale(normalization: int, lengths: Sequence[int]) -> float:
    """Torch's `fft_norm_mode` is 0 for no factor, 1 for the root of the count and 2 for the count."""
    need(not is_symbolic(lengths), "its length varies")
    need(lengths and min(lengths) > 1, "it transforms a single element")
    return math.prod(lengths) ** (-normalization / 2)


def _last(x: Parts, dim: int) -> Parts:
    return x.map(lambda view: view.transpose(dim, -1))


def _samples(x: View) -> Parts:
    """The even and the odd samples of a real signal."""
    return Parts.of_pairs(x.split(-1, x.shape[-1] // 2, 2))


def _copy(builder: Builder, out: Parts, x: Parts) -> Parts:
    for part, source in zip(out, x, strict=True):
        builder.store(part, source)
    return out


def _fits_cache(x: View) -> bool:
    return hint(x.numel) * x.dtype.itemsize <= 2 * target.L2


def _plan(x: Parts, length: int) -> FourierPlan:
    dtype, batch, host = x.real.dtype, x.shape[:-1], target.host()
    need(
        max(butterflies.prime_factors(length), default=1) <= butterflies.MAX_PRIME,
        "its length has a large prime factor",
    )
    need(2 * length * dtype.itemsize <= MAX_ROW_BYTES, "it is too long to stay in the cache")
    row = fourier_plan.split_row(length, dtype, host)
    dims = [dim for dim, size in enumerate(batch) if typical(size) >= FEW]
    if not dims or 2 * length * host.vector_bytes > MAX_COLUMN_BYTES:
        return row
    contiguous = [dim for dim in dims if x.is_contiguous(dim)]
    vector = max(contiguous or dims, key=lambda dim: typical(batch[dim]))
    count, most = typical(batch[vector]), host.vector_bytes // dtype.itemsize
    fills_lanes = count >= most and -count % most <= count / 2
    is_whole = row.rows % most == 0 and length // row.rows % most == 0
    need(contiguous or length > SHORT_ROW or _fits_cache(x.real), _SHORT_ROWS)
    if contiguous or length <= SHORT_ROW or (fills_lanes and (length <= MEDIUM_ROW or not is_whole)):
        return FourierPlan(vector, 1, target.lanes_for(count, most))
    return row


def _merge_batch(*operands: Parts) -> list[Parts]:
    """The operands with as few dimensions as possible ahead of the last."""
    batch, strides = simplify(operands[0].shape[:-1], [x.real.strides[:-1] for x in operands])
    return [
        Parts(*(View(v.buffer, v.offset, (*batch, v.shape[-1]), (*own, v.strides[-1])) for v in x))
        for x, own in zip(operands, strides, strict=True)
    ]


def _transform(builder: Builder, out: Tensor, x: View | Parts, inverse: bool, scale: float) -> None:
    """Along the last dimension. A real operand has an even length. Awkward layouts are copied."""
    result, source = _merge_batch(*(_samples(v) if isinstance(v, View) else v for v in (out, x)))
    need(0 not in map(hint, result.shape), "it is empty")
    length, dtype = min(result.shape[-1], source.shape[-1]), source.real.dtype
    plan = _plan(source, length)
    along = -1 if plan.vector is None else plan.vector
    direct = result if _suits(result, along) else _like(result, along)
    if not _suits(source, along):
        source = _copy(builder, _like(source, along), source)
    twiddles = constant_view(fourier_plan.twiddles(length, plan.rows, inverse, dtype))
    builder.statements.append(Fourier(direct, source, twiddles, inverse, scale, plan))
    if direct is not result:
        _copy(builder, result, direct)


def _suits(x: Parts, along: int) -> bool:
    """Whether a kernel whose lanes run along this dimension moves whole vectors of `x`."""
    return x.is_contiguous(along) or x.is_contiguous(-1)


def _complex_along(
    builder: Builder, out: Parts, x: Parts, dims: Sequence[int], inverse: bool, scale: float
) -> None:
    *others, last = sorted(dims, key=lambda dim: hint(x.real.strides[dim]))
    for dim in others:
        x, source = _like(x), x
        _transform(builder, _last(x, dim), _last(source, dim), inverse, 1)
    _transform(builder, _last(out, last), _last(x, last), inverse, scale)


def _like(x: Parts, innermost: int | None = None) -> Parts:
    order = x.real.memory_order()
    if innermost is not None:
        order.sort(key=lambda dim: dim == innermost % x.real.rank)
    return x.map(lambda view: view.dense_like(order))


def _mirror(builder: Builder, full: Parts, half: Parts) -> None:
    """Fill in the whole spectrum of a real signal from its first half."""
    kept = half.shape[-1]
    _copy(builder, full.map(lambda view: view.narrow(-1, 0, kept)), half)
    rest = full.shape[-1] - kept
    real, imag = half.map(lambda view: view.narrow(-1, 1, rest).flip(-1))
    builder.store(full.real.narrow(-1, kept, rest), real)
    builder.store(full.imag.narrow(-1, kept, rest), -load(imag))


def _check_odd(x: View) -> None:
    """A real signal of odd length is transformed as a complex one, which takes copies on both sides."""
    need(x.shape[-1] > SHORT_ODD_ROW or _fits_cache(x), _SHORT_ROWS)


def _half_spectrum(builder: Builder, out: Parts, x: View, scale: float) -> None:
    if x.shape[-1] % 2 == 0:
        return _transform(builder, out, x, False, scale)
    _check_odd(x)
    signal, spectrum = Parts.new(x.shape, x.dtype), Parts.new(x.shape, x.dtype)
    builder.store(signal.real, x)
    builder.store(signal.imag, 0)
    _transform(builder, spectrum, signal, False, scale)
    _copy(builder, out, spectrum.map(lambda view: view.narrow(-1, 0, out.shape[-1])))


def _real_signal(builder: Builder, out: View, x: Parts, scale: float) -> None:
    if out.shape[-1] % 2 == 0:
        return _transform(builder, out, x, True, scale)
    _check_odd(out)
    spectrum, signal = Parts.new(out.shape, out.dtype), Parts.new(out.shape, out.dtype)
    _mirror(builder, spectrum, x)
    builder.store(spectrum.imag.select(-1, 0), 0)
    _transform(builder, signal, spectrum, True, scale)
    builder.store(out, signal.real)


def lower_c2c(
    builder: Builder, out: Parts, x: Parts, dims: list[int], normalization: int, forward: bool
) -> None:
    _complex_along(builder, out, x, dims, not forward, _scale(normalization, [x.shape[dim] for dim in dims]))


def lower_r2c(
    builder: Builder, out: Parts, x: View, dims: list[int], normalization: int, onesided: bool
) -> None:
    scale = _scale(normalization, [x.shape[dim] for dim in dims])
    *others, dim = dims
    x, spectrum = x.transpose(dim, -1), _last(out, dim)
    if others:
        spectrum = Parts.new(spectrum.shape, x.dtype)
    half = spectrum if onesided else Parts.new((*x.shape[:-1], x.shape[-1] // 2 + 1), x.dtype)
    _half_spectrum(builder, half, x, scale)
    if not onesided:
        _mirror(builder, spectrum, half)
    if others:
        _complex_along(builder, out, _last(spectrum, dim), others, False, 1)


def lower_c2r(
    builder: Builder, out: View, x: Parts, dims: list[int], normalization: int, length: int
) -> None:
    scale = _scale(normalization, [out.shape[dim] for dim in dims])
    *others, dim = dims
    need(same(x.shape[dim], length // 2 + 1), "its spectrum has another length")
    if others:
        x, source = _like(x), x
        _complex_along(builder, x, source, others, True, 1)
    _real_signal(builder, out.transpose(dim, -1), _last(x, dim), scale)
