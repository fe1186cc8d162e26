"""What `scan` requires of its arguments and of each step's results."""

from __future__ import annotations

from typing import Any

import torch

from ..core.tensor_spec import dtype_name
from .trees import Structure, difference, paths


def _kind(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"{dtype_name(leaf.dtype)}{list(leaf.shape)}"
    return f"a {type(leaf).__name__}"


def all_tensors(name: str, structure: Structure, leaves: list[Any]) -> None:
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            raise ValueError(
                f"{paths(structure, name)[position]} must be a tensor or None, but is {_kind(leaf)}"
            )


def count_steps(sequences: list[Any], structure: Structure, length: int | None) -> int:
    if length is not None and (type(length) is not int or length < 0):
        raise ValueError(f"length must be a whole number that is not negative, but is {length!r}")
    all_tensors("xs", structure, sequences)
    count = length
    for position, sequence in enumerate(sequences):
        if not sequence.dim():
            raise ValueError(f"{paths(structure, 'xs')[position]} has no leading dimension")
        if count is None:
            count = sequence.shape[0]
        elif count != sequence.shape[0]:
            names = paths(structure, "xs")
            source = "length is" if length is not None else f"{names[0]} has"
            raise ValueError(f"{names[position]} has leading size {sequence.shape[0]}, but {source} {count}")
    if count is None:
        raise ValueError("scan needs xs or length to know how many steps to take")
    return count


def same_kind(name: str, structure: Structure, leaves: list[Any], model: Structure, old: list[Any]) -> None:
    if structure != model:
        raise ValueError(f"a step changed the structure of the {name}: {difference(model, structure, name)}")
    for position, (after, before) in enumerate(zip(leaves, old, strict=True)):
        if isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor):
            is_alike = after.shape == before.shape and after.dtype is before.dtype
        else:
            is_alike = type(after) is type(before)
        if not is_alike:
            path = paths(structure, name)[position]
            raise ValueError(f"a step changed the {name}: {path} is {_kind(after)}, was {_kind(before)}")
