"""Damages saved programs at random. Each must give a `ProgramError`, or load and survive being called.

    python tests/corruptions.py 10000 [FIRST_SEED]

A crash, a hang or a run on memory ends the process, and the last line on stderr names the seed.
"""

import collections
import copy
import faulthandler
import functools
import json
import random
import re
import resource
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from saved_models import decoder_arguments, sample_arguments
from torch import nn

import jitspec

MEMORY_BYTES = 3 << 30
SECONDS = 20
ASKS_FOR_MEMORY = re.compile(r"(?<!heap-)allocate|MemoryError")  # to torch, a huge int is "heap-allocated"
NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    64,
    -9,
    2**20,
    2**31 - 1,
    2**31,
    2**32,
    2**40,
    2**62,
    2**63,
    -(2**63),
    2**64,
    10**30,
]
ODDITIES = [
    None,
    True,
    0.5,
    1e308,
    "",
    "..",
    "__class__",
    "\ud800",
    [],
    [[]],
    {},
    {"tuple": []},
    {"tensor": 0},
    {"sum": [[1, "n0", "n0", "n0"]]},
    {"sum": [[-1, "n0"], [20]]},
    {"sum": [[2**31, "n1"]]},
]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(6, 4))
        self.rows = self.table[2:]

    def forward(self, index, x):
        self.table.index_copy_(0, index, x)
        window = self.rows.as_strided((3, 2), (4, 1)).unbind(0)
        return torch.stack(window) * (x.sum().item() ** 2 + 1), self.table[index].gather(
            0, index.expand(2, 2) % 2
        )


def windows(x, n):
    heads = x.as_strided((1, 2, len(x) - 1, 4), (4, 4, 4, 1))
    mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads)
    return mixed[:, :, :n] * n**0.5, x.new_ones(n, len(x)) @ x, x.chunk(2)[0].shape


def originals(root):
    """For each program: its files, and three calls that fit it. Those of a general one differ in size."""
    shutil.copytree(Path(__file__).parent / "data/format1", root / "sample")
    shutil.copytree(Path(__file__).parent / "data/format2-sizes", root / "decoder")
    calls = {
        "sample": [(sample_arguments(), {"scale": 0.5})] * 3,
        "decoder": [(decoder_arguments(n), {}) for n in (5, 2, 19)],
    }
    image = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2)
    )
    for name, module, args in [
        ("image", image, (torch.randn(1, 1, 6, 6),)),
        ("cell", nn.LSTMCell(4, 4), (torch.randn(2, 4), (torch.randn(2, 4), torch.randn(2, 4)))),
        ("lookup", Lookup(), (torch.tensor([1, 4]), torch.randn(2, 4))),
    ]:
        fast = jitspec.jit(module.eval())
        fast(*args)
        jitspec.save(fast, root / name)
        calls[name] = [(args, {})] * 3
    for name, target, arguments in [
        ("any_image", image[:3], lambda n: (torch.randn(n // 3, 1, n, n + 1),)),
        ("windows", windows, lambda n: (torch.randn(n, 4), n // 2)),
    ]:
        fast = jitspec.jit(target)
        for n in (7, 10):
            fast(*arguments(n))
        jitspec.save(fast, root / name)
        calls[name] = [(arguments(n), {}) for n in (10, 6, 41)]
    return [
        ({path.name: path.read_bytes() for path in (root / name).iterdir()}, calls[name]) for name in calls
    ]


def places(data):
    """Every (container, key) in a JSON value."""
    keys = range(len(data)) if type(data) is list else data if type(data) is dict else ()
    return [place for key in keys for place in [(data, key), *places(data[key])]]


def damage_json(text, rng):
    """Keeps the JSON well formed, so that the damage reaches the checks behind the parser."""
    data = json.loads(text)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        if not (everywhere := places(data)):
            break
        container, key = rng.choice(everywhere)
        old, action = container[key], rng.random()
        if action < 0.1:
            del container[key]
        elif action < 0.15 and type(container) is list:
            container.insert(rng.randrange(len(container)), copy.deepcopy(old))
        elif action < 0.3:
            container[key] = copy.deepcopy(rng.choice(ODDITIES + NUMBERS))
        elif type(old) is int:
            container[key] = rng.choice([*NUMBERS, old + 1, old - 1, 2 * old, old + 1, old - 1])
        elif type(old) is bool:
            container[key] = not old
        else:  # something that is valid elsewhere
            alike = [
                c[k] for c, k in everywhere if (k == key if type(key) is str else type(c[k]) is type(old))
            ]
            container[key] = copy.deepcopy(rng.choice(alike))
    return json.dumps(data).encode()


def damage_bytes(data, rng):
    at, noise = rng.randrange(len(data)), rng.randbytes(rng.choice([1, 1, 8]))
    flipped = bytes([data[at] ^ 1 << rng.randrange(8)])
    head = data[:at]
    return rng.choice(
        [head, head + noise + data[at:], head + flipped + data[at + 1 :], noise + data[len(noise) :]]
    )


def damage(files, rng):
    (weights,) = (name for name in files if name != "program.json")
    choice = rng.random()
    if choice < 0.75:
        return {**files, "program.json": damage_json(files["program.json"], rng)}
    if choice < 0.83:
        end = 8 + int.from_bytes(files[weights][:8], "little")
        header = damage_json(files[weights][8:end], rng)
        return {**files, weights: len(header).to_bytes(8, "little") + header + files[weights][end:]}
    name = rng.choice(["program.json", weights])
    return {**files, name: damage_bytes(files[name], rng)}


def outcome(folder, calls):
    try:
        loaded = jitspec.load(folder)
    except jitspec.ProgramError as error:
        assert not ASKS_FOR_MEMORY.search(str(error)), error
        return "refused"
    try:
        for args, kwargs in calls:  # the third call is native
            loaded(*copy.deepcopy(args), **kwargs)
    except jitspec.ProgramError:
        return "loaded, and takes other arguments"
    except (RuntimeError, IndexError, ValueError, TypeError, ArithmeticError) as error:
        assert not ASKS_FOR_MEMORY.search(str(error)), error
        print(f"\n{type(error).__name__}: {error}"[:200], file=sys.stderr)
        return "loaded, and an operator raises"
    return "loaded, and runs"


def main(count, first=0):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    outcomes, report = collections.Counter(), functools.partial(print, end="\r", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as root, torch.no_grad():
        programs = originals(Path(root))
        for seed in range(first, first + count):
            report(f"seed {seed}")
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            rng = random.Random(seed)
            files, calls = rng.choice(programs)
            with tempfile.TemporaryDirectory(dir=root) as folder:
                for name, content in damage(files, rng).items():
                    Path(folder, name).write_bytes(content)
                outcomes[outcome(folder, calls)] += 1
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
