"""From a run folder to an agent."""

import dataclasses
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import torch

from upswing.agents.agent import Agent
from upswing.agents.recipe import Recipe
from upswing.agents.sides import MultiPolicyAgent
from upswing.base.errors import ConfigError, RunError
from upswing.envs.preparation import Wrapper
from upswing.nn.communication import mute
from upswing.nn.network import Network
from upswing.nn.policy import Policy
from upswing.nn.spaces.interface import sides_of
from upswing.runs.folder import RunFolder
from upswing.runs.json_values import encode


def load(
    run_dir: str | PathLike[str],
    *,
    network: Network | None = None,
    checkpoint: str = "last",
    policy: str | None = None,
    wrappers: Sequence[Wrapper] | None = None,
) -> Agent:
    """The agent saved in a run folder, on the CPU.

    `network` is needed only if it held your own modules, and `wrappers` only to make envs that had your own.
    Where the run has several policies, the agent has them all, or only the one named by `policy`.
    """
    run = RunFolder.open(run_dir, "agent")
    recipe, saved, sides = Recipe.of(run, network), run.load(checkpoint), {}
    recipe = recipe if wrappers is None else dataclasses.replace(recipe, wrappers=wrappers)  # type: ignore[arg-type]
    returned = saved | saved.get("returned", {})
    how = {name: returned.get(name, False) for name in ("contested", "randomized")}
    for name, interface in sides_of(recipe.interface, recipe.policies).items():
        with torch.random.fork_rng(devices=[]):
            module = Policy(interface, recipe.network)
        own = part_of(returned, name)
        load_weights(module, own["policy"])
        if own.get("muted"):
            mute(module)
        sides[name] = Agent(module, masked=own["masked"], preparation=recipe.preparation, owns_policy=True, **how)
    agent = as_one(recipe, sides)
    return agent if policy is None else one_side(agent, policy)


def as_one(recipe: Recipe, sides: Mapping[str, Agent]) -> Agent:
    agent = MultiPolicyAgent(recipe.interface, sides) if len(sides) > 1 else next(iter(sides.values()))
    agent._made_in = {"env": recipe.env, "env_kwargs": encode(dict(recipe.env_kwargs))}
    return agent


def one_side(agent: Agent, name: str | None) -> Agent:
    """The policy of that name. Only an agent with a single policy needs none."""
    if not isinstance(agent, MultiPolicyAgent):
        if name is not None:
            raise ConfigError(f"This agent has one policy for all, and none named {name!r}. Leave policy out.")
        return agent
    if name not in agent.sides:
        raise ConfigError(f"Name one of this agent's policies, {list(agent.sides)}, with policy= or --policy.")
    return agent.sides[name]


def part_of(checkpoint: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """One policy's part. Several stand under `policies`, and a single one at the top."""
    if "policies" not in checkpoint:
        return checkpoint
    if name not in checkpoint["policies"]:
        raise RunError(f"The run has the policies {list(checkpoint['policies'])}, and none named {name!r}.")
    return dict(checkpoint["policies"][name])


def load_weights(policy: Policy, saved: Mapping[str, torch.Tensor]) -> None:
    ours, theirs = ({name: list(part.shape) for name, part in each.items()} for each in (policy.state_dict(), saved))
    for name in [*ours, *theirs]:
        if ours.get(name) != theirs.get(name):
            raise RunError(
                f"The network does not fit the weights that were saved: {name} is {theirs.get(name, 'absent')} there "
                f"and {ours.get(name, 'absent')} here. Use the network that the run was trained with."
            )
    policy.load_state_dict(saved)
