"""Constants, containers and tensor layouts, to and from JSON."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import math
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import constants, guards, sizes
from ..core.constants import MISSING
from ..core.ir import Value
from ..core.tensor_spec import TensorSpec, extent
from ..host import cpython
from ..runtime import write_back
from .errors import ProgramError, limited, require, typed

# Like the limits in `reader`, these bound what a damaged file can cost.
MAX_NESTING = 32
MAX_FIELDS = 4096
MAX_RANK = 64
MAX_TENSOR_BYTES = 1 << 40
MAX_ARRAY_SIZE = 1 << 20
CPU = torch.device("cpu")

BASES: dict[str, Any] = {base.__name__: base for base in (*guards.CONTAINERS, types.SimpleNamespace, object)}
_NAMED = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_NUMPY_TYPES = {  # NumPy 1 calls its boolean "bool_"
    cls.__name__.removesuffix("_"): cls for cls in constants.ATOMS if issubclass(cls, np.generic)
}
_NUMPY_NAMES = {cls: name for name, cls in _NUMPY_TYPES.items()}
_MARKERS: dict[str, Any] = {"ellipsis": ..., "missing": MISSING}
_MARKERS |= {obj.__name__: obj for obj in (bool, int, float, complex, str, repr, ascii)}  # dtypes, and `!r`
_MARKERS |= {f"numpy.{name}": cls for name, cls in _NUMPY_TYPES.items()}
_MARKER_NAMES = {id(obj): name for name, obj in _MARKERS.items()}


class _Composite(NamedTuple):
    """A constant that is stored as a list of its parts."""

    cls: type
    split: Callable[[Any], Iterable[Any]]
    join: Callable[[list[Any]], Any]


_COMPOSITES = {
    "tuple": _Composite(tuple, list, tuple),
    "size": _Composite(torch.Size, list, torch.Size),
    "frozenset": _Composite(frozenset, list, frozenset),
    "bytes": _Composite(bytes, list, bytes),
    "complex": _Composite(complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    "slice": _Composite(slice, lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts)),
    "range": _Composite(range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
}


@dataclasses.dataclass
class Made:
    """A `torch.Size` or a slice that has values among its parts."""

    cls: type
    parts: tuple[Any, ...]


@dataclasses.dataclass
class Record:
    """A container or a plain object, taken apart. A dict's items are pairs."""

    cls: type
    base: Any
    items: tuple[Any, ...]
    attributes: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(obj: Any) -> Record:
        cls, base = type(obj), base_of(type(obj))
        require(base and not callable(obj), f"a {cls.__qualname__} cannot be saved")
        items: Iterable[Any] = ()
        if container := guards.container_base(obj):
            items = container.items(obj) if isinstance(obj, dict) else obj
        attributes = dict(getattr(obj, "__dict__", {}))
        if dataclasses.is_dataclass(obj):  # its fields may be slots
            attributes.update((field.name, getattr(obj, field.name)) for field in dataclasses.fields(obj))
        return Record(cls, base, tuple(items), tuple(attributes.items()))


def base_of(cls: type) -> Any:
    """The builtin that holds an instance's content, or None if the class is not that plain."""
    base = cpython.c_base(cls)
    if base.__module__ == "torch.return_types":
        return tuple
    return base if base in BASES.values() and not hasattr(cls, "__del__") else None


def build(cls: Any, base: Any, items: tuple[Any, ...], attributes: tuple[tuple[str, Any], ...]) -> Any:
    """The object that a `Record` describes. No constructor of the user's runs."""
    is_struct = cls.__module__ == "torch.return_types"  # a C type, which `tuple.__new__` cannot make
    obj = cls(items) if is_struct else write_back.new_object(cls, base, items, ())
    for name, value in attributes:
        object.__setattr__(obj, name, value)
    return obj


def realise(operand: Any) -> Any:
    """A decoded operand with each `Record` in it built."""
    if type(operand) is Record:
        return build(operand.cls, operand.base, realise(operand.items), realise(operand.attributes))
    return type(operand)(map(realise, operand)) if type(operand) in (tuple, list) else operand


