"""Operators and models as native code, compared with eager."""

import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, check_native, counted, entries
from torch import nn, randint, randn

import jitspec
from bench import workloads

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", workloads.LATENCY)
def test_each_workload_is_one_native_call(name):
    model, args = workloads.LATENCY[name]()
    check_native(model.eval(), *args)


@pytest.mark.parametrize("name", ["lstm_step", "torch_gru", "encoder", "cnn"])
def test_inference_mode_is_native_too(name):
    model, args = workloads.LATENCY[name]()
    with torch.inference_mode():
        check_native(model.eval(), *args)


OPERATORS = {
    "activations": lambda x, y: [
        f(x) for f in (F.silu, F.mish, F.softplus, F.hardswish, F.logsigmoid, F.relu6)
    ],
    "comparisons": lambda x, y: (
        torch.where(x > y, x, y * 2),
        (x <= 0) ^ (y != x),
        x.clamp(y, y + 1),
        x.isnan(),
    ),
    "reductions": lambda x, y: (x.sum(0), x.mean(), x.amax((0, 2)), x.var(1), x.norm(dim=-1), (x > 0).any(1)),
    "positions": lambda x, y: (x.argmax(1), x.min(-1), x.round().argmin(), x.round().max(0, keepdim=True)),
    "running": lambda x, y: (x.cumsum(1), x.sigmoid().cumprod(-1), x.log_softmax(0), x.softmax(-1)),
    "norms": lambda x, y: (F.layer_norm(x, [19], y[0], y[1]), F.group_norm(x, 5), F.rms_norm(x, [19], y[0])),
    "products": lambda x, y: (x @ y.t(), torch.einsum("bij,bkj->bik", x, x), y @ y[0], y[0] @ y[1]),
    "joins": lambda x, y: (torch.cat([x, x * 2], 1), torch.stack([y, -y], -1), F.pad(x, (2, 3), "reflect")),
    "factories": lambda x, y: (
        torch.arange(19) * x,
        torch.ones_like(y),
        torch.eye(4),
        x.tril(-1),
        y.repeat(2, 2),
    ),
    "attention": lambda x, y: F.scaled_dot_product_attention(
        x[None], x[None], x[None], attn_mask=y[:, :5] > 0.5
    ),
    "causal": lambda x, y: F.scaled_dot_product_attention(
        x[None], x[None, :1], x[None, :1], is_causal=True, enable_gqa=True
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_float_operators(name):
    check_native(OPERATORS[name], randn(3, 5, 19), randn(5, 19))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_wrap_round_and_promote(dtype):
    def arithmetic(a, b):
        return (
            a * a + 100,
            a // b,
            a % b,
            a.fmod(b),
            a / b,
            a >> (b & 3),
            ~a,
            a.sum(0),
            a + b.long(),
            a * 0.5,
            a @ b.t(),
        )

    limits = torch.iinfo(dtype)
    a, b = (randint(limits.min, limits.max, (4, 37), dtype=dtype) for _ in range(2))
    check_native(arithmetic, a, b | 1)


def test_indexing_and_writes_in_place():
    def update(table, ids, rows):
        table.index_copy_(0, ids, rows)
        table[ids[:2], 3] += 1
        rows.mul_(2)[0].zero_()
        return (
            F.embedding(ids, table),
            table.gather(0, ids[None]),
            table[:, -ids],
            table.scatter_add(0, ids[None], rows),
        )

    check_native(update, randn(9, 10), torch.tensor([7, 0, 4]), randn(3, 10))


@pytest.mark.parametrize(
    ("function", "error"),
    [(lambda x, i: x.add_(1)[i], IndexError), (lambda x, i: x.add_(1).long() // (i - 9), RuntimeError)],
)
def test_bad_values_raise_as_in_eager_and_write_once(function, error):
    fast = jitspec.jit(function, warmup=0)
    fast(torch.zeros(3), torch.tensor([0, 1, 2]))
    assert_native(fast)
    x = torch.zeros(3)
    with pytest.raises(error):
        fast(x, torch.tensor([0, 9, 2]))
    assert x.tolist() == [1, 1, 1] and x._version == 1


def test_an_abandoned_hit_restores_what_only_the_other_branch_reads():
    def remember(previous, x):
        change = x - previous
        previous.copy_(x)
        return x * 2 if x.sum() > 0 else change

    fast, ours, theirs = jitspec.jit(remember, warmup=0), torch.zeros(3), torch.zeros(3)
    for level in (1.0, 2.0, -1.0, 3.0, -2.0):
        x = torch.full((3,), level)
        assert_same(fast(ours, x), remember(theirs, x))
        assert ours._version == theirs._version
    assert_native(fast)


CONVOLUTIONS = [
    (nn.Conv1d(6, 10, 3, dilation=2, padding=1), (2, 6, 21)),
    (nn.Conv1d(6, 12, 5, stride=3, groups=6), (1, 6, 40)),
    (nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), groups=2), (3, 4, 9, 7)),
    (nn.Conv2d(16, 40, 1, bias=False), (1, 16, 5, 5)),
    (nn.ConvTranspose1d(4, 3, 4, stride=2, padding=1, output_padding=1), (2, 4, 11)),
]


@pytest.mark.parametrize(("layer", "shape"), CONVOLUTIONS)
def test_convolutions(layer, shape):
    check_native(layer, randn(shape))


FUSED = [
    (nn.LSTM(7, 9, 2, bidirectional=True, batch_first=True), 1),
    (nn.LSTM(7, 9, proj_size=4, bias=False), 1),
    (nn.GRU(7, 18, 2, bidirectional=True), 1),
    (nn.RNN(7, 5, nonlinearity="relu"), 1),
    (nn.MultiheadAttention(7, 1, batch_first=True), 3),
]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("layer", "copies"), FUSED)
def test_fused_layers_are_opened_up(layer, copies):
    layer.eval()
    check_native(lambda x: layer(*[x] * copies), randn(3, 6, 7))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cell):
    check_native(cell(7, 19), randn(3, 7))


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_layer_with_padding(norm_first):
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, norm_first=norm_first).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    check_native(lambda x, mask: layer(x, src_key_padding_mask=mask), randn(2, 5, 16), padding)


