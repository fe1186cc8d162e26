"""What differs between the calls of a target, and so becomes an input or a variable of its next recording."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from ...core import object_guards, paths, sizes
from ...core.constants import INPUT_NUMBERS
from ...core.guards import EQUALS
from ...core.ir import Assumptions
from ...core.paths import Path
from ...core.tensor_spec import TensorSpec

MAX_VARYING_INT = 1 << 62  # native code computes with 64 bits, so a larger int stays a constant
MAX_NUMBERS = 1 << 16  # bounds the memory of a target that keeps reading new paths

MAX_ITEMS = 16  # a longer tuple of constants is a table, and stays one constant

_ITEM_GETTERS = (dict.get, list.__getitem__, tuple.__getitem__, paths.read_field)

NewVariable = Callable[[int, "int | None", str], int]  # takes the hint, the least value and the origin


def may_vary(path: Path, number: object) -> bool:
    """Whether an int can become a variable. One of torch's settings cannot: each gets its own entry."""
    is_item = type(number) is int and path.getter in _ITEM_GETTERS and abs(number) < MAX_VARYING_INT
    return is_item and not paths.starts_at_setting(path)


def ints_in(path: Path, constant: object) -> Iterator[tuple[Path, int]]:
    """The ints that can become variables: the constant itself, or those in a tuple such as a shape."""
    if type(constant) is int and may_vary(path, constant):
        yield path, constant
    elif type(constant) in (tuple, torch.Size) and isinstance(constant, tuple) and len(constant) <= MAX_ITEMS:
        for index, item in enumerate(constant):
            yield from ints_in(object_guards.item_path(path, tuple, index), item)


def floats_in(path: Path, constant: Any) -> Iterator[tuple[Path, float]]:
    """The floats that can become inputs: the constant itself, or those in a tuple such as Adam's betas."""
    if type(constant) in INPUT_NUMBERS:
        yield path, constant
    elif type(constant) is tuple and len(constant) <= MAX_ITEMS:
        for index, item in enumerate(constant):
            if type(item) in INPUT_NUMBERS:
                yield object_guards.item_path(path, tuple, index), item


def size_origin(path: Path, dim: int) -> str:
    return f"{path}.shape[{dim}]"


def stride_origin(path: Path, dim: int) -> str:
    return f"{path}.stride({dim})"


class Earlier:
    """The sizes, strides and ints that a target's recordings have found. It outlives their entries.

    It knows a path only by its hash, and so keeps no class or object alive. Two paths with one hash could
    only make a variable of what need not be one.
    """

    def __init__(self) -> None:
        self.latest: dict[Hashable, int] = {}
        self._changes: dict[Hashable, int] = {}  # a hash of the values that a number had before its latest

    def __bool__(self) -> bool:
        return bool(self.latest)

    def differs(self, key: Hashable, number: int) -> bool:
        """Whether any recording found another number."""
        return key in self._changes or self.latest.get(key, number) != number

    def history(self, key: Hashable) -> Hashable:
        """Equal for numbers that have gone through the same values."""
        return self._changes.get(key), self.latest.get(key)

    def add(self, assumptions: Assumptions) -> None:
        if len(self.latest) > MAX_NUMBERS:
            kept = self._changes if len(self._changes) < MAX_NUMBERS // 2 else {}
            self.latest, self._changes = {key: self.latest[key] for key in kept}, kept
        for guard in assumptions.guards:
            if guard.test is object_guards.TENSOR or guard.test is object_guards.GENERAL_TENSOR:
                if guard.expected.type is not torch.nn.Parameter and guard.expected.strides:
                    self._add_tensor(guard.path, sizes.hints(guard.expected))
            elif guard.test is object_guards.ARRAY or guard.test is object_guards.GENERAL_ARRAY:
                _, shape, _ = guard.expected
                self._add_shape(guard.path, shape)
            elif guard.test is EQUALS:
                for path, number in ints_in(guard.path, guard.expected):
                    self._add(_int_key(path), number)
        for value, path in assumptions.sized.items():
            if value.integer is not None:
                self._add(_int_key(path), sizes.hint(value.integer))

    def _add_shape(self, path: Path, shape: tuple[int, ...]) -> None:
        for dim, size in enumerate(shape):
            self._add(_size_key(path, shape, dim), size)

    def _add_tensor(self, path: Path, spec: TensorSpec) -> None:
        self._add_shape(path, spec.shape)
        order, step = _inner_to_outer(spec), 1
        for dim in order:
            self._add(_stride_key(path, order, dim), spec.strides[dim])
            self._add(_is_dense_key(path, order, dim), spec.strides[dim] == step)
            step = spec.strides[dim] * spec.shape[dim]

    def _add(self, key: Hashable, number: int) -> None:
        if self.latest.get(key, number) != number:
            self._changes[key] = hash(self.history(key))
        self.latest[key] = number


def _int_key(path: Path) -> Hashable:
    return hash(path)


def _size_key(path: Path, shape: tuple[int, ...], dim: int) -> Hashable:
    return hash(path), len(shape), dim


def _stride_key(path: Path, order: tuple[int, ...], dim: int) -> Hashable:
    """Strides are compared only between tensors whose dimensions lie in the same order."""
    return hash(path), order, dim


def _is_dense_key(path: Path, order: tuple[int, ...], dim: int) -> Hashable:
    """For whether a stride follows from the dimension inside it."""
    return hash(path), order, dim, "dense"


