"""Complex tensors, FFTs, resizing and losses as native code."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, check_native, counted, entries
from programs import fenced_intermediates, make_input
from torch import fft, randn

import jitspec
from jitspec.backends.native.codegen import fourier_kernel, library
from jitspec.backends.native.codegen import target as targets
from jitspec.backends.native.codegen.target import Target
from jitspec.backends.native.ir.complex_numbers import Parts
from jitspec.backends.native.ir.views import View
from jitspec.backends.native.lower.builder import Builder
from jitspec.backends.native.lower.rules import fourier

WINDOW = torch.hann_window(32, dtype=torch.float64)
WEIGHTS = torch.linspace(0.5, 2, 5, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def real(*shape):
    return randn(*shape, dtype=torch.float64)


def cplx(*shape):
    return randn(*shape, dtype=torch.complex128)


def left_to_torch(program):
    own = [(node.name, why) for node, why in program.left_to_torch]
    return own + [item for backward in program.backward for item in left_to_torch(backward)]


def rope(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * turns).flatten(1)


def fourier_layer(x, weights):
    modes = torch.zeros(x.shape[0], 2, 6, 5, dtype=weights.dtype)
    modes[:, :, :3, :2] = torch.einsum("bixy,ioxy->boxy", fft.rfft2(x)[:, :, :3, :2], weights)
    return fft.irfft2(modes)


def margins(x, labels):
    signs = x.detach().flip(0).sign()
    x = x * F.cosine_similarity(x, x + 1)[:, None]
    hinges = F.multi_margin_loss(x, labels, p=2, weight=WEIGHTS, reduction="none")
    return hinges + F.soft_margin_loss(x, signs) + F.multilabel_soft_margin_loss(x, signs.relu())


def binary(x, t):
    t = t.detach().sigmoid()
    return F.binary_cross_entropy(x.sigmoid(), t) + F.binary_cross_entropy_with_logits(
        x, t, pos_weight=WEIGHTS
    )


def resized(x):
    x = F.interpolate(x, scale_factor=2, mode="bilinear")
    return F.interpolate(F.interpolate(x, scale_factor=2), (3, 27), mode="bilinear", align_corners=True)


# Each with its inputs for a size, and whether one entry serves all sizes.
PROGRAMS = {
    "arithmetic": (lambda a, b: (a * b.conj() / b * 1j).angle(), lambda n: (cplx(n, 3), cplx(3)), True),
    "parts": (lambda z: z.conj().imag + z.sgn().real * (z**2).mean().imag, lambda n: (cplx(n),), False),
    "mixed": (
        lambda a, b: torch.polar(a, b) - torch.complex(a, b).exp() * a,
        lambda n: (real(n), real(n)),
        False,
    ),
    "movement": (lambda z, x: torch.cat([z.flip(0), x])[[0, 6, 2]], lambda n: (cplx(n), real(n)), True),
    "matmul": (lambda a, b: (a @ b).abs(), lambda n: (cplx(n, 3), cplx(3, 4)), True),
    "rope": (rope, lambda n: (real(n, 16), cplx(n, 8)), True),
    "power": (
        lambda x: (z := fft.rfft(x, norm="ortho")).real ** 2 + z.imag**2,
        lambda n: (real(n, 20),),
        True,
    ),
    "stft": (
        lambda x: x.stft(32, 8, window=WINDOW, return_complex=True).abs(),
        lambda n: (real(9 * n),),
        True,
    ),
    "istft": (lambda z: torch.istft(z, 32, 8, window=WINDOW), lambda n: (cplx(2, 17, n),), True),
    "layer": (fourier_layer, lambda n: (real(n, 2, 6, 8), cplx(2, 2, 3, 2)), False),
    "resized": (resized, lambda n: (real(2, 3, n, 5),), True),
    "margins": (margins, lambda n: (real(n, 5), torch.randint(5, (n,))), True),
    "binary": (binary, lambda n: (real(n, 5), real(n, 5)), True),
    "pixels": (
        lambda x, labels: F.cross_entropy(x, labels, WEIGHTS, ignore_index=2),
        lambda n: (real(2, 5, n, 3), torch.randint(5, (2, n, 3))),
        True,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_forward_and_backward_are_native(name):
    function, make, varies = PROGRAMS[name]
    fast = jitspec.jit(function, warmup=0, strict=True)
    for size in (6, 7, 9, 19) if varies else (7, 7, 7):
        inputs = make(size)
        leaves = [x.requires_grad_() for x in inputs if x.dtype is not torch.int64]
        sides = []
        for result in (fast(*inputs), function(*inputs)):
            grads = torch.autograd.grad(result, leaves, result.detach(), allow_unused=True)
            sides.append((result, [grad for grad in grads if grad is not None]))
        assert_same(*sides)
    counted(fast, *inputs, expect="hit")
    program = assert_native(fast)
    assert program.backward and not left_to_torch(program)
    assert len(entries(fast)) <= 2


def transforms(x, z):
    size = x.shape[-1]
    return fft.rfft(x, norm="ortho"), fft.irfft(z[..., : size // 2 + 1], size), fft.ifft(z, norm="forward")


@pytest.mark.parametrize(
    ("rows", "size"), [(1, 2), (5, 7), (19, 30), (17, 160), (2, 400), (1, 441), (3, 2048)]
)
@pytest.mark.parametrize("avx2", [False, True])
def test_accuracy_and_bounds(rows, size, avx2, monkeypatch):
    host = targets.host()
    if avx2 and host.vector_bytes < 64:
        pytest.skip("the host's own vectors are as narrow")
    if avx2:
        monkeypatch.setattr(targets, "host", lambda: Target.of(host.triple, "haswell", "+avx2,+fma,+f16c"))
    x = make_input(((rows, size), (size, 1)), torch.float32, seed=1).mul_(100)
    z = torch.view_as_complex(make_input(((rows, size, 2), (2 * size, 2, 1)), torch.float32, seed=3))
    fast = jitspec.jit(transforms, warmup=0, strict=True)
    with fenced_intermediates():
        fast(x, z)
        results = counted(fast, x, z, expect="hit")
    assert_native(fast)
    for got, want, exact in zip(results, transforms(x, z), transforms(x.double(), z.cdouble()), strict=True):
        assert got.stride(-1) == want.stride(-1)
        assert (got - exact).abs().max() <= 2 * (want - exact).abs().max() + 1e-7 * exact.abs().max()
    assert not results[0].imag[:, 0].any() and not results[0].imag[:, 0].signbit().any()


def test_any_dimensions():
    def function(x, z):
        return fft.fft2(x, norm="ortho"), fft.hfft(z, dim=1), fft.irfft2(z, dim=(2, 0)), fft.ihfft(x, dim=0)

    check_native(function, real(3, 12, 10), cplx(5, 6, 9))
    check_native(lambda x: fft.rfft(x, dim=0), real(1024, 5))


@pytest.mark.parametrize("shape", [(1, 400), (19, 30)])
def test_kernels_compile_for_arm(shape, monkeypatch):
    arm, builder = Target.of("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), Builder()
    monkeypatch.setattr(targets, "host", lambda: arm)
    spectrum = Parts.new((shape[0], shape[1] // 2 + 1), torch.float32)
    fourier.lower_r2c(builder, spectrum, View.new(shape, torch.float32), [1], 0, True)
    (statement,) = builder.statements
    kernel = fourier_kernel.describe(statement, arm).kernel
    assert kernel.plan.lanes == 4 and library.compile_object(library.module_text([kernel.emit()]), arm)


@pytest.mark.parametrize(("size", "reason"), [(2 * 37, "large prime"), (1 << 16, "too long")])
def test_what_torch_does_faster_is_left_to_it(size, reason):
    program = check_native(lambda x: fft.rfft(x) * 2, real(size), whole=False)
    assert [reason in why for _, why in program.left_to_torch] == [True]


@pytest.mark.parametrize("odd", [math.inf, math.nan])
def test_a_transform_of_what_is_not_finite_is_torchs(odd):
    def function(x, count):
        count += 1
        return torch.view_as_real(fft.rfft(x))

    fast, x, count = jitspec.jit(function, warmup=0), randn(20, 64), torch.zeros(3)
    fast(x, count)
    counted(fast, x, count, expect="hit")
    x[17, 5] = odd
    assert_same(counted(fast, x, count, expect="hit"), function(x, torch.zeros(3)))
    assert count.tolist() == [3, 3, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_values(dtype):
    def function(a, b):
        results = a + b, a - b, a * b.real, a / b, a.exp(), 1 / a, torch.complex(a.abs(), a.angle())
        return [torch.view_as_real(result) for result in results]

    limits = torch.finfo(dtype)
    parts = [0.0, -0.0, -2.5, math.inf, -math.inf, math.nan, limits.max / 3, limits.tiny * 3]
    z = torch.view_as_complex(torch.tensor(list(itertools.product(parts, parts)), dtype=dtype))
    pairs = z.repeat_interleave(len(z)), z.repeat(len(z))
    check_native(function, *pairs, whole=dtype is torch.float32, rtol=1e-5, atol=limits.tiny)


def test_a_batch_of_tiny_matrices_rounds_as_in_eager():
    a, b = (randn(10, *shape, dtype=torch.complex64) * 100 for shape in ((5, 6), (6, 4)))
    check_native(lambda a, b: torch.bmm(a, b), a, b)


def test_the_sign_of_a_zero_decides_the_angle():
    z = torch.complex(real(32), torch.zeros(32, dtype=torch.float64))
    check_native(lambda z: [w.angle() for w in (-z, -z[:1], z.conj() - z * 2, z * -1)], z)


def test_writes_through_parts_and_lazy_results():
    def function(state, x):
        state.mul_(x).imag.add_(1)
        z = state * state
        first = z[1:].conj()
        torch.view_as_real(z).flatten()[::3] *= 2
        z[:2] = x[:2].real
        return (
            first,
            (x * 2).conj().imag,
            (x * 3).real,
            torch.view_as_complex(x.real.repeat(2).view(-1, 2))[1:],
        )

    state, x = cplx(9), cplx(9)
    check_native(function, state, x)
    fast = jitspec.jit(function, warmup=0)
    fast(state, x)
    first, negated, *_ = counted(fast, state, x, expect="hit")
    assert first.is_conj() and negated.is_neg()


def test_an_odd_storage_offset_raises_as_in_eager():
    fast, memory, turns = jitspec.jit(rope, warmup=0), real(49), cplx(3, 8)
    fast(memory[:48].view(3, 16), turns)
    counted(fast, memory[:48].view(3, 16), turns, expect="hit")
    with pytest.raises(RuntimeError, match="storage_offset"):
        fast(memory[1:].view(3, 16), turns)


def test_a_complex_recurrence_in_a_scan():
    def function(decay, inputs):
        return jitspec.scan(lambda h, x: (decay * h + x, (decay * h).real), inputs[0], inputs)

    program = check_native(function, cplx(5) / 4, cplx(20, 5), whole=False)
    assert program.loops and not any(loop.left_to_torch for loop in program.loops)


@pytest.mark.parametrize("channels_last", [False, True])
def test_resizing_takes_torchs_positions(channels_last):
    def function(x):
        sizes = [{"size": (7, 41)}, {"scale_factor": 1.7}, {"scale_factor": (3, 0.6)}]
        return [F.interpolate(x, mode=mode, **size) for size in sizes for mode in ("nearest", "bilinear")]

    x = randn(2, 5, 7, 11)
    x[0, 1, 2, 3] = math.inf
    check_native(function, x.contiguous(memory_format=torch.channels_last) if channels_last else x)


def test_bad_probabilities_and_window_sums_raise():
    def function(p, window):
        return F.binary_cross_entropy(p, p), torch.istft(p.expand(17, 4) * 1j, 32, 8, window=window)

    fast, p = jitspec.jit(function, warmup=0), torch.rand(4, dtype=torch.float64)
    fast(p, WINDOW)
    counted(fast, p, WINDOW, expect="hit")
    for args, message in (((p + 1, WINDOW), "between 0 and 1"), ((p, WINDOW * 0), "overlap add")):
        with pytest.raises(RuntimeError, match=message):
            fast(*args)


def test_the_slope_of_a_huge_margin_does_not_overflow():
    def function(x, labels):
        return torch.autograd.grad(F.multi_margin_loss(x, labels, p=2), x)

    check_native(function, torch.tensor([[3e38, 0.0]], requires_grad=True), torch.tensor([1]))


def test_a_large_product_is_left_to_torch_unless_it_fuses():
    z = cplx(1 << 18)
    assert check_native(lambda z: z * z, z, whole=False).left_to_torch
    check_native(lambda z: z * z + z, z)


@pytest.mark.parametrize("transform", [fft.hfft, fft.hfftn, fft.irfft, fft.fft2])
def test_spectra_of_integers_are_about_as_close_to_float64_as_eagers(transform):
    x = torch.randint(-9, 10, (5, 6, 7), generator=torch.Generator().manual_seed(0))
    fast = jitspec.jit(lambda x: transform(x), warmup=0)
    fast(x)
    exact = transform(x.double())
    own_error, eager_error = ((result - exact).abs().max() for result in (fast(x), transform(x)))
    assert own_error <= 2 * eager_error
    check_native(lambda x: transform(x), x, rtol=0, atol=3 * eager_error.item())
