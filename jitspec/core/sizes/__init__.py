"""Integers that are known only when an entry runs: sizes, strides, offsets and Python ints that vary.

A `Size` stands wherever an int may. Arithmetic gives another `Size`, or an int once the variables cancel.
Each has a *hint*: its value in the recorded call.

Comparing a size gives the answer for the hint. Unless that answer holds for all values, it becomes a
*condition* of the code that is being built. Using a size as a plain int *pins* it to its hint. So code that
forgets about sizes makes an entry serve fewer calls, and cannot make it wrong.

    if rows > 64: ...               # adds the condition `rows > 64`, or `rows <= 64`
    if hint(rows) > 64: ...         # for a choice that is right either way, such as a tile's shape
    if surely_at_most(end, start)   # for a rewrite that is right only if it always holds

A tensor's size that is a `Size` is at least 2. Sizes 0 and 1 are constants, in entries of their own.
A cache that is keyed by sizes would skip their comparisons on a hit, and so lose conditions.
"""

from .conditions import Condition, Conditions, surely_at_most, surely_equal
from .size import (
    INT64,
    Operation,
    Size,
    UndecidedError,
    Variable,
    common_divisor,
    divide,
    evaluate,
    exact_quotient,
    hint,
    hints,
    is_symbolic,
    key,
    largest,
    map_sizes,
    operation,
    same,
    sizes_in,
    smallest,
    variables_in,
)

__all__ = [
    "INT64",
    "Condition",
    "Conditions",
    "Operation",
    "Size",
    "UndecidedError",
    "Variable",
    "common_divisor",
    "divide",
    "evaluate",
    "exact_quotient",
    "hint",
    "hints",
    "is_symbolic",
    "key",
    "largest",
    "map_sizes",
    "operation",
    "same",
    "sizes_in",
    "smallest",
    "surely_at_most",
    "surely_equal",
    "variables_in",
]
