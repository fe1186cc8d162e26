"""Turning jitspec off, for a block or for the process."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator

from .. import trace
from ..trace import detours

__unwatched__ = True  # a recorded call may enter `disable`

_OFF_EVERYWHERE = os.environ.get("JITSPEC_DISABLE", "").lower() not in ("", "0", "false")
_off = contextvars.ContextVar("jitspec_disabled", default=_OFF_EVERYWHERE)

if _OFF_EVERYWHERE:
    detours.add("JITSPEC_DISABLE")

is_disabled = _off.get


@contextlib.contextmanager
def disable() -> Iterator[None]:
    """Run jitted calls eagerly inside the block, on this thread. Their entries stay."""
    trace.interrupt("jitspec.disable")
    was_off, block = _off.get(), object()

    def restore() -> None:
        _off.set(was_off)
        detours.discard(block)

    try:
        try:
            detours.add(block)
            _off.set(True)
            yield
        finally:
            restore()
    except BaseException:  # a signal may have interrupted `restore` itself, as in `signals.with_clean_up`
        restore()
        raise
