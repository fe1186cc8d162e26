"""Drops the entries of classes and functions that nothing but entries keeps alive.

Guards compare classes by address, so an entry has to hold them. A class that was made in a function, as
`parametrize` makes one for each module, holds that function's tensors in turn. So before each full
collection this does what the collector does, but takes an entry's references for weak ones: whatever has no
reference from outside, and cannot be reached from something that has, is dead.
"""

from __future__ import annotations

import collections
import gc
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from ..core import guards, paths
from ..host import cpython, signals
from ..host.lock import lock
from . import gc_hook
from .budget import Budget
from .entry import Entry
from .floats import VaryingFloats
from .table import EntryTable

# These limits bound the time that is added to a collection. Reaching one can only keep more alive.
MAX_OBJECTS = 1_000_000  # references from any further objects count as coming from outside
HOLDER_LEVELS = 3  # each level of the search for referrers scans the whole heap
MAX_HOLDERS = 200  # the scan compares each reference with each object that it looks for
# After this many collections without a new entry, the search stops. A model that then dies in a cycle of its
# own goes with the next collection, and its class with the one after.
MAX_SEARCHES = 3
_LIBRARIES = ("torch.", "jitspec.", "contextlib")
_UNREFERENCED = 0  # no object has this id
_HOLD_WEAKLY = (Entry, EntryTable, Budget, VaryingFloats)


class Owner(Protocol):
    entries: dict[Entry, None]

    @property
    def target(self) -> Any: ...

    def forget(self, is_orphan: Callable[[Entry], bool]) -> None: ...


_owners: weakref.WeakKeyDictionary[Owner, int] = weakref.WeakKeyDictionary()  # with the searches left


def watch(owner: Owner, entry: Entry) -> None:
    """Look after a cache from now on, if its new entry holds something that may die."""
    if any(True for _ in _collectables(entry)):
        _owners[owner] = MAX_SEARCHES
        _hook.install()


def _is_importable(cls: type) -> bool:
    found: Any = sys.modules.get(str(cls.__module__))
    for name in cls.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is cls


def _is_collectable(obj: Any) -> bool:
    """Whether it is a class, a closure or a function's globals, and no module is known to hold it."""
    if type(obj) is types.FunctionType:
        return bool(obj.__closure__) and not str(obj.__globals__.get("__name__")).startswith(_LIBRARIES)
    if type(obj) is dict:
        return obj is not getattr(sys.modules.get(str(obj.get("__name__"))), "__dict__", None)
    if not issubclass(type(obj), type) or not cpython.is_mutable_class(obj):
        return False
    # Some of torch's classes cannot be imported by name, but it only creates `nn.Module` classes at run time.
    is_torchs = str(obj.__module__).startswith(_LIBRARIES) and not issubclass(obj, torch.nn.Module)
    return not is_torchs and not _is_importable(obj)


def _collectables(entry: Entry) -> Iterator[Any]:
    held = [check.cls for check in entry.assumptions.classes]
    for guard in entry.assumptions.guards:
        if guard.test is guards.IS or guard.test is guards.TYPE:
            held.append(guard.expected)
        if guard.path.getter is set.__contains__:
            held += guard.path.extra  # a class that was looked up in a registry
        parent = guard.path.parent
        if guard.path.getter is paths.read_field and parent and parent.getter is paths.itself:
            (fixed_object,) = parent.extra
            held.append(fixed_object)  # such as a function that was found through a class
    return filter(_is_collectable, {id(obj): obj for obj in held}.values())


def _scan(find: Callable[..., list[Any]], *args: Any) -> list[Any]:
    """`find(*args)` without tuples, in one step of C code, which no other thread can interrupt.

    A tuple that another thread is still filling makes that thread raise if it has a second reference.
    """
    found: list[Any] = []
    fill = map(found.extend, itertools.starmap(find, [args]))
    others = itertools.compress(found, map(operator.is_not, map(type, found), itertools.repeat(tuple)))
    clear = map(list.clear, [found])
    return list(itertools.chain(fill, others, clear))


