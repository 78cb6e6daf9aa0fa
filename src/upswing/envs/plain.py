"""A lean loop over plain Gymnasium envs in this process."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from upswing.base.errors import UpswingError
from upswing.envs.gym_api import name_old_api, reset_result, wrong_step_result
from upswing.envs.protocol import as_reward, mask_getter, numbers_in, observe, observe_last
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.observations import MASK


class PlainEnvs:
    """Resets an env within the step that ends its episode, so every row is a real step."""

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]], *, owned: bool) -> None:
        self.envs, self.size, self._owned = envs, len(envs), owned
        space = envs[0].observation_space
        self.interface = Interface((space,), (envs[0].action_space,))
        self.identity = id(envs[0].unwrapped)
        self.masks = [getter for env in envs if (getter := mask_getter(env))]
        # The commonest observation, a flat array with no mask, is copied without further ado.
        self._flat_shape = space.shape if isinstance(space, Box) and len(space.shape) == 1 and not self.masks else None

    def reset(self, rollout: Rollout, seed: int) -> None:
        for b, env in enumerate(self.envs):
            self._observe(rollout, 0, b, *reset_result(env, seed=seed + b))

    def step(self, rollout: Rollout, t: int, envs: range | None = None) -> None:
        envs = range(self.size) if envs is None else envs
        actions = rollout.actions.for_each(rollout.action[t, envs.start : envs.stop, 0])
        rows, rewards = (
            rollout.obs[t + 1, :, 0, rollout.observations.leaves()[0].columns],
            rollout.reward[t, :, 0],
        )
        flat_shape, array, b = self._flat_shape, np.ndarray, 0
        try:
            for b, env, action in zip(envs, self.envs[envs.start : envs.stop], actions, strict=True):
                result = env.step(action)
                try:
                    obs, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    raise wrong_step_result(result) from None
                rewards[b] = reward if isinstance(reward, float) else as_reward(reward, rollout, t, b, 0)
                if terminated or truncated:
                    self._end(rollout, t, b, obs, bool(terminated), info)
                    obs, info = env.reset()
                if type(obs) is array and obs.shape == flat_shape and not (info and MASK in info):
                    rows[b] = obs
                else:
                    self._observe(rollout, t + 1, b, obs, info)
        except Exception as error:
            if not isinstance(error, UpswingError):
                name_old_api(error)
                error.add_note(f"Raised {rollout.at_step(t, b)}, given the action {action!r}.")
            raise

    def close(self) -> None:
        if self._owned:
            for env in self.envs:
                env.close()

    def _observe(self, rollout: Rollout, t: int, b: int, obs: Any, info: Any) -> None:
        observe(rollout, t, b, 0, obs, info, self.masks[b]() if self.masks else None)

    def _end(self, rollout: Rollout, t: int, b: int, obs: Any, terminated: bool, info: Any) -> None:
        (rollout.terminated if terminated else rollout.truncated)[t, b] = True
        rollout.ended[t, b] = rollout.start[t + 1, b] = True
        observe_last(rollout, t, rollout.final(t), b, 0, obs)
        if info:
            rollout.infos[t, b] = numbers_in(info)
