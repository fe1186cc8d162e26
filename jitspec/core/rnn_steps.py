"""The time loop of a recurrent layer as one operator, and its derivative as another.

Torch dispatches a layer step by step, so what a backward pass through it records holds for one length only.
These operators have shape rules and kernels like any of torch's, and so hold for all.

A *history* has a state before and after each step: one row more than the sequence, in the order of time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..host import torch_autograd, torch_private
from .recurrent import CELLS

_library = torch.library.Library(torch_private.OWN_NAMESPACE, "FRAGMENT")
# `ih` and `hh` are the matmuls on the input and on `h`, for all steps. It returns each state's history, and
# then `hh`, which has no gradient.
_library.define(
    "rnn_steps(Tensor ih, Tensor[] first, Tensor weight, Tensor? bias, str cell, bool reverse) -> Tensor[]"
)
# From the gradients of the histories, those of `ih`, of `hh` and of each first state.
_library.define(
    "rnn_steps_backward(Tensor ih, Tensor hh, Tensor[] histories, Tensor[] gradients, Tensor weight,"
    " str cell, bool reverse) -> Tensor[]"
)
_operators = getattr(torch.ops, torch_private.OWN_NAMESPACE)
steps, steps_backward = _operators.rnn_steps.default, _operators.rnn_steps_backward.default


class Step(NamedTuple):
    """What a cell's derivative is computed from: tensors, or the expressions of a kernel."""

    ih: Sequence[Any]  # by gate
    hh: Sequence[Any]
    before: Sequence[Any]  # by state
    after: Sequence[Any]
    gradients: Sequence[Any]  # of `after`
    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    where: Callable[[Any, Any, Any], Any]


class StepGradients(NamedTuple):
    ih: Sequence[Any]
    hh: Sequence[Any]
    h: Any = None  # the part that does not come through `hh`, if there is one
    c: Any = None


def _rnn_tanh(step: Step) -> StepGradients:
    gates = [step.gradients[0] * (1 - step.after[0] * step.after[0])]
    return StepGradients(gates, gates)


def _rnn_relu(step: Step) -> StepGradients:
    gates = [step.where(step.after[0] <= 0, 0, step.gradients[0])]
    return StepGradients(gates, gates)


def _gru(step: Step) -> StepGradients:
    ih, hh, (d_h,) = step.ih, step.hh, step.gradients
    reset, update = step.sigmoid(ih[0] + hh[0]), step.sigmoid(ih[1] + hh[1])
    new = step.tanh(ih[2] + reset * hh[2])
    d_new = (d_h - d_h * update) * (1 - new * new)
    d_reset = d_new * hh[2] * (1 - reset) * reset
    d_update = d_h * (step.before[0] - new) * (1 - update) * update
    return StepGradients([d_reset, d_update, d_new], [d_reset, d_update, d_new * reset], h=d_h * update)


def _lstm(step: Step) -> StepGradients:
    i, f, g, o = (a + b for a, b in zip(step.ih, step.hh, strict=True))
    i, f, g, o = step.sigmoid(i), step.sigmoid(f), step.tanh(g), step.sigmoid(o)
    (d_h, d_c), squashed = step.gradients, step.tanh(step.after[1])
    d_c = d_c + d_h * o * (1 - squashed * squashed)
    gates = [
        d_c * g * (1 - i) * i,
        d_c * step.before[1] * (1 - f) * f,
        d_c * i * (1 - g * g),
        d_h * squashed * (1 - o) * o,
    ]
    return StepGradients(gates, gates, c=d_c * f)


DERIVATIVES = {"rnn_tanh": _rnn_tanh, "rnn_relu": _rnn_relu, "gru": _gru, "lstm": _lstm}


def _in_order(rows: Sequence[Any], reverse: bool) -> list[Any]:
    """From the order of time to that of the steps, or back."""
    return list(rows[::-1] if reverse else rows)


