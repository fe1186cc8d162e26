"""The general spec of each value of a recording, and the general operands of each node."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...core import ir, ops, shapes, sizes
from ...core.guards import Place
from ...core.ir import Node, Value
from ...core.paths import Path
from ...core.sizes import Conditions, Variable
from ...core.tensor_spec import LAZY_BITS, TensorSpec
from ...host import torch_func, torch_private
from ..blame import short_place
from ..graph.operators import Operators
from .variation import Variation

aten = torch.ops.aten

# These take no size, so they are right however they came to be called, as by `x.T` or `-x`.
_WITHOUT_SIZES = (
    aten.detach.default,
    aten.t.default,
    aten.permute.default,
    aten.transpose.int,
)
_ALIASES = (ir.data_of, aten.detach.default)


class SizeTable:
    """A value or a node that is not listed is the same at all sizes."""

    def __init__(self, operators: Operators, variation: Variation, place: Callable[[], Place | None]) -> None:
        self.operators, self.variation = operators, variation
        self.conditions = Conditions(place=place)
        self.variables: list[Variable] = []
        self.specs: dict[Value, TensorSpec] = {}
        self.offsets: dict[Value, int] = {}
        self.integers: dict[Value, int] = {}  # the Python ints that define variables
        self.operands: dict[Node, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self.covered: set[Node] = set()  # the nodes that are right at all sizes, or have pinned theirs
        self.is_read_unseen = False  # C code may ask for the sizes of any tensor, so all end up pinned
        self.reruns: dict[Any, list[Any]] = {}  # by a description of a call, its nodes' general operands
        # `spec_of` for a wrapper of `torch.func`. While there is none, the sizes of wrappers get pinned.
        self.wrapper_spec: Callable[[torch.Tensor], TensorSpec | None] | None = None
        self._assumed: set[Variable] = set()

    @property
    def is_active(self) -> bool:
        return bool(self.variables) or self.variation.data

    def new_variable(self, hint: int, low: int | None, origin: str, from_data: bool = False) -> int:
        self.variables.append(Variable(f"n{len(self.variables)}", hint, low, origin, from_data))
        return self.variables[-1].size

    def add_input(self, value: Value, path: Path) -> None:
        if self.variation.arguments or self.variation.earlier:
            with self.conditions:
                if general := self.variation.general_spec(path, value.tensor, self.new_variable):
                    self.specs[value] = general
        for dim, size in enumerate(self.specs[value].shape if value in self.specs else ()):
            if not self.variation.is_varying_size(path, value.tensor, dim):
                self._assumed.update(sizes.variables_in(size))

    def pin_if_assumed(self, size: int) -> bool:
        """Pin a size that is a variable only by `dynamic=True`, and has never been seen to change."""
        variables = sizes.variables_in(size)
        is_assumed = bool(variables) and self._assumed.issuperset(variables)
        if is_assumed:
            self._assumed.difference_update(variables)
            self.pin([variable.size for variable in variables])
        return is_assumed

    def spec(self, value: Value) -> TensorSpec:
        """Its general spec, without the variables that are known to follow from others."""
        general = self.specs.get(value)
        if general is None:
            return value.tensor
        if self.conditions.solved:
            with self.conditions:
                general = self.specs[value] = sizes.map_sizes(general, self.conditions.resolve)
        return general

    def is_general(self, value: Value) -> bool:
        return value in self.specs or value in self.offsets

    def spec_of(self, tensor: torch.Tensor) -> TensorSpec | None:
        """The general spec of a live tensor, if it has one."""
        if not self.variables:
            return None
        if (value := self.operators.lookup(tensor)) is None:
            return self._spec_of_wrapper(tensor) if torch_func.is_wrapped(tensor) else None
        self.catch_up()
        return self.spec(value) if value in self.specs else None

    def _spec_of_wrapper(self, wrapper: torch.Tensor) -> TensorSpec | None:
        general = self.wrapper_spec(wrapper) if self.wrapper_spec else None
        if self.wrapper_spec is None:  # also if the twins have given up just now
            # The wrapper answers with plain ints. No node need show the tensor beneath it, as for `+x`.
            self.catch_up()
            self.pin(self.operators.lookup(torch_func.plain(wrapper)))
        return general

    def pin(self, operand: Any) -> None:
        """Fix the sizes in an operand, and in the specs of its values."""
        layouts = [(self.specs.get(value), self.offsets.get(value)) for value in ir.values_in(operand)]
        with self.conditions:
            for size in sizes.sizes_in((operand, layouts)):
                int(size)

    def pin_all(self) -> None:
        self.pin([variable.size for variable in self.variables])

    # Nodes

    def catch_up(self) -> None:
        """Account for the latest nodes, if no torch call has."""
        nodes = self.operators.nodes
        start = len(nodes)
        while start and nodes[start - 1] not in self.covered:
            start -= 1
        self.cover(nodes[start:])

    def cover(self, nodes: Iterable[Node]) -> None:
        """For nodes whose operands may have been computed from sizes in some unknown way."""
        for node in nodes:
            if node in self.covered:
                continue
            if not any(map(self.is_general, node.inputs)) or _reads_only_item(node):
                self.covered.add(node)
            elif _takes_no_size(node):
                self.derive(node, node.args, node.kwargs)
            else:
                self.pin(node.inputs)
                self.covered.add(node)

    def derive(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Find the general results of a node, given its operands with sizes in the place of ints."""
        self.covered.add(node)
        has_sizes = sizes.is_symbolic((args, kwargs))
        if has_sizes:
            self.operands[node] = args, kwargs
        if not (has_sizes or any(map(self.is_general, node.inputs)) or (node.unsure and self.variation.data)):
            return
        if node.op is ir.integer:
            return
        with self.conditions:
            # An array keeps its tensor's strides, and a call that reads them is checked there.
            reads_strides = ops.of(node.op).reads_strides and node.op is not torch_private.TensorBase.numpy
            if reads_strides and (node.writes or shapes.rule_for(node.op) is None):
                self.pin_all()
            elif node.op in _ALIASES:
                source = self.spec(node.args[0])
                self.set_layout(node.results, shapes.Strided(source.shape, source.strides), node.args[0])
            elif not self._apply_rule(node, args, kwargs):
                self._leave_to_torch(node, (args, kwargs))
            if len([value for value in node.inputs if node.writes and value.base is node.writes[0].base]) > 1:
                node.may_fail = True  # at other sizes, what it reads may overlap what it writes

    def derive_whole(self, node: Node, has_sizes: bool) -> None:
        """For a call that each hit makes again. It gets its sizes as values."""
        self.covered.add(node)
        if has_sizes or self.variation.data or any(map(self.is_general, node.inputs)):
            with self.conditions:
                self._leave_to_torch(node, ())

    def _apply_rule(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        traits = {value.spec.trait for value in node.inputs if value.spec}
        if not torch_private.is_aten(node.op) or not traits <= {"", *LAZY_BITS}:
            return False
        results, from_data = list(flat_results(node)), []

        def new_variable(hint: int) -> int:
            from_data.append(hint)
            return self._size_from_data(hint, node)

        # A Python value that varies is a float, which has no say in a shape.
        given, named = ir.substitute((args, kwargs), lambda value: self.spec(value) if value.spec else 1.0)
        count, recorded = len(self.variables), [None if v is None else v.spec for v in results]
        try:
            layouts = shapes.infer(node.op, given, named, recorded, new_variable)
        except shapes.NoRule:
            del self.variables[count:]
            return False
        for value, layout in zip(results, layouts, strict=True):
            if value is not None and layout is not None and value not in node.inputs:
                self.set_layout(value, layout, node.inputs[0] if node.inputs else None)
        node.unsure = bool(from_data)
        node.may_fail |= node.unsure
        return True

    def set_layout(self, value: Value, layout: shapes.Strided, source: Value | None) -> None:
        if sizes.is_symbolic((layout.shape, layout.strides)):
            self.specs[value] = value.tensor._replace(
                shape=tuple(layout.shape), strides=tuple(layout.strides)
            )
        if value.base is value or value.offset is None:
            return
        assert source is not None and source.offset is not None
        start = value.in_own_elements(self.offsets.get(source, source.offset), source)
        offset = layout.shift + (0 if layout.from_storage else start or 0)
        if start is None or sizes.hint(offset) != value.offset or source.base is not value.base:
            self.pin_all()  # such as an empty view, which lies wherever torch likes
        elif sizes.is_symbolic(offset):
            self.offsets[value] = offset

    def _leave_to_torch(self, node: Node, operands: Any) -> None:
        """Torch runs the node on each hit, and its results define variables."""
        tensors = [value for value in node.outputs if value.spec is not None]
        is_placed = any(value.base is not value and value.offset is not None for value in tensors)
        if is_placed or fills_out(node) or any(value.tensor.trait for value in tensors):
            return self.pin((node.inputs, operands))
        node.may_fail = True
        node.unsure |= bool(tensors or node.writes)
        for value in tensors:
            shape = [self._size_from_data(size, node) for size in value.tensor.shape]
            try:
                layout = shapes.dense_like(shape, value.tensor)
            except shapes.NoRule:
                strides = [self._size_from_data(stride, node) for stride in value.tensor.strides]
                layout = shapes.Strided(shape, _without_free(shape, strides, value.tensor.strides))
            self.set_layout(value, layout, None)

    def _size_from_data(self, hint: int, node: Node) -> int:
        origin = _data_origin("a size", node)
        return hint if hint < 2 else self.new_variable(hint, 2, origin, from_data=True)

    def put_operands(self, node: Node, target: Node) -> None:
        """Give `target`, which is the node or a copy of it, the sizes among the node's operands."""
        args, kwargs = sizes.map_sizes(self.operands.get(node, ((), {})), self.conditions.resolve)
        # Other operands stay, since the node may have been given a varying float since.
        general = {position: arg for position, arg in enumerate(args) if sizes.is_symbolic(arg)}
        target.args = tuple(general.get(position, arg) for position, arg in enumerate(target.args))
        target.kwargs = target.kwargs | {key: arg for key, arg in kwargs.items() if sizes.is_symbolic(arg)}

    def define_integer(self, value: Value, number: int) -> int:
        """A variable for the Python int that the latest node returned."""
        node = self.operators.nodes[-1]
        assert node.results is value
        node.may_fail = node.unsure = True
        origin = _data_origin("an int", node)
        self.integers[value] = self.new_variable(number, None, origin, from_data=True)
        return self.integers[value]

    def as_int(self, size: int) -> Value:
        """The value of a new node that gives a size as a Python int."""
        self.catch_up()
        value = self.operators.emit(ir.integer, sizes.hint(size), result=Value())
        self.derive(self.operators.nodes[-1], (size,), {})
        return value


def _without_free(shape: list[int], strides: list[int], recorded: tuple[int, ...]) -> list[int]:
    """A stride that addresses nothing may have any value, so it must not define a variable."""
    return [found if sizes.same(n, 1) else s for n, s, found in zip(shape, strides, recorded, strict=True)]


def fills_out(node: Node) -> bool:
    """Whether it writes to an `out=` argument, which torch would resize if the result had another shape."""
    return any(value in node.writes for value in ir.values_in(tuple(node.kwargs.values())))


def _reads_only_item(node: Node) -> bool:
    """As for `x[-1].item()`, where only the place of the item depends on sizes."""
    return node.op is aten._local_scalar_dense.default and math.prod(node.args[0].tensor.shape) == 1


def _takes_no_size(node: Node) -> bool:
    if node.op in _ALIASES or node.op in _WITHOUT_SIZES:
        return True
    if not torch_private.is_aten(node.op):  # Python code or a whole call, which gets sizes as values
        return node.unsure or not any(value.spec for value in node.outputs)
    return "pointwise" in torch_private.signature(node.op).tags or _takes_complex_part(node)


def _takes_complex_part(node: Node) -> bool:
    """`z.real` and `z.imag` select from a view of the pairs."""
    if node.op is not aten.select.int:
        return node.op is aten.view_as_real.default
    pairs, dim, _ = node.args
    is_last = dim in (-1, len(pairs.tensor.shape) - 1)
    return is_last and pairs.base.tensor.dtype.is_complex and not pairs.tensor.dtype.is_complex


def flat_results(node: Node) -> Iterator[Value | None]:
    """What the operator returned. In place, that is its first operand."""
    pending = [node.args[0] if node.results is None and node.writes and node.args else node.results]
    while pending:
        item = pending.pop()
        if type(item) in (tuple, list):
            pending += reversed(item)
        else:
            yield item


def _data_origin(what: str, node: Node) -> str:
    source = "item()" if node.op is aten._local_scalar_dense.default else node.name
    return f"{what} from {source}" + (f" ({short_place(node.place)})" if node.place else "")
