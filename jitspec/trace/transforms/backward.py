"""Autograd's engine, when `grad` or `vjp` runs it on wrappers.

All their history was made in this call and has no hooks, and nothing accumulates. So the operators that the
engine dispatches stand for it.
"""

from __future__ import annotations

from typing import Any

from ...core.tensor_spec import is_tensor
from ...host import torch_autograd, torch_func
from .. import sites
from ..gradients import engine
from ..refusal import Refusal
from ..state import State
from ..verdict import HIDDEN, Verdict
from .calls import INSIDE, follow_sizes, is_transformed


def judge(state: State, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
    """The verdict on a call of one of the functions in `engine.RULES`."""
    rules = _RULES if is_transformed(state, args) else engine.RULES
    return rules[function](state, *args, **kwargs)


def _make_grads(state: State, outputs: Any, gradients: Any, is_grads_batched: bool) -> Verdict:
    state.open(outputs)
    engine.make_grads(state, (), gradients, is_grads_batched)
    if not all(map(is_tensor, (*outputs, *gradients))):
        return follow_sizes(state, torch_autograd.make_grads, (outputs, gradients, is_grads_batched), {})
    for pair in zip(outputs, gradients, strict=False):  # which torch only checks
        left, right = (tuple((state.sizes.spec_of(tensor) or tensor).shape) for tensor in pair)
        with state.sizes.conditions:
            bool(left == right)  # which makes the answer a condition
    return HIDDEN


def _run(state: State, roots: Any, *args: Any, **kwargs: Any) -> Verdict:
    named = dict(zip(torch_autograd.ENGINE_PARAMETERS, args, strict=False)) | kwargs
    ends = *roots, *named["inputs"]
    if named["accumulate_grad"] or not all(is_tensor(end) and torch_func.is_wrapped(end) for end in ends):
        raise Refusal(f"it runs a backward pass of its own {INSIDE}", "Use torch.func.grad or vjp.")
    state.use(list(named.values()))
    verdict = follow_sizes(state, torch_autograd.run_engine, (roots, *args), kwargs)
    state.operators.site = sites.Site("", 0, torch_autograd.ENGINE_GLOBALS)
    probe = sites.WarningProbe(state.operators.site)

    def finish(result: Any) -> None:
        if probe.finish():
            reason = f"a backward pass issues a warning {INSIDE}"
            raise Refusal(reason, "Do as the warning says.", passing=True)
        assert verdict.after is not None
        verdict.after(result)

    return verdict._replace(after=finish)


_RULES: dict[Any, Any] = {torch_autograd.make_grads: _make_grads, torch_autograd.run_engine: _run}
