"""Torch's global and thread-local settings: how each is read and set.

The list follows `ATen/Context.h`, `ATen/ThreadLocalState.h` and `c10/core/AutogradState.h`. A setting
needs no guard if it acts only while torch runs an operator, since a hit then obeys it as eager does, or if
it only changes the order of a sum. That leaves out the thread counts, the quantized engine, view replay,
the cuBLAS and linalg flags, and all that only the backward engine reads.
`core/ops/table.py` says which operators depend on each.
"""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import _C

from . import torch_layout, torch_private


class Setting(NamedTuple):
    getter: Callable[..., Any]
    args: tuple[Any, ...] = ()

    def read(self) -> Any:
        return self.getter(*self.args)


def _functions(names: str) -> list[Any]:
    """A name that this torch lacks is a setting that it does not have."""
    return [getattr(_C, name) for name in names.split() if hasattr(_C, name)]


def _flags(names: str) -> tuple[Setting, ...]:
    return tuple(map(Setting, _functions(names)))


# Dispatch keys

_included_keys = torch_private._private("_C._dispatch_tls_local_include_set")
_excluded_keys = torch_private._private("_C._dispatch_tls_local_exclude_set")


def dispatch_keys() -> tuple[int, int]:
    """The keys that this thread includes in every dispatch, and those that it excludes.

    They show autocast, `torch.func`, `torch.jit.trace` and each guard that turns a part of torch off.
    """
    return _included_keys().raw_repr(), _excluded_keys().raw_repr()


def _key_names(keys: Any) -> list[str]:
    return re.findall(r"\w+", repr(keys).removeprefix("DispatchKeySet"))


def unusual_dispatch_key() -> str | None:
    """How this thread's keys differ from the default, other than by autocast or by having no autograd."""
    included = [
        key for key in _key_names(_included_keys()) if key not in ("BackendSelect", "ADInplaceOrView")
    ]
    harmless = "Autocast", "Autograd", "Named"  # an older torch excludes `Named` during a backward pass
    excluded = [key for key in _key_names(_excluded_keys()) if not key.startswith(harmless)]
    return f"{included[0]} included" if included else f"{excluded[0]} excluded" if excluded else None


def is_below_autograd() -> bool:
    """Whether operators skip autograd even under grad mode, as they do in the body of a custom operator."""
    return "AutogradOther" in _key_names(_excluded_keys()) and not torch.is_inference_mode_enabled()


class KeyLayout(NamedTuple):
    """How native code reads `dispatch_keys`. See `c10/core/impl/LocalDispatchKeySet.h`."""

    # The constructor of `IncludeDispatchKeyGuard`. Given no keys, it only stores the address of the thread's.
    locate: int
    defaults: tuple[int, int]  # the thread holds its keys xor these


@functools.cache
def key_layout() -> KeyLayout:
    """Raises if the keys are not where torch's header puts them."""
    locate = torch_layout.function_address(
        "libc10", "_ZN3c104impl23IncludeDispatchKeyGuardC1ENS_14DispatchKeySetE"
    )
    guard = (ctypes.c_uint64 * 4)()
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64)(locate)(guard, 0)
    stored = (ctypes.c_uint64 * 2).from_address(guard[0])

    def defaults(inference: bool) -> tuple[int, int]:
        with torch.inference_mode(inference):
            included, excluded = dispatch_keys()
            return included ^ stored[0], excluded ^ stored[1]

    if defaults(True) != defaults(False):
        raise ValueError("torch keeps its dispatch keys in an unknown way")
    return KeyLayout(locate, defaults(False))


# Settings that operators depend on

DENORMAL = struct.unpack("d", struct.pack("q", 1))[0]  # from its bits, since arithmetic may already flush


def flushes_denormals() -> bool:
    """`torch.set_flush_denormal` has no getter: it sets the processor to take a denormal for zero."""
    return not DENORMAL


_priority_order = torch_private._private("_C._get_sdp_priority_order")


def attention_priority() -> tuple[int, ...]:
    return tuple(_priority_order())


def _precisions(backend: str, operations: str) -> tuple[Setting, ...]:
    getter = torch_private._private("_C._get_fp32_precision_getter")
    return tuple(Setting(getter, (backend, operation)) for operation in operations.split())


