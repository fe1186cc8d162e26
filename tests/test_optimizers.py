"""The optimizers and schedulers of torch.optim, clipping and averaging, against eager."""

import collections
import copy
import gc
import itertools
import math
import warnings
import weakref

import pytest
import torch
from checks import assert_native, assert_same, check_native, counted, entries
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.optim import swa_utils

import jitspec
from jitspec.cache import budget

CLOSE = {"rtol": 1e-4, "atol": 1e-6}
EXACT = {"rtol": 0, "atol": 0}


def weights(dtype=torch.float32):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((5, 4), (2, 5))]


def fill_gradients(params):
    for param in params:
        param.grad = torch.randn_like(param)


def snapshot(params, optimizer, *scheduled):
    """All that a step may change, with the version counters."""
    state = [(name, item) for param in params for name, item in optimizer.state.get(param, {}).items()]
    tensors = [*params, *(p.grad for p in params if p.grad is not None), *(item for _, item in state)]
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    numbers = [(name, repr(item)) for each in scheduled for name, item in plain_state(each)]
    exact = [name for name, _ in state], [t._version for t in tensors], repr(groups), numbers
    return [t.detach().clone() for t in tensors], exact


def plain_state(scheduler):
    yield from ((k, v) for k, v in vars(scheduler).items() if isinstance(v, (int, float)) or k == "_last_lr")
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from plain_state(inner)


def compare(make, steps, tolerance=EXACT, between=lambda n, params, optimizer: None, **options):
    """`make` gets the weights, and returns the step, its optimizer and any schedulers."""
    runs = []
    for wrap in (lambda step: step, lambda step: jitspec.jit(step, **options)):
        params = weights()
        step, *parts = make(params)
        step, seen = wrap(step), []
        for n in range(steps):
            fill_gradients(params)
            between(n, params, parts[0])
            step()
            seen.append(snapshot(params, *parts))
        runs.append(seen)
    for (want, want_exact), (got, got_exact) in zip(*runs, strict=True):
        assert got_exact == want_exact
        assert_same(got, want, **tolerance)
    return step


def stepping(kind, **options):
    def make(params):
        optimizer = kind(params, **copy.deepcopy(options))
        return optimizer.step, optimizer

    return make


def assert_misses(fast, most):
    stats = jitspec.stats(fast)
    assert stats.misses <= most and not stats.fallbacks, str(jitspec.explain(fast))


# Options that take each optimizer through its branches within a few steps, and the recordings that they take.
OPTIMIZERS = {
    "ASGD": ({"t0": 3, "weight_decay": 0.1}, 4),
    "Adadelta": ({"weight_decay": 0.1}, 2),
    "Adafactor": ({"weight_decay": 0.1, "lr": 0.5}, 4),
    "Adagrad": ({"lr_decay": 0.1, "weight_decay": 0.1}, 1),
    "Adam": ({"weight_decay": 0.1, "amsgrad": True}, 2),
    "AdamW": ({"maximize": True}, 2),
    "Adamax": ({}, 2),
    "Muon": ({"ns_steps": 1}, 2),
    "NAdam": ({"weight_decay": 0.1, "decoupled_weight_decay": True}, 2),
    "RAdam": ({}, 3),
    "RMSprop": ({"momentum": 0.5, "centered": True}, 2),
    "Rprop": ({}, 2),
    "SGD": ({"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, 2),
}
FORMS = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def test_no_optimizer_is_left_out():
    names = {name for name, kind in vars(optim).items() if isinstance(kind, type)}
    assert names - OPTIMIZERS.keys() <= {"Optimizer", "LBFGS", "SparseAdam"}


@pytest.mark.parametrize("form", ["default", "foreach"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_replayed_step_equals_eager(name, form):
    options, misses = OPTIMIZERS[name]
    if (name, form) != ("Muon", "foreach"):
        fast = compare(stepping(getattr(optim, name), **options, **FORMS[form]), 10, backend="replay")
        assert_misses(fast, misses)


@pytest.mark.parametrize(
    "name", ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "Rprop"]
)
def test_a_compiled_step_equals_eager(name, monkeypatch):
    monkeypatch.setattr(budget, "OPENING_BALANCE", 1_000_000)  # ASGD's fourth recording is at the usual limit
    options, misses = OPTIMIZERS[name]
    fast = compare(stepping(getattr(optim, name), **options), 10, CLOSE)
    assert_misses(fast, misses)
    assert_native(fast, whole=False)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *itertools.product(("SGD", "Adam", "AdamW"), FORMS),
        ("RMSprop", "default"),
        ("RMSprop", "foreach"),
        ("Adagrad", "fused"),
    ],
)
def test_a_step_with_clipping_and_a_schedule_is_native(name, form):
    def make(params):
        groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.02, "weight_decay": 0}]
        options = OPTIMIZERS[name][0] | FORMS[form]
        if form == "fused":
            options.pop("amsgrad", None)  # which is left to torch
        optimizer = getattr(optim, name)(groups, lr=0.01, **options)
        scheduler = schedulers.CosineAnnealingLR(optimizer, 50)

        def step():
            nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            scheduler.step()

        return step, optimizer, scheduler

    fast = compare(make, 8, CLOSE)
    assert_misses(fast, 4)
    assert_native(fast)


