"""Every kind of backward pass through a compiled entry or scan does what eager's does, the first time."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native, entries
from stateful_world import plain_scan
from torch import nn, randn
from torch.autograd import forward_ad, grad

import jitspec
from jitspec.autograd import compiled_part, segment
from jitspec.autograd.scan.unrolled import Unroller


class Warm(Exception):
    """Ends a scenario after its forward pass."""


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        return next(kind for kind in ("second time", "inplace operation", "nan", "") if kind in str(error))


def assert_equal(got, want):
    if isinstance(want, (tuple, list)):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_equal(*pair)
    elif isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, equal_nan=True)
        assert got.requires_grad == want.requires_grad
    else:
        assert got == want


def leaves(*shapes):
    return [randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def agree(function, scenario, *shapes, whole=True):
    """Only forward passes warm the entry, so the scenario's backward passes are the first of their kind."""
    fast = jitspec.jit(function, warmup=0, strict=True)

    def warm_up(*args):
        fast(*args)
        raise Warm

    with pytest.raises(Warm):
        scenario(warm_up, *leaves(*shapes))
    sides = []
    for f in (fast, function):
        torch.manual_seed(1)
        sides.append((scenario(f, *leaves(*shapes)), torch.rand(())))
    assert_equal(*sides)
    assert jitspec.stats(fast).misses == 1
    assert assert_native(fast, whole).backward
    return sides[1][0]


@pytest.fixture
def by_torch(monkeypatch):
    """The backward passes that no native program served."""
    calls, original = [], compiled_part.Plan.by_torch
    monkeypatch.setattr(compiled_part.Plan, "by_torch", lambda *args: calls.append(1) or original(*args))
    return calls


# Writes in place


@pytest.mark.parametrize("rows", [(2,), (2, 3)], ids=["plain", "view"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ELU, nn.SiLU, nn.Hardtanh, nn.LeakyReLU])
def test_an_in_place_activation_on_an_argument(activation, rows, by_torch):
    def scenario(f, x, w):
        h = F.linear(x, w, w[0])
        out = f(h)
        return out is h, h._version, h, grad(h.square().sum(), (x, w))

    agree(activation(inplace=True), scenario, (*rows, 4), (4, 4))
    assert not by_torch


def test_a_written_argument_is_a_boundary_for_later_uses(by_torch):
    def block(h, x, w):
        before = h * 3
        h += x @ w
        return before, h.sin(), before + h

    def scenario(f, x, w):
        h = x * 2
        before, after, both = f(h, x, w)
        passes = [(after, (h, x, w)), (before, (h, x)), (both, (h, w)), (h, (x, w))]
        return [grad(y.sum(), wanted, retain_graph=True, allow_unused=True) for y, wanted in passes]

    agree(block, scenario, (3, 3), (3, 3))
    assert not by_torch


def test_an_argument_without_history_gains_one():
    def scenario(f, x):
        buffer = torch.zeros(3, 4, dtype=x.dtype)
        f(buffer[1], x)
        return buffer, grad(buffer.square().sum(), x)

    agree(lambda row, x: row.add_(x.tanh()), scenario, 4)


def test_a_straight_through_estimator(by_torch):
    def sample(x):
        p = x.softmax(-1)
        y = (p > 0.3).to(x.dtype).detach()
        y += p - p.detach()
        return y

    agree(sample, lambda f, x: (y := f(x), grad((y * x).sum(), x)), (3, 4))
    assert not by_torch


def test_statistics_that_are_read_and_updated():
    def normalise(x, mean):
        y = (x - mean).tanh()
        mean.lerp_(x.detach(), 0.1)
        return y

    def scenario(f, x):
        mean = torch.ones(3, dtype=x.dtype)
        (slope,) = grad(f(x, mean).sum(), x, create_graph=True)
        return mean, slope, grad(slope.sum(), x)

    agree(normalise, scenario, 3)


