"""Map kernels that take their sizes at run time, called directly on memory between inaccessible pages."""

import ctypes
import itertools
import math

import pytest
import torch
from checks import assert_native, assert_same, counted, entries
from programs import fenced

import jitspec
from jitspec.backends import native
from jitspec.backends.native.codegen import library, map_kernel
from jitspec.backends.native.codegen.target import Target, host
from jitspec.backends.native.ir.expressions import COUNTING, index, load
from jitspec.backends.native.ir.statements import Map
from jitspec.backends.native.ir.views import View
from jitspec.backends.native.lower.lowering import lower
from jitspec.core import sizes

F32, F64, I64 = torch.float32, torch.float64, torch.int64
LENGTHS = (2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33)
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def new(*shape, dtype=F32):
    return View.new(shape, dtype)


def everywhere(size, shape):
    return load(View(COUNTING, size, (), ()).expand(shape))


# Each case gives a statement, its views (the output first), and what the output should become.


def contiguous(n, m):
    out, x = new(n, m), new(n, m)
    return Map(out, load(x) * 2 + 1), [out, x], lambda _, x: x * 2 + 1


def whole_vectors(n, m):
    out, x = new(n, 16), new(n, 16)
    return Map(out, load(x) + everywhere(m, out.shape).to(F32)), [out, x], lambda _, x, m: x + m


def in_place(n, m):
    out, row = new(n, m), new(m)
    return Map(out, load(out) + load(row.expand(out.shape))), [out, row], lambda out, row: out + row


def halves(n, m):
    out, x = new(n, m, dtype=torch.bfloat16), new(n, 1, dtype=torch.float16)
    return Map(out, load(out) * load(x.expand(out.shape))), [out, x], lambda out, x: out.float() * x.float()


def causal_mask(n, m):
    out, keep = new(n, m, dtype=torch.bool), new(m, dtype=torch.bool)
    visible = (index(out.shape, 1) <= index(out.shape, 0) + everywhere(m - n, out.shape)) & load(
        keep.expand(out.shape)
    )
    return Map(out, visible), [out, keep], lambda out, keep: keep.expand_as(out).tril(len(keep) - len(out))


def flipped(n, m):
    out, x = new(n, m), new(n, m, 3)
    return Map(out, load(x.select(2, 0).flip(0).flip(1))), [out, x], lambda _, x: x[..., 0].flip(0, 1)


def pairs(n, m):
    out, a, b = new(n, m, 2), new(n, 1, 2), new(m, 4)
    total = load(a.expand(out.shape)) + load(b.narrow(1, 2, 2).expand(out.shape))
    return Map(out, total), [out, a, b], lambda _, a, b: a + b[:, 2:]


def column(n, m):
    out, x = new(n, m), new(n)
    return Map(out.select(1, 1), load(x)), [out, x], lambda out, x: out.select_scatter(x, 1, 1)


def transposed(n, m):
    out, x = new(n, m), new(m, n)
    return Map(out, load(x.transpose())), [out, x], lambda _, x: x.T


def transposed_tall(n, m):
    out, x = new(n, 5), new(5, n)
    return Map(out, load(x.transpose()) * 2 + 1), [out, x], lambda _, x: x.T * 2 + 1


def transposed_wide(n, m):
    out, x = new(11, m, dtype=F64), new(m, 11, dtype=F64)
    return Map(out, load(x.transpose())), [out, x], lambda _, x: x.T


def row_sums(n, m):
    out, x = new(n, 1), new(n, m)
    return Map(out.expand(x.shape), load(x), "sum"), [out, x], lambda _, x: x.double().sum(1, True)


def row_maxima(n, m):
    out, x = new(n, 1), new(n, m)
    return Map(out.expand(x.shape), load(x) - 9, "max"), [out, x], lambda _, x: x.amax(1, True) - 9


def column_sums(n, m):
    out, x = new(m), new(n, m)
    return Map(out.expand(x.shape), load(x), "sum"), [out, x], lambda _, x: x.double().sum(0)