@pytest.mark.parametrize("form", ["default", "fused"])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_rate_in_a_tensor_may_change(name, form):
    make = stepping(getattr(optim, name), lr=torch.tensor(0.1), **FORMS[form])
    fast = compare(make, 6, CLOSE, lambda n, params, optimizer: optimizer.param_groups[0]["lr"].mul_(0.9))
    assert_misses(fast, 2)
    assert_native(fast)


def test_a_fused_step_replays_torchs_own_kernel():
    assert_misses(compare(stepping(optim.AdamW, fused=True), 5, backend="replay"), 2)


@pytest.mark.parametrize("change", [lambda p: p.bfloat16(), lambda p: p.t().contiguous().t()])
def test_a_fused_step_is_left_to_torch_for_halves_and_mixed_layouts(change):
    def make(params):
        for param in params:
            param.data = change(param.data)
        optimizer = optim.Adam(params, fused=True)
        return optimizer.step, optimizer

    def make_contiguous(n, params, optimizer):
        for param in params:
            param.grad.data = param.grad.data.contiguous()

    assert_misses(compare(make, 5, between=make_contiguous), 2)


def test_fused_amsgrad_keeps_the_nans_that_torch_keeps():
    def spoil(n, params, optimizer):
        if n == 3:
            for param in params:
                param.grad.fill_(math.nan)

    make = stepping(optim.Adam, amsgrad=True, fused=True)
    assert_misses(compare(make, 4, between=spoil, warmup=0), 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_short_tensor_of_halves_is_updated_as_in_torch(dtype):
    def update(x, y):
        return x.add(y, alpha=0.3), torch.rsub(x, y, alpha=0.7), x.sub_(y, alpha=0.9)

    check_native(update, *torch.randn(2, 15).to(dtype).unbind(), **EXACT)


def test_two_models_take_turns_in_one_step(monkeypatch):
    monkeypatch.setattr(budget, "FIRST_ENTRIES", 2)  # so that a call has to repeat to be recorded

    def step(param, optimizer):
        optimizer.zero_grad()
        param.grad = param.detach() * 2
        optimizer.step()

    fast, params, gradients = jitspec.jit(step, backend="replay"), weights(), []
    turns = [(param, optim.SGD([param], 0.1)) for param in params]
    for param, optimizer in turns * 10:
        fast(param, optimizer)
        gradients.append(param.grad)  # so that no later one has its address
    for param, optimizer in turns:
        counted(fast, param, optimizer, expect="hit")


def warm_up(n):
    return min(1.0, (n + 1) / 5) * 0.5 * (1 + math.cos(math.pi * n / 40))


def in_sequence(optimizer):
    parts = [schedulers.LinearLR(optimizer, total_iters=7), schedulers.ExponentialLR(optimizer, 0.9)]
    return schedulers.SequentialLR(optimizer, parts, [7])


def chained(optimizer):
    parts = [schedulers.ConstantLR(optimizer, total_iters=9), schedulers.ExponentialLR(optimizer, 0.9)]
    return schedulers.ChainedScheduler(parts, optimizer)


SCHEDULERS = {
    "chained": chained,
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 12),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 4, mode="triangular2"),
    "lambda": lambda o: schedulers.LambdaLR(o, warm_up),
    "milestones": lambda o: schedulers.MultiStepLR(o, [9, 14]),
    "multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda n: 0.9),
    "one_cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=45),
    "polynomial": lambda o: schedulers.PolynomialLR(o, 12, 2.0),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 6, 2),
    "sequential": in_sequence,
    "step": lambda o: schedulers.StepLR(o, 6),
    "swa": lambda o: swa_utils.SWALR(o, 0.01, 12),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_equals_eager_and_settles(name):
    def make(params):
        optimizer = optim.SGD(params, 0.1, momentum=0.9)
        scheduler = SCHEDULERS[name](optimizer)
        return lambda: (optimizer.step(), scheduler.step()), optimizer, scheduler

    fast = compare(make, 40, backend="replay")
    assert jitspec.stats(fast).hits >= 30, str(jitspec.explain(fast))


