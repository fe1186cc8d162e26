"""Decode token by token with a small transformer and a key-value cache.

The cache has a fixed size and the position is a tensor, so one trace serves every step.
"""

import time

import torch
import torch.nn.functional as F
from torch import nn

import jitspec

VOCABULARY, SIZE, HEADS, LAYERS, LENGTH = 256, 64, 4, 2, 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(SIZE), nn.Linear(SIZE, 3 * SIZE), nn.Linear(SIZE, SIZE)
        self.mlp = nn.Sequential(
            nn.LayerNorm(SIZE), nn.Linear(SIZE, 4 * SIZE), nn.GELU(), nn.Linear(4 * SIZE, SIZE)
        )

    def forward(self, x, position, keys, values):
        q, k, v = self.qkv(self.norm(x)).view(3, 1, HEADS, 1, -1)
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        visible = torch.arange(LENGTH) <= position[:, None]
        x = x + self.out(F.scaled_dot_product_attention(q, keys, values, visible).reshape(1, SIZE))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, SIZE), nn.Embedding(LENGTH, SIZE)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(SIZE, VOCABULARY)

    def forward(self, token, position, cache):
        x = self.tokens(token) + self.positions(position)
        for block, (keys, values) in zip(self.blocks, cache, strict=True):
            x = block(x, position, keys, values)
        return self.head(x).argmax(-1)


@torch.no_grad()
def decode(model):
    """The tokens, and the median µs that one took."""
    shape = 1, HEADS, LENGTH, SIZE // HEADS
    cache = [(torch.zeros(shape), torch.zeros(shape)) for _ in range(LAYERS)]
    tokens, times = [torch.tensor([0])], []
    for position in torch.arange(LENGTH).split(1):
        start = time.perf_counter()
        tokens.append(model(tokens[-1], position, cache))
        times.append(time.perf_counter() - start)
    return torch.cat(tokens).tolist(), 1e6 * sorted(times)[len(times) // 2]


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Decoder().eval()
    fast = jitspec.jit(model)
    expected, eager = decode(model)
    tokens, jitted = decode(fast)
    assert tokens == expected, "greedy decoding should give the same tokens"
    print(f"{LENGTH} tokens from random weights, the same as eager's: {tokens[1:9]} ...")
    print(f"One token: {eager:.1f} µs eager, {jitted:.1f} µs jitted")
    print(jitspec.stats(fast))


if __name__ == "__main__":
    main()