AUTOCAST = tuple(
    Setting(getter, (device,))
    for device in ("cpu", "cuda")
    for getter in (torch.is_autocast_enabled, torch.get_autocast_dtype)
)
AUTOGRAD_MODES = _flags("is_grad_enabled _is_fwd_grad_enabled")
WARN_ALWAYS = Setting(torch_private._private("_C._get_warnAlways"))
DETERMINISTIC = Setting(torch_private._private("_C._get_deterministic_algorithms"))
FILLS_EMPTY = Setting(torch_private._private("_C._get_deterministic_fill_uninitialized_memory"))
DETERMINISM = (DETERMINISTIC, *_flags("_get_deterministic_algorithms_warn_only"))
ATTENTION = _flags("_get_flash_sdp_enabled _get_math_sdp_enabled _get_math_sdp_allow_fp16_bf16_reduction")
_ACCELERATED_ATTENTION = (
    *_flags("_get_mem_efficient_sdp_enabled _get_cudnn_sdp_enabled _get_overrideable_sdp_enabled"),
    *_flags("_get_fa3_sdp_enabled _get_fa4_sdp_enabled"),
    Setting(attention_priority),
)
_CUDNN = _flags(
    "_get_cudnn_enabled _get_cudnn_benchmark _get_cudnn_deterministic _get_cudnn_depthwise_kernel"
)
# Only builds with cuDNN have this one.
_CUDNN_LIMIT = (
    _flags("_cuda_get_cudnn_benchmark_limit") if hasattr(torch._C, "_cuda_get_cudnn_benchmark_limit") else ()
)
MKLDNN = _flags("_get_mkldnn_enabled _get_nnpack_enabled")
MKLDNN_ENABLED = MKLDNN[0]
MATMUL_PRECISION, CONV_PRECISION, RNN_PRECISION = _precisions("mkldnn", "matmul conv rnn")
_CUDA_PRECISIONS = _precisions("cuda", "matmul conv rnn")
_PRECISIONS = (
    MATMUL_PRECISION,
    CONV_PRECISION,
    RNN_PRECISION,
    *_CUDA_PRECISIONS,
    *_precisions("mkldnn", "all"),
    *_precisions("cuda", "all"),
)
SPARSE_CHECKS = _flags("_check_sparse_tensor_invariants")


# Off the CPU, any operator may depend on these.
ACCELERATOR_DECOMPOSITIONS = _ACCELERATED_ATTENTION
ACCELERATOR_KERNELS = (*DETERMINISM, *_CUDNN, *_CUDNN_LIMIT, *_CUDA_PRECISIONS)
DEFAULT_DEVICE = Setting(torch_private._private("_C._get_default_device"))  # from `set_default_tensor_type`


@functools.cache
def can_round_to_bfloat16() -> bool:
    with torch_private.without_python_dispatch():  # a recording may be the first to ask
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


# What a call may do with settings


def _setters(names: str, settings: tuple[Setting, ...]) -> dict[Any, tuple[Setting, ...]]:
    return dict.fromkeys(_functions(names), settings)


_may_require_grad = torch_private._private("_C._functorch.get_inplace_requires_grad_allowed")
_why_no_hooks = torch_private._private("_C._autograd._saved_tensors_hooks_get_disabled_error_message")

