"""Lowering and its passes on general graphs: they fuse as at a fixed size, and add no condition."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, check_native, counted, entries
from programs import small_caches

import jitspec
from jitspec.backends import native
from jitspec.backends.native.ir.evaluator import evaluate
from jitspec.backends.native.ir.statements import Loop, flattened
from jitspec.backends.native.ir.views import View, may_overlap, same_elements, simplify
from jitspec.backends.native.lower.lowering import lower
from jitspec.backends.native.lower.masks import MAX_GROWN_MASK
from jitspec.core import evaluator, sizes

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def general(function, *args, **options):
    fast = jitspec.jit(function, dynamic=True, warmup=0, strict=True, **options)
    fast(*args)
    return fast


def check_hit(fast, function, *args):
    assert_same(counted(fast, *args, expect="hit"), function(*args), **TOLERANCE)


def test_views_that_agree_only_at_the_hints_are_told_apart():
    n, m = sizes.Variable("n", 4).size, sizes.Variable("m", 4).size
    with sizes.Conditions() as conditions:
        whole = View.new([n, n + m], torch.float32)
        left, right, other = whole.narrow(1, 0, n), whole.narrow(1, n, m), whole.narrow(1, m, n)
        assert left != whole.narrow(1, 0, m) and left == whole.narrow(1, 0, n)
        assert not may_overlap(left, right) and may_overlap(left, other)
        assert not same_elements(right, other._replace(shape=right.shape))
        assert whole.covers_buffer() and not left.is_dense()
        assert len(simplify([n, m], [[m, 1]])[0]) == 1 and len(simplify([n, m], [[n, 1]])[0]) == 2
    assert not conditions.added


def attention(x, past):
    batch, length, _ = x.shape
    heads = F.layer_norm(x, [16]).view(batch, length, 2, 8).transpose(1, 2)
    query = heads * 0.5 + torch.cat([-heads[..., 4:], heads[..., :4]], -1)
    keys = torch.cat([past, query], 2)
    mixed = (query @ keys.mT).softmax(-1) @ keys
    return (x + mixed.transpose(1, 2).flatten(2))[:, -1].tanh(), keys


def shifted(x, past):
    y = x.exp() * x.shape[1]
    return (y[:, 1:] - y[:, :-1]).sum(), (past + 1).flatten()[2:] * 2


def writing(x, past):
    x.mul_(2)
    return past.flatten()[(x > 0).sum(2) % 4]


def arguments(batch, length, before):
    return torch.randn(batch, length, 16), torch.randn(batch, 2, before, 8)


@pytest.mark.parametrize("function", [attention, shifted, writing])
@pytest.mark.parametrize("recorded", [(3, 5, 7), (3, 9, 4)])
def test_every_stage_is_right_at_other_sizes(function, recorded):
    graph = entries(general(function, *arguments(*recorded), backend="replay"))[0].trace.graph
    with sizes.Conditions(graph.conditions) as conditions:
        lowered = lower(graph)
        for stage in native.stages(lowered, native.PASSES):
            assert not conditions.added, stage
            ours = arguments(5, 3, 11)
            theirs = [tensor.clone() for tensor in ours]
            got, want = evaluate(lowered, ours), evaluator.evaluate(graph, theirs)
            torch.testing.assert_close((got, ours), (want, theirs), msg=stage, **TOLERANCE)
    assert str(lowered) and not lowered.left_to_torch


@pytest.mark.parametrize("function", [attention, shifted])
def test_a_general_graph_fuses_as_well_as_a_plain_one(function):
    counts = []
    for dynamic in (True, False):
        fast = jitspec.jit(function, dynamic=dynamic, warmup=0, backend="replay")
        fast(*arguments(3, 9, 5))
        graph = entries(fast)[0].trace.graph
        assert graph.is_general == dynamic
        with sizes.Conditions(graph.conditions):
            lowered = lower(graph)
            native.fuse(lowered)
        counts.append(len(flattened(lowered.statements)))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("width", [2, 64])
def test_a_batch_of_any_size_is_cut_into_pieces(width):
    weight = torch.randn(width, width)

    def function(x):
        return (x.sin() * weight[0]).softmax(1).log_softmax(1)

    with small_caches():
        fast = general(function, torch.randn(40, width))
        graph = entries(fast)[0].trace.graph
        with sizes.Conditions(graph.conditions):
            lowered = lower(graph)
            list(native.stages(lowered, native.PASSES))
    assert any(isinstance(s, Loop) and type(s.count) is sizes.Size for s in lowered.statements)
    assert not assert_native(fast).conditions
    for rows in (2, 3, 4, 5, 7, 8, 9, 41, 300):
        check_hit(fast, function, torch.randn(rows, width))


def inner_mask(x, mask):
    return x.permute(2, 0, 1)[:, mask].exp(), x.transpose(0, 1)[mask.t()], mask.nonzero()


def by_value(x, mask):
    return x.masked_select(x > 0), x.relu().nonzero(), torch.where(mask)


def changed_mask(x, mask):
    mask = mask.clone()
    before = x[mask]
    mask[0] = ~mask[0]
    return before, x[mask]


def shared_mask(x, mask):
    return x[mask] * x.sum(2)[mask][:, None] + x.exp()[mask]


def masked(rows, columns, share=0.6):
    return torch.randn(rows, columns, 3), torch.rand(rows, columns) < share


SELECTIONS = [inner_mask, by_value, changed_mask, shared_mask]


@pytest.mark.parametrize("function", SELECTIONS)
def test_a_mask_selects_any_number_of_elements_in_kernels(function):
    fast = general(function, *masked(6, 5))
    program = assert_native(fast, whole=False)
    assert {node.name for node, _ in program.left_to_torch} <= {"aten._local_scalar_dense.default"}
    assert all(str(c).endswith(f"<= {MAX_GROWN_MASK}") for c in program.conditions)
    for rows, columns in ((6, 5), (4, 9), (33, 17)):
        check_hit(fast, function, *masked(rows, columns))


@pytest.mark.parametrize("share", [0, 0.6, 1])
def test_a_specialised_entry_checks_its_count(share):
    check_native(inner_mask, *masked(6, 5, share))
    fast = jitspec.jit(shared_mask, dynamic=False, warmup=0)
    fast(*masked(6, 5, share))
    args = masked(6, 5, 0.3)
    assert_same(counted(fast, *args, expect="miss"), shared_mask(*args))


def test_tensors_that_share_a_mask_share_its_count():
    program = assert_native(general(shared_mask, *masked(6, 5)), whole=False)
    assert [node.name for node in program.graph.nodes].count("find_true") == 1


def test_a_write_is_undone_if_too_few_elements_are_selected():
    def function(x, mask):
        return x.add_(1)[mask]

    fast = general(function, *masked(6, 5))
    x, mask = masked(7, 4, share=0)
    copy = x.clone()
    assert_same((counted(fast, x, mask, expect="miss"), x), (function(copy, mask), copy))


def test_a_bound_that_is_read_from_a_tensor_is_a_variable():
    def function(x, lengths):
        longest = int(lengths.max())
        return x[:, :longest].exp().sum(1) * longest**-0.5

    fast = general(function, torch.randn(3, 20), torch.tensor([2, 9, 4]))
    assert len(assert_native(fast, whole=False).groups) <= 3
    for longest in (5, 12, 19):
        check_hit(fast, function, torch.randn(3, 20), torch.tensor([2, longest, 4]))


def test_pieces_of_a_large_batch_share_their_kernels_and_little_scratch_memory():
    first, second = torch.randn(8, 256), torch.randn(256, 16)

    def function(x):
        return (x @ first).tanh() @ second

    fast = general(function, torch.randn(20_000, 8))
    program = assert_native(fast)
    assert not program.conditions and program.scratch_bytes < 20_000 * 256 * 4 // 5
    assert program.distinct_kernels < len(program.groups)
    for rows in (2, 127, 128, 255, 256, 257, 1025, 5000):
        check_hit(fast, function, torch.randn(rows, 8))


def test_a_batch_in_pieces_shares_a_buffer_whose_size_is_written_in_two_ways():
    def function(x, weight, other):
        return torch.nn.functional.conv1d(x, weight, None, 2, 0, 2, 16) / 16 + other

    fast, weight = jitspec.jit(function, warmup=0, dynamic=True), torch.randn(32, 1, 1)
    with small_caches():
        for rows, expect in ((130, "miss"), (130, "hit"), (9, "hit")):
            args = torch.randn(rows, 16, 5), weight, torch.randn(32, 1)
            torch.testing.assert_close(counted(fast, *args, expect=expect), function(*args))
