"""The autograd graph that torch builds for a graph of operators.

The operators run again under autograd, on stand-ins. Every edge, saved tensor and version counter that a
compiled backward pass knows of is read from the result, so jitspec has no rules of its own for them.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core import evaluator, general, ir, ops, recurrent, sizes
from ..core.ir import Graph, Mode, Node, Unsupported, Value, need
from ..core.tensor_spec import significant_strides
from ..host import signals, torch_autograd, torch_private
from ..trace.sizes.shadows import symbolic
from .general_recorder import GeneralRecorder, on_sizes, symbolic_float
from .obstacles import blamed_on
from .recorder import MAX_NODES, NO_GRAD, Recorder, saved_tensor_hook, with_hook

MAX_BYTES = 256 << 20  # of all tensors; beyond it torch's overhead no longer matters
MAX_RECURRENT_STEPS = 256  # torch's recurrent layers are recorded step by step


class Edge(NamedTuple):
    """Where the gradient of a tensor goes: to one of the inputs of an autograd node."""

    node: torch_autograd.Node
    number: int


class History(NamedTuple):
    """What autograd knows of a tensor when the call ends."""

    edge: Edge | None
    counter: int  # equal for tensors that share a version counter
    view_of: Value | None  # the tensor that autograd takes it for a view of
    is_rebased: bool  # a view whose base got new history after it was taken


class SavedTensor(NamedTuple):
    value: Value
    edge: Edge | None
    counter: int
    position: int  # how many nodes of the forward graph had run


class LoopCall(NamedTuple):
    """A scan in the graph. It brings an autograd node of its own."""

    loop: Any  # a `DifferentiableLoop`
    length: int
    saved: list[int]  # its holders, by their index on the tape
    variables: tuple[int, ...]  # those of its body, as sizes of this graph


# From a node, and which of its arguments need a gradient, to its `DifferentiableLoop` or None.
FindLoop = Callable[[Node, tuple[bool, ...]], Any]


@dataclasses.dataclass
class Tape:
    """`nodes` are the graph's, with composite operators opened. They take the graph's own inputs."""

    nodes: list[Node]
    outputs: list[Value]  # in the order of the graph's
    starts: dict[Value, Edge]  # the history that inputs came with
    histories: dict[Value, History]  # of the inputs, the outputs, and what those are views of
    saved: list[SavedTensor]  # a node unpacks them by their index
    changed: set[int]  # those that the call wrote after saving them
    obstacles: dict[torch_autograd.Node, str]  # nodes that only stand for an operator's own, and why
    layers: dict[torch_autograd.Node, list[Edge]]  # for each result of a recurrent layer, all of that layer's
    loops: dict[torch_autograd.Node, LoopCall]
    checked_by: dict[torch_autograd.Node, list[int]]  # saved tensors that only eager's node would unpack
    floats: dict[Value, Value]  # those that vary and that its nodes may have saved, by the graph's own values
    steps: list[
        tuple[int, Node]
    ]  # each node of the graph, after the creation order of its first autograd node
    is_general: bool = False
    variables: tuple[sizes.Variable, ...] = ()  # each call keeps their values, and then those of the floats
    conditions: tuple[sizes.Condition, ...] = ()  # the forward pass checks them

    @property
    def is_symbolic(self) -> bool:
        """Whether its nodes may have saved symbolic numbers."""
        return self.is_general or bool(self.floats)

    def recorder(self) -> Recorder:
        return GeneralRecorder() if self.is_symbolic else Recorder()

    def maker(self, node: torch_autograd.Node) -> Node | None:
        """The node of the forward graph that was running when autograd made this one."""
        count = bisect.bisect(self.steps, torch_autograd.creation_order(node), key=lambda step: step[0])
        return self.steps[count - 1][1] if count else None

    def evaluate(self, operand: Any, variables: Sequence[int]) -> Any:
        """The operand with its sizes as they are for these values of the variables."""
        if not variables:
            return operand
        values = dict(zip(self.variables, variables, strict=False))
        return sizes.map_sizes(operand, lambda size: sizes.evaluate(size, values))

    @property
    def output_edges(self) -> list[Edge | None]:
        return [self.histories[value].edge for value in self.outputs]

    def check(self, nodes: list[torch_autograd.Node]) -> None:
        """Make sure that these nodes are the ones that eager would have."""
        for node in nodes:
            if node in self.obstacles:
                with blamed_on(self.maker(node)):
                    raise Unsupported(self.obstacles[node])
        need(all(node.next_functions for node in nodes), "it makes a leaf that requires grad")

    def check_saved(self, indices: list[int]) -> None:
        """Eager would raise when its backward pass got to a changed one."""
        need(self.changed.isdisjoint(indices), "it changes a saved tensor")

    def untracked_nodes(self) -> list[Node]:
        return [
            dataclasses.replace(node, mode=NO_GRAD, tracked=False) if node.tracked else node
            for node in self.nodes
        ]


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: tuple[torch.Tensor], history: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return data[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return None, gradient


_link = torch_autograd.direct_apply(_Link)


class _Results(torch.autograd.Function):
    """Stands for an autograd node with several results. It is never run."""

    @staticmethod
    def forward(ctx: Any, results: tuple[torch.Tensor, ...], *inputs: torch.Tensor) -> Any:
        return results


def linked(data: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
    """`data`, which has no history yet, with its gradient passed on to `history`."""
    return _link((data,), history)


def edge_of(tensor: torch.Tensor) -> Edge | None:
    return Edge(tensor.grad_fn, tensor.output_nr) if tensor.grad_fn is not None else None


def record(graph: Graph, find_loop: FindLoop = lambda *_: None) -> Tape:
    with sizes.Conditions(graph.conditions) as found:
        _check(graph)
        tape = record_any(graph, find_loop)
    if not graph.is_general:
        return tape
    checks = general.checks(graph)
    variables = tuple(v for check in (checks.inputs, *checks.nodes.values()) for v, _ in check.definitions)
    conditions = (*graph.conditions, *found.added)
    return dataclasses.replace(tape, is_general=True, variables=variables, conditions=conditions)


def record_any(graph: Graph, find_loop: FindLoop) -> Tape:
    """For a graph that is known to have a tape, however large it is."""
    run = _Run(graph, find_loop)

    def hooked() -> Tape:
        torch_autograd.push_saved_tensor_hook(saved_tensor_hook)
        with run.recorder.installed(grad=True):
            return with_hook(run.pack, run.tape)

    return signals.with_clean_up(hooked, lambda: torch_autograd.pop_saved_tensor_hook(saved_tensor_hook))


def _check(graph: Graph) -> None:
    is_plain = bool(graph.detached or graph.flagged) or not graph.verbatim
    need(is_plain and graph.mode == Mode(True, False), "it is not a plain graph under grad mode")
    owners = [*graph.inputs, *(v for node in graph.nodes for v in node.outputs if v.base is v)]
    specs = [value.spec for value in owners if value.spec]
    need(all(spec.device.type == "cpu" for spec in specs), "it does not run on the CPU")
    need(not any(spec.trait for spec in specs), "it takes a conjugate")
    need(
        sum(sizes.hint(spec.nbytes) for spec in specs) <= MAX_BYTES and len(graph.nodes) <= MAX_NODES,
        "it is large",
    )
    for node in graph.nodes:
        with blamed_on(node):
            _check_node(node)


def _check_node(node: Node) -> None:
    need(all(v.offset is not None for v in node.outputs), f"where {node.name} looks depends on data")
    if node.tracked and _is_aten(node) and torch_private.signature(node.op).is_composite:
        # Its parts, and so its autograd nodes, may differ from size to size.
        need(not any(map(general.is_sized, node.inputs)), f"the sizes of {node.name} vary")
    if node.tracked and _is_aten(node) and ops.of(node.op).gates:
        named = layer_operands(node)
        steps = named["input"].spec.shape[named["batch_first"]] * named["num_layers"]
        need(steps * (1 + named["bidirectional"]) <= MAX_RECURRENT_STEPS, "its sequence is long")


def layer_operands(layer: Node) -> dict[str, Any]:
    """The operands by name, of a recurrent layer that can be taken apart into steps."""
    named = torch_private.bind(layer.op, layer.args, layer.kwargs)
    need("batch_first" in named, "its sequences are packed")
    if layer.op is torch.ops.aten.lstm.input:
        need(named["input"].spec.dtype is not torch.bfloat16, "its steps would round more often than oneDNN")
    return named


def _differentiates_with_float(node: Node) -> bool:
    """Whether its derivative may need a float that varies."""
    if not (node.tracked and _is_aten(node) and any(value.is_float for value in node.inputs)):
        return False
    dtypes = [value.spec.dtype for value in (*node.outputs, *node.writes) if value.spec]
    return any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)


def _is_aten(node: Node) -> bool:
    return isinstance(node.op, torch_private.Operator) and torch_private.signature(node.op).is_aten


def versioned_writes(node: Node) -> list[Value]:
    """The writes that version counters show. Batch norm updates its statistics behind their back."""
    is_declared = not _is_aten(node) or torch_private.signature(node.op).written
    return [value for value in node.writes if is_declared and value.versioned]


def _obstacle(node: Node, is_general: bool) -> str | None:
    """Why autograd cannot be shown a node on stand-ins."""
    if not _is_aten(node):
        return f"{node.name} has a backward pass of its own"
    is_functional = not node.writes and all(value.spec and value.base is value for value in node.outputs)
    if node.unsure and not (is_general and is_functional):  # whose results then define variables
        return f"the shape of {node.name} may depend on values"
    has_symbols = is_general or _differentiates_with_float(node)
    is_known = all(value.spec or (has_symbols and value.is_float) for value in node.inputs)
    return None if is_known else f"{node.name} takes a float that varies"


def _step_by_step(lstm: Node, tensors: dict[Value, Any]) -> Any:
    """With oneDNN, an LSTM would be one opaque operator."""
    named = layer_operands(lstm)
    x, states = ir.substitute((named["input"], named["hx"]), tensors.__getitem__)
    with torch.enable_grad():
        x, states = recurrent.lstm_operands(x, states, named["batch_first"])
    named |= {"input": x, "hx": states}

    def run() -> Any:
        torch_private.set_mkldnn_enabled(False)
        return evaluator.run_node(dataclasses.replace(lstm, args=(), kwargs=named), tensors)

    return signals.with_clean_up(
        run, functools.partial(torch_private.set_mkldnn_enabled, torch.backends.mkldnn.enabled)
    )


def lstm_saves_output(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the output comes straight from oneDNN's operator, which saves it."""
    lstm = torch.ops.aten.lstm.input
    output, _, _ = lstm(**torch_private.bind(lstm, args, kwargs) | {"dropout": 0.0})
    base = torch_private.view_base(output)
    maker = edge_of(output if base is None else base)
    return maker is not None and maker.node.name().startswith("MkldnnRnnLayer")


