"""Serves a predicted hit without a Python frame, from the C slot through which a wrapper is called.

It stands for the start of `Cache.call`, and leaves every other case to the wrapper's own `__call__`. That
method stays in the class, so it is what the tracer, `torch.compile` and `inspect` see.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from ....host import cpython
from ... import Prediction
from ..codegen.text import Code
from .c_api import ObjectCode

_WORDS = (*Prediction._fields, "usual_call", "none", "false")
# What the function needs to know. It is not in the code, so that the code can be cached on disk.
known = (ctypes.c_int64 * len(_WORDS))()
cpython.keep_for_ever(known)


def install(cls: type, prediction: Prediction, address: int) -> None:
    """Have the function at `address` serve calls of instances. The first slot of each must hold its cache."""
    if not any(known):
        cpython.keep_for_ever(prediction)
        words = [item if type(item) is int else id(item) for item in prediction]
        known[:] = [*words, cpython.usual_call_slot(), id(None), id(False)]
    cpython.set_call_slot(cls, address)


class DirectCall(NamedTuple):
    def emit(self) -> Code:
        return _Emitter().run()


class _Emitter(ObjectCode):
    def __init__(self) -> None:
        super().__init__("ptr", "ptr %self, ptr %args, ptr %kwargs")
        self.declare("@jitspec_known = external global i8")
        self.declare("@address.known = internal global ptr @jitspec_known")
        self._known_words = self.load("ptr", "@address.known")
        self._arguments = self.stack("[2 x ptr]")

    def _word(self, name: str, kind: str = "ptr") -> str:
        return self.load(kind, self._known_words, 8 * _WORDS.index(name))

    def _slot(self, obj: str, name: str) -> str:
        return self.at(obj, self._word(name, "i64"))

    def run(self) -> Code:
        with self.scope():
            self._try_hit()
        self.start("failed")
        result = self.do(f"call ptr {self._word('usual_call')}(ptr %self, ptr %args, ptr %kwargs)")
        self.add(f"ret ptr {result}")
        self.start("raised")
        self.add("ret ptr null")
        return self.finish()

    def _try_hit(self) -> None:
        self.check(self.test("eq", self.c("PyErr_CheckSignals"), 0, "i32"), "raised")  # as a frame would
        with self.when(self.is_set("%kwargs"), rarely=True):
            self.check(self.test("eq", self.load("i64", "%kwargs", cpython.SIZE), 0))
        self.check(self.test("eq", self.load("i64", self._word("detours"), cpython.SET_SIZE), 0))
        is_profiling = self._search("profiler", self._word("profiler"), self._word("profiler_flag"))
        self.check(self.same(is_profiling, self._word("false")))
        slots = self.load("ptr", self.load("ptr", "%self", cpython.TYPE), cpython.TYPE_MEMBERS)
        cache = self.load("ptr", "%self", self.load("i64", slots, cpython.MEMBER_OFFSET))
        self.check(self.is_set(cache))
        successors, last = (self.load("ptr", self._slot(cache, name)) for name in ("successors", "last"))
        entry = self._search("successors", successors, last)
        self.check(self.is_set(entry))
        run = self.load("ptr", self._slot(entry, "direct_run"))
        self.check(self.test("ne", run, self._word("none"), "ptr"))
        result = self._call(run, self.keep(entry))
        self._count_hit(cache, entry)
        self.add(f"ret ptr {result}")

    def _search(self, site: str, mapping: str, key: str) -> str:
        """A dict's item, or null. Each `site` remembers its last search, if dicts have versions."""
        if cpython.DICT_VERSION is None:
            return self.c("PyDict_GetItem", mapping, key)
        last_version, last_key, last_found = (f"@{site}.{name}" for name in ("version", "key", "found"))
        for name in (last_version, last_key, last_found):
            self.declare(f"{name} = internal global i64 0")
        version = self.load("i64", mapping, cpython.DICT_VERSION)

        def search() -> str:
            found = self.c("PyDict_GetItem", mapping, key)
            self.store("i64", version, last_version)
            self.store("ptr", key, last_key)
            self.store("ptr", found, last_found)
            return found

        has_changed = self.test("ne", version, self.load("i64", last_version))
        is_other_key = self.test("ne", key, self.load("ptr", last_key), "ptr")
        is_new = self.pure(f"or i1 {has_changed}, {is_other_key}")
        return self.either("ptr", self.load("ptr", last_found), is_new, search)

    def _call(self, run: str, entry: str) -> str:
        """Unless it is a hit, this drops the reference to the entry and goes no further."""
        self.store("ptr", "%args", self._arguments)
        self.store("ptr", self._word("no_keywords"), self._arguments, 8)
        result = self.c("PyObject_Vectorcall", run, self._arguments, 2, "null")
        with self.when(self.same(result, "null"), rarely=True):
            self.release(entry)
            has_diverged = self.c("PyErr_ExceptionMatches", self._word("diverged"))
            self.check(self.test("ne", has_diverged, 0, "i32"), "raised")
            self.c("PyErr_Clear")
            self.check("false")
        with self.when(self.same(result, self._word("miss")), rarely=True):
            self.release(result)
            self.release(entry)
            self.check("false")
        return result

    def _count_hit(self, cache: str, entry: str) -> None:
        hits = self._slot(self.load("ptr", self._slot(cache, "counters")), "hits")
        last_used, count = self._slot(entry, "last_used"), self.load("ptr", hits)
        # Mostly these two slots hold the only references to one int, which can then change in place.
        is_shared = self.same(count, self.load("ptr", last_used))
        is_private = self.pure(f"and i1 {is_shared}, {self.test('eq', self.load('i64', count), 2)}")
        digit = self.load("i32", count, cpython.INT_DIGITS)
        has_room = self.test("ult", digit, cpython.LARGEST_DIGIT, "i32")
        in_place = self.pure(f"and i1 {is_private}, {has_room}")
        with self.when(in_place):
            self.store("i32", self.pure(f"add i32 {digit}, 1"), count, cpython.INT_DIGITS)
        with self.when(self.pure(f"xor i1 {in_place}, true")):
            self._count_with_new_int(hits, last_used)
        self._replace(self._slot(cache, "last"), entry)

    def _count_with_new_int(self, hits: str, last_used: str) -> None:
        before = self.c("PyLong_AsLongLong", self.load("ptr", hits))
        count = self.c("PyLong_FromLongLong", self.linear([(before, 1)], 1))
        with self.when(self.same(count, "null"), rarely=True):
            self.c("PyErr_Clear")  # the hit has happened, so its result must get out
        with self.when(self.is_set(count)):
            self._replace(hits, count)
            self._replace(last_used, self.keep(count))

    def _replace(self, place: str, obj: str) -> None:
        old = self.load("ptr", place)
        self.store("ptr", obj, place)
        self.release(old)
