"""Torch's recurrent layers as loops. One matmul handles the inputs of many time steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .....core import rnn_steps
from .....core.ir import need
from .....core.sizes import hint, is_symbolic, largest, same
from ...ir.expressions import Expr, at_least, index, load, where
from ...ir.functions import sigmoid, tanh
from ...ir.views import View
from ..builder import Builder, Rule

Store = Callable[[View, Expr], None]
# `cell(store, ih, hh, h, c)` is the next hidden state. `ih` and `hh` are the results of the matmuls on the
# input and on the hidden state `h`. An LSTM updates `c` with `store`, and the others get None.
Cell = Callable[[Store, View, View, View, Any], Expr]
MAX_PRODUCTS = 1 << 24  # elements of `ih` that are held at once: 64 MB in float32
# Multiplications in a step of a packed batch. Every step computes the whole batch, while torch's leaves out
# the sequences that have ended. Here the two take the same time if only one sequence of 16 is long.
MAX_PACKED_STEP = 1 << 20
TYPICAL_BATCH = 16  # a guess at a batch that varies, unless the recorded one is larger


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


def _lstm(store: Store, ih: View, hh: View, h: View, c: View) -> Expr:
    i, f, g, o = (load(a) + load(b) for a, b in zip(ih.chunks(4), hh.chunks(4), strict=True))
    store(c, sigmoid(f) * load(c) + sigmoid(i) * tanh(g))
    return sigmoid(o) * tanh(load(c))


def _gru(store: Store, ih: View, hh: View, h: View, _: None) -> Expr:
    (ir, iz, ih_new), (hr, hz, hh_new) = map(load, ih.chunks(3)), map(load, hh.chunks(3))
    new = tanh(ih_new + sigmoid(ir + hr) * hh_new)
    return (load(h) - new) * sigmoid(iz + hz) + new


def _rnn_tanh(store: Store, ih: View, hh: View, h: View, _: None) -> Expr:
    return tanh(load(ih) + load(hh))


def _rnn_relu(store: Store, ih: View, hh: View, h: View, _: None) -> Expr:
    return at_least(load(ih) + load(hh), 0)


_CELLS: dict[str, Cell] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _rnn_tanh, "rnn_relu": _rnn_relu}


class _Direction(NamedTuple):
    """One direction of one layer. `c` holds the initial cell state, and is updated in place."""

    cell: Cell
    weights: _Weights
    backwards: bool
    first_h: View
    last_h: View
    c: View | None

    def products(self, builder: Builder, x: View) -> View:
        return builder.linear(x, self.weights.ih, self.weights.bias_ih)

    def step(self, builder: Builder, ih: View, before: View, after: View, store: Store) -> None:
        weights = self.weights
        h = self.cell(store, ih, builder.linear(before, weights.hh, weights.bias_hh), before, self.c)
        if weights.projection:
            builder.matmul(after, builder.compute(h, after.dtype), weights.projection.transpose())
        else:
            builder.store(after, h)

    def in_order(self, sequence: View) -> View:
        """The sequence in the order of the steps, or the other way round."""
        return sequence.flip(0) if self.backwards else sequence


def _padded_layer(builder: Builder, x: View, directions: list[_Direction]) -> View:
    steps, batch, _ = x.shape
    width = len(directions) * directions[0].last_h.shape[-1]
    outputs = builder.temp((steps + 2, batch, width), x.dtype)  # with room for an initial state at each end
    for direction, part in zip(directions, outputs.chunks(len(directions)), strict=True):
        history = direction.in_order(part)
        builder.store(history.select(0, 0), direction.first_h)
        _fill_history(builder, direction, direction.in_order(x), history)
        builder.store(direction.last_h, history.select(0, steps))
    return outputs.narrow(0, 1, steps)


def _fill_history(builder: Builder, direction: _Direction, x: View, history: View) -> None:
    """Fill `history[1:]` from `history[0]`. If the inputs' products do not all fit, early steps go singly."""
    steps, batch, _ = x.shape
    room = largest(MAX_PRODUCTS // (batch * direction.weights.ih.shape[0]), 2)
    early = largest(steps - room, 0)
    late = steps - early
    if not same(early, 0):
        with builder.loop(early) as current:
            ih = direction.products(builder, current(x))
            before, after = (current(history.narrow(0, start, steps)) for start in (0, 1))
            direction.step(builder, ih, before, after, builder.store)
    products = direction.products(builder, direction.in_order(x.narrow(0, early, late)))
    with builder.loop(late) as current:
        before, after = (current(history.narrow(0, early + start, late)) for start in (0, 1))
        direction.step(builder, current(direction.in_order(products)), before, after, builder.store)


class _Packing(NamedTuple):
    """For each step of a packed batch: how many sequences are still running, and the row of the first."""

    counts: View
    starts: View

    @staticmethod
    def of(builder: Builder, batch_sizes: View, batch: int, rows: int) -> _Packing:
        """Abandons the hit unless `pack_padded_sequence` could have made these sizes."""
        need(batch_sizes.dtype is torch.int64 and batch_sizes.is_dense(), "its batch sizes are unusual")
        (steps,) = batch_sizes.shape
        counts = builder.temp((steps + 1,), torch.int64)  # after a count for the step before the first
        builder.store(counts.select(0, 0), batch)
        builder.store(counts.narrow(0, 1, steps), batch_sizes)
        previous, counts = counts.narrow(0, 0, steps), counts.narrow(0, 1, steps)
        ends = builder.temp((steps,), torch.int64)
        builder.accumulate("sum", ends, load(counts), 0)
        fills_batch = load(counts.select(0, 0)).eq(batch) & load(ends.select(0, steps - 1)).eq(rows)
        builder.require(fills_batch & (load(counts) > 0) & (load(counts) <= load(previous)))
        return _Packing(counts, builder.compute(load(ends) - load(counts)))


def _packed_layer(builder: Builder, x: View, directions: list[_Direction], packing: _Packing) -> View:
    rows, _ = x.shape
    width = len(directions) * directions[0].last_h.shape[-1]
    outputs = builder.temp((rows + 1, width), x.dtype)  # sequences that are not running write the extra row
    for direction, part in zip(directions, outputs.chunks(len(directions)), strict=True):
        _packed_direction(builder, direction, x, part, packing)
    return outputs.narrow(0, 0, rows)


def _packed_direction(builder: Builder, direction: _Direction, x: View, out: View, packing: _Packing) -> None:
    """A sequence keeps its state in the steps that it has no part in."""
    h, products, spare_row = direction.last_h, direction.products(builder, x), x.shape[0]
    builder.store(h, direction.first_h)
    with builder.loop(packing.counts.shape[0]) as current:
        count, start = (load(current(direction.in_order(part))) for part in packing)
        position = index((h.shape[0], 1), 0)
        is_running = position < count

        def update(state: View, new: Expr) -> None:
            builder.store(state, where(is_running, new, load(state)))

        source = where(is_running, start + position, 0) * products.strides[0]
        ih = builder.compute(load(products.select(0, 0), source), x.dtype)
        new_h = builder.temp(h.shape, h.dtype)
        direction.step(builder, ih, h, new_h, update)
        update(h, load(new_h))
        target = where(is_running, start + position, spare_row) * out.strides[0]
        builder.store(out.select(0, 0).expand(h.shape), h, at=target)


def _stack(
    builder: Builder, cell: Cell, out: Any, state: Any, parameters: list[View], *settings: Any
) -> list[list[_Direction]]:
    """The directions of each layer."""
    has_biases, layers, dropout, training, bidirectional = settings
    need(not (dropout and training and layers > 1), "it has dropout")
    h0, c0 = (state, None) if type(state) is View else state
    last_h, last_c = out[1], out[2] if c0 else None
    if c0:
        builder.store(last_c, c0)
    ways = 2 if bidirectional else 1
    count = len(parameters) // (layers * ways)

    def direction(slot: int) -> _Direction:
        weights = _Weights.of(parameters[slot * count : (slot + 1) * count], has_biases)
        c = last_c.select(0, slot) if last_c else None
        return _Direction(cell, weights, slot % ways == 1, h0.select(0, slot), last_h.select(0, slot), c)

    return [[direction(layer * ways + way) for way in range(ways)] for layer in range(layers)]


def _lower_padded(builder: Builder, cell: Cell, out: Any, x: View, *arguments: Any) -> None:
    *rest, batch_first = arguments
    x, result = (view.transpose(0, 1) if batch_first else view for view in (x, out[0]))
    for directions in _stack(builder, cell, out, *rest):
        x = _padded_layer(builder, x, directions)
    builder.store(result, x)


def _lower_packed(builder: Builder, cell: Cell, out: Any, x: View, batch_sizes: View, *rest: Any) -> None:
    stack = _stack(builder, cell, out, *rest)
    first = stack[0][0]
    batch = first.first_h.shape[0]
    likely = max(hint(batch), TYPICAL_BATCH) if is_symbolic(batch) else batch
    need(
        likely * hint(first.weights.hh.numel) <= MAX_PACKED_STEP, "torch skips the sequences that have ended"
    )
    expected = (x.shape[0], batch)
    need(same((out[0].shape[0], out[1].shape[1]), expected), "its batch sizes are unusual")
    packing = _Packing.of(builder, batch_sizes, batch, x.shape[0])
    for directions in stack:
        x = _packed_layer(builder, x, directions, packing)
    builder.store(out[0], x)


def _layers(cell: Cell) -> Rule:
    def lower(builder: Builder, out: Any, x: View, *arguments: Any) -> None:
        need(not x.is_empty, "it is empty")
        is_packed = type(arguments[0]) is View and not arguments[0].dtype.is_floating_point
        (_lower_packed if is_packed else _lower_padded)(builder, cell, out, x, *arguments)

    return lower


lower_lstm, lower_gru = _layers(_lstm), _layers(_gru)
lower_rnn_tanh, lower_rnn_relu = _layers(_rnn_tanh), _layers(_rnn_relu)


# The operators of `core/rnn_steps.py`


def _rows(current: Callable[[View], View], histories: Sequence[View], start: int) -> list[View]:
    """Each history's row at this iteration, counted from `start`."""
    return [current(history.narrow(0, start, history.shape[0] - 1)) for history in histories]


def _loads(views: Sequence[View]) -> list[Expr]:
    return list(map(load, views))


def _flipped(sequences: Sequence[View], flips: bool) -> list[View]:
    return [sequence.flip(0) if flips else sequence for sequence in sequences]


def lower_rnn_steps(builder: Builder, out: Any, ih: View, first: list[View], *arguments: Any) -> None:
    weight, bias, cell, reverse = arguments
    ih, *histories, products = _flipped([ih, *out], reverse)
    for history, state in zip(histories, first, strict=True):
        builder.store(history.select(0, 0), state)
    c: Any = builder.contiguous(first[1]) if cell == "lstm" else None
    with builder.loop(ih.shape[0]) as current:
        (before,), after = _rows(current, histories[:1], 0), _rows(current, histories, 1)
        hh = current(products)
        builder.matmul(hh, before, weight.transpose(), bias)
        builder.store(after[0], _CELLS[cell](builder.store, current(ih), hh, before, c))
        if c:
            builder.store(after[1], c)


def lower_rnn_steps_backward(builder: Builder, out: Any, ih: View, hh: View, *arguments: Any) -> None:
    """The loop goes from the last step to the first. It carries the gradients of the states."""
    histories, gradients, weight, cell, reverse = arguments
    histories, gradients = _flipped(histories, not reverse), _flipped(gradients, not reverse)
    by_gate, gates = _flipped([ih, hh, *out[:2]], not reverse), weight.shape[0] // weight.shape[1]
    carry = [builder.contiguous(gradient.select(0, 0)) for gradient in gradients]

    def once(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
        return lambda x: load(builder.compute(function(x)))

    with builder.loop(ih.shape[0]) as current:
        ih, hh, d_ih, d_hh = map(current, by_gate)
        after, before = _rows(current, histories, 0), _rows(current, histories, 1)
        loads = _loads(ih.chunks(gates)), _loads(hh.chunks(gates)), _loads(before), _loads(after)
        step = rnn_steps.Step(*loads, _loads(carry), once(sigmoid), once(tanh), where)
        found = rnn_steps.DERIVATIVES[cell](step)
        for part, value in zip(d_ih.chunks(gates) + d_hh.chunks(gates), (*found.ih, *found.hh), strict=True):
            builder.store(part, value)
        d_h, *d_c = _rows(current, gradients, 1)
        if found.h is not None:
            d_h = builder.compute(load(d_h) + found.h)
        if found.c is not None:
            builder.store(carry[1], load(d_c[0]) + found.c)
        builder.matmul(carry[0], d_hh, weight, d_h)
    for result, gradient in zip(out[2:], carry, strict=True):
        builder.store(result, gradient)
