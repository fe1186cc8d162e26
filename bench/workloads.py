"""The models that the speed targets are stated on, written the way users write them.

Each entry builds `(module, args)`. LATENCY is bound by per-operator overhead in eager PyTorch,
HEAVY and VISION by memory or arithmetic, and TRAINING is timed as forward plus backward.
"""

# The models stay as users write them, and `zip(strict=True)` is not what most write.
# ruff: noqa: B905

import torch
import torch.nn.functional as F
from torch import nn, randn

from bench.applied import APPLIED
from bench.varied import VARIED


class Hit(nn.Module):
    """Almost no arithmetic, so its time is the cost of a cache hit."""

    def forward(self, x, state):
        h, c = state
        return x + h * c


class LSTMCell(nn.Module):
    def __init__(self, size, norm=nn.Identity):
        super().__init__()
        self.ih, self.hh = nn.Linear(size, 4 * size), nn.Linear(size, 4 * size)
        self.norm_ih, self.norm_hh, self.norm_c = norm(4 * size), norm(4 * size), norm(size)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = (self.norm_ih(self.ih(x)) + self.norm_hh(self.hh(h))).chunk(4, 1)
        c = self.norm_c(torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g))
        return torch.sigmoid(o) * torch.tanh(c), c


class CellStack(nn.Module):
    def __init__(self, cells):
        super().__init__()
        self.cells = nn.ModuleList(cells)

    def forward(self, x, states):
        new_states = []
        for cell, state in zip(self.cells, states):
            x, c = cell(x, state)
            new_states.append((x, c))
        return tuple(new_states)


class TimeLoop(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, xs, state):
        ys = []
        for x in xs.unbind(0):
            state = self.cell(x, state)
            ys.append(state[0])
        return torch.stack(ys), state


class Block(nn.Module):
    def __init__(self, size, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(size), nn.LayerNorm(size)
        self.qkv, self.out = nn.Linear(size, 3 * size), nn.Linear(size, size)
        self.mlp = nn.Sequential(nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size))

    def forward(self, x, cache=None, position=None):
        batch, steps, size = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, steps, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mask = None
        if cache is not None:
            k, v = cache[0].index_copy_(2, position, k), cache[1].index_copy_(2, position, v)
            mask = torch.arange(k.shape[2], device=x.device) <= position[:, None]
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, steps, size))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    """One token of decoding, writing into a preallocated key-value cache."""

    def __init__(self, vocabulary, size, heads, layers):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, size), nn.Linear(size, vocabulary)
        self.blocks = nn.ModuleList(Block(size, heads) for _ in range(layers))

    def forward(self, token, position, caches):
        x = self.embed(token)
        for block, cache in zip(self.blocks, caches):
            x = block(x, cache, position)
        return self.head(x).log_softmax(-1)


class ConvStream(nn.Module):
    """Dilated causal convolutions over one audio chunk, with each layer's past as state."""

    def __init__(self, channels, dilations):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(channels, channels, 3, dilation=d) for d in dilations)

    def forward(self, x, pasts):
        new_pasts = []
        for conv, past in zip(self.convs, pasts):
            window = torch.cat([past, x], -1)
            new_pasts.append(window[..., -past.shape[-1] :])
            x = x + F.leaky_relu(conv(window), 0.1)
        return F.avg_pool1d(x, 4), tuple(new_pasts)


class ElementwiseChain(nn.Module):
    """Bound by memory unless the operators are fused into one pass."""

    def forward(self, x, y):
        gate = torch.sigmoid(1.5 * x + y)
        return gate * torch.tanh(x) + (1 - gate) * F.relu(y - 0.5)


class WaveChain(nn.Module):
    """Bound by the arithmetic of transcendental functions, even when fused."""

    def forward(self, x, y):
        phase = torch.sin(3 * x) + torch.cos(y)
        return torch.sin(phase) * torch.cos(x * y) + torch.cos(2 * phase) * torch.exp(-y * y)


class Classifier(nn.Module):
    """A full-size image model from `transformers`, with random weights."""

    def __init__(self, kind, **sizes):
        super().__init__()
        import transformers

        config = transformers.AutoConfig.for_model(kind, num_labels=1000, **sizes)
        self.model = transformers.AutoModelForImageClassification.from_config(config)

    def forward(self, image):
        return self.model(image).logits


