"""A hit reads a clock in its place, and computes with the reading as with any float that varies."""

import time
import types

import pytest
import torch
from checks import assert_native, entries

import jitspec
from jitspec.backends import native
from jitspec.backends.native.lower.lowering import lower

NAMES = [
    name + unit
    for name in ("time", "perf_counter", "monotonic", "process_time", "thread_time")
    for unit in ("", "_ns")
]


@pytest.mark.parametrize("name", NAMES)
def test_each_hit_reads_the_clock(name):
    clock = getattr(time, name)
    fast = jitspec.jit(lambda x: (clock(), x + 1, clock() - 1), strict=True)
    for _ in range(4):
        before = clock()
        first, _, second = fast(torch.ones(2))
        assert (
            before <= first <= clock() and before - 1 <= second <= clock() - 1 and type(first) is type(before)
        )
    assert jitspec.stats(fast).hits == 3
    assert_native(fast)


def test_kernels_stay_between_their_readings():
    def function(x):
        times = [time.perf_counter()]
        y = x.sin()
        times.append(time.perf_counter())
        z = x.sin() + y
        times.append(time.perf_counter())
        return z.cos(), times

    fast = jitspec.jit(function)
    fast(torch.ones(4))
    lowered = lower(entries(fast)[0].trace.graph)
    list(native.stages(lowered, native.PASSES))
    work = [
        sorted(node.name for s in segment.statements for node in s.origin) for segment in lowered.segments
    ]
    assert work == [["aten.sin.default"], ["aten.add.Tensor", "aten.sin.default"], ["aten.cos.default"]]
    assert [[call.op for call in segment.calls] for segment in lowered.segments] == [[time.perf_counter]] * 3


@pytest.mark.parametrize("needs_grad", [False, True])
def test_totals_and_reports_now_and_then(needs_grad, capsys):
    meter = types.SimpleNamespace(total=0.0, last=time.time(), reports=0)

    @jitspec.jit
    def function(x):
        start = time.time()
        y = x.tanh()
        meter.total += (now := time.time()) - start
        if now - meter.last > 500:
            print(f"{now - meter.last:.0f}")
            meter.last = now
        return y

    start = time.time()
    for i in range(40):
        if i % 4 == 3:
            meter.last -= 10_000
        before = meter.total
        assert function(torch.ones(3, requires_grad=needs_grad)).requires_grad == needs_grad
        assert before <= meter.total <= time.time() - start
    assert [int(line) // 1000 for line in capsys.readouterr().out.split()] == [10] * 10
    assert jitspec.stats(function).hits >= 28, str(jitspec.explain(function))
    assert_native(function)


def test_a_scan_reads_the_clock_at_each_step():
    def step(carry, _):
        return carry, torch.tensor(time.perf_counter(), dtype=torch.float64)

    _, times = jitspec.scan(step, torch.zeros(()), length=4)
    assert times.diff().gt(0).all()


def test_save_refuses_a_clock(tmp_path):
    fast = jitspec.jit(lambda x: x * time.time())
    fast(torch.ones(1))
    with pytest.raises(jitspec.ProgramError, match=r"uses a clock.* at .*test_clocks"):
        jitspec.save(fast, tmp_path / "program")
