"""The cache is keyed by `ArgumentSpec`: which calls share an entry, and that all readers of the key agree."""

import collections
import dataclasses
import enum
import inspect
import math
import random
import types
import warnings

import numpy as np
import pytest
import torch
from checks import counted, entries
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, ones
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

import jitspec
from jitspec import ArgumentSpec
from jitspec.backends.native import packed_key
from jitspec.cache import table
from jitspec.core.key import generalise, key_of
from jitspec.core.object_guards import MAX_SIZE

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
backends = pytest.mark.parametrize("backend", ["replay", "native"])
Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "red green")


@dataclasses.dataclass
class Record:
    value: object


class Opaque:
    pass


class Box:
    def __init__(self, value):
        self.value = value


class SlotBox:
    __slots__ = ("value",)
    __init__ = Box.__init__


def never_called(*args):
    raise AssertionError("a jitted call must run no code that the eager call does not")


for registered in (Box, SlotBox):
    _pytree.register_pytree_node(registered, never_called, never_called)

CONSTANTS = [None, True, 1, 2**70, 1.0, 0.0, -0.0, math.nan, "a", "ab", b"a", torch.int64]
CONSTANTS += [Colour.red, Colour.green, Opaque, Box, torch.Size([1]), slice(1)]
CONSTANTS += [torch.device(name) for name in ("cpu", "cpu:0", "meta")]
# A recipe names a leaf, or a node and its children, so that two calls can be built alike from new objects.
LEAVES = {
    "vector": lambda: ones(2),
    "longer": lambda: ones(3),
    "strided": lambda: ones(4)[::2],
    "integers": lambda: ones(2, dtype=torch.int64),
    "tracked": lambda: ones(2, requires_grad=True),
    "parameter": lambda: nn.Parameter(ones(2)),
    "row": lambda: ones(1, 2),
    "row of a wider matrix": lambda: ones(1, 9)[:, :2],
    "image": lambda: ones(2, 1, 2, 2),
    "channels-last image": lambda: ones(2, 1, 2, 2).to(memory_format=torch.channels_last),
    "rank 6": lambda: ones(2, 1, 1, 1, 1, 2),
    "array": lambda: np.ones(2),
    "object": Opaque,
    "function": lambda: lambda: None,
    "set": lambda: {1},
    **{repr(constant): lambda constant=constant: constant for constant in CONSTANTS},
}
NODES = {
    "tuple": tuple,
    "list": list,
    "deque": collections.deque,
    "dict": lambda items: dict(zip("abc", items, strict=False)),
    "reversed dict": lambda items: dict(zip("cba", items, strict=False)),
    "ordered": lambda items: collections.OrderedDict(enumerate(items)),
    "pair": lambda items: Pair(items[0], items[-1]),
    "record": lambda items: Record(items[0]),
    "box": lambda items: Box(items[0]),
    "slot box": lambda items: SlotBox(items[0]),
}
AGAIN = "the object that was built last"
leaves = st.sampled_from(list(LEAVES)[:11]) | st.sampled_from(list(LEAVES)) | st.just(AGAIN)
nodes = st.sampled_from(list(NODES))
recipes = st.recursive(leaves, lambda r: st.tuples(nodes, st.lists(r, min_size=1, max_size=3)), max_leaves=4)


def build(recipe, built):
    if recipe == AGAIN:
        return built[-1] if built else None
    if isinstance(recipe, str):
        obj = LEAVES[recipe]()
    else:
        name, children = recipe
        obj = NODES[name]([build(child, built) for child in children])
    built.append(obj)
    return obj


def mutate(draw, recipe):
    if draw(st.integers(0, 7)) == 7:
        return draw(recipes)
    return recipe if isinstance(recipe, str) else (recipe[0], [mutate(draw, child) for child in recipe[1]])


