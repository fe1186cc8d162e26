"""Notes a call's output and its deferred calls, and has the epilogue repeat them in order."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...core import guards
from ...core.ir import Node, Value
from ...host import torch_private
from ...runtime import deferred, output
from ..epilogue import Epilogue
from ..refusal import Refusal
from ..state import Outside, State
from ..verdict import HIDDEN, Verdict
from . import sinks
from .snapshots import Snapshot, print_options


@dataclasses.dataclass
class Effect:
    name: str  # what the user called, for messages
    repeat: Callable[[Epilogue], object]  # adds its nodes
    warnings: int  # how many came before it
    nodes: int  # of the graph, before it
    # For each list that the call has appended to, its lengths before and after. A sink may append too.
    lengths: dict[Outside, tuple[int, int]] = dataclasses.field(default_factory=dict)


class Effects:
    """`warnings` is the list of those that the recording has seen."""

    def __init__(self, state: State, warnings: Sequence[Any]) -> None:
        self.state, self._warnings = state, warnings
        self.sinks = sinks.Sinks(state)
        self.fixed_lengths: list[tuple[list[Any], int]] = []  # the lists that progress bars go through

    def _add(self, name: str, repeat: Callable[[Epilogue], object]) -> Effect:
        operators = self.state.operators
        if self.state.is_rehearsal:
            raise Refusal(f"it calls {name}")
        if operators.custom_depth:
            raise Refusal(f"a custom operator or an autograd.Function calls {name}", "Do that outside it.")
        self.state.effects.append(Effect(name, repeat, len(self._warnings), len(operators.nodes)))
        return self.state.effects[-1]

    def output(
        self,
        name: str,
        function: Any,
        target: Any,
        *args: Any,
        then: Callable[[Any, Value], None] | None = None,
    ) -> Verdict:
        """The running instruction amounts to `function(target, *args)`, where `target` is a sink or a value.

        Its frames are not watched. `then` gets its result, and the value that stands for that.
        """
        state, snapshot = self.state, Snapshot(self.state)
        if name == "tqdm" and any(len(items) != length for items, length in self.fixed_lengths):
            raise Refusal("it changes the length of a list that it has given to a progress bar")
        operands = list(map(snapshot.operand, args))
        self.sinks.add_arguments(snapshot.objects, name)
        if type(target) is not Value:
            target = self.sinks.add(target, name)
        value = snapshot.emit(function, target, *operands)
        nodes = snapshot.nodes  # to hold the snapshot would tie the state into a cycle
        effect = self._add(name, lambda epilogue: epilogue.nodes.extend(nodes))
        lists = {record: len(record.obj) for record in state.written.values() if type(record.obj) is list}
        state.operators.uninstall()

        def finish(result: Any) -> None:
            state.operators.install()
            effect.lengths = {record: (length, len(record.obj)) for record, length in lists.items()}
            if then is not None:
                then(result, value)
            self._close_freed()

        return Verdict(finish, hides_frames=True, has_result=then is not None)

    def _close_freed(self) -> None:
        """A progress bar closes when it is freed, which may have happened in a frame that was not watched."""
        for key, (reference, value) in list(self.state.opaque.items()):
            if reference() is None:
                del self.state.opaque[key]
                self._add("tqdm", operator.methodcaller("emit", output.close, value))

    def defer(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """The function sees objects as the call leaves them, so they need no snapshot."""

        def repeat(epilogue: Epilogue) -> None:
            epilogue.emit(deferred.enqueue, *epilogue.with_functions((function, args, kwargs)))

        self._add("jitspec.defer", repeat)
        return HIDDEN

    def holds_tensor(self, obj: Any) -> Verdict:
        """A container from outside that has no tensors is handed on unread, so it may grow."""
        known = self.state.known
        for part in deferred.parts_of(obj, is_leaf=lambda part: id(part) in known):
            self.state.note_class(type(part))
            if (
                id(part) in known
                and guards.container_base(part) is not tuple
                and not deferred.holds_tensor(part)
            ):
                path = known[id(part)].path.then(deferred.holds_tensor, label="whether {} holds a tensor")
                self.state.guard(path, guards.IS, False)
        return HIDDEN

    def repeat(self, epilogue: Epilogue) -> Iterator[int]:
        """Add the effects to the epilogue. Yields before each how many warnings have to come before it."""
        state = self.state
        self._check_order()
        _check_print_options(state)
        done = dict.fromkeys(
            self.sinks.check(), 0
        )  # for each list that a sink shares, the items accounted for
        for effect in state.effects:
            yield effect.warnings
            for record, (before, after) in effect.lengths.items():
                if before != after and record not in done:
                    raise Refusal(f"{effect.name} changes {record.path}, as the call does")
            for record in [record for record in done if record in effect.lengths]:
                start, (before, after) = max(done[record], len(record.before)), effect.lengths[record]
                if not start <= before <= after:
                    raise Refusal(f"{effect.name} runs code that takes items out of {record.path}")
                epilogue.extend(record, record.obj[start:before])
                done[record] = after
            effect.repeat(epilogue)
        for record, count in done.items():
            record.before = record.obj[: max(count, len(record.before))]  # `write_back` adds the rest

    def _check_order(self) -> None:
        """A node that warns does so while the graph runs, which is before all output."""
        operators = self.state.operators
        shown = [effect for effect in self.state.effects if effect.name != "jitspec.defer"]
        later: list[Node] = operators.nodes[shown[0].nodes :] if shown else []
        for node in later:
            if node in operators.run_once:
                raise Refusal(f"{operators.run_once[node]}, after a call of {shown[0].name}")


def _check_print_options(state: State) -> None:
    is_written = id(vars(torch_private.PRINT_OPTIONS)) in state.written
    if state.shown_under and (is_written or any(then != print_options() for then in state.shown_under)):
        raise Refusal("it shows a tensor or an array, and changes the print options or the default dtype")
