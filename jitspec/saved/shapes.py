"""Derives the shape of each result again on meta tensors, which have no data, and compares it with the file.

Where a shape depends on data, the node is marked `unsure`, and the loaded program checks it as it runs.
Native code relies on neither: it is compiled from a new recording of the loaded program.
Variables have their example values here, and `all_sizes` covers the others.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from ..core import evaluator, ir, ops, sizes
from ..core.evaluator import Known
from ..core.ir import Graph, Node, Scan, Value
from ..core.tensor_spec import TensorSpec, extent, significant_strides
from ..host import torch_private
from . import allowed, preconditions, python_calls
from .errors import at, require

MAX_EXPONENT = 1024  # bounds the integers that a damaged file can ask for. No float reaches 2**1024.
_GROWING = (operator.pow, operator.ipow, operator.lshift, operator.ilshift)
_OPAQUE = object()  # a Python object, or a result that meta tensors cannot give


def _empty(spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(*sizes.hints((spec.shape, spec.strides)), dtype=spec.dtype, device="meta")


def _has_layout(tensor: torch.Tensor, expected: TensorSpec) -> bool:
    """A dimension of one element may have any stride, and so may an empty tensor."""
    if tuple(tensor.shape) != expected.shape or tensor.dtype != expected.dtype:
        return False
    strides = significant_strides(expected.shape, tensor.stride())
    return 0 in expected.shape or strides == significant_strides(expected.shape, expected.strides)


def derive(graph: Graph, default_dtype: torch.dtype) -> None:
    """Raises `ProgramError` if a result is not as stated. `default_dtype` is that of the recording."""
    known = {value: _as_stated(value) for value in graph.inputs}
    objects = {value for value in graph.inputs if known[value] is _OPAQUE}
    _MetaRunner(default_dtype, objects).run(graph.nodes, known)


def _as_stated(value: Value) -> Any:
    if value.spec is not None:
        return _empty(value.spec)
    return 1.0 if value.is_float else _OPAQUE if value.integer is None else 1


class _MetaRunner:
    """Gives the evaluator a node's results: a meta tensor for a tensor, and 1 of its type for a number."""

    def __init__(self, default_dtype: torch.dtype, objects: set[Value]) -> None:
        self._default_dtype = default_dtype
        self._objects = objects  # inputs that are neither tensors nor floats, which no aten operator takes

    def run(self, nodes: list[Node], known: Known) -> None:
        positions = {node: position for position, node in enumerate(nodes)}

        def run_node(node: Node, known: Known) -> Any:
            with at(f"nodes[{positions[node]}]: {node.name}"):
                return self._scan(node, known) if type(node.op) is Scan else self._call(node, known)

        evaluator.run_nodes(nodes, known, run_node)

    def _call(self, node: Node, known: Known) -> Any:
        args, kwargs = ir.substitute(sizes.hints((node.args, node.kwargs)), known.__getitem__)
        if isinstance(node.op, torch_private.Operator):
            results = self._operator(node, args, kwargs)
            if any(type(known[value]) is int for value in node.inputs):  # which may have a say in a shape
                node.unsure = any(value.spec for value in node.outputs)
        else:
            results = self._function(node, args)
        if results is _OPAQUE:
            node.unsure = any(value.spec for value in node.outputs)
            return ir.substitute(node.results, _as_stated)
        storages = {torch_private.storage_id(known[value]) for value in node.inputs if value.spec}
        return self._checked(node, results, storages)

    def _scan(self, node: Node, known: Known) -> Any:
        scan, body = node.op, node.op.body
        length, *args = ir.substitute(sizes.hints(node.args), known.__getitem__)
        fits = length > 0 and scan.first_captured <= len(args) == len(body.inputs)
        require(fits, "its body takes other arguments")
        inner = dict(zip(body.inputs, args, strict=True))
        for position, value in enumerate(body.inputs[: scan.first_captured]):
            given = inner[value]
            require(value.spec and isinstance(given, torch.Tensor), "its carry and sequences must be tensors")
            if position >= scan.carried:
                require(len(given) == length, f"a sequence does not have {length} rows")
                given = given[0]
            inner[value] = self._compare(value.tensor, given)
        self.run(body.nodes, inner)
        gives_tensors = len(body.outputs) >= scan.carried and all(value.spec for value in body.outputs)
        require(gives_tensors, "its body must give tensors")
        outputs = [inner[value] for value in body.outputs]
        carry, rows = outputs[: scan.carried], outputs[scan.carried :]
        for value, output in zip(body.inputs, carry, strict=False):
            self._compare(value.tensor, output)
        return self._checked(node, [*carry, *(row.expand(length, *row.shape) for row in rows)])

    def _checked(self, node: Node, results: Any, storages: Container[int] = ()) -> Any:
        """`storages` are those of the node's operands, which a result may alias."""
        checked = {}
        for value, result in ir.pair_results(node.results, results):
            is_tensor = isinstance(result, torch.Tensor)
            require(is_tensor == bool(value.spec), "a result is of another kind than stated")
            checked[value] = self._compare(value.tensor, result, storages) if is_tensor else result
        return ir.substitute(node.results, checked.__getitem__)

    def _compare(
        self, stated: TensorSpec, result: torch.Tensor, storages: Container[int] = ()
    ) -> torch.Tensor:
        stated = sizes.hints(stated)
        derived = stated._replace(shape=tuple(result.shape), strides=result.stride(), dtype=result.dtype)
        complaint = f"a result is {derived}, and is stated as {stated}"
        if torch_private.storage_id(result) in storages:
            require(_has_layout(result, stated), complaint)
            elements = extent(derived.shape, derived.strides)
            end = (result.storage_offset() + elements) * result.itemsize
            require(
                not elements or end <= result.untyped_storage().nbytes(), "a view lies outside its storage"
            )
            return result
        # Meta kernels need not choose the strides that the CPU's do, and follow the current default dtype.
        follows_default = {derived.dtype, stated.dtype} == {torch.get_default_dtype(), self._default_dtype}
        require(
            derived.shape == stated.shape and (derived.dtype == stated.dtype or follows_default), complaint
        )
        return _empty(stated)

    def _operator(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = torch_private.signature(node.op)
        require(len(args) <= len(schema.parameters), "it has too many arguments")
        require(
            self._objects.isdisjoint(node.inputs), "it takes an input that is neither a tensor nor a float"
        )
        named = torch_private.bind(node.op, args, kwargs)
        if ops.named(schema.name).load_check:
            specs = {key: _specs(arg) for key, arg in named.items()}
            if (results := preconditions.check(schema.name, specs, node)) is not None:
                return tuple(map(_empty, results))
        if schema.name == "_local_scalar_dense":
            require(args[0].numel() == 1, "it needs a tensor with one element")
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        if ops.of(node.op).compares:
            return True
        if _depends_on_data(schema, named):
            return _OPAQUE
        if "device" in schema.parameters[len(args) :]:
            kwargs = {**kwargs, "device": "meta"}
        require(not any(type(arg) is torch.device for arg in args), "a device must be passed by keyword")
        try:
            with warnings.catch_warnings(action="ignore"):
                return node.op(*args, **kwargs)
        except NotImplementedError:  # torch has no meta kernel for it
            return _OPAQUE

    def _function(self, node: Node, args: tuple[Any, ...]) -> Any:
        op = node.op
        if op is ir.literal or op is ir.constant:
            return _empty(TensorSpec.of(args[0]))
        if op is round and len(args) == 2 and not node.kwargs:
            is_small = type(node.args[1]) is int and abs(node.args[1]) <= MAX_EXPONENT
            require(is_small, f"it rounds to more than {MAX_EXPONENT} digits")
        elif (count := allowed.ARITY.get(op)) is not None:
            require(len(args) == count and not node.kwargs, f"it takes {count} operands")
        if op is ir.data_of:
            return op(*args)
        if op is ir.integer:
            require(type(node.args[0]) in (int, sizes.Size), "it needs a size")
            return 1
        if op is ir.expect:
            require(len(node.inputs) == 1 and not node.inputs[0].spec, "it needs one number")
            return None
        python_calls.check(node)
        if op not in allowed.ARITHMETIC.values() or (op is operator.mod and type(args[0]) is str):
            return _OPAQUE  # NumPy, text, or a torch function that reads tensor values outside the dispatcher
        is_number = [isinstance(arg, (Value, int, float, complex, np.generic)) for arg in node.args]
        require(node.inputs and all(is_number), "it needs numbers")
        if any(arg is _OPAQUE or isinstance(arg, (torch.Tensor, np.generic)) for arg in args):
            return _OPAQUE
        is_growing = op in _GROWING and all(type(arg) is int for arg in args)
        require(not is_growing or args[-1] <= MAX_EXPONENT, f"an exponent is above {MAX_EXPONENT}")
        try:
            return type(op(*args))(1)  # only its type is known
        except (ArithmeticError, ValueError):
            return _OPAQUE


def _specs(operand: Any) -> Any:
    if type(operand) in (tuple, list):
        return list(map(_specs, operand))
    return TensorSpec.of(operand) if isinstance(operand, torch.Tensor) else operand


def _depends_on_data(schema: torch_private.Signature, named: dict[str, Any]) -> bool:
    if schema.name == "index":
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in named["indices"])
    is_ragged = "batch_sizes" in named or ops.named(schema.name).is_ragged
    return is_ragged or "dynamic_output_shape" in schema.tags or any(a is _OPAQUE for a in named.values())
