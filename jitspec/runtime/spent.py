"""The history of a result whose backward pass has run inside the call, as that of `return loss`."""

from __future__ import annotations

from typing import Any

import torch

from ..host import torch_autograd

FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


class Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: tuple[torch.Tensor, str], *targets: torch.Tensor) -> torch.Tensor:
        result, ctx.error = hidden  # autograd does not look into a tuple, so it takes the tensor for new
        return result

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(ctx.error)


_apply = torch_autograd.direct_apply(Spent)


def attach(result: torch.Tensor, error: str, *targets: torch.Tensor) -> None:
    """Give `result` a node that raises `error` on the way to any of `targets`."""
    if targets and torch.is_grad_enabled():
        _apply((result, error), *targets)
    if not result.requires_grad:  # the caller has grad mode off, or none of the leaves
        with torch.enable_grad():
            _apply((result, error), torch.empty((), device="cpu", requires_grad=True), *targets)
