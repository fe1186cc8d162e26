"""Keeps weights out of the caches when a program reads more of them than any cache holds.

None would still be there on the next call, and they would evict what the Python between two calls needs.
"""

from __future__ import annotations

from ..codegen import target
from ..codegen.typical import typical_bytes
from ..ir.statements import Contract, Lowered

MIN_BYTES = 100 << 20  # more than the largest L3 that one Zen core can use


def has_useful_hint() -> bool:
    """What a non-temporal prefetch does depends on the processor. Its gain was measured only on Zen."""
    return target.host().cpu.startswith("znver")


def bypass_caches(lowered: Lowered) -> None:
    products = [statement for statement in lowered.statements if isinstance(statement, Contract)]
    operands = {view.buffer: typical_bytes(view) for p in products for view in (p.a, p.b)}
    if sum(operands.values()) < MIN_BYTES or not has_useful_hint():
        return
    for product in products:
        assert product.tiling is not None
        product.tiling = product.tiling._replace(bypasses_caches=True)