def test_random_operators_draw_in_eager_order():
    def noisy(x):
        return F.dropout(x.tanh() + torch.randn_like(x), 0.3) * torch.rand(5), torch.multinomial(
            x.softmax(-1), 1
        )

    assert check_native(noisy, randn(4, 5), whole=False).groups


def test_sampling_a_category_is_one_draw_and_then_kernels():
    def act(logits):
        choice = torch.distributions.Categorical(logits=logits).sample()
        return choice, F.one_hot(choice, 7), torch.rand(1)

    program = check_native(act, randn(500, 7), whole=False)
    assert [node.name for node, _ in program.left_to_torch] == [
        "aten.exponential_.default",
        "aten.rand.default",
    ]
    fast = jitspec.jit(lambda weights: torch.multinomial(weights, 1), warmup=0)
    fast(torch.ones(2, 2))
    for bad in (-1.0, 0.0, torch.nan, torch.inf):
        with pytest.raises(RuntimeError, match="probabilit"):
            fast(torch.tensor([[1.0, 1.0], [0.0, bad]]))


def test_max_pool1d_keeps_eager_strides_on_a_transposed_input():
    check_native(lambda x: F.max_pool1d(x.transpose(1, 2), 2).view(2, -1), randn(2, 10, 3))


def test_undo_works_on_an_expanded_input():
    def step(state, x):
        state[0].add_(1)
        return state * 2 if x > 0 else state * 3

    fast, ours, theirs = jitspec.jit(step), torch.zeros(3).expand(2, 3), torch.zeros(3).expand(2, 3)
    for x in torch.tensor([1, 1, 1, 1, -1, 1]):
        torch.testing.assert_close(fast(ours, x), step(theirs, x))


