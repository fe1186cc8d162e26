"""`jit(model, precision=...)` computes as a copy of the model in that type does."""

import collections
import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import assert_native, counted, entries
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import jitspec
from bench import workloads
from jitspec import Precision, scan

BF16 = torch.bfloat16
POLICY = Precision(BF16, torch.float32)
X = torch.linspace(-1, 1, 8).view(2, 4)


def cast(tree, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype, copy=True) if t.is_floating_point() else t, tree)


def converted(model, dtype=BF16):
    """The reference: a copy that stores `dtype`."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if not isinstance(module, nn.BatchNorm2d) or dtype is torch.float64:
            module._apply(lambda t: cast(t, dtype), recurse=False)
    return model


def jit(model, precision=POLICY):
    """Replay runs torch's own kernels, so its results can be compared tightly."""
    return jitspec.jit(model, precision=precision, backend="replay", strict=True)


def each_path(fast, *args, **kwargs):
    """The results of a miss, a hit and an eager call."""
    yield counted(fast, *args, expect="miss", **kwargs)
    yield counted(fast, *args, expect="hit", **kwargs)
    with jitspec.disable():
        result = fast(*args, **kwargs)
    yield result


def casts_in(fast):
    nodes = entries(fast)[-1].trace.graph.nodes
    return sum(node.op is torch.ops.aten._to_copy.default for node in nodes)


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("positions", torch.randn(16, 4))

    def forward(self, x):
        return self.linear(x + self.positions[: len(x)])


# The large models are built as the benchmarks build them, in sizes that keep the test quick.
MODELS = workloads.LATENCY | workloads.HEAVY | workloads.TRAINING | workloads.VARIED
MODELS |= {
    "lstm_loop": lambda: workloads.lstm_loop(3),
    "encoder_large": lambda: (workloads.encoder(48, 12, 1), (torch.randn(1, 8, 48),)),
    "elementwise_chain": lambda: (workloads.ElementwiseChain(), workloads.pair(8, 8)),
    "wave_chain": lambda: (workloads.WaveChain(), workloads.pair(8, 8)),
    "conv_batch": lambda: (workloads.conv_pair(4, 8), (torch.randn(2, 4, 8, 8),)),
    "train_norm_lstm": lambda: (
        workloads.TimeLoop(workloads.LSTMCell(8, nn.LayerNorm)),
        (torch.randn(3, 2, 8), workloads.pair(2, 8)),
    ),
    "positional": lambda: (Positional(), (X,)),
    "torch_lstm": lambda: (nn.LSTM(4, 4), (X,)),
    "transformer": lambda: (nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), (X,)),
}


def outcome(module, call, args):
    """Outputs, and gradients if there are any."""
    outputs = cast(tree_leaves(call(*args)), torch.float32)
    if not any(out.requires_grad for out in outputs):
        return outputs, []
    loss = sum((out * torch.arange(out.shape[-1]).cos()).sum() for out in outputs)
    return outputs, torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", MODELS)
def test_models_match_a_converted_copy(name, training):
    model, args = MODELS[name]()
    reference = converted(model.train(training))
    fast = jit(model)
    with torch.set_grad_enabled(training):
        for _ in range(2):
            got = outcome(model, fast, copy.deepcopy(args))
            want = outcome(reference, reference, cast(args, BF16))
            assert_close(got, cast(want, torch.float32))
        with jitspec.disable():
            assert_close(outcome(model, fast, copy.deepcopy(args)), got)
    assert jitspec.stats(fast)[:3] == (1, 1, 0)
    assert BF16 not in {tensor.dtype for tensor in model.state_dict().values()}


@pytest.mark.parametrize("dtype", [torch.float16, BF16, torch.float64])
@pytest.mark.parametrize("name", ["lstm_step", "cnn", "positional"])
def test_it_runs_as_native_code(name, dtype):
    model, args = MODELS[name]()
    fast = jitspec.jit(model.eval(), precision=Precision(dtype), warmup=0)
    with torch.no_grad():
        fast(*args)
        got, want = counted(fast, *args, expect="hit"), converted(model, dtype)(*cast(args, dtype))
    assert_close(got, want, atol=8 * torch.finfo(dtype).eps, rtol=8 * torch.finfo(dtype).eps)
    assert_native(fast)


@pytest.mark.parametrize("name", ["positional", "torch_lstm"])
def test_the_original_is_not_changed(name):
    model, args = MODELS[name]()
    before, state = [dict(vars(m)) for m in model.modules()], copy.deepcopy(model.state_dict())
    versions = [t._version for t in model.state_dict().values()]
    list(each_path(jit(model), *args))
    for module, attributes in zip(model.modules(), before, strict=True):
        assert vars(module).keys() == attributes.keys()
        assert all(vars(module)[key] is value for key, value in attributes.items())
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert versions == [t._version for t in model.state_dict().values()]
    assert tree_leaves(model(*args))[0].dtype is torch.float32