def _forward(
    ih: Tensor, first: list[Tensor], weight: Tensor, bias: Tensor | None, cell: str, reverse: bool
) -> list[Tensor]:
    states, hh = [tuple(first)], []
    for row in _in_order(ih.unbind(), reverse):
        hh.append(F.linear(states[-1][0], weight, bias))
        states.append(CELLS[cell](row, hh[-1], states[-1]))
    sequences = *zip(*states, strict=True), hh
    return [torch.stack(_in_order(rows, reverse)).contiguous() for rows in sequences]


def _backward(
    ih: Tensor,
    hh: Tensor,
    histories: list[Tensor],
    gradients: list[Tensor],
    weight: Tensor,
    cell: str,
    reverse: bool,
) -> list[Tensor]:
    def by_step(parts: Sequence[Tensor]) -> list[Any]:
        return _in_order(list(zip(*[part.unbind() for part in parts], strict=True)), reverse)

    gates = weight.shape[0] // weight.shape[1]
    ih_rows, hh_rows = by_step(ih.chunk(gates, 2)), by_step(hh.chunk(gates, 2))
    states, given = by_step(histories), by_step(gradients)
    carry, d_ih, d_hh = given[-1], [], []
    for n in reversed(range(len(ih_rows))):
        tensors = ih_rows[n], hh_rows[n], states[n], states[n + 1], carry
        found = DERIVATIVES[cell](Step(*tensors, torch.sigmoid, torch.tanh, torch.where))
        d_ih.append(torch.cat(list(found.ih), 1))
        d_hh.append(torch.cat(list(found.hh), 1))
        d_h = given[n][0] if found.h is None else given[n][0] + found.h
        carry = [d_h + d_hh[-1] @ weight, *[d_c + found.c for d_c in given[n][1:]]]
    stacks = [torch.stack(_in_order(rows, not reverse)) for rows in (d_ih, d_hh)]
    return [result.contiguous() for result in (*stacks, *carry)]


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[str, bool], ih: Any, weight: Any, bias: Any, *first: Any) -> Any:
        # A recorder tells by grad mode that autograd tracks an operator.
        with torch.enable_grad(), torch_autograd.below_autograd():
            *histories, hh = steps(ih, first, weight, bias, *options)
        ctx.cell, ctx.reverse = options
        ctx.mark_non_differentiable(hh)
        ctx.set_materialize_grads(False)
        # Torch's layers save the first states, and so raise if one is written before the backward pass.
        ctx.save_for_backward(ih, hh, weight, bias, *histories, *first)
        return *histories, hh

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        given = given[:-1]
        ih, hh, weight, bias, *histories = ctx.saved_tensors[: 4 + len(given)]
        gradients = [torch.zeros_like(h) if g is None else g for g, h in zip(given, histories, strict=True)]
        before = histories[0].narrow(0, int(ctx.reverse), ih.shape[0]).flatten(0, 1)
        if torch.is_grad_enabled():  # for a second derivative
            hh = F.linear(before, weight, bias).view(ih.shape)
        # Only a recorder has a use for the operator, which has no derivative and no batching rule.
        is_recorded = torch_private.dispatch_depth() and not torch.is_grad_enabled()
        run = steps_backward if is_recorded else _backward
        d_ih, d_hh, *d_first = run(ih, hh, histories, gradients, weight, ctx.cell, ctx.reverse)
        d_hh = d_hh.reshape(before.shape[0], -1)
        return None, d_ih, d_hh.t().mm(before), None if bias is None else d_hh.sum(0), *d_first


def _with_autograd(
    ih: Tensor, first: list[Tensor], weight: Tensor, bias: Tensor | None, cell: str, reverse: bool
) -> list[Tensor]:
    if torch.is_grad_enabled():
        return list(_Steps.apply((cell, reverse), ih, weight, bias, *first))
    with torch_autograd.below_autograd():
        return steps(ih, first, weight, bias, cell, reverse)


def is_own_node(node: torch_autograd.Node) -> bool:
    """Whether an autograd node is that of `steps`."""
    return type(node) is torch_autograd.node_class(_Steps)


_library.impl("rnn_steps", _forward, "CPU")
_library.impl("rnn_steps", _with_autograd, "Autograd")
_library.impl("rnn_steps_backward", _backward, "CPU")
