"""Elementwise statements that run inside the contraction whose result they read."""

import pytest
import torch
import torch.nn.functional as F
from checks import check_native
from programs import fenced_intermediates
from test_contraction_sizes import SIZES, check_sizes

from jitspec.backends.native.optimise import epilogues


@pytest.fixture(autouse=True)
def of_any_size(monkeypatch):
    monkeypatch.setattr(epilogues, "MIN_BYTES", 0)


def layer(x, weight, bias, residual):
    return F.gelu(x @ weight + bias) * 0.5 + residual


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("rows, columns", [(1, 40), (29, 64), (7, 50)])
def test_bias_activation_and_residual_take_one_kernel(rows, columns, dtype):
    def function(x, weight, bias, residual):
        return (x @ weight + bias).tanh() * 0.5 + residual

    shapes = (rows, 8), (8, columns), (columns,), (rows, columns)
    tolerance = {"atol": 2e-2, "rtol": 2e-2} if dtype is torch.bfloat16 else {}
    with fenced_intermediates():
        program = check_native(function, *(torch.randn(s, dtype=dtype) for s in shapes), **tolerance)
    assert len(program.groups[-1]) == 5


def test_any_number_of_rows():
    program = check_sizes(layer, lambda n: [(n, 24), (24, 40), (40,), (n, 40)], SIZES)
    assert len(program.groups) == 1


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_streamed_weight(is_transposed):
    def function(x, weight, bias, residual):
        return layer(x, weight.T if is_transposed else weight, bias, residual)

    shape = (404, 384) if is_transposed else (384, 404)
    program = check_sizes(function, lambda n: [(n, 384), shape, (404,), (n, 404)], [2, 5, 13, 41, 70])
    assert len(program.groups) == 1


def test_the_result_may_have_another_dtype():
    program = check_native(lambda x, w: F.linear(x, w) > 0, torch.randn(1, 32), torch.randn(20, 32))
    assert len(program.groups) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x.add_(x @ w),
        lambda x, w: x.copy_((x @ w).relu()),
        lambda x, w: (w @ w).relu()[:, :20] * 2,
        lambda x, w: ((y := x @ w).relu(), y.tanh()),
        lambda x, w: (x @ w) + x.mul_(2),
        lambda x, w: (y := x @ w) + y.flip(0),
    ],
)
def test_what_cannot_move_stays_right(function):
    check_native(function, torch.randn(29, 40), torch.randn(40, 40), atol=1e-4, rtol=1e-4)