def test_operators_without_a_kernel_go_to_torch_in_the_same_entry():
    program = check_native(lambda x: x.tanh().cummax(1).values * 2, randn(4, 5), whole=False)
    assert [node.name for node, _ in program.left_to_torch] == ["aten.cummax.default"]
    assert len(program.groups) == 2


def test_long_sums_are_as_accurate_as_eager():
    x, weight = torch.rand(1 << 20) + 1, torch.rand(3, 1 << 20)
    fast = jitspec.jit(lambda x, w: (x.sum(), w @ x, x.view(-1, 64).sum(0), x.cumsum(0)[-1]), warmup=0)
    fast(x, weight)
    results = zip(
        fast(x, weight),
        fast.__wrapped__(x, weight),
        fast.__wrapped__(x.double(), weight.double()),
        strict=True,
    )
    for got, eager, exact in results:
        assert (got - exact).abs().max() <= 2 * (eager - exact).abs().max() + 1.3e-6 * exact.max()
    assert_native(fast)


# Optimisations


def test_a_chain_is_one_kernel_without_scratch():
    program = check_native(lambda x, y: ((x * y + 1).tanh() - x.t().exp()).relu_(), randn(9, 9), randn(9))
    assert (len(program.groups), program.scratch_bytes) == (1, 0)


def test_dead_repeated_and_constant_work_is_removed():
    def wasteful(x):
        x.cos().sum()
        return x @ x + x @ x + torch.arange(4.0).exp().cumsum(0)

    fast = jitspec.jit(wasteful, warmup=0)
    fast(randn(4, 4))
    names = [node.name for node in assert_native(fast).graph.nodes]
    assert sorted(names) == ["aten.add.Tensor", "aten.add.Tensor", "aten.mm.default", "constant"]


def test_unrolled_steps_share_kernels_and_batch_their_input_products():
    def program(steps):
        return check_native(
            workloads.TimeLoop(workloads.LSTMCell(16)), randn(steps, 1, 16), workloads.pair(1, 16)
        )

    short, long = program(8), program(40)
    assert long.distinct_kernels <= short.distinct_kernels + 2
    assert max(len(group) for group in long.groups) == 40


@pytest.mark.parametrize("threads", [1, 2])
def test_large_work_gives_the_same_bits_on_any_number_of_threads(threads):
    def heavy(x, w):
        return (F.linear(x, w) / 20).tanh().softmax(-1), x.t().contiguous().exp()

    x, w = randn(200, 300), randn(500, 300)
    fast = jitspec.jit(heavy, warmup=0)
    fast(x, w)
    single = fast(x, w)
    torch.set_num_threads(threads)
    assert_same(fast(x, w), single, rtol=0, atol=0)
    assert_same(single, heavy(x, w))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (workloads.conv_pair(8, 32), (12, 8, 40, 40)),
        (
            nn.Sequential(
                nn.LayerNorm(64), nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64), nn.Softmax(-1)
            ),
            (3000, 64),
        ),
        (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (6, 4, 200, 16)),
    ],
)
def test_a_large_batch_goes_through_in_pieces(model, shape):
    assert check_native(model, randn(shape), rtol=1e-4, atol=1e-5).scratch_bytes < 3 << 20


def test_long_calls_let_other_threads_run():
    fast = jitspec.jit(lambda x: (x @ x).tanh() @ x, warmup=0)
    x, ticks, is_calling, stop = randn(600, 600), [], [False], threading.Event()
    fast(x)

    def tick():
        while not stop.wait(0.0005):
            ticks.append(is_calling[0])

    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(100)  # so that only a release inside the call can let it in
    try:
        thread.start()
        is_calling[0] = True
        for _ in range(500):
            if not any(ticks):
                fast(x)
        is_calling[0] = False
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()
    assert any(ticks)
    assert_native(fast)


# Tensors that kernels must not be given


def test_overlapping_inputs_replay():
    def shift(a, b):
        a.mul_(2)
        return a + b

    fast = jitspec.jit(shift, warmup=0)
    fast(randn(40), randn(40))
    ours, theirs = torch.arange(60.0), torch.arange(60.0)
    assert_same(counted(fast, ours[:40], ours[20:], expect="hit"), shift(theirs[:40], theirs[20:]))


