"""Small programs from audio, vision, control and geometry, written without regard to what compiles."""

import math

import torch
import torch.nn.functional as F
from torch import nn, rand, randn


class Conformer(nn.Module):
    """One conformer block: attention and a depthwise convolution between two half-step feed-forwards."""

    def __init__(self, size=80, heads=4, kernel=15):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.SiLU(), nn.Linear(4 * size, size))
            for _ in range(2)
        )
        self.attention = nn.MultiheadAttention(size, heads, batch_first=True)
        self.conv = nn.Sequential(
            nn.Conv1d(size, 2 * size, 1),
            nn.GLU(dim=1),
            nn.Conv1d(size, size, kernel, padding=kernel // 2, groups=size),
            nn.BatchNorm1d(size),
            nn.SiLU(),
            nn.Conv1d(size, size, 1),
        )
        self.attention_norm, self.conv_norm, self.norm = (nn.LayerNorm(size) for _ in range(3))

    def forward(self, x, padding):
        x = x + 0.5 * self.first(x)
        h = self.attention_norm(x)
        x = x + self.attention(h, h, h, key_padding_mask=padding, need_weights=False)[0]
        x = x + self.conv(self.conv_norm(x).transpose(1, 2)).transpose(1, 2)
        return self.norm(x + 0.5 * self.second(x))


def double_conv(inputs, channels):
    return nn.Sequential(
        nn.Conv2d(inputs, channels, 3, padding=1),
        nn.GroupNorm(4, channels),
        nn.SiLU(),
        nn.Conv2d(channels, channels, 3, padding=1),
        nn.GroupNorm(4, channels),
        nn.SiLU(),
    )


class UNet(nn.Module):
    """Segmentation at three scales, with GroupNorm and bilinear upsampling."""

    def __init__(self, width=12, classes=5):
        super().__init__()
        self.down = nn.ModuleList([double_conv(3, width), double_conv(width, 2 * width)])
        self.middle = double_conv(2 * width, 4 * width)
        self.up = nn.ModuleList([double_conv(6 * width, 2 * width), double_conv(3 * width, width)])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False)
            x = block(torch.cat([skips.pop(), x], dim=1))
        return self.head(x).softmax(dim=1)


class MPPI(nn.Module):
    """One step of a sampling controller that steers a unicycle to a goal, between obstacles."""

    def __init__(self, dt=0.1, temperature=5.0):
        super().__init__()
        self.dt, self.temperature = dt, temperature
        self.register_buffer("obstacles", 2 * randn(6, 2))
        self.register_buffer("precision", torch.diag(torch.tensor([2.0, 1.0])))

    def move(self, state, action):
        x, y, heading = state.unbind(-1)
        speed, turn = action.unbind(-1)
        x = x + self.dt * speed * torch.cos(heading)
        y = y + self.dt * speed * torch.sin(heading)
        heading = (heading + self.dt * turn + math.pi) % (2 * math.pi) - math.pi
        return torch.stack([x, y, heading], dim=-1)

    def forward(self, state, goal, plan, noise):
        actions = (plan + noise).clamp(-2, 2)
        state = state.repeat(len(noise), 1)
        cost = torch.zeros_like(state[:, 0])
        for t in range(len(plan)):
            state = self.move(state, actions[:, t])
            clearance = torch.linalg.norm(state[:, None, :2] - self.obstacles, dim=-1).min(dim=1).values
            cost += (state[:, :2] - goal).square().sum(-1) + 10 * F.relu(0.5 - clearance)
        cost += torch.einsum("ti,ij,ktj->k", plan, self.precision, noise)
        weights = torch.softmax(-(cost - cost.min()) / self.temperature, dim=0)
        plan = plan + (weights[:, None, None] * noise).sum(0)
        return plan[0], torch.roll(plan, -1, dims=0)


class PitchTracker(nn.Module):
    """YIN: the first dip of each frame's normalised difference function, then a median filter."""

    def __init__(self, rate=16000, frame=640, hop=160, shortest=32, longest=320):
        super().__init__()
        self.rate, self.frame, self.hop, self.shortest, self.longest = rate, frame, hop, shortest, longest

    def forward(self, audio):
        frames = audio.unfold(-1, self.frame, self.hop)
        spectrum = torch.fft.rfft(frames, n=2 * self.frame)
        correlation = torch.fft.irfft(spectrum * spectrum.conj())[..., : self.longest]
        energy = F.pad(frames.square().cumsum(-1), (1, 0))
        head, tail = energy.flip(-1)[..., : self.longest], energy[..., -1:] - energy[..., : self.longest]
        difference = (head + tail - 2 * correlation)[..., 1:]
        lags = torch.arange(1, self.longest)
        dips = (difference * lags / difference.cumsum(-1).clamp_min(1e-5))[..., self.shortest :]
        rising = F.pad(dips.diff(dim=-1) >= 0, (0, 1), value=True)
        lag = ((dips < 0.2) & rising).int().argmax(-1)
        pitch = torch.where(lag > 0, self.rate / (lag + self.shortest + 1), 0.0)
        smooth = F.pad(pitch, (2, 2), mode="replicate").unfold(-1, 5, 1).median(-1).values
        return smooth, dips.amin(-1)


def voice(samples):
    time = torch.arange(samples) / 16000
    return (torch.sin(2 * math.pi * (140 + 90 * time) * time) + randn(samples) / 20)[None]


class EdgeConv(nn.Module):
    """A point-cloud classifier whose layers pool over each point's nearest neighbours."""

    def __init__(self, neighbours=10, classes=10):
        super().__init__()
        self.neighbours = neighbours
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(2 * i, o, 1, bias=False), nn.BatchNorm2d(o), nn.LeakyReLU(0.2))
            for i, o in [(3, 24), (24, 48)]
        )
        self.head = nn.Linear(2 * (24 + 48), classes)

    def edges(self, points):
        nearest = torch.cdist(points, points).topk(self.neighbours, largest=False).indices
        others = points[torch.arange(len(points))[:, None, None], nearest]
        centres = points.unsqueeze(2).expand_as(others)
        return torch.cat([others - centres, centres], dim=-1).permute(0, 3, 1, 2)

    def forward(self, points):
        features = []
        for layer in self.layers:
            points = layer(self.edges(points)).max(dim=-1).values.transpose(1, 2)
            features.append(points)
        x = torch.cat(features, dim=-1)
        return self.head(torch.cat([x.max(dim=1).values, x.mean(dim=1)], dim=-1)).log_softmax(-1)


APPLIED = {
    "conformer": lambda: (Conformer(), (randn(1, 50, 80), torch.arange(50)[None] >= 44)),
    "unet": lambda: (UNet(), (randn(1, 3, 40, 56),)),
    "mppi": lambda: (MPPI(), (randn(3), randn(2), randn(15, 2) / 4, randn(200, 15, 2))),
    "pitch_tracker": lambda: (PitchTracker(), (voice(3200),)),
    "edge_conv": lambda: (EdgeConv(), (rand(1, 150, 3),)),
}
