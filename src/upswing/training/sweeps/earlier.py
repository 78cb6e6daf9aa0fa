"""A sweep keeps only the settings that it was given. One from before the recipe goes on with the rest as they were."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from upswing.envs.families.catalog import BOX2D, MUJOCO, POPGYM, Family, family_of, is_id
from upswing.nn.network import UNRECORDED, UNRECORDED_COMM, CommNet, Network
from upswing.objectives import PPO
from upswing.runs.json_values import decode
from upswing.training.presets import DEFAULT_TASK, PRESETS, SMALL_LSTM, Preset, preset_for, preset_for_data
from upswing.training.settings import CommandSettings, flat_settings, objective_class

EASY = replace(PRESETS["upswing/TrafficJunctionEasy-v0"], comm=CommNet(nonlinearity="relu"))
WIDER = replace(EASY, objective=EASY.objective.with_settings(minibatches=8), num_envs=128)
REPEATING = Preset(PPO(lr=2e-3, gamma=0.5, epochs=4), SMALL_LSTM, 32, 64)
FORMER_PRESETS: dict[Family | str, Preset] = {
    MUJOCO: Preset(
        PPO(lr=5e-4, minibatches=4, anneal_to=0, horizon_growth=4, target_kl=0.05),
        Network((128, 128), initial_std=0.5),
        rollout_steps=64,
    ),
    BOX2D: Preset(PPO(lr=5e-4, gamma=0.995, anneal_to=0), Network((128, 128), "relu", initial_std=0.5)),
    DEFAULT_TASK: Preset(PPO(lr=2e-3, gamma=0.995, epochs=6, anneal_to=0), SMALL_LSTM, 32, 64),
    POPGYM: Preset(
        PPO(lr=2e-3, lam=0.5, epochs=2, entropy_weight=0.02, anneal_to=0), Network((), memory="gtrxl"), 32, 64
    ),
    "upswing/RepeatAfterMe-v0": REPEATING,
    "upswing/RepeatInitialObs-v0": replace(REPEATING, rollout_steps=100),
    "upswing/TrafficJunctionEasy-v0": EASY,
    "upswing/TrafficJunctionMedium-v0": WIDER,
    "upswing/TrafficJunctionHard-v0": WIDER,
}


def starting_settings(config: Mapping[str, Any], *, talks: bool = False) -> dict[str, Any]:
    """One that lacks `inherits_preset` took a preset only for an id or a game, and only for the preset's objective.

    `talks` is for a trial that turns messages on itself.
    """
    start = dict(decode(config["settings"]))
    if config.get("inherits_preset"):
        return start
    preset, kind = _former_preset(start), objective_class(start["algo"])
    is_its_own = kind is type(preset.objective)
    fields, kept = flat_settings(start["algo"], CommandSettings, preset).fields, dict[str, Any]()
    for name, field in fields.items():
        if field.kind and field.owner is kind:
            kept[name] = getattr(preset.objective, name) if is_its_own else field.default
        elif field.kind and (field.owner is Network or name == "memory") and not start.get("init_from"):
            kept[name] = UNRECORDED[name] if name == "world_gain" else field.default
        elif field.kind and field.owner is CommNet and (talks or start.get("comm")) and not start.get("init_from"):
            kept[name] = UNRECORDED_COMM.get(field.field.name, field.default)
    if start.get("init_from") and kind is PPO:
        del kept["max_kl"]
    if not start.get("data"):
        kept["rollout_steps"] = (is_its_own and preset.rollout_steps) or kind.default_rollout_steps
        kept["num_envs"] = preset.num_envs
    return kept | start


def _former_preset(start: Mapping[str, Any]) -> Preset:
    from upswing.envs.making import make_and_identify  # It loads torch.

    if is_id(env := start["env"]):
        preset = FORMER_PRESETS.get(family_of(env) or env.removeprefix("upswing:")) or preset_for(env)
    else:
        preset = preset_for(None, make_and_identify(env, start.get("env_kwargs")).takes_turns)
    return replace(preset, objective=preset_for_data(None).objective) if start.get("data") else preset
