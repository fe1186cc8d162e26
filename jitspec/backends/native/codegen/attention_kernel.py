"""The kernels for an `Attend`. They take a block of queries through the keys, and keep one block of scores.

The softmax is the online one: each block of keys rescales what the blocks before have added up.
"""

from __future__ import annotations

import functools
import math

from ....core.sizes import same
from ..ir.expressions import INF, Expr, fma, where
from ..ir.functions import exp, softmax_weight
from ..ir.statements import Attend
from ..ir.views import simplify
from .attention_blocks import KEY_BLOCK, AttentionSpec, Blocks, Matrix, Range
from .contract_plan import count_parts
from .stand_ins import StandIns
from .target import Target
from .text import Code, Index
from .vectors import FAILED, Access, Launch, Threads

PARALLEL_WORK = 400_000  # multiplications that outweigh waking threads, as in `contract_kernel`


class AttentionKernel(AttentionSpec):
    def emit(self) -> Code:
        emitter = _Backward(self) if self.is_backward else _Forward(self)
        emitter.code.tasks(self.task_sizes, emitter.task, parallel=True)
        return emitter.code.finish()

    @property
    def is_backward(self) -> bool:
        return "grad" in dict(self.accesses)

    @property
    def task_sizes(self) -> list[int]:
        """All queries of the heads that share keys add to one gradient, so they make one task."""
        if not self.is_backward:
            return [*self.batch, count_parts(self.queries, self.width)]
        strides = dict(self.accesses)["grad_k"].strides
        return [1 if same(stride, 0) else size for size, stride in zip(self.batch, strides, strict=False)]

    def tasks(self) -> int:
        return math.prod(self.task_sizes)


def describe(statement: Attend, target: Target) -> Launch:
    table, named = StandIns(coarse=lambda _: 2), statement.reading | statement.writing
    q, v = named["q"], named["v"]
    batch, strides = simplify(q.shape[:-2], [view.strides[:-2] for view in named.values()])
    accesses = tuple(
        (name, Access(number, view.dtype, table.each((*outer, *view.strides[-2:]))))
        for number, ((name, view), outer) in enumerate(zip(named.items(), strides, strict=True))
    )
    queries, keys, key_size, value_size = table.each((q.shape[-2], v.shape[-2], q.shape[-1], v.shape[-1]))
    kernel = AttentionKernel(
        batch=table.each(batch),
        queries=queries,
        keys=keys,
        key_size=key_size,
        value_size=value_size,
        accesses=accesses,
        scale=statement.scale,
        is_causal=statement.is_causal,
        is_safe=statement.is_safe,
        sizes=len(table.sizes),
        target=target,
    )
    threads = Threads(table.actual(kernel.tasks()), statement.work - PARALLEL_WORK)
    return Launch(kernel, [view.start for view in named.values()], [], table.sizes, threads)


