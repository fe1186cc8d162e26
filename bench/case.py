"""A workload made ready to run: the same weights and inputs every time, in inference or in training."""

from dataclasses import dataclass

import torch

from bench.workloads import TRAINING, WORKLOADS


def leaves(tree):
    """The leaves of nested tuples and lists, in order."""
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def map_leaves(function, tree):
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, branch) for branch in tree)
    return function(tree)


@dataclass
class Case:
    name: str
    dtype: str
    module: torch.nn.Module
    args: tuple

    @classmethod
    def build(cls, name, dtype="float32"):
        torch.manual_seed(0)
        module, args = WORKLOADS[name]()
        floats = getattr(torch, dtype)
        args = map_leaves(lambda arg: arg.to(floats) if arg.is_floating_point() else arg, args)
        return cls(name, dtype, module.to(floats).train(name in TRAINING), args)

    @property
    def training(self):
        return self.name in TRAINING

    def grad_mode(self):
        return torch.set_grad_enabled(self.training)

    def step(self, forward):
        """What is timed: `forward` itself in inference, forward plus backward in training."""
        if not self.training:
            return forward
        parameters = list(self.module.parameters())
        seeds = []

        def forward_and_backward(*args):
            for parameter in parameters:
                parameter.grad = None
            outputs = leaves(forward(*args))
            if not seeds:
                # A plain sum would not do: its gradient through a layer norm is zero, which hides errors.
                generator = torch.Generator().manual_seed(0)
                seeds.extend(torch.randn(out.shape, dtype=out.dtype, generator=generator) for out in outputs)
            torch.autograd.backward(outputs, seeds)
            return outputs, [parameter.grad for parameter in parameters]

        return forward_and_backward
