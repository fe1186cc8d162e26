"""NumPy around the tensors stays in the fast path, and behaves as in eager."""

import collections
import copy
import math
import types
import warnings

import numpy as np
import pytest
import torch
from checks import assert_native, counted, entries

import jitspec

WEIGHT = torch.linspace(-1, 1, 16).reshape(4, 4)
LOW, HIGH = np.full(4, -0.5, np.float32), np.full(4, 0.5, np.float32)


def net(array):
    return (torch.as_tensor(array, dtype=torch.float32) @ WEIGHT).tanh()


def assert_alike(got, want):
    assert type(got) is type(want)
    if isinstance(want, (tuple, list)):
        for pair in zip(got, want, strict=True):
            assert_alike(*pair)
    elif isinstance(want, (np.ndarray, np.generic)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    else:
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


def compare(function, calls=6, entries_needed=1, **options):
    """On new arrays, which it may write to. All but the recordings are hits."""
    fast, rng = jitspec.jit(function, strict=True, **options), np.random.default_rng(0)
    for _ in range(calls):
        theirs = rng.normal(size=4)
        ours = theirs.copy()
        assert_alike((fast(ours), ours), (function(theirs), theirs))
    assert jitspec.stats(fast).misses == entries_needed, str(jitspec.explain(fast))
    return fast


def unpacks(a):
    x, y, *rest = a
    return net(np.array([math.cos(x), y * 2, *rest]))


def fills_a_buffer(a):
    buffer = np.zeros((2, 4), np.float32)
    row = buffer[1]
    buffer[1, :2] = a[:2]
    return net(row), buffer


def normalises_in_place(a):
    probabilities = net(a).exp().numpy()
    probabilities /= probabilities.sum()
    return probabilities


def writes_to_a_borrowed_tensor(a):
    array = a.astype(np.float32)
    before = array + 0
    torch.from_numpy(array).mul_(2)
    return before, array + 0, array


def writes_to_a_lending_tensor(a):
    tensor = net(a)
    array = tensor.numpy()
    before = array * 1
    tensor.add_(1)
    return before, array * 1


def ignores_errors(a):
    with np.errstate(divide="ignore", invalid="ignore"):
        return net(np.nan_to_num(np.log(a)))


def writes_to_its_argument(a):
    a[1:] *= 2
    np.clip(a, -1, 1, out=a)
    return net(a)


IDIOMS = {
    "before and after": lambda a: np.clip(net((a - 0.5).astype(np.float32)).numpy(), LOW, HIGH).reshape(
        1, -1
    ),
    "stacks": lambda a: net(np.stack([a, -a]).mean(0) + np.concatenate([a[2:], a[:2]])).numpy().squeeze(),
    "metadata": lambda a: net(np.array(a).reshape(-1, *a.shape)[0] * len(a * 2) * (a + 1).size).numpy().T,
    "scalars": lambda a: (net(a) * a.std() + float(a[0]) - np.float32(a[1]), a.max(), a[0].item()),
    "ints": lambda a: (int(net(a).numpy().argmax()), a.argmin(), a[np.argmax(a)], net(a).numpy().tolist()),
    "masks": lambda a: (net(np.where(~(a > 0), a, 0)), a[a > -9].sum(), (a > 0).sum()),
    "indices": lambda a: net(a)[np.argsort(a)] + WEIGHT[a.argmax()],
    "functions": lambda a: net(np.roll(a, 1) / np.linalg.norm(a) + np.ones(4) * np.maximum.reduce(a)),
    "pieces": lambda a: net(np.hstack(np.split(a, 2)[::-1])),
    "loops": lambda a: net([x * y for x, y in zip(a, LOW, strict=True)]) + net([abs(x) for x in a]),
    "copies": lambda a: net(copy.deepcopy({"a": a * 2})["a"] + np.asarray(a).copy()),
    "items": lambda a: np.mean([net(a).sum().item(), net(a).max().item()]),
    "builtins": lambda a: (net(a) * sum(a) / max(a), sum([a, a]), min([net(a)[0].item(), float(a[1])])),
    "reflected": lambda a: a[0] * net(a) + np.float32(a[1]) * net(a) + (a[2] - net(a)) * a.argmax(),
    "from a tensor": lambda a: np.asarray(net(a), np.float64) * 2,
    "lists": lambda a: torch.tensor(a.tolist()) * a.tolist()[1],
    "constants": lambda a: (net(a), np.arange(3)[1:]),
    **{
        function.__name__: function
        for function in (
            unpacks,
            fills_a_buffer,
            normalises_in_place,
            writes_to_a_borrowed_tensor,
            writes_to_a_lending_tensor,
            ignores_errors,
            writes_to_its_argument,
        )
    },
}


@pytest.mark.parametrize("name", IDIOMS)
def test_it_hits_with_native_kernels(name):
    assert assert_native(compare(IDIOMS[name]), whole=False).groups


def test_a_branch_on_an_array_is_a_check():
    compare(lambda a: net(a) if a[0] > 0 else net(-a), calls=20, entries_needed=2)
    compare(lambda a: net(a) * max(a[0], 0), calls=20, entries_needed=2, backend="replay")


def test_a_shape_that_depends_on_values_is_checked_where_it_is_read():
    compare(lambda a: len(a[:2][a[:2] > 0]), calls=30, entries_needed=3, backend="replay")
    compare(
        lambda a: [x * 2 for x in a[:2][a[:2] > 0].tolist()], calls=30, entries_needed=3, backend="replay"
    )
    compare(lambda a: a[:2][a[:2] > 0].squeeze().ndim, calls=30, entries_needed=2, backend="replay")


def test_one_entry_serves_tensors_of_any_size():
    def function(x):
        return np.clip((x * 2).numpy(), 0, 1).mean(1)

    fast = jitspec.jit(function, dynamic=True)
    for rows in range(5, 10):
        x = torch.randn(rows, 3)
        assert_alike(fast(x), function(x))
    assert jitspec.stats(fast).misses == 1 and assert_native(fast, whole=False).groups


def test_results_alias_what_they_do_in_eager():
    fast = jitspec.jit(lambda a: (np.asarray(a), a.reshape(2, 2), torch.from_numpy(a[1:]), np.zeros(2)))
    fresh = []
    for _ in range(4):
        array = np.ones(4)
        same, view, tensor, zeros = fast(array)
        array[1] = 7
        assert same is array and view[0, 1] == tensor[0] == 7 and not zeros.any()
        zeros += 1
        fresh.append(zeros)
    assert jitspec.stats(fast).hits == 3


@pytest.mark.parametrize("backend", ["replay", "auto"])
def test_a_write_to_state_happens_once_when_a_hit_is_abandoned(backend):
    def step(state, a):
        state.total += a
        state.rows[np.argmax(a)] += 1
        state.frames.append(a * 2)
        return net(np.stack(state.frames)) if net(a).sum() > 0 else net(state.total)

    ours, theirs = (
        types.SimpleNamespace(total=np.zeros(4), rows=np.zeros(4), frames=collections.deque(np.eye(4)[:2], 2))
        for _ in range(2)
    )
    fast = jitspec.jit(step, backend=backend)
    for a in np.random.default_rng(0).normal(size=(30, 4)):
        assert_alike((fast(ours, a), ours.total, ours.rows), (step(theirs, a), theirs.total, theirs.rows))
    assert jitspec.stats(fast).hits == 28


def test_a_tensor_sees_a_write_through_its_array():
    array = np.zeros(4, np.float32)
    tensor = torch.from_numpy(array)

    def step(a):
        array[:] = 1
        before = tensor * 2
        array[:] = a
        return before + 0, tensor * 2

    compare(step)


def test_an_array_sees_a_write_through_its_tensor():
    array = np.zeros(4, np.float32)
    tensor = torch.from_numpy(array)

    def step(a):
        tensor.copy_(net(a))
        return array * 2

    assert assert_native(compare(step), whole=False).groups


def test_a_borrowed_array_may_turn_out_to_hold_a_tensor_that_is_written():
    def step(state, array):
        x = torch.from_numpy(array)
        state.add_(1)
        return x * 2

    fast = jitspec.jit(step)
    for _ in range(4):
        fast(torch.zeros(4), np.zeros(4, np.float32))
    assert assert_native(fast, whole=False).groups
    for _ in range(4):
        array = np.zeros(4, np.float32)
        assert fast(torch.from_numpy(array), array).tolist() == [2] * 4


def test_a_training_step_takes_arrays():
    def make():
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)

        def step(data):
            batch = data[np.random.randint(0, len(data), size=3)]
            optimizer.zero_grad()
            loss = layer(torch.from_numpy(batch) + torch.from_numpy(data[:3])).square().mean()
            loss.backward()
            optimizer.step()
            return np.mean([loss.item(), 1.0])

        return step

    fast, losses = jitspec.jit(make()), []
    for step in (fast, make()):
        np.random.seed(0)
        losses.append([step(np.random.rand(8, 4).astype(np.float32)) for _ in range(8)])
    assert_alike(*losses)
    assert jitspec.stats(fast).hits >= 5 and assert_native(fast, whole=False).groups


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int64])
def test_a_scalar_that_keeps_changing_becomes_an_input(kind):
    def step(state, reward):
        state.mean = state.mean * 0.5 + reward
        return WEIGHT * reward + state.mean

    fast = jitspec.jit(step)
    ours, theirs = (types.SimpleNamespace(mean=np.float64(0)) for _ in range(2))
    for reward in np.arange(1, 21).astype(kind):
        assert_alike((fast(ours, reward), ours.mean), (step(theirs, reward), theirs.mean))
    assert jitspec.stats(fast).hits >= 15, str(jitspec.explain(fast))
    assert_native(fast)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_learning_rate_from_numpy_goes_to_the_kernels(kind):
    def train(jit):
        weight = WEIGHT.clone().requires_grad_()
        optimizer = kind([weight], lr=0.1)

        @jit
        def step():
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()

        for count in range(12):
            optimizer.param_groups[0]["lr"] = 0.1 * np.cos(count / 10)
            step()
        return weight.detach(), step

    (got, fast), (want, _) = train(jitspec.jit), train(lambda step: step)
    assert_alike(got, want)
    assert jitspec.stats(fast).hits >= 6, str(jitspec.explain(fast))
    assert_native(fast)


