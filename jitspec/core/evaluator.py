"""The plain meaning of a graph: each node in turn, through torch. It is every back end's reference."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..host import torch_private
from . import general, ir, sizes
from .constants import Marker
from .ir import Graph, Mode, Node, Scan, Value

Known = dict[Value, Any]
UNKNOWN = Marker("UNKNOWN")  # what a runner returns for a node that it leaves out


def run_node(node: Node, known: Known) -> Any:
    """What a node's operator returns, in the modes that it was recorded in."""
    args, kwargs = ir.substitute((node.args, node.kwargs), lambda value: known[value])
    with contextlib.nullcontext() if node.mode == Mode.current() else switched(node.mode):
        if type(node.op) is Scan:
            return node.op.run(lambda *inputs: evaluate(node.op.body, inputs), *args)
        return node.op(*args, **kwargs)


def run_nodes(nodes: Sequence[Node], known: Known, run: Callable[[Node, Known], Any] = run_node) -> None:
    """Add the nodes' results to `known`, which holds what they read. `run` gives a node its meaning."""
    for node in nodes:
        if (results := run(node, known)) is not UNKNOWN:
            known.update(ir.pair_results(node.results, results))


def evaluate(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """The graph's outputs. It undoes nothing if a check fails or an operator raises."""
    known = dict(zip(graph.inputs, inputs, strict=True))
    checks = general.checks(graph)
    variables: dict[sizes.Variable, int] = {}

    def check(wanted: general.SizeCheck | None) -> None:
        if wanted is not None and wanted.failure(known, variables) is not None:
            raise ir.Diverged

    check(checks.inputs)
    with torch_private.without_autocast():  # the casts are already in the graph
        for node in graph.nodes:
            args, kwargs = sizes.map_sizes((node.args, node.kwargs), lambda n: sizes.evaluate(n, variables))
            run_nodes([dataclasses.replace(node, args=args, kwargs=kwargs)], known)
            check(checks.nodes.get(node))
    return [known[value] for value in graph.outputs]


@contextlib.contextmanager
def switched(mode: Mode) -> Iterator[None]:
    same = mode.inference == torch.is_inference_mode_enabled()
    with (
        contextlib.nullcontext() if same else torch.inference_mode(mode.inference),
        torch.set_grad_enabled(mode.grad),
    ):
        yield
