"""Stable-Baselines3's PPO with the settings that its zoo (rl-baselines3-zoo, `hyperparams/ppo.yml`) has for a task.

A task that the zoo lacks gets the library's defaults, with normalising, as the zoo's own untuned tasks do.
"""

import time

import gymnasium
import numpy as np
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

NAMES = "envs", "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "learning_rate", "clip_range", "ent_coef"
SETTINGS = {
    "CartPole-v1": (8, 32, 256, 20, 0.98, 0.8, lambda left: 1e-3 * left, lambda left: 0.2 * left, 0.0),
    "MountainCar-v0": (16, 16, 64, 4, 0.99, 0.98, 3e-4, 0.2, 0.0),
    "LunarLander-v3": (16, 1024, 64, 4, 0.999, 0.98, 3e-4, 0.2, 0.01),
    "InvertedDoublePendulum-v5": (1, 128, 512, 10, 0.98, 0.8, 1.55454e-4, 0.4, 1.05057e-6),
    "Reacher-v5": (1, 512, 32, 5, 0.9, 1.0, 1.04019e-4, 0.3, 7.52585e-8),
    "Walker2d-v5": (1, 512, 32, 20, 0.99, 0.95, 5.05041e-5, 0.1, 5.85045e-4),
}
FURTHER = {
    "InvertedDoublePendulum-v5": {"vf_coef": 0.695929},
    "Reacher-v5": {"max_grad_norm": 0.9, "vf_coef": 0.950368},
    "Walker2d-v5": {"max_grad_norm": 1, "vf_coef": 0.871923},
}
NOT_NORMALISED = "CartPole-v1", "LunarLander-v3"


class Masks(gymnasium.Wrapper):
    """Offers the mask in an env's info as `MaskablePPO` asks for it."""

    def reset(self, **options):
        obs, self.info = self.env.reset(**options)
        return obs, self.info

    def step(self, action):
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info

    def action_masks(self):
        return self.info["action_mask"].astype(bool)


class Deadline(BaseCallback):
    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.began = seconds, time.process_time()

    def left(self):
        return max(0.0, 1 - (time.process_time() - self.began) / self.seconds)

    def _on_step(self):
        return self.left() > 0


def train(name, make, seconds, seed, *, memory=False):
    """A function from an observation, its info and whether it is an episode's first, to an action; and the steps."""
    torch.set_num_threads(1)
    sample = make()
    space, is_masked = sample.observation_space, "action_mask" in sample.reset(seed=0)[1]
    settings = dict(zip(NAMES, SETTINGS.get(name, ()), strict=False)) | FURTHER.get(name, {})

    def prepared():
        env = gymnasium.wrappers.FlattenObservation(make())
        if isinstance(box := env.action_space, gymnasium.spaces.Box):  # As its manual asks.
            env = gymnasium.wrappers.RescaleAction(env, -np.ones_like(box.low), np.ones_like(box.low))
        return Masks(env) if is_masked else env

    normalises, deadline = name not in NOT_NORMALISED, Deadline(seconds)
    envs = DummyVecEnv([prepared] * settings.pop("envs", 1))
    envs = VecNormalize(envs, norm_obs=normalises, norm_reward=normalises, gamma=settings.get("gamma", 0.99))
    # Schedules run to the deadline, since the number of steps is not known beforehand.
    settings = {
        key: (lambda _, f=each: f(deadline.left())) if callable(each) else each for key, each in settings.items()
    }
    kind, policy = (RecurrentPPO, "MlpLstmPolicy") if memory else (MaskablePPO if is_masked else PPO, "MlpPolicy")
    model, unscale, state = kind(policy, envs, seed=seed, device="cpu", **settings), prepared(), None
    deadline.began = time.process_time()
    model.learn(10**12, callback=deadline)

    def act(obs, info, is_first):
        nonlocal state
        row = envs.normalize_obs(gymnasium.spaces.flatten(space, obs))
        how = (
            {"action_masks": info["action_mask"].astype(bool)} if is_masked else {"state": None if is_first else state}
        )
        action, state = model.predict(row, deterministic=True, **how)
        return unscale.action(action) if isinstance(unscale, gymnasium.ActionWrapper) else action.item()

    return act, model.num_timesteps