class SpectralGate(nn.Module):
    """One frame of a noise suppressor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(512))
        self.cell, self.gains = nn.GRUCell(257, 32), nn.Linear(32, 257)

    def forward(self, frame, h):
        spectrum = torch.fft.rfft(frame * self.window)
        h = self.cell(spectrum.abs().log1p(), h)
        return torch.fft.irfft(spectrum * self.gains(h).sigmoid()) * self.window, h


class KalmanUpdate(nn.Module):
    def __init__(self):
        super().__init__()
        self.move, self.see = nn.Parameter(randn(6, 6) / 3), nn.Parameter(randn(3, 6))

    def forward(self, mean, cov, z):
        mean, cov = self.move @ mean, self.move @ cov @ self.move.T + 0.1 * torch.eye(6)
        spread = self.see @ cov @ self.see.T + torch.eye(3)
        gain = torch.linalg.solve(spread, self.see @ cov).T
        evidence = torch.linalg.cholesky(spread).diagonal().log().sum()
        return mean + gain @ (z - self.see @ mean), cov - gain @ spread @ gain.T, evidence


class NucleusFilter(nn.Module):
    def forward(self, logits):
        best, ids = logits.topk(40)
        probabilities = best.softmax(-1)
        kept = probabilities * (probabilities.cumsum(-1) - probabilities < 0.9)
        return torch.zeros_like(logits).scatter(-1, ids, kept / kept.sum(-1, keepdim=True))


def policy():
    return nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 12))


def cnn():
    def stage(inputs, outputs):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [conv, nn.BatchNorm2d(outputs), nn.LeakyReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 8), *stage(8, 16), nn.Flatten(), nn.Linear(16 * 7 * 7, 10))


def conv_pair(inputs, channels):
    first, second = nn.Conv2d(inputs, channels, 3, padding=1), nn.Conv2d(channels, channels, 3, padding=1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def encoder(size, heads, layers):
    return nn.Sequential(*(Block(size, heads) for _ in range(layers)))


def pair(*shape):
    return randn(shape), randn(shape)


def lstm_loop(steps):
    return TimeLoop(LSTMCell(64)), (randn(steps, 1, 64), pair(1, 64))


LATENCY = {
    "hit": lambda: (Hit(), (randn(1, 8), pair(1, 8))),
    "lstm_step": lambda: (LSTMCell(64), (randn(1, 64), pair(1, 64))),
    "norm_lstm_stack": lambda: (
        CellStack(LSTMCell(64, nn.LayerNorm) for _ in range(3)),
        (randn(1, 64), tuple(pair(1, 64) for _ in range(3))),
    ),
    "policy": lambda: (policy(), (randn(1, 48),)),
    "lstm_loop": lambda: lstm_loop(50),
    "torch_gru": lambda: (nn.GRU(64, 64, 2), (randn(50, 1, 64), randn(2, 1, 64))),
    "encoder": lambda: (encoder(64, 4, 4), (randn(1, 16, 64),)),
    "decode_step": lambda: (
        Decoder(256, 64, 4, 2),
        (torch.tensor([[7]]), torch.tensor([40]), tuple(pair(1, 4, 128, 16) for _ in range(2))),
    ),
    "conv_stream": lambda: (
        ConvStream(32, (1, 2, 4, 8)),
        (randn(1, 32, 16), tuple(randn(1, 32, 2 * d) for d in (1, 2, 4, 8))),
    ),
    "cnn": lambda: (cnn(), (randn(1, 1, 28, 28),)),
}

HEAVY = {
    "lstm_wide": lambda: (LSTMCell(256), (randn(1, 256), pair(1, 256))),
    "lstm_batch": lambda: (LSTMCell(256), (randn(32, 256), pair(32, 256))),
    "encoder_large": lambda: (encoder(384, 12, 6), (randn(1, 128, 384),)),
    "elementwise_chain": lambda: (ElementwiseChain(), pair(2048, 2048)),
    "wave_chain": lambda: (WaveChain(), pair(1024, 1024)),
    "conv_batch": lambda: (conv_pair(32, 64), (randn(16, 32, 28, 28),)),
}

TRAINING = {
    "train_policy": lambda: (policy(), (randn(64, 48),)),
    "train_norm_lstm": lambda: (
        TimeLoop(LSTMCell(64, nn.LayerNorm)),
        (randn(20, 8, 64), pair(8, 64)),
    ),
    "train_torch_gru": lambda: (nn.GRU(64, 64, 2), (randn(50, 8, 64), randn(2, 8, 64))),
}

VISION = {
    "resnet18": lambda: (
        Classifier("resnet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]),
        (randn(1, 3, 224, 224),),
    ),
    "mobilenet_v2": lambda: (Classifier("mobilenet_v2"), (randn(1, 3, 224, 224),)),
}

# Operators that are neither elementwise nor matrix products.
LONG_TAIL = {
    "spectral_gate": lambda: (SpectralGate(), (randn(1, 512), randn(1, 32))),
    "kalman_update": lambda: (KalmanUpdate(), (randn(6), torch.eye(6), randn(3))),
    "nucleus_filter": lambda: (NucleusFilter(), (randn(1, 1000),)),
}

SUITES = {
    "latency": LATENCY,
    "long_tail": LONG_TAIL,
    "heavy": HEAVY,
    "vision": VISION,
    "training": TRAINING,
    "varied": VARIED,
    "applied": APPLIED,
}
WORKLOADS = LATENCY | LONG_TAIL | HEAVY | VISION | TRAINING | VARIED | APPLIED
