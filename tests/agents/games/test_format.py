"""`format-1` is a league of two policies, stopped halfway. Every later release must open it: never write it again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import upswing as up
from upswing.runs.folder import RunFolder
from upswing.runs.plots import figure

FIXTURE = Path(__file__).parent / "format-1"
QUEEN = {"observation": np.eye(30, dtype=np.float32)[[0, 4]].sum(0), "action_mask": np.array([0, 1, 1], np.int8)}


@pytest.mark.parametrize(("checkpoint", "calls"), [("last", [0.524428, 0.472792]), ("best", [0.522282, 0.474329])])
def test_each_policy_plays_as_it_did(checkpoint, calls):
    agent = up.load(FIXTURE, checkpoint=checkpoint)
    found = [agent.probabilities(QUEEN, player=player)[1] for player in ("player_0", "player_1")]
    assert found == pytest.approx(calls, abs=1e-5)


def test_its_picture_has_each_policys_return_and_not_its_every_metric():
    titles = [axes.get_title("left") for axes in figure([RunFolder.open(FIXTURE)]).axes]
    assert titles[0] == "rating" and len(titles) <= 12
    assert [title for title in titles if "player 1" in title] == ["player 1/entropy", "player 1/return"]


@pytest.mark.slow
def test_its_league_resumes_where_it_stopped(tmp_path, capsys):
    trainer = up.Trainer.resume(shutil.copytree(FIXTURE, tmp_path / "run"), progress=False)
    ladder = trainer._state.ladder
    assert (trainer.steps, trainer.recipe.league) == (96, up.League(size=2, every=2))
    assert (ladder.rating, len(ladder.members)) == (pytest.approx(0.497372), 2)
    assert trainer.train()["steps"] == 192 and "reset" not in capsys.readouterr().err
