"""What a user gets from installing jitspec."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from test_docs import samples

ROOT = Path(__file__).parent.parent

TYPED_USE = """
import torch
import jitspec

@jitspec.jit
def bare(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor: ...

class Net(torch.nn.Module):
    @jitspec.jit(strict=True)
    def step(self, count: int) -> str: ...

reveal_type(bare)
reveal_type(Net().step)
reveal_type(jitspec.jit(Net()))
"""


def python(*args, cwd, check=True):
    done = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_runs_the_first_example_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "jitspec", source / "jitspec", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "jitspec" / "py.typed").exists()
    files = [{path.relative_to(top) for path in top.glob("jitspec/**/*.py")} for top in (source, site)]
    assert files[0] == files[1]
    script = samples(ROOT / "README.md", without="from_pretrained")
    output = python("-c", script + "\nprint(jitspec.__file__)", cwd=site)
    assert "98 hits, 2 misses" in output and "Entry 1: native" in output and str(site) in output


def test_a_type_checker_sees_the_signature_under_the_decorator(tmp_path):
    (tmp_path / "use.py").write_text(TYPED_USE)
    output = python(
        "-m", "mypy", tmp_path / "use.py", cwd=ROOT, check=False
    )  # shares the cache of `make lint`
    output = output.replace("builtins.", "")
    assert "def (x: torch._tensor.Tensor, scale: float =) -> torch._tensor.Tensor" in output
    assert "def (count: int) -> str" in output
    assert '"use.Net"' in output
