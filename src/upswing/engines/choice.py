"""Which engine runs a policy, and why."""

import itertools

import torch

from upswing.base.errors import ConfigError
from upswing.config.network import EngineName, Network
from upswing.engines.interface import Engine
from upswing.engines.native.engine import NativeEngine
from upswing.engines.torch.engine import TorchEngine
from upswing.nn.policy import Policy

WIDE_LAYER = 2**21  # Past this many weights in a layer, the packed products of BLAS win.


def make_engine(
    policy: Policy,
    name: EngineName = "auto",
    max_grad_norm: float | None = None,
    threads: int = 1,
    *,
    bf16: bool = False,
) -> tuple[Engine, str]:
    """The engine, and the reason for it in a few words."""
    if bf16:
        if name == "native":
            raise ConfigError("The native engine works in float32. For precision='bf16', use engine='auto' or 'torch'.")
        return TorchEngine(policy, max_grad_norm, bf16=True), "for bf16"
    obstacle = _obstacle(policy)
    if name == "native" and obstacle:
        raise ConfigError(f"The native engine cannot run {obstacle}. Use engine='auto' or 'torch'.")
    if name == "torch":
        return TorchEngine(policy, max_grad_norm), "as asked"
    if obstacle:
        return TorchEngine(policy, max_grad_norm), f"native cannot run {obstacle}"
    if name == "auto" and _is_wide(policy.network):
        return TorchEngine(policy, max_grad_norm), "quicker on layers this wide"
    return NativeEngine(policy, max_grad_norm, threads), "as asked" if name == "native" else "stock layers on a CPU"


def engine_like(engine: Engine, policy: Policy) -> Engine:
    """An engine of the same kind for a frozen copy of its policy."""
    return make_engine(policy, "torch" if engine.name == "torch" else "auto")[0]


def usable_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]:.200} Try 'cpu'.") from None
    return device


def _is_wide(network: Network) -> bool:
    """With memory, torch's loop over time costs more than its products save."""
    return not network.memory and any(a * b > WIDE_LAYER for a, b in itertools.pairwise(network.hidden))


def _obstacle(policy: Policy) -> str | None:
    network, comm = policy.network, policy.network.comm
    obstacles = {
        f"on the device {policy.return_scale.device}": not policy.return_scale.is_cpu,
        "your own encoder": network.encoder,
        "your own memory": callable(network.memory),
        "GTrXL": network.gtrxl,
        "a central critic": network.central_critic,
        "a CNN": policy.inputs.layout.images,
        "CommNet with weights per agent": comm and (comm.fully_connected or not comm.share_agents),
        "CommNet with encoded messages": comm and (comm.symbols or {comm.encoder, comm.decoder} != {"identity"}),
        "CommNet with a range or neighbours": comm and (comm.neighbours or comm.range is not None),
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)
