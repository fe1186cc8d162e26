"""What an operator needs of a size that it takes as a value, as in `x + n` or `x.fill_(n)`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ...host import torch_private
from .. import ops, sizes
from ..tensor_spec import TensorSpec

# Parameters that only enter arithmetic. Others, such as an exponent or a norm's order, choose the
# formula or have a domain, so a size in their place is pinned.
_VALUES = frozenset("self other alpha value fill_value s min max start end step element test_element".split())


def check(op: torch_private.Operator, arguments: list[Any], results: Sequence[TensorSpec | None]) -> None:
    known = torch_private.signature(op)
    for position in known.numbers:
        size, name = arguments[position], known.parameters[position]
        if type(size) is not sizes.Size:
            continue
        if name not in _VALUES or (name == "alpha" and ops.of(op).floats is None):
            operator.index(size)
        elif name == "alpha" or ops.of(op).floats is not ops.FloatOperand.ANY:  # others wrap, and never raise
            for tensor in (arguments[0], *results):
                if type(tensor) is TensorSpec:
                    _keep_fitting(size, tensor.dtype)


def _keep_fitting(size: int, dtype: torch.dtype) -> None:
    """Torch raises if a Scalar overflows the dtype. One that overflowed without an error is pinned."""
    if dtype in (torch.bool, torch.int64):
        return
    limits = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    holds_any_size = limits.min < -(2**63)
    if not holds_any_size and not int(limits.min) <= size <= int(limits.max):
        operator.index(size)
