"""Saving and loading: a loaded program does what the original does, as native code."""

import copy
import dataclasses
import enum
import functools
import pickle
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, counted, entries
from saved_models import Answer, Pair, sample_arguments, save_sample
from stored_objects import Box
from torch import nn

import jitspec
from jitspec import ProgramError

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def reload(tmp_path):
    def save_and_load(fast):
        jitspec.save(fast, tmp_path / "modèle 1")
        return jitspec.load(tmp_path / "modèle 1")

    return save_and_load


def recorded(target, *calls, **options):
    fast = jitspec.jit(target, strict=True, **options)
    for args in calls:
        fast(*args)
    return fast


def follow(loaded, eager, calls, whole=False):
    """Both get the same calls and seeds. The loaded program ends on a native hit, and never falls back."""
    for seed, args in enumerate(calls):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        torch.manual_seed(seed)
        got = counted(loaded, *ours, expect="hit") if seed == len(calls) - 1 else loaded(*ours)
        after = torch.rand(1)
        torch.manual_seed(seed)
        assert_same((got, ours, after), (eager(*theirs), theirs, torch.rand(1)))
    assert jitspec.stats(loaded).fallbacks == 0
    assert_native(loaded, whole)


def test_workloads_run_natively_in_a_process_without_their_source(tmp_path):
    workloads = pytest.importorskip("bench.workloads")
    for name, build in workloads.LATENCY.items():
        module, args = build()
        jitspec.save(recorded(module.eval(), args), tmp_path / name)
        torch.save((args, module(*args)), tmp_path / name / "call.pt")
    save_sample(tmp_path / ".sample")
    script = """if True:
        import pathlib, sys, types, torch, jitspec
        from jitspec.frontend.wrappers import caches_of
        for path in pathlib.Path().glob("[a-z]*"):
            loaded, (args, want) = jitspec.load(path), torch.load(path / "call.pt")
            for _ in range(4):
                torch.testing.assert_close(loaded(*args), want)
            (entry,) = caches_of(loaded)[0].entries
            assert jitspec.stats(loaded)[:3] == (3, 1, 0), path
            assert entry.native.groups and not entry.native.left_to_torch, path
        loaded, state = jitspec.load(".sample"), (torch.ones(2, 8), torch.ones(2, 8))
        answer = loaded(torch.arange(8).view(2, 4), state, scale=0.5)
        assert type(answer) is types.SimpleNamespace and answer.state._fields == ("h", "c")
        loaded(torch.arange(8).view(2, 4), answer.state, scale=0.5)
        assert not {"bench", "saved_models"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-I", "-c", script], cwd=tmp_path, check=True)


def test_format_1_still_opens():
    """Never save this program again: every later release must open it as it is."""
    loaded = jitspec.load(ROOT / "tests/data/format1")
    answers = [loaded(*sample_arguments(sign), scale=0.5) for sign in (1, -1) * 3]
    sums = [t.abs().sum().item() for answer in answers[-2:] for t in (answer.scores, *answer.state)]
    assert sums == pytest.approx([121.211, 9.356, 23.614, 121.211, 9.356, 4.4], abs=2e-3)  # from eager
    assert answers[0].extras["label"] == "größe" and loaded.calls == 9
    assert_native(loaded, whole=False)


def test_state_branches_and_classes_together(tmp_path):
    model, loaded = save_sample(tmp_path), jitspec.load(tmp_path)
    for sign in (1, -1, -1, 1, 1, -1, 1, -1):
        got, want = (each(*sample_arguments(sign), scale=0.5) for each in (loaded, model))
        assert (type(got), type(got.state), got.extras) == (
            Answer,
            Pair,
            pytest.approx(want.extras, abs=1e-5),
        )
        assert_same((got.scores, got.state, loaded.calls), (want.scores, want.state, model.calls))
    assert jitspec.stats(loaded)[:3] == (6, 2, 0) and all(entry.native for entry in entries(loaded))
    assert loaded.head.weight is loaded.embed.weight
    assert set(loaded.state_dict()) <= set(model.state_dict())


class Mode(enum.Enum):
    FAST = "fast"


def write_into(cache, x):
    cache["k"] = cache["k"] + x
    cache["seen"].append(x * 2)
    return x.add_(1)


def nested_scan(h, xs):
    def outer(h, row):
        h, ys = jitspec.scan(lambda h, x: (h * 0.5 + x, h), h, row, reverse=True)
        return h, ys.sum(0)

    return jitspec.scan(outer, h, xs)


X = torch.linspace(-1, 2, 12).view(3, 4)
FUNCTIONS = {
    "random": (lambda x: F.dropout(x) + torch.randn_like(x) + torch.randint(5, (4,)), X),
    "item": (lambda x: (x / (x.max().item() + 1), x.sum().item(), x[0].tolist()), X),
    "float branch": (lambda x: x + 1 if x.sum() else x - 1, X),
    "integer as a size": (lambda x, n: x[: int(n)] * 2, X, torch.tensor(2)),
    "mask": (lambda x: x[x > 0] * 2, X),
    "one_hot": (lambda i: F.one_hot(i, 5).float() + 1, torch.tensor([1, 4])),
    "tensor of tensors": (lambda x: torch.tensor([x[0, 0], x[1, 1]]) * 2, X),
    "constants": (lambda x: (x + torch.arange(4).sin(), torch.tensor([1, 2]), -0.0, float("inf")), X),
    "views": (lambda x: (x.t()[1:], x.data.as_strided((2, 2), (1, 2)) * 2), X),
    "dicts": (lambda d: {"sum": d["a"] + d[1][0], (1, 2): [d["a"]]}, {"a": X, 1: [X + 1]}),
    "argument writes": (write_into, {"k": X + 1, "seen": []}, X),
    "complex": (lambda x: torch.fft.irfft(torch.fft.rfft(x).conj() * 2j), X),
    "istft": (lambda x: torch.istft(x[:3] * 1j, 4, 2, window=torch.ones(4)), X),
    "array": (lambda a: torch.from_numpy(a) * 2, X.numpy()),
    "nested scan": (nested_scan, X[0].clone(), torch.stack([X, X + 1])),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(reload, name):
    function, *args = FUNCTIONS[name]
    follow(reload(recorded(function, copy.deepcopy(args))), function, [args] * 4)


MODULES = {
    "lstm": lambda: (nn.LSTM(4, 6, 2, bidirectional=True, proj_size=2), torch.randn(3, 2, 4)),
    "own gru": lambda: (jitspec.nn.GRU(4, 6, 2), torch.randn(3, 2, 4)),
    "transformer": lambda: (
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        torch.randn(2, 3, 8),
    ),
    "running statistics": lambda: (nn.BatchNorm1d(4), torch.randn(5, 4)),
    "bags": lambda: (nn.EmbeddingBag(9, 4), torch.tensor([[1, 2], [3, 8]])),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules(reload, name):
    module, x = MODULES[name]()
    loaded = reload(recorded(module, [x], [x]))
    follow(loaded, module, [[x]] * 4)
    assert_same(dict(loaded.state_dict()), {key: module.state_dict()[key] for key in loaded.state_dict()})


def test_precision(reload):
    fast = recorded(nn.Linear(4, 4), [X], precision=jitspec.Precision(torch.bfloat16, torch.float32))
    loaded = reload(fast)
    follow(loaded, fast, [[X]] * 4)
    assert loaded.weight.dtype is torch.float32


def test_autocast_is_part_of_the_spec(reload):
    model = nn.Linear(4, 4)
    with torch.autocast("cpu"):
        loaded = reload(recorded(model, [X]))
        follow(loaded, model, [[X]] * 4)
    with pytest.raises(ProgramError, match="autocast is None, was saved as bfloat16"):
        loaded(X)


def test_globals_and_closures(reload):
    layer = nn.Linear(4, 4)

    def function(x):
        return layer(x) + X

    loaded = reload(recorded(function, [X + 1]))
    follow(loaded, function, [[X * 2]] * 4, whole=True)
    assert list(loaded.state_dict()) == ["layer.weight", "layer.bias"]


class Decorated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    @jitspec.jit
    def forward(self, x):
        return self.layer(x)

    @jitspec.jit
    def step(self, x, h):
        return self.layer(x) + h


def test_methods_take_the_weights_of_the_instance_given(reload):
    first, second = Decorated(), Decorated()
    first(X), first.step(X, X + 1)
    follow(reload(second), second.layer, [[X]] * 4, whole=True)
    loaded = reload(second.step)
    follow(loaded, lambda x, h: second.layer(x) + h, [[X, X + 1]] * 4, whole=True)
    assert_same(counted(loaded, h=X + 1, x=X, expect="hit"), second.layer(X) + X + 1)
    assert list(loaded.state_dict()) == ["layer.weight", "layer.bias"]


def test_keywords_in_any_order(reload):
    class Scaled(nn.Module):
        def forward(self, x, *, mode, shift):
            return x * 2 + shift if mode is Mode.FAST else x

    fast = jitspec.jit(Scaled())
    fast(shift=3, x=X, mode=Mode.FAST)
    loaded = reload(fast)
    assert_same(loaded(X, mode=Mode.FAST, shift=3), X * 2 + 3)
    with pytest.raises(ProgramError, match="shift is 4, was saved as 3"):
        loaded(X, mode=Mode.FAST, shift=4)


def test_keywords_that_the_signature_does_not_show(reload):
    @functools.wraps(lambda *args, **kwargs: None)
    def scaled(x, *, gain, shift):
        return x * gain + shift

    fast = jitspec.jit(scaled)
    fast(X, shift=3, gain=2)
    loaded = reload(fast)
    assert_same(loaded(X, shift=3, gain=2), X * 2 + 3)
    assert_same(loaded(X, gain=2, shift=3), X * 2 + 3)


def test_records_as_arguments(reload):
    @dataclasses.dataclass(slots=True)
    class Batch:
        x: torch.Tensor
        gain: int

    loaded = reload(recorded(lambda batch: Batch(batch.x * batch.gain, 1), [Batch(X, 2)]))
    for batch in [Batch(X, 2), types.SimpleNamespace(x=X, gain=2)] * 3:
        got = loaded(batch)
        assert type(got) is types.SimpleNamespace and got.gain == 1 and torch.equal(got.x, X * 2)
    assert_native(loaded)
    with pytest.raises(ProgramError, match=r"batch\.gain is 3, was saved as 2"):
        loaded(Batch(X, 3))


def test_floats_that_varied_stay_inputs(reload):
    def function(x, rate):
        return F.leaky_relu(x * (1 - rate), rate)

    loaded = reload(recorded(function, *([X, i / 7] for i in range(1, 7))))
    follow(loaded, function, [[X, i / 13] for i in range(1, 10)])


def test_numpy_scalars_that_did_not_vary_are_checked(reload):
    calls = [[X, np.int64(i)] for i in range(6)]
    loaded = reload(recorded(lambda x, count: x * len(range(count)), *calls, *calls))
    for x, count in calls * 3:
        assert_same(loaded(x, count), x * int(count))


def test_floats_that_did_not_vary_are_checked(reload):
    fast = recorded(lambda x, rate: x * round(rate), *([X, i + 0.25] for i in range(6)))
    for i in range(6):
        fast(X, i + 0.25)
    loaded = reload(fast)
    for i in list(range(6)) * 3:
        assert_same(loaded(X, i + 0.25), X * i)
    with pytest.raises(ProgramError, match=r"rate is 9\.25"):
        loaded(X, 9.25)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.state, self.history, self.flag = None, [torch.zeros(3, 4)], False
        self.register_buffer("cache", torch.zeros(2, 3, 4))
        self.register_buffer("last", torch.zeros(3, 4))
        self.first_row, self.noise = self.cache[0], torch.Generator().manual_seed(1)

    def forward(self, x):
        h, c = self.state or (x * 0, x * 0)
        self.state, self.flag = (h + x, c - self.last), True
        self.history[0] = self.history[0] + self.first_row
        self.cache.add_(x + torch.rand(4, generator=self.noise))
        self.last = h * 2
        return h + c + self.history[0]


def test_state_carries_on_and_never_reaches_the_file(reload, tmp_path):
    model = Stateful()
    loaded = reload(recorded(model, [X], [X], [X]))
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    follow(loaded, model, [[X + i] for i in range(4)])
    loaded.state = model.state = None
    for _ in range(2):
        assert_same(loaded(X), model(X))
    assert before == {path: path.read_bytes() for path in before}
    assert (
        next(path for path in before if path.suffix == ".safetensors").name
        in Path("/proc/self/maps").read_text()
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loaded: pickle.loads(pickle.dumps(loaded))])
def test_a_copy_has_its_own_state(reload, duplicate):
    model = nn.BatchNorm1d(4)
    loaded = reload(recorded(model, [X]))
    follow(duplicate(loaded), model, [[X]] * 4)
    assert loaded.num_batches_tracked == 1


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total.add_(torch.rand(()))
        return x * self.total * {0: 1, 1: 2, 2: 3}[int(x[0, 0])]


def test_effects_happen_once_and_not_at_all_on_an_unrecorded_branch(reload):
    model, calls = Gate(), [[X * 0], [X * 0 + 1]]
    loaded = reload(recorded(model, *calls))
    follow(loaded, model, calls * 4)
    random_state = torch.get_rng_state()
    with pytest.raises(ProgramError, match="branch"):
        loaded(X * 0 + 2)
    assert loaded.total == model.total and torch.equal(random_state, torch.get_rng_state())


def test_dispatch_and_the_nearest_entry(reload):
    def function(x, state):
        return x + state[0] * state[1]

    calls = [[torch.randn(n, 4), (torch.randn(n, 4), torch.randn(n, 4))] for n in (1, 8)]
    loaded = reload(recorded(function, *calls))
    follow(loaded, function, calls * 4, whole=True)
    x, (h, _) = calls[1]
    with pytest.raises(ProgramError, match=r"state\[1\] is f32\[3,4\], was saved as f32\[n0,4\], .* is 8"):
        loaded(x, (h, X))
    with pytest.raises(ProgramError, match="state is a list, was saved as a tuple"):
        loaded(x, [h, h])
    with jitspec.disable():
        assert_same(loaded(x, (h, h)), x + h * h)


def test_an_argument_of_a_registered_pytree_class(reload):
    loaded = reload(recorded(lambda box: box.content + 1, [Box(X)]))
    for _ in range(4):
        assert_same(loaded(Box(X * 2)), X * 2 + 1)
    with pytest.raises(ProgramError, match=r"box\.content is f32\[1,4\], was saved as f32\[3,4\]"):
        loaded(Box(X[:1]))


def test_errors_of_operators_come_through(reload):
    loaded = reload(recorded(nn.Embedding(4, 2), [torch.tensor([1])]))
    for _ in range(4):
        loaded(torch.tensor([2]))
    with pytest.raises(IndexError):
        loaded(torch.tensor([4]))


def test_only_entries_that_hold_now_are_saved(reload):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    fast = recorded(model, [X], [X[:1]])
    model.eval()
    with pytest.raises(ProgramError, match="training is no longer True"):
        reload(fast)
    fast(X)
    model[0].weight = nn.Parameter(torch.eye(4))
    loaded = reload(fast)
    follow(loaded, model, [[X]] * 4, whole=True)
    with pytest.raises(ProgramError, match="no saved entry"):
        loaded(X[:1])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_recording_and_loading_in_other_modes(reload, mode):
    model = nn.GRUCell(4, 4)
    fast = jitspec.jit(model)
    with mode():
        fast(X, fast(X, X + 1))
        loaded = reload(fast)
        for _ in range(4):
            got = loaded(X, X + 1)
    assert_same(got, model(X, X + 1))
    assert_native(loaded)
    with torch.enable_grad(), pytest.raises(ProgramError, match="no gradients"):
        loaded(X, nn.Parameter(X + 1))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def test_refusals_say_why(reload, tmp_path):
    log, box = [], types.SimpleNamespace(count=0)

    def counts(x):
        box.count += 1
        return x + 1

    refused = {
        "no recorded call. Call it": jitspec.jit(torch.sin),
        "appends to log": recorded(lambda x: log.append(x + 1), [X]),
        r"box\.count is no longer": recorded(counts, [X]),
        "cannot be an argument": recorded(lambda f, x: f(x), [nn.Tanh(), X]),
        "ran eagerly": jitspec.jit(lambda x: x + x.data_ptr()),
        "forward is not jitted": nn.Sequential(Decorated()),
    }
    refused["ran eagerly"](X)
    with torch.enable_grad():
        refused["under torch.no_grad"] = recorded(lambda x: Doubled.apply(x), [nn.Parameter(X)])
    for reason, fast in refused.items():
        with pytest.raises(ProgramError, match=reason):
            reload(fast)
    with pytest.raises(TypeError, match="not jitted"):
        reload(nn.Tanh())
    assert not list(tmp_path.iterdir())
