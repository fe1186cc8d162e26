"""Gives the next attempt at a call the random numbers of an attempt that was abandoned.

Sampling again would bias the result whenever the failed check depended on the sample. In a process with one
thread, the RNG state is simply restored. With more it never is, because torch samples without the GIL, and
so nothing can tell that no other thread has used the RNG meanwhile. Instead each *draw*, which is one call
of a random operator, puts its result on a *tape*, from which the next attempt takes it. That attempt makes
the same draws first, as no draw runs ahead of a check.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core import ops
from ...core.constants import Permanent
from ...core.ir import Node
from ...host import cpython, signals, torch_private

aten = torch.ops.aten
tapes: dict[int, weakref.ref[_Tape]] = {}  # by thread, while a checkpoint or `waiting` holds them
waiting: dict[int, _Tape] = {}  # by thread, the tapes with draws that the next attempt has yet to take


def is_only_thread() -> bool:
    return not cpython.count_threads() and threading.get_ident() == threading.main_thread().ident


# An operator, its args and kwargs, and a copy of what it produced. A named tuple would be slow to make.
_Draw = tuple[torch_private.Operator, tuple[Any, ...], dict[str, Any], Any]


def _copied(result: Any) -> Any:
    return result.clone() if isinstance(result, torch.Tensor) else tuple(map(_copied, result))


def _request(op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Equal for draws that can stand in for each other."""
    named = torch_private.bind(op, args, kwargs)
    for name in ("generator", "out"):  # the draw may have resized `out`
        named.pop(name, None)
    return [op, *((x.shape, x.dtype) if isinstance(x, torch.Tensor) else _listed(x) for x in named.values())]


def _listed(operand: Any) -> Any:
    return list(operand) if isinstance(operand, tuple) else operand


