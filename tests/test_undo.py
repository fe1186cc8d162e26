"""An abandoned hit takes back its own writes and draws, and nothing else."""

import contextlib
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, counted, entries

import jitspec
from jitspec.core import ir
from jitspec.runtime import undo
from jitspec.runtime.undo import draws

BACKENDS = pytest.mark.parametrize("backend", ["replay", "native"])
YES, NO = torch.tensor(True), torch.tensor(False)
ROWS = torch.tensor([1, 3])
MASK = torch.zeros(2000, 1, dtype=torch.bool).index_fill(0, ROWS, True)


def jit(function, backend):
    return jitspec.jit(function, backend=backend, warmup=0)


@torch.library.custom_op("test_undo::index_add_", mutates_args=["row"])
def add_to(row: torch.Tensor, x: torch.Tensor) -> None:
    row.add_(x)


@torch.library.custom_op("test_undo::noise", mutates_args=[])
def noise_like(x: torch.Tensor) -> torch.Tensor:
    return (torch.rand_like(x) + torch.rand(3)) / 2


# Each writes rows 1 and 3, or a part of them.
WRITES = {
    "slice": lambda t, i, x: t[1:4:2].add_(x),
    "copy": lambda t, i, x: t[1].copy_(x[0]),
    "twice": lambda t, i, x: t[1].add_(1).mul_(t[3].sub_(2)),
    "data": lambda t, i, x: t.data[3].mul_(2),
    "index_put": lambda t, i, x: t.index_put_((i,), x),
    "accumulate": lambda t, i, x: t.index_put_((i[[0, 0]],), x, accumulate=True),
    "index_add": lambda t, i, x: t.index_add_(0, i, x),
    "index_copy": lambda t, i, x: t.t().index_copy_(1, i, x.t()),
    "index_fill": lambda t, i, x: t.index_fill_(0, i - 2000, 7.0),
    "scatter": lambda t, i, x: t.scatter_(0, i[:, None].expand(2, 4), x),
    "scatter_reduce": lambda t, i, x: t.scatter_reduce_(0, i[:, None].expand(2, 4), x, "prod"),
    "masked_fill": lambda t, i, x: t.masked_fill_(MASK, 5.0),
    "masked_scatter": lambda t, i, x: t.masked_scatter_(MASK, x),
    "mask_as_index": lambda t, i, x: t.__setitem__(MASK[:, 0], 3.0),
    "put": lambda t, i, x: t.put_(i * 4, x[0, :2]),
    "custom_operator": lambda t, i, x: add_to(t[1], x[0]),
    "foreach": lambda t, i, x: torch._foreach_add_([t[1], t[3]], 1),
    "left_to_torch": lambda t, i, x: t[1].lgamma_(),
    "out": lambda t, i, x: torch.add(x[0], 1, out=t[3]),
    "tensor_bounds": lambda t, i, x: t.__setitem__(slice(i[0], i[0] + 1), x[:1]),
    "tensor_position": lambda t, i, x: t.__setitem__(i[1], x[0]),
    "renorm": lambda t, i, x: F.embedding(i, t, max_norm=0.1),
    "batch_norm": lambda t, i, x: F.batch_norm(x, t[1], t[3], training=True),
    "kernel_call_kernel": lambda t, i, x: t[1].add_(1).lgamma_().mul_(3).digamma_(),
    "index_changed_later": lambda t, i, x: (t.index_fill_(0, j := i + 0, 2.0), j.add_(1)),
}


def branching(write):
    def step(table, rows, x, flag):
        write(table, rows, x)
        return x + 1 if (table[1].sum().isfinite() & flag) else x - 1

    return step


@BACKENDS
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_undone_and_other_rows_are_left_alone(name, backend, monkeypatch):
    step, x, start = branching(WRITES[name]), torch.rand(2, 4) + 1, torch.rand(2000, 4) + 1
    table, meddle, expect = start.clone(), [], ir.expect

    def meddling(actual, expected):
        """Stands for another thread that writes between the hit's write and its check."""
        for tensor in meddle:
            tensor.numpy()[7] = -1
        expect(actual, expected)

    monkeypatch.setattr(ir, "expect", meddling)
    monkeypatch.setattr(
        "jitspec.backends.native.lower.lowering.Lowering._lower_scalar", lambda *_: False
    )  # so that Python makes the check
    fast = jit(step, backend)
    fast(start.clone(), ROWS, x, YES)
    counted(fast, start.clone(), ROWS, x, YES, expect="hit")
    meddle.append(table)
    with pytest.raises(ir.Diverged):
        entries(fast)[0].run((table, ROWS, x, NO), {})
    start[7] = -1
    assert torch.equal(table, start) and table._version == 0


