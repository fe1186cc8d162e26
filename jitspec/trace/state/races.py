"""Notices that state changed after the call read it, although the call did not write it.

Its guards would then describe a state that no single moment had, so the recording is dropped.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from ...core import constants, guards, paths
from ...core.paths import Path
from ..refusal import changed
from .reads import State

# Getters that read a container or a field, which another thread could write.
_PLAIN_READS = (dict.get, list.__getitem__, collections.deque.__getitem__, set.__contains__, paths.read_field)


def check_latest_reads(state: State) -> None:
    """After an instruction. Another thread may have changed what it read, and may change that back later."""
    _check_reads(state, [(path, state.log.seen[path]) for path in state.unconfirmed])
    state.unconfirmed.clear()


def check_everything(state: State) -> None:
    """After the call."""
    log = state.log
    _check_reads(state, log.seen.items())
    for guard in log.guards:
        if guard.test is guards.LENGTH or guard.test is guards.KEYS:
            obj = log.seen[guard.path]
            count = guard.expected if guard.test is guards.LENGTH else len(guard.expected)
            if id(obj) not in state.written and guards.raw_length(obj) != count:
                raise changed(guard.path)
    for cls, class_guard in log.classes.items():
        if not class_guard.holds():
            raise changed(f"{cls.__qualname__}.{class_guard.changed()}")


def _container_of(path: Path) -> Path | None:
    """What a path reads from, if that can be written."""
    if path.getter in _PLAIN_READS:
        return path.parent
    # `paths.by_position` takes three steps: to a dict's keys or values, to a tuple of them, and to one item.
    items = path.parent
    if items is None or items.getter is not tuple:
        return None
    view = items.parent
    return view.parent if view and view.getter in (dict.keys, dict.values) else None


def _check_reads(state: State, reads: Iterable[tuple[Path, Any]]) -> None:
    for path, before in reads:
        if (container := _container_of(path)) is None:
            continue
        parent = state.log.seen.get(container)
        if parent is None or id(parent) in state.written:
            continue
        try:
            if container is path.parent:
                now = path.getter(parent, *path.extra)
            else:
                now = path.fetch({container: parent})
        except IndexError:
            raise changed(path) from None
        # Some fields of C types are made anew on each read.
        if now is not before and constants.constant_key(now) != constants.constant_key(before):
            raise changed(path)
