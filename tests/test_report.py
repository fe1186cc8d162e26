"""`explain` says what happened, where, and what to do about it."""

import os
import re
import runpy
import types
import xml.etree.ElementTree as ET

import pytest
import torch
from torch import nn

import jitspec
from jitspec.backends import native
from jitspec.backends.native.ir.statements import Map
from jitspec.report import picture

X = torch.linspace(-1, 1, 8).view(2, 4)


def mixed(x, state):
    gate = torch.sigmoid(x + state[0]) * state[1]
    return torch.linalg.pinv(gate).tanh()


def text_of(fast, **detail):
    """The report on one line, so that tests do not depend on where it wraps."""
    return " ".join(str(jitspec.explain(fast, **detail)).split())


def pictures(fast):
    return [ET.fromstring(svg) for svg in re.findall("<svg.*?</svg>", jitspec.explain(fast)._repr_html_())]


def test_it_names_what_was_fused_and_what_was_left_to_torch():
    fast = jitspec.jit(mixed, warmup=0)
    fast(X, (X + 1, X + 2))
    line, report = mixed.__code__.co_firstlineno, text_of(fast)
    assert "0 hits, 1 miss, 0 fallbacks" in report
    assert "Entry 1: native x: f32[2,4], state[0]: f32[2,4], state[1]: f32[2,4]" in report
    assert re.search(rf"kernel add, sigmoid, mul \(\S*test_report.py:{line + 1}\)", report)
    assert re.search(rf"torch linalg_pinv \(\S*test_report.py:{line + 2}\): it has no kernel", report)
    (svg,) = pictures(fast)
    words = list(svg.itertext())
    assert [word for word in words if word in ("kernel", "torch")] == ["kernel", "torch", "kernel"]
    assert {"sigmoid", "linalg_pinv", "it has no kernel"} <= set(words)


def test_a_miss_has_the_path_both_values_the_line_and_a_next_step():
    fast = jitspec.jit(lambda x, state: x + state[1].sum())
    for rows in (8, 16):
        fast(X, (X, torch.ones(rows, 32)))
    pattern = r"Traced at \S*test_report.py:\d+ state\[1\] is f32\[16,32\], was f32\[8,32\]\. Next step: \w"
    assert re.search(pattern, text_of(fast))


def test_a_fallback_has_its_reason_and_count():
    fast = jitspec.jit(lambda x: x * len(os.urandom(2)))
    for _ in range(3):
        fast(X)
    assert re.search(r"Ran eagerly 3 times at \S*test_report.py:\d+ it calls \S*urandom", text_of(fast))


@pytest.mark.parametrize(
    ("options", "words"), [({}, "not compiled yet"), ({"backend": "replay"}, "because of backend='replay'")]
)
def test_it_says_why_an_entry_is_not_native(options, words):
    fast = jitspec.jit(lambda x: x + 1, **options)
    fast(X)
    assert words in text_of(fast)


def test_it_says_when_a_target_was_never_called():
    model = nn.Linear(4, 4)
    fast = jitspec.jit(model)
    model(X)
    assert text_of(fast).count("never called") == 1
    fast(X)
    assert "never called" not in text_of(fast)


def test_detail_comes_on_request():
    fast = jitspec.jit(lambda x: x.tanh(), warmup=0)
    fast(X)
    for flag, words in {"graph": "graph(x: f32[2,4])", "guards": "x is f32[2,4]", "code": "define "}.items():
        assert words in text_of(fast, **{flag: True})
        assert words not in text_of(fast)


def listings(fast):
    parts = re.split(r"^    (\w.*)\n(?=      )", str(jitspec.explain(fast, code=True)), flags=re.MULTILINE)
    pairs = list(zip(parts[1::2], parts[2::2], strict=True))
    titles = [title for title, _ in pairs]
    return pairs[titles.index("Graph as recorded") : -1]  # the last is the miss


def test_code_shows_each_stage_that_changed_something_in_order():
    fast = jitspec.jit(lambda x: (x.exp(), (x @ X.T + 1.5).tanh())[1], warmup=0)
    fast(X)
    stages = dict(listings(fast))
    assert list(stages) == [
        "Graph as recorded",
        "Graph after drop_unused",
        "Statements after lowering",
        "Statements after fuse",
        "Statements after plan_contractions",
        "Machine table",
        "LLVM IR",
        "Replay code",
    ]
    assert re.search(
        r"kernel code=module\d@f\d+ .*as f32 1.5.*# aten.add.Tensor, aten.tanh", stages["Machine table"]
    )


