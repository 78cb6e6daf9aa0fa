"""Tuned settings for the built-in tasks, and the library's defaults for every other env."""

from dataclasses import dataclass, field

from upswing.config.network import CommNet, Network
from upswing.config.objectives import PPO, Objective

DEFAULT_TASK = "upswing/StatelessCartPole-v0"


@dataclass(frozen=True)
class Preset:
    """`rollout_steps` goes with `objective`: another kind of objective brings its own default."""

    objective: Objective = field(default_factory=PPO)
    network: Network = field(default_factory=Network)
    num_envs: int = 16
    rollout_steps: int | None = None
    steps: int = 200_000
    comm: CommNet = field(default_factory=CommNet)  # What `--comm` turns on.

    def rollout_steps_for(self, objective: Objective) -> int:
        own = self.rollout_steps if type(objective) is type(self.objective) else None
        return own or objective.default_rollout_steps


REMEMBERING = Network(hidden=(64,), memory="lstm", shared=True)

PRESETS = {
    "upswing/StatelessCartPole-v0": Preset(PPO(lr=2e-3, epochs=6, minibatches=8), REMEMBERING, 32, 64, 600_000),
    "upswing/RepeatAfterMe-v0": Preset(PPO(lr=2e-3, gamma=0.5, epochs=4), REMEMBERING, 32, 64),
    "upswing/RepeatInitialObs-v0": Preset(PPO(lr=2e-3, gamma=0.5, epochs=4), REMEMBERING, 32, 100),
}


def preset_for(env: object) -> Preset:
    """The preset of a built-in task's id, or the defaults."""
    return PRESETS.get(env.removeprefix("upswing:"), Preset()) if isinstance(env, str) else Preset()
