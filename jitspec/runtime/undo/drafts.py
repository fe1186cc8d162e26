"""Draws from `random` and `np.random` in a hit that may still be abandoned.

The tape in `draws` cannot serve these, since an eager call takes its numbers straight from C. So the hit
draws from a *draft*, a copy of the generator, and *commits* it once its checks have passed. Until then there
is nothing to undo. If another thread has used the generator meanwhile, the commit fails and abandons the hit.
"""

from __future__ import annotations

import threading
from typing import Any

from ...core.ir import Diverged
from ...host import generators

# A slow branch meets more conflicts than a quick one, so frequent conflicts would bias the outcomes. A
# generator may have a few, and then one for each thousand commits.
_FREE_CONFLICTS, _COMMITS_PER_CONFLICT = 8, 1000
_credit: dict[int, int] = {}  # in commits, by the id of a generator that has had a conflict


def is_contended(generator: Any) -> bool:
    return _credit.get(id(generator), 0) < 0


class Draft:
    """`copy` stands for a generator, whose state is `before` until the commit and then `after`."""

    __slots__ = ("after", "before", "copy", "copy_state", "state")

    def __init__(self, generator: Any, copies: Copies) -> None:
        self.state, self.copy, self.copy_state = copies.latest
        if not self.state.is_of(generator):
            self.state = copies.switch_to(generator)
        self.before = self.state.read()
        self.after: generators.Snapshot | None = None
        self.copy_state.write(self.before)

    def commit(self) -> None:
        after = self.copy_state.read()
        if not self.state.replace(self.before, after):
            self._note_conflict()
            raise Diverged
        self.after = after
        if _credit and (key := id(self.state.generator)) in _credit:
            _credit[key] += 1

    def take_back(self) -> None:
        """Undo the commit, unless another thread has drawn since."""
        if self.after is not None and not self.state.replace(self.after, self.before):
            self._note_conflict()

    def _note_conflict(self) -> None:
        key, most = id(self.state.generator), _FREE_CONFLICTS * _COMMITS_PER_CONFLICT
        _credit[key] = min(_credit.get(key, most), most) - _COMMITS_PER_CONFLICT


class Copies(threading.local):
    """A spare generator for each thread, as making one is slow."""

    def __init__(self, cls: type, bits_class: type) -> None:
        self._bits_class = bits_class
        copy = generators.new_generator(cls, bits_class)
        copy_state = generators.state_of(copy)
        self.latest = copy_state, copy, copy_state  # the first is the state that was drafted last

    def switch_to(self, generator: Any) -> generators.State:
        if type(generators.bit_generator(generator)) is not self._bits_class:
            raise Diverged
        state = generators.state_of(generator)
        self.latest = state, *self.latest[1:]
        return state
