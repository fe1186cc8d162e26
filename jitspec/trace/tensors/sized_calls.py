"""What a call into torch has to do where sizes vary: answer with sizes, derive its nodes, or pin."""

from __future__ import annotations

import operator
from typing import Any

import torch

from ...core import ir
from ...core.ir import Node, need
from ...core.ops import Call
from ...host import torch_private
from ..graph import padding
from ..sizes import composites
from ..sizes.rerun import Rerun
from . import size_queries
from .whole_calls import READS_DATA, SEQUENCES, WholeCall

aten = torch.ops.aten

_POINTWISE_OPERATORS = {
    getattr(operator, prefix + name)
    for name in "add sub mul truediv floordiv mod pow xor lshift rshift".split()
    for prefix in ("", "i")
} | {getattr(operator, name) for name in "and_ or_ iand ior lt le gt ge eq ne".split()}


class SizedCall(WholeCall):
    """The part of `TorchCall` that fills in the size table."""

    def _answer(self) -> Any:
        """What it will return, if that is made of sizes."""
        table = self.state.sizes
        if (general := table.spec_of(self.tensors[0])) is None or self.followed:
            return None
        options = [*self.args, *self.kwargs.values()][1:]
        with table.conditions:
            answer = size_queries.answer(general, self.name, options)
        if answer is not None:
            self.state.use(self.sizes)
        elif self.name in ("size", "stride", "numel", "nelement", "__len__"):
            table.pin_all()  # a free stride may come from any size
        return answer

    def _has_sizes(self, nodes: list[Node]) -> bool:
        table = self.state.sizes
        if not table.is_active:
            return False
        values = [*map(self.operators.value, self.tensors), *(nodes[0].inputs if nodes else ())]
        return (
            bool(self.sizes)
            or any(map(table.is_general, values))
            or (table.variation.data and any(node.unsure for node in nodes))
        )

    def _derive(self, nodes: list[Node], result: Any) -> bool:
        """Find out how its operators depend on the sizes. Returns False if torch cannot say."""
        table = self.state.sizes
        if self.sizes and self.facts.call in READS_DATA:
            number, *others = self.sizes
            is_data = not others and all(number is not option for option in self.kwargs.values())
            return is_data and composites.literal(table, self.state.scalars.size(number), nodes)
        main = [node for node in nodes if node.op is not aten.detach.default]
        if self.facts.derives and not self.followed and (args := self._by_position()):
            derive = getattr(composites, self.facts.derives)
            if derive(table, self._general_operand(args), main):
                table.cover(nodes)
                return True
        if not self.sizes and main and self._is_direct(main[0]) and all(n.op is ir.expect for n in main[1:]):
            table.cover(nodes[: nodes.index(main[0])])
            table.derive(main[0], main[0].args, main[0].kwargs)
            table.cover(nodes)
            return True
        is_indexing = self.facts.call in (Call.GET_ITEM, Call.SET_ITEM)
        call = Rerun(self.function, self.args, self.kwargs, self.state.scalars.size, is_indexing)
        return call.derive(table, nodes, result)

    def _by_position(self) -> list[Any]:
        """Its arguments in the order of its operator's schema, or none if that order is not known."""
        if not self.kwargs:
            return list(self.args)
        packet = getattr(aten, self.name, None)
        if packet is None or packet.overloads() != ["default"] or not self.args:
            return []
        return list(torch_private.bind(packet.default, tuple(self.args), self.kwargs).values())

    def _is_direct(self, node: Node) -> bool:
        """Whether the call handed its arguments straight to this operator."""
        if not torch_private.is_aten(node.op):
            return False
        known = torch_private.signature(node.op)
        if "pointwise" in known.tags:
            return self.function in _POINTWISE_OPERATORS or known.name == self.name
        name = self.name.removesuffix("_") if self.facts.in_place_is_view else self.name
        return known.name == name and not torch_private.has_composite_overload(node.op)

    def _can_be_whole(self, nodes: list[Node], returned: list[torch.Tensor]) -> bool:
        """Whether the call will return and write tensors in the same way at other sizes."""
        made = {value for node in nodes for value in node.outputs}
        written = {value.base for node in nodes for value in node.writes}
        values = [self.operators.value(tensor) for tensor in returned]
        is_plain = not torch_private.any_autocast() and not self.has_foreign_sequence
        return is_plain and all(value.base in made or value.base in written for value in values)

    def _derive_or_pin(self, nodes: list[Node], result: Any) -> None:
        if not self._derive(nodes, result):
            self._pin_sizes(nodes)

    def _pin_sizes(self, nodes: list[Node]) -> None:
        table = self.state.sizes
        if table.is_active:
            self._pin_arguments()
            table.pin([node.outputs for node in nodes])
            table.covered.update(nodes)

    def _finish_twin(self, nodes: list[Node], result: Any) -> None:
        """Dense operators stand for a call on nested tensors: see `graph/padding.py`."""
        table = self.state.sizes
        if not table.is_active:
            return
        for node in nodes:
            if padding.makes_nested([node]):
                table.covered.add(node)  # it pins its sizes only if it is still there at the end
            else:
                table.derive(node, node.args, node.kwargs)
        for argument in (*self.args, *self.kwargs.values()):
            if isinstance(argument, SEQUENCES):  # the shape to pad to, which has to stay that of the twin
                with table.conditions:
                    shape = table.spec(self.operators.value(result)).shape
                    need(tuple(self._general_operand(argument)) == shape, "it pads to another shape")

    def _general_operand(self, obj: Any) -> Any:
        if isinstance(obj, SEQUENCES):
            return (tuple if isinstance(obj, tuple) else list)(map(self._general_operand, obj))
        size = self.state.scalars.size(obj)
        return self._operand(obj) if size is None else size
