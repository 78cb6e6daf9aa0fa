import itertools
import json
import math
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from upswing import UpswingWarning, cli, text
from upswing.base.errors import ConfigError, DataError, GuardError, RunError
from upswing.runs.folder import RunFolder
from upswing.runs.plots import figure

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")


def count_b(prompt, completion):
    return completion.split().count("b")


def mean_b(tuned):
    return np.mean([count_b("", each) for each in tuned.sample("a", 200, seed=0)])


def same(first, second):
    return all(map(torch.equal, first.model.parameters(), second.model.parameters()))


def logged(path):
    return [line | {"seconds": 0} for line in RunFolder.open(path).metrics()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16"},
        {"lora_rank": 4, "lr": 0.03},
        {"passes": 2, "baseline": "group", "scale_advantages": True, "average": "sequence", "chat": True},
    ],
    ids=["plain", "bf16", "lora", "grpo"],
)
def test_it_learns_and_the_result_opens_in_plain_transformers(tune, tmp_path, options):
    tuned = tune(count_b, steps=15, **options)
    assert mean_b(tuned) > 2
    tuned.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)("a c", return_tensors="pt").input_ids
    torch.testing.assert_close(model(ids).logits, tuned.model(ids).logits)


@pytest.mark.slow
def test_the_opposite_reward_unlearns_and_the_kl_penalty_holds(tune):
    assert mean_b(tune(count_b, steps=15, reward_weights=(-1,))) < 0.3
    loose, tight = (tune(count_b, steps=20, kl_weight=weight).metrics["kl"] for weight in (0.001, 3))
    assert tight < loose / 3


@pytest.mark.slow
def test_a_loaded_model_is_left_alone_and_its_run_needs_no_other_file(tune, make_lm, tokenizer, tmp_path):
    model, state = make_lm("llama"), torch.get_rng_state()
    tuned = tune(count_b, model=model, tokenizer=tokenizer, run_dir=tmp_path)
    assert all(map(torch.equal, model.parameters(), make_lm("llama").parameters()))
    assert torch.equal(torch.get_rng_state(), state)
    assert same(text.load(tmp_path), tuned)
    longer = tune(count_b, model=model, tokenizer=tokenizer, steps=4)
    assert same(text.resume(tmp_path, reward=count_b, steps=4, progress=False), longer)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"passes": 2}, {"precision": "bf16"}, {"lora_rank": 2, "precision": "bf16"}])
def test_a_run_stopped_by_ctrl_c_resumes_bit_for_bit(tune, tmp_path, options):
    def interrupt(metrics):
        if metrics["updates"] == 2:
            signal.raise_signal(signal.SIGINT)

    rewards = [count_b, text.Discriminator(["a b", "c c a"])]
    whole = tune(rewards, steps=4, run_dir=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        tune(rewards, steps=4, run_dir=tmp_path / "cut", callback=interrupt, **options)
    assert text.load(tmp_path / "cut").metrics["updates"] == 2
    assert same(text.resume(tmp_path / "cut", reward=count_b, progress=False), whole)
    assert same(text.load(tmp_path / "cut"), whole)
    assert logged(tmp_path / "cut") == logged(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "error"), [(lambda: math.nan, GuardError), (lambda: 1 / 0, ZeroDivisionError)])
def test_a_faulty_reward_names_its_text_and_loses_nothing(tune, tmp_path, fault, error):
    asked = []

    def reward(prompt, completion):
        asked.append((prompt, completion))
        return fault() if len(asked) == 30 else count_b(prompt, completion)

    with pytest.raises(error) as caught:
        tune(reward, steps=4, run_dir=tmp_path)
    assert caught.match(f"{asked[29][1]!r} after {asked[29][0]!r}")
    assert RunFolder.open(tmp_path).load()["updates"] == 2
    assert same(text.resume(tmp_path, reward=count_b, progress=False), tune(count_b, steps=4))


