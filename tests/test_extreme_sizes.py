"""General entries that were recorded at small numbers, and then get huge ones."""

import pytest
import torch
from checks import assert_native, assert_same, counted

import jitspec
from jitspec.backends.native.lower.masks import MAX_GROWN_MASK

X = torch.arange(12.0).view(3, 4)
HUGE = [2**53 + 1, 2**60 + 1, 2**62 + 3, 2**64, -(2**62)]
ON_INTS = {
    "product": lambda n: X + n * 8,
    "fill": lambda n: X.new_full((3,), 4 * n),
    "diagonal": lambda n: X.triu(4 * n),
    "shift": lambda n: X.roll(4 * n, 0),
    "end of a slice": lambda n: X[: 4 * n] + 1,
    "range of floats": lambda n: torch.arange(n, n + 9, dtype=torch.float64),
    "float step": lambda n: torch.arange(n, n + 9, 1.0),
    "long step": lambda n: torch.arange(0, 3 * n + 1, n),
}


def assert_as_eager(fast, function, *args):
    try:
        want = function(*args)
    except Exception as error:
        with pytest.raises(type(error)):
            fast(*args)
    else:
        assert_same(fast(*args), want)


@pytest.mark.parametrize("name", ON_INTS)
def test_an_int_may_outgrow_a_double_or_64_bits(name):
    function = ON_INTS[name]
    fast = jitspec.jit(function, dynamic=True, warmup=0)
    fast(5), fast(6)
    assert_same(counted(fast, 7, expect="hit"), function(7))
    assert_native(fast)
    for n in HUGE:
        assert_as_eager(fast, function, n)


def test_an_int_from_data_may_outgrow_64_bits_after_a_write():
    def function(x, count):
        return x.add_(1)[: count.item() * 4] * 2

    fast = jitspec.jit(function, dynamic=True, warmup=0)
    for count in (5, 6, 7, 2**62 + 3):
        got, want = X.clone(), X.clone()
        assert_same(fast(got, torch.tensor(count)), function(want, torch.tensor(count)))
        assert_same(got, want)
    assert jitspec.stats(fast).hits


def test_a_mask_that_has_grown_huge_takes_no_scratch_memory():
    fast = jitspec.jit(lambda x, mask: x[mask], dynamic=True, warmup=0)
    small, huge = torch.arange(9), torch.arange(MAX_GROWN_MASK + 1, dtype=torch.int32)
    fast(small.int(), small < 3)
    with torch.profiler.profile() as profile:
        assert_same(counted(fast, huge, huge < 5, expect="hit"), huge[:5].clone())
    assert "aten::index" in {event.name for event in profile.events()}


def test_a_range_whose_end_passes_64_bits_raises():
    fast = jitspec.jit(lambda n: torch.arange(n, n + 9))
    for n in range(5, 10):
        fast(n)
    assert jitspec.stats(fast).hits == 3
    with pytest.raises((RuntimeError, OverflowError, ValueError)):
        fast(2**63 - 4)
