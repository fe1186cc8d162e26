"""Back ends turn traces and graphs into functions.

`replay` serves every graph, and every entry starts there. `choose` gives the back end that a hot entry
moves on to.
"""

from __future__ import annotations

import ctypes
import dataclasses
import importlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from ..core.ir import MISS, Graph, Node, Scan, Trace
from ..core.sizes import Condition
from ..core.spec import ArgumentSpec
from ..host import support

# The module behind each value of `backend=`. It is imported on first use, since loading LLVM takes time.
NAMES = {"auto": "native", "replay": None, "native": "native"}


class Listing(NamedTuple):
    """One stage of a compile, as text."""

    title: str
    text: str


@dataclasses.dataclass
class Tally:
    """A count of calls. It is an object of its own so that their code need not refer to its owner."""

    calls: int = 0

    def counting(self, run: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """`run`, which from now on counts the calls that it serves."""

        def counted(args: Any, kwargs: Any) -> Any:
            result = run(args, kwargs)
            self.calls += result is not MISS
            return result

        return counted


@dataclasses.dataclass
class CompiledProgram:
    """Compiled code, and what `explain` says about it."""

    run: Callable[[tuple[Any, ...], Any], Any]
    graph: Graph
    left_to_torch: list[tuple[Node, str]]
    groups: list[tuple[Node, ...]] = dataclasses.field(default_factory=list)  # the nodes of each kernel call
    distinct_kernels: int = 0
    scratch_bytes: int = 0  # at the recorded sizes
    conditions: tuple[Condition, ...] = ()  # what it needs of sizes beyond the graph's. Other calls replay.
    code: tuple[str, ...] = ()  # LLVM IR
    listings: Callable[[], Iterable[Listing]] = tuple  # its stages, worked out only when they are asked for
    backward: list[CompiledProgram] = dataclasses.field(default_factory=list)  # one for each autograd node
    loops: list[CompiledProgram] = dataclasses.field(default_factory=list)  # those of its scans
    # If some operators are left to autograd, the forward programs of what lies between them.
    segments: list[CompiledProgram] = dataclasses.field(default_factory=list)
    failures: dict[str, None] = dataclasses.field(default_factory=dict)  # of its later variants
    replayed: Tally = dataclasses.field(default_factory=Tally)  # the calls that it handed to replay
    completed: ctypes.c_int64 = dataclasses.field(default_factory=ctypes.c_int64)  # the others that it served

    @property
    def has_kernels(self) -> bool:
        return bool(self.groups or self.loops or self.segments)


class KeyPacker(Protocol):
    """Reads a call's `ArgumentSpec` as bytes, faster than Python can."""

    @property
    def pack(self) -> Callable[[tuple[Any, ...], dict[str, Any]], bytes | None]:
        """`pack(args, kwargs)`. It returns None for a call that it cannot read."""

    def covers(self, arguments: ArgumentSpec) -> bool:
        """Whether every call that packs to the same bytes as one with this spec has this spec."""


class Prediction(NamedTuple):
    """What native code needs to serve a predicted hit as `Cache.call` does. An int is a slot's offset."""

    detours: set[object]  # it may do so only while this is empty,
    profiler: dict[str, Any]  # and the flag in this namespace is False
    profiler_flag: str
    last: int  # of a cache
    successors: int
    counters: int
    hits: int  # of its counters
    direct_run: int  # of an entry
    last_used: int
    no_keywords: dict[str, Any]
    miss: object
    diverged: type


class Backend(Protocol):
    """A module with these functions. A program that stops half way undoes its effects.

    It then raises `Diverged`, as it does for inputs that it cannot take.
    """

    def compile_trace(self, trace: Trace, original: Trace, why_tracked: str) -> CompiledProgram:
        """`run(args, kwargs)` returns the call's result, or `MISS` if a guard fails.

        `trace` may have been rewritten, so a call that the back end cannot take replays the `original`.
        """

    def compile_graph(self, graph: Graph) -> CompiledProgram:
        """`run(inputs, None)` returns the outputs. Raises `Unsupported` if it has no code for the graph."""

    def compile_loop(self, scan: Scan) -> CompiledProgram:
        """`run((length, *inputs, *stacks), None)` fills the stacks and returns the final carry."""

    def key_packer(self) -> KeyPacker:
        """The cache asks for this once a target has several entries."""

    def call_directly(self, cls: type, prediction: Prediction) -> None:
        """May make calls of a wrapper class skip Python when they hit. Its first slot holds the cache."""


def choose(name: str) -> Backend | None:
    """The back end for a value of `backend=`, or None to stay on replay."""
    module = NAMES[name]
    if module is not None and (reason := support.why_no_native_code()):
        raise RuntimeError(reason)
    return None if module is None else importlib.import_module(f".{module}", __package__)
