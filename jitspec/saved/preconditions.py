"""What some of torch's kernels take on trust, because the Python functions above them check it.

Each tensor comes as a `TensorSpec`. If that has variables, a comparison becomes a condition of the entry.
"""

from __future__ import annotations

from typing import Any

from ..core import ops, sizes
from ..core.ir import Node
from ..core.tensor_spec import TensorSpec, contiguous_strides
from .errors import require

Named = dict[str, Any]


def check(name: str, named: Named, node: Node) -> Any:
    """Check an operator's arguments. Returns its results where torch's meta kernel is slow, else None."""
    function = ops.named(name).load_check
    return globals()[function](name, named, node) if function else None


def check_pieces(name: str, named: Named, node: Node) -> None:
    """Counted beforehand, since even meta tensors take memory."""
    length = named["self"].shape[named["dim"]]
    if name == "unbind":
        count = length
    elif "split_size" in named and type(named["split_size"]) not in (list, tuple):
        count = max(1, -(-length // max(named["split_size"], 1)))
    else:
        count = named.get("sections", min(named.get("chunks", 0), length))
    require(count <= len(node.results or ()), f"it has {sizes.hint(count):,} results, more than stated")


def check_convolution(name: str, named: Named, node: Node) -> None:
    weight, bias, groups = named["weight"], named["bias"], named["groups"]
    require(min(*named["stride"], *named["dilation"], groups) > 0, "a step is not positive")
    for key in ("stride", "padding", "dilation", "output_padding"):
        require(len(named[key]) in (1, len(weight.shape) - 2), f"{key} has the wrong length")
    channels = weight.shape[1] * groups if named["transposed"] else weight.shape[0]
    require(bias is None or bias.shape == (channels,), f"bias does not have {channels} elements")


def check_overlap_add(name: str, named: Named, node: Node) -> None:
    shape, dim, size, step = list(named["input_sizes"]), named["dim"], named["size"], named["step"]
    require(0 <= dim < len(shape) and step > 0 and 0 < size <= shape[dim], "its windows do not fit")
    shape[dim] = (shape[dim] - size) // step + 1
    require(named["grad_in"].shape == (*shape, size), "it has other windows than its result")


def check_batch_norm(name: str, named: Named, node: Node) -> None:
    channels = named["input"].shape[1]
    for key in ("weight", "bias", "running_mean", "running_var"):
        tensor = named.get(key)
        require(tensor is None or tensor.shape == (channels,), f"{key} does not have {channels} elements")
    has_statistics = [named.get(key) is not None for key in ("running_mean", "running_var")]
    require(
        all(has_statistics) or (named.get("training") and not any(has_statistics)), "statistics are missing"
    )


def check_attention(name: str, named: Named, node: Node) -> None:
    query, key, value, mask = named["query"], named["key"], named["value"], named["attn_mask"]
    batch, heads, steps, width = query.shape
    key_batch, key_heads, key_steps, key_width = key.shape
    fits = key.shape == value.shape and (key_batch, key_width) == (batch, width) and heads % key_heads == 0
    has_dense_rows = all(0 not in tensor.shape and tensor.strides[-1] == 1 for tensor in (query, key, value))
    require(fits and has_dense_rows, "its operands do not fit")
    if mask is not None:
        pairs = zip(reversed(mask.shape), (key_steps, steps, heads, batch), strict=False)
        require(len(mask.shape) <= 4 and all(n in (1, full) for n, full in pairs), "its mask does not fit")


def check_recurrent(name: str, named: Named, node: Node) -> tuple[TensorSpec, ...] | None:
    x, params = named["input" if "input" in named else "data"], named["params"]
    states = named["hx"] if name == "lstm" else [named["hx"]]
    directions = 2 if named["bidirectional"] else 1
    cells, batch, output = states[0].shape
    hidden = states[-1].shape[2]
    require(len(states) == (2 if name == "lstm" else 1), "it has the wrong number of states")
    require(states[-1].shape[:2] == (cells, batch), "its states differ in shape")
    require(0 < cells == named["num_layers"] * directions <= len(params), "its state does not fit its layers")
    gates = ops.named(name).gates * hidden
    shapes: list[tuple[int, ...]] = []
    for cell in range(cells):
        is_first_layer = cell < directions
        shapes += [(gates, x.shape[-1] if is_first_layer else directions * output), (gates, output)]
        if named["has_biases"]:
            shapes += [(gates,), (gates,)]
        if output != hidden:  # an LSTM's projection
            shapes.append((output, hidden))
    require([tuple(p.shape) for p in params] == shapes, "its weights do not fit its input and state")
    if "batch_sizes" in named:
        return None
    batch_dim = 0 if named["batch_first"] else 1
    require(len(x.shape) == 3 and x.shape[batch_dim] == batch, "its input does not fit its state")
    results = [(*x.shape[:2], directions * output), *(state.shape for state in states)]
    return tuple(x._replace(shape=shape, strides=contiguous_strides(shape)) for shape in results)
