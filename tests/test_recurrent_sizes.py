"""Torch's recurrent layers as native code: over any length and batch, packed or not."""

import pytest
import torch
from checks import assert_native, assert_same, check_native, counted
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import jitspec
from jitspec.backends.native.lower.rules import recurrent

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=4),
    "gru": lambda: nn.GRU(3, 17, batch_first=True),
    "rnn": lambda: nn.RNN(3, 4, bias=False, bidirectional=True),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@pytest.fixture(autouse=True)
def seeded_without_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def packed(lengths):
    return pack_padded_sequence(torch.randn(max(lengths), len(lengths), 3), lengths, enforce_sorted=False)


def check(fast, function, *args, expect="hit"):
    assert_same(counted(fast, *args, expect=expect), function(*args))


def left_to_torch(fast):
    return {node.name for node, _ in assert_native(fast, whole=False).left_to_torch}


@each_layer
def test_steps_whose_products_do_not_fit_go_singly(make, monkeypatch):
    monkeypatch.setattr(recurrent, "MAX_PRODUCTS", 100)
    check_native(make(), torch.randn(7, 7, 3))


@each_layer
def test_a_packed_layer_is_native_for_any_lengths_with_one_total(make):
    layer = make()
    fast = jitspec.jit(layer, warmup=0)
    check(fast, layer, packed([2, 6, 4]), expect="miss")
    for lengths in ([6, 3, 3], [5, 1, 6], [2, 6, 4]):
        check(fast, layer, packed(lengths))
    assert left_to_torch(fast) <= {"zeros", "aten._local_scalar_dense.default"}  # for the initial state


@pytest.mark.parametrize("sizes", [[3, 1, 2], [3, 3, 3], [3, 4, -1], [2, 2, 2], [3, 1 << 62, 1 << 62]])
def test_batch_sizes_that_do_not_fit_the_data_are_left_to_torch(sizes):
    layer, state = nn.GRU(3, 4), torch.randn(1, 3, 4)
    fast, data = jitspec.jit(layer, warmup=0), torch.randn(6, 3)
    for expect in ("miss", "hit"):
        check(fast, layer, PackedSequence(data, torch.tensor([3, 2, 1])), state, expect=expect)
    hits = jitspec.stats(fast).hits
    with pytest.raises((RuntimeError, IndexError)):
        fast(PackedSequence(data, torch.tensor(sizes)), state)
    assert jitspec.stats(fast).hits == hits
