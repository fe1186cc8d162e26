"""State that a call reaches by an indirect route, where a stale trace is the likeliest to run."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import logging
import operator
import random
import re
import struct
import threading
import types
import warnings
import weakref

import numpy as np
import torch
from torch import nn, randn

from .kit import any_path, feed, must_hit, outcome, repeat


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def across(f, *changes):
    """What `f` gives at first, and after each change."""
    seen = feed(f, 3)
    for change in changes:
        change()
        seen += feed(f, 3)
    return seen


def put(obj, name, value):
    return lambda: setattr(obj, name, value)


def store(obj, key, value):
    return lambda: operator.setitem(obj, key, value)


# Attributes


@must_hit
def computed_attribute_name(jit):
    box = Box(which=0, gain0=2.0, gain1=3.0)
    f = jit(lambda x: x * getattr(box, f"gain{box.which}") + getattr(box, "shift", 0))
    return across(f, put(box, "gain0", 5.0), put(box, "which", 1), put(box, "shift", 1))


@must_hit
def slots(jit):
    class Cell:
        __slots__ = ("gain", "h", "shift")

    cell = Cell()
    cell.gain, cell.h = 2, randn(3)

    @jit
    def f(x):
        cell.h = (cell.h * cell.gain + x).tanh() + getattr(cell, "shift", 0)
        return cell.h

    return across(f, put(cell, "gain", 3), put(cell, "shift", 1), lambda: delattr(cell, "shift"))


@must_hit
def descriptors(jit):
    class Scaled:
        factor = 2

        def __get__(self, obj, cls):
            return obj.base * self.factor

    class Model:
        gain = Scaled()
        base = 1

        @functools.cached_property
        def shift(self):
            return self.base + 1

    model = Model()
    f = jit(lambda x: x * model.gain + model.shift)
    changes = put(vars(Model)["gain"], "factor", 4), put(model, "base", 3), put(model, "gain", 7)
    return across(f, *changes, put(model, "shift", 9))


@any_path
def property_written_in_c(jit):
    class Model(Box):
        gain = property(operator.attrgetter("hidden"))

    model = Model(hidden=2)
    return across(jit(lambda x: x * model.gain), put(model, "hidden", 3))


@must_hit
def class_swapped(jit):
    class Double:
        def apply(self, x):
            return x * 2

    class Triple:
        def apply(self, x):
            return x * 3

    class Child(Double):
        pass

    obj = Double()
    changes = put(obj, "__class__", Triple), put(obj, "__class__", Child), put(Child, "__bases__", (Triple,))
    return across(jit(lambda x: obj.apply(x)), *changes)


@must_hit
def class_renamed(jit):
    class Model:
        pass

    return across(jit(lambda x: x * len(Model.__name__)), put(Model, "__name__", "M"))


@must_hit
def dict_of_an_instance_replaced(jit):
    box = Box(gain=2)
    return across(jit(lambda x: x * box.gain), put(box, "__dict__", {"gain": 3}))


@any_path
def new_object_sharing_an_old_dict(jit):
    shared = {"gain": 2}

    class Borg:
        def __init__(self):
            self.__dict__ = shared

    return across(jit(lambda x: x * Borg().gain), store(shared, "gain", 3))


@must_hit
def object_reached_through_an_instance_and_its_class(jit):
    class Model:
        default = randn(3)

    model = Model()
    model.weight = Model.default
    return across(jit(lambda x: x * model.weight + Model.default), put(model, "weight", randn(3)))


@must_hit
def functions_compared(jit):
    class Base:
        def hook(self):
            pass

    def other():
        pass

    box = Box(first=other, second=Base.hook, third=lambda: None)
    f = jit(lambda x: x * (box.second is Base.hook) + (box.third in [box.first]))
    return across(f, put(box, "second", lambda: 0), put(box, "third", other))


@any_path
def tuples_compared_by_identity(jit):
    t = randn(3)
    box = Box(start=(t, t))
    box.now = box.start
    return across(jit(lambda x: x * (box.now is box.start)), put(box, "now", (t, t)))


@must_hit
def enum_member_with_state(jit):
    class Mode(enum.Enum):
        FAST = ([2],)

    Mode.FAST.shift = 1
    f = jit(lambda x: x * Mode.FAST.value[0][0] + Mode.FAST.shift)
    return across(f, put(Mode.FAST, "shift", 5), store(Mode.FAST.value[0], 0, 3))


@must_hit
def match_statement(jit):
    @dataclasses.dataclass
    class Scale:
        by: int

    box = Box(step=Scale(2))

    @jit
    def f(x):
        match box.step:
            case Scale(by):
                return x * by
            case Box(shift=shift):
                return x + shift
        return x

    return across(f, put(box.step, "by", 3), put(box, "step", Box()), lambda: put(box.step, "shift", 2)())


# Containers


@must_hit
def dict_with_keys_as_attributes(jit):
    class Options(dict):
        __getattr__ = dict.__getitem__
        __setattr__ = dict.__setitem__

    options = Options(gain=2, h=randn(3))

    @jit
    def f(x):
        options.h = (options.h + x).tanh() * options.gain
        return options.h

    return [*across(f, store(options, "gain", 3)), options["h"]]


@any_path
def object_with_attributes_as_keys(jit):
    class Options(Box):
        __getitem__ = object.__getattribute__

    options = Options(gain=2)
    return across(jit(lambda x: x * options["gain"]), put(options, "gain", 3))


@must_hit
def dict_subclasses_and_views(jit):
    class Fallback(dict):
        def __missing__(self, key):
            return self["base"]

    table, counts, inner = Fallback(base=2), collections.Counter(a=1), {"c": 1}
    chain, proxy = collections.ChainMap({}, inner), types.MappingProxyType(inner)
    f = jit(lambda x: x * table["gain"] + counts["b"] + chain["c"] + sum(proxy.values()))
    changes = store(table, "base", 3), store(table, "gain", 4), store(counts, "b", 2), store(inner, "d", 3)
    return across(f, *changes, store(chain, "c", 7))


@any_path
def view_of_a_dict_held_outside(jit):
    table = {"a": 1}
    values = table.values()
    return across(jit(lambda x: x * sum(values)), store(table, "b", 2))


@any_path
def mapping_that_hands_out_its_list_of_keys(jit):
    class Options(Box):
        def keys(self):
            return self.names

        def __getitem__(self, name):
            return 2

    options = Options(names=["a"])
    return across(jit(lambda x: x * len({**options})), lambda: options.names.append("b"))


@must_hit
def sets(jit):
    flags = {"double"}
    f = jit(lambda x: x * (2 if "double" in flags else 1) + ("shift" in flags))
    return across(f, lambda: flags.add("shift"), flags.clear)


@any_path
def objects_in_a_frozen_set(jit):
    box = Box(gain=2)
    boxes = frozenset([box])
    return across(jit(lambda x: x * sum(each.gain for each in boxes)), put(box, "gain", 3))


@any_path
def subclasses_of_values(jit):
    class Name(str):
        pass

    class Array(np.ndarray):
        pass

    box = Box(name=Name("a"), array=np.zeros(2).view(Array))
    seen = across(jit(lambda x: x * ord(box.name[0])), put(box, "name", Name("b")))
    return seen + across(jit(lambda x: x * box.array.shape[0]), put(box, "array", np.zeros(3).view(Array)))


@must_hit
def order_of_written_keys(jit):
    table = {"a": 0}

    @jit
    def f(x):
        table["b"], table["a"] = x + 1, x + 2

    feed(f, 3)
    table.clear()
    return [*feed(f, 3), table]


@must_hit
def window_in_a_deque(jit):
    window = collections.deque(maxlen=3)

    @jit
    def f(x):
        window.append(x)
        return torch.stack(list(window)).mean(0)

    return across(f, window.clear)


# Iterators and generators


@must_hit
def generators_made_in_the_call(jit):
    box = Box(gains=[1, 2])

    def terms(x):
        for gain in box.gains:
            yield x * gain

    return across(jit(lambda x: sum(terms(x))), store(box.gains, 0, 5), lambda: box.gains.append(3))


@any_path
def iterators_held_outside(jit):
    class Stream:
        def __init__(self):
            self.numbers = itertools.count()

        def __iter__(self):
            return self.numbers

    def first(numbers):
        for number in numbers:
            return number

    sources = itertools.count(), iter(range(99)), (i for i in range(99)), Stream()
    nested = [iter(range(99))]
    seen = [feed(jit(lambda x, source=source: x * first(source)), 3) for source in sources]
    return [*seen, feed(jit(lambda x: x * next(zip(*nested, strict=False))[0]), 3)]


@must_hit
def lists_that_only_a_lazy_builtin_looks_into(jit):
    boxes = [Box(items=[1]), Box(items=[])]

    def flattened():
        yield from itertools.chain.from_iterable(box.items for box in boxes)

    def updated():
        table = {}
        table.update(box.items[:1] * 2 or pair for box in boxes)
        return table

    pair = [5, 5]
    readers = [
        lambda: len(list(filter(lambda box: box.items, boxes))),
        lambda: len([*itertools.chain.from_iterable(box.items for box in boxes)]),
        lambda: tuple(map(len, (box.items for box in boxes)))[1],
        lambda: [size for _, size in enumerate(map(len, (box.items for box in boxes)))][1],
        lambda: len(list(flattened())),
        lambda: sum(updated().values()),
    ]
    functions = [jit(lambda x, read=read: x * read()) for read in readers]
    return across(lambda x: [f(x) for f in functions], store(pair, 1, 6), lambda: boxes[1].items.append(2))


@must_hit
def state_copied_by_a_constructor(jit):
    class Frozen(tuple):
        def __init__(self, items):
            self.note = None

    class Items(list):
        def __new__(cls, items):
            return super().__new__(cls)

    box, items, inner = Box(gain=2), [2], functools.partial(lambda gain: gain, gain=2)
    readers = [
        lambda: Frozen(items)[0],
        lambda: Items(items)[0],
        lambda: functools.partial(inner)(),
        lambda: copy.copy(box).gain,
        lambda: copy.deepcopy([box, items])[1][0] + copy.deepcopy(box).gain,
    ]
    functions = [jit(lambda x, read=read: x * read()) for read in readers]
    changes = store(items, 0, 3), store(inner.keywords, "gain", 3), put(box, "gain", 3)
    return across(lambda x: [f(x) for f in functions], *changes)


# Functions


@must_hit
def partials(jit):
    def scale(x, gain, shift=0):
        return x * gain + shift

    box = Box(step=functools.partial(scale, gain=2))
    changes = store(box.step.keywords, "shift", 1), put(box, "step", functools.partial(torch.mul, other=3))
    return across(jit(lambda x: box.step(x)), *changes)


@must_hit
def defaults_code_and_attributes_of_a_function(jit):
    def scale(x, gain=2, *, shift=0):
        return x * gain + shift + scale.extra

    def other(x, gain=2, *, shift=0):
        return x * gain - shift - scale.extra

    scale.extra = 0
    changes = (
        put(scale, "__defaults__", (3,)),
        store(scale.__kwdefaults__, "shift", 1),
        put(scale, "extra", 2),
    )
    return across(jit(scale), *changes, put(scale, "__code__", other.__code__))


@must_hit
def state_read_after_a_recursive_call(jit):
    def total(box):
        return (total(box.inner) if box.inner else 0) + box.gain

    box = Box(inner=Box(inner=None, gain=1), gain=2)
    return across(jit(lambda x: x * total(box)), put(box, "gain", 3))


@must_hit
def table_keyed_by_functions(jit):
    first, second = (lambda: 1), (lambda: 2)
    box, table = Box(key=first), {first: 2, second: 3}
    return across(jit(lambda x: x * table[box.key]), store(table, first, 4), put(box, "key", second))


@must_hit
def closures_of_one_function(jit):
    def scaler(gain):
        return lambda x: x * gain

    box = Box(step=scaler(2))
    changes = put(box, "step", scaler(3)), lambda: put(box.step.__closure__[0], "cell_contents", 4)()
    return across(jit(lambda x: box.step(x)), *changes)


@must_hit
def memoized_function_cleared(jit):
    box = Box(gain=2)
    table = functools.lru_cache(lambda n: torch.arange(n) * box.gain)
    return across(jit(lambda x: x + table(3)), put(box, "gain", 3), table.cache_clear)


@must_hit
def harmless_python(jit):
    active, logger = contextvars.ContextVar("active", default=False), logging.getLogger("quiet")
    box, local = Box(gain=2), threading.local()
    reference = weakref.ref(box)

    def scale(x, gain=1):
        return x * gain * active.get()

    @jit
    def f(x):
        logger.debug("scaling %s", x.shape)
        token = active.set(True)
        try:
            with torch.profiler.record_function("scale"), torch.no_grad():
                count = len(inspect.signature(scale).parameters)
                return scale(x, reference().gain) * count + getattr(local, "shift", 0)
        finally:
            active.reset(token)

    return across(f, put(box, "gain", 3), put(local, "shift", 1))


@must_hit
def warning_silenced_inside(jit):
    @jit
    def f(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("old", DeprecationWarning, stacklevel=1)
            return x + 1

    with warnings.catch_warnings(record=True, action="always") as caught:
        return [feed(f, 3), len(caught), warnings.filters[0][0]]


@any_path
def composite_operator_that_reads_python_state(jit):
    box, library = Box(gain=2), torch.library.Library("conformance", "FRAGMENT")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * box.gain, "CompositeImplicitAutograd")
    seen = across(jit(lambda x: torch.ops.conformance.scale(x)), put(box, "gain", 3))
    library._destroy()
    return seen


# What C code sees


@any_path
def state_in_c_extensions(jit):
    stream, generator, buffer, array = random.Random(0), np.random.default_rng(0), bytearray(1), np.ones(1)
    readers = stream.random, generator.random, lambda: struct.unpack("B", buffer)[0], lambda: float(array[0])
    changes = store(buffer, 0, 2), store(array, 0, 3)
    functions = [jit(lambda x, read=read: x * read()) for read in readers]
    return across(lambda x: [f(x) for f in functions], *changes)


@any_path
def attributes_read_by_builtins(jit):
    box = Box(gain=2, inner=Box(gain=2))
    readers = [
        lambda: int("{.gain}".format(box)),  # noqa: UP032
        lambda: int(f"{box.gain}"),
        lambda: int(f"{[box][0].gain}"),
        lambda: int("{b.gain}".format_map({"b": box})),
        lambda: int(next(map(str.format, ["{0.gain}"], [box]))),
        lambda: operator.attrgetter("gain")(box),
        lambda: operator.methodcaller("__getattribute__", "gain")(box),
        lambda: next(map(getattr, [box], ["gain"])),
        lambda: eval("box.gain", {"box": box}),
        lambda: weakref.proxy(box).gain,
        lambda: box.__reduce_ex__(2)[2]["gain"],
    ]
    functions = [jit(lambda x, read=read: x * read()) for read in readers]
    return across(lambda x: [f(x) for f in functions], put(box, "gain", 3))


@any_path
def addresses(jit):
    readers = id, hash, repr, str, lambda o: f"{o}", lambda o: "%s" % o, lambda o: o.__hash__()  # noqa: UP031
    seen = []
    for read in readers:
        f = jit(lambda x, obj, read=read: (x + 1, read(obj)))
        for obj in Box(), Box():
            seen += repeat(lambda f=f, obj=obj, read=read: f(randn(3), obj)[1] == read(obj), 4)
    f, tensors = jit(lambda x: hash(x)), [randn(3) for _ in range(5)]
    return seen + [f(x) == hash(x) for x in tensors]


@any_path
def subclasses_listed(jit):
    class Base:
        pass

    made = []
    f = jit(lambda x: x * len(type.__subclasses__(Base)))
    return across(f, lambda: made.append(type("Child", (Base,), {})))


@any_path
def tensor_values_converted_by_special_methods(jit):
    class Count:
        def __init__(self, x):
            self.x = x

        def __len__(self):
            return int((self.x > 0).sum())

        __index__ = __len__

    readers = len, bool, lambda c: [4, 5, 6, 7][c], lambda c: 2 if c else 1, lambda c: len("a" * c)
    return [feed(jit(lambda x, read=read: x * read(Count(x))), 3) for read in readers]


@must_hit
def regular_expression_replaced(jit):
    box = Box(pattern=re.compile("a+"))
    return across(jit(lambda x: x * box.pattern.match("aab").end()), put(box, "pattern", re.compile("a+b")))


@must_hit
def arrays_made_in_the_call(jit):
    box = Box(base=2.0)

    def f(x):
        table = torch.from_numpy(box.base ** np.arange(3)).add_(1)
        return x * table + torch.as_tensor(np.zeros(3)), table

    return across(jit(f), put(box, "base", 3.0))


@any_path
def arrays_that_share_memory_with_tensors(jit):
    def local(x):
        array = np.zeros(3, np.float32)
        tensor = torch.from_numpy(array)
        array[0] = 1
        tensor += x
        return tensor, float(array[1])

    def outside(array, convert):
        convert(array).add_(1)
        return convert(array) * 2

    seen = feed(jit(local), 3)
    for convert in torch.from_numpy, torch.as_tensor, torch.Tensor, torch.tensor:
        f, array = jit(outside), np.zeros(3, np.float32)
        seen += [repeat(lambda f=f, array=array, convert=convert: f(array, convert)), array]
    return seen


# Exceptions, and hits that are abandoned


@any_path
def failing_operator_caught(jit):
    @jit
    def f(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            return matrix * 0

    return [f(torch.eye(2) * sign) for sign in [1] * 5 + [-1] * 5 + [1] * 5]


@any_path
def failure_after_writes_and_draws(jit):
    box = Box(total=torch.zeros(3), last=None)

    @jit
    def f(x, index):
        box.total += x + torch.rand(3)
        box.last = x
        return x[index]

    seen = []
    for index in [0] * 5 + [7, 1, 7, 2]:
        seen += [outcome(f, randn(3), torch.tensor([index])), box.total.clone(), box.total._version, box.last]
    return seen


@any_path
def branch_after_writes_and_draws(jit):
    generator, norm = torch.Generator().manual_seed(0), nn.BatchNorm1d(3)

    @jit
    def f(x):
        x.mul_(2)
        y = norm(x + torch.rand(3, generator=generator) + torch.rand(3))
        return y + 1 if x.sum() > 0 else y - 1

    with torch.no_grad():
        return [feed(f, (2, 3)), feed(f, (2, 3)), dict(norm.state_dict()), generator.get_state()]


# Floats that vary

HALF = 0.5


@any_path
def varying_float_that_is_also_a_constant(jit):
    box = Box(gain=0.75)

    def f(x, t, default=0.125):
        return x * t + 0.25 + HALF + box.gain + default

    shared = [0.25, HALF, box.gain, 0.125]
    seen = []
    for first in shared:
        fast = jit(f)
        seen += [fast(randn(3), t) for t in (1.5, 2.5, 3.5, first, first, first, 4.5, 5.5, 6.5)]
    return seen


@any_path
def varying_float_put_to_other_uses(jit):
    uses = [
        lambda x, t: x[: int(t)],
        lambda x, t: x * max(t, 2.0),
        lambda x, t: x * (t > 2),
        lambda x, t: x * len(str(t)),
        lambda x, t: x * {1.5: 2}.get(t, 3),
        lambda x, t: x.abs() ** t,
        lambda x, t: t**x + t / x + (t - x),
        lambda x, t: x.clamp(-t, t),
        lambda x, t: torch.add(x, t, alpha=t),
        lambda x, t: torch.arange(t),
        lambda x, t: torch.tensor([t, 2 * t]),
        lambda x, t: nn.functional.dropout(x, t / 10),
        lambda x, t: x * (1 / (t - 2.5)),
        lambda x, t: x * (t - 2) ** 0.5,
        lambda x, t: (x * t, t, [t + 1]),
    ]
    values = [0.5 * step for step in range(1, 10)]
    return [[outcome(f, randn(3), t) for t in values] for f in map(jit, uses)]


# Results


@must_hit
def attributes_set_on_tensors(jit):
    @jit
    def f(x):
        y = x + 1
        x.note, y.note = "seen", [x]
        return y

    def look(x):
        return f(x).note[0] is x, x.note

    return feed(look, 3)


@must_hit
def cpu_made_the_default_device_inside(jit):
    @jit
    def f(x):
        with torch.device(x.device):
            return nn.functional.relu(x) + torch.ones(3)

    return feed(f, 3)


@must_hit
def results_that_refer_to_each_other(jit):
    @jit
    def f(x):
        parent = Box(value=x + 1)
        parent.child = Box(parent=parent, weak=weakref.ref(parent), queue=collections.deque([x], 2))
        return parent

    def look(x):
        parent = f(x)
        child = parent.child
        return parent.value, child.parent is parent, child.weak() is parent, list(child.queue)

    return feed(look, 3)
