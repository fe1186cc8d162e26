"""A scan as compiled code, unseen by autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..core import ir
from ..core.ir import Scan
from ..host import torch_private
from ..runtime.undo import draws
from . import Backend, replay


class CompiledLoop:
    """One compiled loop. If torch must do part of the step, then one compiled call for each step."""

    __name__ = "scan"

    def __init__(self, scan: Scan, backend: Backend) -> None:
        self.scan, self._generators = scan, scan.draws
        self._stacks = scan.stack_specs(1)
        try:
            self.program, self.is_loop = backend.compile_loop(scan), True
        except ir.Unsupported:
            self.program, self.is_loop = backend.compile_graph(scan.body), False

    @functools.cached_property
    def _replay(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        return replay.compile_loop(self.scan)

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        scan = self.scan
        stacks = [
            torch_private.empty_strided((length, *s.shape[1:]), s.strides, s.dtype) for s in self._stacks
        ]
        mark = draws.Checkpoint(self._generators) if self._generators else None
        try:
            if self.is_loop:
                return *self.program.run((length, *args, *stacks), None), *stacks
            results = scan.run(lambda *inputs: self.program.run(inputs, None), length, *args)
        except ir.Diverged:  # torch raises the right error, or copes with a tensor that kernels cannot take
            if mark is not None:
                mark.rewind()
            results = self._replay(length, *args)
        # A backward pass reads the stacks in the layout that the step gave them.
        pairs = zip(stacks, results[scan.carried :], strict=True)
        return *results[: scan.carried], *(r if r.stride() == s.stride() else s.copy_(r) for s, r in pairs)
