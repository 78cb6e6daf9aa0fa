"""Finds the first bad number in a rollout, before anything learns from it, and its cause."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.base.guards import first_non_finite
from upswing.compiler.kernels.samples import are_bounded
from upswing.engines.torch.transfers import as_steps, shown_names
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy

LARGEST = 1e30  # Of a reward. Past it, sums of rewards overflow float32.


def check_rollout(rollout: Rollout, policy: Policy, steps: int | None = None) -> None:
    """Stop at the earliest bad observation, policy output or reward in the first `steps` steps, or in all.

    The earliest is the cause: a NaN action makes NaN observations, and the other way round.
    """
    if _is_sound(rollout):
        return
    steps = rollout.steps if steps is None else steps
    truncated, counted = rollout.truncated[:steps], rollout.counted[:steps]
    spliced = truncated & (rollout.start[1 : steps + 1] | rollout.interface.takes_turns)
    used = rollout.valid[: steps + 1].copy()
    used[1:] |= truncated & ~spliced

    def faults(rows: slice) -> np.ndarray:
        return rollout.observations.faults(rollout.obs[rows], rollout.pixels[rows])

    found: list[tuple[int, int, Finding]] = []  # When, in which order within that step, and what.
    if at := _first(faults(slice(steps + 1)), used):
        where = rollout.at_row(*at) if rollout.valid[at] else rollout.at_step(at[0] - 1, *at[1:])
        found.append((at[0], 0, _bad_observation(rollout, at, where)))
    if spliced.any() and (at := _first(faults(slice(rollout.final(0), rollout.final(steps))), spliced)):
        found.append((at[0], 3, _bad_observation(rollout, (rollout.final(at[0]), *at[1:]), rollout.at_step(*at))))
    if at := _first(~np.isfinite(rollout.log_prob[:steps]), counted):
        message = (
            f"The policy's output is not finite {rollout.at_step(*at)}. {explain_divergence(policy, rollout, at[1])}"
        )
        found.append((at[0], 1, Finding("non-finite", message)))
    if at := _first(~(np.abs(rollout.reward[:steps]) <= LARGEST), counted | rollout.interface.takes_turns):
        found.append((at[0], 2, _bad_reward(rollout, at)))
    if found:
        raise GuardError(min(found, key=lambda fault: fault[:2])[2])


def _is_sound(rollout: Rollout) -> bool:
    """Whether no slot has a bad number, be it in use or not. That is much quicker to tell, and as a rule true."""
    layout = rollout.observations
    if rollout.pixels.size and rollout.pixels.dtype.kind == "f":
        return False  # They are too many to go over those of unused rows too.
    if not are_bounded(rollout.obs.ravel(), rollout.log_prob.ravel(), rollout.reward.ravel(), LARGEST):
        return False
    return not (layout.agent_id.start and layout.faults(rollout.obs, rollout.pixels).any())


def _bad_reward(rollout: Rollout, at: tuple[int, ...]) -> Finding:
    advice = "Check the env's reward for a division by zero or an overflow."
    return Finding("non-finite", f"reward is {rollout.reward[at]:g} {rollout.at_step(*at)}. {advice}")


def _first(bad: np.ndarray, used: np.ndarray) -> Any:
    """The index of the first entry that is both, or None."""
    if not (bad.any() and (bad & used).any()):
        return None
    return tuple(np.argwhere(bad & used)[0].tolist())


def _bad_observation(rollout: Rollout, at: tuple[int, ...], where: str) -> Finding:
    what, is_outside = rollout.observations.describe(rollout.obs[at], rollout.pixels[at])
    message = f"{what} {where}. Check how the env computes its observation."
    return Finding("outside-space" if is_outside else "non-finite", message)


def explain_divergence(policy: Policy, rollout: Rollout, env: int) -> str:
    """Replay one env a step at a time, and name the weight or the layer in which the numbers first break."""
    for name, weight in policy.named_parameters():
        if (index := first_non_finite(weight.detach().cpu())) is not None:
            return f"The weight {name}{list(index)} is {weight[index].item()}. Lower the learning rate."

    sizes: dict[str, list[float]] = {}
    broken: list[str] = []

    def watch(name: str, output: object) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        if not broken and isinstance(tensor, Tensor) and tensor.numel():
            size = float(tensor.abs().max())
            if math.isfinite(size):
                sizes.setdefault(name, []).append(size)
            else:
                broken.append(name)

    modules: dict[nn.Module, str] = {module: name for name, module in policy.named_modules() if name}
    hooks = [module.register_forward_hook(lambda module, _, y: watch(modules[module], y)) for module in modules]
    device, rows = policy.return_scale.device, rollout.slots[0, env]
    state = tuple(rollout.tensor(part, device)[rows] for part in rollout.state)
    shown = {name: rollout.tensor(getattr(rollout, name), device) for name in shown_names(rollout)}
    try:
        with torch.no_grad():
            for t in range(rollout.steps):
                step = {name: tensor[t : t + 1, env : env + 1] for name, tensor in shown.items()}
                state = policy(as_steps(rollout, step), state).state
                if broken:
                    break
    finally:
        for hook in hooks:
            hook.remove()

    name, largest = max(
        ((name, weight.abs().max().item()) for name, weight in policy.named_parameters()),
        key=lambda pair: pair[1],
    )
    weights = f"Every weight is finite; the largest, {largest:.3g}, is in {name}."
    if not broken:
        return f"{weights} Lower the learning rate."
    history = sizes.get(broken[0], [])
    if len(history) < 2 or history[-1] < 10 * history[0]:
        return f"It first breaks in the layer {broken[0]}. {weights} Lower the learning rate, or check that layer."
    rate = (history[-1] / max(history[0], 1e-30)) ** (1 / (len(history) - 1))
    return (
        f"It first overflows in the layer {broken[0]}, whose output grew from {history[0]:.3g} to {history[-1]:.3g} "
        f"over {len(history)} calls, about {rate:.3g} times a call. {weights} "
        "Whatever is fed back needs a bound, such as tanh."
    )