def torch_name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def from_torch(name: Any, cls: type) -> Any:
    found = vars(torch).get(typed(name, str))
    require(type(found) is cls, f"{name!r} is not a {cls.__name__}")
    return found


def encode(obj: Any, special: Callable[[Any], Any] = lambda part: None, depth: int = 0) -> Any:
    """`obj` as JSON. `special` gets the first look at each part, and returns None to pass."""
    require(depth <= MAX_NESTING, f"a value is nested more than {MAX_NESTING} levels deep")
    inner, cls = functools.partial(encode, special=special, depth=depth + 1), type(obj)
    if obj is None or cls in (bool, int, str):
        return obj
    if cls is float:
        return obj if math.isfinite(obj) else {"float": repr(obj)}
    if cls is list:
        return list(map(inner, obj))
    if (found := special(obj)) is not None:
        return found
    for tag, composite in _COMPOSITES.items():
        if cls is Made and obj.cls is composite.cls:
            return {tag: list(map(inner, obj.parts))}
        if cls is composite.cls:
            return {tag: list(map(inner, composite.split(obj)))}
    if cls in _NAMED.values():
        return {cls.__name__: torch_name(obj)}
    if cls is torch.device:
        require(obj.type == "cpu", f"it uses the device {obj}, and saved programs run on the CPU")
        return {"device": "cpu"}
    if id(obj) in _MARKER_NAMES:
        return {"marker": _MARKER_NAMES[id(obj)]}
    if isinstance(obj, np.dtype) and obj.isnative and obj.type in _NUMPY_NAMES:
        return {"numpy_dtype": _NUMPY_NAMES[obj.type]}
    if isinstance(obj, np.number | np.bool_):
        return {"numpy": [obj.dtype.name, inner(obj.item())]}
    if isinstance(obj, enum.Enum):
        return {"enum": [cls.__module__, cls.__qualname__, inner(obj.value)]}
    require(not constants.is_constant(obj), f"{constants.show(obj)} cannot be saved")
    record = obj if cls is Record else Record.of(obj)
    body = {
        "module": record.cls.__module__,
        "class": record.cls.__qualname__,
        "base": record.base.__name__,
        "fields": _fields(record.cls),
        "items": list(map(inner, record.items)),
        "attributes": {name: inner(value) for name, value in record.attributes},
    }
    return {"object": body}


def decode(data: Any, references: dict[str, Callable[[Any], Any]], depth: int = 0) -> Any:
    """The inverse of `encode`. `references` reads the tags that `special` wrote."""
    require(depth <= MAX_NESTING, f"a value is nested more than {MAX_NESTING} levels deep")
    inner = functools.partial(decode, references=references, depth=depth + 1)
    if type(data) is list:
        return list(map(inner, data))
    if type(data) is not dict:
        require(type(data) is not float or math.isfinite(data), "a number is out of range")
        return data
    require(len(data) == 1, "a tagged value must have exactly one key")
    ((tag, body),) = data.items()
    if tag in references:
        return references[tag](body)
    if tag in _COMPOSITES:
        parts = list(map(inner, typed(body, list)))
        if tag in ("size", "slice") and any(type(part) is Value for part in parts):
            return Made(_COMPOSITES[tag].cls, tuple(parts))
        return _COMPOSITES[tag].join(parts)
    if tag in _NAMED:
        return from_torch(body, _NAMED[tag])
    match tag, body:
        case "float", "inf" | "-inf" | "nan":
            return float(body)
        case "device", "cpu":
            return CPU
        case "marker", str():
            return _MARKERS[body]
        case "numpy", [str(name), value] if issubclass(np.sctypeDict[name], np.number | np.bool_):
            return np.sctypeDict[name](inner(value))
        case "numpy_dtype", str():
            return np.dtype(_NUMPY_TYPES[body])
        case "enum", [str(module), str(name), value]:
            cls = _imported(module, name)
            return cls(inner(value)) if cls and issubclass(cls, enum.Enum) else inner(value)
        case "object", dict():
            return _record(body, inner)
    raise ProgramError(f"a value tagged {tag!r} is not valid here")