@pytest.mark.parametrize("write", ["h[n:] = 0", "h[n] = x[0]", "h[: n].mul_(x[0])"])
def test_a_write_that_autograd_cannot_be_shown_replays(write):
    scope = {}
    exec(f"def f(x, n):\n h = x.sin()\n {write}\n return h.sum(0)", scope)
    fast = jitspec.jit(scope["f"], warmup=0)
    for _ in range(3):
        (x,) = leaves((4, 2))
        assert_equal(*(grad(f(x, torch.tensor(2)).sum(), x) for f in (fast, scope["f"])))
    assert jitspec.stats(fast).hits == 2


def test_a_tracked_operator_that_leads_to_no_output_does_not_stop_compiling():
    def function(x):
        return x.tanh(), (x[x == x] * 2).detach()

    agree(function, lambda f, x: grad(f(x)[0].sum(), x), 4, whole=False)


def test_a_saved_tensor_that_no_gradient_needs_may_change():
    def function(x):
        h = x * 2
        active = h.abs() > 0.1
        h += x
        return h, active

    agree(function, lambda f, x: grad(f(x)[0].sum(), x), 4)


def test_a_write_into_a_view_gives_history_to_its_sibling():
    def function(first, second, x):
        first += x
        return second * 2

    fast, (x,) = jitspec.jit(function, warmup=0), leaves(3)
    for _ in range(2):
        assert not fast(torch.zeros_like(x), torch.zeros_like(x), x).requires_grad
    assert assert_native(fast).backward
    both = x.new_zeros(2, 3)
    assert fast(both[0], both[1], x).requires_grad


# Outputs


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_result_of_an_operator_gets_no_gradient(used):
    def scenario(f, x):
        flat = x.detach() * 0 + (x - x.detach())  # no spread, so its derivative is 0 / 0
        return grad(f(flat)[used].sum(), x)

    agree(lambda x: torch.std_mean(x, 0), scenario, (3, 2), whole=False)


def test_a_shape_is_no_edge():
    def heads(x, w):
        s = w.exp()
        return x + torch.ones_like(s) + s.new_ones(3), (x * s).sum()

    gradients = agree(heads, lambda f, x, w: grad(f(x, w)[0].sum(), (x, w), allow_unused=True), 3, 3)
    assert gradients[1] is None


def test_outputs_that_are_views_of_each_other_stay_so():
    def function(x):
        h = x * 2
        row = h[0]
        return h, row, row.sin() + h[1]

    def scenario(f, x):
        h, row, total = f(x)
        first = grad(total.sum(), (row, h), retain_graph=True)
        h[1].mul_(3)
        return row._base is h, first, grad(h.sum() + row.sum(), x)

    agree(function, scenario, (2, 3))


def test_a_hook_on_an_unused_result_of_a_recurrent_layer_is_not_called():
    layer = nn.GRU(3, 3).double()

    def scenario(f, x):
        (output, last), calls = f(x), []
        output.register_hook(calls.append)
        return grad(last.sum(), x), len(calls)

    agree(layer, scenario, (4, 2, 3))


@pytest.mark.parametrize("layout", ["channels_last", "expanded", "sliced", "contiguous"])
def test_a_gradient_is_laid_out_as_in_eager(layout, by_torch):
    def scenario(f, x):
        y = f(x.to(memory_format=torch.channels_last))
        tangent = {
            "channels_last": torch.ones_like(y),
            "expanded": y.new_ones(()).expand(y.shape),
            "sliced": y.new_ones(2, 3, 4, 10)[..., ::2],
            "contiguous": y.new_ones(y.shape),
        }[layout]
        (slope,) = grad(y, x, tangent)
        return slope, slope.stride()

    agree(lambda x: (x * 2).sin(), scenario, (2, 3, 4, 5))
    assert not by_torch


