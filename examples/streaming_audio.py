"""Filter audio chunk by chunk with causal convolutions, carrying each layer's past in a tuple."""

import math
import time

import torch
import torch.nn.functional as F
from torch import nn

import jitspec

RATE, CHUNK, SECONDS = 16_000, 32, 2
CHANNELS, DILATIONS = 16, (1, 2, 4, 8)


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.narrow = nn.Conv1d(1, CHANNELS, 1), nn.Conv1d(CHANNELS, 1, 1)
        self.convs = nn.ModuleList(nn.Conv1d(CHANNELS, CHANNELS, 3, dilation=d) for d in DILATIONS)

    def initial_state(self):
        return tuple(torch.zeros(1, CHANNELS, 2 * dilation) for dilation in DILATIONS)

    def forward(self, chunk, state):
        x, new_state = self.widen(chunk), []
        for conv, past in zip(self.convs, state, strict=True):
            window = torch.cat([past, x], -1)
            new_state.append(window[..., -past.shape[-1] :])
            x = x + F.leaky_relu(conv(window), 0.1)
        return self.narrow(x), tuple(new_state)


@torch.no_grad()
def stream(model, audio):
    """The filtered audio, and the median µs that a chunk took."""
    state, outputs, times = model.initial_state(), [], []
    for chunk in audio.split(CHUNK, -1):
        start = time.perf_counter()
        output, state = model(chunk, state)
        times.append(time.perf_counter() - start)
        outputs.append(output)
    return torch.cat(outputs, -1), 1e6 * sorted(times)[len(times) // 2]


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    clock = torch.arange(RATE * SECONDS) / RATE
    audio = (torch.sin(2 * math.pi * 440 * clock) + 0.1 * torch.randn_like(clock)).view(1, 1, -1)
    model = Filter().eval()
    fast = jitspec.jit(model)

    expected, eager = stream(model, audio)
    filtered, jitted = stream(fast, audio)
    torch.testing.assert_close(filtered, expected)
    print(f"A chunk of {1e6 * CHUNK / RATE:.0f} µs of audio: {eager:.1f} µs eager, {jitted:.1f} µs jitted")
    # Two misses: the first state is contiguous, and the later ones are slices.
    print(jitspec.stats(fast))


if __name__ == "__main__":
    main()
