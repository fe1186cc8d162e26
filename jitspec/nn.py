"""Recurrent layers that are interchangeable with torch's, built on `scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .loops import run_scan

__all__ = ["GRU", "LSTM", "RNN"]

# Multiplications in one step's hidden-to-hidden matmul, beyond which torch's layer runs. A compiled loop
# saves a fixed overhead per step, which no longer matters once the arithmetic is this large.
MAX_STEP_WORK = 1 << 27
State = tuple[Tensor, ...]  # (h,) or (h, c)
CellStep = Callable[[State, Any], tuple[State, Tensor]]


class _Recurrent(nn.RNNBase):
    def _cell(self, ih: Tensor, hh: Tensor, state: State) -> State:
        raise NotImplementedError

    def forward(self, input: Any, hx: Any = None) -> Any:
        self._update_flat_weights()
        packed = isinstance(input, PackedSequence)
        x = input.data if packed else input
        states = self._initial_states(input, hx) if self._suits_scan(x, packed) else None
        if states is None:
            return super().forward(input, hx)
        if packed:
            states = [_reordered(state, input.sorted_indices) for state in states]
            output, states = self._layers(x, states, input.batch_sizes)
            output = PackedSequence(output, *input[1:])  # type: ignore[assignment]
            states = [_reordered(state, input.unsorted_indices) for state in states]
        elif x.dim() == 2:
            output, states = self._layers(x.unsqueeze(1), states, None)
            output, states = output.squeeze(1), [state.squeeze(1) for state in states]
        else:
            output, states = self._layers(x.transpose(0, 1) if self.batch_first else x, states, None)
            output = output.transpose(0, 1) if self.batch_first else output
        return output, tuple(states) if self.mode == "LSTM" else states[0]

    def _suits_scan(self, x: Any, packed: bool) -> bool:
        """Anything unusual goes to torch's layer, so that bad input raises torch's own error."""
        return (
            type(x) is Tensor
            and x.is_cpu
            and x.dim() in ((2,) if packed else (2, 3))
            and x.shape[-1] == self.input_size
            and x.numel() > 0
            and x.dtype is self._flat_weights[0].dtype  # type: ignore[union-attr]
            and not torch.is_autocast_enabled("cpu")
        )

    def _initial_states(self, input: Any, hx: Any) -> list[Tensor] | None:
        """Each of shape (layers * directions, batch, size), or None to leave the call to torch."""
        if isinstance(input, PackedSequence):
            x, batch = input.data, [int(input.batch_sizes[0])]
        else:
            batch_dim = 0 if self.batch_first else 1
            x = input
            batch = [input.shape[batch_dim]] if input.dim() == 3 else []
        w_hh: Any = self._flat_weights[1]
        if (batch[0] if batch else 1) * w_hh.numel() > MAX_STEP_WORK:
            return None
        h_size = self.proj_size or self.hidden_size
        sizes = [h_size, self.hidden_size] if self.mode == "LSTM" else [h_size]
        shapes = [(self.num_layers * _directions(self), *batch, size) for size in sizes]
        if hx is None:
            states = [x.new_zeros(shape) for shape in shapes]
        else:
            states = list(hx) if self.mode == "LSTM" and isinstance(hx, (tuple, list)) else [hx]
            if not all([isinstance(s, Tensor) and s.is_cpu and s.dtype is x.dtype for s in states]):
                return None
            fits = [state.shape == shape for state, shape in zip(states, shapes, strict=False)]
            if len(states) != len(shapes) or not all(fits):
                return None
        return states if batch else [state.unsqueeze(1) for state in states]

    def _layers(
        self, x: Tensor, states: list[Tensor], batch_sizes: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        directions, finals = _directions(self), []
        per_cell = len(self._flat_weights) // (self.num_layers * directions)
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                x = F.dropout(x, self.dropout)
            outputs = []
            for cell in range(layer * directions, (layer + 1) * directions):
                step = self._step(self._flat_weights[cell * per_cell : (cell + 1) * per_cell])
                state, reverse = tuple([s[cell] for s in states]), cell % directions == 1
                if batch_sizes is None:
                    state, output = _scan(step, state, x, reverse)
                else:
                    state, output = _scan_packed(step, state, x, batch_sizes, reverse)
                finals.append(state)
                outputs.append(output)
            x = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        return x, [torch.stack(column) for column in zip(*finals, strict=True)]

    def _step(self, weights: list[Any]) -> CellStep:
        w_ih, w_hh = weights[:2]
        b_ih, b_hh = weights[2:4] if self.bias else (None, None)
        projection = weights[-1] if self.proj_size else None

        def step(state: State, x: Tensor) -> tuple[State, Tensor]:
            state = self._cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
            if projection is not None:
                state = F.linear(state[0], projection), state[1]
            return state, state[0]

        return step


def _directions(layer: nn.RNNBase) -> int:
    return 2 if layer.bidirectional else 1


def _scan(step: CellStep, state: State, xs: Any, reverse: bool) -> tuple[State, Tensor]:
    """As in torch's layers, the final state is a copy, and the last output does not depend on it."""
    return run_scan(step, state, xs, None, reverse, copies_carry=True)


def _reordered(state: Tensor, order: Tensor | None) -> Tensor:
    return state if order is None else state.index_select(1, order)


def _scan_packed(
    step: CellStep, initial: State, x: Tensor, batch_sizes: Tensor, reverse: bool
) -> tuple[State, Tensor]:
    """Scan padded rows, so that one step serves any mix of lengths. Ended sequences keep their state."""
    is_live = torch.arange(initial[0].shape[0]) < batch_sizes[:, None]
    padded = x.new_zeros(*is_live.shape, x.shape[-1]).index_put((is_live,), x)

    def masked(state: State, row: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
        inputs, is_running = row
        new, y = step(state, inputs)
        return tuple([torch.where(is_running, a, b) for a, b in zip(new, state, strict=True)]), y

    final, ys = _scan(masked, initial, (padded, is_live[..., None]), reverse)
    return final, ys[is_live]


class RNN(_Recurrent, nn.RNN):
    """`torch.nn.RNN`, with each layer run as one native loop."""

    def _cell(self, ih: Tensor, hh: Tensor, state: State) -> State:
        return (torch.tanh(ih + hh) if self.mode == "RNN_TANH" else torch.relu(ih + hh),)


class GRU(_Recurrent, nn.GRU):
    """`torch.nn.GRU`, with each layer run as one native loop."""

    def _cell(self, ih: Tensor, hh: Tensor, state: State) -> State:
        (ih_reset, ih_update, ih_new), (hh_reset, hh_update, hh_new) = ih.chunk(3, 1), hh.chunk(3, 1)
        new = torch.tanh(ih_new + torch.sigmoid(ih_reset + hh_reset) * hh_new)
        return ((state[0] - new) * torch.sigmoid(ih_update + hh_update) + new,)


class LSTM(_Recurrent, nn.LSTM):
    """`torch.nn.LSTM`, with each layer run as one native loop."""

    def _cell(self, ih: Tensor, hh: Tensor, state: State) -> State:
        input_gate, forget_gate, candidate, output_gate = (ih + hh).chunk(4, 1)
        c = torch.sigmoid(forget_gate) * state[1] + torch.sigmoid(input_gate) * torch.tanh(candidate)
        return torch.sigmoid(output_gate) * torch.tanh(c), c
