"""Questions about the shape of a tensor whose sizes vary. The ints that answer them are followed."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...core.tensor_spec import TensorSpec
from ...host import torch_private
from ..state import State
from ..verdict import Verdict

_SHAPE, _LENGTH = torch_private.TensorBase.shape, torch.Tensor.__len__


def shape(state: State, tensor: torch.Tensor) -> Verdict | None:
    """`tensor.shape`. None if it has no variables, or if somebody has redefined the attribute."""
    general = state.sizes.spec_of(tensor)
    if general is None or type(tensor).shape is not _SHAPE:
        return None
    state.note_class(type(tensor), "shape")
    return Verdict(lambda result: state.scalars.follow_sizes(result, general.shape), swaps=True)


def length(state: State, tensor: torch.Tensor) -> Verdict | None:
    """`len(tensor)`. Python makes a new int of what `__len__` returns, so that frame is of no use."""
    general = state.sizes.spec_of(tensor)
    if general is None or type(tensor).__len__ is not _LENGTH:
        return None
    return Verdict(lambda n: state.scalars.follow_size(n, general.shape[0]), hides_frames=True, swaps=True)


def answer(general: TensorSpec, name: str, options: list[Any]) -> Any:
    """The sizes that a Tensor method will return, or None if it is no such method or will raise."""
    if name in ("numel", "nelement", "__len__"):
        return None if options else general.shape[0] if name == "__len__" else math.prod(general.shape)
    if name not in ("size", "stride"):
        return None
    numbers = general.shape if name == "size" else general.strides
    has_free = name == "stride" and general.has_free_strides
    if options in ([], [None]):
        return None if has_free else numbers
    is_dimension = (
        len(options) == 1 and type(options[0]) is int and -len(numbers) <= options[0] < len(numbers)
    )
    if not is_dimension or (has_free and general.shape[options[0]] == 1):
        return None
    return numbers[options[0]]
