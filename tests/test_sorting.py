"""`sort`, `topk`, `median` and `searchsorted` as native code, with exactly eager's indices."""

import math

import pytest
import torch
from checks import assert_native, check_native, counted

import jitspec
from jitspec.backends.native.codegen import target


def rows(length, dtype=torch.float32):
    """Distinct values, few and many ties, masks, NaN and zeros, and orders that exhaust quicksort."""
    torch.manual_seed(length)
    noise, ramp = torch.randn(length), torch.arange(length).float()
    special = torch.tensor([math.nan, -math.nan, 0.0, -0.0, math.inf, 1.0])[torch.randint(6, [length])]
    kinds = [noise * 1000, (noise * length).round(), noise.round(), ramp, -ramp, ramp * 0, ramp % 16]
    kinds += [
        torch.minimum(ramp, length - ramp),
        -torch.minimum(ramp, length - ramp),
        slow_for_quicksort(length),
    ]
    if dtype.is_floating_point:
        kinds += [noise.masked_fill(noise < 2, -math.inf), special, torch.where(noise > 2, special, noise)]
        return torch.stack(kinds).to(dtype)
    if dtype is not torch.bool:
        limits = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max])
        return torch.cat([torch.stack(kinds).long(), limits[torch.randint(2, [1, length])]]).to(dtype)
    return torch.stack(kinds) > 0


def slow_for_quicksort(length):
    """Each median of three is the second least of its range, and all that are left over are in tied pairs."""
    values, places = [None] * length, list(range(length))
    for low in range(0, min(length - 4, 60), 2):
        middle = low + (length - low) // 2
        values[places[low + 1]], values[places[middle]] = low, low + 1
        places[low], places[middle] = places[middle], places[low]
    return torch.tensor([64.0 + i * 7 % 23 if value is None else value for i, value in enumerate(values)])


def check_exact(function, *args):
    return check_native(function, *args, rtol=0, atol=0)


@pytest.mark.parametrize("length", [1, 7, 17, 100, 2500])
def test_sort(length):
    check_exact(lambda x: (*x.sort(), *x.sort(descending=True, stable=True)), rows(length))


@pytest.mark.parametrize(("length", "k"), [(8, 2), (40, 40), (200, 1), (1000, 40), (640, 10), (700, 200)])
def test_topk(length, k):
    check_exact(lambda x: (*x.topk(k), *x.topk(k, largest=False, sorted=False)), rows(length))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8], ids=str)
def test_dtypes_along_the_first_dimension(dtype):
    check_exact(lambda x: (x.argsort(0, descending=True), *x.topk(20, 0)), rows(150, dtype).T.contiguous())


def test_zeros_keep_their_signs():
    check_exact(lambda x: 1 / x.sort().values, rows(40))


def test_median():
    check_exact(lambda x: (*x.median(1), x[:3].median(), *x[:, :9].median(1, keepdim=True)), rows(90))


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 32), (32, 16)])
def test_narrower_vectors(monkeypatch, vector_bytes, registers):
    chosen = target.host()._replace(vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setattr(target, "host", lambda: chosen)
    check_exact(lambda x: x.topk(20), rows(300))


def test_one_entry_serves_all_lengths():
    def function(x, k):
        return *x.sort(descending=True), *x.topk(3), *x.topk(k)

    fast = jitspec.jit(function, warmup=0, strict=True)
    for length, k in [(50, 4), (60, 5), (70, 6)]:
        fast(rows(length)[: length // 10], k)
    for length, k in [(3, 2), (16, 16), (33, 20), (191, 2), (192, 3), (3000, 30)]:
        x = rows(length)
        got = counted(fast, x, k, expect="hit")
        torch.testing.assert_close(got, function(x, k), rtol=0, atol=0, equal_nan=True)
    assert_native(fast)


@pytest.mark.parametrize("right", [False, True])
def test_search_in_any_boundaries(right):
    def function(boundaries, x):
        return torch.searchsorted(boundaries, x, right=right), torch.bucketize(x, boundaries[3], right=right)

    check_exact(function, rows(16), rows(21))


@pytest.mark.parametrize("length", [3, 14])
def test_the_median_of_a_whole_tensor_picks_the_same_zero(length):
    def function(x):
        return 1 / x.median()

    fast = jitspec.jit(function, warmup=0, strict=True)
    torch.manual_seed(0)
    for x in torch.tensor([0.0, -0.0, 1.0])[torch.randint(3, (30, length, 3))]:
        assert fast(x.T) == function(x.T)
    assert_native(fast)
