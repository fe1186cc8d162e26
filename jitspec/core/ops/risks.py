"""What can go wrong when a recorded operator gets other values with the same specs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...host.torch_private import Signature
from ..tensor_spec import TensorSpec


class Risks(NamedTuple):
    may_fail: bool
    shapes_vary: bool


NONE = Risks(may_fail=False, shapes_vary=False)
MAY_FAIL = Risks(may_fail=True, shapes_vary=False)
ALL = Risks(may_fail=True, shapes_vary=True)
Specs = Sequence[TensorSpec]  # of the tensors among the operands
Rule = Callable[[Signature, Specs], Risks]


def _is_integer(spec: TensorSpec) -> bool:
    return not (spec.dtype.is_floating_point or spec.dtype.is_complex)


def from_tags(op: Signature, specs: Specs) -> Risks:
    """Assume the worst that the tags allow. An integer tensor may hold indices or sizes."""
    if "dynamic_output_shape" in op.tags:
        return ALL
    if not specs or op.is_view or op.tags & {"pointwise", "reduction"}:
        return NONE
    has_integers = any(map(_is_integer, specs))
    if "core" in op.tags:
        return MAY_FAIL if has_integers else NONE
    return ALL if has_integers and not op.written else MAY_FAIL


def never(op: Signature, specs: Specs) -> Risks:
    return NONE


def declines(op: Signature, specs: Specs) -> Risks:
    """Torch cannot fail, but its kernel gives up on some values, and the hit then starts again."""
    return MAY_FAIL


def fixed_shapes(op: Signature, specs: Specs) -> Risks:
    """Its integers are indices, which have no say in the shapes of its results."""
    return from_tags(op, specs)._replace(shapes_vary=False)


def division(op: Signature, specs: Specs) -> Risks:
    """Integers raise on a divisor of zero, or on a negative exponent."""
    return MAY_FAIL if all(map(_is_integer, specs)) else NONE


def index(op: Signature, specs: Specs) -> Risks:
    """Only a mask makes the shape depend on values."""
    if "dynamic_output_shape" not in op.tags:
        return from_tags(op, specs)
    indices = specs[1:]
    return ALL if any(spec.dtype in (torch.bool, torch.uint8) for spec in indices) else MAY_FAIL


def masked_fill(op: Signature, specs: Specs) -> Risks:
    """A value of another dtype may not fit."""
    match specs:
        case [target, _, value] if value.dtype is not target.dtype:
            return MAY_FAIL
    return NONE


def distribution(op: Signature, specs: Specs) -> Risks:
    """It checks only its parameters, so it cannot fail if they are numbers and it fills a tensor."""
    return NONE if op.written and len(specs) == 1 else from_tags(op, specs)
