"""`format-1` is a run of LoRA on a tiny GPT-2. Every later release must open it: never write it again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.lm import tiny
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


@pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
def test_a_run_of_the_first_conventions_keeps_its_tokens_and_texts(tmp_path):
    tokenizer, seen = tiny.pieces("<s> $A </s>", ["<answer>"], chat_template="{{ messages[0].content }}:"), []
    model = tiny.parrot(tokenizer, ["x", "</s>", "<answer>", "7", "<pad>"])

    def watch(prompt, completion):
        seen.append(completion)
        return 0

    options = {"steps": 1, "batch_size": 1, "max_new_tokens": 2, "chat": False, "progress": False}
    text.tune(model, ["a"], watch, tokenizer=tokenizer, run_dir=tmp_path, **options)
    assert seen[-1] == "x"
    config = json.loads((tmp_path / "config.json").read_text())
    del config["conventions"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    # The model goes on from the end token that then closed a prompt, and its tag is dropped.
    assert text.resume(tmp_path, reward=watch, steps=2, progress=False).sample("a") == seen[-1:] == ["7"]
