"""In-place updates: one pass over memory for each parameter, behind all of the call's checks."""

import copy

import pytest
import torch
from checks import assert_native, assert_same, check_native, counted
from torch import nn, optim

import jitspec
from jitspec.backends import native
from jitspec.backends.native.ir import evaluator, verifier
from jitspec.backends.native.lower.lowering import lower


def after_passes(fast):
    lowered = lower(assert_native(fast, whole=False).graph)
    for _ in native.stages(lowered, native.PASSES):
        verifier.verify(lowered)
    return lowered


def largest_saved(lowered):
    return max((s.out.numel for backup in lowered.backups.values() for s in backup.restore), default=0)


def training(kind, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 3))
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, **options)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        return loss.item()

    def state():
        return [(p, p.grad, p._version, optimizer.state[p]) for p in model.parameters()]

    return step, state


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.Adam, {"foreach": True}),
        (optim.AdamW, {}),
        (optim.AdamW, {"fused": True}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    ],
)
def test_each_parameter_takes_one_pass_and_is_not_saved(kind, options):
    (step, state), (eager, expected) = training(kind, options), training(kind, options)
    fast = jitspec.jit(step)
    for number, x in enumerate(torch.randn(7, 5, 7)):
        got = counted(fast, x, expect="hit") if number > 2 else fast(x)
        assert got == pytest.approx(eager(x), rel=1e-4)
    atol = 1e-5 if kind is optim.RMSprop else 1e-6  # its momentum sums terms of about 10, which may cancel
    assert_same(state(), expected(), rtol=1e-4, atol=atol)
    assert_native(fast)
    lowered = after_passes(fast)
    weights = {b for b in lowered.input_buffers.values() if b.size == 7 * 13}
    (update,) = [statement for statement in lowered.statements if not weights.isdisjoint(statement.writes)]
    assert not any(buffer.is_scratch and buffer.size > 1 for buffer in update.reads + update.writes)
    assert largest_saved(lowered) <= 1


def test_writes_wait_for_a_check_that_follows_a_random_draw():
    def function(weight, mean, x):
        mean.lerp_(x, 0.1)
        weight.sub_(mean)
        noisy = x + torch.empty(9).normal_()
        return weight * noisy if noisy.isfinite().all() else x

    fast = jitspec.jit(function, warmup=0)
    fast(*map(torch.ones, (9, 9, 9)))
    assert not after_passes(fast).backups
    for x in (torch.arange(9.0), torch.full((9,), torch.inf)):
        ours, theirs = ([torch.ones(9), torch.ones(9), x] for _ in range(2))
        torch.manual_seed(0)
        got = fast(*ours)
        torch.manual_seed(0)
        assert_same((got, ours), (function(*theirs), theirs))


def test_an_update_that_a_check_depends_on_is_undone():
    def function(weight, mean, count):
        count += 1
        mean.mul_(0.5).add_(weight)
        weight.sub_(mean, alpha=1 / count.item())
        return 1 if weight.sum() > 0 else 2

    fast = jitspec.jit(function, warmup=0)
    fast(torch.ones(21), torch.zeros(21), torch.tensor(3.0))
    assert largest_saved(after_passes(fast)) == 21
    ours = [-torch.ones(21), torch.zeros(21), torch.tensor(3.0)]
    theirs = copy.deepcopy(ours)
    assert_same((fast(*ours), ours), (function(*theirs), theirs))
    weight, mean, count = torch.ones(21), torch.ones(21), torch.tensor(-1.0)
    with pytest.raises(ZeroDivisionError):
        fast(weight, mean, count)
    assert count == 0 and mean.eq(1.5).all() and weight.eq(1).all()


def mixed_update(a, b, flags, flat):
    a.mul_(1.7).add_(b)
    flags.copy_(a > 0)
    b.copy_(torch.where(flags, a, b * 3))
    flat[:-1].add_(a)
    a.sub_(flat[1:])  # each element needs the write to its neighbour
    return a * a.sum(), (b * 2).sum().item()


@pytest.mark.parametrize("length", [1, 3, 37])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_merged_statements_round_and_alias_as_separate_ones(length, dtype):
    torch.manual_seed(0)
    args = torch.randn(length).to(dtype), torch.randn(length), torch.ones(length) > 0, torch.randn(length + 1)
    check_native(mixed_update, *args, rtol=1e-5, atol=1e-5)
    fast = jitspec.jit(mixed_update, warmup=0)
    fast(*copy.deepcopy(args))
    got = evaluator.evaluate(after_passes(fast), copy.deepcopy(args))
    assert_same(tuple(got), mixed_update(*args), rtol=1e-5, atol=1e-5)


def test_one_merged_kernel_serves_every_length():
    def arguments(n):
        torch.manual_seed(n)
        return [torch.randn(n), torch.randn(n), torch.ones(n) > 0, torch.randn(n + 1)]

    fast = jitspec.jit(mixed_update, warmup=0, dynamic=True)
    fast(*arguments(20))
    for n in (2, 7, 8, 17, 100_003):
        ours, theirs = arguments(n), arguments(n)
        counted(fast, *ours, expect="hit")
        mixed_update(*theirs)
        assert_same(ours, theirs)
    assert_native(fast)