@BACKENDS
@pytest.mark.parametrize("name", WRITES)
def test_branches_leave_the_values_and_versions_of_eager(name, backend):
    step, x = branching(WRITES[name]), torch.rand(2, 4) + 1
    fast, start = jit(step, backend), torch.rand(2000, 4) + 1
    for flag in (YES, NO, NO, YES, NO):
        ours, theirs = start.clone(), start.clone()
        torch.testing.assert_close((fast(ours, ROWS, x, flag), ours), (step(theirs, ROWS, x, flag), theirs))
        assert ours._version == theirs._version
    assert jitspec.stats(fast).hits == 3
    if backend == "native":
        assert_native(fast, whole=False)


@BACKENDS
@pytest.mark.parametrize("name", WRITES)
def test_saving_costs_what_the_write_costs(name, backend):
    if backend == "native" and name in ("masked_fill", "mask_as_index"):
        pytest.skip("the kernel goes through the whole tensor, and so does the one that saves it")
    fast, x, table = jit(branching(WRITES[name]), backend), torch.rand(2, 4), torch.rand(2000, 4) + 1
    for _ in range(2):
        fast(table.clone(), ROWS, x, YES)
    with torch.profiler.profile(profile_memory=True) as profile:
        counted(fast, table, ROWS, x, YES, expect="hit")
    most = table.nbytes if name.startswith("mask") else 1000  # a mask is smaller than the table
    assert max(event.cpu_memory_usage for event in profile.events()) < most
    assert backend == "replay" or entries(fast)[0].native.scratch_bytes < 1000


def test_a_large_tensor_is_not_copied_for_a_custom_operator():
    fast, table = jitspec.jit(lambda table: add_to(table, torch.ones(8))), torch.zeros(10_000, 8)
    for _ in range(3):
        counted(fast, table, expect="fallback")
    assert "large tensor" in str(jitspec.explain(fast)) and (table == 3).all()


def test_a_check_on_an_input_runs_before_the_write():
    def step(cache, position, x, table, token):
        cache[position] = x
        return table[token] + cache.sum(0)

    fast, cache = jitspec.jit(step, warmup=0), torch.zeros(8, 4)
    arguments = cache, torch.tensor([2]), torch.ones(1, 4), torch.ones(5, 4)
    fast(*arguments, torch.tensor([1]))
    assert all(assert_native(fast).groups), "a kernel with no operator behind it saves a write"
    cache.zero_()
    with pytest.raises(ir.Diverged):
        entries(fast)[0].run((*arguments, torch.tensor([9])), {})
    assert not cache.any()


@BACKENDS
def test_a_blind_write_is_undone_when_eager_raises_before_it(backend):
    def step(x, rows, out):
        out.copy_(x)
        return x + 1 if out.sum() > 0 else x - 1

    def checked(x, rows, out):
        return step(x + torch.linalg.cholesky(rows).sum() * 0, rows, out)

    fast, out = jit(checked, backend), torch.zeros(2)
    for _ in range(2):
        fast(torch.ones(2), torch.eye(2), out)
    with pytest.raises(torch.linalg.LinAlgError):
        fast(torch.full((2,), 5.0), -torch.eye(2), out)
    assert out.tolist() == [1, 1]


@BACKENDS
def test_an_inference_tensor_is_restored_outside_inference_mode(backend):
    def step(table, flag):
        with torch.inference_mode():
            table[0].lgamma_()
        return 1 if flag else 2

    with torch.inference_mode():
        ours, theirs = torch.full((2, 2), 9.0), torch.full((2, 2), 9.0)
    fast = jit(step, backend)
    for flag in (YES, YES, NO):
        assert fast(ours, flag) == step(theirs, flag)
    assert torch.equal(ours, theirs)


@contextlib.contextmanager
def idle_thread():
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_undo_keeps_the_version_bumps_of_other_threads():
    table, log = torch.zeros(4), undo.Log()
    with idle_thread():
        log.before(undo.writes.Write(None, (), bumps=1), table)
        table[0].add_(1)
        table[1].add_(1)  # the other thread's
        log.roll_back()
    assert table._version == 1


