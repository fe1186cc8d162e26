"""The filterwise kernel for small convolutions: its results, what it fuses with, and where it is chosen."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, check_native, counted, entries
from programs import SmallNetwork, check, fenced_intermediates, filterwise, small_caches
from test_convolutions import CLOSE, compiled, hard_for_winograd, statements_of, width  # noqa: F401 (a fixture)
from torch import nn

from jitspec.backends import native
from jitspec.backends.native.codegen import target
from jitspec.backends.native.codegen.convolution.plan import plan
from jitspec.backends.native.ir.convolve import Convolve
from jitspec.backends.native.ir.evaluator import evaluate
from jitspec.backends.native.lower.lowering import lower

both_widths = pytest.mark.parametrize("width", [(32, 16), (64, 32)], indirect=True, ids=str)


def layers_of(fast):
    return [s for s in statements_of(fast) if isinstance(s, Convolve) and s.is_filterwise]


def two_stages(x, first, second):
    x = F.max_pool2d(F.leaky_relu(F.conv2d(x, first, padding=1)), 2)
    return F.max_pool2d(F.conv2d(x, second, padding=1).relu(), 2)


def stage_arguments(images=1):
    return [torch.randn(images, 1, 22, 26), torch.randn(8, 1, 3, 3), torch.randn(16, 8, 3, 3) / 8]


@both_widths
def test_random_networks_stay_inside_their_buffers():
    with fenced_intermediates(), filterwise(True):
        for seed in range(12):
            assert_native(check(seed, grad=seed == 7, kind=SmallNetwork), whole=False)


def test_pools_are_epilogues_and_every_stage_means_the_same():
    args = stage_arguments()
    fast = compiled(two_stages, *args)
    assert_same(counted(fast, *args, expect="hit"), two_stages(*args), **CLOSE)
    first, second = layers_of(fast)
    assert (first.pool, first.spread, second.pool, second.spread) == ((2, 2), 2, (2, 2), 1)
    assert first.out.buffer is second.x.buffer  # with no copy between them
    lowered = lower(entries(fast)[-1].native.graph)
    for stage in native.stages(lowered, native.PASSES):
        torch.testing.assert_close(evaluate(lowered, args), [two_stages(*args)], **CLOSE, msg=stage)


@pytest.mark.parametrize(("images", "width"), [(1, (64, 32)), (2, (32, 16))], indirect=["width"], ids=str)
@pytest.mark.parametrize(
    ("channels", "filters", "size", "stride", "padding", "dilation", "groups"),
    [
        (1, 3, (3, 3), 1, 1, 1, 1),
        (3, 8, (2, 5), 1, (0, 4), (3, 2), 1),
        (5, 20, (4, 1), (2, 3), (2, 0), 1, 1),
        (2, 16, (4, 4), 1, 2, 1, 1),
        (40, 70, (3, 3), 2, 1, 1, 1),
        (24, 24, (3, 3), (1, 2), 2, 2, 24),
    ],
)
def test_infinities_and_nans_spread_as_in_eager(
    images, channels, filters, size, stride, padding, dilation, groups
):
    def layer(x, w):
        return F.max_pool2d(F.conv2d(x, w, None, stride, padding, dilation, groups).relu(), 2)

    x = torch.randn(images, channels, 13, 15)
    w = torch.randn(filters, channels // groups, *size) / channels
    with filterwise(True), fenced_intermediates():
        fast = compiled(layer, x, w)
        assert len(layers_of(fast)) == 1
        for value in (1.0, math.inf, -math.inf, math.nan):
            for tensor, place in itertools.product((x, w), [(0,) * 4, (-1,) * 4, (0, 0, 1, -1)]):
                tensor[place] = value
                got = counted(fast, x, w, expect="hit")
                torch.testing.assert_close(got, layer(x, w), equal_nan=True, **CLOSE)
                tensor[place] = 1
                fast(x, w)  # so that the kernels never pause
        assert assert_native(fast).completed.value >= 30


@pytest.mark.parametrize(
    "after",
    [
        lambda y, r: y > r,
        lambda y, r: (y + r).double(),
        lambda y, r: y.bfloat16().float() * r[:, :, :1, :1].half(),
        lambda y, r: y.view(torch.int32) >> 31,
        lambda y, r: y[..., 1::2] - y[..., :-1:2],
        lambda y, r: y[..., 1:] - y[..., :-1],
        lambda y, r: y[:, :4] * y[:, 4:].sigmoid(),
        lambda y, r: y.flip(2).relu(),
        lambda y, r: y.transpose(2, 3) + r,
        lambda y, r: y[:, :, :1].expand(-1, -1, 9, -1) + r,
        lambda y, r: r.add_(y),
        lambda y, r: F.avg_pool2d(y, 3).flatten(1),
        lambda y, r: F.max_pool2d(y, 2, ceil_mode=True),
        lambda y, r: F.max_pool2d(y, 2, return_indices=True),
    ],
)
def test_any_statement_may_read_the_result(after):
    x, r = torch.randn(2, 3, 11, 11), torch.randn(2, 8, 9, 9)
    w = torch.randint(1, 4, (8, 3, 3, 3)).float()  # so that the sums are exact
    with filterwise(True):
        check_native(lambda x, w, r: after(F.conv2d(x, w), r), x.round(), w, r, whole=False)


def test_a_declined_weight_leaves_inputs_to_be_written_once():
    def step(x, w, count, last):
        y = F.conv2d(x, w, padding=1)
        count.add_(1)
        z = F.conv2d(y.relu(), w, padding=1)
        before = last * 2
        last.copy_(z)
        return before

    args = [torch.rand(2, 8, 6, 6), torch.rand(8, 8, 3, 3), torch.zeros(3), torch.rand(2, 8, 6, 6)]
    with filterwise(True):
        fast = compiled(step, *args)
        assert len(layers_of(fast)) == 2
    args[1][0, 0, 0, 0], args[3][:] = math.inf, 1
    copies = [arg.clone() for arg in args]
    assert_same((counted(fast, *args, expect="hit"), args), (step(*copies), copies))


def test_a_pool_of_planes_is_not_fused_with_the_transposition_after_it():
    def layer(x, w):
        return F.conv2d(F.max_pool2d(x, 2), w, groups=32)

    with filterwise(True):
        fast = compiled(layer, torch.randn(1, 32, 24, 40), torch.randn(32, 1, 3, 3))
        assert statements_of(fast)[0].out.strides[-1] == 1


def test_layers_that_share_an_input_may_need_different_layouts():
    def branches(x, first, wide, narrow):
        y = F.conv2d(x, first).relu()
        return F.conv2d(y, wide), F.conv2d(y, narrow)

    shapes = (1, 3, 12, 12), (16, 3, 3, 3), (16, 16, 3, 3), (4, 16, 3, 3)
    with filterwise(True):
        check_native(branches, *map(torch.randn, shapes), **CLOSE)


def winograd_case(channels=8, filters=16, taps=3, stride=1, columns=14):
    def layer(x, w):
        return F.conv2d(x, w, stride=(1, stride), padding=1)

    x = torch.randn(2, 12, columns, channels).permute(0, 3, 1, 2)
    w = torch.randn(filters, channels, 3, taps) / 8
    with filterwise(True), fenced_intermediates():
        fast = compiled(layer, x, w)
        assert [plan(statement, target.host()).is_winograd for statement in layers_of(fast)] == [True]
    return fast, layer, x, w


@pytest.mark.parametrize("sizes", [(8, 16, 3, 1, 14), (13, 21, 3, 1, 11), (12, 40, 5, 2, 17)], ids=str)
def test_winograd_keeps_infinities_and_nans(sizes):
    fast, layer, x, w = winograd_case(*sizes)
    for value in (1, math.inf, -math.inf, math.nan):
        for tensor, place in [(x, (0, 1, 4, 4)), (x, (-1,) * 4), (w, (-1, 0, 0, 0))]:
            tensor[place] = value
            assert_same(counted(fast, x, w, expect="hit"), layer(x, w), **CLOSE)
            tensor[place] = 1
            fast(x, w)  # so that the kernels never pause
    assert assert_native(fast).completed.value >= 21


@hard_for_winograd
def test_winograd_is_as_accurate_as_eager(change):
    fast, layer, x, w = winograd_case()
    change(x, w)
    exact = layer(x.double(), w.double())
    ours, eager = ((result - exact).abs() for result in (counted(fast, x, w, expect="hit"), layer(x, w)))
    for rows in (slice(None), slice(-2, -1)):
        assert ours[:, :, rows].max() <= 2 * eager[:, :, rows].max()


def test_a_call_to_torch_may_come_between_two_layers():
    def layers(x, first, second, other):
        y = F.conv2d(x, first, stride=2).relu()
        between = torch.special.zeta(other.abs() + 2, 1.0)
        return F.conv2d(y, second, stride=2), between

    shapes = (2, 3, 25, 25), (16, 3, 3, 3), (32, 16, 3, 3), (5,)
    with filterwise(True):
        check_native(layers, *map(torch.randn, shapes), whole=False, **CLOSE)


def test_the_batch_may_vary():
    with filterwise(True), fenced_intermediates():
        fast = compiled(two_stages, *stage_arguments(2))
        fast(*stage_arguments(4))
        for images in (3, 5):
            args = stage_arguments(images)
            assert_same(counted(fast, *args, expect="hit"), two_stages(*args), **CLOSE)
        assert len(layers_of(fast)) == 2


def test_a_batch_goes_through_in_pieces():
    with filterwise(True), small_caches():
        check_native(two_stages, *stage_arguments(5), **CLOSE)


def test_results_do_not_depend_on_the_number_of_threads():
    args, threads = stage_arguments(21), torch.get_num_threads()
    fast, results = compiled(two_stages, *args), []
    assert any(layer.workers for layer in layers_of(fast))
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(fast(*args))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[0], two_stages(*args), **CLOSE)
    assert all(torch.equal(result, results[0]) for result in results)


def test_weights_are_read_on_every_call():
    args = stage_arguments()
    fast = compiled(two_stages, *args)
    args[2].numpy()[3] *= -2
    assert_same(counted(fast, *args, expect="hit"), two_stages(*args), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes_keep_their_kernels(dtype):
    args = [arg.to(dtype).round() for arg in stage_arguments()]
    with filterwise(True):
        fast = compiled(two_stages, *args)
        assert not layers_of(fast)
    assert_same(counted(fast, *args, expect="hit"), two_stages(*args))


@pytest.mark.parametrize(
    ("layer", "shape", "is_chosen"),
    [
        (lambda: nn.Conv2d(32, 32, 5, 2, 2, groups=32), (2, 32, 49, 10), True),
        (lambda: nn.Sequential(nn.Conv2d(8, 64, 3, 1, 1), nn.MaxPool2d(2)), (1, 8, 7, 7), True),
        (lambda: nn.Conv1d(32, 32, 3), (1, 32, 18), False),  # its rows fill a vector
        (lambda: nn.Sequential(nn.Conv1d(1, 20, 3), nn.Conv1d(20, 20, 3, groups=20)), (2, 1, 132), False),
        (lambda: nn.Conv2d(1, 64, 3, 1, 1), (1, 1, 8, 8), False),  # its input is cheap to unfold
        (lambda: nn.Conv2d(16, 2, 3, 1, 1), (1, 16, 32, 32), False),  # too few filters
        (lambda: nn.Conv2d(16, 16, 3, 1, 1), (1, 16, 128, 128), False),  # it outgrows the cache
        (lambda: nn.Conv2d(16, 32, 3, 2, 1, groups=2), (1, 16, 14, 14), False),
    ],
)
def test_it_is_chosen_where_vectors_along_the_pixels_waste_lanes(layer, shape, is_chosen):
    assert bool(layers_of(compiled(layer().requires_grad_(False), torch.randn(shape)))) == is_chosen
