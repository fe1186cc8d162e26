"""Custom operators and autograd.Functions, whose Python code a hit runs again."""

import contextlib
import contextvars
import functools
import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, counted
from torch import ones

import jitspec

_names = (f"op{n}" for n in itertools.count())
_library = torch.library.Library("custom", "FRAGMENT")


def decorated(body):
    return torch.library.custom_op(
        f"custom::{next(_names)}", body, mutates_args=(), schema="(Tensor x) -> Tensor"
    )


def registered(body, key="CPU"):
    name = next(_names)
    _library.define(f"{name}(Tensor x) -> Tensor")
    _library.impl(name, body, key)
    return getattr(torch.ops.custom, name)


def composite(body):
    return registered(body, "CompositeImplicitAutograd")


def function(body):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: body(x))
        backward = staticmethod(lambda ctx, gradient: gradient)

    w = ones((), requires_grad=True)
    return lambda x: Custom.apply(x * w).detach()


kinds = pytest.mark.parametrize("kind", [decorated, registered, composite, function])
SIGNS = (1, 1, 1, 1, -1, -1, -1, 1)


def before_a_branch(op):
    def call(x):
        y = op(x)
        return y + 1 if x.sum() > 0 else y - 1

    return call


def run(f):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return [f(sign * ones(2)) for sign in SIGNS]


@kinds
@pytest.mark.parametrize("body", [lambda x: x * 2, lambda x: x + torch.rand(2)])
def test_one_without_effects_hits_before_a_branch(kind, body):
    eager = before_a_branch(kind(body))
    fast = jitspec.jit(eager)
    assert_same(run(fast), run(eager))
    assert jitspec.stats(fast).hits == 6, str(jitspec.explain(fast))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [decorated, registered, composite])
def test_a_kernel_may_compute_with_numpy(kind, mode):
    op = kind(lambda x: torch.from_numpy(np.cumsum(np.sin(x.numpy()) + np.empty(0).size)))
    eager = before_a_branch(op)
    fast = jitspec.jit(eager)
    with mode():
        assert_same(run(fast), run(eager))
    assert jitspec.stats(fast).hits == 6, str(jitspec.explain(fast))


@kinds
@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_other_generators_draw_once(kind, draw):
    eager = before_a_branch(kind(lambda x: x + draw()))
    assert_same(run(jitspec.jit(eager)), run(eager))


@kinds
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("only_if_negative", [False, True])
def test_an_effect_happens_once(kind, mode, only_if_negative):
    log = []

    def body(x):
        if not only_if_negative or x.sum() < 0:
            log.append(None)
        return x.clone()

    fast = jitspec.jit(before_a_branch(kind(body)))
    with mode():
        run(fast)
    assert len(log) == (3 if only_if_negative else 8)


def test_an_effect_on_the_object_of_a_kernel_happens_once():
    class Counter:
        calls = 0

        def kernel(self, x):
            self.calls += 1
            return x.clone()

    counter = Counter()
    run(jitspec.jit(before_a_branch(registered(counter.kernel))))
    assert counter.calls == 8


@kinds
def test_a_write_to_a_tensor_that_is_not_an_argument_happens_once(kind):
    calls = torch.zeros(())
    op = kind(lambda x: x + calls.add_(1))
    fast = jitspec.jit(before_a_branch(lambda x: op(x) + calls.mul_(1)))
    assert run(fast)[-1][0] == 18 and calls == 8


@kinds
@pytest.mark.parametrize("caught", [False, True])
def test_one_that_raises_runs_once(kind, caught):
    log = []

    def body(x):
        if x.sum() < 0:
            log.append(None)
            raise ValueError
        return x.clone()

    op = kind(body)

    def catching(x):
        try:
            return op(x)
        except ValueError:
            raise KeyError from None

    fast = jitspec.jit(catching if caught else lambda x: op(x + 0) * 2)
    for _ in range(4):
        fast(ones(2))
    assert caught or jitspec.stats(fast).hits == 3
    with pytest.raises(KeyError if caught else ValueError):
        fast(-ones(2))
    assert len(log) == 1