def test_warnings_and_errors_are_eagers():
    fast = jitspec.jit(lambda a: net(np.log(a)))
    for _ in range(4):
        fast(np.ones(4))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        counted(fast, np.zeros(4), expect="fallback")
    assert [(w.category, w.filename) for w in seen] == [(RuntimeWarning, __file__)]
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        fast(np.zeros(4))
    with np.errstate(divide="ignore"):
        fast(np.zeros(4))
        counted(fast, np.zeros(4), expect="hit")
    with pytest.warns(RuntimeWarning, match="divide"):
        fast(np.zeros(4))


def test_a_constant_warns_once_its_error_is_no_longer_ignored():
    fast = jitspec.jit(lambda x: x * np.log(0))
    with np.errstate(divide="ignore"):
        fast(WEIGHT)
        counted(fast, WEIGHT, expect="hit")
    with pytest.warns(RuntimeWarning, match="divide"):
        fast(WEIGHT)


def test_a_bad_index_and_a_read_only_array_raise():
    def function(a, index):
        a[index] = 1
        return a

    fast = jitspec.jit(function)
    for _ in range(4):
        fast(np.zeros(3), np.array([1]))
    with pytest.raises(IndexError):
        fast(np.zeros(3), np.array([3]))
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fast(frozen, np.array([1]))


