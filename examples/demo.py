"""Train a character LSTM on Python's licence text and generate from it, both through `@jitspec.jit`."""

import statistics
import textwrap
import time

import torch
import torch.nn.functional as F
from torch import nn

import jitspec

HIDDEN = 96
TRAINING_STEPS, EAGER_STEPS = 400, 20
BATCH, WINDOW = 16, 48
PROMPT, LENGTH, TEMPERATURE = "Python ", 600, 0.5


class CharLSTM(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.embed = nn.Embedding(characters, 32)
        self.lstm = nn.LSTM(32, HIDDEN)
        self.head = nn.Linear(HIDDEN, characters)

    def over_sequences(self, tokens):
        """Scores for whole sequences at once, for training."""
        return self.head(self.lstm(self.embed(tokens))[0])

    @jitspec.jit
    def forward(self, token, state):
        """One step of the same network: a dozen tiny operators, so eager's time is mostly overhead."""
        h, c = state
        lstm = self.lstm
        gates = F.linear(self.embed(token), lstm.weight_ih_l0, lstm.bias_ih_l0)
        gates = gates + F.linear(h, lstm.weight_hh_l0, lstm.bias_hh_l0)
        i, f, g, o = gates.chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return self.head(h), (h, c)


def licence_text():
    license._Printer__setup()  # The builtin has no public way to give its text without paging it.
    return " ".join(" ".join(license._Printer__lines).split())


@jitspec.jit
def train_step(model, optimizer, batch):
    """The forward pass, the backward pass and the update, in one call."""
    loss = F.cross_entropy(model.over_sequences(batch[:-1]).flatten(0, 1), batch[1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def train(model, optimizer, tokens, steps):
    """The median µs that a step took."""
    times = []
    for step in range(1, steps + 1):
        starts = torch.randint(len(tokens) - WINDOW, (BATCH,))
        batch = tokens[torch.arange(WINDOW + 1)[:, None] + starts]
        start = time.perf_counter()
        loss = train_step(model, optimizer, batch)
        times.append(time.perf_counter() - start)
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.2f}")
    return 1e6 * statistics.median(times)


@torch.no_grad()
def generate(model, prompt):
    """The prompt's tokens with their continuation, and the median µs that a step of the model took."""
    tokens, times = list(prompt.split(1)), []
    state = torch.zeros(1, HIDDEN), torch.zeros(1, HIDDEN)
    for position in range(LENGTH):
        start = time.perf_counter()
        scores, state = model(tokens[position], state)
        times.append(time.perf_counter() - start)
        if position + 1 == len(tokens):
            tokens.append(torch.multinomial((scores[0] / TEMPERATURE).softmax(0), 1))
    return torch.cat(tokens).tolist(), 1e6 * statistics.median(times)


def report(what, eager, jitted, counters):
    print(f"{what}: {eager:.1f} µs eager, {jitted:.1f} µs jitted, {eager / jitted:.1f}x faster")
    print(counters)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    text = licence_text()
    alphabet = sorted(set(text + PROMPT))

    def encode(string):
        return torch.tensor([alphabet.index(character) for character in string])

    print(f"Training on {len(text):,} characters of Python's licence")
    model = CharLSTM(len(alphabet))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    jitted = train(model, optimizer, encode(text), TRAINING_STEPS)
    counters = jitspec.stats(train_step)
    with jitspec.disable():
        eager = train(model, optimizer, encode(text), EAGER_STEPS)
    report("One training step", eager, jitted, counters)
    model.eval()

    tokens, jitted = generate(model, encode(PROMPT))
    counters = jitspec.stats(model.forward)
    with jitspec.disable():
        _, eager = generate(model, encode(PROMPT))

    print("", textwrap.fill("".join(alphabet[token] for token in tokens), 100), "", sep="\n")
    report("One character", eager, jitted, counters)


if __name__ == "__main__":
    main()
