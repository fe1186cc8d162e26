"""Attention and its backward pass as one kernel each."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, check_native, counted
from programs import fenced_intermediates
from test_contraction_sizes import SIZES, avx2, check_sizes, random  # noqa: F401

import jitspec
from jitspec.backends.native.codegen import attention_kernel, library
from jitspec.backends.native.codegen import target as targets
from jitspec.backends.native.codegen.target import Target
from jitspec.backends.native.ir import evaluator
from jitspec.backends.native.ir.statements import Attend
from jitspec.backends.native.ir.views import View
from jitspec.backends.native.lower.builder import Builder
from jitspec.backends.native.lower.lowering import lower
from jitspec.backends.native.lower.rules import attention
from jitspec.backends.native.optimise import transposes

forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
KINDS = ["causal", "mask for each query", "mask for all queries"]


def both_passes(kind):
    def function(grad, q, k, v, mask):
        mask = {"mask for each query": mask, "mask for all queries": mask[:, :, :1]}.get(kind)
        out, log_total = forward(q, k, v, 0.0, kind == "causal", attn_mask=mask)
        grads = backward(grad, q, k, v, out, log_total, 0.0, kind == "causal", attn_mask=mask)
        return torch.cat([x.flatten() for x in (out, *grads)])

    return function


def shapes(batch, queries, keys, size=20):
    return [(batch, 4, queries, size)] * 2 + [(batch, 2, keys, size)] * 2 + [(batch, 1, queries, keys)]


@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_queries_and_keys(kind):
    calls = [*zip(itertools.cycle([2, 3]), SIZES, SIZES[5:] + SIZES[:5]), (2, 70, 200), (2, 530, 600)]
    check_sizes(both_passes(kind), shapes, calls)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_other_dtypes_with_avx2(dtype, avx2):  # noqa: F811
    check_sizes(both_passes(KINDS[1]), lambda n: shapes(1, n, 70, 6), [2, 8, 9, 40], dtype=dtype)


@pytest.mark.parametrize(
    "kind, queries, keys", [(KINDS[0], 37, 130), (KINDS[1], 13, 3), (KINDS[2], 64, 64), (KINDS[1], 16, 47)]
)
def test_fixed_sizes(kind, queries, keys):
    function = both_passes(kind)
    args = [random(shape, torch.float32, True) for shape in shapes(2, queries, keys)]
    fast = jitspec.jit(function, warmup=0, strict=True)
    with fenced_intermediates():
        want = fast(*args)
    torch.testing.assert_close(counted(fast, *args, expect="hit"), want, atol=1e-4, rtol=1e-4)
    lowered = lower(assert_native(fast).graph)
    assert sum(isinstance(statement, Attend) for statement in lowered.statements) == 2
    args = args[: len(lowered.graph.inputs)]
    torch.testing.assert_close(evaluator.evaluate(lowered, args), [want], atol=1e-4, rtol=1e-4)


def test_the_size_of_a_head_may_vary():
    def function(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    fast = jitspec.jit(function, warmup=0, dynamic=True)
    fast(torch.randn(3, 2, 10, 8))
    for size in (2, 17, 256, 257):
        x = random((2, 3, 40, size), torch.float32, True)
        torch.testing.assert_close(counted(fast, x, expect="hit"), function(x), atol=1e-4, rtol=1e-4)
    assert len(assert_native(fast).conditions) == 1


def test_one_query_over_a_growing_cache():
    def shapes(keys):
        return [(1, 4, 1, 16), (1, 4, keys, 16), (1, 4, keys, 16)]

    check_sizes(F.scaled_dot_product_attention, shapes, [*SIZES, 257, 700])


def test_a_long_sequence_needs_no_memory_for_its_scores():
    x = torch.randn(1, 2, 2100, 8)
    program = check_native(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), x, atol=1e-5, rtol=1e-4
    )
    assert program.scratch_bytes < x.nbytes


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_special_values_spread_as_in_eager(operand, value):
    operands = [torch.randn(1, 2, 600, 8) for _ in range(3)]
    operands[operand][0, 0, 100, 3] = operands[operand][0, 1, 590, 5] = value
    check_native(
        lambda *operands: F.scaled_dot_product_attention(*operands, is_causal=True),
        *operands,
        atol=1e-5,
        rtol=1e-4,
    )


def test_a_query_that_sees_no_key_gives_zeros():
    x, mask = torch.randn(1, 2, 70, 8), torch.rand(70, 70) > 0.5
    mask[3], mask[5, :66] = False, False
    check_native(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), x, mask)


@pytest.mark.parametrize("name, shape", [("src_mask", (20, 20)), ("src_key_padding_mask", (2, 20))])
def test_the_encoder_layer_with_masks(name, shape):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    with torch.no_grad():
        x, mask = torch.randn(2, 20, 16), torch.rand(shape) > 0.7
        check_native(lambda x, mask: layer(x, **{name: mask}), x, mask, atol=1e-5, rtol=1e-4)


def test_layers_pass_their_activations_on_by_columns(monkeypatch):
    layers = [
        torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=True) for _ in range(2)
    ]
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 16, 64)
    with torch.no_grad(), fenced_intermediates():
        by_columns = check_native(lambda x: model(x), x, atol=1e-5, rtol=1e-4)
        monkeypatch.setattr(transposes, "MAX_ROWS", 0)
        by_rows = check_native(lambda x: model(x), x, atol=1e-5, rtol=1e-4)
    if targets.host().vector_bytes == 64:  # other processors have other plans
        assert len(by_columns.groups) < len(by_rows.groups)


def test_threads_do_not_change_the_result():
    fast, args = jitspec.jit(both_passes("causal"), warmup=0), list(map(torch.randn, shapes(3, 150, 150)))
    fast(*args)
    want = counted(fast, *args, expect="hit")
    torch.set_num_threads(3)
    assert torch.equal(counted(fast, *args, expect="hit"), want)


def test_the_kernel_compiles_for_arm():
    target, builder = Target.of("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), Builder()
    x, out, log_total = (View.new(shape, torch.float32) for shape in [(1, 2, 21, 6)] * 2 + [(1, 2, 21)])
    attention.lower_flash_attention(builder, (out, log_total), x, x, x, 0.0, True, None, None)
    kernel = attention_kernel.describe(builder.statements[0], target).kernel
    assert library.compile_object(library.module_text([kernel.emit()]), target)


def test_heads_that_end_inside_a_tile_with_the_vectors_of_arm(monkeypatch):
    """There a tile has more rows than a vector has lanes."""
    narrow = targets.host()._replace(vector_bytes=16, registers=32)
    monkeypatch.setattr(targets, "host", lambda: narrow)
    check_native(both_passes("causal"), *map(torch.randn, shapes(1, 20, 130, 12)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_a_causal_mask_is_scaled_as_in_eager(scale):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=scale) + 1

    check_native(function, torch.randn(1, 2, 20, 8), whole=False)


@pytest.mark.parametrize("queries", [5, 20])
def test_a_nan_query_spoils_no_gradient_of_a_value_that_it_cannot_see(queries):
    (grad, q), (k, v) = torch.randn(2, 1, 2, queries, 8), torch.randn(2, 1, 2, 32, 8)
    q[0, 0, 2, 3] = torch.nan
    check_native(both_passes("causal"), grad, q, k, v, q, atol=1e-5, rtol=1e-4)
