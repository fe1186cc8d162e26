"""What most tests need: a call that is compared with eager and must take a given path."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import jitspec
from jitspec.frontend.wrappers import caches_of


def entries(fast):
    return [entry for cache in caches_of(fast) for entry in cache.entries]


def assert_same(got, want, **tolerance):
    """Equal structure, values, dtypes, strides and requires_grad."""
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(b, torch.Tensor) and b.numel():
            assert a.requires_grad == b.requires_grad
            assert all(n == 1 or s == t for n, s, t in zip(b.shape, a.stride(), b.stride(), strict=True))


def counted(fast, *args, expect, **kwargs):
    """Call `fast`, which must count one of "hit", "miss" or "fallback"."""
    before = jitspec.stats(fast)
    result = fast(*args, **kwargs)
    change = tuple(new - old for new, old in zip(jitspec.stats(fast)[:3], before[:3], strict=True))
    assert change == tuple(int(kind == expect) for kind in ("hit", "miss", "fallback")), str(
        jitspec.explain(fast)
    )
    return result


def assert_native(fast, whole=True):
    """The latest entry is compiled. With `whole`, it has kernels and leaves nothing to torch."""
    entry = entries(fast)[-1]
    assert entry.native, entry.not_native or str(jitspec.explain(fast))
    if whole:
        left = [(node.name, why) for node, why in entry.native.left_to_torch]
        assert not left, left
        assert entry.native.groups
    return entry.native


def check_native(function, *args, whole=True, **tolerance):
    """Run `function` as native code on copies of `args`, and compare results and arguments with eager."""

    def copies():
        return tree_map_only(torch.Tensor, _replica, args)

    fast = jitspec.jit(function, warmup=0, strict=True)
    fast(*copies())
    ours, theirs = copies(), copies()
    torch.manual_seed(0)
    got = counted(fast, *ours, expect="hit")
    torch.manual_seed(0)
    assert_same((got, ours), (function(*theirs), theirs), **tolerance)
    return assert_native(fast, whole)


def _replica(tensor):
    storage = tensor.untyped_storage().clone()
    copy = torch.empty(0, dtype=tensor.dtype).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return copy.requires_grad_(tensor.requires_grad)
