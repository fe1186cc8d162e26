"""The plain meaning of statements, computed with torch. It is slow, and serves to find a miscompile.

If its result is right before a pass and wrong after it, that pass is at fault. If it is right after the
last pass, the fault is in code generation or in the machine's table.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....core import evaluator, general, sizes
from ....core.ir import Diverged, Node, Value
from .convolve import Convolve
from .expressions import COUNTING, Expr, load
from .statements import Attend, Contract, Count, Fourier, Loop, Lowered, Map, Routine, Statement
from .views import Buffer, InBuffer, InConstant, InFloat, InSequence, InTensor, View

Indices = Sequence[torch.Tensor]  # one for each dimension, of shapes that broadcast


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


# Any other operation or function has the same name in torch.
_OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "div": _divide,
    "rem": torch.fmod,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "fma": lambda a, b, c: a * b + c,
    "ndtr": torch.special.ndtr,
    "softmax_weight": torch.exp,
    "roundeven": torch.round,
}
_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}
_RUNNING: dict[str, Any] = {
    "sum": torch.cumsum,
    "prod": torch.cumprod,
    "max": lambda x, dim: x.cummax(dim).values,
    "min": lambda x, dim: x.cummin(dim).values,
}


def evaluate(lowered: Lowered, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of `lowered.graph`. A failed check raises `Diverged`, and undoes nothing."""
    state = _State(lowered, inputs)
    for segment in lowered.segments:
        for node in segment.calls:
            state.call(node)
        with torch.no_grad():
            state.run(segment.statements)
    return [state.object_for(value) for value in lowered.graph.outputs]


