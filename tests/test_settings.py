"""Torch's global and thread-local settings are guarded where a call depends on them."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, counted, entries
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitspec
from jitspec.core import constants
from jitspec.core.ops import table
from jitspec.host import torch_settings


@contextlib.contextmanager
def switched(setter, on=True, off=False):
    setter(on)
    try:
        yield
    finally:
        setter(off)


def deterministic():
    return switched(torch._C._set_deterministic_algorithms)


def warm(function, *args, **options):
    fast = jitspec.jit(function, **options)
    for expect in ("miss", "hit", "hit", "hit"):
        assert_same(counted(fast, *args, expect=expect), function(*args))
    return fast


def attention(q):
    return F.scaled_dot_product_attention(q, q, q)


def test_every_setting_can_be_read():
    facts = [*(shared for _, shared in table.FAMILIES), *(row._asdict() for row in table.ROWS.values())]
    listed = [value for each in facts for fact, value in each.items() if fact.endswith("_settings")]
    for settings in (*listed, *torch_settings.SETTERS.values()):
        for setting in settings:
            assert constants.is_constant(setting.read())
    assert all(value != () for _, shared in table.FAMILIES for value in shared.values())
    assert torch_settings.is_getter(torch.get_num_threads) and not torch_settings.is_getter(torch.add)


@pytest.mark.parametrize("backend", ["replay", "native"])
@pytest.mark.parametrize(
    ("question", "change"),
    [
        (lambda: torch.backends.cudnn.enabled, lambda: switched(torch._C._set_cudnn_enabled, False, True)),
        (lambda: torch.backends.mkldnn.enabled, lambda: switched(torch._C._set_mkldnn_enabled, False, True)),
        (torch._C._is_torch_function_enabled, torch._C.DisableTorchFunctionSubclass),
        (torch._C._is_torch_function_all_disabled, torch._C.DisableTorchFunction),
        (torch.are_deterministic_algorithms_enabled, deterministic),
        (torch.is_anomaly_enabled, lambda: torch.autograd.set_detect_anomaly(True)),
        (torch.sparse.check_sparse_tensor_invariants.is_enabled, torch.sparse.check_sparse_tensor_invariants),
    ],
)
def test_setting_read_by_python(question, change, backend):
    def f(x):
        return x * 2 if question() else x * 3

    x = torch.ones(2)
    fast = warm(f, x, backend=backend)
    with change():
        assert_same(counted(fast, x, expect="miss"), f(x))
    assert_same(counted(fast, x, expect="hit"), f(x))


def test_attention_reduction_also_inside_a_scan():
    def f(q):
        return jitspec.scan(lambda carry, row: (carry, attention(row)), q[0], q)[1]

    torch.manual_seed(0)
    q = torch.randn(2, 2, 9, 16).bfloat16()
    for function in (attention, f):
        fast = jitspec.jit(function, backend="replay")
        fast(q[0] if function is attention else q)
        with switched(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp):
            counted(fast, q[0] if function is attention else q, expect="miss")


@pytest.mark.parametrize("set_priority", [False, True])
def test_attention_backend_chosen_inside(set_priority):
    def f(q):
        with sdpa_kernel([SDPBackend.MATH], set_priority=set_priority):
            return attention(q)

    q = torch.randn(1, 2, 3, 4)
    fast = warm(f, q)
    assert_native(fast)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert_same(fast(q), f(q))
        assert not torch.backends.cuda.math_sdp_enabled()


def test_flags_for_another_device_changed_inside():
    conv = nn.Conv1d(2, 2, 3).requires_grad_(False)

    def f(x):
        with torch.backends.cudnn.flags(enabled=False):
            return conv(x)

    assert_native(warm(f, torch.randn(1, 2, 8)))


def test_setting_changed_around_an_operator_that_reads_it_runs_eagerly():
    def f(x):
        torch._C._set_deterministic_algorithms(True)
        y = torch.empty_like(x)
        torch._C._set_deterministic_algorithms(False)
        return y

    fast = jitspec.jit(f)
    for _ in range(4):
        assert counted(fast, torch.ones(3), expect="fallback").isnan().all()


def test_setter_that_restores_only_one_value():
    def f(x):
        torch.backends.cuda.enable_flash_sdp(True)
        return x + 1

    fast = warm(f, torch.ones(2))
    for _ in range(3):
        torch.backends.cuda.enable_flash_sdp(False)
        fast(torch.ones(2))
        assert torch.backends.cuda.flash_sdp_enabled()


def test_deterministic_mode_fills_empty_tensors():
    def f(x):
        steps = jitspec.scan(lambda carry, row: (carry, torch.empty_like(row)), x, x)[1]
        return torch.empty_like(x.t()), x.new_empty(3, dtype=torch.int16), torch.empty(2, dtype=bool), steps

    x = torch.ones(4, 5)
    fast = jitspec.jit(f)
    for _ in range(4):
        fast(x)
    with deterministic():
        for expect in ("miss", "hit", "hit", "hit", "hit", "hit"):
            assert_same(counted(fast, x, expect=expect), f(x))
        assert_native(warm(lambda x: torch.empty_like(x) + x, x))
        warm(lambda x: torch.empty_strided((2, 2), (5, 2)), x)


def test_deterministic_mode_raises_before_any_write():
    def f(x, count):
        count += 1
        return x.clone().put_(torch.tensor([0]), x[:1])

    fast, x, count = jitspec.jit(f), torch.ones(3), torch.zeros(())
    for _ in range(4):
        fast(x, count)
    with deterministic(), pytest.raises(RuntimeError, match="deterministic"):
        fast(x, count)
    assert count == 5


def test_sparse_invariants():
    def f(indices, values):
        return torch.sparse_coo_tensor(indices, values, (3,))._values() + 1

    fast, values = jitspec.jit(f), torch.ones(1)
    with torch.sparse.check_sparse_tensor_invariants(False):
        for _ in range(4):
            fast(torch.tensor([[1]]), values)
    with torch.sparse.check_sparse_tensor_invariants(), pytest.raises(RuntimeError):
        fast(torch.tensor([[7]]), values)


@pytest.mark.parametrize(
    "f", [lambda x: x * 1, lambda x: x * 2, lambda x: torch.full((3,), 1e-30) * 1e-10 + 0 * x]
)
def test_flushed_denormals(f):
    x = torch.full((3,), 1e-40)
    fast = warm(f, x)
    with switched(torch.set_flush_denormal):
        results = [(fast(x), f(x)) for _ in range(4)]
    for got, want in [*results, (fast(x), f(x))]:
        assert torch.equal(got, want)


def test_bfloat16_matmul_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(torch_settings, "can_round_to_bfloat16", lambda: True)
    x = torch.randn(32, 32)
    fast = warm(lambda x: x @ x, x)
    with switched(torch.set_float32_matmul_precision, "medium", "highest"):
        for expect in ("miss", "hit", "hit"):
            assert torch.equal(counted(fast, x, expect=expect), x @ x)
    assert not entries(fast)[-1].native.groups


def test_anomaly_mode_matters_only_to_tracked_calls():
    x = torch.ones(2, requires_grad=True)
    tracked, plain = warm(lambda x: x * 2, x), warm(lambda x: x * 2, x.detach())
    with torch.autograd.set_detect_anomaly(True):
        counted(plain, x.detach(), expect="hit")
        for _ in range(4):
            counted(tracked, x, expect="fallback")
    counted(tracked, x, expect="hit")


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("guard", ["_AutoDispatchBelowAutograd", "_AutoDispatchBelowADInplaceOrView"])
def test_excluded_dispatch_keys(guard, first):
    layer = nn.Linear(3, 3)

    def f(x):
        return layer(x.add_(1)).tanh()

    fast = jitspec.jit(f)
    for excluded in (first, not first):
        for _ in range(4):
            ours, theirs = torch.ones(3), torch.ones(3)
            with getattr(torch._C, guard)() if excluded else contextlib.nullcontext():
                got, want = fast(ours), f(theirs)
            assert_same(got, want)
            assert ours._version == theirs._version


def test_call_in_a_custom_operator_is_native():
    fast = jitspec.jit(lambda x: x.tanh() + 1)

    @torch.library.custom_op("test_settings::inner", mutates_args=())
    def inner(x: torch.Tensor) -> torch.Tensor:
        return fast(x)

    for _ in range(4):
        assert_same(inner(torch.ones(2)), torch.ones(2).tanh() + 1)
    assert_native(fast)


def test_call_with_the_recorder_turned_off():
    fast = jitspec.jit(lambda x: x.add_(1))
    x = torch.zeros(1)
    with torch._C._DisableTorchDispatch():
        for _ in range(4):
            fast(x)
    assert x == 4
