"""The autograd nodes of a compiled entry.

The entry's native code computes all outputs first, with autograd off. Its epilogue then attaches one
node for each piece. What a backward pass needs of the intermediates lies in one tensor for each dtype.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch, effects, ir, passes
from ..backends import native, replay
from ..backends.native.builder import need
from ..ir import Graph, Node, Trace, Value
from ..spec import TensorSpec, extent
from . import joint
from .joint import NO_GRAD, Backward, Joint
from .pieces import Pieces, Walk, run

ALIGNMENT = 16  # elements


class Compiled:
    """A graph as a function of a tuple: native, or replayed for tensors that kernels cannot take."""

    def __init__(self, graph: Graph) -> None:
        self.program = native.compile_graph(graph)
        self._replay = functools.cache(lambda: replay.compile_graph(graph, undoes=False))

    def __call__(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        try:
            return self.program.run(inputs, None)
        except ir.Diverged:
            return self._replay()(*inputs)


class Start:
    """What a call began with, for a backward pass that must itself be differentiable."""

    __slots__ = ("inputs", "random_state", "versions")

    def __init__(self, inputs: tuple[Any, ...], unsaved: tuple[torch.Tensor, ...], random_state: Any) -> None:
        self.inputs, self.random_state = inputs, random_state
        self.versions = [(tensor, _torch.version(tensor)) for tensor in unsaved]

    def is_intact(self) -> bool:
        return bool(self.inputs) and all(
            _torch.version(tensor) == version for tensor, version in self.versions
        )

    def recompute(self, function: Callable[[list[Any]], Any]) -> Any:
        """Call `function` on the inputs, with the random stream that the forward pass had."""
        if not self.is_intact():
            raise RuntimeError(
                "create_graph=True needs a jitted call's inputs, which have been changed or freed"
            )
        restore = effects.checkpoint((), (torch.default_generator,))
        try:
            if self.random_state is not None:
                torch.default_generator.set_state(self.random_state)
            with _torch.without_autocast():
                return function(list(self.inputs))
        finally:
            restore()


_RELEASED = Start((), (), None)


def fresh_entry(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that a gradient can be taken for, also if the original has been frozen since."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


class Piece:
    def __init__(self, pieces: Pieces, backward: Backward, graph: Graph) -> None:
        self.pieces, self.label = pieces, backward.label
        self.exits, self.entries = backward.exits, backward.entries
        self.compiled = Compiled(graph)
        self._tangents = [value.tensor for value in graph.inputs[: len(self.exits)]]

    def gradients(
        self, tangents: tuple[Any, ...], saved: tuple[torch.Tensor, ...], start: Start
    ) -> tuple[Any, ...]:
        given = [
            torch.zeros(spec.shape, dtype=spec.dtype, device="cpu") if tangent is None else dense(tangent)
            for tangent, spec in zip(tangents, self._tangents, strict=True)
        ]
        if torch.is_grad_enabled():
            return start.recompute(lambda inputs: self._differentiable_gradients(inputs, given))
        return self.compiled((*given, *saved))

    def _differentiable_gradients(self, inputs: list[Any], tangents: list[torch.Tensor]) -> tuple[Any, ...]:
        graph = self.pieces.graph
        changed, _ = graph.at_stake(graph.nodes)
        inputs = [t.clone() if value in changed else t for value, t in zip(graph.inputs, inputs, strict=True)]
        inputs = [
            fresh_entry(t) if v.spec and v.spec.requires_grad else t
            for v, t in zip(graph.inputs, inputs, strict=True)
        ]
        walk = Walk(self.pieces, inputs, fresh_entry, run, run)
        outputs, entries = [walk.roots[value] for value in self.exits], walk.entries[self.label]
        return _torch.gradients(outputs, [entries[value] for value in self.entries], tangents, create=True)


def dense(tangent: torch.Tensor) -> torch.Tensor:
    return tangent.contiguous() if tangent.layout is torch.strided else tangent.to_dense()


def take_start(ctx: Any) -> tuple[tuple[torch.Tensor, ...], Start]:
    """A node's saved tensors and its `Start`, which it lets go of when torch frees the former."""
    saved, start = ctx.saved_tensors, ctx.start  # raises in a second backward pass
    if not _torch.keeps_graph():
        ctx.start = _RELEASED
    return saved, start


