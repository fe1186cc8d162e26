import pytest
import sized_programs
import torch
from checks import assert_native, entries
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import check, fenced_intermediates, small_caches

import jitspec
from jitspec.backends.native.codegen import library, target
from jitspec.backends.native.codegen.target import Target

AVX2 = Target.of("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c")
AVX512 = Target.of(AVX2.triple, "skylake-avx512", "+avx2,+fma,+f16c,+avx512f,+avx512vl,+avx512bw,+avx512dq")
NEON = Target.of("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")


@pytest.mark.parametrize("backend", ["replay", "native"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 1 << 20))
def test_programs_agree_with_eager(backend, seed):
    fast = check(seed, backend)
    assert jitspec.stats(fast).hits == 1
    if backend == "native":
        assert_native(fast, whole=False)


@pytest.mark.parametrize("seed", [*range(20), 5772])
def test_gradients_agree_with_eager(seed):
    assert_native(check(seed, grad=True), whole=False)


@pytest.mark.parametrize("seed", range(100, 130))
def test_kernels_stay_inside_their_buffers(seed):
    with fenced_intermediates():
        assert_native(check(seed, dtype=torch.float64 if seed % 4 == 0 else torch.float32), whole=False)


@pytest.mark.parametrize("seed", range(12))
def test_programs_at_new_sizes_on_each_call(seed):
    with fenced_intermediates():
        fast = sized_programs.check(seed, grad=seed % 4 == 0, dynamic=seed % 2 == 0 or None)
    assert all(entry.native for entry in entries(fast))


@pytest.mark.parametrize("seed", range(300, 330))
def test_programs_cut_into_pieces(seed):
    with small_caches():
        assert_native(check(seed), whole=False)


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 32), (32, 16), (64, 32)])
def test_each_vector_width_runs(monkeypatch, vector_bytes, registers):
    """LLVM splits vectors that are too wide for the host, so every width can run anywhere."""
    chosen = target.host()._replace(vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setattr(target, "host", lambda: chosen)
    with fenced_intermediates():
        for seed in range(200, 215):
            assert_native(check(seed), whole=False)


@pytest.mark.parametrize("other", [AVX2, AVX512, NEON], ids=["avx2", "avx512", "neon"])
def test_kernels_compile_for_other_processors(monkeypatch, other):
    chosen = target.host()._replace(vector_bytes=other.vector_bytes, registers=other.registers)
    monkeypatch.setattr(target, "host", lambda: chosen)
    layer = torch.nn.TransformerEncoderLayer(24, 2, 40, batch_first=True, activation="gelu").eval()
    fast = jitspec.jit(layer, warmup=0)
    with torch.no_grad():
        fast(torch.randn(2, 19, 24))
    for text in assert_native(fast).code:
        assert library.compile_object(text, other).startswith(b"\x7fELF")
