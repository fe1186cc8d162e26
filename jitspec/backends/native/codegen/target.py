"""The processor that code is generated for."""

from __future__ import annotations

import functools
from typing import NamedTuple

import llvmlite.binding as llvm

from ....host import signals

# Bytes that can be counted on to stay in each cache: the sizes of a modest x86 core, not read from the host.
L1, L2 = 32 << 10, 512 << 10
LINE = 64  # bytes that a cache fetches at once
FEW_ROWS = 4  # long rows of a matrix that can be read side by side at the full speed of L2


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    @property
    def multiplies_bfloat16(self) -> bool:
        return not {"+avx512bf16", "+amx-bf16", "+bf16"}.isdisjoint(self.features.split(","))

    @property
    def has_lookups(self) -> bool:
        """Whether one instruction picks from 16 floats, for each lane."""
        return self.vector_bytes == 64 and "+avx512f" in self.features.split(",")

    @staticmethod
    def of(triple: str, cpu: str, features: str) -> Target:
        present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
        if triple.startswith(("aarch64", "arm64")):
            return Target(triple, cpu, features, vector_bytes=16, registers=32)
        if not triple.startswith("x86_64") or not present >= {"avx2", "fma", "f16c"}:
            raise RuntimeError("native code needs x86-64 with AVX2, or 64-bit Arm")
        if present >= {"avx512f", "avx512vl", "avx512bw", "avx512dq"}:
            return Target(triple, cpu, features, vector_bytes=64, registers=32)
        return Target(triple, cpu, features, vector_bytes=32, registers=16)


@functools.cache
def host() -> Target:
    return signals.uninterrupted(_ask_llvm)  # an interruption can leave llvmlite's lock held


def _ask_llvm() -> Target:
    return Target.of(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def lanes_for(size: int, most: int) -> int:
    """The narrowest power of two that holds `size` elements, up to `most`."""
    return min(most, 1 << (size - 1).bit_length())


def power_of_two_within(limit: int) -> int:
    """The largest that does not exceed the limit, or else 1."""
    return 1 << max(limit.bit_length() - 1, 0)


def goes_back_and_forth(size: int) -> bool:
    """Whether every other pass over an operand of this many bytes takes its tiles in reverse.

    A recurrence reads its weights again and again. If they are a little larger than L1, each pass then
    starts with what the last one left there.
    """
    return L1 < size <= 8 * L1
