"""A trained policy, or several as one, that acts on raw observations."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete

from upswing.agents.sources.acting import draw_noise, make_noise, record_look_back
from upswing.agents.sources.checks import explain_divergence
from upswing.base.errors import ConfigError, EnvError, GuardError
from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.engines.choice import make_engine
from upswing.engines.interface import Actor, Engine
from upswing.engines.torch.engine import TorchEngine
from upswing.envs.families.minigrid import as_learnt
from upswing.envs.making import make_env
from upswing.envs.normalisers import OBSERVATIONS, require_raw
from upswing.envs.preparation import Preparation
from upswing.envs.protocol import find_mask, observe
from upswing.envs.rollout import Rollout
from upswing.envs.team import Seats
from upswing.nn.network import EngineName
from upswing.nn.policy import Policy
from upswing.nn.spaces.interface import SHARED, Interface


class Agent:
    """Keeps its own memory between calls of `act`. Call `reset` when an episode starts.

    Get one from `Trainer.agent()` or `load`. Its weights and statistics are its own, and never change. `masked` says
    that it was trained with action masks, and `preparation` what was done to its envs. `contested` says that it was
    trained against opponents, who would exploit its most likely move, so by default it draws its moves.
    """

    def __init__(
        self,
        policy: Policy,
        engine: EngineName = "auto",
        *,
        masked: bool = False,
        preparation: Preparation | None = None,
        contested: bool | None = None,
    ) -> None:
        if contested is None:
            contested = policy.interface.takes_turns and policy.interface.slots > 1
        self.contested = contested
        self.preparation = preparation or Preparation()
        self.policy, self.engine, self.masked = policy, make_engine(policy, engine)[0], masked
        self.interface, self._alerts = policy.interface, Alerts()
        self._rollout = Rollout(policy, steps=1, envs=1, float_pixels=True, world=False)
        self._noise, self._rng = make_noise(self._rollout), np.random.default_rng()
        self._look_back = record_look_back(self._rollout)
        self._actors: dict[bool, Actor] = {}
        self._last_action = np.zeros_like(self._rollout.action)
        self._has_moved = np.zeros(policy.interface.slots, np.bool_)
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has this one's memory, and an engine of its own, since kernels hold addresses."""
        rollout = self._rollout
        arrays = self._last_action, self._has_moved, rollout.age_before, rollout.steps_before, *rollout.state
        return {
            "made_from": (self.policy, self.engine.name, self.masked, self.preparation),
            "contested": self.contested,
            "seats": self._seats,
            "rng": self._rng,
            "arrays": arrays,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        policy, engine, masked, preparation = state["made_from"]
        Agent.__init__(self, policy, engine, masked=masked, preparation=preparation, contested=state["contested"])
        self._seats, self._rng = copy.deepcopy((state["seats"], state["rng"]))
        for array, saved in zip(self.__getstate__()["arrays"], state["arrays"], strict=True):
            array[...] = saved

    @property
    def engines(self) -> dict[str, Engine]:
        """What runs each of its policies, by name."""
        return {SHARED: self.engine}

    def make_env(self, env: Any, **env_kwargs: Any) -> Any:
        """One env, prepared and wrapped as those that this agent learnt in. `env` is anything that `Trainer` takes."""
        return make_env(env, env_kwargs, self.preparation)

    def reset(self, *, seed: int | None = None) -> None:
        """Forget the episode so far. `seed` fixes the draws of `act` from here on."""
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._seats = Seats(self.policy.interface, 0)
        self._rollout.age_before[0] = self._rollout.steps_before[0] = self._has_moved[:] = 0

    def act(
        self,
        obs: Any,
        *,
        mask: Any = None,
        greedy: bool | None = None,
        reward: Any = None,
        info: Any = None,
        agents: Any = None,
        player: Any = None,
    ) -> Any:
        """What to give `env.step`, for one observation as the env gave it. A team takes and gives dicts by agent.

        The action is the most likely one, or is drawn if the agent is `contested`, unless `greedy` says otherwise.
        A mask is found in `mask`, in `obs` or in `info`. `reward` is the last step's, for a policy that has it as
        an input. Give `agents=env.agents` where agents leave: `obs` also has those who have just ended, and
        otherwise only a mask with no legal action gives them away. In a turn-based game, `player` is who moves;
        each has a memory of its own, and its `reward` is what `last()` gives.
        """
        rollout = self._show(obs, mask, reward, info, agents, player)
        greedy = not self.contested if greedy is None else greedy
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

        moved = rollout.valid[0, 0] | (not self.interface.takes_turns)
        for part, latest in zip(rollout.state, memory, strict=True):
            part[moved] = latest[moved]
        self._last_action[0, 0, moved] = rollout.action[0, 0, moved]
        self._has_moved |= moved
        rollout.age_before += 1
        rollout.steps_before += 1
        if self._is_team:
            return self._seats.actions(rollout, 0)
        slot = self._slot(player)
        return rollout.actions.for_each(rollout.action[0, 0, slot : slot + 1], slot)[0]

    def probabilities(
        self,
        obs: Any,
        *,
        mask: Any = None,
        player: Any = None,
        reward: Any = None,
        info: Any = None,
        agents: Any = None,
    ) -> Any:
        """`[n]`: the chance of each action of a Discrete space, or for a team a dict of such. Memory does not move."""
        rollout, seats = self._peek(obs, mask, reward, info, agents, player)
        engine, chances = self._in_torch, {}
        with torch.no_grad():
            outputs = engine.run(rollout, *engine.place(rollout, [rollout.slots[:1]]), value=False).action
        assert outputs is not None
        for agent, slot in seats.items():
            if not isinstance(space := self.interface.action_spaces[slot], Discrete):
                raise ConfigError(f"probabilities is for Discrete actions, not {space}. Use policy.distribution.")
            (logits,) = rollout.actions.logit_slices[rollout.actions.leaves(slot)[0].columns]
            chances[agent] = outputs[0, 0, slot, logits].cpu().double().softmax(-1).numpy()
        return chances if self._is_team else chances[None]

    def value(self, obs: Any, *, reward: Any = None, info: Any = None, agents: Any = None, player: Any = None) -> Any:
        """The critic's estimate of the discounted return from `obs`, in the env's units. Memory does not move."""
        if self.policy.network.central_critic:
            raise ConfigError("A central critic needs the env's state, which an agent is not given.")
        rollout, seats = self._peek(obs, None, reward, info, agents, player)
        values = (self.engine.values(rollout, rollout.slots[:1]) * self.policy.return_scale.item()).ravel().tolist()
        return {agent: values[slot] for agent, slot in seats.items()} if self._is_team else values[seats[None]]

    @cached_property
    def _in_torch(self) -> TorchEngine:
        return TorchEngine(self.policy)

    @property
    def _is_team(self) -> bool:
        """Whether all agents act at once, and so come and go as dicts."""
        return self.interface.is_team and not self.interface.takes_turns

    def _slot(self, player: Any) -> int:
        """Of the one who acts. Players that the policy cannot tell apart need not be named."""
        names, rollout = self.interface.agents or (), self._rollout
        if not self.interface.takes_turns:
            if player is not None:
                raise ConfigError("player is for turn-based games, and this agent's env has no turns. Leave it out.")
            return 0
        if player in names:
            return names.index(player)
        layouts = rollout.observations, rollout.actions
        matters = (
            rollout.state
            or self._look_back
            or self.policy.network.agent_ids
            or any(len(each.spaces) > 1 for each in layouts)
        )
        if player is not None or (matters and len(names) > 1):
            raise ConfigError(f"Say who is to move, with player= one of {list(names)}, not {player!r}.")
        return 0

    def _peek(self, *shown: Any) -> tuple[Rollout, dict[Any, int]]:
        """`_show` with no lasting effect, and the slot of each agent shown. One that acts alone is under None."""
        taken = self._seats.taken
        rollout = self._show(*shown)
        seats, self._seats.taken = self._seats.taken, taken
        return rollout, seats if self._is_team else {None: self._slot(shown[-1])}

    def _show(self, obs: Any, mask: Any, reward: Any, info: Any, agents: Any, player: Any) -> Rollout:
        rollout, slot = self._rollout, self._slot(player)
        rollout.start[0], rollout.legal[0], rollout.masked = ~self._has_moved, True, False
        if not self._is_team:
            rollout.valid[0], rollout.valid[0, 0, slot] = False, True
            self._show_one(obs, info, mask, slot)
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
            self._recall(reward, self._seats.taken if self._is_team else {player: slot})
            rollout.start[1], rollout.action[:] = rollout.start[0], self._last_action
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

    def _show_one(self, obs: Any, info: Any, mask: Any, slot: int) -> None:
        rollout, layout = self._rollout, self._rollout.observations
        try:
            observe(rollout, 0, 0, slot, as_learnt(obs, layout.spaces[0]), info, mask)
        except EnvError as error:
            if layout.images or self.preparation.wrappers:
                error.add_note("For an env that is prepared and wrapped as in training, use agent.make_env(env).")
            raise
        if OBSERVATIONS in self.interface.normalised and rollout.start[0, 0, slot]:
            require_raw(layout.part(layout.leaves()[0], rollout.obs[0, 0, slot], rollout.pixels[0, 0, slot]))

    def _recall(self, reward: Any, seats: Mapping[Any, int]) -> None:
        rollout = self._rollout
        for agent, slot in seats.items():
            if self.policy.network.previous_reward and not rollout.start[0, 0, slot]:
                own = reward.get(agent) if isinstance(reward, Mapping) else reward
                if own is None:
                    raise ConfigError("This policy has the previous reward as an input. Call act(obs, reward=reward).")
                rollout.reward[0, 0, slot] = own


class MultiPolicyAgent(Agent):
    """Each of the env's agents is played by its own side. `sides` has each policy as an agent by itself."""

    def __init__(self, interface: Interface, sides: Mapping[str, Agent]) -> None:
        self.interface, self.sides = interface, dict(sides)
        self.masked = any(side.masked for side in sides.values())
        self.contested = any(side.contested for side in sides.values())
        self.preparation = next(iter(sides.values())).preparation
        self._side_of = {agent: side for side in sides.values() for agent in side.interface.agents or ()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __getattr__(self, name: str) -> Any:
        if name in ("policy", "engine"):
            raise ConfigError(f"This agent has a {name} for each of {list(self.sides)}. Choose one: agent.sides[name].")
        raise AttributeError(name)

    @property
    def engines(self) -> dict[str, Engine]:
        return {name: side.engine for name, side in self.sides.items()}

    def reset(self, *, seed: int | None = None) -> None:
        for number, side in enumerate(self.sides.values()):
            side.reset(seed=None if seed is None else int(np.random.default_rng([seed, number]).integers(2**31)))

    def act(self, obs: Any, **given: Any) -> Any:
        return self._ask(Agent.act, obs, given)

    def probabilities(self, obs: Any, **given: Any) -> Any:
        return self._ask(Agent.probabilities, obs, given)

    def value(self, obs: Any, **given: Any) -> Any:
        return self._ask(Agent.value, obs, given)

    def _ask(self, method: Callable[..., Any], obs: Any, given: dict[str, Any]) -> Any:
        if self.interface.takes_turns or given.get("player") is not None:
            if (side := self._side_of.get(given.get("player"))) is None:
                raise ConfigError(
                    f"Say who is to move, with player= one of {list(self._side_of)}, not {given.get('player')!r}."
                )
            return method(side, obs, **given)
        if not isinstance(obs, Mapping):
            raise EnvError(f"A team takes a dict of observations by agent, not a {type(obs).__name__}.")
        if unknown := [agent for agent in obs if agent not in self._side_of]:
            raise EnvError(f"Agent {unknown[0]!r} has no policy. There are policies for {list(self._side_of)}.")
        answers, live = dict[Any, Any](), given.get("agents")
        for side in self.sides.values():
            own = {agent: seen for agent, seen in obs.items() if self._side_of[agent] is side}
            agents = None if live is None else [agent for agent in live if self._side_of.get(agent) is side]
            answers |= method(side, own, **given | {"agents": agents})
        return answers
