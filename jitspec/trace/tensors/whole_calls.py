"""Recording a call as one node that makes the same call again, in place of the operators that it ran."""

from __future__ import annotations

import collections
import types
from typing import Any

import numpy as np
import torch

from ...core import constants, ir, ops
from ...core.ir import Node, Value
from ...core.ops import Call
from ...core.tensor_spec import is_tensor
from ...host import torch_private
from ..graph import detaching
from ..graph.dispatch import tensors_in
from ..refusal import Refusal
from ..sizes.table import fills_out
from ..state import State

READS_DATA = (Call.COPIES_DATA, Call.SHARES_DATA, Call.READS_TENSORS, Call.READS_OPTIONS)
SEQUENCES = (tuple, list, collections.deque)


class WholeCall:
    """What the arguments of a call hold, and how to pass them again. It is made just before the call runs."""

    def __init__(self, state: State, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self.state, self.operators = state, state.operators
        self.function, self.name, self.args, self.kwargs = function, name, args, kwargs
        self.facts = ops.named(name)
        self.whole = False  # its arguments leave no other way to record it
        self.borrows = False  # its result may lie in the memory of an array from outside
        self._lenders: list[np.ndarray] = []  # those in whose memory its result may lie
        self._has_varying_array = False
        self.has_foreign_sequence = False  # one whose items come from Python code
        self.tensors: list[torch.Tensor] = []
        self.followed: list[Any] = []
        self.sizes: list[int] = []  # the ints that stand for sizes
        self.generators: list[torch.Generator] = []
        self._inspect_arguments()
        if state.sizes.is_active or self._has_varying_array:
            state.sizes.catch_up()
        self.start = len(self.operators.nodes)

    def _inspect_arguments(self) -> None:
        self._inspect((*self.args, *self.kwargs.values()))

    def _inspect(self, obj: Any) -> None:
        state = self.state
        if type(obj) is np.ndarray and state.varying_arrays:
            self._has_varying_array |= state.arrays.is_unsure(obj)
        if is_tensor(obj):
            state.note_class(type(obj))
            self.tensors.append(obj)
        elif type(obj) in (float, int) and state.scalars.follows(obj):
            (self.followed if state.scalars.size(obj) is None else self.sizes).append(obj)
        elif isinstance(obj, SEQUENCES):
            state.open(obj)
            self.has_foreign_sequence |= _yields_in_python(type(obj))
            for item in obj:
                self._inspect(item)
        elif type(obj) is slice:
            self._inspect((obj.start, obj.stop, obj.step))
        elif isinstance(obj, torch.Generator):
            if state.find(obj) is None:
                raise Refusal("it makes a Generator", "Make the generator outside the jitted function.")
            self.whole = True
            self.generators.append(obj)
        elif type(obj) is np.ndarray and self.facts.call in READS_DATA:
            self._inspect_array(obj)
        elif state.arrays.is_live(obj) and state.arrays.are_followed and self._takes_live(obj):
            self.whole = True
        else:
            state.use(obj)
            self.has_foreign_sequence |= not constants.is_constant(obj) and _yields_in_python(type(obj))

    def _takes_live(self, obj: Any) -> bool:
        """Whether a NumPy value goes in as data or as an index. Elsewhere a scalar is pinned, like a size."""
        is_indexing = self.facts.call in (Call.GET_ITEM, Call.SET_ITEM)
        return is_indexing or self.facts.call in READS_DATA or isinstance(obj, np.floating)

    def _inspect_array(self, array: np.ndarray) -> None:
        shares = self.facts.call is not Call.COPIES_DATA
        if self.state.arrays.is_live(array) and self.state.arrays.are_followed:
            self.whole = True
            self.state.arrays.value(array)
            self._lenders += [array] * shares
        elif self.state.find(array) is not None:
            self.whole, self.borrows = True, shares
        elif shares and not self.operators.in_kernel:
            # The trace gets a copy, which is the same as long as nothing else touches the array.
            if not array.flags.c_contiguous:
                raise Refusal(f"it makes a strided array and hands it to {self.name}", "Use torch.tensor.")
            self.state.lent.append(array)

    def record_whole(self, result: Any) -> Node:
        """Replace the operators that the call dispatched with the call itself."""
        operators = self.operators
        inner = operators.nodes[self.start :]
        del operators.nodes[self.start :]
        if detaching.reaches_outside(operators, inner):
            raise Refusal(f"{self.name} detaches a tensor in place")
        self._check_autocast()
        # A hit checks only the results that it expects, and cannot take back the resizing of an argument.
        if any(map(fills_out, inner)) or (isinstance(result, (tuple, list)) and not result):
            self._pin_arguments()
        made = {value for node in inner for value in node.outputs}
        # A number that was pinned on the way is passed as a constant, so its check has to stay.
        operators.nodes += [node for node in inner if node.op is ir.expect and node.args[0] not in made]
        args, kwargs = self._operand(self.args), {k: self._operand(v) for k, v in self.kwargs.items()}
        results = self._adopt(result, made, {})
        operands = ir.values_in((args, tuple(kwargs.values())))
        written = [value for node in inner for value in node.writes if value.base not in made]
        generators = [*map(self._operand, self.generators)] or {g for node in inner for g in node.draws}
        operators.emit(
            self.function,
            *args,
            result=results,
            writes=tuple(value if value in operands else value.base for value in written),
            draws=tuple(generators),
            tracked=any(node.tracked for node in inner) or self._gives_history(result),
            may_fail=True,
            unsure=True,
        )
        node = operators.nodes[-1]
        node.kwargs = kwargs
        has_sizes = bool(self.sizes) or self._has_varying_array
        if has_sizes or self.state.sizes.is_active:
            self.state.sizes.derive_whole(node, has_sizes)
        if self._has_varying_array:
            self.state.varying_arrays.note_tensors(node)
        for array in self._lenders:
            self.state.arrays.lend(array, node)
        if self.borrows:
            operators.borrowed += [value.base for value in ir.values_in(results)]
        for value, actual in ir.pair_results(results, result):
            if value.spec is None:
                operators.emit(ir.expect, value, actual, may_fail=True)
        return node

    def _gives_history(self, result: Any) -> bool:
        """Under `no_grad`, a weight that is written in place comes back without any."""
        passed = set() if torch.is_grad_enabled() else set(map(id, self.tensors))
        return any(tensor.requires_grad and id(tensor) not in passed for tensor in tensors_in(result))

    def _pin_arguments(self) -> None:
        self._pin_ints()
        if self.state.sizes.is_active:
            self.state.sizes.pin(self._operand(self.tensors))

    def _pin_ints(self) -> None:
        for number in self.sizes:
            self.state.scalars.pin(number)
        self.sizes = []

    def _check_autocast(self) -> None:
        if torch_private.any_autocast() and any(tensor.is_floating_point() for tensor in self.tensors):
            raise Refusal(f"{self.name} would have to be made again under autocast")

    def _adopt(self, result: Any, made: set[Value], owners: dict[Value, Value]) -> Any:
        """Make the call's results independent of the values that were removed with its operators."""
        if isinstance(result, (tuple, list)):
            return tuple(self._adopt(item, made, owners) for item in result)
        if type(result) in (bool, int, float) and not self.state.scalars.follows(result):
            return Value()
        if not is_tensor(result):
            if result is not None:
                raise Refusal(f"{self.name} returns a {type(result).__name__} that depends on tensor values")
            return None
        old = self.operators.lookup(result)
        if old is None:
            value = self.operators.results(result, self.tensors)
            value.offset = 0 if value.base is value else None
            return value
        if old not in made:
            return None
        value = Value(old.spec)
        owner = owners.setdefault(old.base, value) if old.base in made else old.base
        if owner is not value:
            value.view_of(owner, None)
        self.operators.bind(result, value)
        return value

    def _operand(self, obj: Any) -> Any:
        if is_tensor(obj):
            return self.operators.value(obj)
        if (value := self.state.scalars.value(obj)) is not None:
            return value
        arrays = self.state.arrays
        if arrays.is_adopted_view(obj) or (obj in self.state.varying_arrays and arrays.are_followed):
            return arrays.value(obj)
        parts = (obj.start, obj.stop, obj.step) if type(obj) is slice else obj
        if type(obj) in (slice, torch.Size):
            if constants.is_constant(obj) and not any(map(self.state.scalars.follows, parts)):
                return obj
            args = self._operand(tuple(parts))
            return self.operators.emit(type(obj), *(args if type(obj) is slice else [args]), result=Value())
        if isinstance(obj, SEQUENCES):
            return (tuple if isinstance(obj, tuple) else list)(map(self._operand, obj))
        if constants.is_constant(obj):
            return self.state.scalars.original(obj)
        if (record := self.state.find(obj)) is None:
            raise Refusal(f"it passes a {type(obj).__name__} to {self.name}")
        return self.state.source(record.path)


def _yields_in_python(cls: type) -> bool:
    return any(type(getattr(cls, name, None)) is types.FunctionType for name in ("__getitem__", "__iter__"))
