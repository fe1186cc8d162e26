"""One entry trains at every size, natively in both passes, and autograd cannot tell it from eager."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, entries
from torch import nn
from torch.autograd import grad

import jitspec
from jitspec.autograd import backward, compiled_part
from jitspec.autograd.scan import gradients as scan_gradients

SIZES = 2, 17, 3, 64


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture
def slow(monkeypatch):
    """What backward passes did besides running a program that they had."""
    calls = []

    def spy(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or original(*args))

    spy(compiled_part.Plan, "by_torch")
    spy(backward, "record")
    return calls


@pytest.fixture
def agree(slow, monkeypatch):
    """Compares `scenario(f, n)` with eager. Returns what the sizes after the first two did the slow way."""
    attached, original = [], compiled_part.Plan.gradients
    monkeypatch.setattr(compiled_part.Plan, "gradients", lambda *args: attached.append(1) or original(*args))

    def agree(function, scenario, whole=True, sizes=SIZES):
        fast = jitspec.jit(function, warmup=0, strict=True, dynamic=True)
        for step, n in enumerate((7, 9, *sizes)):
            if step == 2:
                slow.clear()
            attached.clear()
            sides = []
            for f in (fast, function):
                torch.manual_seed(n)
                sides.append(scenario(f, n))
            assert_same(*sides)
            assert attached or not step, str(jitspec.explain(fast))
        assert jitspec.stats(fast).misses == 1
        program = assert_native(fast, whole)
        assert not (whole and any(each.left_to_torch for each in program.backward))
        return slow

    return agree


def gradients(*shapes):
    """A scenario that takes every gradient. None in a shape stands for the size."""

    def scenario(f, n):
        args = [leaf(*[n if size is None else size for size in shape]) for shape in shapes]
        out = f(*args)
        return out, grad(out, args, torch.randn_like(out))

    return scenario


def test_a_batch_norm_and_a_mean_over_any_batch(slow):
    model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh())
    twin = copy.deepcopy(model)
    fast = jitspec.jit(lambda x: model(x).square().mean(), warmup=0)
    for step, n in enumerate((4, 6, 5, 2, 300, 17)):
        if step == 3:
            slow.clear()
        x = torch.randn(n, 5)
        loss = fast(x)
        assert step < 2 or "Jitspec" in loss.grad_fn.name(), str(jitspec.explain(fast))
        got, want = grad(loss, model.parameters()), grad(twin(x).square().mean(), twin.parameters())
        assert_same((got, model.state_dict()), (want, twin.state_dict()), rtol=1e-3, atol=1e-4)
    assert jitspec.stats(fast).misses == 2 and not slow
    assert assert_native(fast).backward


def test_attention_over_any_length(agree):
    def block(x, w):
        q, k, v = (part.unflatten(-1, (2, 2)).transpose(1, 2) for part in (x @ w).split(4, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.layer_norm(x + mixed, x.shape[-1:])

    assert not agree(block, gradients((3, None, 4), (4, 12)), whole=False)


def test_sizes_as_numbers_offsets_and_sums(agree):
    def function(x, y):
        both = torch.cat([x, y.sigmoid(), x[-1:]])
        return both[1:].exp() * len(x) / len(y) + both.mean(0)

    def scenario(f, n):
        x, y = leaf(n, 3), leaf(n + 4, 3)
        return grad(f(x, y).square().sum(), (x, y))

    assert not agree(function, scenario)


def test_tangents_in_other_layouts(agree):
    def scenario(f, n):
        x = leaf(n, 5)
        y = f(x)
        tangents = y.new_ones(()).expand(n, 5), leaf(5, n).t(), leaf(n, 8)[:, 1:6], leaf(n, 1).expand(n, 5)
        return [grad(y, x, tangent.detach(), retain_graph=True) for tangent in tangents]

    assert not agree(lambda x: x.tanh() * 2, scenario)


def test_some_gradients_hooks_and_results_that_are_views(agree):
    def function(x, w):
        h = (x @ w).tanh()
        return h, h[-1], h.sigmoid().sum(0)

    def scenario(f, n):
        x, w, seen = leaf(n, 3), leaf(3, 4), []
        h, last, total = f(x, w)
        h.register_hook(lambda g: seen.append(g) or g * 2)
        first = grad(last.square().sum(), w, retain_graph=True)
        return first, grad(total.square().sum(), (x, w)), seen, last._base is h

    assert not agree(function, scenario)


def test_calls_at_several_sizes_before_one_pass(agree):
    def scenario(f, n):
        w = leaf(3, 4)
        return grad(sum(f(leaf(rows, 3), w) for rows in (n, n + 20, n + 3)), w)

    assert not agree(lambda x, w: (x @ w).sigmoid().mean(), scenario)


def test_writes_to_an_argument_and_to_a_view(agree):
    def function(h, w):
        out = (h * 2) @ w
        tail = out[1:]
        out[-1] *= 3
        h.relu_()
        return tail.sigmoid()

    def scenario(f, n):
        x, w = leaf(n + 1, 3), leaf(3, 4)
        h = x + 1
        out = f(h, w)
        return h, h._version, grad(out.square().sum() + h.square().sum(), (x, w))

    assert not agree(function, scenario)


def test_saved_tensors_are_checked_and_freed(agree):
    def scenario(f, n):
        x = leaf(n, 3)
        h = x * 2
        first, second = f(h), f(h + 1)
        h.add_(1)
        with pytest.raises(RuntimeError, match="inplace operation"):
            first.backward()
        second.backward()
        with pytest.raises(RuntimeError, match="second time"):
            second.backward()
        return x.grad

    assert not agree(lambda x: x.square().mean(), scenario)


def test_second_derivatives(agree):
    def scenario(f, n):
        x, w = leaf(n, 3), leaf(3, 4)
        (slope,) = grad(f(x, w), x, create_graph=True)
        return slope, grad(slope.square().sum(), (x, w))

    assert not agree(lambda x, w: (x @ w).tanh()[1:].sigmoid().mean(), scenario, sizes=(3, 17))


def test_torch_runs_the_nodes_for_batched_tangents(agree):
    def scenario(f, n):
        x, w = leaf(n, 3), leaf(3, 4)
        y = f(x, w)
        return grad(y, (x, w), leaf(2, n - 1).detach(), is_grads_batched=True)

    assert agree(lambda x, w: (x @ w).tanh()[1:].mean(1) * len(x), scenario, sizes=(3, 17))


def test_rows_that_a_mask_picks(agree):
    def function(x, w):
        rows = x[x[:, 0] > -1]
        return (rows @ w).tanh().mean()

    assert not agree(function, gradients((None, 3), (3, 4)), whole=False, sizes=(17, 64))


def test_a_scan_over_any_length(agree):
    def function(xs, w):
        def step(h, x):
            h = (h @ w + x).tanh()
            return h, h

        return jitspec.scan(step, torch.zeros_like(xs[0]), xs.sigmoid())[1].mean(0)

    # The eager side records too, once its own scan is warm.
    assert "by_torch" not in agree(function, gradients((None, 2, 4), (4, 4)), whole=False, sizes=(5, 17))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.3, proj_size=2),
        lambda: nn.GRU(3, 4, bias=False),
        lambda: jitspec.nn.RNN(3, 4),
    ],
    ids=["lstm", "gru", "scan"],
)
def test_a_recurrent_layer_over_any_length_and_batch(make, agree):
    layer = make().double()

    def function(x):
        output, state = layer(x)
        return output, state[-1].sum()

    def scenario(f, n):
        x = leaf(n, 2 + n % 4, 3)
        output, total = f(x)
        wanted, loss = [x, *layer.parameters()], output.square().sum()
        results = [
            output,
            grad(loss, wanted, retain_graph=True),
            grad(loss + total, wanted, retain_graph=True),
        ]
        if n == 2 and layer.mode == "GRU":
            (slope,) = grad(loss, x, create_graph=True)
            results.append(grad(slope.square().sum(), wanted, retain_graph=True))
            results.append(grad(output, x, leaf(2, *output.shape).detach(), is_grads_batched=True))
        return results

    agree(function, scenario, whole=False, sizes=(2, 20))


def test_pooling_and_in_place_activations(agree):
    def function(x):
        h = F.relu6(F.silu(x * 4, inplace=True) + 1, inplace=True)
        return F.max_pool1d(h, 2) + F.max_pool1d(h, 2, padding=1, dilation=3)

    assert not agree(function, gradients((2, 3, None)), whole=False, sizes=(6, 33))


def test_floats_that_follow_from_sizes(agree):
    def function(x):
        return x / math.sqrt(len(x)) * (1 / len(x)) + x.std(0)

    def scenario(f, n):
        x = leaf(n, 3)
        y = f(x)
        batched = n == 3 and grad(y, x, leaf(2, n, 3).detach(), retain_graph=True, is_grads_batched=True)
        return grad(y, x, torch.randn_like(y)), batched

    assert agree(function, scenario, whole=False) == ["by_torch"]


def test_a_call_replays_where_its_backward_pass_would_differ(slow):
    fast = jitspec.jit(lambda x: x.prod(), warmup=0, strict=True, dynamic=True)
    for n, name in ((5, "Prod"), (9, "Jitspec"), (2, "Prod")):  # torch's formula slices off all but one
        x = leaf(n)
        y = fast(x)
        assert y.grad_fn.name().startswith(name)
        assert_same(grad(y, x), grad(x.prod(), x))
    assert jitspec.stats(fast).misses == 1 and "by_torch" not in slow


def test_torch_func_around_a_pass_that_needs_a_tape(agree):
    def scenario(f, n):
        x = leaf(n, 3)
        y = f(x)

        def size_of_gradient(tangent):
            return grad(y, x, tangent, create_graph=True)[0].square().sum()

        with torch.autograd.graph.disable_saved_tensors_hooks("as under torch.func.grad"):
            rows = torch.func.vmap(lambda t: grad(y, x, t, retain_graph=True))(leaf(2, n, 3).detach())
        return rows, torch.func.grad(size_of_gradient)(torch.randn_like(y))

    agree(lambda x: x.tanh().abs(), scenario, sizes=(3,))


def test_a_derivative_that_needs_fixed_sizes_is_left_to_autograd():
    fast = jitspec.jit(lambda x: x.cumprod(0), warmup=0, strict=True, dynamic=True)
    for n in SIZES:
        torch.manual_seed(n)
        got = gradients((None, 3))(fast, n)
        torch.manual_seed(n)
        assert_same(got, gradients((None, 3))(lambda x: x.cumprod(0), n))
    assert len(entries(fast)) == 1
    assert "CumprodBackward0 needs fixed sizes" in str(jitspec.explain(fast))


def test_weight_gradients_of_a_scan_in_blocks(monkeypatch):
    monkeypatch.setattr(scan_gradients, "MIN_BLOCKED_WORK", 0)
    layer, x = nn.RNN(3, 4), torch.randn(2 * scan_gradients.BLOCK_ROWS + 5, 3, 3)
    fast = jitspec.jit(layer, warmup=0, strict=True, dynamic=True)
    fast(x)
    torch.testing.assert_close(*[grad(f(x)[0].mean(), list(layer.parameters())) for f in (fast, layer)])
    assert assert_native(fast, whole=False).loops


def test_batched_gradients_of_a_general_entry_that_draws():
    def noisy(x):
        return x.sin() + torch.randn_like(x)

    jitted = jitspec.jit(noisy, dynamic=True, warmup=0, backend="native")
    for n in (3, 4, 5, 6, 7):
        x = leaf(n)
        (found,) = grad(jitted(x), x, torch.eye(n, dtype=x.dtype), is_grads_batched=True)
        torch.testing.assert_close(found, x.cos().diag())
