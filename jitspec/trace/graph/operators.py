"""Records the operators that reach torch's dispatcher as graph nodes."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...core import constants, ir, ops
from ...core.guards import Place
from ...core.ir import Mode, Node, Value
from ...core.tensor_spec import LAZY_BITS, TensorSpec
from ...host import torch_func, torch_leaves, torch_private
from ...runtime import undo
from ...runtime.undo import draws
from .. import sites
from ..refusal import Refusal
from . import padding
from .dispatch import Interceptor, is_dense, tensors_in
from .tangents import Tangents

__unwatched__ = True  # the precision policy looks values up and adds nodes during the call

aten = torch.ops.aten
MAX_NODES = 200_000  # bounds the time and memory that recording an unrolled loop can take
_PARTS_AND_WHOLES = {torch.float32, torch.complex64}, {torch.float64, torch.complex128}


def _risks(op: torch_private.Operator, specs: list[TensorSpec]) -> ops.risks.Risks:
    known = torch_private.signature(op)
    if not known.is_aten or any(spec.trait not in ("", *LAZY_BITS) for spec in specs):
        return ops.risks.ALL
    return ops.of(op).risks(known, specs)


def _written_tensors(
    op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    if ops.of(op).writes_statistics:
        named = torch_private.bind(op, args, kwargs)
        if named.get("training", True):
            return list(tensors_in([named["running_mean"], named["running_var"]]))
    if not torch_private.signature(op).written:
        return []
    return list(tensors_in(torch_private.written_arguments(op, args, kwargs)))


def _has_absolute_offset(op: torch_private.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        op is aten.as_strided.default and torch_private.bind(op, args, kwargs)["storage_offset"] is not None
    )


def _only_sets_format(node: Node) -> bool:
    """Whether it changes only strides that address nothing, as pooling does to keep channels last."""
    if node.op is not aten.as_strided_.default or len(node.args) > 3 or node.kwargs:
        return False
    old, new = node.writes[0].tensor, node.results.tensor
    strides = zip(old.shape, old.strides, new.strides, strict=False)
    return old.shape == new.shape and all(size == 1 or a == b for size, a, b in strides)


def _shift(view: torch.Tensor, source: torch.Tensor) -> int | None:
    """How many of its elements a view starts after its source, if that is the same on every call."""
    if view.dtype == source.dtype:
        return int(view.storage_offset() - source.storage_offset())
    return 0 if {view.dtype, source.dtype} in _PARTS_AND_WHOLES else None


def out_of_place(op: torch_private.Operator) -> torch_private.Operator:
    if op is aten.transpose_.default:  # the one whose overload is named differently
        return aten.transpose.int
    packet = getattr(aten, torch_private.name_of(op).removesuffix("_"))
    return getattr(packet, torch_private.overload_name(op))


def _writes_statistics(node: Node) -> bool:
    return torch_private.is_aten(node.op) and ops.of(node.op).writes_statistics


class Operators(Interceptor):
    """The graph so far, and the value that stands for each live tensor."""

    def __init__(self, place: Callable[[], Place | None], refuse: Callable[[BaseException], None]) -> None:
        super().__init__(refuse)
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.used: set[Value] = set()  # those that `value` has given out, as for every operand
        self.required_grad: dict[Value, bool] = {}  # by input, when the call first met it
        self.came_with_history: dict[Value, Any] = {}  # by input, its `grad_fn` then, if it had one
        self.plain_leaves: set[Value] = set()  # the inputs that are guarded as leaves, and as no views
        # By tracked node and by write, the number of the newest autograd node: usually the former's own.
        self.orders: dict[Node, int] = {}
        self.on_operator: Callable[[Node, list[torch.Tensor]], None] | None = None  # during a backward pass
        self.clean_ups: list[Callable[[], object]] = []  # for the end of the recording, however it ends
        # What the call relies on beyond its inputs' specs: `(input, predicate)`, and the recorded answer.
        self.facts: dict[tuple[Value, Callable[[torch.Tensor], Any]], Any] = {}
        self.detaches: dict[Node, bool] = {}  # the nodes for `detach_`: whether autograd may have saved it
        self.verbatim = False  # for another reason than nested tensors, whose nodes may yet be dropped
        self.will_compile = False  # the entry is meant for the native back end
        self.dense_twins = padding.DenseTwins()
        self.tangents: Tangents | None = None
        self.changed_filters = False  # the call has changed the warning filters
        self.borrowed: list[Value] = []  # tensors that live in the memory of a NumPy array
        self.site: sites.Site | None = None  # the line that last called torch
        # What concerns custom operators and `autograd.Function`s.
        self.custom_depth = 0  # how many of them are running
        self.in_kernel = False
        self.array_branches = 0  # how often the code has branched on a NumPy value
        self.hides_inputs = False  # a node may use inputs that are not among its operands
        self.run_once: dict[Node, str] = {}  # nodes with an effect that cannot be undone, and what it is
        self.copied_lists: list[tuple[list[Any], list[Any]]] = []  # each with its items at the time
        self._place = place
        self._is_input: set[Value] = set()
        # Weak, so that recording frees intermediates as early as eager does.
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}

    def add_input(self, tensor: torch.Tensor, name: str) -> Value:
        spec = TensorSpec.of(tensor)
        if not spec.is_plain:
            kind = f"a {spec.trait} tensor" if spec.trait else f"a {spec.type.__name__}"
            raise Refusal(f"{name} is {kind}", "Pass plain, strided tensors.")
        value = Value(spec, name)
        self.bind(tensor, value)
        self.inputs.append(value)
        self._is_input.add(value)
        self.required_grad[value] = tensor.requires_grad
        if tensor.requires_grad and (history := torch_leaves.history_of(tensor)) is not None:
            self.came_with_history[value] = history
        return value

    def bind(self, tensor: torch.Tensor, value: Value) -> None:
        self._values[id(tensor)] = weakref.ref(tensor), value

    def lookup(self, tensor: torch.Tensor) -> Value | None:
        reference, value = self._values.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

    def tensors(self) -> dict[Value, torch.Tensor]:
        """The tensors that are still alive, by their values."""
        return {value: t for reference, value in self._values.values() if (t := reference()) is not None}

    def value(self, tensor: torch.Tensor) -> Value:
        value = self.lookup(tensor)
        if value is None and torch_func.is_wrapped(tensor):
            raise Refusal(
                "a tensor from inside a torch.func transform gets out of it, or is used unseen",
                "Return that tensor from the transformed function, with has_aux=True if need be.",
            )
        if value is None:
            raise Refusal("it uses a tensor that came from C code")
        self.used.add(value)
        return value

    def emit(self, op: Any, *args: Any, result: Any = None, **facts: Any) -> Any:
        self.append(self.new_node(op, *args, result=result, **facts))
        return result

    def new_node(self, op: Any, *args: Any, result: Any = None, **facts: Any) -> Node:
        """One for the running instruction, which is not in the graph yet."""
        return Node(op, args, {}, result, Mode.current(), self._place(), **facts)

    def append(self, node: Node) -> None:
        if len(self.nodes) > MAX_NODES:
            raise Refusal(f"it runs more than {MAX_NODES:,} operators", "Write long loops with jitspec.scan.")
        self.nodes.append(node)

    def _operand(self, obj: Any) -> Any:
        if type(obj) in constants.ATOMS:
            return obj
        if isinstance(obj, torch.Tensor):
            return self.value(obj)
        if type(obj) in (list, tuple):
            return type(obj)(map(self._operand, obj))
        if isinstance(obj, torch.Generator):
            return obj  # the whole call is recorded instead, with the generator as an input
        if not constants.is_constant(obj):
            raise Refusal(f"it passes a {type(obj).__name__} to an operator")
        return obj

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.site is None or "nondeterministic_seeded" in torch_private.signature(op).tags:
            return super()._run(op, args, kwargs)
        return sites.call_from(self.site, torch_private.below_mode(op), args, kwargs)

    def run_instead(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Run and record an operator that the call did not ask for."""
        return self._intercept(op, args, kwargs)

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self.tangents is not None:
            return self.tangents.record(self, op, args, kwargs, result)
        if op in padding.OPERATORS and self.dense_twins.record(self, op, args, kwargs, result):
            return
        if self.dense_twins and any(t.is_nested for t in tensors_in((args, tuple(kwargs.values())))):
            self.dense_twins.forget()
        self.record_as_is(op, args, kwargs, result)

    def record_as_is(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if op is aten.lift_fresh.default:
            if self.lookup(result) is None:
                self.emit(ir.literal, result.clone(), result=self.results(result, []))
            return
        if op is aten._conj.default and type(args[0]) is complex:  # the tensor that wraps it is hidden
            number = result.conj()
            self.emit(ir.literal, number.clone(), result=self.results(number, []))
            args = (number,)
        if op is aten.detach_.default:  # it gets here only where autograd is off, and then does nothing
            return
        known = torch_private.signature(op)
        tensors = list(tensors_in((args, tuple(kwargs.values()))))
        node = Node(op, self._operand(args), {k: self._operand(v) for k, v in kwargs.items()})
        node.mode, node.place = Mode.current(), self._place()
        node.may_fail, node.unsure = _risks(op, [value.tensor for value in node.inputs])
        if "nondeterministic_seeded" in known.tags and draws.has_randomness(op, args, kwargs):
            node.draws = (torch_private.default_generator(next(tensors_in(result)).device),)
        written = _written_tensors(op, args, kwargs)
        node.writes = tuple(map(self.value, written))
        self.append(node)
        if "inplace_view" in known.tags or any(self.is_reshaped(t) for t in written):
            self._record_reshape(node, written)
        else:
            node.results = self.results(result, tensors)
        is_differentiable = op is not aten.detach.default and ops.of(op).differentiable
        if node.mode.grad and is_differentiable and any(t.requires_grad for t in tensors):
            kinds = [value.spec.dtype for value in (*node.outputs, *node.writes) if value.spec]
            node.tracked = any(dtype.is_floating_point or dtype.is_complex for dtype in kinds)
        if node.tracked or written:
            self.orders[node] = torch_private.next_node_order() - 1
        if self.on_operator is not None:
            self.on_operator(node, tensors)
        if _has_absolute_offset(op, args, kwargs) and node.results.base in self._is_input:
            node.results.offset = None  # an input may lie anywhere in its storage
        if padding.makes_nested([node]):
            if len(node.outputs) > 1:
                raise Refusal(f"{op} returns several results, some of them nested tensors")
            node.unsure = False  # it has no shape to check, and reading its sizes is refused
        for value, actual in ir.pair_results(node.results, result):
            if node.unsure and value.base is not value:
                value.offset = None
            if value.spec is None:
                self.emit(ir.expect, value, actual, may_fail=True)

    def is_final_write(self, node: Node) -> bool:
        """Whether it writes a borrowed array, or gives an input history."""
        bases = [value.base for value in node.writes]
        gives_history = node.tracked and not _writes_statistics(node)  # which never get any
        return any(base in self.borrowed or (gives_history and base in self._is_input) for base in bases)

    def is_costly_to_undo(self, node: Node) -> bool:
        return undo.writes.is_costly_to_undo(node, self._is_input)

    def check_writes(self, graph: ir.Graph) -> None:
        """Refuse writes that an entry could not take back when it is abandoned half way."""
        for node in graph.uncertain_part():
            if self.is_final_write(node):
                raise Refusal(
                    "it changes an input in a way that cannot be undone, before a step that can fail",
                    "Do the in-place write last.",
                )
            if self.is_costly_to_undo(node):
                raise Refusal(
                    f"{node.name} writes into a large tensor, which each hit would first have to copy",
                    "Pass it only the part that it writes.",
                )
        written = {value.base for node in graph.nodes for value in node.writes}
        graph.verbatim |= bool(self.borrowed and written & {*self.borrowed, *self._is_input})
        graph.verbatim |= self.hides_inputs and bool(written & self._is_input)

    def check_run_once(self, graph: ir.Graph) -> None:
        """Refuse a graph that could be abandoned after an effect which the next attempt would repeat."""
        for node in graph.uncertain_part()[:-1]:
            if node in self.run_once:
                raise Refusal(f"{self.run_once[node]}, before a step that can fail", "Do that last.")

    def note_overlaps(self, graph: ir.Graph) -> None:
        """Torch raises for most writes that overlap another operand, and specs do not show overlaps."""
        tensors = self.tensors()
        apart: dict[tuple[Value, Value], None] = {}
        for node in graph.nodes:
            targets = [value.base for value in node.writes if value.base in self._is_input]
            sources = [value.base for value in node.inputs if value.base in self._is_input] if targets else []
            for target, source in itertools.product(targets, sources):
                if target is source or node.may_fail:
                    continue
                if ir.overlap(tensors[target], tensors[source]):
                    node.may_fail = True
                else:
                    apart[target, source] = None
        graph.apart = tuple(apart)

    def is_reshaped(self, tensor: torch.Tensor) -> bool:
        now, then = TensorSpec.of(tensor), self.value(tensor).tensor
        return (now.shape, now.strides) != (then.shape, then.strides)

    def _record_reshape(self, node: Node, written: list[torch.Tensor]) -> None:
        if any(value in self._is_input for value in node.writes):
            raise Refusal(f"{node.op} changes the shape or storage of an input")
        fresh = [Value(TensorSpec.of(tensor)._replace(requires_grad=False)) for tensor in written]
        for tensor, old, new in zip(written, node.writes, fresh, strict=True):
            new.view_of(old, 0)
            self.bind(tensor, new)
        node.results = fresh[0] if len(fresh) == 1 else tuple(fresh)
        if ops.of(node.op).in_place_is_view or _only_sets_format(node):
            node.op = out_of_place(node.op)
            node.writes, node.may_fail = (), False
        else:
            self.verbatim = True
            if torch_private.name_of(node.op) == "set_":
                raise Refusal("it calls Tensor.set_")

    def results(self, result: Any, operands: list[torch.Tensor]) -> Any:
        """Values for what an operator returned. A tensor that shares an operand's storage is its view."""
        if isinstance(result, (tuple, list)):
            return tuple(self.results(item, operands) for item in result)
        if not isinstance(result, torch.Tensor):
            return None if result is None else Value()
        if self.lookup(result) is not None:
            return None
        spec = TensorSpec.of(result)
        if spec.trait == "wrapper" and self.tangents is not None and torch_func.is_zero_tensor(result):
            spec = spec._replace(trait="")
        if spec.type is not torch.Tensor or spec.trait == "wrapper":
            raise Refusal(f"an operator returns a {spec.trait or spec.type.__name__} tensor")
        value = Value(spec._replace(requires_grad=False) if spec.requires_grad else spec)
        self.bind(result, value)
        if spec.strides or spec.trait in ("", *LAZY_BITS):
            storage = torch_private.storage_id(result)
            for operand in operands:
                if is_dense(operand) and torch_private.storage_id(operand) == storage:
                    value.view_of(self.value(operand), _shift(result, operand))
                    break
        is_lazy_view = spec.trait in LAZY_BITS and value.base is not value and value.offset is not None
        self.verbatim |= spec.trait not in ("", "nested") and not is_lazy_view
        return value