class _State:
    def __init__(self, lowered: Lowered, inputs: Sequence[Any]) -> None:
        self._makers, self._buffers = lowered.makers, lowered.buffers
        self._known = dict(zip(lowered.graph.inputs, inputs, strict=True))
        self._scratch: dict[Buffer, torch.Tensor] = {}
        self._moving: dict[Buffer, tuple[torch.Tensor, int]] = {}  # where each window and sequence is now
        self._checks = general.checks(lowered.graph)
        self._variables: dict[sizes.Variable, int] = {}
        self._check(self._checks.inputs)

    def _check(self, check: general.SizeCheck | None) -> None:
        if check is not None and check.failure(self._known, self._variables) is not None:
            raise Diverged

    def _fixed(self, operand: Any) -> Any:
        """The operand with each size's value in this call."""
        return sizes.map_sizes(operand, lambda size: sizes.evaluate(size, self._variables))

    def call(self, node: Node) -> None:
        for value in node.inputs:
            self.object_for(value)
        args, kwargs = self._fixed((node.args, node.kwargs))
        evaluator.run_nodes([dataclasses.replace(node, args=args, kwargs=kwargs)], self._known)
        self._check(self._checks.nodes.get(node))

    def object_for(self, value: Value) -> Any:
        if value.spec is None and value in self._makers and value in self._buffers:  # a kernel's float
            self._known[value] = self._scratch[self._buffers[value]].item()
        if value not in self._known:
            self.call(self._makers[value])
        return self._known[value]

    def _memory(self, buffer: Buffer) -> tuple[torch.Tensor, int]:
        """A flat tensor, and where the buffer starts in it."""
        if buffer in self._moving:
            return self._moving[buffer]
        size = self._fixed(buffer.size)
        match buffer.home:
            case InBuffer(parent, offset):
                flat, start = self._memory(parent)
                return flat, start + self._fixed(offset)
            case InTensor(value):
                return _flat(self.object_for(value), size), 0
            case InConstant(tensor):
                return _flat(tensor, size), 0
            case InFloat(value) if value not in self._makers:
                return torch.tensor([self.object_for(value)], dtype=torch.float64), 0
            case InSequence(row, length, reverse):
                total = self._known[length] * size
                return _flat(self._known[row], total), total - size if reverse else 0
        if buffer not in self._scratch:
            filler = torch.nan if buffer.dtype.is_floating_point else 1  # shows what is read unwritten
            self._scratch[buffer] = torch.full([size], filler, dtype=buffer.dtype)
        return self._scratch[buffer], 0

    def run(self, statements: list[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, Attend):
                self._attend(statement)
            elif isinstance(statement, Fourier):
                self._fourier(statement)
            elif isinstance(statement, Routine):
                self._routine(statement)
            elif isinstance(statement, Contract):
                self._contract(Contract.of(self._fixed(statement.operands)), statement.epilogue)
            elif isinstance(statement, Convolve):
                self._convolve(statement)
            else:
                fixed = statement.copy()
                fixed.change_views(self._fixed)
                if fixed.at is None:
                    self._map(fixed)
                else:
                    self._scatter(fixed, fixed.at)

    def _loop(self, loop: Loop) -> None:
        count = self._fixed(loop.count)
        if isinstance(count, Count):
            whole, rest = divmod(self._known[count.length], count.divisor)
            count = rest if count.remainder else whole
        for window in loop.windows:
            flat, start = self._memory(window.start.buffer)
            self._moving[window.buffer] = flat, start + self._fixed(window.start.offset)
        for _ in range(count):
            self.run(loop.body)
            for window in loop.windows:
                flat, start = self._moving[window.buffer]
                self._moving[window.buffer] = flat, start + self._fixed(window.step)

    def _contract(self, statement: Contract, epilogue: Expr | None) -> None:
        out, indices = statement.out, _all_indices(statement.out.shape)
        a, b = (self._load(load(view), indices) for view in (statement.a, statement.b))
        total, indices = _fold("sum", (a * b).expand(out.shape), out), _all_indices(out.own().shape)
        if statement.init:
            total = total + self._load(load(statement.init), indices)
        self._finish(out, indices, total, epilogue)

    def _convolve(self, statement: Convolve) -> None:
        out, source, filters = self._fixed([statement.out, statement.x, statement.filters])
        x, (sizes_, strides, _, dilations) = self._whole(source), zip(*statement.axes, strict=True)
        amounts = []
        for dim, axis in reversed(list(enumerate(statement.axes, 2))):
            seen = (out.shape[dim] * statement.pool[dim - 2] - 1) * axis.stride + axis.reach
            amounts += [axis.padding, seen - axis.padding - x.shape[dim]]
        x = torch.nn.functional.pad(x, amounts, value=statement.fill)
        if filters:
            if statement.declines and not self._whole(filters).isfinite().all():
                raise Diverged
            groups = x.shape[1] // filters.shape[1]
            total = torch.conv2d(x, self._whole(filters), None, strides, 0, dilations, groups)
        else:
            total = torch.max_pool2d(x, sizes_, strides, 0, dilations)
        if statement.pool != (1, 1):
            down, across = statement.pool
            total = total.unfold(2, down, down).unfold(3, across, across).flatten(-2).movedim(-1, 0)
        self._finish(out, _all_indices(out.shape), total, statement.epilogue)

    def _whole(self, view: View) -> torch.Tensor:
        return self._load(load(view), _all_indices(view.shape))

    def _finish(self, out: View, indices: Indices, total: torch.Tensor, epilogue: Expr | None) -> None:
        if epilogue is not None:
            last = Map(out, epilogue)
            last.change_views(self._fixed)
            total = self._values(last, indices, total)[last.expr]
        self._store(out, indices, total)

    def _attend(self, statement: Attend) -> None:
        views = {name: self._fixed(view) for name, view in statement.reading.items()}
        given = {name: self._load(load(view), _all_indices(view.shape)) for name, view in views.items()}
        results = _attention(statement, views["q"].dtype, **given)
        for name, view in statement.writing.items():
            view, value = self._fixed(view), results[name]
            if name in given:
                view = view.own()
                value = value.sum_to_size(view.shape) + self._load(load(view), _all_indices(view.shape))
            self._store(view, _all_indices(view.shape), value)

    def _fourier(self, statement: Fourier) -> None:
        result, source = self._fixed([list(statement.result), list(statement.source)])
        z = torch.complex(*(self._load(load(view), _all_indices(view.shape)) for view in source))
        if not statement.is_real:
            z = torch.fft.ifft(z, norm="forward") if statement.inverse else torch.fft.fft(z)
        elif statement.inverse:
            z = torch.view_as_complex(torch.fft.irfft(z, norm="forward").unflatten(-1, (-1, 2)).contiguous())
        else:
            z = torch.fft.rfft(torch.view_as_real(z).flatten(-2))
        if not z.isfinite().all():
            raise Diverged
        for view, part in zip(result, (z.real, z.imag), strict=True):
            self._store(view, _all_indices(view.shape), part * statement.scale)

    def _routine(self, statement: Routine) -> None:
        outs, ins = self._fixed(statement.outs), self._fixed(statement.ins)
        tensors = [self._load(load(view), _all_indices(view.shape)) for view in ins]
        results = statement.algorithm.evaluate([out.shape for out in outs], *tensors)
        for out, result in zip(outs, results, strict=True):
            self._store(out, _all_indices(out.shape), result)

    def _map(self, statement: Map) -> None:
        out, indices = statement.out, _all_indices(statement.out.shape)
        values = self._values(statement, indices)
        value = values[statement.expr].expand(out.shape)
        for view, other in statement.others:
            self._store(view, indices, values[other].expand(out.shape))
        if statement.required:
            if not value.all():
                raise Diverged
        elif statement.reduce is None:
            self._store(out, indices, value)
        elif statement.along is not None:
            self._store(out, indices, _RUNNING[statement.reduce](value, statement.along))
        else:
            self._store(out, _all_indices(out.own().shape), _fold(statement.reduce, value, out))

    def _scatter(self, statement: Map, at: Expr) -> None:
        """One element at a time, since a later one may read what an earlier one wrote."""
        for indices in itertools.product(*map(torch.arange, statement.out.shape)):
            values = self._values(statement, indices)
            self._store(statement.out, indices, values[statement.expr], values[at])

    def _values(self, statement: Map, indices: Indices, total: Any = None) -> dict[Expr, torch.Tensor]:
        values: dict[Expr, torch.Tensor] = {}
        for expr in statement.order:
            args = [values[arg] for arg in expr.args]
            if expr.op == "load":
                values[expr] = self._load(expr, indices, *args)
            elif expr.op == "total":
                values[expr] = total if expr.detail is None else total[expr.detail]
            else:
                values[expr] = _compute(expr, args)
        return values

    def _load(self, expr: Expr, indices: Indices, further: torch.Tensor | int = 0) -> torch.Tensor:
        positions = _positions(expr.view, indices) + further
        if expr.view.buffer is COUNTING:
            return positions
        flat, start = self._memory(expr.view.buffer)
        return flat[start + positions].to(expr.dtype, copy=True)

    def _store(
        self, out: View, indices: Indices, value: torch.Tensor, further: torch.Tensor | int = 0
    ) -> None:
        flat, start = self._memory(out.buffer)
        flat[start + _positions(out, indices) + further] = value.to(out.dtype)


def _compute(expr: Expr, args: list[torch.Tensor]) -> torch.Tensor:
    if expr.op == "constant":
        return torch.tensor(expr.detail, dtype=torch.float64 if expr.is_float else torch.int64).to(expr.dtype)
    if expr.op == "convert":
        return args[0].to(expr.dtype)
    if expr.op == "bitcast":
        return args[0].view(expr.dtype)
    if isinstance(expr.detail, torch.dtype):
        return args[0].to(expr.detail).to(expr.dtype)
    name = expr.detail if isinstance(expr.detail, str) else expr.op
    return (_OPERATIONS.get(name) or getattr(torch, name))(*args)


def _attention(statement: Attend, dtype: torch.dtype, **given: torch.Tensor) -> dict[str, torch.Tensor]:
    q, k, v, mask = given["q"], given["k"], given["v"], given.get("mask")
    scale = q.shape[-1] ** -0.5 if statement.scale is None else statement.scale
    scores = q @ k.mT * scale
    if statement.is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if mask is not None:
        scores = scores.masked_fill(mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    if "grad" in given:
        weights, grad = (scores - given["log_total"]).exp(), given["grad"]
        grad_scores = weights * (grad @ v.mT - given["inner"]) * scale
        return {"grad_q": grad_scores @ k, "grad_k": grad_scores.mT @ q, "grad_v": weights.mT @ grad}
    peak = scores.amax(-1, keepdim=True)
    peak = peak.masked_fill(peak == -torch.inf, 0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1) if statement.is_safe else total
    mixed = weights.to(dtype).to(v.dtype) @ v
    if (~mixed.isfinite() & ((total > 0) | statement.is_safe)).any():
        raise Diverged
    return {"out": mixed / total, "peak": peak, "total": total}


def _flat(tensor: torch.Tensor, size: int) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.data.as_strided([size // 2], [1])).flatten()
    return tensor.data.as_strided([size], [1])


def _all_indices(shape: Sequence[int]) -> Indices:
    return torch.meshgrid(*map(torch.arange, shape), indexing="ij") if shape else ()


def _positions(view: View, indices: Indices) -> torch.Tensor:
    return sum(
        (index * stride for index, stride in zip(indices, view.strides, strict=True)),
        torch.tensor(view.offset),
    )


def _fold(how: str, value: torch.Tensor, out: View) -> torch.Tensor:
    for dim, stride in enumerate(out.strides):
        if not stride:
            value = _REDUCTIONS[how](value, dim, keepdim=True)
    return value
