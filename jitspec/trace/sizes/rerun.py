"""Makes a torch call again, on shadows, to learn how its operators' operands follow from the sizes.

`linear` reaches the dispatcher as `view([111, 64])`, and only its C++ knows that 111 is batch times length.
On shadows it dispatches `view([n0*n1, 64])`, and asks about each branch that it takes. Each operator has to
match the one that the real call dispatched at that point, which also supplies the dtypes of its results.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...core import constants, ir, ops, sizes
from ...core.ir import Node, Value
from ...host import signals, torch_private
from ..graph.dispatch import tensors_in
from .matmul import symbolic_matmul
from .shadows import NeedsInt, Shadow, size_of, symbolic
from .table import SizeTable

aten = torch.ops.aten

SizeOf = Callable[[Any], int | None]  # the size that a Python object stands for, if any


class Differs(Exception):
    """On symbolic sizes, the call took another path."""


class Rerun(NamedTuple):
    """A call that has just run. If it `is_indexing`, its second argument is the key."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size_for: SizeOf
    is_indexing: bool = False

    def derive(self, table: SizeTable, nodes: list[Node], result: Any) -> bool:
        """Derive the nodes that it dispatched. Returns False if torch cannot say how.

        A model repeats its layers, and the same call on the same sizes has nothing new to show.
        """
        described = self._described((self.args, tuple(self.kwargs.items())), table, {})
        key = self.function, described, ir.Mode.current(), tuple(node.op for node in nodes)
        if key in table.reruns:
            for node, general in zip(nodes, table.reruns[key], strict=True):
                table.derive(node, *_with_sizes((node.args, node.kwargs), general))
            return True
        if not self._run(table, nodes, result):
            return False
        if not any(node.unsure for node in nodes):  # whose results have new variables each time
            table.reruns[key] = [table.operands.get(node) for node in nodes]
        return True

    def _described(self, obj: Any, table: SizeTable, tensors: dict[int, int]) -> Any:
        """All that torch's C++ can know of an argument. `tensors` numbers those met so far."""
        if isinstance(obj, torch.Tensor):
            number = tensors.setdefault(id(obj), len(tensors))
            return number, table.spec(table.operators.value(obj)), obj.requires_grad
        if isinstance(obj, (tuple, list, slice)):
            items = (obj.start, obj.stop, obj.step) if isinstance(obj, slice) else obj
            return type(obj), *[self._described(item, table, tensors) for item in items]
        size = self.size_for(obj)
        return constants.constant_key(obj if size is None else size)

    def _run(self, table: SizeTable, nodes: list[Node], result: Any) -> bool:
        mode = Lockstep(table, nodes)
        # Autograd would take a view again after a write to it, which it need not do for the real tensor.
        writes_view = any(value.base is not value for node in nodes for value in node.writes)
        table.operators.uninstall()
        try:
            with table.conditions, torch.set_grad_enabled(torch.is_grad_enabled() and not writes_view):
                args, kwargs = mode.stand_ins((self.args, self.kwargs), self.size_for)
                if self.is_indexing:
                    args = args[0], mode.without_indices(args[1]), *args[2:]
                mode.install()
                with symbolic_matmul():
                    again = self.function(*args, **kwargs)
            mode.finish(again, result)
            return True
        except NeedsInt as need:
            if not table.pin_if_assumed(need.size):
                return False
        except Exception as error:
            signals.pass_on(error)
            return False
        finally:
            mode.uninstall()
            table.operators.install()
        return self._run(table, nodes, result)


def _with_sizes(operand: Any, general: Any) -> Any:
    """An operand with the sizes that a like one has."""
    if not sizes.is_symbolic(general):
        return operand
    if type(operand) is dict:
        return {key: _with_sizes(item, general[key]) for key, item in operand.items()}
    return general if type(general) is sizes.Size else type(operand)(map(_with_sizes, operand, general))


