"""Guards on torch's modes and settings."""

from __future__ import annotations

from typing import Any

import torch

from .. import _torch
from ..ir import Mode
from .refusal import Refusal
from .special import Special
from .state import State


def _autocast_settings() -> list[tuple[Any, ...]]:
    getters = torch.is_autocast_enabled, torch.get_autocast_dtype
    return [(getter, device) for device in _torch.AUTOCAST_DEVICES for getter in getters]


def modes() -> list[Any]:
    autocast = [getter(device) for getter, device in _autocast_settings()]
    return [Mode.current(), _torch.function_modes(), *autocast]


def guard_modes(state: State) -> None:
    """The guards that every call needs."""
    for getter in (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype):
        state.query(getter)
    for getter in (_torch.any_autocast, _torch.any_function_mode, *(m[0] for m in _torch.FOREIGN_MODES)):
        state.query(getter)
    if _torch.any_function_mode():
        state.query(_torch.defaults_to_cpu)
    namespace, key = _torch.FORWARD_AD_LEVEL
    state.hold(namespace, "torch.autograd.forward_ad")
    state.read_key(state.known[id(namespace)], key)
    for setting in _autocast_settings() if _torch.any_autocast() else ():
        state.query(*setting)


def guard_settings(state: State, special: Special) -> None:
    """The guards that only some graphs need."""
    operators = state.operators
    for query in special.autocast_queries:
        if query[0] is not torch.is_autocast_cache_enabled:
            state.query(*query)
    names = " ".join({node.name for node in operators.nodes})
    for word, getters in _torch.OPERATOR_SETTINGS.items():
        for getter in getters if word in names else ():
            state.query(getter)
    if any(node.tracked for node in operators.nodes):
        if _torch.saved_tensor_hooks_active():
            raise Refusal("it runs under saved-tensor hooks", "Call it outside them.", passing=True)
        state.query(_torch.top_saved_tensor_hooks, True)
