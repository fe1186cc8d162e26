"""stable-baselines3's PPO and SAC, with each action and each update of a minibatch as one jitted call.

PPO's `train` draws the minibatches and steps the optimizer in one long loop, so there is no method to jit.
`JittedPPO` splits that loop. It takes the same arguments, logs the same keys and saves the same files.
Running this file times it against the stock class.

Needs `pip install stable-baselines3`.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.utils import explained_variance

import jitspec

AVERAGED = ("policy_gradient_loss", "value_loss", "entropy_loss", "clip_fraction")
KL_MARGIN = 1.5  # PPO stops this far above `target_kl`


class JittedPPO(PPO):
    def _setup_model(self):
        super()._setup_model()
        self.policy = jitspec.jit(self.policy)

    def losses(self, batch, clip_range, value_range):
        """The loss of a minibatch, and the figures to log."""
        is_discrete = isinstance(self.action_space, Discrete)
        actions = batch.actions.long().flatten() if is_discrete else batch.actions
        values, log_prob, entropy = self.policy.evaluate_actions(batch.observations, actions)
        values, advantages = values.flatten(), batch.advantages
        if self.normalize_advantage and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        if value_range is not None:
            values = batch.old_values + (values - batch.old_values).clamp(-value_range, value_range)

        log_ratio = log_prob - batch.old_log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
        policy_loss = -torch.min(advantages * ratio, advantages * clipped).mean()
        value_loss = F.mse_loss(batch.returns, values)
        entropy_loss = log_prob.mean() if entropy is None else -entropy.mean()
        loss = policy_loss + self.ent_coef * entropy_loss + self.vf_coef * value_loss
        with torch.no_grad():
            clip_fraction = ((ratio - 1).abs() > clip_range).float().mean()
            kl = (ratio - 1 - log_ratio).mean()
            return loss, torch.stack([policy_loss, value_loss, entropy_loss, clip_fraction, kl, loss]), kl

    @jitspec.jit
    def update(self, batch, clip_range, value_range):
        """One step of the optimizer. Returns the figures, and whether training may go on."""
        loss, figures, kl = self.losses(batch, clip_range, value_range)
        if self.target_kl is not None and kl > KL_MARGIN * self.target_kl:
            return figures, False
        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        return figures, True

    def train(self):
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        progress = self._current_progress_remaining
        clip_range = self.clip_range(progress)
        value_range = None if self.clip_range_vf is None else self.clip_range_vf(progress)
        epochs, goes_on = [], True
        while goes_on and len(epochs) < self.n_epochs:
            epochs.append([])
            for batch in self.rollout_buffer.get(self.batch_size):
                figures, goes_on = self.update(batch, clip_range, value_range)
                epochs[-1].append(figures)
                if not goes_on:
                    break
        self._n_updates += len(epochs)
        self.record([torch.stack(epoch) for epoch in epochs], clip_range, value_range)

    def record(self, epochs, clip_range, value_range):
        *means, _, _ = torch.cat(epochs).mean(0).tolist()
        *_, kls, losses = epochs[-1].unbind(1)
        buffer = self.rollout_buffer
        figures = dict(zip(AVERAGED, means, strict=True))
        figures |= {"approx_kl": kls.mean().item(), "loss": losses[-1].item(), "clip_range": clip_range}
        figures["explained_variance"] = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
        if value_range is not None:
            figures["clip_range_vf"] = value_range
        if hasattr(self.policy, "log_std"):
            figures["std"] = self.policy.log_std.exp().mean().item()
        for name, value in figures.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


class JittedSAC(SAC):
    train = jitspec.jit(SAC.train)

    def _setup_model(self):
        super()._setup_model()
        self.policy = jitspec.jit(self.policy)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--timesteps", type=int, default=20_000)
    parser.add_argument("--rollout", type=int, default=2048, help="timesteps between updates")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for algorithm in PPO, JittedPPO:
        model = algorithm("MlpPolicy", "CartPole-v1", n_steps=options.rollout, seed=0, device="cpu")
        start = time.perf_counter()
        model.learn(options.timesteps)
        seconds, lengths = time.perf_counter() - start, [episode["l"] for episode in model.ep_info_buffer]
        print(f"{algorithm.__name__}: {seconds:.1f} s, episodes of {sum(lengths) / len(lengths):.0f} steps")
    print(jitspec.stats(model.policy))


if __name__ == "__main__":
    main()
