"""Matmuls and convolutions whose sizes come with each call."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, check_native, counted
from programs import fenced, fenced_intermediates

import jitspec
from jitspec.backends.native.codegen import contract_kernel, library
from jitspec.backends.native.codegen import target as targets
from jitspec.backends.native.codegen.target import Target
from jitspec.backends.native.ir.statements import Contract
from jitspec.backends.native.ir.views import View
from jitspec.backends.native.lower.builder import Builder
from jitspec.backends.native.optimise import cache_bypass, packing
from jitspec.core import sizes

# Around each vector width and tile size.
SIZES = [2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 63, 64, 65]
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-11, torch.float16: 4e-3, torch.bfloat16: 3e-2}
FLOATS = list(TOLERANCES)


def random(shape, dtype, at_end):
    return fenced(math.prod(shape), dtype, at_end).copy_(torch.randn(math.prod(shape))).view(shape)


@pytest.fixture
def avx2(monkeypatch):
    """Plans and code for AVX2, whose instructions every supported x86 processor has."""
    host = targets.host()
    if not host.triple.startswith("x86_64"):
        pytest.skip("needs x86-64")
    monkeypatch.setattr(targets, "host", lambda: Target.of(host.triple, "haswell", "+avx2,+fma,+f16c"))


@pytest.fixture(params=["avx2", "avx512"])
def x86(request):
    if request.param == "avx2":
        request.getfixturevalue("avx2")
    elif targets.host().vector_bytes != 64:
        pytest.skip("needs AVX-512")


def check_sizes(function, shapes, calls, recorded=(10, 14), dtype=torch.float32):
    """`shapes(*call)` gives the arguments' shapes. One native entry must serve all calls, within bounds."""

    def arguments(call, at_end=True):
        return [random(shape, dtype, at_end) for shape in shapes(*call)]

    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    fast = jitspec.jit(function, warmup=0, strict=True)
    with fenced_intermediates():
        for first in recorded:
            fast(*arguments([first + 9 * i for i in range(len(calls[0]))]))
    program = assert_native(fast)
    assert not program.conditions
    for number, call in enumerate(calls):
        args = arguments(call, at_end=number % 3 > 0)
        got, want = counted(fast, *args, expect="hit"), function(*(x.double() for x in args))
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(
            got.double(), want, rtol=tolerance, atol=tolerance * want.abs().max().item()
        )
    return program


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("inputs, outputs", [(24, 40), (100, 6)])
def test_any_number_of_rows(inputs, outputs, dtype):
    check_sizes(F.linear, lambda n: [(n, inputs), (outputs, inputs), (outputs,)], SIZES, dtype=dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_dimension_varies(dtype):
    calls = list(zip(SIZES, SIZES[7:] + SIZES[:7], SIZES[::-1], itertools.cycle([2, 3, 5])))
    check_sizes(torch.bmm, lambda m, k, n, b: [(b, m, k), (b, k, n)], [*calls, (2, 2, 2, 2)], dtype=dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_row_times_rows_of_any_length(dtype):
    calls = [*zip(SIZES, SIZES[::-1], strict=True), (2, 2), (3, 2049)]
    check_sizes(torch.mv, lambda n, k: [(n, k), (k,)], calls, dtype=dtype)


@pytest.mark.parametrize("recorded", [(2, 3), (300, 301)])
@pytest.mark.parametrize("shape", [(1536, 100), (400, 400)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_large_weight_is_not_copied(is_transposed, shape, recorded, x86):
    weight = (
        random(shape[::-1], torch.float32, True).T if is_transposed else random(shape, torch.float32, True)
    )
    bias = torch.randn(shape[1])

    def function(x):
        return torch.addmm(bias, x, weight) if x.dtype is weight.dtype else x @ weight.double() + bias

    with torch.no_grad():
        program = check_sizes(
            function,
            lambda n: [(n, shape[0])],
            [4, 5, 7, 11, 12, 23, 24, 39, 40, 55, 56, 127, 170, 701],
            recorded,
        )
    assert "llvm.prefetch" in "".join(program.code)


@pytest.mark.parametrize("rows", [2, 7, 24, 40, 90])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_large_weight_is_streamed_for_fixed_rows(is_transposed, rows):
    shape = 1536, 102
    weight = (
        random(shape[::-1], torch.float32, True).T if is_transposed else random(shape, torch.float32, True)
    )
    x, fast = random((rows, shape[0]), torch.float32, True), jitspec.jit(torch.mm, warmup=0, strict=True)
    with fenced_intermediates():
        fast(x, weight)
    torch.testing.assert_close(counted(fast, x, weight, expect="hit"), x @ weight, rtol=1e-4, atol=1e-3)
    # Rows that fill one tile get the lanes, and with narrow vectors the processor's own prefetching keeps up.
    has_lanes_along_rows = rows == 24 and is_transposed and targets.host().vector_bytes < 64
    assert ("llvm.prefetch" in "".join(assert_native(fast).code)) != has_lanes_along_rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("shape", [(128, 4201), (2048, 259)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_row_times_a_large_weight(is_transposed, shape, dtype):
    def function(x, weight, bias):
        return torch.addmm(bias, x, weight).relu()

    weight = random(shape[::-1], dtype, True).T if is_transposed else random(shape, dtype, True)
    args = random((1, shape[0]), dtype, True) / 32, weight, random(shape[1:], dtype, True)
    fast, tolerance = jitspec.jit(function, warmup=0, strict=True), TOLERANCES[dtype]
    with fenced_intermediates():
        fast(*args)
    got = counted(fast, *args, expect="hit")
    want = function(*(x.double() for x in args))
    torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=tolerance)
    torch.set_num_threads(3)
    assert torch.equal(counted(fast, *args, expect="hit"), got)
    assert "llvm.prefetch" in "".join(assert_native(fast).code)


@pytest.mark.parametrize("layers", [1, 3])
def test_weights_bypass_the_caches_only_if_together_they_outgrow_them(layers, monkeypatch):
    def function(x, *weights):
        return torch.stack([x @ weight for weight in weights])

    monkeypatch.setattr(cache_bypass, "MIN_BYTES", 3 << 20)
    monkeypatch.setattr(cache_bypass, "has_useful_hint", lambda: True)
    args = torch.randn(1, 512), *(torch.randn(512, 1024) / 20 for _ in range(layers))
    fast = jitspec.jit(function, warmup=0)
    fast(*args)
    torch.testing.assert_close(counted(fast, *args, expect="hit"), function(*args))
    is_non_temporal = "i32 0, i32 0, i32 1)" in "".join(assert_native(fast).code)
    assert is_non_temporal == (layers == 3)


@pytest.mark.parametrize("rows, terms, columns", [(67, 64, 16), (40, 1002, 13)])
def test_tiles_that_are_one_vector_wide(rows, terms, columns):
    x, weight = random((rows, terms), torch.float32, True), random((terms, columns), torch.float32, True)
    with fenced_intermediates():
        program = check_native(torch.addmm, torch.randn(columns), x, weight, rtol=1e-4, atol=1e-3)
    if targets.host().vector_bytes == 64:
        assert "bitcast <8 x double>" in "".join(program.code)


@pytest.mark.parametrize("rows, terms, columns", [(67, 64, 16), (100, 70, 13), (1003, 126, 16)])
def test_a_function_of_one_tile_is_computed_during_the_next(rows, terms, columns):
    def layer(bias, x, weight, residual):
        return F.gelu(torch.addmm(bias, x, weight)) + residual

    shapes = [(columns,), (rows, terms), (terms, columns), (rows, columns)]
    with fenced_intermediates():
        program = check_native(layer, *(torch.randn(shape) / 2 for shape in shapes), rtol=1e-4, atol=1e-4)
    if targets.host().vector_bytes == 64:
        assert "alloca [8 x <16 x float>]" in "".join(program.code)


@pytest.mark.parametrize("rows", [16, 128])
def test_a_large_weight_with_lanes_along_the_rows(rows):
    x, weight = random((rows, 384), torch.float32, True), random((400, 384), torch.float32, True)
    with fenced_intermediates():
        check_native(lambda x, weight: F.gelu(F.linear(x, weight)), x, weight, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_threads_share_the_panels_of_a_large_weight(is_transposed, x86):
    weight = torch.randn(203, 1024).T if is_transposed else torch.randn(1024, 203)
    fast = jitspec.jit(lambda x: x @ weight, warmup=0, dynamic=True)
    fast(torch.randn(3, 1024))
    for x in (torch.randn(61, 1024), torch.randn(555, 1024)):
        torch.set_num_threads(1)
        want = counted(fast, x, expect="hit")
        torch.testing.assert_close(want, x @ weight, rtol=1e-4, atol=1e-3)
        for threads in (2, 7):
            torch.set_num_threads(threads)
            assert torch.equal(counted(fast, x, expect="hit"), want)
    assert "alloca" in "".join(assert_native(fast).code)


@pytest.mark.parametrize("shape", [(3, 96), (5, 80), (18, 100), (64, 256), (37, 512), (10, 530)])
def test_one_row_times_a_small_weight(shape):
    check_native(F.linear, torch.randn(1, shape[1]), torch.randn(shape) / 16, torch.randn(shape[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_small_weight_is_read_row_by_row(dtype, x86):
    def function(*operands):
        xs, weights = operands[::2], operands[1::2]
        return [F.linear(x, weight, weight[:, 0]).relu() for x, weight in zip(xs, weights, strict=True)]

    # Whole and partial vectors, one row or several in a turn, rows that need a loop, and an epilogue.
    shapes = [(16, 5), (35, 32), (1040, 64), (50, 100), (17, 256), (20, 257), (16, 1000)]
    operands = [
        random(shape, dtype, at_end=True) for rows, terms in shapes for shape in [(1, terms), (rows, terms)]
    ]
    tolerance = {"atol": 1e-4, "rtol": 1e-5} if dtype is torch.float32 else {}
    program = check_native(function, *operands, **tolerance)
    assert "fence" in "".join(program.code)


@pytest.mark.parametrize("shape", [(64, 256), (71, 192), (90, 400)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_weight_is_read_back_and_forth(is_transposed, shape):
    def function(x, weight):
        for _ in range(4):
            y = x @ weight
            x = y[:, : shape[0]].tanh()
        return y

    weight = torch.randn(shape[::-1]).T if is_transposed else torch.randn(shape)
    program = check_native(function, torch.randn(1, shape[0]), weight / 8, atol=1e-5, rtol=1e-5)
    assert "xor i64" in "".join(program.code)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_direction_does_not_carry_over_to_the_next_call(is_transposed):
    def function(x, weight):
        for _ in range(3):  # odd, so that the next pass would go backwards
            x = (x @ weight).tanh()
        return x

    x, weight = torch.randn(1, 128), torch.randn(128, 128) / 8
    args, fast = (x, weight.T if is_transposed else weight), jitspec.jit(function, warmup=0)
    fast(*args)
    first, second = (counted(fast, *args, expect="hit") for _ in range(2))
    assert torch.equal(first, second)
    assert "xor i64" in "".join(assert_native(fast).code)


@pytest.mark.parametrize("hidden", [80, 128, 160])
def test_a_recurrence_over_several_panels(hidden, x86):
    lstm = torch.nn.LSTM(8, hidden).requires_grad_(False)
    with torch.no_grad():
        check_native(lambda xs: lstm(xs), torch.randn(50, 1, 8))


def test_a_norm_of_one_row_takes_three_kernels():
    program = check_native(lambda x: F.layer_norm(x, (100,)), torch.randn(1, 100))
    assert len(program.groups) == 3


def test_long_sums_start_afresh():
    """Added in a row, 0.1 would be off by one part in a thousand."""
    for function in (lambda a, b: a.T @ b, lambda a, b: a.T.contiguous() @ b[:, 0].contiguous()):
        fast = jitspec.jit(function, warmup=0, strict=True)
        for rows in (3, 4, 200_000):
            got = fast(torch.full((rows, 8), 0.1), torch.ones(rows, 8))
        assert_native(fast)
        assert jitspec.stats(fast).hits == 1
        torch.testing.assert_close(got, torch.full_like(got, 20_000), rtol=2e-5, atol=0)


@pytest.mark.parametrize("terms", [256, 384])
def test_sums_in_narrow_vectors_start_afresh_as_soon_as_those_of_blas(terms):
    """Each one is rounded away until the sum that began with 2**24 ends."""
    a, b = torch.ones(8, terms), torch.ones(terms, 8)
    a[:, 0] = 2**24
    fast = jitspec.jit(lambda a, b: a @ b, warmup=0, strict=True)
    fast(a, b)
    lost = 2**24 + terms - 1 - counted(fast, a, b, expect="hit").double()
    assert_native(fast)
    assert lost.abs().max() < 128


@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"stride": 2, "padding": 4}, {"groups": 2, "padding": 1}]
)
def test_convolutions(options):
    weight = (10, 6 // options.get("groups", 1), 3)
    check_sizes(
        lambda x, w: F.conv1d(x, w, **options),
        lambda b, n: [(b, 6, n), weight],
        list(zip(itertools.cycle([2, 3, 5]), SIZES)),
    )


def test_a_convolution_over_images_of_any_size():
    calls = list(zip(SIZES[:16], SIZES[15::-1], strict=True))
    check_sizes(lambda x, w: F.conv2d(x, w, padding=1), lambda h, w: [(1, 3, h, w), (8, 3, 3, 3)], calls)


def test_threads_do_not_change_the_result():
    fast = jitspec.jit(torch.bmm, warmup=0, dynamic=True)
    fast(torch.randn(2, 3, 4), torch.randn(2, 4, 5))
    a, b = torch.randn(3, 101, 300), torch.randn(3, 300, 77)
    want = counted(fast, a, b, expect="hit")
    torch.set_num_threads(2)
    assert torch.equal(counted(fast, a, b, expect="hit"), want)


@pytest.mark.parametrize(
    "target",
    [
        Target.of("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        Target.of(
            "x86_64-unknown-linux-gnu",
            "skylake-avx512",
            "+avx2,+fma,+f16c,+avx512f,+avx512vl,+avx512bw,+avx512dq",
        ),
    ],
    ids=["neon", "avx512"],
)
def test_kernels_compile_for_other_processors(target):
    n, builder = sizes.Variable("n", 5).size, Builder()
    builder.matmul(*(View.new(shape, torch.float32) for shape in [(n, n), (n, 16), (16, n)]))
    builder.linear(View.new((n, 512), torch.float32), View.new((512, 512), torch.float32), None)
    builder.linear(View.new((1, 70), torch.float32), View.new((40, 70), torch.float32), None)
    with sizes.Conditions() as conditions:
        planned = packing._Planner(builder.statements, target).plan(builder.statements)
        kernels = [contract_kernel.describe(s, target).kernel for s in planned if isinstance(s, Contract)]
        assert library.compile_object(library.module_text([kernel.emit() for kernel in kernels]), target)
    assert not conditions.added
