"""Compiled backward passes.

`pieces` decides where the autograd nodes begin and end. `joint` records what torch's autograd does in
each. `nodes` puts them behind autograd functions, which an entry attaches after its native forward pass.
"""

from .nodes import differentiable

__all__ = ["differentiable"]
