"""Runs saved by release 0.1.0. Every later release must open them, so never write them again.

`resumed.json` has what that release itself logged two updates after resuming each.
"""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch

import upswing as up
from tests.agents.recorded.episodes import cues
from tests.cli.test_train_and_eval import run
from tests.released import own_code
from upswing.runs.folder import RunFolder

SAVED = Path(__file__).parent / "0.1.0"
RESUMED = json.loads((SAVED / "resumed.json").read_text())
GIVEN_AGAIN = {
    "own-code": {"network": up.Network((4,), encoder=own_code.encoder, initial_std=0.5), "objective": own_code.CalmPPO},
    "recorded": {"data": cues(20, 3)},
}
# These draw cards or cars from one generator for all envs, from which each env now gets its own.
BY_CHANCE, OF_THE_DRAWS = ("league", "policies", "team"), ("policy_loss", "value_loss", "grad_norm")


@pytest.mark.parametrize("name", RESUMED)
def test_an_agent_opens_with_its_weights(name):
    agent, saved = up.load(SAVED / name, network=GIVEN_AGAIN.get(name, {}).get("network")), RunFolder.open(SAVED / name)
    for side, part in saved.load().get("policies", {None: saved.load()}).items():
        policy = agent.sides[side].policy if side else agent.policy
        torch.testing.assert_close(policy.state_dict(), part["policy"], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMED)
def test_an_agent_resumes_as_it_would_have(name, tmp_path):
    folder = shutil.copytree(SAVED / name, tmp_path / "run")
    trainer = up.Trainer.resume(folder, progress=False, **GIVEN_AGAIN.get(name, {}))
    metrics = trainer.train(callback=lambda metrics: metrics["updates"] == 4)
    expected = {key: value for key, value in RESUMED[name].items() if not (name in BY_CHANCE and key in OF_THE_DRAWS)}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=2e-6)


@pytest.mark.parametrize("name", BY_CHANCE)
def test_its_episodes_go_on_from_where_they_were(name, tmp_path):
    folder = shutil.copytree(SAVED / name, tmp_path / "run")
    (saved,) = [
        part["env"] for part in RunFolder.open(folder).load().values() if isinstance(part, dict) and "env" in part
    ]
    with up.Trainer.resume(folder, progress=False)._batch.objects() as envs:
        assert [env.state.tolist() for env in envs] == saved["states"].tolist()
        assert [env.age for env in envs] == saved["ages"].tolist()


@pytest.mark.slow
def test_a_sweep_goes_on_with_its_trials_and_settings(tmp_path, capsys):
    folder = shutil.copytree(SAVED / "sweep", tmp_path / "sweep")
    code, out, _ = run(capsys, "resume", folder)
    assert (code, out[:9]) == (0, "2 trials:")
    best, before = (tomllib.loads((each / "best.toml").read_text()) for each in (folder, SAVED / "sweep"))
    assert best.items() >= before.items()


@pytest.mark.slow
def test_a_tuned_model_opens_and_resumes_without_the_chat_template_that_it_never_used(tmp_path):
    chances = up.text.load(SAVED / "tuned").model(torch.tensor([[1, 3]])).logits[0, -1].softmax(0)
    assert chances.tolist() == pytest.approx([0.1771, 0.0759, 0.0783, 0.3183, 0.0240, 0.1560, 0.1703], abs=2e-4)

    folder = shutil.copytree(SAVED / "tuned", tmp_path / "run")
    up.text.resume(folder, reward=[own_code.count_b, own_code.length], steps=3, progress=False)
    last, expected = RunFolder.open(folder).metrics()[-1], {"reward": 1 / 12, "kl": 0.30154, "grad_norm": 1.11526}
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=1e-3)
