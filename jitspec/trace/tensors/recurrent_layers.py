"""Swaps torch's recurrent layers for the same in Python, where a backward pass meets sizes that vary.

The tracer watches that Python. Its time loops are `rnn_steps`, and all else is torch's own operators.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import ops, recurrent
from ...core.recurrent import State as CellState
from ...core.rnn_steps import steps
from ...core.tensor_spec import is_tensor
from ...host import torch_func, torch_private
from ..state import State

_CELLS = {getattr(torch, name): name for name in recurrent.CELLS}
_OPTION_TYPES = [(bool,), (int,), (int, float), (bool,), (bool,), (bool,)]


def substitute(state: State, function: Any, args: Any) -> Any:
    """What to call in the place of a builtin. Torch's own layer is unrolled, and pins its sizes."""
    if function not in _CELLS or not (_may_run_backward(state) and _is_usual(state, function, args)):
        return function
    layer = function
    if varies_under_backward(state, args[0]):
        state.use(args[4])  # the number of layers, which the swap takes from the states
        layer = _LAYERS[_CELLS[function]] if _suits_loop(state, function, args) else function
    return functools.partial(_lstm, layer) if function is torch.lstm else layer


def varies_under_backward(state: State, x: Any) -> bool:
    """Whether it is a tensor with sizes that vary, which a backward pass in the call may go through."""
    if not _may_run_backward(state) or state.sizes.variation.unrolls_layers:
        return False
    if state.transform_starts or torch_func.has_dual_level() or torch_private.any_autocast():
        return False
    if torch_private.saved_tensor_hooks_active():  # they would see other tensors than torch's layer saves
        return False
    return is_tensor(x) and state.sizes.spec_of(x) is not None


def _may_run_backward(state: State) -> bool:
    return state.sizes.variation.parts and torch.is_grad_enabled()


def _is_usual(state: State, function: Any, args: Any) -> bool:
    """All else is left to torch, which also raises its own errors for bad arguments."""
    if len(args) != 9 or any(type(x) not in kinds for x, kinds in zip(args[3:], _OPTION_TYPES, strict=True)):
        return False
    x, hx, weights = args[:3]
    states, count = (hx, 2) if function is torch.lstm else ([hx], 1)
    if type(states) not in (tuple, list) or type(weights) not in (tuple, list) or len(states) != count:
        return False
    if not is_tensor(x) or not all(_is_plain(state, tensor, x.dtype) for tensor in (x, *states, *weights)):
        return False
    return all(tensor.dim() == 3 for tensor in (x, *states))


def _suits_loop(state: State, function: Any, args: Any) -> bool:
    x, hx, weights, has_biases, layers, dropout, _, is_bidirectional, batch_first = args
    states = hx if function is torch.lstm else [hx]
    if layers < 1 or not 0 <= dropout <= 1:
        return False
    batch, hidden, directions = x.shape[0 if batch_first else 1], states[0].shape[2], 1 + is_bidirectional
    rows, shapes = ops.named(_CELLS[function]).gates * hidden, []
    for width in (x.shape[2], *[directions * hidden] * (layers - 1)):
        shapes += [(rows, width), (rows, hidden), *[(rows,), (rows,)] * has_biases] * directions
    return (
        [weight.shape for weight in weights] == shapes
        and all(first.shape == (layers * directions, batch, hidden) for first in states)
        # Torch saves fewer tensors for a weight that is frozen, and lets the others be written.
        and all(weight.requires_grad and state.sizes.spec_of(weight) is None for weight in weights)
        and batch * rows * hidden <= recurrent.MAX_STEP_WORK
    )


def _is_plain(state: State, tensor: Any, dtype: torch.dtype) -> bool:
    value = state.operators.lookup(tensor) if is_tensor(tensor) else None
    if value is None or value.tensor.trait or not value.tensor.is_plain:
        return False
    is_wide = dtype in (torch.float32, torch.float64)
    return is_wide and tensor.dtype is dtype and tensor.is_cpu and tensor.numel() > 0


# What the tracer watches


def _lstm(layer: Any, x: Tensor, hx: Any, *rest: Any) -> Any:
    """Unrolled or not, `layer` runs without oneDNN. With a keyword, torch's is not swapped again."""
    batch_first = rest[-1]
    return layer(*recurrent.lstm_operands(x, hx, batch_first), *rest[:-1], batch_first=batch_first)


def _direction(
    cell: str, weights: list[Any], first: CellState, x: Tensor, reverse: bool
) -> tuple[CellState, Tensor]:
    if x.shape[0] == 1:
        last, output = recurrent.step_with(recurrent.CELLS[cell], weights)(first, x[0])
        return last, torch.stack([output])
    # The loop saves its bias and its histories. The copies leave the caller free to write to both.
    b_ih, b_hh = (weights[2], weights[3].clone()) if len(weights) == 4 else (None, None)
    *histories, _ = steps(F.linear(x, weights[0], b_ih), first, weights[1], b_hh, cell, reverse)
    output = histories[0].narrow(0, 0 if reverse else 1, x.shape[0]).clone()
    return tuple([history[0 if reverse else -1] for history in histories]), output


def _layer(cell: str) -> Any:
    def layer(
        x: Tensor,
        hx: Any,
        weights: list[Any],
        _has_biases: bool,
        _layers: int,
        dropout: float,
        is_training: bool,
        is_bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        x, last = recurrent.layers(
            functools.partial(_direction, cell),
            x.transpose(0, 1) if batch_first else x,
            hx if cell == "lstm" else [hx],
            weights,
            2 if is_bidirectional else 1,
            dropout if is_training else 0.0,
        )
        if batch_first:
            # In torch, only an LSTM's output is a view. `transpose_` would pin the sizes of a later write.
            x = x.transpose(0, 1) if cell == "lstm" else x.transpose(0, 1).clone()
        return x, *last

    return layer


_LAYERS = {name: _layer(name) for name in recurrent.CELLS}
