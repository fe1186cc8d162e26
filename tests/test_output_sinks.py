"""A handler, a file or a lazy argument that shares state with the call sees it as it does in eager."""

import collections
import contextlib
import copy
import io
import logging
import os
import pprint
import sys
import threading
import time
import warnings
import weakref

import pytest
import torch
from checks import entries
from torch import nn

import jitspec

CALLS = 6
LATE = 4  # the call from which something changes, when there is a native entry


class Box:
    def __init__(self, value=0):
        self.value = value


class Slots:
    __slots__ = ("value",)


class Tee:
    def __init__(self, *files):
        self.files = files

    def write(self, text):
        for file in self.files:
            file.write(text)


def logger_with(function):
    class Handler(logging.Handler):
        def emit(self, record):
            function(record)

    logger = logging.Logger("sinks")
    logger.addHandler(Handler())
    return logger


def as_in_eager(make):
    """`make(seen)` gives a function of a tensor, and one that runs before each call with its number."""
    outcomes = []
    for wrap in (lambda function: function, jitspec.jit):
        seen = []
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            function, prepare = make(seen)
            function = wrap(function)
            for i in range(CALLS):
                prepare(i)
                try:
                    seen.append(function(torch.tensor(i)))
                except (SystemExit, ValueError) as error:
                    seen.append(type(error))
        outcomes.append(seen)
    assert outcomes[1] == outcomes[0]
    return function


def nothing(_):
    pass


def through_a_logger(box, seen):
    inner = logger_with(lambda _: seen.append(box.value))
    return lambda: inner.warning("")


def through_stdout(box, seen):
    class File:
        def write(self, text):
            seen.append(box.value)

    sys.stdout = File()
    return lambda: print()


