"""A ready Gymnasium vector env, in any of its three autoreset modes."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from upswing.base.errors import EnvError
from upswing.base.processes import cause_of_death
from upswing.envs.attributes import set_attributes, unknown_attribute
from upswing.envs.copying import WHOLE
from upswing.envs.gym_api import name_old_api, reset_result
from upswing.envs.measures import MOST_ENTRIES
from upswing.envs.protocol import SubprocessError, located, observe_last, write_mask
from upswing.envs.rollout import Rollout
from upswing.envs.stable_baselines import StableBaselinesEnv
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.observations import MASK


class CopyFinalObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Copies the observation and the info that end an episode."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return (copy.deepcopy(result[0]), *result[1:4], dict(result[4])) if result[2] or result[3] else result


class VectorEnvs:
    """Under NEXT_STEP the step after an end only resets. Its row shows the final observation and is not valid."""

    def __init__(self, env: VectorEnv, *, owned: bool = False) -> None:
        self.env, self.size, self._owned = env, env.num_envs, owned
        self.interface = Interface((env.single_observation_space,), (env.single_action_space,))
        # Vector envs of one class can share their metadata dict, so the attribute is trusted first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._has_tried_resets = False
        base: Any = env.unwrapped
        _require_rows(base)
        self.identity = id(base.venv if isinstance(base, StableBaselinesEnv) else base)
        owner = env if hasattr(env, "action_masks") else base
        self._masks: Callable[[], Any] | None = None
        if hasattr(owner, "action_masks"):
            self._masks = owner.action_masks if callable(owner.action_masks) else lambda: owner.action_masks
        elif hasattr(base, "call"):
            with self._explaining_errors():
                if all(base.call("has_wrapper_attr", "action_masks")):
                    self._masks = lambda: base.call("action_masks")

    def reset(self, rollout: Rollout, seed: int) -> None:
        with self._explaining_errors():
            self._observe(rollout, 0, *reset_result(self.env, seed=seed))

    def step(self, rollout: Rollout, t: int) -> None:
        with self._explaining_errors():
            self._record_step(rollout, t)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        base: Any = self.env.unwrapped
        if holder := _holder_of_envs(base):
            set_attributes(holder.envs, attributes)
            return
        call = base.venv.env_method if isinstance(base, StableBaselinesEnv) else getattr(base, "call", None)
        if call is None:  # It is written as a vector env, with no envs inside.
            set_attributes([self.env], attributes)
            return
        for name in attributes:
            if not all(call("has_wrapper_attr", name)):
                raise unknown_attribute(name)
        for name, value in attributes.items():
            call("set_wrapper_attr", name, value)

    def close(self) -> None:
        if self._owned:
            self.env.close()

    def _record_step(self, rollout: Rollout, t: int) -> None:
        obs, reward, terminated, truncated, info = self._step(rollout.actions.for_batch(rollout.action[t, :, 0]))
        real = rollout.valid[t, :, 0]
        rollout.reward[t, :, 0] = np.where(real, np.reshape(reward, self.size), 0)
        rollout.terminated[t, :, 0] = terminated = real & np.asarray(terminated, np.bool_)
        rollout.truncated[t, :, 0] = truncated = real & np.asarray(truncated, np.bool_) & ~terminated
        rollout.ended[t] = ended = terminated | truncated
        self._measure(rollout, t, info, real, ended)

        if self._mode is AutoresetMode.NEXT_STEP:
            rollout.valid[t + 1, :, 0], rollout.start[t + 1, :, 0] = ~ended, ~real
            self._observe(rollout, t + 1, obs, info)
        elif self._mode is AutoresetMode.SAME_STEP:
            rollout.start[t + 1, :, 0] = ended
            for b in np.flatnonzero(ended).tolist():
                if "final_obs" not in info:
                    raise EnvError(
                        "The vector env says that it resets in the same step, but gives no info['final_obs']."
                    )
                observe_last(rollout, t, rollout.final(t), b, 0, info["final_obs"][b])
                if truncated[b] and data_equivalence(info["final_obs"][b], _of_env(obs, b)):
                    self._require_own_final_observations()
            self._observe(rollout, t + 1, obs, info)
        else:
            rollout.start[t + 1, :, 0] = ended
            self._observe(rollout, t + 1, obs, info, live=~ended)
            if ended.any():
                for shown in (rollout.obs, rollout.pixels):
                    shown[rollout.final(t), ended] = shown[t + 1, ended]
                self._observe(
                    rollout,
                    t + 1,
                    *self.env.reset(options={"reset_mask": ended.copy()}),
                    live=ended,
                    only=True,
                )

    def _measure(self, rollout: Rollout, t: int, info: Any, real: np.ndarray, ended: np.ndarray) -> None:
        if isinstance(base := self.env.unwrapped, StableBaselinesEnv):
            for b, own in enumerate(base.infos):
                rollout.measures.note((t, b, 0), own, base.OWN_KEYS)
        elif self._mode is AutoresetMode.SAME_STEP and "final_info" in info:
            _note_batch(rollout, t, info, real & ~ended)  # The others' is that of their reset.
            _note_batch(rollout, t, info["final_info"], ended)
        else:
            _note_batch(rollout, t, info, real & ~ended if self._mode is AutoresetMode.SAME_STEP else real)

    def _require_own_final_observations(self) -> None:
        """An episode has ended where the next begins. That may be so, or the reset may have written over its end."""
        base = self.env.unwrapped
        if self._has_tried_resets or not isinstance(base, AsyncVectorEnv):
            return
        with closing(base.env_fns[0]()) as env:
            first, second = (_arrays_in(env.reset(seed=seed)[0]) for seed in (0, 1))
        if any(map(np.shares_memory, first, second)):
            raise EnvError(
                "The env writes each observation over the last, so in an AsyncVectorEnv that resets in the same step, "
                "an episode's final one is lost. Return a copy, use the default autoreset mode, or give the callable "
                "that makes one env, with vector='pool'."
            )
        self._has_tried_resets = True

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            base: Any = self.env.unwrapped
            processes = getattr(base, "processes", ())
            gone = wait([process.sentinel for process in processes], 1) if processes else []
            dead = [f"env {b} {cause_of_death(each)}" for b, each in enumerate(processes) if each.sentinel in gone]
            if not dead:
                raise
            # Gymnasium's own close would talk to the dead process, and fail in the same way.
            base.closed = True
            for process in processes:
                process.terminate()
            raise SubprocessError(
                f"The vector env has lost a subprocess, and is closed: that of {', and of '.join(dead)}. To see why, "
                "give the env's id or callable in its place, with vector='pool' or in one process."
            ) from error
        except (TypeError, ValueError) as error:
            name_old_api(error)
            raise

    def _step(self, actions: Any) -> tuple[Any, ...]:
        base = _holder_of_envs(self.env.unwrapped)
        if self._mode is not AutoresetMode.SAME_STEP or base is None:
            return self.env.step(actions)
        # The final observation is handed on uncopied, so the reset would overwrite a reused buffer.
        originals, base.envs = base.envs, [CopyFinalObservation(env) for env in base.envs]
        try:
            return self.env.step(actions)
        finally:
            base.envs = originals

    def _observe(
        self,
        rollout: Rollout,
        t: int,
        obs: Any,
        info: Any,
        live: np.ndarray | None = None,
        only: bool = False,
    ) -> None:
        """Write row t, with masks for the `live` envs. With `only`, the other envs' rows stay as they are."""
        live = rollout.valid[t, :, 0] if live is None else live
        rows, pixels = (shown[t, :, 0].copy() if only else shown[t, :, 0] for shown in (rollout.obs, rollout.pixels))
        try:
            rollout.observations.write(obs, rows, pixels)
        except EnvError as error:
            raise located(error, rollout.at_row(t, 0)) from None
        if only:
            rollout.obs[t, live, 0], rollout.pixels[t, live, 0] = rows[live], pixels[live]

        masks = self._masks() if self._masks else None
        source = obs if isinstance(obs, Mapping) and MASK in obs else info
        if masks is None and MASK not in source:
            return
        own = {key: source[key] for key in (MASK, f"_{MASK}") if key in source}
        if not _write_sound_masks(rollout, t, live, own[MASK] if masks is None else masks):
            for b in np.flatnonzero(live).tolist():
                write_mask(rollout, t, b, 0, _of_env(own, b).get(MASK) if masks is None else masks[b])