def test_a_plateau_lowers_the_rate():
    def make(params):
        optimizer = optim.SGD(params, 0.1)
        scheduler = schedulers.ReduceLROnPlateau(optimizer, factor=0.9, patience=3)

        def step():
            optimizer.step()
            scheduler.step(params[0].grad.mean())

        return step, optimizer, scheduler

    fast = compare(make, 40, backend="replay")
    assert jitspec.stats(fast).hits >= 28, str(jitspec.explain(fast))


def test_a_scheduler_that_steps_first_warns_on_a_hit():
    fast = jitspec.jit(lambda scheduler: scheduler.step())
    for kind in ("miss", "hit"):
        scheduler = schedulers.StepLR(optim.SGD(weights(), 0.1), 3)
        with pytest.warns(UserWarning, match="before `optimizer.step"):
            counted(fast, scheduler, expect=kind)
    optimizer = optim.SGD(weights(), 0.1)
    scheduler = schedulers.StepLR(optimizer, 3)
    jitspec.jit(optimizer.step)()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fast(scheduler)


def drop_a_gradient(n, params, optimizer):
    if n < 2 or n % 3 == 0:
        params[0].grad = None


def reload(n, params, optimizer):
    if n == 4:
        state = copy.deepcopy(optimizer.state_dict())
        state["state"] = dict(reversed(state["state"].items()))
        state["state"][0]["exp_avg"].zero_()
        optimizer.load_state_dict(state)


def add_a_group(n, params, optimizer):
    if n == 4:
        params.append(nn.Parameter(torch.ones(3)))
        optimizer.add_param_group({"params": params[-1], "lr": 0.5})


def add_a_hook(n, params, optimizer):
    if n == 4:
        optimizer.register_step_pre_hook(lambda *_: params[0].grad.mul_(2) is None or None)


