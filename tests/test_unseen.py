"""What torch and Python do where neither the dispatcher nor an instruction shows it."""

import collections
import contextlib
import functools
import operator
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, check_native, counted
from torch import ones, randn

import jitspec


def outcome(function, *args):
    torch.manual_seed(0)
    try:
        return function(*args)
    except Exception as error:
        return type(error)


def agree(function, calls):
    """Compare with eager on each tuple of arguments, and return the jitted function."""
    fast = jitspec.jit(function)
    for args in calls:
        got, want = outcome(fast, *args), outcome(function, *args)
        if isinstance(got, type) or isinstance(want, type):
            assert got is want
        else:
            assert_same(got, want)
    return fast


def hits(fast):
    return jitspec.stats(fast).hits


# Numbers that vary


@pytest.mark.parametrize("drop", [F.dropout, F.dropout1d, F.alpha_dropout])
@pytest.mark.parametrize("first", [0.0, 0.4, 1.0])
def test_a_varying_dropout_rate_passes_through_its_special_values(drop, first):
    def function(x, p):
        h = x + 1
        y = drop(h, p, True)
        y += 1  # which changes h if nothing was dropped
        return h, y

    rates = [0.1, 0.2, 0.3, first, first, 0.5, 0.6, 0.7, 0.0, 0.0, 1.0, 0.8]
    assert hits(agree(function, [(ones(8, 8), p) for p in rates])) >= 3


def test_a_dropout_rate_in_a_tensor_goes_to_zero_and_back():
    def function(x, p):
        y = torch.dropout(x, p, True)
        return y, y is x

    agree(function, [(ones(8), torch.tensor(p)) for p in (0.0, 0.0, 0.5, 0.4, 0.3, 0.0, 0.2)])


def test_a_call_that_returns_its_argument_for_some_integers():
    agree(lambda x, n: x.flatten(n.item()) * 2, [(ones(2, 3), torch.tensor(n)) for n in (1, 1, 1, 0)])


# Sequences


@pytest.mark.parametrize("kind", [list, collections.deque, collections.UserList])
@pytest.mark.parametrize(
    "make",
    [
        lambda kind, x: torch.as_tensor(kind([x[0], x[1]])),
        lambda kind, x: x.new_tensor([kind([x[0], 1.0])]),
        lambda kind, x: torch.Tensor(kind([x[0], x[1]])),
        lambda kind, x: (
            torch.sparse_coo_tensor([[0, 1]], kind([x[0], x[1]]), check_invariants=True).coalesce().values()
        ),
        lambda kind, x: x[None][:, kind([x.argmax(), x.argmin()])],
    ],
)
def test_a_tensor_made_from_a_sequence_of_tensors(kind, make):
    fast = agree(lambda x: make(kind, x), [(torch.tensor([n, 1.5]),) for n in range(5)])
    assert hits(fast) or kind is collections.UserList


# Identity


def copy_of(constant):
    return eval(repr(constant))


@pytest.mark.parametrize("same", [lambda a, b: a is b, operator.is_])
@pytest.mark.parametrize("constant", ["two words", 10_000, 1.5, (1, 2), 2j])
def test_equal_constants_are_told_apart_by_identity(same, constant):
    holder = types.SimpleNamespace(pair=(constant, constant))
    fast = jitspec.jit(lambda: same(*holder.pair))
    assert all(fast() for _ in range(4)) and hits(fast) == 3
    holder.pair = constant, copy_of(constant)
    assert not any(fast() for _ in range(4))
    holder.pair = constant, constant
    assert fast()


def test_an_argument_is_compared_with_a_literal_by_identity():
    def function(mode):
        literal = "two words"
        return mode is literal

    literal = function.__code__.co_consts[-1]
    agree(function, [(literal,)] * 4 + [(copy_of(literal),)] * 4 + [(literal,)])


@pytest.mark.parametrize("same", [lambda a, b: a is b, operator.is_])
@pytest.mark.parametrize("number", [lambda t: t.item(), int, lambda t: t.item() * 1])
def test_a_small_int_from_a_tensor_is_the_one_that_python_shares(same, number):
    agree(lambda t: same(number(t), 1), [(torch.tensor(n),) for n in (1, 1, 1, 2, 1)])


def test_a_recording_hands_out_the_shared_small_ints():
    one, log = 1, []
    result = jitspec.jit(lambda t: (log.append(t.item()), {"n": t.item()}, t.item()))(torch.tensor(1))
    assert log[0] is result[1]["n"] is result[2] is one


