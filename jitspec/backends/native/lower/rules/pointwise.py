"""Elementwise operators. Most rules are only a formula."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from .....core.ir import need
from .....core.sizes import Size, same, surely_at_most
from ...codegen import target
from ...ir.expressions import (
    COUNTING,
    HALVES,
    INF,
    Expr,
    at_least,
    at_most,
    constant,
    fma,
    in_order,
    load,
    maximum,
    minimum,
    where,
)
from ...ir.functions import exp, function, log, normal_cdf, rsqrt, sigmoid, softmax_weight, tanh
from ...ir.views import View
from ..builder import Builder, Rule, shape_of
from .elementwise import Context, Dtype, Elementwise, Formula, Numbers

# Arithmetic


# Torch's vector loop takes two vectors at a time, so at least this many halves (NEON's vectors hold 8).
_FEWEST_VECTOR_HALVES = 16


def _is_short_tensor_scalar() -> bool:
    """Whether torch's scalar loop takes a tensor that fills no vectors. It does in 2.13, and not in 2.16."""
    nans = torch.full((2,), math.nan, dtype=torch.float32, device="cpu")
    return bool(torch.ops.aten.hardtanh_backward(nans, nans, 0, 1)[0].isnan())  # the vector loop gives 0


def _add_scaled(context: Context, a: Expr, b: Expr, alpha: Any) -> Expr:
    """With halves, torch's scalar loop rounds the product and its vector loop does not."""
    if context.dtype in HALVES:
        elements = math.prod(shape_of(a + b))
        if type(elements) is int and elements < _FEWEST_VECTOR_HALVES and _is_short_tensor_scalar():
            return a + (b * alpha).to(context.dtype)
    return fma(b, alpha, a)


def _is_one(alpha: Any) -> bool:
    return type(alpha) is not Expr and alpha == 1


def _add(context: Context, a: Expr, b: Any, alpha: Any = 1) -> Expr:
    if a.dtype is torch.bool:
        return a | (a.like(b) & alpha)
    return a + b if _is_one(alpha) else _add_scaled(context, a, a.like(b), alpha)


def _subtract(context: Context, a: Expr, b: Any, alpha: Any = 1) -> Expr:
    return a - b if _is_one(alpha) else _add_scaled(context, a, a.like(b), -alpha)


def _subtract_from(context: Context, a: Expr, b: Any, alpha: Any = 1) -> Expr:
    return _subtract(context, a.like(b), a, alpha)


def _is_positive_size(x: Expr) -> bool:
    is_size = x.op == "load" and x.view.buffer is COUNTING and not x.view.shape and not x.args
    return is_size and surely_at_most(1, x.view.offset)


def _safe_divisor(builder: Builder, a: Expr, b: Any) -> Expr:
    """Integer division traps on zero, and on the most negative number over -1."""
    b = a.like(b)
    if _is_positive_size(b):
        return b
    if b.op != "constant":
        builder.require(b.ne(0))
    return where(b.eq(0) | b.eq(-1) if a.dtype.is_signed else b.eq(0), 1, b)


def _fmod(context: Context, a: Expr, b: Any) -> Expr:
    if not a.is_float:
        return a % _safe_divisor(context.builder, a, b)
    b = a.like(b)
    is_large = b.op == "constant" and isinstance(b.detail, float) and abs(b.detail) >= 1
    if context.dtype is not torch.float16 and not is_large:
        # Where the quotient overflows, torch's vector loop gives NaN and its scalar loop the remainder.
        may_overflow = abs(a) > abs(b) * (torch.finfo(a.dtype).max / 2)
        context.builder.require(~may_overflow | b.eq(0) | abs(a).eq(INF), declines=True)
    return function("fmod", a, b)


def _signs_differ(rest: Expr, b: Any) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (rest.like(b) < 0))


