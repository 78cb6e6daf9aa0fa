"""Starts a policy from a user's rule, by DAgger (Ross et al. 2011).

The policy plays, and learns what the rule would have done in each state that it meets. So it also learns to recover
from its own slips, and its critic learns the returns of its own play, noise and all.
"""

import itertools
import math
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Tuple, unflatten

from upswing.agents.rules import Rule, asked
from upswing.base.errors import ConfigError
from upswing.envs.rollout import Rollout, flat
from upswing.nn.spaces.actions import ActionLayout
from upswing.nn.spaces.leaves import SpaceLeaf, assemble, name_of
from upswing.nn.spaces.observations import MASK
from upswing.objectives import Cloning, Objective
from upswing.training.judge import SURE, Trial, standard_error
from upswing.training.learner import Learner
from upswing.training.state import TrainState

BATCH, MINIBATCH, EPOCHS = 2048, 256, 6
LR, SLOWING = 3e-3, 8  # The rate has fallen by the root of 2 after so many updates.
FIRST_TRIAL = 8  # Updates. Further trials come whenever they have doubled.
MOST_STEPS = 2**16, 2**18  # The least and the most that are allowed.
SOFTNESS = 0.2  # The weight of the entropy, for each bit of choice. It leaves some chance of trying another action.
NEAR = 0.01  # Of the rule's return.


def imitating(rule: Rule, state: TrainState, see_first: Callable[[Rollout], None]) -> Generator[int, None, None]:
    """Take one update after another, and yield their number. Close it to hand the policy back to its own learner."""
    learner, source, policy = state.learner, state.source, state.learner.policy
    log_std = policy.action_head.log_std
    noise = None if log_std is None else log_std.detach().clone()
    see_first(rollout := source.collect())
    teacher = Learner(learner.engine, _cloning(learner.objective, rollout), rollout, state.rng, on_policy=False)
    try:
        for updates in itertools.count():
            advise(rule, source.collect() if updates else rollout)
            teacher.update(0.0, updates, lr=LR / math.sqrt(1 + updates / SLOWING))
            if log_std is not None and noise is not None:
                log_std.detach().copy_(noise)
            yield updates + 1
    finally:
        learner.load_scales(teacher.scales(), running=0)
        learner.engine.load_state({})


def is_trial_due(updates: int) -> bool:
    return updates >= FIRST_TRIAL and updates.bit_count() == 1


def most_steps(budget: int | None) -> int:
    """Imitating takes no more steps than the budget has, unless that is small."""
    return min(max(MOST_STEPS[0], budget or MOST_STEPS[1]), MOST_STEPS[1])


def plays_as_well(clone: Trial, rule: Trial) -> bool:
    if not clone.episodes:
        return False
    lead = clone.returns[: len(rule.episodes)] - rule.returns
    return bool(lead.mean() >= -min(NEAR * abs(rule.mean) + standard_error(lead), SURE * standard_error(rule.returns)))


def advise(rule: Rule, rollout: Rollout) -> None:
    """Put the rule's actions in place of those that were taken."""
    slots, layout = np.flatnonzero(rollout.counted), rollout.actions
    observations = _observations(rollout, slots)
    actions = [asked(rule, obs) for obs in observations]
    rows, taken = _rows(layout, actions), flat(rollout.action)[slots]
    if rollout.masked and (illegal := layout.rules_out(flat(rollout.legal)[slots], rows).any(-1)).any():
        first = int(illegal.argmax())
        raise ConfigError(
            f"The rule gives {actions[first]!r}, which the env's mask rules out, for {observations[first]!r:.200}."
        )
    # All that lies past a bound acts as the bound does. Keeping such a draw lets the mean go past it too.
    is_bounded = np.isfinite(layout.low) & np.isfinite(layout.high)
    is_past = is_bounded & (np.abs(rows) >= 1 - 1e-6) & (taken * np.sign(rows) > 1)
    flat(rollout.action)[slots] = np.where(is_past, taken, rows)


def _cloning(then: Objective, rollout: Rollout) -> Cloning:
    """Its critic has the horizon and the unit of the objective that will go on from it."""
    shared = "gamma", "episodes_in_view", "center_values", "normalize_returns", "bounds_weight", "max_grad_norm"
    bits = math.log2(rollout.actions.choices.max()) if rollout.actions.logit_count else 0
    return Cloning(
        epochs=EPOCHS,
        minibatches=max(1, rollout.ended.size // MINIBATCH),
        entropy_weight=SOFTNESS / bits if bits else 0.0,
        **{name: getattr(then, name) for name in shared},
    )


def _observations(rollout: Rollout, slots: np.ndarray) -> list[Any]:
    """As the env gave them, to float32's precision."""
    layout, space = rollout.observations, rollout.interface.observation_spaces[0]
    rows, pixels = flat(rollout.obs)[slots], flat(rollout.pixels)[slots]
    parts = {leaf.path: _values(leaf, layout.part(leaf, rows, pixels), space) for leaf in layout.leaves()}
    made = [assemble(layout.spaces[0], lambda path, n=n: parts[path][n]) for n in range(len(slots))]  # type: ignore[misc]
    if isinstance(space, Dict) and space is not layout.spaces[0]:
        masks, own = rollout.actions.mask_in(flat(rollout.legal)[slots]), space[MASK]
        for obs, mask in zip(made, masks, strict=True):
            obs[MASK] = unflatten(own, mask.ravel()) if isinstance(own, Dict | Tuple) else mask.astype(own.dtype)
    return made


def _values(leaf: SpaceLeaf, columns: np.ndarray, whole: Any) -> Any:
    values = (columns + leaf.start).reshape(len(columns), *leaf.space.shape)
    if leaf.is_sequence:
        space = leaf.pick(whole)
        feature = space.feature_space
        sets = [each[each[:, -1] != 0, :-1].reshape(-1, *feature.shape).astype(feature.dtype) for each in values]
        return sets if space.stack else [*map(tuple, sets)]
    values = values.astype(leaf.space.dtype)
    return values.tolist() if isinstance(leaf.space, Discrete) else values


def _rows(layout: ActionLayout, actions: list[Any]) -> np.ndarray:
    """`[N, width]`, as the policy would have drawn them. Real numbers are clipped, as the policy's own are."""
    rows = np.empty((len(actions), layout.width))
    for leaf in layout.leaves():
        for n, action in enumerate(actions):
            try:
                rows[n, leaf.columns] = np.reshape(leaf.pick(action), leaf.size)
            except (LookupError, TypeError, ValueError):
                raise _misfit(action, leaf) from None
        values = rows[:, leaf.columns] - (0 if leaf.choices is None else leaf.start)
        bad = np.isnan(values) if leaf.choices is None else (values % 1 != 0) | (values < 0) | (values >= leaf.choices)
        if bad.any():
            raise _misfit(actions[int(bad.any(-1).argmax())], leaf)
    return (rows.clip(layout.low, layout.high) - layout.shift) / np.where(layout.scale > 0, layout.scale, 1)


def _misfit(action: Any, leaf: SpaceLeaf) -> ConfigError:
    return ConfigError(f"The rule gives {action!r:.200}, but {name_of('action', leaf.path)} must be in {leaf.space}.")
