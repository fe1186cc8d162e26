"""Keeps the cycle collector off while any thread records or compiles.

Finalizers of unrelated objects must not run in the middle of a trace. And compiling makes many objects, which
would set off a full collection that takes as long again.
"""

from __future__ import annotations

import gc
import os
import threading

_pauses: dict[object, int] = {}  # the thread of each owner
_found_it_on: set[object] = set()  # owners that turned it off, if it has not been turned on since


def pause(owner: object) -> None:
    """Each pause has an owner, and not a count, so that an interrupted `resume` can be repeated."""
    _pauses[owner] = threading.get_ident()
    if gc.isenabled():
        _found_it_on.add(owner)
        gc.disable()


def resume(owner: object) -> None:
    """Safe to repeat, and to call after a `pause` that was cut short."""
    _pauses.pop(owner, None)
    owners = _found_it_on.copy()
    if owners and not _pauses:
        gc.enable()
        _found_it_on.difference_update(owners)


def _forget_other_threads() -> None:
    for owner, thread in list(_pauses.items()):
        if thread != threading.get_ident():
            resume(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
