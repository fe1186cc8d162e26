"""Which order torch's unstable sorts give to equal elements. That depends on its C++ library."""

from __future__ import annotations

import functools

import torch

from . import torch_private

# What libstdc++ makes of equal elements: `std::sort` of 20, and the first 5 of 20 and of 400 by `topk`.
_SORTED = [10, 19, 18, 17, 16, 15, 14, 13, 12, 11, 0, 9, 8, 7, 6, 5, 4, 3, 2, 1]
_SELECTED = [[12, 14, 13, 15, 11], [3, 4, 1, 0, 2]]


@functools.cache
def breaks_ties_as_libstdcxx(dtype: torch.dtype) -> bool:
    with torch_private.outside_transforms():
        equal = torch.zeros(400, dtype=dtype, device="cpu")
        if equal[:20].sort().indices.tolist() != _SORTED:
            return False
        if dtype is torch.bool:  # `topk` does not take it
            return True
        return [equal[:length].topk(5).indices.tolist() for length in (20, 400)] == _SELECTED
