"""The C++ functions behind the getters of torch's settings, which native code calls in their place.

Each returns a bool, an enum or a small count, and does not throw. Its Python binding takes three to ten
times as long.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

import torch

from . import torch_layout
from .torch_settings import MATMUL_PRECISION, Setting

_C10, _ATEN = "libc10", "libtorch_cpu"
# By the binding's name: the library, the symbol, and the bits of the result that count.
_FUNCTIONS = {
    "is_grad_enabled": (_C10, "_ZN3c108GradMode10is_enabledEv", 8),
    "is_inference_mode_enabled": (_C10, "_ZN3c1013InferenceMode10is_enabledEv", 8),
    "get_default_dtype": (_C10, "_ZN3c1031get_default_dtype_as_scalartypeEv", 8),
    "_get_warnAlways": (_C10, "_ZN3c1012WarningUtils14get_warnAlwaysEv", 8),
    "_len_torch_dispatch_stack": (_C10, "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv", 32),
    "_is_torch_function_mode_enabled": (_ATEN, "_ZN2at4impl27torch_function_mode_enabledEv", 8),
}
_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


class Getter(NamedTuple):
    function: int
    arguments: tuple[int, int, int]  # any that it does not take are zero
    mask: int

    def read(self) -> int:
        call = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(self.function)
        return call(*self.arguments) & self.mask


@functools.cache
def getter(setting: Setting) -> Getter | None:
    """Whenever this gives the same answer, so does the setting's own getter."""
    name = getattr(setting.getter, "__name__", "")
    try:
        if setting.getter is MATMUL_PRECISION.getter and len(setting.args) == 2:  # a third asks for `raw`
            return _precision_getter(*setting.args)
        if name in _FUNCTIONS and setting == Setting(getattr(torch._C, name)):
            library, symbol, bits = _FUNCTIONS[name]
            return Getter(torch_layout.function_address(library, symbol), (0, 0, 0), (1 << bits) - 1)
    except (AttributeError, OSError):  # another version of torch, or of the C++ library
        pass
    return None


def _call(symbol: str, result: Any, *args: Any) -> int:
    signature = ctypes.PYFUNCTYPE(result, *[ctypes.c_void_p] * len(args))
    return signature(torch_layout.function_address(_ATEN, symbol))(*args)


class _ShortString(ctypes.Structure):
    """A `std::string` of libstdc++, which is the only library whose symbols have `_STRING` in them."""

    _fields_ = (("start", ctypes.c_void_p), ("length", ctypes.c_size_t), ("text", ctypes.c_char * 16))


def _enum_value(parser: str, name: str) -> int:
    string = _ShortString(None, len(name), name.encode())
    string.start = ctypes.addressof(string) + _ShortString.text.offset
    return _call(parser + _STRING, ctypes.c_int, ctypes.addressof(string))


def _precision_getter(backend: str, operation: str) -> Getter:
    """The names must be ones that the binding has accepted."""
    symbol = "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE"
    arguments = (
        _call("_ZN2at13globalContextEv", ctypes.c_void_p),
        _enum_value("_ZN2at11str2backendE", backend),
        _enum_value("_ZN2at6str2opE", operation),
    )
    return Getter(torch_layout.function_address(_ATEN, symbol), arguments, (1 << 32) - 1)
