"""The private parts of `torch.func` and of forward-mode autograd.

A transform pushes a *level*, and gives Python *wrappers* around plain tensors. Each level rewrites an
operator into operators on what lies beneath its wrappers, and a dispatch mode sees only the plain ones.
"""

from __future__ import annotations

import types
from typing import Any

import torch

from . import torch_private


def _functorch(names: str) -> list[Any]:
    return [torch_private._private(f"_C._functorch.{name}") for name in names.split()]


has_level = torch_private._private("_C._are_functorch_transforms_active")
is_wrapped, is_batched, _beneath = _functorch("is_functorch_wrapped_tensor is_batchedtensor get_unwrapped")
_level_of, _batch_dim_of = _functorch("maybe_get_level maybe_get_bdim")
without_levels = torch_private._private("_C._DisableFuncTorch")

PUSH_VMAP, PUSH_GRAD, PUSH_JVP = _functorch(
    "_vmap_increment_nesting _grad_increment_nesting _jvp_increment_nesting"
)
POPS = _functorch("_vmap_decrement_nesting _grad_decrement_nesting _jvp_decrement_nesting")
# Each takes a tensor first.
WRAPS_AND_UNWRAPS = _functorch("_add_batch_dim _remove_batch_dim _wrap_for_grad _unwrap_for_grad")
ENTER_DUAL_LEVEL = torch_private._private("_C._enter_dual_level")
EXIT_DUAL_LEVEL = torch_private._private("_C._exit_dual_level")

# Modules whose Python functions stand in for batching rules and for kernels on the meta device.
_RULE_MODULES = (
    "torch._decomp",
    "torch._prims",
    "torch._refs",
    "torch._meta_registrations",
    "torch._compile",
)


def layers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor and all that lie beneath it. The last is plain."""
    found = [tensor]
    while is_wrapped(found[-1]):
        found.append(_beneath(found[-1]))
    return found


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return layers(tensor)[-1]


def batches(tensor: torch.Tensor) -> list[tuple[int, Any]]:
    """The level of each `vmap` that wraps it, and the size of the dimension that the wrapper hides."""
    batched = filter(is_batched, layers(tensor))
    return [(_level_of(layer), _beneath(layer).shape[_batch_dim_of(layer)]) for layer in batched]


def has_dual_level() -> bool:
    namespace, key = torch_private.FORWARD_AD_LEVEL
    return namespace[key] >= 0


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is the kind with no memory that stands for a missing tangent."""
    return tensor._is_zerotensor()


def storage_bytes(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def is_operator_rule(frame: types.FrameType) -> bool:
    """Whether torch's dispatcher has started this frame, to compute from an operator's arguments alone."""
    return str(frame.f_globals.get("__name__")).startswith(_RULE_MODULES)


def applies_custom_function(frame: types.FrameType) -> bool:
    return frame.f_code is vars(torch.autograd.Function)["apply"].__func__.__code__
