"""The C callables that the tracer knows to be safe, by how much of their arguments they look at."""

from __future__ import annotations

import abc
import bisect
import builtins
import cmath
import collections
import functools
import itertools
import math
import operator
import os
import re
import struct
import sys
import threading
import time
import types
import weakref
import zlib
from typing import Any

import numpy as np
import torch

from ...core import constants
from ...host import torch_private, torch_settings


def _from(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


def _builtins_of(module: Any, prefix: str = "") -> list[Any]:
    functions = [obj for obj in vars(module).values() if type(obj) is types.BuiltinFunctionType]
    return [function for function in functions if function.__name__.startswith(prefix)]


_ARITHMETIC = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow",
    "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
}  # fmt: skip
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_OUT_OF_PLACE = {
    symbol: getattr(operator, f"__{name}__") for symbol, name in (_ARITHMETIC | _COMPARISONS).items()
}
IN_PLACE = {f"{symbol}=": getattr(operator, f"__i{name}__") for symbol, name in _ARITHMETIC.items()}
OPERATORS: dict[str, Any] = _OUT_OF_PLACE | IN_PLACE  # by their symbols

# These may show where an object lies in memory.
BY_ADDRESS = {hash, repr, str, ascii, format}
PRINTING_METHODS = {"__repr__", "__str__", "__format__", "__hash__", "__mod__", "format", "format_map"}
NEVER_CALL = {*BY_ADDRESS, set, frozenset, bool, any, all}  # a function is mere data to these
# The result depends on nothing but the arguments and all that they hold.
PURE = {
    *BY_ADDRESS,
    *_from(builtins, "abs all any bin bool bytes chr complex divmod filter float frozenset"),
    *_from(builtins, "hex int map max min oct ord pow range round set slice sorted sum"),
    *_builtins_of(math),
    *_builtins_of(cmath),
    *_OUT_OF_PLACE.values(),
    *_from(operator, "neg pos abs not_ truth index invert contains getitem itemgetter"),
    *_from(operator, "attrgetter methodcaller concat countOf indexOf"),
    *_from(itertools, "combinations_with_replacement tee"),
    *_from(itertools, "batched" if sys.version_info >= (3, 12) else ""),
    *_from(struct, "calcsize pack unpack"),
    *_from(zlib, "adler32 crc32"),
    *_builtins_of(os.path, "_path_normpath"),
    *_builtins_of(os.path, "_path_splitroot"),
    os.fspath,
    str.maketrans,
    *_from(itertools, "accumulate chain combinations count cycle groupby islice pairwise permutations"),
    *_from(itertools, "compress dropwhile filterfalse product repeat starmap takewhile zip_longest"),
    *_from(torch, "Size device finfo iinfo"),
    *_from(np, "array asarray arange zeros dtype"),
    *(cls for cls in constants.ATOMS if issubclass(cls, np.generic)),
    torch_private.group_tensors,
    *_from(bisect, "bisect_left bisect_right"),
    functools.reduce,
    collections.defaultdict,
    sys.intern,
}
# These go through their arguments' items without looking into them.
SHALLOW = {tuple, list, zip, enumerate, reversed, iter, next, collections.deque}
# These look at no more than types.
BLIND = {
    types.GenericAlias,  # as in the annotations of a nested function
    *_from(builtins, "super object property staticmethod classmethod"),
    *_from(types, "MethodType MappingProxyType"),
    weakref.ref,
    torch_private.without_subclass_hooks,  # no subclass is traced, so it changes nothing
    *torch_settings.CONSTANT_FUNCTIONS,
}
# These only read ambient state, so their answers can be guarded.
QUERIES = {threading.get_ident, sys.getrecursionlimit, sys.exc_info, sys.exception, abc.get_cache_token}
CLOCKS = {
    getattr(time, name + unit)
    for name in ("time", "perf_counter", "monotonic", "process_time", "thread_time")
    for unit in ("", "_ns")
}
# These keep a varying float an input of the graph.
NUMERIC = {*_from(math, "sqrt exp log log2 sin cos tanh isfinite isinf isnan"), abs, float, operator.neg}
NUMERIC_OF_TWO = {math.pow, pow, min, max}
ROUNDING = {int, round, math.ceil, math.floor}  # where sizes vary, these make one of a float
NEVER_FAIL = {*_from(operator, "add iadd sub isub mul imul neg lt le gt ge eq ne"), abs}

VALUE_TYPES = (
    str,
    bytes,
    int,
    float,
    complex,
    range,
    slice,
    frozenset,
    torch.Size,
    torch.dtype,
    torch.device,
)
# Their methods are pure, but for those in `IMPURE_METHODS`.
PURE_OWNERS = (*VALUE_TYPES, np.generic, np.ndarray, np.ufunc, np.dtype, re.Pattern, re.Match)
IMPURE_METHODS = set("tofile dump __enter__ __reduce__ __reduce_ex__ __getstate__ __dir__ __sizeof__".split())
