"""The machine's part in general entries: variables, sizes, scratch memory, and what depends on work."""

import itertools

import pytest
import torch

from jitspec.backends import native
from jitspec.core import ir, sizes
from jitspec.core.ir import Diverged, Graph, Mode, Node, Value
from jitspec.core.sizes import Condition, Variable
from jitspec.core.tensor_spec import TensorSpec, contiguous_strides

aten = torch.ops.aten


def tensor(*shape, dtype=torch.float32):
    return Value(TensorSpec(torch.Tensor, shape, contiguous_strides(shape), dtype, torch.device("cpu")))


def integer(size):
    value = Value()
    value.integer = size
    return value


def node(op, *args, out, **flags):
    return Node(op, args, results=out, mode=Mode.current(), **flags)


def compiled(inputs, nodes, outputs, *conditions):
    graph = Graph(inputs, nodes, outputs, Mode.current(), is_general=True, conditions=conditions)
    program = native.compile_graph(graph)
    assert all(listing.text for listing in program.listings())
    return program


def of_ints(formula, *conditions):
    a, b = (Variable(name, hint, low=None).size for name, hint in (("a", 7), ("b", 3)))
    with sizes.Conditions():
        size = formula(a, b)
    out = integer(size)
    given = [Condition(condition(a, b), relation) for condition, relation in conditions]
    return compiled([integer(a), integer(b)], [node(ir.integer, size, out=out)], [out], *given).run


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a * a * b * a - 3 * a * b + b - 5,
        lambda a, b: a // b + 1000 * (a % b),
        lambda a, b: (a + 3) // -4 - (-9) // b,
        lambda a, b: sizes.largest(a * b, -2) + sizes.largest(a, b + 1),
    ],
)
def test_sizes_are_computed_as_python_does(formula):
    run = of_ints(formula)
    for pair in itertools.product(range(-9, 10), [-4, -3, -1, 1, 2, 5]):
        assert run(pair, None) == (formula(*pair),)


def test_an_int_that_the_machine_cannot_hold_is_refused():
    run = of_ints(lambda a, b: a * a + a // b)
    assert run((1 << 31, 1), None) == ((1 << 62) + (1 << 31),)
    for pair in [(1 << 32, 1), (1 << 63, 1), (-(1 << 63), -1), (1, 0), (True, 1), (1.0, 1)]:
        with pytest.raises(Diverged):
            run(pair, None)
    with pytest.raises(Diverged):
        of_ints(lambda a, b: a * (1 << 64))((1, 1), None)


@pytest.mark.parametrize("relation", [">=", "==", "!="])
def test_conditions_are_checked(relation):
    shift = int(relation == "!=")
    run = of_ints(lambda a, b: a + b, (lambda a, b: a - 2 * b - 1 + shift, relation))
    for a, b in itertools.product(range(-4, 5), repeat=2):
        if Condition(a - 2 * b - 1 + shift, relation).holds({}):
            assert run((a, b), None) == (a + b,)
        else:
            with pytest.raises(Diverged):
                run((a, b), None)


def test_a_call_defines_a_variable_from_data():
    n, k = Variable("n", 9).size, Variable("k", 4, from_data=True).size
    x, found, count = tensor(n), tensor(k, 1, dtype=torch.int64), integer(n - k)
    nodes = [
        node(aten.nonzero.default, x, out=found, unsure=True, may_fail=True),
        node(ir.integer, n - k, out=count),
    ]
    program = compiled([x], nodes, [found, count], Condition(5 - k, ">="))
    for ones in (2, 5):
        rows, zeros = program.run((torch.arange(20).lt(ones).float(),), None)
        assert (len(rows), zeros) == (ones, 20 - ones)
    for data in (torch.zeros(8), torch.ones(8), torch.ones(1), torch.ones(2, 2), torch.ones(8)[::2], None):
        with pytest.raises(Diverged):
            program.run((data,), None)
