"""A trained policy that acts on raw observations."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch

from upswing.base.errors import ConfigError, EnvError, GuardError, RunError
from upswing.base.findings import Finding
from upswing.collection.acting import draw_noise, make_noise, record_look_back
from upswing.collection.divergence import explain_divergence
from upswing.config.network import EngineName, Network
from upswing.engines.choice import make_engine
from upswing.engines.interface import Actor
from upswing.envs.batch import observe
from upswing.envs.team import Seats
from upswing.nn.policy import Policy
from upswing.rollout import Rollout
from upswing.runs.folder import RunFolder
from upswing.runs.recipe import Recipe

__all__ = ["Agent", "load"]


class Agent:
    """Keeps its own memory between calls of `act`. Call `reset` when an episode starts.

    Get one from `Trainer.agent()` or `load`. Its weights and statistics are its own, and never change.
    """

    def __init__(self, policy: Policy, engine: EngineName = "auto") -> None:
        self.policy, self.engine = policy, make_engine(policy, engine)[0]
        self._rollout = Rollout(policy, steps=1, envs=1)
        self._noise, self._rng = make_noise(self._rollout), np.random.default_rng()
        self._look_back = record_look_back(self._rollout)
        self._actors: dict[bool, Actor] = {}
        self.reset()

    def reset(self, *, seed: int | None = None) -> None:
        """Forget the episode so far. `seed` fixes the draws of `act(greedy=False)` from here on."""
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._seats = Seats(self.policy.interface, 0)
        self._rollout.age_before[0] = self._rollout.steps_before[0] = 0

    def act(self, obs: Any, *, mask: Any = None, greedy: bool = True, reward: Any = None, info: Any = None) -> Any:
        """What to give `env.step`, for one observation as the env gave it. A team takes and gives dicts by agent.

        A mask is found in `mask`, in `obs` or in `info`. `reward` is the last step's, for a policy that has it as
        an input. A team's live agents are those in `obs`, so leave out any that have just ended.
        """
        rollout = self._show(obs, mask, reward, info)
        if greedy not in self._actors:
            self._actors[greedy] = self.engine.actor(rollout, None if greedy else self._noise)
        if not greedy:
            draw_noise(self._noise, rollout, self._rng)
        actor = self._actors[greedy]
        actor.begin()
        actor.act(0)
        memory = actor.end()
        if not np.isfinite(rollout.log_prob[rollout.counted]).all():
            cause = explain_divergence(self.policy, rollout, 0)
            raise GuardError(Finding("non-finite", f"The policy's output is not finite. {cause}"))

        for part, latest in zip(rollout.state, memory, strict=True):
            part[:] = latest
        rollout.age_before += 1
        rollout.steps_before += 1
        if rollout.interface.is_team:
            return self._seats.actions(rollout, 0)
        return rollout.actions.for_each(rollout.action[0, 0])[0]

    def value(self, obs: Any, *, reward: Any = None, info: Any = None) -> Any:
        """The critic's estimate of the discounted return from `obs`, in the env's units. Memory does not move."""
        taken = self._seats.taken
        rollout = self._show(obs, None, reward, info)
        seats, self._seats.taken = self._seats.taken, taken
        values = (self.engine.values(rollout, rollout.slots[:1]) * self.policy.return_scale.item()).ravel().tolist()
        return {agent: values[slot] for agent, slot in seats.items()} if rollout.interface.is_team else values[0]

    def _show(self, obs: Any, mask: Any, reward: Any, info: Any) -> Rollout:
        rollout = self._rollout
        rollout.start[0], rollout.legal[0] = rollout.age_before[0] == 0, True
        if not rollout.interface.is_team:
            observe(rollout, 0, 0, 0, obs, info, mask)
        elif isinstance(obs, Mapping):
            self._seats.show(rollout, 0, list(obs), obs, info or {}, mask)
        else:
            raise EnvError(f"A team takes a dict of observations by agent, not a {type(obs).__name__}.")

        if self._look_back:
            self._recall(reward)
            rollout.start[1] = rollout.start[0]
            self._look_back.run()
            layout = rollout.observations
            for columns in (layout.previous_choices, layout.previous_numbers, layout.previous_reward):
                rollout.obs[0, ..., columns] = rollout.obs[1, ..., columns]
        faults = rollout.observations.faults(rollout.obs[0, 0]) & rollout.valid[0, 0, :, None]
        if faults.any():
            slot, column = np.argwhere(faults)[0].tolist()
            what = rollout.observations.describe(rollout.obs[0, 0, slot], column)
            raise EnvError(f"{what}, so the agent cannot act. Check how the env computes its observation.")
        return rollout

    def _recall(self, reward: Any) -> None:
        rollout = self._rollout
        for agent, slot in self._seats.taken.items() if rollout.interface.is_team else [(None, 0)]:
            if self.policy.network.previous_reward and not rollout.start[0, 0, slot]:
                own = reward.get(agent) if isinstance(reward, Mapping) else reward
                if own is None:
                    raise ConfigError("This policy has the previous reward as an input. Call act(obs, reward=reward).")
                rollout.reward[0, 0, slot] = own


def load(run_dir: str | PathLike[str], *, network: Network | None = None, checkpoint: str = "last") -> Agent:
    """The agent saved in a run folder, on the CPU. `network` is needed only if it held your own modules."""
    run = RunFolder.open(run_dir, "agent")
    recipe = Recipe.of(run, network)
    with torch.random.fork_rng(devices=[]):
        policy = Policy(recipe.interface, recipe.network)
    load_weights(policy, run.load(checkpoint)["policy"], run)
    return Agent(policy)


def load_weights(policy: Policy, saved: Mapping[str, torch.Tensor], run: RunFolder) -> None:
    ours, theirs = ({name: list(part.shape) for name, part in each.items()} for each in (policy.state_dict(), saved))
    for name in [*ours, *theirs]:
        if ours.get(name) != theirs.get(name):
            raise RunError(
                f"The network does not fit the weights in {run.path}: {name} is {theirs.get(name, 'absent')} there "
                f"and {ours.get(name, 'absent')} here. Use the network that the run was trained with."
            )
    policy.load_state_dict(saved)
