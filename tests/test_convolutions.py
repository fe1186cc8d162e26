"""The kernels of `Convolve`: which one runs, what is fused into it, and where Winograd has to give way."""

import math

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, check_native, counted, entries
from programs import Network, check, fenced_intermediates, make_input, small_caches, small_convolutions
from torch import nn

import jitspec
from jitspec.backends import native
from jitspec.backends.native.codegen import target
from jitspec.backends.native.codegen.contract_kernel import PairKernel, describe
from jitspec.backends.native.codegen.convolution.plan import Depthwise, Direct, Winograd, plan
from jitspec.backends.native.ir.convolve import Convolve
from jitspec.backends.native.ir.evaluator import evaluate
from jitspec.backends.native.ir.statements import flattened
from jitspec.backends.native.ir.verifier import verify
from jitspec.backends.native.lower.lowering import lower

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True, params=[(64, 32)], ids=str)
def width(request, monkeypatch):
    """LLVM splits vectors that are too wide for the host, so these kernels run anywhere."""
    vector_bytes, registers = request.param
    chosen = target.host()._replace(vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setattr(target, "host", lambda: chosen)
    torch.manual_seed(0)


def statements_of(fast):
    lowered = lower(assert_native(fast).graph)
    for _ in native.stages(lowered, native.PASSES):
        verify(lowered)
    return flattened(lowered.statements)


def methods(fast):
    return [plan(s, target.host()) for s in statements_of(fast) if isinstance(s, Convolve)]


def compiled(function, *args, **options):
    fast = jitspec.jit(function, warmup=0, strict=True, **options)
    fast(*args)
    return fast


def padded_by_one(x, w):
    return F.conv2d(x, w, padding=1)


def block(x, expand, depthwise, project, full):
    y = F.conv2d(x, expand).clamp(0, 6)
    y = F.conv2d(F.pad(y, (0, 2, 1, 1)), depthwise, groups=48).relu()
    y = F.conv2d(y, project) + x
    return F.max_pool2d(padded_by_one(y, full).relu() + y, 3, 2, 1)


def block_arguments(images=1):
    shapes = (48, 32, 1, 1), (48, 1, 3, 3), (32, 48, 1, 1), (32, 32, 3, 3)
    return [torch.randn(images, 32, 21, 19), *(torch.randn(shape) / 8 for shape in shapes)]


@pytest.mark.parametrize("width", [(32, 16), (64, 32)], indirect=True, ids=str)
def test_random_networks_stay_inside_their_buffers():
    with fenced_intermediates(), small_convolutions():
        for seed in range(8):
            assert_native(check(seed, grad=seed == 7, kind=Network), whole=False)


def test_a_block_is_one_kernel_for_each_layer_and_every_stage_means_the_same():
    args = block_arguments()
    fast = compiled(block, *args)
    torch.testing.assert_close(counted(fast, *args, expect="hit"), block(*args), **CLOSE)
    assert [type(method) for method in methods(fast)] == [Direct, Depthwise, Direct, Winograd, Depthwise]
    assert len(statements_of(fast)) == 5
    lowered = lower(entries(fast)[-1].native.graph)
    for stage in native.stages(lowered, native.PASSES):
        torch.testing.assert_close(evaluate(lowered, args), [block(*args)], **CLOSE, msg=stage)


def test_a_layer_keeps_its_planes_for_a_large_depthwise_one():
    def layers(x, expand, depthwise):
        return F.conv2d(F.conv2d(x, expand).relu(), depthwise, padding=1, groups=384)

    fast = compiled(layers, torch.randn(1, 64, 14, 14), torch.randn(384, 64, 1, 1), torch.randn(384, 1, 3, 3))
    assert [type(method) for method in methods(fast)] == [Direct, Depthwise]


def test_channels_last_is_converted_only_on_the_way_in_and_out():
    args = [arg.contiguous(memory_format=torch.channels_last) for arg in block_arguments()]
    assert len(check_native(block, *args, **CLOSE).groups) <= 5 + 3


def test_the_batch_may_vary():
    with fenced_intermediates():
        fast = compiled(block, *block_arguments(2))
        fast(*block_arguments(4))
        for images in (3, 5):
            args = block_arguments(images)
            torch.testing.assert_close(counted(fast, *args, expect="hit"), block(*args), **CLOSE)
    assert len(assert_native(fast).groups) == 5


@pytest.mark.parametrize("side", [7, 14])
def test_pixels_beyond_the_last_vector_are_dot_products(side):
    layer, x = (
        nn.Sequential(nn.Conv2d(256, 44, 1), nn.GELU()).requires_grad_(False),
        torch.randn(1, 256, side, side),
    )
    fast = compiled(layer, x)
    torch.testing.assert_close(counted(fast, x, expect="hit"), layer(x))
    assert methods(fast)[0].leftover == side * side % 16


@pytest.mark.parametrize("width", [(32, 16)], indirect=True, ids=str)
@pytest.mark.parametrize(
    ("channels", "filters", "side", "columns", "packs"),
    [
        (24, 102, 15, 16, False),
        (64, 16, 27, 24, False),
        (16, 48, 32, 16, True),
        (136, 70, 14, 16, True),
        (256, 96, 7, 49, True),
    ],
)
def test_a_pointwise_band_is_one_tile_wide_with_avx2(channels, filters, side, columns, packs):
    layer, x = nn.Conv2d(channels, filters, 1).requires_grad_(False), torch.randn(2, channels, side, side)
    with fenced_intermediates():
        fast = compiled(layer, x)
    torch.testing.assert_close(counted(fast, x, expect="hit"), layer(x), **CLOSE)
    assert [(method.columns, method.packs) for method in methods(fast)] == [(columns, packs)]


def winograd_case():
    x, w = torch.randn(2, 64, 23, 21), torch.randn(64, 64, 3, 3) / 24
    fast = compiled(padded_by_one, x, w)
    assert [type(method) for method in methods(fast)] == [Winograd]
    return fast, x, w


hard_for_winograd = pytest.mark.parametrize(
    "change",
    [
        lambda x, w: x.mul_(100),
        lambda x, w: x.add_(1000),
        lambda x, w: (x.add_(1000), w.sub_(w.mean((2, 3), keepdim=True))),
        lambda x, w: x[0, 3, 5, 6].fill_(1e7),
        lambda x, w: x.mul_(torch.randn_like(x).mul(3).exp()),
        lambda x, w: (x.mul_(1000), nn.init.dirac_(w)),
        lambda x, w: (x[:, :, -1].fill_(1e7), w[:, :, 2].zero_()),
    ],
    ids=["large", "offset", "edges", "outlier", "heavy tails", "identity", "masked"],
)


@hard_for_winograd
def test_winograd_is_as_accurate_as_eager(change):
    fast, x, w = winograd_case()
    change(x, w)
    exact = padded_by_one(x.double(), w.double())
    ours, eager = (
        (result - exact).abs() for result in (counted(fast, x, w, expect="hit"), padded_by_one(x, w))
    )
    for rows in (slice(None), slice(-2, -1)):
        assert ours[:, :, rows].max() <= 2 * eager[:, :, rows].max()


def test_winograd_is_as_accurate_as_eager_over_many_channels():
    x, w = torch.randn(1, 256, 14, 14).relu(), torch.randn(64, 256, 3, 3)
    fast, exact = compiled(padded_by_one, x, w), padded_by_one(x.double(), w.double())
    assert (counted(fast, x, w, expect="hit") - exact).norm() <= 2 * (padded_by_one(x, w) - exact).norm()


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 3e38])
def test_winograd_keeps_infinities_and_nans(value):
    fast, x, w = winograd_case()
    x[0, 1, 4, 4] = x[0, 1, 4, 5] = x[1, 9, 22, 20] = value
    got, want = counted(fast, x, w, expect="hit"), padded_by_one(x, w)
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("plane", [(9, 9), (7, 8), (7, 10), (10, 9)], ids=str)
def test_winograd_takes_many_channels_in_blocks_and_trims_odd_planes(plane, layout):
    x, w = torch.randn(1, 192, *plane), torch.randn(64, 192, 3, 3).contiguous(memory_format=layout) / 40
    with fenced_intermediates():
        fast = compiled(padded_by_one, x, w)
        torch.testing.assert_close(counted(fast, x, w, expect="hit"), padded_by_one(x, w), **CLOSE)
    (method,) = methods(fast)
    assert method.block == (16 if plane == (7, 8) else 32)
    assert method.needed(15) == (plane[0] // 2, plane[1] // 2)
    # The first slab is masked, the second is not, and the weights are live.
    w.data[:32, :, 2] = 0
    x[:, :, -1] = 1e7
    got, want = counted(fast, x, w, expect="hit"), padded_by_one(x, w)
    torch.testing.assert_close(got[:, :32, -2], want[:, :32, -2], **CLOSE)
    torch.testing.assert_close(got[:, 32:, :-3], want[:, 32:, :-3], **CLOSE)
    assert assert_native(fast).completed.value == 2


def test_winograd_layers_that_differ_in_their_epilogues_share_their_code():
    def residual(x, first, second):
        return padded_by_one(padded_by_one(x, first).relu(), second) + x

    args = torch.randn(1, 48, 18, 18), *torch.randn(2, 48, 48, 3, 3) / 20
    code = "".join(check_native(residual, *args, **CLOSE).code)
    assert (code.count("define internal"), code.count("call void @subroutine")) == (1, 2)


@pytest.mark.parametrize("width", [(32, 16), (64, 32)], indirect=True, ids=str)
@pytest.mark.parametrize(
    ("plane", "stride", "dilation"),
    [
        ((29, 14), 1, 1),
        ((15, 28), 1, 1),
        ((9, 12), 1, 2),
        ((9, 15), 1, 1),
        ((17, 56), 2, 1),
        ((14, 31), 3, 2),
    ],
)
def test_the_taps_of_a_row_may_share_a_load(plane, stride, dilation):
    def layers(x, w):
        return F.conv2d(x, w, None, stride, dilation, dilation, 3), F.max_pool2d(x, 3, stride, 1, dilation)

    args = torch.randn(2, 3, *plane), torch.randn(3, 1, 3, 3)
    with fenced_intermediates():
        fast = compiled(layers, *args)
        assert_same(counted(fast, *args, expect="hit"), layers(*args))
    assert [type(method) for method in methods(fast)] == [Depthwise, Depthwise]


def test_results_do_not_depend_on_the_number_of_threads():
    args, threads = block_arguments(3), torch.get_num_threads()
    fast, results = compiled(block, *args), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(fast(*args))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


def test_global_pooling_of_channels_last_has_kernels():
    x = torch.randn(2, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    check_native(
        lambda x: (F.adaptive_avg_pool2d(x.relu(), 1), F.adaptive_avg_pool2d(x, 1).flatten(1) * 2), x
    )


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
def test_a_window_far_larger_than_the_input_is_not_padded_out(pool):
    program = check_native(lambda x: pool(x, (1280, 900), ceil_mode=True), torch.randn(1, 16, 7, 5))
    assert program.scratch_bytes < 4096


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_past_of_a_streaming_convolution_is_a_part_of_its_window(mode):
    def step(x, past, w):
        window = torch.cat([past, x], -1)
        past = window[..., -2:]
        return F.conv1d(window, w), past, past, (x * 2).unsqueeze(0).transpose(2, 3)[:, :, 1::3]

    args = torch.randn(1, 8, 16), torch.randn(1, 8, 2), torch.randn(8, 8, 3)
    with mode():
        fast = compiled(step, *args)
        got, want = counted(fast, *args, expect="hit"), step(*args)
    assert_same(got, want)
    assert got[1] is got[2]
    for ours, eager in zip(got, want, strict=True):
        facts = [(t.storage_offset(), t.numel(), t.is_contiguous(), t.is_inference()) for t in (ours, eager)]
        assert facts[0] == facts[1]


@pytest.mark.parametrize(
    ("layer", "shape", "phases"),
    [
        (lambda: nn.ConvTranspose2d(16, 8, 4, 2, 1), (2, 16, 9, 7), 4),
        (lambda: nn.ConvTranspose2d(16, 8, 3, 2, 1, (1, 0)), (1, 16, 8, 9), 4),
        (lambda: nn.ConvTranspose2d(8, 8, 4, (1, 2), 1, groups=8), (1, 8, 8, 9), 2),
        (lambda: nn.ConvTranspose1d(16, 8, 7, 3, 2), (1, 16, 50), 3),
    ],
)
def test_a_transposed_convolution_is_one_convolution_for_each_phase(layer, shape, phases):
    layer, x = layer().requires_grad_(False), torch.randn(shape)
    with small_convolutions():
        fast = compiled(layer, x)
        assert len(methods(fast)) == phases
    assert_same(counted(fast, x, expect="hit"), layer(x))


@pytest.mark.parametrize(
    ("channels", "filters", "taps", "dilation", "columns"),
    [(32, 64, 3, 1, 16), (22, 15, 3, 4, 13), (16, 24, 5, 2, 16), (48, 16, 2, 1, 16), (200, 16, 7, 1, 16)],
)
def test_a_short_row_takes_its_terms_in_pairs(channels, filters, taps, dilation, columns):
    shapes = (1, channels, columns + (taps - 1) * dilation), (filters, channels, taps), (filters,)
    args = [make_input((shape, torch.empty(shape).stride()), torch.float32, 1) for shape in shapes]
    args[0][0, 1, -1] = math.inf

    def layer(x, w, bias):
        return F.conv1d(x / 8, w, bias, dilation=dilation).tanh()

    fast = compiled(layer, *args)
    assert_same(counted(fast, *args, expect="hit"), layer(*args), **CLOSE)
    assert isinstance(describe(statements_of(fast)[1], target.host()).kernel, PairKernel)


def test_an_epilogue_reads_one_tensor_through_two_views():
    x, w, r = torch.randn(1, 8, 8, 8), torch.randn(8, 1, 3, 3), torch.randn(1, 8, 8, 8)
    check_native(lambda x, w, r: F.conv2d(x, w, padding=1, groups=8) + r - r[..., :1], x, w, r)


def test_filters_may_be_a_part_of_the_padded_input():
    def correlate(x):
        padded = F.pad(x, (1, 1, 1, 1))
        return F.conv2d(padded, padded[:, :, :3, :3].transpose(0, 1), groups=8)

    check_native(correlate, torch.randn(1, 8, 9, 20))


def test_a_batch_goes_through_in_pieces():
    with small_caches():
        check_native(block, *block_arguments(3), **CLOSE)
