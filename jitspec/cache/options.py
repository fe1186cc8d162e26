"""The settings of one jitted target."""

from __future__ import annotations

import dataclasses

from ..backends import NAMES

DEFAULT_MAXSIZE = 128  # as for `functools.lru_cache`


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "auto"
    warmup: int | None = None
    maxsize: int = DEFAULT_MAXSIZE
    strict: bool = False
    dynamic: bool | None = None

    def __post_init__(self) -> None:
        if self.backend not in NAMES:
            raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, not {self.backend!r}")
        if self.warmup is not None:
            _check_count("warmup", self.warmup, least=0)
        if self.dynamic is not None and type(self.dynamic) is not bool:
            raise TypeError(f"dynamic must be True, False or None, not {self.dynamic!r}")
        _check_count("maxsize", self.maxsize, least=1)


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
