"""What version 0.1.0 pickled still opens, and new pickles use the same names."""

import inspect
import io
import pickle
import subprocess
import sys
import typing

import pytest
import stored_objects
import torch
from checks import assert_same
from stored_objects import FOLDER, PRECISION, X

import jitspec
from jitspec.frontend import pickles
from jitspec.frontend.wrappers import caches_of


@pytest.fixture(params=["objects.pickle", "objects.pt"])
def released(request):
    path = FOLDER / request.param
    return torch.load(path, weights_only=False) if path.suffix == ".pt" else pickle.loads(path.read_bytes())


def test_released_callables_keep_their_state_and_settings(released, tmp_path):
    fresh = stored_objects.callables(tmp_path)
    assert released["callables"].keys() == fresh.keys()
    for name, old in released["callables"].items():
        with torch.no_grad():
            for _ in range(4):
                assert_same(old(X), fresh[name](X))
        if name not in ("RNN", "GRU"):  # which are not jitted
            assert caches_of(old)[0].options == caches_of(fresh[name])[0].options
            assert jitspec.stats(old).hits > 0, name


def test_released_values_equal_new_ones(released):
    old, fresh = released["values"], stored_objects.values()
    # Version 0.1.0 described a registered class by what its flatten function returns.
    pytree = old.pop("pytree")
    assert pytree.tensors == fresh.pop("pytree").tensors and "f32[3,2]" in str(pytree)
    assert pickle.loads(pickle.dumps(pytree)) in {pytree}
    assert old == fresh
    for name, value in old.items():
        assert (type(value), hash(value), repr(value)) == (
            type(fresh[name]),
            hash(fresh[name]),
            repr(fresh[name]),
        )
    assert old["tensors"].rebuild("abcd") == (("a", ("b", ["c"])), {"mask": "d"})
    assert repr(released["errors"]) == repr(stored_objects.errors())
    assert list(map(type, released["errors"])) == [jitspec.FallbackError, jitspec.ProgramError]


def test_a_released_checkpoint_opens_with_weights_only():
    with torch.serialization.safe_globals([jitspec.Precision, jitspec.Stats]):
        checkpoint = torch.load(FOLDER / "checkpoint.pt", weights_only=True)
    assert checkpoint == {"precision": PRECISION, "stats": jitspec.Stats(1, 2, 3, 4, 5)}


def test_released_pickles_open_in_a_process_that_has_not_imported_jitspec():
    script = """
import pickle, sys, torch
assert "jitspec" not in sys.modules
print(torch.load("data/pickles/checkpoint.pt", weights_only=False)["precision"].param_dtype)
assert "jitspec.saved" not in sys.modules
with open("data/pickles/objects.pickle", "rb") as file:
    print(pickle.load(file)["callables"]["loaded"](torch.ones(3, 2)).shape)
"""
    tests = FOLDER.parent.parent
    script = f"import sys; sys.path.insert(0, {str(tests.parent)!r})" + script
    run = subprocess.run([sys.executable, "-c", script], cwd=tests, capture_output=True, text=True)
    assert run.stdout.splitlines() == ["torch.bfloat16", "torch.Size([3, 2])"], run.stderr


def test_new_pickles_use_only_names_that_are_kept(tmp_path):
    """If this fails, add the new name to `jitspec/frontend/pickles.py`."""
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    aliased = jitspec.ArgumentSpec.of(X, X)
    stored = stored_objects.callables(tmp_path), stored_objects.values(), stored_objects.errors(), aliased
    Reader(io.BytesIO(pickle.dumps(stored))).load()
    ours = {(module, name) for module, name in named if module.startswith("jitspec")}
    assert ours - pickles.NAMES == {("jitspec.nn", name) for name in jitspec.nn.__all__}


def test_a_class_under_its_released_name_can_be_inspected():
    assert typing.get_type_hints(jitspec.Precision)["param_dtype"] is torch.dtype
    assert "class Precision" in inspect.getsource(jitspec.Precision)
