"""The recipe: PPO's settings for one policy with no preset, from its spaces, the budget and the first rollout.

Each stage gives what it would choose, and none changes a setting that the user named.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from upswing.agents.recipe import Recipe
from upswing.base.overrides import named, overlay
from upswing.envs.rollout import Rollout
from upswing.nn.network import Network
from upswing.nn.spaces.actions import ActionLayout
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.leaves import leaves_of
from upswing.nn.spaces.observations import without_mask
from upswing.objectives import PPO, Objective

FOR_BUDGET = "rollout_steps", "epochs", "minibatches", "lr", "entropy_weight", "min_std", "sparse_bonus"
FOR_ROLLOUT = "gamma", "horizon_growth", "lam", "noise_correlation"

USUAL_STEPS = 1_000_000  # What is planned for where there is no budget.
BATCHES = 256, 32_768  # The fewest and the most samples of an update.
ROLLOUT_BYTES = 2**26
EPOCHS, FEW_EPOCHS = (2, 5), 3
FEWEST_UPDATES = 50  # For which rollouts of whole episodes are worth their length.
SHORTEST_ROLLOUT, MINIBATCHES, SMALL_MINIBATCH = 16, (4, 8), 256
LRS, DISTANCE = (3e-4, 3e-3), 0.11
BANDIT_PACE, BANDIT_LR, BANDIT_ENTROPY = 4, 6e-3, 0.2
WIDE, SEVERAL_ACTIONS, FEW_INPUTS = (128, 128), 3, 64
MEMORY_SIZE = 128
RULE_NOISE = 0.35  # The share of the usual noise with which a rule is improved on.
USUAL_PERSISTENCE = 0.6  # Where no real numbers are observed.
FLOPS = {"native": 1.2e11, "torch": 1e10}  # Roughly. Only the batch's shape follows from them, as their square root.
COMPILED_STEP_SECONDS = 3e-7
FLOPS_PER_WEIGHT, FLOPS_PER_PIXEL = 6, 3000


def with_memory(network: Network, *, is_bandit: bool, is_online: bool) -> Network:
    """What `memory="auto"` stands for.

    In a bandit, earlier actions are noise and the critic has little to learn. A dense layer before the memory would
    only entangle what is to be kept with what is being asked.
    """
    if network.memory != "auto":
        return network
    if is_bandit:
        chosen = Network((), shared=True, memory_size=MEMORY_SIZE)
    else:
        looks_back = is_online and not (network.entities and network.entities.pointer)
        chosen = Network((64,), "relu", memory_size=MEMORY_SIZE, previous_action=looks_back)
    return overlay(network, chosen).with_settings(memory="lru")


def can_be_bandit(objective: Objective, network: Network) -> bool:
    """Whether it is worth finding out. A memory is what suffers most from the noise of later rewards.

    A policy that sees its rewards learns from them within an episode, so its actions always leave a trace.
    """
    is_open = _learns_from_env_alone(objective) and "gamma" not in named(objective, beyond=PPO)
    return bool(network.memory) and not network.previous_reward and is_open


def for_bandit(objective: Objective) -> Objective:
    return overlay(objective, PPO(gamma=0.0, optimizer="adam", noise_correlation=0.0, sparse_bonus=0.0))


def discounting_again(recipe: Recipe) -> Recipe:
    """For an env that has been changed, and so may no longer be the bandit that it was found to be."""
    if recipe.objective.gamma or "gamma" not in recipe.chosen:
        return recipe
    objective = recipe.objective.with_settings(gamma=PPO.gamma, episodes_in_view=_episodes_in_view(recipe.network))
    return dataclasses.replace(recipe, objective=objective)


def whole_episodes(lengths: Collection[int], usual: int) -> int:
    """A rollout's length. Where episodes are all alike it holds whole ones, so that gradients span them."""
    length, *others = set(lengths)
    return usual if others else length * max(1, round(usual / length))


def _learns_from_env_alone(objective: Objective) -> bool:
    return type(objective).targets is PPO.targets and not (objective.first_visit_bonus or objective.reward_transforms)


