"""Python that libraries wrap around their tensors: settings on classes, memo keys, closures in functions."""

import abc
import contextlib
import gc
import pickle
import sys
import typing
import weakref

import pytest
import torch
from checks import assert_native, assert_same, counted
from torch import nn

import jitspec

X = torch.linspace(-1, 1, 4)


@pytest.fixture
def Scale():
    class Scale:
        value = 1

        def __init__(self, value):
            self.values = type(self).value, value

        def __enter__(self):
            type(self).value = self.values[1]

        def __exit__(self, *error):
            type(self).value = self.values[0]

    return Scale


def test_a_class_attribute_that_is_restored_needs_no_write(Scale):
    def function(x, factor):
        with Scale(factor):
            inside = x * Scale.value
        return inside + Scale.value

    fast = jitspec.jit(function, warmup=0, strict=True)
    for outer, factor in (1, 3), (1, 4), (1, 5), (2, 5):
        Scale.value = outer
        fast(X, factor)
        assert_same(counted(fast, X, factor, expect="hit"), X * factor + outer)
        assert Scale.value == outer
    assert_native(fast)


def test_a_class_attribute_that_stays_changed_runs_eagerly(Scale):
    @jitspec.jit
    def toggle(x):
        Scale.value = 3 - Scale.value
        return x * Scale.value

    assert [toggle(X)[-1].item() for _ in range(6)] == [2, 1] * 3
    assert jitspec.stats(toggle).hits == 0
    assert "leaves the class attribute" in str(jitspec.explain(toggle))


def test_a_subclass_that_gains_the_attribute_is_not_restored(Scale):
    class Inner(Scale):
        pass

    @jitspec.jit
    def function(x):
        with Inner(2):
            return x * Inner.value

    for _ in range(4):
        function(X)
        assert vars(Inner)["value"] == 1
        del Inner.value


def test_a_list_on_a_class_is_not_taken_for_state(Scale):
    @jitspec.jit
    def function(x):
        with Scale([]):
            Scale.value.append(x + 1)
            return Scale.value

    first, second, third = (counted(function, X, expect="fallback") for _ in range(3))
    assert first is not second is not third and len(third) == 1


def test_a_scan_whose_step_changes_a_class_attribute_equals_eager(Scale):
    def step(carry, x):
        Scale.value = 3 - Scale.value
        return carry * Scale.value + x, carry

    def function(x):
        with Scale(1):
            return jitspec.scan(step, torch.ones(()), x)

    fast = jitspec.jit(function)
    with jitspec.disable():
        expected = function(X)
    for _ in range(3):
        assert_same(fast(X), expected)


class Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.save_for_backward(result := function(x).exp())
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@pytest.mark.parametrize("is_closure", [False, True])
def test_a_function_that_cannot_be_called_again_hits_only_with_its_backward_pass(Scale, is_closure):
    def shifted(x):
        return x + Scale.value

    def forward(x):
        if is_closure:
            return Apply.apply(x, lambda y: y + 2)
        with Scale(2):
            return Apply.apply(x, shifted)

    x = X.clone().requires_grad_()
    alone = jitspec.jit(forward)
    step = jitspec.jit(lambda x: torch.autograd.grad(forward(x).sum(), x)[0], strict=True)
    for _ in range(4):
        assert_same(counted(alone, x, expect="fallback").detach(), (X + 2).exp())
        assert_same(step(x), (X + 2).exp())
    assert jitspec.stats(step)[:2] == (2, 2)
    assert_native(step)
    assert "Apply.apply" in str(jitspec.explain(alone))


def test_pickled_keywords_serve_as_a_key():
    def function(x, **options):
        return x + 1, pickle.dumps(options)

    fast = jitspec.jit(function)
    for options in {}, {"upper": True}, {"upper": 1}, {"size": (2, 2.5), "mode": ["a", None]}:
        fast(X, **options)
        assert counted(fast, X, **options, expect="hit")[1] == pickle.dumps(options)
    word = "ab" * 20
    for second in word, "".join(word), word:  # pickle refers back to a string only if it is the same object
        options = {"a": word, "b": second}
        assert counted(fast, X, **options, expect="fallback")[1] == pickle.dumps(options)
    counted(fast, X, tensor=X, expect="fallback")


def test_an_exit_stack_hits_and_sees_a_handled_exception():
    @jitspec.jit
    def function(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            return x + 1, sys.exc_info()[0]

    function(X)
    assert counted(function, X, expect="hit")[1] is None
    try:
        raise KeyError
    except KeyError:
        assert function(X)[1] is KeyError


def test_a_registry_of_classes_is_guarded_by_the_one_that_is_looked_up():
    class Meta(type):
        pass

    class Output(metaclass=Meta):
        pass

    registry = {Output}
    fast = jitspec.jit(lambda x: x + (Output in registry), warmup=0)
    fast(X)
    registry.add(Apply)
    assert_same(counted(fast, X, expect="hit"), X + 1)
    registry.remove(Output)
    assert_same(counted(fast, X, expect="miss"), X)


def test_a_class_that_was_looked_up_in_a_registry_can_die():
    registry, classes = set(), [type("Temporary", (), {})]
    fast = jitspec.jit(lambda x: x + (classes[0] in registry))
    fast(X)
    reference = weakref.ref(classes.pop())
    gc.collect()
    gc.collect()
    assert reference() is None


def test_map_hands_arrays_and_varying_floats_to_a_python_function():
    def convert(item):
        return torch.tensor(item)

    fast = jitspec.jit(lambda array, x: tuple(map(convert, (array * 2, x.sum().item()))), strict=True)
    for step in range(4):
        got = counted(fast, (X + step).numpy(), X + step, expect="hit" if step else "miss")
        assert_same(got, ((X + step) * 2, (X + step).sum()))


@pytest.mark.parametrize("check", [isinstance, lambda obj, cls: issubclass(type(obj), cls)])
def test_registering_with_an_abstract_class_is_a_miss_only_if_the_answer_changes(Scale, check):
    Kind, Other = (abc.ABCMeta(name, (), {}) for name in ("Kind", "Other"))
    fast, scale = jitspec.jit(lambda x, obj: x + check(obj, Kind), warmup=0), Scale(1)
    fast(X, scale)
    Other.register(Scale)
    assert_same(counted(fast, X, scale, expect="hit"), X)
    Kind.register(Other)
    assert_same(counted(fast, X, scale, expect="miss"), X + 1)
    Other.register(Apply)
    assert_same(counted(fast, X, scale, expect="hit"), X + 1)


def test_a_class_behind_a_weak_proxy_may_be_registered_later():
    class Abstract(abc.ABC):  # noqa: B024
        pass

    class Plain:
        pass

    proxy = weakref.proxy(plain := Plain())
    fast = jitspec.jit(lambda: isinstance(proxy, Abstract))
    assert not any(fast() for _ in range(4))
    Abstract.register(type(plain))
    assert fast()


def test_a_cached_function_takes_a_tuple_of_objects_from_outside():
    """`backward()` in torch 2.11 evaluates such a type."""
    kinds = [torch.Tensor, nn.Linear]

    def function(x):
        return x * len(typing.Union[kinds[0], kinds[1], nn.Linear].__args__)  # noqa: UP007

    fast, x = jitspec.jit(function), torch.ones(2)
    for expect in ("miss", "hit"):
        assert counted(fast, x, expect=expect).tolist() == [2, 2]
    kinds[1] = nn.GRU
    assert fast(x).tolist() == [3, 3]
