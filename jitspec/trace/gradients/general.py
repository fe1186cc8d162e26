"""Learns how the operators of a backward pass depend on the sizes that vary.

The forward operators run again on shadows, so that autograd saves symbolic sizes. Then the engine goes over
that graph, and each operator has to match the one that the real pass dispatched at that point.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ...core import evaluator, ir, ops, sizes
from ...core.ir import Node, Value
from ...core.tensor_spec import significant_strides
from ...host import signals, torch_autograd, torch_private
from ..sizes.matmul import symbolic_matmul
from ..sizes.rerun import Differs, Lockstep
from ..sizes.shadows import NeedsInt, float_operand, plain_shadow, symbolic
from ..sizes.table import SizeTable
from . import marks

aten = torch.ops.aten


@dataclasses.dataclass
class RecordedPass:
    """A pass that has just run."""

    start: int  # the position of its first node
    roots: list[Value]
    gradients: list[Value | None]
    wanted: list[Value]  # the tensors whose gradients it computed
    creates_graph: bool
    accumulation: dict[Node, Value]  # the nodes that added to a leaf's `.grad`, and that leaf
    floats: dict[Value, Any]  # what those that vary are in this call


def derive(table: SizeTable, recorded: RecordedPass) -> None:
    """If torch cannot say how, the sizes are pinned."""
    operators = table.operators
    before, own = operators.nodes[: recorded.start], operators.nodes[recorded.start :]
    tracked = [node for node in before if node.tracked]
    values = [value for node in (*tracked, *own) for value in (*node.inputs, *node.outputs)]
    if any(map(table.is_general, values)) or any(node in table.operands for node in tracked):
        operators.uninstall()
        is_derived = _follow(table, recorded, before, own)
        operators.install()
        if not is_derived:
            table.pin([values, [table.operands.get(node) for node in tracked]])
    table.cover(own)


def _follow(table: SizeTable, recorded: RecordedPass, before: list[Node], own: list[Node]) -> bool:
    if any(node.op is marks.custom_function for node in before):
        return False
    mode = _ShadowPass(table, recorded, own)
    try:
        with table.conditions, torch.set_grad_enabled(True), torch_private.without_autocast():
            mode.install()
            mode.forward(before)
            with symbolic_matmul():
                mode.backward()
        return True
    except NeedsInt as need:
        if not table.pin_if_assumed(need.size):
            return False
    except Exception as error:
        signals.pass_on(error)
        return False
    finally:
        mode.uninstall()
    return _follow(table, recorded, before, own)


class _ShadowPass(Lockstep):
    def __init__(self, table: SizeTable, recorded: RecordedPass, nodes: list[Node]) -> None:
        super().__init__(table, nodes)
        self._recorded = recorded
        self._tensors: dict[Value, Any] = dict(recorded.floats)  # with their histories
        self._running: Node | None = None  # of the forward pass
        self._copies: dict[Value, Value] = {}  # the latest clone of each value
        # Autograd detaches what it saves, but not in the same places for real tensors as for shadows.
        self._detached = {n.results: n.args[0] for n in table.operators.nodes if n.op is aten.detach.default}

    def _shadow(self, value: Value, requires_grad: bool = False) -> Any:
        shadow = plain_shadow(self._table.spec(value), self._table.offsets.get(value, value.offset or 0))
        self._values[id(shadow)] = shadow, value  # type: ignore[assignment]
        return shadow

    def _original(self, value: Value) -> Value:
        while value in self._detached:
            value = self._detached[value]
        return value

    def _stands_for(self, given: Any, recorded: Value) -> bool:
        if recorded.spec is None:
            return given is recorded or (
                type(given) is float and given == self._recorded.floats.get(recorded)
            )
        found = self._values.get(id(given))
        return found is not None and self._original(found[1]) is self._original(recorded)

    def _tensor(self, value: Value) -> Any:
        if value not in self._tensors:
            self.uninstall()
            self._tensors[value] = self._shadow(value)
            self.install()
            if self._table.operators.required_grad.get(value):
                self._tensors[value].requires_grad_()
        return self._tensors[value]

    def forward(self, nodes: Sequence[Node]) -> None:
        """Build autograd's graph again. The views of a tensor that gets history later are part of it."""
        unpacked = marks.unpacked(nodes)
        written = {value.base for node in nodes if node.tracked for value in node.writes}
        for node in nodes:
            is_view = node.mode.grad and any(v.base is not v and v.base in written for v in node.outputs)
            if node.op is marks.set_requires_grad:
                self._tensor(node.args[0]).requires_grad_(node.args[1])
            elif torch_private.is_aten(node.op) and (node.tracked or is_view):
                self._run_again(node, unpacked)

    def _run_again(self, node: Node, unpacked: dict[Value, Value]) -> None:
        general = dataclasses.replace(node)
        self._table.put_operands(node, general)
        general.args, general.kwargs = sizes.map_sizes((general.args, general.kwargs), symbolic)
        if node.op is aten.clone.default:
            self._copies[node.args[0]] = node.results
        known = {value: self._tensor(unpacked.get(value, value)) for value in node.inputs}
        self._running = node
        results = evaluator.run_node(general, known)
        self._running = None
        self._tensors.update(ir.pair_results(node.results, results))

    def backward(self) -> None:
        recorded = self._recorded
        roots, wanted = (
            [self._tensor(value) for value in values] for values in (recorded.roots, recorded.wanted)
        )
        gradients: list[Any] = [
            None if value is None else self._tensor(value) for value in recorded.gradients
        ]
        wanted = [tensor for tensor in wanted if tensor.requires_grad]
        torch_autograd.gradients(roots, wanted, gradients, keep=False, create=recorded.creates_graph)
        self._skip()
        if self._pending:
            raise Differs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.detach.default:
            return self._shadow(self._values[id(args[0])][1])
        if op is aten.size.default:  # C++ asks for plain ints
            shape = self._table.spec(self._values[id(args[0])][1]).shape
            if sizes.is_symbolic(shape):
                raise NeedsInt(next(sizes.sizes_in(shape)))
            return shape
        if (node := self._running) is None:
            self._skip()
            args = tuple(
                self._float(op, i, arg) if type(arg) is torch.SymFloat else arg for i, arg in enumerate(args)
            )
            return super().__torch_dispatch__(op, types, args, kwargs)
        if op is node.op:
            return args[0] if node.results is None else ir.substitute(node.results, self._shadow)
        if op is aten.clone.default:  # autograd's, of what is about to be overwritten
            return self._shadow(self._copies[self._values[id(args[0])][1]])
        raise Differs

    def _float(self, op: Any, position: int, number: torch.SymFloat) -> Value:
        """Give the next node a float that is computed from sizes, as `var` has one for its derivative."""
        node, table = self._pending[0], self._table
        if op is not node.op or ops.of(op).floats is None:
            raise Differs
        nodes = table.operators.nodes

        def emit(function: Any, *args: Any, result: Value, may_fail: bool = False) -> Value:
            new = Node(function, sizes.hints(args), {}, result, node.mode, node.place, may_fail=may_fail)
            nodes.insert(nodes.index(node), new)
            table.derive(new, args, {})
            return result

        value = float_operand(number.node.operand, emit)
        node.args = *node.args[:position], value, *node.args[position + 1 :]
        node.may_fail |= ops.of(op).floats is ops.FloatOperand.MUST_FIT
        return value

    def _skip(self) -> None:
        """Derive the next nodes that the shadows' pass does not have."""
        pending, accumulation = self._pending, self._recorded.accumulation
        while pending and (pending[0].op is aten.detach.default or pending[0] in accumulation):
            node = pending.popleft()
            args = node.args
            if node in accumulation:
                args = self._accumulation_operands(node, accumulation[node])
            self._table.derive(node, args, node.kwargs)

    def _accumulation_operands(self, node: Node, leaf: Value) -> tuple[Any, ...]:
        """A new `.grad` is laid out like its leaf. It is the gradient itself only if that is too."""
        wanted, found = self._table.spec(leaf), self._table.spec(node.args[0])
        if node.op is aten.detach.default:
            layouts = [significant_strides(spec.shape, spec.strides) for spec in (wanted, found)]
            bool(layouts[0] == layouts[1])  # which makes the answer a condition
        if node.op is aten.new_empty_strided.default:
            return node.args[0], list(wanted.shape), list(wanted.strides)
        return node.args
