"""Shape rules: the shapes and strides of an operator's results, as expressions in its operands' sizes.

An operator's row in `core/ops/table.py` names its rule. Pointwise operators need none. A rule gets every
argument in the schema's order, with each tensor as a `TensorSpec`, and returns for each result one of:

- a list, which is its shape. It is dense, and its dimensions lie in the order of the recorded result's;
- a `Strided`, as every view must;
- None, if the operator returns no tensor there.

Several results come as a tuple, and a size that depends on values is a `FromData`. Kernels check nothing, so
a rule must also `require` all that makes torch raise at other sizes. It need not for its results' sizes: each
stays 0, stays 1, or stays above 1. A rule also serves the in-place variant.

`tests/shape_checks.py` compares the rules with torch.
"""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...host import torch_private
from .. import ops, sizes
from ..tensor_spec import TensorSpec, is_channels_last
from . import elementwise, scalars
from .results import FromData, NoRule, Strided, keep, require, size_of_tensor

__all__ = ["NoRule", "Strided", "dense_like", "infer", "rule_for", "size_of_tensor"]

NewVariable = Callable[[int], int]  # makes a size that comes from data, given its recorded value


def rule_for(op: torch_private.Operator) -> Callable[..., Any] | None:
    known, facts = torch_private.signature(op), ops.of(op)
    if not known.is_aten or (known.written and not known.name.endswith("_")):  # `out=` may resize
        return None
    if "pointwise" in known.tags:
        return elementwise.broadcast
    if known.is_composite and facts.composite is None:  # its parts have the rules
        return None
    return _named_rule(facts.shape) if isinstance(facts.shape, str) else facts.shape


@functools.cache
def _named_rule(name: str) -> Callable[..., Any]:
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f".{module}", __name__), function)


def infer(
    op: torch_private.Operator,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    recorded: Sequence[TensorSpec | None],
    new_variable: NewVariable,
) -> list[Strided | None]:
    """The layout of each result. `recorded` has, in one flat list, what torch returned for the hints.

    Raises `NoRule` if there is no rule, or if it disagrees with torch.
    """
    rule = rule_for(op)
    if rule is None:
        raise NoRule(f"{op} has no shape rule")
    arguments = list(torch_private.bind(op, args, kwargs).values())
    results = list(_flat(rule(*arguments)))
    known = torch_private.signature(op)
    if known.written and "inplace_view" not in known.tags:
        target = arguments[0]
        require(len(results) == 1 and tuple(results[0]) == target.shape)
        results = [Strided(target.shape, target.strides)]
    if not results and not any(recorded):  # a Python number may or may not be listed
        return [None] * len(recorded)
    require(len(results) == len(recorded))
    scalars.check(op, arguments, recorded)
    if any(type(result) is list for result in results):
        _fix_order(arguments, ops.of(op).follows_format)
    from_data: dict[FromData, int] = {}
    layouts: list[Strided | None] = []
    for result, actual in zip(results, recorded, strict=True):
        if actual is None:
            layouts.append(None)
            continue
        shape = result.shape if type(result) is Strided else result
        require(shape is not None and len(shape) == len(actual.shape))
        for size, found in zip(shape, actual.shape, strict=True):
            if type(size) is FromData and size not in from_data:
                from_data[size] = new_variable(found)
        shape = tuple(size_of_tensor(from_data[n] if type(n) is FromData else n) for n in shape)
        require(tuple(map(sizes.hint, shape)) == actual.shape)
        if type(result) is Strided:
            layouts.append(_checked(result._replace(shape=shape), actual))
        else:
            layouts.append(dense_like(shape, actual))
    return layouts


def _flat(result: Any) -> Iterator[Any]:
    if type(result) is tuple:
        for item in result:
            yield from _flat(item)
    else:
        yield result


def _checked(layout: Strided, actual: TensorSpec) -> Strided:
    """A stride that addresses nothing is taken from torch if the rule has another."""
    strides = []
    for size, stride, found in zip(actual.shape, layout.strides, actual.strides, strict=True):
        require(sizes.hint(stride) == found or size == 1 or 0 in actual.shape)
        strides.append(stride if sizes.hint(stride) == found else found)
    return layout._replace(strides=tuple(strides))


def _fix_order(arguments: list[Any], follows_format: bool) -> None:
    """Torch lays a result out by comparing its operands' strides, so those must keep their order."""
    for argument in arguments:
        if type(argument) is TensorSpec and sizes.is_symbolic((argument.shape, argument.strides)):
            pairs = zip(argument.strides, argument.shape, strict=True)
            dims = [(stride, size) for stride, size in pairs if sizes.hint(size) > 1]
            dims.sort(key=lambda dim: (sizes.hint(dim[0]), sizes.hint(dim[1])))
            for (inner, inner_size), (outer, outer_size) in itertools.pairwise(dims):
                if not inner < outer and inner == outer != 0:  # torch then goes by the sizes
                    require(inner_size < outer_size or inner_size == outer_size)
            if follows_format:
                keep(is_channels_last(argument.shape, argument.strides))
        elif type(argument) in (list, tuple):
            _fix_order(argument, follows_format)


def dense_like(shape: Sequence[int], actual: TensorSpec) -> Strided:
    """The dense layout for `shape` whose dimensions lie in the same order as those of `actual`."""
    steps: list[int] = [1]
    strides = list(actual.strides)
    wide = [dim for dim, size in enumerate(actual.shape) if size > 1]
    for dim in sorted(wide, key=actual.strides.__getitem__):
        strides[dim] = steps[-1]
        steps.append(steps[-1] * shape[dim])
    for dim in set(range(len(shape))).difference(wide):
        strides[dim] = next((step for step in steps if sizes.hint(step) == strides[dim]), strides[dim])
    return _checked(Strided(tuple(shape), strides), actual)
