"""Random programs over tensors with random shapes, strides, views and aliasing.

`python tests/programs.py SECONDS` fuzzes for that long. Every input ends at, or starts after, a page that
may not be touched, and intermediates get the same between them.
"""

import contextlib
import ctypes
import math
import mmap
import random
import sys
import time
from unittest import mock

import torch
import torch.nn.functional as F

import jitspec
from jitspec.backends.native.assemble import scratch
from jitspec.backends.native.assemble.sizing import Sizing
from jitspec.backends.native.codegen.convolution import plan as convolution_plan
from jitspec.backends.native.ir import views
from jitspec.backends.native.lower.rules import small_convolutions as filterwise_rule
from jitspec.backends.native.machine.fields import register_of
from jitspec.backends.native.optimise import chunking, epilogues, transposes
from jitspec.core import sizes

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 65)
PAGE = mmap.PAGESIZE
_libc = ctypes.CDLL(None)


def fenced(count, dtype, at_end):
    """A flat tensor right before or right after inaccessible memory."""
    size = count * dtype.itemsize
    room = size + -size % PAGE
    memory = mmap.mmap(-1, room + 2 * PAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + PAGE + room):
        assert _libc.mprotect(ctypes.c_void_p(fence), PAGE, 0) == 0
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=PAGE + (room - size) * at_end)


def random_layout(rng, shape):
    order, strides, step = (
        rng.sample(range(len(shape)), len(shape)),
        [0] * len(shape),
        rng.choice((1, 1, 1, 2, 5)),
    )
    for dim in order if rng.random() < 0.4 else range(len(shape) - 1, -1, -1):
        strides[dim], step = step, step * (shape[dim] + rng.choice((0, 0, 0, 1)))
    return tuple(shape), tuple(strides)


def make_input(layout, dtype, seed):
    shape, strides = layout
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    flat = fenced(1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)), dtype, seed % 2)
    flat.copy_(torch.randn(len(flat), generator=torch.Generator().manual_seed(seed), dtype=torch.float32))
    return flat.as_strided(shape, strides).detach()


