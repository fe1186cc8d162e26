"""What one call keeps for its backward pass, with the checks that eager makes on saved tensors.

Torch's own `save_for_backward` would check and free everything together. A pass for some of the inputs
must leave alone what the nodes that it skips have saved.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from ..backends import Backend
from ..core.tensor_spec import TensorSpec
from ..host import torch_autograd
from .concrete import ConcreteTapes
from .tape import Tape

STALE = None  # a version that no tensor has
NotePass = Callable[[Any], None]  # hears of the first pass with `create_graph=True` through a part of a call


class Location(NamedTuple):
    holder: int
    offset: int


@dataclasses.dataclass
class SavedLayout:
    """Where saved tensors lie, by their index on the tape: each is a view of a *holder*."""

    tape: Tape
    backend: Backend  # compiles the programs that read them
    saved_by: dict[torch_autograd.Node, list[int]]
    holders: list[TensorSpec] = dataclasses.field(default_factory=list)
    locations: dict[int, Location] = dataclasses.field(default_factory=dict)
    # As eager does, these keep the caller's own tensor, with its history and any `.data` that it gets later.
    originals: set[int] = dataclasses.field(default_factory=set)
    concrete: ConcreteTapes | None = None  # if the tape is symbolic
    note_second_order: NotePass = lambda part: None

    def saved_in(self, nodes: Collection[torch_autograd.Node]) -> list[int]:
        return [index for node in nodes for index in self.saved_by.get(node, ())]

    def unpack(
        self, holders: Sequence[torch.Tensor], index: int, variables: Sequence[int] = ()
    ) -> torch.Tensor:
        location, spec = self.locations[index], self.tape.saved[index].value.tensor
        holder = holders[location.holder]
        if index in self.originals:
            return holder
        shape, strides, offset = self.tape.evaluate((spec.shape, spec.strides, location.offset), variables)
        return holder.detach().as_strided(shape, strides, holder.storage_offset() + offset).detach()


class SavedTensors:
    """`pending` are the nodes that can run only once, and have not. `histories` serve second derivatives.

    `variables` has the call's value for each variable and float of the tape.
    """

    __slots__ = ("histories", "holders", "is_shared", "pending", "variables", "versions")

    def __init__(
        self,
        holders: Sequence[torch.Tensor],
        pending: frozenset[torch_autograd.Node],
        histories: Sequence[torch.Tensor],
        variables: Sequence[int],
    ) -> None:
        self.holders, self.pending, self.histories, self.variables = holders, pending, histories, variables
        self.versions = torch_autograd.versions(holders)
        self.is_shared = False  # with the nodes of a second derivative

    def use(self, nodes: frozenset[torch_autograd.Node], checked: Collection[int]) -> Sequence[torch.Tensor]:
        """The holders, for a pass through `nodes` that unpacks from those at the positions `checked`."""
        holders = self.holders
        if nodes is not self.pending and not nodes <= self.pending:
            raise freed_error()
        if torch_autograd.versions(holders) != self.versions:
            self._check_versions(checked)
        if not torch_autograd.keeps_graph():
            if self.is_shared:  # eager has one node where this pass may meet two
                torch_autograd.after_this_pass(functools.partial(self.free, nodes))
            else:
                self.free(nodes)
        return holders

    def changed(self) -> list[int]:
        """The positions of the holders that have been written since they were saved."""
        pairs = zip(torch_autograd.versions(self.holders), self.versions, strict=True)
        return [index for index, (now, then) in enumerate(pairs) if now != then]

    def _check_versions(self, checked: Collection[int]) -> None:
        for index in self.changed():
            if index in checked:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: a jitted call saved {TensorSpec.of(self.holders[index])}, which has been "
                    "written or detached since"
                )

    def free(self, nodes: frozenset[torch_autograd.Node]) -> None:
        self.pending = frozenset() if nodes is self.pending else self.pending - nodes
        if not self.pending:
            self.holders, self.versions, self.histories = (), [], []


def freed_error() -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time: the tensors that a jitted call saved were "
        "freed by an earlier pass. Give that pass retain_graph=True."
    )
