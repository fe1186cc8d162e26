"""One of each thing that users pickle. Run with version 0.1.0, this file wrote `data/pickles`.

Never write those files again: every later release must open them as they are.
"""

import collections
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree

import jitspec

FOLDER = Path(__file__).parent / "data/pickles"
X = torch.linspace(-1, 1, 6).view(3, 2)
PRECISION = jitspec.Precision(torch.bfloat16, output_dtype=torch.float32, cast_inputs=True)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    gain: float


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


class Box:
    def __init__(self, content):
        self.content = content


_pytree.register_pytree_node(Box, lambda box: ([box.content], "box"), lambda items, _: Box(*items))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2).requires_grad_(False)
        self.register_buffer("total", torch.zeros(3, 2))

    def forward(self, x):
        return self.total.add_(self.layer(x)) * 2

    def project(self, x):
        return self.layer(x)

    @jitspec.jit(maxsize=5)
    def decorated(self, x):
        return self.layer(x) + 1


def double(x):
    return x * 2


@jitspec.jit
def triple(x):
    return x * 3


def fixed(module):
    """The module, with weights that do not depend on torch's RNG."""
    for weight in module.parameters():
        weight.data.copy_(torch.arange(weight.numel()).view_as(weight).cos())
    return module


def callables(folder):
    """Each takes `X`."""
    recorded = jitspec.jit(fixed(Accumulator()))
    recorded(X)
    jitspec.save(recorded, folder)
    loaded = jitspec.load(folder)
    loaded(X)  # so that its state differs from the file's
    return {
        "module": jitspec.jit(fixed(Accumulator()), backend="replay", warmup=2, maxsize=7, strict=True),
        "precision": jitspec.jit(fixed(nn.Linear(2, 2)), precision=PRECISION),
        "child": nn.Sequential(jitspec.jit(fixed(nn.Linear(2, 2))), nn.Tanh()),
        "forward": jitspec.jit(fixed(Accumulator())).forward,
        "bound": jitspec.jit(fixed(Accumulator()).project, backend="native", precision=PRECISION),
        "decorated method": fixed(Accumulator()).decorated,
        "function": jitspec.jit(double, maxsize=3),
        "decorated function": triple,
        "builtin": jitspec.jit(torch.tanh),
        "loaded": loaded,
        "RNN": fixed(jitspec.nn.RNN(2, 2, nonlinearity="relu")),
        "GRU": fixed(jitspec.nn.GRU(2, 2, bidirectional=True)),
        "LSTM": jitspec.jit(fixed(jitspec.nn.LSTM(2, 2, num_layers=2))),
    }


def values():
    """Each compares by value."""
    of, row = jitspec.ArgumentSpec.of, torch.ones(1, 8)[:, :2]
    return {
        "precision": PRECISION,
        "stats": jitspec.Stats(1, 2, 3, 4, 5),
        "tensor spec": jitspec.TensorSpec.of(nn.Parameter(X.t())),
        "no arguments": of(),
        "tensors": of(X, (X.t(), [row]), mask=X > 0),
        "constants": of(1, -0.0, "a", None, True, torch.float16, slice(1, 2), X.shape, (1, 2), kind=int),
        "containers": of({"a": X, 2: ()}, {}, {1}, collections.OrderedDict(b=1), collections.deque([X + 1])),
        "records": of(Pair(X, 1), Batch(X + 1, 0.5), Slotted(X + 2)),
        "pytree": of(Box(X)),
        "others": of(np.zeros((2, 3), np.float32), np.float32(2), nn.Tanh()),
    }


def errors():
    return [jitspec.FallbackError("it prints"), jitspec.ProgramError("it is damaged")]


def write(folder, scratch):
    stored = {"callables": callables(scratch), "values": values(), "errors": errors()}
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored))
    torch.save(stored, folder / "objects.pt")
    torch.save({"precision": PRECISION, "stats": values()["stats"]}, folder / "checkpoint.pt")
