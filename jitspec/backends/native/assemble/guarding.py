"""Assembles the instructions that fetch paths and check guards."""

from __future__ import annotations

import collections
import ctypes
import struct
import types
from collections.abc import Iterable

from ....core import object_guards, paths
from ....core.constants import MISSING
from ....core.guards import EQUALS, IS, KEYS, LENGTH, SAME, TYPE, Guard
from ....core.ir import Assumptions
from ....core.paths import Path
from ....host import cpython, torch_getters, torch_leaves, torch_private, torch_settings
from ..machine import ANY, dicts
from ..machine.fields import register_of
from ..machine.snapshots import WORD_GROUP
from . import snapshots
from .assembler import LATER, Assembler
from .snapshots import SIZED, field_offset

_WORTH_A_SNAPSHOT = 6  # guards
_TENSOR_TESTS = (object_guards.TENSOR, object_guards.GENERAL_TENSOR)
_NEVER_EMPTY = (torch_private.TensorBase, types.FunctionType)  # reading a field of these never raises
_ANY_AUTOCAST = paths.result_of(torch_private.any_autocast)
_DISPATCH_KEYS = paths.result_of(torch_settings.dispatch_keys)
_NOT_SEARCHED = (-1, 0)  # a lookup's cache before its first search: no dict has this version


def fetch(code: Assembler, path: Path) -> int:
    """The object word for a path, which is fetched here if this is its first use."""
    for step in path.lineage(code.objects):
        code.objects[step] = _fetch(code, step)
    return code.objects[path]


def _lookup(code: Assembler, path: Path) -> list[int]:
    assert path.parent is not None
    mapping, key = fetch(code, path.parent), path.extra[0]
    return [mapping, code.address(key), dicts.hash_word(key), code.address(MISSING), *_NOT_SEARCHED]


def _fetch(code: Assembler, path: Path) -> int:
    getter, extra = path.getter, path.extra
    if getter is paths.itself:
        return code.address(extra[0])
    if getter is dict.get:
        return code.produce("key", *_lookup(code, path))
    parents = [] if path.parent is None else [fetch(code, path.parent)]
    if getter is paths.instance_dict:
        return code.produce("attributes", *parents)
    if getter is tuple.__getitem__ or getter is list.__getitem__:
        return code.produce("item", *parents, extra[0], getter is list.__getitem__)
    if (offset := field_offset(path)) is not None:
        absent = None if extra[0] is types.FunctionType else MISSING
        return code.produce("field", *parents, offset, code.address(absent))
    if getter is paths.read_field and (extra[0] in _NEVER_EMPTY or extra == (type, "__name__")):
        descriptor = vars(extra[0])[extra[1]]
        if accessors := cpython.accessors(descriptor):  # a guard has checked the class
            return code.produce("c_get", accessors.get, *parents, accessors.closure)
        return code.call(descriptor.__get__, parents, may_fail=True)
    return code.call(getter, parents + [code.address(item) for item in extra], may_fail=True)


def check(code: Assembler, assumptions: Assumptions, needed: Iterable[Path], written: Iterable[Path]) -> None:
    """Check all assumptions but those on sizes. The paths that are `needed` can be fetched afterwards."""
    for guarded in assumptions.classes:
        versions = map(ctypes.addressof, (guarded.version, guarded.checked))
        code.emit("class", *versions, code.address(guarded.holds))
    needed = [*needed, *assumptions.distinct]
    checks, plan = _Checks(code, assumptions, needed), snapshots.Plan(assumptions, written)
    for stage, guards in sorted(plan.stages.items()):
        if stage % 2 and len(guards) >= _WORTH_A_SNAPSHOT:
            later = [guard for other, guards in plan.stages.items() if other > stage for guard in guards]
            _emit_with_snapshot(checks, plan, guards, [*needed, *(p for guard in later for p in guard.paths)])
        else:
            checks.emit(guards)
    if len(assumptions.distinct) > 1:
        objects = [fetch(code, path) for path in assumptions.distinct]
        size = 1 << (4 * len(objects)).bit_length()  # at most a quarter full, so probes are short
        code.emit("distinct", 0, objects, [(0, 0)] * size)


