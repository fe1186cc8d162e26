"""Splits a graph at the operators that have to be left to autograd, and compiles the segments between."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Hashable
from typing import NamedTuple

from ..backends import CompiledProgram
from ..core import general, ir, ops, sizes
from ..core.ir import Graph, Node, Value
from ..host import signals, torch_private
from .builder import integer_for
from .obstacles import Obstacle
from .segment import Compile, Segment

# A segment's call and its autograd node cost about as much as this many small operators under autograd.
MIN_OPERATORS = 4
MAX_SEGMENTS = 64  # bounds the time to compile an unrolled loop that has an obstacle in each step

_logger = logging.getLogger("jitspec")


class Split(NamedTuple):
    graph: Graph  # each segment is one node
    programs: list[CompiledProgram]  # of the segments
    left_to_torch: list[tuple[Node, str]]
    failures: dict[str, None]  # of the segments' later compiles


def split(graph: Graph, first: Obstacle, compile_trace: Compile) -> Split:
    splitter = _Splitter(graph, compile_trace)
    splitter.note(first)
    return splitter.run()


def _kind(node: Node) -> Hashable:
    """Equal for nodes that are likely to be obstacles together, which saves an attempt for each."""
    return id(node.op), tuple([value.spec and value.spec.dtype for value in node.inputs])


def _is_worth_compiling(nodes: list[Node]) -> bool:
    tracked = [node for node in nodes if node.tracked]
    has_loop = any(node.name == "scan" or ops.of(node.op).gates for node in tracked)
    work = [node for node in tracked if node.writes or any(value.base is value for value in node.outputs)]
    return has_loop or len(work) >= MIN_OPERATORS


class _Splitter:
    def __init__(self, graph: Graph, compile_trace: Compile) -> None:
        self._graph, self._compile_trace = graph, compile_trace
        # Constants come first, since no program may return one.
        constants = [node for node in graph.nodes if node.op is ir.constant]
        self._nodes = [node for node in graph.nodes if node.op is not ir.constant]
        self._split = Split(dataclasses.replace(graph, nodes=constants), [], [], {})
        self._obstacles: dict[Hashable, str] = {}
        checks = general.checks(graph)
        self._variables = [variable for variable, _ in checks.inputs.definitions]  # those defined so far
        self._defines = {node: [v for v, _ in check.definitions] for node, check in checks.nodes.items()}
        self._last_uses = {value: i for i, node in enumerate(self._nodes) for value in _used(node)}
        self._last_uses.update(dict.fromkeys(graph.outputs, len(self._nodes)))

    def note(self, obstacle: Obstacle) -> bool:
        """Returns whether it is of a new kind."""
        is_new = _kind(obstacle.node) not in self._obstacles
        self._obstacles.setdefault(_kind(obstacle.node), f"its backward pass is not compiled: {obstacle}")
        return is_new

    def run(self) -> Split:
        start = 0
        while start < len(self._nodes):
            end, reason = self._next_cut(start)
            if self._add_segment(start, end):
                self._leave(self._nodes[end : end + 1], reason)
                start = end + 1
        return self._split

    def _next_cut(self, start: int) -> tuple[int, str]:
        """The position of the first node that cannot be in a segment which starts here, and why."""
        made: set[Value] = set()
        for position in range(start, len(self._nodes)):
            node = self._nodes[position]
            if node.tracked and _kind(node) in self._obstacles:
                return position, self._obstacles[_kind(node)]
            if self._defines.get(node):
                return position, "its result defines a size"
            # The graph around the segments has to see such a write, in order to undo it.
            if not all(value.base in made for value in node.writes):
                return position, "it writes to a tensor from before an operator that is left to autograd"
            if node.op is ir.on_abandon:
                return position, "it prepares to undo a write"
            made.update(node.outputs)
        return len(self._nodes), ""

    def _leave(self, nodes: list[Node], reason: str) -> None:
        self._split.graph.nodes.extend(nodes)
        self._split.left_to_torch.extend((node, reason) for node in nodes)
        self._variables += [variable for node in nodes for variable in self._defines.get(node, ())]

    def _add_segment(self, start: int, end: int) -> bool:
        """Compile these nodes, or leave them to torch. Returns False if they have to be split further."""
        nodes = self._nodes[start:end]
        if not _is_worth_compiling(nodes):
            self._leave(nodes, "too few operators lie between those that are left to autograd")
        elif len(self._split.programs) == MAX_SEGMENTS:
            self._leave(nodes, "too many operators before it are left to autograd")
        else:
            try:
                self._split.graph.nodes.append(self._compiled(nodes, end))
            except Exception as error:
                signals.pass_on(error)
                _logger.info("a segment is not compiled", exc_info=error)
                if isinstance(error, Obstacle) and self.note(error):
                    return False
                self._leave(nodes, f"its backward pass is not compiled: {error}")
        return True

    def _compiled(self, nodes: list[Node], end: int) -> Node:
        graph, made = self._graph, dict.fromkeys(value for node in nodes for value in node.outputs)
        inputs = list(dict.fromkeys(value for node in nodes for value in _used(node) if value not in made))
        outputs = [value for value in made if self._last_uses.get(value, 0) >= end]
        defined = set(self._variables)
        inner = dataclasses.replace(
            graph,
            inputs=[*map(integer_for, self._variables), *inputs],
            nodes=nodes,
            outputs=outputs,
            apart=(),
            is_general=bool(defined),
            conditions=tuple(c for c in graph.conditions if defined.issuperset(sizes.variables_in(c.size))),
        )
        segment = Segment(inner.copy(), self._compile_trace, self._split.failures)
        needs_grad = _needing_gradients(graph.inputs, self._nodes[: end - len(nodes)])
        likeliest = tuple([value.spec and (value.spec.type, value in needs_grad) for value in inner.inputs])
        self._split.programs.append(segment.compile(likeliest))
        return Node(
            segment,
            (*(variable.size for variable in self._variables), *inputs),
            results=tuple(outputs),
            mode=graph.mode,
            place=nodes[0].place,
            draws=graph.at_stake(nodes)[1],
            may_fail=any(node.may_fail for node in nodes),
            tracked=True,
        )


def _used(node: Node) -> list[Value]:
    return [*node.inputs, *ir.values_in(node.draws)]


def _needing_gradients(inputs: list[Value], nodes: list[Node]) -> set[Value]:
    """A guess, since an operator may have results without a derivative. A segment checks it in each call."""
    found = {value for value in inputs if value.spec and value.spec.requires_grad}
    for node in nodes:
        if node.tracked:
            is_declared = not (torch_private.is_aten(node.op) and ops.of(node.op).writes_statistics)
            written = [*node.writes, *(value.base for value in node.writes)] if is_declared else []
            changed = [value for value in (*node.outputs, *written) if value.spec]
            found.update(v for v in changed if v.tensor.dtype.is_floating_point or v.tensor.dtype.is_complex)
    return found
