"""How the plain loop's final carry is tied to other tensors. The results of a native loop are all new.

The body that these classes get is the recorded step, whose outputs are clones of what it returned.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch

from .. import _torch, ir, passes
from ..guards import Permanent
from ..ir import Graph, Node, Value
from ..spec import contiguous_strides
from .routine import Scan


class Ending(Permanent):
    """What `scan` has to do after a loop over this step.

    Attributes:
        constant: The positions in the carry that the step hands on as they came.
        has_aliases: Whether another tensor in the carry shares memory with an input or with a second one.
        tail: The way to end a loop that needs a gradient without running a whole step, if there is one.
    """

    def __init__(self, body: Graph, loop: Scan) -> None:
        makers = {value: node for node in body.nodes for value in node.outputs}
        returned: list[Value] = [makers[value].args[0] for value in body.outputs]
        self._old, carry = body.inputs[: loop.carried], returned[: loop.carried]
        self.constant = tuple(i for i, value in enumerate(carry) if value is self._old[i])
        new = {i: value for i, value in enumerate(carry) if i not in self.constant}
        bases = [value.base for value in new.values()]
        self.has_aliases = len(set(bases)) < len(bases) or any(base in body.inputs for base in bases)
        self._alias_steps = max(self._age(new, i) for i in new) if self.has_aliases else 0
        self.tail = None
        if body.mode.grad and not self.has_aliases:
            self.tail = Tail.of(body, loop, returned, [v for v in new.values() if _is_differentiable(v)])

    def _age(self, new: dict[int, Value], position: int) -> float:
        """How many steps ago the tensor at this position entered the carry. Infinite if it goes round."""
        for age in range(1, len(self._old) + 2):
            if position not in new or new[position].base not in self._old:
                return age
            position = self._old.index(new[position].base)
        return math.inf

    def plan(self, count: int, operands: list[Any]) -> tuple[int, Tail | None]:
        """How many of `count` steps a loop can take, and the tail for its last. The rest must run singly."""
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands):
            return (count, self.tail) if self.tail else (int(max(count - max(self._alias_steps, 1), 0)), None)
        return int(max(count - self._alias_steps, 0)), None


@dataclasses.dataclass(eq=False)
class Tail(Permanent):
    """The operators of a step that read its new carry, such as `h = gate * c.tanh()` in an LSTM.

    For the last step they run again under autograd, so that their gradients pass through the final carry.
    """

    loop: Scan  # also carries out the last step's `extras`
    extras: list[Value]  # what else the operators read of the step
    nodes: list[Node]
    carry: list[Value]
    inputs: list[Value]  # the row of `xs`, and what the step captures
    rows: list[tuple[int, Value]]  # by position in `y`, those that are in the carry or come from it

    @staticmethod
    def of(body: Graph, loop: Scan, returned: list[Value], sources: list[Value]) -> Tail | None:
        step = passes.drop_unused(dataclasses.replace(body, outputs=returned)).nodes
        settled = max((i for i, node in enumerate(step, 1) if node.writes), default=0)
        nodes, reached = _reached_from(sources, step[settled:])
        carried, inputs = loop.carried, body.inputs[loop.carried :]
        read = [value for node in nodes for value in node.inputs]
        at_hand = {*reached, *inputs, *returned[:carried]}
        extras = [value for value in dict.fromkeys(read) if value not in at_hand]
        # An extra that did not depend on the carry would keep the loop's backward pass from being native.
        recurrent = _reached_from(filter(_is_differentiable, body.inputs[:carried]), step)[1]
        is_repeatable = (
            all(isinstance(node.op, _torch.Operator) and node.mode == body.mode for node in nodes)
            and not any(node.draws or body.autocast for node in nodes)
            and all(value.spec for value in read)
            and all(value in recurrent or value.base in recurrent for value in extras)
        )
        if not is_repeatable or any(_is_read_early(source, step[:settled]) for source in sources):
            return None
        rows = [(column, value) for column, value in enumerate(returned[carried:]) if value in reached]
        loop = _carrying(extras, body, loop) if extras else loop
        return Tail(loop, extras, nodes, returned[:carried], inputs, rows)

    def placeholders(self) -> list[torch.Tensor]:
        """What the loop starts with in place of the extras."""
        specs = [value.tensor for value in self.extras]
        return [torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device) for spec in specs]

    def finish(self, carry: list[Any], inputs: list[Any], ys: list[Any], last: int) -> tuple[Any, Any]:
        """The final carry and `ys`, from the loop's. `inputs` are the last step's, and `last` is its row."""
        known = dict(zip([*self.inputs, *self.carry, *self.extras], [*inputs, *carry], strict=True))
        for node in self.nodes:
            args, kwargs = ir.substitute((node.args, node.kwargs), lambda value: known[value])
            for value, tensor in ir.pair_results(node.results, node.op(*args, **kwargs)):
                known[value] = tensor
        for column, value in self.rows:
            ys[column] = ys[column].select_scatter(known[value], 0, last)
        return [known[value] for value in self.carry], ys


def _is_differentiable(value: Value) -> bool:
    return value.tensor.dtype.is_floating_point or value.tensor.dtype.is_complex


def _reached_from(sources: Iterable[Value], nodes: list[Node]) -> tuple[list[Node], set[Value]]:
    """The nodes that depend on the sources, and the values that do, with the sources."""
    found, reached = [], set(sources)
    for node in nodes:
        if any(value in reached or value.base in reached for value in node.inputs):
            found.append(node)
            reached.update(node.outputs, [value.base for value in node.writes])
    return found, reached


def _is_read_early(source: Value, nodes: list[Node]) -> bool:
    """Whether one of these nodes reads the source other than to write to it."""
    return any(
        value.base is source.base and value not in node.writes for node in nodes for value in node.inputs
    )


def _carrying(extras: list[Value], body: Graph, loop: Scan) -> Scan:
    """The same loop with these values at the end of its carry, where the next step ignores them."""
    specs = [
        v.tensor._replace(strides=contiguous_strides(v.tensor.shape), requires_grad=False) for v in extras
    ]
    unused, copies = [Value(spec) for spec in specs], [Value(spec) for spec in specs]
    options = {"memory_format": torch.contiguous_format}
    nodes = [
        Node(torch.ops.aten.clone.default, (value,), options, copy, body.mode)
        for value, copy in zip(extras, copies, strict=True)
    ]
    carried = loop.carried
    wider = dataclasses.replace(
        body,
        inputs=[*body.inputs[:carried], *unused, *body.inputs[carried:]],
        nodes=body.nodes + nodes,
        outputs=[*body.outputs[:carried], *copies, *body.outputs[carried:]],
    )
    return Scan(wider.copy(), carried + len(extras), loop.scanned, loop.reverse)