def applied(
    objective: Objective,
    network: Network,
    interface: Interface,
    *,
    keeps_network: bool,
    keeps_length: bool,
    imitates: bool,
    has_limits: bool,
) -> tuple[Objective, Network, tuple[str, ...]]:
    """With all that the spaces decide, and the settings that are left for the budget and the first rollout."""
    actions, ours = ActionLayout(interface.action_spaces), named(objective, beyond=PPO)
    if not keeps_network:
        network = overlay(network, Network(**_network(network, actions, interface, RULE_NOISE if imitates else 1.0)))
    if imitates:  # The critic is fitted already, and the gains to be had are small beside an episode's noise.
        objective = overlay(objective, PPO(lam=0.75))
        ours |= {"noise_correlation", "sparse_bonus", "lam"}
    objective = overlay(objective, PPO(**_objective(network, actions, ours)))
    if "gamma" in ours:
        ours.add("horizon_growth")
    if keeps_length:
        ours.add("rollout_steps")
    if network.initial_std is None:  # It goes on with another run's noise, which may be small for good reason.
        ours |= {"entropy_weight", "min_std", "noise_correlation", "sparse_bonus"}
    if has_limits:  # Noise may break a limit by itself, and then no multiplier is high enough.
        ours.add("min_std")
    if not _learns_from_env_alone(objective):
        ours.add("sparse_bonus")
    return objective, network, tuple(name for name in (*FOR_BUDGET, *FOR_ROLLOUT) if name not in ours)


def _network(given: Network, actions: ActionLayout, interface: Interface, noise: float) -> dict[str, Any]:
    """The noise of all real actions together is about the same, however many there are.

    Several of them need a wider actor. With many inputs, a wide one fits their noise.
    """
    chosen: dict[str, Any] = {"soft_clip": True}
    if real := actions.real_count:
        chosen["initial_std"] = round(noise * min(1.0, 1.3 / math.sqrt(real)), 2)
    if not (given.memory or given.shared or given.encoder or {"hidden", "activation"} & named(given)):
        chosen |= {"critic_hidden": WIDE, "critic_activation": "relu"}
        inputs = sum(leaf.size for leaf in leaves_of(without_mask(interface.observation_spaces[0]), "obs"))
        if real >= SEVERAL_ACTIONS and inputs <= FEW_INPUTS:
            chosen["hidden"] = WIDE
    return chosen


def _objective(network: Network, actions: ActionLayout, held: Collection[str]) -> dict[str, Any]:
    """A setting that is `held` also keeps away those that would change it as training goes on."""
    chosen: dict[str, Any] = {"anneal_to": 0.0, "center_values": True}
    if not network.memory:
        chosen["critic_lr_factor"] = 3.0
    # Whoever names the passes has said what learning may cost. But under Adam, messages are slow to find a meaning.
    if network.memory in (None, "lru") and ("epochs" not in held or network.comm):
        chosen["optimizer"] = "soap"
    if "lam" not in held:
        chosen["critic_lam"] = 0.95
    if "gamma" not in held:
        chosen["episodes_in_view"] = _episodes_in_view(network)
    if "entropy_weight" not in held:
        chosen["entropy_schedule"] = "linear"
    if actions.bounded:
        chosen["bounds_weight"] = 0.1
    return chosen


def _episodes_in_view(network: Network) -> float:
    """An LRU counts an episode's age without bound, so its value past a time limit is a guess that is never tested.

    Only the discount keeps that from growing until the policy stalls for it.
    """
    return 1.5 if network.memory == "lru" else 8.0


