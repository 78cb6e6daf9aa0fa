"""A trained policy that acts on raw observations."""

import copy
from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete

from upswing.agents.batches import batch_size, for_each_row, padded_size, write_masks
from upswing.agents.ownership import Ownership, users_modules
from upswing.agents.saving import save_policies
from upswing.agents.stepper import Stepper
from upswing.base.errors import ConfigError, EnvError
from upswing.base.guards import Alerts
from upswing.base.settings import checked
from upswing.engines.choice import make_engine
from upswing.engines.interface import Engine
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
from upswing.nn.spaces.interface import SHARED

MOST_BATCH_SIZES = 16  # An agent keeps the buffers for so many.
IS_TEAM = "act_batch is for one agent in each env, and this is a team. Use act, with a copy of the agent for each env."
NO_REWARD = "This policy has the previous reward as an input. Call {}(obs, reward=reward)."


class Agent:
    """Keeps its own memory between calls of `act`, and another for each row of `act_batch`.

    Get one from `Trainer.agent()` or `load`, and call `reset` when an episode starts. Its weights and statistics are
    its own, and change only if you change its `policy`. `masked` says that it was trained with action masks, and
    `preparation` what was done to its envs. `contested` says that it was trained against opponents, who would exploit
    its most likely move, and `randomized` that it must mix its actions to keep a limit. Either way it `draws` them by
    default. `owns_policy` promises that nothing else keeps `policy`.
    """

    _made_in: Mapping[str, Any] = {}  # The env's part of its run's config.

    def __init__(
        self,
        policy: Policy,
        engine: EngineName = "auto",
        *,
        masked: bool = False,
        preparation: Preparation | None = None,
        contested: bool | None = None,
        randomized: bool = False,
        owns_policy: bool = False,
    ) -> None:
        if contested is None:
            contested = policy.interface.takes_turns and policy.interface.slots > 1
        self.contested, self.randomized = contested, randomized
        self.preparation = preparation or Preparation()
        self._policy, self.masked = policy, masked
        self._engine = make_engine(policy, engine, for_agent=not owns_policy or bool(users_modules(policy)))[0]
        self._ownership = Ownership(self._engine, owns_policy)
        self.interface, self._alerts, self._rng = policy.interface, Alerts(), np.random.default_rng()
        self._is_team = self.interface.is_team and not self.interface.takes_turns  # All act at once, and go as dicts.
        self._batches: dict[int, Stepper] = {}
        self._remembered_rows: int | None = None
        self._seats, self._entities = Seats(self.interface, 0), policy.inputs.layout.entities

    def __getstate__(self) -> dict[str, Any]:
        """A copy has this one's memory, and an engine of its own, since kernels hold addresses."""
        return {
            "made_from": (self._policy, self._engine.name, self.masked, self.preparation),
            "contested": self.contested,
            "randomized": self.randomized,
            "made_in": self._made_in,
            "owns_policy": self._ownership.is_sole_owner,
            "seats": self._seats,
            "rng": self._rng,
            "rows": self._remembered_rows,
            "arrays": self._arrays(),
        }

    def __copy__(self) -> "Agent":
        """It shares the policy, unless that is this agent's alone."""
        state, made = self.__getstate__(), object.__new__(type(self))
        made.__setstate__(copy.deepcopy(state) if state.get("owns_policy") else state)
        return made

    def __setstate__(self, state: dict[str, Any]) -> None:
        policy, engine, masked, preparation = state["made_from"]
        how = {"contested": state["contested"], "owns_policy": state.get("owns_policy", False)}
        Agent.__init__(self, policy, engine, masked=masked, preparation=preparation, **how)
        self.randomized, self._made_in = state.get("randomized", False), state.get("made_in", {})
        self._seats, self._rng = copy.deepcopy((state["seats"], state["rng"]))
        self._remembered_rows = state.get("rows")
        for array, saved in zip(self._arrays(), state["arrays"], strict=True):
            array[...] = saved

    @property
    def policy(self) -> Policy:
        """Its module. Once you have taken this, each step first looks for changes to it, which takes some time."""
        self._ownership.give_up()
        return self._policy

    @property
    def engine(self) -> Engine:
        """What runs its policy."""
        self._ownership.give_up()
        return self._engine

    @property
    def engines(self) -> dict[str, Engine]:
        """What runs each of its policies, by name."""
        return {SHARED: self.engine}

    @property
    def draws(self) -> bool:
        """Whether it draws its actions by default, rather than take the most likely."""
        return self.contested or self.randomized

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write a new run folder that `load`, `init_from` and the commands open. It holds no training to resume."""
        flags = {"contested": self.contested, "randomized": self.randomized}
        return save_policies(folder, self.interface, self._sides(), self.preparation, self._made_in, **flags)

    def resized(self, rows: int) -> "Agent":
        """A copy for sets of entities with this many rows. `evaluate` needs one only for a long Sequence."""
        return self._with(self._policy.resized(checked("rows", rows, int, at_least=1)))

    def make_env(self, env: Any, **env_kwargs: Any) -> Any:
        """One env, prepared and wrapped as those that this agent learnt in. `env` is anything that `Trainer` takes."""
        return make_env(env, env_kwargs, self.preparation)

    def reset(self, *, seed: int | None = None) -> None:
        """Forget the episode so far, and those of a batch. `seed` fixes the draws of `act` from here on."""
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._seats, self._remembered_rows = Seats(self.interface, 0), None
        for stepper in (self._single, *self._batches.values()):
            stepper.reset()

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

        The action is the most likely one, or is drawn if the agent `draws`, unless `greedy` says otherwise.
        A mask is found in `mask`, in `obs` or in `info`. `reward` is the last step's, for a policy that has it as
        an input. Give `agents=env.agents` where agents leave: `obs` also has those who have just ended, and
        otherwise only a mask with no legal action gives them away. In a turn-based game, `player` is who moves;
        each has a memory of its own, and its `reward` is what `last()` gives.
        """
        self._show(obs, mask, reward, info, agents, player, slot := self._slot(player))
        self._step(stepper := self._single, greedy)
        if self._is_team:
            return self._seats.actions(stepper.rollout, 0)
        return stepper.rollout.actions.for_one(stepper.action[0, slot], slot)

    def act_batch(
        self,
        obs: Any,
        *,
        start: Any = False,
        skip: Any = False,
        mask: Any = None,
        greedy: bool | None = None,
        reward: Any = None,
        info: Any = None,
        player: Any = None,
    ) -> Any:
        """What to give a vector env's `step`, for B observations as it gave them: with B first in every part.

        Each row has a memory of its own. `start [B]` is true for the rows whose observation is an episode's first, as
        all are after `reset`. A row with `skip [B]` is not looked at: its memory stays, and its action means nothing.
        `mask`, `info` and `reward [B]` are as in `act`, with B first, and `player` moves in every row. B may change
        from call to call, but for a policy with memory or previous inputs only after `reset`.
        """
        if self._is_team:
            raise ConfigError(IS_TEAM)
        if self._entities:
            self._make_room(self._entities.count_for(obs, find_mask(obs, info, mask), batched=True))
        slot, layout = self._slot(player), self._policy.inputs.layout
        size = batch_size(obs, layout.leaves(slot)[0])
        if self._remembered_rows not in (None, size):
            raise ConfigError(
                f"This agent remembers a batch of {self._remembered_rows} rows, and was given {size}. Call reset() "
                "first, or keep the batch's size and pass over rows with skip=."
            )
        stepper = self._batch(size)
        self._show_batch(stepper, size, slot, obs, start, skip, reward)
        write_masks(stepper.rollout, slot, size, obs, info, mask)
        if fault := stepper.finish_inputs():
            raise _cannot_act(f"In row {fault[0]}, {fault[1]}")
        self._step(stepper, greedy)
        if stepper.rollout.state or layout.looks_back:
            self._remembered_rows = size
        return stepper.rollout.actions.for_batch(stepper.action[:size, slot], slot)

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
            if self._policy.action_head.has_own_distribution:
                raise ConfigError("This policy's head has a distribution of its own, which only it can read.")
            if not isinstance(space := self.interface.action_spaces[slot], Discrete):
                raise ConfigError(f"probabilities is for Discrete actions, not {space}. Use policy.distribution.")
            (logits,) = rollout.actions.logit_slices[rollout.actions.leaves(slot)[0].columns]
            chances[agent] = outputs[0, 0, slot, logits].cpu().double().softmax(-1).numpy()
        return chances if self._is_team else chances[None]

    def value(self, obs: Any, *, reward: Any = None, info: Any = None, agents: Any = None, player: Any = None) -> Any:
        """The critic's estimate of the discounted return from `obs`, in the env's units. Memory does not move."""
        if self._policy.network.central_critic:
            raise ConfigError("A central critic needs the env's state, which an agent is not given.")
        rollout, seats = self._peek(obs, None, reward, info, agents, player)
        self._ownership.may_have_changed()
        values = (self._engine.values(rollout, rollout.slots[:1]) * self._policy.return_scale.item()).ravel().tolist()
        return {agent: values[slot] for agent, slot in seats.items()} if self._is_team else values[seats[None]]

    def _borrow(self) -> dict[str, Engine]:
        """`engines`, for Upswing's own code, which neither changes a policy nor hands it on."""
        self._ownership.lend()
        return {SHARED: self._engine}

    def _sides(self) -> dict[str, tuple[Policy, bool]]:
        return {SHARED: (self._policy, self.masked)}

    def _with(self, policy: Policy) -> "Agent":
        """With its memory, and another policy of its own."""
        state, made = self.__getstate__(), object.__new__(Agent)
        engine = "torch" if self._engine.name == "torch" else "auto"
        made.__setstate__(state | {"made_from": (policy, engine, self.masked, self.preparation), "owns_policy": True})
        return made

    def _make_room(self, rows: int) -> None:
        if self._entities and 0 < rows != self._entities.count:
            self.__dict__ = vars(self.resized(rows))

    @cached_property
    def _in_torch(self) -> TorchEngine:
        return TorchEngine(self._policy)

    @cached_property
    def _single(self) -> Stepper:
        return Stepper(self._engine, 1)

    def _batch(self, size: int) -> Stepper:
        size = padded_size(size)
        self._batches[size] = stepper = self._batches.pop(size, None) or Stepper(self._engine, size)
        if len(self._batches) > MOST_BATCH_SIZES:
            del self._batches[next(iter(self._batches))]
        return stepper

    def _arrays(self) -> list[np.ndarray]:
        return self._single.arrays + (self._batch(self._remembered_rows).arrays if self._remembered_rows else [])

    def _step(self, stepper: Stepper, greedy: bool | None) -> None:
        if self.masked and not stepper.rollout.masked:
            self._alerts.warn(
                "missing-mask",
                "This agent was trained with action masks and has been given none, so it may choose illegal actions. "
                "Call act(obs, info=info) or act(obs, mask=...).",
            )
        is_drawn = self.draws if greedy is None else not greedy
        stepper.act(self._rng if is_drawn else None, may_have_changed=self._ownership.may_have_changed())

    def _slot(self, player: Any) -> int:
        """Of the one who acts. Players that the policy cannot tell apart need not be named."""
        if not self.interface.takes_turns:
            if player is not None:
                raise ConfigError("player is for turn-based games, and this agent's env has no turns. Leave it out.")
            return 0
        names, rollout = self.interface.agents or (), self._single.rollout
        if player in names:
            return names.index(player)
        layouts = rollout.observations, rollout.actions
        matters = (
            rollout.state
            or rollout.observations.looks_back
            or self._policy.network.agent_ids
            or any(len(each.spaces) > 1 for each in layouts)
        )
        if player is not None or (matters and len(names) > 1):
            raise ConfigError(f"Say who is to move, with player= one of {list(names)}, not {player!r}.")
        return 0

    def _peek(
        self, obs: Any, mask: Any, reward: Any, info: Any, agents: Any, player: Any
    ) -> tuple[Rollout, dict[Any, int]]:
        """`_show` with no lasting effect, and the slot of each agent shown. One that acts alone is under None."""
        taken, slot = self._seats.taken, self._slot(player)
        self._show(obs, mask, reward, info, agents, player, slot)
        seats, self._seats.taken = self._seats.taken, taken
        return self._single.rollout, seats if self._is_team else {None: slot}

    def _show(self, obs: Any, mask: Any, reward: Any, info: Any, agents: Any, player: Any, slot: int) -> None:
        if self._entities and not self._is_team:
            self._make_room(self._entities.count_for(obs, find_mask(obs, info, mask), batched=False))
        stepper, rollout = self._single, self._single.rollout
        stepper.begin()
        if not self._is_team:
            if self.interface.takes_turns:
                stepper.valid[0], stepper.valid[0, slot] = False, True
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

        if self._policy.network.previous_reward:
            self._recall(reward, self._seats.taken if self._is_team else {player: slot})
        if fault := stepper.finish_inputs():
            raise _cannot_act(fault[1])

    def _show_one(self, obs: Any, info: Any, mask: Any, slot: int) -> None:
        rollout = self._single.rollout
        try:
            observe(rollout, 0, 0, slot, as_learnt(obs, rollout.observations.spaces[0]), info, mask)
        except EnvError as error:
            self._advise_wrappers(error)
            raise
        if OBSERVATIONS in self.interface.normalised and rollout.start[0, 0, slot]:
            layout = rollout.observations
            require_raw(layout.part(layout.leaves()[0], rollout.obs[0, 0, slot], rollout.pixels[0, 0, slot]))

    def _show_batch(self, stepper: Stepper, size: int, slot: int, obs: Any, start: Any, skip: Any, reward: Any) -> None:
        rollout, layout = stepper.rollout, stepper.rollout.observations
        stepper.begin()
        stepper.valid[:], stepper.valid[:size, slot] = False, True
        if skip is not False:
            stepper.valid[:size, slot] = ~for_each_row("skip", skip, size, "b")
        if start is not False:
            stepper.start[:size] |= for_each_row("start", start, size, "b")[:, None]
        rows = rollout.obs[0, :, slot]
        try:
            layout.write(obs, rows[:size], rollout.pixels[0, :size, slot], slot)
        except EnvError as error:
            self._advise_wrappers(error)
            raise
        if layout.agent_id.start:  # The policy runs on unchecked rows too, and may look their choices up.
            rollout.obs[0, ~stepper.valid, : layout.agent_id.start] = 0
        if self._policy.network.previous_reward:
            if reward is not None:
                rollout.reward[0, :size, slot] = for_each_row("reward", reward, size, "biuf")
            elif (stepper.valid & ~stepper.start).any():
                raise ConfigError(NO_REWARD.format("act_batch"))

    def _advise_wrappers(self, error: EnvError) -> None:
        if self._policy.inputs.layout.images or self.preparation.wrappers:
            error.add_note("For an env that is prepared and wrapped as in training, use agent.make_env(env).")

    def _recall(self, reward: Any, seats: Mapping[Any, int]) -> None:
        rollout = self._single.rollout
        for agent, slot in seats.items():
            if not rollout.start[0, 0, slot]:
                own = reward.get(agent) if isinstance(reward, Mapping) else reward
                if own is None:
                    raise ConfigError(NO_REWARD.format("act"))
                rollout.reward[0, 0, slot] = own


def _cannot_act(fault: str) -> EnvError:
    return EnvError(f"{fault}, so the agent cannot act. Check how the env computes its observation.")
