"""Turning jitspec off, for a block or for the process."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator

from .. import trace

_OFF_EVERYWHERE = os.environ.get("JITSPEC_DISABLE", "").lower() not in ("", "0", "false")
_off = contextvars.ContextVar("jitspec_disabled", default=_OFF_EVERYWHERE)

# Not empty while any thread records or is disabled, so that the usual hit tests one thing.
detours: list[None] = [None] * _OFF_EVERYWHERE

is_disabled = _off.get


@contextlib.contextmanager
def detour() -> Iterator[None]:
    detours.append(None)
    try:
        yield
    finally:
        detours.pop()


@contextlib.contextmanager
def disable() -> Iterator[None]:
    """Run jitted calls eagerly inside the block, on this thread. Their entries stay."""
    trace.interrupt("jitspec.disable")
    token = _off.set(True)
    try:
        with detour():
            yield
    finally:
        _off.reset(token)