class Lockstep(torch_private.DispatchMode):
    _shadows_ask = False  # see `Shadow.of`

    def __init__(self, table: SizeTable, nodes: list[Node]) -> None:
        super().__init__()
        self._table, self._pending = table, collections.deque(nodes)
        self._shadows: dict[int, Shadow] = {}  # by the id of the real tensor
        self._values: dict[int, tuple[Shadow, Value]] = {}  # by the id of the shadow
        self._indices: collections.deque[Any] = collections.deque()  # for the next selects

    def _shadow(self, value: Value, requires_grad: bool = False) -> Shadow:
        shadow = Shadow.of(self._table.spec(value), requires_grad, asks=self._shadows_ask)
        self._values[id(shadow)] = shadow, value
        return shadow

    def stand_ins(self, obj: Any, size_for: SizeOf) -> Any:
        """The call's arguments with shadows for tensors, and with `SymInt`s for the ints that vary."""
        if isinstance(obj, torch.Tensor):
            if id(obj) not in self._shadows:
                self._shadows[id(obj)] = self._stand_in(obj)
            return self._shadows[id(obj)]
        if type(obj) is dict:
            return {key: self.stand_ins(item, size_for) for key, item in obj.items()}
        if isinstance(obj, (tuple, list)):
            return (list if isinstance(obj, list) else tuple)(self.stand_ins(item, size_for) for item in obj)
        if type(obj) is slice:
            return slice(*self.stand_ins((obj.start, obj.stop, obj.step), size_for))
        size = size_for(obj)
        return obj if size is None else symbolic(self._table.conditions.resolve(size))

    def without_indices(self, key: Any) -> Any:
        """Indexing takes no `SymInt`. It selects by each int in turn, so 0 will do until then."""
        if type(key) is tuple:
            return tuple(item if type(item) is tuple else self.without_indices(item) for item in key)
        if type(key) not in (int, torch.SymInt):
            return key
        self._indices.append(key)
        return 0

    def _stand_in(self, tensor: torch.Tensor) -> Shadow:
        """Composites choose by `requires_grad`, but autograd lets nobody write to a leaf that has it."""
        value = self._table.operators.value(tensor)
        is_written = any(v.base is value.base for node in self._pending for v in node.writes)
        return self._shadow(value, tensor.requires_grad and not is_written)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_private.signature(op).is_composite:
            with symbolic_matmul():
                return torch_private.run_parts(self, op, args, kwargs)
        if op is aten.detach.default and not self._is_next(op, args[0]):
            return self._shadow(self._values[id(args[0])][1])  # for a saved tensor
        while op is not aten.detach.default and self._pending and self._pending[0].op is aten.detach.default:
            self._table.cover([self._pending.popleft()])
        if torch_private.signature(op).written and self._is_next(aten.clone.default, args[0]):
            copy = self._pending.popleft()  # autograd's, of what is about to be overwritten
            self._table.derive(copy, copy.args, copy.kwargs)
            return self.__torch_dispatch__(op, types, args, kwargs)
        if not self._pending:
            raise Differs
        node = self._pending.popleft()
        if op is aten.lift_fresh.default and node.op is ir.literal:
            self._table.cover([node])
            return self._shadow(node.results)
        reads_strides = (
            ops.of(op).reads_strides and op is not aten.view_as_complex.default
        )  # which has a rule
        if op is not node.op or kwargs.keys() != node.kwargs.keys() or reads_strides:
            raise Differs(op, node.op)
        if op is aten.select.int and self._indices:
            args = *args[:2], self._indices.popleft()
        general = {key: self._operand(arg, node.kwargs[key]) for key, arg in kwargs.items()}
        self._table.derive(node, self._operand(args, node.args), general)
        if node.results is None and node.writes:
            return args[0]
        if any(value.spec is None for value in node.outputs):
            raise Differs
        return ir.substitute(node.results, self._shadow)

    def _is_next(self, op: Any, operand: Any) -> bool:
        if not self._pending or self._pending[0].op is not op or id(operand) not in self._values:
            return False
        return self._pending[0].args[0] is self._values[id(operand)][1]

    def _stands_for(self, given: Any, recorded: Value) -> bool:
        return id(given) in self._values and self._values[id(given)][1] is recorded

    def _operand(self, given: Any, recorded: Any) -> Any:
        """The recorded operand, with sizes where `given` has them."""
        if type(recorded) in (tuple, list):
            pairs = zip(given, recorded, strict=True)
            return type(recorded)([self._operand(item, found) for item, found in pairs])
        if type(recorded) is Value:
            is_same = self._stands_for(given, recorded)
        else:
            given = size_of(given)
            is_same = constants.constant_key(sizes.hint(given)) == constants.constant_key(recorded)
        if not is_same:
            raise Differs
        return given if type(given) is sizes.Size else recorded

    def finish(self, again: Any, result: Any) -> None:
        found = [self._values[id(shadow)][1] for shadow in tensors_in(again)]
        if found != [self._table.operators.value(tensor) for tensor in tensors_in(result)]:
            raise Differs
        if type(result) is bool and bool(again) is not result:
            raise Differs
        if self._indices or any(node.op is not aten.detach.default for node in self._pending):
            raise Differs
        self._table.cover(self._pending)
