"""Resizing and row lookups, where a transposed copy takes the place of gathers."""

import math

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, check_native, counted
from programs import Lookups, check, fenced_intermediates
from torch import randn

import jitspec
from jitspec.backends.native.codegen import target


def upsample(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear")


def neighbours(channels, nearest):
    return channels.t()[nearest]


def embedded_channels(table, tokens):
    return F.embedding(tokens, table).mT.contiguous()


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (upsample, [randn(1, 5, 9, 11)]),
        (upsample, [randn(2, 2, 33, 11)]),
        (neighbours, [randn(24, 50), torch.arange(-50, 50).view(25, 4)]),
        (embedded_channels, [randn(40, 32), torch.arange(40).view(1, 40)]),
    ],
)
def test_no_kernel_gathers(function, args):
    if target.host().vector_bytes != 64:
        pytest.skip("other processors have other plans")
    assert not any("masked.gather" in text for text in check_native(function, *args).code)


def test_resizing_spreads_infinity_as_eager_does():
    x = randn(1, 5, 9, 11)
    x[0, 0, 4, 1], x[0, 1, 8, 10], x[0, 2, 0, 0] = math.inf, math.nan, -math.inf
    check_native(upsample, x)


def test_resizing_a_batch_that_varies():
    fast = jitspec.jit(upsample, warmup=0)
    for batch in (2, 3):
        fast(randn(batch, 5, 9, 11))
    x = randn(7, 5, 9, 11)
    assert_same(counted(fast, x, expect="hit"), upsample(x))
    assert_native(fast)


def test_an_index_out_of_range_raises():
    fast, channels, nearest = jitspec.jit(neighbours, warmup=0), randn(24, 50), torch.arange(100) // 2
    fast(channels, nearest)
    counted(fast, channels, nearest, expect="hit")
    with pytest.raises(IndexError, match="out of bounds"):
        fast(channels, nearest + 1)


def test_a_transposed_maximum_takes_no_gathers():
    """Its results are scattered, but there is only one for each ten loads."""
    native = check_native(lambda x: x.permute(2, 0, 1).amax(-1), randn(150, 10, 24))
    assert not any("masked.gather" in text for text in native.code)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(monkeypatch, seed):
    chosen = target.host()._replace(vector_bytes=(16, 32, 64)[seed % 3])
    monkeypatch.setattr(target, "host", lambda: chosen)
    with fenced_intermediates():
        assert_native(check(seed, grad=seed % 4 == 0, kind=Lookups), whole=False)


@pytest.mark.parametrize("scales", [(2.0, 1.0), (1.0, 1.0), (2.0, 2.0)])
def test_nearest_with_a_scale_that_disagrees_with_the_size(scales):
    upsample = torch.ops.aten.upsample_nearest2d
    check_native(lambda x: upsample(x, [5, 12], *scales), randn(1, 2, 5, 6), whole=False)


def test_the_same_one_of_two_equal_indices_wins():
    def put(x, indices, values):
        return x.index_put((indices,), values)

    indices, values = torch.arange(35).view(7, 5) % 34 // 4 % 3, randn(7, 5)
    check_native(put, randn(3), indices, values)
    check_native(put, randn(3), indices, values.T.contiguous().T, whole=False)
    check_native(put, randn(3), indices.T, values.T, whole=False)
    check_native(put, randn(3), indices.T, values[:, 0], whole=False)
    check_native(put, randn(3, 4), indices, randn(4, 7, 5).permute(1, 2, 0))