class Program:
    """Grows by trying statements on example tensors, and keeps those that eager accepts."""

    def __init__(self, seed, dtype=torch.float32, writes=True):
        self.rng, self.dtype, self.writes = random.Random(seed), dtype, writes
        self.layouts, self.lines, self.values = [], [], {}
        self.new_input(self.first_shape())
        for _ in range(self.rng.randint(2, 12)):
            self.grow()
        results = [name for name in self.values if name[0] == "v"]
        returned = {*results[-1:], *self.rng.sample(results, min(2, len(results)))}
        self.source = "def program({}):\n    {}\n    return ({})".format(
            ", ".join(f"x{i}" for i in range(len(self.layouts))),
            "\n    ".join(self.lines or ["pass"]),
            "".join(f"{name}, " for name in sorted(returned)),
        )
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        self.function = scope["program"]

    def first_shape(self):
        return [self.rng.choice(SIZES) for _ in range(self.rng.randint(1, 3))]

    def inputs(self, seed):
        return [make_input(layout, self.dtype, seed + i) for i, layout in enumerate(self.layouts)]

    def new_input(self, shape):
        name = f"x{len(self.layouts)}"
        self.layouts.append(random_layout(self.rng, shape))
        self.values[name] = make_input(self.layouts[-1], self.dtype, 0)
        return name

    def partner(self, shape):
        """A value that broadcasts to `shape`."""
        fitting = [name for name, value in self.values.items() if list(value.shape) == list(shape)]
        if fitting and self.rng.random() < 0.6:
            return self.rng.choice(fitting)
        return self.new_input([n if self.rng.random() < 0.8 else 1 for n in shape[self.rng.randint(0, 1) :]])

    def shape_of(self, name):
        return list(self.values[name].shape)

    def kinds(self):
        return [
            self.pointwise,
            self.pointwise,
            self.view,
            self.view,
            self.reduction,
            self.product,
            self.attention,
            self.movement,
            self.window,
            self.spectral,
            self.ordering,
            self.linear_algebra,
            *[self.write] * self.writes,
        ]

    def value_of(self, text):
        return eval(text, {"torch": torch, "F": F}, dict(self.values))

    def operand(self):
        return self.rng.choice(list(self.values)[-4:])

    def grow(self):
        x = self.operand()
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            text = self.rng.choice(self.kinds())(x, self.shape_of(x))
            value = self.value_of(text)
            if 0 < value.numel() < 60_000 and value.dtype is self.dtype:
                name = f"v{len(self.lines)}"
                self.values[name] = value
                self.lines.append(f"{name} = {text}")

    def pointwise(self, x, shape):
        if self.rng.random() < 0.4:
            forms = ["{}.tanh()", "{}.sigmoid()", "{}.relu()", "F.gelu({})", "({} * 0.7)", "{}.sin()"]
            return self.rng.choice([*forms, "(1 - {})", "{}.abs()"]).format(x)
        form = self.rng.choice(
            ["({0} + {1})", "({0} * {1}.tanh())", "({0} - {1})", "torch.maximum({0}, {1})"]
        )
        return form.format(x, self.partner(shape))

    def view(self, x, shape):
        rng, dim = self.rng, self.rng.randrange(len(shape))
        start = rng.randrange(shape[dim])
        return x + rng.choice(
            [
                f".transpose({dim}, -1)",
                f"[{':, ' * dim}{start}::{rng.randint(1, 3)}]",
                f".narrow({dim}, {start}, {rng.randint(1, shape[dim] - start)})",
                f".select({dim}, {start})",
                f".unsqueeze({dim}).expand({[*shape[:dim], 3, *shape[dim:]]})",
                f".flatten({dim})",
                f".unflatten({dim}, ({rng.choice((2, 3, 4))}, -1))",
                f".chunk(2, {dim})[-1]",
                f".unfold({dim}, {min(3, shape[dim])}, 2)",
                ".contiguous()",
            ]
        )

    def reduction(self, x, shape):
        rng, dim = self.rng, self.rng.randrange(len(shape))
        dims = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
        forms = [
            f".mean({dims}, {rng.random() < 0.5})",
            f".amax({dims})",
            f".softmax({dim})",
            f".logsumexp({dim})",
        ]
        return x + rng.choice([*forms, f".tanh().cumsum({dim})", f".tanh().sum({dims}, True)"])

    def product(self, x, shape):
        rng, width = self.rng, self.rng.choice(SIZES)
        if rng.random() < 0.5:
            bias = self.new_input([width]) if rng.random() < 0.5 else None
            return f"F.linear({x}, {self.new_input([width, shape[-1]])}, {bias}) / {math.sqrt(shape[-1])}"
        other = self.new_input([*shape[:-2][-rng.randint(0, 1) :], shape[-1], width])
        return f"{x} @ {other} / {math.sqrt(shape[-1])}"

    def attention(self, x, shape):
        rng, (*_, heads, queries, size) = self.rng, [1, 1, 1, *shape]
        q = f"{x}.reshape(-1, {heads}, {queries}, {size})"
        batch, keys = math.prod(shape[:-3]), rng.choice(SIZES)
        key_shape = [batch, rng.choice((1, heads)), keys, size]
        k, v = (f"{self.new_input(key_shape)}.contiguous()" for _ in range(2))
        kind = rng.choice(("plain", "causal", "added", "boolean"))
        mask = "None"
        if kind in ("added", "boolean"):
            mask = self.new_input([rng.choice((1, n)) for n in (batch, heads, queries, keys)])
            mask += ".detach()" if kind == "added" else " > -0.5"
        options = f"is_causal={kind == 'causal'}, enable_gqa=True"
        return f"F.scaled_dot_product_attention({q}.contiguous(), {k}, {v}, {mask}, {options})"

    def movement(self, x, shape):
        rng, dim = self.rng, self.rng.randrange(len(shape))
        picks = [rng.randrange(shape[dim]) for _ in range(rng.randint(1, 5))]
        return rng.choice(
            [
                f"torch.cat([{x}, {x}.tanh()], {dim})",
                f"torch.stack([{x} * 2, {x}], {dim})",
                f"F.pad({x}, ({rng.randint(-1, 3)}, {rng.randint(0, 3)}), value=0.5)",
                f"{x}.flip({dim})",
                f"{x}.roll({rng.randint(1, 5)}, {dim})",
                f"{x}[{':, ' * dim}{picks}]",
                f"{x}.index_add({dim}, i := torch.tensor({picks}), {x}.index_select({dim}, i))",
            ]
        )

    def window(self, x, shape):
        rng, rank = self.rng, min(max(len(shape) - 2, 1), 3)
        size, stride, padding = rng.randint(1, 4), rng.randint(1, 3), rng.randint(0, 1)
        if rng.random() < 0.4:
            kind, ceil = rng.choice(("max", "avg")), rng.random() < 0.5
            return f"F.{kind}_pool{rank}d({x}, {size + 1}, {stride}, {padding}, ceil_mode={ceil})"
        channels = shape[-rank - 1]
        groups = rng.choice((1, 1, channels))
        weight = self.new_input([groups * rng.choice((1, 2, 7)), channels // groups, *[size] * rank])
        geometry = f"{stride}, {padding}, {rng.randint(1, 2)}, {groups}"
        return f"F.conv{rank}d({x}, {weight}, None, {geometry}) / {channels}"

    def ordering(self, x, shape):
        """Indices are taken only of inputs, where no rounding can change them."""
        rng, dim = self.rng, self.rng.randrange(len(shape))
        k, flag = rng.randint(1, min(shape[dim], 9)), rng.random() < 0.5
        if rng.random() < 0.5:
            return x + rng.choice([f".sort({dim}, {flag}).values", f".topk({k}, {dim}, {flag}).values"])
        forms = [
            f".argsort(dim={dim}, descending={flag}, stable={rng.random() < 0.5})",
            f".topk({k}, {dim}, {flag}, {rng.random() < 0.5}).indices",
            f".median({dim}, True).indices",
        ]
        return (
            f"{x}.gather({dim}, ({self.new_input(shape)} * {rng.choice((1, 16))}).round(){rng.choice(forms)})"
        )

    def linear_algebra(self, x, shape):
        """Its matrices are well conditioned. Rolling their rows makes LU pivot."""
        rng, rows = self.rng, shape[-2]
        if rows > 33:
            raise ValueError
        noise = self.new_input([*shape[:-2][rng.randint(0, 1) :], rows, rows])
        a, flag = f"({noise}.tanh() / {2 * rows} + torch.eye({rows}))", rng.random() < 0.5
        return rng.choice(
            [
                f"torch.linalg.solve({a}.roll(1, -2), {x})",
                f"torch.linalg.inv({a}.flip(-1)) @ {x}",
                f"torch.linalg.solve_triangular({a}, {x}.mT, upper={flag}, left=False)",
                f"torch.cholesky_solve({x}, torch.linalg.cholesky({a}, upper={flag}), {flag})",
                f"{x} * {a}.flip(-2).det()[..., None, None]",
                f"torch.cdist({x}, {self.new_input([rng.choice(SIZES), shape[-1]])}, 1) / {shape[-1]}",
            ]
        )

    def spectral(self, x, shape):
        rng, dim = self.rng, self.rng.randrange(len(shape))
        spectrum = f"torch.fft.rfft({x}, dim={dim}, norm='ortho')"
        z = f"torch.complex({x}, {x}.flip({dim}))"
        size = [rng.choice(SIZES) for _ in shape[2:]]
        modes = ["nearest", ["linear", "bilinear"][len(shape) > 3]]
        return rng.choice(
            [
                f"torch.view_as_real({spectrum})",
                f"({spectrum} + 9).abs()",
                f"torch.fft.irfft({spectrum} * (0.5 + 1j), {shape[dim]}, dim={dim}, norm='ortho')",
                f"torch.fft.ifftn({z}, norm='ortho').imag",
                f"torch.fft.irfft2({z}, norm='ortho')",
                f"({z} * {self.partner(shape)} / ({z}.conj() + 9)).real",
                f"torch.view_as_real(torch.cat([{z}, torch.polar({x}, {x})], {dim}).sum({dim}))",
                f"F.interpolate({x}, {size}, mode={rng.choice(modes)!r})",
                f"F.binary_cross_entropy_with_logits({x}, {x}.flip({dim}).sigmoid(), reduction='none')",
            ]
        )

    def write(self, x, shape):
        if 0 in self.values[x].stride() or ".unfold" in "".join(
            self.lines
        ):  # overlapping writes are undefined
            raise ValueError
        other = self.partner(shape) + ".tanh()"
        return x + self.rng.choice(
            [f".add_({other})", f".copy_({other})", ".mul_(0.5)", ".sigmoid_()", ".fill_(2)"]
        )


class Lookups(Program):
    """Resizing, and rows that are looked up many times over, among transpositions and reductions."""

    def first_shape(self):
        return [
            self.rng.choice((1, 2)),
            *(self.rng.choice(SIZES[2:15]) for _ in range(self.rng.randint(2, 3))),
        ]

    def kinds(self):
        return [self.resize, self.rows, self.transposed, self.reduction, self.pointwise]

    def resize(self, x, shape):
        size, mode = [self.rng.choice(SIZES) for _ in shape[2:]], ["linear", "bilinear"][len(shape) > 3]
        return f"F.interpolate({x}, {size}, mode={mode!r}, align_corners={self.rng.random() < 0.5})"

    def rows(self, x, shape):
        dim = self.rng.randrange(len(shape))
        picks = f"torch.arange({3 * shape[dim]}) * 7 % {shape[dim]}"
        forms = [f"{x}[{':, ' * dim}{picks}]", f"{x}.index_select({dim}, {picks})"]
        return self.rng.choice([*forms, f"F.embedding({picks}, {x}.movedim({dim}, 0).flatten(1))"])

    def transposed(self, x, shape):
        view = f"{x}.transpose({self.rng.randrange(len(shape))}, -1)"
        return self.rng.choice([view, f"{view}.contiguous()"])


class Network(Program):
    """Layers of images, with the counts of channels and the windows that select each convolution kernel."""

    filter_counts = 5, 16, 32, 48, 64

    def first_shape(self):
        rng = self.rng
        sides = [rng.choice(SIZES[2:13]) for _ in range(2)] if rng.random() < 0.8 else [rng.randint(9, 700)]
        return [rng.choice((1, 1, 2, 3)), rng.choice((3, 8, 32, 32, 48)), *sides]

    def kinds(self):
        return [*[self.layer] * 3, self.transposed_layer, self.batch_norm, self.pointwise, self.padded_pool]

    def new_input(self, shape):
        name = super().new_input(shape)
        if len(shape) > 2 and self.rng.random() < 0.8:  # one of the two layouts that torch gives to weights
            layout = torch.channels_last if len(shape) == 4 and self.rng.random() < 0.3 else None
            self.layouts[-1] = tuple(shape), torch.empty(shape, memory_format=layout).stride()
            self.values[name] = make_input(self.layouts[-1], self.dtype, 0)
        return name

    def layer(self, x, shape):
        rng, rank, channels = self.rng, len(shape) - 2, shape[1]

        def each_dim(*choices):
            return [rng.choice(choices) for _ in range(rank)]

        size, stride, dilation = each_dim(1, 2, 3, 5), each_dim(1, 1, 2, 3, 5), each_dim(1, 1, 2, 4)
        if rng.random() < 0.6:
            size, stride, dilation = [rng.choice((1, 3, 3))] * rank, [rng.choice((1, 1, 1, 2))] * rank, 1
        groups = rng.choice((1, 1, 1, channels, math.gcd(channels, 4)))
        filters = groups * rng.choice((1, 1, 2, 9) if groups > 1 else self.filter_counts)
        weight = self.new_input([filters, channels // groups, *size])
        bias = self.new_input([filters]) if rng.random() < 0.5 else None
        if rng.random() < 0.3:
            x = f"F.pad({x}, {each_dim(0, 1, 2) + each_dim(0, 1)}, value={rng.choice((0, 0, 0, 1))})"
        geometry = f"{stride}, {each_dim(0, 1, 1, 2)}, {dilation}, {groups}"
        terms = channels // groups * math.prod(size)
        return f"F.conv{rank}d({x}, {weight}, {bias}, {geometry}) / {terms**0.5:.1f}"

    def transposed_layer(self, x, shape):
        rng, rank = self.rng, len(shape) - 2
        size, stride, padding = (
            [rng.randint(*bounds) for _ in range(rank)] for bounds in [(2, 4), (1, 2), (0, 2)]
        )
        weight = self.new_input([shape[1], rng.choice((3, 16)), *size])
        extra = [rng.randrange(step) for step in stride]
        return f"F.conv_transpose{rank}d({x}, {weight}, None, {stride}, {padding}, {extra}) / {shape[1]}"

    def batch_norm(self, x, shape):
        # Torch's own backward pass misreads these if they are strided.
        mean, variance, weight, bias = (f"{self.new_input(shape[1:2])}.contiguous()" for _ in range(4))
        return f"F.batch_norm({x}, {mean}.detach(), {variance}.detach().exp(), {weight}, {bias}).relu()"

    def padded_pool(self, x, shape):
        rng = self.rng
        return (
            f"F.max_pool2d({x}, {rng.randint(2, 3)}, {rng.randint(1, 3)}, 1, ceil_mode={rng.random() < 0.5})"
        )


class SmallNetwork(Network):
    """Few filters and small images, with the pools and residuals that a filterwise kernel takes in."""

    filter_counts = 1, 2, 3, 6, 8, 8, 12, 16, 24, 40, 70

    def first_shape(self):
        rng = self.rng
        sides = [rng.choice(SIZES[3:12]) for _ in range(2)] if rng.random() < 0.8 else [rng.randint(4, 70)]
        return [rng.choice((1, 1, 2, 3)), rng.choice((1, 3, 8, 20)), *sides]

    def kinds(self):
        return [*[self.stage] * 5, self.pointwise, self.pool, self.view]

    def operand(self):
        """One of the last two results, so that layers form a chain with a few branches."""
        return self.rng.choice(["x0", *(name for name in self.values if name[0] == "v")][-2:])

    def stage(self, x, shape):
        if len(shape) not in (3, 4):
            return self.pointwise(x, shape)
        rng, text = self.rng, self.layer(x, shape)
        for step in (self.batch_norm, self.pointwise, self.pool):
            shape = list(self.value_of(text).shape)
            text = step(f"({text})", shape) if rng.random() < 0.4 else text
        return text

    def pool(self, x, shape):
        rng, rank = self.rng, 2 if len(shape) > 3 else 1
        size = [rng.choice((1, 2, 2, 2, 3)) for _ in range(rank)]
        return f"F.{rng.choice(('max', 'avg'))}_pool{rank}d({x}, {size}, ceil_mode={rng.random() < 0.1})"


def _facts(results, inputs):
    def storage(tensor):
        return tensor.untyped_storage().data_ptr()

    return [
        (
            [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1],
            [storage(t) == storage(o) for o in (*inputs, *results)],
        )
        for t in results
        if t.numel()  # an empty tensor has no address, and no stride that matters
    ], [t._version for t in inputs]


def outcome(function, inputs, grad):
    """All that `compare` looks at, for one call."""
    inputs = [tensor.requires_grad_(grad) for tensor in inputs]
    results = function(*inputs)
    grads = ()
    if grad and any(result.requires_grad for result in results):
        loss = sum(result.sin().sum() for result in results)
        grads = torch.autograd.grad(loss, inputs, allow_unused=True)
    return results, inputs, grads, _facts(results, inputs)


def compare(got, want, label, in_float64=None):
    """`in_float64` gives eager's outcome on the same inputs in that type."""
    try:
        assert got[3] == want[3], (got[3], want[3])
        for part, tolerance in enumerate((2e-4, 2e-4, 2e-3)):
            try:
                torch.testing.assert_close(
                    got[part], want[part], rtol=tolerance, atol=tolerance, equal_nan=True
                )
            except AssertionError:
                if in_float64 is None or not _is_as_accurate(
                    got[part], want[part], in_float64()[part], tolerance
                ):
                    raise
    except AssertionError as error:
        raise AssertionError(f"{label}\n{error}") from None


def _is_as_accurate(got, want, exact, tolerance):
    """Beyond the tolerance, the contract allows twice eager's distance from float64."""
    for ours, eagers, truth in zip(got, want, exact, strict=True):
        if ours is None and eagers is None:
            continue
        if ours is None or eagers is None or (ours.shape, ours.dtype) != (eagers.shape, eagers.dtype):
            return False
        is_close = torch.allclose(ours, eagers, tolerance, tolerance, equal_nan=True)
        if not (is_close or (ours - truth).abs().max() <= 2 * (eagers - truth).abs().max()):
            return False
    return True


def outcome_in_float64(function, inputs, grad):
    return outcome(function, [x.double() if x.is_floating_point() else x for x in inputs], grad)


def check(seed, backend="native", dtype=torch.float32, grad=False, kind=Program):
    """Compare one program with eager. Returns its jitted function."""
    program = kind(seed, dtype, writes=not grad)
    fast = jitspec.jit(program.function, backend=backend, warmup=0, strict=True)
    for values in (1, 2):
        got, want = (outcome(function, program.inputs(values), grad) for function in (fast, program.function))
        compare(got, want, f"seed {seed}\n{program.source}\n{program.layouts}")
    return fast


@contextlib.contextmanager
def fenced_intermediates():
    """Give each scratch buffer memory of its own, fenced like an input, and filled with NaN."""

    def place(statements):
        for buffer in buffers(statements):
            if not sizes.is_symbolic(buffer.size):
                buffer.home = views.InConstant(poisoned(buffer.size, buffer.dtype))
        return {}, 0

    def buffers(statements):
        touched = (buffer for statement in statements for buffer in scratch.touched(statement))
        return dict.fromkeys(buffer for buffer in touched if buffer.is_scratch)

    def poisoned(count, dtype):
        memory = fenced(max(count, 1), dtype, at_end=random.random() < 0.7)
        return memory.fill_(math.nan if memory.is_floating_point() else 1)

    def share_bins(statements, stages):
        bins = {buffer: scratch.Bin(0, None) for buffer in buffers(statements)}
        for buffer, own in bins.items():
            own.nbytes = buffer  # for `reserve`
        return bins

    def reserve(sizing, buffer):
        """The table asks Python for the memory of a buffer whose size varies."""
        assembler, kept = sizing._assembler, []

        def allocate(count):
            kept[:] = [poisoned(count, buffer.dtype)]
            return kept[0].data_ptr()

        stage, count = sizing._latest(sizing.word(buffer.size)), sizing.boxed(buffer.size)
        address, slot = assembler.register(), assembler.slot()
        assembler.most_arguments = max(assembler.most_arguments, 1)
        sizing._add(stage, "call", register_of(address), assembler.address(allocate), False, 0, 1, [count])
        sizing._add(stage, "unbox", slot, address, assembler.address(int))
        return slot

    with (
        mock.patch.multiple(scratch, place=place, share_bins=share_bins),
        mock.patch.object(Sizing, "reserve", reserve),
    ):
        yield


@contextlib.contextmanager
def small_caches():
    """Make every program with a batch large enough to be cut into pieces, and to have epilogues."""
    with (
        mock.patch.multiple(chunking, MIN_BYTES=1, MIN_PIXELS=1, L2=64),
        mock.patch.object(epilogues, "MIN_BYTES", 0),
        mock.patch.object(transposes, "ROW_MULTIPLE", 1),
    ):
        yield


def small_convolutions():
    """Give small convolutions the kernels of large ones."""
    return mock.patch.object(convolution_plan, "MIN_WORK", 0)


def filterwise(is_chosen):
    """Choose the filterwise kernel wherever it can serve, or nowhere."""
    return mock.patch.object(filterwise_rule, "is_faster", return_value=is_chosen)


if __name__ == "__main__":
    from checks import entries

    seed = first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    end = time.monotonic() + float(sys.argv[1])
    while time.monotonic() < end:
        print(seed, end="\r", file=sys.stderr)
        torch.set_num_threads(1 + (seed % 7 == 0))
        kind = {0: Network, 1: Network, 2: Lookups, 3: SmallNetwork}.get(seed % 11, Program)
        dtype = torch.float64 if seed % 5 == 0 else torch.float32
        surroundings = [fenced_intermediates, small_caches, contextlib.nullcontext][seed // 2 % 3]
        with surroundings(), small_convolutions() if seed % 4 else contextlib.nullcontext():
            try:
                (entry,) = entries(check(seed, dtype=dtype, grad=seed % 3 == 0, kind=kind))
                assert entry.native, f"seed {seed}: {entry.not_native}"
            except AssertionError as error:
                print(error)
        seed += 1
    print(f"{seed - first} programs")
