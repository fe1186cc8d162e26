"""What an entry calls to repeat a call's output."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

__unwatched__ = True  # the tracer has rules for the calls of these

CallSite = tuple[str, int, str]  # a file, a line and the name of a function


def write(file: Any, text: str) -> None:
    file.write(text)


def flush(file: Any) -> None:
    file.flush()


def log(logger: logging.Logger, level: int, message: Any, args: Any, extra: Any, site: CallSite) -> None:
    """What a logger does with a message whose level is enabled."""
    file, line, function = site
    logger.handle(
        logger.makeRecord(logger.name, level, file, line, message, args, None, function, extra, None)
    )


def call_on(obj: Any, method: Callable[..., Any], args: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    return method(obj, *args, **dict(keywords))


def start_steps(bar: Any) -> Any:
    return iter(bar)


def take_step(steps: Any) -> None:
    next(steps, None)


def close(obj: Any) -> None:
    obj.close()


def history_name(tensor: torch.Tensor) -> str | None:
    """What the tensor's `repr` gives as its `grad_fn`."""
    node = tensor.grad_fn
    if node is None:
        return None
    name = type(node).__name__
    return node.name().rpartition("::")[2] if name == "CppFunction" else name


def look_alike(values: torch.Tensor, cls: type, requires_grad: bool, history: str | None) -> torch.Tensor:
    """A tensor that prints as the one whose values were copied. A hit has no such autograd nodes as eager."""
    with torch.inference_mode(False), torch.enable_grad():
        tensor = values.clone() if values.is_inference() else values.detach()
        if cls is torch.nn.Parameter:
            return torch.nn.Parameter(tensor, requires_grad)
        tensor.requires_grad_(requires_grad)
        return tensor if history is None else _named_function(history).apply(tensor)


@functools.lru_cache(maxsize=256)
def _named_function(name: str) -> Any:
    """An identity function whose nodes have this name."""

    class Named(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach()

    with torch.enable_grad():
        type(Named.apply(torch.zeros((), device="cpu", requires_grad=True)).grad_fn).__name__ = name
    return Named
