"""Searches a dict for a string in line, as `_Py_dict_lookup` in CPython's `Objects/dictobject.c` does.

Without dict versions, a hit searches several dicts for each module, and `PyDict_GetItem` would take most of
its fixed cost.
"""

from __future__ import annotations

from ....host import cpython
from ....host.cpython import DictKeys
from .c_api import ObjectCode

NO_HASH = -1  # no object's hash, and what a string holds until it has been hashed
_EMPTY = -1  # an index that ends the search. That of a deleted item is -2.
_PERTURB_SHIFT = 5
_LOG2_SHORT_INDICES, _LOG2_INT_INDICES = 8, 16  # tables from these sizes on have wider indices than bytes
_ENTRY_BYTES = 16  # a key and its value


def hash_word(key: object) -> int:
    return hash(key) if type(key) is str else NO_HASH


def search(code: ObjectCode, mapping: str, key: str, key_hash: str) -> str:
    """What `PyDict_GetItem` returns, which is called for any unusual case. `key_hash` is a `hash_word`."""
    found, unusual, done = code.stack("ptr"), code.label(), code.label()
    with code.scope():
        flags = code.load("i64", code.load("ptr", mapping, cpython.TYPE), cpython.TYPE_FLAGS)
        code.check(code.test("ne", code.pure(f"and i64 {flags}, {cpython.DICT_SUBCLASS}"), 0), unusual)
        code.check(code.test("ne", key_hash, NO_HASH), unusual)
        table = _Table(code, mapping)
        code.check(code.test("ne", table.kind, DictKeys.ANY_KEYS), unusual)
        code.check(code.test("ult", table.log2_size, _LOG2_INT_INDICES), unusual)

        position, perturb, probe = code.stack("i64"), code.stack("i64"), code.label()
        code.store("i64", key_hash, position)
        code.store("i64", key_hash, perturb)
        code.store("ptr", "null", found)
        code.add(f"br label %{probe}")
        code.start(probe)
        current = code.load("i64", position)
        index = table.index_at(current)
        _leave_if(code, code.test("eq", index, _EMPTY), done)
        with code.when(code.test("sge", index, 0)):
            other = code.load("ptr", table.entry(index))
            with code.when(code.same(other, key)):
                code.store("ptr", table.value(index), found)
                _leave_if(code, "true", done)
            code.check(code.test("ne", code.load("i64", other, cpython.STR_HASH), key_hash), unusual)
        shifted = code.pure(f"lshr i64 {code.load('i64', perturb)}, {_PERTURB_SHIFT}")
        code.store("i64", shifted, perturb)
        code.store("i64", code.linear([(current, 5), (shifted, 1)], 1), position)
        code.add(f"br label %{probe}")
    code.start(unusual)
    with code.scope():
        code.store("ptr", code.c("PyDict_GetItem", mapping, key), found)
    code.add(f"br label %{done}")
    code.start(done)
    return code.load("ptr", found)


def _leave_if(code: ObjectCode, condition: str, label: str) -> None:
    otherwise = code.label()
    code.add(f"br i1 {condition}, label %{label}, label %{otherwise}")
    code.start(otherwise)


class _Table:
    """A dict's hash table of indices, and the entries that follow it. Its keys must all be strings."""

    def __init__(self, code: ObjectCode, mapping: str) -> None:
        self._code, self._mapping = code, mapping
        self._keys = code.load("ptr", mapping, cpython.DICT_KEYS)
        self.kind, self.log2_size = self._byte(DictKeys.KIND), self._byte(DictKeys.LOG2_SIZE)
        self._indices = code.at(self._keys, DictKeys.INDICES)

    def _byte(self, offset: int) -> str:
        return self._code.pure(f"zext i8 {self._code.load('i8', self._keys, offset)} to i64")

    def index_at(self, position: str) -> str:
        """The position wraps round."""
        code = self._code
        mask = code.linear([(code.pure(f"shl i64 1, {self.log2_size}"), 1)], -1)
        slot = code.pure(f"and i64 {position}, {mask}")

        def read(kind: str) -> str:
            return code.pure(f"sext {kind} {code.load(kind, code.at(self._indices, slot, kind))} to i64")

        is_wide = code.test("uge", self.log2_size, _LOG2_SHORT_INDICES)
        return code.either("i64", read("i8"), is_wide, lambda: read("i16"))

    def entry(self, index: str) -> str:
        code = self._code
        index_bytes = code.pure(f"shl i64 1, {self._byte(DictKeys.LOG2_INDEX_BYTES)}")
        return code.at(code.at(self._indices, index_bytes), code.linear([(index, _ENTRY_BYTES)]))

    def value(self, index: str) -> str:
        """Instances of a class may share their keys. The value is then null in those that lack one."""
        code = self._code
        own_values = code.at(code.load("ptr", self._mapping, cpython.DICT_VALUES), cpython.VALUES_ITEMS)
        is_shared = code.test("eq", self.kind, DictKeys.SHARED_KEYS)
        in_values, in_entry = code.at(own_values, index, "ptr"), code.at(self.entry(index), cpython.WORD)
        return code.load("ptr", code.select(is_shared, in_values, in_entry, "ptr"))
