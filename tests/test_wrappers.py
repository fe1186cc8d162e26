"""What `jit` returns feels like what it was given."""

import abc
import copy
import functools
import gc
import inspect
import io
import multiprocessing
import pickle
import weakref

import pytest
import torch
from checks import assert_same, counted
from torch import nn
from torch.nn.utils import parametrize

import jitspec
from jitspec.frontend.wrappers import caches_of

X = torch.linspace(-1, 1, 8).view(2, 4)


def scaled(x: torch.Tensor, scale: float = 2.0, *, shift=0) -> torch.Tensor:
    """Scale and shift."""
    return x * scale + shift


@jitspec.jit
def decorated(x):
    return x + 1


def rebound(x):
    return x + 2


rebound = jitspec.jit(rebound)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout(0.5)
        self.register_buffer("offset", torch.ones(4))
        self.gain = 2

    def forward(self, x, extra=0):
        return self.drop(self.linear(x)) * self.gain + self.offset + extra

    def configure(self, gain):
        self.gain = gain
        return self


class Methods(nn.Module):
    factor = 3

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    @jitspec.jit
    def forward(self, x):
        return x * self.weight

    @jitspec.jit
    @staticmethod
    def static_inside(x):
        return x + 1

    @staticmethod
    @jitspec.jit
    def static_outside(x):
        return x + 1

    @jitspec.jit
    @classmethod
    def class_inside(cls, x):
        return x * cls.factor

    @classmethod
    @jitspec.jit
    def class_outside(cls, x):
        return x * cls.factor


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x):
        return x * self.scale


def settles(fast, *args, **kwargs):
    """Miss once and then hit, with eager's results."""
    for expect in ("miss", "hit", "hit"):
        got = counted(fast, *args, expect=expect, **kwargs)
        with jitspec.disable():
            assert_same(got, fast(*args, **kwargs))


def pickled(obj):
    return pickle.loads(pickle.dumps(obj))


