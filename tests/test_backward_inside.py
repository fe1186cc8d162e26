"""Backward passes inside a jitted call: each program runs beside eager, and all that shows is compared."""

import contextlib
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from checks import assert_native
from torch import nn, randn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import jitspec

CALLS = 6


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def describe(obj):
    if isinstance(obj, nn.Module):
        return [[describe(p), describe(p.grad), p._version] for p in obj.parameters()]
    if isinstance(obj, torch.Tensor):
        strides = [s for n, s in zip(obj.shape, obj.stride(), strict=True) if n > 1]
        return [obj.detach().clone(), obj.requires_grad, obj.is_leaf, strides]
    return [describe(item) for item in obj] if isinstance(obj, (tuple, list)) else obj


def raises(function):
    try:
        function()
    except RuntimeError:
        return True
    return False


def compare(program, backend="native", calls=CALLS):
    """`program(jit)` returns a function of the call's number. Returns the function that it jitted."""
    jitted, seen = [], []

    def jit(function):
        jitted.append(jitspec.jit(function, backend=backend))
        return jitted[-1]

    for wrap in (jit, lambda function: function):
        torch.manual_seed(0)
        call = program(wrap)
        seen.append([describe(call(n)) for n in range(calls)])
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)
    return jitted[0]


def stepping(body, make=network, inputs=lambda n: (randn(5, 4),)):
    def program(jit):
        model = make()
        step = jit(lambda *args: body(model, *args))
        return lambda n: (step(*inputs(n)), model)

    return program


def descend(model, loss):
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for p in model.parameters():
            p.sub_(p.grad, alpha=0.1)
    return loss


def accumulates(model, x):
    model(x).square().mean().backward()


def two_losses(model, x):
    y = model(x)
    y.square().sum().backward(retain_graph=True)
    y.exp().sum().backward(inputs=[model[2].weight])


def given_gradient(model, x):
    model.zero_grad(set_to_none=False)
    model(x).backward(x[:, :2])


def second_derivative(model, x):
    x = x.clone().requires_grad_()
    u = model(x)
    (first,) = grad(u, x, torch.ones_like(u), create_graph=True)
    (second,) = grad(first.sum(), x, create_graph=True)
    return descend(model, (first + second).square().mean() + u.square().mean()).detach()


def gradient_of_argument(model, x):
    x.requires_grad = True
    model(x).sum().backward()
    return x, x.grad


def returns_its_leaf(model, x):
    shift = torch.zeros(4, requires_grad=True)
    model(x + shift).square().sum().backward()
    return shift, shift.grad


def freezes_for_a_while(model, x):
    model[2].requires_grad_(False)
    model(x).sum().backward()
    model[2].requires_grad_(True)


def writes_into_a_view(model, x):
    y = model(x)
    y[:, 0].mul_(y[:, 1].clone()).relu_()
    return descend(model, y.sum()).item() > 1e9


def spent_and_live(model, x):
    return descend(model, model(x).square().mean()), model(x)


def inner_step(model, x):
    weights = list(model.parameters())
    gradients = grad(model(x).square().mean(), weights, create_graph=True)
    a, b, c, d = [weight - 0.1 * gradient for weight, gradient in zip(weights, gradients, strict=True)]
    return descend(model, F.linear(F.linear(x, a, b).tanh(), c, d).square().mean())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return ctx.scale * x * x * gradient, None


def scanned(model, x):
    _, ys = jitspec.scan(lambda h, row: (torch.tanh(h + model(row)),) * 2, torch.zeros(2), x)
    return descend(model, ys.square().sum())


def recurrent(kind):
    return stepping(
        lambda m, x: descend(m, m(x)[0].square().mean()), lambda: kind(4, 3), lambda n: (randn(3, 2, 4),)
    )


SERVED = {
    "step": stepping(lambda model, x: descend(model, F.cross_entropy(model(x), (x[:, 0] > 0).long()))),
    "custom_function": stepping(lambda model, x: descend(model, Cube.apply(model(x), 2.5).mean())),
    "nested_jit": stepping(
        lambda model, x: descend(model, model(x).exp().sum()), lambda: nn.Sequential(jitspec.jit(network()))
    ),
    "cosine": stepping(lambda model, x: descend(model, F.cosine_similarity(model(x), x[:, :2]).mean())),
    "gru": recurrent(nn.GRU),
    "lstm": recurrent(nn.LSTM),
    "scanned_gru": recurrent(jitspec.nn.GRU),
    **{
        body.__name__: stepping(body)
        for body in (
            accumulates,
            two_losses,
            given_gradient,
            second_derivative,
            gradient_of_argument,
            returns_its_leaf,
            freezes_for_a_while,
            writes_into_a_view,
            scanned,
            spent_and_live,
            inner_step,
        )
    },
}
NATIVE = "step custom_function lstm accumulates given_gradient second_derivative returns_its_leaf".split()