CHANGES = {
    "gradient": drop_a_gradient,
    "group": add_a_group,
    "hook": add_a_hook,
    "option": lambda n, params, optimizer: optimizer.param_groups[0].update(maximize=n > 4),
    "reload": reload,
    "reset": lambda n, params, optimizer: n == 4 and optimizer.state.pop(params[1]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_is_noticed(name):
    assert_misses(compare(stepping(optim.Adam), 10, between=CHANGES[name], backend="replay"), 5)


@pytest.mark.parametrize("options", [{}, {"foreach": True}])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad(set_to_none, options):
    def make(params):
        optimizer, module = optim.SGD(params[:1], **options), nn.ParameterList(params[1:])
        return lambda: (optimizer.zero_grad(set_to_none), module.zero_grad(set_to_none)), optimizer

    assert_misses(compare(make, 4), 1)


def test_a_closure_is_part_of_the_step():
    def make(params):
        optimizer = optim.Adam(params)

        def closure():
            optimizer.zero_grad()
            loss = (params[1] @ params[0]).square().sum()
            loss.backward()
            return loss.detach()

        return lambda: optimizer.step(closure), optimizer

    assert_misses(compare(make, 5, backend="replay"), 2)


def test_lbfgs_and_sparse_adam_equal_eager():
    def lbfgs(params):
        optimizer = optim.LBFGS(params, 0.1, max_iter=2, history_size=2)
        return lambda: optimizer.step(lambda: params[0].sum()), optimizer

    def train(make, wrap, convert):
        params = weights()
        step = wrap(make(params)[0])
        for _ in range(4):
            for param in params:
                param.grad = convert(torch.randn_like(param))
            step()
        return params

    for make, convert in ((lbfgs, torch.clone), (stepping(optim.SparseAdam), torch.Tensor.to_sparse)):
        assert_same(train(make, jitspec.jit, convert), train(make, lambda step: step, convert), **CLOSE)


def test_optimizers_share_entries_and_are_not_kept_alive():
    fast = jitspec.jit(lambda optimizer: optimizer.step(), warmup=0)
    for kind in ("miss", "hit"):
        params = weights()
        optimizer = optim.SGD(params, 0.1, momentum=0.9)
        for _ in range(2):
            fill_gradients(params)
            counted(fast, optimizer, expect=kind)
        assert list(map(id, optimizer.state)) == list(map(id, params))
    references = [
        weakref.ref(obj) for obj in (optimizer, params[0], optimizer.state[params[0]]["momentum_buffer"])
    ]
    del optimizer, params
    gc.collect()
    assert entries(fast) and not any(reference() is not None for reference in references)


@pytest.mark.parametrize("backend", ["replay", "native"])
def test_a_dict_is_keyed_by_tensors(backend):
    a, b, c = torch.ones(2), torch.ones(2), torch.ones(2)
    table = {}
    fast = jitspec.jit(lambda key: key * table.get(key, 0), backend=backend, warmup=0)
    for content in ({}, {a: 2}, {b: 3}, {b: 3, a: 2}, {a: 2, b: 3}, {"name": 1, c: 4, a: 5}, {a: 6}, {a: 7}):
        table.clear()
        table.update(content)
        for key in (a, b, c, a):
            assert_same(fast(key), key * table.get(key, 0))
    assert jitspec.stats(fast).hits >= 8


def test_a_dict_of_tensors_is_gone_through_and_written():
    def move(table, old, new):
        table[new] = table.pop(old) + sum(key * item for key, item in table.items())

    fast = jitspec.jit(lambda: move(table, *keys[:2]))
    for kind in ("miss", "hit", "hit"):
        keys = list(torch.randn(3, 2))
        table = {keys[0]: torch.randn(2), keys[2]: torch.randn(2)}
        want = dict(table)
        move(want, *keys[:2])
        counted(fast, expect=kind)
        assert list(map(id, table)) == list(map(id, want))
        assert_same(list(table.values()), list(want.values()))


def test_a_default_is_added_on_a_hit():
    fast = jitspec.jit(lambda x: history["loss"].append(x + 1))
    for kind in ("miss", "hit"):
        history = collections.defaultdict(list)
        counted(fast, torch.ones(1), expect=kind)
        assert history == {"loss": [2]}
    history = collections.defaultdict(set)
    with pytest.raises(AttributeError):
        fast(torch.ones(1))


def test_a_function_that_is_hidden_from_dynamo_is_traced():
    fast = jitspec.jit(lambda x: inner(x))
    for factor in (2, 3):
        inner = torch.compiler.disable((lambda x: x * 2, lambda x: x * 3)[factor - 2])
        for kind in ("miss", "hit"):
            assert counted(fast, torch.ones(1), expect=kind) == factor


@pytest.mark.parametrize(
    "clip",
    [
        lambda params: nn.utils.clip_grad_norm_(params, 0.5, math.inf),
        lambda params: nn.utils.clip_grad_norm_(params, 0.5, 1, error_if_nonfinite=True, foreach=False),
        lambda params: nn.utils.clip_grad_value_(params, 0.5),
        torch.inference_mode()(lambda params: nn.utils.clip_grad_norm_(params, 0.5)),
    ],
)
def test_clipping_is_native(clip):
    def make(params):
        module = nn.ParameterList([*params, params[0]])
        return lambda: clip(module.parameters()), optim.SGD(params)

    fast = compare(make, 4, CLOSE)
    assert_misses(fast, 1)
    assert_native(fast)


AVERAGES = {
    "ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9), "use_buffers": True},
    "swa": {},
    "swa_foreach": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
}


@pytest.mark.parametrize("name", AVERAGES)
def test_an_averaged_model_is_updated_natively(name):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2, affine=False))
    ours, theirs = (swa_utils.AveragedModel(model, **AVERAGES[name]) for _ in range(2))
    fast = jitspec.jit(lambda: ours.update_parameters(model))
    for _ in range(6):
        with torch.no_grad():
            model[0].weight.normal_()
            model(torch.randn(4, 3))
        fast()
        theirs.update_parameters(model)
        assert_same(ours.state_dict(), theirs.state_dict())
        assert [p._version for p in ours.parameters()] == [p._version for p in theirs.parameters()]
    assert_misses(fast, 2)
    assert_native(fast)


