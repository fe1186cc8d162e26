"""What is left of autograd's graph after a call that ran a backward pass or changed `requires_grad`.

Usually no result can reach any of it, and the whole graph runs without autograd. A result whose history is
*spent* gets one node that raises, as eager's freed nodes would. Only *live* history has to be built again.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from ...core import ir
from ...core.ir import Graph, Node, Value
from ...core.tensor_spec import is_tensor
from ...host import torch_autograd, torch_leaves, torch_private
from ...runtime import spent
from ..epilogue import Epilogue
from ..refusal import NeedsParts, Refusal
from ..state import State
from . import marks, sums, versions
from .engine import nodes_behind
from .sums import DETACH

aten = torch.ops.aten


def settle(state: State, epilogue: Epilogue, returned: Any) -> Any:
    """Take the marks out of the graph, and have the epilogue give the results their history.

    Returns the operand that takes the place of `returned`.
    """
    if not any(map(marks.is_mark, state.operators.nodes)):
        return returned
    history = _History(state, epilogue)
    history.settle()
    return history.without_spent_views(returned)


def mark_flags(graph: Graph) -> None:
    """A graph that calls `requires_grad_` runs as it is, unless a compiled backward pass can stand in."""
    flags = [node for node in graph.nodes if node.op is marks.set_requires_grad]
    if not graph.verbatim and all(_flags_unused_input(node, graph.nodes, graph.inputs) for node in flags):
        graph.flagged = tuple(node.args[0] for node in flags)
    elif flags:
        graph.detached = ()
    graph.verbatim |= bool(flags)


def _flags_unused_input(flag: Node, nodes: list[Node], inputs: Container[Value]) -> bool:
    value, wanted = flag.args
    return wanted and value in inputs and not any(value in node.inputs for node in nodes[: nodes.index(flag)])


class _History:
    def __init__(self, state: State, epilogue: Epilogue) -> None:
        self.state, self.operators, self.epilogue = state, state.operators, epilogue
        self.passes = [n.op for n in self.operators.nodes if type(n.op) is marks.BackwardPass]
        self.inputs = {state.sources[r.path]: r.obj for r in state.known.values() if is_tensor(r.obj)}
        self.outside = set(self.operators.came_with_history.values())  # where the call's own history ends
        self.results = [tensor for tensor in epilogue.new_tensors if tensor.requires_grad]
        self._errors: dict[torch_autograd.Node, str | None] = {}
        self._spent_views: list[Value] = []

    def settle(self) -> None:
        self._check_inputs()
        made = sorted(
            (tensor for tensor in self.results if not tensor.is_leaf),
            key=lambda tensor: torch_autograd.creation_order(tensor.grad_fn),
        )
        errors = {id(tensor): self._why_spent(tensor) for tensor in made}
        live = [tensor for tensor in made if errors[id(tensor)] is None]
        first: list[Node] = [node for tensor in self.results if tensor.is_leaf for node in self._leaf(tensor)]
        spent_results = [tensor for tensor in made if errors[id(tensor)]]
        self._note_views(spent_results)
        first += [node for tensor in spent_results for node in self._spent(tensor, spent_results)]
        written = {value for each in self.passes for value in each.written}
        checks = versions.checks(self.operators, self.inputs, written) if written else []
        if live:
            self._keep(live, spent_results)
        else:
            self.operators.nodes = [node for node in self.operators.nodes if not marks.is_mark(node)]
            self._untrack(self.operators.nodes)
        self.operators.nodes[:0] = checks
        self.state.sizes.covered.update(checks)
        self.epilogue.nodes[:0] = first

    def _check_inputs(self) -> None:
        for value, tensor in self.inputs.items():
            history = torch_leaves.history_of(tensor)
            if history is not None and history is not self.operators.came_with_history.get(value):
                raise Refusal(f"it gives {value.name} history in place, and uses autograd itself")

    def _own_history(self, tensor: torch.Tensor) -> list[torch_autograd.Node]:
        return list(nodes_behind([tensor.grad_fn], self.outside.__contains__))

    # Which results are spent

    def _error(self, node: torch_autograd.Node) -> str | None:
        if node not in self._errors:
            is_freed = any(node in each.freed for each in self.passes)
            self._errors[node] = spent.FREED if is_freed else torch_autograd.unpacking_error(node)
        return self._errors[node]

    def _why_spent(self, tensor: torch.Tensor) -> str | None:
        """The error of a backward pass from here, if every path to a leaf has one. None if no path has."""
        if not self.passes:
            return None
        error, is_open = None, False
        for node in nodes_behind(
            [tensor.grad_fn], lambda node: node in self.outside or bool(self._error(node))
        ):
            if node in self.outside or not node.next_functions:
                is_open = True
            else:
                error = error or self._error(node)
        if error and is_open:
            raise Refusal(
                "it returns or stores a tensor whose history its backward pass has partly freed", DETACH
            )
        return error

    def _leaf(self, tensor: torch.Tensor) -> list[Node]:
        base = torch_private.view_base(tensor)
        if base is None or not base.requires_grad:
            return [Node(marks.set_requires_grad, (self.operators.value(tensor),))]
        if self.state.find(base) is None:
            raise Refusal("it uses autograd itself, and returns a view that was taken under no_grad", DETACH)
        return []

    def _spent(self, tensor: torch.Tensor, spent_results: list[torch.Tensor]) -> list[Node]:
        """The epilogue's nodes that give it its history."""
        if torch.is_inference_mode_enabled():
            raise Refusal("it runs under inference mode, and returns a tensor with history", DETACH)
        value = self.operators.value
        terms, broken = sums.split(tensor, spent_results, lambda node: bool(self._error(node)))
        raising = (self._error(broken[0]), *self._targets_behind(broken)) if broken else ()
        if not terms:
            return [Node(spent.attach, (value(tensor), *raising))]
        rest = [Node(spent.stand_in, raising, results=Value())] if broken else []
        operands = [value(other) for other, _ in terms] + [node.results for node in rest]
        weights = tuple(term for _, term in terms)
        return [*rest, Node(spent.attach_sum, (value(tensor), weights, *operands))]

    def _targets_behind(self, broken: list[torch_autograd.Node]) -> list[Value]:
        """The tensors that the caller could ask a gradient for, by a way through one of these nodes."""
        starts = [
            following for node in broken for following, _ in node.next_functions if following is not None
        ]
        behind = set(nodes_behind(starts, self.outside.__contains__))
        leaves = set(map(id, torch_autograd.leaves_among(behind)))
        return [
            self.operators.value(other)
            for other in (*self.inputs.values(), *self.results)
            if id(other) in leaves or torch_leaves.history_of(other) in behind
        ]

    # Torch forbids writes to a view that got its node from a custom function, so a hit returns no such view.

    def _note_views(self, spent_results: list[torch.Tensor]) -> None:
        values = list(map(self.operators.value, spent_results))
        if len({value.base for value in values}) < len(values):
            raise Refusal("it returns or stores two views of a tensor whose history it has freed", DETACH)
        self._spent_views = [value for value in values if value.base is not value]

    def without_spent_views(self, returned: Any) -> Any:
        """Have the epilogue start by detaching them, and go on with the results of that."""
        if not self._spent_views:
            return returned
        detached = {view: Value() for view in self._spent_views}

        def replace(operands: Any) -> Any:
            return ir.substitute(operands, lambda value: detached.get(value, value))

        for node in self.epilogue.nodes:
            node.args = replace(node.args)
        detach = torch_private.TensorBase.detach
        self.epilogue.nodes[:0] = [Node(detach, (view,), results=new) for view, new in detached.items()]
        return replace(returned)

    # The graph

    def _untrack(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.tracked and not torch_private.is_aten(node.op):
                kind = Refusal if self.state.sizes.variation.parts else NeedsParts
                raise kind(f"it uses autograd itself, and {node.name} is recorded whole")
            node.mode, node.tracked = node.mode._replace(grad=False), False

    def _keep(self, live: list[torch.Tensor], spent_results: list[torch.Tensor]) -> None:
        """The graph stays tracked, so that running it builds the history again."""
        operators = self.operators
        behind = list(map(self._own_history, live))
        is_opened = any(node.op is marks.custom_function for node in operators.nodes)
        if is_opened and any(isinstance(n, torch_private.FunctionBase) for nodes in behind for n in nodes):
            raise Refusal("it runs a backward pass, and returns history through a custom function", DETACH)
        bases = {operators.value(tensor).base for tensor in spent_results}
        self._untrack([n for n in operators.nodes if any(v.base in bases for v in (*n.outputs, *n.writes))])
        unpacked = marks.unpacked(operators.nodes)
        shown = self._whose_flags_show(behind)
        nodes = []
        for node in operators.nodes:
            if not marks.is_mark(node) or (node.op is marks.set_requires_grad and node.args[0] in shown):
                node.args, node.kwargs = ir.substitute((node.args, node.kwargs), lambda v: unpacked.get(v, v))
                nodes.append(node)
        operators.nodes = nodes
        for node in nodes:
            if node.op is marks.set_requires_grad and not self._may_run_twice(node):
                operators.run_once[node] = f"it changes {node.args[0].name}.requires_grad and returns history"

    def _whose_flags_show(self, behind: list[list[torch_autograd.Node]]) -> set[Value]:
        """Nobody can ask for the gradient of a forgotten leaf, but a result may have no other."""
        if all(map(self._reaches_outside, behind)):
            return {*self.inputs, *map(self.operators.value, self.results)}
        return {node.args[0] for node in self.operators.nodes if node.op is marks.set_requires_grad}

    def _may_run_twice(self, flag: Node) -> bool:
        """An abandoned hit leaves an input's flag changed. The next attempt must not be able to tell."""
        if flag.args[0] not in self.inputs:
            return True
        is_asked = self.state.questions.was_asked_about(flag.args[0])
        return not is_asked and _flags_unused_input(flag, self.operators.nodes, self.inputs)

    def _reaches_outside(self, nodes: list[torch_autograd.Node]) -> bool:
        leaves = torch_autograd.leaves_among(nodes)
        return not self.outside.isdisjoint(nodes) or any(map(self.state.find, leaves))