def are_distinct(envs: Sequence[Any]) -> bool:
    """Whether no two are one env, under whatever wrappers."""
    return len({id(getattr(env, "unwrapped", env)) for env in envs}) == len(envs)


def _write_sound_masks(rollout: Rollout, t: int, live: np.ndarray, masks: Any) -> bool:
    """All at once, if they are whole numbers `[B, logits]` that leave every env a legal action.

    An env that gave no mask has zeros in Gymnasium's info, and so leaves it to `write_mask` too.
    """
    legal = rollout.legal[t, :, 0]
    if type(masks) is tuple and all(type(mask) is np.ndarray and mask.shape == legal.shape[1:] for mask in masks):
        masks = np.array(masks)
    if not (type(masks) is np.ndarray and masks.shape == legal.shape and masks.dtype in WHOLE and legal.size):
        return False
    is_open = np.logical_or.reduceat(masks, [logits.start for logits in rollout.actions.logit_slices], -1)
    if np.count_nonzero(is_open) < is_open.size:
        return False
    np.copyto(legal, masks, "unsafe", live[:, None])
    rollout.note_mask()
    return True


def _note_batch(rollout: Rollout, t: int, info: Any, envs: np.ndarray) -> None:
    """The measures of the `envs [B]` in a vector env's info. What is one number for each is taken all at once."""
    for key, part in info.items() if isinstance(info, Mapping) else ():
        if str(key).startswith("_") or key in (MASK, "final_obs", "final_info"):
            continue
        givers = np.flatnonzero(envs & info.get(f"_{key}", True))
        is_numeric = isinstance(part, np.ndarray) and part.dtype.kind in "biuf" and part.shape[:1] == envs.shape
        if is_numeric and part.ndim == 1:
            rollout.measures.put((t, givers, 0), str(key), part[givers])
        elif not (is_numeric and part[0].size > MOST_ENTRIES):
            for b in givers.tolist():
                with suppress(LookupError, TypeError, ValueError):  # It is not one for each env.
                    rollout.measures.note((t, b, 0), {key: _of_env(part, b)})