def _remainder(context: Context, a: Expr, b: Any) -> Expr:
    rest = _fmod(context, a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def _divide(context: Context, a: Expr, b: Any, rounding_mode: str | None = None) -> Expr:
    b = a.like(b)
    if rounding_mode is None:
        return a / b
    # Torch divides by a single number in float32. Otherwise its vector and scalar loops round differently.
    is_single = math.prod(shape_of(b)) == 1
    need(is_single or context.dtype not in HALVES, "it rounds a quotient of half-precision tensors")
    if not a.is_float:
        divisor = _safe_divisor(context.builder, a, b)
        quotient = where(b.eq(-1), -a, a / divisor) if a.dtype.is_signed else a / divisor
        return quotient if rounding_mode == "trunc" else quotient - _signs_differ(a % divisor, b)
    if rounding_mode == "trunc":
        return (a / b).apply("trunc")
    rest = function("fmod", a, b)  # as in Python's float floor division
    quotient = (a - rest) / b - _signs_differ(rest, b)
    floor = quotient.apply("floor")
    floor = where(quotient.eq(0), a.like(0).apply("copysign", a / b), floor + (quotient - floor > 0.5))
    return where(b.eq(0), a / b, floor)


def _power(context: Context, a: Expr, exponent: Any) -> Expr:
    if type(exponent) is not Expr and a.dtype is not torch.bool:
        # Torch has formulas for these, except in float16. There they must give what `pow` does.
        is_pow = context.dtype is torch.float16
        square = a * a if is_pow else (a * a).to(context.dtype)
        if exponent in (0, 1, 2, 3):
            return {0: a.like(1), 1: a, 2: a * a, 3: square * a}[exponent]
        if a.is_float and exponent in (-1, -2):
            return 1 / (a if exponent == -1 else square)
        if a.is_float and exponent in (0.5, -0.5):
            root = (where(a.eq(-INF), INF, a + 0) if is_pow else a).apply("sqrt")  # -0 + 0 is 0
            return root if exponent > 0 else 1 / root
    need(a.is_float, "it raises an integer to a general power")
    power = function("pow", a, exponent)
    is_number = type(exponent) is Expr and any(
        e.op == "load" and e.view.is_python_float for e in in_order([exponent])
    )
    if is_number and context.dtype is not torch.float16:  # the formulas that differ at -inf and -0
        root = a.apply("sqrt")
        return where(exponent.eq(0.5), root, where(exponent.eq(-0.5), 1 / root, power))
    return power


def _may_be_nan(bound: Expr | float) -> bool:
    return isinstance(bound, Expr) or math.isnan(bound)


def _clamp(x: Expr, low: Any = None, high: Any = None) -> Expr:
    # `at_least` and `at_most` are cheaper, but only `maximum` and `minimum` pass on a NaN in the bound.
    if low is not None:
        x = maximum(x, low) if _may_be_nan(low) else at_least(x, low)
    if high is not None:
        x = minimum(x, high) if _may_be_nan(high) else at_most(x, high)
    return x


def _lerp(start: Expr, end: Expr, weight: Any) -> Expr:
    weight = start.like(weight)
    is_near_start = abs(weight) < 0.5
    return fma(where(is_near_start, weight, weight - 1), end - start, where(is_near_start, start, end))


def _rounding(op: str) -> Formula:
    def formula(x: Expr, decimals: int = 0) -> Expr:
        need(decimals == 0, "it rounds to decimals")
        return x.apply(op) if x.is_float else x

    return formula


def _shift(shift: Callable[[Expr, Expr], Expr], keeps_sign: bool) -> Formula:
    def formula(a: Expr, b: Any) -> Expr:
        b, last = a.like(b), 8 * a.dtype.itemsize - 1
        too_far = (b < 0) | (b > last)
        shifted = shift(a, where(too_far, last, b))
        return shifted if keeps_sign and a.dtype.is_signed else where(too_far, 0, shifted)

    return formula


lower_add = Elementwise(_add, dtype=Dtype.COMMON, must_fit=2, takes_context=True)
lower_sub = Elementwise(_subtract, dtype=Dtype.COMMON, must_fit=2, takes_context=True)
lower_rsub = Elementwise(_subtract_from, dtype=Dtype.COMMON, must_fit=2, takes_context=True)
lower_mul = Elementwise(lambda a, b: a & b if a.dtype is torch.bool else a * b, numbers=Numbers.EXACT_FACTOR)
lower_mul_by_rounded = Elementwise(lower_mul.formula)
lower_div = Elementwise(_divide, numbers=Numbers.EXACT_FACTOR, takes_context=True)
lower_floor_divide = Elementwise(
    functools.partial(_divide, rounding_mode="floor"),
    numbers=Numbers.EXACT_FACTOR,
    takes_context=True,
)
lower_remainder = Elementwise(_remainder, takes_context=True)
lower_fmod = Elementwise(_fmod, takes_context=True)
lower_pow = Elementwise(_power, takes_context=True, floats_must_fit=True)
lower_neg = Elementwise(operator.neg)
lower_abs = Elementwise(abs)
lower_reciprocal = Elementwise(lambda x: 1 / x)
lower_sqrt = Elementwise(lambda x: x.apply("sqrt"))
lower_rsqrt = Elementwise(rsqrt)
lower_sign = Elementwise(lambda x: x if x.dtype is torch.bool else x.like(x > 0) - (x < 0))
lower_copysign = Elementwise(lambda a, b: a.apply("copysign", b))
lower_floor = Elementwise(_rounding("floor"))
lower_ceil = Elementwise(_rounding("ceil"))
lower_trunc = Elementwise(_rounding("trunc"))
lower_round = Elementwise(_rounding("roundeven"))
lower_frac = Elementwise(lambda x: x - x.apply("trunc"))
lower_maximum = Elementwise(maximum)
lower_minimum = Elementwise(minimum)
lower_fmax = Elementwise(lambda a, b: where(a.is_nan(), b, at_least(a, b)))
lower_fmin = Elementwise(lambda a, b: where(a.is_nan(), b, at_most(a, b)))
lower_clamp = Elementwise(_clamp, floats_must_fit=True)
lower_clamp_max = Elementwise(lambda x, high: _clamp(x, None, high), floats_must_fit=True)
lower_lerp = Elementwise(_lerp, numbers=Numbers.EXACT, floats_must_fit=True)
lower_addcmul = Elementwise(
    lambda x, a, b, value=1: fma(a * value, b, x), numbers=Numbers.EXACT, floats_must_fit=True
)
lower_addcdiv = Elementwise(
    lambda x, a, b, value=1: x + a * value / b, numbers=Numbers.EXACT, floats_must_fit=True
)
lower_deg2rad = Elementwise(lambda x: x * (math.pi / 180))
lower_rad2deg = Elementwise(lambda x: x * (180 / math.pi))

# Comparisons and logic

lower_eq = Elementwise(Expr.eq, dtype=Dtype.COMMON)
lower_ne = Elementwise(Expr.ne, dtype=Dtype.COMMON)
lower_lt = Elementwise(operator.lt, dtype=Dtype.COMMON)
lower_le = Elementwise(operator.le, dtype=Dtype.COMMON)
lower_gt = Elementwise(operator.gt, dtype=Dtype.COMMON)
lower_ge = Elementwise(operator.ge, dtype=Dtype.COMMON)
lower_bitwise_and = Elementwise(operator.and_)
lower_bitwise_or = Elementwise(operator.or_)
lower_bitwise_xor = Elementwise(operator.xor)
lower_logical_and = Elementwise(operator.and_, dtype=Dtype.BOOL)
lower_logical_or = Elementwise(operator.or_, dtype=Dtype.BOOL)
lower_logical_xor = Elementwise(operator.xor, dtype=Dtype.BOOL)
lower_bitwise_not = Elementwise(operator.invert)
lower_logical_not = Elementwise(operator.invert, dtype=Dtype.BOOL)
lower_bitwise_left_shift = Elementwise(_shift(operator.lshift, keeps_sign=False))
lower_bitwise_right_shift = Elementwise(_shift(operator.rshift, keeps_sign=True))
lower_where = Elementwise(where, mask=0)
lower_masked_fill = Elementwise(lambda x, mask, value: where(mask, value, x), mask=1, must_fit=2)


def _float_test(formula: Formula) -> Rule:
    def lower(builder: Builder, out: View, x: View) -> None:
        builder.store(out, formula(load(x)) if x.dtype.is_floating_point else False)

    return lower


lower_isnan = _float_test(Expr.is_nan)
lower_isinf = _float_test(lambda x: abs(x).eq(INF))
lower_isposinf = _float_test(lambda x: x.eq(INF))
lower_isneginf = _float_test(lambda x: x.eq(-INF))


def lower_nan_to_num(builder: Builder, out: View, view: View, nan: Any, high: Any, low: Any) -> None:
    x = load(view)
    if x.is_float:
        largest = torch.finfo(view.dtype).max
        finite = where(x.eq(-INF), -largest if low is None else low, x)
        x = where(x.is_nan(), nan or 0, where(x.eq(INF), largest if high is None else high, finite))
    builder.store(out, x)


# Functions


def _function(name: str) -> Elementwise:
    return Elementwise(functools.partial(function, name))


def _hyperbolic(name: str) -> Elementwise:
    def formula(context: Context, x: Expr) -> Expr:
        if context.dtype is not torch.float16:
            # Torch's vector loop overflows where `exp` does, and its scalar loop only log(2) further.
            limit = math.log(torch.finfo(x.dtype).max)
            context.builder.require(~((abs(x) > limit - 1) & (abs(x) < limit + 1)), declines=True)
        return function(name, x)

    return Elementwise(formula, takes_context=True)


lower_exp = _function("exp")
lower_expm1 = _function("expm1")
lower_log = _function("log")
lower_log1p = _function("log1p")
lower_tanh = _function("tanh")
lower_sigmoid = _function("sigmoid")
lower_erf = _function("erf")
lower_sin = _function("sin")
lower_cos = _function("cos")
lower_tan = _function("tan")
lower_asin = _function("asin")
lower_acos = _function("acos")
lower_atan = _function("atan")
lower_atan2 = _function("atan2")
lower_sinh = _hyperbolic("sinh")
lower_cosh = _hyperbolic("cosh")
lower_asinh = _function("asinh")
lower_acosh = _function("acosh")
lower_atanh = _function("atanh")
lower_erfc = _function("erfc")
lower_hypot = _function("hypot")
lower_exp2 = _function("exp2")


def _log_to_base(base: int) -> Elementwise:
    def formula(context: Context, x: Expr) -> Expr:
        is_half = context.dtype in HALVES  # rounding then hides the error of the shorter way
        return log(x) * (1 / math.log(base)) if is_half else function(f"log{base}", x)

    return Elementwise(formula, takes_context=True)


lower_log2 = _log_to_base(2)
lower_log10 = _log_to_base(10)


def _xlogy(context: Context, x: Expr, y: Any) -> Expr:
    y = x.like(y)
    return where(x.eq(0) & ~y.is_nan(), 0, x * log(y).to(context.dtype))


lower_xlogy = Elementwise(_xlogy, takes_context=True)

# Activations, and the operators that autograd uses for their gradients

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715  # of the tanh approximation
_MANY_GELUS = 1 << 16  # these repay oneDNN's set-up


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(fma(x * x * x, _GELU_CUBIC, x) * _GELU_SCALE))
    return x * normal_cdf(x)


