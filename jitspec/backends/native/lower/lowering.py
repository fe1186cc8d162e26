"""Turns a graph into segments: runs of statements, with the nodes that are left to torch between them.

Views cost nothing, since the recording knows where each one lies in its base. A tensor object is made
only for a value that torch or the caller gets to see.
"""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch

from ....core import general, ir, ops, sizes
from ....core.ir import Graph, Node, Unsupported, Value, need
from ....host import torch_private
from ..ir.complex_numbers import Parts
from ..ir.expressions import load
from ..ir.statements import Lowered, Segment, Statement, can_decline, can_fail, flattened
from ..ir.views import (
    Buffer,
    InBuffer,
    InFloat,
    InTensor,
    View,
    constant_view,
    may_overlap,
    same_elements,
)
from . import masks
from .builder import Builder
from .lookahead import Lookahead
from .random import open_draws
from .rules import complex_rule_for, rule_for
from .scalars import Scalars
from .storage import Storage, check_supported, laid_out, new_buffer, new_planes

aten = torch.ops.aten


def lower(graph: Graph) -> Lowered:
    return Lowering(masks.open_masks(open_draws(graph))).run()


class Lowering:
    """`given` says where inputs lie that are not tensors of their own."""

    def __init__(self, graph: Graph, given: dict[Value, View] | None = None) -> None:
        need(not graph.verbatim, "the graph reshapes tensors in place, or has some that are not plain")
        self.graph = graph
        self.segments = [Segment()]
        self.storage = Storage(given or {}, lambda copies, base: self._add(copies, self.made_here[base]))
        self.buffers, self.view = self.storage.buffers, self.storage.view
        self.returned = {value.base for value in graph.outputs}
        self.makers: dict[Value, Node] = {}
        self.made_here: dict[Value, Node] = {}  # bases that kernels compute
        # By base, the values that need a tensor object.
        self.exposed: dict[Value, set[Value]] = collections.defaultdict(set)
        self.bumps: collections.Counter[Value] = collections.Counter()
        self.left_to_torch: dict[Node, str] = {}
        self.uninitialised: set[Buffer] = set()
        self.fitting: set[tuple[Buffer, torch.dtype]] = set()  # each float, and a dtype that must hold it
        self.read: set[Buffer] = set()  # by the statements of the last segment
        self.written: set[Buffer] = set()
        self.has_check = False
        self.may_call = True  # whether anything can be left to torch
        # Only a call can give a variable its value. Calls keep their order, and run before the statements of
        # their segment, so nothing that uses a variable gets ahead of the call that defines it.
        self.defining = general.checks(graph).nodes
        self.users: dict[Value, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value].append(node)
        self.lookahead = Lookahead(self.users, self.returned)
        self.scalars = Scalars(self.users, graph.outputs, self.view)

    def kernels_only(self) -> list[Statement]:
        self.may_call = False
        self._all_nodes()
        need(not any(segment.calls for segment in self.segments), "some of it is left to torch")
        return self.segments[0].statements

    def _all_nodes(self) -> None:
        graph = self.graph
        written = {value.base for node in graph.nodes for value in node.writes}
        for node in graph.nodes:
            need(
                all(v.offset is not None or v.base not in written for v in node.outputs),
                "it writes through a view whose place depends on data",
            )
            self._node(node)

    def run(self) -> Lowered:
        graph = self.graph
        self._all_nodes()
        for value in graph.outputs:
            self._expose(value)
        for base, values in self.exposed.items():
            if base in self.made_here:
                self._plan_allocation(base, values)
        visible = {value.base: value for value in graph.outputs if value.versioned}
        visible.update({value: value for value in graph.inputs})
        bumps = {visible[base]: count for base, count in self.bumps.items() if base in visible}
        inputs = {v: self.storage.buffer(v) for v in graph.inputs if v.spec and v.spec.device.type == "cpu"}
        return Lowered(
            graph,
            self.segments,
            self.makers,
            self.buffers,
            inputs,
            bumps,
            self.left_to_torch,
            self.uninitialised,
        )

    def _node(self, node: Node) -> None:
        if node in self.defining:
            return self._leave(node, "the size of its result depends on data")
        outputs = node.outputs
        is_aten = torch_private.is_aten(node.op)
        is_view = outputs and all(value.base is not value and value.offset is not None for value in outputs)
        is_plain = is_aten or node.op in (ir.data_of, torch_private.reinterpret)
        if (is_view and is_plain and not node.writes) or node.op is ir.integer:
            self.makers.update(dict.fromkeys(outputs, node))
            if _pairs_up(node) and outputs[0].base not in self.made_here:
                self._call(Node(_require_even_offset, (outputs[0].base,), mode=node.mode, may_fail=True))
            return
        if node.op is ir.constant:
            self.buffers[outputs[0]] = _constant(node.args[0])
            self.makers[outputs[0]] = node
        else:
            try:
                self._add(self._lower(node, is_aten), node)
            except Unsupported as reason:
                if node.op in masks.RULES:  # torch has no such operator
                    raise
                self._leave(node, str(reason))

    def _leave(self, node: Node, reason: str) -> None:
        if any(value.spec for value in (*node.outputs, *node.inputs)):
            self.left_to_torch[node] = reason
        self._call(node)

    # Kernels

    def _operand(self, value: Value) -> View | int:
        return self.view(value) if value.integer is None else value.integer

    def _lower(self, node: Node, is_aten: bool) -> list[Statement]:
        builder = Builder(self.fitting)
        if self._lower_scalar(builder, node):
            return builder.statements
        fresh = {value: new_buffer(value.spec) for value in node.outputs if value.spec}
        planes: dict[Value, Parts] = {}  # these take the place of fresh buffers
        need(len(fresh) == len(node.outputs) and all(v.base is v for v in fresh), "it has no kernel")
        if node.op is ir.literal:
            out = self.storage.stored(node.results, fresh)
            builder.store(out, out._replace(buffer=_constant(node.args[0])))
        elif node.op is ir.pack:
            self._pack(builder, node, fresh[node.results])
        elif node.op in masks.RULES:
            out = ir.substitute(node.results, lambda value: self.view(value, fresh))
            node.op(builder, out, *ir.substitute(node.args, self.view))
        else:
            need(is_aten, "it has no kernel")
            is_complex = any(map(_is_complex, (*node.inputs, *node.outputs)))
            if is_complex:
                planes = self._apply_complex_rule(builder, node, fresh)
            else:
                self._apply_rule(builder, node, fresh)
        if node.must_finish and any(map(can_decline, flattened(builder.statements))):
            raise Unsupported("its kernel may decline, after an effect that cannot be repeated")
        self.made_here.update({value: self.made_here.get(value, node) for value in fresh})
        self.buffers.update({value: buffer for value, buffer in fresh.items() if value not in planes})
        self.storage.planes.update(planes)
        self.fitting |= builder.fitting
        if not builder.statements:
            self.uninitialised.update(fresh.values(), (p.buffer for z in planes.values() for p in z))
        return builder.statements

    def _pack(self, builder: Builder, node: Node, whole: Buffer) -> None:
        """Have kernels write their results straight into the packed tensor. Anything else is copied there."""
        _, values, offsets = node.args
        # An earlier kernel may run before such a size is known, and so before the tensor can be allocated.
        is_late = any(variable.from_data for variable in sizes.variables_in(whole.size))
        for value, offset in zip(values, offsets, strict=True):
            view = self.storage.stored(value)
            home = InBuffer(whole, 2 * offset if value.spec.dtype.is_complex else offset)
            if view.buffer.is_scratch and value not in self.returned and not is_late:
                view.buffer.home = home
            else:
                part = Buffer(view.dtype, view.buffer.size, home)
                builder.store(view._replace(buffer=part), view)

    def _apply_rule(self, builder: Builder, node: Node, fresh: dict[Value, Buffer]) -> None:
        known = torch_private.signature(node.op)
        named = torch_private.bind(node.op, node.args, node.kwargs)
        builder.in_place = known.written == (0,) and known.name.endswith("_")
        target = node.args[0] if builder.in_place else None
        if _stores_to_out(node):
            builder.in_place, target = True, named.pop("out")
        facts = ops.of(node.op)
        why = "it draws from torch's random generator" if node.draws else "it has no kernel"
        need(facts.native and (builder.in_place or node.outputs), why)
        for value in node.writes:  # reading another operand could otherwise leave the target's planes behind
            self.storage.interleave(value.base)
        operands = [ir.substitute(arg, self._operand) for arg in named.values()]
        if target is not None:
            out = self.view(target)
            _check_writable(out)
            for other in _views_in(operands[1:] if target is node.args[0] else operands):
                # Torch lets some overlaps pass, and its result then depends on the order of its loops.
                is_same = (
                    facts.overwrites and sizes.same(other.shape, out.shape) and same_elements(other, out)
                )
                need(is_same or not may_overlap(other, out), "it reads memory that it also writes")
            if facts.overwrites and out.buffer.is_scratch and out.covers_buffer():
                # A new buffer keeps each one written once, so that the write can be fused.
                fresh[target.base] = Buffer(out.dtype, out.buffer.size)
                out = out._replace(buffer=fresh[target.base])
        else:
            out = ir.substitute(node.results, lambda value: self.view(value, fresh))
        builder.is_alone = self.may_call and target is None and self._is_alone(node)
        builder.lookahead, self.lookahead.node = self.lookahead, node
        rule_for(facts)(builder, out, *operands)
        if target is not None and target.versioned:
            self.bumps[target.base] += 1

    def _is_alone(self, node: Node) -> bool:
        is_fed = any(value.base in self.made_here for value in node.inputs)
        return not is_fed and not any(self.users.get(value) for value in node.outputs)

    def _apply_complex_rule(
        self, builder: Builder, node: Node, fresh: dict[Value, Buffer]
    ) -> dict[Value, Parts]:
        """Returns the planes that it has computed."""
        known, facts, storage = torch_private.signature(node.op), ops.of(node.op), self.storage
        builder.in_place = known.written == (0,) and known.name.endswith("_")
        rule = complex_rule_for(facts)
        need(builder.in_place or (len(node.outputs) == 1 and not known.written), "it has no kernel")
        result = node.args[0] if builder.in_place else node.outputs[0]
        check_supported(result.tensor)

        def operand(value: Value) -> View | Parts | int:
            return storage.resolved(builder, value) if value.integer is None else value.integer

        named = torch_private.bind(node.op, node.args, node.kwargs)
        operands, planes = [ir.substitute(arg, operand) for arg in named.values()], {}
        if builder.in_place:
            need(
                result.tensor.dtype.is_complex and not result.tensor.trait,
                "it writes through a real or lazy view",
            )
            aliases = [value for value in node.inputs[1:] if value.base is result.base]
            need(
                not aliases or (facts.overwrites and aliases == [result]),
                "it reads memory that it also writes",
            )
            out = operands[0]
            _check_writable(out.real)
            if facts.overwrites and result.base in storage.planes and out.real.covers_buffer():
                planes[result.base] = new_planes(result.base.tensor)  # so that each is written once
                out = Parts(
                    *(v._replace(buffer=p.buffer) for v, p in zip(out, planes[result.base], strict=True))
                )
        elif not result.tensor.dtype.is_complex:
            out = self.view(result, fresh)
        elif facts.stores_pairs and result in self.returned:
            out = Parts.of_pairs(storage.stored(result, fresh))
        else:
            out = planes[result] = new_planes(result.tensor)
        builder.is_alone = self.may_call and not builder.in_place and self._is_alone(node)
        rule(builder, out, *operands)
        if builder.in_place and result.versioned:
            self.bumps[result.base] += 1
        return planes

    def _lower_scalar(self, builder: Builder, node: Node) -> bool:
        """Lower a check, `.item()` or Python's arithmetic on its result. None needs a tensor object."""
        if node.op is aten._assert_async.msg or node.op is aten._assert_async.default:
            builder.require(load(self.view(node.args[0])).to(torch.bool))
            return True
        if node.op is aten._linalg_check_errors.default:
            builder.require(load(self.view(node.args[0])).eq(0))
            return True
        if node.op is aten.equal.default:
            return self.scalars.compare(builder, node)
        if node.op is aten._local_scalar_dense.default:
            base = node.args[0].base
            is_computed = base in self.made_here or self.buffers.get(base) in self.written
            is_lowered = self.scalars.read(builder, node, is_computed)
        else:
            is_lowered = self.scalars.lower(builder, node)
        if is_lowered and node.results in self.scalars.stored:
            self.buffers[node.results] = self.scalars.stored[node.results].buffer
        return is_lowered

    def _add(self, statements: list[Statement], node: Node) -> None:
        for statement in statements:
            for part in (statement, *flattened([statement])):
                part.origin = (node,)
            self.read.update(statement.reads)
            self.written.update(statement.writes)
            self.has_check |= can_fail(statement)
        self.segments[-1].statements += statements

    # Calls

    def _expose(self, value: Value) -> None:
        """Torch or the caller sees this value, so it needs a real object."""
        if value.spec is not None:
            self.exposed[value.base].add(value)
            if value.base in self.made_here:
                self.storage.buffer(value.base).home = InTensor(value.base)
        elif value in self.scalars.stored:  # a kernel fills in a float that has just been made
            self.buffers[value].home = InFloat(value)
            self.makers[value] = Node(operator.neg, (0.0,), results=value)

    def _call(self, node: Node) -> None:
        """Leave a node to torch. It moves ahead of the statements so far if it does not depend on them."""
        for value in node.inputs:
            self._expose(value)
        if self._must_wait(node):
            self.segments.append(Segment())
            self.read, self.written, self.has_check = set(), set(), False
        self.segments[-1].calls.append(node)

    def _must_wait(self, node: Node) -> bool:
        """Whether a call has to come after the statements of the last segment."""
        if node.in_order:
            return bool(self.segments[-1].statements)
        reads = [self.buffers.get(value.base) for value in node.inputs]
        writes = [self.buffers.get(value.base) for value in node.writes]
        if not (self.written.isdisjoint(reads) and self.read.isdisjoint(writes)):
            return True
        if node.draws and self.has_check:  # if the check fails, the call may go on without using the RNG
            return True
        if node.unsure and self.has_check and not torch_private.is_aten(node.op):  # a whole call may warn
            return True
        if torch_private.is_aten(node.op) or not any(value.spec for value in (*node.inputs, *node.outputs)):
            return False
        if isinstance(node.op, torch_private.OPERATOR_WRAPPERS):  # a custom operator may touch anything
            return bool(self.segments[-1].statements)
        # It may read an input's memory through another object, such as a NumPy array.
        return any(isinstance(buffer.home, InTensor) for buffer in self.written)

    def _plan_allocation(self, base: Value, values: set[Value]) -> None:
        """Say how to allocate the tensor that kernels write `base` to. `values` are its visible aliases."""
        buffer, allocated = self.buffers[base], base
        mode = self.made_here[base].mode._replace(grad=self.graph.mode.grad)
        (only, *others) = values
        is_placed = only.offset is not None and not only.tensor.trait
        if not others and only is not base and is_placed:  # nobody else can see its base
            spec = only.tensor
            if laid_out(buffer, spec, only.offset or 0).covers_buffer():
                buffer.home, allocated = InTensor(only), only
            elif spec.dtype is base.tensor.dtype:
                args = base, spec.shape, spec.strides, only.offset
                self.makers[only] = Node(torch_private.reinterpret, args, results=only, mode=mode)
        self.makers[allocated] = allocation(allocated, mode)