def fixed_column_sums(n, m):
    out, x = new(35), new(n, 35)
    return Map(out.expand(x.shape), load(x), "sum"), [out, x], lambda _, x: x.double().sum(0)


def total(n, m):
    out, x = new(), new(n, m + 1)
    statement = Map(out.expand((n, m)), load(x.narrow(1, 1, m)), "sum")
    return statement, [out, x], lambda _, x: x[:, 1:].double().sum()


def running_sums(n, m):
    out, x = new(n, m, dtype=I64), new(n, m, dtype=I64)
    return Map(out, load(x), "sum", along=0), [out, x], lambda _, x: x.cumsum(0)


def gather(n, m):
    out, x, picks = new(n, m), new(n, 8), new(m, dtype=I64)
    picked = load(x.narrow(1, 0, 1).expand(out.shape), load(picks.expand(out.shape)) & 7)
    return Map(out, picked), [out, x, picks], lambda _, x, picks: x[:, picks & 7]


def scatter_add(n, m):
    out, x, picks = new(2, m), new(n, m), new(n, 1, dtype=I64)
    row, at = out.select(0, 0).expand(x.shape), (load(picks.expand(x.shape)) & 1) * everywhere(m, x.shape)
    statement = Map(row, load(row, at) + load(x), at=at)
    return statement, [out, x, picks], lambda out, x, picks: out.index_add(0, picks[:, 0] & 1, x)


CASES = [
    *(contiguous, whole_vectors, in_place, halves, causal_mask, flipped, pairs, column),
    *(transposed, transposed_tall, transposed_wide, row_sums, row_maxima, column_sums, fixed_column_sums),
    *(total, running_sums, gather, scatter_add),
]


