"""`format-1` is a whole saved run. It must open in every release, so never write it anew."""

import json
import shutil
from pathlib import Path

import pytest

from tests.prompts.toys import TEST, Counted, encoder, mean_reward, next_kind
from upswing.base.errors import RunError, UpswingWarning
from upswing.prompts import load, resume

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
