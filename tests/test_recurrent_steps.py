"""Whole training steps through recurrent layers, at lengths and batch sizes that vary."""

import functools

import pytest
import torch
from checks import assert_native, entries
from torch import nn, randn
from torch.autograd import grad

import jitspec
from jitspec.core import rnn_steps

WARM = [(5, 3), (6, 4), (7, 2), (4, 5), (8, 3)]
LATER = [(2, 2), (3, 7), (23, 2), (9, 17), (2, 6)]


def describe(obj):
    if isinstance(obj, torch.Tensor):
        strides = [s for n, s in zip(obj.shape, obj.stride(), strict=True) if n > 1]
        return [obj.detach().clone(), obj.requires_grad, strides]
    if isinstance(obj, dict):
        obj = list(obj.values())
    return [describe(item) for item in obj] if isinstance(obj, (tuple, list)) else obj


def compare(make, body, shapes, backend="replay", after=lambda result: result):
    """Runs `body(layer, optimizer, x, state)` beside eager. Returns it jitted, and which calls were hits."""
    seen, hits = [], []
    for is_jitted in (False, True):
        torch.manual_seed(0)
        layer, calls = make(), []
        optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
        step = functools.partial(body, layer, optimizer)
        step = jitspec.jit(step, backend=backend) if is_jitted else step
        for length, batch in shapes:
            dtype, cells = layer.weight_hh_l0.dtype, layer.num_layers * (1 + layer.bidirectional)
            x = randn(*((batch, length) if layer.batch_first else (length, batch)), 3, dtype=dtype)
            widths = [layer.proj_size or layer.hidden_size] + [layer.hidden_size] * (layer.mode == "LSTM")
            first = [randn(cells, batch, width, dtype=dtype, requires_grad=True) for width in widths]
            before = jitspec.stats(step).hits if is_jitted else 0
            result = after(step(x.requires_grad_(), tuple(first) if len(first) > 1 else first[0]))
            hits += [jitspec.stats(step).hits > before] if is_jitted else []
            weights = [(p, p.grad, p._version) for p in layer.parameters()]
            gradients = [tensor.grad for tensor in (x, *first)]
            calls.append(describe([result, weights, optimizer.state, gradients, randn(1)]))
        seen.append(calls)
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-4, atol=1e-5)
    return step, hits


def loss_of(output, last):
    return output.square().mean() + sum(state.tanh().mean() for state in (last[-1], last[0]))


def train(layer, optimizer, x, first):
    optimizer.zero_grad()
    output, last = layer(x, first)
    loss = loss_of(output, last)
    loss.backward()
    nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
    optimizer.step()
    return loss, output.detach()


def keeps_the_loop(step):
    return any(node.op is rnn_steps.steps for node in entries(step)[-1].trace.graph.nodes)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(3, 5, batch_first=True),
        lambda: nn.LSTM(3, 4, bidirectional=True),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False).double(),
    ],
)
def test_one_native_entry_serves_all_lengths_and_batch_sizes(make):
    step, hits = compare(make, train, WARM + LATER, "native")
    assert all(hits[-len(LATER) :]) and not jitspec.stats(step).fallbacks
    assert_native(step)


@pytest.mark.parametrize(
    "make", [lambda: nn.RNN(3, 4, 2, dropout=0.4, bidirectional=True), lambda: jitspec.nn.GRU(3, 4)]
)
def test_dropout_and_the_layers_on_scan_share_an_entry(make):
    step, hits = compare(make, train, WARM[:3] + LATER)
    assert all(hits[-len(LATER) :]) and keeps_the_loop(step)


def test_one_step_and_one_sequence_each_take_one_more_entry():
    _, hits = compare(lambda: nn.LSTM(3, 4), train, [*WARM, (1, 3), (4, 1), (1, 6), (9, 1), (1, 2), (2, 1)])
    assert all(hits[-4:])


def penalise(layer, optimizer, x, first):
    (slope,) = grad(layer(x, first)[0].square().sum(), x, create_graph=True)
    slope.square().mean().backward()


def keep_history(layer, optimizer, x, first):
    loss = loss_of(*layer(x, first))
    loss.backward(retain_graph=True)
    return loss


