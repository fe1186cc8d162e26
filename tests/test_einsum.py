"""`torch.einsum` with three or more operands, whose order opt_einsum chooses where it is installed."""

import pytest
import torch
from checks import assert_same, check_native, counted
from torch import randn

import jitspec

pytest.importorskip("opt_einsum")


def chain(a, b, c):
    return torch.einsum("ij,jk,kl->il", a, b, c)


@pytest.mark.parametrize(
    "function",
    [
        chain,
        lambda a, b, c: torch.einsum("...j,jk,kl,...j->...l", [a, b, c, a]),
        lambda a, b, c: torch.einsum(a, [0, 1], b, [1, 2], c, [2, 3], [3, 0]),
        lambda a, b, c: torch.vmap(lambda row: torch.einsum("j,jk,kl->l", row, b, c))(a),
    ],
)
def test_it_is_native(function):
    operands = randn(7, 3), randn(3, 5), randn(5, 2)
    function(*operands)  # the first `vmap` imports modules
    check_native(function, *operands)


def test_gradients():
    fast, operands = jitspec.jit(chain, warmup=0), [randn(4, 4, requires_grad=True) for _ in range(3)]
    fast(*operands)
    got = torch.autograd.grad(counted(fast, *operands, expect="hit").sum(), operands)
    assert_same(got, torch.autograd.grad(chain(*operands).sum(), operands))


def overflowing(rows):
    """Only `a @ b` overflows, so the result shows the order."""
    return torch.full((rows, 6), 1e30), torch.full((6, 6), 1e30), torch.full((6, 6), 1e-30)


def test_the_order_follows_the_sizes():
    fast = jitspec.jit(chain, warmup=0, dynamic=True)
    assert chain(*overflowing(2)).isinf().all() and chain(*overflowing(40)).isfinite().all()
    for rows in (2, 3, 40, 41, 2, 40):
        assert_same(fast(*overflowing(rows)), chain(*overflowing(rows)))
    counted(fast, *overflowing(40), expect="hit")


def test_the_order_follows_the_setting():
    fast, operands = jitspec.jit(chain, warmup=0), overflowing(40)
    fast(*operands)
    assert counted(fast, *operands, expect="hit").isfinite().all()
    with torch.backends.opt_einsum.flags(enabled=False):
        assert fast(*operands).isinf().all()


def test_sizes_vary_without_opt_einsum():
    fast = jitspec.jit(chain, warmup=0, dynamic=True)
    with torch.backends.opt_einsum.flags(enabled=False):
        fast(randn(7, 3), randn(3, 5), randn(5, 2))
        operands = randn(9, 3), randn(3, 5), randn(5, 2)
        assert_same(counted(fast, *operands, expect="hit"), chain(*operands))
