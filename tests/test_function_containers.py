"""An `autograd.Function` may change a container that it was given in its backward pass."""

import collections

import torch
from checks import assert_same, counted

import jitspec


class Probe(torch.autograd.Function):
    """Logs its gradient, and scales it by the length of the log."""

    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.append(gradient)
        return gradient * len(ctx.log), None


def test_it_gets_the_callers_deque():
    weight, log = torch.ones(3, requires_grad=True), collections.deque(maxlen=1)
    fast = jitspec.jit(lambda x: (Probe.apply(weight, log) * x).sum())
    for step, expect in enumerate(("miss", "hit", "hit", "hit")):
        x = torch.full((3,), float(step))
        counted(fast, x, expect=expect).backward()
        assert_same(log.pop(), x)


def test_two_calls_share_a_list():
    def twice(x):
        log = []
        return Probe.apply(Probe.apply(x, log), log).sum()

    fast, x = jitspec.jit(twice), torch.ones(3, requires_grad=True)
    for _ in range(4):
        assert_same(torch.autograd.grad(fast(x), x), torch.autograd.grad(twice(x), x))
