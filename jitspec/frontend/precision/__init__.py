"""The mixed-precision policy. It is ordinary Python around the target, and is traced along with it.

One call casts its inputs (`nests`) and the tensors of its modules (`shadows`), runs the target on the casts,
and copies in-place writes back to the stored tensors (`casts`). `writes` finds those, with the help of
`mirrors`. `aliases` keeps tensors that share memory sharing it.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import torch

from .casts import Casts
from .nests import Nests
from .shadows import Shadow, ShadowClasses, Shadows


@dataclasses.dataclass(frozen=True)
class Precision:
    """Run a model in another floating type than the one that its weights are stored in.

    Attributes:
        param_dtype: Floating parameters and buffers are read as this type.
        output_dtype: Floating outputs are cast to this type. None leaves them as they come.
        cast_inputs: Whether floating inputs are cast to `param_dtype`.
    """

    param_dtype: torch.dtype
    output_dtype: torch.dtype | None = None
    cast_inputs: bool = True

    def __post_init__(self) -> None:
        _require_floating("param_dtype", self.param_dtype)
        if self.output_dtype is not None:
            _require_floating("output_dtype", self.output_dtype)
        if not isinstance(self.cast_inputs, bool):
            raise TypeError(f"cast_inputs must be True or False, not {self.cast_inputs!r}")


def _require_floating(name: str, dtype: Any) -> None:
    message = f"{name} must be a floating dtype such as torch.bfloat16, not {dtype!r}"
    if not isinstance(dtype, torch.dtype):
        raise TypeError(message)
    if not dtype.is_floating_point:
        raise ValueError(message)


def under_policy(target: Callable[..., Any], precision: Precision) -> Callable[..., Any]:
    """`target` under the policy, which covers its own module and any that it gets as an argument."""
    dtype, output_dtype, cast_inputs = precision.param_dtype, precision.output_dtype, precision.cast_inputs
    classes = ShadowClasses(target.__self__ if type(target) is types.MethodType else target)

    def enter(casts: Casts, args: Any, kwargs: Any) -> tuple[Shadows, Nests, Callable[[], Any]]:
        """Cast all that the call can reach. The last result makes the call with those casts."""
        shadows, inputs = Shadows(classes, casts), Nests()

        def convert(leaf: Any) -> Any:
            return casts.of(leaf) if cast_inputs and _is_floating(leaf) else shadows.around(leaf)

        # One by one, since a trace is specialised on the floats in a container that is copied.
        function, cast_args = shadows.around(target), [inputs.map(convert, arg) for arg in args]
        cast_kwargs = {name: inputs.map(convert, arg) for name, arg in kwargs.items()}
        return shadows, inputs, lambda: function(*cast_args, **cast_kwargs)

    def leave(leaf: Any) -> Any:
        return leaf.to(output_dtype) if _is_floating(leaf) else leaf

    def call(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Shadow):  # a decorated method of a child: the root's policy rules
            return target(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():  # it cannot follow shadows
            return torch.compiler.disable(call)(*args, **kwargs)
        casts = Casts(dtype)
        shadows, inputs, run = enter(casts, args, kwargs)
        if casts.join_aliases():  # some casts have been replaced
            shadows.release()
            shadows, inputs, run = enter(casts, args, kwargs)
        try:
            result = casts.writes.watch(run)
        finally:
            shadows.release()
            casts.write_back()
            inputs.write_back()
        return result if output_dtype is None else Nests().map(leave, result)

    return call


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
