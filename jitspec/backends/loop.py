"""A scan as compiled code, unseen by autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..core import general, ir, sizes
from ..core.ir import Scan
from ..core.tensor_spec import TensorSpec
from ..host import torch_private
from ..runtime.undo import draws
from . import Backend, replay

MAX_LAYOUTS = 256  # remembered for each loop. It covers the batch sizes that one job is likely to have.


class _Stacks:
    """Allocates the stacked outputs. The rows of a general body take their sizes from the arguments."""

    def __init__(self, scan: Scan) -> None:
        with sizes.Conditions(scan.body.conditions):
            self._specs = specs = scan.stack_specs(1)
        self._fields = fields = general.scan_fields(scan)

        @functools.lru_cache(maxsize=MAX_LAYOUTS)
        def specs_at(*numbers: int) -> list[TensorSpec]:
            values = {variable: n for (variable, _, _), n in zip(fields, numbers, strict=True)}
            return sizes.map_sizes(specs, lambda size: sizes.evaluate(size, values))

        self._specs_at = specs_at

    def allocate(self, length: int, args: tuple[Any, ...]) -> list[torch.Tensor]:
        specs = self._specs
        if self._fields:
            specs = self._specs_at(*[field.read(args[position]) for _, position, field in self._fields])
        return [torch_private.empty_strided((length, *s.shape[1:]), s.strides, s.dtype) for s in specs]


class CompiledLoop:
    """One compiled loop. If torch must do part of the step, then one compiled call for each step."""

    __name__ = "scan"

    def __init__(self, scan: Scan, backend: Backend) -> None:
        self.scan, self._generators = scan, scan.draws
        self._stacks = _Stacks(scan)
        try:
            self.program, self.is_loop = backend.compile_loop(scan), True
        except ir.Unsupported:
            self.program, self.is_loop = backend.compile_graph(scan.body), False

    @functools.cached_property
    def _replay(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        return replay.compile_loop(self.scan)

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        scan = self.scan
        stacks = self._stacks.allocate(length, args)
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
