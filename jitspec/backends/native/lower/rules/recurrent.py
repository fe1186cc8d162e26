"""Torch's recurrent layers as loops. The input products of all time steps are done at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .....core.ir import need
from ...ir.expressions import Expr, at_least, load
from ...ir.functions import sigmoid, tanh
from ...ir.views import View
from ..builder import Builder, Rule

# From the input and hidden products, the hidden state and the cell state, which it updates in place.
Cell = Callable[[Builder, View, View, View, Any], Expr]
MAX_PRODUCTS = 1 << 24  # elements of the input products


def _lstm(builder: Builder, ih: View, hh: View, h: View, c: View) -> Expr:
    i, f, g, o = (load(a) + load(b) for a, b in zip(ih.chunks(4), hh.chunks(4), strict=True))
    builder.store(c, sigmoid(f) * load(c) + sigmoid(i) * tanh(g))
    return sigmoid(o) * tanh(load(c))


def _gru(builder: Builder, ih: View, hh: View, h: View, _: None) -> Expr:
    (ir, iz, ih_new), (hr, hz, hh_new) = map(load, ih.chunks(3)), map(load, hh.chunks(3))
    new = tanh(ih_new + sigmoid(ir + hr) * hh_new)
    return (load(h) - new) * sigmoid(iz + hz) + new


def _direction(
    builder: Builder, cell: Cell, x: View, history: View, c: View | None, weights: list[Any]
) -> None:
    """Fill `history[1:]` from `history[0]`. Both it and `x` may run backwards through memory."""
    w_ih, w_hh, b_ih, b_hh, projection = weights
    steps = x.shape[0]
    need(steps * x.shape[1] * w_ih.shape[0] <= MAX_PRODUCTS, "its sequence is large")
    is_reversed = x.strides[0] < 0
    products = builder.linear(x.flip(0) if is_reversed else x, w_ih, b_ih)
    with builder.loop(steps) as current:
        before, after = (current(history.narrow(0, start, steps)) for start in (0, 1))
        ih = current(products.flip(0) if is_reversed else products)
        h = cell(builder, ih, builder.linear(before, w_hh, b_hh), before, c)
        if projection:
            builder.matmul(after, builder.compute(h, x.dtype), projection.transpose())
        else:
            builder.store(after, h)


def _layers(cell: Cell) -> Rule:
    def lower(builder: Builder, out: Any, x: View, state: Any, parameters: Any, *settings: Any) -> None:
        need(type(parameters) is not View, "its sequence is packed")
        has_biases, layers, dropout, training, bidirectional, batch_first = settings
        need(not (dropout and training and layers > 1), "it has dropout")
        h0, c0 = (state, None) if type(state) is View else state
        x, result = (view.transpose(0, 1) if batch_first else view for view in (x, out[0]))
        (steps, batch, _), size, directions = x.shape, h0.shape[-1], 1 + bidirectional
        each = len(parameters) // (layers * directions)
        if c0:
            builder.store(out[2], c0)
        for layer in range(layers):
            padded = builder.temp(
                (steps + 2, batch, directions * size), x.dtype
            )  # initial states at both ends
            for backwards, part in enumerate(padded.chunks(directions)):
                slot = layer * directions + backwards
                weights = list(parameters[slot * each : (slot + 1) * each])
                weights[2:2] = [] if has_biases else [None, None]
                history = part.flip(0) if backwards else part
                builder.store(history.select(0, 0), h0.select(0, slot))
                c = c0 and out[2].select(0, slot)
                _direction(builder, cell, x.flip(0) if backwards else x, history, c, [*weights, None][:5])
                builder.store(out[1].select(0, slot), history.select(0, steps))
            x = padded.narrow(0, 1, steps)
        builder.store(result, x)

    return lower


lower_lstm = _layers(_lstm)
lower_gru = _layers(_gru)
lower_rnn_tanh = _layers(lambda builder, ih, hh, h, _: tanh(load(ih) + load(hh)))
lower_rnn_relu = _layers(lambda builder, ih, hh, h, _: at_least(load(ih) + load(hh), 0))
