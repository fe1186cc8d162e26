"""Tells a rule about the layers around its operator, for choices that affect only speed."""

from __future__ import annotations

from collections.abc import Container, Mapping

from ....core import ops
from ....core.ir import Node, Value
from ....host import torch_private

MAX_STEPS = 8  # elementwise operators to look through


class Lookahead:
    def __init__(self, users: Mapping[Value, list[Node]], returned: Container[Value]) -> None:
        self._users, self._returned = users, returned
        self._given_channels_last: set[Node] = set()
        self.node: Node | None = None  # the one that is being lowered

    def next_layers(self) -> list[Node]:
        """What reads the result after any elementwise operators and batch norms."""
        return self.layers_after(self.node) if self.node else []

    def layers_after(self, node: Node) -> list[Node]:
        """The list is empty if the caller gets one of the tensors on the way."""
        values, layers = node.outputs[:1], []
        for _ in range(MAX_STEPS):
            if any(value in self._returned for value in values):
                return []
            readers = dict.fromkeys(reader for value in values for reader in self._users.get(value, ()))
            layers += [reader for reader in readers if not _is_elementwise(reader)]
            values = [value for reader in readers if _is_elementwise(reader) for value in reader.outputs[:1]]
        return layers

    def give_channels_last(self, layers: list[Node]) -> None:
        """Note that the input of these layers is computed with its channels last."""
        self._given_channels_last.update(layers)

    @property
    def gets_channels_last(self) -> bool:
        return self.node in self._given_channels_last


def _is_elementwise(node: Node) -> bool:
    if not torch_private.is_aten(node.op):
        return False
    facts = ops.of(node.op)
    return facts.overwrites or str(facts.native).startswith("pointwise.") or "batch_norm" in node.name
