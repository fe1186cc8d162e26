"""Whether a general entry serves all the calls that another entry does."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core import ir, object_guards, sizes
from ..core.guards import EQUALS
from ..core.ir import Graph
from ..core.paths import Path
from ..core.sizes import Variable
from ..core.tensor_spec import coarse_shape
from ..host import building
from .entry import Entry


class _Layout(NamedTuple):
    """Stands for a tensor in a check of its sizes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def stride(self, dim: int) -> int:
        return self.strides[dim]


def covered_values(general: Entry, other: Entry) -> dict[Variable, int] | None:
    """What the variables of `general` are in the calls of `other`, or None unless it serves them all."""
    if other is general or other.general_key != general.general_key:
        return None
    values = building.attempt("comparing entries", lambda: _covered_values(general, other))
    return None if isinstance(values, building.Failure) else values


def _covered_values(general: Entry, other: Entry) -> dict[Variable, int] | None:
    paths = general.assumptions.sized
    if other.recorded is None or general.recorded is None or not paths:
        return None
    if _outcomes(other.recorded.graph) != _outcomes(general.recorded.graph):
        return None
    sized, theirs = set(paths.values()), set(other.assumptions.guards)
    if not all(guard in theirs or guard.path in sized for guard in general.assumptions.guards):
        return None
    numbers = _numbers(other, sized)
    if not all(_is_alike(value, numbers.get(path)) for value, path in paths.items()):
        return None
    objects = {
        v: _Layout(numbers[p].shape, numbers[p].strides) if v.spec else numbers[p] for v, p in paths.items()
    }
    values: dict[Variable, int] = {}
    with sizes.Conditions(other.assumptions.conditions) as conditions:
        failure = general.checker.size_check.failure(objects, values)
    return None if failure is not None or conditions.added else values


def _numbers(entry: Entry, paths: set[Path]) -> dict[Path, Any]:
    """The spec or the int that an entry assumes at each of these paths."""
    tests = (object_guards.TENSOR, EQUALS)
    exact = {g.path: g.expected for g in entry.assumptions.guards if g.test in tests and g.path in paths}
    return exact | {path: value.spec or value.integer for value, path in entry.assumptions.sized.items()}


def _is_alike(value: ir.Value, assumed: Any) -> bool:
    if value.spec is None:
        return type(assumed) in (int, sizes.Size)
    key = object_guards.GENERAL_TENSOR.key
    return type(assumed) is type(value.spec) and key(assumed) == key(value.spec)


def _outcomes(graph: Graph) -> list[Any]:
    """The branches that it takes on the values in tensors, and which sizes from data are 0 or 1."""
    branches = [node.args[1] for node in graph.nodes if node.op is ir.expect and type(node.args[1]) is bool]
    results = [value.spec for node in graph.nodes if node.unsure for value in node.outputs if value.spec]
    return [branches, [coarse_shape(sizes.hints(spec.shape)) for spec in results]]
