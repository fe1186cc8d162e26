"""The dispatch mode through which a recording sees each operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...host import signals, torch_private, trace_hooks
from ...runtime.undo import draws
from ..refusal import Disturbance, raised

__unwatched__ = True  # torch enters the dispatch mode from watched code


def tensors_in(obj: Any) -> Iterator[torch.Tensor]:
    if isinstance(obj, torch.Tensor):
        yield obj
    elif isinstance(obj, (tuple, list)):
        for item in obj:
            yield from tensors_in(item)
    elif type(obj) is slice:
        yield from tensors_in((obj.start, obj.stop, obj.step))


def is_dense(tensor: torch.Tensor) -> bool:
    """Other kinds of tensor may have a kernel of their own for a composite operator."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _opens_into_elements(op: Any, args: tuple[Any, ...]) -> bool:
    """On the CPU a `_foreach_` operator is a loop over ordinary ones, which can be fused with the rest."""
    known = torch_private.signature(op)
    if not (known.name.startswith("_foreach_") and known.is_aten) or torch_private.any_autocast():
        return False
    if "out" in known.parameters or (
        known.name.startswith("_foreach_addc") and isinstance(args[-1], torch.Tensor)
    ):
        return False  # the latter reads its factors from the tensor without dispatching
    tensors = list(tensors_in(args))
    has_history = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return not has_history and all(tensor.is_cpu and is_dense(tensor) for tensor in tensors)


class Interceptor(torch_private.DispatchMode):
    """Runs each operator, unseen by the trace hook, and then has it recorded."""

    def __init__(self, refuse: Callable[[BaseException], None]) -> None:
        super().__init__()
        self.recording = True
        # Each is called with `(op, args, kwargs)` after an operator, even once the recording is refused.
        # The operators that it calls are not recorded.
        self.observers: list[Callable[..., None]] = []
        self._refuse = refuse
        self._thread = trace_hooks.ThreadState()
        self.is_busy = False  # with an operator
        self.is_watched = False  # a trace hook must see the code that calls each operator

    def uninstall(self) -> None:
        for _ in range(torch_private.dispatch_depth()):  # an interruption can leave it there twice
            super().uninstall()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.recording and self.is_watched and self._thread.suspended.value and not self.is_busy:
            self._refuse(Disturbance("a signal handler or a debugger used torch during the call"))
        if not self.recording:
            result = torch_private.below_mode(op)(*args, **kwargs)
            self._notify(op, args, kwargs)
            return result
        return self._thread.call_untraced(self._intercept, op, args, kwargs)

    def _intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":  # a range's name changes no result
            return torch_private.below_mode(op)(*args, **kwargs)
        was_busy, self.is_busy = self.is_busy, True
        try:
            if torch_private.signature(op).is_composite and all(map(is_dense, tensors_in(args))):
                return torch_private.run_parts(self, op, args, kwargs)
            if _opens_into_elements(op, args):
                return torch_private.run_elements(self, op, args, kwargs)
            result = self._run(op, args, kwargs)
            try:
                self._record(op, args, kwargs, result)
            except Exception as error:
                signals.pass_on(error)
                self._refuse(error)
            self._notify(op, args, kwargs)
            return result
        except BaseException as error:
            self._refuse(raised(str(op), error))
            raise
        finally:
            self.is_busy = was_busy

    def _notify(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for observer in self.observers:
            observer(op, args, kwargs)

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return draws.run(op, args, kwargs)

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError
