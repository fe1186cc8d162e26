"""Torch's recurrent layers as native code: over any length and batch, packed or not."""

import pytest
import torch
from checks import assert_native, assert_same, check_native, counted
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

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


def test_steps_whose_products_do_not_fit_go_singly(monkeypatch):
    monkeypatch.setattr(recurrent, "MAX_PRODUCTS", 100)
    check_native(LAYERS["rnn"](), torch.randn(7, 7, 3))


@each_layer
def test_one_entry_serves_every_length_and_batch(make, monkeypatch):
    monkeypatch.setattr(recurrent, "MAX_PRODUCTS", 1000)
    layer = make()
    fast = jitspec.jit(layer, warmup=0, dynamic=True)
    check(fast, layer, torch.randn(4, 5, 3), expect="miss")
    for sizes in [(2, 2), (3, 17), (17, 3), (70, 9), (2, 300)]:
        check(fast, layer, torch.randn(*sizes, 3))
    assert_native(fast)


@each_layer
def test_one_entry_serves_every_packed_batch(make):
    layer = make()
    fast = jitspec.jit(layer, warmup=0, dynamic=True)
    check(fast, layer, packed([2, 6, 4]), expect="miss")
    for lengths in ([6, 3, 3], [2, 1], [1, 40, 1, 9, 9], [3] * 17):
        check(fast, layer, packed(lengths))
    assert left_to_torch(fast) <= {"zeros", "aten._local_scalar_dense.default"}  # for the initial state


def test_packing_inside_the_call_takes_its_sizes_from_the_lengths():
    layer = LAYERS["gru"]()

    def encode(x, lengths):
        outputs, state = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(outputs), state

    fast = jitspec.jit(encode, warmup=0, dynamic=True)
    check(fast, encode, torch.randn(7, 3, 3), torch.tensor([2, 6, 4]), expect="miss")
    for steps, lengths in [(7, [7, 7, 7]), (7, [1, 2, 1]), (20, [3, 19, 5, 1])]:
        check(fast, encode, torch.randn(steps, len(lengths), 3), torch.tensor(lengths))
    assert "aten.gru.data" not in left_to_torch(fast)
    with pytest.raises(RuntimeError, match="greater than 0"):
        fast(torch.randn(7, 3, 3), torch.tensor([2, 0, 4]))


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
