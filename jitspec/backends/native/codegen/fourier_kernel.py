"""The kernel for a `Fourier` statement, and when threads share it."""

from __future__ import annotations

import math

from ..ir.complex_numbers import Parts
from ..ir.expressions import constant
from ..ir.statements import Fourier
from .fourier_emitter import FourierEmitter, task_counts
from .fourier_plan import FourierSpec, Signal, max_radix
from .map_kernel import PARALLEL_WORK, as_word
from .stand_ins import StandIns
from .target import Target
from .text import Code
from .vectors import Access, Launch, Threads


class FourierKernel(FourierSpec):
    def emit(self) -> Code:
        return FourierEmitter(self).run()

    def tasks(self) -> int:
        return math.prod(task_counts(self)) if self.parallel else 0


def describe(statement: Fourier, target: Target) -> Launch:
    table = StandIns(coarse=lambda _: 2)

    def signal(parts: Parts, first: int) -> Signal:
        real, imag = (Access(i, view.dtype, table.each(view.strides)) for i, view in enumerate(parts, first))
        is_transposed = statement.plan.vector is not None and parts.is_contiguous(-1)
        return Signal(real, imag, parts.is_interleaved, is_transposed)

    batch = table.each(statement.out.shape[:-1])
    source, result = signal(statement.source, 0), signal(statement.result, 2)
    surplus = statement.work - PARALLEL_WORK
    kernel = FourierKernel(
        batch=batch,
        length=statement.length,
        source=source,
        result=result,
        inverse=statement.inverse,
        is_real=statement.is_real,
        is_scaled=statement.scale != 1,
        plan=statement.plan,
        max_radix=max_radix(target),
        sizes=len(table.sizes),
        parallel=type(surplus) is not int or surplus >= 0,
    )
    threads = None if type(surplus) is int else Threads(table.actual(kernel.tasks()), surplus)
    operands = [view.start for view in (*statement.source, *statement.result, statement.twiddles)]
    scale = as_word(constant(statement.scale, statement.out.dtype))
    return Launch(kernel, operands, [scale], table.sizes, threads)
