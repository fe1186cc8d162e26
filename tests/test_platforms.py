"""Syntax that each Python compiles in its own way, and platforms on which jitspec cannot do its work."""

import contextlib
import cProfile
import dataclasses
import inspect
import platform
import sys
import types
import typing
import warnings

import numpy as np
import pytest
import torch
from checks import assert_native, assert_same, counted, entries

import jitspec
from jitspec.__main__ import main
from jitspec.backends import native
from jitspec.cache import history
from jitspec.core.ir import Unsupported
from jitspec.host import bytecode, cpython, support

X = torch.arange(6.0)


def since(*version):
    return pytest.mark.skipif(sys.version_info < version, reason="this Python has no such syntax")


def defined(source, **names):
    """The function `f` of a source text, which an older Python may not be able to parse."""
    exec(source, names)
    return names["f"]


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from codes_in(constant)


@pytest.mark.parametrize("module", [contextlib, dataclasses])
def test_stack_depths_stay_within_the_frame(module):
    for code in codes_in(compile(inspect.getsource(module), "module", "exec")):
        bottom = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
        depths = [instruction.top - bottom for instruction in bytecode.decode(code).values()]
        assert min(depths) == 0 and max(depths) <= code.co_stacksize, code


@pytest.mark.parametrize(
    "expression",
    [
        "sum(item for item in items)",
        "sum([item for item in items])",
        "sum(tuple(item for item in items))",
        "sum(list(item for item in items))",
        "sum(set(item for item in items))",
        "any(item > 5 for item in items)",
        "all(item < 5 for item in items)",
        "sum(delegate())",
        "sum(items[1:])",
        "sum(items[::-2])",
        "max(*items)",
        "max(*items, **{})",
        pytest.param("sum(map(max, items, items, strict=True))", marks=since(3, 14)),
        pytest.param("sum([*pair for pair in (items, items)])", marks=since(3, 15)),
        pytest.param("sum(*pair for pair in (items, items))", marks=since(3, 15)),
    ],
)
def test_each_way_through_a_list_is_guarded(expression):
    items = [1, 2, 3]
    source = f"def delegate():\n    yield from items\ndef f(x):\n    return x * ({expression})"
    function = defined(source, items=items)
    fast = jitspec.jit(function, warmup=0, strict=True)
    fast(X)
    assert_same(counted(fast, X, expect="hit"), function(X))
    assert_native(fast, whole=False)
    items[2] = 7
    assert_same(fast(X), function(X))
    items.append(9)
    assert_same(fast(X), function(X))


@pytest.mark.parametrize(
    "condition", ["a[0] < 0", "0 <= a[0]", "a[:1] > 0", "not a[0] == 1", "-2 < a[0] != 1"]
)
def test_a_branch_on_a_comparison_of_arrays(condition):
    function = defined(f"def f(x, a):\n    return x + 1 if {condition} else x - 1")
    fast = jitspec.jit(function, strict=True)
    for first in (1.0, -1.0) * 3:
        assert_same(fast(X, np.array([first, 5])), function(X, np.array([first, 5])))
    assert jitspec.stats(fast).misses == 2


def test_a_branch_on_a_comparison_that_returns_a_list():
    items = []

    class Odd:
        def __lt__(self, other):
            return items

    fast = jitspec.jit(lambda x: x + 1 if Odd() < 0 else x - 1)
    assert_same(fast(X), counted(fast, X, expect="hit"))
    items.append(1)
    assert_same(fast(X), X + 1)


def test_code_that_was_traced_before_is_still_watched_under_a_profiler():
    inner = defined("def f(x):\n    return x * gain", gain=2)
    jitspec.jit(inner)(X)
    fast = jitspec.jit(lambda x: inner(x) + 1)
    with cProfile.Profile():
        counted(fast, X, expect="miss")
    inner.__globals__["gain"] = 3
    assert_same(fast(X), X * 3 + 1)


def test_a_builtin_that_the_compiler_inlines_can_be_shadowed():
    function = defined("def f(x):\n    return x * any(item for item in (0, 1))")
    fast = jitspec.jit(function)
    assert_same(fast(X), counted(fast, X, expect="hit"))
    function.__globals__["any"] = all
    assert_same(fast(X), X * 0)


@pytest.mark.parametrize("value", [-5, 0, 1, 256, 257, 1024, 1025])
def test_a_copy_of_an_int_is_an_ordinary_object(value):
    copy = cpython.copy_of_int(value)
    assert copy == value and copy is not value and not cpython.is_immortal(copy)
    assert cpython.is_small_int(value) == (value + 0 is int(str(value)))


def test_swapping_an_operand_keeps_the_count_of_its_references():
    def function(x):
        show = print  # the call borrows this local's reference, where Python does that
        show(end="")
        return -x

    counts = []
    for _ in range(4):
        counted(jitspec.jit(function), X, expect="miss")
        counts.append(sys.getrefcount(print))
    assert counts[-1] >= counts[1]


