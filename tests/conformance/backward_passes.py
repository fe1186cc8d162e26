"""Gradients through writes, unused outputs, partial passes and second derivatives."""

import functools

import torch
import torch.nn.functional as F
from stateful_world import plain_scan
from torch import nn, randn
from torch.autograd import grad

import jitspec

from .kit import any_path, eager, must_hit, outcome, repeat


@must_hit
def residual_added_into_an_argument(jit):
    stem, branch = nn.Linear(3, 3), nn.Linear(3, 3)

    @jit
    def add_branch(h, x):
        h += branch(x)
        return h

    def step():
        x = randn(2, 3)
        return grad(add_branch(stem(x), x).sum(), [stem.weight, branch.weight], allow_unused=True)

    return repeat(step, 5)


@must_hit
def padding_zeroed_from_a_tensor_length(jit):
    layer = nn.Linear(3, 3)

    @jit
    def encode(x, length):
        h = layer(x)
        h[length:] = 0
        return h.sum(0)

    return repeat(lambda: grad(encode(randn(5, 3), torch.tensor(2)).sum(), layer.weight), 5)


@any_path
def hidden_state_detached_in_place(jit):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.h = nn.GRUCell(3, 3), torch.zeros(1, 3)

        def forward(self, x):
            self.h.detach_()
            self.h = self.cell(x, self.h)
            return self.h

    model = Recurrent()
    fast = jit(model)
    return repeat(lambda: grad(fast(randn(1, 3)).sum(), model.cell.weight_hh, retain_graph=True), 6)


@must_hit
def loss_on_eigenvalues_only(jit):
    pca = jit(lambda x: tuple(torch.linalg.eigh(x.T @ x)))

    def step():
        x = F.pad(randn(5, 2), (0, 2)).requires_grad_()  # two dead features
        return grad(pca(x)[0].sum(), x)

    return repeat(step, 5)


@must_hit
def noise_shaped_like_an_unused_head(jit):
    mean, spread = nn.Linear(3, 3), nn.Linear(3, 3)

    @jit
    def heads(x):
        m, s = mean(x), spread(x)
        return m + torch.randn_like(s), (m * s).sum()

    return repeat(lambda: grad(heads(randn(2, 3))[0].sum(), spread.weight, allow_unused=True), 5)


@must_hit
def gradient_penalty_after_a_statistics_update(jit):
    critic, centre = nn.Linear(3, 1), torch.zeros(3)
    score = jit(lambda x: critic(x - centre).tanh())

    def step():
        x = randn(3, requires_grad=True)
        y = score(x)
        centre.lerp_(x.detach(), 0.1)
        return grad(y.sum(), x, create_graph=True)

    return repeat(step, 5)


@must_hit
def second_derivative_for_returned_features(jit):
    layer = nn.Linear(3, 3)

    @jit
    def model(x):
        features = layer(x)
        return features, features.sin().sum()

    def step():
        features, score = model(randn(3))
        (slope,) = grad(score, features, create_graph=True)
        return grad(slope.sum(), features, allow_unused=True)

    return repeat(step, 5)


@must_hit
def two_losses_for_two_networks(jit):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)

    @jit
    def losses(x):
        u, v = first(x).tanh(), second(x).tanh()
        return (u - v).square().sum(), (u * v).sum()

    def step():
        a, b = losses(randn(2, 3))
        return grad(a, first.weight), grad(b, second.weight)

    return repeat(step, 5)


@must_hit
def vectorized_jacobian_of_a_recurrence(jit):
    cell = nn.RNNCell(3, 3)

    @jit
    def last_state(xs):
        h = torch.zeros(1, 3)
        for x in xs:
            h = cell(x, h)
        return h

    return repeat(lambda: torch.autograd.functional.jacobian(last_state, randn(5, 1, 3), vectorize=True), 5)


@must_hit
def logits_scaled_in_place_after_topk(jit):
    head = nn.Linear(4, 4)

    @jit
    def model(x):
        logits = head(x)
        return logits, logits.topk(2).indices

    def step():
        logits, _ = model(randn(2, 3, 4))
        logits /= 2
        return grad(logits.sum(), head.weight)

    return repeat(step, 5)


@any_path
def gradient_probe_with_a_list(jit):
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, log):
            ctx.log = log
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            ctx.log.append(g.norm())
            return g, None

    log, w = [], randn(3, requires_grad=True)
    f = jit(lambda x: Probe.apply(x * w, log).sum())

    def step():
        log.clear()
        f(randn(3)).backward()
        return log

    return repeat(step, 5)


@any_path
def cached_target_made_under_no_grad(jit):
    w = randn(3, requires_grad=True)
    target = functools.cache(lambda: w * 2)

    @jit
    def loss(x):
        with torch.no_grad():
            goal = target()
        return (x * w - goal).sum()

    def step():
        target.cache_clear()  # the weights have moved
        return grad(loss(randn(3)), w)

    return repeat(step, 5)


@must_hit
def scale_read_through_data(jit):
    layer = nn.Linear(3, 3)
    f = jit(lambda x: (layer(x) * layer.bias.data).sum())

    def step():
        y = f(randn(3))
        with torch.no_grad():
            layer.bias.add_(1)
        return grad(y, layer.weight)

    return repeat(step, 5)


@any_path
def scan_gradient_of_the_last_state(jit):
    w = randn(3, requires_grad=True)

    def step(h, x):
        h = (h * w + x).tanh()
        return h, h

    h, ys = (plain_scan if jit is eager else jitspec.scan)(step, torch.zeros(3), randn(5, 3))
    return [grad(ys.sum(), h, allow_unused=True)]


@must_hit
def gradient_of_a_channels_last_input(jit):
    f = jit(lambda x: (x * 2).sin())

    def step():
        x = randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
        y = f(x)
        return grad(y, x, torch.ones_like(y))[0].stride()

    return repeat(step, 5)


@must_hit
def saved_input_changed_through_an_overlapping_argument(jit):
    w = randn(3, requires_grad=True)

    @jit
    def f(counts, x):
        y = (x * w).sin()
        counts.add_(1)
        return y.sum()

    seen, x = repeat(lambda: grad(f(randn(3), randn(3)), w), 4), randn(3)
    return seen + [outcome(grad, f(x[:], x), w)]
