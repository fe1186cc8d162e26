"""Merges the two statements that compute the parts of a complex result.

They then share their loads and what they have in common, such as an exponential, and interleaved parts are
stored as whole vectors. The even and odd columns of a transposed convolution are stored in the same way.
"""

from __future__ import annotations

from ....core.sizes import same
from ..ir.complex_numbers import Parts
from ..ir.statements import Lowered, Map, Statement, blocks
from ..ir.views import View


def pair_parts(lowered: Lowered) -> None:
    for block in blocks(lowered.segments):
        paired: list[Statement] = []
        for statement in block:
            first = paired[-1] if paired else None
            is_free = lowered.backups.keys().isdisjoint((first, statement))
            if (
                isinstance(first, Map)
                and isinstance(statement, Map)
                and is_free
                and _are_parts(first, statement)
            ):
                paired[-1] = both = Map(first.out, first.expr, others=((statement.out, statement.expr),))
                both.origin = tuple(dict.fromkeys(first.origin + statement.origin))
            else:
                paired.append(statement)
        block[:] = paired


def _are_parts(real: Map, imag: Map) -> bool:
    if not (real.is_pointwise and imag.is_pointwise and real.origin and real.origin[-1:] == imag.origin[-1:]):
        return False
    node = real.origin[-1]
    first, second = real.out, imag.out
    is_complex = any(value.spec and value.spec.dtype.is_complex for value in (*node.outputs, *node.inputs))
    are_phases = node.name.startswith("aten.convolution") and _are_even_and_odd(first, second)
    if not (is_complex or are_phases):
        return False
    if not same((first.shape, first.strides), (second.shape, second.strides)):
        return False
    written = {first.buffer.holder, second.buffer.holder}
    is_apart = len(written) == 2 or Parts(first, second).is_interleaved
    return is_apart and written.isdisjoint(buffer.holder for buffer in real.reads + imag.reads)


def _are_even_and_odd(first: View, second: View) -> bool:
    has_even_steps = all(same(stride % 2, 0) for _, stride in first.wide_dims())
    return has_even_steps and Parts(first, second).is_interleaved
