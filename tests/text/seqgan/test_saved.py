"""`format-1` and `format-2` are runs as releases saved them. Later ones must open them: never write them again."""

import shutil
from pathlib import Path

import pytest

from upswing import text
from upswing.runs.folder import RunFolder

FIRST, SECOND = Path(__file__).with_name("format-1"), Path(__file__).with_name("format-2")


def test_the_first_format_opens():
    generator = text.load(FIRST)
    assert generator.vocabulary == ["a", "b", "é"]
    assert generator.nll(["a b é"]) == pytest.approx(1.4015, abs=1e-4)
    assert generator.pretrained.nll(["a b é"]) == pytest.approx(1.3728, abs=1e-4)
    assert generator.copied(["a b", "b é a", "é", "a a b"]) == 3 / 4


def test_the_first_format_resumes(tmp_path):
    run = shutil.copytree(FIRST, tmp_path / "run")
    assert text.resume(run, rounds=3, progress=False).nll(["a b é"]) != text.load(FIRST).nll(["a b é"])
    assert [line["step"] for line in RunFolder.open(run).metrics()] == [1, 2, 3, 1, 1, 2, 3]


def test_a_steered_run_of_two_layers_opens_and_resumes(tmp_path):
    run = shutil.copytree(SECOND, tmp_path / "run")
    before = text.load(run)
    assert (before.nll(["a b é"]), before.pretrained.nll(["a b é"])) == pytest.approx((1.3155, 1.3700), abs=1e-4)
    assert text.resume(run, reward=len, rounds=3, progress=False).nll(["a b é"]) != before.nll(["a b é"])


def test_an_earlier_checkpoint_opens_by_its_full_name(tmp_path):
    run = shutil.copytree(FIRST, tmp_path / "run")
    text.resume(run, rounds=3, progress=False)
    before, earlier = text.load(FIRST), text.load(run, checkpoint="last-000004")
    assert earlier.nll(["a b é"]) == before.nll(["a b é"]) != text.load(run).nll(["a b é"])
