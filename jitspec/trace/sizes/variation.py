"""What differs between the calls of a target, and so becomes an input or a variable of its next recording."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...core import object_guards, paths, sizes
from ...core.guards import EQUALS
from ...core.ir import Assumptions
from ...core.paths import Path
from ...core.tensor_spec import TensorSpec

MAX_VARYING_INT = 1 << 62  # native code computes with 64 bits, so a larger int stays a constant

_ITEM_GETTERS = (dict.get, list.__getitem__, tuple.__getitem__, paths.read_field)

NewVariable = Callable[[int, "int | None", str], int]  # takes the hint, the least value and the origin


@dataclasses.dataclass
class Variation:
    floats: frozenset[Path] = frozenset()  # these are inputs, whatever their values
    # The specs and ints that earlier recordings found. One that differs now becomes a variable.
    earlier: dict[Path, list[Any]] = dataclasses.field(default_factory=dict)
    arguments: bool = False  # every size of an argument is a variable
    data: bool = False  # so is every size that comes from the values in tensors

    def add_earlier(self, recordings: Iterable[Assumptions]) -> None:
        for assumptions in recordings:
            found = {path: value.spec or value.integer for value, path in assumptions.sized.items()}
            for guard in assumptions.guards:
                if guard.test is object_guards.TENSOR or (
                    guard.test is EQUALS and type(guard.expected) is int
                ):
                    found[guard.path] = guard.expected
            for path, seen in found.items():
                self.earlier.setdefault(path, []).append(seen)

    def is_varying_int(self, path: Path, number: int) -> bool:
        earlier = self.earlier.get(path)
        if not earlier or path.getter not in _ITEM_GETTERS or abs(number) >= MAX_VARYING_INT:
            return False
        return any(type(seen) is not TensorSpec and not sizes.same(seen, number) for seen in earlier)

    def general_spec(self, path: Path, spec: TensorSpec, new_variable: NewVariable) -> TensorSpec | None:
        """The spec with a variable for each size and stride that varies, or None if none does.

        A weight's shape changes only from one model to another, and kernels gain much from knowing it.
        """
        if spec.type is torch.nn.Parameter or 0 in spec.shape:
            return None
        rank = len(spec.shape)
        earlier = [s for s in self.earlier.get(path, ()) if type(s) is TensorSpec and len(s.shape) == rank]
        is_argument = self.arguments and path.lineage()[0] in (paths.ARGS, paths.KWARGS)
        if not is_argument and all(
            sizes.same((s.shape, s.strides), (spec.shape, spec.strides)) for s in earlier
        ):
            return None
        shape = list(spec.shape)
        for dim, size in enumerate(spec.shape):
            if size > 1 and (is_argument or any(not sizes.same(s.shape[dim], size) for s in earlier)):
                shape[dim] = new_variable(size, 2, f"{path}.shape[{dim}]")
        strides = _strides(path, spec, shape, earlier, new_variable)
        general = spec._replace(shape=tuple(shape), strides=tuple(strides))
        return general if sizes.is_symbolic(general) else None


def _inner_to_outer(spec: TensorSpec) -> list[int]:
    """The dimensions whose strides address something."""
    shape, strides = sizes.hints((spec.shape, spec.strides))
    return sorted((d for d in range(len(shape)) if shape[d] > 1 and strides[d]), key=strides.__getitem__)


def _strides(
    path: Path, spec: TensorSpec, shape: list[int], earlier: list[TensorSpec], new_variable: NewVariable
) -> list[int]:
    """A stride follows from the dimension inside it, as in a dense tensor, or stays the same, or varies."""
    order = _inner_to_outer(spec)
    alike = [other for other in earlier if _inner_to_outer(other) == order]
    strides, steps = list(spec.strides), [1]
    for position, dim in enumerate(order):
        stride = spec.strides[dim]
        inner = order[position - 1] if position else None
        if stride == sizes.hint(steps[-1]) and (inner is None or all(_follows(s, dim, inner) for s in alike)):
            strides[dim] = steps[-1]
        elif any(not sizes.same(other.strides[dim], stride) for other in alike):
            strides[dim] = new_variable(stride, 1, f"{path}.stride({dim})")
        # The comparison is for its condition: rows that do not overlap now never do.
        _ = strides[dim] >= steps[-1]
        steps.append(strides[dim] * shape[dim])
    for dim, size in enumerate(spec.shape):
        if size == 1:
            strides[dim] = next((step for step in steps if sizes.hint(step) == strides[dim]), strides[dim])
    return strides


def _follows(spec: TensorSpec, dim: int, inner: int) -> bool:
    return sizes.same(spec.strides[dim], spec.strides[inner] * spec.shape[inner])
