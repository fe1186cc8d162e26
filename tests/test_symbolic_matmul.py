"""Batched matmuls at sizes that vary, which older versions of torch cannot derive by themselves."""

import contextlib
import itertools

import pytest
import torch
from checks import assert_native, assert_same, counted
from torch.utils._python_dispatch import TorchDispatchMode

import jitspec
from jitspec.trace.sizes import matmul

SHAPES = [
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((2, 1, 3, 4), (4, 5)),
    ((0, 3, 4), (4, 5)),
    ((4,), (2, 4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 3, 4), (2, 4, 5)),
    ((1, 3, 4), (2, 4, 5)),
    ((2, 3, 4), (1, 4, 5)),
    ((2, 1, 3, 4), (6, 4, 5)),
    ((1, 3, 4), (6, 2, 4, 1)),
]
LAYOUTS = [
    torch.clone,
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
]


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, [(a.shape, a.stride()) if torch.is_tensor(a) else a for a in args]))
        return op(*args, **(kwargs or {}))


def dispatched(left, right, context):
    with context(), Log() as log:
        left @ right
    return log.calls


@pytest.mark.skipif(not matmul.IS_NEEDED, reason="this torch's matmul takes symbolic sizes")
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_replacement_dispatches_what_torch_does(shapes, autocast):
    variants = [
        [lay_out(torch.ones(shape)).requires_grad_(grad) for lay_out in LAYOUTS for grad in (False, True)]
        for shape in shapes
    ]
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        for left, right in itertools.product(*variants):
            want = dispatched(left, right, contextlib.nullcontext)
            assert dispatched(left, right, matmul.symbolic_matmul) == want


def products(x, w):
    y = torch.nn.functional.linear(x.transpose(0, 1), w)
    return x @ w, y, x @ x.mT, w[0] @ x.mT, w @ x.mT, x[:1] @ x.mT


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_native_entry_serves_all_sizes(mode):
    fast, w = jitspec.jit(products, dynamic=True, warmup=0, strict=True), torch.randn(4, 4)
    with mode():
        fast(torch.randn(3, 5, 4), w)
        for shape in (2, 7, 4), (6, 2, 4):
            x = torch.randn(shape)
            assert_same(counted(fast, x, w, expect="hit"), products(x, w))
    assert_native(fast)
