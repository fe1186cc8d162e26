"""Composite operators that take another path when a dispatch mode is on, as it is during a recording.

They are the callers of `isTensorSubclassLike` in ATen. Those whose rows say nothing of it compute the same
either way: `matmul`, `reshape`, `isclose`, `cross_entropy`, `ctc_loss` and two margin losses.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...core.ops import AddedTerm, Composite, Op
from ...core.tensor_spec import is_tensor
from ...host import torch_private
from ..graph.operators import Operators
from ..refusal import Refusal


def runs_unseen(name: str, facts: Op, tensors: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether a call has to run without the recorder, and be made again as a whole."""
    has_out = kwargs.get("out") is not None
    if facts.composite is Composite.QUANTILE and len(tensors) > (2 if has_out else 1):
        if has_out:
            raise Refusal(f"it calls {name} with out=", "Use the result.")
        return True
    return facts.composite is Composite.SPECTRUM and not has_out and not torch_private.any_autocast()


def leave_onednn_out(operators: Operators) -> None:
    """Until the latest clean-up runs. With oneDNN, an LSTM is one operator that has no kernel."""
    restore = functools.partial(torch_private.set_mkldnn_enabled, torch.backends.mkldnn.enabled)
    operators.clean_ups.append(restore)
    torch_private.set_mkldnn_enabled(False)


def check_added_term(name: str, kind: AddedTerm, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse a bias or a mask that does not fit into the matmul that it is added to."""
    if kind is AddedTerm.BIAS:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        left, right, term = named.get("input"), named.get("weight"), named.get("bias")
    else:
        named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        left, right, term = named.get("query"), named.get("key"), named.get("attn_mask")
    operands: list[Any] = [left, right, term]
    if not all(is_tensor(operand) and not operand.is_nested for operand in operands):
        return
    if not _fits(kind, *operands):
        raise Refusal(f"it gives {name} a term that does not fit its result", "Broadcast or cast it first.")


def _fits(kind: AddedTerm, left: torch.Tensor, right: torch.Tensor, term: torch.Tensor) -> bool:
    if kind is AddedTerm.BIAS:
        if term.dtype != left.dtype and not torch_private.any_autocast():
            return False
        products = [(*left.shape[:-1], *right.shape[:-1])]
    else:  # the batch dimensions of query and key broadcast
        products = [(*t.shape[:-2], *left.shape[-2:-1], *right.shape[-2:-1]) for t in (left, right)]
    return all(
        any(axis <= len(shape) and size in (1, shape[-axis]) for shape in products)
        for axis, size in enumerate(reversed(term.shape), start=1)
    )
