"""Sorts the tangents of a backward pass by their layouts, since each combination has its own program."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from ..core import sizes
from ..core.tensor_spec import TensorSpec, significant_strides

MAX_LAYOUTS = 8  # of tangents, for one plan. Later ones are made contiguous, so that compiling ends.

Tangents = Sequence[torch.Tensor | None]
Specs = Sequence[TensorSpec | None]
Key = tuple[Any, ...]  # equal for tangents that one program serves


class Layouts:
    """For fixed sizes, a layout is the strides that matter."""

    def specs(self, tangents: Tangents) -> Specs:
        return [
            None if t is None else TensorSpec(torch.Tensor, tuple(t.shape), t.stride(), t.dtype, t.device)
            for t in tangents
        ]

    def key(self, specs: Specs) -> Key:
        return tuple([spec and tuple(significant_strides(spec.shape, spec.strides)) for spec in specs])

    def sort(self, tangents: Tangents) -> tuple[Tangents, Key]:
        return tangents, self.key(self.specs(tangents))

    def limit(self, tangents: Tangents, known: Collection[Key]) -> tuple[Tangents, Key]:
        """The tangents, in a layout that may have a program, and its key."""
        tangents, key = self.sort(tangents)
        if len(known) >= MAX_LAYOUTS and key not in known:
            return self.sort([None if tangent is None else tangent.contiguous() for tangent in tangents])
        return tangents, key


class GeneralLayouts(Layouts):
    """For sizes that vary, a layout is an order of dimensions. A tangent with gaps is copied first."""

    def __init__(self, expected: list[TensorSpec]) -> None:
        self._expected = expected

    def specs(self, tangents: Tangents) -> Specs:
        return [
            None if t is None else _in_order(spec, _order(t.shape, t.stride()))
            for t, spec in zip(tangents, self._expected, strict=True)
        ]

    def key(self, specs: Specs) -> Key:
        return tuple([spec and _order(*sizes.hints((spec.shape, spec.strides))) for spec in specs])

    def sort(self, tangents: Tangents) -> tuple[Tangents, Key]:
        dense, orders = [], []
        for tangent in tangents:
            order = None
            if tangent is not None and (order := _order(tangent.shape, tangent.stride())) is None:
                tangent = tangent.clone()
                order = _order(tangent.shape, tangent.stride())
            dense.append(tangent)
            orders.append(order)
        return dense, tuple(orders)


def without_gaps(made: TensorSpec, contiguous: TensorSpec) -> TensorSpec:
    """The likeliest spec, after `GeneralLayouts.sort`, of a tangent that is made with this one."""
    return _in_order(contiguous, _order(*sizes.hints((made.shape, made.strides))))


def _order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The dimensions that address memory, innermost first. None if the elements have gaps, or overlap."""
    dims = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    dims.sort(key=strides.__getitem__)
    step = 1
    for dim in dims:
        if strides[dim] != step:
            return None
        step *= shape[dim]
    return tuple(dims)


def _in_order(spec: TensorSpec, order: tuple[int, ...] | None) -> TensorSpec:
    """Lay out a contiguous spec in this order, if there is one. Its other dimensions are expanded."""
    strides = list(spec.strides)
    if order is not None:
        strides = [0 if sizes.hint(n) > 1 else stride for n, stride in zip(spec.shape, strides, strict=True)]
        step = 1
        for dim in order:
            strides[dim], step = step, step * spec.shape[dim]
    return spec._replace(strides=tuple(strides))