@pytest.mark.parametrize("name", SERVED)
def test_served(name):
    step = compare(SERVED[name], "native" if name in NATIVE else "replay")
    stats = jitspec.stats(step)
    assert stats.hits >= CALLS - 3 and not stats.fallbacks, jitspec.explain(step)
    assert torch.backends.mkldnn.enabled
    if name in NATIVE:
        assert "nothing left to torch" in str(jitspec.explain(step))


@pytest.mark.parametrize("weigh", [lambda t, w: t * w, lambda t, w: t / w * 0.5, lambda t, w: t.abs() ** w])
def test_a_varying_float_reaches_the_derivative(weigh):
    def body(model, x, weight):
        descend(model, weigh(model(x), weight).sum() * 0.1)

    compare(stepping(body, inputs=lambda n: (randn(5, 4), 1.5 - n % 8 / 8)), "replay", calls=16)


def test_a_spent_result_raises_like_eager():
    def program(jit):
        model = network()
        step = jit(lambda x: (descend(model, (y := model(x)).square().mean()), y))

        def call(n):
            loss, y = step(randn(5, 4))
            again = [
                loss.backward,
                lambda: grad(y.sum(), model[0].bias, allow_unused=True),
                lambda: grad(loss, y),
            ]
            return loss, y, list(map(raises, again))

        return call

    assert jitspec.stats(compare(program)).hits >= 3


def gradient_or_error(output, wanted):
    try:
        return grad(output.sum(), wanted, allow_unused=True, retain_graph=True)
    except RuntimeError:
        return -1


def test_a_sum_of_spent_results_can_still_be_differentiated():
    def program(jit):
        model = network()

        @jit
        def step(x):
            errors = model(x).square()
            mean, other = errors.mean(), model(x).exp().sum()
            difference = mean.sub(other, alpha=3)
            return descend(model, 1 + difference + mean / 2 - (-other)), difference, mean, other, errors

        def call(n):
            results = step(randn(5 + n, 4))
            return [gradient_or_error(a, b) for a in results for b in (*results, model[0].bias)]

        return call

    assert jitspec.stats(compare(program, "replay", calls=4)).hits == 2


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


PARTLY_SPENT = {
    "view": lambda y, bias: [y],
    "view_and_base": lambda y, bias: [y[0], y],
    "two_views": lambda y, bias: [y[0], y[1]],
    "sum_of_rows": lambda y, bias: [y.sum(0), y],
    "unread_saved_tensor": lambda y, bias: [StraightThrough.apply(bias + 1)],
    "read_saved_tensor": lambda y, bias: [Cube.apply(bias + 1, 2.0)],
}


@pytest.mark.parametrize("name", PARTLY_SPENT)
def test_what_still_works_on_a_result_after_its_backward_pass(name):
    def program(jit):
        model = nn.Linear(4, 2)

        @jit
        def step(x):
            results = PARTLY_SPENT[name](model(x), model.bias)
            results[0].sum().backward()
            return results

        def call(n):
            results = step(randn(2, 3, 4))
            between = gradient_or_error(results[0], results[-1])
            return between, results[0].mul_(2), gradient_or_error(results[0], model.bias)

        return call

    step = compare(program, "replay", calls=4)
    assert jitspec.stats(step).hits or name not in ("view", "read_saved_tensor")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("leaf", [torch.detach, lambda x: x], ids=["own_leaf", "argument"])
def test_live_history_is_differentiated_outside(frozen, leaf):
    def program(jit):
        model = network().requires_grad_(not frozen)

        @jit
        def force(x, pairs):
            x = leaf(x).requires_grad_()
            return grad(model(x[pairs]).square().sum(), x, create_graph=True)[0]

        def call(n):
            result = force(x := randn(5, 4), torch.randint(5, (7,)))
            result.square().sum().backward()
            return result, x, x.grad, model

        return call

    force = compare(program)
    assert jitspec.stats(force).hits >= 3
    assert (frozen and leaf is torch.detach) or assert_native(force).backward


