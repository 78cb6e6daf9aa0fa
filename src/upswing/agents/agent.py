"""A trained policy that acts on raw observations."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch

from upswing.base.errors import ConfigError, EnvError, GuardError, RunError
from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.config.network import EngineName, Network
from upswing.config.preparation import Preparation, Wrapper
from upswing.data.rollout import Rollout
from upswing.engines.choice import make_engine
from upswing.engines.interface import Actor
from upswing.envs.families.minigrid import as_learnt
from upswing.envs.making import make_env
from upswing.envs.protocol import find_mask, observe
from upswing.envs.team import Seats
from upswing.nn.policy import Policy
from upswing.runs.folder import RunFolder
from upswing.runs.recipe import Recipe
from upswing.sources.acting import draw_noise, make_noise, record_look_back
from upswing.sources.divergence import explain_divergence


class Agent:
    """Keeps its own memory between calls of `act`. Call `reset` when an episode starts.

    Get one from `Trainer.agent()` or `load`. Its weights and statistics are its own, and never change. `masked` says
    that it was trained with action masks, and `preparation` what was done to its envs.
    """

    def __init__(
        self,
        policy: Policy,
        engine: EngineName = "auto",
        *,
        masked: bool = False,
        preparation: Preparation | None = None,
    ) -> None:
        self.preparation = preparation or Preparation()
        self.policy, self.engine, self.masked = policy, make_engine(policy, engine)[0], masked
        self._alerts = Alerts()
        self._rollout = Rollout(policy, steps=1, envs=1, float_pixels=True, world=False)
        self._noise, self._rng = make_noise(self._rollout), np.random.default_rng()
        self._look_back = record_look_back(self._rollout)
        self._actors: dict[bool, Actor] = {}
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has this one's memory, and an engine of its own, since kernels hold addresses."""
        rollout = self._rollout
        arrays = rollout.action, rollout.age_before, rollout.steps_before, *rollout.state
        return {
            "made_from": (self.policy, self.engine.name, self.masked, self.preparation),
            "seats": self._seats,
            "rng": self._rng,
            "arrays": arrays,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        policy, engine, masked, preparation = state["made_from"]
        Agent.__init__(self, policy, engine, masked=masked, preparation=preparation)
        self._seats, self._rng = copy.deepcopy((state["seats"], state["rng"]))
        for array, saved in zip(self.__getstate__()["arrays"], state["arrays"], strict=True):
            array[...] = saved

    def make_env(self, env: Any, **env_kwargs: Any) -> Any:
        """One env, prepared and wrapped as those that this agent learnt in. `env` is anything that `Trainer` takes."""
        return make_env(env, env_kwargs, self.preparation)

    def reset(self, *, seed: int | None = None) -> None:
        """Forget the episode so far. `seed` fixes the draws of `act(greedy=False)` from here on."""
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._seats = Seats(self.policy.interface, 0)
        self._rollout.age_before[0] = self._rollout.steps_before[0] = 0

    def act(
        self,
        obs: Any,
        *,
        mask: Any = None,
        greedy: bool = True,
        reward: Any = None,
        info: Any = None,
        agents: Any = None,
    ) -> Any:
        """What to give `env.step`, for one observation as the env gave it. A team takes and gives dicts by agent.

        A mask is found in `mask`, in `obs` or in `info`. `reward` is the last step's, for a policy that has it as
        an input. Give `agents=env.agents` where agents leave: `obs` also has those who have just ended, and
        otherwise only a mask with no legal action gives them away.
        """
        rollout = self._show(obs, mask, reward, info, agents)
        if self.masked and not rollout.masked:
            self._alerts.warn(
                "missing-mask",
                "This agent was trained with action masks and has been given none, so it may choose illegal actions. "
                "Call act(obs, info=info) or act(obs, mask=...).",
            )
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

    def value(self, obs: Any, *, reward: Any = None, info: Any = None, agents: Any = None) -> Any:
        """The critic's estimate of the discounted return from `obs`, in the env's units. Memory does not move."""
        if self.policy.network.central_critic:
            raise ConfigError("A central critic needs the env's state, which an agent is not given.")
        taken = self._seats.taken
        rollout = self._show(obs, None, reward, info, agents)
        seats, self._seats.taken = self._seats.taken, taken
        values = (self.engine.values(rollout, rollout.slots[:1]) * self.policy.return_scale.item()).ravel().tolist()
        return {agent: values[slot] for agent, slot in seats.items()} if rollout.interface.is_team else values[0]

    def _show(self, obs: Any, mask: Any, reward: Any, info: Any, agents: Any) -> Rollout:
        rollout = self._rollout
        rollout.start[0], rollout.legal[0], rollout.masked = rollout.age_before[0] == 0, True, False
        if not rollout.interface.is_team:
            observe(rollout, 0, 0, 0, as_learnt(obs, rollout.observations.spaces[0]), info, mask)
        elif isinstance(obs, Mapping):
            infos, masks = info or {}, mask or {}
            if agents is None:
                found = {name: find_mask(obs[name], infos.get(name), masks.get(name)) for name in obs}
                agents = [
                    name
                    for name, legal in found.items()
                    if not (isinstance(legal, np.ndarray | list) and not np.any(legal))
                ]
            self._seats.show(rollout, 0, agents, obs, infos, masks)
        else:
            raise EnvError(f"A team takes a dict of observations by agent, not a {type(obs).__name__}.")

        if self._look_back:
            self._recall(reward)
            rollout.start[1] = rollout.start[0]
            self._look_back.run()
            layout = rollout.observations
            for columns in (layout.previous_choices, layout.previous_numbers, layout.previous_reward):
                rollout.obs[0, ..., columns] = rollout.obs[1, ..., columns]
        faults = rollout.observations.faults(rollout.obs[0, 0], rollout.pixels[0, 0]) & rollout.valid[0, 0]
        if faults.any():
            at = 0, 0, faults.argmax()
            what, _ = rollout.observations.describe(rollout.obs[at], rollout.pixels[at])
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


def load(
    run_dir: str | PathLike[str],
    *,
    network: Network | None = None,
    checkpoint: str = "last",
    wrappers: Sequence[Wrapper] | None = None,
) -> Agent:
    """The agent saved in a run folder, on the CPU.

    `network` is needed only if it held your own modules, and `wrappers` only to make envs that had your own.
    """
    run = RunFolder.open(run_dir, "agent")
    recipe = Recipe.of(run, network)
    recipe = recipe if wrappers is None else dataclasses.replace(recipe, wrappers=wrappers)  # type: ignore[arg-type]
    with torch.random.fork_rng(devices=[]):
        policy = Policy(recipe.interface, recipe.network)
    saved = run.load(checkpoint)
    load_weights(policy, saved["policy"], run)
    return Agent(policy, masked=saved["masked"], preparation=recipe.preparation)


def load_weights(policy: Policy, saved: Mapping[str, torch.Tensor], run: RunFolder) -> None:
    ours, theirs = ({name: list(part.shape) for name, part in each.items()} for each in (policy.state_dict(), saved))
    for name in [*ours, *theirs]:
        if ours.get(name) != theirs.get(name):
            raise RunError(
                f"The network does not fit the weights in {run.path}: {name} is {theirs.get(name, 'absent')} there "
                f"and {ours.get(name, 'absent')} here. Use the network that the run was trained with."
            )
    policy.load_state_dict(saved)
