"""Runs a scan on the back end that its caller chose."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import backends
from ..backends import replay
from ..backends.loop import CompiledLoop
from ..core.constants import Permanent
from ..core.ir import Graph, Scan
from ..host import building
from ..host.lock import lock

WARMUP_CALLS = 2  # as for an entry, the third call is compiled
WARMUP_STEPS = 4000  # replaying this many takes about as long as a compile

NeedsGrad = tuple[bool, ...]  # for each of the body's inputs, or empty if none needs a gradient


class ScanRunner(Permanent):
    """A scan as a callable. It replays until it has had a few calls, or until its entry is compiled."""

    __name__ = "scan"

    def __init__(self, scan: Scan, backend_name: str) -> None:
        self.scan, self._backend_name = scan, backend_name
        self._bound = dataclasses.replace(scan, body=with_loops(scan.body, backend_name))
        self.replay = replay.compile_loop(self._bound)
        self.not_compiled: dict[str, str] = {}  # why it replays, by what was to be compiled
        self._compiled: dict[NeedsGrad, Any] = {}
        self._calls = 0
        self._backoff = building.Backoff()

    @staticmethod
    def of(scan: Scan, backend_name: str) -> ScanRunner:
        """All entries whose graphs hold this scan share its code, whatever their lengths."""
        if backend_name not in scan.loops:
            scan.loops[backend_name] = ScanRunner(scan, backend_name)
        return scan.loops[backend_name]

    def __call__(self, length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        needs_grad: NeedsGrad = ()
        if torch.is_grad_enabled():
            needs_grad = tuple([getattr(arg, "requires_grad", False) for arg in args])
            needs_grad = needs_grad if True in needs_grad else ()
        loop = self._compiled.get(needs_grad) or self._while_warming(needs_grad, length)
        return loop(length, *args)

    def _while_warming(self, needs_grad: NeedsGrad, length: int) -> Callable[..., Any]:
        self._calls += 1
        is_due = self._calls > WARMUP_CALLS or length >= WARMUP_STEPS
        if not is_due or self._calls < self._backoff.until:
            return self.replay
        if needs_grad not in self._compiled:
            self._backoff.begin(self._calls)
        return self.compiled(needs_grad) or self.replay

    def compiled(self, needs_grad: NeedsGrad) -> Any:
        """A `CompiledLoop`, or with gradients a `DifferentiableLoop`. None if it has to replay."""
        with lock:
            if needs_grad not in self._compiled:
                what = "loop with its backward pass" if needs_grad else "loop"
                loop = building.attempt(f"compiling a scan's {what}", lambda: self._compile(needs_grad))
                if isinstance(loop, building.Failure):
                    self.not_compiled[what], loop = loop.reason, None
                self._compiled[needs_grad], self._backoff = loop, building.Backoff()
            return self._compiled[needs_grad]

    def _compile(self, needs_grad: NeedsGrad) -> Any:
        backend = backends.choose(self._backend_name)
        if backend is None:
            return None
        if not needs_grad:
            return CompiledLoop(self._bound, backend)
        from ..autograd.scan import DifferentiableLoop  # on first use, to keep `import jitspec` quick

        return DifferentiableLoop(self._bound, needs_grad, backend, self.replay)


def with_loops(graph: Graph, backend_name: str) -> Graph:
    """The graph with each scan as a call that runs it."""
    nodes = [
        dataclasses.replace(node, op=ScanRunner.of(node.op, backend_name)) if type(node.op) is Scan else node
        for node in graph.nodes
    ]
    return dataclasses.replace(graph, nodes=nodes)
