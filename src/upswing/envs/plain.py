"""Gymnasium envs in this process."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from upswing.envs.copying import NUMBERS, Copier
from upswing.envs.gym_api import reset_result, wrong_step_result
from upswing.envs.protocol import as_reward, mask_getter, observe, observe_last
from upswing.envs.rollout import Rollout
from upswing.envs.serial import SerialEnvs
from upswing.nn.spaces.interface import Interface


class GymnasiumAdapter:
    """Resets its env within the step that ends an episode, so every row is a real step."""

    def __init__(self, env: gymnasium.Env[Any, Any], b: int) -> None:
        self.env, self._b, self.get_mask = env, b, mask_getter(env)

    def reset(self, rollout: Rollout, row: int, seed: int | None = None) -> None:
        obs, info = self.env.reset() if seed is None else reset_result(self.env, seed=seed)
        self.show(rollout, row, obs, info)

    def step(self, rollout: Rollout, t: int) -> None:
        obs, reward, terminated, truncated, info = self.env.step(rollout.actions.for_one(rollout.action[t, self._b, 0]))
        rollout.reward[t, self._b, 0] = as_reward(reward, rollout, t, self._b, 0)
        rollout.measures.note((t, self._b, 0), info)
        if terminated or truncated:
            self.end(rollout, t, obs, bool(terminated))
        else:
            self.show(rollout, t + 1, obs, info)

    def show(self, rollout: Rollout, row: int, obs: Any, info: Any) -> None:
        observe(rollout, row, self._b, 0, obs, info, None if self.get_mask is None else self.get_mask())

    def end(self, rollout: Rollout, t: int, obs: Any, terminated: bool) -> None:
        b = self._b
        rollout.terminated[t, b, 0], rollout.truncated[t, b, 0] = terminated, not terminated
        rollout.ended[t, b] = rollout.start[t + 1, b, 0] = True
        observe_last(rollout, t, rollout.final(t), b, 0, obs)
        self.reset(rollout, t + 1)


class PlainEnvs(SerialEnvs):
    adapters: Sequence[GymnasiumAdapter]

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]], *, owned: bool) -> None:
        space, adapters = envs[0].observation_space, [GymnasiumAdapter(env, b) for b, env in enumerate(envs)]
        super().__init__(envs, adapters, Interface((space,), (envs[0].action_space,)), owned=owned)

    def step(self, rollout: Rollout, t: int, envs: range | None = None) -> None:
        """As each adapter's `step`, with less for Python to do."""
        own, copier = self._slice(envs), self._copier_for(rollout)
        adapters, actions, show = self.adapters, copier.actions(t, own), copier.show
        rewards, note, row, b = rollout.reward[t, :, 0], rollout.measures.note, t + 1, 0
        try:
            for b, action in enumerate(actions, own.start):
                env, get_mask = adapters[b].env, adapters[b].get_mask
                result = env.step(action)
                try:
                    obs, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    raise wrong_step_result(result) from None
                rewards[b] = reward if type(reward) in NUMBERS else as_reward(reward, rollout, t, b, 0)
                if type(info) is not dict or info:
                    note((t, b, 0), info)
                if terminated or truncated:
                    _end(copier, t, b, obs, bool(terminated))
                    obs, info = env.reset()
                mask = None if get_mask is None else get_mask()
                if not show((row, b, 0), obs, info, mask):
                    observe(rollout, row, b, 0, obs, info, mask)
        except Exception as error:
            self._locate(error, rollout, t, b)
            raise
        copier.check_masks(row, own)


def _end(copier: Copier, t: int, b: int, obs: Any, terminated: bool) -> None:
    rollout, final = copier.rollout, copier.rollout.final(t)
    rollout.terminated[t, b, 0], rollout.truncated[t, b, 0] = terminated, not terminated
    rollout.ended[t, b] = rollout.start[t + 1, b, 0] = True
    if not copier.show((final, b, 0), obs):
        observe_last(rollout, t, final, b, 0, obs)
