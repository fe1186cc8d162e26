"""Where `random` and NumPy keep a generator's state.

`getstate` builds 625 ints, which takes longer than a small hit, and it cannot compare and set in one step.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
from typing import Any

import numpy as np

from .cpython import WORD, word_at

# 624 words and a position: `RandomObject` in CPython's `_randommodule.c`, and `mt19937_state` in NumPy.
_Twister = ctypes.c_char * (625 * 4)
_Pcg, _PcgSpare = ctypes.c_char * 32, ctypes.c_char * 8  # `pcg64_random_t`, and the rest of `pcg64_state`
_SpareGaussian = ctypes.c_char * 16  # `has_gauss` and `gauss` in `aug_bitgen_t`
_NOTHING = (ctypes.c_char * 0)()
_HEADER = object.__basicsize__

Snapshot = tuple[bytes, Any]


class PythonState:
    """The state of a `random.Random`."""

    __slots__ = ("_words", "generator")

    def __init__(self, generator: Any) -> None:
        self.generator, self._words = generator, _Twister.from_address(id(generator) + _HEADER)

    def is_of(self, generator: Any) -> bool:
        return generator is self.generator

    def read(self) -> Snapshot:
        return self._words.raw, self.generator.gauss_next

    def write(self, new: Snapshot) -> None:
        self._words.raw, self.generator.gauss_next = new

    def replace(self, old: Snapshot, new: Snapshot) -> bool:
        """Write only if the state is still `old`. No thread can cut in, as it has no call or loop."""
        if (self._words.raw, self.generator.gauss_next) != old:
            return False
        self._words.raw, self.generator.gauss_next = new
        return True


class NumpyState:
    """The state of a `Generator` or a `RandomState`. NumPy samples without the GIL, but under a lock."""

    __slots__ = ("_bits", "_spare", "_words", "generator")

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        bits = self._bits = bit_generator(generator)
        address = bits.ctypes.state_address
        self._words: Any
        self._spare: Any = _NOTHING
        if type(bits) is not np.random.MT19937:
            self._words = _Pcg.from_address(word_at(address))
            self._spare = _PcgSpare.from_address(address + WORD)
            return
        self._words = _Twister.from_address(address)
        if type(generator) is np.random.RandomState:
            self._spare = _SpareGaussian.from_address(id(generator) + _spare_gaussian_offset())

    def is_of(self, generator: Any) -> bool:
        return generator is self.generator and bit_generator(generator) is self._bits

    def read(self) -> Snapshot:
        with self._bits.lock:
            return self._words.raw, self._spare.raw

    def write(self, new: Snapshot) -> None:
        self._words.raw, self._spare.raw = new

    def replace(self, old: Snapshot, new: Snapshot) -> bool:
        with self._bits.lock:
            if (self._words.raw, self._spare.raw) != old:
                return False
            self._words.raw, self._spare.raw = new
            return True


State = PythonState | NumpyState


def bit_generator(generator: Any) -> Any:
    """None for a `random.Random`."""
    if type(generator) is random.Random:
        return None
    return generator._bit_generator if type(generator) is np.random.RandomState else generator.bit_generator


def state_of(generator: Any) -> State:
    """Only for a generator that `is_known`."""
    return PythonState(generator) if type(generator) is random.Random else NumpyState(generator)


def new_generator(cls: type, bits_class: type, seed: int = 0) -> Any:
    return cls(seed) if cls is random.Random else cls(bits_class(seed))


@functools.cache
def _spare_gaussian_offset() -> int:
    generator, marker = np.random.RandomState(0), 1.2345e-67
    generator.set_state((*generator.get_state()[:3], 1, marker))  # type: ignore[arg-type,index]
    memory = ctypes.string_at(id(generator), type(generator).__basicsize__)
    return memory.index(struct.pack("d", marker)) - WORD


@functools.cache
def is_known(cls: type, bits_class: type) -> bool:
    """Whether copying the state as above makes one such generator go on like another."""
    if cls is random.Random:
        if cls.__base__.__basicsize__ < _HEADER + ctypes.sizeof(_Twister):  # type: ignore[union-attr]
            return False
    elif bits_class is not np.random.MT19937 and (
        cls is not np.random.Generator or bits_class not in (np.random.PCG64, np.random.PCG64DXSM)
    ):
        return False
    source, copy = new_generator(cls, bits_class, 1), new_generator(cls, bits_class, 2)
    _sample(source)
    state_of(copy).write(state_of(source).read())
    return _sample(source) == _sample(copy)


def _sample(generator: Any) -> tuple[float, float]:
    """Its first part leaves half of a pair behind: a Gaussian, or 32 bits."""
    if type(generator) is random.Random:
        return generator.gauss(0, 1), generator.random()
    if type(generator) is np.random.RandomState:
        return generator.normal(), generator.random()
    return generator.random(dtype=np.float32), generator.random()
