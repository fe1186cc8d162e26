"""Derives the shape of each result again on meta tensors, which have no data, and compares it with the file.

Where a shape depends on data, the node is marked `unsure`, and the loaded program checks it as it runs.
Native code relies on neither: it is compiled from a new recording of the loaded program.
"""

from __future__ import annotations

import operator
import warnings
from typing import Any

import torch

from ..core import ir, ops
from ..core.ir import Graph, Node, Value
from ..core.tensor_spec import TensorSpec, extent, significant_strides
from ..host import torch_private
from . import allowed, preconditions
from .errors import need

MAX_EXPONENT = 1024
_GROWING = (operator.pow, operator.ipow, operator.lshift, operator.ilshift)
_UNKNOWN = object()  # a Python value that is not a number


def _empty(spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")


def _has_layout(tensor: torch.Tensor, expected: TensorSpec) -> bool:
    """A dimension of one element may have any stride, and so may an empty tensor."""
    if tuple(tensor.shape) != expected.shape or tensor.dtype != expected.dtype:
        return False
    strides = significant_strides(expected.shape, tensor.stride())
    return 0 in expected.shape or strides == significant_strides(expected.shape, expected.strides)


class Deriver:
    def __init__(self) -> None:
        self.default_dtype = torch.float32  # when the entry was recorded
        self._stand_ins: dict[Value, Any] = {}
        self._objects: set[Value] = set()  # inputs that only a whole call or the epilogue can take

    def add_input(self, value: Value) -> None:
        self._take_as_stated(value)
        if self._stand_ins[value] is _UNKNOWN:
            self._objects.add(value)

    def _take_as_stated(self, value: Value) -> None:
        self._stand_ins[value] = _empty(value.spec) if value.spec else 1.0 if value.is_float else _UNKNOWN

    def derive(self, node: Node) -> None:
        args, kwargs = ir.substitute((node.args, node.kwargs), self._stand_ins.__getitem__)
        if isinstance(node.op, torch_private.Operator):
            results = self._operator(node, args, kwargs)
        else:
            results = self._function(node, args)
        if results is _UNKNOWN:
            node.unsure = any(value.spec for value in node.outputs)
            for value in node.outputs:
                self._take_as_stated(value)
            return
        sources = [self._stand_ins[value] for value in node.inputs if value.spec]
        storages = set(map(torch_private.storage_id, sources))
        for value, result in ir.pair_results(node.results, results):
            need(
                isinstance(result, torch.Tensor) == bool(value.spec),
                "a result is of another kind than stated",
            )
            self._stand_ins[value] = self._compare(value.spec, result, storages) if value.spec else result

    def enter_loop(
        self, length: int, args: list[Any], inputs: list[Value], carried: int, scanned: int
    ) -> None:
        need(length > 0 and carried + scanned <= len(args) == len(inputs), "its body takes other arguments")
        for position, (arg, value) in enumerate(zip(args, inputs, strict=True)):
            given = self._stand_ins[arg] if type(arg) is Value else arg
            if position >= carried + scanned:
                self._stand_ins[value] = given
                continue
            need(value.spec and isinstance(given, torch.Tensor), "its carry and sequences must be tensors")
            if position >= carried:
                need(len(given) == length, f"a sequence does not have {length} rows")
                given = given[0]
            self._stand_ins[value] = self._compare(value.tensor, given, set())

    def leave_loop(self, node: Node, body: Graph, carried: int) -> None:
        need(len(body.outputs) >= carried and all(v.spec for v in body.outputs), "its body must give tensors")
        outputs = [self._stand_ins[value] for value in body.outputs]
        for value, output in zip(body.inputs[:carried], outputs, strict=False):
            self._compare(value.tensor, output, set())
        results = outputs[:carried] + [y.expand(node.args[0], *y.shape) for y in outputs[carried:]]
        for value, result in ir.pair_results(node.results, results):
            need(value.spec, "its results must be tensors")
            self._stand_ins[value] = self._compare(value.tensor, result, set())

    def _compare(self, stated: TensorSpec, result: torch.Tensor, storages: set[int]) -> torch.Tensor:
        derived = stated._replace(shape=tuple(result.shape), strides=result.stride(), dtype=result.dtype)
        complaint = f"a result is {derived}, and is stated as {stated}"
        if torch_private.storage_id(result) in storages:
            need(_has_layout(result, stated), complaint)
            elements = extent(derived.shape, derived.strides)
            end = (result.storage_offset() + elements) * result.itemsize
            need(not elements or end <= result.untyped_storage().nbytes(), "a view lies outside its storage")
            return result
        # Meta kernels need not choose the strides that the CPU's do, and follow the current default dtype.
        follows_default = {derived.dtype, stated.dtype} == {torch.get_default_dtype(), self.default_dtype}
        need(derived.shape == stated.shape and (derived.dtype == stated.dtype or follows_default), complaint)
        return _empty(stated)

    def _operator(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = torch_private.signature(node.op)
        need(len(args) <= len(known.parameters), "it has too many arguments")
        need(self._objects.isdisjoint(node.inputs), "it takes an input that is neither a tensor nor a float")
        named = torch_private.bind(node.op, args, kwargs)
        if (results := preconditions.check(known.name, named, node)) is not None:
            return results
        if known.name == "_local_scalar_dense":
            need(args[0].numel() == 1, "it needs a tensor with one element")
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        if ops.of(node.op).compares:
            return True
        if _depends_on_data(known, named):
            return _UNKNOWN
        if "device" in known.parameters[len(args) :]:
            kwargs = {**kwargs, "device": "meta"}
        need(not any(type(arg) is torch.device for arg in args), "a device must be passed by keyword")
        try:
            with warnings.catch_warnings(action="ignore"):
                return node.op(*args, **kwargs)
        except NotImplementedError:  # torch has no meta kernel for it
            return _UNKNOWN

    def _function(self, node: Node, args: tuple[Any, ...]) -> Any:
        op = node.op
        if op is ir.literal or op is ir.constant:
            return _empty(TensorSpec.of(args[0]))
        if (count := allowed.ARITY.get(op)) is not None:
            need(len(args) == count and not node.kwargs, f"it takes {count} operands")
        if op is ir.data_of:
            return op(*args)
        if op is ir.expect:
            need(len(node.inputs) == 1 and not node.inputs[0].spec, "it needs one number")
            return None
        if op not in allowed.ARITHMETIC.values():
            return _UNKNOWN  # a whole call of torch's, which reads tensor values
        is_number = [type(arg) in (Value, bool, int, float, complex) for arg in node.args]
        need(node.inputs and all(is_number), "it needs numbers")
        if any(arg is _UNKNOWN or isinstance(arg, torch.Tensor) for arg in args):
            return _UNKNOWN
        is_growing = op in _GROWING and all(type(arg) is int for arg in args)
        need(not is_growing or args[-1] <= MAX_EXPONENT, f"an exponent is above {MAX_EXPONENT}")
        try:
            return type(op(*args))(1)  # only its type is known
        except (ArithmeticError, ValueError):
            return _UNKNOWN


def _depends_on_data(known: torch_private.Signature, named: dict[str, Any]) -> bool:
    if known.name == "index":
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in named["indices"])
    # The meta kernel of `embedding_bag` gives its side results other shapes than the CPU's does.
    is_ragged = "batch_sizes" in named or ops.named(known.name).is_ragged
    return is_ragged or "dynamic_output_shape" in known.tags or any(a is _UNKNOWN for a in named.values())