def test_a_gradient_that_the_caller_keeps_is_not_overwritten():
    def program(jit):
        model, kept = network(), []
        step = jit(lambda x: descend(model, model(x).square().sum()))
        ways = [lambda g: g, lambda g: g[0], lambda g: g.detach(), lambda g: g.data, lambda g: None]
        return lambda n: (step(randn(5, 4)), kept.append(ways[n % 5](model[0].weight.grad)), kept)

    compare(program, calls=12)


ATTACH = {
    "hook": lambda p, seen: p.register_hook(lambda g: seen.append(1) or 2 * g),
    "post_accumulate": lambda p, seen: p.register_post_accumulate_grad_hook(lambda _: seen.append(1)),
    "node_hook": lambda p, seen: (
        node := p.view(-1).grad_fn.next_functions[0][0],
        node.register_hook(lambda *_: seen.append(1)),
    ),
    "node_prehook": lambda p, seen: (
        node := p.view(-1).grad_fn.next_functions[0][0],
        node.register_prehook(lambda _: seen.append(1)),
    ),
    "grad_dtype": lambda p, seen: (setattr(p, "grad", None), setattr(p, "grad_dtype", torch.float64)),
}


@pytest.mark.parametrize("name", ATTACH)
def test_what_is_attached_to_a_leaf_later_is_noticed(name):
    def program(jit):
        model, seen, kept = network(), [], []
        step = jit(lambda x: (model.zero_grad(), accumulates(model, x)))

        def call(n):
            if n == 5:
                kept.append(ATTACH[name](model[0].weight, seen))
            return step(randn(5, 4)), model, len(seen)

        return call

    assert jitspec.stats(compare(program, calls=8)).fallbacks == 3


def test_a_removed_hook_and_an_old_graph_are_no_obstacle():
    def make():
        model = network()
        model[0].weight.register_hook(print).remove()
        model.old_graph = model(randn(4))
        return model

    assert jitspec.stats(compare(stepping(accumulates, make))).hits >= 3


def test_history_from_outside_is_followed():
    def program(jit):
        stem, model = nn.Linear(4, 4), network()
        step = jit(lambda x: accumulates(model, x))
        return lambda n: (step(stem(randn(5, 4)) if n > 4 else randn(5, 4, requires_grad=True)), stem, model)

    compare(program, calls=8)


def hooked(model, x):
    y = model(x)
    y.register_hook(lambda g: -g)
    y.sum().backward()


def partly_freed(model, x):
    hidden = model[0](x)
    hidden.sum().backward()
    return hidden.sum() + model[2].bias.sum()


def retains(model, x):
    y = model(x)
    y.square().sum().backward(inputs=[y])
    return y.grad


def under_anomaly_mode(model, x):
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        accumulates(model, x)


REFUSED = [
    hooked,
    partly_freed,
    retains,
    under_anomaly_mode,
    lambda model, x: checkpoint(model, x, use_reentrant=False).sum().backward(),
    lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward(),
    lambda model, x: (loss := model(x).sum(), loss.backward(), raises(loss.backward))[2],
]


@pytest.mark.parametrize("body", REFUSED)
def test_right_by_any_path(body):
    compare(stepping(body), "replay", calls=4)


@pytest.fixture(scope="module")
def compiled_step():
    model = network()
    step = jitspec.jit(lambda x: descend(model, model(x).square().sum()), backend="native")
    for _ in range(5):
        step(randn(5, 4))
    return model, step


def test_an_old_gradient_makes_room_for_the_new_one(compiled_step):
    model, step = compiled_step
    addresses = [(step(randn(5, 4)), model[0].weight.grad.data_ptr())[1] for _ in range(8)]
    assert len(set(addresses[-4:])) == 1 and model[0].weight.grad._version == 0


