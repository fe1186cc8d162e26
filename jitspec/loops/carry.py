"""What a step may do to the containers of its carry: reorder a dict's keys, or change one in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..core import trees
from ..core.trees import Structure

Location = tuple[Any, ...]  # the keys and positions that lead from the root to a container


def reordered(structure: Structure, leaves: list[Any], model: Structure) -> tuple[Structure, list[Any]]:
    """The same tree, with each dict's keys in the order that `model` has them in."""
    if structure == model:
        return structure, leaves
    return _reordered(structure, iter(leaves), model)


def _reordered(structure: Structure, leaves: Iterator[Any], model: Structure) -> tuple[Structure, list[Any]]:
    if type(structure) is not tuple:
        return structure, [] if structure is None else [next(leaves)]
    cls, keys, context, _ = structure
    models = trees.children_by_key(model)
    parts = {
        key: _reordered(child, leaves, models.get(key))
        for key, child in trees.children_by_key(structure).items()
    }
    if keys is not None and set(parts) == set(models):
        keys = tuple(models)
        parts = {key: parts[key] for key in keys}
    children = tuple([child for child, _ in parts.values()])
    return (cls, keys, context, children), [leaf for _, found in parts.values() for leaf in found]


def mutable_containers(tree: Any, structure: Structure, location: Location = ()) -> dict[Location, Any]:
    if type(structure) is not tuple:
        return {}
    cls, keys, _, branches = structure
    if cls is tuple:
        found, children = {}, tree
    else:
        kind = trees.container_kind(cls)
        found = {location: tree} if kind.is_mutable else {}
        _, _, children = kind.split(tree)
    for key, child, branch in zip(trees.child_keys(keys, branches), children, branches, strict=True):
        if type(branch) is tuple:
            found.update(mutable_containers(child, branch, (*location, key)))
    return found


def unflatten_into(
    containers: dict[Location, Any], structure: Structure, leaves: Iterator[Any], location: Location = ()
) -> Any:
    """`trees.unflatten` that fills these containers in place instead of making new ones."""
    if type(structure) is not tuple:
        return trees.unflatten(structure, leaves)
    cls, keys, context, _ = structure
    children = [
        unflatten_into(containers, branch, leaves, (*location, key))
        for key, branch in trees.children_by_key(structure).items()
    ]
    kind = trees.container_kind(cls)
    built = kind.build(cls, keys, context, children)
    if location not in containers:
        return built
    kind.assign(containers[location], built)
    return containers[location]
