"""The operators that a saved program may call, and their names in the file.

None of them touches a file, a process or a global setting, or takes an address. Torch's own are those
whose rows in `core/ops/table.py` say `saved`, and the bindings of `COMPOSITES`.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

from ..core import ir, ops
from ..frontend.precision.aliases import expect_overlaps
from ..host import torch_private
from . import python_calls
from .errors import ProgramError, require

SCAN = "jitspec.scan"


def _bindings_modules() -> dict[str, Any]:
    """Where torch's Python bindings are, by their prefix in the file: `torch._C._nn` is "nn"."""
    owners: dict[str, Any] = {"torch": torch, "Tensor": torch.Tensor}
    for module in torch_private.OPERATOR_MODULES:
        _, *parts = module.split(".")
        owners[parts[-1].lstrip("_")] = functools.reduce(getattr, parts, torch)
    return {**owners, "VF": torch_private.BINDINGS}


_OWNERS = _bindings_modules()
# At fixed sizes, a recording has only the parts of these. Where sizes vary, it may keep the call whole.
COMPOSITES = frozenset(
    """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d argsort argwhere
    avg_pool1d bilinear broadcast_tensors cartesian_prod cdist column_stack combinations concat concatenate
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cosine_embedding_loss
    cosine_similarity cross cross_entropy_loss cumulative_trapezoid det diag diagflat diff dstack einsum
    fft_fft fft_fft2 fft_fftn fft_fftshift fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ifftshift fft_ihfft
    fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn gradient group_norm hinge_embedding_loss
    hstack inner inverse istft kl_div kron l1_loss linalg_det linalg_inv linalg_matmul linalg_matrix_norm
    linalg_matrix_power linalg_multi_dot linalg_solve linalg_vander linalg_vecdot linear logdet
    margin_ranking_loss matmul matrix_power max_pool2d max_pool3d msort nanmean nll_loss_nd outer
    pad_sequence pairwise_distance pdist prelu rms_norm stft sum_to_size take_along_dim tensordot trapezoid
    triplet_margin_loss vander vstack""".split()
)


def _table(owner: Any, prefix: str, names: str) -> dict[str, Any]:
    return {f"{prefix}.{name}": getattr(owner, name) for name in names.split()}


# These take numbers, or tensors when a number among their operands varies.
ARITHMETIC = {
    **_table(math, "math", "sqrt exp log log2 sin cos tanh ceil floor"),
    **_table(math, "math", "pow isfinite isinf isnan"),
    **_table(operator, "operator", "neg lt le gt ge eq ne add sub mul truediv floordiv mod pow and_ or_ xor"),
    **_table(operator, "operator", "lshift rshift iadd isub imul itruediv ifloordiv imod ipow iand ior ixor"),
    **_table(operator, "operator", "ilshift irshift"),
    **{f"python.{function.__name__}": function for function in (abs, bool, float, int, round, min, max)},
}
_FUNCTIONS = {
    **ARITHMETIC,
    **python_calls.FUNCTIONS,
    **_table(ir, "jitspec", "expect literal constant data_of integer"),
    **_table(operator, "operator", "getitem setitem is_"),
    **_table(torch, "torch", "Size Tensor FloatTensor DoubleTensor LongTensor IntTensor BoolTensor"),
    "python.slice": slice,
    "jitspec.expect_overlaps": expect_overlaps,
}
_NAMES = {id(function): name for name, function in reversed(_FUNCTIONS.items())}
ARITY: dict[Any, int] = {op: 2 if name.startswith("operator.") else 1 for name, op in ARITHMETIC.items()}
ARITY |= {
    operator.neg: 1,
    math.pow: 2,
    min: 2,
    max: 2,
    ir.data_of: 1,
    ir.integer: 1,
    ir.expect: 2,
    operator.is_: 2,
    operator.getitem: 2,
    operator.setitem: 3,
}


def find(name: str) -> Any:
    """The callable that a name in the file stands for."""
    found: Any = _FUNCTIONS.get(name)
    match name.split("."):
        case ["aten", packet, overload] if ops.may_be_saved(packet):
            found = getattr(getattr(torch.ops.aten, packet), overload, None)
            if not (isinstance(found, torch_private.Operator) and torch_private.is_dispatched(found)):
                found = None  # TorchScript's operators on lists and strings share these names
        case [owner, function] if owner in _OWNERS and (function in COMPOSITES or ops.may_be_saved(function)):
            found = getattr(_OWNERS[owner], function, None)
    require(callable(found), f"{name} is not among the operators that a saved program may call")
    return found


def is_listed(function: Any) -> bool:
    return id(function) in _NAMES


def name_of(op: Any) -> str:
    """The inverse of `find`."""
    if isinstance(op, torch_private.Operator):
        names = [str(op)]
    else:
        short = getattr(op, "__name__", "")
        names = [_NAMES[id(op)]] if is_listed(op) else []
        names += [
            f"{prefix}.{short}" for prefix, owner in _OWNERS.items() if getattr(owner, short, None) is op
        ]
    if not names:
        raise ProgramError(f"it calls {getattr(op, '__qualname__', op)}, which needs its Python source")
    find(names[0])
    return names[0]