def test_it_reads_the_model_live_and_only_what_it_needs():
    model = Positional()
    fast = jit(model)
    fast(X)
    model.linear.weight.data.mul_(2)
    model.positions, model.step = torch.randn(16, 4), 7
    assert_close(counted(fast, X, expect="hit"), converted(model)(X.to(BF16)).float())
    model.linear = nn.Tanh()
    assert_close(jitspec.jit(model, precision=POLICY)(X), converted(model)(X.to(BF16)).float())
    with jitspec.disable():
        assert_close(fast(X), converted(model)(X.to(BF16)).float())


class Tree(nn.Module):
    def __init__(self, child=None):
        super().__init__()
        self.linear, self.child = nn.Linear(4, 4), child

    def forward(self, x):
        return self.linear(x if self.child is None else self.child(x))


class DecoratedTree(Tree):
    forward = jit(Tree.forward)


ROOTS = {
    "same class": lambda: jit(Tree(Tree())),
    "jitted child": lambda: jit(Tree(jitspec.jit(Tree()))),
    "child with a policy": lambda: jit(Tree(jit(Tree(), Precision(torch.float16, torch.float64)))),
    "decorated": lambda: DecoratedTree(DecoratedTree()),
    "bound method": lambda: jit(Tree(Tree()).forward),
    "forward": lambda: jit(Tree(Tree())).forward,
}


@pytest.mark.parametrize("kind", ROOTS)
def test_casts_happen_only_at_the_root(kind):
    fast, seen = ROOTS[kind](), []
    child = getattr(getattr(fast, "__wrapped__", None), "__self__", fast).child
    child.register_forward_hook(
        lambda m, args, out: seen.append((args[0].dtype, out.dtype, m.linear.bias.dtype))
    )
    assert [out.dtype for out in each_path(fast, X)] == [torch.float32] * 3
    assert seen == [(BF16,) * 3] * 3
    assert casts_in(fast) == 1 + 4 + 1  # the input, the parameters, the output


def test_a_weight_is_cast_once_however_often_it_is_used():
    model, args = workloads.lstm_loop(3)
    fast = jit(model, Precision(BF16))
    fast(*args)
    assert casts_in(fast) == 3 + 4


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object
    unset: object = dataclasses.field(init=False, repr=False)


class Echo(nn.Module):
    def forward(self, nest, *, extra=None):
        self.seen = nest["pair"].first[0].dtype, nest["box"].content.dtype, extra["x"].dtype
        return nest, extra


@pytest.mark.parametrize(
    ("precision", "inside", "outside"),
    [
        (Precision(BF16), BF16, BF16),
        (Precision(BF16, torch.float64), BF16, torch.float64),
        (Precision(BF16, torch.float16, cast_inputs=False), torch.float32, torch.float16),
    ],
)
def test_nested_inputs_and_outputs(precision, inside, outside):
    echo, integers = Echo(), torch.arange(3)
    nest = {"pair": Pair([X, None], integers), "box": Box(X + 1), "name": "text"}
    for got, extra in each_path(jit(echo, precision), nest, extra=collections.OrderedDict(x=X + 2)):
        assert echo.seen == (inside,) * 3
        assert (got["pair"].first[0].dtype, got["box"].content.dtype, extra["x"].dtype) == (outside,) * 3
        assert got["pair"].second is integers and got["pair"].first[1] is None and got["name"] == "text"
        assert type(extra) is collections.OrderedDict
    assert nest["pair"].first[0] is X


def _augmented(m, x):
    m.total += x