def saved_by_layer(output: torch.Tensor, results: list[torch.Tensor]) -> None:
    """Tells a tape that in eager these results come from one node, which has saved `output`."""


class _Run:
    """One run of a graph on stand-ins."""

    def __init__(self, graph: Graph, find_loop: FindLoop) -> None:
        self.graph, self.find_loop = graph, find_loop
        self.is_symbolic = graph.is_general or any(map(_differentiates_with_float, graph.nodes))
        self.recorder = GeneralRecorder() if self.is_symbolic else Recorder()
        self.steps: list[tuple[int, Node]] = []
        self.tensors: dict[Value, Any] = {}  # by the graph's own values
        self.saved: list[SavedTensor] = []
        self.versions: list[tuple[torch.Tensor, int | None]] = []  # of the saved tensors
        self.obstacles: dict[torch_autograd.Node, str] = {}
        self.layers: dict[torch_autograd.Node, list[Edge]] = {}
        self.loops: dict[torch_autograd.Node, LoopCall] = {}
        self.checked_by: dict[torch_autograd.Node, list[int]] = {}
        self.floats: dict[Value, Value] = {}
        self.first_edges: dict[int, Edge | None] = {}  # of views, by id
        with torch_private.outside_transforms():
            self.leaf = torch.empty((), device="cpu", requires_grad=True)

    def pack(self, tensor: torch.Tensor) -> int:
        value, counter = self.recorder.value(tensor), torch_autograd.version_counter(tensor)
        self.saved.append(SavedTensor(value, edge_of(tensor), counter, len(self.recorder.nodes)))
        self.versions.append((tensor, torch_private.version(tensor)))
        return len(self.saved) - 1

    def tape(self) -> Tape:
        graph, recorder, starts = self.graph, self.recorder, {}
        for value in graph.inputs:
            self.tensors[value] = recorder.stand_in(value)
            if value in graph.flagged or (
                value.spec and value.spec.requires_grad and value not in graph.detached
            ):
                starts[value] = self._give_history(self.tensors[value])
        evaluator.run_nodes(graph.nodes, self.tensors, lambda node, _: self._checked_step(node))
        histories: dict[Value, History] = {}
        for value in (*graph.inputs, *graph.outputs):
            if value.spec:
                self._note_history(self.tensors[value], histories)
        changed = {
            i for i, (tensor, version) in enumerate(self.versions) if torch_private.version(tensor) != version
        }
        nodes = recorder.take()
        outputs = [self._recorded(value) for value in graph.outputs]
        return Tape(
            nodes,
            outputs,
            starts,
            histories,
            self.saved,
            changed,
            self.obstacles,
            self.layers,
            self.loops,
            self.checked_by,
            self.floats,
            self.steps,
        )

    def _recorded(self, value: Value) -> Value:
        return self.recorder.value(self.tensors[value]) if value.spec else self.tensors[value]

    def _give_history(self, tensor: torch.Tensor) -> Edge:
        return Edge(linked(tensor, self.leaf).grad_fn, 0)

    def _note_history(self, tensor: torch.Tensor, histories: dict[Value, History]) -> None:
        edge, base = edge_of(tensor), torch_private.view_base(tensor)
        need(edge or not tensor.requires_grad, "it returns a view that was taken under no_grad")
        if base is not None:
            self._note_history(base, histories)
        histories[self.recorder.value(tensor)] = History(
            edge,
            torch_autograd.version_counter(tensor),
            None if base is None else self.recorder.value(base),
            is_rebased=self.first_edges.get(id(tensor), edge) != edge,
        )

    def _checked_step(self, node: Node) -> Any:
        self.steps.append((torch_autograd.next_creation_order(), node))
        start = len(self.recorder.nodes)
        with blamed_on(node):
            results = self._step(node)
            self.recorder.check()
            checks = sum(new.op is ir.expect for new in self.recorder.nodes[start:])
            need(checks == (node.op is ir.expect), f"{node.name} reads tensor values")
        return results

    def _step(self, node: Node) -> Any:
        if node.op is saved_by_layer:
            output, results = ir.substitute(node.args, self.tensors.__getitem__)
            return self._check_in([result.grad_fn for result in results], output)
        if node.op is torch_private.TensorBase.requires_grad_:  # of an input, whose stand-in got history
            return None
        if node.op is torch.ops.aten.detach_.default:  # of an input, whose stand-in got no history
            return self.tensors[node.args[0]]
        self.recorder.place = node.place
        if node.op is ir.data_of:
            return self.recorder.data_of(self.tensors[node.args[0]], self._copy(node).results)
        tensors = [self.tensors[value] for value in node.inputs if value.spec]
        changed = [value for value in (*node.outputs, *node.writes) if value.spec]
        is_tracked = node.tracked
        if _is_aten(node):
            is_tracked = node.mode.grad and bool(changed) and any(t.requires_grad for t in tensors)
        elif is_tracked and (results := self._loop(node)):
            return results
        obstacle = _obstacle(node, self.graph.is_general)
        if obstacle is None and (is_tracked or any(value.base is not value for value in node.outputs)):
            return self._run(node)
        need(not (is_tracked and node.writes), obstacle or "")
        torch_private.increment_version([self.tensors[value] for value in versioned_writes(node)])
        results = ir.substitute(self._copy(node).results, self.recorder.stand_in)
        for value, tensor in ir.pair_results(node.results, results) if is_tracked and obstacle else ():
            if value.spec and (value.spec.dtype.is_floating_point or value.spec.dtype.is_complex):
                self.obstacles[self._give_history(tensor).node] = obstacle or ""
        return results

    def _loop(self, node: Node) -> tuple[torch.Tensor, ...] | None:
        """Record a scan as its forward loop, which also returns what its backward pass needs."""
        args = ir.substitute(node.args[1:], self.tensors.__getitem__)
        self.recorder.uninstall()  # compiling the loop makes a tape of its own
        loop = self.find_loop(node, tuple([getattr(arg, "requires_grad", False) for arg in args]))
        self.recorder.install()
        if loop is None or (length := node.args[0]) < loop.min_length:
            return None
        scan = loop.forward.scan
        given = [getattr(arg, "spec", None) for arg in node.args[1:]]
        _, returned = general.scan_specs(scan, length, given)
        specs = [value.tensor for value in node.outputs[: scan.carried]] + returned[scan.carried :]
        values = tuple(Value(spec) for spec in specs)
        operands = ir.substitute(node.args, self._recorded)
        self.recorder.nodes.append(dataclasses.replace(node, op=loop.forward, args=operands, results=values))
        results = tuple(map(self.recorder.stand_in, values))
        saved = [self.pack((*args, *results)[position]) for position in loop.holders.positions]
        outputs = _Results.apply(tuple(results[i] for i in loop.outputs), *(args[i] for i in loop.inputs))
        variables = tuple(general.scan_variables(scan, given).values())
        self.loops[outputs[0].grad_fn] = LoopCall(loop, length, saved, variables)
        return results[: len(node.outputs)]

    def _copy(self, node: Node) -> Node:
        """Record a node as it is, without running it."""
        self.recorder.nodes.append(node.copy({value: self._recorded(value) for value in node.inputs}))
        return self.recorder.nodes[-1]

    def _run(self, node: Node) -> Any:
        self.recorder.answers, self.recorder.known = self._answers(node), node
        if self.is_symbolic:
            args, kwargs = ir.substitute(sizes.map_sizes((node.args, node.kwargs), symbolic), self._symbolic)
            node = dataclasses.replace(node, args=args, kwargs=kwargs)
        run = _step_by_step if node.op is torch.ops.aten.lstm.input else evaluator.run_node
        start = len(self.recorder.nodes)
        with on_sizes(node.name):
            result = run(node, self.tensors)
        for recorded in self.recorder.nodes[start:]:
            recorded.must_finish = node.must_finish
        self.recorder.answers, self.recorder.known = {}, None
        if ops.of(node.op).gates:
            result = self._as_one_layer(node, result)
        for value, tensor in ir.pair_results(node.results, result):
            found = self.recorder.value(tensor).tensor
            wanted = significant_strides(found.shape, value.tensor.strides)
            is_alike = significant_strides(found.shape, found.strides) == wanted
            need(is_alike, f"{node.name} lays out its result in more than one way")
            self.first_edges[id(tensor)] = edge_of(tensor)
        return result

    def _symbolic(self, value: Value) -> Any:
        return value if value.spec else symbolic_float(self.floats.setdefault(value, self.tensors[value]))

    def _as_one_layer(self, node: Node, results: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        """Each result of a recurrent layer depends on all its inputs, so its steps can stay in one part."""
        edges = [Edge(result.grad_fn, result.output_nr) for result in results]
        results = tuple(map(torch_autograd.with_own_node, results))
        self.layers.update((result.grad_fn, edges) for result in results)
        if node.op is torch.ops.aten.lstm.input and self._runs_on_onednn(node):
            self._check_in([edge.node for edge in edges], results[0])
        return results

    def _check_in(self, nodes: list[torch_autograd.Node], tensor: torch.Tensor) -> None:
        """Have these nodes raise if the tensor has been written, as if they had saved it."""
        index = self.pack(tensor.detach())
        self.checked_by.update((node, [index]) for node in nodes)

    def _runs_on_onednn(self, lstm: Node) -> bool:
        args, kwargs = ir.substitute((lstm.args, lstm.kwargs), self.tensors.__getitem__)
        with self.recorder.paused():
            return with_hook(lambda _: None, lstm_saves_output, args, kwargs)

    def _answers(self, node: Node) -> dict[Any, Any]:
        """An operator's results, where the trace tells what they look like. Zeros would make some raise."""
        known, outputs = torch_private.signature(node.op), node.outputs
        if known.written == (0,) and type(node.args[0]) is Value and not outputs:
            return {node.op: self.tensors[node.args[0]]}
        if not known.written and outputs and all(value.base is value for value in outputs):
            return {node.op: ir.substitute(node.results, self.recorder.zeros)}
        return {}
