"""Random programs with state, in-place writes and backward passes, run eagerly and jitted.

`python tests/stateful_programs.py SECONDS [FIRST_SEED]` fuzzes for that long, and prints each finding as a
shrunk program. `stateful_grammar.py` has the templates, and `stateful_world.py` runs and observes one side.
"""

import collections
import dataclasses
import os
import random
import re
import sys
import tempfile
import time
import warnings
from typing import NamedTuple

import numpy as np
import torch
from checks import entries
from stateful_grammar import FunctionWriter, ScriptWriter, Step, variables
from stateful_world import BROKEN_VIEW, EXCEPTION, World, overlap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jitspec

CALLS = 20
WHOLE_STEPS = range(70, 100)  # in each hundred seeds, those whose function ends in a whole training step
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-3}  # relative to a tensor's largest element
NOISE = {torch.float64: 1e-11, torch.float32: 1e-5}  # far more than rounding, far less than the tolerance
NOISY_RUNS = 12
LARGEST = 1e4  # a script ends when a value has grown past this


@dataclasses.dataclass(frozen=True)
class Program:
    dtype: torch.dtype
    training: bool  # whether leaves require grad
    warmup: int | None
    statements: list[str] = dataclasses.field(default_factory=list)
    results: list[str] = dataclasses.field(default_factory=list)
    calls: list[list[Step]] = dataclasses.field(default_factory=list)

    def function_source(self):
        body = [*self.statements, f"return [{', '.join(self.results)}]"]
        return "\n    ".join(["def f(x, y, t):", *body])

    def __str__(self):
        settings = f"# dtype={self.dtype}, training={self.training}, warmup={self.warmup}"
        calls = ["\n".join(step.source for step in call) for call in self.calls]
        return "\n\n".join([f"{settings}\n{self.function_source()}", *calls])


class Finding(NamedTuple):
    program: Program  # with only the steps that ran; the last one shows the difference
    kind: str
    subject: str
    eager: object
    jitted: object

    def __str__(self):
        return f"{self.program}\n\n{self.kind} of {self.subject}\neager: {self.eager}\njitted: {self.jitted}"


def generate(seed):
    rng = random.Random(seed)
    program = Program(
        dtype=torch.float32 if rng.random() < 0.2 else torch.float64,
        training=rng.random() < 0.75,
        warmup=rng.choice([0, 0, 0, None]),
    )
    function, script = FunctionWriter(rng), ScriptWriter(rng, program.training)

    def runs(statements, results):
        world = World(dataclasses.replace(program, statements=statements, results=results))
        return not any(world.run(step)[EXCEPTION] for step in script.trial())

    # Random writes mostly break one of autograd's rules, and a call that raises is never a hit.
    for _ in range(rng.randint(3, 12)):
        statements = [*function.statements, function.statement()]
        if runs(statements, variables(statements)) or rng.random() < 0.03:
            function.statements = statements
    if program.training and seed % 100 in WHOLE_STEPS:
        function.statements += function.training_step()
        script.suit_training_step()
    results = function.results()
    calls = script.calls(CALLS, len(results))
    return dataclasses.replace(program, statements=function.statements, results=results, calls=calls)


# Comparing


def run_eagerly(program):
    """The program without the steps that cannot be compared, and the facts after each of the others."""
    world, calls, expected = World(program), [], []
    for call in program.calls:
        calls.append([])
        for step in call:
            # With jit a private view need not be a view, which changes what a write does to its history.
            # So such a write can only come last, and only to show that it works if it does in eager.
            is_private = step.changes and world.is_private_view(step.changes)
            if is_private and (step.checked or step is not program.calls[-1][-1]):
                continue
            facts = world.run(step)
            if is_private and facts[EXCEPTION]:
                break
            if facts.get(BROKEN_VIEW) or not all(map(_is_moderate, facts.values())):
                return dataclasses.replace(program, calls=calls), expected
            calls[-1].append(step)
            expected.append(facts)
            if facts[EXCEPTION]:
                break
    return dataclasses.replace(program, calls=calls), expected


def _is_moderate(fact):
    return not isinstance(fact, np.ndarray) or np.abs(fact).max(initial=0) < LARGEST


def _agree(want, got, dtype):
    if not isinstance(want, np.ndarray):
        return want == got
    if not isinstance(got, np.ndarray) or got.shape != want.shape:
        return False
    return np.abs(got - want).max(initial=0) <= TOLERANCE[dtype] * np.abs(want).max(initial=1)


def first_difference(program, counts):
    """Run both sides. Adds the paths that the jitted calls took to `counts`."""
    program, expected = run_eagerly(program)
    jitspec.clear()  # scan's entries outlive a program
    world, expected = World(program, jitted=True), iter(expected)
    for number, call in enumerate(program.calls):
        for position, step in enumerate(call):
            before = jitspec.stats(world.function)
            want, got = next(expected), world.run(step)
            _count_path(world.function, before, counts)
            for key, fact in want.items():
                if not _agree(fact, got.get(key), program.dtype):
                    so_far = dataclasses.replace(
                        program, calls=[*program.calls[:number], call[: position + 1]]
                    )
                    jitted = repr(world.error) if key == EXCEPTION and got[key] else got.get(key)
                    return Finding(so_far, *key, eager=fact, jitted=jitted)
    return None


def _count_path(function, before, counts):
    after = jitspec.stats(function)
    counts["calls"] += after != before
    if after.hits > before.hits:
        native = max(entries(function), key=lambda entry: entry.last_used).native
        counts["hits"] += 1
        counts["native"] += bool(native and native.groups)
        counts["with a compiled backward pass"] += bool(native and native.backward)


