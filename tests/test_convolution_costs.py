"""Which convolutions are left to torch, and the plans that keep others ahead of it."""

import pytest
import torch
from checks import assert_native, counted
from programs import fenced_intermediates
from test_convolutions import CLOSE, compiled, methods, statements_of, width  # noqa: F401
from torch import nn

from jitspec.backends.native.codegen.convolution.plan import Winograd
from jitspec.backends.native.ir.statements import Map


def served(layer, *shapes):
    """Records the first two shapes. The others must be hits."""
    layer.requires_grad_(False)
    with fenced_intermediates():
        fast = compiled(layer, torch.randn(shapes[0]))
        fast(torch.randn(shapes[1]))
        for shape in shapes[2:]:
            x = torch.randn(shape)
            torch.testing.assert_close(counted(fast, x, expect="hit"), layer(x), **CLOSE)
    return fast


def reasons(fast):
    return [why for _, why in assert_native(fast, whole=False).left_to_torch]


@pytest.mark.parametrize(("dilation", "is_left"), [(1, False), (12, True)])
def test_windows_that_are_mostly_padding_are_left_to_torch(dilation, is_left):
    layer = nn.Sequential(nn.Conv2d(64, 64, 3, padding=dilation, dilation=dilation), nn.ReLU())
    fast = served(layer, *[(4, 64, 14, 14)] * 3)
    assert reasons(fast) == ["torch wastes less on its padding and short rows"] * is_left


@pytest.mark.parametrize(("channels", "is_left"), [(16, False), (128, True)])
def test_short_rows_that_vary_are_left_to_torch_only_in_a_large_layer(channels, is_left):
    layer = nn.Conv2d(channels, channels, 3, padding=1)
    fast = served(layer, *[(4, channels, *plane) for plane in [(9, 11), (7, 8), (5, 12)]])
    assert bool(reasons(fast)) == is_left


def test_a_large_depthwise_layer_that_varies_is_left_to_torch_unless_it_fuses():
    layer = nn.Conv2d(32, 32, 5, padding=2, groups=32)
    shapes = [(2, 32, *plane) for plane in [(30, 33), (28, 29), (19, 40)]]
    assert reasons(served(layer, *shapes))
    assert not reasons(served(nn.Sequential(layer, nn.ReLU()), *shapes))


def test_a_strided_pointwise_layer_serves_planes_that_vary():
    shapes = [(2, 16, *plane) for plane in [(9, 11), (14, 12), (7, 8), (20, 5)]]
    assert_native(served(nn.Conv2d(16, 24, 1, 2, groups=2), *shapes))


def test_a_batch_of_tiny_planes_shares_winograds_filters():
    fast = served(nn.Conv2d(64, 64, 3, padding=1), *[(images, 64, 5, 5) for images in (2, 3, 7)])
    assert [type(method) for method in methods(fast)] == [Winograd]


def test_even_and_odd_columns_of_a_transposed_convolution_are_stored_together():
    fast = served(nn.ConvTranspose2d(8, 8, 3, 2, 1, groups=8), *[(2, 8, 9, 19)] * 3)
    assert sum(isinstance(s, Map) and bool(s.others) for s in statements_of(fast)) == 1
