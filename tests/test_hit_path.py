"""The short cuts of a native hit: snapshots, C++ getters, tensors made without torch, direct calls."""

import collections
import copy
import gc
import pickle
import sys
import threading
import weakref

import pytest
import torch
from checks import assert_native, assert_same, counted, entries
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import jitspec
from jitspec.backends import native
from jitspec.backends.native.assemble import guarding
from jitspec.backends.native.assemble.assembler import Assembler
from jitspec.backends.native.machine.disassembler import decode
from jitspec.core import paths
from jitspec.core.constants import MISSING
from jitspec.core.ir import MISS, Diverged
from jitspec.host import cpython, torch_blanks, torch_getters, torch_settings

pytestmark = pytest.mark.usefixtures("no_grad")
SHIFT = 1.5


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def instructions(fast, name):
    words = memoryview(assert_native(fast).run.__self__.words).cast("q").tolist()
    return [fields for _, instruction, fields in decode(words) if instruction.name == name]


def warm(target, *args):
    fast = jitspec.jit(target, warmup=0)
    for _ in range(5):
        fast(*args)
    return fast


class Slotted:
    __slots__ = ("times",)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.scale, self.gains, self.mode, self.slotted = 5e-4, [2.0, float("3")], "plain", Slotted()
        self.slotted.times, self.pair = 1000, (torch.ones(4), torch.zeros(4))

    def forward(self, x):
        y = self.layers(x) * self.scale * self.gains[1] * self.slotted.times + self.pair[1] + SHIFT
        return y if self.mode == "plain" else -y


def replace_dict(model):
    model.layers[0].__dict__ = vars(nn.Linear(4, 4)).copy()


def reuse_an_address(model):
    """CPython gives the new float the memory of the one that was just freed."""
    model.gains[1] = None
    model.gains[1] = float(7 + len(model.gains))


