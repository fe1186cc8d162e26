"""`print`, `logging` and tqdm give the same text on a hit, once and in order."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import io
import json
import logging
import os
import random
import sys
import types
import warnings

import pytest
import torch
from checks import assert_native, counted, entries
from torch import nn

import jitspec
from jitspec.backends import native
from jitspec.backends.native.lower.lowering import lower
from jitspec.core import sizes

CALLS = 8


def printed(function, make_args):
    torch.manual_seed(1)
    with contextlib.redirect_stdout(io.StringIO()) as text:
        results = [function(*make_args(i)) for i in range(CALLS)]
    return text.getvalue(), [result for result in results if isinstance(result, str)]


def quarters(i):
    """Sums of these are exact, in any order."""
    return (torch.randint(1, 99, (3,)) / 4,)


def check_text(function, make_args=quarters, hits=CALLS - 1, **options):
    fast = jitspec.jit(function, **options)
    assert printed(fast, make_args) == printed(function, make_args)
    assert jitspec.stats(fast).hits >= hits, str(jitspec.explain(fast))
    assert any(entry.native for entry in entries(fast))
    return fast


def runs_eagerly(fast, reason):
    assert jitspec.stats(fast).hits == 0 and reason in str(jitspec.explain(fast)), str(jitspec.explain(fast))


@dataclasses.dataclass
class Score:
    value: float

    def __str__(self):
        return f"<{self.value:.2f}>"


Pair = collections.namedtuple("Pair", "first second")
TEXTS = {
    "f-string": lambda x: f"{x[0].item():8.3f}|{x[1].item()!r:>9}|{x.long()[2].item():03d}|{x[0].item()=}",
    "tensors": lambda x: f"{x} {x.sum():.1f} {x[0]} {x!r} {x.long()!s}",
    "builtins": lambda x: str(x[0].item()) + repr(x) + format(x[1].item(), "e") + ascii([x[2].item(), "é"]),
    "percent": lambda x: "%d %.2f %s %r" % (x[0].item(), x[1], x, x.tolist()),  # noqa: UP031
    "percent by name": lambda x: "%(a).1f" % {"a": x[0].item()},  # noqa: UP031
    "format": lambda x: "{:.1f} {b} {}".format(x[0].item(), x.tolist(), b=x[1]),  # noqa: UP032
    "round": lambda x: f"{round(x[0].item() / 3, 2)} {round(x[1].item())} {int(x[2].item())}",
    "join": lambda x: (
        ",".join([f"{v:.1f}" for v in x.tolist()]) + "/".join(str(v) for v in x.long().tolist())
    ),
    "one character": lambda x: str(x.long()[0].item() % 10) + "7" + str(x.long()[1].item() % 10),
    "containers": lambda x: str({"a": [x, (x[0].item(), None)], "b": x.shape}),
    "map": lambda x: " ".join(map(str, x.tolist())) + " ".join(map("{:.1f}".format, x.tolist())),
    "methods": lambda x: f"{x[0].item():e}".upper().rjust(20, "."),
    "dataclass": lambda x: repr(Score(x[0].item())),
    "json": lambda x: json.dumps({"a": x[0].item(), "b": x.tolist()}, indent=1),
    "named tuple": lambda x: str(Pair(x, x[0].item())),
    "NumPy": lambda x: f"{x.numpy()} {x.numpy().max():.1f} {x.numpy()[0]!r}",
    "own __str__": lambda x: f"{Score(x[0].item())} {Score(x[1].item())!s}",
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_is_printed_and_returned_without_pinning(name):
    def function(x):
        text = TEXTS[name](x)
        print(text)
        return text

    assert len(entries(check_text(function))) == 1


def test_text_of_floats_ints_and_sizes_that_vary():
    def function(x, rate, step):
        print(f"{step:4d} {rate:.3f} {len(x)}", x.shape, step)
        return x * rate

    check_text(function, lambda i: (torch.ones(i + 2), 1 / (i + 1), 7 * i), hits=3)


def test_text_that_python_looks_into_is_pinned():
    table, box = {"0": 1.0, "1": 2.0}, types.SimpleNamespace(a0=3.0, a1=5.0)

    def function(x):
        key = str((x[0] > 12).long().item())
        print(table[key], getattr(box, "a" + key), key in {"1"}, key == "0", len(key * 2), "%s" % Score(1.0))  # noqa: UP031

    check_text(function, hits=CALLS - 2)


def test_a_name_made_from_an_int_argument_gets_an_entry_for_each_value():
    box = types.SimpleNamespace(**{f"w{i}": torch.full((2,), float(i)) for i in range(12)})
    fast = jitspec.jit(lambda i: getattr(box, f"w{i}") + 1, strict=True, backend="replay")
    for i in [*range(12)] * 2:
        assert fast(i).tolist() == [i + 1] * 2
    assert jitspec.stats(fast).hits == 12


def test_formatting_that_raises_does_so_in_its_place():
    total = torch.zeros(())

    def function(x):
        text = "%d" % x.item()  # noqa: UP031
        total.add_(1)
        return text

    fast = jitspec.jit(function)
    assert [fast(torch.tensor(i + 0.5)) for i in range(4)] == list("0123")
    with pytest.raises(ValueError, match="NaN"):
        fast(torch.tensor(float("nan")))
    assert total == 4 and jitspec.stats(fast).hits == 3


def test_options_of_print_and_methods_of_files(capsys):
    warn = functools.partial(print, file=sys.stderr, flush=True)

    @jitspec.jit
    def function(x):
        print(*x.tolist(), "z", sep="-", end=None)
        warn(x[0].item(), end="!")
        sys.stdout.write(f"{x[1].item()};")
        sys.stdout.flush()
        print(*x[:0].tolist())

    for i in range(5):
        function(torch.tensor([i, 2 * i]))
        assert capsys.readouterr() == (f"{i}-{2 * i}-z\n{2 * i};\n", f"{i}!")
    assert jitspec.stats(function).hits == 4


def test_print_raises_its_own_errors():
    for options in ({"sep": 1}, {"colour": "red"}):
        with pytest.raises(TypeError, match=r"sep must be|keyword argument"):
            jitspec.jit(print)("a", **options)


def test_each_call_prints_to_the_stdout_of_its_time():
    fast = jitspec.jit(lambda x: print(x.item()))
    for i in range(5):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            fast(torch.tensor(i))
        assert text.getvalue() == f"{i}\n"
    assert jitspec.stats(fast).hits == 4
    with contextlib.redirect_stdout(None):
        fast(torch.tensor(1))


def test_a_closed_file_raises_before_later_writes():
    def function(x, file):
        print("a", file=file)
        x.add_(1)

    fast, x, file = jitspec.jit(function), torch.zeros(1), io.StringIO()
    for _ in range(4):
        fast(x, file)
    file.close()
    with pytest.raises(ValueError, match="closed"):
        fast(x, file)
    assert x == 4 and jitspec.stats(fast).hits == 3


def test_a_call_that_catches_a_broken_pipe_does_so():
    def function(file):
        try:
            print("a", file=file, flush=True)
        except BrokenPipeError:
            return False
        return True

    fast, (reader, writer) = jitspec.jit(function), os.pipe()
    with contextlib.suppress(BrokenPipeError), open(writer, "w") as file:
        results = [fast(file) for _ in range(4)]
        os.close(reader)
        results.append(fast(file))
    assert results == [True] * 4 + [False]


def test_what_is_printed_is_the_value_at_the_print():
    def function(x):
        items = [x]
        print(x, items)
        x.mul_(2)
        items.append(x[0].item())
        print(x, items)
        x.add_(1)

    check_text(function)


def test_the_tensors_in_an_argument_are_printed_as_they_were():
    def function(state):
        print(state)
        state[0].add_(1)
        state[1].append(2)

    check_text(function, lambda i: ((*quarters(i), [1]),))


def test_a_tensor_shows_its_history():
    weight = nn.Parameter(torch.ones(3))

    def function(x):
        y = x * weight
        print(y, y.sum(), y[1:], weight, x, f"{y.sum()}")
        return y

    def args(i):
        (x,) = quarters(i)
        return (x.requires_grad_() + 1 if i < CALLS - 1 else x.requires_grad_() * 2,)

    check_text(function, args, hits=CALLS - 2)
    with torch.no_grad():
        check_text(function, args, hits=CALLS - 2)


def test_an_abandoned_hit_and_a_call_that_raises_print_once(capsys):
    @jitspec.jit
    def function(x, index):
        print("before", index.item())
        y = x[index] if x.sum() > 0 else -x[index]
        print("after")
        return y

    for i in range(12):
        function(torch.ones(3) * (-1) ** (i // 2), torch.tensor(i % 3))
        assert capsys.readouterr().out == f"before {i % 3}\nafter\n"
    with pytest.raises(IndexError):
        function(torch.ones(3), torch.tensor(5))
    assert capsys.readouterr().out == "before 5\n" and jitspec.stats(function).hits >= 9


def test_output_and_warnings_keep_their_order():
    def function(x):
        print("a")
        warnings.warn("b", stacklevel=1)
        print("c")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *rest: sys.stdout.write(str(message))
        check_text(function)


def test_output_in_a_scan_comes_at_each_step():
    def step(carry, x):
        print(x.item())
        return carry + x, None

    function = lambda x: jitspec.scan(step, torch.zeros(()), x)  # noqa: E731
    text, _ = printed(jitspec.jit(function), quarters)
    assert text == printed(function, quarters)[0] and text.count("\n") == 3 * CALLS


def test_a_logged_training_step_is_one_run_of_kernels_and_saves_no_parameter(log):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @jitspec.jit
    def step(x):
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        log.info("before %.3f", loss.item())
        optimizer.step()
        log.info(f"{loss.item():.3f}")
        log.debug("%.2f", round((x > 0).sum().item() / len(x), 2))
        return loss.item()

    losses = [step(torch.randn(2, 4)) for _ in range(6)]
    assert log.lines() == [f"{prefix}{loss:.3f}" for loss in losses for prefix in ("before ", "")]
    assert_native(step)
    assert not entries(step)[-1].trace.graph.uncertain_part()


def test_a_count_that_is_printed_after_the_update_saves_no_parameter_where_sizes_vary(capsys):
    weight = torch.zeros(64)

    @jitspec.jit(dynamic=True)
    def step(x):
        weight.add_(x.sum())
        print(f"{(x > 0).sum().item() / len(x):.0%}")

    for size in range(2, 7):
        step(torch.arange(float(size)))
    assert capsys.readouterr().out.split() == ["50%", "67%", "75%", "80%", "83%"] and weight[0] == 35
    graph = entries(step)[-1].trace.graph
    with sizes.Conditions(graph.conditions):
        list(native.stages(lowered := lower(graph), native.PASSES))
    assert jitspec.stats(step).hits == 4 and not lowered.backups


# logging


@pytest.fixture
def log():
    logger, stream = logging.getLogger("test_output"), io.StringIO()
    logger.setLevel(logging.INFO)
    logger.handlers, logger.filters, logger.propagate = [logging.StreamHandler(stream)], [], False
    logger.lines = lambda: stream.getvalue().splitlines()
    yield logger
    logger.handlers, logger.filters = [], []


class Collector(logging.Handler):
    def __init__(self, items):
        super().__init__()
        self.items, self.count = items, 0

    def emit(self, record):
        self.count += 1
        self.items.append(self.format(record))


def test_records_are_those_of_eager(log):
    adapter = logging.LoggerAdapter(log, {"tag": "adapted"})
    layout = "%(levelname)s %(pathname)s %(funcName)s:%(lineno)d %(tag)s %(msg)s|%(message)s"
    log.handlers[0].setFormatter(logging.Formatter(layout))

    def helper(x):
        log.warning("%s", x, extra={"tag": x[0].item()}, stacklevel=2)

    def function(x):
        items = [x[0].item()]
        logging.getLogger("test_output").info("%s %.1f %d", items, x[1], x[2].item(), extra={"tag": "t"})
        items.clear()
        adapter.error("%(a)s %(b)s", {"a": x.tolist(), "b": Score(x[0].item())})
        log.debug("never %s", x)
        helper(x)
        x.zero_()

    check_text(function)
    lines = log.lines()
    assert lines[: 3 * CALLS] == lines[3 * CALLS :] and len(lines) == 6 * CALLS


def test_the_functions_of_the_module_log_to_the_root(caplog):
    fast = jitspec.jit(lambda x: logging.warning("got %d", x.item()))
    for i in range(5):
        fast(torch.tensor(i))
    assert caplog.messages == [f"got {i}" for i in range(5)] and jitspec.stats(fast).hits == 4


def test_levels_and_handlers_may_change_between_calls(log):
    fast = jitspec.jit(lambda x: log.debug(f"{x.item()}") or x + 1)
    for i in range(4):
        fast(torch.tensor(i))
    assert not entries(fast)[0].trace.epilogue and len(entries(fast)[0].trace.graph.nodes) == 1
    log.setLevel(logging.DEBUG)
    counted(fast, torch.tensor(4), expect="miss")
    log.addHandler(logging.StreamHandler(other := io.StringIO()))
    counted(fast, torch.tensor(5), expect="miss")
    log.handlers[-1] = logging.StreamHandler(third := io.StringIO())
    counted(fast, torch.tensor(7), expect="hit")
    logging.disable(logging.DEBUG)
    counted(fast, torch.tensor(6), expect="hit")
    logging.disable(logging.NOTSET)
    assert log.lines() == ["4", "5", "7"] and (other.getvalue(), third.getvalue()) == ("5\n", "7\n")


def test_a_handler_and_the_call_append_to_one_list_in_turn(log):
    events = []
    log.addHandler(handler := Collector(events))

    @jitspec.jit
    def function(x):
        log.info("a")
        events.append("b")
        log.info("%d", x.item())
        events.append("d")

    for i in range(5):
        function(torch.tensor(i))
    assert events == [item for i in range(5) for item in ("a", "b", str(i), "d")] and handler.count == 10
    assert jitspec.stats(function).hits == 4


def test_a_file_of_the_users_gets_the_same_writes():
    class File:
        def __init__(self):
            self.parts = []

        def write(self, text):
            self.parts.append(text)

    fast = jitspec.jit(lambda x, file: print("a", x.item(), file=file))
    for i in range(5):
        fast(torch.tensor(i), file := File())
        assert file.parts == ["a", " ", str(i), "\n"]
    assert jitspec.stats(fast).hits == 4


def test_a_filter_that_reads_what_the_call_writes_sees_it_as_in_eager(log):
    state, seen = types.SimpleNamespace(phase="", weight=torch.zeros(())), []
    phase = contextvars.ContextVar("phase", default="outside")

    def attribute():
        state.phase = "inside"
        log.info("")
        state.phase = "done"

    def tensor():
        state.weight.fill_(1)
        log.info("")
        state.weight.fill_(2)

    def variable():
        token = phase.set("inside")
        log.info("")
        phase.reset(token)

    for function, read, expected in [
        (attribute, lambda record: seen.append(state.phase), "inside"),
        (tensor, lambda record: seen.append(state.weight.item()), 1),
        (variable, lambda record: seen.append(phase.get()), "inside"),
    ]:
        fast, log.filters = jitspec.jit(function), []
        for _ in range(4):
            fast()
        assert jitspec.stats(fast).hits == 3
        log.filters = [read]
        for _ in range(4):
            fast()
        assert seen == [expected] * 4 and "as the call does" in str(jitspec.explain(fast))
        seen.clear()


def test_a_handler_that_seldom_writes_what_the_call_reads_runs_eagerly(log):
    state = types.SimpleNamespace(scale=1)

    class Alarm(logging.Handler):
        def emit(self, record):
            if record.args[0] == 5:
                state.scale = 2

    log.addHandler(Alarm())
    fast = jitspec.jit(lambda x: log.info("%d", x.item()) or x * state.scale)
    assert [fast(torch.tensor(i)).item() for i in range(7)] == [0, 1, 2, 3, 4, 10, 12]
    runs_eagerly(fast, "may use state")


def test_an_entry_is_not_shared_with_an_object_that_a_filter_reads(log):
    first, second, seen = types.SimpleNamespace(phase=0), types.SimpleNamespace(phase=0), []
    log.addFilter(lambda record: seen.append(second.phase))

    @jitspec.jit
    def function(state):
        state.phase = 1
        log.info("")
        state.phase = 0

    for state in [first] * 4 + [second]:
        function(state)
    assert seen == [0, 0, 0, 0, 1] and jitspec.stats(function).hits == 3


def test_a_handlers_callback_may_be_replaced_by_one_that_reads_the_calls_state(log):
    state, seen = types.SimpleNamespace(phase=0), []

    class Hook(logging.Handler):
        def emit(self, record):
            self.callback()

    @jitspec.jit
    def function():
        state.phase = 1
        log.info("")
        state.phase = 0

    log.addHandler(hook := Hook())
    for callback in [lambda: None] * 4 + [lambda: seen.append(state.phase)]:
        hook.callback = callback
        function()
    assert seen == [1] and jitspec.stats(function).hits == 3


def test_a_lazy_argument_that_the_call_changes_shows_its_value_at_the_time(log):
    score = Score(0.0)

    @jitspec.jit
    def function():
        score.value = 1.0
        log.info("%s", score)
        score.value = 2.0

    for _ in range(4):
        function()
    assert log.lines() == ["<1.00>"] * 4


def test_a_str_that_counts_its_calls_is_traced():
    class Counter:
        def __init__(self):
            self.count = 0

        def __repr__(self):
            self.count += 1
            return f"#{self.count}"

    fast, counter = jitspec.jit(lambda x, counter: print(counter, counter.count)), Counter()
    text, _ = printed(fast, lambda i: (torch.ones(1), counter))
    assert text.split() == [word for i in range(1, CALLS + 1) for word in (f"#{i}", str(i - 1))]
    assert jitspec.stats(fast).hits >= CALLS - 3


# tqdm


def test_a_progress_bar_is_updated_once_per_call(capsys):
    tqdm = pytest.importorskip("tqdm").tqdm

    def run(jit):
        text = io.StringIO()
        bar = tqdm(total=99, file=text, mininterval=0, miniters=1, bar_format="{desc}{n}{postfix}")

        @jit
        def function(x):
            assert bar
            bar.set_description(f"at {x[0].item():.1f}")
            bar.set_postfix(loss=x[1].item(), rest=x)
            bar.update(x.long()[2].item() % 3)
            tqdm.write(f"{x[0].item()}")

        shown = printed(function, quarters)
        bar.close()
        return function, (shown, text.getvalue(), bar.n)

    fast, got = run(jitspec.jit)
    assert got == run(lambda function: function)[1] and jitspec.stats(fast).hits == CALLS - 1


def test_progress_bars_that_the_call_makes():
    tqdm = pytest.importorskip("tqdm")
    layout = "{desc}{n}/{total}{postfix}"

    def function(x):
        options = {"file": sys.stdout, "mininterval": 0, "miniters": 1, "bar_format": layout}
        for i in (bar := tqdm.trange(3, **options)):
            x = x + i
            bar.set_postfix(first=x[0].item())
        for i, y in enumerate(tqdm.tqdm([x, 2 * x, 3 * x], "stops early", **options)):
            print(y)
            if i == 1:
                break
        with tqdm.tqdm(total=2, **options) as bar:
            bar.update()
        tqdm.tqdm(total=5, **options).update(2)
        print("end")

    check_text(function)


def test_a_call_that_reads_its_progress_bar_runs_eagerly():
    bar = pytest.importorskip("tqdm").tqdm(file=io.StringIO())

    @jitspec.jit
    def function():
        bar.update()
        return bar.n

    assert [function() for _ in range(5)] == [1, 2, 3, 4, 5]
    runs_eagerly(function, "uses the attributes of that tqdm")


def test_print_hits_in_a_jupyter_kernel(tmp_path):
    pytest.importorskip("ipykernel")
    kernel = pytest.importorskip("jupyter_client").KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    define = "import sys, torch, jitspec\nf = jitspec.jit(lambda x: [print(x, flush=True), say(x)])"
    say = "def say(x): sys.stdout.write(f'{x.item()};')"
    calls = "for i in range(2): f(torch.tensor(i))"
    kernel.start_kernel()
    client, shown = kernel.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for cell in (define, say, calls, calls, "print(jitspec.stats(f).hits)"):
            client.execute_interactive(
                cell, timeout=120, output_hook=lambda m: shown.append(m["content"].get("text", ""))
            )
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert "".join(shown) == "tensor(0)\n0;tensor(1)\n1;" * 2 + "3\n"


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (lambda: print(end=""), "prints"),
        (lambda: logging.getLogger("test_output").info(""), "logs a message"),
        (lambda: random.random() > 2, "random"),
        (lambda: jitspec.defer(int), "calls jitspec.defer"),
    ],
)
def test_save_says_which_effect_it_refuses(effect, reason, log, tmp_path):
    fast = jitspec.jit(lambda x: effect() or x + 1)
    fast(torch.ones(1))
    with pytest.raises(jitspec.ProgramError, match=reason):
        jitspec.save(fast, tmp_path / "program")


def test_a_disabled_message_and_rounding_can_be_saved(log, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.log = log

        def forward(self, x):
            log.debug(f"{x.sum().item():.2f}")
            self.log.debug("%s", x)
            first, second = x.tolist()
            return x * round(first, 1) + second

    fast = jitspec.jit(Model())
    fast(torch.ones(2))
    jitspec.save(fast, tmp_path / "program")
    x = torch.tensor([0.52, 2])
    torch.testing.assert_close(jitspec.load(tmp_path / "program")(x), Model()(x))
