"""Dense operators in the place of the nested tensors that `nn.TransformerEncoder` makes of a padded batch.

A nested tensor has no shape, so kernels cannot work on it. Each one from that path gets a dense *twin*, which
is recorded beside it, and `to_padded_tensor` is recorded as a read of the twin. Once the call has returned,
whichever of the two nothing uses is dropped.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...core.ir import Node, Value
from ...host import torch_private
from .compact_layer import Run, encoder_layer
from .dispatch import is_dense, tensors_in

if TYPE_CHECKING:
    from .operators import Operators

aten = torch.ops.aten

# Elements in the weights of a layer that computes its padding too, and so has no size that comes from data.
# A wider one is left to `compact_layer`, which at 50,000 takes 30% less time on a batch that is half padding.
MAX_WEIGHTS = 1 << 15
_KEY_PADDING_MASK = 1  # torch's `mask_type`
_LAYER = aten._transformer_encoder_layer_fwd.default
OPERATORS = {
    aten._nested_tensor_from_mask_left_aligned.default,
    aten._nested_tensor_from_mask.default,
    _LAYER,
    aten.to_padded_tensor.default,
}


class _Twin(NamedTuple):
    dense: torch.Tensor  # [batch, length, width]. The padding is zero, since a masked NaN would still spread.
    is_padding: torch.Tensor  # [batch, length]


def makes_nested(nodes: Iterable[Node]) -> bool:
    return any(value.spec and value.spec.trait == "nested" for node in nodes for value in node.outputs)


class DenseTwins:
    """The twins of one recording."""

    def __init__(self) -> None:
        self._twins: dict[Value | None, _Twin] = {}
        self.nodes: set[Node] = set()  # all that were recorded here. None has a size among its operands.
        self._optional: set[Node] = set()  # those that make a nested tensor or its twin

    def __bool__(self) -> bool:
        return bool(self._twins)

    def forget(self) -> None:
        """Another operator has got a nested tensor, and may have changed it."""
        self._twins.clear()

    def record(self, operators: Operators, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        """Record one of `OPERATORS`, which has run. False if it is to be recorded like any other."""
        start = len(operators.nodes)
        is_recorded = self._record(operators, op, args, kwargs, result)
        self.nodes.update(operators.nodes[start:])
        return is_recorded

    def _record(self, operators: Operators, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        tensors = list(tensors_in(args))
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if needs_grad or torch_private.any_autocast() or not all(tensor.is_cpu for tensor in tensors):
            return False
        run = operators.run_instead
        named = torch_private.bind(op, args, kwargs)
        first, *rest = named.values()
        if op is aten._nested_tensor_from_mask_left_aligned.default:
            return _record_alignment(run, first, *rest)
        twin, start = self._twins.get(operators.lookup(first)), len(operators.nodes)
        if op is aten.to_padded_tensor.default:
            return twin is not None and _record_padded(operators, twin, result, *rest)
        twin = _layer(run, twin, named) if op is _LAYER else _from_mask(run, first, *rest)
        if twin is None:
            return False
        operators.record_as_is(op, args, kwargs, result)
        self._twins[operators.value(result)] = twin
        self._optional.update(operators.nodes[start:])
        return True

    def drop_unused(self, nodes: list[Node], outputs: Iterable[Value]) -> list[Node]:
        if not self._optional:
            return nodes
        needed, kept = set(outputs), []
        for node in reversed(nodes):
            if node not in self._optional or not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        return kept[::-1]


def _is_batch(x: torch.Tensor, mask: torch.Tensor) -> bool:
    return is_dense(x) and is_dense(mask) and x.is_floating_point() and x.numel() > 0


def _padding(run: Run, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Torch keeps as many items of a row as its mask has true, and always the first ones."""
    # These take their shape from `x`, so that a general graph requires the same of the mask, as torch does.
    ones = run(aten.ones_like.default, run(aten.select.int, x, 2, 0), dtype=torch.int64)
    lengths = run(aten.sum.dim_IntList, run(aten.mul.Tensor, ones, mask), [1], True)
    return run(aten.gt.Tensor, run(aten.cumsum.default, ones, 1), lengths)


def _record_alignment(run: Run, x: torch.Tensor, mask: torch.Tensor) -> bool:
    """The answer is checked on each hit, like any value that Python takes from a tensor."""
    if not _is_batch(x, mask):
        return False
    agrees = run(aten.ne.Tensor, _padding(run, x, mask), mask)
    run(aten._local_scalar_dense.default, run(aten.all.default, agrees))
    return True


def _filled(run: Run, dense: torch.Tensor, is_padding: torch.Tensor, number: float = 0.0) -> torch.Tensor:
    return run(aten.masked_fill.Scalar, dense, run(aten.unsqueeze.default, is_padding, 2), number)


def _from_mask(run: Run, x: torch.Tensor, mask: torch.Tensor, mask_check: bool) -> _Twin | None:
    if mask_check or not _is_batch(x, mask):  # `nn.TransformerEncoder` makes that check by itself
        return None
    is_padding = _padding(run, x, mask)
    return _Twin(_filled(run, x, is_padding), is_padding)


def _layer(run: Run, twin: _Twin | None, named: dict[str, Any]) -> _Twin | None:
    _, *settings, mask, _ = named.values()
    if twin is None or mask is not None:
        return None
    if sum(weight.numel() for weight in tensors_in(settings)) > MAX_WEIGHTS:
        dense = encoder_layer(run, *twin, named)
    else:
        dense = run(_LAYER, twin.dense, *settings, twin.is_padding, _KEY_PADDING_MASK)
    return twin._replace(dense=_filled(run, dense, twin.is_padding))


def _record_padded(operators: Operators, twin: _Twin, result: torch.Tensor, number: float, size: Any) -> bool:
    if size is None or (result.shape, result.stride()) != (twin.dense.shape, twin.dense.stride()):
        return False
    run = operators.run_instead
    # Torch raises if the whole batch is padding.
    has_items = run(aten.logical_not.default, run(aten.all.default, twin.is_padding))
    run(aten._assert_async.default, has_items)
    operators.bind(result, operators.value(_filled(run, *twin, number)))
    return True
