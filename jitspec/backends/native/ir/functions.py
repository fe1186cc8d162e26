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
    "exp2": 2,
    "log2": 1,
    "log10": 1,
    "hypot": 1,
    "fmod": 0,
    "tan": 4,
    "asin": 4,
    "acos": 4,
    "atan": 3,
    "sinh": 4,
    "cosh": 4,
    "asinh": 4,
    "acosh": 4,
    "atanh": 4,
}
_SATURATED = 40  # exp(-40) is less than half an ulp of 1, even in float64
_IN_LIBM_FOR_DOUBLES = ("erf", "sin", "cos", "tan", "pow", "log2", "log10", "fmod", "hypot")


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
        self,
        integer: torch.dtype,
        fraction: int,
        bias: int,
        series: Sequence[float],
        coth: Sequence[float],
        log_terms: int,
    ):
        self.integer, self.fraction, self.bias = integer, fraction, bias
        self.series = series  # of (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2
        self.coth = coth  # of (h * coth(h) - 1) / h**2, in h**2, for |h| <= log(2) / 4
        self.log_terms = log_terms
        self.rounder = 1.5 * 2.0**fraction  # adding it rounds to an integer, kept in the low bits
        # log(2) in two parts. The first has so few bits that its products with an exponent are exact.
        self.ln2_high = math.floor(math.log(2) * 2 ** (fraction // 2)) / 2 ** (fraction // 2)
        self.ln2_low = (math.log(2) - self.ln2_high) + 2.3190468138462996e-17  # what a double lacks of log(2)


_FORMATS = {
    # Minimax fits, the first for the relative error of expm1.
    torch.float32: _Format(
        torch.int32,
        fraction=23,
        bias=127,
        series=[0.49999997, 0.16666543, 0.0416672, 0.008366514, 0.0013882522],
        coth=[0.33333251, -0.02213387],
        log_terms=4,
    ),
    torch.float64: _Format(
        torch.int64,
        fraction=52,
        bias=1023,
        series=[1 / math.factorial(n) for n in range(2, 14)],
        coth=[1 / 3, -1 / 45, 2 / 945, -1 / 4725, 2 / 93555, -1382 / 638512875],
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
# Minimax fits of log2(ndtr(-x)) on [0, 6], for the absolute error of ndtr, and of 2**x on [-0.5, 0.5].
_NORMAL_TAIL = [
    -1,
    -1.1511055,
    -0.4592046,
    -0.052510023,
    7.0873774e-3,
    -1.5799342e-4,
    -1.764675e-4,
    3.7150152e-5,
    -2.6356468e-6,
]
_EXP2 = [1, 0.69314698, 0.24022242, 0.055507338, 0.0096715167, 0.0013264739]
# Minimax fits on [0, 0.83] of what sin(r) has beyond r, and cos(r) beyond 1 - r**2 / 2.
_SINE = [-0.1666665, 0.008331838, -0.00019473334]
_COSINE = [0.041666638, -0.0013886951, 2.4392226e-05]
# pi / 2 as the sum of three float32s
_QUARTER_TURN = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
_MAX_ANGLE = 2.0**20  # beyond it, those are too few


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _small_expm1(r: Expr) -> Expr:
    return fma(r * r, _polynomial(r, _FORMATS[r.dtype].series), r)


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """`r` and the bits `n` for which exp(x) = exp(r) * 2**n. Only the low bits of `n` count."""
    form = _FORMATS[x.dtype]
    shifted = fma(x, 1 / math.log(2), form.rounder)
    n = shifted - form.rounder
    return fma(n, -form.ln2_low, fma(n, -form.ln2_high, x)), shifted.bits_as(form.integer)


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """`p` and the bits `n` for which exp(x) = (1 + p) * 2**n."""
    r, bits = _split_exponent(x)
    return _small_expm1(r), bits


def _two_to(n: Expr, dtype: torch.dtype, plus: int = 0) -> Expr:
    form = _FORMATS[dtype]
    return ((n + (form.bias + plus)) << form.fraction).bits_as(dtype)


def _scaled(p: Expr, n: Expr) -> Expr:
    """(1 + p) * 2**n, in two factors so that subnormal results and overflow come out right."""
    first, second = _two_to(n >> 1, p.dtype), _two_to(n - (n >> 1), p.dtype)
    return fma(p, first, first) * second


def _exp(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    vanishes = x < -(form.bias + form.fraction) * math.log(2)
    p, bits = _reduce(at_most(where(vanishes, 0, x), (form.bias + 2) * math.log(2)))
    return where(vanishes, 0, _scaled(p, bits - x.like(form.rounder).bits_as(form.integer)))


def _exp2(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    vanishes = x < -(form.bias + form.fraction)
    x = at_most(where(vanishes, 0, x), form.bias + 2)
    shifted = x + form.rounder
    n = shifted.bits_as(form.integer) - x.like(form.rounder).bits_as(form.integer)
    return where(vanishes, 0, _scaled(_small_expm1((x - (shifted - form.rounder)) * math.log(2)), n))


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
    """It rounds at the same steps as eager, so that scores keep their order and nearly all their ties."""
    limit = _FORMATS[x.dtype].bias * math.log(2) + 1  # there the divisor is infinite
    r, bits = _split_exponent(-at_least(at_most(x, _SATURATED), -limit))
    # A recurrence waits for this, so the even and the odd terms are summed side by side.
    series, square = _FORMATS[x.dtype].series, r * r
    tail = fma(_polynomial(square, series[1::2]), r, _polynomial(square, series[::2]))
    # With the scale halved, the divisor overflows just where eager's exp(-x) does, and not before.
    return 1 / fma(fma(fma(square, tail, r), 2, 2), _two_to(bits, x.dtype, plus=-1), 1)


def _tanh(x: Expr) -> Expr:
    """It divides anyway, so it uses the shorter series of exp(2 * h) = (a + h) / (a - h), a = h * coth(h)."""
    form, size = _FORMATS[x.dtype], at_most(abs(x), _SATURATED / 2)
    shifted = fma(size, 2 / math.log(2), form.rounder)
    h = fma(shifted - form.rounder, -math.log(2) / 2, size)  # its error matters less as tanh flattens
    scale = _two_to(shifted.bits_as(form.integer), x.dtype)
    less, more = scale - 1, scale + 1
    excess = h * h * _polynomial(h * h, form.coth)  # a - 1. Adding the small terms first rounds less.
    above, below = fma(less, excess, more * h) + less, fma(more, excess, less * h) + more
    return (above / below).apply("copysign", x)


def _erf(x: Expr) -> Expr:
    size = at_most(abs(x), 4)
    return _moderate_expm1(-size * _polynomial(size, _ERF)).apply("copysign", x)


def normal_cdf(x: Expr) -> Expr:
    """In float32 its error is bounded as that of `(1 + erf) / 2` is: absolutely, here by 1.3e-7."""
    if x.dtype is torch.float32:
        return x.apply("function", detail="ndtr")
    return 0.5 * (1 + function("erf", x * math.sqrt(0.5)))


def _rough_exp2(x: Expr) -> tuple[Expr, Expr]:
    """Two factors of 2**x, for a float32 from -127, which gives zero, to 127."""
    form = _FORMATS[x.dtype]
    shifted = x + form.rounder
    return _polynomial(x - (shifted - form.rounder), _EXP2), _two_to(shifted.bits_as(form.integer), x.dtype)


def _ndtr(x: Expr) -> Expr:
    """It takes half the time of `erf`, which has to be accurate near zero too."""
    fraction, scale = _rough_exp2(_polynomial(at_most(abs(x), 6), _NORMAL_TAIL))
    return fma(-fraction, scale, 0.5).apply("copysign", x) + 0.5


def softmax_weight(x: Expr) -> Expr:
    """exp(x) for x <= 0, in half the time. In float32 its error is absolute, so small against exp(0)."""
    return function("softmax_weight", x) if x.dtype is torch.float32 else exp(x)


def _softmax_weight(x: Expr) -> Expr:
    fraction, scale = _rough_exp2(at_least(x * (1 / math.log(2)), -_FORMATS[x.dtype].bias))
    return fraction * scale


def _split(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `f` for which x = (1 + f) * 2**n, where 1 + f is within a factor of sqrt(2) of one."""
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = where(subnormal, x * 2.0**form.fraction, x).bits_as(form.integer)
    power = (bits - x.like(math.sqrt(0.5)).bits_as(form.integer)) >> form.fraction
    f = (bits - (power << form.fraction)).bits_as(x.dtype) - 1
    return power.to(torch.int32).to(x.dtype) - where(subnormal, x.like(form.fraction), 0), f


def _with_limits_of_log(x: Expr, result: Expr) -> Expr:
    return where((x > 0) & (x < INF), result, where(x.eq(0), -INF, where(x < 0, math.nan, x)))


def _log(x: Expr) -> Expr:
    form, (n, f) = _FORMATS[x.dtype], _split(x)
    # log(1 + f) = 2 atanh(s) = f - s * (f - the series' tail)
    s = f / (f + 2)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    return _with_limits_of_log(x, fma(n, form.ln2_high, fma(s, tail - f, n * form.ln2_low) + f))


def _log1p(x: Expr) -> Expr:
    u = x + 1  # the quotient makes up for the rounding in this sum
    return where(u.eq(1) | u.eq(INF), x, _log(u) * (x / (u - 1)))


def _wide_log(x: Expr) -> Expr:
    """The logarithm of a float32 as a float64, to 34 bits. It is right only for finite positive numbers."""
    n, f = (part.to(torch.float64) for part in _split(x))
    s = f / (f + 2)
    return fma(s, _polynomial(s * s, [2 / (2 * k + 1) for k in range(6)]), n * math.log(2))


def _log_to_base(base: int) -> Callable[[Expr], Expr]:
    """It is rounded once, so that powers of the base give whole numbers."""
    return lambda x: _with_limits_of_log(x, (_wide_log(x) * (1 / math.log(base))).to(x.dtype))


def _pow(x: Expr, y: Expr) -> Expr:
    base, form = abs(x), _FORMATS[torch.float64]
    exponent = y.to(torch.float64) * _wide_log(base)
    n = fma(exponent, 1 / math.log(2), form.rounder) - form.rounder
    r, n = fma(n, -math.log(2), exponent).to(x.dtype), n.to(x.dtype)
    is_extreme = base.eq(0) | base.eq(INF) | ~(abs(n) < 200)
    extreme = where((base > 1) ^ (y < 0), x.like(INF), 0)
    size = where(is_extreme, extreme, _scaled(_small_expm1(r), n.to(torch.int32)))
    size = where(base.is_nan() | y.is_nan(), math.nan, size)
    size = where(y.eq(0) | base.eq(1) & (x.eq(1) | ~y.is_nan()), 1, size)
    is_whole = y.apply("floor").eq(y)
    is_odd = is_whole & (y * 0.5).apply("floor").ne(y * 0.5)
    return where((x < 0) & (x > -INF) & ~is_whole, math.nan, where(is_odd, size.apply("copysign", x), size))


def _fmod(x: Expr, y: Expr) -> Expr:
    """Exact in float64, while that holds the quotient's whole part. Rounding may make it one too large."""
    size, divisor = abs(x).to(torch.float64), abs(y).to(torch.float64)
    quotient = (size / divisor).apply("trunc")
    rest = fma(-quotient, divisor, size)
    rest = where(rest < 0, rest + divisor, rest).to(x.dtype).apply("copysign", x)
    return _libm_if("fmod", (quotient >= 2.0**53) | abs(y).eq(INF), rest, x, y)


def _hypot(x: Expr, y: Expr) -> Expr:
    a, b = x.to(torch.float64), y.to(torch.float64)
    return where(abs(x).eq(INF) | abs(y).eq(INF), INF, fma(a, a, b * b).apply("sqrt").to(x.dtype))


# Hyperbolic functions


def _half_exp(x: Expr) -> Expr:
    """Half of exp(x), which is finite a little further."""
    root = _exp(x * 0.5)
    return root * 0.5 * root


def _sinh(x: Expr) -> Expr:
    e = _moderate_expm1(at_most(abs(x), _SATURATED))
    return where(abs(x) > _SATURATED, _half_exp(abs(x)), 0.5 * (e + e / (e + 1))).apply("copysign", x)


def _cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _log_of_twice_or(x: Expr, moderate: Expr) -> Expr:
    """`log1p(moderate)`, or `log(2 * x)` where x is so large that the two agree."""
    is_large = x > 2.0**30
    return _log1p(where(is_large, x - 1, moderate)) + where(is_large, x.like(math.log(2)), 0)


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    moderate = size + size * size / (1 + fma(size, size, 1).apply("sqrt"))
    return _log_of_twice_or(size, moderate).apply("copysign", x)


def _acosh(x: Expr) -> Expr:
    return where(x < 1, math.nan, _log_of_twice_or(x, x - 1 + ((x - 1) * (x + 1)).apply("sqrt")))


def _atanh(x: Expr) -> Expr:
    return (0.5 * _log1p(2 * abs(x) / (1 - abs(x)))).apply("copysign", x)


# Trigonometric functions


def _libm_if(name: str, is_rare: Expr, usual: Expr, *arguments: Expr) -> Expr:
    return Expr("libm_if", usual.dtype, (is_rare, usual, *arguments), name)


def _quadrant(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The bits `n`, and the sine and cosine of `r`, for which abs(x) = r + n * pi / 2."""
    rounder, r = _FORMATS[x.dtype].rounder, abs(x)
    shifted = fma(r, 2 / math.pi, rounder)
    for part in _QUARTER_TURN:
        r = fma(shifted - rounder, -part, r)
    sine = fma(r * r * r, _polynomial(r * r, _SINE), r)
    return shifted.bits_as(torch.int32), sine, _polynomial(r * r, [1, -0.5, *_COSINE])


def _negated_if(x: Expr, sign_bit: Expr) -> Expr:
    return (x.bits_as(torch.int32) ^ (sign_bit & 1 << 31)).bits_as(x.dtype)


def _sin(x: Expr) -> Expr:
    n, sine, cosine = _quadrant(x)
    value = _negated_if(where((n & 1).eq(0), sine, cosine), (n << 30) ^ x.bits_as(torch.int32))
    return _libm_if("sin", abs(x) > _MAX_ANGLE, value, x)


def _cos(x: Expr) -> Expr:
    n, sine, cosine = _quadrant(x)
    value = _negated_if(where((n & 1).eq(0), cosine, sine), (n + 1) << 30)
    return _libm_if("cos", abs(x) > _MAX_ANGLE, value, x)


def _tan(x: Expr) -> Expr:
    n, sine, cosine = _quadrant(x)
    is_even = (n & 1).eq(0)
    ratio = where(is_even, sine, cosine) / where(is_even, cosine, sine)
    return _libm_if("tan", abs(x) > _MAX_ANGLE, _negated_if(ratio, (n << 31) ^ x.bits_as(torch.int32)), x)


def _other_side(x: Expr) -> Expr:
    """Of a right triangle whose hypotenuse is 1."""
    return ((1 - x) * (1 + x)).apply("sqrt")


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
    "ndtr": _ndtr,
    "softmax_weight": _softmax_weight,
    "log": _log,
    "log1p": _log1p,
    "exp2": _exp2,
    "log2": _log_to_base(2),
    "log10": _log_to_base(10),
    "pow": _pow,
    "fmod": _fmod,
    "hypot": _hypot,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "sin": _sin,
    "cos": _cos,
    "tan": _tan,
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": lambda x: _atan2(x, x.like(1)),
    "atan2": _atan2,
}
