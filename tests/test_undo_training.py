"""Hits with a compiled backward pass that are abandoned or interrupted."""

import contextlib
import copy

import pytest
import stepping
import torch
import torch.nn.functional as F
from checks import entries
from test_undo import idle_thread

import jitspec
from jitspec.runtime.undo import draws


class Net(torch.nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.linear, self.noise = torch.nn.Linear(3, 3), noise
        self.register_buffer("totals", torch.zeros(2, 3))

    def forward(self, x):
        h = self.noise(self.linear(x))
        self.totals[1] += h.detach()
        return h.tanh() if torch.rand(()) > 0.5 else h * h


NOISES = {
    "dropout": lambda h: F.dropout(h, 0.3),
    "rrelu": lambda h: F.rrelu(h, training=True),
    "rrelu_": lambda h: F.rrelu(h, training=True, inplace=True),
    "gumbel": lambda h: F.gumbel_softmax(h, hard=True),
}


def train(net, call, steps=12):
    torch.manual_seed(0)
    for step in range(steps):
        call(torch.full((3,), step / 7)).sum().backward()
    return net.linear.weight.grad, net.totals, net.totals._version, torch.get_rng_state()


@pytest.mark.parametrize("company", [contextlib.nullcontext, idle_thread])
@pytest.mark.parametrize("name", NOISES)
def test_abandoned_hits_leave_the_gradients_writes_and_draws_of_eager(name, company):
    torch.manual_seed(0)
    net = Net(NOISES[name])
    ours, theirs = copy.deepcopy(net), copy.deepcopy(net)
    fast = jitspec.jit(ours)
    with company():
        torch.testing.assert_close(train(ours, fast), train(theirs, theirs))
    assert jitspec.stats(fast).hits == 10 and all(entry.native.backward for entry in entries(fast))


def test_an_interruption_anywhere_in_a_step_gets_out_and_leaves_the_next_step_right():
    weight = torch.ones(3, requires_grad=True)

    def forward(total, x):
        h = F.dropout(weight * x + 1, 0.3)
        total.add_(1)
        return h.tanh() if (x * total).sum() > 0 else h * h

    def step(function, sign):
        torch.default_generator.manual_seed(0)
        total = torch.zeros(3)
        totals.append(total)
        return torch.autograd.grad(function(total, torch.full((3,), sign)).sum(), weight), total

    fast, totals = jitspec.jit(forward, warmup=0), []
    (expected,), _ = step(forward, 0.5)

    def action():
        step(fast, -0.5)

    def expect_the_other_branch():
        for _ in range(2):
            (gradient,), total = step(fast, 0.5)
            assert gradient.allclose(expected) and total.tolist() == [1] * 3

    with idle_thread():
        action()
        expect_the_other_branch()
        state, points = stepping.process_state(), stepping.points(action)
        for point in points:
            expect_the_other_branch()
            place = stepping.interrupt(action, point, TimeoutError)
            assert stepping.process_state() == state and not draws.waiting, place
            assert totals[-1].tolist() in ([0] * 3, [1] * 3), place
    assert len(points) > 20 and all(entry.native.backward for entry in entries(fast))


@pytest.mark.parametrize("backend", ["replay", "native"])
@pytest.mark.parametrize("company", [contextlib.nullcontext, idle_thread])
def test_an_abandoned_hit_takes_back_the_statistics_of_batch_norm(backend, company):
    def step(net, x):
        h = net(x)
        return h.tanh() if h[0, 0] > 0 else h * h

    def run(call):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        for _ in range(16):
            call(net, torch.randn(8, 3)).sum().backward()
        return net[1].weight.grad, [*net.buffers()], [buffer._version for buffer in net.buffers()]

    fast = jitspec.jit(step, backend=backend)
    with company():
        torch.testing.assert_close(run(fast), run(step))
    assert jitspec.stats(fast).hits == 14
