"""Every elementwise row gives eager's result in the half types, on its boundaries.

The calls come from the table of rows and from torch's schemas, so a new row is tested without an edit here.
"""

import itertools
import math

import pytest
import torch
from checks import assert_native, counted

import jitspec
from jitspec.backends.native.lower.rules import elementwise, rule_for
from jitspec.core.ops import table

ROWS = {
    name: rule_for(row)
    for name, row in table.ROWS.items()
    if row.native and isinstance(rule_for(row), elementwise.Elementwise)
}
HALVES = [torch.float16, torch.bfloat16]
INTEGERS_ONLY = {name for name in ROWS if "bitwise" in name or "shift" in name}
# Numbers that round up, round down, vanish and overflow in a half type, and the special exponents.
NUMBERS = [0.1, 0.3, -0.3, 2.7, 2049, 1e-9, 7e4, 0, 1, 2, 3, 0.5, -0.5, -1, -2]
OPTIONS = {"approximate": ["none", "tanh"], "rounding_mode": [None, "floor", "trunc"], "decimals": [0]}
# Torch's vector code for these gives NaN where its scalar code and ours give the true result: when the
# quotient overflows, and with AVX-512 for `gelu(inf)`.
OVERFLOW_IN_TORCH = {"fmod", "remainder", "gelu"}
GROUPS = 6


def boundaries(dtype):
    """32 values: where formulas change branch, and the numbers above as they round, with neighbours."""
    limits = torch.finfo(dtype)
    rounded = torch.tensor([0.1, 0.3, 2.7], dtype=dtype)
    neighbours = [rounded.nextafter(torch.tensor(end, dtype=dtype)) for end in (0, 9)]
    signed = torch.tensor([0, 0.1, 0.3, 0.5, 1, 2.5, 3, math.inf], dtype=dtype)
    others = [2.7, 0.9, 6, 20, -90, 2048, limits.max, limits.tiny, limits.tiny / 4, math.nan]
    return torch.cat([signed, -signed, *neighbours, torch.tensor(others, dtype=dtype)])


def inputs(dtype):
    """`x` and `y` hold each pair of boundaries. Their size leaves no tail, where torch rounds otherwise."""
    x, y = torch.cartesian_prod(boundaries(dtype), boundaries(dtype)).t().contiguous()
    return {
        "x": x,
        "y": y,
        "z": y.roll(5),
        "mask": torch.arange(len(x)) % 3 == 0,
        "0-dim half": torch.tensor(0.3, dtype=dtype),
        "0-dim double": torch.tensor(0.3, dtype=torch.float64),
        "0-dim long": torch.tensor(2049),
    }


def choices(parameter, tensors):
    """What to pass for a parameter. `tensors` yields the name of the next whole tensor."""
    kind = str(parameter.type)
    if parameter.name in OPTIONS:
        return OPTIONS[parameter.name]
    if parameter.name in ("mask", "condition"):
        return ["mask"]
    if kind == "bool":
        return [False, True]
    if "Tensor" not in kind:
        return NUMBERS
    whole = next(tensors)
    return (
        [whole, "0-dim double"]
        if whole == "x"
        else [whole, "0-dim half", "0-dim double", "0-dim long", 0.3, 2049]
    )


def arguments(op):
    """Every combination of choices or, if there are many, each choice beside the first of the others."""
    tensors = iter("xyz")
    names = [parameter.name for parameter in op._schema.arguments]
    columns = [choices(parameter, tensors) for parameter in op._schema.arguments]
    if math.prod(map(len, columns)) <= 100:
        rows = itertools.product(*columns)
    else:
        first = [column[0] for column in columns]
        rows = [[*first[:i], each, *first[i + 1 :]] for i, column in enumerate(columns) for each in column]
    return [dict(zip(names, values, strict=True)) for values in rows]


def overloads(name):
    for packet in (getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_", None)):
        for overload in packet.overloads() if packet else ():
            op = getattr(packet, overload)
            if op is torch.ops.aten.mul_.Scalar:  # Python's `mul_` is `mul_.Tensor`, which is more exact
                continue
            if torch._C._dispatch_has_kernel(op.name()) and not any(p.is_out for p in op._schema.arguments):
                yield op


def run(op, named, tensors):
    args = {name: tensors.get(value, value) for name, value in named.items()}
    if named.get("self") in tensors:  # which an in-place variant writes to
        args["self"] = args["self"].clone()
    return op(**args)


def is_left_to_torch(op, named):
    """Torch's floor of a quotient of two half tensors differs between its vector and scalar loops."""
    return (named.get("rounding_mode") or "floor_divide" in op.name()) and named["other"] == "y"


def valid_calls(names, tensors):
    """The calls that eager accepts, with their results."""
    for name in names:
        for op in overloads(name):
            for named in arguments(op):
                try:
                    result = run(op, named, tensors)
                except (RuntimeError, TypeError):
                    continue
                if torch.is_tensor(result) and result.dim() and not is_left_to_torch(op, named):
                    yield name, op, named, result


def differences(got, want):
    """Where they differ by more than one unit in the last place, or near zero by `assert_close`'s margin."""
    if not want.is_floating_point():
        return got != want
    return ~torch.isclose(got.double(), want.double(), torch.finfo(want.dtype).eps, 1e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("group", range(GROUPS))
def test_every_row(group, dtype):
    names, tensors = sorted(ROWS.keys() - INTEGERS_ONLY)[group::GROUPS], inputs(dtype)
    cases = list(valid_calls(names, tensors))
    assert {name for name, *_ in cases} == set(names)
    calls = tuple((op, named) for _, op, named, _ in cases)
    fast = jitspec.jit(
        lambda tensors: [run(op, named, tensors) for op, named in calls], warmup=0, strict=True
    )
    fast(tensors)
    results, wrong = counted(fast, tensors, expect="hit"), []
    assert_native(fast)
    for (name, op, named, want), got in zip(cases, results, strict=True):
        assert got.dtype is want.dtype
        bad = differences(got, want)
        if name in OVERFLOW_IN_TORCH:
            bad &= want.isfinite() | ~(got.isfinite() | (got == tensors["x"]))
        if bad.any():
            seen = [t[bad][:3].tolist() for t in (tensors["x"], tensors["y"], got, want)]
            wrong.append(f"{op} {named}: {int(bad.sum())} differ; x, y, got, want = {seen}")
    assert not wrong, "\n".join(wrong)


def with_a_varying_float(x, number):
    compared = [x < number, x <= number, x > number, x >= number, x == number, x != number]
    written = [x.clone().add_(number), x.clone().sub_(number), x.clone().mul_(number), x.clone().div_(number)]
    quotients = [x / number, x.div(number, rounding_mode="floor"), x.div(number, rounding_mode="trunc")]
    return x + number, x - number, number - x, x * number, compared, written, quotients


@pytest.mark.parametrize("dtype", HALVES)
def test_a_varying_float_is_rounded_as_a_constant_is(dtype):
    x, fast = boundaries(dtype).repeat(2), jitspec.jit(with_a_varying_float, warmup=0)
    x = x.where(x.abs() != torch.finfo(dtype).max, 1)  # its quotients overflow, as above
    for number in torch.rand(8).tolist():
        fast(x, number)
    for number in map(float, NUMBERS):
        got, want = counted(fast, x, number, expect="hit"), with_a_varying_float(x, number)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert_native(fast)
