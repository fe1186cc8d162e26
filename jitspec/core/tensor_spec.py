"""A tensor's metadata, and arithmetic on shapes and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..host import torch_private
from . import sizes


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        name = name.replace(long, short)
    return name


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def significant_strides(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The strides that make a difference: a dimension of one element may have any."""
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1]


LAZY_BITS = ("conj", "neg")  # the traits of strided views that torch applies only when it reads them

# The dimensions from the innermost to the outermost, by rank.
CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """The memory format that torch infers: `is_channels_last_strides_2d` in `c10/core/MemoryFormat.h`."""
    if len(strides) not in CHANNELS_LAST or strides[1] == 0 or 0 in shape:
        return False
    least = 0
    for dim in CHANNELS_LAST[len(strides)]:
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


@functools.lru_cache(maxsize=1024)  # each lookup of a call with a batch of one asks for this
def stride_key(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, ...]:
    """Equal for strides that differ only in dimensions of size 1, and give the same memory format."""
    fixed = tuple(stride for size, stride in zip(shape, strides, strict=True) if size != 1)
    return fixed, is_channels_last(shape, strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a strided view to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


class TensorSpec(NamedTuple):
    """A tensor's metadata. `requires_grad` is true only under grad mode."""

    type: type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    trait: str = ""  # why it is not a plain strided tensor, such as "sparse_coo" or "conj"

    @staticmethod
    def of(tensor: torch.Tensor, grad: bool | None = None) -> TensorSpec:
        """`grad` is the grad mode to describe it under, if not the current one."""
        cls = type(tensor)
        if grad is None:
            grad = torch.is_grad_enabled()
        if cls is torch.Tensor or cls is torch.nn.Parameter:
            return _tensor_spec(tensor, grad)
        with torch_private.without_subclass_hooks():
            return _tensor_spec(tensor, grad)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def has_free_strides(self) -> bool:
        """Whether it has a dimension of size 1, whose stride addresses nothing."""
        return 1 in self.shape and bool(self.strides)

    @property
    def has_ambiguous_format(self) -> bool:
        """Whether other strides in its dimensions of size 1 could give it another memory format."""
        if not self.has_free_strides:
            return False
        order = CHANNELS_LAST.get(len(self.shape), ())
        strides = [self.strides[dim] for dim in order if self.shape[dim] != 1]
        return bool(order) and strides == sorted(strides)

    def stacked(self, length: int) -> TensorSpec:
        """A tensor whose rows have this spec, and follow each other."""
        step = extent(self.shape, self.strides)
        return self._replace(shape=(length, *self.shape), strides=(step, *self.strides))

    def key(self) -> TensorSpec:
        """Equal for tensors that one trace serves. Free strides count only through the memory format."""
        return self._replace(strides=stride_key(self.shape, self.strides)) if self.has_free_strides else self

    def is_strided_like(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor of this shape has the same strides, as far as the key holds them."""
        strides = tensor.stride()
        return strides == self.strides or (
            self.has_free_strides and self._replace(strides=strides).key() == self.key()
        )

    @property
    def is_plain(self) -> bool:
        return not self.trait and self.type in (torch.Tensor, torch.nn.Parameter)

    def __repr__(self) -> str:
        notes = []
        if self.type is not torch.Tensor:
            notes.append(self.type.__name__)
        with sizes.Conditions():
            is_contiguous = not self.strides or sizes.same(self.strides, contiguous_strides(self.shape))
        if not is_contiguous:
            notes.append(f"strides {self.strides}")
        if self.device.type != "cpu":
            notes.append(str(self.device))
        if self.requires_grad:
            notes.append("requires_grad")
        if self.trait:
            notes.append(self.trait)
        text = f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape))}]"
        return f"{text} ({', '.join(notes)})" if notes else text


def _tensor_spec(tensor: torch.Tensor, grad: bool) -> TensorSpec:
    shape = () if tensor.is_nested else tuple(tensor.shape)
    is_strided = not tensor.is_nested and tensor.layout is torch.strided
    strides = tensor.stride() if is_strided else ()
    requires_grad = grad and tensor.requires_grad
    return TensorSpec(
        type(tensor), shape, strides, tensor.dtype, tensor.device, requires_grad, _trait(tensor)
    )


def _trait(tensor: torch.Tensor) -> str:
    if tensor.is_nested:
        return "nested"
    if tensor.layout is not torch.strided:
        return str(tensor.layout).removeprefix("torch.")
    if tensor.is_conj():
        return "conj"
    if tensor.is_neg():
        return "neg"
    if tensor.is_quantized:
        return "quantized"
    return "wrapper" if torch_private.is_wrapper(tensor) else ""


def is_tensor(obj: Any) -> bool:
    return issubclass(type(obj), torch.Tensor)  # `isinstance` would ask the object for its class


def coarse_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Equal for the shapes that one entry can serve: sizes 0 and 1 stay, and any other becomes 2."""
    return tuple([size if size < 2 else 2 for size in shape])
