"""What each of two workers checks of a jitted module under `DistributedDataParallel`."""

import contextlib
import copy

import torch
from torch import nn

import jitspec
from jitspec.autograd import compiled_part


class Branches(nn.Module):
    """Only some calls use `extra`. With `solves`, one operator is left to autograd."""

    def __init__(self, solves=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
        self.extra, self.head, self.solves = nn.Linear(4, 4), nn.Linear(4, 1), solves

    def forward(self, x, weight, uses_extra=True):
        h = self.body(x)
        h = torch.linalg.lstsq(h.T @ h + torch.eye(4), h.T).solution.T if self.solves else h
        return self.head(self.extra(h) if uses_extra else h) * weight


def _gradients(model, rank, options):
    """Those of each step. Two of three steps only accumulate."""
    wrapped = nn.parallel.DistributedDataParallel(model, **options)
    optimizer, data, found = torch.optim.SGD(model.parameters(), 0.1), torch.Generator().manual_seed(rank), []
    for step in range(12):
        uses_extra = "find_unused_parameters" not in options or (rank == 0 and step >= 6)
        is_last = step % 3 == 2
        with contextlib.nullcontext() if is_last else wrapped.no_sync():
            wrapped(torch.randn(5, 4, generator=data), 1 + step / 8, uses_extra).square().mean().backward()
        found.append([None if p.grad is None else p.grad.clone() for p in model.parameters()])
        if is_last:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step > 5)
    return found


def check_options(rank):
    """It patches jitspec for the rest of the process."""
    passes, native_pass = [], compiled_part.Plan.gradients
    compiled_part.Plan.gradients = lambda *args: passes.append(1) or native_pass(*args)
    compiled_part.Plan.by_torch = None  # no pass may need it
    for options in ({"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        torch.manual_seed(0)
        model = Branches(solves="gradient_as_bucket_view" in options)
        fast = jitspec.jit(copy.deepcopy(model), warmup=0, strict=True)
        passes.clear()
        torch.testing.assert_close(_gradients(fast, rank, options), _gradients(model, rank, options))
        assert len(passes) >= 12 - jitspec.stats(fast).misses >= 6
