"""NumPy arrays from outside whose shapes differ between calls.

Their guards leave the sizes open. NumPy takes any shape, and a tensor that is made of one defines variables.
If the call turns out to need a shape, the exact guards come back, since checks tell only 8 entries apart.
"""

from __future__ import annotations

import numpy as np

from ...core import object_guards, sizes
from ...core.guards import Guard
from ...core.ir import Node
from ...core.paths import Path
from ..sizes.table import SizeTable
from ..sizes.variation import size_origin
from .guard_log import GuardLog


class VaryingArrays:
    def __init__(self, table: SizeTable, log: GuardLog) -> None:
        self._table, self._log = table, log
        self._exact: dict[int, Guard] = {}  # by the id of an array, the guard that has been left out
        self._origins: dict[int, str] = {}  # by a size that has changed, where it was found
        self._steady: set[int] = set()  # the other sizes of those arrays
        self._variables: list[int] = []  # those that most likely stand for a size that has changed
        self._is_pinned = False
        self.has_shapes_from_values = False  # as that of `a[a > 0]`

    def __bool__(self) -> bool:
        return bool(self._exact)

    def __contains__(self, array: object) -> bool:
        return id(array) in self._exact

    def general_guard(self, array: np.ndarray, exact: Guard) -> Guard | None:
        """What to guard in the place of `exact`, if the shape varies."""
        path: Path = exact.path
        changed = self._table.variation.changed_dims(path, array.shape)
        if changed is None or self._is_pinned:
            return None
        self._exact[id(array)] = exact
        for dim, size in enumerate(array.shape):
            if dim in changed:
                self._origins.setdefault(size, size_origin(path, dim))
            elif changed:
                self._steady.add(size)
        return Guard(path, object_guards.GENERAL_ARRAY, exact.expected)

    def note_tensors(self, node: Node) -> None:
        """The node made tensors of such an array. Matching sizes by value can cost hits, but no more."""
        shapes = [self._table.spec(value).shape for value in node.outputs if value.spec]
        for variable in sizes.variables_in(shapes):
            if variable.hint in self._origins:
                variable.origin = self._origins[variable.hint]
                self._variables.append(variable.size)
            elif variable.hint in self._steady and not self.has_shapes_from_values:
                self._table.pin(variable.size)  # kernels gain from knowing the number of features

    def pin(self) -> None:
        """The call depends on a shape."""
        self._is_pinned |= bool(self._exact)
        for guard in self._exact.values():
            self._log.add(guard)
        self._exact.clear()

    def settle(self) -> None:
        """Once the call has ended. A size that a tensor's use has pinned is better guarded than checked."""
        with self._table.conditions as conditions:
            if not all(sizes.is_symbolic(conditions.resolve(size)) for size in self._variables):
                self.pin()
        if self._is_pinned:
            self._table.pin(self._variables)
