"""Scans inside a jitted call whose sizes vary."""

import pytest
import torch
from checks import assert_native, assert_same, counted
from torch.nn.utils.rnn import pack_padded_sequence

import jitspec
from jitspec.backends.loop import CompiledLoop

WEIGHT = torch.linspace(-1, 1, 9).view(3, 3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain_scan(step, carry, xs, length=None, reverse=False):
    rows, ys = [None] * length if xs is None else list(xs), []
    for x in rows[::-1] if reverse else rows:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


def cell(h, x):
    h = torch.tanh(x @ WEIGHT + h @ WEIGHT)
    return h, h * 2


def forwards(scan, h, xs):
    return scan(cell, h, xs)


def backwards_over_a_transpose(scan, h, xs):
    return scan(cell, h, xs.transpose(0, 1).contiguous().transpose(0, 1), reverse=True)


def attending_to_its_input(scan, h, xs):
    def step(h, _):
        h = (xs * (xs * h).sum(2, keepdim=True).softmax(0)).sum(0)
        return h, h[1:] / xs.shape[0]

    return scan(step, h, None, length=xs.shape[0] + 1)


def nested(scan, h, xs):
    return scan(lambda h, x: (scan(cell, h + x, xs)[0], x), h, xs)


def carrying_its_row(scan, h, xs):
    return scan(lambda h, x: (x, h + x), h, xs)


def scaled_by_its_length(scan, h, xs):
    steps = xs.shape[0]
    return scan(lambda h, x: (h + x * steps, h), h, xs)


def without_a_shape_rule(scan, h, xs):
    return scan(lambda h, x: (torch.renorm(h + x, 2, 0, 1.0), h), h, xs)


def check(fast, program, steps, batch, expect):
    arguments = torch.randn(batch, 3), torch.randn(steps, batch, 3)
    got = counted(fast, *arguments, expect=expect) if expect else fast(*arguments)
    assert_same(got, program(plain_scan, *arguments), rtol=1e-4, atol=1e-4)


def jitted(program):
    return jitspec.jit(lambda h, xs: program(jitspec.scan, h, xs), warmup=0, dynamic=True)


@pytest.mark.parametrize(
    "program", [forwards, backwards_over_a_transpose, attending_to_its_input, nested, carrying_its_row]
)
@torch.no_grad()
def test_one_entry_serves_every_length_and_batch(program, monkeypatch):
    fast = jitted(program)
    check(fast, program, 5, 4, "miss")
    monkeypatch.setattr(CompiledLoop, "_replay", None)
    for steps, batch in [(3, 3), (4, 17), (19, 3), (6, 6)]:
        check(fast, program, steps, batch, "hit")
    assert assert_native(fast, whole=False).loops


@torch.no_grad()
def test_one_step_and_a_batch_of_one_get_entries_of_their_own():
    fast = jitted(backwards_over_a_transpose)
    for steps, batch, expect in [(1, 4, "miss"), (4, 1, "miss"), (1, 3, "hit"), (2, 1, "hit")]:
        check(fast, backwards_over_a_transpose, steps, batch, expect)


@pytest.mark.parametrize("program", [scaled_by_its_length, without_a_shape_rule])
@torch.no_grad()
def test_a_step_that_cannot_be_general_pins_its_sizes(program):
    fast = jitted(program)
    for steps, batch, expect in [(5, 4, "miss"), (5, 4, "hit"), (6, 4, None), (5, 3, None)]:
        check(fast, program, steps, batch, expect)


def test_gradients_over_every_length():
    def loss(scan, h, xs):
        return scan(cell, h, xs)[1].square().sum()

    fast = jitspec.jit(lambda h, xs: loss(jitspec.scan, h, xs), warmup=0, dynamic=True)
    for steps, expect in [(5, "miss"), (3, "hit"), (18, "hit")]:
        inputs = torch.randn(2, 3, requires_grad=True), torch.randn(steps, 2, 3, requires_grad=True)
        got = torch.autograd.grad(counted(fast, *inputs, expect=expect), inputs)
        assert_same(got, torch.autograd.grad(loss(plain_scan, *inputs), inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_packed", [False, True])
@torch.no_grad()
def test_a_layer_over_every_length_and_batch(is_packed):
    ours, theirs = jitspec.nn.GRU(3, 4, batch_first=True), torch.nn.GRU(3, 4, batch_first=True)
    theirs.load_state_dict(ours.state_dict())
    fast = jitspec.jit(ours, warmup=0, dynamic=True)
    for lengths, expect in [([5, 2, 1], "miss"), ([2, 2], "hit"), ([19, 7, 7, 3, 1], "hit")]:
        x = torch.randn(len(lengths), lengths[0], 3)
        x = pack_padded_sequence(x, lengths, batch_first=True) if is_packed else x
        assert_same(counted(fast, x, expect=expect), theirs(x))
    assert assert_native(fast, whole=False).loops
