"""The rules that lower torch's operators. An operator's row in `core/ops/table.py` names its rule.

Each file is imported when a graph first needs it, since a first compile should be quick.
"""

from __future__ import annotations

import importlib

from .....core.ir import need
from .....core.ops import Op
from ..builder import Rule


def rule_for(facts: Op) -> Rule:
    assert facts.native is not None
    return _named(facts.native) if isinstance(facts.native, str) else facts.native


def complex_rule_for(facts: Op) -> Rule:
    if facts.native_complex is not None:
        return _named(facts.native_complex)
    need(facts.linear_in is not None, "it has no kernel for complex numbers")
    from .complexes import by_parts

    return by_parts(rule_for(facts), facts.linear_in or ())


def _named(name: str) -> Rule:
    module, _, rule = name.partition(".")
    return getattr(importlib.import_module(f".{module}", __package__), rule)
