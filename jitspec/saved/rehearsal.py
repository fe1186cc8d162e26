"""Records a call again under other modes, for `save`, and leaves none of its effects behind.

A call that asks `torch.is_grad_enabled()` has a branch that its recording did not take. A loaded program
may be called under either mode, and has no source to find that branch in.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import trace
from ..core import constants, guards, object_guards, passes, paths, spec, tensor_spec
from ..core.ir import Trace
from ..host import signals, torch_private
from ..runtime import write_back
from ..runtime.undo import draws
from ..trace.state import Outside
from .variation import Declared, general_arrays, has_sizes_from_data


class _Stop(BaseException):
    """Ends a call before it does what cannot be taken back. The call's own `except` lets it through."""


class _Rehearsal(trace.Recording):
    def refuse(self, error: BaseException) -> None:
        if self.refusal is None:
            super().refuse(error)
            signals.pass_on(error)
            raise _Stop


def rehearse(target: Callable[..., Any], bound: tuple[Any, ...], recorded: Trace) -> Trace | None:
    """The trace of a call like `recorded`, on zeros and under the current modes. None if there is none."""
    if trace.why_not() is not None:
        return None
    floats = frozenset(path for value, path in recorded.sources.items() if value.is_float)
    variation = trace.Variation(floats)
    if recorded.graph.is_general:
        sized = {path: value for value, path in recorded.assumptions.sized.items()}
        data, arrays = has_sizes_from_data(recorded.graph), general_arrays(recorded.assumptions.guards)
        variation = Declared(floats, data=data, value_at=sized.get, is_general_array=arrays.__contains__)
    recording = _Rehearsal(variation)
    state = recording.state  # the recording empties it when it ends, so take the parts now
    written, known, sources, nodes = state.written, state.known, state.sources, state.operators.nodes
    snapshots = [(torch.default_generator, _snapshot(torch.default_generator))]
    state.is_rehearsal = True
    state.on_first_use = lambda obj: snapshots.append((obj, _snapshot(obj)))

    def run() -> None:
        arguments = recorded.assumptions.spec
        blanks = [
            _blank(guard)
            for guard in arguments.guards
            if guard.test in (object_guards.TENSOR, object_guards.ARRAY)
        ]
        args, kwargs = arguments.rebuild([*bound, *blanks])
        with warnings.catch_warnings(action="ignore"):
            recording.run(target, args, kwargs, spec.flatten(args, kwargs))

    def undo() -> None:
        writes = {value.base for node in nodes for value in node.writes}
        for obj, restore in reversed(snapshots):
            # With other threads alive, restore only what the call wrote, so as not to undo their work.
            is_written = tensor_spec.is_tensor(obj) and sources.get(known[id(obj)].path) in writes
            if draws.is_only_thread() or is_written or (writes and type(obj) is np.ndarray):
                restore()
        for record in written.values():
            _undo_writes(record)

    try:
        # With other threads alive, an RNG cannot be set back, so the call draws from one of its own.
        signals.with_clean_up(run if draws.is_only_thread() else lambda: draws.privately(run), undo)
    except _Stop:
        return None
    except Exception as error:  # zeros are not valid input, or an argument cannot be made up
        signals.pass_on(error)
        return None
    found = recording.trace
    return found and dataclasses.replace(found, graph=passes.optimise(found.graph))


def _blank(guard: guards.Guard) -> Any:
    """A tensor or an array of zeros that passes the guard."""
    if guard.test is object_guards.ARRAY:
        dtype, shape, strides = guard.expected
        size = tensor_spec.extent(shape, strides) + np.dtype(dtype).itemsize  # NumPy's strides are in bytes
        return np.ndarray(shape, dtype, bytearray(size), strides=strides)
    tensor = guard.expected
    size = tensor_spec.extent(tensor.shape, tensor.strides)
    memory = torch.zeros(size, dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, tensor.strides)


def _snapshot(obj: Any) -> Callable[[], object]:
    """A function that puts back the content of an object that torch can write to."""
    if isinstance(obj, torch.Generator):
        with torch_private.outside_transforms():
            return functools.partial(obj.set_state, obj.get_state())
    if type(obj) is np.ndarray and obj.flags.writeable:
        return functools.partial(np.copyto, obj, obj.copy())
    if not tensor_spec.is_tensor(obj) or not tensor_spec.TensorSpec.of(obj).is_plain:
        return lambda: None
    with torch_private.outside_transforms():
        memory = torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj.untyped_storage())
        before, version = memory.clone(), torch_private.version(obj)

    def restore() -> None:
        if not torch.equal(memory, before):
            memory.copy_(before)
        torch_private.set_version(obj, version)

    return restore


def _undo_writes(record: Outside) -> None:
    for (owner, name), before in record.fields.items():
        if before is not constants.MISSING:
            write_back.write_field(record.obj, owner, name, before)
        elif paths.read_field(record.obj, owner, name) is not constants.MISSING:
            vars(owner)[name].__delete__(record.obj)
    if isinstance(record.before, dict):  # key by key, since it may be a namespace that is in use
        for key in dict.keys(record.obj) - record.before.keys():
            record.base.__delitem__(record.obj, key)
        for key, item in record.before.items():
            record.base.__setitem__(record.obj, key, item)
    if record.before is not None and not _has_same_order(record):
        items = record.before.items() if isinstance(record.before, dict) else record.before
        write_back.replace_items(record.obj, record.base, tuple(items))


def _has_same_order(record: Outside) -> bool:
    return list(map(id, record.base.__iter__(record.obj))) == list(map(id, record.before))