def torch_saved(obj):
    file = io.BytesIO()
    torch.save(obj, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def _through_forward(module):
    return jitspec.jit(lambda x: module.forward(x))


KINDS = {
    "function": lambda: jitspec.jit(scaled),
    "lambda": lambda: jitspec.jit(lambda x: x + 1),
    "builtin": lambda: jitspec.jit(torch.tanh),
    "partial": lambda: jitspec.jit(functools.partial(scaled, scale=3.0)),
    "callable object": lambda: jitspec.jit(Scaler(2)),
    "bound method": lambda: jitspec.jit(Net().eval().forward),
    "module": lambda: jitspec.jit(Net().eval()),
    "forward of a jitted module": lambda: jitspec.jit(Net().eval()).forward,
    "module with a jitted method": Methods,
    "forward called in a trace": lambda: _through_forward(jitspec.jit(Net().eval())),
    "method": lambda: Methods().forward,
    "static inside": lambda: Methods().static_inside,
    "static outside": lambda: Methods.static_outside,
    "class inside": lambda: Methods().class_inside,
    "class outside": lambda: Methods.class_outside,
    "under another decorator": lambda: torch.no_grad()(jitspec.jit(lambda x: x + 1)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_hits_and_is_counted_cleared_and_explained(kind):
    fast = KINDS[kind]()
    jitspec.clear(fast)
    settles(fast, X)
    assert jitspec.stats(fast).entries == 1
    assert "f32[2,4]" in str(jitspec.explain(fast))
    jitspec.clear(fast)
    assert jitspec.stats(fast).entries == 0
    counted(fast, X, expect="miss")


@pytest.mark.parametrize("target", [scaled, Net().forward, lambda x, /, y=1: x])
def test_name_signature_and_types_are_kept(target):
    fast = jitspec.jit(target)
    for name in ("__name__", "__qualname__", "__doc__", "__module__", "__annotations__"):
        assert getattr(fast, name) == getattr(target, name)
    assert inspect.signature(fast) == inspect.signature(target)
    assert fast.__wrapped__ is target


@pytest.mark.parametrize("target", [scaled, lambda x, scale: x * scale])
def test_keywords_share_an_entry_with_positions(target):
    fast = jitspec.jit(target)
    counted(fast, X, 3.0, expect="miss")
    assert_same(counted(fast, scale=3.0, x=X, expect="hit"), X * 3)
    with pytest.raises(TypeError, match="multiple values"):
        fast(X, 3.0, x=X)


def test_a_hook_sees_keywords_as_they_were_passed():
    net = Net().eval()
    net.register_forward_pre_hook(lambda module, args: tuple(2 * arg for arg in args))
    fast = jitspec.jit(net)
    for _ in range(3):
        assert_same((fast(X), fast(x=X)), (net(X), net(x=X)))


def test_a_function_jitted_later_binds_as_a_method():
    class Patched(Net):
        forward = jitspec.jit(Net.forward)
        tanh = jitspec.jit(torch.tanh)

    settles(Patched().eval(), X)
    assert_same(Patched().tanh(X), X.tanh())


def test_attributes_of_a_callable_object_are_shared():
    scaler = Scaler(2)
    fast = jitspec.jit(scaler)
    settles(fast, X)
    fast.scale = 5
    assert scaler.scale == fast.scale == 5
    assert_same(fast(X), X * 5)


def test_functions_pickle():
    assert pickled(decorated) is decorated
    assert pickled(rebound) is rebound
    for target in (scaled, torch.tanh, Scaler(2), Net().eval().forward):
        clone = pickled(jitspec.jit(target, maxsize=7))
        settles(clone, X)
        assert_same(clone(X), target(X))
        assert caches_of(clone)[0].options.maxsize == 7


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_a_method_jitted_on_an_instance_follows_its_copy(clone):
    net = Net().eval()
    net.forward = jitspec.jit(net.forward)
    settles(net, X)
    other = clone(net)
    other.gain = 0
    settles(other, X)
    assert_same(other(X), torch.ones(2, 4))


@pytest.mark.parametrize("target", [scaled, lambda x: x + 1, Net().eval()])
def test_jitting_again_replaces_the_settings(target):
    first = jitspec.jit(target)
    second = jitspec.jit(first, backend="replay")
    settles(second, X)
    assert caches_of(second)[0].target is target
    assert jitspec.stats(first) == jitspec.Stats()


def test_jitting_keeps_a_decorator_above_a_jitted_function():
    @functools.wraps(decorated)
    def doubled(x):
        return 2 * decorated(x)

    assert_same(jitspec.jit(doubled)(X), 2 * (X + 1))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jitspec.jit(backend="llvm"), ValueError, "backend must be one of"),
        (lambda: jitspec.jit(warmup=-1), ValueError, "warmup"),
        (lambda: jitspec.jit(maxsize=0), ValueError, "maxsize"),
        (lambda: jitspec.jit(maxsize=1.5), TypeError, "maxsize"),
        (lambda: jitspec.jit(strict="no"), TypeError, "strict"),
        (lambda: jitspec.jit(precision=torch.float16), TypeError, "Precision"),
        (lambda: jitspec.jit(Net), TypeError, "not the class Net"),
        (lambda: jitspec.jit(property(scaled)), TypeError, "@property above"),
        (lambda: jitspec.jit(None), TypeError, "not None"),
        (lambda: jitspec.jit("replay"), TypeError, "not 'replay'"),
        (lambda: jitspec.stats(Net()), TypeError, "Net is not jitted"),
        (lambda: jitspec.explain(scaled), TypeError, "not jitted"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


# Modules


def test_a_jitted_module_looks_like_the_original():
    net = Net()
    fast = jitspec.jit(net)
    assert isinstance(fast, Net)
    assert repr(fast) == repr(net)
    assert inspect.signature(fast.forward) == inspect.signature(net.forward)
    assert list(fast.state_dict()) == list(net.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), net.parameters(), strict=True))
    assert set(dir(net)) <= set(dir(fast))
    net(X)
    assert jitspec.stats(fast) == jitspec.Stats()
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'absent'"):
        _ = fast.absent


CHANGES = {
    "attribute": lambda m: setattr(m, "gain", 5),
    "buffer": lambda m: setattr(m, "offset", torch.zeros(4)),
    "child": lambda m: setattr(m, "linear", nn.Linear(4, 4)),
    "train": lambda m: m.train(),
    "state_dict": lambda m: m.load_state_dict(Net().state_dict()),
    "assigned state_dict": lambda m: m.load_state_dict(Net().state_dict(), assign=True),
    "hook": lambda m: m.register_forward_hook(lambda module, args, out: -out),
    "forward": lambda m: setattr(m, "forward", functools.partial(m.forward, extra=3)),
    "parametrization": lambda m: parametrize.register_parametrization(m, "offset", nn.Tanh()),
}


@pytest.mark.parametrize("through_wrapper", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_state_is_shared_both_ways(change, through_wrapper):
    def results(module):
        torch.manual_seed(1)
        return module(X), module.forward(X), module.offset, module.training

    net = Net().eval()
    fast, reference = jitspec.jit(net, backend="replay"), copy.deepcopy(net)
    results(fast)
    for module in (fast if through_wrapper else net, reference):
        torch.manual_seed(2)
        CHANGES[change](module)
    for module in (fast, fast, net):
        torch.testing.assert_close(results(module), results(reference))
    assert list(fast.state_dict()) == list(reference.state_dict())


def test_methods_that_return_self_return_the_wrapper():
    net = Net()
    fast = jitspec.jit(net)
    assert fast.eval().double().to("cpu").requires_grad_(False).configure(3) is fast
    assert (net.training, net.offset.dtype, net.gain) == (False, torch.float64, 3)
    settles(fast, X.double())
    del fast.gain
    assert not hasattr(net, "gain")


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled, torch_saved])
def test_a_copy_is_jitted_and_separate(clone):
    net = Net().eval()
    fast = jitspec.jit(net, maxsize=7)
    net.owners = [fast]
    settles(fast, X)
    other, other_net = clone((fast, net))
    assert other.owners[0] is other
    other_net.linear.weight.zero_()
    settles(other, X)
    assert_same(other(X), other_net(X))
    assert net.linear.weight.any()
    assert caches_of(other)[0].options.maxsize == 7