class _Checks:
    def __init__(self, code: Assembler, assumptions: Assumptions, needed: list[Path]) -> None:
        self.code, self._grad = code, assumptions.grad
        self._by_path = collections.defaultdict(list)
        for guard in assumptions.guards:
            self._by_path[guard.path].append(guard)
        self._used = {*needed, *(guard.expected for guard in assumptions.guards if guard.test is SAME)}
        for path in [*self._used, *self._by_path]:
            while path.parent is not None and path.parent not in self._used:
                self._used.add(path := path.parent)
        # The dispatch keys show autocast too.
        self._done = {_ANY_AUTOCAST} if _DISPATCH_KEYS in self._by_path else set()

    def emit(self, guards: list[Guard]) -> None:
        for guard in guards:
            path, group = guard.path, self._by_path[guard.path]
            if path in self._done:
                continue
            if guard is group[0] and path not in self._used and _fetch_and_check(self.code, path, group):
                self._done.add(path)
            else:
                _check(self.code, guard, _class_of(group[0]), self._grad)


def _emit_with_snapshot(
    checks: _Checks, plan: snapshots.Plan, guards: list[Guard], later: list[Path]
) -> None:
    """`later` has the paths that will be fetched afterwards."""
    code, objects = checks.code, checks.code.objects
    words: dict[snapshots.Word, None] = {}
    inputs: dict[int, None] = {}
    covered: set[Path] = set()  # the paths that the guards fetch

    def cover(path: Path) -> None:
        steps = []
        while path not in covered and path not in objects and path in plan.words and path.parent:
            steps.append(path)
            path = path.parent
        if path not in covered and (word := fetch(code, path)) % 2:
            inputs[word] = None
        for step in reversed(steps):
            covered.add(step)
            words.update(dict.fromkeys(plan.words[step]))

    for guard in guards:
        for path in guard.paths:
            cover(path)
        words.update(dict.fromkeys(plan.words[guard]))
    skip = code.emit("jump", LATER)
    start, first_register = code.position, code.register_count
    checks.emit(guards)
    code.point_here(skip, "to")

    fetched = {path for path in covered if register_of(objects.get(path, 0)) >= first_register}
    kept = fetched & {(steps[0].parent if (steps := path.lineage(objects)) else path) for path in later}
    records = [(objects[owner], through, offset) for owner, through, offset in words]
    records += records[-1:] * (-len(records) % WORD_GROUP)
    code.emit(
        "snapshot",
        *(start, False, 0),
        [(0, 0)] * len(records),
        [(word, 0) for word in inputs],
        sorted((register_of(objects[path]), 0) for path in kept),
        records,
    )
    for path in fetched - kept:  # their registers stay empty when the guards are skipped
        del objects[path]


def _fetch_and_check(code: Assembler, path: Path, group: list[Guard]) -> bool:
    """Most guards are of a few forms that one instruction can both fetch and check."""
    tests, expected = [guard.test for guard in group], group[0].expected
    # CPython has one object for each small int.
    is_identity = tests == [IS] or (tests == [EQUALS] and type(expected) is int and 0 <= expected < 256)
    is_empty = tests == [TYPE, LENGTH] and group[1].expected == 0 and issubclass(expected, SIZED)
    is_stored = tests == [IS] and expected is not None and expected is not MISSING  # not a null pointer
    if path.getter is dict.get and tests == [IS]:
        code.emit("key_is", code.address(expected), *_lookup(code, path))
    elif path.getter is dict.get and is_empty:
        code.objects[path] = code.produce("key_is_empty", code.address(expected), *_lookup(code, path))
    elif path.parent is not None and is_stored and (offset := field_offset(path)):
        code.emit("field_is", fetch(code, path.parent), offset, code.address(expected))
    elif path.parent is not None and path.getter is torch_private.TensorBase.is_inference:
        code.emit("is_inference", fetch(code, path.parent), expected)
    elif path.parent is not None and path.getter is torch_leaves.peculiarity and expected is None:
        at = torch_leaves.layout()
        fields = at.accumulator, (at.grad_fn, at.hooks, at.post_accumulate_hooks), at.flags, at.node_hooks
        code.emit("plain_leaf", fetch(code, path.parent), code.address(torch_leaves.is_plain), *fields)
    elif path.getter is torch_settings.dispatch_keys:
        layout = torch_settings.key_layout()
        stored = [keys ^ default for keys, default in zip(expected, layout.defaults, strict=True)]
        code.emit("dispatch_keys", layout.locate, *map(_signed, stored))
    elif path.getter is torch_settings.flushes_denormals:
        code.emit("flushes", _bits(torch_settings.DENORMAL), expected)
    elif path.parent is None and tests in ([IS], [EQUALS]) and (native := _native_getter(group[0])):
        getter, answer = native
        code.emit("c_setting", getter.function, *getter.arguments, getter.mask, answer)
    elif path.parent is None and not path.extra and is_identity and (entry := cpython.c_entry(path.getter)):
        code.emit("setting", *entry, code.address(expected))
    else:
        return False
    return True