@st.composite
def similar_arguments(draw):
    """Two lists of three arguments: alike, alike but for a few parts, or alike but for an alias."""
    first = draw(st.lists(recipes, min_size=3, max_size=3))
    second = [mutate(draw, recipe) for recipe in first]
    if draw(st.integers(0, 3)) == 3:
        first, second = [first[0], first[0], first[2]], [first[0], AGAIN, first[2]]
    return [build(("tuple", each), []) for each in draw(st.permutations([first, second]))]


@st.composite
def call_of(draw, values):
    """Pass three values to `(a, b=None, c=None)`: by position, by keyword in any order, or not at all."""
    count = draw(st.sampled_from([3, 3, 3, 2]))
    positional = draw(st.integers(0, count))
    keywords = list(zip("abc"[:count], values, strict=False))[positional:]
    return values[:positional], dict(draw(st.permutations(keywords)))


def reads_nothing(a, b=None, c=None):
    return None


def reads_what_it_can(a, b=None, c=None):
    inner = a.value if isinstance(a, (Record, Box, SlotBox)) else a
    return inner + 1 if isinstance(inner, torch.Tensor) else len(b) if isinstance(b, list) else None


class Module(nn.Module):
    def forward(self, a, b=None, c=None):
        return None


def assert_shared_if_equal(fast, calls, specs):
    """An unrelated entry is predicted at first, so both the lookup and the prediction are put to the test."""
    (args, kwargs), (other_args, other_kwargs) = calls
    shared = specs[0] == specs[1]
    counted(fast, "unrelated", expect="miss")
    counted(fast, *args, **kwargs, expect="miss")
    for _ in range(3):
        counted(fast, *args, **kwargs, expect="hit")
    counted(fast, *other_args, **other_kwargs, expect="hit" if shared else "miss")
    for _ in range(2):
        counted(fast, "unrelated", expect="hit")
        counted(fast, *other_args, **other_kwargs, expect="hit")
        counted(fast, *args, **kwargs, expect="hit")
    assert [entry.assumptions.spec for entry in entries(fast)[1:]] == specs[: 1 if shared else 2]


@pytest.fixture(scope="module", autouse=True)
def pack_at_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "PACK_AFTER", 1)
        yield


@backends
@quick
@given(similar_arguments(), st.sampled_from([reads_nothing, reads_what_it_can]), st.booleans(), st.data())
def test_calls_share_an_entry_exactly_when_their_bound_specs_are_equal(backend, pair, function, grad, data):
    calls = [data.draw(call_of(values)) for values in pair]
    bound = [inspect.signature(function).bind(*args, **kwargs) for args, kwargs in calls]
    with torch.set_grad_enabled(grad):
        specs = [ArgumentSpec.of(*call.args, **call.kwargs) for call in bound]
        assert_shared_if_equal(jitspec.jit(function, backend=backend, warmup=0), calls, specs)


@quick
@given(similar_arguments(), st.data())
def test_a_modules_keywords_stay_keywords(pair, data):
    calls = [data.draw(call_of(values)) for values in pair]
    specs = [ArgumentSpec.of(*args, **kwargs) for args, kwargs in calls]
    assert_shared_if_equal(jitspec.jit(Module(), backend="replay"), calls, specs)


@backends
@pytest.mark.parametrize("first_is_aliased", [False, True])
@pytest.mark.parametrize("make", [lambda: ones(2), list, dict, Opaque, lambda: Record(1), lambda: np.ones(2)])
def test_one_object_twice_is_not_two_objects(make, first_is_aliased, backend):
    one = make()
    calls = [((one, one), {}), ((make(), make()), {})][:: 1 if first_is_aliased else -1]
    specs = [ArgumentSpec.of(*args) for args, _ in calls]
    assert specs[0] != specs[1]
    assert_shared_if_equal(jitspec.jit(reads_nothing, backend=backend, warmup=0), calls, specs)