@kinds
def test_it_sees_what_the_call_has_set(kind):
    options, variable, scale = {"gain": 1}, contextvars.ContextVar("gain", default=1), ones(())

    def by_dict(x, op=kind(lambda x: x * options["gain"])):  # noqa: B008
        options["gain"] = 2
        y = op(x)
        options["gain"] = 1
        return y

    def by_variable(x, op=kind(lambda x: x * variable.get())):  # noqa: B008
        token = variable.set(2)
        y = op(x)
        variable.reset(token)
        return y

    def by_tensor(x, op=kind(lambda x: x * scale)):  # noqa: B008
        scale.fill_(2)
        y = op(x)
        scale.fill_(1)
        return y

    for eager in (by_dict, by_variable, by_tensor):
        assert_same(run(jitspec.jit(eager)), run(eager))


@kinds
def test_it_hits_after_a_write_that_it_does_not_see(kind):
    state, op = types.SimpleNamespace(), kind(torch.nn.Tanh().forward if kind is function else lambda x: -x)

    @jitspec.jit
    def call(x):
        state.last = x + 1
        return F.nll_loss(op(state.last), torch.tensor(0))

    run(call)
    counted(call, ones(2), expect="hit")
    assert_native(call, whole=False)


class Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.append(gradient.sum())
        return gradient, None


def test_a_function_gets_the_list_itself():
    log, w = [], ones(2, requires_grad=True)
    fast = jitspec.jit(lambda: Probe.apply(w, log).sum())
    for _ in range(5):
        fast().backward()
    assert len(log) == 5 and jitspec.stats(fast).hits == 4


def test_a_function_shares_a_list_that_the_call_made():
    @jitspec.jit
    def call(w):
        log = []
        return Probe.apply(w, log).sum(), log

    for _ in range(5):
        loss, log = call(ones(2, requires_grad=True))
        loss.backward()
        assert len(log) == 1


def test_autocast_reaches_a_kernel():
    op = decorated(lambda x: x[None] @ x[:, None])
    fast = jitspec.jit(lambda x: op(x))
    with torch.autocast("cpu"):
        assert_same(run(fast), run(op))


def test_one_that_writes_to_its_argument_and_returns_a_number():
    @torch.library.custom_op("custom::advance", mutates_args=["total"])
    def advance(total: torch.Tensor, steps: list[int]) -> int:
        total.numpy()[:] += sum(steps)
        return len(steps)

    total = torch.zeros(2)
    fast = jitspec.jit(before_a_branch(lambda x: x * advance(total, [1, 2]) + total))
    assert run(fast)[-1][0] == 27 and total[0] == 24
    assert jitspec.stats(fast).hits == 6, str(jitspec.explain(fast))