def _inner_to_outer(spec: TensorSpec) -> tuple[int, ...]:
    """The dimensions whose strides address something."""
    addressing = [dim for dim, stride in enumerate(spec.strides) if stride and spec.shape[dim] > 1]
    return tuple(sorted(addressing, key=spec.strides.__getitem__))


@dataclasses.dataclass
class Variation:
    """It serves one recording."""

    floats: frozenset[Path] = frozenset()  # these are inputs, whatever their values
    earlier: Earlier = dataclasses.field(default_factory=Earlier)  # what differs from it becomes a variable
    arguments: bool = False  # every size of an argument is a variable
    data: bool = False  # so is every size that comes from the values in tensors
    parts: bool = False  # it runs a backward pass, so nothing that autograd records may be one whole call
    unrolls_layers: bool = False  # nor may the time loop of a recurrent layer be one operator
    # The floats that an earlier call read and then rewrote. One that it did change is an input.
    rewritten: Mapping[Path, float] = dataclasses.field(default_factory=dict)
    # What the numbers that vary are in this call, and were in the last recording.
    _lengths: set[int] = dataclasses.field(default_factory=set)
    _shared: dict[Hashable, int] = dataclasses.field(default_factory=dict)  # variables by history and value

    def _varies(self, key: Hashable, number: int) -> bool:
        """A number that no recording has read is taken to vary if it equals one that does.

        So a KV cache has a variable length on the first call that reads it, which saves a recording.
        """
        if key not in self.earlier.latest:
            return number > 1 and number in self._lengths
        if not self.earlier.differs(key, number):
            return False
        self._lengths |= {number, self.earlier.latest[key]}
        return True

    def is_varying_float(self, path: Path, number: float) -> bool:
        return path in self.floats or (path in self.rewritten and self.rewritten[path] != number)

    def holds_varying_float(self, path: Path, constant: object) -> bool:
        may_hold = type(constant) is tuple and bool(self.floats or self.rewritten)
        return may_hold and any(self.is_varying_float(*pair) for pair in floats_in(path, constant))

    def is_varying_int(self, path: Path, number: int) -> bool:
        return bool(self.earlier) and may_vary(path, number) and self._varies(_int_key(path), number)

    def holds_varying_int(self, path: Path, constant: object) -> bool:
        is_tuple = isinstance(constant, tuple)
        return (
            is_tuple and bool(self.earlier) and any(self.is_varying_int(*p) for p in ints_in(path, constant))
        )

    def is_varying_size(self, path: Path, spec: TensorSpec, dim: int) -> bool:
        return self._varies(_size_key(path, spec.shape, dim), spec.shape[dim])

    def _is_general_argument(self, path: Path) -> bool:
        return self.arguments and path.lineage()[0] in (paths.ARGS, paths.KWARGS)

    def changed_dims(self, path: Path, shape: tuple[int, ...]) -> list[int] | None:
        """For a NumPy array. None if the entry is to keep its shape."""
        dims = [
            d for d, size in enumerate(shape) if self._varies(_size_key(path, shape, d), size) and size > 1
        ]
        return dims if dims or (shape and self._is_general_argument(path)) else None

    def general_spec(self, path: Path, spec: TensorSpec, new_variable: NewVariable) -> TensorSpec | None:
        """The spec with a variable for each size and stride that varies, or None if none does.

        A weight's shape changes only from one model to another, and kernels gain much from knowing it.
        """
        if spec.type is torch.nn.Parameter or 0 in spec.shape or not spec.strides:
            return None
        is_argument = self._is_general_argument(path)
        shape = list(spec.shape)
        for dim, size in enumerate(spec.shape):
            if self.is_varying_size(path, spec, dim) and size > 1:
                # Sizes that have always changed together, as those of tokens and their mask do, share one.
                history = self.earlier.history(_size_key(path, spec.shape, dim)), size
                if history not in self._shared:
                    self._shared[history] = new_variable(size, 2, size_origin(path, dim))
                shape[dim] = self._shared[history]
            elif is_argument and size > 1:
                shape[dim] = new_variable(size, 2, size_origin(path, dim))
        general = spec._replace(shape=tuple(shape), strides=self._strides(path, spec, shape, new_variable))
        return general if sizes.is_symbolic(general) else None

    def _strides(
        self, path: Path, spec: TensorSpec, shape: list[int], new_variable: NewVariable
    ) -> tuple[int, ...]:
        """A stride follows from the dimension inside it, as in a dense tensor, or is fixed, or varies."""
        order = _inner_to_outer(spec)
        strides, steps = list(spec.strides), [1]
        for dim in order:
            stride = spec.strides[dim]
            had_gaps = dim != order[0] and self.earlier.differs(_is_dense_key(path, order, dim), True)
            if stride == sizes.hint(steps[-1]) and not had_gaps:
                strides[dim] = steps[-1]
            elif self.earlier.differs(_stride_key(path, order, dim), stride):
                strides[dim] = new_variable(stride, 1, stride_origin(path, dim))
            # The comparison is for its condition: rows that do not overlap now never do.
            _ = strides[dim] >= steps[-1]
            steps.append(strides[dim] * shape[dim])
        for dim, size in enumerate(spec.shape):
            if size == 1:
                strides[dim] = next(
                    (step for step in steps if sizes.hint(step) == strides[dim]), strides[dim]
                )
        return tuple(strides)