class Offset:
    def __radd__(self, x):
        return x + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x != None else x,  # noqa: E711
        lambda x: x if x == "auto" or x == () or [] == x else x + 1,  # noqa: SIM300
        lambda x: x + Offset(),
    ],
)
def test_an_operand_that_a_tensor_declines(function):
    check_native(function, ones(3))


def test_a_list_that_is_extended_by_a_tensor():
    log = []

    @jitspec.jit
    def function(x, log):
        log += x

    for _ in range(4):
        function(ones(2), log)
    assert len(log) == 8


# Cached functions


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(2, typed=True)])
@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_cached_result_is_computed_in_the_middle_of_the_call(cache, mode):
    w, config = ones(2, 2, requires_grad=True), types.SimpleNamespace(gain=1)
    table = cache(lambda n, *, power: w @ w * config.gain)

    def function(x):
        config.gain = 2
        with mode():
            scale = table(1, power=2)
        config.gain = 1
        return scale

    fast, want = jitspec.jit(function), function(ones(2))
    for step in range(9):
        if step % 3 == 0:
            table.cache_clear()
        assert_same(fast(ones(2)), want)
    assert hits(fast) >= 4


# Finalizers


def test_finalizers_run_on_each_call():
    log = []

    class Plain:
        pass

    class Scope:
        def __del__(self):
            log.append(None)

    def steps():
        try:
            yield
        finally:
            log.append(None)

    def started():
        generator = steps()
        next(generator)
        return generator

    def watched():
        obj = Plain()
        return weakref.ref(obj, log.append), obj

    def finalized():
        obj = Plain()
        weakref.finalize(obj, log.append, None)
        return obj

    for make in (Scope, lambda: object.__new__(Scope), started, watched, finalized):

        def function(x, make=make):
            held = make()  # noqa: F841
            return x + 1

        counts = []
        for f in (function, jitspec.jit(function)):
            log.clear()
            for _ in range(5):
                f(ones(1))
            counts.append(len(log))
        assert counts[0] == counts[1], make


def test_generators_that_need_no_clean_up_hit():
    @contextlib.contextmanager
    def scope():
        try:
            yield
        finally:
            pass

    def function(x):
        with scope():
            return x + next(n for n in (1, 2))

    check_native(function, ones(2))


# Warnings from C++


def warnings_of(function, action, *args):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter(action)
        result = outcome(function, *args)
    return result is UserWarning, [(str(w.message), w.filename, w.lineno) for w in seen]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:1].var() + 1,
        lambda x: x[torch.ones(2, dtype=torch.uint8)],
        lambda x: x[None][[slice(None), 0]] + 1,
    ],
)
@pytest.mark.parametrize("first", ["ignore", "always", "default"])
def test_a_warning_from_torch_is_issued_as_in_eager(function, first):
    fast = jitspec.jit(function)
    for action in (first, first, first, "always", "ignore", "error", "default"):
        assert warnings_of(fast, action, ones(2)) == warnings_of(function, action, ones(2))
    assert hits(fast) >= 4


def test_a_line_that_has_warned_is_known_to_and_stays_silent():
    def function(x):
        return x[:1].std()

    fast = jitspec.jit(function)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        for f in (function, fast, fast, fast, fast):
            f(ones(2))
    assert len(seen) == 1
    assert warnings_of(fast, "error", ones(2))[0]


def test_a_warning_that_comes_once_leaves_the_call_native():
    def function(x):
        return torch.meshgrid(x, x)[0] + 1

    fast = jitspec.jit(function)
    assert sum(len(warnings_of(fast, "always", ones(2))[1]) for _ in range(4)) <= 1
    assert_native(fast)
    torch.set_warn_always(True)
    try:
        for _ in range(4):
            assert warnings_of(fast, "always", ones(2)) == warnings_of(function, "always", ones(2))
    finally:
        torch.set_warn_always(False)


@pytest.mark.parametrize("warn", [torch.tensor, lambda x: x[torch.ones(2, dtype=torch.uint8)]])
def test_a_step_may_fail_after_a_warning_that_python_shows_once(warn):
    def function(x):
        y = warn(x)
        return y + 1 if x.sum() > 0 else -y

    def shown(function, action, signs):
        with warnings.catch_warnings(record=True) as seen:
            warnings.resetwarnings()
            warnings.simplefilter(action)
            results = [function(sign * ones(2)).tolist() for sign in signs]
        return results, [(str(w.message), w.lineno) for w in seen]

    fast = jitspec.jit(function, warmup=0)
    assert shown(fast, "default", [1] * 4) == shown(function, "default", [1] * 4)
    assert hits(fast) == 3
    assert_native(fast, whole=False)
    for action in ("default", "ignore", "always"):
        assert shown(fast, action, [-1, 1, -1]) == shown(function, action, [-1, 1, -1])


