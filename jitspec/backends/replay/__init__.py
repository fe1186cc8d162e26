"""The replay back end: generated Python that checks the guards and calls torch.

It serves any operator on any device, also under autograd, and is the reference for the others.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...core import general, ir, sizes
from ...core.ir import Graph, Node, Scan, Trace, Value
from ...core.paths import Path
from ...host import torch_private
from ...runtime import undo
from .guarding import compile_guards, compile_probe, write_guards
from .source import Run, Source, callable_for, check_layout, last_uses

__all__ = [
    "Run",
    "callable_for",
    "check_layout",
    "compile_graph",
    "compile_guards",
    "compile_loop",
    "compile_probe",
    "compile_trace",
]


def _write_nodes(
    code: Source,
    nodes: list[Node],
    graph: Graph,
    freed: dict[Node, list[Value]],
    writes: dict[Node, list[undo.writes.Write]],
    checks: dict[Node, general.SizeCheck],
) -> None:
    indent = code.indent
    for mode, group in itertools.groupby(nodes, key=lambda node: node.mode):
        if mode != graph.mode:
            # This guard restores grad mode too, and in C++, where no signal handler can cut it short.
            code.add(f"with {code.constant(torch_private.InferenceGuard)}({mode.inference}):")
            code.indent += 1
            code.add(f"{code.constant(torch.set_grad_enabled)}({mode.grad})")
        for node in group:
            for write in writes.get(node, ()):
                operands = ", ".join(map(code.operand, write.operands))
                code.add(f"log.before({code.constant(write)}, {operands})")
            code.node(node, checks.get(node))
            if freed[node]:
                code.add(f"del {', '.join(map(code.operand, freed[node]))}")
        code.indent = indent


def _unbounded_operands(graph: Graph) -> list[sizes.Size]:
    """The sizes that come from Python ints, and that operators got as an int64 when they were recorded."""
    operands = [(node.args, node.kwargs) for node in graph.nodes if torch_private.is_aten(node.op)]
    return [
        size
        for size in sizes.sizes_in(operands)
        if size.hint in sizes.INT64 and any(variable.low is None for variable in sizes.variables_in(size))
    ]


def _write_graph(
    code: Source,
    graph: Graph,
    checks: dict[Node, general.SizeCheck],
    undoes: bool = True,
    dropped: Iterable[Path] = (),
) -> None:
    """The old gradients at the `dropped` paths are freed as soon as the hit cannot be abandoned."""
    code.is_general = graph.is_general
    if graph.is_general:
        code.unchecked_ints = dict.fromkeys(_unbounded_operands(graph))
        code.check_ints()
    freed = last_uses(graph.nodes, kept=graph.inputs + graph.outputs)
    for pair in graph.apart:
        code.add(f"{code.constant(ir.expect_apart)}(*{code.operand(pair)})")
    if graph.autocast and graph.nodes:  # the casts are already in the graph
        code.add(f"with {code.constant(torch_private.without_autocast)}():")
        code.indent += 1
    uncertain = graph.uncertain_part() if undoes else []
    if uncertain:
        _, generators = graph.at_stake(uncertain)
        with sizes.Conditions(graph.conditions):  # what it saves is right whichever way it chooses
            planner = undo.writes.Planner(graph)
            writes = {node: planner.writes(node) for node in uncertain}
        has_log = bool(generators) or any(writes.values())
        if has_log:
            code.add(f"log = {code.constant(undo.Log)}({', '.join(map(code.operand, generators))})")
        code.add("try:")
        code.indent += 1
        _write_nodes(code, uncertain, graph, freed, writes, checks)
        code.indent -= 1
        code.add("except Exception as error:")
        code.add(f"    if not {code.constant(undo.is_failure)}(error): raise")
        code.add("    log.abandon()" if has_log else f"    raise {code.constant(ir.Diverged)} from None")
        if has_log:
            code.add("del log")
    for path in dropped:
        assert path.parent is not None
        code.add(f"{code.path(path)} = {code.path(path.parent)}.grad = None")
    _write_nodes(code, graph.nodes[len(uncertain) :], graph, freed, {}, checks)
    code.indent = 1


def compile_graph(graph: Graph, undoes: bool = True) -> Callable[..., tuple[Any, ...]]:
    """A function from the graph's inputs to its outputs. Unless it `undoes`, errors pass through it."""
    code = Source("compute", [f"v{i}" for i in range(len(graph.inputs))])
    for value in graph.inputs:
        code.variable(value)
    checks = general.checks(graph)
    code.size_check(checks.inputs, f"raise {code.constant(ir.Diverged)}")
    _write_graph(code, graph, checks.nodes, undoes)
    code.add(f"return {code.operand(tuple(graph.outputs))}")
    return code.build()


def compile_loop(scan: Scan) -> Callable[..., tuple[torch.Tensor, ...]]:
    return functools.partial(scan.run, compile_graph(scan.body, undoes=False))


def compile_trace(trace: Trace) -> Run:
    code = Source("run", ["args", "kwargs"])
    variables = write_guards(code, trace.assumptions, trace.sources.values())
    code.variables.update(zip(trace.sources, variables, strict=True))
    _write_graph(code, trace.graph, general.checks(trace.graph).nodes, dropped=trace.dropped)
    for node in trace.epilogue:
        code.node(node)
    code.add(f"return {code.operand(trace.result)}")
    return code.build()
