"""What `scan` needs of a recording: to cut a step out of it, and to put a whole loop in.

The watcher skips this module, but it watches both its callers and its callees. So all real
work happens with the recording paused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core import ir
from ..core.ir import Graph, Mode, Node, Scan, Value
from ..host import building, torch_private
from ..runtime.undo import draws
from . import recording as recordings
from .gradients import marks
from .graph import detaching, padding
from .recording import Recording
from .refusal import Refusal, raised
from .sizes import scans
from .tensors import ambient, recurrent_layers

__unwatched__ = True  # `scan` calls it from watched code

_ADVICE = "Pass what changes from step to step in the carry."


def current() -> Recording | None:
    """The recording of this thread, unless it does not see operators here, inside a custom operator."""
    recording = recordings.current()
    return None if recording is None or recording.operators.is_busy else recording


def unrecorded(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` as if no recording were running."""
    recording = current()
    if recording is None:
        return function(*args)
    try:
        return recording.call_paused(function, *args)
    except BaseException as error:
        recording.refuse(raised("a scan", error))
        raise


def unrolls() -> bool:
    """Whether a backward pass or a `torch.func` transform in the call may need each step's operators."""
    if (recording := current()) is None:
        return False
    state = recording.state
    return bool(state.transform_starts) or (state.sizes.variation.parts and torch.is_grad_enabled())


def prefers_torch_layer(x: torch.Tensor) -> bool:
    """Whether torch's recurrent layer would serve all sizes of this input, where a scan is unrolled."""
    recording = current()
    return recording is not None and unrecorded(recurrent_layers.varies_under_backward, recording.state, x)


def give_up(reason: str) -> None:
    if (recording := current()) is not None:
        recording.refuse(Refusal(reason, _ADVICE))


class StepStart(NamedTuple):
    """How far the recording had got before a step."""

    node_count: int
    write_count: int
    comparison_count: int
    restore_random_state: Callable[[], None]


def _step_start(recording: Recording) -> StepStart:
    restore = draws.Checkpoint([torch.default_generator]).rewind
    state = recording.state
    return StepStart(
        len(recording.operators.nodes), state.write_count, len(state.questions.told_apart), restore
    )


def begin_step() -> StepStart | None:
    recording = current()
    return None if recording is None else unrecorded(_step_start, recording)


def has_read_requires_grad() -> bool:
    recording = current()
    return recording is not None and recording.state.questions.reads_requires_grad


def are_laid_out_alike(new: Sequence[torch.Tensor], old: Sequence[torch.Tensor]) -> bool:
    """Whether each pair has one shape and the same significant strides. Reading those could pin sizes."""
    recording = current()
    assert recording is not None

    def compare() -> bool:
        table, value = recording.state.sizes, recording.operators.value
        if table.is_active:
            table.catch_up()
        return all(scans.have_one_layout(table, value(a), value(b)) for a, b in zip(new, old, strict=True))

    return unrecorded(compare)


def undo_if_identity_matters(start: StepStart | None, could_be_same: Callable[..., bool], *args: Any) -> bool:
    """Whether the repeatable step since `start` told two tensors apart that `could_be_same(a, b, *args)`.

    If so the recording ends, and the step can run again.
    """
    recording = current()
    assert recording is not None and start is not None

    def matters() -> bool:
        pairs = recording.state.questions.told_apart[start.comparison_count :]
        return any(could_be_same(a, b, *args) for a, b in pairs)

    if not unrecorded(matters):
        return False
    unrecorded(start.restore_random_state)
    give_up("a scan's step asks whether two tensors are the same object, and in some step they are")
    return True


def is_repeatable(start: StepStart | None) -> bool:
    """Whether the step since `start` is only a graph, with no effects. If not, the recording ends."""
    recording = current()
    if recording is not None and (obstacle := unrecorded(_obstacle, recording, start)):
        give_up(f"a scan's step {obstacle}")
    return current() is not None


def _objects(recording: Recording) -> dict[Value, Any]:
    return {**recording.operators.tensors(), **recording.state.scalars.objects()}


def _outside_values(nodes: list[Node]) -> list[Value]:
    """The values that these nodes use and do not make, in order."""
    made = {value for node in nodes for value in node.outputs}
    return list({value: None for node in nodes for value in node.inputs if value not in made})


