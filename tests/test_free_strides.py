"""The stride of a dimension of size 1 is no part of a key, unless the call depends on it."""

import itertools

import pytest
import torch
from checks import assert_native, assert_same, counted
from torch import nn
from torch._prims_common import suggest_memory_format

import jitspec
from jitspec import ArgumentSpec
from jitspec.core import tensor_spec

BACKENDS = pytest.mark.parametrize("backend", ["replay", "native"])


def strided(shape, strides):
    return torch.randn(1000).as_strided(shape, strides)


def test_argument_spec():
    a, b = (ArgumentSpec.of(torch.zeros(1, n)[:, :4]) for n in (4, 9))
    assert a == b and hash(a) == hash(b) and not a.diff(b)
    mono = torch.zeros(2, 1, 3, 3)
    assert ArgumentSpec.of(mono) != ArgumentSpec.of(mono.to(memory_format=torch.channels_last))


def test_memory_format_is_the_one_that_torch_infers():
    for shape in itertools.product((1, 2), repeat=4):
        formats = {}
        for strides in itertools.product((0, 1, 2, 4, 8), repeat=4):
            tensor = torch.empty(40, device="meta").as_strided(shape, strides)
            is_last = tensor_spec.is_channels_last(shape, strides)
            assert is_last == (suggest_memory_format(tensor) is torch.channels_last)
            described = tensor_spec.TensorSpec.of(tensor)
            if not described.has_ambiguous_format:
                assert (
                    formats.setdefault(tuple(tensor_spec.significant_strides(shape, strides)), is_last)
                    == is_last
                )


@BACKENDS
@pytest.mark.parametrize("lead", [(1,), (1, 1), (1, 1, 1)])
def test_chunks_share_an_entry_among_others(backend, lead):
    def f(chunk):
        return chunk.square().mean(-1), chunk.t() if chunk.dim() == 2 else chunk[0]

    fast = jitspec.jit(f, backend=backend)
    fast(torch.randn(*lead, 16)[..., ::2])
    fast(torch.randn(*lead, 20)[..., :8])
    for length in range(8, 16):
        for chunk in (torch.randn(*lead, length)[..., :8], torch.randn(*lead, 2 * length)[..., :16:2]):
            assert_same(counted(fast, chunk, expect="hit"), f(chunk))
    if backend == "native":
        assert_native(fast)


def test_training_on_chunks():
    layer = nn.Linear(8, 2)
    fast = jitspec.jit(layer)
    for length in range(8, 14):
        x = torch.randn(1, length, requires_grad=True)
        got = counted(fast, x[:, :8], expect="hit" if length > 8 else "miss")
        assert_same(*(torch.autograd.grad(y.sum(), (x, layer.weight)) for y in (got, layer(x[:, :8]))))


@BACKENDS
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * x.stride(0),
        lambda x: x * x.t().stride()[1],
        lambda x: x.as_strided((2,), (x.stride(0),)) + 0,
    ],
)
def test_call_that_reads_strides(f, backend):
    fast = jitspec.jit(f, backend=backend)
    for stride in (4, 4, 4, 4, 7, 7, 7, 4):
        x = strided((1, 4), (stride, 1))
        assert_same(fast(x), f(x))
    assert jitspec.stats(fast).misses == 2


@BACKENDS
@pytest.mark.parametrize(
    ("shape", "layouts", "view"),
    [
        ((2, 1, 4, 4), [(16, 16, 4, 1), (16, 1, 4, 1)], lambda x: x.expand(2, 1, 4, 4)),
        ((2, 1, 4, 4), [(16, 1, 4, 1), (16, 16, 4, 1)], lambda x: x),
        ((1, 4, 4, 3), [(48, 12, 3, 1), (0, 12, 3, 1)], lambda x: x.permute(0, 3, 1, 2)),
        ((1, 4, 4, 3), [(0, 12, 3, 1), (48, 12, 3, 1)], lambda x: x.permute(0, 3, 1, 2)),
    ],
)
def test_memory_format_decides_the_layout_of_a_result(shape, layouts, view, backend):
    conv = nn.Conv2d(view(torch.zeros(shape)).shape[1], 3, 2).requires_grad_(False)
    fast = jitspec.jit(lambda x: conv(view(x)), backend=backend)
    for strides in layouts:
        for _ in range(4):
            x = strided(shape, strides)
            assert_same(fast(x), conv(view(x)))


@pytest.mark.parametrize(
    "f", [lambda x: x[:, torch.tensor([0, 0])], lambda x: x.unsqueeze(1).expand(2, 2, 3, 1, 1) * 2]
)
@pytest.mark.parametrize("order", [1, -1])
def test_free_strides_order_the_dimensions_of_an_indexed_or_expanded_result(f, order):
    fast = jitspec.jit(f)
    for strides in [(3, 1, 1, 1), (3, 1, 7, 2), (3, 1, 100, 100)][::order]:
        for _ in range(4):
            x = strided((2, 3, 1, 1), strides)
            assert_same(fast(x), f(x))
    assert jitspec.stats(fast).hits >= 9


@pytest.mark.parametrize("center", [False, True])
def test_the_spectra_of_chunks_share_an_entry(center):
    def spectrum(chunk):
        return torch.stft(chunk, 16, 4, window=torch.ones(16), center=center, return_complex=True).abs()

    fast = jitspec.jit(spectrum)
    for length in range(100, 106):
        chunk = torch.randn(1, length)[:, 7:71]
        assert_same(counted(fast, chunk, expect="miss" if length == 100 else "hit"), spectrum(chunk))
