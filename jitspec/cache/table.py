"""The dictionary from an `ArgumentSpec`, in its flat form, to the entries that were recorded with it."""

from __future__ import annotations

from typing import Any

from .. import backends
from ..backends import KeyPacker, replay
from ..core.key import generalise, key_of
from ..core.spec import Key
from ..host import building
from ..host.lock import lock
from . import guard_tree
from .entry import Entry
from .guard_tree import Probe, Tree

# Strides of size-1 dimensions give one key any number of packed forms. This only bounds their memory.
MAX_PACKED = 4096
# Lookups in Python that find a compiled entry, before the back end takes over. Its reader takes about 20 ms
# to compile, once per process, which a target whose calls are predicted should not pay.
PACK_AFTER = 256

Trees = tuple[Tree, Tree]  # the specialised entries are tried before the general ones


class EntryTable:
    """Looks a call up by its exact key, and then by its general one.

    The entries of one key differ in the state that they read, or in the branches that they took.
    A tree over their guards chooses among them.
    """

    def __init__(self, backend_name: str) -> None:
        self.specialised: dict[Key, Tree] = {}
        self.general: dict[Key, Tree] = {}  # entries that leave a size or a number in the arguments open
        self.longest_key = 0
        self._all: Trees = [], []  # across keys: the entries without variables in their guards, and the rest
        self._probes: dict[Probe, replay.Run] = {}
        # Native code reads a key much faster than `key_of`, but as bytes. So remember where those led.
        self._packer: KeyPacker | None = None
        self._pack: replay.Run = _not_packed
        self._by_packed_key: dict[bytes | None, list[Entry] | Trees] = {}
        self._backend_name = backend_name
        self._slow_lookups = 0

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Entry]:
        """The entries that could serve a call, in the order to try them."""
        pack, remembered = self._pack, self._by_packed_key
        packed = pack(args, kwargs)
        known = remembered.get(packed)
        if known is not None:
            return known if isinstance(known, list) else _find_in(known, args, kwargs)
        if not any(self._all) or (key := key_of(args, kwargs)) is None:
            return []
        try:
            specialised = self.specialised.get(key, [])
        except TypeError:  # symbolic sizes have no hash
            return []
        trees = specialised, self.general.get(generalise(key), []) if self.general else []
        found = _find_in(trees, args, kwargs)
        if found and self._packer is None:
            self._count_slow_lookup(found[0])
        elif found and packed and self._packer:
            if len(remembered) >= MAX_PACKED:
                remembered.clear()
            if self._packer.covers(found[0].assumptions.spec):
                remembered[packed] = found if all(type(tree) is list for tree in trees) else trees
            else:  # bytes that leave out a part, such as a dataclass's fields, stand for many keys
                remembered[packed] = self._all
        return found

    def _count_slow_lookup(self, entry: Entry) -> None:
        """Have the back end read keys once that pays. If it cannot, Python goes on doing so."""
        if entry.native is None:
            return
        self._slow_lookups += 1
        if self._slow_lookups == PACK_AFTER and (backend := backends.choose(self._backend_name)):
            with lock:
                packer = building.attempt("compiling the key's reader", backend.key_packer)
            if not isinstance(packer, building.Failure):
                self._packer, self._pack = packer, packer.pack

    def nearest(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Entry]:
        """The general and the specialised entry, under any key, that agree with a call for longest."""
        return [entry for tree in self._all[::-1] if (entry := guard_tree.nearest(tree, args, kwargs))]

    def rebuild(self, entries: list[Entry]) -> None:
        """Hold these entries, which are listed oldest first, and no others."""
        entries = _traces_first(sorted(entries[::-1], key=_sizes_from_data, reverse=True))
        specialised: dict[Key, list[Entry]] = {}
        general: dict[Key, list[Entry]] = {}
        for entry in entries:
            groups = general if entry.has_general_key else specialised
            groups.setdefault(entry.key, []).append(entry)
        compiled, self._probes = self._probes, {}

        def compile_probe(probe: Probe) -> replay.Run:
            if probe not in self._probes:
                self._probes[probe] = compiled.get(probe) or replay.compile_probe(*probe)
            return self._probes[probe]

        def tree_of(group: list[Entry]) -> Tree:
            if len(group) < 2:
                return group
            tree = building.attempt("building a guard tree", lambda: guard_tree.build(group, compile_probe))
            return group if isinstance(tree, building.Failure) else tree

        self.specialised = {key: tree_of(group) for key, group in specialised.items()}
        self.general = {key: tree_of(group) for key, group in general.items()}
        exact = [entry for entry in entries if not entry.assumptions.sized]
        self._all = tree_of(exact), tree_of([entry for entry in entries if entry.assumptions.sized])
        self.longest_key = max(map(len, [*specialised, *general]), default=0)
        self._by_packed_key = {}


def _find_in(trees: Trees, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Entry]:
    specialised, general = trees
    found = guard_tree.find(specialised, args, kwargs) if specialised else []
    if not general:
        return found
    more = guard_tree.find(general, args, kwargs)
    return _traces_first(found + more) if found else more


def _sizes_from_data(entry: Entry) -> int:
    """Of two entries for one call, that with fewer is likely for a rare outcome, such as an empty mask."""
    return sum(variable.from_data for variable in entry.variables)


def _not_packed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    return None


def _traces_first(entries: list[Entry]) -> list[Entry]:
    """An eager entry's guards stop early, so it must not come before a trace that they also admit."""
    return sorted(entries, key=lambda entry: entry.refusal is not None)
