"""In-place writes under a precision policy: those that round to the old value, and those through aliases."""

import contextlib

import pytest
import torch
from checks import assert_native, counted
from test_scan import native_loops  # noqa: F401
from torch import nn, tensor
from torch.testing import assert_close

import jitspec
from jitspec import Precision

BF16 = torch.bfloat16
PATHS = ["replay", "native", "disabled", "refused half way"]
CALLS = 4


class Holder(nn.Module):
    def __init__(self, body, **buffers):
        super().__init__()
        self.body = body
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *args):
        return self.body(self, *args)


def on_path(path, body, dtype=BF16, **buffers):
    """A model, and a function that calls it under the policy."""

    def refused(*args):
        tensor(0).data_ptr()
        return body(*args)

    model = Holder(refused if path == "refused half way" else body, **buffers)
    backend = "replay" if path == "replay" else "native"
    fast = jitspec.jit(model, precision=Precision(dtype), backend=backend, warmup=0)

    def call(*args):
        with jitspec.disable() if path == "disabled" else contextlib.nullcontext():
            return fast(*args)

    return model, fast, call


def assert_path(fast, path):
    if path in ("replay", "native"):
        assert jitspec.stats(fast).hits and not jitspec.stats(fast).fallbacks, str(jitspec.explain(fast))
    if path == "native":
        assert_native(fast, whole=False)


def assign(level, index, value):
    level[index] = value


def add_nothing(level, x):
    level[1:] += x[1:] * 0
    level[0].round_()


