import collections

import pytest
import torch
from stateful_grammar import Step
from stateful_programs import Finding, Program, check, first_difference, is_allowed, shrink

import jitspec

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
CALL = [Step("begin_call(seed=0, t=0.3)"), Step("x, y = leaf(), new()"), Step("out = f(x, y, t)")]


def program_of(statements, result, calls):
    return Program(
        torch.float64, training=True, warmup=0, statements=statements, results=[result], calls=calls
    )


def test_stateful_programs_agree_with_eager():
    counts = collections.Counter()
    for seed in range(40):
        finding = check(seed, counts)
        assert finding is None, f"seed {seed}\n{shrink(finding)}"
    assert counts["hits"] > 0.7 * counts["calls"]
    assert counts["native"] > 0.5 * counts["calls"]
    assert counts["with a compiled backward pass"] > 0.2 * counts["calls"]


def test_whole_training_steps_agree_with_eager():
    counts = collections.Counter()
    for seed in (75, 82, 92):
        finding = check(seed, counts)
        assert finding is None, f"seed {seed}\n{shrink(finding)}"
    assert counts["native"] > 0.5 * counts["calls"]


def test_a_lost_gradient_is_found_and_shrunk(monkeypatch):
    jit = jitspec.jit
    monkeypatch.setattr(jitspec, "jit", lambda f, warmup: jit(lambda x, y, t: f(x.detach(), y, t)))
    program = program_of(["v0 = y.cos()", "v1 = x @ s.w"], "v1", calls=[[*CALL, Step("backward(out)")]] * 3)
    finding = shrink(first_difference(program, collections.Counter()))
    assert (finding.kind, finding.subject) == ("gradient is None", "x.grad")
    assert (finding.program.statements, len(finding.program.calls)) == (["v1 = x @ s.w"], 1)


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("v0 = y.tanh() @ y", False),
        ("v0 = torch.where(y * 3 / 3 > y, y, -y)", True),
        ("v0 = y[:, 1:].add_(y[:, :-1])", True),
        ("v0 = y[:, 2:].add_(y[:, :2])", False),
    ],
    ids=["plain", "tie", "overlapping write", "write beside its operand"],
)
def test_only_rounding_and_undefined_writes_excuse_a_difference(statement, allowed):
    finding = Finding(program_of([statement], "v0", calls=[CALL]), "value", "out[0]", eager=None, jitted=None)
    assert is_allowed(finding) == allowed
