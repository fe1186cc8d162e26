"""Train a layer-norm LSTM, which torch has no fused kernel for, to recall an input from three steps ago."""

import copy
import math
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import jitspec

STEPS, LENGTH, BATCH, INPUTS, HIDDEN, DELAY = 500, 20, 8, 2, 32, 3


class NormLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.ih, self.hh = nn.Linear(INPUTS, 4 * HIDDEN), nn.Linear(HIDDEN, 4 * HIDDEN)
        self.norm_gates, self.norm_cell = nn.LayerNorm(4 * HIDDEN), nn.LayerNorm(HIDDEN)
        self.head = nn.Linear(HIDDEN, INPUTS)

    def cell(self, state, x):
        h, c = state
        i, f, g, o = self.norm_gates(self.ih(x) + self.hh(h)).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(self.norm_cell(c))
        return h, c

    def forward(self, xs):
        state, outputs = (xs.new_zeros(BATCH, HIDDEN), xs.new_zeros(BATCH, HIDDEN)), []
        for x in xs.unbind(0):
            state = self.cell(state, x)
            outputs.append(state[0])
        return self.head(torch.stack(outputs))


def train(name, model):
    """Returns the mean loss of the last steps."""
    torch.manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    losses, times = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        xs = torch.randn(LENGTH, BATCH, INPUTS)
        loss = F.mse_loss(model(xs)[DELAY:], xs[:-DELAY])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    final = statistics.mean(losses[-10:])
    step = 1e3 * statistics.median(times)
    print(f"{name}: loss {losses[0]:.4f} -> {final:.4f}, {step:.2f} ms a step, {sum(times):.1f} s in all")
    return final


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = NormLSTM()
    fast = jitspec.jit(copy.deepcopy(model))
    eager, jitted = train("eager ", model), train("jitted", fast)
    assert math.isclose(jitted, eager, rel_tol=0.02), "only rounding should tell the two runs apart"
    print(jitspec.stats(fast))


if __name__ == "__main__":
    main()
