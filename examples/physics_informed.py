"""Solve the heat equation with a physics-informed net, in eager and then with each step as one jitted call.

The net learns u(x, t) from the equation alone: u_t = k u_xx, u(x, 0) = sin(pi x), and u(-1, t) = u(1, t) = 0.
"""

import argparse
import math
import statistics
import time

import torch
from torch import nn

import jitspec

CONDUCTIVITY, POINTS, WIDTH = 0.1, 64, 24
MOST_STEPS, CHECK_EVERY = 20_000, 100


def exact(x, t):
    return torch.sin(math.pi * x) * torch.exp(-CONDUCTIVITY * math.pi**2 * t)


def derivative(u, x):
    return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0]


class Solver(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)
        )
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9995)

    def forward(self, x, t):
        return self.net(torch.cat([x, t], 1))

    @jitspec.jit
    def train_step(self):
        """Random points, derivatives of the net inside the loss, the backward pass, Adam and its schedule."""
        x = (2 * torch.rand(POINTS, 1) - 1).requires_grad_()
        t = torch.rand(POINTS, 1).requires_grad_()
        u = self(x, t)
        equation = derivative(u, t) - CONDUCTIVITY * derivative(derivative(u, x), x)
        x, t = x.detach(), t.detach()
        start = self(x, torch.zeros_like(t)) - torch.sin(math.pi * x)
        ends = self(x.sign(), t)
        loss = equation.square().mean() + start.square().mean() + ends.square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()


@torch.no_grad()
def relative_error(solver):
    x, t = torch.cartesian_prod(torch.linspace(-1, 1, 41), torch.linspace(0, 1, 21)).split(1, dim=1)
    return ((solver(x, t) - exact(x, t)).norm() / exact(x, t).norm()).item()


def train(name, goal):
    torch.manual_seed(0)
    solver, times = Solver(), []
    began = time.perf_counter()
    for step in range(1, MOST_STEPS + 1):
        start = time.perf_counter()
        solver.train_step()
        times.append(time.perf_counter() - start)
        if step % CHECK_EVERY == 0 and (error := relative_error(solver)) <= goal:
            break
    else:
        raise SystemExit(f"{name}: the error is still {error:.2%} after {MOST_STEPS} steps")
    seconds, median = time.perf_counter() - began, 1e6 * statistics.median(times)
    print(f"{name}: an error of {error:.2%} in {seconds:.1f} s, {step} steps of {median:.0f} µs")
    return solver


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--goal", type=float, default=0.005, help="the error, relative to the exact solution")
    goal = parser.parse_args().goal
    torch.set_num_threads(1)
    with jitspec.disable():
        train("eager ", goal)
    print(jitspec.stats(train("jitted", goal).train_step))


if __name__ == "__main__":
    main()
