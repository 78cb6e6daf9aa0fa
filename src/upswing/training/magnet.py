"""Two pulls on a player, each paid as a reward: towards an earlier self, and towards uniform play.

The first lets self-play settle where it would otherwise circle. Each move pays `magnet_weight * (log magnet(a) - log
policy(a))` besides its reward, as in R-NaD (Perolat et al. 2022). The game with those rewards has one equilibrium, to
which gradient steps converge. Moving the magnet there, again and again, leads to an equilibrium of the game itself.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from upswing.base.errors import ConfigError
from upswing.data.rollout import Rollout
from upswing.engines.choice import engine_like
from upswing.engines.interface import Engine
from upswing.objectives import Objective
from upswing.objectives.samples import Transitions

MOST_PULL = 5.0  # A move that was all but ruled out would otherwise swamp all rewards.


class Magnet:
    def __init__(self, engine: Engine) -> None:
        self._live, self._engine = engine.policy, engine_like(engine, copy.deepcopy(engine.policy))

    def pull(self, steps: Transitions, rollout: Rollout, objective: Objective, earlier: int) -> None:
        """Add the pull to the rewards of `steps`. `earlier` is the number of updates before this one."""
        if earlier % objective.magnet_every == 0:
            self._engine.policy.load_state_dict(self._live.state_dict())
        log_ratio = (steps.old_log_prob - self._engine.log_probs(rollout)).where(steps.valid, 0)
        steps.reward = steps.reward - objective.magnet_weight * log_ratio.clamp(-MOST_PULL, MOST_PULL)
        steps.log("magnet_kl", log_ratio)

    def state(self) -> dict[str, Any]:
        return self._engine.policy.state_dict()

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._engine.policy.load_state_dict(state)


def pull_to_uniform(steps: Transitions, rollout: Rollout, weight: float) -> None:
    """Add `weight * (uniform(a) / policy(a) - 1)` to the rewards of `steps`.

    Its mean is 0, so values stay true, and its policy gradient is that of `-weight * KL(uniform || policy)`. A move
    that is worse by `gap` then keeps a chance of about `uniform(a) * weight / gap`, where an entropy bonus leaves it
    `exp(-gap / weight)`. So the other players go on learning their replies to it.
    """
    layout = rollout.actions
    if layout.real.stop > layout.real.start:
        raise ConfigError("uniform_weight needs discrete actions, and this env has a Box. Set it to 0.")
    legal = rollout.legal[: rollout.steps]
    log_choices = sum(np.log(legal[..., logits].sum(-1).clip(1)) for logits in layout.logit_slices)
    odds = (-steps.old_log_prob - steps.reward.new_tensor(log_choices)).exp()
    steps.reward = steps.reward + (weight * (odds - 1)).clamp(max=MOST_PULL).where(steps.valid, 0)