class _Heap:
    """A part of the heap. It ends at modules and their classes, which are alive and lead to everything."""

    def __init__(self, ends: set[int]) -> None:
        self.objects: dict[int, Any] = {}  # by id. While `dead` counts, nothing else here may hold them.
        self._ends = ends

    def _add(self, objects: list[Any]) -> list[Any]:
        """Returns those that are new."""
        by_id = {id(obj): obj for obj in filter(gc.is_tracked, objects)}
        by_id.pop(id(self.objects), None)
        new = [obj for key, obj in by_id.items() if key not in self.objects and key not in self._ends]
        new = [obj for obj in new if not (issubclass(type(obj), type) and _is_importable(obj))]
        self.objects.update(zip(map(id, new), new, strict=True))
        return new

    def add_reachable(
        self, level: list[Any], skipped: tuple[type, ...] = (), goals: set[int] | None = None
    ) -> None:
        """Stops early once it has all `goals`."""
        while level and len(self.objects) < MAX_OBJECTS and not (goals and goals <= self.objects.keys()):
            new = self._add(level)
            level = gc.get_referents(*[obj for obj in new if not issubclass(type(obj), skipped)])

    def add_possible_garbage(self, keys: set[int]) -> None:
        """References from garbage must not count: add young objects, and what holds those with `keys`."""
        for _ in range(HOLDER_LEVELS):
            holders = self._add(_scan(gc.get_referrers, *map(self.objects.get, keys)))
            self.add_reachable(gc.get_referents(*holders))
            keys = set(map(id, holders))
            if not 0 < len(keys) <= MAX_HOLDERS:
                break
        young = self._add(_scan(gc.get_objects, 0) + _scan(gc.get_objects, 1))
        self._add([obj for obj in gc.get_referents(*young) if type(obj) is tuple])

    def dead(self) -> set[int]:
        """The ids of the objects that only entries and garbage keep alive."""
        objects = self.objects
        objects[_UNREFERENCED] = []  # its count shows how many references the counting itself adds
        counts = dict(zip(objects, map(sys.getrefcount, objects.values()), strict=True))
        inside = collections.Counter(map(id, gc.get_referents(*objects.values())))
        level = {key for key, count in counts.items() if count - inside[key] > counts[_UNREFERENCED]}
        dead = set(objects)
        while level:
            dead -= level
            holders = [objects[key] for key in level if not issubclass(type(objects[key]), _HOLD_WEAKLY)]
            level = dead.intersection(map(id, gc.get_referents(*holders)))
        return dead


def _suspects(owner: Owner, ends: set[int]) -> set[int]:
    """The ids of the collectable objects in a cache's entries, except for those that its target holds."""
    own = _Heap(ends)
    keys = {id(obj) for entry in owner.entries for obj in _collectables(entry)}
    own.add_reachable([owner.target] if keys else [], skipped=_HOLD_WEAKLY, goals=keys)
    return keys.difference(own.objects)


def _dead() -> set[int]:
    modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
    ends = {*map(id, modules), *map(id, map(vars, modules))}
    suspects = {owner: keys for owner in list(_owners) if (keys := _suspects(owner, ends))}
    if not suspects:
        return set()
    heap, keys = _Heap(ends), set().union(*suspects.values())
    heap.add_reachable(list(suspects))
    searched = set().union(*(suspects[owner] for owner in suspects if _owners[owner] > 0))
    _owners.update({owner: _owners[owner] - 1 for owner in suspects})
    suspects.clear()
    if searched:
        heap.add_possible_garbage(searched & heap.objects.keys())
    return heap.dead() & keys


def _drop_orphans() -> None:
    dead = _dead()
    for owner in list(_owners) if dead else ():
        orphans = {entry for entry in owner.entries if not dead.isdisjoint(map(id, _collectables(entry)))}
        if orphans:
            owner.forget(orphans.__contains__)


def _before_collection() -> None:
    """A collection may start anywhere, so this neither waits for the lock nor works inside it."""
    is_mine = lock._is_owned  # type: ignore[attr-defined]

    def work() -> None:
        if lock.acquire(blocking=False):
            _drop_orphans()

    def release() -> None:
        if is_mine():
            lock.release()

    if _owners and not is_mine():
        signals.with_clean_up(work, release)


_hook = gc_hook.Hook(_before_collection)