def allocation(value: Value, mode: ir.Mode) -> Node:
    spec = value.tensor
    return Node(torch_private.empty_strided, (spec.shape, spec.strides, spec.dtype), results=value, mode=mode)


def _stores_to_out(node: Node) -> bool:
    """Whether it is `torch.add(x, y, out=z)` or the like, and neither casts its result nor resizes `z`."""
    out = node.kwargs.get("out")
    if type(out) is not Value or node.outputs or not node.args or type(node.args[0]) is not Value:
        return False
    first = node.args[0].spec
    if first is None or not sizes.same(first.shape, out.tensor.shape):
        return False
    is_pointwise = "pointwise" in torch_private.signature(node.op).tags
    return is_pointwise and all(value.spec.dtype is out.tensor.dtype for value in node.inputs if value.spec)


def _is_complex(value: Value) -> bool:
    """Whether it is complex, or has the negative bit that the imaginary part of a conjugate has."""
    return value.spec is not None and (value.spec.dtype.is_complex or value.spec.trait == "neg")


def _pairs_up(view: Node) -> bool:
    """Whether it takes a complex view of a real tensor."""
    result = view.outputs[0]
    return result.spec is not None and result.spec.dtype.is_complex and not view.args[0].spec.dtype.is_complex


def _require_even_offset(tensor: torch.Tensor) -> None:
    """`view_as_complex` raises for an odd storage offset, which no key holds."""
    if tensor.storage_offset() % 2 and not tensor.is_complex():
        raise ir.Diverged


def _check_writable(out: View) -> None:
    is_expanded = not all(s or n < 2 for n, s in zip(out.shape, out.strides, strict=True))
    need(not is_expanded, "it writes to an expanded tensor")


def _views_in(operands: list[Any]) -> list[View]:
    groups = [operand if type(operand) in (list, tuple) else [operand] for operand in operands]
    return [item for group in groups for item in group if type(item) is View]


def _constant(tensor: torch.Tensor) -> Buffer:
    return constant_view(torch.view_as_real(tensor) if tensor.is_complex() else tensor).buffer
