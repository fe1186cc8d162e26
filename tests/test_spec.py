"""`ArgumentSpec` is the one definition of a key: these hold it to a plain model, and the hit checks to it."""

import collections
import dataclasses
import math
import pickle

import pytest
import torch
from checks import counted
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree

import jitspec
from jitspec import ArgumentSpec, TensorSpec
from jitspec.core.spec import MAX_DEPTH

Pair = collections.namedtuple("Pair", "left right")
quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


@dataclasses.dataclass
class Record:
    value: object


def make_tensor(shape, dtype, transposed, requires_grad):
    tensor = torch.zeros(shape, dtype=dtype)
    return (tensor.t() if transposed else tensor).requires_grad_(requires_grad and dtype.is_floating_point)


tensors = st.builds(
    make_tensor,
    st.sampled_from([(), (2,), (2, 2), (0, 2)]),
    st.sampled_from([torch.float32, torch.int64]),
    st.booleans(),
    st.booleans(),
)
scalars = st.sampled_from([None, True, False, 0, 1, 2**70, 1.0, 0.0, -0.0, math.nan, "a", b"a", torch.int64])
trees = st.recursive(
    tensors | scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["a", "b", 1, True]), inner, max_size=2)
        | st.builds(Pair, inner, inner)
        | st.builds(Record, inner)
    ),
    max_leaves=6,
)


def mapped(tree, leaf):
    if isinstance(tree, Record):
        return Record(mapped(tree.value, leaf))
    if isinstance(tree, dict):
        return {key: mapped(item, leaf) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [mapped(item, leaf) for item in tree]
        return Pair(*items) if isinstance(tree, Pair) else type(tree)(items)
    return leaf(tree)


def model(tree):
    """Text that is equal exactly when structure and metadata are."""

    def describe(x):
        return (x.shape, x.stride(), x.dtype, x.requires_grad) if isinstance(x, torch.Tensor) else x

    return repr(mapped(tree, lambda x: {repr(describe(x))}))


def twin(x):
    if not isinstance(x, torch.Tensor):
        return float(repr(x)) if type(x) is float else x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).requires_grad_(x.requires_grad)


@st.composite
def neighbours(draw):
    """Two trees: unrelated, alike, or alike but for a few leaves."""
    first = draw(trees)
    near = mapped(first, lambda x: draw(tensors | scalars) if draw(st.integers(0, 4)) == 4 else twin(x))
    return first, draw(st.just(near) | st.just(mapped(first, twin)) | trees)


@quick
@given(trees, trees)
def test_flatten_then_rebuild_is_the_identity(first, second):
    leaves = []
    mapped((first, second), lambda x: leaves.append(x) if isinstance(x, torch.Tensor) else None)
    spec = ArgumentSpec.of(first, key=second)
    assert spec.tensors == tuple(map(TensorSpec.of, leaves))

    def identify(x):
        return id(x) if isinstance(x, torch.Tensor) else x

    assert repr(mapped(spec.rebuild(leaves), identify)) == repr(mapped(((first,), {"key": second}), identify))


@quick
@given(neighbours())
def test_specs_are_equal_exactly_when_structure_and_metadata_are(pair):
    first, second = map(ArgumentSpec.of, pair)
    assert (first == second) == (model(pair[0]) == model(pair[1])) == (not first.diff(second))
    assert first != second or hash(first) == hash(second)


@quick
@given(trees)
def test_a_spec_survives_pickling(tree):
    spec = ArgumentSpec.of(tree)
    copy = pickle.loads(pickle.dumps(spec))
    assert (copy, hash(copy), str(copy)) == (spec, hash(spec), str(spec))


@pytest.mark.parametrize("backend", ["replay", "native"])
@quick
@given(neighbours())
def test_the_hit_check_agrees_with_spec_equality(backend, pair):
    first, second = pair
    fast = jitspec.jit(lambda tree: None, backend=backend, warmup=0)
    counted(fast, first, expect="miss")
    counted(fast, first, expect="hit")
    counted(fast, second, expect="hit" if ArgumentSpec.of(first) == ArgumentSpec.of(second) else "miss")


def test_sizes_have_64_bits():
    small, large = (torch.zeros(1).expand(size) for size in (5, 2**32 + 5))
    assert ArgumentSpec.of(small) != ArgumentSpec.of(large)
    fast = jitspec.jit(lambda x: x.shape[0], warmup=0)
    assert [fast(small), fast(small), fast(large)] == [5, 5, 2**32 + 5]


def test_requires_grad_counts_only_under_grad_mode():
    plain, tracked = torch.zeros(2), torch.zeros(2, requires_grad=True)
    assert ArgumentSpec.of(plain) != ArgumentSpec.of(tracked)
    with torch.no_grad():
        assert ArgumentSpec.of(plain) == ArgumentSpec.of(tracked)


def test_diff_names_the_path_and_both_values():
    before, after = (ArgumentSpec.of(state=(None, torch.zeros(n, 32))) for n in (8, 16))
    assert before.diff(after) == ["state[1]: f32[8,32] -> f32[16,32]"]


def test_a_spec_is_immutable():
    with pytest.raises(AttributeError):
        ArgumentSpec.of(1).guards = ()


def test_classes_registered_with_pytree_are_flattened():
    class Wrapper:
        def __init__(self, x):
            self.x = x

    _pytree.register_pytree_node(Wrapper, lambda w: ([w.x], None), lambda items, _: Wrapper(*items))
    x = torch.zeros(2)
    spec = ArgumentSpec.of(Wrapper(x))
    assert spec.tensors == (TensorSpec.of(x),)
    assert spec.rebuild([x])[0][0].x is x


def nested(depth):
    tree = torch.ones(2)
    for _ in range(depth):
        tree = [tree]
    return tree


def innermost(tree):
    while isinstance(tree, list):
        tree = tree[0]
    return tree + 1


def test_nesting_up_to_the_limit_hits():
    fast = jitspec.jit(innermost, warmup=0)
    counted(fast, nested(MAX_DEPTH), expect="miss")
    assert counted(fast, nested(MAX_DEPTH), expect="hit").tolist() == [2, 2]


def test_cyclic_and_very_deep_arguments_run_eagerly():
    cycle = [torch.ones(2)]
    cycle.append(cycle)
    for tree, message in (cycle, "contains itself"), (nested(5000), "levels deep"):
        with pytest.raises(ValueError, match=message):
            ArgumentSpec.of(tree)
        assert counted(jitspec.jit(innermost), tree, expect="fallback").tolist() == [2, 2]
