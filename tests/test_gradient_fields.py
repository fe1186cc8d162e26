"""`.grad` as state that a jitted call reads and writes."""

import pytest
import torch

import jitspec


def hits(function):
    return jitspec.stats(function).hits


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_update_reads_and_clears_gradients(set_to_none):
    def run(wrap):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2)

        @wrap
        def update():
            with torch.no_grad():
                for p in model.parameters():
                    if p.grad is not None:
                        p.sub_(0.1 * p.grad)
            model.zero_grad(set_to_none)

        for n in range(9):
            model(torch.randn(4, 3)).square().sum().backward()
            if n % 3 == 2:
                model.bias.grad = None
            update()
        return update, [(p, p._version, p.grad) for p in model.parameters()]

    update, got = run(jitspec.jit(warmup=0))
    torch.testing.assert_close(got, run(lambda f: f)[1])
    assert hits(update) >= 6


def test_a_gradient_is_set_and_deleted():
    weight = torch.ones(3, requires_grad=True)

    @jitspec.jit(warmup=0)
    def assign(x):
        del weight.grad
        weight.grad = 2 * x
        local = x + 1
        local.grad = x
        return weight.grad, local, weight.grad_fn is None, (weight * x).grad_fn is None

    for _ in range(3):
        x = torch.randn(3)
        gradient, local, *are_leaves = assign(x)
        assert gradient is weight.grad and local.grad is x and are_leaves == [True, False]
        torch.testing.assert_close(gradient, 2 * x)
    assert hits(assign) == 2
    with pytest.raises(RuntimeError, match="size"):
        assign(torch.randn(4))
