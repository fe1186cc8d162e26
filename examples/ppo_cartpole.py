"""Train PPO until it balances a cart-pole, in eager and then with the whole update as one jitted call."""

import argparse
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F
from rl_rollout import CartPole
from torch import nn
from torch.distributions import Categorical

import jitspec

WORLDS, HORIZON, LONGEST_EPISODE = 16, 64, 500
EPOCHS, BATCH, MOST_ROUNDS = 10, 64, 100
DISCOUNT, GAE_LAMBDA, CLIP = 0.98, 0.8, 0.2


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(2), mlp(1)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=1e-3, eps=1e-5)

    @jitspec.jit
    def update(self, observations, actions, old_log_probs, advantages, returns):
        """Both networks, the loss, the backward pass, clipping and Adam, as anyone would write them."""
        choice = Categorical(logits=self.actor(observations))
        ratio = (choice.log_prob(actions) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        value_loss = F.mse_loss(self.critic(observations).squeeze(1), returns)
        loss = -gain + 0.5 * value_loss - 0.001 * choice.entropy().mean()
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.optimizer.step()


class Worlds:
    """Several cart-poles side by side. A step earns a reward of 1."""

    def __init__(self):
        self.worlds = [CartPole(seed) for seed in range(WORLDS)]
        self.ages, self.last_lengths = [0] * WORLDS, [0] * WORLDS

    def observe(self):
        return torch.from_numpy(np.stack([world.observation for world in self.worlds]))

    def step(self, actions):
        """Returns which poles fell."""
        fell = [world.step(action) for world, action in zip(self.worlds, actions.tolist(), strict=True)]
        for i, world in enumerate(self.worlds):
            self.ages[i] += 1
            if fell[i] or self.ages[i] == LONGEST_EPISODE:
                self.last_lengths[i], self.ages[i] = self.ages[i], 0
                world.reset()
        return fell


@torch.no_grad()
def collect(agent, worlds):
    """The arguments of `update`, for `HORIZON` steps in every world."""
    observations, actions, fell = [worlds.observe()], [], []
    for _ in range(HORIZON):
        actions.append(torch.multinomial(agent.actor(observations[-1]).softmax(1), 1).squeeze(1))
        fell.append(worlds.step(actions[-1]))
        observations.append(worlds.observe())
    observations, actions, alive = torch.stack(observations), torch.stack(actions), ~torch.tensor(fell)
    log_probs = Categorical(logits=agent.actor(observations[:-1])).log_prob(actions)
    values = agent.critic(observations).squeeze(2)
    advantages = 1 + DISCOUNT * alive * values[1:] - values[:-1]
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += DISCOUNT * GAE_LAMBDA * alive[t] * advantages[t + 1]
    columns = observations[:-1], actions, log_probs, advantages, advantages + values[:-1]
    return [column.flatten(0, 1) for column in columns]


def train(name, goal):
    torch.manual_seed(0)
    agent, worlds, times = Agent(), Worlds(), []
    began = time.perf_counter()
    for _ in range(MOST_ROUNDS):
        columns = collect(agent, worlds)
        score = statistics.mean(worlds.last_lengths)
        if score >= goal and times:
            break
        for _ in range(EPOCHS):
            order = torch.randperm(WORLDS * HORIZON)
            for batch in zip(*(column[order].split(BATCH) for column in columns), strict=True):
                start = time.perf_counter()
                agent.update(*batch)
                times.append(time.perf_counter() - start)
    else:
        raise SystemExit(f"{name}: episodes last only {score:.0f} steps after {MOST_ROUNDS} rounds")
    seconds, update = time.perf_counter() - began, 1e6 * statistics.median(times)
    print(
        f"{name}: episodes of {score:.0f} steps in {seconds:.1f} s, {len(times)} updates of {update:.0f} µs"
    )
    return agent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--goal", type=float, default=475, help="the mean length of an episode, at most 500")
    goal = parser.parse_args().goal
    torch.set_num_threads(1)
    # Rounding soon changes a sampled action, so the two runs need not take the same number of updates.
    with jitspec.disable():
        train("eager ", goal)
    print(jitspec.stats(train("jitted", goal).update))


if __name__ == "__main__":
    main()