@pytest.mark.parametrize(
    "extra",
    [lambda box: box, lambda box: [Box(box)] * 2, lambda _: {Opaque(): 1}, lambda _: [0] * (MAX_SIZE + 1)],
    ids=["itself", "children", "objects as keys", "too many"],
)
def test_a_registered_object_that_stores_what_has_no_spec_counts_by_its_type(extra):
    fast = jitspec.jit(lambda box: box.value + 1, backend="replay")
    for size, expected in (2, "miss"), (3, "miss"), (2, "hit"), (3, "hit"):
        box = Box(ones(size))
        box.extra = extra(box)
        assert counted(fast, box, expect=expected).tolist() == [2] * size
    assert ArgumentSpec.of(box).rebuild([box]) == ((box,), {})


def test_keywords_after_a_default_may_come_in_any_order():
    fast = jitspec.jit(lambda x, unused=0, a=0, *, b=0: x * a + b)
    counted(fast, ones(2), a=1, b=2, expect="miss")
    counted(fast, ones(2), b=2, a=1, expect="hit")


def test_an_alias_is_printed_compared_and_rebuilt():
    x, y = ones(2), ones(2)
    aliased = ArgumentSpec.of(a=x, b=x)
    assert str(aliased) == "a: f32[2], b: the same object as a"
    assert ArgumentSpec.of(a=x, b=y).diff(aliased) == ["b: an object of its own -> the same object as a"]
    _, kwargs = aliased.rebuild([x, y])
    assert kwargs["a"] is kwargs["b"] is x


# The three readers: guards, `key_of` and native code


@settings(quick, max_examples=300)
@given(similar_arguments(), st.booleans())
def test_the_readers_of_the_key_agree(pair, grad):
    packer, calls = packed_key.key_packer(), [((a, b), {"c": c}) for a, b, c in pair]
    with torch.set_grad_enabled(grad):
        first, second = [ArgumentSpec.of(*args, **kwargs) for args, kwargs in calls]
        assert [key_of(*call) for call in calls] == [first.key, second.key]
        packed, other = [packer.pack(*call) for call in calls]
    assert (first.key == second.key) == (first == second)
    if packed is not None and packed == other and packer.covers(first):
        assert first == second


@pytest.mark.parametrize("wrap", [lambda leaf: leaf, lambda leaf: {"key": Pair([leaf], None)}])
def test_packed_keys_tell_every_two_leaves_apart(wrap):
    packer, specs = packed_key.key_packer(), collections.defaultdict(set)
    for make in LEAVES.values():
        args = (wrap(make()),)
        specs[packer.pack(args, {})].add(ArgumentSpec.of(*args))
    covered = [group for packed, group in specs.items() if packed and any(map(packer.covers, group))]
    assert len(covered) > 20 and all(len(group) == 1 for group in covered)


def test_native_code_leaves_other_calls_to_python():
    cycle = []
    cycle.append(cycle)
    too_many = [None] * packed_key.MAX_OBJECTS
    for arg in (
        cycle,
        too_many,
        "a" * packed_key.MAX_WORDS,
        2**70,
        ones(2).to_sparse(),
        ones(2, device="meta"),
    ):
        assert packed_key.key_packer().pack((arg,), {}) is None


def test_tensors_that_are_not_plain_have_keys():
    class Subclass(torch.Tensor):
        __torch_function__ = classmethod(never_called)

    with warnings.catch_warnings(action="ignore"):
        nested = torch.nested.nested_tensor([ones(1), ones(2)])
    for tensor in (nested, ones(2).to_sparse(), ones(2, dtype=torch.cfloat).conj(), Subclass([1.0])):
        assert key_of((tensor,), {}) == ArgumentSpec.of(tensor).key


@pytest.mark.parametrize("transform", [lambda function: function, torch.vmap])
def test_symbolic_sizes_run_eagerly(transform):
    fast = jitspec.jit(lambda x: x + x)
    fast(ones(2))
    graph = make_fx(lambda x: transform(fast)(x), tracing_mode="symbolic")(ones(5, 4))
    assert torch.equal(graph(ones(3, 2)), 2 * ones(3, 2))


