"""The graph IR: its evaluator, verifier and printer, its passes, and `scan` as a node."""

import dataclasses

import pytest
import torch
from checks import assert_native, assert_same, entries
from programs import Program
from stateful_world import plain_scan
from torch import nn, randn

import jitspec
from jitspec import backends
from jitspec.backends.loop import CompiledLoop
from jitspec.core import ir, passes
from jitspec.core.evaluator import evaluate
from jitspec.core.verifier import InvalidGraph, verify


def recorded(function, *args):
    """The graph of a call as it was recorded. Its inputs are the tensors among `args`, in order."""
    fast = jitspec.jit(function, backend="replay", strict=True)
    fast(*args)
    return entries(fast)[0].recorded.graph


@pytest.mark.parametrize("seed", range(40))
def test_each_stage_evaluates_to_the_same_bits(seed):
    program = Program(seed)
    graph = recorded(program.function, *program.inputs(1))
    listing = str(graph)
    results = []
    for _, stage in passes.stages(graph):
        inputs = program.inputs(2)
        results.append((evaluate(stage, inputs), inputs))
    assert str(graph) == listing
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)
    inputs = program.inputs(2)
    eager = [value for value in program.function(*inputs) if not any(value is x for x in inputs)]
    torch.testing.assert_close(
        results[0], (list(dict.fromkeys(eager)), inputs), rtol=0, atol=0, equal_nan=True
    )


def test_a_pass_leaves_the_graph_that_it_is_given_alone():
    graph = recorded(lambda x: x.exp()[0] + x.exp()[1], randn(2, 3))
    bases = [value.base for node in graph.nodes for value in node.outputs]
    merged = passes.merge_duplicates(graph)
    assert len(merged.nodes) == len(graph.nodes) - 1
    assert bases == [value.base for node in graph.nodes for value in node.outputs]
    verify(graph)
    verify(merged)


def _outside_its_base(graph):
    graph.nodes[1].results.offset = 5


FAULTS = {
    "before it is defined": lambda graph: graph.nodes.reverse(),
    "a second time": lambda graph: graph.nodes.insert(1, graph.nodes[0]),
    "never defined": lambda graph: graph.outputs.append(ir.Value()),
    "outside its base": _outside_its_base,
    "does not list a write": lambda graph: setattr(graph.nodes[2], "writes", ()),
    "does not take": lambda graph: graph.nodes[0].kwargs.update(beta=1),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_the_verifier_names_what_is_broken(complaint):
    graph = recorded(lambda x: x.exp()[1].add_(1), randn(2, 3)).copy()
    verify(graph)
    FAULTS[complaint](graph)
    with pytest.raises(InvalidGraph, match=complaint):
        verify(graph)


def recurrence(scan, h, xs, w):
    return scan(lambda h, x: ((h @ w + x).tanh(), h * 2), h, xs, reverse=True)


def test_a_scan_is_a_node_that_holds_a_graph():
    args = randn(2, 3), randn(5, 2, 3), randn(3, 3)
    graph = passes.optimise(recorded(lambda *args: recurrence(jitspec.scan, *args), *args))
    (node,) = (node for node in graph.nodes if type(node.op) is ir.Scan)
    assert "reverse=True, body=graph(" in str(graph) and "aten.tanh" in str(graph)
    torch.testing.assert_close(tuple(evaluate(graph, args)), recurrence(plain_scan, *args), rtol=0, atol=0)
    node.op = dataclasses.replace(node.op, carried=0, scanned=2)
    with pytest.raises(InvalidGraph, match="other shapes"):
        verify(graph)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_scan_obeys_the_replay_back_end(monkeypatch, requires_grad):
    args = randn(2, 33), randn(9, 2, 33), (randn(33, 33) / 6).requires_grad_(requires_grad)
    for _ in range(4):  # so that the same step has native code
        recurrence(jitspec.scan, *args)
    monkeypatch.setattr(CompiledLoop, "__call__", None)
    fast = jitspec.jit(lambda *args: recurrence(jitspec.scan, *args), backend="replay")
    for _ in range(6):
        torch.testing.assert_close(fast(*args), recurrence(plain_scan, *args), rtol=0, atol=0)
    assert jitspec.stats(fast).hits == 5


class Tagger(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.recurrent, self.head = nn.Linear(3, 4), recurrent(4, 5, 2), nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.recurrent(self.embed(x).tanh())[0]).square().mean()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_the_operators_around_a_scan_compile_with_it_in_training(name, create_graph):
    model, twin = Tagger(getattr(jitspec.nn, name)).double(), Tagger(getattr(nn, name)).double()
    fast = jitspec.jit(model, strict=True)
    for _ in range(5):
        x, sides = randn(7, 2, 3, dtype=torch.float64), []
        for each in (fast, twin):
            weights = list(each.parameters())
            grads = torch.autograd.grad(each(x), weights, create_graph=create_graph)
            if create_graph:
                grads = torch.autograd.grad(sum(grad.square().sum() for grad in grads), weights)
            sides.append(grads)
        torch.testing.assert_close(*sides)
    program = assert_native(fast)
    assert len(program.loops) == 2 and len(program.backward) >= 4
    assert not any(each.left_to_torch for each in (*program.loops, *program.backward))


def test_entries_of_other_lengths_share_a_loop():
    fast = jitspec.jit(lambda *args: recurrence(jitspec.scan, *args), warmup=0)
    for length in (3, 4, 3, 4):
        args = randn(2, 3), randn(length, 2, 3), randn(3, 3)
        assert_same(fast(*args), recurrence(plain_scan, *args))
    first, second = (entry.native.loops[0] for entry in entries(fast))
    assert first is second


def test_another_back_end_serves_entries_backward_passes_and_loops(monkeypatch):
    native, asked = backends.choose("native"), set()

    class Spy:
        def __getattr__(self, name):
            asked.add(name)
            return getattr(native, name)

    monkeypatch.setitem(backends.NAMES, "spy", "spy")
    monkeypatch.setattr(backends, "choose", {"spy": Spy()}.get)
    fast = jitspec.jit(lambda *args: recurrence(jitspec.scan, *args)[1].sin(), backend="spy", warmup=0)
    fast(randn(2, 3), randn(5, 2, 3), randn(3, 3, requires_grad=True))
    assert asked == {"compile_trace", "compile_graph", "compile_loop"}