def test_a_hit_does_not_warn_ahead_of_a_check_that_fails():
    fast = jitspec.jit(lambda x: torch.tensor(x) if x.sum() > 0 else x + 1, warmup=0)
    counts = [len(warnings_of(fast, "always", sign * ones(2))[1]) for sign in (1, 1, 1, -1)]
    assert counts == [1, 1, 1, 0] and hits(fast) == 2


def test_a_warning_that_the_call_hides_stays_hidden():
    def function(x):
        with warnings.catch_warnings(action="ignore"):
            return torch.tensor(x)

    fast = jitspec.jit(function, warmup=0)
    assert not any(warnings_of(fast, "always", ones(2))[1] for _ in range(4))


def test_a_warning_is_not_repeated_by_an_abandoned_hit():
    def function(x):
        y = x[:1].var()
        return y if x.sum() > 0 else -y

    fast = jitspec.jit(function)
    for sign in (1, 1, 1, 1, -1):
        assert len(warnings_of(fast, "always", sign * ones(2))[1]) == 1


# Errors that depend on more than a spec


@pytest.mark.parametrize("warm", [1, 4])
@pytest.mark.parametrize("first", [slice(4, 8), slice(0, 4)])
def test_an_overlap_error_comes_after_the_effects_before_it(warm, first):
    log = []

    @jitspec.jit
    def function(a, b):
        log.append("before")
        try:
            a.add_(b)
        finally:
            log.append("finally")

    x = ones(8)
    for _ in range(warm):
        function(x[:4], x[first])
    log.clear()
    with pytest.raises(RuntimeError, match="single memory location"):
        function(x[:4], x[1:5])
    assert log == ["before", "finally"]
    counted(function, x[:4], x[first], expect="hit")


def test_an_inference_tensor_cannot_be_saved():
    w = ones(2, requires_grad=True)

    def function(x):
        try:
            return x * w
        except RuntimeError:
            return x.clone() * w + 1

    with torch.inference_mode():
        frozen = ones(2)
    agree(function, [(ones(2),)] * 4 + [(frozen,)])


@pytest.mark.parametrize("quantile", [torch.nanquantile, torch.Tensor.quantile, torch.ops.aten.quantile])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_quantiles_are_checked(quantile, mode):
    with mode():
        calls = [(randn(8), torch.tensor([q])) for q in (1.5, 0.5, 0.4, 0.3, -0.1, 0.2)]
        assert hits(agree(lambda x, q: quantile(x, q), calls)) == 3


@pytest.mark.parametrize("function", [torch.linalg.svdvals, torch.linalg.eigvalsh, torch.linalg.eigvals])
def test_a_spectrum_is_computed_without_its_vectors(function, tmp_path):
    fast, x = jitspec.jit(lambda x: function(x)), randn(20, 20)
    assert all(torch.equal(fast(x), function(x)) for _ in range(3))
    jitspec.save(fast, tmp_path / "program")
    assert torch.equal(jitspec.load(tmp_path / "program")(x), function(x))


@pytest.mark.parametrize("bias", [ones(3, dtype=torch.float64), ones(5, 1, 1, 3)])
def test_a_bias_that_does_not_fit(bias):
    agree(lambda x, w: F.linear(x.transpose(0, 1), w, bias), [(ones(2, 2, 4), ones(3, 4))] * 3)


def test_an_attention_mask_that_does_not_fit():
    def function(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    agree(function, [(ones(3, 4), ones(2, 3, 3))] * 3)


def test_quantiles_keep_their_gradient():
    def gradient(x, q):
        return torch.autograd.grad(fast(x, q).sum(), x)

    fast = jitspec.jit(lambda x, q: (x * 2).quantile(q).tanh())
    for _ in range(5):
        x, q = randn(8, requires_grad=True), torch.rand(2)
        assert_same(gradient(x, q), torch.autograd.grad(fast.__wrapped__(x, q).sum(), x))


def test_identity_asked_through_a_builtin():
    first, second = (float(text) for text in ("1.5", "1.5"))
    calls = [(first, first)] * 3 + [(first, second)]
    agree(lambda a, b: ones(1) * all(map(operator.is_, [a], [b])), calls)