def in_threads(work, count=4):
    threads = [threading.Thread(target=work, args=(k,)) for k in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@BACKENDS
def test_threads_keep_their_rows(backend):
    def step(states, slot):
        states.index_add_(0, slot, torch.ones(1, 8))
        return 1 if states[slot].sum() > 12 else 2

    fast, states = jit(step, backend), torch.zeros(200, 8)

    def serve(k):
        for slot in [*range(50 * k, 50 * k + 50)] * 2:
            fast(states, torch.tensor([slot]))

    in_threads(serve)
    assert (states == 2).all() and jitspec.stats(fast).hits > 100


@torch.library.custom_op("test_undo::count_", mutates_args=["table"])
def count_in(table: torch.Tensor, slot: torch.Tensor) -> None:
    table.index_add_(0, slot, torch.ones(1, 8))


@pytest.mark.filterwarnings("ignore:.*other threads are running")
def test_threads_keep_the_rows_that_a_custom_operator_writes():
    def step(states, slot):
        count_in(states, slot)
        return 1 if states[slot].sum() > 12 else 2

    fast, states = jitspec.jit(step), torch.zeros(200, 8)
    for expect in ("miss", "hit"):
        counted(fast, states.clone(), torch.tensor([0]), expect=expect)
    in_threads(lambda k: [fast(states, torch.tensor([slot])) for slot in [*range(50 * k, 50 * k + 50)] * 2])
    assert (states == 2).all() and "other threads" in str(jitspec.explain(fast))


def test_a_custom_operator_that_writes_all_of_its_argument_hits_among_threads():
    fast, table = jitspec.jit(lambda table: add_to(table[1], torch.ones(8))), torch.zeros(4, 8)
    with idle_thread():
        for expect in ("miss", "hit", "hit"):
            counted(fast, table, expect=expect)
    assert table.sum() == 24


def test_a_loaded_program_that_turns_a_call_down_changes_nothing(tmp_path):
    class Memory(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(2000, 2))

        def forward(self, x, position):
            self.rows[position] = x + torch.rand(2)
            return x + 1 if self.rows[position].sum() > 0 else x - 1

    fast, x, position = jitspec.jit(Memory()), torch.ones(1, 2), torch.tensor([0])
    fast(x, position)
    jitspec.save(fast, tmp_path / "memory")
    loaded = jitspec.load(tmp_path / "memory")
    for _ in range(4):
        loaded(x, position)
        before = loaded.rows.clone(), loaded.rows._version, torch.get_rng_state()
        with torch.profiler.profile(profile_memory=True) as profile, pytest.raises(jitspec.ProgramError):
            loaded(-7 * x, position)
        torch.testing.assert_close((loaded.rows, loaded.rows._version, torch.get_rng_state()), before)
        assert max(event.cpu_memory_usage for event in profile.events()) < loaded.rows.nbytes


# Random numbers

GENERATOR = torch.Generator()
LSTM = torch.nn.LSTM(3, 3, num_layers=2, dropout=0.5).requires_grad_(False)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + torch.rand(3)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


WEIGHT = torch.ones(3, requires_grad=True)
DRAWS = {
    "function": lambda x: Noisy.apply(x * WEIGHT).detach(),
    "custom_operator": noise_like,
    "trained": lambda x: (F.dropout(WEIGHT * torch.rand(3), 0.2) / 2).detach(),
    "rand": lambda x: torch.rand(3),
    "rand_like": lambda x: torch.rand_like(x) * torch.randn_like(x).sign().abs(),
    "resized_out": lambda x: torch.rand(3, out=torch.empty(0)),
    "dropout": lambda x: F.dropout(x + torch.rand(3), 0.2) / 2,
    "multinomial": lambda x: torch.multinomial(x + 1, 1) / 2,
    "replacement": lambda x: torch.multinomial(x + 1, 3, True) / 2,
    "rrelu": lambda x: F.rrelu(x - 1, 0.0, 1.0, training=True).abs(),
    "generator": lambda x: torch.rand(3, generator=GENERATOR),
    "lstm": lambda x: (LSTM(x[None] + 1)[0] * 1000).sin().abs()[0],
    "scan": lambda x: jitspec.scan(lambda h, _: (h + torch.rand(3) / 4, None), x, length=4)[0],
}


def sampler(draw):
    def sample(x):
        first = draw(x)
        if first[0] < 0.3:
            return first + torch.rand(1)
        return first * torch.randn(2).sum() if first[0] < 0.6 else first

    return sample


def stream(function, calls=30):
    torch.manual_seed(0)
    GENERATOR.manual_seed(0)
    return [function(torch.zeros(3)) for _ in range(calls)], torch.get_rng_state(), GENERATOR.get_state()


@BACKENDS
@pytest.mark.parametrize("company", [contextlib.nullcontext, idle_thread])
@pytest.mark.parametrize("name", DRAWS)
def test_the_random_stream_is_that_of_eager(name, company, backend):
    sample = sampler(DRAWS[name])
    fast = jit(sample, backend)
    with jitspec.disable():
        expected = stream(sample)
    with company():
        torch.testing.assert_close(stream(fast), expected)
    assert jitspec.stats(fast).hits > 15 and not draws.waiting


@BACKENDS
@pytest.mark.parametrize("name", DRAWS)
def test_the_eager_call_gets_the_draws_of_an_abandoned_hit(name, backend):
    def sample(x):
        return [x + 1] * int((DRAWS[name](x)[0] + torch.rand(())) * 1000)  # too many outcomes to record

    with jitspec.disable():
        expected = stream(lambda x: len(sample(x)))
    fast = jit(sample, backend)
    with idle_thread():
        torch.testing.assert_close(stream(lambda x: len(fast(x))), expected)


@BACKENDS
def test_an_error_leaves_the_stream_where_eager_does(backend):
    def step(table, rows):
        return table[rows + torch.randint(1, (1,))] + torch.rand(2)

    def after_error(function):
        torch.manual_seed(0)
        for _ in range(3):
            function(torch.ones(3, 2), torch.tensor([1]))
        with pytest.raises(IndexError):
            function(torch.ones(3, 2), torch.tensor([7]))
        return torch.get_rng_state()

    with idle_thread():
        assert torch.equal(after_error(jit(step, backend)), after_error(step))


@BACKENDS
def test_threads_share_out_the_stream_with_no_number_lost_or_repeated(backend):
    def sample():
        noise = torch.rand((), dtype=torch.float64)
        return noise + 0 if noise < 0.5 else noise * 1

    fast, drawn = jit(sample, backend), []
    torch.manual_seed(0)
    in_threads(lambda k: drawn.extend([float((fast if k else sample)()) for _ in range(200)]))
    torch.manual_seed(0)
    assert sorted(drawn) == sorted(float(sample()) for _ in range(800))
    assert jitspec.stats(fast).hits > 500


def test_a_trial_step_of_a_scan_hands_its_draws_to_the_loop():
    def step(h, _):
        return h + torch.rand(3), h

    def walk(x):
        return jitspec.scan(step, x, length=5)

    with jitspec.disable():
        expected = stream(walk, 5)
    with idle_thread():
        torch.testing.assert_close(stream(walk, 5), expected)


# Memory that is reached in two ways


@pytest.mark.parametrize("count", [3, 40])
def test_written_inputs_that_overlap_are_found_among_many(count):
    def average(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            target.lerp_(source, 0.5)

    fast, rng = jitspec.jit(average, warmup=0), random.Random(0)
    for shift in (0, 0, 0, 2, -2, 0):
        places = rng.sample(range(4, 16 * count + 4, 8), 2 * count)
        if shift:
            places[-1] = places[0] + shift  # the last source overlaps the first target
        ours, theirs = torch.arange(16.0 * count + 8), torch.arange(16.0 * count + 8)
        for function, memory in ((fast, ours), (average, theirs)):
            views = [memory[place : place + 4] for place in places]
            function(views[:count], views[count:])
        assert torch.equal(ours, theirs)
    assert assert_native(fast) and jitspec.stats(fast).hits == 5


def test_an_array_is_read_after_the_kernel_that_writes_its_memory():
    array = np.zeros(3, np.float32)
    shared = torch.from_numpy(array)

    def step(x):
        shared.add_(x)
        return x.new_tensor(array)

    fast = jitspec.jit(step, warmup=0)
    assert [fast(torch.ones(3))[0].item() for _ in range(3)] == [1, 2, 3]
    assert assert_native(fast, whole=False).groups


@pytest.mark.parametrize(
    "update",
    [
        lambda t: t.mul_(t[:, :1]),
        lambda t: t.masked_fill_(t > 9, t[2, 7]),
        lambda t: t.addcmul_(t, t[:, 3:4]),
    ],
)
def test_an_operand_that_overlaps_the_target_of_an_in_place_operator(update):
    def step(x):
        return update(x * 2) + 1

    fast, x = jitspec.jit(step, warmup=0), torch.arange(24.0).view(3, 8)
    for _ in range(2):
        torch.testing.assert_close(fast(x), step(x))
    assert assert_native(fast, whole=False).groups