# A call may use these as long as it puts back the settings that each can change.
SETTERS = {
    **_setters("_set_grad_enabled", (Setting(torch.is_grad_enabled),)),
    **_setters("set_autocast_enabled set_autocast_dtype", AUTOCAST),
    # A recording turns the cache of casts off.
    **_setters("set_autocast_cache_enabled clear_autocast_cache", ()),
    **_setters("autocast_increment_nesting autocast_decrement_nesting", ()),
    **_setters("_set_sdp_use_flash _set_sdp_use_math _set_math_sdp_allow_fp16_bf16_reduction", ATTENTION),
    **_setters("_set_sdp_use_mem_efficient _set_sdp_use_cudnn", _ACCELERATED_ATTENTION),
    **_setters("_set_sdp_use_fa3 _set_sdp_use_fa4", _ACCELERATED_ATTENTION),
    **_setters("_set_sdp_use_overrideable _set_sdp_priority_order", _ACCELERATED_ATTENTION),
    **_setters("_set_cudnn_enabled _set_cudnn_benchmark", _CUDNN),
    **_setters("_set_cudnn_deterministic _set_cudnn_depthwise_kernel", _CUDNN),
    **_setters("_cuda_set_cudnn_benchmark_limit" if _CUDNN_LIMIT else "", _CUDNN_LIMIT),
    **_setters("_set_cudnn_allow_tf32 _set_cublas_allow_tf32 _set_fp32_precision_setter", _PRECISIONS),
    **_setters("_set_float32_matmul_precision", _PRECISIONS),
    **_setters("_set_mkldnn_enabled _set_nnpack_enabled", MKLDNN),
    **_setters("_set_mkldnn_deterministic", _flags("_get_mkldnn_deterministic")),
    **_setters("_set_onednn_allow_tf32", _flags("_get_onednn_allow_tf32")),
    **_setters("_set_deterministic_algorithms", DETERMINISM),
    **_setters("_set_deterministic_fill_uninitialized_memory", (FILLS_EMPTY,)),
    **_setters("_set_check_sparse_tensor_invariants", SPARSE_CHECKS),
    # For `torch.func`
    **_setters("_set_fwd_grad_enabled", _flags("_is_fwd_grad_enabled")),
    torch_private._private("_C._functorch.set_inplace_requires_grad_allowed"): (Setting(_may_require_grad),),
    torch_private._private("_C._autograd._saved_tensors_hooks_disable"): (Setting(_why_no_hooks),),
    torch_private._private("_C._autograd._saved_tensors_hooks_enable"): (Setting(_why_no_hooks),),
}
# Answers that follow from the guards that every entry has, and from the types of the arguments.
CONSTANT_FUNCTIONS = {
    *_functions(
        """_has_torch_function _has_torch_function_unary _has_torch_function_variadic _get_tracing_state
        _is_tracing _are_functorch_transforms_active _is_torch_function_mode_enabled _log_api_usage_once
        _infer_size _is_autocast_available _get_dispatch_mode _accelerator_getAccelerator"""
    ),
    torch_private._private("_C._functorch.unwrap_if_dead"),
    torch_private._private("_C._functorch.is_functorch_wrapped_tensor"),
    torch_private._private("_C._nn._parse_to"),
}
_GETTERS = frozenset(
    _functions(
        """is_grad_enabled is_inference_mode_enabled get_default_dtype is_autocast_enabled get_autocast_dtype
        is_autocast_cache_enabled _is_any_autocast_enabled _len_torch_function_stack
        _is_torch_function_enabled _is_torch_function_all_disabled _check_sparse_tensor_invariants
        _is_view_replay_enabled _is_multithreading_enabled _is_fwd_grad_enabled"""
    )
) | {_may_require_grad, _why_no_hooks, *(setting.getter for setting in _CUDNN_LIMIT)}


# The settings that a saved program can check, by their names in the file.
SAVED = {
    setting.getter.__name__: setting.getter
    for setting in (
        *_flags(
            "is_grad_enabled is_inference_mode_enabled is_anomaly_enabled _check_sparse_tensor_invariants"
        ),
        *_flags("_get_float32_matmul_precision _get_mem_efficient_sdp_enabled _get_cudnn_sdp_enabled"),
        *(*DETERMINISM, FILLS_EMPTY, *ATTENTION, *_CUDNN, *MKLDNN),
    )
}


# The one keyword that torch passes to a getter: 2.16 asks for a precision as it is stored, not as inherited.
LAST_PARAMETER = "raw"


def is_getter(function: Any) -> bool:
    """Whether a builtin only reads one of torch's settings."""
    if function in _GETTERS:
        return True
    prefixes = ("_get_", "get_num_", "is_anomaly_", "_is_mkldnn_")
    is_torch = function.__module__ in ("torch", "torch._C")
    return (
        is_torch
        and function.__name__.startswith(prefixes)
        and not torch_private.is_operator_binding(function)
    )


def read_by(getter: Any, args: tuple[Any, ...]) -> Setting:
    return Setting(attention_priority) if getter is _priority_order else Setting(getter, args)


AttentionBackend = torch_private._private("_C._SDPBackend")  # an enum from pybind11
