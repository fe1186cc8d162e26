"""Ways in which a size or a varying int could reach code that does not follow it."""

import collections
import operator
import types

import pytest
import torch
from checks import assert_same
from torch import randn

import jitspec

LENGTHS = [11, 14, 23, 17, 9]
NUMBERS, TABLE = list(range(50)), torch.arange(50.0)


class Span(collections.namedtuple("Span", "start stop")):
    __slots__ = ()

    def cut(self, x):
        return x[self.start : self.stop]


def compare(function, arguments, lengths=LENGTHS, backend="replay"):
    """Each call gives eager's result, and leaves its arguments and the RNG as eager does."""

    def observe(callee, n):
        torch.manual_seed(n)
        args = arguments(n)
        return callee(*args), [arg for arg in args if isinstance(arg, (torch.Tensor, list))], torch.rand(1)

    fast = jitspec.jit(function, backend=backend, warmup=0)
    for n in lengths:
        assert_same(observe(fast, n), observe(function, n))
    return jitspec.stats(fast)


def rows(n):
    return (randn(n, 6),)


UNFOLLOWED = {
    "slice_in_method": lambda x: NUMBERS.__getitem__(slice(len(x))),
    "callback": lambda x: sum(map(torch.numel, [x])),
    "itemgetter": lambda x: operator.itemgetter((slice(0, 20), slice(None)))(x) * 2,
    "aten_numel": lambda x: torch.ops.aten.numel(x),
    "aten_size": lambda x: torch.ops.aten.size(x),
    "aten_stride": lambda x: torch.ops.aten.stride(x.t().contiguous()),
    "mixed_generator": lambda x: sum(item for item in (len(x), 0.5, x)),
}


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_a_size_that_c_code_reads(name):
    compare(UNFOLLOWED[name], rows)


def twice(obj):
    return obj, obj


HELD = {
    "slice": (lambda key: TABLE[key] * 2, lambda n: (slice(torch.tensor(1), n),)),
    "method": (lambda cut: cut(TABLE) * 2, lambda n: (Span(1, n).cut,)),
    "item_alias": (
        lambda state: state.spans[1].cut(TABLE) * 2,
        lambda n: (types.SimpleNamespace(spans=twice(Span(1, n))),),
    ),
}


@pytest.mark.parametrize("name", HELD)
def test_an_int_that_is_not_copied(name):
    compare(*HELD[name])


def test_a_tuple_of_varying_ints_that_is_read_twice():
    def function(state):
        return TABLE * state.ends[0] + state.ends[1]

    assert compare(function, lambda n: (types.SimpleNamespace(ends=(n, n + 1)),)).hits == 3


FOLLOWED = {
    "item": lambda x: x * x[-1, 0].item(),
    "truth": lambda x: x * 2 if (x * x + 1)[-1, 0] else x,
    "generators": lambda x: x.new_ones(max(len(t) for t in (x, x[1:]))) * sum(t.numel() for t in (x, TABLE)),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_needs_no_pin(name):
    assert compare(FOLLOWED[name], rows, backend="native").hits == 3


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("fill", [torch.sin, lambda x, out: torch.kron(x, torch.ones(1, 1), out=out)])
def test_an_out_argument_that_fits_only_at_one_size(fill):
    def function(x):
        out = torch.empty(14, 6)
        fill(x, out=out)
        return out * 2, out.shape

    compare(function, rows, [14, 0, 14, 23])
    fast = jitspec.jit(function, backend="replay", warmup=0, dynamic=True)
    assert [fast(randn(n, 6))[1] for n in (14, 23)] == [(14, 6), (23, 6)]


def test_a_whole_call_that_is_a_view_only_at_one_size():
    def function(x, size):
        flat = (x * 2).narrow(1, 0, len(x)).reshape(size)
        return flat, (x.sin() @ x.t()).softmax(0) @ x + 1

    compare(function, lambda n: (randn(n, 12), torch.tensor(-1)), [4, 5, 6, 12, 7], "native")


@torch.library.custom_op("escaping_sizes::pieces", mutates_args=())
def pieces(x: torch.Tensor, count: int) -> list[torch.Tensor]:
    return [x * 2 for _ in range(count // 10)]


@torch.library.custom_op("escaping_sizes::sometimes_draws", mutates_args=())
def sometimes_draws(x: torch.Tensor, count: int) -> torch.Tensor:
    return torch.rand(1, 6) if count > 20 else x * 2


def test_a_kernel_that_branches_on_a_size():
    compare(lambda x: pieces(x, len(x)), rows, [3, 4, 11])
    compare(lambda x: sometimes_draws(x, len(x)) + 1, rows)


class Logs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        if int(x.argmax()) == 1:
            log.append(1)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def test_a_custom_function_that_branches_on_an_int_from_data():
    def function(x, log):
        y = Logs.apply(x, log)
        return y + 1 if y[1] > 0 else y

    def arguments(n):
        return torch.eye(n)[int(n == 17)].clone().requires_grad_(), []

    compare(function, arguments)


def test_a_product_of_very_many_sizes():
    def function(x):
        product = 1
        for _ in range(50):
            product *= len(x)
        return len(str(product))

    compare(function, rows, [2, 3, 4])
