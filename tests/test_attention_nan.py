"""NaN, infinities and fully masked rows spread through attention as they do in eager."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, counted

import jitspec

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
# One element, all of the first query or key, and one column.
PLACES = [(..., -1, 1), (..., 0, slice(None)), (..., 2)]


def operands(queries, keys, dtype=torch.float32):
    mask = torch.randn(queries, keys, dtype=dtype)
    mask[1], mask[:, -1] = -torch.inf, -torch.inf
    return [*(torch.randn(1, 2, n, 8, dtype=dtype) for n in (queries, keys, keys)), mask]


def spoiled(clean):
    for number, value, place in itertools.product(range(4), [torch.nan, torch.inf, -torch.inf], PLACES):
        args = [x.clone() for x in clean]
        args[number][place] = value
        yield args


def check_spoiled(function, clean, call=lambda f, args: f(*args), **options):
    """Clean calls come between the others, so that the kernels never pause."""
    fast, tolerance = jitspec.jit(function, warmup=0, strict=True, **options), TOLERANCE
    if clean[0].dtype is torch.bfloat16:
        tolerance = {"atol": 0.05, "rtol": 0.05}
    call(fast, clean)
    for args in itertools.chain.from_iterable((clean, args) for args in spoiled(clean)):
        got = call(lambda *args: counted(fast, *args, expect="hit"), args)
        assert_same(got, call(function, args), **tolerance)
    return fast


def attention(kind):
    def function(q, k, v, mask):
        if kind == "by hand":
            return (q @ k.mT / 3 + mask).softmax(-1) @ v
        mask = mask if kind == "masked" else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal")

    return function


@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "by hand"])
@pytest.mark.parametrize("queries, keys", [(3, 5), (13, 37)])
def test_results(kind, queries, keys):
    assert_native(check_spoiled(attention(kind), operands(queries, keys)))


def test_bfloat16_and_sizes_that_vary():
    assert_native(check_spoiled(attention("causal"), operands(4, 7, torch.bfloat16), dynamic=True))


@pytest.mark.parametrize("kind, queries", [("causal", 13), ("masked", 3)])
def test_gradients(kind, queries):
    def call(function, args):
        leaves = [x.clone().requires_grad_() for x in args[:3]]
        out = function(*leaves, args[3])
        return out, torch.autograd.grad(out, leaves, torch.ones_like(out))

    check_spoiled(attention(kind), operands(queries, 32), call)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_the_module(need_weights, is_fused):
    layer = torch.nn.MultiheadAttention(8, 2, batch_first=is_fused).eval().requires_grad_(False)

    def function(q, k, v, mask):
        x = q[0] if is_fused else q[0].transpose(0, 1)
        return layer(x, x, x, attn_mask=mask < -1, need_weights=need_weights)

    assert_native(check_spoiled(function, operands(13, 13)))


@pytest.mark.parametrize("queries", [3, 13])
def test_masked_rows_and_keys_stay_native(queries):
    args, fast = operands(queries, 37), jitspec.jit(attention("masked"), warmup=0)
    fast(*args)
    assert not counted(fast, *args, expect="hit")[:, :, 1].any()
    assert assert_native(fast).completed.value == 1


def test_a_cache_is_written_once_when_the_kernels_decline():
    def step(x, cache, position):
        cache.index_add_(2, position, x.nan_to_num(1))
        return F.scaled_dot_product_attention(x, cache, cache)

    fast, x, cache = jitspec.jit(step, warmup=0), torch.randn(1, 2, 1, 8), torch.randn(1, 2, 5, 8)
    fast(x, cache, torch.tensor([0]))
    x[0, 0, 0, 3], theirs = torch.nan, cache.clone()
    got = counted(fast, x, cache, torch.tensor([3]), expect="hit")
    assert_same((got, cache), (step(x, theirs, torch.tensor([3])), theirs), **TOLERANCE)
    assert_native(fast)
