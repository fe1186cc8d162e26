"""Asks the recording in progress what it has seen. The tracer does not watch modules named `_*`."""

from __future__ import annotations

import torch

from . import trace


def recorded_writes(tensors: list[torch.Tensor]) -> list[bool] | None:
    """Whether an operator has written into each of these tensors. None unless the call is being recorded.

    For tensors that the call made, the answer follows from the graph, so it holds for every hit.
    Version counters would not do: writes through `.data`, in batch norm and in inference mode skip them.
    """
    recording = trace.current()
    if recording is None:
        return None
    operators = recording.operators
    written = {value.base for node in operators.nodes for value in node.writes}
    values = [value for tensor in tensors if (value := operators.lookup(tensor)) is not None]
    return [value.base in written for value in values] if len(values) == len(tensors) else None
