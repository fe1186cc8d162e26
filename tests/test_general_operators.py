"""Shape rules and lowering rules at sizes other than the recorded one."""

import random

import pytest
import shape_checks
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, counted, entries

import jitspec
from jitspec.backends.native.lower import lowering
from jitspec.core import ops, shapes, sizes
from jitspec.host import torch_private

aten = torch.ops.aten
SEED = torch.Generator().manual_seed(0)
FILTERS, DEPTHWISE = torch.randn(4, 3, 3, generator=SEED), torch.randn(9, 1, 3, generator=SEED)
GAIN, TABLE = torch.randn(3, generator=SEED), torch.randn(64, 5, generator=SEED)


def counts(x):
    return x.mean(-1), x.var(-1), x.std(-1, correction=0.5), x.norm(dim=-1), x.argmax(-1), x.logsumexp(-1)


def scalars(x):
    n, labels = x.shape[-1], (x * 9).long()
    floats = x / n, n - x, x.half() * n, x.half() + n, x.clamp(max=n), x.masked_fill(x > 0, n), x < n - 2
    return *floats, labels % n, labels // n, labels.to(torch.uint8) + 40 * n, torch.full((3,), n)


def factories(x):
    n = x.shape[-1]
    ranges = torch.arange(n), torch.arange(n, 3 * n, 2), torch.arange(n, 0, -1.0), torch.arange(n, n + 3)
    ranges += (torch.arange(n, -1, -1.0, dtype=torch.int64),)
    return *ranges, torch.eye(n), x.new_ones(n, n).triu(1), x.new_ones(4, n).tril(n - 4)


def joins(x):
    tiled = (
        x.repeat(1, 2, 2),
        x[..., :1].repeat(1, 1, x.shape[-1]),
        aten.upsample_nearest1d(x, [2 * x.shape[-1]]),
    )
    return *tiled, torch.cat([x, x * 2], -1), torch.stack([x, x]), x.flip(-1), x.roll(3, -1), x.roll(-1, 0)


def padding(x):
    n = x.shape[-1]
    either_sign = F.pad(x, (6 - n, 0)), F.pad(x, (0, 9 - n), value=1), F.pad(x, (0, -n % 8))
    return *either_sign, F.pad(x, (1, -1)), F.pad(x, (1, 1), "reflect"), F.pad(x, (2, 1), "replicate")


def indexing(x):
    n = x.shape[-1]
    order = x.argmax(-1, keepdim=True)
    picked = x.gather(-1, order), x[..., order.flatten() - n], x.index_select(-1, order.flatten())
    return *picked, x.scatter(-1, order, n), x.scatter_add(-1, order, x[..., :1]), F.one_hot(order, n)


def norms(x):
    rows = x.transpose(1, 2).contiguous()
    batch = F.batch_norm(x, torch.zeros(3), torch.ones(3), GAIN, GAIN, training=True)
    return batch, F.layer_norm(rows, [3], GAIN), F.group_norm(x, 3, GAIN), x.softmax(-1), x.log_softmax(-1)


def losses(x):
    rows = x[0].t()
    return F.mse_loss(x, x * x), F.huber_loss(x, -x), F.cross_entropy(rows, rows.argmin(1))


def convolutions(x):
    strided = F.conv1d(x, FILTERS, stride=2, padding=2), F.conv1d(x.repeat(1, 1, 3), FILTERS, stride=2)
    depthwise = F.conv1d(x.repeat(1, 3, 1), DEPTHWISE, padding=1, groups=9)
    return *strided, depthwise, F.conv_transpose1d(x, FILTERS.transpose(0, 1), stride=2, padding=1)


def pools(x):
    wide = x.repeat(1, 1, 3)
    uneven = F.max_pool1d(wide, 3, 2, 1, ceil_mode=True), F.avg_pool1d(wide, 3, 2, 1, ceil_mode=True)
    whole = F.max_pool1d(x, x.shape[-1])
    return *uneven, whole, F.avg_pool1d(wide, 2), F.max_pool2d(wide, 2), *F.adaptive_max_pool1d(x, 1, True)


