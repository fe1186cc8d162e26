"""Every float type runs natively, with eager's dtypes and roundings."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, check_native
from torch import nn, randn

import jitspec

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LAYERS = {
    "max_pool": lambda x, w: F.max_pool2d(x, 3, 2, padding=1, ceil_mode=True),
    "max_pool_dilated": lambda x, w: F.max_pool1d(x[0], 2, dilation=2),
    "avg_pool": lambda x, w: F.avg_pool2d(x, 3, 2, padding=1, ceil_mode=True),
    "avg_pool_without_padding": lambda x, w: F.avg_pool2d(x, (4, 3), 3, padding=1, count_include_pad=False),
    "adaptive_avg_pool": lambda x, w: F.adaptive_avg_pool2d(x, (4, 5)),
    "adaptive_max_pool": lambda x, w: F.adaptive_max_pool2d(x, (2, 5)),
    "leaky_relu": lambda x, w: F.leaky_relu(x, 0.2),
    "prelu": F.prelu,
    "elu": lambda x, w: F.elu(x, 0.7),
    "selu": lambda x, w: F.selu(x),
    "rrelu": lambda x, w: F.rrelu(x, 0.1, 0.4),
}


def tolerance(dtype):
    """Eager rounds some of these sums at each step, where kernels round once."""
    return {"atol": 4 * torch.finfo(dtype).eps, "rtol": 4 * torch.finfo(dtype).eps}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", LAYERS)
def test_pooling_and_leaky_activations_forward_and_backward(name, dtype):
    layer = LAYERS[name]
    x, weight = randn(2, 3, 8, 10, dtype=dtype), randn(3, dtype=dtype)
    check_native(layer, x, weight)
    fast, inputs = jitspec.jit(layer, warmup=0), (x.requires_grad_(), weight.requires_grad_())
    tangent = torch.randn_like(fast(*inputs))
    got, want = (torch.autograd.grad(f(*inputs), inputs, tangent, allow_unused=True) for f in (fast, layer))
    torch.testing.assert_close(got[0], want[0], **tolerance(dtype))
    torch.testing.assert_close(
        got[1], want[1], atol=64 * torch.finfo(dtype).eps, rtol=8 * torch.finfo(dtype).eps
    )
    (backward,) = assert_native(fast).backward
    assert backward.groups and not backward.left_to_torch


@pytest.mark.parametrize("dtype", FLOATS)
def test_uneven_adaptive_pools_and_rrelu_in_training(dtype):
    x = randn(2, 3, 7, 10, dtype=dtype)

    def pools(x):
        return F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (4, 3), return_indices=True)

    check_native(pools, x, **tolerance(dtype))
    if dtype is not torch.float16:  # torch has no such kernel
        check_native(lambda x: F.rrelu(x * 2, training=True), x, whole=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_half_arithmetic_rounds_where_eager_does(dtype):
    def chain(x, y):
        return (x * y + x) * 0.37 - y / 3 + 0.1, (x + y).float(), x > 0.3, (x * 1e4 * 1e4).isinf()

    check_native(chain, randn(999, dtype=dtype), randn(999, dtype=dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_sums_accumulate_in_float32(dtype):
    ones = torch.ones(3, 5000, dtype=dtype)
    check_native(lambda x: (x.sum(1), x @ x.t(), x.mean(), x.cumsum(1)[:, -1]), ones, rtol=0, atol=0)


def test_promotion():
    def mix(half, single, double):
        return half * 2.5, half + single, half + double[0], single * double, half.long() + 0.5, double.half()

    check_native(mix, randn(5, dtype=torch.bfloat16), randn(5), randn(5, dtype=torch.float64))


def test_mismatched_operands_raise_as_in_eager():
    fast = jitspec.jit(lambda a, b: a @ b, warmup=0)
    fast(randn(2, 2), randn(2, 2))
    with pytest.raises(RuntimeError, match="dtype"):
        fast(randn(2, 2), randn(2, 2, dtype=torch.float64))


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_is_served_natively(inside):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).requires_grad_(False)

    def call(x):
        with torch.autocast("cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")):
            return model(x)

    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        check_native(call, randn(3, 8), **tolerance(torch.bfloat16))
