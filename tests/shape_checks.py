"""Checks shape rules against torch, at other sizes than the recorded ones.

Run as a script, it takes its calls from torch's own operator samples, forward and backward. That needs
`expecttest`, and a few minutes:

    python tests/shape_checks.py [part of a name ...]
"""

import collections
import itertools
import random
import sys
import warnings

import torch

from jitspec.core import shapes, sizes
from jitspec.core.tensor_spec import TensorSpec, extent, significant_strides
from jitspec.host import torch_private

STEPS, VISITS = 12, 3  # of the random walk through the sizes: it runs torch after each `STEPS` steps


class Calls(torch_private.DispatchMode):
    """Collects the operators that a function dispatches, with specs in the place of tensors."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = op, *map_leaves((args, kwargs or {}), torch.Tensor, lambda x: TensorSpec.of(x, grad=False))
        result = op(*args, **(kwargs or {}))
        self.found.setdefault(repr(call), call)
        return result


def calls_of(function):
    mode = Calls()
    mode.install()
    try:
        function()
    finally:
        mode.uninstall()
    return mode.found


def map_leaves(tree, kind, change):
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)) and not isinstance(tree, TensorSpec):
        return (list if isinstance(tree, list) else tuple)(map_leaves(item, kind, change) for item in tree)
    return tree


def leaves(tree, kind):
    found = []
    map_leaves(tree, kind, found.append)
    return found


def may_vary(kind):
    return kind.kind() in ("SymIntType", "NumberType") or any(map(may_vary, kind.containedTypes()))


def generalise(op, args, kwargs, shares, integers):
    """With `shares`, equal numbers become one variable. With `integers`, SymInts and Scalars vary too."""
    variables = {}

    def variable(number, low):
        key = number if shares and number >= 2 else object()
        return variables.setdefault(key, sizes.Variable(f"n{len(variables)}", number, low)).size

    def general_spec(spec):
        shape = tuple(variable(n, 2) if n >= 2 else n for n in spec.shape)
        try:
            strides = shapes.dense_like(shape, spec).strides
        except shapes.NoRule:
            strides = tuple(variable(stride, 2) if stride >= 2 else stride for stride in spec.strides)
        return spec._replace(shape=shape, strides=strides)

    def general(parameter, arg):
        if integers and may_vary(parameter.real_type):
            return map_leaves(
                arg, int, lambda n: variable(n, None) if type(n) is int and abs(n) < 1000 else n
            )
        return map_leaves(arg, TensorSpec, general_spec)

    parameters = op._schema.arguments
    args = tuple(map(general, parameters, args))
    kwargs = {p.name: general(p, kwargs[p.name]) for p in parameters if p.name in kwargs}
    return args, kwargs, list(variables.values())


def run(op, args, kwargs):
    """Tensors of integers hold 0, or else 1, since they may be indices or divisors."""
    for fill in (0, 1):

        def tensor(spec, fill=fill):
            value = 0.5 if spec.dtype.is_floating_point else fill or spec.dtype is torch.bool
            memory = torch.full((extent(spec.shape, spec.strides),), value, dtype=spec.dtype)
            return memory.as_strided(spec.shape, spec.strides)

        real_args, real_kwargs = map_leaves((args, kwargs), TensorSpec, tensor)
        try:
            results = op(*real_args, **real_kwargs)
        except (RuntimeError, IndexError, ValueError):
            if fill:
                raise
        else:
            return leaves(results, (torch.Tensor, type(None)))


def walk(variables, conditions, rng):
    """Yields values that meet the conditions, starting from the hints."""
    values = {variable: variable.hint for variable in variables}
    free = [variable for variable in variables if variable not in conditions.solved]
    known = [c for c in conditions.added if not any(v.from_data for v in sizes.variables_in(c.size))]
    for step in range(1, STEPS * VISITS + 1) if free else ():
        chosen = rng.choice(free)
        number = rng.choice([chosen.hint * 2, chosen.hint + rng.randint(-4, 4), rng.randint(-3, 9), 2, 17])
        moved = [v for v in free if v.hint == chosen.hint] if rng.random() < 0.3 else [chosen]
        trial = {**values, **dict.fromkeys(moved, number)}
        try:
            trial.update({v: sizes.evaluate(conditions.solved[v], trial) for v in variables if v not in free})
            if all(v.low is None or trial[v] >= v.low for v in variables) and all(
                c.holds(trial) for c in known
            ):
                values = trial
        except ZeroDivisionError:
            pass
        if step % STEPS == 0 and any(values[variable] != variable.hint for variable in variables):
            yield values


def compare(op, layouts, results, values):
    values = dict(values)
    for layout, result in zip(layouts, results, strict=True):
        assert (layout is None) == (result is None)
        if result is None:
            continue
        for size, found in zip(layout.shape, result.shape, strict=True):
            if any(variable.from_data for variable in sizes.variables_in(size)):
                values.setdefault(size.variable, found)
        shape, strides, shift, _ = sizes.map_sizes(layout, lambda size: sizes.evaluate(size, values))
        assert tuple(shape) == result.shape, f"shape {shape}, torch has {result.shape}"
        if result.numel():
            expected = significant_strides(shape, result.stride())
            assert significant_strides(shape, strides) == expected, f"{strides}, torch has {result.stride()}"
            assert not op.is_view or shift == result.storage_offset(), f"shift {shift}"


def check(op, args, kwargs, rng):
    """Returns at how many other sizes the rule was checked. Raises `NoRule` if it does not cover the call."""
    try:
        recorded = [x if x is None else TensorSpec.of(x) for x in run(op, args, kwargs)]
    except (RuntimeError, IndexError, ValueError):  # it needs particular values
        return 0
    visits = 0
    for shares, integers in ((False, False), (True, True), (False, True)):
        from_data = []

        def new_variable(found, from_data=from_data):
            from_data.append(sizes.Variable("d", found, low=0, from_data=True))
            return from_data[-1].size

        with sizes.Conditions() as conditions:
            general_args, general_kwargs, variables = generalise(op, args, kwargs, shares, integers)
            layouts = shapes.infer(op, general_args, general_kwargs, recorded, new_variable)
        for values in walk(variables, conditions, rng):
            call = sizes.map_sizes((general_args, general_kwargs), lambda n, v=values: sizes.evaluate(n, v))
            if any(extent(x.shape, x.strides) > 1 << 18 for x in leaves(call, TensorSpec)):
                continue
            try:
                results = run(op, *call)
                if all(variable.hint >= 2 for variable in from_data):  # else it is pinned
                    compare(op, layouts, results, values)
            except Exception as error:
                message = f"{op}{args, kwargs} at {call}: {str(error).splitlines()[:1]}"
                raise AssertionError(message) from error
            visits += 1
    return visits


def is_checked(op, args, kwargs):
    is_plain = all(spec.is_plain for spec in leaves((args, kwargs), TensorSpec))
    needs_values = torch_private.name_of(op).startswith("masked_scatter")  # enough of them for its mask
    return is_plain and not needs_values and "inplace_view" not in torch_private.signature(op).tags


def with_backward(function, *args, **kwargs):
    results = [x for x in leaves(function(*args, **kwargs), torch.Tensor) if x.requires_grad]
    torch.autograd.backward(results, [torch.ones_like(x) for x in results])


def sample_calls(info, count=12):
    """The calls of some of an operator's samples. Every other sample has its dimensions in reverse order."""
    dtype = next((d for d in (torch.float32, torch.int64) if d in info.supported_dtypes("cpu")), None)
    needs_grad = info.supports_autograd and dtype is torch.float32
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype, needs_grad), 200)) if dtype else []
    for number, sample in enumerate(random.Random(0).sample(samples, min(count, len(samples)))):
        x = sample.input
        if number % 2 and type(x) is torch.Tensor and x.layout is torch.strided and x.dim() > 1:
            order = [0, 2, 3, 1] if x.dim() == 4 else list(reversed(range(x.dim())))
            x = x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])
        try:
            yield from calls_of(lambda x=x, s=sample: with_backward(info.op, x, *s.args, **s.kwargs)).items()
        except Exception:  # such as a view that the new strides do not allow
            continue