def shape_for(steps: int, epochs: int, like: Rollout, length: int | None) -> dict[str, float]:
    """Batches grow as the root of the budget. With few epochs, they are split into fewer parts."""
    width, parts = like.envs, MINIBATCHES[epochs > FEW_EPOCHS]
    most = ROLLOUT_BYTES / (2 * (like.obs[0].nbytes + like.pixels[0].nbytes))
    if length is None and like.state:  # It has whole episodes, and keeps them if it can afford to.
        can_afford = like.steps <= min(most, steps / (FEWEST_UPDATES * width))
        length = like.steps if can_afford else min(like.steps, PPO.default_rollout_steps)
    elif length is None:
        batch = min(max(2 * math.sqrt(steps), BATCHES[0]), BATCHES[1])
        length = 2 ** round(math.log2(max(SHORTEST_ROLLOUT, min(batch / width, most))))
    parts = min(parts, max(MINIBATCHES[0], length * width // SMALL_MINIBATCH))
    return {"rollout_steps": length, "epochs": epochs, "minibatches": parts}


def epochs_for(steps: int) -> int:
    """The scarcer they are, the more often each is used."""
    return min(EPOCHS[1], max(EPOCHS[0], round(EPOCHS[1] * (USUAL_STEPS / steps) ** 0.35)))


def is_brisk(recipe: Recipe) -> bool:
    """With no discount, an LRU does best with few long steps. They would wreck a transformer."""
    return recipe.objective.gamma == 0 and recipe.network.memory == "lru"


def lr_for(steps: int, recipe: Recipe) -> float:
    """Noisy steps carry the weights as far as the root of their number, so a run with few of them takes long ones."""
    count = steps / (recipe.num_envs * recipe.rollout_steps) * recipe.objective.epochs * recipe.objective.minibatches
    lr = min(max(DISTANCE / math.sqrt(count), LRS[0]), LRS[1])
    if is_brisk(recipe):
        lr = min(BANDIT_PACE * lr, BANDIT_LR)
    return float(f"{lr:.2g}")


def exploration_for(recipe: Recipe, actions: ActionLayout) -> dict[str, float]:
    """It wanes over the budget, so without a budget there is none."""
    chosen, network = {"sparse_bonus": 0.3}, recipe.network
    if actions.logit_count:
        is_bandit = network.memory and not recipe.objective.gamma
        chosen["entropy_weight"] = 0.01 if actions.real_count else BANDIT_ENTROPY if is_bandit else 0.03
    if actions.real_count and network.initial_std:
        chosen["min_std"] = round(0.45 * network.initial_std, 3)
    return chosen


def horizons_for(rollout: Rollout, *, explores: bool) -> dict[str, float]:
    """Where observations change slowly, an action shows its worth late, and noise that changes quickly is lost.

    But where a new policy's episodes terminate, as by a fall, a long horizon teaches it only to keep still, and noise
    that lasts only knocks it over.
    """
    change = 1 - max(0.0, persistence(rollout))
    if rollout.terminated.any():
        return {"gamma": 0.99, "horizon_growth": 4.0, "lam": round(1 - min(max(change / 3, 0.1), 0.25), 2)}
    chosen = {"gamma": round(1 - max(change, 0.15) / 100, 4), "horizon_growth": 8.0}
    chosen["lam"] = round(1 - max(change**2 / 4, 0.05), 2)
    if explores and rollout.actions.real_count:
        chosen["noise_correlation"] = round(min(max(3 * (0.6 - change), 0.0), 0.9), 2)
    return chosen


def persistence(rollout: Rollout) -> float:
    """The correlation of each real number that is observed with its value a step later, on average."""
    rows = rollout.obs[: rollout.steps + 1, ..., rollout.observations.discrete.stop :].astype(np.float64)
    valid = rollout.valid[: rollout.steps + 1]
    goes_on = valid[:-1] & valid[1:] & ~rollout.start[1 : rollout.steps + 1]
    if not goes_on.any():
        return USUAL_PERSISTENCE
    variance = rows[valid].var(0)
    if not (varies := variance > 0).any():
        return USUAL_PERSISTENCE
    moves = np.square((rows[1:] - rows[:-1])[goes_on]).mean(0)
    return float(1 - np.mean(moves[varies] / variance[varies]) / 2)


def within(seconds: float, step_seconds: float, weights: int, like: Rollout, engine: str) -> tuple[int, int]:
    """About how many steps fit where the env takes `step_seconds` for each, and the epochs that they are worth."""
    flops = like.agents * (FLOPS_PER_WEIGHT * weights + FLOPS_PER_PIXEL * like.pixels.shape[-1])
    epoch_seconds = flops / FLOPS[engine]
    epochs = min(EPOCHS[1], max(EPOCHS[0], round(step_seconds / epoch_seconds)))
    steps = max(1, int(seconds / (step_seconds + (epochs + 0.5) * epoch_seconds)))
    return steps, min(epochs, epochs_for(steps))


def describe(recipe: Recipe) -> str:
    """Its main settings, in one line."""
    objective: Any = recipe.objective
    parts = [
        f"{recipe.num_envs} envs x {recipe.rollout_steps} steps",
        f"{objective.epochs} epochs x {objective.minibatches} minibatches",
        f"{objective.optimizer} with lr {objective.lr:g}",
        f"gamma {objective.gamma:g}" + " or less at first" * bool(objective.episodes_in_view),
    ]
    extras = "lam", "entropy_weight", "min_std", "noise_correlation"
    return ", ".join(parts + [f"{name} {value:g}" for name in extras if (value := getattr(objective, name))])
