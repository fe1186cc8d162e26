"""Has kernels write a new gradient into the old one that the call drops.

That saves allocating and freeing a tensor, and keeps the two from being in memory at once.
"""

from __future__ import annotations

from ....core import sizes
from ....core.ir import Node, Trace, Value
from ....host import torch_leaves, torch_private
from ....runtime import write_back
from ..ir.statements import Lowered
from ..ir.views import InTensor
from ..optimise.undo_log import uncertain_steps
from .assembler import LATER, Assembler


def spares(trace: Trace, lowered: Lowered) -> dict[Value, Value]:
    """By new gradient, the old one whose place it can take."""
    if not trace.dropped:
        return {}
    values = {path: value for value, path in trace.sources.items()}
    at_risk = _written_before_a_check(lowered)
    # Torch counts its own writes at once, and a spare's version counter is cleared only at the end.
    by_torch = {value.base for node in lowered.left_to_torch for value in node.writes}
    found = {}
    for node in trace.epilogue:
        if node.op is write_back.set_gradient and node.args[0] in trace.sources:
            leaf, new = node.args
            path = trace.sources[leaf].field(torch_private.TensorBase, "grad")
            # If a hit is abandoned, the next attempt must drop the old gradient before anything can raise.
            is_safe = path in trace.dropped and (trace.dropped[path] or new not in at_risk)
            is_made_here = new in lowered.makers and new not in by_torch
            if is_safe and is_made_here and _fits(lowered.makers[new], values[path]):
                found[new] = values[path]
    return found


def _written_before_a_check(lowered: Lowered) -> set[Value]:
    steps = uncertain_steps(lowered.segments)
    homes = [buffer.holder.home for step in steps if not isinstance(step, Node) for buffer in step.writes]
    return {home.value for home in homes if isinstance(home, InTensor)}


def _fits(maker: Node, old: Value) -> bool:
    if maker.op is not torch_private.empty_strided or maker.mode.inference:
        return False
    spec = maker.results.tensor
    return not sizes.is_symbolic((spec, old.spec)) and spec.key() == old.tensor.key()


def emit(assembler: Assembler, old: Value) -> int:
    """Try to put `old` into the next register. Returns the position, whose `if_done` is left to fill in."""
    operands = assembler.operand(old), old.tensor.nbytes, *torch_leaves.sole_ownership(), LATER
    return assembler.emit("recycle", assembler.register_count, *operands)
