"""Saved general entries: a loaded program takes any size within its conditions, from one recording."""

import copy
import json
import pickle
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checks import assert_same, entries
from saved_models import Decoder, decoder_arguments
from test_saved_files import edit
from test_varying_sizes import ON_INTS, ON_SIZES, TABLE, compare, rows
from torch import nn, randn

import jitspec
from jitspec import ProgramError
from jitspec.__main__ import main
from jitspec.saved import all_sizes

RECORDED, LATER = [11, 14], [23, 9, 40, 17]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def saved(path, target, arguments, lengths=RECORDED, **options):
    fast = jitspec.jit(target, backend="replay", **options)
    for n in lengths:
        fast(*arguments(n))
    jitspec.save(fast, path)
    return jitspec.load(path)


def follow(loaded, eager, arguments, lengths=LATER, whole=True):
    """The first call is recorded, and all others are hits, which end as native code."""
    for n in lengths:
        args = arguments(n)
        compare(loaded(*copy.deepcopy(args)), eager(*args))
    assert jitspec.stats(loaded)[:3] == (len(lengths) - 1, 1, 0), jitspec.explain(loaded)
    if len(lengths) > 2:
        (entry,) = entries(loaded)
        assert entry.native is not None, entry.not_native
        assert not (whole and entry.native.left_to_torch)


@pytest.mark.parametrize("name", ON_SIZES)
def test_python_that_computes_with_sizes(tmp_path, name):
    follow(saved(tmp_path, ON_SIZES[name], rows), ON_SIZES[name], rows, LATER[:2])


@pytest.mark.parametrize("name", ON_INTS)
def test_ints_in_arguments(tmp_path, name):
    function, arguments = ON_INTS[name]
    follow(saved(tmp_path, function, arguments), function, arguments, LATER[:2])


def scanned(h, xs):
    return jitspec.scan(lambda h, x: (torch.tanh(h + x), (h * 2).view(-1)), h, xs)


def half_on(n):
    return (torch.arange(2.0 * n) % 2 - 0.5,)