def _obstacle(recording: Recording, start: StepStart) -> str | None:
    nodes = recording.operators.nodes[start.node_count :]
    made = {value for node in nodes for value in node.outputs}
    if detaching.reaches_outside(recording.operators, nodes):
        return "detaches in place a tensor that it did not make"
    if any(map(marks.is_mark, nodes)) or recording.state.unless_backward:
        return "runs a backward pass, changes requires_grad or calls an autograd.Function"
    writes_outside = any(value.base not in made for node in nodes for value in node.writes)
    if writes_outside or recording.state.write_count > start.write_count:
        return "changes state outside its carry"
    if ordered := next((node for node in nodes if node.in_order), None):
        return f"calls {ordered.name}"
    is_verbatim = recording.operators.verbatim or padding.makes_nested(nodes)
    # Sizes that vary make more nodes unsure. The step has then been traced by itself first, without any.
    is_unsure = not recording.state.sizes.is_active and any(node.unsure for node in nodes)
    if is_verbatim or is_unsure or any(node.op is ir.expect for node in nodes):
        return "depends on tensor values, or calls an autograd.Function that needs a gradient"
    if any(generator is not torch.default_generator for node in nodes for generator in node.draws):
        return "draws from a generator of its own"
    if not _objects(recording).keys() >= set(_outside_values(nodes)):
        return "uses an object that varies"
    return None


def cut_step(
    start: StepStart | None, inputs: Any, outputs: Any, make: Callable[..., Any], *options: Any
) -> Any:
    """Take the repeatable step since `start` out of the recording, as if it had not run.

    Returns `make(graph, *options)`, and the objects that the graph takes after `inputs`. If that fails, the
    step stays as it ran, the recording ends, and the result is None.
    """
    recording = current()
    assert recording is not None and start is not None

    def cut() -> tuple[Any, tuple[Any, ...]]:
        graph, captured = _cut(recording, start, inputs, outputs)
        return make(graph, *options), captured

    made = unrecorded(building.attempt, "making a loop", cut)
    if isinstance(made, building.Failure):
        recording.refuse(
            Refusal(f"making a loop of a scan's step failed with {made.reason}", "Please report this.")
        )
        return None
    unrecorded(start.restore_random_state)
    return made


def _cut(
    recording: Recording, start: StepStart, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> tuple[Graph, tuple[Any, ...]]:
    operators, objects = recording.operators, _objects(recording)
    nodes = operators.nodes[start.node_count :]
    given = [operators.value(tensor) for tensor in inputs]
    results = [operators.value(tensor) for tensor in outputs]
    captured = [value for value in _outside_values(nodes) if value not in given]
    del operators.nodes[start.node_count :]
    graph = Graph(given + captured, nodes, results, Mode.current(), autocast=torch_private.any_autocast())
    recording.state.step_nodes += nodes
    ambient.apply_settings(graph)
    table = recording.state.sizes
    body = scans.general_body(table, graph) if table.is_active else None
    return body or graph.copy(), tuple(objects[value] for value in captured)


def record_call(scan: Scan, loop_of: Callable[[Scan, str], Any], *args: Any) -> tuple[torch.Tensor, ...]:
    """Run a scan, and record it as one node. `loop_of` gives the function that runs it on a back end."""
    recording = current()
    try:
        if recording is None:
            return loop_of(scan, "auto")(*args)
        return unrecorded(_record_call, recording, scan, loop_of, args)
    except BaseException:
        draws.discard()  # what a trial step left for this loop must not reach a later call
        raise


def _record_call(
    recording: Recording, scan: Scan, loop_of: Callable[[Scan, str], Any], args: tuple[Any, ...]
) -> tuple[torch.Tensor, ...]:
    operators, scalars = recording.operators, recording.state.scalars
    results = loop_of(scan, recording.backend_name)(*args)

    def operand(arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            return operators.value(arg)
        return scalars.value(arg) or arg

    length, *others = args
    table = recording.state.sizes
    if table.is_active:
        table.catch_up()
    operators.emit(
        scan,
        scalars.original(length),
        *map(operand, others),
        result=operators.results(results, []),
        draws=scan.draws,
        may_fail=any(node.may_fail for node in scan.body.nodes),
        tracked=any(result.requires_grad for result in results),
    )
    if table.is_active:
        size = scalars.size(length)
        scans.derive_scan(table, operators.nodes[-1], length if size is None else size)
    return results