def test_a_reward_too_large_for_float32_is_named(tune):
    with pytest.raises(GuardError, match=r"The reward is 3e\+38 for '.*' after '.*', too large"):
        tune(lambda prompt, completion: 3e38)


@pytest.mark.slow
def test_a_tuned_model_is_tuned_further_on_rows_in_any_case(tune):
    def column_of_counts(completions, word):
        return torch.tensor([[each.split().count(word[0])] for each in completions])

    first = tune(count_b, steps=2)
    assert mean_b(tune(column_of_counts, [{"Prompt": "a", "Word": "b"}], model=first, steps=10)) > mean_b(first) + 0.5


def test_without_a_folder_the_error_carries_the_model(tune):
    answers = iter([0, 1] * 12)
    with pytest.raises(GuardError, match=r"after step 2 is this exception's \.tuned") as caught:
        tune(lambda prompt, completion: next(answers, math.nan))
    answers = iter([0, 1] * 12)
    assert same(caught.value.tuned, tune(lambda prompt, completion: next(answers), steps=2))


def test_rewards_get_their_columns_and_add_up_by_weight(tune):
    rows, seen = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 5}], []

    def single(prompt, completion, answer, truncated):
        seen.append((prompt, answer, truncated == (len(completion.split()) == 5)))
        return answer

    def batched(completions, answer, **others):
        assert others.keys() >= {"prompts", "truncated", "completion_ids"}
        return [10 * each for each in answer]

    metrics = tune([single, batched], rows, steps=1, batch_size=2, reward_weights=(2, 0.5)).metrics
    assert set(seen) == {("a", 1, True), ("b", 5, True)}
    assert (metrics["reward/single"], metrics["reward/batched"], metrics["reward"]) == (3, 30, 21)


def test_a_classifier_rewards_its_label(tune, tokenizer, tmp_path):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=7, initializer_range=1.0, id2label={0: "BAD", 1: "GOOD"}, **shape)
    judge = transformers.BertForSequenceClassification(config).eval()
    for part in (judge, tokenizer):
        part.save_pretrained(tmp_path)
    expected = []

    def plain(prompt, completion):
        expected.append(judge(**tokenizer(prompt + completion, return_tensors="pt")).logits.softmax(-1)[0, 1].item())
        return 0

    reward = tune([text.Classifier(tmp_path, "good", with_prompt=True), plain], steps=1).metrics["reward"]
    assert reward == pytest.approx(np.mean(expected))
    with pytest.raises(ConfigError, match="It has: BAD, GOOD"):
        tune(text.Classifier(tmp_path, "nice"))


def test_a_classifier_takes_empty_completions(tune, tokenizer, make_lm, tmp_path):
    judge = transformers.GPT2ForSequenceClassification(make_lm().config)
    for part in (judge, tokenizer):
        part.save_pretrained(tmp_path)
    metrics = tune(text.Classifier(tmp_path, "LABEL_1"), steps=1, max_new_tokens=1, group_size=20).metrics
    assert metrics["truncated"] < 1 and 0 < metrics["reward"] < 1


@pytest.mark.slow
def test_a_discriminator_teaches_the_real_texts(tune):
    tuned = tune(text.Discriminator(["b b b b", "b b b", "b b b b b"]), None, steps=20)
    assert mean_b(tuned) > 2


def test_a_constant_reward_is_named_and_costs_no_update(tune, make_lm):
    with pytest.warns(UpswingWarning, match="reward was constant"):
        tuned = tune(lambda prompt, completion: len(prompt), kl_weight=0)
    assert tuned.metrics["learnt_from"] == 0
    assert all(map(torch.equal, tuned.model.parameters(), make_lm().parameters()))