def test_foreach_operators_are_native():
    def update(xs, ys):
        torch._foreach_lerp_(xs, ys, [0.1, 0.7])
        torch._foreach_maximum_(xs, torch._foreach_neg(ys))
        return torch._foreach_norm(torch._foreach_pow(2.0, xs))

    check_native(update, *([torch.randn(3), torch.randn(2, 4)] for _ in range(2)))


def test_foreach_multiplies_halves_in_place_as_torch_does():
    check_native(lambda x: torch._foreach_mul_([x], 0.9), torch.randn(64).bfloat16(), **EXACT)


def test_foreach_operators_take_sizes_and_floats_that_vary():
    def update(xs, first, second):
        torch._foreach_mul_(xs, [first, second])
        return torch._foreach_add(xs, xs, alpha=first)

    fast = jitspec.jit(update)
    for n in range(2, 12):
        xs = [torch.randn(n), torch.randn(2, n)]
        ys = copy.deepcopy(xs)
        factors = n / 2, n / (2 + n % 2)  # at times equal, but never one object
        assert_same((fast(xs, *factors), xs), (update(ys, *factors), ys))
    assert_misses(fast, 5)
    assert_native(fast)


def test_foreach_factors_in_a_tensor_are_read_on_each_hit():
    fast = jitspec.jit(lambda x, factors: torch._foreach_addcmul([x], [x], [x], factors))
    for kind in ("miss", "hit", "hit"):
        x, factors = torch.randn(3), torch.randn(1)
        assert_same(counted(fast, x, factors, expect=kind)[0], x + x * x * factors)


def test_a_foreach_error_leaves_what_eager_leaves():
    fast = jitspec.jit(lambda xs, ys: torch._foreach_add_(xs, ys))
    xs = [torch.zeros(2), torch.zeros(2)]
    with pytest.raises(RuntimeError, match="must match the size"):
        fast(xs, [torch.ones(2), torch.ones(3)])
    assert_same(xs, [torch.ones(2), torch.zeros(2)])


@pytest.mark.parametrize(
    ("read", "kind"), [(lambda d: d["other"], "hit"), (lambda d: d.get("lr"), "miss"), (len, "miss")]
)
def test_a_written_dict_must_stay_apart_only_from_those_that_would_show_the_write(read, kind):
    def step():
        groups[0]["lr"] = 2
        return read(groups[1])

    fast, groups = jitspec.jit(step), [{"other": 1}, {"other": 1}]
    counted(fast, expect="miss")
    groups = [{"other": 1}] * 2
    assert counted(fast, expect=kind) == read(groups[1])
