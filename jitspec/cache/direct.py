"""Which hits native code may serve straight from a wrapper's call, without `Cache.call`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.ir import Node, Scan, Trace
from ..host import torch_private
from ..runtime import deferred


class Wrapper(NamedTuple):
    """A class whose `call` method hands positional arguments, as they are, to the cache in its first slot.

    That is the slot whose name sorts first.
    """

    cls: type
    call: Callable[..., Any]

    @property
    def is_unpatched(self) -> bool:
        return self.cls.__call__ is self.call


def may_skip_the_cache(trace: Trace) -> bool:
    """A direct call that does not hit starts again from the top, and has no frame for `defer` to find."""
    defers = any(node.op is deferred.enqueue for node in trace.epilogue)
    return not defers and all(map(_is_predictable, trace.graph.nodes))


def _is_predictable(node: Node) -> bool:
    """Whether it abandons a hit only where eager raises, and leaves nothing for the next attempt."""
    if type(node.op) is Scan:
        return all(map(_is_predictable, node.op.body.nodes))
    if torch_private.is_aten(node.op):
        return not (node.draws or node.unsure)
    return not node.has_effect
