"""The listings that `graph=True`, `guards=True` and `code=True` add to an entry."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..backends import CompiledProgram, Listing
from ..cache import Entry
from ..core import passes, paths
from ..core.ir import Assumptions, Graph
from ..host import building
from ..host.lock import lock
from .variables import show_condition


class Detail(NamedTuple):
    """Which listings to show."""

    graph: bool
    guards: bool
    code: bool


def programs_of(entry: Entry) -> dict[str, CompiledProgram]:
    """The native programs of an entry, by title. The main one has none, unless there is a backward pass."""
    program = entry.native
    if program is None:
        return {}
    numbered = _numbered("Segment", program.segments) | _numbered("Loop", program.loops)
    numbered |= _numbered("Backward", program.backward)
    return {"Forward" if program.backward else "": program, **numbered}


def _numbered(title: str, programs: list[CompiledProgram]) -> dict[str, CompiledProgram]:
    return {f"{title} {n}" if len(programs) > 1 else title: each for n, each in enumerate(programs, 1)}


def listings_of(entry: Entry, detail: Detail) -> list[Listing]:
    listings = []
    if detail.graph and not entry.refusal:
        listings.append(Listing("Graph", str(entry.trace.graph)))
        programs = programs_of(entry).items()
        listings += [Listing(f"{title} graph", str(program.graph)) for title, program in programs if title]
    if detail.guards:
        listings.append(Listing("Guards", "\n".join(_guards(entry.assumptions))))
    if detail.code and not entry.refusal:
        listings += _stages(entry)
    return listings


def _guards(assumptions: Assumptions) -> Iterator[str]:
    yield from map(repr, assumptions.guards)
    for check in assumptions.classes:
        yield f"the class {check.cls.__qualname__} is unchanged"
    if len(assumptions.distinct) > 1:
        yield f"{len(assumptions.distinct)} of these objects are distinct from each other"
    for value, path in assumptions.sized.items():
        if value.spec is None:
            yield f"{path} is {value.integer}"
    yield from map(show_condition, assumptions.conditions)


def _stages(entry: Entry) -> Iterator[Listing]:
    """Each stage from the recording to LLVM IR, and then the replay."""
    assert entry.recorded is not None
    for guard in entry.assumptions.guards:
        # It decides type promotion, and is global, so it cannot be switched for this thread alone.
        if guard.path == paths.result_of(torch.get_default_dtype) and not guard.holds({}):
            yield Listing("No stages", f"To list them, set the default dtype back to {guard.expected}.")
            return
    graphs = _rebuilt(_graph_stages(entry.recorded.graph))
    yield from graphs
    for name, program in programs_of(entry).items():
        for title, text in _rebuilt(iter(program.listings())):
            if text != graphs[-1].text:
                yield Listing(f"{name}: {title}" if name else title[0].upper() + title[1:], text)
    yield Listing("Replay code", entry.replay_source)


def _graph_stages(graph: Graph) -> Iterator[Listing]:
    previous = ""
    for stage, result in passes.stages(graph):
        if (text := str(result)) != previous:
            yield Listing(f"Graph after {stage}" if previous else "Graph as recorded", text)
        previous = text


def _rebuilt(stages: Iterator[Listing]) -> list[Listing]:
    """Listings come from running the passes again. If one fails, the stages before it still show."""
    done: list[Listing] = []
    with lock:
        failure = building.attempt("listing the stages", lambda: done.extend(stages))
    return [*done, Listing("The next stage failed", failure.reason)] if failure else done
