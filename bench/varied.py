"""Models of other kinds, with odd sizes, to show whether the speed carries over from the tuned workloads."""

import torch
import torch.nn.functional as F
from torch import nn, randn


class Solver(nn.Module):
    """RK4 over a small neural vector field."""

    def __init__(self):
        super().__init__()
        self.field = nn.Sequential(
            nn.Linear(6, 50), nn.Softplus(), nn.Linear(50, 50), nn.SiLU(), nn.Linear(50, 6)
        )

    def forward(self, y, dt):
        for _ in range(4):
            k1 = self.field(y)
            k2 = self.field(y + dt / 2 * k1)
            k3 = self.field(y + dt / 2 * k2)
            k4 = self.field(y + dt * k3)
            y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y


class Selective(nn.Module):
    """One step of a selective state-space layer."""

    def __init__(self, size=48, inner=96, state=16):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(size), nn.Linear(size, 2 * inner), nn.Linear(inner, size)
        self.conv, self.select, self.step = (
            nn.Conv1d(inner, inner, 4, groups=inner),
            nn.Linear(inner, 3 + 2 * state),
            nn.Linear(3, inner),
        )
        self.log_decay, self.state = nn.Parameter(randn(inner, state)), state

    def forward(self, x, window, h):
        u, gate = self.up(self.norm(x)).chunk(2, -1)
        window = torch.cat([window[..., 1:], u[..., None]], -1)
        u = F.silu(self.conv(window)[..., 0])
        dt, b, c = self.select(u).split([3, self.state, self.state], -1)
        dt = F.softplus(self.step(dt))
        h = h * torch.exp(-dt[..., None] * self.log_decay.exp()) + (dt * u)[..., None] * b[:, None]
        return x + self.down(torch.einsum("bis,bs->bi", h, c) * F.silu(gate)), window, h


class Graph(nn.Module):
    """Message passing over an edge list."""

    def __init__(self, size=24):
        super().__init__()
        self.messages = nn.ModuleList(nn.Linear(2 * size, size) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(3))
        self.head = nn.Linear(size, 3)

    def forward(self, x, source, target):
        for message, norm in zip(self.messages, self.norms, strict=True):
            sent = message(torch.cat([x[source], x[target]], -1)).relu()
            x = norm(x + torch.zeros_like(x).scatter_add(0, target[:, None].expand_as(sent), sent))
        return self.head(x.mean(0))


def spotter():
    def block(i, o, stride):
        return [
            nn.Conv2d(i, i, 3, stride, 1, groups=i),
            nn.BatchNorm2d(i),
            nn.ReLU6(),
            nn.Conv2d(i, o, 1),
            nn.BatchNorm2d(o),
            nn.Hardswish(),
        ]

    return nn.Sequential(
        nn.Conv2d(1, 24, (10, 4), 2, (4, 1)),
        nn.ReLU(),
        *block(24, 40, 1),
        *block(40, 40, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(40, 12),
    )


class Kalman(nn.Module):
    """A batch of tracks: predict, then update with one scalar measurement."""

    def __init__(self, n=6):
        super().__init__()
        for name, value in {
            "move": torch.eye(n) + randn(n, n) / 20,
            "noise": torch.eye(n) / 50,
            "see": randn(n, 1),
        }.items():
            self.register_buffer(name, value)

    def forward(self, mean, cov, z):
        mean, cov = mean @ self.move.T, self.move @ cov @ self.move.T + self.noise
        spread = cov @ self.see
        gain = spread / (self.see.T @ spread + 0.1)
        return mean + gain[..., 0] * (z - mean @ self.see), cov - gain @ spread.mT


VARIED = {
    "ode_solver": lambda: (Solver(), (randn(3, 6), torch.tensor(0.05))),
    "state_space": lambda: (Selective(), (randn(2, 48), randn(2, 96, 4), randn(2, 96, 16))),
    "graph_net": lambda: (Graph(), (randn(21, 24), torch.randint(21, (58,)), torch.randint(21, (58,)))),
    "keyword_spotter": lambda: (spotter(), (randn(1, 1, 49, 10),)),
    "kalman": lambda: (Kalman(), (randn(7, 6), torch.eye(6).repeat(7, 1, 1), randn(7, 1))),
}
