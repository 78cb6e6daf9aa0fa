"""Why a policy's output is not finite. This runs only once a guard has found that it is not."""

import math

import torch
from torch import Tensor, nn

from upswing.base.guards import first_non_finite
from upswing.engines.torch.steps import as_steps, shown_names
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy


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