def test_a_function_mode_does_not_see_the_key_being_read():
    class Refusing(TorchFunctionMode):
        __torch_function__ = never_called

    x = ones(2)
    with Refusing():
        key = key_of((x,), {})
    assert key == ArgumentSpec.of(x).key


# The cache depends on the key


def three_sizes():
    fast = jitspec.jit(lambda x: x + x, backend="replay", dynamic=False)
    for size in (2, 3, 4):
        counted(fast, ones(size), expect="miss")
    return fast


def test_entries_are_stored_under_their_specs():
    stored = three_sizes().jitspec_cache._table.specialised
    assert stored.keys() == {ArgumentSpec.of(ones(size)).key for size in (2, 3, 4)}
    assert all(entry.assumptions.spec.key == key for key, (entry,) in stored.items())


@pytest.mark.parametrize("key", [None, (), ArgumentSpec.of(ones(3)).key])
def test_an_entry_is_found_only_by_its_key(monkeypatch, key):
    counted(three_sizes(), ones(2), expect="hit")
    fast = three_sizes()
    monkeypatch.setattr(table, "key_of", lambda args, kwargs: key)
    counted(fast, ones(2), expect="miss")


def test_guards_on_state_choose_among_the_entries_of_one_key():
    state = types.SimpleNamespace(gain=0)
    fast = jitspec.jit(lambda x: x * state.gain, warmup=0, dynamic=False)
    for state.gain in [0, 1, 2, *random.Random(0).choices(range(3), k=20)]:
        assert fast(ones(())) == state.gain
    assert jitspec.stats(fast).hits == 20 and len(fast.jitspec_cache._table.specialised) == 1


@backends
def test_a_varying_float_uses_the_general_key(backend):
    fast, rng = jitspec.jit(lambda x, t: x * t, backend=backend, dynamic=False), random.Random(0)
    for size in [2] * 5 + [3]:
        fast(ones(size), rng.random())
    stored = fast.jitspec_cache._table
    assert not stored.specialised
    assert stored.general.keys() == {generalise(ArgumentSpec.of(ones(size), 0.0).key) for size in (2, 3)}
    for size in rng.choices([2, 3], k=20):
        counted(fast, ones(size), rng.random(), expect="hit")
    counted(fast, ones(2), 1, expect="miss")


@pytest.mark.parametrize("other", [lambda _: None, lambda _: Colour.red, lambda x: x.device, Record, SlotBox])
def test_lookups_in_random_order_leave_python_once_each_key_is_known(monkeypatch, other):
    fast, inputs = (
        jitspec.jit(lambda x, _: x + x, warmup=0, dynamic=False),
        [ones(size) for size in range(2, 7)],
    )
    order = random.Random(0).choices(inputs, k=60)
    for x in order:
        fast(x, other(x))
    monkeypatch.setattr(table, "key_of", never_called)
    for x in order:
        assert counted(fast, x, other(x), expect="hit").shape == x.shape
    monkeypatch.undo()
    jitspec.clear(fast)
    counted(fast, x, other(x), expect="miss")


def test_records_whose_packed_keys_agree_find_their_own_entries():
    fast = jitspec.jit(lambda record: record.value + 1, warmup=0, dynamic=False)
    for size in random.Random(0).choices(range(2, 6), k=40):
        assert fast(Record(ones(size))).tolist() == [2] * size
    assert jitspec.stats(fast).hits == 36


def test_an_argument_that_cannot_be_traced_is_blamed_whatever_follows_it():
    fast, sparse = jitspec.jit(lambda x, step: x * step), ones(2).to_sparse()
    for step in range(60):
        counted(fast, sparse, step, expect="fallback")
    assert len(entries(fast)) == 1 and "keep differing" not in str(jitspec.explain(fast))