def through_a_raw_file(box, seen):
    class Raw(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            seen.append(box.value)
            return len(data)

    file = io.TextIOWrapper(Raw(), write_through=True)
    return lambda: file.write("a")


READERS = {
    "weak reference": lambda box, seen: lambda ref=weakref.ref(box): seen.append(ref().value),  # noqa: B008
    "proxy": lambda box, seen: lambda proxy=weakref.proxy(box): seen.append(proxy.value),  # noqa: B008
    "format": lambda box, seen: lambda: seen.append("{0.value}".format(box)),  # noqa: UP030, UP032
    "copy": lambda box, seen: lambda: seen.append(copy.copy(box).__getstate__()),
    "logger": through_a_logger,
    "stdout": through_stdout,
    "raw file": through_a_raw_file,
}


@pytest.mark.parametrize("name", READERS)
def test_a_handler_reads_what_the_call_writes(name):
    def make(seen):
        box = Box()
        read = READERS[name](box, seen)
        log = logger_with(lambda _: read())

        def function(x):
            box.value = 1
            log.warning("")
            box.value = 0

        return function, nothing

    as_in_eager(make)


def slots():
    box = Slots()
    box.value = 0
    return box


def set_value(box):
    box.value = 1


WRITERS = {
    "event": (threading.Event, lambda event: event.set(), lambda event: event.is_set()),
    "module": (nn.Identity, lambda module: module.eval(), lambda module: module.training),
    "vars": (Box, lambda box: vars(box).update(value=1), lambda box: box.value),
    "class": (lambda: type("Settings", (), {"value": 0}), set_value, lambda box: box.value),
    "slot": (slots, set_value, lambda box: box.value),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_handler_seldom_writes_what_the_call_reads(name):
    new, write, read = WRITERS[name]

    def make(seen):
        obj = new()
        log = logger_with(lambda record: record.args[0] == LATE and write(obj))
        return lambda x: log.warning("%d", x.item()) or read(obj), nothing

    as_in_eager(make)


def test_a_handler_gets_the_rate_of_a_scheduler_that_the_call_steps():
    def make(seen):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.step()
        log = logger_with(lambda _: seen.append(scheduler.get_last_lr()[0]))
        return lambda x: scheduler.step() or log.warning(""), nothing

    as_in_eager(make)


def test_a_lazy_argument_of_a_library_shows_its_value_at_the_time():
    def make(seen):
        log = logger_with(lambda record: seen.append(record.getMessage()))
        plain, mapping = {"a": 0}, collections.UserDict(a=0)
        shown = mapping, plain.values()

        def function(x):
            mapping["a"] = plain["a"] = 1
            log.warning("%s %s", *shown)
            mapping["a"] = plain["a"] = 0

        return function, nothing

    as_in_eager(make)


def test_a_handler_gains_a_callback():
    class Hooks(logging.Handler):
        def emit(self, record):
            for callback in self.callbacks:
                callback()

    def make(seen):
        box, log, hooks = Box(), logging.Logger("sinks"), Hooks()
        hooks.callbacks = []
        log.addHandler(hooks)

        def function(x):
            box.value = 1
            log.warning("")
            box.value = 0

        return function, lambda i: i == LATE and hooks.callbacks.append(lambda: seen.append(box.value))

    assert jitspec.stats(as_in_eager(make)).hits == LATE - 1


def test_a_handler_that_exits_and_a_closed_file_stop_the_call_at_their_line():
    def exits(seen):
        log, total = logger_with(lambda record: record.args[0] == LATE and sys.exit()), torch.zeros(())
        return lambda x: log.warning("%d", x.item()) or total.add_(1).item(), nothing

    def closes(seen):
        tee, total = Tee(io.StringIO()), torch.zeros(())

        def prepare(i):
            seen.append(total.item())
            if i == LATE:
                tee.files[0].close()

        return lambda x: print(file=tee) or total.add_(1).item(), prepare

    as_in_eager(exits)
    assert jitspec.stats(as_in_eager(closes)).hits == LATE - 1


def test_a_call_catches_the_error_of_a_handler():
    def make(seen):
        log = logger_with(lambda record: 1 / (record.args[0] - LATE))

        def function(x):
            try:
                log.warning("%d", x.item())
            except ZeroDivisionError:
                return "caught"

        return function, nothing

    as_in_eager(make)


def test_what_a_handler_defers_waits_for_the_end_of_the_call():
    def make(seen):
        log = logger_with(lambda _: jitspec.defer(seen.append, "deferred"))

        class Model(nn.Module):
            def forward(self, x):
                log.warning("")
                seen.append("last line")

        return Model()

    fast = jitspec.jit(make(seen := []))
    for _ in range(CALLS):
        fast(torch.ones(1))
    assert seen == ["last line", "deferred"] * CALLS


def test_a_file_that_only_writes_to_files_needs_no_search_on_a_hit():
    model, tee = nn.Sequential(nn.Identity()), Tee(io.StringIO(), io.StringIO())
    fast = jitspec.jit(lambda x: print(model(x).item(), file=tee))
    for i in range(4):
        fast(torch.tensor(i))
    assert tee.files[1].getvalue().split() == list("0123") and jitspec.stats(fast).hits == 3
    assert "refers to" not in str(jitspec.explain(fast, guards=True))


@pytest.mark.parametrize("writes_later", [False, True])
def test_a_large_tensor_is_copied_for_output_only_if_it_is_written_later(writes_later):
    def make(seen):
        weight, log = torch.zeros(100, 100), logger_with(lambda record: seen.append(record.getMessage()))

        def function(x):
            weight.add_(1)
            log.warning("%s", weight)
            text = str(weight.t())
            if writes_later:
                weight.mul_(2)
            return text

        return function, nothing

    fast = as_in_eager(make)
    graph = entries(fast)[0].trace.graph
    copies = {node.results for node in graph.nodes if node.op is torch.ops.aten.clone.default}
    assert copies.isdisjoint(graph.outputs) != writes_later and jitspec.stats(fast).hits == CALLS - 1


def test_a_reason_is_worded_without_a_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.rmdir(tmp_path)
    fast = jitspec.jit(lambda: pprint.pformat(1))
    assert fast() == "1" and "calls pprint.pformat" in str(jitspec.explain(fast))


def test_wording_a_reason_does_not_warn_of_the_users_source(tmp_path):
    (file := tmp_path / "source.py").write_text('def function(): time.sleep(0 * len("\\d"))')
    with warnings.catch_warnings(record=True, action="always") as caught:
        exec(compile(file.read_text(), str(file), "exec"), namespace := {"time": time})
        caught.clear()
        jitspec.jit(namespace["function"])()
    assert not caught
