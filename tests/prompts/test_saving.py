"""`format-1` and `format-2` are whole saved runs. They must open in every release, so never write them anew.

The second has fields, chat turns, prices, phrases, a predictor and an edited pool.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.prompts.toys import TEST, Counted, copying_chat, encoder, mean_reward, next_kind
from upswing.base.errors import RunError, UpswingWarning
from upswing.prompts import ModelReward, load, resume
from upswing.prompts.saving import settings_of
from upswing.runs.folder import RunFolder

SAVED = Path(__file__).with_name("format-1")


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "run")


def test_a_run_of_format_1_opens():
    selector = load(SAVED, encoder=encoder)
    assert mean_reward(selector, next_kind, TEST) == 1
    assert (selector.method, selector.report.scores["dev"]["nearest"].difference) == ("learnt", -1)


def test_an_unfinished_run_of_format_1_opens_and_resumes_with_no_call(saved):
    shutil.rmtree(saved / "checkpoints" / "selector-000001")
    with pytest.warns(UpswingWarning, match="stopped early"):
        assert load(saved, encoder=encoder).report is None
    selector = resume(saved, Counted(next_kind, 0), encoder=encoder, progress=False)
    assert selector.report.scores["dev"]["learnt"].mean == 1


@pytest.mark.parametrize("change", [{"shots": 2}, {"learning": None}])
def test_an_edited_config_is_named(saved, change):
    config = json.loads((saved / "config.json").read_text())
    config["settings"] |= change
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(RunError, match=r"config\.json is damaged"):
        load(saved, encoder=encoder)


def test_a_run_of_format_1_keeps_its_way_of_learning_and_pooling():
    settings = settings_of(RunFolder.open(SAVED))
    assert (settings.learning.imagined, settings.learning.phrases, settings.own_pooling) == (0, 0, False)


def test_a_run_of_format_2_opens_and_learns_on(tmp_path):
    path = shutil.copytree(SAVED.with_name("format-2"), tmp_path / "run")
    selector = load(path, encoder=encoder)
    assert (list(selector.pool), selector.usage.requests) == ([0, 1, 3, 4, 6], 41)
    assert [message["content"] for message in selector.messages({"input": "cat one", "place": "home"})] == [
        "Name it.",
        "cat new, at home",
        "cat",
        "cat one, at home",
    ]
    reward = ModelReward(copying_chat, template=selector.template)
    longer = resume(path, reward, encoder=encoder, progress=False, train_calls=40)
    assert (longer.report.train_calls["learnt"], longer.usage.requests) == (40, 41 + reward.calls)
    assert longer.pool == selector.pool


def test_a_checkpoint_opens_by_its_full_name():
    assert load(SAVED, encoder=encoder, checkpoint="selector-000001").report.chosen == "learnt"
    assert load(SAVED, encoder=encoder, checkpoint="last-000004").report is None
    with pytest.raises(RunError, match="Choose from: selector-000001, last-000004"):
        load(SAVED, encoder=encoder, checkpoint="pool-000001")
