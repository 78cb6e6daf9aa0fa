"""Other people's envs compile as they are published, and play the same episodes as in Python."""

import importlib

import gymnasium
import pytest

import upswing as up
from tests.compiler.env_frontend.twins import agree


@pytest.mark.parametrize(
    "name",
    [
        *("Autoencode", "Battleship", "Concentration", "CountRecall", "HigherLower", "MineSweeper"),
        *("MultiarmedBandit", "NoisyPositionOnlyCartPole", "NoisyPositionOnlyPendulum", "RepeatFirst"),
        *("RepeatPrevious", "VelocityOnlyCartPole"),
    ],
)
def test_popgym(name):
    agree(getattr(pytest.importorskip("popgym.envs"), f"{name}Easy"), steps=60)


def test_popgyms_wrappers():
    envs, wrappers = (pytest.importorskip(f"popgym.{name}") for name in ("envs", "wrappers"))

    def make():
        env = wrappers.Antialias(wrappers.PreviousAction(envs.BattleshipEasy()))
        return wrappers.DiscreteAction(wrappers.Flatten(env))

    agree(make, steps=40)
    agree(lambda: wrappers.Markovian(envs.RepeatFirstEasy(), wrappers.markovian.Observability.FULL), steps=40)


@pytest.mark.parametrize("name", ["Empty-Random-5x5", "DoorKey-5x5"])
def test_minigrid(name):
    pytest.importorskip("minigrid")
    images = importlib.import_module("minigrid.wrappers").ImgObsWrapper
    agree(lambda: images(gymnasium.make(f"MiniGrid-{name}-v0", max_steps=20)), steps=30)


def test_particles():
    """Training has Python play the first rollout's steps again, and gives the compiled code up if any differs."""
    trainer = up.Trainer(pytest.importorskip("mpe2.simple.simple").parallel_env, seed=0, progress=False)
    assert trainer.step()["python_steps"] == 0
    assert trainer.env_engine == "compiled"
