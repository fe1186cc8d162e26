"""A signal handler's exception gets out of a hit, soon, and leaves nothing half done."""

import contextlib
import signal
import sys
import threading

import pytest
import torch
from checks import assert_native, counted, entries

import jitspec
from jitspec.core import ir
from jitspec.runtime import undo

BACKENDS = pytest.mark.parametrize(
    "options", [{"backend": "replay"}, {"warmup": 0}], ids=["replay", "native"]
)


@contextlib.contextmanager
def alarm(seconds=0.0):
    """The timer counts CPU time, so it comes at the same point however busy the machine is."""

    def on_alarm(*_):
        raise TimeoutError("too slow")

    previous = signal.signal(signal.SIGVTALRM, on_alarm)
    try:
        with pytest.raises(TimeoutError, match="too slow"):
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@BACKENDS
def test_a_timeout_is_not_taken_for_a_failed_check(options, monkeypatch):
    def step(total, x):
        total.add_(x)
        return x + 1 if total.sum().item() == 2.0 else x

    # So that Python makes the check.
    monkeypatch.setattr("jitspec.backends.native.lower.lowering.Lowering._lower_scalar", lambda *_: False)
    fast = jitspec.jit(step, **options)
    for _ in range(2):
        fast(torch.zeros(2), torch.ones(2))
    total = torch.zeros(2)
    monkeypatch.setattr(ir, "constant_key", lambda _: signal.raise_signal(signal.SIGVTALRM))
    with alarm():
        fast(total, torch.full((2,), 3.0))
    assert total.tolist() == [3, 3] and total._version == 1
    assert jitspec.stats(fast)[:3] == (1, 1, 0)


@pytest.mark.parametrize("width", [1, 256], ids=["with the GIL", "without"])
def test_an_endless_scan_is_interrupted(width):
    weight = torch.eye(width)

    def run(length):
        return jitspec.scan(lambda h, _: ((h @ weight).tanh() + 1, None), torch.ones(1, width), length=length)

    for _ in range(4):
        expected = run(10)
    with alarm(0.01):
        run(1 << 50)
    torch.testing.assert_close(run(10), expected)


def test_an_endless_scan_lets_other_threads_run():
    def run(length):
        return jitspec.scan(lambda h, _: (h.sin() + 1, None), torch.ones(1), length=length)

    for _ in range(4):
        run(10)
    sender = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    with alarm():
        sender.start()
        run(1 << 50)
    sender.join()


@pytest.mark.parametrize(
    "work", [lambda h: (h @ h).tanh(), torch.linalg.matrix_exp], ids=["kernels", "torch"]
)
def test_a_long_graph_stops_half_way_with_its_writes_counted(work):
    def steps(done, h):
        for step in range(len(done)):
            done[step].copy_(h[0, 0].isfinite())
            h = work(h / 500)
        return h

    fast, h = jitspec.jit(steps, warmup=0), torch.rand(384, 384, dtype=torch.float64)
    fast(torch.zeros(200 if work is not torch.linalg.matrix_exp else 40), h)
    done = torch.zeros(entries(fast)[0].trace.graph.inputs[0].spec.shape)
    with alarm(0.002):
        fast(done, h)
    assert done[0] == 1 and done[-1] == 0 and done._version > 0
    assert assert_native(fast, whole=False).groups


@BACKENDS
def test_an_interruption_anywhere_in_an_abandoned_hit_leaves_all_of_its_writes_or_none(options):
    def step(first, second, flag):
        with torch.inference_mode():
            first.lgamma_()
        second.add_(first).digamma_()
        return 1 if (second.sum() > 0) & flag else 2

    fast, start = jitspec.jit(step, **options), torch.full((2,), 9.0)
    for expect in ("miss", "hit"):
        counted(fast, start.clone(), start.clone(), torch.tensor(True), expect=expect)
    run, whole = entries(fast)[0].run, (start.clone(), start.clone())
    step(*whole, torch.tensor(False))
    prefixes = [(start, start), (whole[0], start), (whole[0], start + whole[0]), whole]

    for point in range(1000):
        left = [point]

        def interrupt(frame, event, _, left=left):
            left[0] -= event == "call"
            if left[0] < 0:
                raise KeyboardInterrupt

        tensors = start.clone(), start.clone()
        try:
            sys.setprofile(interrupt)
            run((*tensors, torch.tensor(False)), {})
        except ir.Diverged:
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            undo.draws.discard()
        assert any(all(map(torch.allclose, tensors, prefix)) for prefix in prefixes)
        assert all(tensor._version or torch.equal(tensor, start) for tensor in tensors)
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert 5 < point < 999
