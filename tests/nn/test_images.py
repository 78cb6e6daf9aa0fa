"""`strided-images` was saved by the first release. Every later one must open it, so never write it again."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import upswing as up
from tests import toys

FIXTURE = Path(__file__).parent / "strided-images"
NETWORK = up.Network(hidden=(), shared=True)


class Codes(gymnasium.Env):
    """Its pixels reach `most`, whatever its bounds."""

    action_space = Discrete(2)

    def __init__(self, space, most):
        self.observation_space, self.most = space, most

    def reset(self, *, seed=None, options=None):
        space = self.observation_space
        return (np.arange(np.prod(space.shape)) % 11 * self.most / 10).reshape(space.shape).astype(space.dtype), {}

    def step(self, action):
        return self.reset()[0], float(action), False, False, {}


@pytest.mark.parametrize("network", [None, NETWORK])
def test_a_released_run_reads_images_as_it_did(network):
    agent = up.load(FIXTURE, checkpoint="best", network=network)
    obs = {key: Codes(space, 10).reset()[0] for key, space in agent.policy.interface.observation_spaces[0].items()}
    assert agent.value(obs) == pytest.approx(-0.44822, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "most", "span"),
    [
        (Box(0, 255, (7, 6, 3), np.uint8), 10, 10),
        (Box(0, 255, (7, 6, 3), np.uint8), 200, 255),
        (Box(0, 255, (7, 6, 3)), 1, 1),
        (Box(-1e6, 1e6, (7, 6, 3)), 5, 5),
        (Box(-np.inf, np.inf, (7, 6, 3)), 4000, 4000),
    ],
)
def test_loose_bounds_give_way_to_the_pixels_and_a_run_keeps_the_scale(space, most, span, tmp_path):
    env = Codes(space, most)
    trainer = toys.trainer(env, None, NETWORK, num_envs=1, run_dir=tmp_path / "run", engine="torch")
    trainer.step()
    (encoder,) = up.load(trainer.save()).policy.actor.encoder.images
    assert (encoder.low, encoder.span) == (0, span)


@pytest.mark.slow
def test_the_scale_stays_put_until_the_pixels_outgrow_it():
    env = Codes(Box(0, 255, (7, 6, 3), np.uint8), 0)
    trainer, spans = toys.trainer(env, None, NETWORK, num_envs=1, engine="torch"), []
    for env.most in (0, 10, 20, 250, 10):
        trainer.step()
        spans.append(trainer.policy.actor.encoder.images[0].span.item())
    assert spans == [255, 10, 10, 255, 255]


@pytest.mark.parametrize("shape", [(4, 84, 84, 3), (4, 3, 84, 84), (84, 84), (10, 10, 4)])
def test_frames_get_a_small_cnn(shape):
    policy = toys.policy(NETWORK, Box(0, 255, shape))
    assert len(policy.actor.encoder.images) == 1 and policy.size < 300_000


def test_each_frame_of_a_stack_gives_its_colours_as_channels():
    (encoder,) = toys.policy(NETWORK, Box(0, 1, (2, 7, 6, 3))).actor.encoder.images
    frames = torch.rand(5, 2, 7, 6, 3)
    expected = torch.stack([frames[:, frame, :, :, colour] for frame in range(2) for colour in range(3)], 1)
    assert torch.equal(encoder._pixels(frames.flatten(1)), expected)


@pytest.mark.parametrize(("side", "share", "low"), [(40, 0.8, 87), (40, 0.3, 0), (10, 0.8, 0)])
def test_a_pictures_background_becomes_zero_and_stays_so(side, share, low):
    (encoder,) = toys.policy(NETWORK, Box(0, 255, (side, side, 3), np.uint8)).actor.encoder.images
    rng, counted = np.random.default_rng(0), np.ones((5, 2, 1), bool)
    for background in (87, 30):
        pixels = rng.integers(256, size=(*counted.shape, side * side * 3), dtype=np.uint8)
        pixels[rng.random(pixels.shape) < share] = background
        encoder.see(pixels, counted)
        assert (encoder.low, encoder.span) == (low, 255)