class _Forward(Blocks):
    def task(self, indices: list[Index]) -> None:
        code, spec = self.code, self.spec
        *self.batch, block = indices
        queries = self.part(self._balanced(block), self.width, spec.queries)
        q, out = (self.matrix(name, queries.first) for name in ("q", "out"))
        if self._has_one_block and self._is_sheet(q, queries):
            self.q = q.transposed()
        else:
            self.load_sheet(self.q, q, queries.length, spec.key_size)
        mixed = self.sheet(spec.value_size)
        if not self._has_one_block:
            self.clear(mixed, spec.value_size)
        result = out.transposed() if self._is_sheet(out, queries) else mixed
        end = (
            code.smaller(code.linear([(queries.first, 1)], self.width), spec.keys)
            if self.skips_keys
            else None
        )
        blocks = self.parts(spec.keys if end is None else end, KEY_BLOCK)

        def step(index: Index, state: list[str]) -> list[str]:
            keys = self.part(index, KEY_BLOCK, spec.keys, end)
            return self._add_keys(mixed, queries, keys, *self.vectors(state))

        peak, total = self.vectors(code.loop(0, blocks, step, [self.filled(-INF).typed, self.zero.typed]))
        total = where(total.eq(0), 1, total) if spec.is_safe else total
        for name, value in (("peak", _finite(peak)), ("total", total)):
            self.set_row(self.matrix(name, queries.first).transposed(), 0, value, queries.length)
        factor = code.evaluate(1 / total).expr

        def divide(i: Index, sums: list[str]) -> list[str]:
            row = self.row(mixed, i).expr
            self.set_row(result, i, row * factor)
            return [code.evaluate(self.vectors(sums)[0] + row).name]

        (checksum,) = self.vectors(code.loop(0, spec.value_size, divide, [self.zero.typed]))
        self._decline_unless_finite(checksum if spec.is_safe else where(total > 0, checksum, 0))
        if end is not None:
            self._check_skipped_values(end, self.keys_that_torch_reads(queries))
        if result is mixed:
            self.store_sheet(mixed, out, queries.length, spec.value_size)

    @property
    def _has_one_block(self) -> bool:
        return type(self.spec.keys) is int and self.spec.keys <= KEY_BLOCK

    def _is_sheet(self, matrix: Matrix, queries: Range) -> bool:
        """Whether its columns are whole vectors, so that it needs no copy."""
        return same(matrix.strides[0], 1) and queries.length == self.width

    def _balanced(self, block: Index) -> Index:
        """Later queries see more keys, so take blocks from both ends in turn. Threads then get equal work."""
        if not self.skips_keys or isinstance(block, int):
            return block
        code, last = self.code, count_parts(self.spec.queries, self.width) - 1
        half, is_odd = code.pure(f"lshr i64 {block}, 1"), code.pure(f"trunc i64 {block} to i1")
        return code.select(is_odd, code.linear([(half, -1)], last), half)

    def _add_keys(self, mixed: Matrix, queries: Range, keys: Range, old_peak: Expr, total: Expr) -> list[str]:
        """Returns the new peak and total."""
        code, scores = self.code, self.scores
        peak = self.compute_scores(queries, keys)
        peak = code.evaluate(where(peak > old_peak, peak, old_peak)).expr
        shift = code.evaluate(_finite(peak)).expr

        def weigh(key: Index, sums: list[str]) -> list[str]:
            weight = code.evaluate(softmax_weight(self.row(scores, key).expr - shift)).expr
            self.set_row(scores, key, weight.to(self.accesses["q"].dtype))  # torch rounds it to a half type
            return [code.evaluate(self.vectors(sums)[0] + weight).name]

        (added,) = self.vectors(code.loop(0, keys.length, weigh, [self.zero.typed]))
        decay = None if self._has_one_block else code.evaluate(softmax_weight(old_peak - shift)).expr
        values = self.matrix("v", keys.first).transposed()
        self.add_product(mixed, self.spec.value_size, decay, values, scores, keys.length)
        total = added if decay is None else fma(total, decay, added)
        return [code.evaluate(value).name for value in (peak, total)]

    def _decline_unless_finite(self, checksum: Expr) -> None:
        with self.code.when(self.code.any_lane(self.code.evaluate(~(abs(checksum) < INF))), rarely=True):
            self.code.store("i64", 1, "%context", FAILED)

    def _check_skipped_values(self, first: Index, end: Index) -> None:
        """Torch multiplies them by zero, which gives NaN unless they are finite."""
        code, size = self.code, self.spec.value_size

        def columns(index: Index, _: list[str]) -> None:
            left, length = self.part(index, self.width, size)
            values = self.matrix("v", 0, left)

            def add(key: Index, sums: list[str]) -> list[str]:
                return [code.evaluate(self.row(values, key, length).expr + self.vectors(sums)[0]).name]

            self._decline_unless_finite(*self.vectors(code.loop_if_any(first, end, add, [self.zero.typed])))

        code.loop(0, self.parts(size, self.width), columns)


def _finite(peak: Expr) -> Expr:
    """What to subtract from the scores. If all are masked, their weights then come to zero and not NaN."""
    return where(peak.eq(-INF), 0, peak)


