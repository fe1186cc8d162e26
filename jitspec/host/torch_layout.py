"""Where torch's C++ objects keep their fields, and the addresses of the functions that native code calls."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import _C

from .cpython import WORD, word_at
from .torch_private import empty_strided, outside_transforms, storage_id


class TensorLayout(NamedTuple):
    """Byte offsets into `THPVariable`, `c10::TensorImpl` and `c10::StorageImpl`, and their codes."""

    # In the Python object
    impl: int

    # In the `TensorImpl`
    storage: int
    autograd: int
    version: int  # the pointer to the version counter
    version_count: int  # in that counter
    rank: int  # followed by five sizes and five strides, or by a pointer to both
    offset: int
    dtype: int
    keys: int

    # In the `StorageImpl`
    data: int
    capacity: int
    shared_flag: int  # set while the storage is copy-on-write

    # Dispatch keys and functions
    key_mask: int  # leaves out the keys that only tell inference tensors apart
    cpu_keys: int
    requires_grad: int  # address of TensorImpl::requires_grad()
    parallel_for: int  # address of torch_parallel_for, from the stable ABI


INLINE_RANK = 5  # C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE
_OMP_PAUSE_SOFT = 1  # from omp.h

# The probe's metadata. Any numbers will do that occur nowhere else in its structs.
_SHAPE, _STRIDES, _OFFSET, _STORAGE_SIZE, _WRITES = (7, 11), (13, 3), 17, 1009, 19


def function_address(library: str, name: str) -> int:
    suffix = ".dylib" if sys.platform == "darwin" else ".so"
    handle = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / (library + suffix)))
    return ctypes.cast(getattr(handle, name), ctypes.c_void_p).value or 0


def end_thread_pool_at_fork() -> None:
    """GNU OpenMP hangs in a forked child if its pool was running, and kernels start it sooner than eager."""
    with contextlib.suppress(AttributeError):  # another OpenMP, or none
        pause = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(
            function_address("libtorch_cpu", "omp_pause_resource_all")
        )
        os.register_at_fork(before=functools.partial(pause, _OMP_PAUSE_SOFT))


def _find(address: int, words: int, *wanted: int) -> int:
    """The offset of a run of known words among the first `words` of a struct."""
    found = [word_at(address + WORD * i) for i in range(words)]
    (index,) = (i for i in range(words) if tuple(found[i : i + len(wanted)]) == wanted)
    return WORD * index


@functools.cache
def layout() -> TensorLayout:
    """Locate the fields by probing tensors with known metadata. Raises if any is not found once.

    The order of the fields is that of `c10/core/TensorImpl.h` and `StorageImpl.h`.
    """
    with outside_transforms():
        probe = torch.zeros(_STORAGE_SIZE, dtype=torch.float32).as_strided(_SHAPE, _STRIDES, _OFFSET).detach()
        for _ in range(_WRITES):
            probe.zero_()
        with torch.inference_mode():
            frozen = torch.zeros(1)
        shared = torch._lazy_clone(frozen)
    impl, storage = probe._cdata, storage_id(probe)
    storage_at = _find(impl, 8, storage)
    autograd_at, version_at = storage_at + WORD, storage_at + 3 * WORD
    rank = _find(impl, 20, len(_SHAPE), *_SHAPE)
    strides_at = rank + WORD + WORD * INLINE_RANK
    offset = _find(impl, 22, _OFFSET, probe.numel())
    keys, frozen_keys = (_C._dispatch_keys(t).raw_repr() for t in (probe, frozen))
    capacity = _find(storage, 10, _STORAGE_SIZE * probe.itemsize)
    # `has_mutable_data_ptr_check_` is the fourth of the bools that follow, or in newer versions the fifth.
    flag = capacity + WORD + 3
    if not ctypes.c_uint8.from_address(storage_id(shared) + flag).value:
        flag += 1
    checks = [
        word_at(impl + strides_at) == _STRIDES[0],
        offset == strides_at + WORD * INLINE_RANK,
        word_at(frozen._cdata + version_at) == 0,  # an inference tensor has no version counter
        word_at(impl + autograd_at) == 0,
        [ctypes.c_uint8.from_address(s + flag).value for s in (storage, storage_id(shared))] == [0, 1],
    ]
    if not all(checks):
        raise ValueError("torch lays out its tensors in an unknown way")
    counter = (ctypes.c_uint32 * 5).from_address(word_at(impl + version_at))
    return TensorLayout(
        impl=_find(id(probe), 4, impl),
        storage=storage_at,
        autograd=autograd_at,
        version=version_at,
        version_count=4 * list(counter).index(probe._version),
        rank=rank,
        offset=offset,
        dtype=offset + 2 * WORD,  # after the number of elements
        keys=_find(impl, offset // WORD + 4, keys),
        data=_find(storage, 3, probe.untyped_storage().data_ptr()),
        capacity=capacity,
        shared_flag=flag,
        key_mask=~(keys ^ frozen_keys),
        cpu_keys=keys & frozen_keys,
        requires_grad=function_address("libc10", "_ZNK3c1010TensorImpl13requires_gradEv"),
        parallel_for=function_address("libtorch_cpu", "torch_parallel_for"),
    )


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    """The index that a `TensorImpl` stores for a dtype."""
    probe = empty_strided((0,), (1,), dtype)
    return ctypes.c_uint16.from_address(probe._cdata + layout().dtype).value
