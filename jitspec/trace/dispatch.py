"""The dispatch mode through which a recording sees each operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _cpython, _torch
from .refusal import raised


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


class Interceptor(_torch.DispatchMode):
    """Runs each operator, unseen by the trace hook, and then has it recorded."""

    def __init__(self, refuse: Callable[[BaseException], None]) -> None:
        super().__init__()
        self.recording = True
        self._refuse = refuse
        self._suspend, self._resume = _cpython.tracing_switches()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.recording or op.namespace == "profiler":  # a range's name changes no result
            return op(*args, **kwargs)
        self._suspend()
        try:
            if _torch.signature(op).is_composite and all(map(is_dense, tensors_in(args))):
                return _torch.run_parts(self, op, args, kwargs)
            result = self._run(op, args, kwargs)
            try:
                self._record(op, args, kwargs, result)
            except Exception as error:
                self._refuse(error)
            return result
        except BaseException as error:
            self._refuse(raised(str(op), type(error)))
            raise
        finally:
            self._resume()

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _torch.direct(op)(*args, **kwargs)

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError
