"""One step of one env, from its row of actions to its rows of results. It is compiled together with the env.

It mirrors `PlainEnvs`. Where that would refuse something, an assertion here fails, and it is left to say why.
"""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from upswing.compiler.env_frontend.ir import Int, code
from upswing.compiler.env_frontend.objects import address_of
from upswing.compiler.env_frontend.rules import call, primitive
from upswing.compiler.env_frontend.values import Array, Const, Record, Value
from upswing.compiler.kernels import heaps
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.leaves import SpaceLeaf, assemble
from upswing.nn.spaces.observations import MASK

MOST_NUMBERS = 63  # In an info. One word has a bit for each.


class Rows(NamedTuple):
    """Where this step of this env lies in the rollout."""

    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    ended: Any
    start: Any
    obs: Any
    pixels: Any
    legal: Any
    final_obs: Any
    final_pixels: Any
    numbers: Any
    has_numbers: Any


class ActionPart(NamedTuple):
    columns: slice
    shape: tuple[int, ...]
    dtype: np.dtype
    start: Any  # Of choices, or None for a Box.
    is_discrete: bool
    mapping: tuple[np.ndarray, ...]  # The shift, the scale and the bounds.


class ObservationPart(NamedTuple):
    path: tuple[Any, ...]
    columns: slice
    shape: tuple[int, ...]
    start: Any  # Of choices, or None if that is 0.
    is_image: bool


class StepWriter:
    """Compiles the step for one rollout. `numbers [T, B, names]` has those of each episode's last info."""

    def __init__(self, rollout: Rollout, *, has_mask_method: bool) -> None:
        self._rollout, self._has_mask_method = rollout, has_mask_method
        self.names: list[str] = []
        self.numbers = np.zeros((*rollout.ended.shape, MOST_NUMBERS))
        self.has_numbers = np.zeros(rollout.ended.shape, np.int64)
        actions, observations = rollout.actions, rollout.observations
        parts = {leaf.path: self._action_part(leaf) for leaf in actions.leaves()}
        self._actions = assemble(actions.spaces[0], parts.__getitem__)
        self._observations = tuple(
            ObservationPart(
                leaf.path,
                leaf.columns,
                leaf.space.shape,
                leaf.start if leaf.is_shifted else None,
                observations.is_image(leaf),
            )
            for leaf in observations.leaves()
        )
        self._choices = tuple((each.start, each.stop) for each in actions.logit_slices)

    def __call__(self, env: Value) -> None:
        rollout, final = self._rollout, self._rollout.final(0)
        t, b = (code.load(code.words + 8 * word) for word in (heaps.STEP, heaps.ENV))
        arrays = (
            *(rollout.action[:, :, 0], rollout.reward, rollout.terminated, rollout.truncated, rollout.ended[..., None]),
            *(rollout.start[1:], rollout.obs[1:, :, 0], rollout.pixels[1:, :, 0], rollout.legal[1:, :, 0]),
            *(rollout.obs[final:, :, 0], rollout.pixels[final:, :, 0], self.numbers, self.has_numbers[..., None]),
        )
        rows = Record(tuple(_row(name, array, t, b) for name, array in zip(Rows._fields, arrays, strict=True)), Rows)
        constants = self._actions, self._observations, self._choices, self._has_mask_method, self
        call(_play, env, rows, *map(Const, constants))

    def infos(self) -> dict[tuple[int, int], dict[str, float]]:
        steps, envs = self.has_numbers.nonzero()
        rows = zip(
            self.has_numbers[steps, envs].tolist(), self.numbers[steps, envs, : len(self.names)].tolist(), strict=True
        )
        found = ({name: row[k] for k, name in enumerate(self.names) if bits >> k & 1} for bits, row in rows)
        return dict(zip(zip(steps.tolist(), envs.tolist(), strict=True), found, strict=True))

    def note_mask(self) -> None:
        self._rollout.masked = True

    def _action_part(self, leaf: SpaceLeaf) -> ActionPart:
        layout, is_box = self._rollout.actions, isinstance(leaf.space, spaces.Box)
        mapping = tuple(each[leaf.columns] for each in (layout.shift, layout.scale, layout.low, layout.high))
        start, is_discrete = None if is_box else leaf.start, isinstance(leaf.space, spaces.Discrete)
        return ActionPart(leaf.columns, leaf.space.shape, leaf.space.dtype, start, is_discrete, mapping)


def _row(name: str, array: np.ndarray, t: Int, b: Int) -> Array:
    """`array[t, b]`. Its place is linked, so that the code serves any size of rollout."""
    words = address_of(array), *array.strides[:2]
    first, by_step, by_env = (code.link((name, k), lambda word=word: word) for k, word in enumerate(words))  # type: ignore[misc]
    return Array(array.dtype, array.shape[2:], (array.itemsize,), first + t * by_step + b * by_env, 0)


@primitive()
def _column_for(writer: Value, name: Value) -> Value:
    names = writer.value.names
    if name.value not in names:
        names.append(name.value)
    code.guard(isinstance(name.value, str) and names.index(name.value) < MOST_NUMBERS, "an info with so many numbers")
    return Const(names.index(name.value))


@primitive()
def _note_mask(writer: Value) -> Value:
    return Const(writer.value.note_mask())


def _play(
    env: Any, rows: Rows, actions: Any, observations: Any, choices: Any, has_mask_method: bool, writer: Any
) -> None:
    obs, reward, terminated, truncated, info = env.step(_action(actions, rows.action))
    rows.reward[0] = reward if isinstance(reward, numbers.Real) else np.asarray(reward).item()
    if terminated or truncated:
        rows.terminated[0], rows.truncated[0] = bool(terminated), not terminated
        rows.ended[0] = rows.start[0] = True
        _observe(observations, obs, rows.final_obs, rows.final_pixels)
        _note_numbers(info, "", rows, writer)
        obs, info = env.reset()
        _show(env, obs, info, rows, observations, choices, has_mask_method, writer)
    else:  # Merging the two would copy the observation.
        _show(env, obs, info, rows, observations, choices, has_mask_method, writer)


def _action(part: Any, row: Any) -> Any:
    if isinstance(part, dict):
        return {key: _action(inner, row) for key, inner in part.items()}
    if not isinstance(part, ActionPart):
        return tuple([_action(inner, row) for inner in part])
    if part.is_discrete:
        return int(row[part.columns.start]) + part.start
    if part.start is not None:
        return (row[part.columns].astype(np.int64) + part.start).astype(part.dtype).reshape(part.shape)
    made, (shift, scale, low, high) = np.empty(len(row[part.columns]), part.dtype), part.mapping
    for k in range(len(made)):
        value = np.minimum(np.maximum(shift[k] + scale[k] * row[part.columns.start + k], low[k]), high[k])
        made[k] = value if part.dtype.kind == "f" else np.rint(value)
    return made.reshape(part.shape)


def _show(
    env: Any, obs: Any, info: Any, rows: Rows, observations: Any, choices: Any, has_method: bool, writer: Any
) -> None:
    mask = env.get_wrapper_attr("action_masks") if has_method else None
    mask = mask() if callable(mask) else mask
    _observe(observations, obs, rows.obs, rows.pixels)
    if mask is None and isinstance(obs, dict):
        mask = obs.get(MASK)
    if mask is None and isinstance(info, dict):
        mask = info.get(MASK)
    if mask is not None:
        _note_mask(writer)
        is_nested = isinstance(mask, tuple | list) and np.ndim(mask[0]) > 0
        flat = np.concatenate(mask, None) if is_nested else np.ravel(mask)
        assert choices and len(flat) == len(rows.legal) and (flat >= 0).all()
        rows.legal[:] = flat
        for first, stop in choices:
            assert rows.legal[first:stop].any()


def _observe(observations: Any, obs: Any, row: Any, pixels: Any) -> None:
    for part in observations:
        value = obs
        for key in part.path:
            value = value[key]
        target = (pixels if part.is_image else row)[part.columns]
        if part.shape == () and np.isscalar(value):
            target[0] = value if part.start is None else value - part.start
            continue
        value = np.asarray(value)
        assert value.shape == part.shape or (
            value.size == len(target) and len(target) in (*value.shape, 1) and len(target) in (*part.shape, 1)
        )
        if part.start is None and value.ndim == len(part.shape):
            target.reshape(value.shape)[...] = value
        else:
            target[:] = value.ravel() if part.start is None else value.ravel().astype(float) - part.start
        assert target.dtype != np.uint8 or value.dtype in (np.uint8, np.bool_) or (target == value.ravel()).all()


def _note_numbers(info: Any, prefix: str, rows: Rows, writer: Any) -> None:
    if not isinstance(info, Mapping):
        return
    for key, value in info.items():
        _note_number(key, value, prefix, rows, writer)


@primitive()
def _note_number(key: Value, value: Value, prefix: Value, rows: Value, writer: Value) -> Value:
    """For each key and each kind of value by itself."""
    name = Const(f"{prefix.value}{key.value}")
    if issubclass(value.cls, numbers.Real | np.bool_):
        return call(_write_number, call(_column_for, writer, name), value, rows)
    return call(_note_numbers, value, Const(f"{name.value}/"), rows, writer)


def _write_number(column: int, value: Any, rows: Rows) -> None:
    rows.numbers[column] = value
    rows.has_numbers[0] |= 1 << column