class _Backward(Blocks):
    """Computes each block of weights again, from the log-sum-exp that the forward pass saved."""

    def __init__(self, spec: AttentionKernel) -> None:
        super().__init__(spec)
        self.grad, self.grad_q = self.sheet(spec.value_size), self.sheet(spec.key_size)
        self.grad_scores = self.sheet(KEY_BLOCK)
        pairs = zip(spec.batch, spec.task_sizes, strict=True)
        self.inner_sizes = [1 if same(size, shared) else size for size, shared in pairs]

    def task(self, outer: list[Index]) -> None:
        def block(inner: list[Index], _: list[str]) -> None:
            self.batch = [self.code.linear([(i, 1)], o) for i, o in zip(inner[:-1], outer, strict=True)]
            self._block(self.part(inner[-1], self.width, self.spec.queries))

        self.code.nest([*self.inner_sizes, count_parts(self.spec.queries, self.width)], block)

    def _block(self, queries: Range) -> None:
        spec, (first, length) = self.spec, queries
        self.load_sheet(self.q, self.matrix("q", first), length, spec.key_size)
        self.load_sheet(self.grad, self.matrix("grad", first), length, spec.value_size)
        self.clear(self.grad_q, spec.key_size)
        log_total, inner = (
            self.row(self.matrix(name, first).transposed(), 0, length).expr for name in ("log_total", "inner")
        )
        end = self.keys_that_torch_reads(queries) if self.skips_keys else None

        def step(index: Index, _: list[str]) -> None:
            keys = self.part(index, KEY_BLOCK, spec.keys, end)
            self.compute_scores(queries, keys)
            weigh = functools.partial(self._weigh, queries, keys, log_total, inner)
            self.code.loop(0, self.parts(keys.length, self.height), weigh)
            k = self.matrix("k", keys.first).transposed()
            self.add_product(
                self.grad_q, spec.key_size, self.filled(1).expr, k, self.grad_scores, keys.length
            )
            self._sum_over_queries("grad_k", self.grad_scores, "q", spec.key_size, queries, keys)
            self._sum_over_queries("grad_v", self.scores, "grad", spec.value_size, queries, keys)

        self.code.loop(0, self.parts(spec.keys if end is None else end, KEY_BLOCK), step)
        self.store_sheet(self.grad_q, self.matrix("grad_q", first), length, spec.key_size)

    def _weigh(
        self, queries: Range, keys: Range, log_total: Expr, inner: Expr, tile: Index, _: list[str]
    ) -> None:
        """For one tile of keys, turn the scores into weights, and fill `grad_scores`."""
        code, rows = self.code, self.indices(tile, self.height, keys.length)
        sums = self.tile(
            self.matrix("v", keys.first), rows, self.spec.value_size, lambda i: self.row(self.grad, i)
        )
        for row, total in zip(rows, sums, strict=True):
            self.set_row(self.grad_scores, row, (total - inner) * self.scale)
        hide = self.causal_mask(queries, keys)  # again, since `log_total` may be NaN

        def weigh(key: Index, _: list[str]) -> None:
            weight = code.evaluate(hide(key, exp(self.row(self.scores, key).expr - log_total), 0)).expr
            self.set_row(self.scores, key, weight)
            self.set_row(self.grad_scores, key, self.row(self.grad_scores, key).expr * weight)

        code.loop(rows[0], code.linear([(rows[-1], 1)], 1), weigh)

    def _sum_over_queries(
        self, name: str, sheet: Matrix, source: str, size: int, queries: Range, keys: Range
    ) -> None:
        """Add `sheet @ source` to a gradient. Here the lanes run along its rows."""

        def add(corner: list[Index], _: list[str]) -> None:
            left, length = self.part(corner[1], self.width, size)
            out, b = self.matrix(name, keys.first, left), self.matrix(source, queries.first, left)
            rows = self.indices(corner[0], self.height, keys.length)
            sums = self.tile(sheet, rows, queries.length, lambda query: self.row(b, query, length))
            old = [self.row(out, row, length).expr for row in rows]  # all first, since a row may come twice
            for row, before, total in zip(rows, old, sums, strict=True):
                self.set_row(out, row, before + total, length)

        self.code.nest([self.parts(keys.length, self.height), self.parts(size, self.width)], add)