def test_tangents_of_ever_new_strides_stop_causing_compiles(monkeypatch):
    fast, (x,), compiles = jitspec.jit(torch.tanh, warmup=0), leaves((2, 3)), []
    fast(x)
    original = compiled_part.Plan.compile
    monkeypatch.setattr(compiled_part.Plan, "compile", lambda *args: compiles.append(1) or original(*args))
    for width in range(3, 40):
        tangent = randn(2, width, dtype=x.dtype)[:, :3]
        assert_equal(grad(fast(x), x, tangent), grad(x.tanh(), x, tangent))
    assert len(compiles) < compiled_part.MAX_LAYOUTS


def test_a_backward_pass_that_fails_to_build_is_left_to_torch(monkeypatch):
    fast, (x,) = jitspec.jit(torch.tanh, warmup=0), leaves(3)
    fast(x)
    monkeypatch.setattr(compiled_part.passes, "optimise", None)
    monkeypatch.setattr(segment.replay, "compile_graph", None)
    for create in (False, True):
        assert_equal(*(grad(f(x).sum(), x, create_graph=create) for f in (fast, torch.tanh)))
    assert "Some backward passes could not be compiled" in " ".join(str(jitspec.explain(fast)).split())


# Partial passes and saved tensors


def two_losses(x, first, second):
    u, v = (x @ first).tanh(), (x @ second).tanh()
    return u.sin().sum() + v.sin().sum(), (u * v).sum()


@pytest.mark.parametrize("then", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_partial_pass_frees_only_what_it_runs(then, by_torch):
    def scenario(f, x, *weights):
        losses = f(x.detach(), *weights)
        return grad(losses[0], weights[0]), outcome(grad, losses[then[0]], weights[then[1]])

    _, second = agree(two_losses, scenario, (2, 3), (3, 3), (3, 3))
    assert (second == "second time") == (then[1] == 0)
    assert not by_torch


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_a_partial_pass_checks_only_what_it_runs(wanted):
    def scenario(f, *inputs):
        out = f(*inputs)
        inputs[1].detach().mul_(2)
        return outcome(grad, out.sum(), inputs[wanted])

    result = agree(lambda x, first, second: (x * first).sin() * second, scenario, 3, 3, 3)
    assert (result == "inplace operation") == (wanted < 2)


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: x * 2, lambda x: (x + 1)[1:].add_(1)])
def test_a_second_pass_raises_only_where_eager_has_freed_something(function):
    agree(function, lambda f, x: [grad(y := f(x).sum(), x), outcome(grad, y, x)], 3)


def test_a_saved_input_that_is_detached_in_place_raises():
    def scenario(f, x):
        h = x + 1
        out = f(h).sum()
        h.detach_()
        return type(outcome(grad, out, x))

    assert agree(torch.sin, scenario, 3) is str


def test_a_tensor_read_through_data_is_saved_without_its_version():
    def scenario(f, x, w):
        out = f(x, w)
        w.detach().add_(1)
        return grad(out.sum(), x)

    agree(lambda x, w: x * w.data, scenario, 3, 3)


@pytest.mark.parametrize("saved_first", [True, False])
def test_a_write_to_another_view_of_a_saved_tensor(saved_first):
    def function(counts, x, w):
        if not saved_first:
            counts.add_(1)
        y = x * w
        if saved_first:
            counts.add_(1)
        return y.sum()

    def scenario(f, both, w):
        both = both.detach()
        return outcome(grad, f(both[0], both[1], w), w)

    assert (agree(function, scenario, (2, 3), 3) == "inplace operation") == saved_first


@pytest.mark.parametrize("has_history", [False, True])
def test_an_input_that_is_not_saved_is_freed_at_once(has_history):
    fast, (w,) = jitspec.jit(lambda x, w: (x + w).tanh().sum(), warmup=0), leaves(3)
    gc.disable()
    try:
        for _ in range(2):
            x = w + 1 if has_history else w.detach() + 1
            storage, loss = weakref.ref(x.untyped_storage()), fast(x, w)
            del x
            assert storage() is None and loss.requires_grad
    finally:
        gc.enable()
    assert assert_native(fast).backward


