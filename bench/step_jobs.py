"""Jobs that jit a whole training step, from `zero_grad` to the update. `jobs.py` describes their form."""

import copy
import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal
from torch.func import functional_call, grad_and_value, vmap

BATCHES = 30


def mlp(*sizes, act=nn.ReLU):
    layers = []
    for n_in, n_out in pairwise(sizes):
        layers += [nn.Linear(n_in, n_out), act()]
    return nn.Sequential(*layers[:-1])


def mlp_adamw(jit):
    """A tabular classifier: AdamW, gradient clipping and a cosine schedule."""
    model = mlp(21, 50, 50, 7)
    opt = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.01)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=20_000, eta_min=1e-4)
    xs = torch.randn(BATCHES, 36, 21)
    ys = (xs @ torch.randn(21, 7) + torch.randn(BATCHES, 36, 7)).argmax(-1)
    xs, ys = list(xs), list(ys)

    def loss_fn(x, y):
        return F.cross_entropy(model(x), y, label_smoothing=0.1)

    @jit
    def train_step(x, y):
        opt.zero_grad()
        loss = loss_fn(x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        sched.step()
        return loss.detach()

    def step(i):
        return train_step(xs[i % BATCHES], ys[i % BATCHES]), model[0].weight.detach().clone()

    return step


def sac_update(jit):
    """SAC: two critics, a squashed Gaussian actor, a learned temperature and Polyak targets."""
    n_obs, n_act, batch = 11, 3, 60
    actor = mlp(n_obs, 52, 52, 2 * n_act)
    q1, q2 = mlp(n_obs + n_act, 52, 52, 1), mlp(n_obs + n_act, 52, 52, 1)
    q1_target, q2_target = copy.deepcopy(q1), copy.deepcopy(q2)
    log_alpha = torch.full((1,), -1.0, requires_grad=True)
    q_opt = torch.optim.Adam([*q1.parameters(), *q2.parameters()], lr=1e-3)
    actor_opt = torch.optim.Adam(actor.parameters(), lr=3e-4)
    alpha_opt = torch.optim.Adam([log_alpha], lr=3e-4)
    data = [
        (
            torch.randn(batch, n_obs),
            torch.rand(batch, n_act) * 2 - 1,
            torch.randn(batch, 1),
            torch.randn(batch, n_obs),
            (torch.rand(batch, 1) < 0.2).float(),
        )
        for _ in range(BATCHES)
    ]

    def get_action(obs):
        mean, log_std = actor(obs).chunk(2, dim=-1)
        normal = Normal(mean, log_std.clamp(-5, 2).exp())
        x = normal.rsample()
        action = torch.tanh(x)
        log_prob = normal.log_prob(x) - torch.log(1 - action.pow(2) + 1e-6)
        return action, log_prob.sum(1, keepdim=True)

    def critic_loss_fn(obs, action, reward, next_obs, done):
        with torch.no_grad():
            next_action, next_logp = get_action(next_obs)
            x = torch.cat([next_obs, next_action], 1)
            next_q = torch.min(q1_target(x), q2_target(x)) - log_alpha.exp() * next_logp
            target = reward + 0.9 * (1 - done) * next_q
        x = torch.cat([obs, action], 1)
        return F.mse_loss(q1(x), target) + F.mse_loss(q2(x), target)

    def actor_loss_fn(obs):
        action, logp = get_action(obs)
        x = torch.cat([obs, action], 1)
        return (log_alpha.exp().detach() * logp - torch.min(q1(x), q2(x))).mean(), logp.detach()

    @jit
    def update(obs, action, reward, next_obs, done):
        q_loss = critic_loss_fn(obs, action, reward, next_obs, done)
        q_opt.zero_grad()
        q_loss.backward()
        q_opt.step()

        actor_loss, logp = actor_loss_fn(obs)
        actor_opt.zero_grad()
        actor_loss.backward()
        actor_opt.step()

        alpha_loss = -(log_alpha * (logp - n_act)).mean()
        alpha_opt.zero_grad()
        alpha_loss.backward()
        alpha_opt.step()

        for net, target_net in ((q1, q1_target), (q2, q2_target)):
            for p, target_p in zip(net.parameters(), target_net.parameters(), strict=True):
                target_p.data.copy_(0.005 * p.data + 0.995 * target_p.data)
        return q_loss.detach(), actor_loss.detach()

    def step(i):
        return *update(*data[i % BATCHES]), q1_target[0].weight.detach().clone()

    return step


def pinn_burgers(jit):
    """A physics-informed net for Burgers' equation: second derivatives inside the loss."""
    net = mlp(2, 20, 20, 20, 1, act=nn.Tanh)
    opt = torch.optim.Adam(net.parameters(), lr=1e-3)
    points = [(torch.rand(100, 1) * 2 - 1, torch.rand(100, 1)) for _ in range(BATCHES)]
    x0 = torch.linspace(-1, 1, 25)[:, None]
    initial, u0 = torch.cat([x0, torch.zeros_like(x0)], 1), -torch.sin(math.pi * x0)

    def loss_fn(x, t):
        x, t = x.clone().requires_grad_(True), t.clone().requires_grad_(True)
        u = net(torch.cat([x, t], 1))
        u_x, u_t = torch.autograd.grad(u, (x, t), torch.ones_like(u), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x, x, torch.ones_like(u_x), create_graph=True)
        residual = u_t + u * u_x - 0.01 / math.pi * u_xx
        return residual.pow(2).mean() + F.mse_loss(net(initial), u0)

    @jit
    def train_step(x, t):
        opt.zero_grad()
        loss = loss_fn(x, t)
        loss.backward()
        opt.step()
        return loss.detach()

    def step(i):
        return train_step(*points[i % BATCHES]), net[0].weight.detach().clone()

    return step


def per_sample_grads(jit):
    """DP-SGD: vmap(grad) over functional_call, per-sample clipping, noise, and SGD with momentum."""
    model = mlp(19, 30, 5, act=nn.Tanh)
    opt = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-3)
    xs = torch.randn(BATCHES, 22, 19)
    ys = (xs @ torch.randn(19, 5)).argmax(-1)
    xs, ys = list(xs), list(ys)

    def sample_loss(params, x, y):
        return F.cross_entropy(functional_call(model, params, (x.unsqueeze(0),)), y.unsqueeze(0))

    @jit
    def train_step(x, y):
        params = {name: p.detach() for name, p in model.named_parameters()}
        grads, losses = vmap(grad_and_value(sample_loss), in_dims=(None, 0, 0))(params, x, y)
        norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
        scale = (1.0 / (norms + 1e-6)).clamp(max=1.0)
        for name, p in model.named_parameters():
            clipped = torch.einsum("b,b...->...", scale, grads[name])
            p.grad = (clipped + 0.5 * torch.randn_like(p)) / len(x)
        opt.step()
        return losses.mean()

    def step(i):
        return train_step(xs[i % BATCHES], ys[i % BATCHES]), model[0].weight.detach().clone()

    return step


