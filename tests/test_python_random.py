"""Draws from `random` and `np.random` give eager's stream on hits, misses and abandoned hits."""

import random
import sys
import threading

import numpy as np
import pytest
import torch
from checks import assert_native, counted

import jitspec
from jitspec.host import generators
from jitspec.runtime.undo import drafts

X = torch.arange(6.0)
OWN, LEGACY, MODERN = random.Random(), np.random.RandomState(), np.random.default_rng()
TWISTER = np.random.Generator(np.random.MT19937())


def seed(number):
    for generator in (random, np.random, OWN, LEGACY):
        generator.seed(number)
    for generator in (MODERN, TWISTER):
        generator.bit_generator.state = type(generator.bit_generator)(number).state


def stream(function, calls):
    """The results, with a new seed half way, and what each generator gives afterwards."""
    results = []
    for number in (1, 2):
        seed(number)
        results += [function(X) for _ in range(calls // 2)]
    tails = [random.gauss(), OWN.gauss(), np.random.normal(), LEGACY.normal(), TWISTER.random()]
    return results, tails, MODERN.random(2, np.float32).tolist()


def check(function, calls=8, misses=1, **options):
    fast = jitspec.jit(function, **options)
    torch.testing.assert_close(stream(fast, calls), stream(function, calls))
    assert jitspec.stats(fast).hits >= calls - misses, str(jitspec.explain(fast))
    return fast


def shuffles(x):
    order, array = list(range(6)), np.arange(6)
    random.shuffle(order)
    np.random.shuffle(array)
    return x[order] * 2 + x[array]


DRAWS = {
    "floats": lambda x: x * random.random() + random.uniform(-1, 1) * OWN.gauss(0, 2) - random.gauss(),
    "ints": lambda x: (x * 2, random.randint(0, 99), OWN.randrange(5), x[random.randrange(6)]),
    "rounded": lambda x: x * int(random.random() * 100) + random.randint(1, 99) * x,
    "choices": lambda x: x[random.sample(range(6), 3)] * random.choice([0.5, 1.5, 2.5]),
    "weighted": lambda x: x + torch.tensor(random.choices([1, 2, 3], weights=[1, 1, 2], k=6)),
    "legacy": lambda x: x * np.random.rand() + torch.from_numpy(LEGACY.normal(size=6)) + np.random.normal(),
    "batch": lambda x: x[np.random.randint(0, 6, size=4)] * 2 + x[LEGACY.permutation(6)[:4]],
    "modern": lambda x: x * MODERN.uniform() + x[MODERN.integers(6, size=6)] + TWISTER.normal(),
    "policy": lambda x: np.random.choice(6, p=x.double().softmax(0).numpy()),
    "shuffles": shuffles,
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_hit_with_native_kernels(name):
    assert assert_native(check(DRAWS[name]), whole=False).groups


@pytest.mark.parametrize("backend", ["replay", "auto"])
@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.gauss() > 0,
        lambda: np.random.normal() + OWN.random() > 0.5,
        lambda: MODERN.random(dtype=np.float32) > 0.5,
        lambda: (X * TWISTER.normal()).sum() > 0,
        lambda: random.choice([True, False]),
    ],
)
def test_a_branch_on_a_draw_is_a_check(draw, backend):
    check(lambda x: x + LEGACY.rand() if draw() else x * 2, calls=30, misses=2, backend=backend)


def test_the_eager_call_gets_the_numbers_of_abandoned_hits():
    names = [str(number) for number in range(30)]
    check(lambda x: x * int(random.choice(names)) + np.random.rand(), calls=60, misses=59, backend="replay")


@pytest.mark.parametrize("backend", ["replay", "auto"])
def test_a_commit_is_taken_back(backend):
    total = torch.zeros(6)

    def step(x):
        total.copy_(x * (random.random() - 0.5))
        return x + np.random.rand() if total.sum() > 0 else x - random.random()

    check(step, calls=30, misses=2, backend=backend)


def test_a_kernel_that_declines_its_data_repeats_no_draw():
    fast = check(lambda x: torch.fft.rfft((x.repeat(4) * random.random()).log()).abs().isfinite().all())
    assert assert_native(fast, whole=False).groups


@pytest.mark.parametrize("backend", ["replay", "auto"])
def test_a_list_that_was_empty_may_have_items(backend):
    check(lambda x: (x * 2, random.sample(range(9), random.randint(0, 1))), 20, misses=2, backend=backend)


def test_a_random_crop_gets_one_entry_for_all_offsets():
    def crop(x):
        start = random.randint(0, 40)
        return torch.arange(50.0)[start : start + 6] * x, np.arange(50)[start : start + 2]

    check(crop, calls=20, misses=4)


def test_a_replaced_method_is_noticed(monkeypatch):
    generator = random.Random(0)
    fast = jitspec.jit(lambda x: x * generator.uniform(0, 2))
    for _ in range(4):
        fast(X)
    monkeypatch.setattr(generator, "random", lambda: 0.5, raising=False)
    assert torch.equal(counted(fast, X, expect="fallback"), X)


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_no_number_is_lost_or_repeated_among_threads(make, monkeypatch):
    monkeypatch.setattr(drafts, "_credit", {})
    generator, seen = make(0), []

    def act(x):
        number = generator.random()
        return number, x + 1 if number < 0.5 else x - 1

    def draw():
        seen.extend([generator.random() for _ in range(30_000)])

    fast, thread, interval = (
        jitspec.jit(act, backend="replay"),
        threading.Thread(target=draw),
        sys.getswitchinterval(),
    )
    seen += [fast(X)[0] for _ in range(20)]
    sys.setswitchinterval(1e-5)
    try:
        thread.start()
        seen += [fast(X)[0] for _ in range(300)]
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    reference = make(0)
    assert sorted(seen) == sorted(reference.random() for _ in seen)


def test_a_generator_that_threads_compete_for_is_left_to_eager(monkeypatch):
    generator = random.Random(0)
    fast = jitspec.jit(lambda x: x + 1 if generator.random() < 2 else x)
    for _ in range(3):
        fast(X)
    monkeypatch.setitem(drafts._credit, id(generator), -1)
    counted(fast, X, expect="fallback")
    assert "other threads" in str(jitspec.explain(fast))


def test_the_usual_generators_are_known():
    for generator in (OWN, LEGACY, MODERN, TWISTER):
        assert generators.is_known(type(generator), type(generators.bit_generator(generator)))


def test_a_step_of_a_scan_draws_anew():
    check(lambda x: jitspec.scan(lambda h, row: (h + row * random.random(), h), x[0], x), misses=8)


def test_save_refuses_it(tmp_path):
    fast = jitspec.jit(lambda x: x * random.random())
    fast(X)
    with pytest.raises(jitspec.ProgramError, match="random"):
        jitspec.save(fast, tmp_path / "program")
