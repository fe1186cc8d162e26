"""The files of a saved program: damaged, hostile, huge, or half written. And the command line."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from checks import assert_native, assert_same
from torch import nn

import jitspec
from jitspec import ProgramError
from jitspec.__main__ import main
from jitspec.saved import folder as files

X = torch.linspace(-1, 2, 12).view(3, 4)


def save(path, model=None, x=X):
    model = model or nn.Linear(4, 2)
    fast = jitspec.jit(model.requires_grad_(False))
    fast(x)
    jitspec.save(fast, path)
    return model


def weights_of(path):
    return path / json.loads((path / "program.json").read_bytes())["weights"]


def edit(path, place, value):
    document = target = json.loads((path / "program.json").read_bytes())
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
    for key in parents:
        target = target[key]
    target[last] = value
    (path / "program.json").write_text(json.dumps(document))


def nested(depth):
    return [nested(depth - 1)] if depth else []


OUTSIDE = {"op": "aten.as_strided.default", "args": [{"value": "v0"}, [4, 2], [1, 4], 1], "kwargs": {}}
OUTSIDE["results"] = {"name": "v1", "dtype": "float32", "shape": [4, 2], "strides": [1, 4]}


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("format", 3, "format 3, newer .* Upgrade jitspec"),
        ("weights", "../other.safetensors", "not a plain file name"),
        ("weights", "/other.safetensors", "not a plain file name"),
        ("weights", "absent.safetensors", "No such file"),
        ("tensors.0.shape", [2**32, 2**32], "more than .* bytes"),
        ("tensors.0.shape", [-1, 4], "out of range"),
        ("tensors.0.offset", 99, "ends at byte"),
        ("tensors.0.dtype", "load", "not a dtype"),
        ("tensors.0.dtype", "int32", "the state fits no entry"),
        ("state.forward", {"kind": "attribute", "value": 1}, "name is not available"),
        ("entries.0.nodes.0.op", "aten.from_file.default", "not among the operators"),
        ("entries.0.nodes.0.op", "torch.save", "not among the operators"),
        ("entries.0.nodes.0.op", "aten.add.t", "not among the operators"),
        ("entries.0.nodes.0", OUTSIDE, "outside its storage|out of bounds"),
        ("entries.0.nodes.1.results.shape", [3, 9], r"a result is f32\[3,2\]"),
        ("entries.0.result", {"value": "v99"}, "result: 'v99' is missing"),
        ("entries.0.result", nested(40), "nested more than 32"),
        ("entries.0.checks.2.path", ["args", 0, {"attribute": "__class__"}], "belongs to Python"),
        ("entries", [{}] * 1025, "more than 1,024 entries"),
    ],
)
def test_load_names_what_is_wrong(tmp_path, place, value, message):
    save(tmp_path)
    edit(tmp_path, place, value)
    with pytest.raises(ProgramError, match=message):
        jitspec.load(tmp_path)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="slices are hashable")
def test_a_key_must_be_hashable(tmp_path):
    save(tmp_path)
    check = {"path": ["kwargs", {"slice": [0, 1, None]}], "test": "length", "expected": 0}
    edit(tmp_path, "entries.0.checks.1", check)
    with pytest.raises(ProgramError, match="unhashable"):
        jitspec.load(tmp_path)


@pytest.mark.parametrize("find", [weights_of, lambda path: path / "program.json"])
def test_files_must_be_regular_and_inside(tmp_path, find):
    save(tmp_path / "program")
    file = find(tmp_path / "program")
    file.symlink_to(file.rename(tmp_path / "outside"))
    with pytest.raises(ProgramError, match="leads out of the folder"):
        jitspec.load(tmp_path / "program")
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(ProgramError, match="not a regular file"):
        jitspec.load(tmp_path / "program")


def test_a_file_imports_nothing(tmp_path):
    save(tmp_path)
    record = {"module": "tabnanny", "class": "Whitespace", "base": "object", "fields": [], "items": []}
    edit(tmp_path, "entries.0.result", {"object": {**record, "attributes": {"n": 1}}})
    assert vars(jitspec.load(tmp_path)(X)) == {"n": 1} and "tabnanny" not in sys.modules


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_descriptions_as_editors_save_them(tmp_path, encoding):
    model, description = save(tmp_path), tmp_path / "program.json"
    description.write_text(description.read_text("utf-8"), encoding, newline="\r\n")
    assert_same(jitspec.load(str(tmp_path))(X), model(X))


def test_weights_are_stored_once_aligned_and_as_readable_as_the_description(tmp_path):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[2].weight = nn.Parameter(model[1].weight.t())
    save(tmp_path, model)
    loaded = jitspec.load(tmp_path)
    weights = dict(loaded.named_parameters())
    assert len(safetensors.torch.load_file(weights_of(tmp_path))) == 5
    assert weights["1.weight"].data_ptr() == weights["2.weight"].data_ptr()
    assert all(weight.data_ptr() % 64 == 0 for weight in weights.values())
    assert weights_of(tmp_path).stat().st_mode == (tmp_path / "program.json").stat().st_mode


@pytest.mark.parametrize("gibibytes", [2, 4])
def test_large_weights_are_mapped(tmp_path, gibibytes):
    """A small embedding is grown into a sparse file, of which only the last row is ever read."""
    save(tmp_path, nn.Embedding(16, 4), torch.tensor([0]))
    rows, last_row = (gibibytes << 26) + 16, torch.arange(4.0)
    edit(tmp_path, "tensors.0.shape", [rows, 4])
    edit(tmp_path, "entries.0.checks.3.expected.shape", [rows, 4])
    header = json.dumps({"weight": {"dtype": "F32", "shape": [rows, 4], "data_offsets": [0, 16 * rows]}})
    with weights_of(tmp_path).open("wb") as file:
        file.write((120).to_bytes(8, "little") + header.ljust(120).encode())
        file.seek(16 * (rows - 1), os.SEEK_CUR)
        file.write(last_row.numpy().tobytes())

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before, loaded = resident(), jitspec.load(tmp_path)
    for _ in range(4):
        assert_same(loaded(torch.tensor([rows - 1])), last_row[None])
    assert_native(loaded)
    assert resident() - before < 500 << 20


def test_saving_again_replaces_only_its_own_files(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    first, loaded = save(tmp_path), jitspec.load(tmp_path)
    second = save(tmp_path)
    assert {p.name for p in tmp_path.iterdir()} == {
        "model.safetensors",
        "program.json",
        weights_of(tmp_path).name,
    }
    assert_same((loaded(X), jitspec.load(tmp_path)(X)), (first(X), second(X)))
    (tmp_path / "program.json").write_text('{"mine": true}')
    with pytest.raises(ProgramError, match="Move that file away"):
        save(tmp_path)
    assert (tmp_path / "program.json").read_text() == '{"mine": true}'


def test_saving_again_keeps_each_files_permissions(tmp_path):
    save(tmp_path)
    (tmp_path / "program.json").chmod(0o640), weights_of(tmp_path).chmod(0o400)
    save(tmp_path)
    modes = [path.stat().st_mode & 0o777 for path in (tmp_path / "program.json", weights_of(tmp_path))]
    assert modes == [0o640, 0o400]


@pytest.mark.parametrize("step", ["_write_blocks", "_move", "_remove"])
@pytest.mark.parametrize("calls", [0, 1])
def test_a_save_in_the_middle_of_another(tmp_path, monkeypatch, step, calls):
    models, original, count = [save(tmp_path)], getattr(files, step), itertools.count()

    def overtaken(*args):
        if next(count) == calls:
            models.append(save(tmp_path))
        return original(*args)

    monkeypatch.setattr(files, step, overtaken)
    models.append(save(tmp_path))
    assert any(torch.allclose(jitspec.load(tmp_path)(X), model(X)) for model in models[1:])
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_in_the_middle_of_a_load(tmp_path, monkeypatch):
    models, read_blocks = [save(tmp_path)], files._read_blocks

    def overtaken(*args):
        if len(models) == 1:
            models.append(save(tmp_path))
        return read_blocks(*args)

    monkeypatch.setattr(files, "_read_blocks", overtaken)
    assert_same(jitspec.load(tmp_path)(X), models[1](X))


def test_saving_and_loading_without_posix(tmp_path):
    script = """
