"""How a trace depends on torch's modes and settings and on autograd, as opposed to the target's state."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from ..core import paths
from ..core.guards import Guard
from ..core.ir import Trace
from ..core.paths import Path
from ..host import torch_private, torch_settings
from .operands import torch_name

Modes = dict[str, str | None]  # the `modes` of an entry in the file
_MODE_GETTERS = (torch.get_default_dtype, torch.is_autocast_enabled, torch.get_autocast_dtype)


def _describe(ask: Callable[..., Any]) -> Modes:
    """`ask` answers for torch's getters."""
    autocast = None
    if ask(torch.is_autocast_enabled, "cpu"):
        autocast = torch_name(ask(torch.get_autocast_dtype, "cpu"))
    return {"default_dtype": torch_name(ask(torch.get_default_dtype)), "autocast": autocast}


def current() -> Modes:
    return _describe(operator.call)


def recorded(trace: Trace) -> Modes:
    answers = {guard.path: guard.expected for guard in trace.assumptions.guards}
    return _describe(lambda getter, *args: answers.get(paths.result_of(getter, *args)))


def settings_read(trace: Trace) -> list[Guard]:
    """The guards on other settings that the call's own Python read, and so may have branched on."""
    return [guard for guard in trace.assumptions.guards if guard.place and _is_other_setting(guard.path)]


def _is_other_setting(path: Path) -> bool:
    if path.parent is not None or type(path.getter) is not types.BuiltinFunctionType:
        return False
    return torch_settings.is_getter(path.getter) and path.getter not in _MODE_GETTERS


def requires_grad_read(guard: Guard) -> Path | None:
    """The tensor whose `requires_grad` this guards, if the call's own Python read that flag."""
    if guard.place and guard.path.extra == (torch_private.TensorBase, "requires_grad"):
        return guard.path.parent
    return None


def saw_argument_with_grad(trace: Trace) -> bool:
    """Whether the call may have branched on an argument that requires grad, as no loaded program's does."""
    if not settings_read(trace):
        return False
    arguments = trace.assumptions.spec
    if any(tensor.requires_grad for tensor in arguments.tensors):
        return True
    # Under `no_grad`, a `TensorSpec` leaves the flag out. Reading it then makes a guard of its own.
    flags = {guard.path.field(torch_private.TensorBase, "requires_grad") for guard in arguments.guards}
    return any(guard.expected for guard in trace.assumptions.guards if guard.path in flags)


def is_about_modes(guard: Guard) -> bool:
    path = guard.path
    is_setting = paths.starts_at_setting(path)
    is_tensor_field = path.extra[:1] == (torch_private.TensorBase,)  # such as `requires_grad`
    return is_setting or is_tensor_field or path.getter in torch_private.AUTOGRAD_QUESTIONS
