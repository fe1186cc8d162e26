"""The bytes of a new tensor's C++ structs, from which native code makes more such tensors.

Torch takes about as long to allocate a small result as a hit takes for all else, much of it in
`posix_memalign`. Copying structs is safe only if every pointer in them is known, which probing cannot show.
So this is limited to the versions whose `TensorImpl.h` and `StorageImpl.h` have been read.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import NamedTuple

import torch

from . import torch_layout, torch_private
from .cpython import WORD, word_at

_CHECKED_VERSIONS = ((2, 13),)
# The words of a `TensorImpl`, a `StorageImpl` and a version counter.
IMPL_WORDS, STORAGE_WORDS, COUNTER_WORDS = 22, 12, 3
DELETER, CONTEXT = 24, 32  # in the `StorageImpl`: the function that frees the data, and its argument
_COUNTS, _PYTHON_OBJECT = 1, 6  # words of the `TensorImpl`
_ONE_OWNER = 1 | 1 << 32  # `kUniqueRef` in `intrusive_ptr.h`

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


class Functions(NamedTuple):
    wrap: int  # THPVariable_Wrap(TensorBase&&)
    is_inference: int  # InferenceMode::is_enabled()
    is_profiling: int  # memoryProfilingEnabled()


@functools.cache
def functions() -> Functions | None:
    """Their addresses, or None if this torch has to allocate every tensor itself."""
    if sys.platform != "linux" or torch_private.VERSION not in _CHECKED_VERSIONS:
        return None
    at, probe = torch_layout.layout(), _new((1,), (1,), torch.float32)
    storage = word_at(probe._cdata + at.storage)
    checks = [
        at.keys == WORD * (IMPL_WORDS - 1),  # the last field
        word_at(probe._cdata + WORD * _PYTHON_OBJECT) == id(probe),
        word_at(storage + WORD * _COUNTS) == _ONE_OWNER,
        word_at(storage + at.data) == word_at(storage + CONTEXT) == probe.data_ptr(),
        not any(_words(storage, STORAGE_WORDS)[-2:]),  # it has no Python object and no extra metadata
    ]
    try:
        found = Functions(
            torch_layout.function_address("libtorch_python", "_Z16THPVariable_WrapON2at10TensorBaseE"),
            torch_layout.function_address("libc10", "_ZN3c1013InferenceMode10is_enabledEv"),
            torch_layout.function_address("libc10", "_ZN3c1022memoryProfilingEnabledEv"),
        )
    except (AttributeError, OSError):
        return None
    return found if all(checks) else None


def _new(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    with torch_private.outside_transforms():
        return torch_private.empty_strided(shape, strides, dtype)


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


@functools.lru_cache(maxsize=256)
def blank(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> tuple[int, ...]:
    """The words of the three structs in a row. Whoever copies them has to fill in the pointers between them.

    The rank must be at most `INLINE_RANK`.
    """
    at, tensor = torch_layout.layout(), _new(shape, strides, dtype)
    impl = _words(tensor._cdata, IMPL_WORDS)
    impl[_COUNTS], impl[_PYTHON_OBJECT] = _ONE_OWNER, 0
    storage, counter = impl[at.storage // WORD], impl[at.version // WORD]
    return *impl, *_words(storage, STORAGE_WORDS), *_words(counter, COUNTER_WORDS)


def changes(whole: Layout, part: Layout, offset: int, dtype: torch.dtype) -> list[tuple[int, int]]:
    """What turns a new tensor into a part of itself: byte offsets into its `TensorImpl`, and their words.

    Both ranks must be at most `INLINE_RANK`.
    """
    at, tensor = torch_layout.layout(), _new(*whole, dtype)
    with torch_private.outside_transforms():
        view = torch_private.reinterpret(tensor, *part, offset)
    own = WORD * _COUNTS, WORD * _PYTHON_OBJECT, at.storage, at.version, at.keys
    return [(WORD * i, word) for i, word in enumerate(_words(view._cdata, IMPL_WORDS)) if WORD * i not in own]
