"""Rounding, ranges and overlaps at which a kernel could differ from torch's."""

import torch
import torch.nn.functional as F
from torch import randint, randn

from .kit import any_path, feed, must_hit, outcome, repeat

HALVES = (torch.bfloat16, torch.float16)


@must_hit
def messages_summed_in_bfloat16(jit):
    pool = jit(lambda x, graph: x.new_zeros(2, 32).index_add(0, graph, x))
    graph = torch.arange(2000) % 2
    return repeat(lambda: pool(torch.ones(2000, 32, dtype=torch.bfloat16), graph), 4)


@must_hit
def half_remainder_by_a_python_number(jit):
    f = jit(lambda phase: (phase % 0.3, phase.fmod(0.3)))
    return [repeat(lambda: f((randint(-4, 5, (37,)) * 0.3).to(dtype))) for dtype in HALVES]


@must_hit
def norm_of_constant_channels(jit):
    """Silence or a saturated sensor: all values of a group are equal, so the result is zero."""
    f = jit(lambda x: F.layer_norm(x, [12]))
    return repeat(lambda: f((torch.rand(6, 1) * 100).repeat(1, 12)))


@must_hit
def half_shrinkage_on_its_boundary(jit):
    f = jit(lambda x: (F.threshold(x, 0.1, 2.0), F.softshrink(x, 0.1), F.hardshrink(x, 0.1)))
    return repeat(lambda: f((randint(-3, 4, (37,)) / 10).bfloat16()))


@any_path
def update_from_a_column_of_itself(jit):
    """Torch lets this overlap pass, and reads the column after it has been zeroed."""

    @jit
    def f(x):
        track = x * 2
        track -= track[:, :1]
        return track

    return feed(f, (3, 8))


@must_hit
def mask_value_in_a_tensor_overflows_after_warming(jit):
    f = jit(lambda scores, low: scores.masked_fill(scores > 0, low))
    seen = repeat(lambda: f(randn(9).half(), torch.tensor(-1e4)))
    return seen + [outcome(f, randn(9).half(), torch.tensor(-1e9))]