# Differences that the contract allows


class Noise(TorchDispatchMode):
    """Rounds each result differently, and notices writes whose result torch leaves undefined."""

    def __init__(self, size, seed):
        super().__init__()
        self._size, self._generator = size, torch.Generator().manual_seed(seed)
        self.saw_undefined_write = self.summed_unlike_gradients = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        if operator.is_view:
            return results
        operands = _tensors_in((args, kwargs))
        if operator is torch.ops.aten.add.Tensor and torch._C._current_graph_task_id() >= 0:
            self.summed_unlike_gradients |= len({operand.stride() for operand in operands}) > 1
        for result in _tensors_in(results):
            if any(result is operand for operand in operands):
                self.saw_undefined_write |= _is_undefined_write(result, operands)
            if result.is_floating_point() and not _repeats_elements(result):
                noise = torch.randn(result.shape, dtype=result.dtype, generator=self._generator)
                result.mul_(1 + self._size * noise)
        return results


def _tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _repeats_elements(tensor):
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _is_undefined_write(target, operands):
    """Torch raises for these only where the overlap is cheap to see."""
    shifted = [each for each in operands if overlap(target, each) and not target.is_set_to(each)]
    return bool(shifted) or _repeats_elements(target)


def is_allowed(finding):
    """Whether eager's own answer is undefined, or depends on rounding, as at a tie or near a pole."""
    program = finding.program

    def answer(noise):
        with noise:
            world = World(program)
            facts = [world.run(step) for call in program.calls for step in call]
        return facts[-1].get((finding.kind, finding.subject))

    # Torch takes some other paths under a dispatch mode, so the answer to compare with is got under one too.
    silence = Noise(size=0, seed=0)
    exact = answer(silence)
    if finding.kind == "gradient strides" and silence.summed_unlike_gradients:
        return True  # a sum is laid out like its first term, and the order of a sum's terms is free
    noisy = (answer(Noise(NOISE[program.dtype], seed)) for seed in range(NOISY_RUNS))
    return silence.saw_undefined_write or not all(_agree(exact, each, program.dtype) for each in noisy)


def check(seed, counts):
    """The first difference from eager in one program, or None."""
    with warnings.catch_warnings(action="ignore"):
        finding = first_difference(generate(seed), counts)
        if finding and is_allowed(finding):
            counts["allowed"] += 1
            return None
    return finding


# Shrinking


def _without(items, index):
    return items[:index] + items[index + 1 :]


def _replaced(items, index, item):
    return [*items[:index], item, *items[index + 1 :]]


def _renamed(lines, old, new):
    return [re.sub(rf"\b{old}\b", new, line) for line in lines]


def _fewer_calls(program):
    calls = program.calls
    if len(calls) > 2:
        yield {"calls": [calls[-1], calls[-1]]}
        yield {"calls": [calls[0], calls[-1]]}
    if len(calls) > 4:
        yield {"calls": calls[len(calls) // 2 :]}
    for index in range(len(calls) - 1):
        yield {"calls": _without(calls, index)}


def _simpler_function(program):
    statements, results = program.statements, program.results
    for index, result in enumerate(results):
        if result != "None":  # which keeps the others in the places where the script looks for them
            yield {"results": _replaced(results, index, "None")}
    for index in reversed(range(len(statements))):
        yield {"statements": _without(statements, index)}
        if assignment := re.fullmatch(r"(v\d+) = (.*)", statements[index]):
            variable, expression = assignment.groups()
            for operand in dict.fromkeys(re.findall(r"\b(?:v\d+|x|y|s\.w)\b", expression)):
                yield {
                    "statements": _renamed(_without(statements, index), variable, operand),
                    "results": _renamed(results, variable, operand),
                }


def _fewer_steps(program):
    for number, call in enumerate(program.calls):
        for index in reversed(range(1, len(call))):  # the first one begins the call
            yield {"calls": _replaced(program.calls, number, _without(call, index))}


def shrink(finding):
    """A smaller program with the same kind of difference."""
    with warnings.catch_warnings(action="ignore"):
        smallest = finding
        for simplifications in (_fewer_calls, _simpler_function, _fewer_steps):
            smallest = _simplify(smallest, simplifications)
        return finding if is_allowed(smallest) else smallest


def _simplify(finding, simplifications):
    for change in simplifications(finding.program):
        smaller = first_difference(dataclasses.replace(finding.program, **change), collections.Counter())
        if smaller and smaller.kind == finding.kind:
            return _simplify(smaller, simplifications)
    return finding


def fuzz(seconds, first_seed):
    counts, kinds = collections.Counter(), collections.Counter()
    seed, end = first_seed, time.monotonic() + seconds
    while time.monotonic() < end:
        print(seed, end="\r", file=sys.stderr)  # for when the process dies
        if finding := check(seed, counts):
            kinds[finding.kind] += 1
            print(f"# Seed {seed}\n{shrink(finding)}\n", flush=True)
        seed += 1
    print(f"{seed - first_seed} programs, {counts['calls']} calls")
    for path in ("hits", "native", "with a compiled backward pass"):
        print(f"{counts[path] / counts['calls']:.0%} {path}")
    print(f"{counts['allowed']} differences put down to rounding or undefined writes")
    print(f"{kinds.total()} findings", dict(kinds))
    return kinds.total()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JITSPEC_CACHE_DIR"] = folder
        findings = fuzz(seconds=float(sys.argv[1]), first_seed=int(sys.argv[2]) if len(sys.argv) > 2 else 0)
    sys.exit(1 if findings else 0)