def _lone_gelu(context: Context, x: Expr, approximate: str = "none") -> Expr:
    # Torch has oneDNN's shorter formula. Only looking up coefficients beats it.
    if approximate == "none" and x.dtype is torch.float32 and not target.host().has_lookups:
        context.builder.leave_if_alone(math.prod(shape_of(x)), _MANY_GELUS)
    return overflowing_gelu(x, context.dtype) if approximate == "none" else gelu(x, approximate)


def overflowing_gelu(x: Expr, dtype: torch.dtype) -> Expr:
    """Like torch's for a tensor of `dtype`, also at the largest numbers."""
    if not _gelu_overflows(x, dtype):
        return gelu(x)
    return where(x > torch.finfo(x.dtype).max / 2, INF - x, gelu(x))


def _gelu_overflows(x: Expr, dtype: torch.dtype) -> bool:
    """Whether torch's gives NaN for infinity, and infinity for the upper half of the finite numbers.

    oneDNN's does with AVX-512. Torch calls it, where enabled, for a contiguous tensor of several elements.
    """
    if x.op != "load" or same(x.view.numel, 1) or not x.view.is_contiguous():
        return False
    return math.isnan(torch.nn.functional.gelu(torch.full((2,), INF, dtype=dtype, device="cpu"))[0])


