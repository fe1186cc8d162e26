"""What `scan` requires of its arguments and of each step's results."""

from __future__ import annotations

from typing import Any

import torch

from ..core.tensor_spec import dtype_name
from ..core.trees import Structure, labelled_children, leaf_paths


def _show_leaf(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"{dtype_name(leaf.dtype)}{list(leaf.shape)}"
    return f"a {type(leaf).__name__}"


def all_tensors(name: str, structure: Structure, leaves: list[Any]) -> None:
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            raise ValueError(
                f"{leaf_paths(structure, name)[position]} must be a tensor or None, but is {_show_leaf(leaf)}"
            )


def count_steps(sequences: list[Any], structure: Structure, length: int | None) -> int:
    if length is not None and (type(length) is not int or length < 0):
        raise ValueError(f"length must be a whole number that is not negative, but is {length!r}")
    all_tensors("xs", structure, sequences)
    count = length
    for position, sequence in enumerate(sequences):
        shape = sequence.shape
        if not shape:
            raise ValueError(f"{leaf_paths(structure, 'xs')[position]} has no leading dimension")
        if count is None:
            count = shape[0]
        elif count != shape[0]:
            names = leaf_paths(structure, "xs")
            source = "length is" if length is not None else f"{names[0]} has"
            raise ValueError(f"{names[position]} has leading size {shape[0]}, but {source} {count}")
    if count is None:
        raise ValueError("scan needs xs or length to know how many steps to take")
    return count


def same_kind(name: str, structure: Structure, leaves: list[Any], model: Structure, old: list[Any]) -> None:
    if structure != model:
        raise ValueError(f"a step changed the structure of the {name}: {_difference(model, structure, name)}")
    for position, (after, before) in enumerate(zip(leaves, old, strict=True)):
        if isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor):
            is_alike = after.shape == before.shape and after.dtype is before.dtype
        else:
            is_alike = type(after) is type(before)
        if not is_alike:
            path = leaf_paths(structure, name)[position]
            raise ValueError(
                f"a step changed the {name}: {path} is {_show_leaf(after)}, was {_show_leaf(before)}"
            )


def _show(structure: Structure) -> str:
    if type(structure) is not tuple:
        return "None" if structure is None else "a leaf"
    cls, keys, _, children = structure
    if keys is None:
        return f"a {cls.__name__} of length {len(children)}"
    return f"a {cls.__name__} with keys {list(keys)}"


def _difference(before: Structure, after: Structure, path: str) -> str:
    """Where two unequal structures first differ."""
    if type(before) is tuple and type(after) is tuple and _show(before) == _show(after):
        (_, _, old_context, _), (_, _, context, children) = before, after
        if context != old_context:
            return f"{path} is {_show(after)} made with {context!r}, was made with {old_context!r}"
        for (old, inner), new in zip(labelled_children(before, path), children, strict=True):
            if old != new:
                return _difference(old, new, inner)
    return f"{path} is {_show(after)}, was {_show(before)}"
