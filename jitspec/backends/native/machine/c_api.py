"""The pieces for native code that handles Python objects."""

from __future__ import annotations

from ....host import cpython
from ..codegen.text import UNLIKELY, Function, Index

# The result's type, then the parameters'.
C_FUNCTIONS = {
    "PyByteArray_AsString": "ptr ptr",
    "PyDict_GetItem": "ptr ptr ptr",
    "PyDict_Next": "i32 ptr ptr ptr ptr",
    "PyErr_CheckSignals": "i32",
    "PyErr_Clear": "void",
    "PyErr_ExceptionMatches": "i32 ptr",
    "PyErr_Fetch": "void ptr ptr ptr",
    "PyErr_NoMemory": "ptr",
    "PyErr_NormalizeException": "void ptr ptr ptr",
    "PyErr_Restore": "void ptr ptr ptr",
    "PyEval_RestoreThread": "void ptr",
    "PyEval_SaveThread": "ptr",
    "PyLong_AsLongLong": "i64 ptr",
    "PyLong_AsLongLongAndOverflow": "i64 ptr ptr",
    "PyLong_FromLongLong": "ptr i64",
    "PyObject_CallOneArg": "ptr ptr ptr",
    "PyObject_GenericGetDict": "ptr ptr ptr",
    "PyObject_IsTrue": "i32 ptr",
    "PyObject_RichCompareBool": "i32 ptr ptr i32",
    "PyObject_Vectorcall": "ptr ptr ptr i64 ptr",
    "PyThread_get_thread_ident": "i64",
    "PyTuple_New": "ptr i64",
    "PyType_IsSubtype": "i32 ptr ptr",
    "_Py_Dealloc": "void ptr",
    "aligned_alloc": "ptr i64 i64",
    "clock_gettime": "i32 i32 ptr",
    "free": "void ptr",
    "malloc": "ptr i64",
    "memset": "ptr ptr i32 i64",
    "qsort": "void ptr i64 i64 ptr",
    "jitspec_parallel_for": "i32 i64 i64 i64 ptr ptr",
    "jitspec_requires_grad": "i8 ptr",
}


class ObjectCode(Function):
    """A function that holds the GIL. It has a block named `failed`, for checks that do not pass."""

    def c(self, name: str, *args: Index) -> str:
        result, *parameters = C_FUNCTIONS[name].split()
        return self.call(result, name, *zip(parameters, map(str, args), strict=True))

    def check(self, condition: str, otherwise: str = "failed") -> None:
        passed = self.label()
        self.add(
            f"br i1 {self.pure(f'xor i1 {condition}, true')}, label %{otherwise}, label %{passed}{UNLIKELY}"
        )
        self.start(passed)

    def same(self, a: str, b: str) -> str:
        return self.test("eq", a, b, "ptr")

    def is_set(self, pointer: str) -> str:
        return self.test("ne", pointer, "null", "ptr")

    def _count_reference(self, obj: str, change: Index) -> str:
        count = self.load("i64", obj)
        if cpython.IMMORTALS:
            change = self.select(
                self.test("slt", self.pure(f"trunc i64 {count} to i32"), 0, "i32"), 0, change
            )
        count = self.pure(f"add i64 {count}, {change}")
        self.store("i64", count, obj)
        return count

    def keep(self, obj: str) -> str:
        self._count_reference(obj, 1)
        return obj

    def release(self, obj: str) -> None:
        with self.when(self.is_set(obj)):
            # From 3.14 the upper half of the word holds flags.
            count = self.pure(f"trunc i64 {self._count_reference(obj, -1)} to i32")
            with self.when(self.test("eq", count, 0, "i32"), rarely=True):
                self.c("_Py_Dealloc", obj)
