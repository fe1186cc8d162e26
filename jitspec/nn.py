"""Recurrent layers that are interchangeable with torch's, built on `scan`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .core import recurrent
from .core.recurrent import MAX_STEP_WORK, CellStep, State
from .loops import run_scan
from .trace.loops import prefers_torch_layer

__all__ = ["GRU", "LSTM", "RNN"]


class _Recurrent(nn.RNNBase):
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
            and (packed or self.proj_size > 0 or not prefers_torch_layer(x))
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
        cell = recurrent.CELLS[self.mode.lower()]

        def run(weights: list[Any], state: State, x: Tensor, reverse: bool) -> tuple[State, Tensor]:
            step = recurrent.step_with(cell, weights)
            if batch_sizes is None:
                return _scan(step, state, x, reverse)
            return _scan_packed(step, state, x, batch_sizes, reverse)

        dropout = self.dropout if self.training else 0.0
        return recurrent.layers(run, x, states, self._flat_weights, _directions(self), dropout)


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


class GRU(_Recurrent, nn.GRU):
    """`torch.nn.GRU`, with each layer run as one native loop."""


class LSTM(_Recurrent, nn.LSTM):
    """`torch.nn.LSTM`, with each layer run as one native loop."""