def main(names):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rng, seen, without_rule = random.Random(0), set(), set()
    visits, failures = collections.Counter(), collections.Counter()
    for info in op_db:
        if names and not any(name in info.name for name in names):
            continue
        per_operator = collections.Counter()
        for text, (op, args, kwargs) in sample_calls(info):
            if text in seen or not is_checked(op, args, kwargs):
                continue
            seen.add(text)
            per_operator[op] += 1
            if shapes.rule_for(op) is None:
                without_rule.add(torch_private.name_of(op))
            elif visits[op] < 300 or per_operator[op] <= 1 or info.name == torch_private.name_of(op):
                try:
                    visits[op] += check(op, args, kwargs, rng)
                except Exception as error:
                    failures[op, type(error)] += 1
                    if failures[op, type(error)] <= 2:
                        where = "" if type(error) is AssertionError else f"{text}: "
                        print(f"{type(error).__name__}: {where}{error}", flush=True)
    print("No rule:", *sorted(without_rule))
    print("Never at another size:", *sorted(str(op) for op, count in visits.items() if not count))
    wrong = sum(count for (_, kind), count in failures.items() if kind is not shapes.NoRule)
    print(f"{len(visits)} operators, {visits.total()} runs at other sizes, {wrong} wrong")
    return wrong


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