def test_code_shows_backward_passes_and_loops():
    def total(h, xs, w):
        return jitspec.scan(lambda h, x: (torch.tanh(h + x * w), h), h, xs)[0].sum()

    fast = jitspec.jit(total, warmup=0)
    fast(torch.ones(4), torch.ones(5, 4), torch.ones(4, requires_grad=True))
    stages = dict(listings(fast))
    for program in ("Forward", "Loop", "Backward 1"):
        for stage in ("graph to lower", "statements after lowering", "machine table", "LLVM IR"):
            assert f"{program}: {stage}" in stages
    assert "repeat length" in stages["Loop: statements after lowering"]


def test_a_miscompile_shows_in_the_stage_that_made_it(monkeypatch):
    def negate(lowered):
        statements = lowered.segments[0].statements
        statements[-1] = Map(statements[-1].out, -statements[-1].expr)

    fast = jitspec.jit(lambda x: x.tanh(), warmup=0)
    with monkeypatch.context() as patch:
        patch.setattr(native, "PASSES", (*native.PASSES, negate))
        fast(X)
    torch.testing.assert_close(fast(X), -X.tanh())
    title, text = next(pair for pair in listings(fast) if "neg(tanh" in pair[1])
    assert title == "Statements after negate" and "v0[4*i + j] = neg(tanh(x[4*i + j]))" in text


def test_training_shows_both_passes():
    fast = jitspec.jit(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), warmup=0)
    fast(X).sum().backward()
    assert re.search("Forward: .* Backward", text_of(fast, graph=True))
    assert len(pictures(fast)) >= 2


def test_it_is_a_snapshot_that_reads_the_same_at_a_prompt():
    fast = jitspec.jit(lambda x: x + 1)
    report = jitspec.explain(fast)
    fast(X)
    assert repr(report) == str(report)
    assert "never called" in repr(report)


def test_text_from_the_user_is_escaped():
    markup = "<img src=x>&"
    namespace = {}
    exec(compile("def f(x, tag): return x + 1", markup, "exec"), namespace)
    namespace["f"].__qualname__ = markup
    fast = jitspec.jit(namespace["f"], warmup=0)
    fast(X, markup), fast(X, markup + "!")
    page = jitspec.explain(fast, graph=True, guards=True, code=True).html()
    assert "<img" not in page and "&lt;img src=x&gt;&amp;" in page
    assert f"{markup}:1" in "".join(pictures(fast)[0].itertext())


def test_big_graphs_and_many_entries_give_a_bounded_report():
    def long(x):
        for _ in range(200):
            x = x.tanh()
        return x

    fast = jitspec.jit(long, backend="replay", strict=True, dynamic=False)
    for size in range(1, 11):
        fast(torch.ones(size))
    assert "8 most recently used of 10" in text_of(fast)
    assert f"{200 - picture.MAX_STEPS} more steps" in "".join(pictures(fast)[0].itertext())
    assert len(jitspec.explain(fast).html()) < 200_000


def test_an_old_entry_that_is_still_in_use_comes_first():
    fast = jitspec.jit(lambda x: x + 1, dynamic=False)
    for size in (3, 5, 3):
        fast(torch.ones(size))
    assert jitspec.stats(fast).hits == 1
    text = str(jitspec.explain(fast))
    assert text.index("x: f32[3]") < text.index("x: f32[5]")


