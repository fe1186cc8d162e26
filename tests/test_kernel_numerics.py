"""Sums, means and range checks where a kernel that is nearly right is far from eager."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, check_native, counted
from torch import randn

import jitspec

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
# `terms` has 3,000 rows. Eager sums some of these in float32, and rounds the others after each term.
SCATTERS = {
    "index_add": lambda out, at, terms: out.index_add(0, at, terms),
    "in place": lambda out, at, terms: out.index_add_(0, at, terms),
    "into a view": lambda out, at, terms: out[1:, 1:].index_add_(0, at, terms[:, 1:]),
    "last dimension": lambda out, at, terms: out.t().index_add(-1, at, terms.t()),
    "middle dimension": lambda out, at, terms: out[None].index_add(1, at, terms[None]),
    "vector": lambda out, at, terms: out[:, 0].index_add(0, at, terms[:, 0]),
    "int32 indices": lambda out, at, terms: out.index_add(0, at.int(), terms),
    "scatter_add": lambda out, at, terms: out.scatter_add(0, at[:, None].expand_as(terms), terms),
    "scatter_add_": lambda out, at, terms: out[:, 2].scatter_add_(0, at, terms[:, 0]),
    "index_put": lambda out, at, terms: out.index_put((at,), terms, accumulate=True),
    "embedding": lambda out, at, terms: torch.ops.aten.embedding_dense_backward(terms, at, 3, -1, False),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [4, 4000], ids=["few rows", "most rows get no term"])
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_accumulate_as_eager_does(name, rows, dtype):
    out, terms = torch.randint(4, (rows, 16)).to(dtype), torch.randint(1, 4, (3000, 16)).to(dtype)
    check_native(SCATTERS[name], out, torch.arange(3000) % 3, terms, rtol=0, atol=0)


def constant_rows(dtype, *shape):
    return (torch.rand(shape[0], 1) * 100).to(dtype).repeat(1, shape[1])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [3, 12, 100, 3000])
def test_equal_values_have_no_spread(width, dtype):
    def spreads(x):
        return (
            F.layer_norm(x, [width], eps=1e-4),
            F.group_norm(x[None], 6),
            F.instance_norm(x[None]),
            F.batch_norm(x.t(), None, None, training=True),
            x.var(1),
            x.t().std(0),
            torch.var_mean(x, 1)[1] - x[:, 0],
        )

    x, fast = constant_rows(dtype, 6, width), jitspec.jit(spreads, warmup=0)
    fast(x)
    assert not any(result.any() for result in counted(fast, x, expect="hit"))
    assert_native(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "norm", [lambda x: F.layer_norm(x, [100]), lambda x: F.batch_norm(x.t(), None, None, training=True).t()]
)
def test_equal_values_and_equal_gradients_give_no_gradient(norm, dtype):
    x, fast = constant_rows(dtype, 6, 100).requires_grad_(), jitspec.jit(norm, warmup=0)
    fast(x)
    (grad,) = torch.autograd.grad(counted(fast, x, expect="hit"), x, constant_rows(dtype, 6, 100))
    assert not grad.any()
    (backward,) = assert_native(fast).backward
    assert not backward.left_to_torch


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin", "prod"])
@pytest.mark.parametrize("shape", [(16, 16), (64, 5), (20, 8)])
def test_a_few_columns_are_reduced_with_several_totals(name, shape):
    x = torch.rand(shape) + 0.5
    x[shape[0] - 2, 1] = torch.nan
    check_native(lambda x: getattr(torch, name)(x, 0), x)


def test_an_infinite_first_value_stays_the_mean():
    x = torch.tensor([[torch.inf], [2.0]], dtype=torch.float64)
    check_native(lambda x: torch.var_mean(x, 1, correction=0)[1], x)


def put(x, value):
    x = x.clone()
    x[x > 0] = value
    return x


FILLS = {
    "masked_fill": lambda x, value: x.masked_fill(x > 0, value),
    "masked_fill_": lambda x, value: (x + 1).masked_fill_(x > 0, value),
    "assignment": put,
    "fill_": lambda x, value: x.clone().fill_(value),
}


def outcome(function, *args):
    try:
        return function(*args).tolist()
    except RuntimeError as error:
        return type(error)


@pytest.mark.parametrize(
    ("dtype", "source", "values"),
    [
        (torch.float16, torch.float32, [-1e9, 65504, 65505, -torch.inf]),
        (torch.float16, torch.int64, [70000, -65504]),
        (torch.bfloat16, torch.float32, [torch.finfo(torch.float32).min]),
        (torch.float32, torch.float64, [1e300, torch.inf]),
        (torch.int8, torch.int64, [127, 128, -128, -129]),
        (torch.uint8, torch.int32, [255, 256, -255, -256]),
        (torch.int32, torch.float32, [torch.nan, torch.inf, 2**31, 2.5]),
    ],
)
@pytest.mark.parametrize("name", FILLS)
def test_a_value_in_a_tensor_must_fit_where_eager_checks(name, dtype, source, values):
    x, fast = torch.arange(5).to(dtype), jitspec.jit(FILLS[name], warmup=0)
    for _ in range(2):
        fast(x, torch.tensor(3, dtype=source))
    assert_native(fast)
    for value in torch.tensor(values, dtype=source):
        assert outcome(fast, x, value) == outcome(FILLS[name], x, value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, number: torch.full_like(x, number),
        lambda x, number: x.clone().fill_(number),
        lambda x, number: torch.ops.aten.add.Scalar(x.half(), 2, number),
    ],
)
def test_a_varying_float_must_fit_where_eager_checks(function, dtype):
    x, fast = randn(4).to(dtype), jitspec.jit(function, warmup=0)
    for number in range(8):
        fast(x, number + 0.5)
    assert_native(fast)
    for number in (7e4, 2.0, -1e300):
        assert outcome(fast, x, number) == outcome(function, x, number)


def test_writes_around_a_value_that_does_not_fit_happen_as_in_eager():
    def step(calls, x, low):
        calls[0] += 1
        x.masked_fill(x > 0, low)
        calls[1] += 1

    calls, fast = torch.zeros(2), jitspec.jit(step, warmup=0)
    for _ in range(3):
        fast(calls, randn(4).half(), torch.tensor(-1e4))
    with pytest.raises(RuntimeError, match="overflow"):
        fast(calls, randn(4).half(), torch.tensor(-1e9))
    assert calls.tolist() == [4, 3]


@pytest.mark.parametrize("size", [3, 64])
def test_gradients_of_activations_at_nan(size):
    def gradients(grad, x):
        aten = torch.ops.aten
        return aten.hardtanh_backward(grad, x, -1, 1), aten.elu_backward(grad, 1, 1, 1, False, x)

    fast, args = jitspec.jit(gradients, warmup=0), (torch.ones(size), torch.full((size,), torch.nan))
    for _ in range(3):
        torch.testing.assert_close(fast(*args), gradients(*args), equal_nan=True)
    assert_native(fast)
