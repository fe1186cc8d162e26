"""A float that varies, or an operator that is left to autograd, leaves the rest of a backward pass native."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, counted, entries
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import jitspec
from jitspec.compiler import second_order

FLOATS = 0.3, 0.7, 0.2, 0.0, 1.0, -1.0, 2.0  # derivatives take short cuts at 0 and 1


def weights():
    torch.manual_seed(0)
    return [torch.randn(4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]


def around(middle):
    def function(x, t, first, second):
        h = ((x @ first).tanh() + 1).sin()
        return ((middle(h, t) @ second).tanh() + 1).square()

    return function


def first_derivatives(out, inputs):
    return grad(out.sum(), inputs)


def agree(function, dynamic=False, derivatives=first_derivatives):
    """Compares with eager at each float. Returns the program that the last calls share."""
    fast, inputs = jitspec.jit(function, warmup=0, strict=True, dynamic=dynamic), weights()
    for step, t in enumerate(FLOATS):
        x, sides = torch.randn(6 + step * dynamic, 4, dtype=torch.float64), []
        for f in (fast, function):
            torch.manual_seed(step)
            out = f(x, t, *inputs)
            sides.append((out, derivatives(out, inputs), torch.rand(())))
        assert_same(*sides)
    counted(fast, x, 0.9, *inputs, expect="hit")
    return assert_native(fast, whole=False)


def test_arithmetic_with_a_float_stays_in_one_program():
    def middle(h, t):
        return (h * t + t / (h + 2) + h / (t + 3) - (t - h).clamp(min=t)).mul_(t - 0.5)

    program = agree(around(middle))
    assert program.backward and not program.left_to_torch
    assert not any(each.left_to_torch for each in program.backward)


@pytest.mark.parametrize(
    "derivatives",
    [
        lambda out, inputs: grad(grad(out.sum(), inputs[0], create_graph=True)[0].square().sum(), inputs),
        lambda out, inputs: grad(out, inputs, torch.ones(2, *out.shape).double(), is_grads_batched=True),
    ],
    ids=["second", "batched"],
)
def test_other_passes_use_the_float_of_their_call(derivatives):
    agree(around(lambda h, t: torch.add(h * t, h / (t + 3), alpha=t)), derivatives=derivatives)
    agree(around(lambda h, t: h * t), derivatives=derivatives)


def solve(h, t):
    return torch.linalg.lstsq(h.T @ h + torch.eye(4), h.T).solution.T


@pytest.mark.parametrize(
    ("middle", "dynamic"),
    [
        (lambda h, t: torch.lerp(h, (h + 2) ** t, t), False),
        (lambda h, t: F.dropout(h, abs(t) / 4 + 0.1).relu_(), False),
        (solve, False),
        (lambda h, t: h.masked_scatter(h > 0, h.sin()), False),
        (lambda h, t: solve(h[h[:, 0] > -2], t) * h.cumprod(0).mean(), True),
    ],
    ids=["floats", "dropout", "solve", "masked_scatter", "mask"],
)
def test_segments_around_an_operator_that_is_left_to_autograd(middle, dynamic):
    program = agree(around(middle), dynamic)
    assert len(program.segments) >= 2 and program.backward and not program.failures
    assert all(segment.groups for segment in program.segments)


def test_explain_names_the_operator_and_lists_the_segments():
    fast, x = jitspec.jit(around(solve), warmup=0), torch.randn(6, 4).double()
    for _ in range(2):
        fast(x, 0.0, *weights())
    report = str(jitspec.explain(fast, code=True))
    assert "Segment 2" in report and "aten.linalg_lstsq" in report


def test_a_failure_after_a_segment_undoes_writes_and_draws():
    def function(x, w, matrix, count):
        count += 1
        h = F.dropout(((x @ w).tanh() + 1).sin(), 0.5)
        return torch.linalg.solve(matrix, solve(h, 0).T)

    fast, x, w = jitspec.jit(function, warmup=0), torch.randn(6, 4).double(), weights()[0]
    for _ in range(2):
        fast(x, w, torch.eye(4).double(), torch.zeros(()))
    assert entries(fast)[-1].native.segments
    sides = []
    for f in (fast, function):
        torch.manual_seed(0)
        count = torch.zeros(())
        with pytest.raises(torch.linalg.LinAlgError):
            f(x, w, torch.zeros(4, 4).double(), count)
        sides.append((count, count._version, torch.rand(())))
    assert_same(*sides)


def test_a_segment_notices_a_write_to_what_it_saved():
    fast, inputs = jitspec.jit(around(solve), warmup=0), weights()
    for _ in range(2):
        x = torch.randn(6, 4).double()
        out = fast(x, 0.0, *inputs)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("options", [{"batch_first": True}, {"bidirectional": True}], ids=str)
def test_a_write_to_the_output_of_an_lstm_of_any_length(options):
    layer = nn.LSTM(3, 4, **options)
    fast = jitspec.jit(layer, warmup=0, strict=True, dynamic=True)

    def outcome(f, x, writes, through):
        output, (h, _) = f(x)
        if writes:
            output.mul_(2)
        try:
            return grad((output, h)[through].sum(), layer.weight_hh_l0)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            return None

    for n, (writes, through) in enumerate([(False, 0), (True, 0), (True, 1), (False, 1)]):
        x = torch.randn(5 + n, 9 + n, 3)
        torch.testing.assert_close(outcome(fast, x, writes, through), outcome(layer, x, writes, through))
    assert assert_native(fast, whole=False).loops


def test_calls_replay_while_most_passes_create_a_graph(monkeypatch):
    monkeypatch.setattr(second_order, "REPLAYED_CALLS", 3)
    function, inputs, x = around(lambda h, t: h), weights(), torch.randn(6, 4).double()
    fast = jitspec.jit(function, warmup=0, strict=True)

    def is_compiled(create):
        outs = [f(x, 0.0, *inputs) for f in (fast, function)]
        found = [grad(out.sum(), inputs[0], create_graph=create)[0] for out in outs]
        assert_same(*[grad(each.square().sum(), inputs) if create else each for each in found])
        return "Jitspec" in outs[0].grad_fn.name()

    is_compiled(False)
    assert all(is_compiled(True) for _ in range(second_order.MIN_PASSES))
    assert not is_compiled(True)
    assert "create_graph=True" in str(jitspec.explain(fast))
    assert [is_compiled(False) for _ in range(3)] == [False, False, True]
    assert "create_graph=True" not in str(jitspec.explain(fast))
    assert all(is_compiled(step % 4 == 3) for step in range(5 * second_order.MIN_PASSES))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_around_segments(reentrant):
    function, inputs = around(lambda h, t: F.dropout(solve(h, t), 0.3)), weights()
    fast, x = jitspec.jit(function, warmup=0), torch.randn(6, 4).double()
    for step in range(3):
        sides = []
        for f in (fast, function):
            torch.manual_seed(step)
            copies = [weight.detach().requires_grad_() for weight in inputs]
            checkpoint(f, x, 0.0, *copies, use_reentrant=reentrant).sum().backward()
            sides.append([weight.grad for weight in copies])
        assert_same(*sides)
    assert not reentrant or assert_native(fast, whole=False).segments