def _arrays_in(obs: Any) -> list[np.ndarray]:
    if isinstance(obs, Mapping | tuple):
        return [array for part in (obs.values() if isinstance(obs, Mapping) else obs) for array in _arrays_in(part)]
    return [obs] if isinstance(obs, np.ndarray) else []


def _holder_of_envs(env: Any) -> Any:
    """What has a vector env's single envs as its `envs`, if they are in this process."""
    if isinstance(env, StableBaselinesEnv) and hasattr(env.venv.unwrapped, "envs"):
        return env.venv.unwrapped
    return env if isinstance(env, SyncVectorEnv) else None


def _require_rows(env: Any) -> None:
    """Each row of a batch must always be the same env, and an env of its own."""
    if isinstance(env, SyncVectorEnv) and not are_distinct(env.envs):
        raise EnvError(
            f"The vector env's {env.num_envs} rows share an env, so their steps would be mixed in one episode. Each "
            "of its callables must make a new env, as in [lambda: gymnasium.make(id)] * n, not [lambda: env] * n."
        )
    if isinstance(size := getattr(env, "batch_size", None), int) and 0 < size < env.num_envs:
        raise EnvError(
            f"The vector env has batch_size={size} under num_envs={env.num_envs}, so each step returns whichever envs "
            "finish first, and Upswing needs all of them. Leave batch_size out."
        )


def _of_env(batched: Any, b: int) -> Any:
    """Env b's part of a vector env's info or observation. A key `_name` says which envs gave `name`."""
    if isinstance(batched, tuple):
        return tuple(_of_env(part, b) for part in batched)
    if not isinstance(batched, Mapping):
        return batched[b] if np.ndim(batched) else batched
    return {
        key: _of_env(part, b)
        for key, part in batched.items()
        if not str(key).startswith("_") and (f"_{key}" not in batched or batched[f"_{key}"][b])
    }
