"""A call that enters a mode is guarded under its caller's."""

import contextlib

import pytest
import torch
from checks import assert_native, assert_same, counted
from torch import nn

import jitspec

MODES = {
    "grad": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "none": contextlib.nullcontext,
}


@pytest.mark.parametrize("inner", ["grad", "no_grad", "inference", "autocast"])
@pytest.mark.parametrize("outer", ["none", "no_grad", "inference", "autocast"])
def test_weights_first_read_under_an_inner_mode(outer, inner):
    torch.manual_seed(0)
    net, x = nn.Linear(3, 2), torch.randn(4, 3)

    def f(x):
        with MODES[inner]():
            goal = net(x).tanh()
        return goal, (net(x) - goal).square().mean()

    fast = jitspec.jit(f)
    for expect in ("miss", "hit", "hit", "hit"):
        with MODES[outer]():
            got, want = counted(fast, x, expect=expect), f(x)
        assert_same(got, want)
        for ours, theirs in zip(got, want, strict=True):
            assert ours.is_inference() == theirs.is_inference()
            if theirs.requires_grad:
                gradients = [
                    torch.autograd.grad(y.sum(), net.weight, retain_graph=True) for y in (ours, theirs)
                ]
                assert_same(*gradients, atol=1e-2, rtol=1e-2)  # autocast rounds them to bfloat16
    assert_native(fast, whole=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_decorator_under_grad_mode_is_native(mode):
    net, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), torch.randn(1, 3)
    act = mode()(lambda x: net(x))
    fast = jitspec.jit(act)
    for expect in ("miss", "hit", "hit", "hit"):
        got = counted(fast, x, expect=expect)
        assert_same(got, act(x))
        assert got.is_inference() == act(x).is_inference()
    assert_native(fast)


def test_a_call_sees_its_callers_autocast_cache():
    fast, x = jitspec.jit(lambda x: x + torch.is_autocast_cache_enabled()), torch.zeros(2)
    for enabled in (True, True, True, False, False, True):
        with torch.autocast("cpu", cache_enabled=enabled):
            assert_same(fast(x), x + enabled)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_teacher_inside_a_training_call_is_native(mode):
    torch.manual_seed(0)
    student, teacher = nn.Linear(3, 2), nn.Linear(3, 2)

    def loss(x):
        with mode():
            goal = teacher(x).tanh()
        return (student(x) - goal).square().mean(), goal

    fast = jitspec.jit(loss)
    for expect in ("miss", "hit", "hit", "hit"):
        x = torch.randn(4, 3)
        got, want = counted(fast, x, expect=expect), loss(x)
        assert_same(got, want)
        assert got[1].is_inference() == want[1].is_inference()
        assert_same(*(torch.autograd.grad(y[0], student.weight) for y in (got, want)))
    assert assert_native(fast).backward


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_result_of_an_unrecorded_view_requires_grad(mode):
    torch.manual_seed(0)
    layer = nn.Linear(3, 3)

    def f(x):
        with mode():
            row = layer.weight[0]
        return layer(x), x + row

    fast = jitspec.jit(f)
    for expect in ("miss", "hit", "hit", "hit"):
        x = torch.randn(3)
        assert_same(counted(fast, x, expect=expect), f(x))


def test_a_decorator_is_applied_inside_the_call():
    """Torch 2.16 gives the wrapper a renamed copy of its code."""

    def function(x):
        @torch.no_grad()
        def scale(v):
            return v.exp()

        return x * scale(x)

    fast, x = jitspec.jit(function, warmup=0), torch.randn(3, requires_grad=True)
    fast(x)
    got, want = counted(fast, x, expect="hit"), function(x)
    assert_same((got, torch.autograd.grad(got.sum(), x)), (want, torch.autograd.grad(want.sum(), x)))
    assert_native(fast)