@pytest.mark.parametrize("precision", ["bf16", "float32"])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_equal_rewards_give_no_kl_and_no_step(tune, make_lm, tokenizer, precision, lora_rank):
    model, seen = make_lm().bfloat16().float().train(), []
    options = {"precision": precision, "lora_rank": lora_rank, "callback": seen.append}
    tuned = tune(lambda prompt, completion: 0, model=model, tokenizer=tokenizer, **options)
    assert [(line["kl"], line["learnt_from"]) for line in seen] == [(0, 0)] * 3
    assert all(map(torch.equal, tuned.model.parameters(), model.parameters()))


@pytest.mark.parametrize("precision", ["bf16", "float32"])
def test_rounding_is_not_taken_for_kl_after_a_step(tune, precision):
    seen = []
    tune(count_b, lr=1e-30, precision=precision, callback=seen.append)
    assert seen[0]["grad_norm"] > 0 and [line["kl"] for line in seen] == [0] * 3


def counter(word):
    return lambda prompt, completion: completion.split().count(word)


@pytest.mark.parametrize("rewards", [[count_b, counter("c")], [counter("b"), counter("c")]], ids=["names", "lambdas"])
def test_rewards_keep_their_weights_in_any_order(tune, tmp_path, rewards):
    tune(rewards, steps=1, reward_weights=(1, -2), run_dir=tmp_path)
    with pytest.raises(ConfigError, match="no telling which"):
        text.resume(tmp_path, reward=[counter("d"), counter("a")], steps=2)
    with pytest.raises(ConfigError, match="not trained with this classifier"):
        text.resume(tmp_path, reward=[*rewards, text.Classifier("./judge")], steps=2)
    resumed = text.resume(tmp_path, reward=rewards[::-1], steps=2, progress=False)
    assert same(resumed, tune(rewards, steps=2, reward_weights=(1, -2)))


@pytest.mark.slow
def test_collapse_is_named_only_where_the_task_is_not_learnt(tune):
    def lure(prompt, completion):
        """The best answer is hard to find, and only the first completion is told of it."""
        return 100 if next(calls) == 0 else count_b(prompt, completion)

    calls, options = itertools.count(), {"steps": 30, "lr": 0.03, "kl_weight": 0}
    assert "collapse" in {finding.code for finding in tune(lure, **options).findings}
    learnt = tune(count_b, **options)
    assert learnt.metrics["distinct"] < 0.2 and not learnt.findings


