"""The private parts of `torch.func` and of forward-mode autograd.

A transform pushes a *level*, and gives Python *wrappers* around plain tensors. Each level rewrites an
operator into operators on what lies beneath its wrappers, and a dispatch mode sees only the plain ones.
"""

from __future__ import annotations

import sys
import traceback
import types
from typing import Any, NamedTuple

import torch

from . import signals, torch_private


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

_depth, _top_level = _functorch("get_dynamic_layer_stack_depth peek_interpreter_stack")
_POP_BY_KIND = dict(
    zip(("Vmap", "Grad", "Jvp", "Functionalize"), POPS + _functorch("_func_decrement_nesting"), strict=True)
)
_may_require_grad, _set_may_require_grad = _functorch(
    "get_inplace_requires_grad_allowed set_inplace_requires_grad_allowed"
)
_is_forward_enabled = torch_private._private("_C._is_fwd_grad_enabled")
_set_forward_enabled = torch_private._private("_C._set_fwd_grad_enabled")
_allows_hooks = torch_private._private("_C._autograd._saved_tensors_hooks_is_enabled")
_allow_hooks = torch_private._private("_C._autograd._saved_tensors_hooks_enable")
_TRANSFORMS_MODULE = "torch._functorch.eager_transforms"  # it counts the open `jvp`s in `JVP_NESTING`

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
    """Whether it is the frame of `autograd.Function.apply`, which torch 2.16 has in C++ instead."""
    return frame.f_code is getattr(torch.autograd.Function.apply, "__code__", None)


class Levels(NamedTuple):
    """All that a transform changes while it runs.

    Torch undoes it in `finally` blocks. An interruption that comes in a trace hook can cut those short.
    """

    depth: int
    dual_level: int
    open_jvps: int
    is_forward_enabled: bool
    may_require_grad: bool
    allows_hooks: bool

    @classmethod
    def current(cls) -> Levels:
        namespace, key = torch_private.FORWARD_AD_LEVEL
        open_jvps = getattr(sys.modules.get(_TRANSFORMS_MODULE), "JVP_NESTING", 0)
        flags = _is_forward_enabled(), _may_require_grad(), _allows_hooks()
        return cls(_depth(), namespace[key], open_jvps, *flags)

    def restore(self, interruption: BaseException) -> None:
        if Levels.current() == self:
            return
        # A frame may hold one of torch's context managers, which leaves its level whenever it is freed.
        traceback.clear_frames(interruption.__traceback__)
        while _depth() > self.depth:  # torch's own function for this pops each level twice in 2.11
            _POP_BY_KIND[_top_level().key().name]()
        namespace, key = torch_private.FORWARD_AD_LEVEL
        if namespace[key] != self.dual_level:
            with signals.suppress(RuntimeError):  # C++ may have left it already
                EXIT_DUAL_LEVEL(level=namespace[key])
            namespace[key] = self.dual_level
        if _TRANSFORMS_MODULE in sys.modules:
            vars(sys.modules[_TRANSFORMS_MODULE])["JVP_NESTING"] = self.open_jvps
        _set_forward_enabled(self.is_forward_enabled)
        _set_may_require_grad(self.may_require_grad)
        if self.allows_hooks:
            _allow_hooks()


def masked_interruption(error: BaseException) -> BaseException | None:
    """The interruption, if any, that made torch fail by leaving a level that it had not yet entered."""
    cause: BaseException | None = error
    while cause is not None and _is_failure_to_leave(cause):
        cause = cause.__context__
    return cause if cause is not None and cause is not error and signals.is_interruption(cause) else None


def _is_failure_to_leave(error: BaseException) -> bool:
    if type(error) is not RuntimeError or error.__traceback__ is None:
        return False
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith(("torch._functorch", "torch.autograd.forward_ad"))
