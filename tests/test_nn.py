"""`jitspec.nn` layers are interchangeable with torch's."""

import inspect
import itertools
import pickle

import pytest
import torch
from torch import nn, randn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

import jitspec
from jitspec.backends.loop import CompiledLoop
from jitspec.compiler import loops

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
KINDS = [
    ("GRU", {}),
    ("LSTM", {}),
    ("LSTM", {"proj_size": 3}),
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
]


@pytest.fixture(autouse=True)
def compile_at_once(monkeypatch):
    ran, original = [], CompiledLoop.__call__
    monkeypatch.setattr(CompiledLoop, "__call__", lambda self, *args: ran.append(1) or original(self, *args))
    monkeypatch.setattr(loops, "WARMUP_CALLS", 0)
    jitspec.clear(jitspec.scan)
    return ran


def twins(kind, *args, **options):
    layers = []
    for package in (jitspec.nn, nn):
        torch.manual_seed(3)
        layers.append(getattr(package, kind)(*args, **options))
    return layers


def outcome(layer, x, state, lengths=None):
    torch.manual_seed(5)
    given = (
        x if lengths is None else pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    )
    output, final = layer(given, state)
    outputs = [output.data if isinstance(output, PackedSequence) else output, *tree_leaves(final)]
    leaves = [x, *layer.parameters(), *([] if state is None else tree_leaves(state))]
    return output, final, torch.autograd.grad(sum(out.sin().sum() for out in outputs), leaves), torch.rand(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("kind", "extra"), KINDS)
def test_outputs_states_and_gradients(compile_at_once, kind, extra, bias, dtype):
    grid = itertools.product(
        [1, 2], [False, True], [False, True], ["batched", "unbatched", "packed"], [False, True]
    )
    for layers, batch_first, bidirectional, form, has_state in grid:
        options = {"dropout": 0.3 * (layers - 1), "batch_first": batch_first, "bidirectional": bidirectional}
        ours, theirs = twins(kind, 4, 5, layers, bias=bias, dtype=dtype, **options, **extra)
        batch = [] if form == "unbatched" else [2]
        x = randn(*([*batch, 6] if batch_first else [6, *batch]), 4, dtype=dtype, requires_grad=True)
        sizes = [extra.get("proj_size", 5), 5][: 1 + (kind == "LSTM")]
        state = [
            randn(layers * (1 + bidirectional), *batch, n, dtype=dtype, requires_grad=True) for n in sizes
        ]
        state = None if not has_state else tuple(state) if kind == "LSTM" else state[0]
        lengths = [4, 6] if form == "packed" else None
        got, want = (outcome(layer, x, state, lengths) for layer in (ours, theirs))
        torch.testing.assert_close(
            got, want, **({"rtol": 1e-4, "atol": 2e-5} if dtype is torch.float32 else {})
        )
    assert compile_at_once


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_2048_steps(compile_at_once, kind):
    ours, theirs = twins(kind, 4, 8, dtype=torch.float64)
    x = randn(2048, 1, 4, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(outcome(ours, x, None), outcome(theirs, x, None))
    with torch.no_grad():
        torch.testing.assert_close(ours(x), theirs(x))
    assert len(compile_at_once) >= 3


@pytest.mark.parametrize(("kind", "extra"), KINDS)
def test_same_class_signature_and_state(kind, extra):
    ours, theirs = twins(kind, 4, 5, 2, **extra)
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    x = randn(3, 2, 4)
    torch.testing.assert_close(pickle.loads(pickle.dumps(ours))(x), theirs(x))


@pytest.mark.parametrize("kind", ["GRU", "LSTM", "RNN"])
def test_bad_input_raises_the_same_types(kind):
    def pair(h):
        return (h, h) if kind == "LSTM" else h

    x = randn(3, 2, 4)
    calls = [
        (x[None],),
        (x[..., :3],),
        (x.double(),),
        (x[:0],),
        (x, pair(randn(1, 3, 5))),
        (x[0], pair(randn(1, 2, 5))),
    ]
    ours, theirs = twins(kind, 4, 5)
    for args in [*calls, (x, pair(randn(1, 2, 5).double())), ([1, 2],)]:
        with pytest.raises(Exception) as expected:
            theirs(*args)
        with pytest.raises(expected.type):
            ours(*args)


def test_inside_a_jitted_model():
    ours, theirs = twins("LSTM", 4, 5, 2, batch_first=True)
    fast = jitspec.jit(ours)
    for _ in range(4):
        x = randn(2, 7, 4, requires_grad=True)
        torch.testing.assert_close(outcome(fast, x, None), outcome(theirs, x, None))
    assert jitspec.stats(fast).hits == 3
