"""NaN and infinities spread through convolutions as they do in eager, whichever kernel torch chooses."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, counted
from programs import small_caches

import jitspec

# The shapes of the input and the weight, and the options.
LAYERS = {
    "direct": ((2, 8, 24, 24), (16, 8, 3, 3), {"padding": 1}),
    "stem": ((1, 3, 100, 100), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    "winograd": ((2, 32, 15, 15), (32, 32, 3, 3), {"padding": 1}),
    "winograd without padding": ((2, 32, 16, 16), (32, 32, 3, 3), {}),
    "depthwise": ((1, 16, 14, 14), (16, 1, 3, 3), {"padding": 1, "groups": 16}),
    "small": ((2, 3, 8, 8), (4, 3, 3, 3), {"padding": 1}),
    "small, one image": ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": 1}),
    "tiny plane": ((2, 16, 2, 2), (16, 16, 3, 3), {"padding": 1}),
    "one dimension": ((2, 4, 40), (6, 4, 3), {"padding": 2, "dilation": 2}),
    "three dimensions": ((2, 2, 4, 4, 4), (3, 2, 3, 3, 3), {"padding": 1}),
    "transposed": ((2, 4, 6, 6), (4, 3, 3, 3), {"stride": 2}),
    "transposed by phases": ((1, 32, 32, 32), (32, 3, 7, 7), {"padding": 3, "stride": 2}),
}


def layer(name, dtype=torch.float32):
    x, weight, options = LAYERS[name]
    convolve = getattr(F, f"conv{'_transpose' if 'transposed' in name else ''}{len(x) - 2}d")
    args = [torch.randn(x, dtype=dtype), torch.randn(weight, dtype=dtype) / 8]
    return lambda x, weight: convolve(x, weight, **options), args


def spoiled(clean):
    for number, value in itertools.product(range(len(clean)), [torch.nan, torch.inf, -torch.inf]):
        for place in (0, clean[number].numel() // 3 + 3, -1):
            args = [x.clone() for x in clean]
            args[number].view(-1)[place] = value
            yield args


def check_spoiled(function, clean, call=lambda f, args: f(*args)):
    """Clean calls come between the others, so that the kernels never pause."""
    fast = jitspec.jit(function, warmup=0, strict=True)
    tolerance = 0.05 if clean[0].dtype is torch.bfloat16 else 1e-4
    call(fast, clean)
    for args in itertools.chain.from_iterable((clean, args) for args in spoiled(clean)):
        got = call(lambda *args: counted(fast, *args, expect="hit"), args)
        assert_same(got, call(function, args), atol=tolerance, rtol=tolerance)
    return fast


@pytest.mark.parametrize("name", LAYERS)
def test_results(name):
    assert assert_native(check_spoiled(*layer(name))).completed.value >= 18


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["small", "transposed"])
def test_other_dtypes(name, dtype):
    check_spoiled(*layer(name, dtype))


@pytest.mark.parametrize("name", ["direct", "winograd", "depthwise", "small"])
def test_an_epilogue_and_a_pool_that_hide_them(name):
    convolve, args = layer(name)

    def function(x, weight):
        y = convolve(x, weight)
        return F.max_pool2d(torch.where(y > 0, F.relu6(y), 0), 2)

    assert_native(check_spoiled(function, args))


@pytest.mark.parametrize("name", ["small", "depthwise", "one dimension", "transposed"])
def test_gradients(name):
    convolve, args = layer(name)

    def call(function, args):
        leaves = [x.clone().requires_grad_() for x in args[:2]]
        return torch.autograd.grad(function(*leaves), leaves, args[2])

    check_spoiled(convolve, [*args, torch.randn_like(convolve(*args))], call)


def test_explicit_padding_stays_native():
    fast = check_spoiled(lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1)), w), layer("direct")[1])
    assert assert_native(fast).completed.value == 36


def counts_between(x, weight, total):
    y = F.conv2d(x, weight, padding=1)
    total.add_(1)
    return y.relu()


def adds_result(x, weight, total):
    return total.add_(F.conv2d(F.conv2d(x, weight, padding=1).relu(), weight, padding=1))


@pytest.mark.parametrize("step", [counts_between, adds_result])
def test_an_input_is_written_once_when_the_kernels_decline(step):
    x, weight, total = torch.randn(4, 8, 32, 32), torch.randn(8, 8, 3, 3) / 8, torch.zeros(4, 8, 32, 32)
    fast = jitspec.jit(step, warmup=0, strict=True)
    with small_caches():
        fast(x, weight, total)
        counted(fast, x, weight, total, expect="hit")
    x[-1, 0, 0, 0], theirs = torch.inf, total.clone()
    got = counted(fast, x, weight, total, expect="hit")
    assert_same((got, total), (step(x, weight, theirs), theirs), atol=1e-4, rtol=1e-4)
    assert assert_native(fast).completed.value == 1


def test_a_recurrent_state_is_intact_when_the_kernels_decline():
    def step(x, weight, state):
        state.copy_(F.conv2d(x + state, weight, padding=1).tanh())

    x, weight, state = torch.randn(1, 16, 64, 64), torch.randn(16, 16, 3, 3) / 12, torch.zeros(1, 16, 64, 64)
    fast = jitspec.jit(step, warmup=0, strict=True)
    fast(x, weight, state)
    counted(fast, x, weight, state, expect="hit")
    x[0, 0, 0, 0], theirs = torch.inf, state.clone()
    counted(fast, x, weight, state, expect="hit")
    step(x, weight, theirs)
    assert_same(state, theirs)
    assert assert_native(fast).completed.value == 1


@pytest.mark.parametrize("backend", ["native", "replay"])
def test_an_input_with_history_may_be_written_before_a_convolution(backend):
    def block(x, weight):
        return F.conv2d(x.mul_(2), weight, padding=1)

    def outcome(function):
        y = x * 1
        result = function(y, weight)
        return result, y, y._version, torch.autograd.grad(result.sum() + y.sum(), (x, weight))

    x, weight = (tensor.requires_grad_() for tensor in layer("small")[1])
    fast = jitspec.jit(block, warmup=0, strict=True, backend=backend)
    outcome(fast)
    for value in (1, torch.inf):
        weight.detach()[0, 0, 0, 0] = value
        got = outcome(lambda *args: counted(fast, *args, expect="hit"))
        assert_same(got, outcome(block), atol=1e-4, rtol=1e-4)
    assert backend == "replay" or assert_native(fast).completed.value == 1


@torch.library.custom_op("convolution_nan::branches", mutates_args=())
def branches(x: torch.Tensor) -> torch.Tensor:
    return x * 2 if x.sum() > 0 else x + torch.rand_like(x)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("padding", [0, 1])
def test_no_kernel_declines_after_an_operator_that_must_run_once(padding, requires_grad):
    def block(x, weight):
        return F.conv2d(branches(x), weight, padding=padding).relu() * 2

    x, weight = torch.rand(2, 3, 8, 8), torch.randn(4, 3, 3, 3, requires_grad=requires_grad)
    fast = jitspec.jit(block, warmup=0, strict=True)
    fast(x, weight)
    weight.detach()[0, 0, 0, 0] = torch.inf
    torch.manual_seed(0)
    got = counted(fast, -x, weight, expect="hit"), torch.rand(1)
    torch.manual_seed(0)
    assert_same(got, (block(-x, weight), torch.rand(1)), atol=1e-4, rtol=1e-4)
    left = [node.name for node, _ in assert_native(fast, whole=False).left_to_torch]
    assert ("aten.convolution.default" in left) == bool(padding)


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox])
@pytest.mark.parametrize("writes", [False, True])
def test_a_draw_before_a_convolution_is_made_once(kind, writes):
    def block(x, weight, rng):
        scale = rng.random()
        return F.conv2d(x.relu_() if writes else x, weight, padding=1) * scale

    x, weight = (tensor.requires_grad_() for tensor in layer("small")[1])
    fast = jitspec.jit(block, warmup=0, strict=True)
    ours, theirs = np.random.Generator(kind(0)), np.random.Generator(kind(0))
    for value, expect in [(1, "miss"), (1, "hit"), (torch.inf, "hit"), (1, "hit")]:
        weight.detach()[0, 0, 0, 0] = value
        got = counted(fast, x * 1, weight, ours, expect=expect)
        assert_same(got, block(x * 1, weight, theirs), atol=1e-4, rtol=1e-4)


def test_a_check_of_the_weights_keeps_a_large_batch_in_pieces():
    def layers(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).relu(), second, padding=1).relu()

    shapes = (24, 4, 30, 30), (16, 4, 3, 3), (16, 16, 3, 3)
    x, first, second = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    fast = jitspec.jit(layers, warmup=0, strict=True)
    fast(x, first, second)
    for value in (1, torch.inf):
        second[0, 0, 0, 0] = value
        assert_same(counted(fast, x, first, second, expect="hit"), layers(x, first, second))
    program = assert_native(fast)
    assert program.completed.value == 1
    assert program.scratch_bytes < layers(x, first, second).nbytes