def test_a_shallow_copy_shares_weights_but_not_attributes():
    fast = jitspec.jit(Net().eval())
    other = copy.copy(fast)
    other.gain = 9
    assert fast.gain == 2
    assert other.linear is fast.linear
    settles(other, X)


def _run_in_child(fast, function):
    with torch.no_grad():
        results = [(fast(X).tolist(), function(X).tolist()) for _ in range(2)]
    return results[-1], jitspec.stats(fast).hits, jitspec.stats(function).hits


def test_wrappers_reach_a_spawned_process():
    net = Net().eval()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        got = pool.apply_async(_run_in_child, (jitspec.jit(net), jitspec.jit(scaled))).get(120)
    assert got == ((net(X).tolist(), scaled(X).tolist()), 1, 1)


def test_slots_and_hooks_of_the_class_are_respected():
    seen = []

    class Meta(abc.ABCMeta):
        def __init__(cls, *args, **kwargs):
            seen.append(cls)

    class Base(nn.Module, metaclass=Meta):
        def __init_subclass__(cls, *, key):
            seen.append(key)

        def __del__(self):
            seen.append("finalized")

    class Odd(Base, key="odd"):
        __slots__ = ("gain",)

        def __setattr__(self, name, value):
            super().__setattr__(name, abs(value))

        def __call__(self, x):
            return super().__call__(x) + 1

        def forward(self, x):
            return x * self.gain

    odd = Odd()
    seen.clear()
    fast = jitspec.jit(odd)
    fast.gain = -2
    assert fast.gain == odd.gain == 2
    settles(fast, X)
    assert_same(fast(X), X * 2 + 1)
    assert isinstance(fast, Base)
    assert type(type(fast)()) is Odd
    seen.remove("finalized")  # of the instance just made
    del fast
    gc.collect()
    assert not seen


def test_sequential_can_be_indexed_sliced_and_extended():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    fast = jitspec.jit(net)
    settles(fast, X)
    assert len(fast) == 3 and fast[0] is net[0] and list(fast) == list(net)
    assert_same(fast[:2](X), net[:2](X))
    assert fast.append(nn.ReLU()) is fast
    del fast[1]
    settles(fast, X)
    assert len(net) == 3


def test_lstm_follows_a_replaced_weight():
    lstm = nn.LSTM(4, 4)
    fast = jitspec.jit(lstm)
    settles(fast, X)
    fast.weight_hh_l0 = nn.Parameter(torch.randn(16, 4))
    assert_same(fast(X), lstm(X))
    assert_same(fast.double()(X.double()), lstm(X.double()))
    assert_same(copy.deepcopy(fast)(X.double()), lstm(X.double()))


