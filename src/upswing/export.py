"""An agent as one ONNX file: raw observations in, the env's own actions out, and memory passed in and out."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from upswing import __version__
from upswing.agents.agent import Agent
from upswing.agents.loading import load, one_side
from upswing.base.errors import ConfigError
from upswing.base.extras import require
from upswing.nn.network import Network
from upswing.nn.standalone import Standalone
from upswing.runs.storage import write_bytes

OPSET = 18


def export_onnx(
    source: Agent | str | PathLike[str],
    path: str | PathLike[str],
    *,
    network: Network | None = None,
    checkpoint: str = "last",
    mask: bool | None = None,
    policy: str | None = None,
    player: Any = None,
    greedy: bool | None = None,
) -> dict[str, dict[str, str]]:
    """Write the policy of an agent or a run, and describe the model's `inputs` and `outputs` by name.

    `mask` says whether the model takes an action mask. By default it does if the env gave any in training.
    `network` and `checkpoint` are as in `load`, and `policy` chooses among several. The model of a turn-based game
    makes one move, of `player` where the policy tells its players apart. As with `act`, the model takes the most likely
    action, or draws one if the policy was trained in a contest, unless `greedy` says otherwise.
    """
    for module in ("onnx", "onnxscript"):
        require(module, extra="onnx", purpose="Exporting")
    if (path := Path(path)).suffix.lower() != ".onnx":
        raise ConfigError(f"Cannot export to {path}: the name must end in .onnx.")
    agent = source if isinstance(source, Agent) else load(source, network=network, checkpoint=checkpoint)
    agent = one_side(agent, policy)
    # Agents with different spaces are masked out of each other's actions, even where all are continuous.
    usual = agent.masked and agent.policy.action_head.layout.logit_count > 0
    mask, greedy = usual if mask is None else mask, not agent.contested if greedy is None else greedy
    model = _convert(Standalone(agent.policy, masked=mask, mover=_mover(agent, player), greedy=greedy))
    model.producer_name, model.producer_version = "upswing", __version__
    write_bytes(path, model.SerializeToString())
    return {"inputs": _describe(model.graph.input), "outputs": _describe(model.graph.output)}


def _mover(agent: Agent, player: Any) -> int | None:
    interface, names = agent.interface, [str(name) for name in agent.interface.agents or ()]
    if not interface.takes_turns:
        if player is not None:
            raise ConfigError("player is for turn-based games, and this agent's env has no turns. Leave it out.")
        return None
    layouts = agent.policy.inputs.layout, agent.policy.action_head.layout
    matters = len(names) > 1 and (agent.policy.network.agent_ids or any(len(each.spaces) > 1 for each in layouts))
    if str(player) not in names and (matters or player is not None):
        raise ConfigError(f"Say whose moves the model is to make, with player= or --player: one of {names}.")
    return 0 if player is None else names.index(str(player))


def _convert(module: Standalone) -> Any:
    inputs = tuple(module.examples.values())
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                module,
                inputs,
                input_names=list(module.examples),
                output_names=module.output_names,
                dynamic_shapes=(tuple({0: "batch"} for _ in inputs),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"ONNX cannot express this policy: {cause:.300} In your own modules, look for a branch on a tensor's "
            "value, or a call into NumPy."
        ) from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own affairs, such as operators of packages that are not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _describe(ports: Any) -> dict[str, str]:
    from onnx.helper import tensor_dtype_to_np_dtype

    described = {}
    for port in ports:
        tensor = port.type.tensor_type
        shape = ", ".join(str(axis.dim_param or axis.dim_value) for axis in tensor.shape.dim)
        described[port.name] = f"{tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]"
    return described
