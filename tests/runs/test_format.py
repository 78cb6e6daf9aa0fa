"""`format-1` was saved by the first release. Every later one must open it, so never write it again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import upswing as up

FIXTURE = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("checkpoint", ["last", "best"])
def test_its_agent_acts_as_it_did(checkpoint):
    agent, obs = up.load(FIXTURE, checkpoint=checkpoint), np.array([0.6, 0.8, -1.0], np.float32)
    assert [agent.act(obs).item() for _ in range(2)] == pytest.approx([-0.055492, -0.068562], abs=1e-5)


@pytest.mark.slow
def test_it_resumes_where_it_stopped(tmp_path, capsys):
    trainer = up.Trainer.resume(shutil.copytree(FIXTURE, tmp_path / "run"), progress=False)
    assert (trainer.steps, trainer.recipe.target_steps, trainer.recipe.objective.beta) == (8, 16, 0.5)
    assert trainer.train()["value_loss"] == pytest.approx(0.18503, rel=1e-3)
    assert trainer.steps == 16 and "reset" not in capsys.readouterr().err
