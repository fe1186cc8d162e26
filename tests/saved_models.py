"""Targets for the tests of saved programs. Processes that load them never import this file."""

import collections
import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

import jitspec
from jitspec import scan

Pair = collections.namedtuple("Pair", "h c")


@dataclasses.dataclass
class Answer:
    scores: torch.Tensor
    state: Pair
    extras: dict


class Sample(nn.Module):
    """A bit of everything that format 1 holds. `data/format1` was saved from it."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)
        self.head.weight = self.embed.weight
        self.conv, self.norm, self.gru = nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.GRU(8, 8)
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.memory = torch.zeros(1, 2, 8)

    def forward(self, tokens, state, *, scale=1.0):
        self.calls.add_(1)
        x = self.norm(self.conv(self.embed(tokens).transpose(1, 2))).permute(2, 0, 1)
        x, self.memory = self.gru(x, self.memory)
        h, rows = scan(lambda h, row: (torch.tanh(h + row), h * 2), state.h, x)
        heads = rows.view(4, 2, 2, 4).permute(1, 2, 0, 3)
        mixed = F.scaled_dot_product_attention(heads, heads, heads)[:, :, -1].flatten(1)
        a, b = F.layer_norm(mixed, (8,)).chunk(2, 1)
        c = torch.cat([b, a], 1) * torch.tensor([2.0] * 8) if state.c.sum() > 0 else state.c * scale
        return Answer(self.head(h).log_softmax(-1), Pair(h, c), {"top": h.max().item(), "label": "größe"})


def sample_arguments(sign=1):
    steps = torch.linspace(0.1, 1, 16).view(2, 8)
    return torch.arange(8).view(2, 4), Pair(steps.clone(), sign * steps)


def save_sample(path):
    torch.manual_seed(0)
    model = Sample().eval()
    fast = jitspec.jit(model, strict=True)
    with torch.no_grad():
        for sign in (1, 1, -1):
            fast(*sample_arguments(sign), scale=0.5)
    jitspec.save(fast, path)
    return model


class Decoder(nn.Module):
    """A counter, a growing cache and a size from data. `data/format2-sizes` was saved from it."""

    def __init__(self):
        super().__init__()
        self.embed, self.places, self.mix = nn.Embedding(16, 4), nn.Embedding(64, 4), nn.Linear(4, 4)
        self.keys, self.position = torch.zeros(2, 4), 0

    def forward(self, tokens):
        x = self.embed(tokens) + self.places.weight[self.position : self.position + len(tokens)]
        self.keys, self.position = torch.cat([self.keys, self.mix(x)]), self.position + len(tokens)
        scores = (x @ self.keys.t()).softmax(-1)
        h, _ = scan(lambda h, row: (torch.tanh(h + row), None), x[0], scores @ self.keys)
        return h + x[tokens > 0].mean(0) + self.keys[: len(self.keys) // 2 + 1].sum(0)


def decoder_arguments(length):
    return (torch.arange(1, length + 1) % 8,)