@pytest.mark.parametrize("function", [torch.tanh, torch.relu_, lambda x: (h := x.exp(), h * h)[1]])
def test_a_graph_that_is_dropped_needs_no_collector(function):
    fast, (w,) = jitspec.jit(function, warmup=0), leaves(3)
    fast(w + 1)
    gc.disable()
    try:
        out = fast(w + 1)
        slope = grad(out.sum(), w, create_graph=True)
        storage = weakref.ref(out.untyped_storage())
        del out, slope
        assert storage() is None
    finally:
        gc.enable()


def test_an_output_keeps_only_what_its_own_backward_pass_needs():
    fast, (w,) = jitspec.jit(lambda x: ((h := x.sin().tanh() * 2).sum(), h.abs().sum()), warmup=0), leaves(3)
    fast(w)
    loss, metric = fast(w)
    packs = [
        weakref.ref(holder) for holder in loss.grad_fn.next_functions[0][0].saved.holders if holder is not w
    ]
    loss.backward()
    assert packs and not any(pack() is not None for pack in packs) and metric.grad_fn.saved.holders


def test_an_evicted_entry_frees_its_tape():
    fast = jitspec.jit(lambda x: x.tanh().sin(), warmup=0)
    fast(*leaves(3))
    tape = weakref.ref(fast(*leaves(3)).grad_fn.compiled.layout.tape)
    jitspec.clear(fast)
    gc.collect()
    assert tape() is None


# Higher derivatives


def test_a_second_derivative_uses_saved_values_not_inputs():
    def scenario(f, x, bias):
        bias = bias.detach()
        out = f(x, bias)
        bias.numpy()[:] = 0
        (slope,) = grad(out.sum(), x, create_graph=True)
        return slope, grad(slope.square().sum(), x)

    agree(lambda x, bias: F.dropout(x + bias, 0.3).sin(), scenario, 6, 6, whole=False)


def test_a_second_derivative_goes_through_the_outputs():
    def scenario(f, x):
        features, score = f(x)
        (slope,) = grad(score, x, create_graph=True)
        return grad(slope.square().sum(), (features, x))

    agree(lambda x: (h := x.sin().tanh(), h.cos().sum()), scenario, 4)


def test_a_second_derivative_reaches_only_what_it_depends_on():
    def scenario(f, x, bias):
        calls = []
        bias.register_hook(calls.append)
        (slope,) = grad(f(x * 2, bias).sum(), x, create_graph=True)
        slope.sum().backward()
        return x.grad, bias.grad, len(calls)

    agree(lambda x, bias: (x + 1).sin() + bias, scenario, 3, 3)


def test_a_penalty_and_its_loss_in_one_pass_then_another():
    def scenario(f, x, w):
        y = f(x, w).sum()
        (slope,) = grad(y, x, create_graph=True)
        (y + slope.square().sum()).backward()
        return x.grad, w.grad, outcome(y.backward)

    agree(lambda x, w: F.silu(F.layer_norm(x @ w, [3])) @ w, scenario, (2, 3), (3, 3))


def test_derivatives_to_the_fourth_order():
    def scenario(f, x):
        found = [f(x * 1)]
        for _ in range(4):
            found += grad(found[-1].sum(), x, create_graph=True)
        return found

    agree(lambda x: (x.sin() * x).mul_(x).tanh(), scenario, 3)


def test_an_input_changed_after_the_call_keeps_its_old_history():
    def scenario(f, x, w):
        h = x * 2
        out = f(h, w)
        h.mul_(w)
        (slope,) = grad(out.sum(), w, create_graph=True)
        return grad(slope.sum(), (x, w))

    agree(lambda h, w: (h + w).sin(), scenario, 3, 3)


