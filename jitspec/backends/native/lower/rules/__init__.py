"""The rules that lower torch's operators. An operator's row in `core/ops/table.py` names its rule."""

from __future__ import annotations

import operator
import sys

from .....core.ir import need
from .....core.ops import Op
from ..builder import Rule
from . import (  # noqa: F401
    attention,
    complexes,
    convolution,
    distances,
    fourier,
    indexing,
    linalg,
    losses,
    movement,
    normalization,
    pointwise,
    products,
    recurrent,
    reductions,
    resizing,
    sorting,
    windows,
)


def rule_for(facts: Op) -> Rule:
    assert facts.native is not None
    return _named(facts.native) if isinstance(facts.native, str) else facts.native


def complex_rule_for(facts: Op) -> Rule:
    if facts.native_complex is not None:
        return _named(facts.native_complex)
    need(facts.linear_in is not None, "it has no kernel for complex numbers")
    return complexes.by_parts(rule_for(facts), facts.linear_in or ())


def _named(name: str) -> Rule:
    return operator.attrgetter(name)(sys.modules[__name__])
