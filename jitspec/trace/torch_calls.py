"""Calls into torch, and what has to be done where the dispatcher does not see the whole story.

Usually the operators that a call dispatches stand for it. Where torch's C++ read tensor values or
Python objects on the way, they are replaced by one node that makes the same call again.
"""

from __future__ import annotations

import collections
import operator
import types
from typing import Any

import numpy as np
import torch

from .. import _torch, guards, ir
from ..ir import Node, Value
from ..spec import is_tensor
from ..undo.draws import has_tape
from . import composites, detaching, sites
from .dispatch import tensors_in
from .refusal import Refusal
from .state import State
from .verdict import After

aten = torch.ops.aten

# These answer from a tensor's spec.
_METADATA = set(
    """size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex element_size
    is_signed get_device is_conj is_neg type result_type promote_types can_cast is_same_size __len__
    dense_dim sparse_dim broadcast_shapes has_names _has_compatible_shallow_copy_type""".split()
)
# These act on a tensor, or let its memory escape, without dispatching.
_UNSEEN = set(
    """apply_ map_ map2_ share_memory_ as_subclass _make_subclass _make_wrapper_subclass frombuffer
    from_file from_dlpack register_hook retain_grad record_stream rename_ _view_func pin_memory""".split()
)
# These read their arguments' data directly.
_READS_DATA = set(
    """tensor as_tensor asarray from_numpy new_tensor new tensor_split ctc_loss _pad_packed_sequence
    one_hot""".split()
)
_READS_ONLY_METADATA = {"to", "view_as", "reshape_as", "expand_as", "type_as", "resize_as_"}
_SEQUENCES = (tuple, list, collections.deque)
_CONVERSIONS: dict[str, Any] = {"item": None, "__float__": float, "__int__": int, "__bool__": bool}
# Operators whose only dependence on a float argument is arithmetic.
_ARITHMETIC = set("add sub rsub mul div lt le gt ge eq ne full full_like fill".split())


def is_transparent(name: str) -> bool:
    """Whether the dispatcher sees all that the torch function of this name does."""
    return name not in {*_UNSEEN, *_READS_DATA, *composites.NAMES, "detach_"}


