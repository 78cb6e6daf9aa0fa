"""A user's encoder sees raw observations, and its layers get them normalised where they are badly scaled."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation
from torch import nn

import upswing as up
from tests import toys
from upswing.nn.first_layers import Rescaling

FAR = Box(np.float32([900, -1e-4, 0, -1]), np.float32([1100, 1e-4, 1, 1]))


def mlp(space):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh())


class Mixed(nn.Module):
    """It bins one number, and passes all to a layer beside the bin's embedding."""

    def __init__(self, space):
        super().__init__()
        self.bins, self.layer = nn.Embedding(2, 3), nn.Linear(7, 5)

    def forward(self, obs):
        is_high = obs[:, 0] > 1000
        return torch.cat([self.layer(torch.cat([self.bins(is_high.long()), obs], 1)), is_high[:, None].float()], 1)


class ByHand(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 5) / 2)

    def forward(self, obs):
        return obs @ self.weight


class Sequence(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.norm, self.gru = nn.BatchNorm1d(4), nn.GRU(4, 3)

    def forward(self, obs):
        return torch.cat([self.gru(obs[None])[0][0], self.norm(obs)], 1)


ENCODERS = {
    "linear": lambda space: nn.Linear(4, 5),
    "no weights": lambda space: nn.Flatten(),
    "convolution": lambda space: nn.Sequential(nn.Unflatten(1, (4, 1)), nn.Conv1d(4, 5, 1), nn.Flatten()),
    "mixed": Mixed,
    "by hand": ByHand,
    "batch norm and a GRU": Sequence,
}


def trained(encoder, space=FAR, engine="torch", **options):
    network = up.Network((4,), encoder=encoder, shared=True)
    trainer = toys.trainer(
        lambda: toys.Random(space), up.PPO(epochs=1), network, engine=engine, rollout_steps=32, **options
    )
    trainer.train(192)
    return trainer


def features(trainer):
    rows = trainer.rollout.observation.flatten(0, 2)
    return rows, trainer.policy.actor.encoder(rows, None, rows)


@pytest.mark.parametrize("name", ENCODERS)
def test_badly_scaled_numbers_come_out_well_scaled(name):
    _, found = features(trained(ENCODERS[name]))
    assert found.abs().max() < 10 and found.std(0).min() > 0.05


def test_only_badly_scaled_raw_columns_change_and_the_encoders_own_code_sees_none_of_it():
    trainer = trained(Mixed)
    rows, found = features(trainer)
    assert torch.equal(found[:, -1] > 0.5, rows[:, 0] > 1000) and 0 < found[:, -1].mean() < 1
    scale = trainer.policy.actor.encoder.first_layers.rescalings[0].scale
    assert scale.tolist() == pytest.approx([1, 1, 1, 1 / 57.7, 1 / 5.77e-5, 1, 1], rel=0.2)


@pytest.mark.parametrize(
    ("encoder", "space"), [(mlp, Box(-1, 1, (4,))), (lambda space: mlp(space).requires_grad_(False), FAR)]
)
def test_well_scaled_inputs_and_frozen_layers_are_left_alone(encoder, space):
    trainer = trained(encoder, space)
    rows, found = features(trainer)
    assert torch.equal(found, trainer.policy.actor.encoder.module(rows))


@pytest.mark.slow
def test_the_engines_agree_and_the_statistics_are_saved(tmp_path):
    native, plain = trained(Mixed, engine="native", run_dir=tmp_path), trained(Mixed)
    torch.testing.assert_close(native.policy.state_dict(), plain.policy.state_dict(), atol=1e-3, rtol=1e-3)
    obs = FAR.high
    loaded = up.load(tmp_path, network=up.Network(encoder=Mixed))
    assert loaded.value(obs) == pytest.approx(native.agent().value(obs))


@pytest.mark.slow
@pytest.mark.parametrize(("normalize", "learns"), [(True, True), (False, False)])
@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
def test_an_own_encoder_learns_from_observations_far_from_zero(normalize, learns):
    def env():
        space = Box(-np.inf, np.inf, (4,))
        return TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs * 100 + 1000, space)

    trainer = up.Trainer(env, network=up.Network(encoder=mlp, normalize_encoder=normalize), seed=0, progress=False)
    assert (trainer.train(24_000)["return"] > 100) == learns


def test_rounding_is_not_blown_up_into_a_signal():
    saturated = torch.linspace(8, 30, 100).tanh()[:, None]
    rescaling = Rescaling(torch.tensor([True]))
    rescaling.fit(saturated.mean(0), saturated.std(0), *saturated.aminmax(dim=0))
    assert saturated.std() > 0 and rescaling(saturated, -1).abs().max() < 1e-2
