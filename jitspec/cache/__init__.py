"""The executor cache: finds the entry that serves a call, and decides when to record a new one."""

from .cache import Cache, FallbackError, all_caches
from .counters import Stats, retired
from .direct import Wrapper
from .entry import Entry
from .options import Options
from .switch import disable

__all__ = [
    "Cache",
    "Entry",
    "FallbackError",
    "Options",
    "Stats",
    "Wrapper",
    "all_caches",
    "disable",
    "retired",
]