def _gelu_backward(context: Context, grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        t = tanh(fma(x * x * x, _GELU_CUBIC, x) * _GELU_SCALE)
        return grad * 0.5 * (1 + t + x * (1 - t * t) * fma(x * x, 3 * _GELU_CUBIC, 1) * _GELU_SCALE)
    if context.dtype is torch.bfloat16:
        context.builder.leave_if_alone(math.prod(shape_of(x)))
    density = softmax_weight(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * fma(x, density, normal_cdf(x))


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    return where(x * beta > threshold, x, function("log1p", exp(x * beta)) / beta)


def _softplus_backward(grad: Expr, x: Expr, beta: float, threshold: float) -> Expr:
    z = exp(x * beta)
    return where(x * beta > threshold, grad, grad * z / (z + 1))


def _elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return where(x > 0, x * scale, function("expm1", x * input_scale) * (alpha * scale))


def _softshrink(context: Context, x: Expr, limit: float) -> Expr:
    is_rounded = context.dtype in HALVES and _softshrink_rounds_its_limit(context.dtype)
    bound = constant(limit, context.dtype) if is_rounded else limit
    zero = x * 0  # or NaN
    if x.op == "load" and x.view.contiguous_dim() is not None and _softshrink_drops_signs(context.dtype):
        zero = fma(x, 0, _by_length(x, x.like(-0.0), x.like(0.0)))  # adding -0 keeps a sign
    return where(x > bound, x - bound, where(x < -bound, x + bound, zero))


def _softshrink_drops_signs(dtype: torch.dtype) -> bool:
    """Whether torch's vector loop gives +0 for a small negative number. Its scalar loop gives -0."""
    small = torch.full((128,), -0.1, dtype=dtype, device="cpu")
    return not torch.nn.functional.softshrink(small)[0].signbit()


def _softshrink_rounds_its_limit(dtype: torch.dtype) -> bool:
    """Torch 2.14 does and 2.13 does not. In both half types, 0.3 is rounded up."""
    return not torch.nn.functional.softshrink(torch.full((1,), 0.3, dtype=dtype, device="cpu"), 0.3).item()


def _by_length(x: Expr, short: Expr, long: Expr) -> Expr:
    """`short` if torch's scalar loop takes all of `x`. Some vector loops differ on NaN or on -0."""
    count, least = math.prod(shape_of(x)), 64 // x.dtype.itemsize  # two 256-bit vectors at a time
    if surely_at_most(least, count) or not _is_short_tensor_scalar():
        return long
    return where(constant(count, torch.int64) < least, short, long) if type(count) is Size else short


def _elu_backward(
    grad: Expr, alpha: float, scale: float, input_scale: float, is_result: bool, x: Expr
) -> Expr:
    inner, size = grad * input_scale, alpha * scale
    negative = inner * (x + size) if is_result else inner * size * exp(x * input_scale)
    return where(_by_length(x, x <= 0, ~(x > 0)), negative, grad * scale)


def _hardtanh_backward(grad: Expr, x: Expr, low: float, high: float) -> Expr:
    return _by_length(x, where((x <= low) | (x >= high), 0, grad), where((x > low) & (x < high), grad, 0))


def _sigmoid_backward(context: Context, grad: Expr, y: Expr) -> Expr:
    steps = y.dtype if context.dtype is torch.bfloat16 else context.dtype  # torch rounds each in float16
    return (grad * (1 - y).to(steps)).to(steps) * y


def _silu_backward(grad: Expr, x: Expr) -> Expr:
    s = sigmoid(x)
    return grad * s * fma(x, 1 - s, 1)


def _leaky(x: Expr, slope: Any = 0.01) -> Expr:
    return where(x > 0, x, x * slope)


lower_relu = Elementwise(lambda x: at_least(x, 0))
lower_leaky_relu = Elementwise(_leaky, numbers=Numbers.EXACT)
lower_gelu = Elementwise(_lone_gelu, takes_context=True)
lower_silu = Elementwise(lambda x: x * sigmoid(x))
lower_mish = Elementwise(lambda x: x * tanh(function("log1p", exp(x))))
lower_softplus = Elementwise(_softplus, numbers=Numbers.EXACT)
lower_elu = Elementwise(_elu, numbers=Numbers.EXACT)
lower_celu = Elementwise(lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha), numbers=Numbers.EXACT)
lower_hardsigmoid = Elementwise(lambda x: _clamp(x + 3, 0, 6) / 6)
lower_hardswish = Elementwise(lambda x: x * _clamp(x + 3, 0, 6) / 6)
lower_softshrink = Elementwise(_softshrink, numbers=Numbers.EXACT, takes_context=True)
lower_hardshrink = Elementwise(lambda x, limit: where(abs(x) <= limit, 0, x))
lower_threshold = Elementwise(
    lambda x, threshold, value: where(x <= threshold, value, x), numbers=Numbers.EXACT
)
lower_tanh_backward = Elementwise(lambda grad, y: grad * (1 - y * y))
lower_sigmoid_backward = Elementwise(_sigmoid_backward, takes_context=True)
lower_threshold_backward = Elementwise(
    lambda grad, x, threshold: where(x <= threshold, 0, grad), numbers=Numbers.EXACT
)
lower_leaky_relu_backward = Elementwise(
    lambda grad, x, slope, _: where(x > 0, grad, grad * slope), numbers=Numbers.EXACT
)
lower_hardtanh_backward = Elementwise(_hardtanh_backward, numbers=Numbers.EXACT)
lower_softplus_backward = Elementwise(_softplus_backward, numbers=Numbers.EXACT)
lower_gelu_backward = Elementwise(_gelu_backward, takes_context=True)
lower_elu_backward = Elementwise(_elu_backward, numbers=Numbers.EXACT)
lower_silu_backward = Elementwise(_silu_backward)


def lower_prelu_backward(builder: Builder, out: tuple[View, View], grad: View, x: View, weight: View) -> None:
    is_positive = load(x) > 0
    builder.store(out[0], where(is_positive, load(grad), load(grad) * load(weight)))
    builder.store(out[1], where(is_positive, 0, load(grad) * load(x)))


def lower_rrelu(
    builder: Builder, out: View, x: View, noise: View, low: float, high: float, training: bool, _: Any
) -> None:
    need(not training, "it uses the RNG")
    builder.store(out, _leaky(load(x), (low + high) / 2))


def lower_rrelu_backward(
    builder: Builder,
    out: View,
    grad: View,
    x: View,
    noise: View,
    low: float,
    high: float,
    training: bool,
    _: bool,
) -> None:
    slope = load(noise) if training else where(load(x) > 0, 1, load(x).like((low + high) / 2))
    builder.store(out, load(grad) * slope)


def lower_glu(builder: Builder, out: View, x: View, dim: int) -> None:
    value, gate = x.chunks(2, dim)
    builder.store(out, load(value) * sigmoid(load(gate)))


def lower_log_sigmoid_backward(builder: Builder, out: View, grad: View, x: View, decay: View) -> None:
    need(same(decay.shape, x.shape), "it has no buffer from the forward pass")
    slope = load(decay) / (1 + load(decay))
    builder.store(out, where(load(x) < 0, 1 - slope, slope) * load(grad))


def lower_log_sigmoid(builder: Builder, out: tuple[View, View], view: View) -> None:
    x = load(view)
    builder.store(out[1], exp(-abs(x)))
    builder.store(out[0], at_most(x, 0) - function("log1p", exp(-abs(x))))