def recurrence(xs, w):
    h = xs[0]
    for x in xs:
        h = (h @ w + x).tanh()
    return h


def test_vectorised_jacobians_and_hessians():
    functional = torch.autograd.functional

    def scenario(f, xs, w):
        jacobian = functional.jacobian(f, (xs, w), vectorize=True)
        return jacobian, functional.hessian(lambda *both: f(*both).sum(), (xs, w), vectorize=True)

    agree(recurrence, scenario, (4, 1, 2), (2, 2))


def test_a_dual_tangent_keeps_its_derivative():
    def scenario(f, x):
        y = f(x)
        with forward_ad.dual_level():
            (slope,) = grad(y, x, forward_ad.make_dual(x.detach(), x.detach() * 2))
            return tuple(forward_ad.unpack_dual(slope))

    agree(torch.sin, scenario, 3)


def test_anomaly_mode_around_the_backward_pass_alone():
    def scenario(f, x):
        y = f(-x.abs()).sum()
        with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
            return outcome(y.backward)

    assert agree(lambda x: x.relu().sqrt() * 0, scenario, 3) == "nan"


def test_anomaly_mode_ignores_a_gradient_that_is_not_wanted():
    def scenario(f, x, power):
        y = f(-x.abs(), power - power.detach() + 2).sum()
        with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
            return grad(y, x)

    agree(torch.pow, scenario, 3, 3, whole=False)


def test_a_weight_that_is_frozen_only_during_the_first_derivative():
    def scenario(f, x, w):
        y = f(x, w).sum()
        w.requires_grad_(False)
        (slope,) = grad(y, x, create_graph=True)
        w.requires_grad_(True)
        return grad(slope.sum(), w)

    agree(lambda x, w: (x + w).sin(), scenario, 3, 3)


def test_torch_func_around_the_backward_pass():
    def scenario(f, x):
        y, tangents = f(x), torch.eye(3, dtype=x.dtype)
        batched = torch.func.vmap(lambda t: grad(y, x, t, create_graph=True)[0])(tangents)
        return batched, torch.func.grad(lambda t: grad(y, x, t, create_graph=True)[0].sum())(tangents[0])

    agree(lambda x: x.sin().exp(), scenario, 3)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("some", [False, True])
def test_autocast_around_the_backward_pass_alone(create_graph, some, by_torch):
    def scenario(f, x, w):
        x, w = x.float(), w.float()
        loss, inputs = f(x, w).sum(), [w] if some else [x, w]
        with torch.autocast("cpu"):
            rounded = grad(loss, inputs, retain_graph=True, create_graph=create_graph)
        return rounded, grad(loss, inputs)

    rounded, exact = agree(lambda x, w: (x @ w).tanh(), scenario, (2, 3), (3, 3))
    assert not torch.allclose(rounded[0], exact[0])
    assert not by_torch


def test_a_sparse_gradient_meets_a_dense_one():
    def scenario(f, w, x):
        rows = F.embedding(torch.tensor([0, 2]), f(w, x.detach()), sparse=True)
        return grad(rows.square().sum(), w)

    agree(lambda w, x: w.sin() * x + w, scenario, (3, 2), (3, 2))


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True}, {"bidirectional": True}, {"proj_size": 2}, {"dtype": torch.float64}],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_write_to_an_lstms_output_raises_where_eager_has_saved_it(options):
    layer = nn.LSTM(2, 3, **options)

    def scenario(f, x):
        x = x.to(layer.weight_ih_l0.dtype)
        output, (h, _) = f(x)
        output.mul_(2)
        return [outcome(grad, result.sum(), x, retain_graph=True) for result in (output, h)]

    agree(layer, scenario, (3, 2, 2))