class JitspecFunction(torch.autograd.Function):
    """Gives history to tensors that are already computed. `call` is (piece, those tensors, saved, start)."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *entries: torch.Tensor) -> Any:
        ctx.piece, exits, saved, ctx.start = call
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return exits

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        piece, (saved, start) = ctx.piece, take_start(ctx)
        for tangent in tangents:
            if tangent is not None:
                return None, *piece.gradients(tangents, saved, start)
        return (None,) * (1 + len(piece.entries))


attach = _torch.direct_apply(JitspecFunction)


def differentiable(trace: Trace) -> tuple[Trace, list[native.Program]]:
    """A trace whose graph autograd does not see, and whose epilogue gives the outputs their history."""
    graph, recorded = trace.graph, joint.record(trace.graph)
    pieces, renamed = recorded.pieces, recorded.renamed
    generators = graph.at_stake(graph.nodes)[1]
    need(all(generator is torch.default_generator for generator in generators), "it uses its own generator")
    tracked = [value for value in graph.outputs if pieces.root(value) in recorded.differentiable]
    ends = {root: renamed.get(root, root) for value in tracked if (root := pieces.root(value))}
    outputs = [*ends.values(), *(renamed[value] for value in graph.outputs if value not in tracked)]
    holders, packing = _find_holders(recorded, graph.inputs + outputs)
    forward, state = [*recorded.forward, *packing], None
    if generators:
        state = Value()
        forward.insert(0, Node(torch.default_generator.get_state, (), results=state, mode=graph.mode))
    held = {holder for holder, _ in holders.values()}
    changed, _ = graph.at_stake(graph.nodes)
    unsaved = tuple(v for v in graph.inputs if v.spec and v not in held and v not in changed)
    start = Node(Start, (tuple(graph.inputs), unsaved, state), results=Value())
    epilogue, programs = [start], []
    final = {value: renamed[value] for value in graph.outputs if value not in tracked}  # by original value
    for backward in recorded.backwards:
        own = {value: holders[value] for value in backward.saved}
        piece = Piece(
            pieces, backward, passes.optimise(joint.rebased(backward.graph, len(backward.exits), own))
        )
        programs.append(piece.compiled.program)
        exits = tuple(ends.get(value) or _edge(epilogue, value.tensor) for value in backward.exits)
        call = piece, exits, _saved_tensors(epilogue, own, graph.inputs), start.results
        results = tuple(Value() for _ in exits)
        epilogue.append(Node(attach, (call, *(final.get(v, v) for v in backward.entries)), results=results))
        final.update(zip(backward.exits, results, strict=True))
    views = passes.drop_unused(
        Graph([], list(dict.fromkeys(pieces.views.values())), tracked, graph.mode)
    ).nodes
    for node in views + trace.epilogue:
        args, kwargs = ir.substitute((node.args, node.kwargs), lambda value: final.get(value, value))
        epilogue.append(dataclasses.replace(node, args=args, kwargs=kwargs))
    outputs += [node.results for node in packing] + [state] * bool(state)
    outputs = [value for value in dict.fromkeys(outputs) if value not in graph.inputs]
    computed = passes.drop_unused(dataclasses.replace(graph, nodes=forward, outputs=outputs))
    result = ir.substitute(trace.result, lambda value: final.get(value, value))
    return dataclasses.replace(trace, graph=computed, epilogue=epilogue, result=result), programs


def _saved_tensors(
    epilogue: list[Node], holders: dict[Value, tuple[Value, int]], inputs: list[Value]
) -> tuple[Value, ...]:
    """Where eager saves a view of an input, that view keeps the storage even if `.data` is replaced."""
    viewed = {holder for value, (holder, _) in holders.items() if value.tensor[1:3] != holder.tensor[1:3]}
    saved = {holder: holder for holder, _ in holders.values()}
    for holder in saved:
        if holder in viewed and holder in inputs:
            saved[holder] = Value()
            epilogue.append(Node(torch.Tensor.detach, (holder,), results=saved[holder]))
    return tuple(saved.values())


def _edge(epilogue: list[Node], spec: TensorSpec) -> Value:
    """A tensor that only carries a gradient from one node to another, so it needs no data."""
    epilogue.append(
        Node(_torch.empty_strided, (spec.shape, (0,) * len(spec.shape), spec.dtype), results=Value())
    )
    return epilogue[-1].results


def _find_holders(recorded: Joint, visible: list[Value]) -> tuple[dict[Value, tuple[Value, int]], list[Node]]:
    """Where each saved value lies, and the nodes that pack the intermediates.

    An input or output is saved as itself, so that autograd notices when it is changed in place.
    """
    tensors = {value.base: value for value in reversed(visible) if value.spec}
    holders: dict[Value, tuple[Value, int]] = {}
    packed: dict[torch.dtype, tuple[Value, dict[Value, int]]] = {}
    sizes: dict[torch.dtype, int] = {}
    for value in (value for backward in recorded.backwards for value in backward.saved):
        need(value.offset is not None, "it saves a reinterpreted tensor")
        spec, offset, holder = value.tensor, value.offset or 0, tensors.get(value.base)
        if holder is not None:
            start, size = holder.offset or 0, extent(*holder.tensor[1:3])
            if start <= offset and offset + extent(spec.shape, spec.strides) <= start + size:
                holders[value] = holder, offset - start
                continue
        if spec.dtype not in packed:
            packed[spec.dtype], sizes[spec.dtype] = (Value(), {}), 0
        pack, places = packed[spec.dtype]
        if value.base not in places:
            places[value.base], size = sizes[spec.dtype], extent(*value.base.tensor[1:3])
            sizes[spec.dtype] += size + -size % ALIGNMENT
        holders[value] = pack, places[value.base] + offset
    nodes = []
    for dtype, (pack, places) in packed.items():
        pack.spec = joint.gradient_spec(next(iter(places)).tensor._replace(shape=(sizes[dtype],)))
        args = sizes[dtype], list(places), tuple(places.values())
        nodes.append(Node(ir.pack, args, results=pack, mode=NO_GRAD))
    return holders, nodes
