"""What an entry does besides computing: building objects, writing state back, and undoing writes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _torch
from .guards import instance_dict
from .ir import Mode


def new_object(cls: type, base: Any, items: tuple[Any, ...], attributes: tuple[Any, ...]) -> Any:
    """An instance with the given content. Its constructor's work is already part of the trace."""
    obj = tuple.__new__(cls, items) if base is tuple else base.__new__(cls)
    if items and base is not tuple:
        replace_items(obj, base, items)
    if attributes:
        instance_dict(obj).update(attributes)
    return obj


def set_attributes(obj: Any, attributes: tuple[Any, ...]) -> None:
    instance_dict(obj).update(attributes)


def replace_items(container: Any, base: Any, items: tuple[Any, ...]) -> None:
    base.clear(container)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def write_field(obj: Any, owner: type, name: str, item: Any) -> None:
    vars(owner)[name].__set__(obj, item)


def warn(message: str, category: type[Warning], file: str, line: int, namespace: dict[str, Any]) -> None:
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, namespace.get("__name__"), registry)


@contextlib.contextmanager
def switched(mode: Mode) -> Iterator[None]:
    same = mode.inference == torch.is_inference_mode_enabled()
    with (
        contextlib.nullcontext() if same else torch.inference_mode(mode.inference),
        torch.set_grad_enabled(mode.grad),
    ):
        yield


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view of each element once, which can be written to."""
    tensor = tensor.detach()
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def checkpoint(tensors: tuple[torch.Tensor, ...], generators: tuple[Any, ...]) -> Callable[[], None]:
    """A function that puts tensors and random generators back as they are now."""
    tensors = tuple(map(_unexpanded, tensors))
    copies = [(tensor, tensor.clone(), _torch.version(tensor)) for tensor in tensors]
    states = [(generator, generator.get_state()) for generator in generators]

    def restore() -> None:
        for tensor, copy, version in copies:
            with torch.inference_mode():
                tensor.copy_(copy)
            _torch.set_version(tensor, version)
        for generator, state in states:
            generator.set_state(state)

    return restore
