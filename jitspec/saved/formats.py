"""What each format has added. A program is saved in the oldest that can describe it."""

from __future__ import annotations

import re
from typing import Any

_TESTS_OF_2 = ("strides", "requires_grad")
# As an aten operator or as its binding.
_OPERATORS_OF_2 = re.compile(
    r"\b(linalg[._](cond|eigvals|eigvalsh|matrix_rank|svdvals)|nanquantile|expect_overlaps|operator\.is_)\b"
)


def oldest_for(entries: list[dict[str, Any]]) -> int:
    checks = [check for entry in entries for check in entry["checks"]]
    has_new_check = any(check["path"][0] == "settings" or check["test"] in _TESTS_OF_2 for check in checks)
    return 2 if has_new_check or any(map(_has_new_operator, entries)) else 1


def _has_new_operator(scope: dict[str, Any]) -> bool:
    """`scope` is an entry or the body of a scan."""
    bodies = [node["body"] for node in scope["nodes"] if "body" in node]
    return any(_OPERATORS_OF_2.search(node["op"]) for node in scope["nodes"]) or any(
        map(_has_new_operator, bodies)
    )
