"""Says which operator of a forward graph keeps its backward pass from being compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..core.ir import Node, Unsupported
from ..host import signals


class Obstacle(Unsupported):
    """The rest of the graph may be compiled if this node is left to autograd."""

    def __init__(self, reason: str, node: Node) -> None:
        super().__init__(reason)
        self.node = node


@contextlib.contextmanager
def blamed_on(node: Node | None) -> Iterator[None]:
    """An error in here is an obstacle in this node, if there is one."""
    try:
        yield
    except Exception as error:
        signals.pass_on(error)
        if node is None or isinstance(error, Obstacle):
            raise
        is_explained = isinstance(error, Unsupported)  # otherwise torch has raised on the stand-ins
        reason = str(error) if is_explained else f"the derivative of {node.name} cannot be recorded"
        raise Obstacle(reason, node) from error
