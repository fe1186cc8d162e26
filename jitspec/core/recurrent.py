"""What torch's recurrent layers compute, as steps that a scan can repeat."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Multiplications in one step's hidden-to-hidden matmul, beyond which torch's layer runs. A compiled loop
# saves a fixed overhead per step, which no longer matters once the arithmetic is this large.
MAX_STEP_WORK = 1 << 27

State = tuple[Tensor, ...]  # (h,) or (h, c)
Cell = Callable[[Tensor, Tensor, State], State]  # from the matmuls on the input and on `h`, and the state
CellStep = Callable[[State, Any], tuple[State, Tensor]]
# `run(weights, state, x, reverse)` gives the final state and the outputs of one direction of one layer.
RunDirection = Callable[[list[Any], State, Tensor, bool], tuple[State, Tensor]]


def rnn_tanh(ih: Tensor, hh: Tensor, state: State) -> State:
    return (torch.tanh(ih + hh),)


def rnn_relu(ih: Tensor, hh: Tensor, state: State) -> State:
    return (torch.relu(ih + hh),)


def gru(ih: Tensor, hh: Tensor, state: State) -> State:
    (ih_reset, ih_update, ih_new), (hh_reset, hh_update, hh_new) = ih.chunk(3, 1), hh.chunk(3, 1)
    new = torch.tanh(ih_new + torch.sigmoid(ih_reset + hh_reset) * hh_new)
    return ((state[0] - new) * torch.sigmoid(ih_update + hh_update) + new,)


def lstm(ih: Tensor, hh: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (ih + hh).chunk(4, 1)
    c = torch.sigmoid(forget_gate) * state[1] + torch.sigmoid(input_gate) * torch.tanh(candidate)
    return torch.sigmoid(output_gate) * torch.tanh(c), c


CELLS: dict[str, Cell] = {"rnn_tanh": rnn_tanh, "rnn_relu": rnn_relu, "gru": gru, "lstm": lstm}


def step_with(cell: Cell, weights: list[Any]) -> CellStep:
    """`weights` are those of one direction of one layer, in torch's order."""
    w_ih, w_hh = weights[:2]
    b_ih, b_hh = weights[2:4] if len(weights) >= 4 else (None, None)
    projection = weights[-1] if len(weights) % 2 else None

    def step(state: State, x: Tensor) -> tuple[State, Tensor]:
        state = cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
        if projection is not None:
            state = F.linear(state[0], projection), state[1]
        return state, state[0]

    return step


def lstm_operands(x: Tensor, states: Sequence[Tensor], batch_first: bool) -> tuple[Tensor, Sequence[Tensor]]:
    """The input and the first states as torch's LSTM saves them, for code that stands in for it.

    With oneDNN it makes them contiguous. The caller may write to a tensor that was copied for that.
    """
    has_projection = states[0].shape[2] != states[1].shape[2]
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_projection or x.dtype is not torch.float32 or not has_onednn:
        return x, states
    x = x.transpose(0, 1).contiguous().transpose(0, 1) if batch_first else x.contiguous()
    return x, [state.contiguous() for state in states]


def layers(
    run: RunDirection,
    x: Tensor,
    states: Sequence[Tensor],
    weights: list[Any],
    directions: int,
    dropout: float,
) -> tuple[Tensor, list[Tensor]]:
    """The last layer's outputs, and the final states. `x` has the time first."""
    cells, finals = states[0].shape[0], []
    per_cell = len(weights) // cells
    for first in range(0, cells, directions):
        if first and dropout:
            x = F.dropout(x, dropout)
        outputs = []
        for cell in range(first, first + directions):
            own = weights[cell * per_cell : (cell + 1) * per_cell]
            state, output = run(own, tuple([s[cell] for s in states]), x, cell > first)
            finals.append(state)
            outputs.append(output)
        x = torch.cat(outputs, -1) if directions > 1 else outputs[0]
    return x, [torch.stack(column) for column in zip(*finals, strict=True)]