def test_compiling_never_moves_the_generator(monkeypatch):
    layer = nn.GRU(3, 3, 2, dropout=0.5)
    fast = jitspec.jit(lambda x: torch.bernoulli(layer(F.rrelu(x, training=True))[0].sigmoid()))
    x = randn(2, 1, 3, requires_grad=True)
    fast(x)
    monkeypatch.setattr(torch, "default_generator", None)  # it is neither read nor set
    state = torch._C.default_generator.get_state()
    entries(fast)[0].compile()
    assert torch.equal(state, torch._C.default_generator.get_state())
    assert entries(fast)[0].native.backward


# The same through scan


def agree_in_scan(scenario):
    def run(scan):
        torch.manual_seed(1)
        h, xs, w, bias = leaves((2, 3), (5, 2, 3), (3, 3), 3)
        _, ys = scan(lambda h, x: ((h @ w + x + bias).tanh(), h.sin()), h, xs)
        return scenario(ys.sum(), h, xs, w, bias)

    jitspec.clear(jitspec.scan)
    for _ in range(4):
        assert_equal(run(jitspec.scan), run(plain_scan))
    assert "native" in str(jitspec.explain(jitspec.scan))


def test_a_scans_second_derivative_uses_saved_values():
    def scenario(loss, h, xs, w, bias):
        bias.detach().add_(1)
        (slope,) = grad(loss, xs, create_graph=True)
        return slope, grad(loss + slope.square().sum(), (h, w, bias)), outcome(grad, loss, w)

    agree_in_scan(scenario)


@pytest.mark.parametrize("changed", range(4))
@pytest.mark.parametrize("through_data", [False, True])
def test_a_scan_notices_changes_as_the_plain_loop_does(changed, through_data):
    def scenario(loss, *inputs):
        (inputs[changed].data if through_data else inputs[changed].detach()).mul_(2)
        return outcome(grad, loss, inputs)

    agree_in_scan(scenario)


def test_partial_passes_through_a_scan():
    def run(scan):
        torch.manual_seed(1)
        h, xs, first, second = leaves(3, (5, 3), 3, 3)
        ys = scan(lambda h, x: (h + (x * first).sin() + (x * second).cos(), h + 1), h, xs.detach())[1]
        return [outcome(grad, ys.sum(), wanted) for wanted in (first, second, h, first)]

    for _ in range(4):
        assert_equal(run(jitspec.scan), run(plain_scan))


def test_a_scans_rows_may_be_detached_and_its_weight_laid_out_anew():
    def scenario(loss, h, xs, w, bias):
        w.data = w.data.t().contiguous().t()
        return grad(loss, (h, w))

    agree_in_scan(scenario)


@pytest.mark.parametrize("in_forward", [False, True])
def test_a_scans_backward_pass_under_autocast(in_forward, monkeypatch):
    unrolled, unroll = [], Unroller.unroll
    monkeypatch.setattr(Unroller, "unroll", lambda *args: unrolled.append(1) or unroll(*args))

    def run(scan):
        torch.manual_seed(1)
        h, xs, w = randn(2, 3), randn(5, 2, 3, requires_grad=True), randn(3, 3)
        with torch.autocast("cpu", enabled=in_forward):
            ys = scan(lambda h, x: (h @ w + x, h.sin()), h, xs)[1]
        with torch.autocast("cpu"):
            return grad(ys.sum(), xs)

    for _ in range(4):
        assert_equal(run(jitspec.scan), run(plain_scan))
    assert bool(unrolled) != in_forward  # then its matmul is in bfloat16 anyway


def test_two_heads_on_a_carry_that_saves_nothing():
    def run(scan):
        torch.manual_seed(1)
        (xs,) = leaves((5, 3))
        last, ys = scan(lambda h, x: (h + x, h.sin()), xs.new_zeros(3), xs)
        return grad(last.sum(), xs), grad(ys.sum(), xs), outcome(grad, ys.sum(), xs)

    for _ in range(4):
        assert_equal(run(jitspec.scan), run(plain_scan))