@pytest.mark.parametrize(
    ("body", "after"), [(penalise, lambda _: None), (keep_history, lambda loss: loss.backward())]
)
def test_a_call_that_needs_more_history_is_unrolled(body, after):
    step, hits = compare(lambda: nn.GRU(3, 2), body, [(2, 2), (2, 2), *[(3, 2)] * 4], after=after)
    assert hits[-1] and not keeps_the_loop(step) and not jitspec.stats(step).fallbacks


def test_a_frozen_layer_lets_its_first_state_be_written():
    def body(layer, optimizer, x, first):
        state = first.detach().clone()
        output, _ = layer(x, state)
        state.zero_()
        output.mul_(2).sum().backward()

    compare(lambda: nn.RNN(3, 2).requires_grad_(False), body, WARM[:4])


def test_a_write_to_a_batch_first_output_pins_no_size():
    def body(layer, optimizer, x, first):
        layer(x, first)[0].relu_().sum().backward()

    step, hits = compare(lambda: nn.GRU(3, 2, batch_first=True), body, WARM)
    assert hits[-1] and keeps_the_loop(step)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="only oneDNN's LSTM makes the copies")
@pytest.mark.parametrize("is_inside", [True, False], ids=["backward inside", "backward outside"])
@pytest.mark.parametrize("lengths", [[2] * 5, [2, 3, 4, 5, 6, 7]], ids=["fixed", "varying"])
def test_strided_operands_of_an_lstm_may_be_written_before_its_backward_pass(lengths, is_inside):
    layer = nn.LSTM(3, 2, 2)

    def forward(x, h, c):
        return layer(x, (h, c))[0].square().sum()

    def step(forward, x, h, c):
        loss = forward(x[..., :3], h[:, :2], c[:, :2])
        for tensor in (x, h, c):
            tensor.zero_()
        return grad(loss, list(layer.parameters()))

    jitted = jitspec.jit(step if is_inside else forward, backend="replay" if is_inside else "auto")
    call = functools.partial(*((jitted, forward) if is_inside else (step, jitted)))
    for length in lengths:
        tensors = randn(length, 2, 4), randn(2, 3, 2), randn(2, 3, 2)
        expected = step(forward, *map(torch.clone, tensors))
        torch.testing.assert_close(call(*tensors), expected)
    assert jitspec.stats(jitted).hits >= 2


@pytest.mark.parametrize("is_inside", [True, False], ids=["backward inside", "backward outside"])
def test_an_lstm_in_bfloat16_is_as_accurate_as_eager(is_inside):
    layer, x = nn.LSTM(3, 4).bfloat16(), randn(4, 2, 3).bfloat16()

    def step(layer):
        output, _ = layer(x)
        return output.detach(), grad(output.sum(), layer.weight_hh_l0)

    jitted = jitspec.jit(step, backend="replay") if is_inside else jitspec.jit(layer)
    for _ in range(5):
        torch.testing.assert_close(jitted(layer) if is_inside else step(jitted), step(layer), rtol=0, atol=0)


def test_the_freed_history_of_a_result_raises():
    def again(result):
        with pytest.raises(RuntimeError, match="second time"):
            result.sum().backward()

    def body(layer, optimizer, x, first):
        output, _ = layer(x, first)
        output.mul_(2).sum().backward()
        return output

    step, hits = compare(lambda: nn.GRU(3, 2), body, WARM, after=again)
    assert hits[-1] and keeps_the_loop(step)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("cell", "gates"), [("rnn_tanh", 1), ("rnn_relu", 1), ("gru", 3), ("lstm", 4)])
def test_the_derivatives_of_the_loop(cell, gates, reverse):
    """A call that is refused half way goes on with the operator in its history."""
    torch.manual_seed(0)
    shapes = [(2, 1, 2 * gates), (2 * gates, 2), (2 * gates,), *[(1, 2)] * (1 + (cell == "lstm"))]
    inputs = [randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def loop(ih, weight, bias, *first):
        return tuple(rnn_steps.steps(ih, first, weight, bias, cell, reverse)[:-1])

    assert torch.autograd.gradcheck(loop, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loop, inputs, fast_mode=True)
