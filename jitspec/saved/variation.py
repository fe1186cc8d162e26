"""Tells a recording what varies, where a general entry has settled that already.

`jit` has to learn it from several calls. A loaded program and a rehearsal know it on their first.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from ..core import sizes
from ..core.guards import Guard
from ..core.ir import Graph, Value
from ..core.object_guards import ARRAY, GENERAL_ARRAY
from ..core.paths import Path
from ..core.tensor_spec import TensorSpec
from ..trace import Earlier, Variation
from ..trace.sizes.variation import may_vary


def dense_dims(spec: TensorSpec) -> dict[int, int | None]:
    """The dimensions whose strides follow from the one inside, with that dimension. Innermost first."""
    example = sizes.hints(spec)
    addressing = [dim for dim, stride in enumerate(example.strides) if stride and example.shape[dim] > 1]
    dense: dict[int, int | None] = {}
    inner, step = None, 1
    for dim in sorted(addressing, key=example.strides.__getitem__):
        if sizes.same(spec.strides[dim], step):
            dense[dim] = inner
        inner, step = dim, spec.strides[dim] * spec.shape[dim]
    return dense


def general_arrays(guards: Iterable[Guard]) -> set[Path]:
    """The paths of the NumPy arrays that may have any shape."""
    tests = {guard.path: guard.test for guard in guards if guard.test in (ARRAY, GENERAL_ARRAY)}
    return {path for path, test in tests.items() if test is GENERAL_ARRAY}  # an exact guard comes later


def has_sizes_from_data(graph: Graph) -> bool:
    numbers = [(value.spec, value.integer) for node in graph.nodes for value in node.outputs]
    return any(variable.from_data for variable in sizes.variables_in(numbers))


class _Always(Earlier):
    """A recording asks what varies only if there have been earlier ones."""

    def __bool__(self) -> bool:
        return True


@dataclasses.dataclass
class Declared(Variation):
    """`value_at` gives the entry's input that stands for the object at a path, if it has variables."""

    earlier: Earlier = dataclasses.field(default_factory=_Always)
    value_at: Callable[[Path], Value | None] = lambda path: None
    is_general_array: Callable[[Path], bool] = lambda path: False
    _variables: dict[Any, int] = dataclasses.field(default_factory=dict)

    def is_varying_int(self, path: Path, number: int) -> bool:
        value = self.value_at(path) if may_vary(path, number) else None
        return value is not None and sizes.is_symbolic(value.integer)

    def is_varying_size(self, path: Path, spec: TensorSpec, dim: int) -> bool:
        return True  # it is asked only of those that `general_spec` has made variables

    def changed_dims(self, path: Path, shape: tuple[int, ...]) -> list[int] | None:
        return [] if self.is_general_array(path) else None

    def general_spec(self, path: Path, spec: TensorSpec, new_variable: Any) -> TensorSpec | None:
        value = self.value_at(path)
        if value is None or value.spec is None or len(value.spec.shape) != len(spec.strides):
            return None
        if 0 in spec.shape:
            return None
        declared = value.spec

        def general(size: int, number: int, least: int, origin: str) -> int:
            """One variable for all places that have the same size in the entry."""
            if not sizes.is_symbolic(size) or number < least:
                return number
            key = sizes.key(size), number, least
            if key not in self._variables:
                self._variables[key] = new_variable(number, least, origin)
            return self._variables[key]

        shape = [general(declared.shape[d], n, 2, f"{path}.shape[{d}]") for d, n in enumerate(spec.shape)]
        dense, strides = dense_dims(declared), list(spec.strides)
        wide = [dim for dim, size in enumerate(spec.shape) if size > 1]
        for dim in set(wide).difference(dense):
            strides[dim] = general(declared.strides[dim], strides[dim], 1, f"{path}.stride({dim})")
        for dim, inner in dense.items():
            step = 1 if inner is None else strides[inner] * shape[inner]
            strides[dim] = step if sizes.hint(step) == strides[dim] else strides[dim]
        steps = [1, *(strides[dim] * shape[dim] for dim in wide)]
        for dim in set(range(len(shape))).difference(wide):
            strides[dim] = next((step for step in steps if sizes.hint(step) == strides[dim]), strides[dim])
        found = spec._replace(shape=tuple(shape), strides=tuple(strides))
        return found if sizes.is_symbolic(found) else None
