"""A scan as native code, unseen by autograd."""

from __future__ import annotations

from typing import Any

import torch

from .. import _torch, ir
from ..backends import native
from ..spec import extent
from ..undo import draws
from .steps import Steps


class Forward:
    """One native loop. If torch must do part of the step, then one native call for each step."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        rows = [value.tensor for value in steps.body.outputs[steps.carried :]]
        self._rows = [(row.shape, (extent(row.shape, row.strides), *row.strides), row.dtype) for row in rows]
        try:
            self.program = native.compile_loop(steps.body, steps.carried, steps.scanned, steps.reverse)
            self.is_loop = True
        except native.Unsupported:
            self.program, self.is_loop = native.compile_graph(steps.body), False

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        steps = self.steps
        stacks = [_torch.empty_strided((length, *shape), *layout) for shape, *layout in self._rows]
        mark = draws.Mark(steps.draws) if steps.draws else None
        try:
            if self.is_loop:
                return *self.program.run((length, *args, *stacks), None), *stacks
            results = steps.run(lambda *inputs: self.program.run(inputs, None), length, args)
        except ir.Diverged:  # torch raises the right error, or copes with a tensor that kernels cannot take
            if mark is not None:
                mark.rewind()
            results = steps.replay(length, *args)
        # A backward pass reads the stacks in the layout that the step gave them.
        pairs = zip(stacks, results[steps.carried :], strict=True)
        return *results[: steps.carried], *(r if r.stride() == s.stride() else s.copy_(r) for s, r in pairs)
