"""Calls of the `_foreach_` and `_fused_` operators, which take lists of tensors and become many nodes."""

from __future__ import annotations

from typing import Any

from ...core.ir import Node
from ...host import torch_private
from ..graph import fused_updates
from . import floats
from .torch_calls import TorchCall


class ForeachCall(TorchCall):
    """The dispatch mode has recorded one node for each element, if it could."""

    def _are_elements(self, nodes: list[Node]) -> bool:
        are_single = all(torch_private.is_aten(node.op) and self.name not in node.name for node in nodes)
        return are_single and len(nodes) == self._length()

    def _length(self) -> int:
        return max(len(arg) for arg in (*self.args, *self.kwargs.values()) if isinstance(arg, (list, tuple)))

    def _derive(self, nodes: list[Node], result: Any) -> bool:
        if self.sizes or not self._are_elements(nodes):
            return super()._derive(nodes, result)
        for node in nodes:
            self.state.sizes.derive(node, node.args, node.kwargs)
        return True

    def _pass_float(self, nodes: list[Node]) -> bool:
        length = self._length()
        follows_int = any(type(number) is int for number in self.followed)
        if follows_int or not self._are_elements(nodes[-length:]):
            return False
        return floats.place_in_call(self.state, self.start, *map(self._element, range(length)))

    def _element(self, index: int) -> list[Any]:
        """The arguments, with only this item of each list."""
        arguments = *self.args, *self.kwargs.values()
        return [arg[index] if isinstance(arg, (list, tuple)) else arg for arg in arguments]


class FusedCall(TorchCall):
    """One step of an optimizer with `fused=True`."""

    def finish(self, result: Any) -> None:
        nodes = self.operators.nodes[self.start :]
        if len(nodes) != 1 or self.sizes or (self.probe and self.probe.finish()):
            return super().finish(result)
        values = {name: self.state.scalars.value(option) for name, option in self.kwargs.items()}
        varying = {name: value for name, value in values.items() if value is not None}
        if self.operators.will_compile and fused_updates.can_open(nodes[0]):
            fused_updates.open_last(self.operators, varying)
        else:
            nodes[0].kwargs |= varying
        return None


def kind_of(name: str) -> type[TorchCall]:
    """The class for a call of the torch function of this name."""
    if name.startswith("_foreach_"):
        return ForeachCall
    return FusedCall if name in fused_updates.NAMES else TorchCall
