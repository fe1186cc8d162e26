"""Jobs that no few entries can serve, where the decorator has only to do no harm.

`jobs.py` describes the form of a job.
"""

import random

import torch
from torch import nn

from bench.size_jobs import draw, tiny_llama


def network(layers):
    modules = (module for _ in range(layers) for module in (nn.Linear(24, 24), nn.Tanh()))
    return nn.Sequential(*modules).requires_grad_(False)


def loop_of_any_length(jit):
    """A Python loop of 1-200 turns, so each length is another graph."""
    net, x = network(1), torch.randn(1, 24)

    @jit
    def unroll(x, turns):
        for _ in range(turns):
            x = net(x) + 0.1
        return x

    return lambda i: unroll(x, random.Random(i).randint(1, 200))


def many_tenants(jit):
    """A string picks one of 2,000 scales, a few of them often and most of them rarely."""
    net, x, scales = network(6), torch.randn(1, 24), {f"tenant {n}": torch.rand(24) for n in range(2000)}
    serve = jit(lambda x, tenant: net(x) * scales[tenant])
    tenants = random.Random(0).choices(list(scales), [1 / (n + 1) for n in range(2000)], k=100_003)
    return lambda i: serve(x, tenants[i % len(tenants)])


def until_converged(jit):
    """The number of turns depends on the data."""
    net, xs = network(1), [torch.randn(1, 24) * 3**n for n in range(40)]

    @jit
    def solve(x):
        while x.abs().max() > 1:
            x = 0.5 * x + 0.1 * net(x)
        return x

    return lambda i: solve(xs[random.Random(i).randrange(40)])


def recursion_over_trees(jit):
    """A recursive net over 3,000 random trees of 2-30 leaves."""
    merge, shapes = nn.Linear(48, 24).requires_grad_(False), random.Random(0)

    def grow(leaves):
        left = shapes.randint(1, leaves - 1) if leaves > 1 else 0
        return (grow(left), grow(leaves - left)) if left else torch.randn(1, 24)

    @jit
    def encode(tree):
        if not isinstance(tree, tuple):
            return tree
        return merge(torch.cat([encode(child) for child in tree], 1)).tanh()

    trees = [grow(shapes.randint(2, 30)) for _ in range(3000)]
    return lambda i: encode(trees[i % len(trees)])


def many_branches(jit):
    """Ten branches on tensor values, which make 1,024 ways through the call."""
    experts = [(network(1), network(1)) for _ in range(10)]
    xs = torch.randn(5000, 1, 24).unbind()

    @jit
    def route(x):
        for number, (left, right) in enumerate(experts):
            x = x + (left(x) if x[0, number] > 0 else right(x))
        return x

    return lambda i: route(xs[i % len(xs)])


def short_phases(jit):
    """A string that lasts for 2-300 calls and never returns, so each entry soon goes out of use."""
    net, x, lengths = network(20), torch.randn(1, 24), random.Random(0)
    label = jit(lambda x, name: net(x) * len(name))
    names = [f"phase {n}" for n in range(2000) for _ in range(lengths.choice([2, 5, 20, 300]))]
    return lambda i: label(x, names[i % len(names)])


def growing_history(jit):
    """The call appends to a list, and goes through all of it. The list is emptied every 150 calls."""
    net, x, history = network(2), torch.randn(1, 24), []

    @jit
    def remember(x):
        history.append(net(x))
        return torch.stack([past * 0.9 for past in history]).mean(0)

    def step(i):
        if i % 150 == 0:
            history.clear()
        return remember(x)

    return step


def whole_generate(jit):
    """`jit(model.generate)` on a small Llama, with prompts of 2-300 tokens and 4-16 new ones."""
    generate = jit(tiny_llama().generate)

    def step(i):
        sizes, data = draw(i)
        prompt = torch.randint(3, 256, (1, sizes.randint(2, 300)), generator=data)
        return generate(prompt, max_new_tokens=sizes.randint(4, 16), do_sample=False)

    return step


def quantised_model(jit):
    """An MLP with dynamic 8-bit quantisation, on 1-64 rows."""
    model = jit(torch.ao.quantization.quantize_dynamic(network(6), {nn.Linear}))

    def step(i):
        sizes, data = draw(i)
        return model(torch.randn(sizes.randint(1, 64), 24, generator=data))

    return step


JOBS = {
    job.__name__: job
    for job in (
        loop_of_any_length,
        many_tenants,
        until_converged,
        recursion_over_trees,
        many_branches,
        short_phases,
        growing_history,
        whole_generate,
        quantised_model,
    )
}
