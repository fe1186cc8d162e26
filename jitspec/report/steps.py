"""A graph as the steps that it runs in: kernel calls, and operators that torch runs."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from ..core.guards import Place
from ..core.ir import Graph, Node, Value
from ..host import torch_private
from ..trace import short_place


@dataclasses.dataclass(eq=False)
class Step:
    nodes: Sequence[Node]
    is_kernel: bool
    reason: str = ""  # why it is left to torch
    calls: int = 1  # a layer norm, for one, takes several kernels in a row
    sources: list[Step] = dataclasses.field(default_factory=list)  # the steps whose results it reads

    @property
    def operators(self) -> list[str]:
        """As in `["add", "sigmoid x3"]`."""
        counts = collections.Counter(map(_short_name, self.nodes))
        return [name if count == 1 else f"{name} x{count}" for name, count in counts.items()]

    @property
    def result(self) -> str:
        specs = [value.spec for node in self.nodes[-1:] for value in node.outputs or node.writes]
        return str(specs[0]).partition("]")[0] + "]" if specs and specs[0] else ""

    @property
    def place(self) -> str:
        """The user's lines, in the first file that it has any in."""
        places = [node.place for node in self.nodes if node.place]
        if not places:
            return ""
        lines = [place.line for place in places if place.file == places[0].file]
        first = short_place(Place(places[0].file, min(lines)))
        return first if min(lines) == max(lines) else f"{first}-{max(lines)}"


def _short_name(node: Node) -> str:
    if torch_private.is_aten(node.op):
        return torch_private.signature(node.op).name
    return node.name


def steps_of(
    graph: Graph, groups: Sequence[Sequence[Node]], left_to_torch: Sequence[tuple[Node, str]]
) -> list[Step]:
    """In an order in which they can run. Views cost nothing, and belong to no step."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    ordered = (sorted(dict.fromkeys(group), key=lambda node: position.get(node, 0)) for group in groups)
    kernels = [Step(nodes, True, calls=len(list(run))) for nodes, run in itertools.groupby(ordered)]
    left = collections.deque(Step([node], False, reason) for node, reason in left_to_torch)
    steps: list[Step] = []
    for kernel in kernels:
        last = max((position.get(node, 0) for node in kernel.nodes), default=0)
        while left and position.get(left[0].nodes[0], 0) < last:
            steps.append(left.popleft())
        steps.append(kernel)
    steps += left
    _link(graph, steps)
    return steps


def _link(graph: Graph, steps: list[Step]) -> None:
    makers = {value: node for node in graph.nodes for value in node.outputs}
    latest: dict[Node, Step] = {}
    writers: dict[Value, Step] = {}
    for step in steps:
        own = set(step.nodes)
        # An operator can begin in one step and end in another, which then reads from the first.
        continued = [node for node in step.nodes if node in latest and latest[node].nodes[-1] is node]
        found = [latest[node] for node in continued]
        pending = [value for node in step.nodes if node not in continued for value in node.inputs]
        seen = set(pending)
        while pending:
            value = pending.pop()
            maker = makers.get(value)
            if maker in own:
                continue
            if value.base in writers:
                found.append(writers[value.base])
            elif maker in latest:
                found.append(latest[maker])
            elif maker is not None:  # look through a view
                pending += [source for source in maker.inputs if source not in seen]
                seen.update(maker.inputs)
        step.sources = list(dict.fromkeys(found))
        latest.update(dict.fromkeys(step.nodes, step))
        writers.update({value.base: step for node in step.nodes for value in node.writes})
