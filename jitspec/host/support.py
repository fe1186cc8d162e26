"""Whether this Python, system and processor let jitspec trace, and run native code."""

from __future__ import annotations

import functools
import platform
import sys

import torch

from . import cpython, torch_private

_X86_FEATURES = ("avx2", "fma3", "f16c")  # in torch's spelling


def why_no_tracing() -> str | None:
    if cpython.IS_FREE_THREADED:
        return "this Python is a free-threaded build"
    if not cpython.SUPPORTED:
        this = f"{platform.python_implementation()} {platform.python_version()}"
        return f"this Python ({this}) is not 64-bit CPython 3.11 to 3.15"
    if torch_private.ABSENT:
        return f"this torch has no {torch_private.ABSENT[0]}"
    return None


@functools.cache
def why_no_native_code() -> str | None:
    """Found without LLVM, which a first call should not have to load."""
    if sys.platform in ("win32", "cygwin"):
        return "native code is not supported on Windows"
    machine = platform.machine()
    if machine.lower() in ("aarch64", "arm64"):
        return None
    if machine.lower() not in ("x86_64", "amd64"):
        return f"native code needs x86-64 or 64-bit Arm, and this processor is {machine}"
    present = torch.cpu.get_capabilities()
    if missing := [feature for feature in _X86_FEATURES if not present.get(feature)]:
        return f"native code needs AVX2, FMA and F16C, and this processor lacks {', '.join(missing)}"
    return None
