"""The replay back end: generated Python that checks the guards and calls torch.

It serves any operator on any device, also under autograd, and is the reference for the others.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ... import _torch, effects, ir
from ...ir import Graph, Node, Trace, Value
from .guarding import compile_guards, compile_probe, write_guards
from .source import Run, Source, callable_for, check_layout

__all__ = [
    "Run",
    "callable_for",
    "check_layout",
    "compile_graph",
    "compile_guards",
    "compile_probe",
    "compile_trace",
]


def _write_nodes(code: Source, nodes: list[Node], graph: Graph, last_use: dict[Value, Node]) -> None:
    for mode, group in itertools.groupby(nodes, key=lambda node: node.mode):
        if mode != graph.mode:
            code.add(f"with {code.constant(effects.switched)}({code.constant(mode)}):")
        code.indent += mode != graph.mode
        for node in group:
            code.node(node)
            done = [
                code.variables[v]
                for v in dict.fromkeys(node.inputs + node.outputs)
                if last_use.get(v) is node
            ]
            if done:
                code.add(f"del {', '.join(done)}")
        code.indent -= mode != graph.mode


def _write_graph(code: Source, graph: Graph, undoes: bool = True) -> None:
    last_use = {value: node for node in graph.nodes for value in node.inputs + node.outputs}
    for value in graph.inputs + graph.outputs:
        last_use.pop(value, None)
    if graph.autocast and graph.nodes:  # the casts are already in the graph
        code.add(f"with {code.constant(_torch.without_autocast)}():")
        code.indent += 1
    uncertain = graph.uncertain_part() if undoes else []
    if uncertain:
        tensors, generators = graph.at_stake(uncertain)
        if tensors or generators:
            at_stake = f"{code.operand(tensors)}, {code.operand(generators)}"
            code.add(f"restore = {code.constant(effects.checkpoint)}({at_stake})")
        code.add("try:")
        code.indent += 1
        _write_nodes(code, uncertain, graph, last_use)
        code.indent -= 1
        code.add("except Exception:")
        if tensors or generators:
            code.add("    restore()")
        code.add(f"    raise {code.constant(ir.Diverged)} from None")
    _write_nodes(code, graph.nodes[len(uncertain) :], graph, last_use)
    code.indent = 1


def compile_graph(graph: Graph, undoes: bool = True) -> Callable[..., tuple[Any, ...]]:
    """A function from the graph's inputs to its outputs. Unless it `undoes`, errors pass through it."""
    code = Source("compute", [f"v{i}" for i in range(len(graph.inputs))])
    for value in graph.inputs:
        code.variable(value)
    _write_graph(code, graph, undoes)
    code.add(f"return {code.operand(tuple(graph.outputs))}")
    return code.build()


def compile_trace(trace: Trace) -> Run:
    code = Source("run", ["args", "kwargs"])
    variables = write_guards(code, trace.assumptions, trace.sources.values())
    code.variables.update(zip(trace.sources, variables, strict=True))
    _write_graph(code, trace.graph)
    for node in trace.epilogue:
        code.node(node)
    code.add(f"return {code.operand(trace.result)}")
    return code.build()
