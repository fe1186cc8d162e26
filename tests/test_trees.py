"""The cache key, `scan` and the precision policy agree on what a container is."""

import collections
import dataclasses

import pytest
import torch
from checks import counted
from test_scan import native_loops  # noqa: F401
from torch.utils import _pytree

import jitspec
from jitspec import ArgumentSpec, Precision, scan
from jitspec.core import trees

Pair = collections.namedtuple("Pair", "a b")


class Row(list):
    pass


class Table(dict):
    pass


@dataclasses.dataclass
class Record:
    a: torch.Tensor
    b: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: torch.Tensor
    b: torch.Tensor


class Registered:
    def __init__(self, a, b, name="pair"):
        self.a, self.b, self.name = a, b, name


class Slotted:
    __slots__ = ("a", "b", "name")
    __init__ = Registered.__init__


for cls in (Registered, Slotted):
    _pytree.register_pytree_node(cls, lambda r: ([r.a, r.b], r.name), lambda c, name, cls=cls: cls(*c, name))

# How to put two leaves into each kind of container, and the path of the second.
CONTAINERS = {
    "tuple": (lambda a, b: (a, b), "[1]"),
    "namedtuple": (Pair, ".b"),
    "torch's result": (lambda a, b: torch.return_types.max((a, b)), "[1]"),
    "list": (lambda a, b: [a, b], "[1]"),
    "list subclass": (lambda a, b: Row([a, b]), "[1]"),
    "deque": (lambda a, b: collections.deque([a, b], 5), "[1]"),
    "dict": (lambda a, b: {"a": a, "b": b}, "['b']"),
    "dict subclass": (lambda a, b: Table(a=a, b=b), "['b']"),
    "OrderedDict": (lambda a, b: collections.OrderedDict(a=a, b=b), "['b']"),
    "defaultdict": (lambda a, b: collections.defaultdict(list, a=a, b=b), "['b']"),
    "dataclass": (Record, ".b"),
    "frozen dataclass": (Frozen, ".b"),
    "registered": (Registered, "[1]"),
    "registered with slots": (Slotted, "[1]"),
}
MUTABLE = [n for n in CONTAINERS if n not in ("tuple", "namedtuple", "torch's result", "frozen dataclass")]
each_container = pytest.mark.parametrize("name", CONTAINERS)


def read(tree):
    if isinstance(tree, dict):
        return tree["a"], tree["b"]
    return (tree.a, tree.b) if hasattr(tree, "a") else (tree[0], tree[1])


def set_second(tree, value):
    if hasattr(tree, "b"):
        tree.b = value
    else:
        tree["b" if isinstance(tree, dict) else 1] = value


def assert_like(tree, model):
    assert type(tree) is type(model)
    for attribute in ("maxlen", "default_factory", "name"):
        assert getattr(tree, attribute, None) == getattr(model, attribute, None)


@each_container
def test_a_tree_is_taken_apart_and_put_together(name):
    make, path = CONTAINERS[name]
    leaves = []
    structure = trees.flatten(make(1, [2, None]), leaves)
    assert leaves == [1, 2] and trees.leaf_paths(structure, "x")[1] == f"x{path}[0]"
    rebuilt = trees.unflatten(structure, iter([3, 4]))
    assert read(rebuilt) == (3, [4, None])
    assert_like(rebuilt, make(1, 2))


@each_container
def test_the_key_finds_the_tensors(name):
    make, _ = CONTAINERS[name]
    a, b = torch.ones(2), torch.ones(3)
    spec = ArgumentSpec.of(make(a, b))
    assert [tuple(tensor.shape) for tensor in spec.tensors] == [(2,), (3,)]
    (rebuilt,), _ = spec.rebuild([a, b])
    assert type(rebuilt) is type(make(a, b)) and trees.are_identical(read(rebuilt), (a, b))


@pytest.mark.parametrize("jitted", [False, True])
@each_container
def test_scan_finds_the_tensors(native_loops, name, jitted):  # noqa: F811
    make, _ = CONTAINERS[name]

    def step(carry, x):
        (a, b), (u, v) = read(carry), read(x)
        return make(a + u, b * v), make(a, b)

    def run(init, xs):
        return scan(step, init, xs)

    run = jitspec.jit(run) if jitted else run
    for _ in range(4):
        init = make(torch.zeros(()), torch.ones(()))
        carry, ys = run(init, make(torch.ones(3), torch.full((3,), 2.0)))
        assert read(carry) == (3, 8) and [y.tolist() for y in read(ys)] == [[0, 1, 2], [1, 2, 4]]
        assert_like(carry, init)
        assert_like(ys, init)
    assert native_loops
    if jitted:
        assert jitspec.stats(run).hits


@each_container
def test_the_policy_finds_the_tensors(name):
    make, _ = CONTAINERS[name]

    def double(tree):
        a, b = read(tree)
        assert a.dtype is b.dtype is torch.bfloat16
        return make(a * 2, b * 2)

    fast = jitspec.jit(double, precision=Precision(torch.bfloat16, torch.float64))
    for expect in ("miss", "hit"):
        tree = make(torch.ones(()), torch.ones(()))
        result = counted(fast, tree, expect=expect)
        assert [(leaf.item(), leaf.dtype) for leaf in read(result)] == [(2, torch.float64)] * 2
        assert_like(result, tree)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("name", MUTABLE)
def test_scan_changes_the_container_that_its_step_changes(name, jitted):
    def step(carry, x):
        set_second(carry, read(carry)[1] + x)
        return carry, None

    def run(init):
        return scan(step, init, torch.ones(3))[0]

    run = jitspec.jit(run) if jitted else run
    for _ in range(4):
        kept = torch.zeros(())
        init = CONTAINERS[name][0](kept, torch.zeros(()))
        assert run(init) is init and read(init)[0] is kept and read(init)[1] == 3


@pytest.mark.parametrize("name", MUTABLE)
def test_the_policy_changes_the_container_that_its_target_changes(name):
    fast = jitspec.jit(lambda tree: set_second(tree, read(tree)[1] + 1), precision=Precision(torch.bfloat16))
    for _ in range(4):
        kept = torch.zeros(())
        tree = CONTAINERS[name][0](kept, torch.zeros(()))
        fast(tree)
        assert read(tree)[0] is kept and read(tree)[1] == 1


def test_a_set_is_a_leaf():
    tags = {"a", "b"}
    assert trees.flatten(tags, []) == trees.LEAF
    assert scan(lambda carry, x: (carry, x), tags, torch.ones(2))[0] is tags
    assert jitspec.jit(lambda x, s: s, precision=Precision(torch.bfloat16))(torch.ones(2), tags) is tags


def test_a_step_that_changes_a_context_is_told_so():
    with pytest.raises(ValueError, match="carry is a deque of length 1 made with 3, was made with 2"):
        scan(lambda c, x: (collections.deque(c, 3), x), collections.deque([torch.ones(2)], 2), torch.ones(4))
