"""The disk cache of machine code: whatever goes wrong with it costs a compile and nothing else."""

import errno
import os
import subprocess
import sys

import pytest

from jitspec.__main__ import main
from jitspec.backends.native.codegen import diskcache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JITSPEC_CACHE_DIR", str(tmp_path / "caché 1"))
    return tmp_path / "caché 1"


def compiles(name="a"):
    """Whether fetching had to compile. The answer must be right either way."""
    made, code = [], name.encode() * 100
    assert diskcache.fetch({"ir": name}, lambda: made.append(1) or code) == code
    return bool(made)


def test_entries_are_keyed_and_private(folder):
    assert [compiles("a"), compiles("b"), compiles("a")] == [True, True, False]
    assert all(not path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


def test_an_empty_setting_turns_it_off(monkeypatch):
    monkeypatch.setenv("JITSPEC_CACHE_DIR", "")
    assert compiles() and compiles()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep caches elsewhere")
def test_it_is_on_by_default(tmp_path, monkeypatch):
    monkeypatch.delenv("JITSPEC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compiles() and not compiles() and list((tmp_path / "jitspec").iterdir())


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles() and not compiles()


def test_an_entry_under_another_name_is_not_used(folder):
    compiles("a"), compiles("b")
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert compiles("a") != compiles("b")


def test_what_others_can_write_is_not_used(folder):
    compiles()
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert compiles() and not compiles()
    folder.chmod(0o777)
    assert compiles() and compiles("b") and list(folder.iterdir()) == [entry]


def test_another_users_folder_is_not_used(folder, monkeypatch):
    compiles()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert compiles()


@pytest.mark.parametrize(("step", "code"), [("replace", errno.ENOSPC), ("open", errno.EROFS)])
def test_a_full_or_read_only_disk(folder, monkeypatch, step, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    compiles("a")
    with monkeypatch.context() as patch:
        patch.setattr(os, step, fail)
        assert compiles("b") and compiles("b") and not compiles("a")
    assert len(list(folder.iterdir())) == 1


def test_a_file_in_place_of_the_folder(folder):
    folder.write_text("mine")
    assert compiles() and compiles()


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setattr(diskcache, "MAX_BYTES", 300)
    compiles("a"), compiles("b")
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    compiles("a"), compiles("c")
    assert [compiles("a"), compiles("c"), compiles("b")] == [False, False, True]


def test_few_writes_list_the_folder_and_it_stays_within_its_size(folder, monkeypatch):
    listings, list_entries = [], diskcache.entries
    monkeypatch.setattr(diskcache, "MAX_BYTES", 200_000)
    monkeypatch.setattr(diskcache, "entries", lambda place: listings.append(place) or list_entries(place))
    for number in range(2000):
        diskcache.fetch({"ir": str(number)}, lambda: bytes(100))
    assert 0 < len(listings) < 100
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 200_000


def test_it_is_not_used_where_owners_are_unknown(folder, monkeypatch):
    monkeypatch.delattr(os, "geteuid")
    assert compiles() and compiles()


def test_the_command_shows_and_clears_only_its_own_files(folder, capsys):
    compiles()
    (folder / "notes.txt").write_text("mine")
    assert main(["cache"]) == 0 and "1 entries" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and "0 entries" in capsys.readouterr().out
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


WORK = """
import os, signal, sys, torch, jitspec
from jitspec.backends.native.codegen import library
from jitspec.frontend.wrappers import caches_of

def work():
    torch.set_num_threads(1)
    for width in range(3, 9):
        model, x = torch.nn.GRUCell(width, width).requires_grad_(False), torch.randn(2, width)
        fast = jitspec.jit(model, warmup=0)
        fast(x)
        torch.testing.assert_close(fast(x), model(x))
        assert all(entry.native.groups for entry in caches_of(fast)[0].entries)
"""
CROWD = """
def die_while_writing(writes):
    def kill(temporary, _):
        os.truncate(temporary, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    steps = iter([os.replace] * writes + [kill])
    os.replace = lambda *paths: next(steps)(*paths)

children = []
for number in range(8):
    if (child := os.fork()) == 0:
        if number < 3:
            die_while_writing(number // 2)
        work()
        os._exit(0)
    children.append(child)
codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
assert -9 in codes and set(codes[:3]) <= {0, -9} and codes[3:] == [0] * 5, codes
"""


def test_eight_processes_fill_it_while_some_are_killed_and_a_ninth_compiles_nothing(folder):
    subprocess.run([sys.executable, "-c", WORK + CROWD], check=True)
    # A new interpreter has other addresses and other hashes, so neither can be part of a key or of the code.
    subprocess.run([sys.executable, "-c", WORK + "library.compile_object = None\nwork()"], check=True)
