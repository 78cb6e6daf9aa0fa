"""`agent.act` and `act_batch` against ONNX Runtime on the exported policy, in CPU time on one core.

python benchmarks/acting.py [--only NAME] [--batch 256]
"""

import argparse
import copy
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector.utils import batch_space
from measure import median_seconds, print_head, print_row, use_one_core
from torch import nn

import upswing as up
from upswing.export import export_onnx


class Encoder(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 64)

    def forward(self, obs):
        return super().forward(obs).relu()


FLAT = Box(-1, 1, (8,))
NESTED = Dict(position=Box(-1, 1, (3,)), sensors=Box(-1, 1, (16,)), mode=Discrete(5), stock=MultiDiscrete([4, 4]))
# The observation space, the action space, the network, and whether there are masks.
CASES = {
    "Flat Box": (FLAT, Discrete(4), up.Network((64, 64)), False),
    "Flat Box, real actions": (FLAT, Box(-2, 2, (3,)), up.Network((64, 64)), False),
    "Nested": (NESTED, Discrete(4), up.Network((64, 64)), False),
    "Masks": (FLAT, Discrete(9), up.Network((64, 64)), True),
    "LSTM": (FLAT, Discrete(4), up.Network((64,), memory="lstm", memory_size=64), False),
    "Width 512": (FLAT, Discrete(4), up.Network((512, 512)), False),
    "Width 2,048": (FLAT, Discrete(4), up.Network((2048, 2048)), False),
    "An encoder of the user's": (FLAT, Discrete(4), up.Network((64,), encoder=Encoder), False),
}


class Spaces(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


def onnx_player(session, obs, mask, size):
    """Its inputs are made ready beforehand, so only the session and the memory's return are timed."""
    parts = {f"obs.{key}": part for key, part in obs.items()} if isinstance(obs, dict) else {"obs": obs}
    states = [each for each in session.get_inputs() if each.name.startswith("state_")]
    feed = parts | {each.name: np.zeros((size, *each.shape[1:]), np.float32) for each in states}
    feed |= ({"start": np.zeros(size, np.bool_)} if states else {}) | ({} if mask is None else {"mask": mask})
    names = [each.name for each in states]
    if not names:
        return lambda: session.run(None, feed)
    return lambda: feed.update(zip(names, session.run(None, feed)[1:], strict=True))


def compare(observation_space, action_space, network, masked, size, path):
    """Seconds for one observation (ours, ours with its policy taken, ONNX's), and for a batch (ours, ONNX's)."""
    trainer = up.Trainer(lambda: Spaces(observation_space, action_space), None, network, seed=0, compile_env=False)
    agent, options = trainer.agent(), onnxruntime.SessionOptions()
    export_onnx(agent, path, mask=masked)
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session, watched = onnxruntime.InferenceSession(path, options), copy.deepcopy(agent)
    watched.policy.eval()

    one, many = batch_space(observation_space, 1).sample(), batch_space(observation_space, size).sample()
    obs = {key: part[0] for key, part in one.items()} if isinstance(one, dict) else one[0]
    masks = np.tile(np.arange(action_space.n) % 2 == 0, (size, 1)) if masked else None
    mask = masks[0] if masked else None
    return median_seconds(
        lambda: agent.act(obs, mask=mask),
        lambda: watched.act(obs, mask=mask),
        onnx_player(session, one, masks[:1] if masked else None, 1),
        lambda: agent.act_batch(many, mask=masks),
        onnx_player(session, many, masks, size),
        turns=15,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=CASES)
    parser.add_argument("--batch", type=int, default=256)
    given = parser.parse_args()
    use_one_core()
    batch = f"`act_batch` of {given.batch}, us"
    print_head("Policy", "`act`, us", "ONNX, us", "Ratio", "With `policy` taken, us", batch, "ONNX, us", "Ratio")
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.only:
            seconds = compare(*CASES[name], given.batch, Path(scratch, "policy.onnx"))
            one, watched, peer, many, peer_many = (1e6 * each for each in seconds)
            cells = f"{one:.1f}", f"{peer:.1f}", f"{one / peer:.2f}", f"{watched:.1f}"
            print_row(name, *cells, f"{many:.0f}", f"{peer_many:.0f}", f"{many / peer_many:.2f}")


if __name__ == "__main__":
    main()