def gru_tbptt(jit):
    """A GRU forecaster under truncated backpropagation: the state is carried, and RMSprop steps."""
    gru, head = nn.GRU(5, 28, batch_first=True), nn.Linear(28, 5)
    params = [*gru.parameters(), *head.parameters()]
    opt = torch.optim.RMSprop(params, lr=1e-3, eps=1e-6)
    time = torch.arange(BATCHES * 15 + 1.0)[None, :, None]
    series = torch.sin(time * torch.rand(6, 1, 5)) + 0.1 * torch.randn(6, BATCHES * 15 + 1, 5)
    chunks = [series[:, 15 * k : 15 * k + 16].contiguous() for k in range(BATCHES)]
    state = {"h": torch.zeros(1, 6, 28)}

    def loss_fn(chunk, h):
        out, h = gru(chunk[:, :-1], h)
        return F.mse_loss(head(out), chunk[:, 1:]), h

    @jit
    def train_step(chunk, h):
        opt.zero_grad()
        loss, h = loss_fn(chunk, h)
        loss.backward()
        nn.utils.clip_grad_norm_(params, 0.25)
        opt.step()
        return loss.detach(), h.detach()

    def step(i):
        loss, state["h"] = train_step(chunks[i % BATCHES], state["h"])
        return loss, gru.weight_hh_l0.detach().clone()

    return step


JOBS = {job.__name__: job for job in (mlp_adamw, sac_update, pinn_burgers, per_sample_grads, gru_tbptt)}
WITH_JAX_TWIN = ("mlp_adamw", "pinn_burgers", "per_sample_grads")
