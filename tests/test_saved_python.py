"""A saved program repeats the NumPy calls and the formatting that its call did on numbers that vary."""

import json
import math

import numpy as np
import pytest
import torch

import jitspec

X = torch.arange(4.0)


def fills(x, t):
    weights = np.ones(4, np.float32)
    weights[1] = t
    return x * torch.from_numpy(weights)


CALLS = {
    "ufuncs": lambda x, t: x * np.exp(-t) + np.sqrt(2) * t + math.atan(np.float32(t)),
    "functions": lambda x, t: x * np.clip(t, 0.2, 0.5) + float(np.interp(t, [0, 1], [2, 3])),
    "arrays": lambda x, t: x + torch.tensor(np.sin(np.linspace(0, 1, 4) * t).astype(np.float32)),
    "views": lambda x, t: x + torch.as_tensor((np.arange(4).reshape(2, 2) * t).T.ravel()),
    "writes": fills,
    "branches": lambda x, t: x * 2 if np.cos(t) > 0.9 else x + len(np.arange(1 + t)),
    "fields": lambda x, t: (x * t, {"label": f"t={t:.2f} {t!r:>8}".upper()}),
    "templates": lambda x, t: (x * t, "%d" % t, f"{t} {[t]}", json.dumps({"t": float(t)})),  # noqa: UP031
    "tensors": lambda x, t: f"class {(x * t).argmax()}",
}


def saved(function, values, folder):
    fast = jitspec.jit(function, strict=True)
    for value in values:
        fast(X, value)
    jitspec.save(fast, folder)
    return jitspec.load(folder)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want)
    elif isinstance(want, tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == want


@pytest.mark.parametrize("kind", [float, np.float64])
@pytest.mark.parametrize("name", CALLS)
def test_it_serves_each_value(name, kind, tmp_path):
    values = [kind(step / 10) for step in (1, 2, 3, 4, 6, 7, 8, 1, 9)]
    loaded = saved(CALLS[name], values, tmp_path)
    for value in values * 2:
        assert_same(loaded(X, value), CALLS[name](X, value))
    assert jitspec.stats(loaded).hits >= 5, str(jitspec.explain(loaded))


def test_a_shape_that_was_not_recorded_is_turned_down(tmp_path):
    loaded = saved(lambda x, t: x * len(np.arange(t)), [step / 10 for step in range(1, 8)], tmp_path)
    assert_same(loaded(X, 0.25), X)
    with pytest.raises(jitspec.ProgramError, match="not recorded"):
        loaded(X, 2.5)


def test_text_and_scalars_may_be_stored(tmp_path):
    class Schedule(torch.nn.Module):
        rate, label = np.float64(1), ""

        def forward(self, x, t):
            self.rate, self.label = np.exp(-t), f"{t:.1f}"
            return x * self.rate

    loaded = saved(Schedule(), [step / 10 for step in range(1, 8)], tmp_path)
    assert_same((loaded(X, 2.0), loaded.rate, loaded.label), (X * np.exp(-2.0), np.exp(-2.0), "2.0"))


@pytest.mark.parametrize(
    ("old", "new", "reason"), [("{} s", "{0.real} s", "plain template"), ("numpy.exp", "numpy.load", "among")]
)
def test_a_file_cannot_reach_further(old, new, reason, tmp_path):
    saved(lambda x, t: "{} s".format(np.exp(t)), [step / 10 for step in range(1, 8)], tmp_path)  # noqa: UP032
    file = tmp_path / "program.json"
    assert json.loads(file.read_text())["format"] == 2
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(jitspec.ProgramError, match=reason):
        jitspec.load(tmp_path)


def test_the_saved_names_are_those_that_numpy_1_and_2_share(tmp_path):
    def function(x, t):
        is_small = np.array([np.arccos(t), np.power(t, 2)]).astype(np.dtype(bool))
        return x[:2] * torch.from_numpy(is_small.astype(np.bool_))

    loaded = saved(function, (0.1, 0.2, 0.3, 0.4), tmp_path)
    assert_same(loaded(X, 0.0), function(X, 0.0))
    text = (tmp_path / "program.json").read_text()
    assert all(f'"{name}"' in text for name in ("numpy.arccos", "numpy.power", "numpy.bool", "bool"))
