"""Agents, teams, games and estimators on a GPU, against the CPU. Without one they are skipped."""

import pytest
import torch
from gymnasium.spaces import Box

import upswing as up
from examples.auxiliary_loss import CalmPPO
from examples.dispatch import Dispatch, earliest_finish
from tests import toys

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error::UserWarning")]
N = up.Network
CASES = {
    "ppo": ("upswing/CartPole-v1", up.PPO(epochs=2, target_kl=9, value_clip=0.2), N()),
    "impala with an lstm": ("upswing/RepeatAfterMe-v0", up.IMPALA(upgo_weight=1), N(memory="lstm")),
    "awr with gtrxl": ("upswing/Pendulum-v1", up.AWR(batches=2, replay_steps=32), N(memory=up.GTrXL(window=3))),
    "an own loss on images": (lambda: toys.Random(Box(0, 255, (2, 36, 36), "uint8")), CalmPPO(epochs=1), N()),
    "a team": (toys.Shifts, up.Reinforce(), N(memory="gru", comm=up.CommNet(symbols=3), central_critic=True)),
    "attention and an lru": (toys.Shifts, up.PPO(epochs=1), N(memory="lru", comm=up.CommNet(), central_critic=True)),
    "a pointer": (Dispatch, up.PPO(epochs=1), N(memory="gru", entities=up.Entities("machines", pointer=True))),
    "a game": ("upswing/LeducPoker-v0", up.PPO(epochs=1, magnet_weight=0.1), N(memory="gru")),
}


@pytest.mark.parametrize("case", CASES)
def test_an_update_is_the_cpus(case, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    env, *settings = CASES[case]
    on_cpu = toys.trainer(env, *settings, engine="torch").train(16)
    on_gpu = toys.trainer(env, *settings, device="cuda", run_dir=tmp_path).train(16)
    for name in ("value_loss", "entropy", "grad_norm"):
        assert on_gpu[name] == pytest.approx(on_cpu[name], rel=0.01)
    resumed = up.Trainer.resume(tmp_path, env, objective=settings[0], progress=False)
    assert resumed.step()["steps"] > 16 and resumed.policy.return_scale.is_cuda
    assert up.load(tmp_path).policy.return_scale.is_cpu


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_it_learns(precision):
    trainer = up.Trainer("upswing/CartPole-v1", seed=0, device="cuda", precision=precision, progress=False)
    assert trainer.train(30_000)["return"] > 100


def test_a_rule_is_imitated_and_a_limit_kept(tmp_path):
    options = {"init_from": earliest_finish, "limits": {"energy": 300}, "device": "cuda", "run_dir": tmp_path}
    trainer = up.Trainer(Dispatch, None, N(entities=up.Entities("machines", True)), seed=0, progress=False, **options)
    assert trainer.train(4096)["eval_return"] > -125
    agents = trainer.agent(), up.load(tmp_path), up.load(trainer.agent().save(tmp_path / "kept"))
    assert min(up.evaluate(agent, lambda: Dispatch(20, 24), episodes=16).mean for agent in agents) > -110


def test_a_league_plays():
    assert toys.trainer("upswing/LeducPoker-v0", league=up.League(every=1), device="cuda").train(64)["league_size"] == 4


def test_the_estimators_agree():
    generator = torch.Generator().manual_seed(0)
    steps = [*torch.randn(3, 9, 4, generator=generator), *(torch.rand(2, 9, 4, generator=generator) < 0.2)]
    for estimate in (lambda *s: up.returns.gae(*s, gamma=0.9, lam=0.8), up.returns.upgo):
        torch.testing.assert_close(estimate(*(part.cuda() for part in steps)).cpu(), estimate(*steps))
