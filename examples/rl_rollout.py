"""Collect a rollout from a NumPy cart-pole, with a policy that samples its actions."""

import time

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import jitspec

STEPS = 3000


class CartPole:
    """The classic task: push a cart left or right, so that its pole stays up."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.reset()

    def reset(self):
        self.observation = self.random.uniform(-0.05, 0.05, 4).astype(np.float32)

    def step(self, action):
        """Returns whether the episode ended."""
        position, speed, angle, spin = self.observation.tolist()
        sin, cos = np.sin(angle), np.cos(angle)
        push = ((10 if action else -10) + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        change = [speed, push - 0.05 * turn * cos / 1.1, spin, turn]
        self.observation = self.observation + 0.02 * np.array(change, np.float32)
        done = abs(position) > 2.4 or abs(angle) > 0.21
        if done:
            self.reset()
        return done


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.actor, self.critic = nn.Linear(64, 2), nn.Linear(64, 1)

    @jitspec.jit
    def act(self, observation):
        """NumPy in, a Python int out, and a distribution with its argument checks in between."""
        features = self.body(torch.from_numpy(observation))
        choice = Categorical(logits=self.actor(features))
        action = choice.sample()
        return action.item(), choice.log_prob(action), self.critic(features)


@torch.no_grad()
def rollout(policy):
    """The actions, the number of episodes, and the median µs that the policy took."""
    torch.manual_seed(1)
    world, actions, episodes, times = CartPole(), [], 0, []
    for _ in range(STEPS):
        start = time.perf_counter()
        action, _log_probability, _value = policy.act(world.observation)
        times.append(time.perf_counter() - start)
        actions.append(action)
        episodes += world.step(action)
    return actions, episodes, 1e6 * np.median(times)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    policy = Policy()
    with jitspec.disable():
        expected, _, eager = rollout(policy)
    actions, episodes, jitted = rollout(policy)
    assert actions == expected, "the same seed should give the same actions"
    print(f"{STEPS} steps in {episodes} episodes, with the same actions as eager")
    print(f"One action: {eager:.1f} µs eager, {jitted:.1f} µs jitted")
    print(jitspec.stats(policy.act))


if __name__ == "__main__":
    main()
