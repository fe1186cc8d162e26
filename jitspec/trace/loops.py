"""What `scan` needs of a recording: to cut a step out of it, and to put a whole loop in.

The watcher does not look into this module, but it watches both its callers and its callees. So all
real work happens with the recording paused.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import _cpython, _torch, effects, ir
from ..ir import Graph, Mode, Value
from .recording import Recording, _active, current
from .refusal import Refusal

_ADVICE = "Pass what changes from step to step in the carry."


def unrecorded(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` as if no recording were running."""
    recording = current()
    if recording is None:
        return function(*args)
    hook = sys.gettrace()
    sys.settrace(None)
    del _active[threading.get_ident()]
    recording.operators.uninstall()
    failure = None
    try:
        return function(*args)
    except BaseException as error:
        failure = f"a scan raised {type(error).__name__}"
        raise
    finally:
        recording.operators.install()
        _active[threading.get_ident()] = recording
        _cpython.start_tracing(hook)  # type: ignore[arg-type]
        if failure:
            give_up(failure)


def give_up(reason: str) -> None:
    if (recording := current()) is not None:
        recording.refuse(Refusal(reason, _ADVICE))


class Mark(NamedTuple):
    nodes: int
    writes: int
    restore_random_state: Callable[[], None]


def _mark(recording: Recording) -> Mark:
    restore = effects.checkpoint((), (torch.default_generator,))
    return Mark(len(recording.operators.nodes), len(recording.state.written), restore)


def begin_step() -> Mark | None:
    recording = current()
    return None if recording is None else unrecorded(_mark, recording)


def cut_step(mark: Mark | None, inputs: Any, outputs: Any, make: Callable[..., Any], *options: Any) -> Any:
    """Take the step since `mark` out of the recording, as if it had not run.

    Returns `make(graph, *options)` and the objects that the graph takes after `inputs`. If the step had
    effects or looked at tensor values, it stays done, and the result is None.
    """
    cut = unrecorded(_cut, current(), mark, inputs, outputs)
    if isinstance(cut, str):
        return give_up(f"a scan's step {cut}")
    return unrecorded(make, cut[0], *options), cut[1]


def _cut(
    recording: Recording, mark: Mark, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> tuple[Graph, tuple[Any, ...]] | str:
    operators, state = recording.operators, recording.state
    nodes = operators.nodes[mark.nodes :]
    given, results = ([operators.value(tensor) for tensor in tensors] for tensors in (inputs, outputs))
    made = {value for node in nodes for value in node.outputs}
    if len(state.written) > mark.writes or any(v.base not in made for node in nodes for v in node.writes):
        return "changes state outside its carry"
    if operators.verbatim or any(node.unsure or node.op is ir.expect for node in nodes):
        return "depends on tensor values"
    if any(generator is not torch.default_generator for node in nodes for generator in node.draws):
        return "draws from a generator of its own"
    used = dict.fromkeys(value for node in nodes for value in node.inputs)
    captured = [value for value in used if value not in made and value not in given]
    objects: dict[Value, Any] = {value: reference() for reference, value in operators._values.values()}
    objects.update({followed.value: followed.obj for followed in state.scalars._followed.values()})
    if any(objects.get(value) is None for value in captured):
        return "uses an object that varies"
    del operators.nodes[mark.nodes :]
    mark.restore_random_state()
    graph = Graph(given + captured, nodes, results, Mode.current(), autocast=_torch.any_autocast())
    return graph.copy(), tuple(objects[value] for value in captured)


def record_call(loop: Any, *args: Any) -> tuple[torch.Tensor, ...]:
    """Call a loop, which returns new tensors, and record that as one node."""
    recording = current()
    return loop(*args) if recording is None else unrecorded(_record_call, recording, loop, args)


def _record_call(recording: Recording, loop: Any, args: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    operators, scalars, results = recording.operators, recording.state.scalars, loop(*args)
    operators.emit(
        loop,
        *(
            operators.value(arg) if isinstance(arg, torch.Tensor) else scalars.value(arg) or arg
            for arg in args
        ),
        result=operators.results(results, []),
        draws=loop.draws,
        may_fail=loop.may_fail,
        tracked=any(result.requires_grad for result in results),
    )
    return results
