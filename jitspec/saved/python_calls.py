"""The calls of NumPy, and those that make text, which a saved program may have.

They compute on numbers that vary, such as a time step, and on arrays that the program makes.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from ..core.constants import ATOMS
from ..core.ir import Node
from ..runtime import arrays
from ..trace.output import text
from ..trace.python import numpy_table
from .errors import require

CHECKS = (arrays.expect_kind, arrays.expect_layout, arrays.expect_sizes_from)
_ATTRIBUTES = {"T": np.transpose, "real": np.real, "imag": np.imag}


def _named(prefix: str, owner: Any, names: Any) -> dict[str, Any]:
    return {f"{prefix}.{name}": getattr(owner, name) for name in sorted(names) if hasattr(owner, name)}


def _is_on_numbers(obj: Any) -> bool:
    is_scalar_type = isinstance(obj, type) and obj in ATOMS and issubclass(obj, np.generic)
    return is_scalar_type or type(obj) is np.ufunc


_METHODS = numpy_table.NAMES | numpy_table.WRITING_METHODS
_OF_TEXT = (text.as_json, text.converted, text.concatenate, text.interpolate)
_ON_NUMBERS = {name: obj for name, obj in vars(np).items() if _is_on_numbers(obj)}
# A function is saved under its first name here, which both NumPy 1 and 2 have: "arccos", and not "acos".
FUNCTIONS: dict[str, Any] = {
    "numpy.bool": np.bool_,
    **_named("numpy", np, [name for name, obj in _ON_NUMBERS.items() if name == obj.__name__]),
    **_named("numpy", np, _ON_NUMBERS),
    **_named("numpy", np, [*numpy_table.NAMES & vars(np).keys(), "copyto"]),
    **_named("numpy.linalg", np.linalg, numpy_table.NAMES),
    **_named("numpy.fft", np.fft, numpy_table.NAMES),
    **_named("numpy.ndarray", np.ndarray, _METHODS),
    **_named("numpy.generic", np.generic, _METHODS),
    **_named("math", math, numpy_table.MATH),
    **_named("operator", operator, ("contains", "index", "invert", "matmul", "pos")),
    **_named("str", str, [*text.LAYOUT_METHODS, "join"]),
    **{f"python.{function.__name__}": function for function in (all, any, sum, format, list, dict)},
    **{f"jitspec.{f.__name__}": f for f in (*CHECKS, arrays.exact_float, arrays.view_of, *_OF_TEXT)},
}


def unwrapped(node: Node) -> tuple[Any, tuple[Any, ...]]:
    """The function and the arguments to save. A loaded program's own recording wraps the call again."""
    function = getattr(node.op, "lenient", node.op)
    if function is getattr and node.args[1] in _ATTRIBUTES:
        return _ATTRIBUTES[node.args[1]], node.args[:1]
    return function, node.args


def check(node: Node) -> None:
    """A template could otherwise read any attribute of an operand."""
    if node.op is text.interpolate:
        template = node.args[0] if node.args and not node.kwargs else None
        require(type(template) is str and text.is_plain_template(template), "it needs a plain template")