class _Tape:
    is_private = False

    def __init__(self) -> None:
        self.draws: list[_Draw] = []
        self.position = 0  # of the next draw

    def register(self) -> None:
        thread = threading.get_ident()
        # The callback runs no bytecode, in which a signal handler's exception would be lost.
        tapes[thread] = weakref.ref(self, functools.partial(tapes.pop, thread))

    def move_to(self, position: int) -> None:
        self.position = position
        if position < len(self.draws):
            waiting[threading.get_ident()] = self
        else:
            waiting.pop(threading.get_ident(), None)

    def draw(self, op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        targets = torch_private.written_arguments(op, args, kwargs)
        if self.position < len(self.draws):
            old_op, old_args, old_kwargs, products = self.draws[self.position]
            if _request(old_op, old_args, old_kwargs) == _request(op, args, kwargs):
                self.move_to(self.position + 1)
                return _hand_over(products, op, targets)
            del self.draws[self.position :]  # rounding has led this attempt another way
            self.move_to(self.position)
        result = torch_private.direct(op)(*args, **kwargs)
        self.draws.append((op, args, kwargs, _copied((result, *targets) if _has_noise(op) else result)))
        self.position += 1
        return result


class _PrivateTape(_Tape):
    """Keeps nothing, and gives each draw a generator of its own in place of the one that it asked for."""

    is_private = True

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()

    def draw(self, op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parameters = torch_private.signature(op).parameters
        if "generator" not in parameters:  # `rand` leaves the draw to `uniform_`, which takes one
            return taped(torch_private.run_kernel, op, args, kwargs)
        named = {**dict(zip(parameters, args, strict=False)), **kwargs, "generator": self._generator}
        return torch_private.direct(op)(**named)


def _has_noise(op: torch_private.Operator) -> bool:
    """Whether it writes an argument besides its result. Any other draw returns what it writes."""
    known = torch_private.signature(op)
    return bool(known.written) and "noise" in known.parameters


def _hand_over(products: Any, op: torch_private.Operator, targets: list[torch.Tensor]) -> Any:
    """Have the effect of an earlier draw, and return its result."""
    if not targets:
        return _copied(products)
    if _has_noise(op):
        result, *contents = products
    else:
        result, contents = products, [products]
    for target, content in zip(targets, contents, strict=True):
        if target.shape != content.shape:
            target.resize_(content.shape)
        target.copy_(content)
    return result.clone() if op is aten.rrelu_with_noise.default else targets[0]


def _current_tape() -> _Tape | None:
    reference = tapes.get(threading.get_ident())
    return None if reference is None else reference()


def has_tape() -> bool:
    return _current_tape() is not None


class Checkpoint:
    """The state of this thread's RNGs. If that is a place on a tape, the tape lives as long as this does."""

    __slots__ = ("_generators", "_position", "_states", "_tape")

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        tape = _current_tape() if tapes else None
        if tape is None and not is_only_thread():
            tape = _Tape()
            tape.register()
        self._tape = tape
        if tape is None:
            self._generators, self._states = generators, [*map(torch.Generator.get_state, generators)]
        else:
            self._position = tape.position

    def rewind(self) -> None:
        """Repeat the draws since the checkpoint. Afterwards, `discard` any that nothing has taken."""
        if self._tape is not None:
            self._tape.register()
            self._tape.move_to(self._position)
        elif is_only_thread():
            for generator, state in zip(self._generators, self._states, strict=True):
                generator.set_state(state)


def is_waiting() -> bool:
    return threading.get_ident() in waiting


def discard() -> None:
    """Forget this thread's tape, since the call is over."""
    tape = _current_tape()
    if tape is None or not tape.is_private:
        tapes.pop(threading.get_ident(), None)
    waiting.pop(threading.get_ident(), None)


def privately(work: Callable[[], object]) -> None:
    """Run a recording or an entry so that it advances none of the user's generators."""
    tape = _PrivateTape()

    def register_and_work() -> None:
        tape.register()
        work()

    signals.with_clean_up(register_and_work, lambda: tapes.pop(threading.get_ident(), None))


def without_tape(work: Callable[[], object]) -> None:
    """For work between two attempts whose draws are not the call's, such as a trial run on dummy tensors."""
    tape = _current_tape()
    if tape is None:
        work()
        return

    def hide_and_work() -> None:
        del tapes[threading.get_ident()]
        work()

    signals.with_clean_up(hide_and_work, tape.register)


# Every draw passes through one of the following.


def has_randomness(op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For an operator that is tagged as random. Attention is, but only uses the RNG for dropout."""
    return torch_private.bind(op, args, kwargs).get("dropout_p") != 0


def _has_draws_inside(op: torch_private.Operator, args: tuple[Any, ...]) -> bool:
    """Whether the tape holds the draws inside an operator, since native code may split it into those."""
    known = torch_private.signature(op)
    if op is aten.multinomial.default:
        return args[1] == 1
    return known.is_composite or not known.is_aten or ops.of(op).filled_by is not None


def run(op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run any operator that has reached a dispatch mode."""
    tape = _current_tape() if tapes else None
    if tape is not None:
        known = torch_private.signature(op)
        may_draw = "nondeterministic_seeded" in known.tags or not known.is_aten
        if may_draw and _has_draws_inside(op, args):
            return taped(torch_private.run_kernel, op, args, kwargs)
        if may_draw and has_randomness(op, args, kwargs):
            return tape.draw(op, args, kwargs)
    return torch_private.below_mode(op)(*args, **kwargs)


class _Taping(torch_private.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run(op, args, kwargs or {})


def taped(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call any function so that its draws go through this thread's tape, if it has one."""
    if not has_tape():
        return function(*args, **kwargs)
    return under(_Taping(), functools.partial(function, *args, **kwargs))


def under(mode: torch_private.DispatchMode, work: Callable[[], Any]) -> Any:
    def install_and_work() -> Any:
        mode.install()
        return work()

    return signals.with_clean_up(install_and_work, mode.uninstall)


def callable_for(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    """What an entry calls in place of `function`, for a node that draws."""
    op = node.op
    if isinstance(op, Permanent):
        return function  # a scan, whose own nodes come here
    is_operator = isinstance(op, torch_private.Operator)
    is_single_draw = is_operator and not (node.tracked or _has_draws_inside(op, node.args) or _has_noise(op))

    def draw(*args: Any, **kwargs: Any) -> Any:
        reference = tapes.get(threading.get_ident())
        if reference is None or (tape := reference()) is None or torch_private.dispatch_depth():
            return function(*args, **kwargs)
        if not is_single_draw or tape.is_private or tape.position < len(tape.draws):
            return taped(function, *args, **kwargs)
        result = function(*args, **kwargs)  # the usual case, spelled out since each hit pays for it
        tape.draws.append((op, args, kwargs, _copied(result)))
        tape.position += 1
        return result

    return draw
