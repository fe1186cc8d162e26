"""Checks a contestant's answers against eager's."""

import torch

from bench.case import Case, leaves

# The largest error allowed, as a share of the tensor's largest magnitude. Compilers reorder sums and
# recurrences amplify the rounding, so this catches wrong programs and leaves accuracy to the tests.
TOLERANCE = {"float32": 2e-4, "float64": 1e-9, "float16": 3e-2, "bfloat16": 2e-1}


class WrongAnswer(Exception):
    pass


def check(case, function, args, writes_inputs):
    """Raise unless one more call gives eager's outputs, gradients and in-place writes."""
    reference = Case.build(case.name, case.dtype)
    # Earlier calls have already made their writes, which would hide a call that makes none.
    for used, fresh in zip(leaves(case.args), leaves(reference.args), strict=True):
        used.copy_(fresh)
    expected = reference.step(reference.module)(*reference.args)
    compare("result", function(*args), expected, TOLERANCE[case.dtype])
    if writes_inputs:
        compare("input", case.args, reference.args, TOLERANCE[case.dtype])


def compare(kind, actual, expected, tolerance):
    actual, expected = leaves(actual), leaves(expected)
    if len(actual) != len(expected):
        raise WrongAnswer(f"{len(actual)} {kind}s where eager has {len(expected)}")
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if got is None:
            raise WrongAnswer(f"{kind} {index} is None")
        got = got if isinstance(got, torch.Tensor) else torch.from_dlpack(got)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise WrongAnswer(f"{kind} {index} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}")
        if want.dtype is torch.bool:
            got, want = got.int(), want.int()
        error = (got - want).abs().max().item()
        if not error <= tolerance * want.abs().max().item():
            raise WrongAnswer(f"{kind} {index} is {error:.2g} away from eager")