def encode_array(array: np.ndarray) -> list[Any]:
    """A constant of a graph."""
    require(array.size <= MAX_ARRAY_SIZE, f"it makes a NumPy array of more than {MAX_ARRAY_SIZE:,} constants")
    return encode([array.dtype, array.shape, np.isfortran(array), array.ravel().tolist()])


def decode_array(data: Any) -> np.ndarray:
    dtype, shape, is_fortran, items = decode(data, {})
    require(isinstance(dtype, np.dtype), "an array needs a dtype")
    array = np.array(limited(items, MAX_ARRAY_SIZE, "items in an array"), dtype).reshape(shape)
    return array.copy("F" if typed(is_fortran, bool) else "C")


def _fields(cls: type) -> list[str]:
    """Those of a named tuple, or of one of `torch.return_types`."""
    if not issubclass(cls, tuple):
        return []
    return list(getattr(cls, "_fields", getattr(cls, "__match_args__", ())))


def _imported(module: str, name: str) -> Any:
    """A class of a module that is already imported. Importing one would run code that a file chose."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


@functools.lru_cache(maxsize=1024)  # bounded, since the names come from files
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields, rename=True)


def _record(body: dict[str, Any], inner: Callable[[Any], Any]) -> Record:
    base, name = BASES[body["base"]], typed(body["class"], str)
    fields = limited(body["fields"], MAX_FIELDS, "fields")
    items = tuple(map(inner, typed(body["items"], list)))
    attributes = tuple((attribute_name(key), inner(v)) for key, v in typed(body["attributes"], dict).items())
    require(not (items and base in (object, types.SimpleNamespace)), "an object cannot have items")
    require(not fields or len(fields) == len(items), "a named tuple's fields and items differ in number")
    if issubclass(base, dict):
        require(all(map(_is_dict_item, items)), "a dict's item is not a pair")
    cls = _imported(typed(body["module"], str), name)
    if cls is not None and cls is not object and base_of(cls) is base and _fields(cls) == fields:
        return Record(cls, base, items, attributes)
    if base in (object, types.SimpleNamespace):
        return Record(types.SimpleNamespace, types.SimpleNamespace, (), attributes)
    if fields and base is tuple:
        return Record(_named_tuple(name.rpartition(".")[2], tuple(fields)), tuple, items)
    return Record(base, base, items)


def _is_dict_item(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and constants.is_constant(item[0])


def attribute_name(name: Any) -> str:
    require(not typed(name, str).startswith("__"), f"the attribute {name!r} belongs to Python")
    return name


def encode_layout(spec: TensorSpec, encode_size: Callable[[int], Any] = int) -> dict[str, Any]:
    require(spec.device.type == "cpu", f"it has a tensor on {spec.device}, and saved programs run on the CPU")
    require(spec.trait in ("", "conj", "neg"), f"it has a {spec.trait} tensor")
    shape, strides = (list(map(encode_size, part)) for part in (spec.shape, spec.strides))
    return {"dtype": torch_name(spec.dtype), "shape": shape, "strides": strides}


def size(number: Any) -> int:
    require(0 <= typed(number, int) <= MAX_TENSOR_BYTES, f"{number} is out of range")
    return number


def decode_layout(data: dict[str, Any], decode_size: Callable[[Any], int] = size) -> TensorSpec:
    """Python's integers cannot overflow, so what passes these limits also fits torch's 64 bits."""
    dtype = from_torch(data["dtype"], torch.dtype)
    require(not torch_name(dtype).startswith(("q", "bits")), f"{dtype} is not supported")
    shape = tuple(map(decode_size, limited(data["shape"], MAX_RANK, "dimensions")))
    strides = tuple(map(decode_size, limited(data["strides"], MAX_RANK, "dimensions")))
    require(len(shape) == len(strides), "a tensor's shape and strides differ in length")
    example, steps = sizes.hints((shape, strides))
    elements = max(math.prod(filter(None, example)), extent(example, steps))
    require(
        elements * dtype.itemsize <= MAX_TENSOR_BYTES, f"a tensor has more than {MAX_TENSOR_BYTES:,} bytes"
    )
    return TensorSpec(torch.Tensor, shape, strides, dtype, CPU)
