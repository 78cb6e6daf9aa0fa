"""`format-1` is a run as the first release saved it. Every later one must open it: never write it again."""

import shutil
from pathlib import Path

import pytest

from upswing import text
from upswing.runs.folder import RunFolder

FIRST = Path(__file__).with_name("format-1")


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
