"""An agent by itself as a run folder: a config and one checkpoint, with nothing to resume."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from upswing.agents.recipe import KIND, Recipe
from upswing.base.errors import ConfigError
from upswing.envs.preparation import Preparation
from upswing.nn.communication import Communication
from upswing.nn.policy import Policy
from upswing.nn.spaces.interface import Interface
from upswing.objectives import PPO
from upswing.runs.folder import RunFolder

ADVICE = "Change weights in place, as load_state_dict does by default, or give Network your own modules."


def save_policies(
    folder: str | PathLike[str],
    interface: Interface,
    sides: Mapping[str, tuple[Policy, bool]],
    preparation: Preparation,
    made_in: Mapping[str, Any],
    **flags: bool,
) -> Path:
    """`sides` has each policy by its name, and whether it takes masks. `made_in` is the env's part of the config."""
    policies, parts = [policy for policy, _ in sides.values()], {}
    for name, (policy, masked) in sides.items():
        with torch.random.fork_rng(devices=[]):
            require_same_layers(policy, layers_of(Policy(policy.interface, policy.network)))
        muted = any(isinstance(each, Communication) and each.muted for each in policy.modules())
        parts[name] = {"policy": policy.state_dict(), "masked": masked, "muted": muted}
    kept: dict[str, Any] = dict(vars(preparation))
    kept["prepare"], kept["preparation_version"] = kept.pop("usual"), kept.pop("version")
    if len(sides) > 1:
        kept["policies"] = {name: list(each.interface.agents or ()) for name, each in zip(sides, policies, strict=True)}
    sizes: dict[str, Any] = {"env_kwargs": {}, "num_envs": 1, "rollout_steps": 1, "seed": 0}
    recipe = Recipe(env=None, interface=interface, objective=PPO(), network=policies[0].network, **kept, **sizes)
    state = {"policies": parts} if len(parts) > 1 else next(iter(parts.values()))
    config = recipe.to_json() | dict(made_in) | {"is_agent_alone": True}
    with RunFolder.create(folder, KIND, config, {"last": state | flags}) as run:
        return run.path


def layers_of(policy: nn.Module) -> dict[str, str]:
    return {name: type(module).__name__ for name, module in policy.named_modules(remove_duplicate=False)}


def require_same_layers(policy: nn.Module, built: Mapping[str, str]) -> None:
    """A saved run's layers come from its settings, which have `built` these."""
    now = layers_of(policy)
    for name in {**built, **now}:
        if (was := built.get(name, "nothing")) != (found := now.get(name, "nothing")):
            raise ConfigError(
                f"The policy has {found} at {name}, where its settings build {was}, so a saved run would load as "
                f"another network. Put it back to save. {ADVICE}"
            )