def test_a_copy_on_write_tensor_is_copied_before_it_is_written():
    fast = jitspec.jit(lambda x: x.add_(1), warmup=0)
    fast(torch.zeros(4))
    original = torch.zeros(4)
    assert counted(fast, original._lazy_clone(), expect="hit").sum() == 4
    assert original.sum() == 0


def test_a_freed_storage_is_not_read():
    fast = jitspec.jit(lambda x: x[1:].clone() * 2, warmup=0)
    fast(randn(1000))
    x = randn(1000)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        fast(x)


def test_entries_replay_where_native_code_cannot_serve(monkeypatch):
    from jitspec.backends.native.codegen import target

    monkeypatch.setattr(target, "host", lambda: target.Target.of("riscv64-unknown-linux-gnu", "generic", ""))
    fast, x = jitspec.jit(lambda x: x.tanh() + 1, warmup=0), randn(3)
    fast(x)
    assert_same(counted(fast, x, expect="hit"), x.tanh() + 1)
    (entry,) = entries(fast)
    assert entry.backend == "replay" and "x86-64" in entry.not_native


# Past 2**31 elements


def test_a_view_that_starts_past_two_billion_elements():
    fast = jitspec.jit(lambda x: x[(1 << 31) + 5 :: 3] * 2 + x[:: 1 << 29].sum(), warmup=0)
    x = torch.empty((1 << 31) + 50, dtype=torch.uint8)  # untouched pages take no memory
    for fill in (1, 3):
        x[1 << 31 :], x[:: 1 << 29] = torch.arange(50) * fill, fill
        got = fast(x)
    assert_same(got, fast.__wrapped__(x))
    assert_native(fast)


def test_work_over_more_than_two_billion_elements():
    row = torch.arange(1 << 16).to(torch.uint8) // 2
    out = torch.empty((1 << 15) + 1, 1 << 16, dtype=torch.uint8)
    fast = jitspec.jit(lambda out, row: (out.copy_(row).add_(1).amax(), out[-1].clone()), warmup=0)
    fast(out, row)
    row[-1] = 200
    peak, last = counted(fast, out, row, expect="hit")
    assert out.numel() > 1 << 31 and peak == 201 and torch.equal(last, row + 1)
    assert_native(fast)


def test_a_forked_child_can_use_threads_after_its_parent_did():
    script = """
import os, signal, torch, jitspec
torch.set_num_threads(2)
fast, x = jitspec.jit(lambda x: (x @ x).tanh(), warmup=0), torch.ones(200, 200)
fast(x), fast(x)
if os.fork() == 0:
    signal.alarm(20)
    os._exit(int(fast(x).sum() != 40_000))
raise SystemExit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_call_that_may_warn_stays_behind_an_earlier_check():
    def function(x):
        return torch.tensor(x) if x.sum() > 0 else x - 1

    fast = jitspec.jit(function, warmup=0)
    torch.set_warn_always(True)
    try:
        with pytest.warns(UserWarning, match="copy construct"):
            fast(torch.ones(2))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert fast(-torch.ones(2)).tolist() == [-2, -2]
    finally:
        torch.set_warn_always(False)
    assert not caught


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z: torch.add(z.data, x.data, alpha=0.25, out=z.data),
        lambda x, y, z: torch.mul(x, y[0], out=z),
        lambda x, y, z: torch.sub(x, z, out=z),
        lambda x, y, z: torch.tanh(x, out=z.t()),
        lambda x, y, z: torch.maximum(x, y, out=torch.empty(5, 5)) + z,
    ],
)
def test_a_pointwise_operator_with_out_has_a_kernel(function):
    check_native(function, *(torch.randn(5, 5) for _ in range(3)))
    fast, targets = jitspec.jit(function, warmup=0), [torch.ones(5, 5) for _ in range(3)]
    for call, z in zip((function, fast, fast), targets, strict=True):
        call(torch.ones(5, 5), torch.ones(5, 5), z)
    assert len({z._version for z in targets}) == 1