def test_a_recorded_kernel_runs_with_autograd_as_in_eager():
    @torch.library.custom_op("custom::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    square = registered(lambda x: x * x)

    def call(x, w):
        bump(x)
        return square(w * x)

    def observe(f):
        x, w = ones(2), ones(2, requires_grad=True)
        with warnings.catch_warnings(action="ignore"):  # that it has no autograd kernel
            return torch.autograd.grad(f(x, w).sum(), w), x._version

    fast = jitspec.jit(call)
    for _ in range(4):
        assert_same(observe(fast), observe(call))


def test_an_operator_that_is_written_in_cpp_hits():
    op = torch.ops.inductor._reinterpret_tensor
    fast = jitspec.jit(lambda x: op(x * 2, [1], [1], 1) + x)
    assert_same(run(fast), run(fast.__wrapped__))
    assert jitspec.stats(fast).hits == 7


@kinds
@pytest.mark.parametrize("inside", [False, True])
def test_one_under_autocast_hits(kind, inside):
    op = kind(lambda x: x[None] @ x[:, None])

    def eager(x):
        with torch.autocast("cpu", torch.bfloat16) if inside else contextlib.nullcontext():
            y = op(x)
        return y, x[None] @ x[:, None]

    fast = jitspec.jit(eager)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
            assert_same(run(fast), run(eager))
    assert jitspec.stats(fast).hits >= 21, str(jitspec.explain(fast))


def test_a_kernel_may_use_the_transforms_and_linear_algebra_of_numpy():
    op = decorated(lambda x: torch.from_numpy(np.linalg.svd(np.fft.fft(x.numpy())[None])[1]))
    fast = jitspec.jit(before_a_branch(op))
    assert_same(run(fast), run(fast.__wrapped__))
    assert jitspec.stats(fast).hits == 6, str(jitspec.explain(fast))


@pytest.mark.parametrize(
    "around",
    [
        lambda op, x: F.nll_loss(op(x), torch.tensor(0)),
        lambda op, x: op(x + torch.rand(2) / 2),
        lambda op, x: F.nll_loss(op(op(x)), torch.tensor(0)),
    ],
)
def test_a_function_that_branches_hits_among_draws_and_steps_that_can_fail(around):
    op = function(lambda x: x * 2 if x.sum() > 0 else x * 3)
    fast = jitspec.jit(lambda x: around(op, x))
    assert_same(run(fast), run(fast.__wrapped__))
    assert jitspec.stats(fast).hits == 6, str(jitspec.explain(fast))


@pytest.mark.parametrize(
    "is_rare", [lambda x: x[0] > 0, lambda x: int(x.argmin()) % 2, lambda x: [0, 1][int(x[0] > 0)]]
)
def test_a_branch_with_an_effect_and_another_shape_runs_once(is_rare):
    log = []

    class Shorten(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if is_rare(x):
                log.append("shortened")
                return x[:1] * 2
            return x * 2

    fast = jitspec.jit(lambda x: Shorten.apply(x) + 1)
    for first in (-1.0, -1.0, -1.0, -1.0, 1.0):
        result = fast(torch.tensor([first, 0.0, 0.5], requires_grad=True))
    assert result.tolist() == [3.0] and log == ["shortened"] and jitspec.stats(fast).hits == 3


WEIGHT = ones(3, requires_grad=True)


class Weigh(torch.autograd.Function):
    """With a `setup_context`, torch binds keywords and defaults, and they get gradients too."""

    forward = staticmethod(lambda x, weight=WEIGHT: x * weight)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: (gradient * 3, gradient * 5))


class DecoratedWeigh(Weigh):
    """Torch finds the default through `__wrapped__`."""

    forward = staticmethod(functools.wraps(Weigh.forward)(lambda *args: Weigh.forward(*args)))


def gradient_of(y):
    return torch.autograd.grad(y.cos().sum(), WEIGHT)[0]


BINDINGS = {
    "default": lambda x: Weigh.apply(x),
    "default behind a decorator": lambda x: DecoratedWeigh.apply(x),
    "keyword": lambda x: Weigh.apply(weight=x, x=WEIGHT.sin()),
    "backward inside": lambda x: gradient_of(Weigh.apply(weight=x, x=WEIGHT.sin())) * WEIGHT,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BINDINGS)
def test_keywords_and_defaults_get_gradients(name, dynamic):
    if not name.startswith("default") and torch.__version__ < "2.13":
        pytest.skip("eager raises, as apply takes no keywords")
    fast = jitspec.jit(BINDINGS[name], dynamic=dynamic, warmup=0)
    for x in torch.randn(5, 3):
        got, want = fast(x), BINDINGS[name](x)
        assert_same((got, gradient_of(got)), (want, gradient_of(want)))
    assert jitspec.stats(fast).hits >= 2, jitspec.explain(fast)