def _native_getter(guard: Guard) -> tuple[torch_getters.Getter, int] | None:
    """The C++ getter of a setting, and what it has to return. That is known only if the guard holds now."""
    if type(guard.path.getter) is not types.BuiltinFunctionType:
        return None
    setting = torch_settings.Setting(guard.path.getter, guard.path.extra)
    if (getter := torch_getters.getter(setting)) is None:
        return None
    answer = getter.read()  # and once more afterwards, in case another thread has changed it
    return (getter, answer) if guard.accepts(setting.read()) and getter.read() == answer else None


def _signed(word: int) -> int:
    return ctypes.c_int64(word).value


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _class_of(first: Guard) -> type:
    """What the first guard on a path tells of the object's class."""
    if first.test is TYPE:
        return first.expected
    if first.path.getter is paths.itself:
        return type(first.path.extra[0])
    return {paths.ARGS: tuple, paths.KWARGS: dict}.get(first.path, object)


def _check(code: Assembler, guard: Guard, cls: type, grad: bool) -> None:
    obj, test, expected = fetch(code, guard.path), guard.test, guard.expected
    if test is IS or test is SAME:
        code.emit("is", obj, fetch(code, expected) if test is SAME else code.address(expected))
    elif test is TYPE:
        code.emit("field_is", obj, cpython.TYPE, code.address(expected))
    elif test is LENGTH and issubclass(cls, SIZED):
        code.emit("field_is", obj, cpython.SIZE, expected)
    elif test is KEYS and cls is dict and expected:
        code.emit("keys", obj, code.address(guard.accepts), list(map(code.address, expected)))
    elif test is EQUALS and type(expected) in (int, str):
        code.emit("equals", obj, code.address(expected))
    elif test is EQUALS and type(expected) is float and expected == expected:
        code.emit("field_is", obj, cpython.TYPE, code.address(float))
        code.emit("field_is", obj, cpython.FLOAT_VALUE, _bits(expected))
    elif test in _TENSOR_TESTS and expected.is_plain and expected.device.type == "cpu":
        is_exact = test is object_guards.TENSOR
        dims = code.dims(expected) if is_exact else [(ANY, ANY)] * len(expected.shape)
        classes = expected.type, expected.type
        code.check_tensor(obj, expected, dims, classes, expected.requires_grad if grad else ANY)
        if is_exact and expected.has_ambiguous_format:
            _check_strides(code, obj, guard)
    elif test is object_guards.STRIDES or test is object_guards.STRIDE_ORDER:
        _check_strides(code, obj, guard)
    else:
        passes = code.address(expected) if test is EQUALS else 0
        code.emit("accepts", obj, passes, code.address(guard.accepts))


def _check_strides(code: Assembler, tensor: int, guard: Guard) -> None:
    strides = guard.expected.strides
    code.emit("strides", tensor, code.address(guard.accepts), strides)
