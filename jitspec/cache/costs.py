"""What calls, recordings and compiles cost, in microseconds, estimated from counts.

No clock is read, so every run of a program decides alike. The figures are round ones from the small models
in `bench/`, on one core of an AMD EPYC (Zen 5). Savings err low: kernels count as no faster than torch's.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from ..backends import CompiledProgram
from ..core import sizes
from ..core.ir import Graph, Node, Trace
from ..core.sizes import Variable
from ..trace import Counts

LOOKUP = 2.5
KEY_ITEM = 0.3  # a tensor makes three
REPORTING = 5  # a fallback's note in the history
DIAGNOSIS = 25  # of a miss, besides the checks that it makes
CHECK = 1.5  # one guard, read in plain Python
NATIVE_MISS = 0.5
ABANDONING = 4  # besides the work that is thrown away
LOADING_THE_BACK_END = 150_000  # once in a process
INDEXING = 20  # for each entry, whenever another joins the table

_INSTRUCTION, _OPERATOR, _ELEMENT = 0.015, 1.1, 1.5e-4  # in an eager call
_REPLAYED_GUARD, _NATIVE_GUARD = 0.1, 0.004
_NATIVE_CALL = 1
_NEW_KERNEL = 1500
# How many times as long building takes with variables, and compiling with a backward pass.
_GENERAL, _BACKWARD = 2, 6


def eager_call(counts: Counts, trace: Trace | None) -> float:
    """Of a refused call, only the part before the refusal is known."""
    return _overhead(counts) + (_ELEMENT * elements(trace.graph, {}) if trace else 0)


def saved_by_replay(counts: Counts, key_length: int) -> float:
    """Mostly less than nothing: reading guards in Python costs more than running the function's own lines."""
    return _INSTRUCTION * counts.instructions - replayed_guards(counts) - lookup(key_length)


def saved_by_compiling(counts: Counts, key_length: int, program: CompiledProgram | None = None) -> float:
    """Against eager, if the hit takes a lookup. Without a `program`, nothing counts as left to torch."""
    left = len(program.left_to_torch) if program else 0
    hit = _NATIVE_CALL + _NATIVE_GUARD * counts.guards + _OPERATOR * left
    return _overhead(counts) - hit - lookup(key_length)


def lookup(key_length: int) -> float:
    return LOOKUP + KEY_ITEM * key_length


def replayed_guards(counts: Counts) -> float:
    return _REPLAYED_GUARD * counts.guards


def recording(counts: Counts, follows_sizes: bool) -> float:
    """With the Python that is generated for its second call."""
    watching = 300 + 4 * counts.instructions + 40 * counts.operators + 15 * counts.guards
    replay = 300 + 20 * counts.operators + 25 * counts.guards
    return watching * (_GENERAL if follows_sizes else 1) + replay


def compiling(counts: Counts, graph: Graph, new_kernels: int) -> float:
    cost = 60 * counts.operators + 10 * counts.guards + _NEW_KERNEL * new_kernels
    return cost * (_GENERAL if graph.is_general else 1) * (_BACKWARD if graph.tracked else 1)


def kernels(graph: Graph) -> set[Hashable]:
    """Stand-ins for the kernels that a graph needs. Equal ones are compiled once."""
    return {
        (node.name, *(sizes.hints(value.spec.shape) for value in node.inputs if value.spec))
        for node in _computing(graph)
    }


def elements(graph: Graph, values: dict[Variable, int]) -> int:
    """How many its operators read and write."""
    operands = [value for node in _computing(graph) for value in (*node.inputs, *node.outputs)]
    return sum(abs(estimate(math.prod(value.spec.shape), values)) for value in operands if value.spec)


def estimate(size: int, values: dict[Variable, int]) -> int:
    """Variables without a value, such as sizes from data, count as they were recorded."""
    try:
        return sizes.evaluate(size, {v: values.get(v, v.hint) for v in sizes.variables_in(size)})
    except ZeroDivisionError:  # those need not go together with the other values
        return sizes.hint(size)


def _overhead(counts: Counts) -> float:
    return _INSTRUCTION * counts.instructions + _OPERATOR * counts.operators


def _computing(graph: Graph) -> list[Node]:
    """Its nodes, leaving out views."""
    return [node for node in graph.nodes if node.writes or any(v.base is v for v in node.outputs)]
