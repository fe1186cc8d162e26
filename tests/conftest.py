import os

import pytest
import torch

from jitspec.backends import native
from jitspec.backends.native.ir import verifier
from jitspec.core import passes
from jitspec.core.verifier import verify
from jitspec.host import cpython


@pytest.fixture(scope="session", autouse=True)
def private_disk_cache(tmp_path_factory):
    os.environ["JITSPEC_CACHE_DIR"] = str(tmp_path_factory.mktemp("code"))


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def earlier_threads_do_not_count(monkeypatch):
    """Undo takes another path among threads, and libraries such as tqdm leave an idle one behind."""
    count = cpython.count_threads
    if earlier := count():
        monkeypatch.setattr(cpython, "count_threads", lambda: max(count() - earlier, 0))


@pytest.fixture(autouse=True)
def graphs_are_valid_after_each_pass(monkeypatch):
    """Noted and raised at the end, since jitspec takes an error in a pass for a reason to fall back."""
    stages, problems = passes.stages, []

    def verified(graph):
        for name, result in stages(graph):
            try:
                verify(result)
            except AssertionError as error:
                problems.append(f"after {name}: {error}")
            yield name, result

    monkeypatch.setattr(passes, "stages", verified)
    yield
    assert not problems, problems[0]


@pytest.fixture(autouse=True)
def statements_are_valid_after_each_pass(monkeypatch):
    stages, problems = native.stages, []

    def verified(lowered, passes):
        for name in stages(lowered, passes):
            try:
                verifier.verify(lowered)
            except AssertionError as error:
                problems.append(f"after {name}: {error}")
            yield name

    monkeypatch.setattr(native, "stages", verified)
    yield
    assert not problems, problems[0]
