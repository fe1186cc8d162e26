"""Compiled backward passes.

`tape` has torch build its autograd graph for a trace, and `partition` groups that graph's nodes into
parts. `backward` records what the nodes of a part compute. At run time each part is one autograd node,
from `function`, which `attach` has the entry give to its results after the native forward pass.

Where sizes vary, `general_recorder` shows autograd symbolic sizes, so one tape serves them all. Floats
that vary are symbolic in the same way.

An operator that none of this works for is one of the `obstacles`. `splitting` leaves it to autograd, and
compiles each `segment` around it.
"""

from .attach import differentiable
from .composites import open_composites
from .obstacles import Obstacle
from .splitting import split

__all__ = ["Obstacle", "differentiable", "open_composites", "split"]
