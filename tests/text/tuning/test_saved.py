"""`format-1` is a run of LoRA on a tiny GPT-2. Every later release must open it: never write it again."""

import shutil
from pathlib import Path

import pytest
import torch

from upswing import text
from upswing.runs.folder import RunFolder

FIRST = Path(__file__).with_name("format-1")


def after_a_c(tuned):
    return tuned.model(torch.tensor([[1, 3]])).logits[0, -1].softmax(0).tolist()


def test_the_first_format_opens():
    assert after_a_c(text.load(FIRST)) == pytest.approx([0.1274, 0.0732, 0.0480, 0.7513], abs=2e-4)


def test_the_first_format_resumes_with_its_prompts_and_options(tmp_path):
    run, seen = shutil.copytree(FIRST, tmp_path / "run"), set()

    def count(prompt, completion, word):
        seen.add((prompt, word))
        return completion.split().count(word)

    assert after_a_c(text.resume(run, reward=count, steps=3, progress=False)) != after_a_c(text.load(FIRST))
    assert seen == {("a", "b"), ("c a", "b")}
    assert [(line["updates"], line["lr"]) for line in RunFolder.open(run).metrics()] == [(1, 0.1), (2, 0.1), (3, 0.1)]
