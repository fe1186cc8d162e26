"""The samples, links and examples that users start from all work."""

import importlib.util
import json
import re
import runpy
import tomllib
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
import torch

from bench import chart, sweep

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
SHORT_RUNS = {
    "physics_informed.py": ["--goal", "0.1"],
    "ppo_cartpole.py": ["--goal", "25"],
    "stable_baselines.py": ["--timesteps", "128", "--rollout", "128"],
}


def samples(page, without=None):
    """A page's Python blocks as one script, with each line where it is on the page.

    Blocks that contain the text `without` are left out.
    """

    def blank_if_unwanted(block):
        return "\n" * block[0].count("\n") if without and without in block[0] else block[0]

    text = re.sub(r"```.*?```", blank_if_unwanted, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    lines, indent = [], None
    for line in text.splitlines():
        if line.strip().startswith("```"):
            indent = line.index("`") if line.strip() == "```python" else None
            line = ""
        lines.append("" if indent is None else line[indent:])
    return "\n".join(lines)


def skip_without_imports(script):
    for name in re.findall(r"^(?:from|import) (\w+)", script, re.MULTILINE):
        if name not in {example.stem for example in EXAMPLES} and not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed")


# Samples that load a pretrained model need one to stand in for the hub's, so they run in `test_recipes.py`.
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("page", [p for p in PAGES if p.name != "recipes.md"], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    skip_without_imports(samples(page))
    if "torch.jit.trace" in samples(page) and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(samples(page), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_architecture_page_lists_the_package_in_the_order_of_its_imports():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page.split("## The package")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == " | ".join(layers).split(" | ")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_examples_run_from_the_cache(example, capsys, monkeypatch):
    skip_without_imports(example.read_text(encoding="utf-8"))
    misses = "[12]"
    if example.name == "generate.py":
        misses = "[23]"  # the first prompt, any prompt, and any later token
    monkeypatch.setattr("sys.argv", [str(example), *SHORT_RUNS.get(example.name, [])])
    monkeypatch.syspath_prepend(example.parent)
    runpy.run_path(str(example), run_name="__main__")
    counters = re.findall(r"hits=\d+, misses=\d+, fallbacks=\d+", capsys.readouterr().out)
    assert counters
    for each in counters:
        assert re.fullmatch(rf"hits=\d{{3,}}, misses={misses}, fallbacks=0", each)


@pytest.mark.parametrize("interface", sweep.INTERFACES)
def test_each_interface_of_the_sweep_hits_and_agrees_with_eager(interface):
    assert sweep.measure(interface, "small", seconds=0)[-1] != "no hit"


def test_the_chart_shows_jitspec_and_the_fastest_peer(tmp_path):
    times = {"jitspec": 2.0, "eager": 20.0, "onnx": 5.0, "compile": 40.0}
    results = [{"workload": "policy", "threads": 1, "dtype": "float32", "microseconds": times}]
    (tmp_path / "race.json").write_text(json.dumps(results))
    chart.main([str(tmp_path / "race.json"), "-o", str(tmp_path / "speed.svg")])
    assert {"policy", "10.0x", "4.0x ONNX Runtime"} <= set(
        ET.parse(tmp_path / "speed.svg").getroot().itertext()
    )
