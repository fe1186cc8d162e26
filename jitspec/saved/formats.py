"""What each format has added. A program is saved in the oldest that can describe it."""

from __future__ import annotations

from typing import Any

from ..core import ops
from . import python_calls
from .allowed import ARITHMETIC, COMPOSITES

_TESTS_OF_2 = ("strides", "requires_grad", "general_array")
# Torch's own operators say `saved_since` in their rows.
_FUNCTIONS_OF_2 = {"jitspec.expect_overlaps", "jitspec.integer", "operator.is_", "torch.Size"}
_FUNCTIONS_OF_2 |= {"math.ceil", "math.floor", "math.log2", "python.round"}
_FUNCTIONS_OF_2 |= {"math.pow", "math.isfinite", "math.isinf", "math.isnan", "python.min", "python.max"}
_FUNCTIONS_OF_2 |= python_calls.FUNCTIONS.keys() - ARITHMETIC.keys()


def oldest_for(entries: list[dict[str, Any]]) -> int:
    if any("variables" in entry for entry in entries):
        return 2
    checks = [_format_of_check(check) for entry in entries for check in entry["checks"]]
    nodes = [_format_of_node(node) for entry in entries for node in entry["nodes"]]
    return max([1, *checks, *nodes])


def _format_of_check(check: dict[str, Any]) -> int:
    root, *_ = check["path"]
    return 2 if root == "settings" or check["test"] in _TESTS_OF_2 else 1


def _is_python_number(operand: Any) -> bool:
    return type(operand) is not str and not (type(operand) is dict and "numpy" in operand)


def _format_of_node(node: dict[str, Any]) -> int:
    if "body" in node:  # a scan
        return max(map(_format_of_node, node["body"]["nodes"]), default=1)
    if node["op"] in _FUNCTIONS_OF_2:
        return 2
    if node["op"] in ARITHMETIC and not all(map(_is_python_number, node["args"])):
        return 2
    owner, name, *_ = node["op"].split(".")
    if owner == "VF" or (name in COMPOSITES and not ops.may_be_saved(name)):
        return 2
    return ops.named(name).saved_since
