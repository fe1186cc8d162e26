"""`torch.func` inside a jitted call."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, assert_same, counted, entries
from torch import nn
from torch.autograd import forward_ad
from torch.func import (
    functional_call,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    stack_module_state,
    vjp,
    vmap,
)

import jitspec
from jitspec.host import torch_func
from jitspec.trace.transforms import levels

torch.manual_seed(0)
NET = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).requires_grad_(False)
W = torch.randn(4, 4)


def energy(v):
    return (v.sin() @ W * v * 0.5).sum() + v.square().sum().sqrt()


def sample_loss(params, v):
    label = (v[0] > 0).long()
    return F.cross_entropy(functional_call(NET, params, (v.unsqueeze(0),)), label.unsqueeze(0))


def pull_back_twice(x):
    y, pull = vjp(NET, x)
    return y, pull(y)[0], pull(torch.ones_like(y))[0]


def dual_numbers(x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(NET(forward_ad.make_dual(x, x.cos())) * 2))


def writes(v):
    y = v.clone()
    y[1] = 3.0
    y[2:] *= v[:2]
    return y.relu_() * torch.tensor([1.0, 2.0, 3.0, 4.0])


def stops_gradient(v):
    with torch.no_grad():
        scale = v.exp()
    return (v * scale * v.detach()).sum()


def scanned(v):
    return jitspec.scan(lambda h, row: ((h * row).tanh(), h), v, W)[0].sum()


BUILT_OUTSIDE = vmap(grad(energy))
INNER = jitspec.jit(energy)
NATIVE = {
    "grad": lambda x: grad(energy)(x[0]),
    "aux": lambda x: grad_and_value(lambda v, u: (energy(v * u), {"u": u + 1}), (0, 1), True)(x[0], x[1]),
    "third order": lambda x: grad(grad(grad(lambda s: (s * x).sin().sum())))(x[0, 0]),
    "built outside": BUILT_OUTSIDE,
    "jitted inside": lambda x: vmap(grad(INNER))(x),
    "dims": lambda x: vmap(lambda a, b, n: (a * b.sum() + n, b), (1, None, None), (1, 0))(x, W, 2),
    "chunks": lambda x: vmap(energy, chunk_size=2)(x),
    "nested": lambda x: vmap(lambda a: vmap(lambda b: (a - b).square().sum())(x))(x),
    "vjp": pull_back_twice,
    "jvp": lambda x: jvp(NET, (x,), (x.cos(),)),
    "jvp of a row": lambda x: jvp(energy, (x[2],), (x[1] * 2,)),
    "jacrev": lambda x: vmap(jacrev(NET))(x),
    "jacfwd": lambda x: vmap(jacfwd(NET))(x),
    "hessian": lambda x: hessian(energy)(x[0]),
    "laplacian": lambda x: hessian(lambda v: (torch.diag(v, -1) @ torch.diag(v, 1)).diagonal().sin().sum())(
        x[0]
    ).trace(),
    "forward over forward": lambda x: jacfwd(jacfwd(energy))(x[0]),
    "zero derivative": lambda x: grad(lambda v: grad(lambda u: (u.abs() * u).sum())(v).square().sum())(x),
    "dual numbers": dual_numbers,
    "per sample": lambda x: vmap(grad(sample_loss), (None, 0))(dict(NET.named_parameters()), x),
    "writes": lambda x: (vmap(jacrev(writes))(x), jvp(writes, (x[0],), (x[1],))),
    "no_grad": lambda x: vmap(grad(stops_gradient))(x),
    "scan": lambda x: vmap(grad(scanned))(x),
}


def check(function, make=lambda: torch.randn(5, 4), calls=2, **options):
    """Record it, and compare hits on new inputs with eager."""
    fast = jitspec.jit(function, warmup=0, strict=True, **options)
    function(make())  # torch imports much on first use
    fast(make())
    for seed in range(calls):
        x = make()
        torch.manual_seed(seed)
        got = counted(fast, x, expect="hit"), torch.rand(())
        torch.manual_seed(seed)
        assert_same(got, (function(x), torch.rand(())), rtol=1e-4, atol=1e-4)
    return fast


def check_refused(function, reason):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        function(torch.randn(5, 4))
        fast = jitspec.jit(function, warmup=0)
        for _ in range(2):
            x = torch.randn(5, 4)
            assert_same(fast(x), function(x))
    assert jitspec.stats(fast).hits == 0
    assert reason in str(jitspec.explain(fast))


@pytest.mark.parametrize("name", NATIVE)
def test_a_transform_runs_natively(name):
    assert_native(check(NATIVE[name]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["per sample", "vjp", "hessian"])
def test_a_transform_under_the_callers_mode(name, mode):
    if name == "hessian" and mode is torch.inference_mode and torch.__version__ < "2.13":
        pytest.skip("eager raises, as vmap has no rule for _make_dual in inference mode")
    with mode():
        check(NATIVE[name], backend="replay")


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_draws_follow_eagers_stream(randomness):
    check(vmap(lambda v: F.dropout(v, 0.5) + torch.randn(4), randomness=randomness))


def test_functional_call_leaves_nothing_to_write_back():
    (entry,) = entries(check(lambda x: (NATIVE["per sample"](x)["0.bias"], NATIVE["jvp"](x))))
    assert not entry.trace.epilogue


def test_an_ensemble_updates_its_statistics():
    def run(wrap):
        torch.manual_seed(0)
        models = [nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)) for _ in range(3)]
        params, buffers = stack_module_state(models)
        base = copy.deepcopy(models[0]).to("meta")
        step = wrap(lambda x: vmap(lambda p, b: functional_call(base, (p, b), (x,)))(params, buffers))
        with torch.no_grad():
            return step, ([step(torch.randn(5, 4)) for _ in range(5)], buffers)

    want = run(lambda f: f)[1]
    step, got = run(jitspec.jit(warmup=0))
    assert_same(got, want, rtol=1e-4, atol=1e-4)
    assert jitspec.stats(step).hits == 4


@pytest.mark.parametrize(("transform", "is_inside"), [(jacrev, False), (jacfwd, False), (hessian, True)])
def test_parameters_get_gradients_through_a_transform(transform, is_inside):
    def run(wrap):
        net = copy.deepcopy(NET).requires_grad_()

        @wrap
        def loss(x):
            total = vmap(transform(lambda v: (net(v) * 2).sin()))(x).square().mean()
            if is_inside:
                net.zero_grad()
                total.backward()
            return total

        torch.manual_seed(1)
        for _ in range(3):
            total = loss(torch.randn(5, 4))
            if not is_inside:
                total.backward()
        return loss, [total, *(p.grad for p in net.parameters())]

    want = run(lambda f: f)[1]
    loss, got = run(jitspec.jit(warmup=0, strict=True))
    assert_same(got, want, rtol=1e-4, atol=1e-4)
    assert jitspec.stats(loss).hits >= 1


def test_sizes_and_floats_that_vary_stay_right():
    def function(x, y, scale):
        _, pull = vjp(lambda v: (v * scale).sin() * W.T[0], x)
        mean = vmap(lambda v: v * scale + x.shape[0])(x).mean(0) / len(x)
        return pull(x)[0], mean, jacfwd(lambda v: v * x.T.shape[1] * scale)(W[0]), y.sum(0) / len(y)

    function(torch.randn(2, 4), torch.randn(2), 1.0)
    fast = jitspec.jit(function, warmup=0, dynamic=True, backend="replay")
    for n, m, scale in [(3, 7, 0.5), (3, 9, 0.5), (5, 7, 0.5), (5, 7, 0.25), (5, 7, 0.75), (5, 8, 1.5)]:
        args = torch.randn(n, 4), torch.randn(m), scale
        assert_same(fast(*args), function(*args))
    assert jitspec.stats(fast).hits >= 1


def batch_loss(x):
    return grad(lambda p: -functional_call(NET, p, (x,)).T.square().sum() / len(x))(
        dict(NET.named_parameters())
    )


@pytest.mark.parametrize("name", ["per sample", "nested", "vjp", "jacrev", "batch loss"])
def test_batch_sizes_share_an_entry(name):
    function = NATIVE.get(name, batch_loss)
    fast = check(function, calls=0, dynamic=True)
    for rows in (2, 3, 4, 6, 17):
        x = torch.randn(rows, 4)
        assert_same(counted(fast, x, expect="hit"), function(x), rtol=1e-4, atol=1e-4)
    assert_native(fast)


@pytest.mark.parametrize(
    "function",
    [
        NATIVE["chunks"],
        NATIVE["jvp"],
        vmap(lambda v: v + torch.randn(4), randomness="different"),
        vmap(lambda v: W.gather(1, (v > 0).long()[:, None])),
        grad(lambda x: (x.mean() * len(x) + (x * ~(x > 0)).sum()) * x.sum(1)[-1]),
        lambda x: vjp(lambda w: (w * x.shape[0]).sum() * x.sum(), W)[1](x.real[0, 0]),
        lambda x: grad(lambda w: sum((row * w).sum() for row in x) + w.expand(len(x), 4).mean())(W[0]),
    ],
)
def test_sizes_that_cannot_be_followed_are_pinned(function):
    fast = check(function, calls=0, dynamic=True, backend="replay")
    for rows in (3, 6, 5):
        x = torch.randn(rows, 4)
        torch.manual_seed(0)
        got = fast(x)
        torch.manual_seed(0)
        assert_same(got, function(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transform", [grad, jacfwd])
def test_a_size_is_read_from_a_wrapper_that_no_operator_made(transform):
    fast = check(lambda x: transform(lambda w: w.sum() * len(+x))(W[0]), dynamic=True, backend="replay")
    for rows in (3, 6):
        assert fast(torch.ones(rows, 4)).tolist() == [rows] * 4


def test_diagonals_are_native_at_every_size():
    def function(x):
        wide = torch.ops.aten.diagonal_backward(x[:, 0], [len(x), len(x) + 1], 1, 0, 1)
        return torch.diag_embed(x, -2, 0, 2), torch.diag_embed(x.T), wide, (x @ x.T).trace(), W[:3].trace()

    fast = check(function, dynamic=True)
    for x in (torch.randn(2, 4), torch.randn(19, 4)):
        assert_same(counted(fast, x, expect="hit"), function(x))
    assert_native(fast)


def test_a_zero_tangent_is_scaled_without_being_read():
    def function(v):
        return torch.addr(W, v, W[0], beta=2, alpha=3) + v.dot(W[1])

    check(lambda x: jvp(function, (x[0],), (x[1],)), backend="replay")


def test_a_float_that_varies_under_vmap_is_an_input():
    fast = jitspec.jit(lambda x, scale: vmap(lambda v: v * scale)(x), warmup=0)
    for n in range(8):
        assert_same(fast(W, n + 0.5), W * (n + 0.5))
    assert jitspec.stats(fast).hits >= 4


def test_a_branch_on_a_value_is_checked():
    function = grad(lambda v: v.sum() * v[0].item() if v.sum() > 0 else v.square().sum())
    fast = jitspec.jit(function, warmup=0, backend="replay")
    for x in torch.randn(12, 4):
        assert_same(fast(x), function(x))


def test_a_tangent_is_written_only_where_eager_writes_it():
    def function(x, t):
        return jvp(lambda v: v.mul_(2) + 1, (x,), (t,))

    function(torch.ones(4), torch.ones(4))
    fast = jitspec.jit(function, warmup=0, backend="replay")
    for rows in (1, 1, 2, 2, 1):
        ours, theirs = [(torch.ones(rows, 4)[-1].detach(), torch.ones(4)) for _ in range(2)]
        assert_same((fast(*ours), ours), (function(*theirs), theirs))


class Double(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g * 3)


def leaks(x, kept=[]):  # noqa: B006
    return grad(lambda v: kept.append(v) or v.sum())(x)


LEAF = torch.ones(4, requires_grad=True)
REFUSED = {
    "gets out of it": leaks,
    "an autograd.Function inside": vmap(grad(lambda v: Double.apply(v).sum())),
    "issues a warning": vmap(lambda v: torch.histc(v, 3)),
    "Tensor.data": grad(lambda v: (v * W.data[0]).sum()),
    "calls tensor inside": grad(lambda v: (v * torch.tensor([W[0, 0]])).sum()),
    "only through a zero tangent": lambda x: jvp(lambda v: v * W[0], (x * LEAF,), (x,))[1],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_operators_cannot_show_is_refused(reason):
    check_refused(REFUSED[reason], reason)


def test_a_pullback_that_gets_out_is_refused():
    fast = jitspec.jit(lambda x: vjp(torch.sin, x)[1], warmup=0)
    for x in torch.randn(3, 4):
        assert_same(fast(x)(x), (x * x.cos(),))


def test_an_error_inside_leaves_no_level_open():
    def function(x):
        with contextlib.suppress(RuntimeError):
            vmap(lambda v: v @ W[:3])(x)
        return x + 1

    fast = jitspec.jit(function, warmup=0)
    for _ in range(3):
        assert_same(fast(W), W + 1)
    check(NATIVE["grad"], backend="replay")


def test_saved_tensor_hooks_raise_as_in_eager():
    with torch.no_grad():
        fast = check(NATIVE["grad"], backend="replay")
        with torch.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="saved tensor hooks"):
            fast(torch.randn(5, 4))


def test_a_dual_number_gets_no_tangent_where_eager_gives_it_none():
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2).sin()).tangent

    fast = check(tangent, backend="replay")
    with torch.inference_mode():
        x = torch.randn(5, 4)
    assert fast(x) is tangent(x) is None
    with forward_ad._set_fwd_grad_enabled(False):
        assert fast(x.clone()) is tangent(x.clone()) is None


@pytest.mark.parametrize(
    "builtin",
    [
        torch_func.PUSH_VMAP,
        torch_func.PUSH_GRAD,
        torch_func.PUSH_JVP,
        *torch_func.POPS,
        torch_func.ENTER_DUAL_LEVEL,
        torch_func.EXIT_DUAL_LEVEL,
    ],
    ids=lambda builtin: builtin.__name__,
)
def test_an_interruption_leaves_no_level_open(builtin, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    function = hessian(lambda v: v.sin().sum())
    want, before = function(W[0]), torch_func.Levels.current()
    monkeypatch.setitem(levels.RULES, builtin, interrupt)
    with pytest.raises(KeyboardInterrupt):
        jitspec.jit(function, warmup=0)(W[0])
    assert torch_func.Levels.current() == before
    assert_same(function(W[0]), want)


def test_a_tensor_that_is_only_shaped_like_a_parameter_has_no_history():
    weight = torch.nn.Parameter(torch.ones(3))
    fast = jitspec.jit(
        lambda: (torch.zeros_like(weight) + 1, weight.new_ones(2, requires_grad=True)), warmup=0
    )
    for _ in range(2):
        assert [result.requires_grad for result in fast()] == [False, True]
    plain = jitspec.jit(lambda: torch.full_like(weight, 2).exp(), warmup=0)
    plain()
    assert not entries(plain)[0].recorded.graph.tracked
