"""Finds the FFTs of integers that torch has converted to complex numbers, as `hfft` and `fft2` do.

Such results are large, so two algorithms differ by more than float32's absolute tolerance where terms
cancel. They are left to torch, and so are exactly eager's.
"""

from __future__ import annotations

import torch

from ....core.ir import Graph, Node, Value

aten = torch.ops.aten

_TRANSFORMS = (aten._fft_c2c.default, aten._fft_c2r.default)
_PREPARATIONS = (aten.clone.default, aten.constant_pad_nd.default)  # what `torch.fft` runs in between


def transforms_of_integers(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    derived: set[Value] = set()
    for node in graph.nodes:
        if node.op is aten._to_copy.default:
            if _makes_integers_complex(node):
                derived.update(node.outputs)
        elif derived and node.op in (*_TRANSFORMS, *_PREPARATIONS) and node.args[0].base in derived:
            derived.update(node.outputs)
            if node.op in _TRANSFORMS:
                found.add(node)
    return found


def _makes_integers_complex(cast: Node) -> bool:
    source = cast.args[0].tensor.dtype
    is_integer = not (source.is_floating_point or source.is_complex)
    return is_integer and any(value.tensor.dtype.is_complex for value in cast.outputs)
