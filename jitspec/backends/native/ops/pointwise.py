"""Elementwise operators: one row each."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..builder import Builder, need, rule
from ..expressions import (
    HALVES,
    INF,
    Expr,
    at_least,
    at_most,
    constant,
    fma,
    load,
    maximum,
    minimum,
    where,
    working,
)
from ..functions import exp, function, log, rsqrt, sigmoid, tanh
from ..views import Home, View

Formula = Callable[..., Any]


@functools.cache
def _result_type(a: Any, b: Any, default: torch.dtype) -> torch.dtype:
    """Each operand is a Python type, or a shape and a dtype. The answer depends on the default dtype."""
    examples = (x(1) if isinstance(x, type) else torch.empty(x[0], dtype=x[1], device="cpu") for x in (a, b))
    return torch.result_type(*examples)


def _common_dtype(a: Any, b: Any) -> torch.dtype:
    def kind(x: Any) -> Any:
        if type(x) is not View:
            return type(x)
        return float if x.buffer.home is Home.FLOAT else ((1,) * min(x.rank, 1), x.dtype)

    return _result_type(kind(a), kind(b), torch.get_default_dtype())


def row(names: str, formula: Formula, dtype: str = "result", conditions: tuple[int, ...] = ()) -> None:
    """Register `formula`, which gets tensors as expressions of one dtype, and other arguments as they are.

    That dtype is the "result"'s, the "common" one of the first two arguments, or "bool". With "scaled", a
    single number as second argument is not rounded to a half type first. `conditions` stay boolean.
    """

    def choose(out: View, args: tuple[Any, ...], in_place: bool) -> torch.dtype:
        if dtype == "bool":
            return torch.bool
        is_binary = len(args) > 1 and type(args[1]) is View and 1 not in conditions
        if dtype != "common" and not (in_place and is_binary):
            return out.dtype
        return _common_dtype(*args[:2])

    def operand(position: int, arg: Any, chosen: torch.dtype) -> Any:
        need(type(arg) is not complex, "it has a complex argument")
        if type(arg) is View:
            is_exact = dtype == "scaled" and position == 1 and arg.numel == 1
            return load(arg).to(
                torch.bool if position in conditions else working(chosen) if is_exact else chosen
            )
        if position == 0:
            return constant(arg, chosen)
        return (
            constant(arg, chosen).detail if position == 1 and dtype == "common" and chosen in HALVES else arg
        )

    @rule(*names.split())
    def lower(builder: Builder, out: View, *args: Any) -> None:
        chosen = choose(out, args, builder.in_place)
        operands = [operand(position, arg, chosen) for position, arg in enumerate(args)]
        builder.store(out, formula(*[builder] * hasattr(formula, "checks"), *operands))


def checks(formula: Formula) -> Formula:
    """Marks a formula that takes the builder first, to require something of its arguments."""
    formula.checks = True  # type: ignore[attr-defined]
    return formula


# Arithmetic


def _add(a: Expr, b: Any, alpha: Any = 1) -> Expr:
    if a.dtype is torch.bool:
        return a | (a.like(b) & alpha)
    return a + b if type(alpha) is not Expr and alpha == 1 else fma(a.like(b), alpha, a)


def _subtract(a: Expr, b: Any, alpha: Any = 1) -> Expr:
    return a - b if type(alpha) is not Expr and alpha == 1 else fma(a.like(b), -alpha, a)


def _safe_divisor(builder: Builder, a: Expr, b: Any) -> Expr:
    """Integer division traps on zero, and on the most negative number over -1."""
    b = a.like(b)
    if b.op != "constant":
        builder.require(b.ne(0))
    return where(b.eq(0) | b.eq(-1) if a.dtype.is_signed else b.eq(0), 1, b)


@checks
def _fmod(builder: Builder, a: Expr, b: Any) -> Expr:
    return function("fmod", a, b) if a.is_float else a % _safe_divisor(builder, a, b)


def _signs_differ(rest: Expr, b: Any) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (rest.like(b) < 0))


@checks
def _remainder(builder: Builder, a: Expr, b: Any) -> Expr:
    rest = _fmod(builder, a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


@checks
def _divide(builder: Builder, a: Expr, b: Any, rounding_mode: str | None = None) -> Expr:
    b = a.like(b)
    if rounding_mode is None:
        return a / b
    need(
        not any(type(x) is View and x.dtype in HALVES for x in builder.operands),
        "it rounds a half-precision quotient",
    )
    if not a.is_float:
        divisor = _safe_divisor(builder, a, b)
        quotient = where(b.eq(-1), -a, a / divisor) if a.dtype.is_signed else a / divisor
        return quotient if rounding_mode == "trunc" else quotient - _signs_differ(a % divisor, b)
    if rounding_mode == "trunc":
        return (a / b).apply("trunc")
    rest = function("fmod", a, b)  # as in Python's float floor division
    quotient = (a - rest) / b - _signs_differ(rest, b)
    floor = quotient.apply("floor")
    floor = where(quotient.eq(0), a.like(0).apply("copysign", a / b), floor + (quotient - floor > 0.5))
    return where(b.eq(0), a / b, floor)


def _power(a: Expr, exponent: Any) -> Expr:
    if type(exponent) is not Expr and a.dtype is not torch.bool:
        if exponent in (0, 1, 2, 3):
            return functools.reduce(operator.mul, [a] * int(exponent)) if exponent else a.like(1)
        if a.is_float and exponent in (0.5, -0.5, -1, -2):
            return {0.5: a.apply("sqrt"), -0.5: rsqrt(a), -1: 1 / a, -2: 1 / (a * a)}[exponent]
    need(a.is_float, "it raises an integer to a general power")
    return function("pow", a, exponent)


def _clamp(x: Expr, low: Any = None, high: Any = None) -> Expr:
    for bound, with_tensor, with_number in ((low, maximum, at_least), (high, minimum, at_most)):
        if bound is not None:
            x = with_tensor(x, bound) if type(bound) is Expr or bound != bound else with_number(x, bound)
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


row("add", _add, "common")
row("sub", _subtract, "common")
row("rsub", lambda a, b, alpha=1: _subtract(a.like(b), a, alpha), "common")
row("mul", lambda a, b: a & b if a.dtype is torch.bool else a * b, "scaled")
row("div", _divide, "scaled")
row("floor_divide", checks(lambda builder, a, b: _divide(builder, a, b, "floor")))
row("remainder", _remainder)
row("fmod", _fmod)
row("pow", _power)
row("neg", operator.neg)
row("abs", abs)
row("reciprocal", lambda x: 1 / x)
row("sqrt", lambda x: x.apply("sqrt"))
row("rsqrt", rsqrt)
row("sign sgn", lambda x: x if x.dtype is torch.bool else x.like(x > 0) - (x < 0))
row("copysign", lambda a, b: a.apply("copysign", b))
row("floor", _rounding("floor"))
row("ceil", _rounding("ceil"))
row("trunc", _rounding("trunc"))
row("round", _rounding("roundeven"))
row("frac", lambda x: x - x.apply("trunc"))
row("maximum", maximum)
row("minimum", minimum)
row("fmax", lambda a, b: where(a.is_nan(), b, at_least(a, b)))
row("fmin", lambda a, b: where(a.is_nan(), b, at_most(a, b)))
row("clamp hardtanh clamp_min", _clamp)
row("clamp_max", lambda x, high: _clamp(x, None, high))
row("lerp", _lerp)
row("addcmul", lambda x, a, b, value=1: x + a * value * b)
row("addcdiv", lambda x, a, b, value=1: x + a * value / b)
row("deg2rad", lambda x: x * (math.pi / 180))
row("rad2deg", lambda x: x * (180 / math.pi))

# Comparisons and logic

for _name, _compare in {
    "eq": Expr.eq,
    "ne": Expr.ne,
    **{n: getattr(operator, n) for n in ("lt", "le", "gt", "ge")},
}.items():
    row(_name, _compare, "common")
for _name, _combine in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
    row(f"bitwise_{_name}", _combine)
    row(f"logical_{_name}", _combine, "bool")
row("bitwise_not", operator.invert)
row("logical_not", operator.invert, "bool")
row("bitwise_left_shift __lshift__", _shift(operator.lshift, keeps_sign=False))
row("bitwise_right_shift __rshift__", _shift(operator.rshift, keeps_sign=True))
row("where", lambda condition, a, b: where(condition, a, b), conditions=(0,))
row("masked_fill", lambda x, mask, value: where(mask, value, x), conditions=(1,))


def _test(name: str, formula: Formula) -> None:
    rule(name)(
        lambda builder, out, x: builder.store(out, formula(load(x)) if x.dtype.is_floating_point else False)
    )


_test("isnan", Expr.is_nan)
_test("isinf", lambda x: abs(x).eq(INF))
_test("isposinf", lambda x: x.eq(INF))
_test("isneginf", lambda x: x.eq(-INF))


@rule("nan_to_num")
def _nan_to_num(builder: Builder, out: View, view: View, nan: Any, high: Any, low: Any) -> None:
    x = load(view)
    if x.is_float:
        largest = torch.finfo(view.dtype).max
        finite = where(x.eq(-INF), -largest if low is None else low, x)
        x = where(x.is_nan(), nan or 0, where(x.eq(INF), largest if high is None else high, finite))
    builder.store(out, x)


# Functions

_IN_LIBM = "tan asin acos atan atan2 sinh cosh asinh acosh atanh erfc hypot exp2"
for _name in f"exp expm1 log log1p tanh sigmoid erf sin cos {_IN_LIBM}".split():
    row(_name, functools.partial(function, _name))
row(
    "log2",
    lambda x: function("log2", x) if x.dtype is torch.float64 else log(x.to(torch.float64)) / math.log(2),
)
row(
    "log10",
    lambda x: function("log10", x) if x.dtype is torch.float64 else log(x.to(torch.float64)) / math.log(10),
)
row("xlogy", lambda x, y: where(x.eq(0) & ~x.like(y).is_nan(), 0, x * log(x.like(y))))

# Activations, and the operators that autograd uses for their gradients

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(fma(x * x * x, _GELU_CUBIC, x) * _GELU_SCALE))
    return x * 0.5 * (1 + function("erf", x * math.sqrt(0.5)))


def _gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        t = tanh(fma(x * x * x, _GELU_CUBIC, x) * _GELU_SCALE)
        return grad * 0.5 * (1 + t + x * (1 - t * t) * fma(x * x, 3 * _GELU_CUBIC, 1) * _GELU_SCALE)
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * fma(x, density, 0.5 * (1 + function("erf", x * math.sqrt(0.5))))


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    return where(x * beta > threshold, x, function("log1p", exp(x * beta)) / beta)


def _elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return where(x > 0, x * scale, function("expm1", x * input_scale) * (alpha * scale))


def _elu_backward(
    grad: Expr, alpha: float, scale: float, input_scale: float, is_result: bool, x: Expr
) -> Expr:
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x <= 0, grad * input_scale * slope, grad * scale)


def _silu_backward(grad: Expr, x: Expr) -> Expr:
    s = sigmoid(x)
    return grad * s * fma(x, 1 - s, 1)


def _leaky(x: Expr, slope: Any = 0.01) -> Expr:
    return where(x > 0, x, x * slope)


row("relu", lambda x: at_least(x, 0))
row("leaky_relu _prelu_kernel", _leaky)
row("gelu", gelu)
row("silu", lambda x: x * sigmoid(x))
row("mish", lambda x: x * tanh(function("log1p", exp(x))))
row("softplus", _softplus)
row("elu", _elu)
row("celu", lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha))
row("hardsigmoid", lambda x: _clamp(x + 3, 0, 6) / 6)
row("hardswish", lambda x: x * _clamp(x + 3, 0, 6) / 6)
row("softshrink", lambda x, limit: where(x > limit, x - limit, where(x < -limit, x + limit, x * 0)))
row("hardshrink", lambda x, limit: where(abs(x) <= limit, 0, x))
row("threshold", lambda x, threshold, value: where(x <= threshold, value, x))
row("tanh_backward", lambda grad, y: grad * (1 - y * y))
row("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
row("threshold_backward", lambda grad, x, threshold: where(x <= threshold, 0, grad))
row("leaky_relu_backward", lambda grad, x, slope, _: where(x > 0, grad, grad * slope))
row("hardtanh_backward", lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad))
row("softplus_backward", lambda grad, x, beta, limit: where(x * beta > limit, grad, grad * sigmoid(x * beta)))
row("gelu_backward", _gelu_backward)
row("elu_backward", _elu_backward)
row("silu_backward", _silu_backward)


@rule("_prelu_kernel_backward")
def _prelu_backward(builder: Builder, out: tuple[View, View], grad: View, x: View, weight: View) -> None:
    is_positive = load(x) > 0
    builder.store(out[0], where(is_positive, load(grad), load(grad) * load(weight)))
    builder.store(out[1], where(is_positive, 0, load(grad) * load(x)))


@rule("rrelu_with_noise")
def _rrelu(
    builder: Builder, out: View, x: View, noise: View, low: float, high: float, training: bool, _: Any
) -> None:
    need(not training, "it draws random numbers")
    builder.store(out, _leaky(load(x), (low + high) / 2))


@rule("rrelu_with_noise_backward")
def _rrelu_backward(builder: Builder, out: View, grad: View, x: View, noise: View, *options: Any) -> None:
    low, high, training, _ = options
    slope = load(noise) if training else where(load(x) > 0, 1, load(x).like((low + high) / 2))
    builder.store(out, load(grad) * slope)


@rule("glu")
def _glu(builder: Builder, out: View, x: View, dim: int) -> None:
    value, gate = x.chunks(2, dim)
    builder.store(out, load(value) * sigmoid(load(gate)))


@rule("log_sigmoid_forward")
def _log_sigmoid(builder: Builder, out: tuple[View, View], view: View) -> None:
    x = load(view)
    builder.store(out[1], exp(-abs(x)))
    builder.store(out[0], at_most(x, 0) - function("log1p", exp(-abs(x))))
