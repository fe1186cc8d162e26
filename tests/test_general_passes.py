"""The graph passes on general graphs. They run with no `Conditions` entered, where comparing sizes raises."""

import torch

from jitspec.core import evaluator, general, passes, sizes
from jitspec.core.ir import Graph, Mode, Node, Value
from jitspec.core.tensor_spec import TensorSpec

aten = torch.ops.aten


def tensor(*shape):
    spec = TensorSpec(torch.Tensor, shape, (1,) * len(shape), torch.int64, torch.device("cpu"))
    return Value(spec)


def graph_of(inputs, nodes):
    return Graph(inputs, nodes, nodes[-1].outputs, Mode(False, False), is_general=True)


def test_sizes_with_equal_hints_are_neither_merged_nor_folded():
    n, m = sizes.Variable("n", 5).size, sizes.Variable("m", 5).size
    inputs, ranges, total = [tensor(n), tensor(m)], [tensor(n), tensor(m), tensor(n)], tensor(2 * n + m)
    nodes = [Node(aten.arange.default, value.spec.shape, {}, value) for value in ranges]
    graph = passes.optimise(graph_of(inputs, [*nodes, Node(aten.cat.default, (ranges,), {}, total)]))
    assert [node.op for node in graph.nodes] == [aten.arange.default, aten.arange.default, aten.cat.default]
    (result,) = evaluator.evaluate(graph, [torch.arange(2), torch.arange(3)])
    assert result.tolist() == [0, 1, 0, 1, 2, 0, 1]


def test_a_node_that_defines_a_variable_stays():
    x, nodes = tensor(), []
    for name in "ab":
        number = Value()
        number.integer = sizes.Variable(name, 4, from_data=True).size
        nodes.append(Node(aten._local_scalar_dense.default, (x,), {}, number))
    nodes.append(Node(aten.arange.default, (number.integer,), {}, tensor(number.integer)))
    graph = passes.optimise(graph_of([x], nodes))
    assert len(general.checks(graph).nodes) == 2
    assert evaluator.evaluate(graph, [torch.tensor(3)])[0].tolist() == [0, 1, 2]
