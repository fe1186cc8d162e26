"""The error bounds and special values of the vectorised functions."""

import math

import pytest
import torch
from checks import assert_native, assert_same, check_native, counted
from test_contraction_sizes import avx2  # noqa: F401

import jitspec
from jitspec.backends.native.codegen import target
from jitspec.backends.native.ir.functions import MAX_ULP

SPECIAL = [
    0.0,
    -0.0,
    math.inf,
    -math.inf,
    math.nan,
    1.0,
    -1.0,
    0.5,
    2.0,
    -2.0,
    3.0,
    -3.0,
    1e-40,
    -1e-40,
    3e38,
    -3e38,
]
BINARY = ("pow", "atan2", "hypot", "fmod")
COUNT = 1000  # small enough for the functions that float64 leaves to libm


def samples(dtype, seed):
    generator, limits = torch.Generator().manual_seed(seed), torch.finfo(dtype)
    draw = torch.rand(COUNT, generator=generator, dtype=torch.float64) * 2 - 1
    magnitudes = (torch.rand(COUNT, generator=generator, dtype=torch.float64) * 2 - 1) * math.log(limits.max)
    scales = [1.0, 5.0, 1.05 * math.log(limits.max), 1e5, magnitudes.exp(), limits.tiny]
    return (draw * scales[seed % len(scales)]).to(dtype)


def strided(x):
    """As doubles that torch takes one by one. Its vector `fmod`, `sinh` and `cosh` overflow early."""
    return x.double().repeat_interleave(2)[::2]


def ulps(got, exact):
    limits = torch.finfo(got.dtype)
    unit = torch.exp2(exact.abs().clamp(min=limits.tiny).log2().floor()) * limits.eps
    is_same = (got == exact.to(got.dtype)) | (got.isnan() & exact.isnan())
    return ((got.double() - exact).abs() / unit).masked_fill(is_same, 0).nan_to_num(math.inf).max().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", sorted(set(MAX_ULP) - set(BINARY)))
def test_error_bound_and_special_values(name, dtype):
    function = getattr(torch, name)
    fast = jitspec.jit(lambda x: function(x), warmup=0)
    fast(samples(dtype, 0))
    for seed in range(60):
        x = samples(dtype, seed)
        if name == "sigmoid":  # it is zero where exp(-x) overflows, as torch's is
            x = x.clamp(min=0.001 - math.log(torch.finfo(dtype).max))
        if name in ("sinh", "cosh"):  # these are torch's own results near overflow
            x = x.masked_fill((x.abs() - math.log(torch.finfo(dtype).max)).abs() < 1, 0)
        slack = dtype is torch.float64  # the reference has an error of its own then
        assert ulps(fast(x), function(strided(x))) <= MAX_ULP[name] + slack
    x = torch.tensor(SPECIAL * COUNT, dtype=dtype)[:COUNT]
    got, want = fast(x), function(x)
    torch.testing.assert_close(got, want, equal_nan=True, atol=torch.finfo(dtype).tiny, rtol=1e-6)
    assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())
    assert_native(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BINARY[1:])
