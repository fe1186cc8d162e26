"""Torch's recurrent layers as loops. One matmul handles the inputs of all time steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .....core.ir import need
from ...ir.expressions import Expr, at_least, load
from ...ir.functions import sigmoid, tanh
from ...ir.views import View
from ..builder import Builder, Rule

# `cell(builder, ih, hh, h, c)` is the next hidden state. `ih` and `hh` are the results of the matmuls on the
# input and on the hidden state `h`. An LSTM updates `c` in place, and the others get None.
Cell = Callable[[Builder, View, View, View, Any], Expr]
MAX_PRODUCTS = 1 << 24  # elements of `ih` for the whole sequence, which is held at once: 64 MB in float32


class _Weights(NamedTuple):
    """Of one direction of one layer, in torch's order."""

    ih: View
    hh: View
    bias_ih: View | None = None
    bias_hh: View | None = None
    projection: View | None = None

    @staticmethod
    def of(parameters: list[View], has_biases: bool) -> _Weights:
        if has_biases:
            return _Weights(*parameters)
        ih, hh, *rest = parameters
        return _Weights(ih, hh, projection=rest[0] if rest else None)


def _lstm(builder: Builder, ih: View, hh: View, h: View, c: View) -> Expr:
    i, f, g, o = (load(a) + load(b) for a, b in zip(ih.chunks(4), hh.chunks(4), strict=True))
    builder.store(c, sigmoid(f) * load(c) + sigmoid(i) * tanh(g))
    return sigmoid(o) * tanh(load(c))


def _gru(builder: Builder, ih: View, hh: View, h: View, _: None) -> Expr:
    (ir, iz, ih_new), (hr, hz, hh_new) = map(load, ih.chunks(3)), map(load, hh.chunks(3))
    new = tanh(ih_new + sigmoid(ir + hr) * hh_new)
    return (load(h) - new) * sigmoid(iz + hz) + new


def _direction(
    builder: Builder, cell: Cell, x: View, history: View, c: View | None, weights: _Weights
) -> None:
    """Fill `history[1:]` from `history[0]`. Both it and `x` may run backwards through memory."""
    steps = x.shape[0]
    need(steps * x.shape[1] * weights.ih.shape[0] <= MAX_PRODUCTS, "its sequence is large")
    is_reversed = x.strides[0] < 0
    products = builder.linear(x.flip(0) if is_reversed else x, weights.ih, weights.bias_ih)
    with builder.loop(steps) as current:
        before, after = (current(history.narrow(0, start, steps)) for start in (0, 1))
        ih = current(products.flip(0) if is_reversed else products)
        h = cell(builder, ih, builder.linear(before, weights.hh, weights.bias_hh), before, c)
        if weights.projection:
            builder.matmul(after, builder.compute(h, x.dtype), weights.projection.transpose())
        else:
            builder.store(after, h)


def _layers(cell: Cell) -> Rule:
    def lower(builder: Builder, out: Any, x: View, state: Any, parameters: Any, *settings: Any) -> None:
        need(type(parameters) is not View, "its sequence is packed")
        has_biases, layers, dropout, training, bidirectional, batch_first = settings
        need(not (dropout and training and layers > 1), "it has dropout")
        h0, c0 = (state, None) if type(state) is View else state
        result, last_h = out[:2]
        last_c = out[2] if c0 else None
        if batch_first:
            x, result = x.transpose(0, 1), result.transpose(0, 1)
        steps, batch, _ = x.shape
        directions = 2 if bidirectional else 1
        count = len(parameters) // (layers * directions)
        if c0:
            builder.store(last_c, c0)
        for layer in range(layers):
            # The layer's outputs, with room for an initial state at each end.
            padded = builder.temp((steps + 2, batch, directions * h0.shape[-1]), x.dtype)
            for backwards, part in enumerate(padded.chunks(directions)):
                slot = layer * directions + backwards
                weights = _Weights.of(parameters[slot * count : (slot + 1) * count], has_biases)
                inputs, history = (x.flip(0), part.flip(0)) if backwards else (x, part)
                builder.store(history.select(0, 0), h0.select(0, slot))
                c = last_c.select(0, slot) if last_c else None
                _direction(builder, cell, inputs, history, c, weights)
                builder.store(last_h.select(0, slot), history.select(0, steps))
            x = padded.narrow(0, 1, steps)
        builder.store(result, x)

    return lower


lower_lstm = _layers(_lstm)
lower_gru = _layers(_gru)
lower_rnn_tanh = _layers(lambda builder, ih, hh, h, _: tanh(load(ih) + load(hh)))
lower_rnn_relu = _layers(lambda builder, ih, hh, h, _: at_least(load(ih) + load(hh), 0))
