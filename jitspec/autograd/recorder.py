"""Records the operators that torch's autograd runs on stand-in tensors."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..core import ops, sizes
from ..core.guards import Place
from ..core.ir import Mode, Node, Value, need
from ..core.tensor_spec import extent
from ..host import torch_private
from ..trace.graph.operators import Operators
from ..trace.graph.padding import makes_nested

MAX_NODES = 30_000
NO_GRAD = Mode(grad=False, inference=False)

# A node keeps its saved-tensor hooks from C++, where the collector could not break a cycle through them.
# So the one hook is a plain function that asks here what to do.
_hook: contextvars.ContextVar[Callable[[Any], Any]] = contextvars.ContextVar("jitspec_saved_tensor_hook")


def saved_tensor_hook(item: Any) -> Any:
    return _hook.get()(item)


def with_hook(hook: Callable[[Any], Any], function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` while `hook` packs or unpacks the saved tensors of tapes."""
    context = contextvars.copy_context()
    context.run(_hook.set, hook)
    return context.run(function, *args)


class Recorder(Operators):
    """Only the structure matters here, so it leaves out what it need not compute, and never draws."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self.place: Place | None = None
        self.answers: dict[Any, Any] = {}  # by operator, what to return instead of running it
        self.known: Node | None = None  # the node of a forward graph that is being run again
        super().__init__(lambda: self.place, self.errors.append)

    @contextlib.contextmanager
    def installed(self, grad: bool) -> Iterator[None]:
        with torch_private.outside_transforms(), torch.set_grad_enabled(grad):
            try:
                self.install()
                yield
            finally:
                self.uninstall()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.recording = False
        try:
            yield
        finally:
            self.recording = True

    def zeros(self, value: Value) -> torch.Tensor:
        spec = sizes.hints(value.tensor)
        with self.paused():
            flat = torch.zeros(extent(spec.shape, spec.strides), dtype=spec.dtype, device="cpu")
        return torch_private.reinterpret(flat, spec.shape, spec.strides, 0)

    def stand_in(self, value: Value) -> Any:
        """A tensor of zeros that is recorded as `value`. A Python object stays a value."""
        if value.spec is None:
            return value
        tensor = self.zeros(value)
        self.bind(tensor, value)
        return tensor

    def data_of(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        """`tensor.data`, which is recorded as `value`."""
        with self.paused():  # the dispatcher would take it for `detach`
            data = tensor.data
        self.bind(data, value)
        return data

    def check(self) -> None:
        """Raises if what has been recorded so far cannot be used."""
        if self.errors:
            raise self.errors[0]
        need(not self.verbatim, "it has sparse tensors, or reshapes tensors in place")

    def take(self) -> list[Node]:
        self.check()
        need(not makes_nested(self.nodes), "it has nested tensors")
        need(len(self.nodes) <= MAX_NODES, "it is large")
        return self.nodes

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in self.answers:
            return self.answers.pop(op)
        known = torch_private.signature(op)
        if "nondeterministic_seeded" in known.tags:
            need("generator" in known.parameters, f"{op} has no way to take another generator")
            kwargs = {**kwargs, "generator": torch.Generator()}
        if ops.of(op).takes_pivots:
            args = (args[0], torch.ones_like(args[1]), *args[2:])
        return super()._run(op, args, kwargs)
