"""Writes the Python that fetches paths and checks guards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...core import general, guards, object_guards
from ...core.guards import Guard
from ...core.ir import MISS, Assumptions
from ...core.paths import Path
from ...host import signals, torch_settings
from .source import Run, Source

PIECE = 2000  # the most guards in one function, which bounds the memory that Python's compiler takes


def _failure(code: Source, guard: Guard, grad: bool) -> str:
    """An expression that is true when the guard fails."""
    obj, expected, constant = code.path(guard.path), guard.expected, code.constant
    if guard.test is guards.IS:
        name = code.name(expected) if type(expected) is int else constant(expected)  # a literal is a new int
        return f"{obj} is not {name}"
    if guard.test is guards.SAME:
        return f"{obj} is not {code.path(expected)}"
    if guard.test is guards.TYPE:
        return f"type({obj}) is not {constant(expected)}"
    if guard.test is guards.EQUALS and type(expected) in (int, str):
        return f"type({obj}) is not {type(expected).__name__} or {obj} != {constant(expected)}"
    if guard.path.getter is torch_settings.dispatch_keys:
        return f"{obj} != {constant(expected)}"
    if guard.test is guards.EQUALS:
        return f"{obj} is not {constant(expected)} and not {constant(guard.accepts)}({obj})"
    if guard.test is guards.LENGTH:
        plain = f"type({obj}) in {constant(guards.CONTAINERS)}"
        return f"(len({obj}) if {plain} else {constant(guards.raw_length)}({obj})) != {expected}"
    if guard.test in (object_guards.TENSOR, object_guards.GENERAL_TENSOR) and expected.is_plain:
        return " or ".join(_tensor_failures(code, guard, grad))
    if guard.test is object_guards.STRIDES or guard.test is object_guards.STRIDE_ORDER:
        return f"{obj}.stride() != {constant(expected.strides)} and not {constant(guard.accepts)}({obj})"
    return f"not {constant(guard.accepts)}({obj})"


def _tensor_failures(code: Source, guard: Guard, grad: bool) -> Iterator[str]:
    """An expression for each way in which an object can differ from a plain tensor's spec."""
    obj, expected, constant = code.path(guard.path), guard.expected, code.constant
    yield f"type({obj}) is not {constant(expected.type)}"
    if guard.test is object_guards.GENERAL_TENSOR:
        yield f"{obj}.dim() != {len(expected.shape)}"
    else:
        other_strides = f"{obj}.stride() != {constant(expected.strides)}"
        yield f"{obj}.shape != {constant(expected.shape)}"
        if expected.has_free_strides:
            yield f"({other_strides} and not {constant(guard.accepts)}({obj}))"
        else:
            yield other_strides
    yield f"{obj}.dtype is not {constant(expected.dtype)}"
    if expected.device.type == "cpu":
        yield f"not {obj}.is_cpu"
    else:
        yield f"{obj}.device != {constant(expected.device)}"
    yield f"{obj}.layout is not {constant(torch.strided)}"
    yield f"{obj}.is_neg()"
    if expected.dtype.is_complex:
        yield f"{obj}.is_conj()"
    if grad:
        yield f"{obj}.requires_grad is not {expected.requires_grad}"


def write_guards(code: Source, assumptions: Assumptions, paths: Iterable[Path] = ()) -> list[str]:
    """Returns the variables that hold `paths` once the guards have passed."""
    code.add("try:")
    code.indent += 1
    for check in assumptions.classes:
        code.add(f"if not {code.constant(check.holds)}(): return MISS", f"class {check.cls.__qualname__}")
    is_long = len(assumptions.guards) > PIECE
    for start in range(0, len(assumptions.guards), PIECE):
        with code.piece() if is_long else contextlib.nullcontext():
            for guard in assumptions.guards[start : start + PIECE]:
                code.add(f"if {_failure(code, guard, assumptions.grad)}: return MISS", guard)
    if len(assumptions.distinct) > 1:
        identities = ", ".join(f"id({code.path(path)})" for path in assumptions.distinct)
        code.add(f"if len({{{identities}}}) != {len(assumptions.distinct)}: return MISS", "all distinct")
    variables = [code.path(path) for path in paths]
    code.variables.update({value: code.path(path) for value, path in assumptions.sized.items()})
    code.size_check(general.guard_check(assumptions), "return MISS")
    code.indent -= 1
    code.add("except Exception as error:", "such as the strides of a sparse tensor")
    code.add(f"    {code.constant(signals.pass_on)}(error)")
    code.add("    return MISS")
    code.namespace["MISS"] = MISS
    return variables


def compile_guards(assumptions: Assumptions, result: Any) -> Run:
    """A function that returns `result` if the assumptions hold."""
    code = Source("check", ["args", "kwargs"])
    write_guards(code, assumptions)
    code.add(f"return {code.constant(result)}")
    return code.build()


def compile_probe(path: Path, observe: Callable[[Any], Any]) -> Run:
    """A function that applies `observe` to the object at `path`."""
    code = Source("probe", ["args", "kwargs"])
    code.add(f"return {code.constant(observe)}({code.path(path)})")
    return code.build()
