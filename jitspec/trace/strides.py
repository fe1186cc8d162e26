"""Guards on the strides of dimensions of size 1, which a tensor's key leaves free."""

from __future__ import annotations

import re

from .. import spec
from ..guards import Guard
from ..ir import Node, Value
from .state import State

# Operators that look at every stride, if only to raise.
_READERS = re.compile(r"as_strided|view\.dtype|view_as_complex|is_set_to|numpy")
# Operators that lay their result out by the memory format of an operand.
_BY_FORMAT = re.compile(r"conv|pool|norm|sample|pad|shuffle|\.cat\.|\.roll\.")


def guard_free_strides(state: State, nodes: list[Node]) -> None:
    if state.strides_read_at or any(_READERS.search(node.name) for node in nodes):
        test, sources = spec.STRIDES, set(state.sources.values())
    else:
        test, sources = spec.STRIDE_ORDER, _format_sources(nodes)
    for record in list(state.known.values()):
        value = state.sources.get(record.path)
        if value in sources and value.spec is not None and value.spec.has_free_strides:
            guard = Guard(record.path, test, spec.Geometry(value.spec.shape, value.spec.strides))
            state.add(guard)
            guard.place = state.strides_read_at


def _format_sources(nodes: list[Node]) -> set[Value]:
    """The values whose free strides may decide another's memory format, as in `x.permute(0, 3, 1, 2)`."""
    sources: set[Value] = set()
    for node in reversed(nodes):
        if not sources.isdisjoint(node.outputs):
            sources.update(value for value in node.inputs if value.spec and value.spec.has_free_strides)
        if _BY_FORMAT.search(node.name):
            ambiguous = [value for value in node.inputs if value.spec and value.spec.has_ambiguous_format]
            # The key of an input already holds its own format.
            sources.update(value for value in ambiguous if not value.name)
    return sources
