"""What jitspec knows of each of torch's operators. Every stage looks it up here.

`table` has one row for each name, and `facts` says what a row can hold. An operator without a row still
works: it gets the defaults, and torch runs it.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from ...host import torch_private
from . import risks, table
from .facts import AddedTerm, Call, Composite, FloatOperand, Op, Region

__all__ = ["AddedTerm", "Call", "Composite", "FloatOperand", "Op", "Region", "risks"]

_DEFAULTS = Op()


def of(op: Any) -> Op:
    """The facts about a node's operator, which is one of the dispatcher's or a Python callable."""
    return _of_overload(op) if isinstance(op, torch_private.Operator) else named(op.__name__)


@functools.lru_cache(maxsize=4096)  # bounded, since a name can come from a saved file
def named(name: str) -> Op:
    """The facts about a torch function or Tensor method, such as "tolist" or "add_"."""
    return _with_families(_row(name), name)


@functools.cache
def _of_overload(op: torch_private.Operator) -> Op:
    known = torch_private.signature(op)
    facts = _row(known.name) if known.is_aten else _DEFAULTS
    if "pointwise" in known.tags:
        facts = facts._replace(overwrites=True)
    return _with_families(facts, str(op))


def _row(name: str) -> Op:
    return table.ROWS.get(name) or table.ROWS.get(name.removesuffix("_"), _DEFAULTS)


def _with_families(facts: Op, full_name: str) -> Op:
    for pattern, shared in table.FAMILIES:
        if re.search(pattern, full_name):
            for fact, value in shared.items():
                own = getattr(facts, fact)
                facts = facts._replace(**{fact: own + value if type(value) is tuple else value})
    return facts


def add(name: str, **facts: Any) -> None:
    """Add a row after the table has loaded. The name must not have one yet."""
    table.row(name, **facts)
    forget_lookups()


def forget_lookups() -> None:
    named.cache_clear()
    _of_overload.cache_clear()


def may_be_saved(name: str) -> bool:
    """Whether a saved program may call it. Public pointwise operators and reductions need no row."""
    if named(name).saved:
        return True
    is_public = name[:1].isalpha() and "backward" not in name
    return is_public and not torch_private.tags_of_any_overload(name).isdisjoint(("pointwise", "reduction"))


def may_draw(name: str) -> bool:
    """Whether it uses the RNG for some arguments."""
    return "nondeterministic_seeded" in torch_private.tags_of_any_overload(name)
