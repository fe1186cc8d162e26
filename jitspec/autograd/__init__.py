"""Compiled backward passes.

`tape` has torch build its autograd graph for a trace, and `partition` groups that graph's nodes into
parts. `backward` records what the nodes of a part compute. At run time each part is one autograd node,
from `function`, which `attach` has the entry give to its results after the native forward pass.

Where sizes vary, `general_recorder` shows autograd symbolic sizes, so one tape serves them all.
"""

from .attach import differentiable
from .composites import open_composites

__all__ = ["differentiable", "open_composites"]