def test_gradients_are_compiled_behind_numpy():
    weight = WEIGHT.clone().requires_grad_()

    def loss(a):
        return (torch.as_tensor(a.astype(np.float32) * 2) @ weight).tanh().square().sum()

    fast = jitspec.jit(loss, strict=True)
    for a in np.random.default_rng(0).normal(size=(5, 4)):
        assert_alike(*(torch.autograd.grad(function(a), weight) for function in (fast, loss)))
    assert entries(fast)[-1].native.backward


def reads_unseen(a):
    buffer = np.zeros(4)
    items = reversed(buffer)
    buffer[:] = a
    return list(items)


def reads_through_strides(a):
    buffer = np.zeros(4)
    windows = np.lib.stride_tricks.as_strided(buffer, (3, 2), (8, 8))
    buffer[:] = a
    return windows.sum()


def reads_through_a_subclass(a):
    buffer = np.zeros(4)
    records = buffer.view(np.recarray)
    buffer[:] = a
    return float(records.sum())


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.mean(a, where=a > -9),
        reads_through_strides,
        reads_through_a_subclass,
        lambda a: np.clip(a * 1, 0, 1, a),
        lambda a: (a * 2).flags.writeable,
        lambda a: np.nanmean(a),
        reads_unseen,
    ],
)
def test_what_is_not_followed_runs_eagerly(function):
    fast = jitspec.jit(lambda a: function(a))
    for a in np.random.default_rng(0).normal(size=(4, 4)):
        np.testing.assert_equal(counted(fast, a.copy(), expect="fallback"), function(a))


def test_save_refuses_a_write_to_an_array_from_outside(tmp_path):
    fast = jitspec.jit(writes_to_its_argument)
    fast(np.ones(4))
    with pytest.raises(jitspec.ProgramError, match="NumPy"):
        jitspec.save(fast, tmp_path / "program")


@pytest.mark.parametrize(("algorithm", "environment"), [("PPO", "CartPole-v1"), ("SAC", "Pendulum-v1")])
def test_stable_baselines3_predicts_in_one_hit(algorithm, environment):
    model = getattr(pytest.importorskip("stable_baselines3"), algorithm)("MlpPolicy", environment, seed=0)
    fast = jitspec.jit(model.policy.predict)
    for _ in range(6):
        observation = model.observation_space.sample().clip(-1, 1)
        got, want = (predict(observation, deterministic=True)[0] for predict in (fast, model.policy.predict))
        assert_alike(got, want)
    assert jitspec.stats(fast).hits >= 4, str(jitspec.explain(fast))
    assert assert_native(fast, whole=False).groups


@pytest.mark.parametrize("kind", [float, np.float64, np.array])
def test_a_result_has_eagers_dtype_whatever_the_value_of_a_scalar(kind):
    """In NumPy 1, a float32 array times a scalar beyond its range is float64."""

    def function(scale):
        with np.errstate(over="ignore"):
            scaled = HIGH * scale
        return torch.from_numpy(scaled) * 2, scaled.dtype == np.float32

    fast, before = jitspec.jit(function, strict=True), np.geterr()
    for scale in (0.5, 1.5, 2.5, 3.5, 4.5, 1e200, 5.5, 2e200):
        assert_alike(fast(kind(scale)), function(kind(scale)))
    assert jitspec.stats(fast).hits >= 3 and np.geterr() == before
