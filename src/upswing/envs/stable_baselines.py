"""A vector env of Stable-Baselines3's as one of Gymnasium's."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from upswing.nn.spaces.observations import MASK


def is_vec_env(env: Any) -> bool:
    return any(kind.__name__ == "VecEnv" and "stable_baselines3" in kind.__module__ for kind in type(env).__mro__)


class StableBaselinesEnv(VectorEnv[Any, Any, Any]):
    """`venv` resets an env in the step that ends its episode, and tells of the end in that env's info."""

    OWN_KEYS = MASK, "TimeLimit.truncated", "terminal_observation"
    infos: list[dict[str, Any]]  # Each env's, of the latest step.

    def __init__(self, venv: Any) -> None:
        self.venv, self.num_envs, self.metadata = venv, venv.num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = venv.observation_space, venv.action_space
        self.observation_space = batch_space(venv.observation_space, self.num_envs)
        self.action_space = batch_space(venv.action_space, self.num_envs)
        if venv.has_attr("action_masks"):
            self.action_masks = lambda: venv.env_method("action_masks")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.venv.seed(seed)
        return self.venv.reset(), self._masks_in(self.venv.unwrapped.reset_infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, ended, infos = self.venv.step(actions)
        self.infos = infos
        truncated, after_reset = np.zeros(self.num_envs, np.bool_), self.venv.unwrapped.reset_infos
        info = self._masks_in([after_reset[b] if ended[b] else own for b, own in enumerate(infos)])
        for b in np.flatnonzero(ended).tolist():
            truncated[b] = infos[b].get("TimeLimit.truncated", False)
            self._add_info(info, {"final_obs": infos[b]["terminal_observation"]}, b)
        return obs, rewards, ended & ~truncated, truncated, info

    def close_extras(self, **_: Any) -> None:
        self.venv.close()

    def __del__(self) -> None:
        """Older Gymnasiums close a vector env here, but `venv` may be its owner's."""

    def _masks_in(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        batched: dict[str, Any] = {}
        for b, info in enumerate(infos):
            if MASK in info:
                self._add_info(batched, {MASK: info[MASK]}, b)
        return batched
