"""What autograd keeps on a tensor beyond its spec: `detach_`, and who may be written in place."""

import pytest
import torch
from checks import assert_native, assert_same, counted, entries
from torch import nn, ones, randn
from torch.autograd import grad

import jitspec


class Recurrent(nn.Module):
    def __init__(self, detach):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.h, self.detach = nn.GRUCell(3, 3), torch.zeros(1, 3), detach

    def forward(self, x):
        self.detach(self.h)
        self.h = self.cell(x, self.h)
        return self.h


@pytest.mark.parametrize("detach", [torch.Tensor.detach_, torch.detach_, torch.ops.aten.detach_.default])
def test_a_hidden_state_that_is_detached_in_place_keeps_a_compiled_backward_pass(detach):
    ours, theirs = Recurrent(detach), Recurrent(detach)
    fast = jitspec.jit(ours)
    for _ in range(6):
        x, before = randn(1, 3), ours.h
        got, want = (grad(f(x).sum(), m.cell.weight_hh) for f, m in ((fast, ours), (theirs, theirs)))
        assert_same(got, want)
        assert not before.requires_grad
    assert jitspec.stats(fast).hits == 4
    assert assert_native(fast, whole=False).backward


def used_before_and_after(h, w):
    before = h + w
    return before + h.detach_() * w, h


def written_afterwards(h, w):
    h.detach_()
    h += w * 2
    return h * w, h


def written_through_an_earlier_view(h, w):
    y = h * w
    first = y[0]
    y.detach_()
    y.mul_(w)
    return first * 2 + y, h


def written_then_detached(h, w):
    h.mul_(w)
    out = h + 1
    return out, h.detach_()


def detached_twice(h, w):
    out = h.detach_() * w
    return out, h.detach_()


@pytest.mark.parametrize(
    "function",
    [
        detached_twice,
        used_before_and_after,
        written_afterwards,
        written_through_an_earlier_view,
        written_then_detached,
    ],
)
def test_detach_in_place_cuts_what_eager_cuts(function):
    def observe(f):
        a, w = (torch.tensor([n, 3.0], requires_grad=True) for n in (1.0, 2.0))
        h = a * 2
        out, same = f(h, w)
        assert same is h
        loss = out.sum() + h.sum()
        gradients = grad(loss, (a, w), materialize_grads=True)
        return out, h, h._version, gradients

    fast = jitspec.jit(function, strict=True)
    for _ in range(4):
        assert_same(observe(fast), observe(function))
    assert jitspec.stats(fast).hits == 3


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_detach_in_place_in_each_mode(mode):
    def function(h):
        return h.detach_() + 1

    def observe(f, h):
        with mode():
            try:
                return f(h), h.requires_grad
            except RuntimeError:
                return -1

    fast = jitspec.jit(function)
    plain, leaf, view = lambda: ones(2), lambda: ones(2, requires_grad=True), lambda: ones(3)[1:]
    for make in [plain] * 4 + [leaf] * 4 + [view]:
        assert_same(observe(fast, make()), observe(function, make()))
    assert_native(fast)


def test_a_saved_tensor_that_is_detached_in_place_raises_in_the_backward_pass():
    @jitspec.jit
    def function(w):
        h = w.tanh()
        return (h * w).sum(), h.detach_()

    for _ in range(4):
        with pytest.raises(RuntimeError, match="detached in-place"):
            function(ones(2, requires_grad=True))[0].backward()


def test_an_abandoned_hit_leaves_the_history():
    fast = jitspec.jit(lambda h, flag: h.detach_() + 1 if flag else h + 1)
    for flag in (True, True, True, True, False):
        h = ones(2, requires_grad=True) * 2
        assert fast(h, torch.tensor(flag)).requires_grad == h.requires_grad == (not flag)


def test_a_program_that_detaches_in_place_is_saved(tmp_path):
    model = Recurrent(torch.detach_)
    fast = jitspec.jit(model)
    with torch.no_grad():
        fast(ones(1, 3))
        jitspec.save(fast, tmp_path / "cell")
        loaded = jitspec.load(tmp_path / "cell")
        for _ in range(3):
            assert_same(loaded(ones(1, 3)), model(ones(1, 3)))


def made_without_grad():
    base = ones(3, requires_grad=True) * 1
    with torch.no_grad():
        return base[1:]


@pytest.mark.parametrize(
    "unfit",
    [
        lambda: ones(2, requires_grad=True),
        lambda: ones(3, requires_grad=True)[1:],
        lambda: (ones(2, 2, requires_grad=True) * 1).unbind()[0],
        made_without_grad,
    ],
)
def test_a_write_that_autograd_refuses_is_no_hit(unfit):
    w, calls = ones(2, requires_grad=True), torch.zeros(())

    @jitspec.jit
    def scale(h):
        h.mul_(w)
        calls.add_(1)

    for _ in range(4):
        scale(w * 2)
    counted(scale, (ones(3, requires_grad=True) * 2)[1:], expect="hit")
    h, hits = unfit(), jitspec.stats(scale).hits
    with pytest.raises(RuntimeError, match=r"in-?place"):
        scale(h)
    assert (h._version, calls, jitspec.stats(scale).hits) == (0, 5, hits)


def used_without_being_saved(h, w):
    out = h * 2 + w
    return out + h.detach_() * w, h


def a_result_that_is_kept_as_state(h, w):
    state = (h * w).tanh()
    return state * 2, state.detach_()


def a_result_that_is_written_afterwards(h, w):
    state = h * w
    out = state + 1
    state.detach_()
    state += w
    return out * state, state


def written_and_viewed_afterwards(h, w):
    h.detach_()
    h[1:] += w[:1]
    return h.sin(), h[:1]


@pytest.mark.parametrize("has_history", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        used_without_being_saved,
        a_result_that_is_kept_as_state,
        a_result_that_is_written_afterwards,
        written_afterwards,
        written_and_viewed_afterwards,
        written_then_detached,
    ],
)
def test_detach_in_place_of_a_tensor_that_is_not_saved_stays_compiled(function, has_history):
    def observe(f):
        a, w = (torch.tensor([n, 3.0], requires_grad=True) for n in (1.0, 2.0))
        h = a * 2 if has_history else ones(2)
        out, state = f(h, w)
        wanted = [tensor for tensor in (a, w, h) if tensor.requires_grad]
        gradients = grad(out.sum() + state.sum(), wanted, allow_unused=True)
        return out, state, h, h._version, gradients

    fast = jitspec.jit(function, strict=True)
    for _ in range(4):
        assert_same(observe(fast), observe(function))
    assert assert_native(fast, whole=False).backward


def test_the_statistics_of_batch_norm_need_no_guard_in_python():
    fast = jitspec.jit(nn.BatchNorm1d(2))
    fast(randn(3, 2))
    assert not any("write_hazard" in str(guard.path) for guard in entries(fast)[0].trace.assumptions.guards)


def test_native_guards_tell_an_inference_tensor():
    w = ones(2, requires_grad=True)
    with torch.inference_mode():
        frozen = ones(2)
    scale, shift = jitspec.jit(lambda x: x * w), jitspec.jit(lambda x: x + w)
    for _ in range(4):
        scale(ones(2)), shift(frozen)
    assert_native(scale, whole=False)
    counted(shift, frozen, expect="hit")
    with pytest.raises(RuntimeError, match="Inference tensors"):
        scale(frozen)
