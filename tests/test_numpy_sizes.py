"""One entry serves NumPy arrays of many shapes, unless the call needs the shape."""

import numpy as np
import pytest
import torch
from checks import assert_native, entries
from test_numpy import WEIGHT, assert_alike, net

import jitspec

ROWS = (5, 7, 3, 4, 9, 8, 2, 16, 11, 6)


def batch(rows):
    return np.random.default_rng(rows).normal(size=(rows, 4)).astype(np.float32)


def run(function, lengths=ROWS, **options):
    fast = jitspec.jit(function, **options)
    for rows in lengths:
        assert_alike(fast(batch(rows)), function(batch(rows)))
    return fast


GENERAL = {
    "from_numpy": lambda a: (torch.from_numpy(a) @ WEIGHT).softmax(0),
    "tensor": lambda a: net(a) if isinstance(a, np.ndarray) and a is not None and a.ndim == 2 else None,
    "before and after": lambda a: (np.clip(net((a - a.mean(0)) / 2).numpy(), -0.5, 0.5), a),
    "no copy": lambda a: net(np.ascontiguousarray(np.asarray(a).astype(np.float32, copy=False))),
    "sizes of the tensor": lambda a: (x := torch.tensor(a)).view(len(x), 2, 2).sum(1) / x.shape[0],
    "two tensors": lambda a: net(a).sum(1) * torch.as_tensor(a[:, 0]) + WEIGHT[0][a.argmax(1)],
    "flat": lambda a: torch.from_numpy(a.reshape(-1)).exp(),
}


@pytest.mark.parametrize("name", GENERAL)
def test_one_entry_serves_all_lengths(name):
    fast = run(GENERAL[name])
    assert jitspec.stats(fast).hits == len(ROWS) - 2, str(jitspec.explain(fast))
    assert assert_native(fast, whole=False).groups
    for odd in (batch(1), batch(0)[:0] if name == "flat" else batch(12)[::2], np.asfortranarray(batch(5))):
        assert_alike(fast(odd), GENERAL[name](odd))


def test_dynamic_makes_the_first_entry_general():
    assert jitspec.stats(run(net, dynamic=True)).misses == 1


def test_only_the_size_that_has_changed_is_a_variable():
    fast = run(lambda a: torch.from_numpy(a).exp())
    assert [variable.origin for variable in entries(fast)[-1].variables] == ["a.shape[0]"]
    assert_alike(fast(np.zeros((3, 6), np.float32)), torch.ones(3, 6))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, a):
        return x.repeat(len(a), 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: net(a) / len(a),
        lambda a: net(a).view((a * 2).shape[0], -1),
        lambda a: sum(net(a)[row] for row in range(net(a).shape[0])),
        lambda a: Scaled.apply(WEIGHT, a),
    ],
)
def test_a_call_that_needs_the_shape_has_an_entry_for_each(function):
    fast = run(function, ROWS * 2, warmup=9, backend="replay")
    assert jitspec.stats(fast).hits == len(ROWS), str(jitspec.explain(fast))


def test_a_training_step_takes_batches_of_any_length():
    def train(jit):
        weight = WEIGHT.clone().requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=0.1)

        @jit
        def step(x, labels):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(torch.from_numpy(x) @ weight, torch.tensor(labels)).backward()
            optimizer.step()

        for rows in ROWS:
            step(batch(rows), np.arange(rows) % 4)
        with pytest.raises(ValueError, match="batch_size"):
            step(batch(5), np.arange(4))
        return weight.detach(), step

    (got, fast), (want, _) = train(jitspec.jit), train(lambda step: step)
    assert_alike(got, want)
    assert jitspec.stats(fast).hits >= 6, str(jitspec.explain(fast))
    assert assert_native(fast, whole=False).groups


def test_a_saved_program_takes_any_length(tmp_path):
    jitspec.save(run(net, ROWS[:3]), tmp_path)
    loaded = jitspec.load(tmp_path)
    for rows in ROWS:
        assert_alike(loaded(batch(rows)), net(batch(rows)))
    assert jitspec.stats(loaded).misses == 1, str(jitspec.explain(loaded))
