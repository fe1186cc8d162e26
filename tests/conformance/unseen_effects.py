"""State, settings, errors and effects that neither the bytecode nor the dispatcher shows plainly."""

import collections
import tempfile
import warnings
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from stateful_world import plain_scan
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitspec

from .kit import any_path, eager, feed, must_hit, outcome, snap


@must_hit
def dropout_rate_grows_with_depth(jit):
    class Block(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(rate)

        @jit
        def forward(self, x):
            return x + self.dropout(self.linear(x))

    model = nn.Sequential(nn.Linear(4, 4), *map(Block, torch.linspace(0, 0.5, 6).tolist()))
    return [snap(model(randn(batch, 4))) for batch in (4, 4, 4, 3, 3)]


@must_hit
def windows_of_two_lengths(jit):
    class Smoother:
        def __init__(self, length):
            self.window = collections.deque(maxlen=length)

        @jit
        def __call__(self, x):
            self.window.append(x)
            return torch.stack(list(self.window)).mean(0)

    return feed(Smoother(2), 3) + feed(Smoother(5), 3)


@any_path
def tensor_made_from_a_deque(jit):
    recent = collections.deque([torch.zeros(()) for _ in range(3)], maxlen=3)

    @jit
    def running_mean(x):
        recent.append(x.mean())
        return torch.tensor(recent).mean()

    return feed(running_mean, 3)


@any_path
def array_read_after_its_tensor_was_written(jit):
    array = np.zeros(3, np.float32)
    shared = torch.from_numpy(array)

    @jit
    def f(x):
        shared.copy_(x * 2)
        return torch.tensor(array) + 1

    return feed(f, 3)


@any_path
def phase_held_as_a_bound_method(jit):
    class Machine:
        def warm_up(self): ...

        def run(self): ...

    machine = Machine()
    machine.phase = machine.warm_up
    f = jit(lambda x: x + 1 if machine.phase == machine.run else x - 1)
    seen = feed(f, 3)
    machine.phase = machine.run
    return seen + feed(f, 3)


@any_path
def custom_operator_draws_before_a_branch(jit):
    @torch.library.custom_op("shown::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return x + torch.randn_like(x)

    @jit
    def f(x):
        y = noise(x)
        return y if x.sum() > 0 else -y

    return feed(f, 3)


@any_path
def custom_operator_reads_a_flag_set_by_the_call(jit):
    config = SimpleNamespace(gain=1)

    @torch.library.custom_op("shown::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * config.gain

    @jit
    def f(x):
        config.gain = 2
        y = scale(x)
        config.gain = 1
        return y

    return feed(f, 3)


@any_path
def scan_carry_with_reordered_keys(jit):
    def step(carry, x):
        return {"new": carry["old"] + x, "old": carry["new"]}, torch.cat(list(carry.values()))

    return [
        (plain_scan if jit is eager else jitspec.scan)(
            step, {"old": torch.ones(2), "new": torch.zeros(2)}, randn(4, 2)
        )[1]
    ]


@any_path
def precision_buffer_overwritten(jit):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.tensor([1.003, 100.2]))

        def forward(self, x):
            self.level.copy_(x)
            return x

    model = fast = Gate()
    if jit is not eager:
        fast = jitspec.jit(model, precision=jitspec.Precision(torch.bfloat16))
    fast(torch.tensor([1.0, 100.0]))
    return [model.level]


@any_path
def saved_program_keeps_the_grad_branch(jit):
    layer = nn.Linear(2, 2)
    f = jit(lambda x: layer(x) if torch.is_grad_enabled() else layer(x).softmax(-1))
    f(randn(2))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        if jit is not eager:
            jitspec.save(f, folder)
            f = jitspec.load(folder)
        return feed(f, 2)


@any_path
def overlap_error_caught_inside(jit):
    @jit
    def shift(a, b):
        try:
            a.copy_(b)
        except RuntimeError:
            a.copy_(b.clone())
        return a + 0

    seen, x = feed(shift, 4, 4), randn(5)
    return seen + [outcome(shift, x[1:], x[:-1])]


@any_path
def quantile_out_of_range(jit):
    f = jit(lambda x, q: torch.quantile(x, q))
    return [outcome(f, randn(8), torch.tensor([q])) for q in (0.5, 0.5, 0.5, -0.1)]


@any_path
def scope_object_with_a_finalizer(jit):
    closed = []

    class Scope:
        def __del__(self):
            closed.append(1)

    @jit
    def f(x):
        _scope = Scope()
        return x + 1

    feed(f, 1)
    return [len(closed)]


@any_path
def cpp_warning_as_an_error(jit):
    f = jit(lambda x: x[:1].std())
    seen = feed(f, 2)
    with warnings.catch_warnings(action="error"):
        return seen + [outcome(f, randn(2))]


@any_path
def precision_buffer_and_its_view(jit):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kv", torch.zeros(2, 3))
            self.register_buffer("k", self.kv[0])

        def forward(self, x):
            self.k.add_(x)
            return self.kv.sum(0)

    model = Cache()
    if jit is not eager:
        model = jitspec.jit(model, precision=jitspec.Precision(torch.float64, torch.float32))
    return feed(model, 3)


@any_path
def mode_compared_by_identity(jit):
    config = SimpleNamespace(mode="train")

    @jit
    def f(x):
        train = "train"
        return x + (config.mode is train)

    seen = feed(f, 1)
    config.mode = "TRAIN".lower()
    return seen + feed(f, 1)


@must_hit
def deterministic_mode_fills_empty_tensors(jit):
    f = jit(lambda x: (torch.empty_like(x).isnan().all(), torch.empty_like(x)))
    torch.use_deterministic_algorithms(True)
    try:
        return feed(f, 40)
    finally:
        torch.use_deterministic_algorithms(False)


@must_hit
def attention_backend_chosen_inside(jit):
    @jit
    def f(x):
        with sdpa_kernel([SDPBackend.MATH], set_priority=True):
            return F.scaled_dot_product_attention(x, x, x)

    return feed(f, (1, 2, 3, 4))