def test_functions_of_two_numbers(name, dtype):
    function = getattr(torch, name)
    fast = jitspec.jit(lambda y, x: function(y, x), warmup=0)
    special = torch.tensor(SPECIAL * COUNT, dtype=dtype)[:COUNT]
    pairs = [(samples(dtype, seed), samples(dtype, seed // 6 + 60)) for seed in range(36)]
    fast(*pairs[0])
    for y, x in [*pairs, (special, special.repeat_interleave(len(SPECIAL))[:COUNT])]:
        if name == "fmod":  # it is torch's own result if the quotient overflows
            overflows = (y.abs() > x.abs() * (torch.finfo(dtype).max / 2)) & (x != 0) & y.isfinite()
            y = y.masked_fill(overflows, 0)
        got, want = fast(y, x), function(strided(y), x.double())
        assert ulps(got, want) <= MAX_ULP[name] + (dtype is torch.float64 and name != "fmod")
        assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())
    assert_native(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sigmoid_vanishes_where_eager_does(dtype):
    x = torch.linspace(-2, 2, 400, dtype=dtype) - math.log(torch.finfo(dtype).max)
    check_native(lambda x: x.sigmoid().log(), x)


@pytest.mark.parametrize("first", [-20.0, -0.3, 0.01, 0.3, 2.0])
def test_sigmoid_keeps_the_order_of_scores_and_most_of_eagers_bits(first):
    bits = torch.tensor(first).view(torch.int32) + 101 * torch.arange(1 << 16, dtype=torch.int32)
    x = torch.cat([bits, bits + 1]).view(torch.float32).sort().values
    fast = jitspec.jit(torch.sigmoid, warmup=0, strict=True)
    fast(x)
    scores = counted(fast, x, expect="hit")
    assert scores.diff().min() >= 0
    assert (scores == x.sigmoid()).float().mean() > 0.85
    assert_native(fast)


@pytest.mark.parametrize("size", [64, 96, 100])
def test_a_function_of_a_function_in_place(size):
    check_native(lambda x, y: x.copy_((x.sigmoid() * y).tanh()), torch.randn(3, size), torch.randn(size))


def test_pow():
    fast = jitspec.jit(lambda x, y: x**y, warmup=0)
    special = torch.tensor(SPECIAL * COUNT)[:COUNT]
    pairs = [
        (samples(torch.float32, seed).abs(), samples(torch.float32, seed // 6 + 60)) for seed in range(18)
    ]
    for x, y in [*pairs, (special, special.repeat_interleave(len(SPECIAL))[:COUNT])]:
        got, want = fast(x, y), x.double() ** y.double()
        assert ulps(got, want) <= MAX_ULP["pow"]
        assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())
    assert_native(fast)


def test_powers_of_the_base_have_whole_logarithms():
    def logarithms(twos, tens):
        return twos.log2(), tens.log10(), twos.log2().exp2(), 10 ** tens.log10()

    twos, tens = torch.arange(-149.0, 128).double().exp2().float(), torch.tensor([10.0**n for n in range(11)])
    check_native(logarithms, twos, tens, rtol=0, atol=0)


def test_sines_are_accurate_next_to_their_zeros():
    x = (torch.arange(1, 1 << 20, 53).double() * math.pi / 2).float()  # on both sides of the largest angle
    for function in (torch.sin, torch.cos):
        fast = jitspec.jit(lambda x, function=function: function(x), warmup=0)
        fast(x)
        assert ulps(fast(x), function(x.double())) <= MAX_ULP[function.__name__]


def test_fmod_is_exact_where_the_quotient_rounds_up_to_a_whole_number():
    divisors = torch.arange(2**23 + 1, 2**23 + 2001, 2).tolist()
    # Each dividend lacks just 1 of a multiple of its divisor. The quotients run from 2**0 to 2**60.
    cases = [(-pow(2, -shift, d) % d * 2.0**shift, d) for d in divisors for shift in range(0, 61, 4)]
    x, y = torch.tensor(cases).T.contiguous()
    fast = jitspec.jit(lambda x, y: x.fmod(y), warmup=0)
    fast(x, y)
    for sign, other in [(1, 1), (1, -1), (-1, 1), (-1, -1)]:
        assert torch.equal(fast(sign * x, other * y), sign * (y - 1))
    assert_native(fast)


def test_a_long_chain_of_rarer_functions_is_one_kernel():
    def chain(x):
        return ((x.tan().atan().expm1().asinh() * 0.3).asin() + 3).acosh().hypot(x) % 10

    assert len(check_native(chain, torch.linspace(-1, 1, 9001)).groups) == 1


def test_an_operator_goes_to_torch_only_if_that_is_faster_and_nothing_fuses():
    x, index = torch.randn(100, 100), torch.randint(100, (100, 100))
    ((_, why),) = check_native(lambda x, index: x.gather(1, index), x, index, whole=False).left_to_torch
    assert "nothing fuses" in why
    check_native(lambda x, index: x.gather(1, index) + 1, x, index)
    check_native(lambda x, index: x.gather(1, index), x, index[:10])


def test_a_large_gelu_is_native_where_coefficients_are_looked_up():
    if not target.host().has_lookups:
        pytest.skip("needs AVX-512")
    check_native(lambda x: torch.nn.functional.gelu(x), torch.randn(1 << 17))


@pytest.mark.parametrize("has_lookups", [True, False])
def test_the_normal_distribution_in_gelu(has_lookups, request):
    if not has_lookups:
        request.getfixturevalue("avx2")
    x = torch.cat([torch.linspace(-7, 7, 60_000), torch.logspace(-30, 38, 99), -torch.logspace(-30, 38, 99)])
    fast = jitspec.jit(lambda x: torch.nn.functional.gelu(x), warmup=0)
    fast(x)
    got = fast(x)
    assert_native(fast)
    errors = (got / x.double() - torch.special.ndtr(x.double())).abs()
    assert errors.max() < 1.5e-7  # with the product's rounding
    assert errors[x < -1].max() < 7e-8  # under twice that of torch's own `1 + erf`
    assert not got[x < -6].any() and torch.equal(got[x > 6], x[x > 6])
    for length in (1, 3, 8):  # less than a table's lanes
        check_native(lambda x: torch.nn.functional.gelu(x), torch.randn(length))
    check_native(lambda x: torch.nn.functional.gelu(x[::2]), torch.tensor(SPECIAL).repeat_interleave(2))


def layouts(values, dtype):
    """For torch's vector loop with a scalar tail, for its scalar loop alone, and a single element."""
    x = torch.tensor(values * 200, dtype=torch.float64).to(dtype)
    return x[:100], x[:200:2], x[:1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_gelu_of_infinity_and_of_the_largest_numbers(dtype):
    largest = torch.finfo(dtype).max
    for x in layouts([math.inf, -math.inf, largest, -largest, largest / 2, largest * 0.51, 1], dtype):
        check_native(lambda x: torch.nn.functional.gelu(x), x)


def test_gelu_of_infinity_follows_the_setting_for_onednn(monkeypatch):
    fast, x = jitspec.jit(lambda x: torch.nn.functional.gelu(x), warmup=0), torch.full((40,), math.inf)
    for enabled in (True, False):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        fast(x)
        assert_same(counted(fast, x, expect="hit"), torch.nn.functional.gelu(x))
        assert_native(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_sinh_and_cosh_overflow_where_eagers_do(dtype):
    limit = math.log(torch.finfo(dtype).max)
    for x in layouts([limit + 0.3, -limit - 0.3, limit + 0.6, limit - 0.1, 1], dtype):
        check_native(lambda x: (x.sinh(), x.cosh()), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_remainders_whose_quotient_overflows(dtype):
    limits = torch.finfo(dtype)
    for x in layouts([limits.max, -limits.max, 7], dtype):
        check_native(lambda x: x % 0.5, x)
        check_native(lambda x, y: x.fmod(y), x, torch.full_like(x, limits.tiny))


def test_a_remainder_by_a_number_of_at_least_one_needs_no_check():
    assert len(check_native(lambda x: (x * 3) % math.tau, torch.randn(100)).groups) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_softshrink_gives_eagers_zeros(dtype, dynamic):
    x = torch.tensor([-0.2, 0.2, -0.0, math.nan, -2, 2, math.inf, 0] * 32, dtype=dtype)
    for part in (x, x[::2], x[:3]):
        fast = jitspec.jit(lambda x: torch.nn.functional.softshrink(x), warmup=0, dynamic=dynamic)
        fast(part)
        got, want = counted(fast, part, expect="hit"), torch.nn.functional.softshrink(part)
        assert_same(got, want)
        assert torch.equal(got.nan_to_num().signbit(), want.nan_to_num().signbit())
        assert_native(fast)


@pytest.mark.parametrize("norm_first", [False, True])
def test_gelu_of_infinity_in_an_encoder_layer(norm_first):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 64, 0, "gelu", batch_first=True, norm_first=norm_first)
    layer.eval().requires_grad_(False).linear1.bias[3] = math.inf
    check_native(lambda x: layer(x), torch.randn(1, 16, 16))