@since(3, 14)
def test_annotations_may_name_what_is_not_defined(tmp_path):
    source = """
class f(torch.nn.Module):
    scale: Later = 2
    def forward(self, x: Later) -> Later:
        def inner(y: Later):
            return y * self.scale
        return inner(x)
"""
    model = defined(source, torch=torch)()
    for fast in (jitspec.jit(model.forward, warmup=0), jitspec.jit(model, warmup=0)):
        fast(X)
        assert_same(counted(fast, X, expect="hit"), X * 2)
        assert_native(fast)
    jitspec.save(fast, tmp_path)
    assert_same(jitspec.load(tmp_path)(x=X), X * 2)


def test_annotations_can_be_read_without_a_new_trace():
    class Model(torch.nn.Module):
        scale: int = 2

        def forward(self, x: torch.Tensor):
            return x * self.scale

    fast = jitspec.jit(Model().forward)
    fast(X)
    assert typing.get_type_hints(Model)["scale"] is int and Model.__annotations__ == {"scale": int}
    assert typing.get_type_hints(fast) == fast.__annotations__ == {"x": torch.Tensor}
    counted(fast, X, expect="hit")


@since(3, 14)
def test_a_template_string_runs_eagerly():
    fast = jitspec.jit(defined("def f(x):\n    return t'{x + 1}'.values[0]"))
    assert_same(counted(fast, X, expect="fallback"), X + 1)
    assert "BUILD_INTERPOLATION" in str(jitspec.explain(fast))


@since(3, 15)
def test_a_lazy_import_is_traced_once_it_has_happened():
    function = defined("lazy import math\ndef f(x):\n    return x * math.pi")
    fast = jitspec.jit(function)
    results = [fast(X) for _ in range(20)]
    assert_same(results, [function(X)] * 20)
    counted(fast, X, expect="hit")


@since(3, 15)
def test_a_list_in_a_frozendict_can_change():
    items = [2]
    function = defined("table = frozendict(a=items)\ndef f(x):\n    return x * table['a'][0]", items=items)
    fast = jitspec.jit(function)
    for items[0] in (2, 2, 2, 3):
        assert_same(fast(X), function(X))


# Platforms without tracing or native code


@pytest.fixture
def pretend(monkeypatch):
    """Like `monkeypatch.setattr`, in a process that has not looked at its platform yet."""
    monkeypatch.setattr(history, "_platform_warnings", set())
    support.why_no_native_code.cache_clear()
    yield monkeypatch.setattr
    support.why_no_native_code.cache_clear()


def only_warning():
    """Of two functions and a scan, called for long enough to give any of the later warnings."""
    first, second = jitspec.jit(lambda x: x + 1), jitspec.jit(lambda x: x * 2, warmup=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert torch.equal(first(X), X + 1) and len(caught) == 1
        for _ in range(2 * history.WARN_AFTER):
            assert torch.equal(first(X), X + 1) and torch.equal(second(X), X * 2)
        assert jitspec.scan(lambda total, x: (total + x, total), torch.zeros(()), X)[0] == 15
    jitspec.clear(jitspec.scan)
    (warning,) = caught
    assert warning.category is RuntimeWarning and warning.filename == __file__
    assert not any(entry.native for entry in entries(second))
    return str(warning.message), second


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("SUPPORTED", False, platform.python_version()), ("IS_FREE_THREADED", True, "free-threaded")],
)
def test_without_tracing_the_first_call_warns(pretend, name, value, reason):
    pretend(cpython, name, value)
    text, fast = only_warning()
    assert "every call runs eagerly" in text and reason in text and reason in str(jitspec.explain(fast))


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (support, "sys", types.SimpleNamespace(platform="win32"), "Windows"),
        (platform, "machine", lambda: "riscv64", "riscv64"),
        (torch.cpu, "get_capabilities", lambda: {"fma3": True, "f16c": True}, "lacks avx2"),
    ],
)
def test_without_native_code_the_first_call_warns(pretend, owner, name, value, reason):
    pretend(platform, "machine", lambda: "x86_64")
    pretend(owner, name, value)
    with warnings.catch_warnings(action="error"):
        jitspec.jit(torch.neg, backend="replay")(X)
    text, fast = only_warning()
    assert "nothing is compiled" in text and reason in text and reason in str(jitspec.explain(fast))
    counted(fast, X, expect="hit")


def test_doctor_fails_if_its_model_is_left_to_torch(monkeypatch, capsys):
    def refuse(graph):
        raise Unsupported("no kernels today")

    monkeypatch.setattr(native.lowering, "lower", refuse)
    assert main(["doctor"]) == 1
    assert "no kernels today" in capsys.readouterr().out