class TorchCall:
    """One call that `frame` makes, from just before it runs to `finish`."""

    may_warn = True  # from C++, where no instruction shows it

    def __init__(
        self, state: State, frame: Any, function: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.state, self.operators = state, state.operators
        self.function, self.name, self.args, self.kwargs = function, name, args, kwargs
        self.whole = False  # record the call itself
        self.borrows = False  # its result may lie in the memory of an array from outside
        self.followed: list[Any] = []
        self.generators: list[torch.Generator] = []
        if name in _UNSEEN:
            raise Refusal(f"it calls {name}, which torch's dispatcher does not see")
        if name == "stride":
            state.note_strides()
        if name == "requires_grad_":
            state.reads_requires_grad = True
            if args[0].requires_grad != (*args[1:], *kwargs.values(), True)[0]:
                raise Refusal("it changes requires_grad")
        self.tensors: list[torch.Tensor] = []
        self.has_foreign_sequence = False
        self._inspect_arguments()
        composites.check_added_term(name, args, kwargs)
        self.start = len(self.operators.nodes)
        self.as_one = self._composite() if name in composites.AS_ONE else None
        self.is_unseen = self.as_one is not None or composites.runs_unseen(name, self.tensors, kwargs)
        if self.is_unseen:
            self.operators.uninstall()
        self.probe = None
        if self.may_warn and name not in _METADATA:
            self.operators.site = sites.Site.of(frame)
            self.probe = sites.WarningProbe(self.operators.site)

    def _inspect_arguments(self) -> None:
        self._inspect((*self.args, *self.kwargs.values()))

    def _composite(self) -> _torch.Operator | None:
        """The operator that this call amounts to, if its arguments are plain."""
        packet, args = getattr(aten, self.name), self.args
        if not args or self.followed or _torch.any_autocast():
            return None
        if hasattr(packet, "default"):
            return packet.default if len(self.tensors) == 1 else None
        is_packed = len(args) > 1 and is_tensor(args[1]) and not args[1].is_floating_point()
        op = packet.data if is_packed else packet.input
        # A tape of random draws gets to see a layer's dropout only through the recorder.
        if self.kwargs or (has_tape() and _has_dropout(_torch.bind(op, tuple(args), {}))):
            return None
        return op

    def _inspect(self, obj: Any) -> None:
        state = self.state
        if is_tensor(obj):
            state.note_class(type(obj))
            self.tensors.append(obj)
        elif type(obj) in (float, int) and state.scalars.value(obj) is not None:
            self.followed.append(obj)
        elif isinstance(obj, _SEQUENCES):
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
        elif type(obj) is np.ndarray and self.name in _READS_DATA:
            self._inspect_array(obj)
        else:
            state.use(obj)
            self.has_foreign_sequence |= not guards.is_constant(obj) and _yields_in_python(type(obj))

    def _inspect_array(self, array: np.ndarray) -> None:
        shares = self.function is not torch.tensor and self.name != "new_tensor"
        if self.state.find(array) is not None:
            self.whole, self.borrows = True, shares
        elif shares and not self.operators.in_kernel:
            # The trace gets a copy, which is the same as long as nothing else touches the array.
            if not array.flags.c_contiguous:
                raise Refusal(f"it makes a strided array and hands it to {self.name}", "Use torch.tensor.")
            self.state.lent.append(array)

    def finish(self, result: Any) -> None:
        nodes = self.operators.nodes[self.start :]
        if self.is_unseen:
            self.operators.install()
        if self.has_foreign_sequence and _has_literal(nodes):
            # Torch turns the dispatcher off while it collects the items, which may be tensors.
            raise Refusal(f"it hands {self.name} a sequence that is written in Python", "Pass a list.")
        if self.probe is not None and self.probe.finish() and self._warns_again(nodes):
            return self._record_warning(self.probe.site, result)
        if self.as_one is not None:
            return self._finish_composite(self.as_one, result)
        if self.is_unseen:
            self.record_whole(result).unsure = False
            return None
        if self.name == "detach_":
            return detaching.record(self.operators, result)
        if self.name in _CONVERSIONS and nodes and nodes[-1].op is ir.expect:
            return self._finish_conversion(result)
        if self.name in ("tolist", "numpy"):
            del self.operators.nodes[self.start :]
            value = self.operators.emit(self.function, *self._operand(self.args), result=Value())
            self.operators.nodes[-1].kwargs = self.kwargs
            if self.name == "numpy" and self.operators.in_kernel:  # which runs again, so it may compute
                return None
            return self.state.scalars.follow(result, value)
        returned = list(tensors_in(result))
        if returned or self.name == "__setitem__":
            if self._needs_whole(nodes, returned) or (self.followed and not self._pass_float(nodes)):
                self._record_for_any_number(nodes, returned, result)
            return None
        self.state.use(self.followed)
        if not nodes and self.name != "dim" and any(tensor.is_nested for tensor in self.tensors):
            raise Refusal(f"it calls {self.name} on a nested tensor")
        if not nodes and self.name not in _METADATA and result is not NotImplemented and result != ():
            raise Refusal(f"it calls {self.name}, which torch's dispatcher does not see")
        return None

    def _warns_again(self, nodes: list[Node]) -> bool:
        """Torch issues many of its warnings only once in a process. Only another call can tell."""
        named = {} if self.as_one is None else _torch.bind(self.as_one, tuple(self.args), self.kwargs)
        if _has_dropout(named) or any(node.writes or node.draws for node in nodes):
            return True  # as far as is known
        self.operators.uninstall()
        warns = sites.warns(self.function, self.args, self.kwargs)
        self.operators.install()
        return warns

    def _record_warning(self, site: sites.Site, result: Any) -> None:
        """Have each hit make the call from the same line, so that it warns as in eager."""
        if self.as_one is not None or not (
            any(True for _ in tensors_in(result)) or self.name == "__setitem__"
        ):
            raise Refusal(f"{self.name} issues a warning", "Do as the warning says.", passing=True)
        node = self.record_whole(result)
        node.op = sites.CallFrom(site, self.function, self.name)
        self.operators.run_once[node] = f"{self.name} issues a warning"

    def _record_for_any_number(self, nodes: list[Node], returned: list[torch.Tensor], result: Any) -> None:
        """Record the call whole, unless it took a short cut that other numbers would not take.

        `dropout` at a rate of 0 is one: it draws nothing, and returns its argument.
        """
        operators = self.operators
        reads_values = any(node.op is ir.expect for node in nodes)
        if self.whole or not (self.followed or reads_values) or self._is_dropout_turned_off():
            self.record_whole(result)
            return
        made_or_written = {value for node in nodes for value in (*node.outputs, *node.writes)}
        values = [operators.lookup(tensor) for tensor in returned]
        returns_argument = any(value is not None and value not in made_or_written for value in values)
        draws = any(node.draws for node in nodes)
        if returns_argument or (not draws and _torch.may_draw(self.name)):
            self.state.use(self.followed)
            return
        node = self.record_whole(result)
        if "dropout" in self.name and type(node.results) is Value:  # a later rate may be 0
            is_same = operators.emit(operator.is_, node.results, node.inputs[0], result=Value())
            operators.emit(ir.expect, is_same, False, may_fail=True)

    def _is_dropout_turned_off(self) -> bool:
        return "dropout" in self.name and any(arg is False for arg in (*self.args, *self.kwargs.values()))

    def _needs_whole(self, nodes: list[Node], returned: list[torch.Tensor]) -> bool:
        if self.whole or any(node.op is ir.expect for node in nodes):
            return True
        if self._has_unseen_history(nodes, returned):
            return True
        if self.name in _READS_DATA:
            if self.name == "tensor_split":
                return len(self.tensors) > 1
            if self.name not in ("tensor", "as_tensor", "asarray", "from_numpy", "new_tensor", "new"):
                return True
        # Torch copies the tensors in a sequence into one without dispatching.
        if _has_literal(nodes) and self._lists_tensors():
            return True
        if self.name in _READS_DATA or (self.name in ("__getitem__", "__setitem__") and _has_literal(nodes)):
            return False
        if not nodes or self.name in _READS_ONLY_METADATA:
            return False
        # An integer tensor that no operator received was read by the C++ around them.
        seen = {value for node in nodes for value in node.inputs}
        seen.update(map(self.operators.lookup, returned))  # type: ignore[arg-type]
        integers = (t for t in self.tensors if not t.is_floating_point() and not t.is_complex())
        return not self.name.startswith("new_") and any(self.operators.value(t) not in seen for t in integers)

    def _lists_tensors(self) -> bool:
        parts = [*self.args, *self.kwargs.values()]
        if self.name in ("__getitem__", "__setitem__") and type(self.args[1]) is tuple:
            parts[1:2] = self.args[1]  # that tuple only separates the dimensions
        return any(_holds_tensors(part) for part in parts if isinstance(part, _SEQUENCES))

    def _has_unseen_history(self, nodes: list[Node], returned: list[torch.Tensor]) -> bool:
        """Whether a result needs a gradient through something else than these operators.

        A custom operator's own autograd function does that, and so does `requires_grad=True`.
        """
        made = {value for node in nodes for value in node.outputs if value.base is value}
        if not any(tensor.requires_grad and self.operators.lookup(tensor) in made for tensor in returned):
            return False
        return not any(node.tracked for node in nodes) or not all(node.mode.grad for node in nodes)

    def _pass_float(self, nodes: list[Node]) -> bool:
        """Hand a varying float to the one arithmetic operator that received it."""
        nodes = [node for node in nodes if node.op is not aten.detach.default]
        numbers = [arg for arg in (*self.args, *self.kwargs.values()) if type(arg) is float]
        if (
            len(nodes) != 1
            or len(self.followed) != 1
            or len(numbers) != 1
            or numbers[0] is not self.followed[0]
        ):
            return False
        (node,), key = nodes, guards.constant_key(numbers[0])
        if (
            not isinstance(node.op, _torch.Operator)
            or _torch.signature(node.op).name.rstrip("_") not in _ARITHMETIC
        ):
            return False
        places = [i for i, arg in enumerate(node.args) if guards.constant_key(arg) == key]
        if len(places) != 1:
            return False
        value = self.state.scalars.value(numbers[0])
        node.args = (*node.args[: places[0]], value, *node.args[places[0] + 1 :])
        is_alpha = _torch.signature(node.op).parameters[places[0]] == "alpha"
        node.may_fail |= is_alpha or "full" in node.name or "fill" in node.name  # the dtype may not hold it
        return True

    def _finish_conversion(self, result: Any) -> None:
        value = self.operators.nodes.pop().args[0]
        convert = _CONVERSIONS[self.name]
        if convert is not None and not (convert is bool and self.args[0].dtype is torch.bool):
            value = self.operators.emit(convert, value, result=Value(), may_fail=convert is int)
        self.state.scalars.follow(result, value)

    def _finish_composite(self, op: _torch.Operator, result: Any) -> None:
        named = _torch.bind(op, tuple(self.args), self.kwargs)
        draws = _has_dropout(named)
        is_unsure = "batch_sizes" in named or named.get("num_classes", 1) < 0
        self.operators.emit(
            op,
            *self._operand(list(named.values())),
            result=self.operators.results(result, []),
            draws=(_torch.default_generator(self.args[0].device),) if draws else (),
            may_fail=is_unsure or "num_classes" in named,
            unsure=is_unsure,
            tracked=any(tensor.requires_grad for tensor in tensors_in(result)),
        )

    def record_whole(self, result: Any) -> Node:
        """Replace the operators that the call dispatched with the call itself."""
        operators = self.operators
        inner = operators.nodes[self.start :]
        del operators.nodes[self.start :]
        if detaching.reaches_outside(operators, inner):
            raise Refusal(f"{self.name} detaches a tensor in place")
        if _torch.any_autocast() and any(t.is_floating_point() for t in self.tensors):
            raise Refusal(f"{self.name} reads tensor values under autocast")
        made = {value for node in inner for value in node.outputs}
        # A number that was pinned on the way is passed as a constant, so its check has to stay.
        operators.nodes += [node for node in inner if node.op is ir.expect and node.args[0] not in made]
        args, kwargs = self._operand(self.args), {k: self._operand(v) for k, v in self.kwargs.items()}
        results = self._adopt(result, made, {})
        operands = ir.values_in((args, tuple(kwargs.values())))
        written = [value for node in inner for value in node.writes if value.base not in made]
        operators.emit(
            self.function,
            *args,
            result=results,
            writes=tuple(value if value in operands else value.base for value in written),
            draws=tuple(map(self._operand, self.generators))
            or tuple({g for node in inner for g in node.draws}),
            tracked=any(node.tracked for node in inner) or any(t.requires_grad for t in tensors_in(result)),
            may_fail=True,
            unsure=True,
        )
        node = operators.nodes[-1]
        node.kwargs = kwargs
        if self.borrows:
            operators.borrowed += [value.base for value in ir.values_in(results)]
        for value, actual in ir.pair_results(results, result):
            if value.spec is None:
                operators.emit(ir.expect, value, actual, may_fail=True)
        return node

    def _adopt(self, result: Any, made: set[Value], owners: dict[Value, Value]) -> Any:
        """Make the call's results independent of the values that were removed with its operators."""
        if isinstance(result, (tuple, list)):
            return tuple(self._adopt(item, made, owners) for item in result)
        if type(result) in (bool, int, float) and self.state.scalars.value(result) is None:
            return Value()
        if not is_tensor(result):
            if result is not None:
                raise Refusal(f"{self.name} returns a {type(result).__name__} that depends on tensor values")
            return None
        old = self.operators.lookup(result)
        if old is None:
            return self.operators.results(result, [])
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
        if isinstance(obj, _SEQUENCES) and type(obj) is not torch.Size:
            return (tuple if isinstance(obj, tuple) else list)(map(self._operand, obj))
        if guards.is_constant(obj):
            return obj
        if type(obj) is slice:
            return self.operators.emit(slice, *self._operand((obj.start, obj.stop, obj.step)), result=Value())
        if (record := self.state.find(obj)) is None:
            raise Refusal(f"it passes a {type(obj).__name__} to {self.name}")
        return self.state.source(record.path)


def _has_dropout(named: dict[str, Any]) -> bool:
    return bool(named.get("train") and named.get("dropout"))


def _has_literal(nodes: list[Node]) -> bool:
    """Whether torch made a tensor from Python data."""
    return any(node.op is ir.literal for node in nodes)


def _holds_tensors(obj: Any) -> bool:
    return is_tensor(obj) or (isinstance(obj, _SEQUENCES) and any(map(_holds_tensors, obj)))


def _yields_in_python(cls: type) -> bool:
    return any(type(getattr(cls, name, None)) is types.FunctionType for name in ("__getitem__", "__iter__"))


def read_data(state: State, tensor: torch.Tensor) -> After:
    """`tensor.data`, which the dispatcher would take for `detach`."""
    operators, start = state.operators, len(state.operators.nodes)

    def finish(result: torch.Tensor) -> None:
        del operators.nodes[start:]
        source = operators.value(tensor)
        value = Value(source.tensor._replace(type=torch.Tensor, requires_grad=False))
        value.view_of(source, 0)
        value.versioned = False
        operators.bind(result, operators.emit(ir.data_of, source, result=value))

    return finish
