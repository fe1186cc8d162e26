"""The operator table."""

import importlib
import operator
import pkgutil
import re

import pytest
import torch
from checks import check_native

from jitspec.backends.native.ir.expressions import load
from jitspec.backends.native.lower import rules
from jitspec.core import ops
from jitspec.core.ops import table
from jitspec.host import torch_private
from jitspec.saved import preconditions

aten = torch.ops.aten
OVERLOADS = [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names()]
# Methods that some of the supported versions of torch do not have.
NAMED_TENSORS = {"has_names", "rename_"}


def test_each_row_names_something_in_torch():
    owners = aten, torch.ops.jitspec, torch, torch.Tensor, operator
    known = {
        name for name in table.ROWS for owner in owners if hasattr(owner, name) or hasattr(owner, f"{name}_")
    }
    assert table.ROWS.keys() - known - NAMED_TENSORS == set()


def test_each_alternative_of_a_family_matches_an_operator():
    for pattern, facts in table.FAMILIES:
        assert facts.keys() <= set(ops.Op._fields)
        for alternative in pattern.split("|"):
            assert any(re.search(alternative, name) for name in OVERLOADS), alternative


def test_rows_and_rules_name_each_other():
    named = {row.native for row in table.ROWS.values() if isinstance(row.native, str)}
    named |= {row.native_complex for row in table.ROWS.values() if row.native_complex}
    named |= {facts["native"] for _, facts in table.FAMILIES if "native" in facts}
    files = [found.name for found in pkgutil.iter_modules(rules.__path__)]
    modules = [(name, importlib.import_module(f"{rules.__name__}.{name}")) for name in files]
    defined = {
        f"{prefix}.{name}" for prefix, module in modules for name in vars(module) if name.startswith("lower_")
    }
    assert named == defined
    checks = {row.load_check for row in table.ROWS.values()} - {None}
    assert checks == {name for name in vars(preconditions) if name.startswith("check_")}


def test_a_binding_is_in_the_row_of_its_operator():
    for row in table.ROWS.values():
        for op, binding in row.bindings.items():
            assert ops.of(op).bindings[op] is binding and binding.__name__ == torch_private.name_of(op)


def test_a_row_covers_overloads_in_place_variants_and_methods():
    row = table.ROWS["index_put"]
    assert ops.of(aten.index_put.default) == ops.of(aten.index_put_.default) == row
    assert ops.of(torch.Tensor.index_put_) == ops.named("index_put") == row
    assert ops.named("detach_").call is ops.Call.DETACHES and ops.named("detach").call is ops.Call.DISPATCHED


def test_a_family_can_pick_one_overload():
    assert ops.of(aten.view.dtype).reads_strides and not ops.of(aten.view.default).reads_strides


def test_a_custom_operator_does_not_get_the_row_of_its_namesake():
    library = torch.library.Library("jitspec_namesake", "DEF")
    library.define("index_put(Tensor x) -> Tensor")
    assert ops.of(torch.ops.jitspec_namesake.index_put.default) == ops.Op()


def test_a_name_cannot_have_two_rows():
    before = table.ROWS["glu"]
    with pytest.raises(ValueError, match="glu already has a row"):
        ops.add("glu", native=lambda *_: None)
    assert table.ROWS["glu"] is before


def test_an_added_row_makes_an_operator_native():
    def function(x):
        return torch.signbit(x * 2)

    x = torch.tensor([-1.0, -0.0, 0.0, 2.0])
    assert check_native(function, x, whole=False).left_to_torch
    ops.add(
        "signbit",
        native=lambda builder, out, x: builder.store(out, load(x).like(1).apply("copysign", load(x)) < 0),
    )
    try:
        check_native(function, x)
    finally:
        del table.ROWS["signbit"]
        ops.forget_lookups()
