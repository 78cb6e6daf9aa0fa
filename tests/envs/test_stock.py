"""By default a pool is taken only where it pays and cannot change the result."""

import multiprocessing
from contextlib import closing

import gymnasium
import pytest
import torch

from tests import toys
from upswing.base import cores
from upswing.base.errors import ConfigError
from upswing.doctor.tracing.env_calls import listening_to_envs
from upswing.envs import making
from upswing.envs.pool.batch import StockPoolEnvs, can_fork
from upswing.envs.preparation import Preparation

mujoco = pytest.importorskip("mujoco")
lunar_lander = pytest.importorskip("gymnasium.envs.box2d.lunar_lander", exc_type=Exception)
pytestmark = pytest.mark.skipif(not can_fork(), reason="needs fork")


@pytest.fixture(autouse=True)
def three_idle_cores(monkeypatch):
    monkeypatch.setattr(making, "idle_cores", lambda: 3)


def processes(source, arguments=None, wrappers=(), size=6):
    preparation = Preparation(wrappers=wrappers)
    with closing(making.make_envs(source, arguments, size, vector="auto", preparation=preparation)) as batch:
        return getattr(batch, "processes", 1)


@pytest.mark.parametrize("id", ["Hopper-v5", "Reacher-v5", "LunarLander-v3", "BipedalWalker-v3", "CarRacing-v3"])
def test_stock_envs_are_pooled(id):
    assert processes(id, {"max_episode_steps": 9}, ("TimeAwareObservation",) * (id != "CarRacing-v3")) == 3


def test_a_process_has_at_least_two_envs():
    assert [processes("LunarLander-v3", size=size) for size in (1, 2, 4, 7)] == [1, 1, 2, 3]


@pytest.mark.parametrize(
    "given",
    [
        ("CartPole-v1",),
        (lambda: gymnasium.make("Hopper-v5"),),
        ("Hopper-v5", {"healthy_z_range": [0.7, 2.0]}),
        ("LunarLander-v3", {"render_mode": "rgb_array"}),
        ("Hopper-v5", None, (lambda env: env,)),
        ("Hopper-v5", None, ("StickyAction(0.1)",)),
    ],
)
def test_other_envs_stay_here(given):
    assert processes(*given) == 1


def test_an_env_with_the_users_code_in_it_stays_here(monkeypatch):
    step = lunar_lander.LunarLander.step
    for holder, name in (
        (lunar_lander.LunarLander, "step"),
        (gymnasium.Wrapper, "reset"),
        (lunar_lander, "polygonShape"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(holder, name, lambda *given: step(*given))
            assert processes("LunarLander-v3") == 1
    mujoco.set_mjcb_control(lambda model, data: None)
    try:
        assert not making.is_stock(HOPPER)
    finally:
        mujoco.set_mjcb_control(None)
    assert making.is_stock(HOPPER)


HOPPER = gymnasium.make("Hopper-v5", disable_env_checker=True)


@pytest.mark.parametrize(
    ("running", "share", "is_child", "idle"),
    [(1, "", 0, 4), (6, "", 0, 3), (20, "", 0, 1), (1, "2", 0, 2), (1, "", 1, 1)],
)
def test_cores_that_are_busy_or_shared_out_are_not_idle(running, share, is_child, idle, monkeypatch, tmp_path):
    (tmp_path / "load").write_text(f"9.00 9.00 9.00 {running}/300 4242\n")
    monkeypatch.setattr(cores, "LOAD", tmp_path / "load")
    monkeypatch.setattr(cores, "usable_cores", lambda: 4)
    monkeypatch.setattr(cores.os, "cpu_count", lambda: 8)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: is_child)
    monkeypatch.setenv("OMP_NUM_THREADS", share)
    assert cores.idle_cores() == idle


@pytest.mark.slow
@pytest.mark.parametrize("id", ["Hopper-v5", "LunarLander-v3"])
def test_the_pool_reaches_the_same_weights_under_a_curriculum_and_ends_with_the_trainer(id, monkeypatch, capsys):
    def train(**options):
        with (
            monkeypatch.context() as patch,
            closing(toys.trainer(id, num_envs=7, rollout_steps=40, **options)) as trainer,
        ):
            trainer.step()
            patch.setattr(lunar_lander, "MAIN_ENGINE_POWER", 20.0)
            metrics = trainer.train(1000)
        return trainer, {key: value for key, value in metrics.items() if "second" not in key}

    before = set(multiprocessing.active_children())
    (pooled, metrics), (alone, expected) = train(progress=True), train(vector="sync")
    assert "Env: python, in 3 processes." in capsys.readouterr().err and not isinstance(alone._batch, StockPoolEnvs)
    assert metrics == expected and all(map(torch.equal, pooled.policy.parameters(), alone.policy.parameters()))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.slow
def test_code_that_is_patched_in_later_is_not_passed_over(monkeypatch):
    with closing(toys.trainer("LunarLander-v3", num_envs=4)) as trainer:
        with listening_to_envs(lambda call: None):
            trainer.step()
        monkeypatch.setattr(lunar_lander.LunarLander, "step", lambda self, action: None)
        with pytest.raises(ConfigError, match=r"`LunarLander\.step` has changed.*vector='sync'"):
            trainer.step()
