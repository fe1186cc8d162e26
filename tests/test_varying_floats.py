"""Floats that change between calls: as operands of operators, and in Python's own arithmetic."""

import math

import pytest
import torch
from checks import assert_native, assert_same, counted

import jitspec


def warmed(function, make_args, **options):
    """Jitted, with an entry whose floats vary."""
    fast = jitspec.jit(function, warmup=0, **options)
    for step in range(5):
        fast(*make_args(0.11 + 0.07 * step))
    return fast


def outcome(function, *args):
    try:
        return function(*args)
    except (ArithmeticError, ValueError, RuntimeError) as error:
        return type(error)


def operators(x, y, t):
    return (
        x.add(y, alpha=t),
        x.clone().sub_(y, alpha=-t),
        torch.addcmul(x, x, y, value=t),
        x.clone().addcdiv_(x, y, value=t),
        x.lerp(y, t),
        x.clamp(min=-t, max=t),
        x.clamp(-t, 2.0),
        x.clone().clamp_min_(t),
        y.pow(t),
        torch.pow(t, y),
        torch.add(x, t, alpha=2 * t),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_operators_take_floats_in_every_place(dtype):
    torch.manual_seed(0)
    x, y = torch.randn(64).to(dtype), (torch.rand(64) + 0.5).to(dtype)
    fast = warmed(operators, lambda t: (x, y, t))
    assert_native(fast)
    for t in (0.9, 0.5, 2.0, 1.0, 0.0, -0.5, math.nan):
        assert_same(counted(fast, x, y, t, expect="hit"), operators(x, y, t))


@pytest.mark.parametrize("backend", ["native", "replay"])
def test_a_float_that_does_not_fit_raises_before_any_write(backend):
    def update(x, y, t):
        y.mul_(2)
        x.addcmul_(y, y, value=t)

    fast = warmed(update, lambda t: (torch.ones(5), torch.ones(5), t), backend=backend)
    x, y = torch.ones(5), torch.ones(5)
    with pytest.raises(RuntimeError, match="overflow"):
        fast(x, y, 1e300)
    assert x.eq(1).all() and y.eq(2).all()


def test_a_tensor_in_a_number_s_place_and_a_number_in_a_tensor_s():
    def function(x, rate, t):
        return x.add(x, alpha=-rate), x * torch.tensor(t)

    x = torch.arange(4.0)
    fast = warmed(function, lambda t: (x, torch.tensor(t), t))
    args = x, torch.tensor(0.8), 3.3
    assert_same(counted(fast, *args, expect="hit"), function(*args))
    assert_native(fast)


def test_a_size_as_alpha():
    def function(x):
        return x.add(x, alpha=len(x))

    fast = jitspec.jit(function, warmup=0, dynamic=True)
    fast(torch.ones(5))
    assert_same(counted(fast, torch.ones(9), expect="hit"), function(torch.ones(9)))


FORMULAS = {
    "adam": lambda t: (1 - 0.999**t) ** 0.5 / (1 - 0.9**t),
    "power": lambda t: t**t + math.pow(t, -2) + pow(2, t),
    "quotient": lambda t: -1 / t + abs(t) * 3 - float(t),
    "roots": lambda t: math.sqrt(t) + math.log(t) + math.log2(t),
    "waves": lambda t: math.cos(t) + math.sin(t) * math.tanh(t),
    "growth": lambda t: math.exp(t),
    "bounds": lambda t: (max(t, 0.3), min(0.3, t), max(0.0, -t), max(1, t)),
    "branch": lambda t: t + 1 if math.isfinite(t) and t < 1 else t,
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("source", ["kernel", "argument"])
def test_arithmetic_gives_python_s_bits_and_errors(name, source):
    def function(x, t):
        return FORMULAS[name]((x * 1).item() if source == "kernel" else t)

    def args(t):
        return torch.tensor(t, dtype=torch.float64), t if source == "argument" else None

    fast = warmed(function, args)
    torch.manual_seed(0)
    for t in torch.rand(50, dtype=torch.float64).tolist():
        assert repr(counted(fast, *args(t), expect="hit")) == repr(function(*args(t)))
    for t in (0.0, -0.0, -1.5, -2.0, 1e-320, 800.0, -1e6, 1e308, math.inf, -math.inf, math.nan):
        assert repr(outcome(fast, *args(t))) == repr(outcome(function, *args(t))), t


def test_a_float_that_the_call_rewrites_varies_at_once():
    def decay(x, group):
        group["lr"] *= 0.9
        group["betas"] = (group["betas"][0] + 0.01, 0.5)
        return x * group["lr"] + group["betas"][0]

    ours, theirs = ({"lr": 0.1, "betas": (0.7, 0.5)} for _ in range(2))
    fast, x = jitspec.jit(lambda x: decay(x, ours)), torch.ones(3)
    for expect in ["miss"] * 2 + ["hit"] * 5:
        assert_same(counted(fast, x, expect=expect), decay(x, theirs))
        assert ours == theirs


def test_an_extremum_is_one_of_its_operands():
    def clipped(x, rate, floor):
        return x * rate, max(min(rate, 1.0), floor) is floor

    floor = 0.3
    fast = warmed(clipped, lambda t: (torch.ones(2), t, floor), backend="replay")
    for rate in (0.1, 0.5, 0.1, 0.25):
        assert fast(torch.ones(2), rate, floor)[1] is (rate < floor)
