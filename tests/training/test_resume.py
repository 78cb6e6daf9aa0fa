import json
import shutil
import sys
import warnings

import gymnasium
import pytest
import torch

import upswing as up
from tests import toys
from upswing.base.errors import ConfigError, EnvError, RunError
from upswing.runs.folder import RunFolder

POLE = "upswing/StatelessCartPole-v0"
OBJECTIVES = [
    up.PPO(epochs=2, minibatches=2),
    up.IMPALA(upgo_weight=0.5),
    up.AWR(batches=2, replay_steps=50),
    up.Reinforce(),
]
SMALL = {"hidden": (8,), "memory_size": 8}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """Each takes longer than the training here."""
    monkeypatch.setattr("upswing.runs.loop.draw_run", lambda run: None)


def logged(run):
    lines = RunFolder.open(run).metrics()
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


def assert_resumes_exactly(tmp_path, env, objective, network, **options):
    """Six updates, against a copy of the folder taken as a kill would leave it: one update past its checkpoint."""
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    trainer = toys.trainer(env, objective, network, num_envs=3, rollout_steps=7, run_dir=whole, **options)

    def interfere(metrics):
        if metrics["updates"] == 2:
            trainer.save()
        if metrics["updates"] == 3:
            shutil.copytree(whole, cut)

    trainer.train(6 * 21, callback=interfere)
    with (cut / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 8')
    resumed = up.Trainer.resume(cut, progress=False)
    assert (resumed.steps, resumed.engine_name) == (42, trainer.engine_name)
    resumed.train()
    torch.testing.assert_close(resumed.policy.state_dict(), trainer.policy.state_dict(), rtol=0, atol=0)
    assert logged(cut) == logged(whole) and len(logged(cut)) == 6


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda objective: type(objective).__name__)
def test_every_objective_with_memory(objective, engine, tmp_path, capsys):
    assert_resumes_exactly(tmp_path, POLE, objective, up.Network(memory="lstm", **SMALL), engine=engine)
    assert "reset" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "network"),
    [
        ("upswing/Pendulum-v1", up.Network(previous_action=True, previous_reward=True, **SMALL)),
        ("upswing/RepeatAfterMe-v0", up.Network(memory=up.GTrXL(window=5), **SMALL)),
        ("upswing/TrafficJunctionEasy-v0", up.Network(memory="gru", comm=up.CommNet(symbols=3), **SMALL)),
    ],
    ids=["looking-back", "gtrxl", "team"],
)
def test_other_networks(env, network, tmp_path):
    assert_resumes_exactly(tmp_path, env, OBJECTIVES[0], network)


def test_saving_and_evaluating_change_nothing(tmp_path):
    plain, busy = toys.trainer(POLE), toys.trainer(POLE, run_dir=tmp_path, save_every=0, eval_every=30)
    plain.train(64), busy.train(64)
    assert torch.equal(toys.weights(plain.policy), toys.weights(busy.policy))


def test_a_run_with_no_checkpoint_starts_again(tmp_path):
    first = toys.trainer(POLE, seed=None, run_dir=tmp_path)
    first.train(32)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(RunError, match="checkpoints are gone"):
        up.Trainer.resume(tmp_path)
    assert len(logged(tmp_path)) == 2
    (tmp_path / "metrics.jsonl").unlink()
    again = up.Trainer.resume(tmp_path, progress=False)
    again.train()
    assert torch.equal(toys.weights(first.policy), toys.weights(again.policy)) and len(logged(tmp_path)) == 2


def test_a_users_env_is_given_again_and_reset_with_a_notice(tmp_path, capsys):
    toys.trainer(toys.Counter, env_kwargs={"length": 5}, run_dir=tmp_path).train(16)
    with pytest.raises(RunError, match="given as code"):
        up.Trainer.resume(tmp_path)
    with pytest.raises(EnvError, match="was trained on"):
        up.Trainer.resume(tmp_path, "CartPole-v1")
    resumed = up.Trainer.resume(tmp_path, toys.Counter, progress=False)
    assert "was reset" in capsys.readouterr().err
    assert resumed.train(32)["episode_length"] == 5


def test_no_module_is_imported_on_a_runs_word(tmp_path, monkeypatch):
    (tmp_path / "named_by_a_run.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
    monkeypatch.syspath_prepend(tmp_path)
    toys.trainer("named_by_a_run:make", run_dir=tmp_path / "run").train(16)
    del sys.modules["named_by_a_run"]
    up.load(tmp_path / "run")
    with pytest.raises(RunError, match="--env named_by_a_run:make"):
        up.Trainer.resume(tmp_path / "run")
    assert "named_by_a_run" not in sys.modules
    assert up.Trainer.resume(tmp_path / "run", "named_by_a_run:make").steps == 16


def test_the_guards_remember(tmp_path):
    with pytest.warns(up.UpswingWarning, match="runaway-kl"):
        first = toys.trainer("upswing/Pendulum-v1", up.PPO(lr=0.5, epochs=2), run_dir=tmp_path)
        first.train(16)
    with warnings.catch_warnings(action="error"):
        resumed = up.Trainer.resume(tmp_path, progress=False)
        resumed.step()
    assert resumed.findings == first.findings


def test_the_target(tmp_path):
    trainer = toys.trainer(POLE, run_dir=tmp_path)
    with pytest.raises(ConfigError, match="no budget"):
        trainer.train()
    trainer.train(64, callback=lambda metrics: metrics["updates"] == 2)
    assert trainer.steps == 32
    assert up.Trainer.resume(tmp_path, progress=False).train()["steps"] == 64


def test_an_edited_config_is_named(tmp_path):
    toys.trainer(POLE, run_dir=tmp_path).train(16)
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in (({"num_envs": 5}, "does not fit the run's checkpoints"), ({"seed": "x"}, "seed must")):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(up.UpswingError, match=message):
            up.Trainer.resume(tmp_path)


@pytest.mark.slow
def test_init_from_takes_the_policy_its_network_and_its_statistics(tmp_path):
    first = toys.trainer("CartPole-v1", None, up.Network(memory="gru", **SMALL), run_dir=tmp_path)
    first.train(160)
    second = toys.trainer(lambda: gymnasium.make("CartPole-v1"), up.IMPALA(), init_from=tmp_path, num_envs=3, seed=1)
    assert second.steps == 0
    torch.testing.assert_close(second.policy.state_dict(), first.policy.state_dict(), rtol=0, atol=0)
    second.step()
    assert second._state.learner.normalisers.state()["observations"] == 160 + 24
    with pytest.raises(RunError, match="does not fit the weights"):
        toys.trainer("CartPole-v1", None, up.Network(memory=None), init_from=tmp_path)
    with pytest.raises(EnvError, match="was trained on"):
        toys.trainer("Pendulum-v1", init_from=tmp_path)