# Each sets 1.003 to 1, which is the same in bfloat16, and leaves the other elements alone.
OVERWRITES = {
    "copy_": lambda level, x: level[:1].copy_(x[:1]),
    "fill_": lambda level, x: level[0].fill_(1),
    "item": lambda level, x: assign(level, 0, 1.0),
    "mask": lambda level, x: assign(level, x > 0.5, 1.0),
    "indices": lambda level, x: assign(level, x.argmax()[None], x[:1]),
    "masked_fill_": lambda level, x: level.masked_fill_(x > 0.5, 1),
    "index_copy_": lambda level, x: level.index_copy_(0, x.argmax()[None], x[:1]),
    "clamp_": lambda level, x: level.clamp_(max=1),
    "through data": lambda level, x: level.data[:1].copy_(x[:1]),
    "out": lambda level, x: torch.abs(x[:1], out=level[:1]),
    "random": lambda level, x: level[:1].bernoulli_(1.0),
    "beside an addition of zero": add_nothing,
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", OVERWRITES)
def test_a_write_that_rounds_to_the_old_value_lands(name, path):
    def body(self, argument, x):
        OVERWRITES[name](self.level, x)
        OVERWRITES[name](argument, x)

    start = tensor([1.003, 0.1, 0.3])
    model, fast, call = on_path(path, body, level=start.clone())
    for _ in range(CALLS):
        argument = start.clone()
        model.level.copy_(start)
        call(argument, tensor([1.0, 0, 0]))
        assert model.level.tolist() == argument.tolist() == [1, *start[1:].tolist()]
    assert_path(fast, path)


def add_at(level, at, one):
    level[at] += one * 0
    level[at].round_()


def through_an_earlier_view(level, at, one):
    at = at.clone()
    element = level[at]
    at += 1
    element.copy_(one)


AT_A_TENSOR = {
    "a number": lambda level, at, one: assign(level, at, 1.0),
    "a tensor": assign,
    "a slice": lambda level, at, one: assign(level, slice(at, at + 1), one),
    "a view of a view": lambda level, at, one: level[at][None].fill_(1),
    "an item": lambda level, at, one: assign(level, at.item(), one),
    "an addition": add_at,
    "an earlier view": through_an_earlier_view,
    "random": lambda level, at, one: level[at].bernoulli_(1.0),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", AT_A_TENSOR)
def test_a_place_that_comes_from_a_tensor(name, path, mode):
    model, fast, call = on_path(
        path, lambda self, *args: AT_A_TENSOR[name](self.level, *args), level=torch.full((6,), 1.003)
    )
    for position in (0, 1, 4, 3):
        with mode():
            call(tensor(position), tensor(1.0))
    assert torch.equal(model.level, tensor([1, 1, 1.003, 1, 1, 1.003]))
    assert_path(fast, path)


BY_A_FLOAT = {
    "fill_": lambda level, number: level[0].fill_(number),
    "item": lambda level, number: assign(level, 0, number),
    "clamp_": lambda level, number: level.clamp_(max=number),
    "mul_": lambda level, number: level[:1].mul_(number).round_(),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", BY_A_FLOAT)
def test_a_float_that_varies(name, path):
    model, fast, call = on_path(
        path, lambda self, number: BY_A_FLOAT[name](self.level, number), level=torch.zeros(2)
    )
    for step in range(10):
        model.level.copy_(tensor([1.003, 0.1]))
        call(1 + step * 1e-5)
        assert torch.equal(model.level, tensor([1, 0.1]))
    assert_path(fast, path)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_write_after_many_eager_calls_that_wrote_nothing(through_data):
    def body(self, reset):
        if reset:
            (self.level.data if through_data else self.level)[0] = 1

    model, _, call = on_path("disabled", body, level=tensor([1.003, 0.1]))
    for reset in [False] * 20 + [True]:
        call(reset)
    assert torch.equal(model.level, tensor([1, 0.1]))


@pytest.mark.parametrize("path", PATHS)
def test_a_gradient_flows_through_a_write_at_a_tensor(path):
    def body(self, h, at, row):
        h[at] = row * 2
        return (h * h).sum()

    _, _, call = on_path(path, body)
    for position in range(CALLS):
        row = tensor(1.0, requires_grad=True)
        h = torch.full((CALLS,), 0.1)
        assert torch.autograd.grad(call(h, tensor(position), row), row) == (8,)
        assert torch.equal(h, torch.full((CALLS,), 0.1).index_fill(0, tensor(position), 2))


@pytest.mark.parametrize("path", PATHS)
def test_a_gradient_flows_through_a_write_that_changes_nothing(path):
    _, _, call = on_path(path, lambda self, h, branch: h.add_(branch))
    for _ in range(CALLS):
        start, branch = torch.ones(2, requires_grad=True), torch.full((2,), 1e-5, requires_grad=True)
        h = start * 1
        call(h, branch)
        assert_close(torch.autograd.grad(h.sum(), [start, branch]), (torch.ones(2),) * 2)


def write_and_read(self, x):
    self.k.add_(x)
    self.kv.mul_(2)
    return self.kv.sum(0) + self.k + self.wide


@pytest.mark.parametrize("dtype", [BF16, torch.float64])
@pytest.mark.parametrize("path", PATHS)
def test_buffers_that_are_views_of_each_other(path, dtype):
    def views():
        kv = torch.zeros(2, 3)
        return {"k": kv[1], "kv": kv, "wide": kv[1, :1].expand(3)}

    (model, fast, call), reference = (
        on_path(path, write_and_read, dtype, **views()),
        Holder(write_and_read, **views()),
    )
    for _ in range(CALLS):
        assert torch.equal(call(torch.ones(3)).float(), reference(torch.ones(3)))
        assert torch.equal(model.kv, reference.kv)
    assert_path(fast, path)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_arguments_that_overlap_a_buffer_only_at_times(path, grad):
    def body(self, first, second, gain):
        first.add_(1)
        return (self.memory[:2] + second) * gain

    (model, _, call), reference = (
        on_path(path, body, memory=torch.zeros(4)),
        Holder(body, memory=torch.zeros(4)),
    )
    gain = torch.ones(2, requires_grad=grad)
    for first, second in [(None, None)] * CALLS + [(0, None), (1, 0), (1, 2), (None, None), (1, 0)] * 2:
        results = [
            f(*(torch.zeros(2) if at is None else m.memory[at : at + 2] for at in (first, second)), gain)
            for f, m in ((call, model), (reference, reference))
        ]
        assert torch.equal(results[0].float(), results[1]) and torch.equal(model.memory, reference.memory)


@pytest.mark.parametrize("path", PATHS)
def test_a_parameter_that_is_written_through_a_buffer(path):
    def body(self, x):
        self.first.add_(1)
        return (self.weight * x).sum()

    weight = nn.Parameter(tensor([0.0, 0.1]))
    model, _, call = on_path(path, body, first=weight.detach()[:1])
    model.weight = weight
    for calls in range(1, CALLS + 1):
        loss = call(tensor([1.0, 0]))
        assert loss == calls and torch.equal(weight, tensor([calls, 0.1]))
        assert torch.autograd.grad(loss, weight)[0].tolist() == [1, 0]


def test_overlapping_arguments_each_get_their_own_gradient():
    fast = jitspec.jit(lambda a, b: (a * b).sum(), precision=Precision(BF16), warmup=0)
    for expect in ("miss", "hit", "hit"):
        x = torch.arange(4.0, requires_grad=True)
        a, b = x[:-1], x[1:]
        assert_close(torch.autograd.grad(counted(fast, a, b, expect=expect), [a, b]), (b, a))


@torch.no_grad()
def test_a_program_that_writes_through_a_view_can_be_saved(tmp_path):
    kv = torch.zeros(2, 3)
    _, fast, _ = on_path("native", write_and_read, k=kv[1], kv=kv, wide=torch.ones(3))
    fast(torch.ones(3))
    jitspec.save(fast, tmp_path / "program")
    assert torch.equal(jitspec.load(tmp_path / "program")(torch.ones(3)), fast(torch.ones(3)))


@torch.no_grad()
def test_a_program_that_writes_at_a_tensor_can_be_saved(tmp_path):
    _, fast, _ = on_path(
        "native", lambda self, *args: assign(self.level, *args), level=torch.full((3,), 1.003)
    )
    fast(tensor(0), tensor(1.0))
    jitspec.save(fast, tmp_path / "program")
    program = jitspec.load(tmp_path / "program")
    program(tensor(2), tensor(1.0))
    assert torch.equal(program.level, tensor([1, 1.003, 1]))


@torch.no_grad()
def test_a_saved_program_checks_how_its_arguments_overlap(tmp_path):
    def apart():
        return torch.zeros(2), torch.zeros(2)

    def shifted(by):
        memory = torch.zeros(4 + by)
        return memory[:2], memory[by : by + 2]

    fast = jitspec.jit(lambda a, b: a.add_(1) + b, precision=Precision(BF16), warmup=0)
    fast(*apart())
    fast(*shifted(1))
    jitspec.save(fast, tmp_path / "program")
    program = jitspec.load(tmp_path / "program")
    for _ in range(CALLS):
        assert program(*apart()).tolist() == [1, 1]
    assert jitspec.stats(program).hits
    for _ in range(CALLS):
        assert program(*shifted(1)).tolist() == [2, 1]
    a, b = shifted(0)
    with pytest.raises(jitspec.ProgramError):
        program(a, b)
    assert not a.any()


def test_an_autograd_function_that_writes():
    class Reset(torch.autograd.Function):
        @staticmethod
        def forward(ctx, level, x):
            level[0] = 1
            return x * 2

    model, _, call = on_path("native", lambda self, x: Reset.apply(self.level, x), level=torch.zeros(2))
    for _ in range(CALLS):
        model.level.copy_(tensor([1.003, 0.1]))
        call(torch.ones(2, requires_grad=True))
        assert torch.equal(model.level, tensor([1, 0.1]))


@pytest.mark.parametrize("path", PATHS)
def test_one_operator_that_writes_a_cast_and_another_tensor(path):
    def body(self):
        self.level[0] = 0
        torch._foreach_add_([self.level[:1], self.count], 1)

    model, _, call = on_path(path, body, level=tensor([1.003, 0.1]), count=tensor([0]))
    for calls in range(1, CALLS + 1):
        call()
        assert model.count == calls and torch.equal(model.level, tensor([1, 0.1]))


def test_an_eager_call_counts_the_versions_of_foreach_writes():
    _, _, call = on_path("disabled", lambda self, count: torch._foreach_add_([count], 1), level=torch.ones(2))
    count = tensor([0])
    call(count)
    assert count._version == 1


@pytest.mark.parametrize("grad", [False, True])
def test_a_scan_in_an_eager_call_is_a_native_loop(native_loops, grad):  # noqa: F811
    def body(self, xs):
        xs.data_ptr()  # which cannot be traced
        h, _ = jitspec.scan(lambda h, x: (h * self.gain + x, None), xs[0] * 0, xs)
        self.level[0] = 1
        return h

    model, fast, call = on_path("native", body, level=torch.zeros(2), gain=tensor(2.0, requires_grad=grad))
    for _ in range(CALLS + 1):
        model.level.copy_(tensor([1.003, 0.1]))
        h = call(torch.ones(4))
        assert h == 15 and torch.equal(model.level, tensor([1, 0.1]))
        assert not grad or torch.autograd.grad(h, model.gain) == (17,)
    assert native_loops and not jitspec.stats(fast).hits


@pytest.mark.filterwarnings("ignore:jitspec")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_write_in_the_only_step_of_a_scan_lands(path, nested):
    def body(self, xs):
        def step(carry, x):
            self.level[0] = 1
            return carry, None

        def outer(carry, x):
            return jitspec.scan(step, carry, xs)

        jitspec.scan(outer if nested else step, None, xs)

    model, _, call = on_path(path, body, level=torch.zeros(2))
    for _ in range(2 * CALLS):
        model.level.copy_(tensor([1.003, 0.1]))
        call(torch.ones(1))
        assert torch.equal(model.level, tensor([1, 0.1]))


@pytest.mark.parametrize("dtype", [BF16, torch.float64])
def test_assigning_to_data(dtype):
    def body(self, x):
        self.total.data = self.total + x

    model, _, call = on_path("native", body, dtype, total=torch.zeros(2))
    for count in range(1, CALLS + 1):
        call(torch.ones(2))
        assert model.total.tolist() == [count, count]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("path", PATHS)
def test_batch_statistics_under_a_wider_type(path, mode):
    def body(self, x):
        return nn.functional.batch_norm(x, self.mean, self.var, training=True, momentum=0.5)

    model, _, call = on_path(path, body, torch.float64, mean=torch.zeros(1), var=torch.ones(1))
    for count in range(1, CALLS + 1):
        with mode():
            call(tensor([[0.0], [2.0]]))
        assert model.mean.item() == 1 - 0.5**count
