"""Complex numbers, as pairs of real ones. No buffer or expression has a complex dtype."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ....core.sizes import same, surely_equal
from .expressions import INF, Expr, fma, load, where
from .functions import exp, function
from .views import View

COMPLEX = (torch.complex64, torch.complex128)


class Parts(NamedTuple):
    """A complex tensor: two views of one shape, in separate buffers or interleaved as torch stores them."""

    real: View
    imag: View

    @staticmethod
    def of_pairs(pairs: View) -> Parts:
        """The inverse of `torch.view_as_real`."""
        return Parts(pairs.select(-1, 0), pairs.select(-1, 1))

    @staticmethod
    def new(shape: tuple[int, ...], dtype: torch.dtype) -> Parts:
        return Parts(View.new(shape, dtype), View.new(shape, dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape

    @property
    def is_interleaved(self) -> bool:
        real, imag = self
        return real._replace(offset=imag.offset) == imag and surely_equal(real.offset + 1, imag.offset)

    def is_contiguous(self, dim: int) -> bool:
        return same(self.real.strides[dim], 2 if self.is_interleaved else 1)

    def map(self, change: Callable[[View], View]) -> Parts:
        return Parts(change(self.real), change(self.imag))

    def load(self) -> Complex:
        return Complex(load(self.real), load(self.imag))


@dataclasses.dataclass(frozen=True)
class Complex:
    """Products and quotients are computed as in `c10/util/complex.h`, so infinities give the same NaNs."""

    real: Expr
    imag: Expr

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's algorithm, which divides by the larger part first so that nothing overflows."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        is_wide = abs(c) >= abs(d)
        larger, smaller = where(is_wide, c, d), where(is_wide, d, c)
        is_zero = larger.eq(0) & is_wide
        ratio = smaller / larger
        scale = 1 / fma(smaller, ratio, larger)
        real = where(is_wide, fma(b, ratio, a), fma(a, ratio, b))
        imag = where(is_wide, fma(-a, ratio, b), fma(b, ratio, -a))
        return Complex(where(is_zero, a * INF, real * scale), where(is_zero, b * INF, imag * scale))

    def __abs__(self) -> Expr:
        """As `hypot`. Huge and tiny parts are scaled by a power of two before they are squared."""
        a, b = abs(self.real), abs(self.imag)
        limit = math.sqrt(torch.finfo(a.dtype).tiny) * 2**30  # a power of two
        factor = torch.finfo(a.dtype).tiny ** -0.5 * 2**28
        larger = where(a > b, a, b)
        is_large, is_small = larger > 1 / limit, larger < limit
        scale = where(is_large, 1 / factor, where(is_small, a.like(factor), 1))
        unscale = where(is_large, factor, where(is_small, a.like(1 / factor), 1))
        x, y = a * scale, b * scale
        return where(a.eq(INF) | b.eq(INF), INF, fma(x, x, y * y).apply("sqrt") * unscale)

    def map(self, change: Callable[[Expr], Expr]) -> Complex:
        return Complex(change(self.real), change(self.imag))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def scaled(self, factor: Expr | float) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def angle(self) -> Expr:
        return function("atan2", self.imag, self.real)

    def exp(self) -> Complex:
        """Special values follow C99's `cexp`."""
        x, y = self.real, self.imag
        # The product with a cosine may be finite where the exponential itself is not.
        is_large = x > math.log(torch.finfo(x.dtype).max) - 1
        first = exp(where(is_large, x * 0.5, x))
        result = polar(first, y).scaled(where(is_large, first, 1))
        has_no_angle = ~(abs(y) < INF)
        real = where(has_no_angle & abs(x).eq(INF), first, result.real)
        return Complex(real, where(y.eq(0), y, where(has_no_angle & x.eq(-INF), 0, result.imag)))


def polar(length: Expr, angle: Expr) -> Complex:
    return Complex(function("cos", angle), function("sin", angle)).scaled(length)
