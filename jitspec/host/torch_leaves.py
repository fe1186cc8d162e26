"""What, besides adding to `.grad`, happens when a backward pass reaches a tensor.

Python cannot list the hooks that C++ code such as DDP's has registered, so this reads torch's structs:
`AutogradMeta` in `torch/csrc/autograd/variable.h`, and `Node` in `function.h` or `node.h` beside it.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from . import torch_layout, torch_private
from .cpython import WORD, word_at

VIEW = "a view"  # which is no obstacle, but is not known to be plain at a glance
_META_BYTES, _NODE_BYTES = 160, 384  # these cover the fields below, and are less than the structs take


class LeafLayout(NamedTuple):
    """Byte offsets. A vector of hooks is empty if its first two words are equal."""

    # In the `AutogradMeta`
    grad: int
    grad_fn: int
    accumulator: int  # a weak pointer to the leaf's `AccumulateGrad` node, whose memory it keeps
    hooks: int
    post_accumulate_hooks: int
    flags: tuple[int, ...]  # the bools that are set for a view, and for each kind of `grad_dtype`

    # In the node
    node_hooks: tuple[int, ...]


def _first_change(address: int, size: int, change: Callable[[], object]) -> int:
    before = ctypes.string_at(address, size)
    change()
    return next(i for i, byte in enumerate(ctypes.string_at(address, size)) if byte != before[i])


def _meta(tensor: torch.Tensor) -> int:
    return word_at(tensor._cdata + torch_layout.layout().autograd)


def _changed_word(address: int, size: int, change: Callable[[], object]) -> int:
    return _first_change(address, size, change) // WORD * WORD


@functools.cache
def layout() -> LeafLayout:
    """Locate the fields by changing one at a time. Raises if they do not lie as expected."""
    with torch_private.outside_transforms(), torch.enable_grad():
        leaf, other, view = (t.requires_grad_() for t in (torch.ones(1), torch.ones(1), torch.ones(2)[:1]))
        in_meta = functools.partial(_changed_word, _meta(leaf), _META_BYTES)
        kept = []
        grad = in_meta(lambda: setattr(leaf, "grad", torch.ones(1)))
        accumulator = in_meta(lambda: kept.append(torch.autograd.graph.get_gradient_edge(leaf).node))
        in_node = functools.partial(_changed_word, word_at(_meta(leaf) + accumulator), _NODE_BYTES)
        node_hooks = in_node(lambda: kept[0].register_prehook(id)), in_node(lambda: kept[0].register_hook(id))
        hooks = in_meta(lambda: leaf.register_hook(torch.clone))
        post_accumulate = in_meta(lambda: leaf.register_post_accumulate_grad_hook(print))
        # Then come `requires_grad_`, `retains_grad_`, `is_view_`, `output_nr_`, `grad_dtype_` and a bool.
        is_view, has_dtype, any_dtype = (post_accumulate + WORD + offset for offset in (2, 9, 10))
        leaf.grad = None
        leaf.grad_dtype, other.grad_dtype = torch.float64, None
        plain, made = torch.ones(1, requires_grad=True), leaf + 1
    flags, grad_fn = (is_view, has_dtype, any_dtype), grad + WORD
    found = [[_byte(_meta(t) + flag) for flag in flags] for t in (plain, view, leaf, other)]
    if found != [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]] or not word_at(_meta(made) + grad_fn):
        raise ValueError("torch lays out its autograd metadata in an unknown way")
    return LeafLayout(grad, grad_fn, accumulator, hooks, post_accumulate, flags, node_hooks)


def _byte(address: int) -> int:
    return ctypes.c_uint8.from_address(address).value


def _count(vector: int) -> int:
    return (word_at(vector + WORD) - word_at(vector)) // WORD


def history_of(tensor: torch.Tensor) -> object:
    """Its `grad_fn`. Asking raises for some views whose base has been written, and those count as made."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return VIEW


def peculiarity(tensor: torch.Tensor) -> str | None:
    """How it differs from a plain leaf, if it does."""
    if history_of(tensor) is not None:
        return "has history from outside the call"
    base = torch_private.view_base(tensor)
    if base is not None and base.requires_grad:
        return "is a view that was taken under no_grad"
    if not (meta := _meta(tensor)):
        return None
    at = layout()
    # Removing a tensor's last hook leaves the one C++ hook that calls those in its dict.
    for_python = 0 if tensor._backward_hooks is None else 1
    if tensor._backward_hooks or _count(meta + at.hooks) > for_python:
        return "has a hook"
    later = tensor._post_accumulate_grad_hooks
    if later or (later is None and word_at(meta + at.post_accumulate_hooks)):
        return "has a post-accumulate hook"
    node = word_at(meta + at.accumulator)
    if node and any(_count(node + hooks) for hooks in at.node_hooks):
        return "has a hook on its AccumulateGrad node, as under DistributedDataParallel"
    if any(_byte(meta + flag) for flag in at.flags[1:]) and tensor.grad_dtype is not tensor.dtype:
        return "has a grad_dtype of its own"
    return None if base is None else VIEW


def is_plain(tensor: torch.Tensor) -> bool:
    return peculiarity(tensor) is None


class SoleOwnership(NamedTuple):
    """What an ordinary gradient looks like that only its leaf and one reference from Python hold."""

    references: int
    weak_references: int  # the offset of their list in the Python object
    impl_counts: int  # the word in which a struct counts its strong and weak owners
    storage_counts: int
    version_counts: int
    deleter_offset: int  # in the `StorageImpl`
    deleter: int  # borrowed, shared and copy-on-write memory have others


@functools.cache
def sole_ownership() -> SoleOwnership:
    at = torch_layout.layout()
    with torch_private.outside_transforms():
        leaf = torch.ones(1, dtype=torch.float32)
        leaf.grad = gradient = torch_private.empty_strided((1,), (1,), torch.float32)
    storage, data = torch_private.storage_id(gradient), gradient.data_ptr()
    structs = gradient._cdata, storage, word_at(gradient._cdata + at.version)
    impl_counts, storage_counts, version_counts = (
        ctypes.c_int64.from_address(s + WORD).value for s in structs
    )
    # The data's address is followed by a `unique_ptr` of it, whose two words come in either order.
    (deleter,) = (o for o in (at.data + WORD, at.data + 2 * WORD) if word_at(storage + o) != data)
    references = word_at(id(gradient))  # as native code reads it
    return SoleOwnership(
        references,
        torch.Tensor.__weakrefoffset__,
        impl_counts,
        storage_counts,
        version_counts,
        deleter,
        word_at(storage + deleter),
    )