import os, sys, torch
sys.modules["fcntl"] = None
del os.geteuid, os.getuid, os.O_DIRECTORY, os.chown, os.register_at_fork
from jitspec import *
fast = jit(torch.nn.Linear(2, 2).requires_grad_(False), warmup=0)
want = fast(torch.ones(2))
save(fast, sys.argv[1]), save(fast, sys.argv[1])
torch.testing.assert_close(load(sys.argv[1])(torch.ones(2)), want)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_saving_where_no_thread_can_start(tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("_thread.start_new_thread", refuse)
    model = save(tmp_path)
    assert_same(jitspec.load(tmp_path)(X), model(X))


def test_a_failed_save_leaves_the_previous_program(tmp_path, monkeypatch):
    def disk_full(blocks, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    model, before = save(tmp_path), set(tmp_path.iterdir())
    monkeypatch.setattr(safetensors.torch, "save_file", disk_full)
    with pytest.raises(ProgramError, match="No space left"):
        save(tmp_path)
    assert set(tmp_path.iterdir()) == before
    assert_same(jitspec.load(tmp_path)(X), model(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # about forking with threads
@pytest.mark.parametrize("renames", [0, 1])
def test_a_killed_save_leaves_the_previous_program(tmp_path, renames):
    model = save(tmp_path)
    if (child := os.fork()) == 0:
        try:
            steps = iter([os.replace] * renames + [lambda *_: os.kill(os.getpid(), signal.SIGKILL)])
            files.os.replace = lambda *paths: next(steps)(*paths)
            save(tmp_path)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert_same(jitspec.load(tmp_path)(X), model(X))
    save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_seeded_corruptions():
    script = Path(__file__).with_name("corruptions.py")
    run = subprocess.run([sys.executable, script, "300"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    outcomes = json.loads(run.stdout)
    assert outcomes["refused"] > 150 and outcomes["loaded, and runs"] > 10


def test_inspect(tmp_path, capsys):
    save(tmp_path, nn.BatchNorm1d(4))
    assert main(["inspect", str(tmp_path), "--graph", "--state"]) == 0
    shown = capsys.readouterr().out
    for part in (
        "format 1",
        "input: f32[3,4]",
        "running_var: f32[4]",
        "changes num_batches_tracked",
        "aten.",
    ):
        assert part in shown
    assert main(["inspect", str(tmp_path / "absent")]) == 1
    assert "not a folder" in capsys.readouterr().err


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert "native back end: works" in shown and "features:" in shown and "torch 2." in shown