def test_stages_are_not_rebuilt_under_another_default_dtype():
    fast = jitspec.jit(lambda x: x + torch.arange(4) * 0.5, warmup=0)
    fast(X)
    before = text_of(fast, code=True)
    torch.set_default_dtype(torch.float64)
    try:
        report = text_of(fast, code=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert "set the default dtype back to torch.float32" in report and "f64" not in report
    assert text_of(fast, code=True).partition("Entry 1")[2] == before.partition("Entry 1")[2]


def test_it_opens_with_a_verdict():
    fast = jitspec.jit(mixed)
    for _ in range(10):
        fast(X, (X + 1, X + 2))
    assert text_of(fast).startswith("mixed: 80% of calls ran as native code (8 of 10). Recording took")
    assert re.search(r"took \d+\.\d\d s, and compiling \d+\.\d\d s", text_of(fast))
    jitspec.clear(fast)
    assert "(8 of 10)" in text_of(fast) and "(8 of 10)" in jitspec.explain(fast).html()


@pytest.mark.parametrize("function", [lambda x: torch.linalg.pinv(x), lambda x: x[0]])
def test_an_entry_without_kernels_is_not_called_native(function):
    fast = jitspec.jit(function)
    for _ in range(10):
        fast(X)
    assert "0% of calls ran as native code (0 of 10)" in text_of(fast)
    assert "Entry 1: replay" in text_of(fast) and "It has no kernels" in text_of(fast)


@pytest.fixture
def tracker(tmp_path):
    """A package as pip installs it."""
    file = tmp_path / "site-packages" / "tracker.py"
    file.parent.mkdir()
    file.write_text("import os\ndef _send():\n    return os.getpid()\ndef log(values):\n    return _send()\n")
    return types.SimpleNamespace(**runpy.run_path(str(file)))


def test_a_reason_names_the_users_line_and_call_and_its_advice_works(tracker):
    def step(x):
        tracker.log({"größe": x.sum()})
        return x * 2

    fast = jitspec.jit(step)
    fast(X)
    line = step.__code__.co_firstlineno + 1
    reason = "it calls tracker.log, and at tracker.py:3 its call of os.getpid cannot be traced."
    assert f"test_report.py:{line} {reason}" in text_of(fast)
    assert "write jitspec.defer(tracker.log, ...)" in text_of(fast)

    fast = jitspec.jit(lambda x: (jitspec.defer(tracker.log, {"sum": x.sum()}), x * 2)[1])
    for _ in range(3):
        fast(X)
    assert "Entry 1: native" in text_of(fast)


def test_a_call_whose_result_is_used_is_not_to_be_deferred(tracker):
    fast = jitspec.jit(lambda x: x * tracker.log({}))
    fast(X)
    assert "it calls tracker.log" in text_of(fast) and "defer" not in text_of(fast).partition("Next step")[2]


def test_a_reason_leaves_out_torchs_internals():
    fast = jitspec.jit(lambda x: x * torch.initial_seed() * 0 + torch.seed() * 0)
    with torch.random.fork_rng():
        fast(X)
    assert re.search(r"it calls torch\.(initial_)?seed, which cannot be traced\.", text_of(fast))


def test_an_entry_that_fails_to_compile_warns_once(monkeypatch):
    monkeypatch.setattr(native, "PASSES", (lambda lowered: 1 / 0,))
    fast = jitspec.jit(lambda x: x + 1)
    with pytest.warns(RuntimeWarning, match="could not be compiled.*ZeroDivisionError") as caught:
        for _ in range(10):
            torch.testing.assert_close(fast(X), X + 1)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_the_state_of_a_bound_method_is_named_from_self():
    class Gate:
        def __init__(self):
            self.mode = "a"

        def push(self, x):
            return x * len(self.mode)

    gate = Gate()
    fast = jitspec.jit(gate.push)
    fast(X)
    gate.mode = "bb"
    fast(X)
    assert " self.mode is 'bb', was 'a'." in text_of(fast)


def test_a_further_argument_is_not_taken_for_a_growing_list():
    fast = jitspec.jit(lambda x, cache=None: x if cache is None else x + cache)
    fast(X)
    fast(X, X + 1)
    assert "Next step: Nothing: each way of passing the arguments" in text_of(fast)


def test_a_branch_beside_a_size_from_data_is_not_promised_hits():
    def clipped(x):
        total = x[x > 0].sum()
        count = (x > 0).sum().item()
        return total * count if x[0] > 2 else total + count

    fast = jitspec.jit(clipped, dynamic=True, backend="replay")
    fast(torch.ones(4))
    fast(torch.full((4,), 3.0))
    report, line = text_of(fast), clipped.__code__.co_firstlineno
    assert re.search(rf"differently \(at one of \S*:{line + 1}, \S*:{line + 2}, \S*:{line + 3}\)", report)
    assert "Each path gets an entry" in report and "will be hits" not in report
    assert "an int from item()" in report


def test_floats_in_a_tuple_get_the_advice_for_floats():
    settings = {"betas": (0.9, 0.99)}
    fast = jitspec.jit(lambda x: x * settings["betas"][0])
    fast(X)
    settings["betas"] = (0.8, 0.99)
    fast(X)
    assert "Next step: A float that keeps changing becomes an input" in text_of(fast)