@pytest.mark.parametrize("lazy", [lambda: nn.LazyLinear(3), nn.LazyBatchNorm1d])
def test_lazy_modules_initialise_once(lazy):
    module = lazy().eval()
    fast = jitspec.jit(module)
    for _ in range(4):
        assert_same(fast(X), module(X))
    counted(fast, X, expect="hit")
    assert isinstance(fast, module.__class__)
    assert repr(fast) == repr(module)
    assert_same(pickled(fast)(X), module(X))


def test_a_parametrization_can_be_removed_through_the_wrapper():
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    fast = jitspec.jit(linear)
    settles(fast, X)
    assert_same(copy.deepcopy(fast)(X), linear(X))
    parametrize.remove_parametrizations(fast, "weight")
    assert type(linear) is nn.Linear and fast.weight is linear.weight
    settles(fast, X)


def test_a_jitted_module_as_a_child():
    net = Net()
    child = jitspec.jit(net)
    parent = nn.Sequential(child, nn.Tanh()).eval()
    assert list(parent.state_dict()) == list(nn.Sequential(net).state_dict())
    settles(parent, X)
    settles(copy.deepcopy(parent), X)
    before = jitspec.stats(child)
    settles(jitspec.jit(parent), X)
    assert jitspec.stats(child) == before  # it is inlined


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, lambda net: torch.jit.trace(net, X)])
def test_generated_modules_give_eager_results(convert):
    if convert is not torch.fx.symbolic_trace and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    module = convert(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    fast = jitspec.jit(module)
    for _ in range(3):
        assert_same((fast(X), fast.forward(X)), (module(X), module(X)))
    assert_same(copy.deepcopy(fast)(X), module(X))


@pytest.mark.parametrize("precision", [None, jitspec.Precision(torch.float64)])
def test_modules_and_their_classes_are_freed(precision):
    class Local(Net):
        pass

    net = Local().eval()
    fast = jitspec.jit(net, precision=precision)
    settles(fast, X)
    references = [weakref.ref(obj) for obj in (net, Local, type(fast))]
    del net, fast, Local
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_calls_appear_by_name_in_the_profiler():
    fast, function = jitspec.jit(Net().eval(), warmup=0), jitspec.jit(scaled, warmup=0)
    fast(X), function(X)
    with torch.profiler.profile() as profile:
        counted(fast, X, expect="hit")
        counted(function, X, expect="hit")
    assert {"jitspec: Net", "jitspec: scaled"} <= {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("precision", [None, jitspec.Precision(torch.bfloat16, torch.float32)])
def test_torch_can_compile_and_export_a_jitted_module(precision):
    fast = jitspec.jit(Net().eval(), precision=precision)
    want = fast(X)
    assert_same(torch.compile(fast, backend="eager")(X), want)
    assert_same(torch.export.export(fast, (X,)).module()(X), want)


def keyword_only(x, *, shift, scale):
    return x * scale + shift


def sees_the_order(x, **others):
    return x + 1, list(others)


@pytest.mark.parametrize("target", [keyword_only, lambda x, unused=0, shift=0, scale=1: x * scale + shift])
def test_the_order_of_named_keywords_makes_no_new_entry(target):
    fast = jitspec.jit(target)
    for _ in range(3):
        assert_same(fast(X, shift=1, scale=2), X * 2 + 1)
        assert_same(fast(X, scale=2, shift=1), X * 2 + 1)
    assert jitspec.stats(fast).misses == 1


def test_a_function_with_kwargs_sees_the_callers_order():
    fast = jitspec.jit(sees_the_order)
    for _ in range(3):
        assert (fast(X, a=1, b=2)[1], fast(X, b=2, a=1)[1]) == (["a", "b"], ["b", "a"])


def test_a_jitted_method_can_be_taken_apart_and_bound_again():
    mine, other, x = nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(2)
    fast = jitspec.jit(mine.forward)
    for module in (mine, other, mine):
        torch.testing.assert_close(fast.__func__.__get__(module)(x), module(x))
    assert jitspec.stats(fast)[:2] == (1, 1)
    assert not hasattr(jitspec.jit(torch.tanh), "__func__")


def test_a_scheduler_takes_an_optimizer_whose_step_is_jitted():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=1.0)
    optimizer.step = jitspec.jit(optimizer.step)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        weight.grad = torch.ones(2)
        optimizer.step()
        scheduler.step()
    assert weight.tolist() == [-0.5, -0.5]