WRITES = {
    "in place": lambda m, x: m.total.add_(x),
    "augmented": _augmented,
    "through data": lambda m, x: m.total.data.add_(x),
    "through a view": lambda m, x: m.total[1:].add_(x[1:]),
    "rebound": lambda m, x: setattr(m, "total", m.total + x),
    "registered": lambda m, x: m.register_buffer("total", m.total + x),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("write", WRITES)
def test_writes_to_buffers_land_in_their_stored_dtype(write, mode):
    class Counter(nn.Module):
        def forward(self, x):
            WRITES[write](self, x)
            return self.total * 1

    model = Counter()
    model.register_buffer("total", torch.tensor([0.1, 0.0]))
    with mode():
        for calls, out in enumerate(each_path(jit(model, Precision(BF16)), torch.tensor([0.0, 1.0])), 1):
            assert (out.dtype, model.total.dtype) == (BF16, torch.float32)
            assert model.total[1] == out[1] == calls
    if write not in ("rebound", "registered"):
        assert model.total[0] == 0.1  # not rounded, since nothing changed it


@pytest.mark.parametrize("sequence", [list, collections.deque])
def test_writes_to_inputs_reach_the_caller(sequence):
    def step(cache, state, x):
        cache[0] += x
        state["h"] = state["h"] + x
        state["log"].append(1)

    fast = jitspec.jit(step, precision=Precision(BF16))
    cache, kept = torch.zeros(2), torch.ones(2)
    state = {"h": torch.zeros(()), "kept": kept, "log": sequence([kept])}
    for calls in range(1, 5):
        fast(cache, state, torch.ones(()))
        assert cache.tolist() == [calls, 0] and state["h"] == calls and len(state["log"]) == 1 + calls
        assert state["kept"] is state["log"][0] is kept


@pytest.mark.parametrize("dtype", [BF16, torch.float64])
def test_batch_norm_keeps_its_statistics_as_stored(dtype):
    model, x = nn.Sequential(nn.BatchNorm2d(2)), torch.randn(4, 2, 3, 3)
    reference = converted(model, dtype)
    for out in each_path(jit(model, Precision(dtype)), x):
        assert_close(out, reference(x.to(dtype)))
        assert_close(dict(model.state_dict()), cast(dict(reference.state_dict()), torch.float32))


class Indirect(nn.Module):
    """Reaches its weights in every way but the plain one."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.stack = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.scales = nn.ParameterList([torch.randn(4)])
        self.listed, self.method = [self.first, self.stack], self.scale

    def scale(self, x):
        return x @ self.scales[0].diag()

    def forward(self, x):
        with torch.no_grad():
            target = self.stack[:1](x.to(next(self.parameters()).dtype))
        for layer in self.listed:
            x = layer(x)
        return checkpoint(self.method, x, use_reentrant=False) - target


def test_indirect_reads_are_cast_and_get_gradients():
    model = Indirect()
    reference, fast = converted(model), jitspec.jit(model, precision=POLICY, backend="replay")
    for _ in range(3):
        assert_close(
            outcome(model, fast, [X]), cast(outcome(reference, reference, [X.to(BF16)]), torch.float32)
        )


def test_a_hook_finds_its_module_in_a_dict():
    model, notes = Tree(), {}
    model.linear.register_forward_hook(lambda module, args, out: notes.update({module: out.dtype}))
    jitspec.jit(model, precision=POLICY)(X)
    assert notes[model.linear] is BF16


def test_a_lazy_module_initialises_in_its_own_dtype():
    model = nn.LazyLinear(3)
    out = jitspec.jit(model, precision=POLICY)(X)
    assert type(model) is nn.Linear and model.weight.dtype is torch.float32
    assert_close(out, converted(model)(X.to(BF16)).float())


def test_threads_never_see_each_others_casts():
    model = Positional().requires_grad_(False)
    fast, plain, want = jit(model), model(X), converted(model)(X.to(BF16)).float()

    def work(_):
        for _ in range(30):
            with jitspec.disable():
                assert torch.equal(fast(X), want)
            assert torch.equal(fast(X), want) and torch.equal(model(X), plain)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_the_policy(clone):
    fast = jit(Positional())
    for out in each_path(clone(fast), X):
        assert_close(out, fast(X), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("args", "error"),
    [
        ((torch.int8,), ValueError),
        ((torch.complex64,), ValueError),
        ((BF16, torch.bool), ValueError),
        (("bfloat16",), TypeError),
        ((None,), TypeError),
    ],
)
def test_only_floating_dtypes_are_accepted(args, error):
    with pytest.raises(error, match="must be a floating dtype"):
        Precision(*args)


class Scanned(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gru = nn.Linear(4, 4), jitspec.nn.GRU(4, 4)

    def forward(self, xs):
        last, _ = scan(lambda h, x: (self.cell(h + x).tanh(), None), xs[0], xs)
        return last + self.gru(xs)[0]


@torch.no_grad()
def test_scan_and_the_recurrent_layers_are_traced_under_a_policy():
    model = Scanned()
    for out in each_path(jit(model), X):
        assert_close(out, model(X), atol=0.05, rtol=0)


def test_an_input_that_cannot_be_compared_is_not_taken_for_written():
    model = nn.Linear(4, 4)
    fast, reference = jitspec.jit(model, precision=Precision(BF16)), converted(model)
    assert_close(torch.vmap(fast)(X), torch.vmap(reference)(X.to(BF16)))
    with jitspec.disable():
        assert fast(torch.full((4,), torch.nan, requires_grad=True)).isnan().all()
    assert jitspec.jit(torch.neg, precision=Precision(BF16))(X.to_sparse()).dtype is BF16