@pytest.mark.parametrize(("everywhere", "share"), [(False, 0), (True, 1)])
def test_the_kl_alone_forces_no_backward_pass(tune, everywhere, share):
    rewards = itertools.chain([0, 1] * 6, itertools.repeat(1))
    metrics = tune(lambda prompt, completion: next(rewards), kl_everywhere=everywhere).metrics
    assert metrics["kl"] != 0 and metrics["learnt_from"] == share


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"prompts": ["a", "b " * 28]}, DataError, "Prompt 2 has 30 tokens, .* context of 32"),
        ({"prompts": []}, DataError, "no prompts"),
        ({"prompts": [3]}, DataError, "Prompt 1 is 3"),
        ({"prompts": [{"q": "a"}]}, DataError, "It has: q"),
        ({"reward": lambda completion_only: 0}, ConfigError, "cannot be called"),
        ({"reward": lambda prompt, completion, answer: 0}, ConfigError, "answer"),
        ({"reward": "sst2"}, ConfigError, "text.Classifier"),
        ({"reward_weights": (1, 2)}, ConfigError, "reward_weights"),
        ({"tokenizer": "./nowhere"}, ConfigError, "no such folder"),
        ({"group_size": 1}, ConfigError, "at least 2"),
        ({"beta": 0.1}, ConfigError, "no option 'beta'"),
    ],
)
def test_bad_input_is_refused_before_the_weights_are_read(tune, folder, tmp_path, options, error, cause):
    model = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(error, match=cause):
        tune(**{"reward": count_b} | options, model=model, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_refuses_another_starting_model(tune, folder, make_lm, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    tune(count_b, model=model, lora_rank=2, run_dir=tmp_path / "run")
    make_lm(seed=1).save_pretrained(model)
    with pytest.raises(RunError, match="no longer holds the weights"):
        text.load(tmp_path / "run")


@pytest.mark.slow
def test_the_command_tunes_resumes_and_samples(folder, tmp_path, monkeypatch, capsys):
    def command(*arguments, code=0):
        assert cli.main(arguments) == code
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "rows.csv").write_text("Question;Answer\na b;c\nd;a\n")
    (tmp_path / "checks.py").write_text("def right(prompt, completion, answer): return answer in completion")
    start = "text", "tune", str(folder), "rows.csv", "--steps", "2", "--max-new-tokens", "4", "--run-dir", "run"
    assert "no column 'gold'" in command(*start, "--output-column=gold", code=2).err
    output = command(*start, "--reward", "checks:right", "--tensorboard", "--json")
    assert json.loads(output.out)["updates"] == 2
    assert all(word in output.err for word in ("reward ", "kl ", "length ", "prompt '"))
    assert {"curves.png", "model", "tensorboard"} <= {path.name for path in (tmp_path / "run").iterdir()}
    assert "--reward MODULE:FUNCTION" in command("resume", "run", code=2).err
    command("resume", "run", "--steps", "3", "--reward", "checks:right")
    assert (
        "On 2 rows, answered greedily: reward "
        in command("text", "eval", "run", "rows.csv", "--reward", "checks:right").out
    )
    samples = json.loads(command("text", "sample", "run", "--prompt", "d", "-n", "3", "--seed", "1", "--json").out)
    assert samples["samples"] == text.load("run").sample("d", 3, seed=1)


@pytest.mark.parametrize(("flags", "chat"), [([], None), (["--chat"], True), (["--no-chat"], False)])
def test_the_chat_flag_takes_no_value(monkeypatch, flags, chat):
    given = []
    monkeypatch.setattr("upswing.cli.text._tune", lambda _, __, config: given.append(config.chat))
    assert cli.main(["text", "tune", "model", *flags, "--steps", "2"]) == 0
    assert given == [chat]


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_model_folder_is_told_from_its_run(tune, tmp_path, lora_rank):
    tune(count_b, steps=1, lora_rank=lora_rank, run_dir=tmp_path)
    with pytest.raises(RunError, match=f"not a run folder.* which is {re.escape(str(tmp_path))}"):
        text.load(tmp_path / "model")


def test_the_picture_has_the_curves_and_the_samples(tune, tmp_path):
    tune(count_b, steps=7, run_dir=tmp_path)
    picture, lines = figure([RunFolder.open(tmp_path)]), logged(tmp_path)
    assert {"reward", "kl", "length"} <= {axes.get_title("left") for axes in picture.axes}
    for quote, line in (picture.texts[0], lines[0]), (picture.texts[-1], lines[-1]):
        assert quote.get_text() == f"{line['updates']}:  {line['prompt']!r} → {line['sample']!r}"


@pytest.mark.slow
def test_the_manuals_code_runs_on_a_tiny_model(folder, tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "tuning.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    code = code.replace("steps=10", "steps=2, max_new_tokens=4")  # Its context is tiny too.
    monkeypatch.chdir(tmp_path)
    exec(re.sub(r'"(distilbert|HuggingFaceTB)/.*?"', lambda _: repr(str(folder)), code), names := {})
    assert {"reward/right", "reward/short"} <= names["tuned"].metrics.keys() and "turns" in names["player"].metrics


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"precision": "auto", "lora_rank": 4, "lr": 0.03}])
def test_it_learns_on_cuda_and_goes_on_with_a_cpu(tune, tmp_path, options):
    tuned = tune(count_b, steps=15, device="cuda", run_dir=tmp_path, **options)
    assert tuned.model.device.type == "cuda" and mean_b(tuned) > 2
    assert mean_b(text.resume(tmp_path, reward=count_b, steps=16, device="cpu", progress=False)) > 2
