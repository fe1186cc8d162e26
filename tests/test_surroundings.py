"""Jitted calls among threads, signals, other jitted calls, torch's modes, and tools that trace Python."""

import bdb
import concurrent.futures
import contextlib
import cProfile
import gc
import os
import signal
import sys
import threading
import types

import pytest
import torch
from checks import assert_same, counted
from torch import nn, ones, randn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import jitspec
from jitspec.cache.cache import Cache

pytestmark = pytest.mark.filterwarnings("ignore:jitspec")


def cell(x):
    y = x.tanh()
    return y * x


def warmed(target, *args):
    fast = jitspec.jit(target)
    for _ in range(4):
        fast(*args)
    return fast


@contextlib.contextmanager
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(2e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def recording_on_another_thread():
    started, finished = threading.Event(), threading.Event()

    @torch.library.custom_op("surroundings::wait", mutates_args=())
    def wait(x: torch.Tensor) -> torch.Tensor:
        started.set()
        finished.wait(60)
        return x.clone()

    thread = threading.Thread(target=jitspec.jit(lambda: wait(ones(1))))
    thread.start()
    try:
        assert started.wait(60)
        yield
    finally:
        finished.set()
        thread.join()


# Threads and signals


def test_threads_share_a_cache_through_evictions_and_clears():
    fast = jitspec.jit(cell, maxsize=3)

    def work(seed):
        for step in range(150):
            x = torch.full((1 + (step // 10 + seed) % 5,), step / 100)
            assert torch.allclose(fast(x), cell(x))
            if step % 70 == 69:
                jitspec.clear(fast)

    with frequent_switches(), concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    stats = jitspec.stats(fast)
    assert stats.hits and sum(stats[:3]) == 600 and gc.isenabled()


def test_state_that_another_thread_flips_is_never_baked_in():
    state, done = types.SimpleNamespace(gain=2, items=[2]), threading.Event()

    def flip():
        while not done.is_set():
            state.gain = state.items[0] = 5 - state.gain

    functions = [jitspec.jit(lambda x: x * state.gain * state.items[0], backend="replay") for _ in range(60)]
    with frequent_switches():
        (thread := threading.Thread(target=flip)).start()
        try:
            for fast in functions:
                fast(ones(()))
        finally:
            done.set()
            thread.join()
    for state.gain, state.items[0] in (2, 2), (2, 3), (3, 2), (3, 3):
        assert {fast(ones(())).item() for fast in functions} == {state.gain * state.items[0]}


def test_a_recording_misses_nothing_while_another_thread_runs_the_same_code():
    state, done = types.SimpleNamespace(gain=2), threading.Event()

    def scale(x):
        for _ in range(300):
            pass
        return x * state.gain

    def spin():
        while not done.is_set():
            scale(1)

    functions = [jitspec.jit(scale, backend="replay") for _ in range(30)]
    with frequent_switches():
        (thread := threading.Thread(target=spin)).start()
        try:
            for fast in functions:
                counted(fast, ones(()), expect="miss")
        finally:
            done.set()
            thread.join()
    state.gain = 3
    assert {fast(ones(())).item() for fast in functions} == {3}


def test_a_recording_leaves_other_threads_on_the_quick_path(monkeypatch):
    fast = warmed(cell, ones(2))
    with recording_on_another_thread():
        monkeypatch.setattr(Cache, "_look_up", None)
        counted(fast, ones(2), expect="hit")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_a_recording_leaves_the_child_working():
    with recording_on_another_thread():
        if (child := os.fork()) == 0:
            status = 1
            try:
                counted(warmed(cell, ones(2)), ones(2), expect="hit")
                status = int(not gc.isenabled())
            finally:
                os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_disable_holds_for_one_thread():
    fast = warmed(cell, ones(2))
    with jitspec.disable(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        fast(ones(2))
        assert jitspec.stats(fast).hits == 3
        pool.submit(counted, fast, ones(2), expect="hit").result()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs setitimer")
def test_what_a_signal_handler_does_is_not_replayed():
    state = types.SimpleNamespace(stop=False)

    def handler(number, frame):
        state.stop = True

    fast = jitspec.jit(lambda x: x * sum(n for n in range(3000)))
    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        fast(ones(2))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    state.stop = False
    fast(ones(2))
    counted(fast, ones(2), expect="hit")
    assert not state.stop


def test_an_interrupt_during_a_recording_leaves_nothing_behind():
    def interrupted(x):
        raise KeyboardInterrupt

    hook = sys.gettrace()
    with pytest.raises(KeyboardInterrupt):
        jitspec.jit(interrupted)(ones(2))
    assert gc.isenabled() and sys.gettrace() is hook
    counted(warmed(cell, ones(2)), ones(2), expect="hit")


# Nesting


def test_a_jitted_call_inside_a_trace_is_inlined():
    inner = jitspec.jit(cell)
    outer = warmed(lambda x: inner(inner(x)), ones(2))
    assert_same(counted(outer, ones(2), expect="hit"), cell(cell(ones(2))))
    assert jitspec.stats(inner) == (0, 0, 0, 0, 0)


def test_a_jitted_part_hits_when_its_parent_falls_back():
    inner = jitspec.jit(cell)
    outer = warmed(lambda x: (inner(x), os.getppid()), ones(2))
    hits = jitspec.stats(inner).hits
    counted(outer, ones(2), expect="fallback")
    assert jitspec.stats(inner).hits == hits + 1


def test_disable_inside_a_jitted_call_makes_it_eager():
    inner = jitspec.jit(cell)

    def outer(x):
        with jitspec.disable():
            return inner(x)

    assert_same(counted(warmed(outer, ones(2)), ones(2), expect="fallback"), cell(ones(2)))
    assert jitspec.stats(inner) == (0, 0, 0, 0, 0)


def test_stats_inside_a_jitted_call_are_live():
    inner = jitspec.jit(cell)
    outer = warmed(lambda: jitspec.stats(inner).misses)
    inner(ones(2))
    assert outer() == 1


# Torch's modes and transforms


def exported(strict):
    class Model(nn.Module):
        def __init__(self, f):
            super().__init__()
            self.f = f

        def forward(self, x):
            return self.f(x)

    return lambda f, x: torch.export.export(Model(f), (x * 0,), strict=strict).module()(x)


def forward_ad(f, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(f(torch.autograd.forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "compile": lambda f, x: torch.compile(lambda x: f(x) + 1, backend="eager", fullgraph=True)(x),
    "export": exported(strict=False),
    "strict export": exported(strict=True),
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, -x])),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "forward ad": forward_ad,
    "jit.trace": lambda f, x: torch.jit.trace(lambda x: f(x), x * 0)(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_results_stay_right_under_a_transform(name):
    if name == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    if name == "strict export" and torch.__version__ < "2.13":
        pytest.xfail("older versions of dynamo raise on an instance attribute that has `__get__`")
    x = randn(3)
    fast = warmed(cell, x)
    assert_same(TRANSFORMS[name](fast, x), TRANSFORMS[name](cell, x))
    counted(fast, x, expect="hit")


def test_a_module_made_in_the_call_hits_after_torch_compile_has_been_used():
    torch.compile(cell, backend="eager")(ones(2))
    layers = nn.Sequential(nn.Tanh(), nn.ReLU())
    counted(warmed(lambda x: layers[:1](x), ones(2)), ones(2), expect="hit")


def test_modes_of_the_user_see_every_operator():
    seen = []

    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    class Function(torch.overrides.TorchFunctionMode):
        __torch_function__ = Dispatch.__torch_dispatch__

    x = ones(2)
    fast = warmed(cell, x)
    for mode in Dispatch(), Function():
        with mode:
            fast(x)
        assert sum("tanh" in str(op) for op in seen) == 1
        seen.clear()


def test_saved_tensor_hooks_see_what_eager_saves():
    model, x, saved = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), ones(3, 2), []
    fast = warmed(model, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t.detach(), lambda t: t):
        model(x)
        want = saved.copy()
        counted(fast, x, expect="fallback")
    assert saved == want * 2
    counted(fast, x, expect="hit")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around_and_inside_a_jitted_call(reentrant):
    def gradient(f):
        x = torch.linspace(-1, 1, 3, requires_grad=True)
        f(x).sum().backward()
        return x.grad

    fast = jitspec.jit(cell)
    inside = jitspec.jit(lambda x: checkpoint(cell, x, use_reentrant=reentrant))
    for _ in range(5):
        for f in fast, inside, lambda x: checkpoint(fast, x, use_reentrant=reentrant):
            assert_same(gradient(f), gradient(cell))


@pytest.mark.parametrize("backend", ["replay", "native"])
def test_the_cpu_as_default_device_hits(backend):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.LayerNorm(2))

    def f(x):
        return model(x) + torch.ones(x.shape[0], 1) + torch.tensor([x.ndim]), torch.zeros(1).device

    fast, x = jitspec.jit(f, backend=backend), randn(3, 2)
    with torch.no_grad(), torch.device("cpu"):
        for path in "miss", "hit", "hit", "hit":
            assert_same(counted(fast, x, expect=path)[0], f(x)[0])
    make = warmed(lambda: torch.ones(1))
    with torch.device("cpu"):
        make()
    with torch.device("meta"):
        assert counted(make, expect="fallback").is_meta


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_the_fast_path_of_a_transformer_encoder_is_traced(padded):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    fast = jitspec.jit(model)
    with torch.no_grad():
        for step in range(5):
            x, lengths = randn(2, 5, 8), torch.tensor([[1 + step], [3]])
            mask = torch.arange(5) >= lengths if padded else None
            got = counted(fast, x, src_key_padding_mask=mask, expect="hit" if step else "miss")
            assert_same(got, model(x, src_key_padding_mask=mask))


# Tools


def test_a_trace_hook_sees_every_line_of_a_recording_and_stays_installed():
    lines = []

    def hook(frame, event, arg):
        if frame.f_code is cell.__code__:
            lines.append(event)
            return hook

    fast, x, previous = jitspec.jit(cell), ones(2), sys.gettrace()
    sys.settrace(hook)
    try:
        fast(x)
        assert sys.gettrace() is hook
    finally:
        sys.settrace(previous)
    assert lines == ["call", "line", "line", "return"]
    assert_same(counted(fast, x, expect="hit"), cell(x))


def test_a_debugger_stops_at_a_breakpoint_during_a_recording():
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is cell.__code__:
                stops.append(sorted(frame.f_locals))
            self.set_continue()

    stops, debugger, fast, previous = [], Debugger(), jitspec.jit(cell), sys.gettrace()
    debugger.set_break(__file__, cell.__code__.co_firstlineno + 2)
    try:
        result = debugger.runcall(lambda: fast(ones(2)))
    finally:
        debugger.clear_all_breaks()
        sys.settrace(previous)
    assert stops == [["x", "y"]]
    for got in result, fast(ones(2)), fast(ones(2)):
        assert_same(got, cell(ones(2)))


@pytest.mark.parametrize("python_tracer", [False, True])
def test_coverage_measures_a_recording(python_tracer):
    coverage = pytest.importorskip("coverage")
    fast, measure = (
        jitspec.jit(cell),
        coverage.Coverage(data_file=None, timid=python_tracer, include=__file__),
    )
    with measure.collect():
        fast(ones(2))
    first = cell.__code__.co_firstlineno
    assert {first + 1, first + 2} <= set(measure.get_data().lines(__file__))
    counted(fast, ones(2), expect="hit")


def test_profilers_do_not_stop_hits():
    fast = jitspec.jit(cell)
    with cProfile.Profile():
        counted(fast, ones(2), expect="miss")
    with torch.profiler.profile() as profile:
        counted(fast, ones(2), expect="hit")
        counted(fast, ones(3), expect="miss")
    assert "jitspec: cell" in [event.name for event in profile.events()]


def test_equal_numbers_are_told_apart_by_identity():
    first, second = (int(text) for text in ["1000", "1000"])
    fast = jitspec.jit(lambda a, b: a is b, warmup=0)
    for pair in [(first, first), (first, second), (second, second), (second, first)] * 3:
        assert fast(*pair) is (pair[0] is pair[1])
    assert jitspec.stats(fast).hits


def test_a_method_that_is_shadowed_on_one_tensor():
    fast, x = jitspec.jit(lambda x: x.neg(), warmup=0), torch.ones(())
    assert fast(x) == fast(x) == -1
    assert jitspec.stats(fast).hits
    x.neg = lambda: 7
    assert fast(x) == 7


def test_asking_about_an_accelerator_is_guarded():
    def step(x):
        try:
            capturing = torch.cuda.is_current_stream_capturing()
        except RuntimeError:
            capturing = False
        return x + capturing + torch.cuda.is_available()

    fast, x = jitspec.jit(step, warmup=0), torch.ones(())
    for _ in range(4):
        assert fast(x) == step(x)
    assert jitspec.stats(fast).hits
