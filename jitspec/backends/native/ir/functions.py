"""Transcendental functions, written once in terms of simpler operations.

A kernel keeps `function(name, x)` as one operation until it is emitted. `MAX_ULP` gives each one's error
bound in float32 and float64, which the tests check. NaN, infinities and signed zeros follow C99.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from .expressions import INF, Expr, at_least, at_most, fma, where

MAX_ULP = {
    "exp": 2,
    "expm1": 3,
    "log": 2,
    "log1p": 3,
    "tanh": 4,
    "sigmoid": 4,
    "erf": 3,
    "sin": 2,
    "cos": 2,
    "pow": 2,
    "atan2": 3,
}
_SATURATED = 40  # exp(-40) is less than half an ulp of 1, even in float64
_IN_LIBM_FOR_DOUBLES = ("erf", "sin", "cos", "pow")


def function(name: str, x: Expr, *others: object) -> Expr:
    if name not in DEFINITIONS or (x.dtype is torch.float64 and name in _IN_LIBM_FOR_DOUBLES):
        return x.apply("libm", *others, detail=name)
    return x.apply("function", *others, detail=name)


def exp(x: Expr) -> Expr:
    return function("exp", x)


def log(x: Expr) -> Expr:
    return function("log", x)


def tanh(x: Expr) -> Expr:
    return function("tanh", x)


def sigmoid(x: Expr) -> Expr:
    return function("sigmoid", x)


def rsqrt(x: Expr) -> Expr:
    return 1 / x.apply("sqrt")


class _Format:
    """An IEEE format: the integer of its size, its fraction bits and exponent bias, and series to match."""

    def __init__(
        self, integer: torch.dtype, fraction: int, bias: int, series: Sequence[float], log_terms: int
    ):
        self.integer, self.fraction, self.bias = integer, fraction, bias
        self.series = series  # of (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2
        self.log_terms = log_terms
        self.rounder = 1.5 * 2.0**fraction  # adding it rounds to an integer, kept in the low bits
        # log(2) in two parts. The first has so few bits that its products with an exponent are exact.
        self.ln2_high = math.floor(math.log(2) * 2 ** (fraction // 2)) / 2 ** (fraction // 2)
        self.ln2_low = (math.log(2) - self.ln2_high) + 2.3190468138462996e-17  # what a double lacks of log(2)


_FORMATS = {
    # A minimax fit for the relative error of expm1.
    torch.float32: _Format(
        torch.int32,
        fraction=23,
        bias=127,
        series=[0.49999997, 0.16666543, 0.0416672, 0.008366514, 0.0013882522],
        log_terms=4,
    ),
    torch.float64: _Format(
        torch.int64,
        fraction=52,
        bias=1023,
        series=[1 / math.factorial(n) for n in range(2, 14)],
        log_terms=10,
    ),
}
# A minimax fit of -log(erfc(x)) / x on [0, 4], for the relative error of erf.
_ERF = [
    1.1283792,
    0.63661647,
    0.10281441,
    -0.01932172,
    2.0571967e-4,
    1.2517441e-3,
    -3.8099976e-4,
    4.0707808e-5,
]


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """`p` and the bits `n` for which exp(x) = (1 + p) * 2**n. Only the low bits of `n` count."""
    form = _FORMATS[x.dtype]
    shifted = fma(x, 1 / math.log(2), form.rounder)
    n = shifted - form.rounder
    r = fma(n, -form.ln2_low, fma(n, -form.ln2_high, x))
    return fma(r * r, _polynomial(r, form.series), r), shifted.bits_as(form.integer)


def _two_to(n: Expr, dtype: torch.dtype) -> Expr:
    form = _FORMATS[dtype]
    return ((n + form.bias) << form.fraction).bits_as(dtype)


def _exp(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    vanishes = x < -(form.bias + form.fraction) * math.log(2)
    p, bits = _reduce(at_most(where(vanishes, 0, x), (form.bias + 2) * math.log(2)))
    n = bits - x.like(form.rounder).bits_as(form.integer)
    # Two factors, so that subnormal results and overflow come out right.
    first, second = _two_to(n >> 1, x.dtype), _two_to(n - (n >> 1), x.dtype)
    return where(vanishes, 0, fma(p, first, first) * second)


def _moderate_expm1(x: Expr) -> Expr:
    """For arguments whose exponential is a normal number."""
    p, bits = _reduce(x)
    scale = _two_to(bits, x.dtype)
    return fma(p, scale, scale - 1)


def _expm1(x: Expr) -> Expr:
    return where(
        x > _SATURATED,
        _exp(x),
        where(x.eq(0), x, _moderate_expm1(at_most(at_least(x, -_SATURATED), _SATURATED))),
    )


def _sigmoid(x: Expr) -> Expr:
    limit = _FORMATS[x.dtype].bias * math.log(2)
    p, bits = _reduce(at_most(at_least(-x, -_SATURATED), limit + 1))  # past the limit the scale is infinite
    return 1 / fma(p + 1, _two_to(bits, x.dtype), 1)


def _tanh(x: Expr) -> Expr:
    e = _moderate_expm1(at_most(abs(x) * 2, _SATURATED))
    return (e / (e + 2)).apply("copysign", x)


def _erf(x: Expr) -> Expr:
    size = at_most(abs(x), 4)
    return _moderate_expm1(-size * _polynomial(size, _ERF)).apply("copysign", x)


def _log(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = where(subnormal, x * 2.0**form.fraction, x).bits_as(form.integer)
    power = (bits - x.like(math.sqrt(0.5)).bits_as(form.integer)) >> form.fraction
    f = (bits - (power << form.fraction)).bits_as(x.dtype) - 1  # within a factor of sqrt(2) of one, less one
    n = power.to(torch.int32).to(x.dtype) - where(subnormal, x.like(form.fraction), 0)
    # log(1 + f) = 2 atanh(s) = f - s * (f - the series' tail)
    s = f / (f + 2)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    result = fma(n, form.ln2_high, fma(s, tail - f, n * form.ln2_low) + f)
    return where((x > 0) & (x < INF), result, where(x.eq(0), -INF, where(x < 0, math.nan, x)))


def _log1p(x: Expr) -> Expr:
    u = x + 1  # the quotient makes up for the rounding in this sum
    return where(u.eq(1) | u.eq(INF), x, _log(u) * (x / (u - 1)))


def _sine(name: str, quarter_turns: int) -> Callable[[Expr], Expr]:
    def definition(x: Expr) -> Expr:
        wide, rounder = x.to(torch.float64), _FORMATS[torch.float64].rounder
        shifted = fma(wide, 2 / math.pi, rounder)
        n, high = shifted - rounder, math.floor(math.pi * 2**31) / 2**32
        low = (math.pi / 2 - high) + 6.123233995736766e-17  # what a double lacks of pi / 2
        r = fma(n, -low, fma(n, -high, wide)).to(x.dtype)
        quadrant = shifted.bits_as(torch.int64).to(torch.int32) + quarter_turns
        odd = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 5)]
        even = [(-1) ** k / math.factorial(2 * k) for k in range(6)]
        sine = where(r.eq(0), x, fma(r * r * r, _polynomial(r * r, odd), r))
        value = where((quadrant & 1).eq(0), sine, _polynomial(r * r, even))
        value = where((quadrant & 2).eq(0), value, -value)
        return Expr("libm_if", x.dtype, (abs(x) > 2.0**20, value, x), name)

    return definition


def _pow(x: Expr, y: Expr) -> Expr:
    wide = _exp(y.to(torch.float64) * _log(abs(x).to(torch.float64)))
    size = where(y.eq(0) | abs(x).eq(1) & (x.eq(1) | ~y.is_nan()), 1, wide.to(x.dtype))
    is_whole = y.apply("floor").eq(y)
    is_odd = is_whole & (y * 0.5).apply("floor").ne(y * 0.5)
    return where((x < 0) & (x > -INF) & ~is_whole, math.nan, where(is_odd, size.apply("copysign", x), size))


def _atan2(y: Expr, x: Expr) -> Expr:
    is_steep = abs(y) > abs(x)
    small, large = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    slope = where(small.eq(large), x.like(large.ne(0)), small / large)  # also of two zeros or infinities
    # Past tan(pi / 8), measure from the diagonal, so that the series converges quickly.
    is_far = slope > math.sqrt(2) - 1
    t = where(is_far, (slope - 1) / (slope + 1), slope)
    series = [(-1) ** k / (2 * k + 1) for k in range(1, 9 if x.dtype is torch.float32 else 20)]
    angle = fma(t * t * t, _polynomial(t * t, series), t) + where(is_far, x.like(math.pi / 4), 0)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return where(x.like(1).apply("copysign", x) < 0, math.pi - angle, angle).apply("copysign", y)


DEFINITIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
    "log": _log,
    "log1p": _log1p,
    "sin": _sine("sin", 0),
    "cos": _sine("cos", 1),
    "pow": _pow,
    "atan2": _atan2,
}
