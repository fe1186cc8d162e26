"""A saved program keeps what its Python asked about torch's modes, settings and strides."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from checks import assert_same
from torch import nn

import jitspec
from jitspec.saved import rehearsal


def reloaded(fast, folder):
    jitspec.save(fast, folder)
    return jitspec.load(folder)


MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.mark.parametrize("recorded_under", MODES)
@pytest.mark.parametrize(
    "question",
    [
        lambda y: torch.is_grad_enabled(),
        lambda y: torch.is_inference_mode_enabled(),
        lambda y: y.requires_grad,
    ],
)
def test_each_mode_takes_its_own_branch(question, recorded_under, tmp_path):
    layer, x = nn.Linear(2, 2), torch.randn(2)

    def f(x):
        y = layer(x)
        return y if question(y) else y.softmax(-1)

    fast = jitspec.jit(f)
    with recorded_under():
        fast(x)
    loaded = reloaded(fast, tmp_path)
    for mode in MODES * 2:
        with mode():
            for _ in range(4):
                assert_same(loaded(x), f(x).detach())
    assert jitspec.stats(loaded).hits > 12


@pytest.mark.parametrize("recorded_under", MODES[:2])
def test_branch_on_an_argument_that_required_grad(recorded_under, tmp_path):
    fast = jitspec.jit(lambda x: x * 2 if x.requires_grad else x * 3)
    with recorded_under():
        fast(torch.ones(1, requires_grad=True))
    loaded = reloaded(fast, tmp_path)
    for mode in MODES:
        with mode():
            assert loaded(torch.ones(1)) == 3


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.last, self.generator = torch.zeros(2), torch.Generator()

    @jitspec.jit
    def forward(self, x):
        if not torch.is_grad_enabled():
            self.calls += 1
            self.last = x + torch.randn(2, generator=self.generator) + 0 * torch.rand(2)
        return self.last + self.calls


def test_saving_has_no_effects(tmp_path):
    model, x = Stateful(), torch.ones(2)
    model(x)
    last, streams = model.last, (torch.get_rng_state(), model.generator.get_state())
    loaded = reloaded(model, tmp_path)
    assert model.last is last and model.calls == 0 and model.calls._version == 0
    assert_same((torch.get_rng_state(), model.generator.get_state()), streams)
    with torch.no_grad():
        for _ in range(3):
            assert_same(loaded(x), model(x))


def test_one_tensor_passed_twice_is_rehearsed_as_one(tmp_path):
    fast, x = jitspec.jit(lambda a, b, c: a + b + c if torch.is_grad_enabled() else a * b - c), torch.ones(2)
    fast(x, x, torch.ones(1))
    loaded = reloaded(fast, tmp_path)
    with torch.no_grad():
        assert_same(loaded(x, x, torch.ones(1)), x - 1)


def test_branch_that_cannot_be_traced_is_turned_down(tmp_path, capsys):
    log = []

    def f(x):
        if not torch.is_grad_enabled():
            log.append(x)
            print("inference")
        return x + 1

    fast = jitspec.jit(f)
    fast(torch.ones(1))
    loaded = reloaded(fast, tmp_path)
    assert not log and not capsys.readouterr().out and torch.is_grad_enabled()
    assert loaded(torch.ones(1)) == 2
    with torch.no_grad(), pytest.raises(jitspec.ProgramError, match="is_grad_enabled is False"):
        loaded(torch.ones(1))


def test_question_that_changes_nothing_leaves_no_check(tmp_path):
    def f(x):
        with torch.no_grad():
            x = x * 2
        return x + 1 if x.requires_grad else x

    fast = jitspec.jit(f)
    fast(torch.ones(1))
    jitspec.save(fast, tmp_path)
    (entry,) = json.loads((tmp_path / "program.json").read_text())["entries"]
    assert all(check["path"][0] != "settings" for check in entry["checks"])


def test_flag_that_changes(tmp_path):
    def f(x):
        return x * 2 if torch.backends.cudnn.enabled else x * 3

    fast, x = jitspec.jit(f), torch.ones(1)
    fast(x)
    early = reloaded(fast, tmp_path / "early")
    for _ in range(4):
        assert early(x) == 2
    with torch.backends.cudnn.flags(enabled=False):
        with pytest.raises(jitspec.ProgramError, match="cudnn"):
            early(x)
        late = reloaded(fast, tmp_path / "late")
        assert late(x) == 3
    assert late(x) == 2


def test_free_strides(tmp_path):
    chunks = [torch.ones(1, length)[:, :4] for length in (4, 9)]
    blind, reader = jitspec.jit(lambda x: x + 1), jitspec.jit(lambda x: x * x.stride(0))
    blind(chunks[0]), reader(chunks[0])
    assert_same(reloaded(blind, tmp_path / "blind")(chunks[1]), chunks[1] + 1)
    loaded = reloaded(reader, tmp_path / "reader")
    for _ in range(4):
        assert_same(loaded(chunks[0]), chunks[0] * 4)
    with pytest.raises(jitspec.ProgramError, match="strided"):
        loaded(chunks[1])


@pytest.mark.parametrize("asked", [lambda x: x, lambda x: x[0]])
def test_argument_that_requires_grad_without_grad_mode(asked, tmp_path):
    fast = jitspec.jit(lambda x: x * 2 if asked(x).requires_grad else x * 3)
    plain, tracked = torch.ones(1), torch.ones(1, requires_grad=True)
    with torch.no_grad():
        fast(plain)
        early = reloaded(fast, tmp_path / "early")
        fast(tracked)
        late = reloaded(fast, tmp_path / "late")
        for _ in range(4):
            assert (early(plain), late(plain), late(tracked)) == (3, 3, 2)
        with pytest.raises(jitspec.ProgramError, match="requires_grad=True"):
            early(tracked)


@pytest.mark.parametrize(
    ("function", "version"),
    [
        (nn.Linear(4, 2), 1),
        (nn.TransformerEncoderLayer(4, 2, 8).eval(), 1),
        (torch.no_grad()(lambda x: x + 1), 1),
        (lambda x: x * torch.is_grad_enabled(), 2),
        (lambda x: x * x.stride(0), 2),
        (lambda x: x * x.requires_grad, 2),
        (lambda x: torch.linalg.svdvals(x), 2),
        (lambda x: x.nanquantile(x[0]), 2),
    ],
)
def test_only_a_program_that_needs_it_has_format_2(function, version, tmp_path):
    fast = jitspec.jit(function)
    with torch.no_grad():
        fast(torch.ones(1, 4))
    jitspec.save(fast, tmp_path)
    assert json.loads((tmp_path / "program.json").read_text())["format"] == version


def test_format_2_still_opens():
    """Never save this program again: every later release must open it as it is.

    It is `x * weight * x.stride(0) + 10 * torch.is_grad_enabled() + 100 * x.requires_grad`.
    """
    loaded, x = jitspec.load(Path(__file__).parent / "data/format2"), torch.ones(1, 2)
    for _ in range(4):
        assert loaded(x).tolist() == [[12, 14]]
        with torch.no_grad():
            assert loaded(x).tolist() == [[2, 4]]
            assert loaded(x.clone().requires_grad_()).tolist() == [[102, 104]]
    with pytest.raises(jitspec.ProgramError, match="strided"):
        loaded(torch.ones(1, 3)[:, :2])


def test_saving_keeps_what_another_thread_writes_and_draws(tmp_path, monkeypatch):
    weight, calls, streams = torch.zeros(1), torch.zeros(1), []

    def f(x):
        if not torch.is_grad_enabled():
            calls.add_(1)
        return x * weight

    def train():
        weight.add_(1 + 0 * torch.rand(1))
        streams.append(torch.get_rng_state())

    fast, run = jitspec.jit(f), rehearsal._Rehearsal.run
    fast(torch.ones(1))
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(
            rehearsal._Rehearsal, "run", lambda *args: (run(*args), pool.submit(train).result())
        )
        jitspec.save(fast, tmp_path)
    assert weight == len(streams) > 0 and calls == 0 and torch.equal(torch.get_rng_state(), streams[-1])


def noisy_scan(x):
    return jitspec.scan(lambda h, row: (h + row * torch.rand(4), h), x[0], x.repeat(20, 1))[0] + torch.rand(4)


OWN_GENERATOR = torch.Generator()
RANDOM = {
    "rand": lambda x: x + torch.rand(4) + torch.randn(4) + torch.rand_like(x) + torch.randn_like(x),
    "integers": lambda x: x + torch.randint(9, (4,)) + torch.randperm(4) + torch.randint_like(x, 2, 9),
    "own generator": lambda x: x + torch.randn(4, generator=OWN_GENERATOR),
    "in place": lambda x: x.clone().uniform_().bernoulli_(0.5).exponential_(),
    "distributions": lambda x: torch.normal(x, 1.0) + torch.bernoulli(x * 0 + 0.5) + torch.poisson(x * x),
    "multinomial": lambda x: torch.multinomial(x * x + 1, 1) + torch.multinomial(x * x + 1, 2),
    "dropout": lambda x: nn.functional.dropout(x) + torch.native_dropout(x, 0.5, True)[0],
    "rrelu": lambda x: nn.functional.rrelu(x, training=True),
    "attention": lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "gru": nn.GRU(4, 4, 2, dropout=0.5).requires_grad_(False),
    "scan": noisy_scan,
}


@pytest.mark.parametrize("name", RANDOM)
def test_saving_uses_no_random_numbers_while_another_thread_lives(name, tmp_path):
    function, x = RANDOM[name], torch.ones(3, 4)
    fast = jitspec.jit(lambda x: x + 1 if torch.is_grad_enabled() else function(x))
    fast(x)
    streams = torch.get_rng_state(), OWN_GENERATOR.get_state()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        jitspec.save(fast, tmp_path)
    assert_same((torch.get_rng_state(), OWN_GENERATOR.get_state()), streams)
    loaded = jitspec.load(tmp_path)
    with torch.no_grad():
        torch.manual_seed(0)
        got = loaded(x)
        torch.manual_seed(0)
        assert_same(got, function(x))
