"""`nn.TransformerEncoder` with a padding mask, which torch runs on nested tensors."""

import pytest
import torch
from checks import assert_native, assert_same, counted
from torch import nn

import jitspec

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@pytest.fixture(autouse=True)
def seeded_without_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def encoder(norm_first=False, hidden=16, **options):
    layer = nn.TransformerEncoderLayer(8, 2, hidden, batch_first=True, norm_first=norm_first)
    return nn.TransformerEncoder(layer, 2, **options).eval()


def batch(lengths, steps=5, filler=0.5):
    padding = torch.arange(steps) >= torch.tensor(lengths)[:, None]
    return torch.randn(*padding.shape, 8).masked_fill(padding[..., None], filler), padding


def check(fast, model, x, padding, expect):
    got = counted(fast, x, src_key_padding_mask=padding, expect=expect)
    assert_same(got, model(x, src_key_padding_mask=padding))


def compiled(model, **options):
    fast = jitspec.jit(model, warmup=0, **options)
    for expect in ("miss", "hit", "hit"):
        check(fast, model, *batch([5, 2, 3]), expect)
    return fast


@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm(8)}, {"norm_first": True}])
def test_any_padding_is_a_native_hit(options):
    model = encoder(**options)
    fast = compiled(model)
    for lengths in ([5, 5, 5], [1, 2, 1], [0, 3, 0]):
        for filler in (7.0, float("nan"), float("inf")):
            check(fast, model, *batch(lengths, filler=filler), "hit")
    assert_native(fast)


def test_one_entry_serves_every_length_and_batch():
    model = encoder()
    fast = compiled(model, dynamic=True)
    for lengths, steps in [([2, 1], 2), ([3, 17, 0, 9], 17), ([4] * 9, 33)]:
        check(fast, model, *batch(lengths, steps, filler=float("nan")), "hit")
    assert_native(fast)
    x, padding = batch([4, 2, 3], steps=6)
    with pytest.raises(RuntimeError, match="Mask size"):
        fast(x, src_key_padding_mask=padding[:, :5].contiguous())


def test_a_constant_shape_to_pad_to_stays_constant():
    def padded(x, padding):
        nested = torch._nested_tensor_from_mask(x, ~padding, mask_check=False)
        return nested.to_padded_tensor(0.0, (x.shape[0], 5, 8))

    fast = jitspec.jit(padded, warmup=0, dynamic=True)
    for lengths, steps, expect in [([3, 1], 5, "miss"), ([3, 1, 2], 5, "hit"), ([3, 1], 4, "miss")]:
        arguments = batch(lengths, steps)
        assert_same(counted(fast, *arguments, expect=expect), padded(*arguments))


def test_a_nan_stays_in_its_row_and_out_of_the_padding():
    model = encoder()
    x, padding = batch([4, 2, 3])
    x[1, 0, 0] = float("nan")
    check(compiled(model), model, x, padding, "hit")


@pytest.mark.parametrize("mask_check", [True, False])
def test_a_mask_with_gaps(mask_check):
    model = encoder(mask_check=mask_check)
    fast = compiled(model)
    x, padding = batch([4, 2, 3])
    check(fast, model, x, padding.flip(1), "miss" if mask_check else "hit")
    check(fast, model, x, padding, "hit")


def test_a_batch_of_nothing_but_padding_raises_as_in_eager():
    x, padding = batch([0, 0, 0])
    with pytest.raises(RuntimeError, match="at least one constituent"):
        compiled(encoder())(x, src_key_padding_mask=padding)


def test_a_wide_layer_skips_its_padding():
    model = encoder(hidden=2048)
    fast = compiled(model, dynamic=True)
    for lengths, steps in [([0, 2, 0, 1], 2), ([3, 17, 0], 20)]:
        x, padding = batch(lengths, steps, filler=float("nan"))
        check(fast, model, x, padding, "hit")
        x[1, 1, 0] = float("nan")
        check(fast, model, x, padding, "hit")
    assert {node.name for node, _ in assert_native(fast, whole=False).left_to_torch} <= {
        "aten.nonzero.default"
    }
    x, padding = batch([0, 0])
    with pytest.raises(RuntimeError, match="at least one constituent"):
        fast(x, src_key_padding_mask=padding)


@pytest.mark.parametrize("use", [torch.relu_, torch.relu, lambda nested: nested])
def test_other_uses_of_the_nested_tensor_are_recorded_too(use):
    def padded(x, padding):
        nested = torch._nested_tensor_from_mask(x, ~padding, mask_check=False)
        other = use(nested)
        return nested.to_padded_tensor(-1.0, x.shape), other

    fast = jitspec.jit(padded, warmup=0)
    for step in range(4):
        arguments = batch([step, 2, 3])
        got, wanted = counted(fast, *arguments, expect="hit" if step else "miss"), padded(*arguments)
        assert_same((got[0], got[1].unbind()), (wanted[0], wanted[1].unbind()))