def gradients(x):
    n, shape = x.shape[-1], list(x.shape)
    nans = x[0, 0].sqrt()  # torch treats a NaN differently in a short tensor
    parts = (
        aten.select_backward(x[..., 0], shape, 2, -1),
        aten.slice_backward(x, [2, 3, 2 * n], 2, 1, 2**63 - 1, 2),
    )
    window = aten.convolution_backward(
        F.conv1d(x, FILTERS, None, 2, 2), x, FILTERS, [4], [2], [2], [1], False, [0], 1, [True] * 3
    )
    return (
        *parts,
        *window,
        aten.mse_loss_backward(x.sum(), x, -x, 1),
        aten.hardtanh_backward(x[0, 0], nans, 0, 1),
    )


PROGRAMS = (
    counts,
    scalars,
    factories,
    joins,
    padding,
    indexing,
    norms,
    losses,
    convolutions,
    pools,
    gradients,
)
LENGTHS = (2, 3, 4, 7, 8, 16, 32, 48)


def sample(length):
    return torch.randn(2, 3, length, generator=SEED)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_lowered_at_one_length_is_native_at_others(program):
    fast = jitspec.jit(program, dynamic=True, warmup=0, strict=True)
    fast(sample(11))
    for length in LENGTHS:
        x = sample(length)
        assert_same(counted(fast, x, expect="hit"), program(x), rtol=2e-3, atol=1e-4)
    assert_native(fast)
    graph = entries(fast)[-1].recorded.graph
    with sizes.Conditions(graph.conditions) as extra:
        lowering.lower(graph)
    for condition in extra.added:
        variables = sizes.variables_in(condition.size)
        for length in range(2, 70):
            assert condition.holds({v: length if v.hint == 11 else v.hint for v in variables}), str(condition)


def views(x):
    n = x.shape[-1]
    pieces = *x.split(4, -1), *x.chunk(2, -1), *x.unbind(1), x[..., 1:-1:2], x[..., -3:], x[..., n - 2]
    shaped = x.view(-1, n), x.transpose(0, 1).view(3, 2, 1, n), x[:, :1].expand(2, n, n), x[:1].squeeze()
    return *pieces, *shaped, x.unfold(-1, 3, 2), x.diagonal(1, 1, 2), x.as_strided((2, n), (1, 2))


def layers(x):
    heads = x.unsqueeze(-1).repeat(1, 1, 1, 4)
    attended = F.scaled_dot_product_attention(heads, heads, heads, x[:, :, None].detach())
    products = x @ x.mT, F.linear(x.mT, TABLE[:4, :3], TABLE[:4, 0]), F.embedding(x.argmax(1), TABLE)
    return attended, *products, x.topk(2).values, x.sort().values, x[x > 0], torch.fft.rfft(x).abs()


@pytest.mark.parametrize("program", [*PROGRAMS, views, layers])
def test_shape_rules_agree_with_torch_at_other_sizes(program):
    x, rng, visits = sample(11).requires_grad_(program is not gradients), random.Random(0), 0
    for op, args, kwargs in shape_checks.calls_of(lambda: shape_checks.with_backward(program, x)).values():
        if shape_checks.is_checked(op, args, kwargs) and "pointwise" not in torch_private.signature(op).tags:
            visits += shape_checks.check(op, args, kwargs, rng)
    assert visits


def rotated(x):
    pairs = torch.view_as_complex(x.transpose(0, 2).contiguous())
    return torch.view_as_real(pairs * pairs).flatten(1), torch.fft.fftn(x).real


@pytest.mark.parametrize(
    ("program", "recorded", "lengths"),
    [
        (lambda x: x[..., -7:] * 2, 4, (2, 7)),
        (lambda x: x[..., -7:] * 2, 11, (7, 30)),
        (lambda x: x[..., :7] * 2, 4, (2, 7)),
        (rotated, 11, (2, 30)),
    ],
)
def test_a_view_serves_every_length_at_which_it_is_taken_alike(program, recorded, lengths):
    fast = jitspec.jit(program, dynamic=True, warmup=0, strict=True, backend="replay")
    fast(sample(recorded))
    for x in map(sample, lengths):
        assert_same(counted(fast, x, expect="hit"), program(x))


def test_each_operator_with_a_kernel_has_a_shape_rule():
    for name, facts in ops.table.ROWS.items():
        # A rule that is given as a function comes from a sample in the docs.
        if isinstance(facts.native, str) and "pointwise" not in torch_private.tags_of_any_overload(name):
            assert facts.shape, name
        owner = aten if hasattr(aten, name) else torch.ops.jitspec
        for overload in getattr(owner, name).overloads() if facts.shape else ():
            shapes.rule_for(getattr(getattr(owner, name), overload))  # the name leads to a function