CHANGES = {
    "a float": lambda m: setattr(m, "scale", 0.25),
    "a string": lambda m: setattr(m, "mode", "negated"),
    "a list's item": lambda m: m.gains.__setitem__(1, 7.0),
    "a list's item at the same address": reuse_an_address,
    "a list's memory": lambda m: m.gains.__init__([5.0] * 100),
    "a slot": lambda m: setattr(m.slotted, "times", 2000),
    "a tuple": lambda m: setattr(m, "pair", (torch.ones(4), torch.ones(4))),
    "a hook": lambda m: m.layers[1].register_forward_hook(lambda module, args, out: out + 1),
    "a further layer": lambda m: m.layers.append(nn.ReLU()),
    "a layer's class": lambda m: setattr(m.layers[0], "__class__", Doubled),
    "a layer's dict": replace_dict,
    "a layer's forward": lambda m: setattr(m.layers[1], "forward", torch.sin),
    "a parameter": lambda m: setattr(m.layers[0], "bias", nn.Parameter(torch.ones(4))),
    "a parameter's data": lambda m: setattr(m.layers[0].bias, "data", torch.ones(4)),
    "a parameter's shape": lambda m: setattr(m.layers[0].bias, "data", torch.ones(1)),
    "a parameter's strides": lambda m: m.layers[0].weight.t_(),
    "a parameter's impl": lambda m: torch.utils.swap_tensors(m.pair[1], torch.ones(2, 3, 4)),
    "a global": lambda m: globals().update(SHIFT=SHIFT + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_snapshot_notices(change):
    model, x = Model(), torch.randn(3, 4)
    fast = warm(model, x)
    if cpython.DICT_VERSION is not None:
        assert [fields["is_valid"] for fields in instructions(fast, "snapshot")] == [1]
    CHANGES[change](model)
    assert_same(fast(x), model(x), rtol=1e-5, atol=1e-3)  # the model multiplies rounding errors by 1500


@pytest.mark.parametrize("rank", range(1, 8))
@pytest.mark.parametrize("change", ["size", "stride"])
def test_each_dimension_of_a_bound_tensor_is_checked(rank, change):
    """A graph has no guards, so only `bind` stands between its kernels and another layout."""
    x = torch.randn([2] * rank)
    run = native.compile_graph(entries(warm(doubled, x))[0].trace.graph).run
    assert_same(run((x,), None), (doubled(x),))
    for dim in range(rank):
        layout = {"size": list(x.shape), "stride": list(x.stride())}
        layout[change][dim] += 1
        with pytest.raises(Diverged):
            run((torch.zeros(1000).as_strided(**layout),), None)


class Plain:
    pass


def tables_of_every_kind():
    """Empty, with indices of 1, 2 and 4 bytes, with other keys than strings, and with shared keys."""
    yield from ({f"key{n}": n for n in range(size)} for size in (0, 1, 5, 80, 300, 50_000))
    yield from ({0: 0, "key1": 1}, collections.OrderedDict(key0=0, key2=2))
    instances = [Plain(), Plain()]
    instances[0].key0, instances[0].key1, instances[1].key2, instances[1].key0 = range(4)
    yield from map(vars, instances)


def check_searches(table, *groups_of_keys):
    for keys in groups_of_keys:
        code, mapping = Assembler(), paths.ARGS.then(tuple.__getitem__, 0)
        found = [guarding.fetch(code, mapping.then(dict.get, key, MISSING)) for key in keys]
        code.emit("return", code.produce("pack", found))
        run = code.finish(scratch_bytes=0)
        assert run((table,), {}) == tuple(table.get(key, MISSING) for key in keys)


def test_the_machine_searches_a_dict_as_python_does():
    for table in tables_of_every_kind():
        own, equal = list(table)[:100], [f"key{n}" for n in range(100)]
        check_searches(table, own, equal, [0, None])
        for key in own[::3]:
            del table[key]
        check_searches(table, own, equal)
        table.update(dict.fromkeys(equal[::2], "new"))
        check_searches(table, own, equal)
        table.clear()
        check_searches(table, own)


def test_instances_that_share_an_entry_each_use_their_own_weights():
    models, x = [Model(), Model()], torch.randn(3, 4)
    models[1].slotted = models[0].slotted
    fast = warm(lambda model, x: model(x), models[0], x)
    for which in [0, 1] * 20 + [1] * 70 + [0]:
        assert_same(counted(fast, models[which], x, expect="hit"), models[which](x))


@pytest.mark.skipif(cpython.DICT_VERSION is None, reason="dicts have no versions")
def test_state_that_the_call_writes_is_left_out_of_the_snapshot():
    class Carried(Model):
        def forward(self, x):
            self.h = self.layers(x + self.h)
            return self.h

    model, x = Carried(), torch.randn(3, 4)
    model.h = torch.zeros(3, 4)
    twin, fast = copy.deepcopy(model), warm(model, x)
    assert_same(fast(x), [twin(x) for _ in range(6)][-1])
    assert {(fields["is_valid"], fields["changes"]) for fields in instructions(fast, "snapshot")} == {(1, 0)}


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_native_getters_follow_their_settings():
    def changes(getter, context):
        in_c = torch_getters.getter(torch_settings.Setting(getter))
        before = in_c.read()
        with context:
            return in_c.read() != before

    assert changes(torch.is_grad_enabled, torch.enable_grad())
    assert changes(torch.is_inference_mode_enabled, torch.inference_mode())
    assert changes(torch._C._len_torch_dispatch_stack, Passing())
    assert changes(torch._C._is_torch_function_mode_enabled, torch.device("meta"))


def test_the_native_getter_of_a_precision_follows_that_operator_alone():
    matmul, conv = map(torch_getters.getter, (torch_settings.MATMUL_PRECISION, torch_settings.CONV_PRECISION))
    if matmul is None:
        pytest.skip("this C++ library has other strings")
    before, flags = (matmul.read(), conv.read()), torch.backends.mkldnn.matmul
    original, flags.fp32_precision = flags.fp32_precision, "bf16"
    try:
        assert matmul.read() != before[0] and conv.read() == before[1]
    finally:
        flags.fp32_precision = original


def doubled(x):
    return x * 2


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_small_result_is_an_ordinary_tensor(dtype, inference):
    x = torch.arange(24).to(dtype).view(1, 2, 3, 4).to(memory_format=torch.channels_last)
    with torch.inference_mode(inference), torch.no_grad():
        fast, want = warm(doubled, x), doubled(x)
        assert bool(instructions(fast, "allocate")) == bool(torch_blanks.functions())
        got = fast(x)
        assert_same(got, want)
        assert got.data_ptr() % 64 == 0 and got.is_contiguous(memory_format=torch.channels_last)
        assert torch._C._dispatch_keys(got) == torch._C._dispatch_keys(want)
        assert got.is_inference() == inference and (inference or got._version == 0)
        assert got.untyped_storage().nbytes() == want.untyped_storage().nbytes()
        for use in (torch._lazy_clone, torch.Tensor.share_memory_, lambda t: pickle.loads(pickle.dumps(t))):
            assert_same(use(fast(x)).add_(1), want + 1)
        assert_same(fast(x).resize_(1000)[:24], want.resize_(1000)[:24])


def test_a_small_result_goes_with_its_last_reference_on_any_thread():
    x = torch.ones(3)
    fast = warm(doubled, x)
    results = [fast(x)]
    tensor, storage = weakref.ref(results[0]), StorageWeakRef(results[0].untyped_storage())
    del fast
    gc.collect()
    assert results[0].tolist() == [2, 2, 2]
    thread = threading.Thread(target=results.clear)
    thread.start()
    thread.join()
    assert tensor() is None and storage.expired()


def test_the_profiler_sees_a_small_result_allocated():
    x = torch.ones(25)
    fast = warm(doubled, x)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = fast(x)
    assert result.nbytes in [event.cpu_memory_usage for event in profile.events()]


# Calls without a Python frame


def python_frames(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]


@pytest.mark.parametrize("kind", ["module", "function", "method"])
def test_a_predicted_hit_runs_no_python_and_is_counted(kind):
    x = torch.ones(3, 4)
    fast = warm({"module": Model(), "function": doubled, "method": Model().forward}[kind], x)
    assert cpython.first_slot_offset(type(fast)) == cpython.slot_offset(type(fast), "_jitspec_cache")
    assert python_frames(lambda: fast(x)) == []
    references = [sys.getrefcount(obj) for obj in (x, MISS, *entries(fast))]
    for _ in range(300):
        fast(x)
    assert jitspec.stats(fast).hits == entries(fast)[0].last_used == 305
    assert [sys.getrefcount(obj) for obj in (x, MISS, *entries(fast))] == references


@pytest.mark.parametrize("start", [1000, 2**30 - 5, 2**31 - 5])
def test_counting_hits_changes_no_int_that_somebody_holds(start):
    x = torch.ones(3)
    fast = warm(doubled, x)
    fast.jitspec_cache.counters.hits, seen = start + 0, []
    for _ in range(4):
        for _ in range(3):
            fast(x)
        seen.append(jitspec.stats(fast).hits)
    assert seen == [start + 3, start + 6, start + 9, start + 12]


def test_direct_wrappers_that_take_turns_each_follow_their_own_rotation():
    inputs = [torch.ones(3), torch.ones(2, 2)]
    wrappers = {function: jitspec.jit(function, warmup=0) for function in (doubled, nn.Tanh())}
    for x in inputs * 3:
        for function, fast in wrappers.items():
            assert_same(fast(x), function(x))
    for fast in wrappers.values():
        assert python_frames(lambda fast=fast: (fast(inputs[0]), fast(inputs[1]))) == []


def test_other_calls_of_a_direct_wrapper_go_through_the_cache():
    model, x = Model(), torch.ones(3, 4)
    fast = warm(model, x)
    assert_same(counted(fast, x=x, expect="miss"), model(x))
    assert_same(counted(fast, x[0], expect="miss"), model(x[0]))
    for _ in range(5):
        fast(x)
    before = jitspec.stats(fast)
    with jitspec.disable():
        assert "forward" in python_frames(lambda: fast(x))
    outer = warm(lambda x: fast(x) + 1, x)
    assert_native(outer)
    assert jitspec.stats(fast) == before
    with torch.profiler.profile() as profile:
        fast(x)
    assert "jitspec: Model" in [event.name for event in profile.events()]
    jitspec.clear(fast)
    counted(fast, x, expect="miss")


def test_a_direct_call_raises_as_eager_does():
    fast = warm(nn.Embedding(3, 2), torch.tensor([1]))
    assert python_frames(lambda: fast(torch.tensor([2]))) == []
    with pytest.raises(IndexError):
        fast(torch.tensor([3]))


@pytest.mark.parametrize("calls_before", [0, 5])
def test_a_patched_call_method_is_obeyed(calls_before):
    class Own(Model):
        pass

    fast, x, seen = jitspec.jit(Own(), warmup=0), torch.ones(3, 4), []
    for _ in range(calls_before):
        fast(x)
    usual = type(fast).__call__
    type(fast).__call__ = lambda self, x: seen.append(usual(self, x))
    for _ in range(5):
        fast(x)
    assert len(seen) == 5


def test_hits_stay_direct_after_fx_has_traced_another_module():
    x = torch.ones(3, 4)
    fast = warm(Model(), x)
    torch.fx.symbolic_trace(nn.Sequential(nn.ReLU()))
    counted(fast, x, expect="hit")
    assert python_frames(lambda: fast(x)) == []


def test_a_hit_that_defers_keeps_its_frame():
    class Deferring(nn.Module):
        def forward(self, x):
            jitspec.defer(seen.append, "deferred")
            return x + 1

    seen = []
    fast = warm(Deferring(), torch.ones(1))
    assert "call" in python_frames(lambda: fast(torch.ones(1))) and seen == ["deferred"] * 6
