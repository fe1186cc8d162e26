"""A transformer encoder layer that spends no matmul on padding, written in ATen operators.

The items of a batch are gathered into the rows of one matrix, whose height comes from the mask. Only
attention works on the padded batch. No operator here takes a size that may vary as an operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
Run = Callable[..., Any]  # `run(op, *args, **kwargs)` runs and records an operator


def encoder_layer(run: Run, x: torch.Tensor, is_padding: torch.Tensor, named: dict[str, Any]) -> torch.Tensor:
    """`named` has the arguments of `_transformer_encoder_layer_fwd`. The result's padding is arbitrary."""
    is_item = run(aten.logical_not.default, is_padding)
    places = run(aten.unbind.int, run(aten.nonzero.default, is_item), 1)
    rows = _rows(run, is_item)
    width, heads = named["embed_dim"], named["num_heads"]

    def linear(items: torch.Tensor, name: str) -> torch.Tensor:
        weight, bias = named[name.format("weight")], named[name.format("bias")]
        return run(aten.addmm.default, bias, items, run(aten.t.default, weight))

    def attend(items: torch.Tensor) -> torch.Tensor:
        by_head = run(aten.view.default, linear(items, "qkv_{}"), [-1, 3, heads, width // heads])
        padded = run(aten.permute.default, run(aten.index.Tensor, by_head, [rows]), [2, 0, 3, 1, 4])
        q, k, v = run(aten.unbind.int, padded)
        mixed = _attention(run, q, k, v, is_padding)
        gathered = run(aten.index.Tensor, run(aten.transpose.int, mixed, 1, 2), places)
        return linear(run(aten.view.default, gathered, [-1, width]), "proj_{}")

    def feed_forward(items: torch.Tensor) -> torch.Tensor:
        activation = aten.gelu.default if named["use_gelu"] else aten.relu.default
        return linear(run(activation, linear(items, "ffn_{}_1")), "ffn_{}_2")

    def norm(items: torch.Tensor, number: int) -> torch.Tensor:
        weight, bias = named[f"norm_weight_{number}"], named[f"norm_bias_{number}"]
        return run(aten.native_layer_norm.default, items, [width], weight, bias, named["eps"])[0]

    items = run(aten.index.Tensor, x, places)
    for number, block in enumerate((attend, feed_forward), start=1):
        if named["norm_first"]:
            items = run(aten.add.Tensor, items, block(norm(items, number)))
        else:
            items = norm(run(aten.add.Tensor, items, block(items)), number)
    return run(aten.index.Tensor, items, [rows])


def _rows(run: Run, is_item: torch.Tensor) -> torch.Tensor:
    """For each place in the batch, its item's row. Padding repeats the item before it.

    So a NaN that masked attention lets through comes from the same sequence, where it would spread anyway.
    """
    lengths = run(aten.sum.dim_IntList, is_item, [1], True)
    before = run(aten.sub.Tensor, run(aten.cumsum.default, lengths, 0), lengths)
    count = run(aten.add.Tensor, run(aten.cumsum.default, is_item, 1), before)
    return run(aten.clamp_min.default, run(aten.sub.Tensor, count, 1), 0)


def _attention(
    run: Run, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_padding: torch.Tensor
) -> torch.Tensor:
    is_masked = run(aten.unsqueeze.default, run(aten.unsqueeze.default, is_padding, 1), 1)
    zeros = run(aten.zeros_like.default, is_masked, dtype=q.dtype)
    mask = run(aten.masked_fill.Scalar, zeros, is_masked, -math.inf)
    return run(aten._scaled_dot_product_flash_attention_for_cpu.default, q, k, v, attn_mask=mask)[0]
