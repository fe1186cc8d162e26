"""The rules that lower torch's operators. An operator's row in `core/ops/table.py` names its rule."""

from __future__ import annotations

import operator
import sys

from .....core.ops import Op
from ..builder import Rule
from . import (  # noqa: F401
    attention,
    convolution,
    indexing,
    losses,
    movement,
    normalization,
    pointwise,
    products,
    recurrent,
    reductions,
    windows,
)


def rule_for(facts: Op) -> Rule:
    assert facts.native is not None
    if isinstance(facts.native, str):
        return operator.attrgetter(facts.native)(sys.modules[__name__])
    return facts.native
