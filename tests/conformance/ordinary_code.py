"""Ordinary code that has to be served natively."""

import torch
from torch import nn, randn

from .kit import feed, mostly_hits, outcome, repeat


@mostly_hits
def tensor_compared_with_none(jit):
    f = jit(lambda x, h: x if h == None else x + h if h != None else h)  # noqa: E711
    return feed(f, 3, 3) + repeat(lambda: f(randn(3), None))


@mostly_hits
def no_grad_inside_a_call_in_grad_mode(jit):
    net, target = nn.Linear(3, 1), nn.Linear(3, 1)

    @jit
    def loss(x):
        with torch.no_grad():
            goal = target(x)
        return (net(x) - goal).square().mean()

    return repeat(lambda: torch.autograd.grad(loss(randn(4, 3)), net.weight))


@mostly_hits
def chunks_of_recordings_of_every_length(jit):
    f = jit(lambda chunk: chunk.square().mean(1))
    return [outcome(f, randn(1, 64 + n)[:, :64]) for n in range(40)]


@mostly_hits
def straight_through_sample(jit):
    layer = nn.Linear(3, 4)

    @jit
    def sample(x):
        p = layer(x).softmax(-1)
        y = nn.functional.one_hot(p.argmax(-1), 4).float().detach()
        y += p - p.detach()
        return y * torch.arange(4)

    return repeat(lambda: torch.autograd.grad(sample(randn(5, 3)).sum(), layer.weight))