class Compiled:
    """A case's kernel, described at hints far from most of the sizes that it runs at."""

    def __init__(self, case, hints=(37, 2)):
        self.variables = [sizes.Variable(name, hint) for name, hint in zip("nm", hints, strict=True)]
        with sizes.Conditions() as conditions:
            statement, self.views, self.reference = case(*(variable.size for variable in self.variables))
            self.launch = map_kernel.describe(statement, host())
            self.library = library.load([self.launch.kernel], host())[self.launch.kernel]
        assert not conditions.added

    def tensors(self, values, at_end, generator):
        for view in self.views:
            shape = [sizes.evaluate(size, values) for size in view.shape]
            numbers = torch.randint(-8, 9, shape, generator=generator)
            yield fenced(math.prod(shape), view.dtype, at_end).view(shape).copy_(numbers)

    def run(self, tensors, values, threads=1):
        """Returns whether a check failed."""
        launch, slots, table = self.launch, [], []
        data = {view.buffer: tensor.data_ptr() for view, tensor in zip(self.views, tensors, strict=True)}
        for buffer, offset in launch.operands:
            table += [len(slots), sizes.evaluate(offset, values) * buffer.dtype.itemsize]
            slots.append(data[buffer])
        table += [*launch.parameters, *range(len(slots), len(slots) + len(launch.sizes))]
        slots += [sizes.evaluate(size, values) for size in launch.sizes]
        arrays = [(ctypes.c_int64 * len(words))(*words) for words in (slots, table)]
        context = (ctypes.c_int64 * 4)(*map(ctypes.addressof, arrays))
        kernel = _KERNEL(self.library.addresses[launch.kernel])
        tasks, threads = (launch.threads.tasks, threads) if launch.threads else (0, 1)
        for thread in reversed(range(threads)):
            kernel(tasks * thread // threads, tasks * (thread + 1) // threads, context)
        return bool(context[2])

    def check(self, n, m, threads=1):
        values = dict(zip(self.variables, (n, m), strict=True))
        for at_end in (False, True):
            tensors = list(self.tensors(values, at_end, torch.Generator().manual_seed(n * m)))
            extra = [m] if "m" in self.reference.__code__.co_varnames else []
            expected = self.reference(*tensors, *extra).to(tensors[0].dtype)
            self.run(tensors, values, threads)
            assert torch.equal(tensors[0], expected), (n, m)


@pytest.mark.parametrize("case", CASES)
def test_one_kernel_is_right_at_every_size(case):
    compiled = Compiled(case)
    for length, other in itertools.product(LENGTHS, (2, 19)):
        compiled.check(length, other)
        compiled.check(other, length, threads=3)
    for n, m in [(1031, 3), (2, 9001)]:
        compiled.check(n, m, threads=5)


def test_a_check_sees_every_element_and_no_more():
    def nonzero(n, m):
        x = new(n, dtype=I64)
        return Map(x, load(x).ne(0), required=True), [x], None

    compiled = Compiled(nonzero)
    for n in LENGTHS:
        x, values = fenced(n, I64, True).fill_(1), {compiled.variables[0]: n}
        assert not compiled.run([x], values)
        x[-1] = 0
        assert compiled.run([x], values)


@pytest.mark.parametrize("case", [row_sums, column_sums, total])
def test_a_sum_that_was_short_when_compiled_stays_accurate(case):
    compiled = Compiled(case, hints=(2, 2))
    shape = (200_003, 2) if case is column_sums else (2, 200_003)
    values = dict(zip(compiled.variables, shape, strict=True))
    out, x = compiled.tensors(values, True, None)
    x.fill_(0.1)
    compiled.run([out, x], values)
    torch.testing.assert_close(out, compiled.reference(out, x).float(), rtol=1e-6, atol=0)


def test_like_statements_share_a_kernel_and_choose_threads_on_each_call():
    small, large = Compiled(row_sums, hints=(2, 3)), Compiled(row_sums, hints=(5000, 700))
    assert small.library is large.library
    assert sizes.hint(small.launch.threads.surplus) < 0 <= sizes.hint(large.launch.threads.surplus)


def test_a_loop_over_no_elements_touches_nothing():
    def shortened(n, m):
        out = new(n, m)
        return Map(out.narrow(0, 2, n - 2), load(out).like(1)), [out], None

    compiled, out = Compiled(shortened), fenced(10, F32, True)
    compiled.run([out], dict(zip(compiled.variables, (2, 5), strict=True)))
    assert not out.any()


@pytest.mark.parametrize(
    "target",
    [
        Target.of("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        Target.of(
            "x86_64-unknown-linux-gnu",
            "skylake-avx512",
            "+avx2,+fma,+f16c,+avx512f,+avx512vl,+avx512bw,+avx512dq",
        ),
    ],
    ids=["neon", "avx512"],
)
def test_the_kernels_compile_for_other_processors(target):
    n, m = sizes.Variable("n", 5).size, sizes.Variable("m", 7).size
    kernels = [map_kernel.describe(case(n, m)[0], target).kernel for case in CASES]
    assert library.compile_object(library.module_text([kernel.emit() for kernel in kernels]), target)


def test_a_strided_operand_of_all_pairs_is_copied_once():
    def overlaps(boxes):
        low, high = torch.max(boxes[:, None, :2], boxes[:, :2]), torch.min(boxes[:, None, 2:], boxes[:, 2:])
        return (high - low).clamp(min=0).prod(2), boxes[:, None, 0] < boxes[:, 1]

    fast, generator = jitspec.jit(overlaps, warmup=0), torch.Generator().manual_seed(0)
    for n in (37, 38, 39):
        fast(torch.rand(n, 4, generator=generator))
    for n in LENGTHS:
        boxes = fenced(4 * n, F32, True).view(n, 4).uniform_(generator=generator)
        assert_same(counted(fast, boxes, expect="hit"), overlaps(boxes))
    assert_native(fast)
    graph = entries(fast)[-1].recorded.graph
    with sizes.Conditions(graph.conditions):
        lowered = lower(graph)
        list(native.stages(lowered, native.PASSES))
    by_pairs = [s for s in lowered.statements if sum(map(sizes.is_symbolic, s.out.shape)) >= 2]
    assert by_pairs and all(sizes.hint(e.view.strides[1]) in (0, 1) for s in by_pairs for e in s.loads)