@pytest.mark.parametrize("hold", ["attribute", "weak_reference", "array", "borrowed", "storage"])
def test_an_old_gradient_that_shows_is_not_reused(hold, compiled_step):
    model, step = compiled_step
    bias = model[0].bias
    before = bias.grad.clone()
    if hold == "attribute":
        bias.grad.note = 1
    held = {
        "attribute": lambda: None,
        "weak_reference": lambda: weakref.ref(bias.grad),
        "array": lambda: bias.grad.numpy(),
        "borrowed": lambda: before.numpy().copy(),
        "storage": lambda: bias.grad.untyped_storage(),
    }[hold]()
    if hold == "borrowed":
        bias.grad = torch.from_numpy(held)
    step(randn(5, 4))
    assert not vars(bias.grad)
    if hold == "weak_reference":
        assert held() is None
    elif held is not None:
        assert torch.equal(torch.empty(0).set_(held) if hold == "storage" else torch.from_numpy(held), before)


def test_old_gradients_outlive_an_error_before_they_are_dropped():
    def program(jit):
        model, table = network(), randn(3)

        @jit
        def step(x, index):
            gradients = grad(model(x).square().sum(), list(model.parameters()))
            picked = table[index]
            for p, gradient in zip(model.parameters(), gradients, strict=True):
                if p.grad is not None:
                    p.grad = None
                p.grad = gradient
            return picked

        def call(n):
            with contextlib.suppress(IndexError):
                step(randn(5, 4), torch.tensor([n // 2]))
            return model

        return call

    compare(program, calls=8)


def test_old_gradients_that_the_call_puts_aside_are_not_reused():
    def program(jit):
        model = nn.Linear(4, 2, bias=False)

        @jit
        def step(x):
            old, model.weight.grad = model.weight.grad, None
            model(x).square().sum().backward()
            if model.weight.grad.abs().max() > 1e3:
                model.weight.grad = old

        return lambda n: (step(randn(5, 4) * (1e3 if n == 5 else 1)), model)

    compare(program)


def test_an_old_gradient_that_outlives_an_error_keeps_its_version():
    def program(jit):
        model = nn.Linear(4, 2, bias=False)

        @jit
        def step(x, labels):
            loss = F.cross_entropy(model(x), labels)
            model.zero_grad()
            loss.backward()
            model.weight.grad.mul_(0.5)

        def call(n):
            with contextlib.suppress(IndexError):
                step(randn(2, 4), torch.tensor([0, n // 3]))
            return model, model.weight.grad._version

        return call

    compare(program, calls=7)


def test_a_recording_and_a_replay_free_old_gradients_before_the_update():
    model, versions = network(), []
    weight = model[0].weight
    accumulates(model, randn(5, 4))
    step = jitspec.jit(lambda x: descend(model, model(x).sum()), backend="replay", warmup=0)
    for _ in range(3):
        weakref.finalize(weight.grad, lambda: versions.append(weight._version))
        before = weight._version
        step(randn(5, 4))
        assert versions.pop() == before
    assert jitspec.stats(step).hits == 2


def test_a_saved_input_that_is_written_through_another_raises():
    def program(jit):
        model = network()

        @jit
        def step(x, counter):
            loss = model(x).sum()
            counter += 1
            loss.backward()

        def call(n):
            both = randn(6, 4)
            return raises(lambda: step(both[:5], both[5] if n == 6 else randn(4)))

        return call

    assert jitspec.stats(compare(program, calls=8)).hits >= 4


def spread(model, x):
    return descend(model, model(x).std(0).sum())


def attends(model, x):
    y = model(x)
    scores = torch.softmax(y @ y.transpose(-1, -2), -1)
    return descend(model, F.layer_norm((scores @ y).reshape(-1, 2), (2,))[1:].mean())


@pytest.mark.parametrize(
    "body", [accumulates, second_derivative, gradient_of_argument, given_gradient, attends, spread]
)
def test_sizes_share_an_entry(body):
    lengths = [5, 7, 3, 12, 2, 33, 9, 17, 4]
    backend = "native" if body in (accumulates, spread) else "replay"
    step = compare(stepping(body, inputs=lambda n: (randn(lengths[n], 4),)), backend, len(lengths))
    assert jitspec.stats(step).hits >= len(lengths) - 3, jitspec.explain(step)


@pytest.mark.parametrize("body", [accumulates, given_gradient, spread])
def test_save_refuses_a_step(body, tmp_path):
    model = network()
    accumulates(model, randn(5, 4))
    step = jitspec.jit(lambda x: body(model, x))
    step(randn(5, 4))
    with pytest.raises(jitspec.ProgramError, match=r"writes .*\.grad, and a saved program has no gradients"):
        jitspec.save(step, tmp_path / "step")
