"""Tensors as views of the blocks in a safetensors file. Each storage is one block, so sharing survives."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..core.tensor_spec import TensorSpec, extent
from .errors import require, typed
from .operands import decode_layout, encode_layout, size

ALIGNMENT = 64  # as torch's allocator gives. Loads that straddle cache lines cost matmuls up to a third
Blocks = dict[str, torch.Tensor]


class _Numbered(NamedTuple):
    number: int
    tensor: torch.Tensor
    name: str


class Collector:
    """Numbers the tensors that a program refers to."""

    def __init__(self) -> None:
        self._tensors: dict[int, _Numbered] = {}  # by id

    def add(self, tensor: torch.Tensor, name: str) -> int:
        require(TensorSpec.of(tensor).is_plain, f"{name} is not a plain, strided tensor")
        return self._tensors.setdefault(id(tensor), _Numbered(len(self._tensors), tensor, name)).number

    def finish(self) -> tuple[list[dict[str, Any]], Blocks]:
        views: dict[int, dict[str, Any]] = {}
        blocks: Blocks = {}
        names: dict[tuple[int, int], str] = {}
        # The widest dtype comes first and names the block, since safetensors aligns a block to its dtype.
        for number, tensor, name in sorted(self._tensors.values(), key=lambda row: -row.tensor.itemsize):
            layout, storage = encode_layout(TensorSpec.of(tensor)), tensor.untyped_storage()
            key = storage.data_ptr(), storage.nbytes()
            if key not in names:
                names[key] = f"{name}#{number}" if name in blocks or name == "__metadata__" else name
                blocks[names[key]] = _whole_storage(tensor)
            views[number] = {"block": names[key], "offset": tensor.storage_offset(), **layout}
        return [views[number] for number in sorted(views)], blocks


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    dtype = tensor.dtype.to_real()  # safetensors lacks most complex types
    flat = torch.empty(0, dtype=dtype).set_(tensor.untyped_storage())
    if padding := -flat.nbytes % ALIGNMENT:  # or it would push the next block off its alignment
        return torch.cat([flat.view(torch.uint8), flat.new_zeros(padding, dtype=torch.uint8)]).view(dtype)
    return flat.view(tensor.shape) if flat.numel() == tensor.numel() and tensor.is_contiguous() else flat


def view(data: dict[str, Any], blocks: Blocks) -> torch.Tensor:
    block, spec, offset = blocks[typed(data["block"], str)], decode_layout(data), size(data["offset"])
    width, elements = spec.dtype.itemsize, extent(spec.shape, spec.strides)
    if not elements:
        return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="cpu")
    end = (offset + elements) * width
    require(end <= block.nbytes, f"it ends at byte {end:,} of a block that has {block.nbytes:,}")
    require(block.data_ptr() % width == 0, "its block is not aligned")
    start = block.storage_offset() * block.itemsize // width + offset
    empty = torch.empty(0, dtype=spec.dtype, device="cpu")
    return empty.set_(block.untyped_storage(), start, spec.shape, spec.strides)