CASES = {
    "strides": lambda: (lambda x: x * 2 + x.sum(), lambda n: (randn(4, n)[:, -3:],)),
    "strides of one row": lambda: (lambda x: x * 2, lambda n: (randn(1, 4, n)[..., -3:],)),
    "length from an int": lambda: (lambda n, x: x + torch.ones(n + 1, 1), lambda n: (n, randn(n + 1, 6))),
    "mask": lambda: (lambda x: x[x > 0].softmax(0), half_on),
    "bound": lambda: (lambda x, n: x[: int(n.max())].softmax(0), lambda n: (TABLE, torch.tensor([3, n]))),
    "scan": lambda: (scanned, lambda n: (randn(n // 2, 4), randn(n, n // 2, 4))),
    "whole calls": lambda: (
        lambda x: torch.kron(x, TABLE[:2]).tanh() + torch.linspace(0, 1, len(x)).sum(),
        rows,
    ),
    "lstm": lambda: (nn.LSTM(4, 6), lambda n: (randn(n, 1, 4),)),
    "image": lambda: (
        nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.BatchNorm2d(3), nn.MaxPool2d(2)).eval(),
        lambda n: (randn(1, 2, n, n + 3),),
    ),
    "transformer": lambda: (
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        lambda n: (randn(n // 4, n, 8),),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_native_entry_serves_every_size(tmp_path, name):
    target, arguments = CASES[name]()
    follow(saved(tmp_path, target, arguments), target, arguments, whole=False)


def test_a_counter_and_a_growing_cache_carry_on(tmp_path):
    model = Decoder()
    loaded = saved(tmp_path, model, decoder_arguments, [3, 4, 5])
    copied, twin = pickle.loads(pickle.dumps(loaded)), copy.deepcopy(model)
    follow(loaded, model, decoder_arguments, [2, 7, 3, 9], whole=False)
    follow(copied, twin, decoder_arguments, [6, 2])
    assert loaded.position == model.position == 33 and loaded.keys.shape == model.keys.shape


def test_ints_in_nested_state(tmp_path):
    def make():
        state = types.SimpleNamespace(memory=(torch.zeros(2, 6), 5), shape=torch.Size([7, 6]), last=0)

        def step(x, n):
            keys, position = state.memory
            state.memory, state.last = (torch.cat([keys, x]), position + len(x)), n
            before, state.shape = state.shape, state.memory[0].shape
            return state.memory[0].sum(0) * position, before

        return step

    eager, arguments = make(), lambda n: (TABLE[:3], n)
    for n in RECORDED:
        eager(*arguments(n))
    follow(saved(tmp_path, make(), arguments), eager, arguments, LATER[:2])


def test_the_example_with_variables_still_opens():
    """Never save this program again: every later release must open it as it is."""
    loaded = jitspec.load(Path(__file__).parent / "data/format2-sizes")
    sums = [loaded(*decoder_arguments(n)).abs().sum().item() for n in (2, 9, 6)]
    assert sums == pytest.approx([8.636, 12.535, 19.257], abs=2e-3)  # from eager
    assert jitspec.stats(loaded)[:3] == (2, 1, 0) and entries(loaded)[0].native and loaded.position == 29


def test_a_size_outside_the_conditions_is_named(tmp_path):
    loaded = saved(tmp_path, lambda x, y: x + y + TABLE[: len(x)], lambda n: (randn(n, 6), randn(n, 6)))
    for n in LATER:
        loaded(randn(n, 6), randn(n, 6))
    for shapes, message in [
        ((65, 65), r"n0 = x.shape\[0\] is 65, and it needs n0 <= 64"),
        ((1, 1), r"n0 = x.shape\[0\] is 1, and it needs n0 >= 2"),
        ((5, 1), r"y is f32\[1,6\], was saved as f32\[n0,6\], and n0 = x.shape\[0\] is 5"),
    ]:
        with pytest.raises(ProgramError, match=message):
            loaded(*(randn(n, 6) for n in shapes))
    with pytest.raises(ProgramError, match=r"x is f32\[5,6\] \(strides"):
        loaded(randn(6, 5).t(), randn(5, 6))


def test_a_size_from_data_outside_the_conditions_has_no_effect(tmp_path):
    loaded = saved(tmp_path, lambda x: x[x.add_(1) > 1].sum(), half_on)
    for n in LATER:
        loaded(*half_on(n))
    x = torch.tensor([-1.0, 2, -1])
    with pytest.raises(ProgramError, match=r"it needs n1 >= 2, where n1 is given by aten\.index"):
        loaded(x)
    assert x.tolist() == [-1, 2, -1]


def test_a_general_entry_replaces_those_that_it_covers(tmp_path):
    def function(x):
        return x.sum(0) if len(x) > 4 else x.amax(0)

    loaded = saved(tmp_path, function, rows, [1, 11, 11, 14])
    assert repr(loaded).count("function(x") == 2
    loaded = saved(tmp_path, function, rows, [11, 11, 11, 14, 3])
    assert repr(loaded).count("function(") == 2 and "[11" not in repr(loaded)
    for n in (2, 4, 5, 11):
        assert_same(loaded(TABLE[:n]), function(TABLE[:n]))


def test_dynamic_true_takes_one_call_and_false_keeps_format_1(tmp_path):
    layer = nn.Linear(6, 3)
    follow(saved(tmp_path, layer, rows, [5], dynamic=True), layer, rows)
    saved(tmp_path, layer, rows, dynamic=False)
    assert json.loads((tmp_path / "program.json").read_text())["format"] == 1


def test_rehearsed_branches_are_general(tmp_path):
    def function(x, n):
        return x * n if torch.is_grad_enabled() else x.sum(0) + n

    loaded = saved(tmp_path, function, lambda n: (randn(n, 6), n))
    with torch.enable_grad():
        follow(loaded, function, lambda n: (randn(n, 6), n + 2), LATER[:2])


def test_state_that_has_left_the_conditions_is_stale(tmp_path):
    state = types.SimpleNamespace(count=3)
    fast = jitspec.jit(lambda x: x * state.count if state.count < 9 else x)
    for state.count in (3, 4):
        fast(TABLE)
    state.count = 10
    with pytest.raises(ProgramError, match="n0 <= 8 no longer holds"):
        jitspec.save(fast, tmp_path)


def test_inspect_shows_variables_and_conditions(tmp_path, capsys):
    saved(tmp_path, lambda x, n: x + TABLE[n : n + len(x)], lambda n: (randn(n, 6), n + 1))
    assert main(["inspect", str(tmp_path), "--graph"]) == 0
    shown = capsys.readouterr().out
    for part in ("format 2", "x: f32[n0,6], n: n1", "where n0 is x.shape[0], n1 is n", "n0 + n1 <= 64"):
        assert part in shown


def total(*terms):
    return {"sum": list(terms)}


N0 = {"name": "n0", "least": 2, "example": 14}
DOUBLING = [
    {"name": f"n{i}", "op": "max", "args": [total([1, f"n{i - 1}"]), total([-1, f"n{i - 1}"])]}
    for i in range(1, 60)
]


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("variables.0.name", "n0\nimport os", "is not a name"),
        ("variables.0.example", 2**40, "more than .* bytes"),
        ("variables.0.example", 1, "below its least value"),
        ("variables", [N0, *DOUBLING], "more than 10,000 parts"),
        ("variables", [N0, {"name": "q", "op": "**", "args": [2, total([1, "n0"])]}], "not an operation"),
        ("conditions", [{"size": "n0 - 1", "relation": ">="}], "expected int"),
        ("conditions", [{"size": total([1, "n0"]), "relation": "or exit() or"}], "not a relation"),
        ("conditions", [{"size": total([-1, "n0"]), "relation": ">="}], "examples do not meet it"),
        ("nodes.0.args.1.0", total([1, *["n0"] * 13]), "more than 12 factors"),
        ("nodes.0.args.1.0", total(*[[1, "n0"]] * 65), "more than 64 terms"),
        ("nodes.0.args.1.0", total([6, "n7"]), "'n7' is missing"),
        ("checks.2.expected.shape.0", 14, "nothing has given n0 a value"),
        ("result", total([1, "n0"]), "not valid here"),
    ],
)
def test_load_names_what_is_wrong_with_a_size(tmp_path, place, value, message):
    saved(tmp_path, lambda x: x.view(len(x) * 6) * 2, rows)
    edit(tmp_path, f"entries.0.{place}", value)
    with pytest.raises(ProgramError, match=message):
        jitspec.load(tmp_path)


def batch_norm(x, mean):
    return F.batch_norm(x, mean, mean.abs())


@pytest.mark.parametrize(
    ("function", "arguments", "outside"),
    [
        (batch_norm, lambda n: (randn(3, n), randn(n)), (randn(3, 900), randn(2))),
        (
            lambda x, y: x.as_strided(y.shape, (1,)) * y,
            lambda n: (randn(30), randn(n)),
            (randn(30), randn(99)),
        ),
    ],
)
def test_what_kernels_take_on_trust_is_checked_at_every_size(tmp_path, function, arguments, outside):
    """The file is true for its examples, but leaves out what it needs of other sizes."""
    saved(tmp_path, function, arguments)
    (entry,) = json.loads((tmp_path / "program.json").read_text())["entries"]
    edit(tmp_path, "entries.0.variables", [*entry["variables"], {**N0, "name": "other"}])
    edit(tmp_path, "entries.0.conditions", [])
    if function is batch_norm:
        edit(tmp_path, "entries.0.checks.3.expected.shape", [total([1, "other"])])
    loaded = jitspec.load(tmp_path)
    follow(loaded, function, arguments, [14, 9, 23], whole=False)
    with pytest.raises(ProgramError, match="it needs"):
        loaded(*outside)


def test_the_limit_on_bytes_holds_at_every_size(tmp_path):
    loaded = saved(tmp_path, lambda x, n: x.new_zeros(n, n), lambda n: (TABLE, n))
    for n in LATER:
        loaded(TABLE, n)
    with pytest.raises(ProgramError, match=all_sizes.LIMIT):
        loaded(TABLE, 2**20)
