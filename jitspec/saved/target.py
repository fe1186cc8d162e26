"""What `save` has been given: its caches and its signature."""

from __future__ import annotations

import types
from typing import Any, NamedTuple

from torch import nn

from ..cache import Cache
from ..frontend.keywords import keyword_order
from ..frontend.wrappers import JittedModule, caches_of, forward_caches
from ..host import cpython
from .errors import require


class SaveTarget(NamedTuple):
    caches: list[Cache]
    bound: tuple[Any, ...]  # the instance, if entries expect it as their first argument
    parameters: list[str | None]  # for each position, the keyword that may fill it
    keywords: set[str]  # those that are parameters, so that their order cannot matter

    @staticmethod
    def of(target: Any) -> SaveTarget:
        if isinstance(target, JittedModule):
            return SaveTarget(forward_caches(target), (), *_signature(target.forward))
        function = _jitted_forward(target) if isinstance(target, nn.Module) else target
        is_method = type(function) is types.MethodType and hasattr(function, "jitspec_cache")
        bound = (function.__self__,) if is_method else ()
        return SaveTarget(caches_of(function), bound, *_signature(function))


def _jitted_forward(module: nn.Module) -> Any:
    advice = "Pass the jitted method, or record calls of jitspec.jit(module)."
    require(hasattr(module.forward, "jitspec_cache"), f"the module's forward is not jitted. {advice}")
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    require(not has_hooks, f"the module's hooks run outside its jitted forward. {advice}")
    return module.forward


def _signature(function: Any) -> tuple[list[str | None], set[str]]:
    declared = cpython.parameters_of(function)
    positional = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    keywords = {p.name for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    # `jit` sorts keywords by the function's code, which `functools.wraps` hides from the signature.
    sorted_by_jit = keyword_order(getattr(function, "__wrapped__", None))
    return [name if name in keywords else None for name in positional], keywords.union(sorted_by_jit)
