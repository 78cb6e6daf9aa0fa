"""Labelled rows, dev rows, and the defaults that follow them."""

import json
import signal

import numpy as np
import pytest
import torch

from tests.lm import tiny
from tests.text.tuning.test_gradient import gradient, plain_log_probs
from tests.text.tuning.test_tuning import count_b, logged, same
from upswing import UpswingWarning, cli, text
from upswing.base.errors import ConfigError, DataError
from upswing.lm.codec import Codec
from upswing.text.tuning.labels import LabelledReplies, score_weights
from upswing.text.tuning.objective import ClippedLoss
from upswing.text.tuning.prompts import PromptEncoder
from upswing.text.tuning.rows import RowReader
from upswing.text.tuning.sampler import Sampler

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
ANSWERS = {"a": "c c", "b": "a", "d": "b c a"}
ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in ANSWERS.items()]
TURNS = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}{% for c in m.tool_calls %}{{ c.name }}()"
TURNS += "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{% endif %}"


def answers(tuned, prompts=ANSWERS):
    return [each.strip() for each in tuned.sample(list(prompts), temperature=0)]


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"chat": False, "precision": "bf16"}, {"lora_rank": 4, "lr": 0.05}])
def test_labels_are_learnt_with_no_reward_and_the_model_stops_after_them(tune, options):
    tuned = tune(None, ROWS, steps=80, **{"lr": 0.03} | options)
    assert answers(tuned) == list(ANSWERS.values())
    assert tuned.evaluate(ROWS) == {"rows": 3, "exact": 1, "nll": pytest.approx(0.3, abs=0.3), "truncated": 0}


def test_the_gradient_is_that_of_the_weighted_likelihood_of_the_replies_alone(make_lm, tokenizer):
    rows = [{**row, "score": score} for row, score in zip(ROWS, (1, 0, 3), strict=True)]
    model, codec = make_lm("llama"), Codec(tokenizer)
    labels = LabelledReplies(RowReader().read(rows), PromptEncoder(codec, model.config, chat=True), 0.5)
    assert [reply[:2] for reply in labels.replies] == [
        ([5, 1, 6], [3, 3, 0]),
        ([5, 2, 6], [1, 0]),
        ([5, 4, 6], [2, 3, 1, 0]),
    ]
    completions, weights = labels.batch([0, 1, 2])
    Sampler(model, codec).backward(completions, weights.any(0), ClippedLoss(weights, 0.2), 1.0, at_once=20)
    found = gradient(model)
    sum(-weight * plain_log_probs(model, *ids).sum() / labels.tokens for *ids, weight in labels.replies).backward()
    torch.testing.assert_close(found, gradient(model), atol=1e-5, rtol=1e-3)


def test_scores_are_judged_within_their_prompt_in_any_unit():
    easy_worse, easy_better, hard_worse, hard_better = weights = score_weights([8, 9, 1, 2], list("aabb"), 0.5)
    assert easy_better > easy_worse and hard_better > hard_worse and sum(weights) == pytest.approx(4)
    assert score_weights([-920, -910, -990, -980], list("aabb"), 0.5) == pytest.approx(weights)
    assert score_weights([3, None, 3], list("abc"), 0.5) == [1, 1, 1]
    assert score_weights([None, 0], list("ab"), 0.5) == score_weights([1, 0], list("ab"), 0.5)
    demonstration, best, worst = score_weights([None, 1, 0], list("abc"), 0.5)
    assert demonstration == best > 10 * worst


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "a", "chosen": "c", "rejected": "b"}],
        [{"chosen": chat("a", "c"), "rejected": chat("a", "b")}],
        [{"prompt": "a", "chosen": chat("a", "c"), "rejected": chat("a", "b")}],
        [{"prompt": "a", "completion": word, "Score": score} for word, score in ("b1", "b2", "b1", "c9")],
        [{"prompt": "a", "completion": word, "label": word == "c"} for word in "bbbc"],
    ],
    ids=["pair", "conversations", "both", "scores", "verdicts"],
)
def test_the_preferred_completion_is_learnt(tune, rows):
    assert [each.strip() for each in tune(None, rows, steps=30, lr=0.03).sample("a", 50, seed=0)].count("c") > 35


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Question": "a", "Answer": 0}, "0"),
        ({"input": "a", "label": False}, "false"),
        ({"instruction": "a", "output": {"é": [1]}}, '{"é": [1]}'),
        ({"messages": chat("a", "b")}, "b"),
        ({"prompt": "a", "completion": np.array(chat("a", "b"))}, "b"),
        ({"prompt": chat("a"), "completion": chat("a", "b")[1:]}, "b"),
    ],
)
def test_without_a_reward_the_usual_columns_are_labels(row, expected):
    (read,) = RowReader(has_reward=False).read([row])
    assert read.labels() == [([{"role": "assistant", "content": expected}], None)]
    assert bool(RowReader().read([row])[0].labels()) == ("completion" in row)


def test_every_turn_of_the_assistants_is_learnt_as_the_template_spells_it():
    tokenizer = tiny.pieces(special=["<|turn|>", "<|end|>"], chat_template=TURNS)
    messages = [*chat("a b"), {"role": "assistant", "tool_calls": [{"name": "f"}]}, {"role": "tool", "content": "c"}]
    messages.append({"role": "assistant", "content": "d e"})
    encoder = PromptEncoder(Codec(tokenizer), tiny.model("llama", max_position_embeddings=200).config, chat=True)
    replies = LabelledReplies(RowReader(has_reward=False).read([messages]), encoder, 0.5).replies
    whole, end = tokenizer.apply_chat_template(messages)["input_ids"], tokenizer.convert_tokens_to_ids("<|end|>")
    assert all(whole[: len(prompt + tokens)] == prompt + tokens and tokens[-1] == end for prompt, tokens, _ in replies)
    assert [tokenizer.decode(tokens[:-1]).strip() for _, tokens, _ in replies] == ["f()", "d e"]
    (reply,) = LabelledReplies(RowReader(has_reward=False).read([chat("a", "b<|end|>c")]), encoder, 0.5).replies
    assert reply.tokens.count(end) == 1


@pytest.mark.parametrize(
    ("rows", "options", "error", "cause"),
    [
        (["a"], {}, ConfigError, "nothing to learn from"),
        ([*ROWS, {"prompt": "a", "completion": " "}], {}, DataError, "Prompt 4 has no completion"),
        ([{"prompt": "a", "completion": "b", "score": "good"}], {}, DataError, "the score 'good'"),
        ([{"prompt": "a", "completion": "b", "label": 0}], {}, DataError, "name the column .score"),
        ([{"prompt": "a", "chosen": "b", "rejected": ""}], {}, DataError, "only one of"),
        ([{"chosen": "a", "rejected": "b"}], {}, DataError, "no 'prompt'"),
        ([{"instruction": "a", "input": "b", "output": "c"}], {}, DataError, "would not see it"),
        ([{"prompt": "a", "completion": "b " * 30}], {}, DataError, "34 tokens with its completion"),
        (ROWS, {"output_column": "gold"}, DataError, "no column 'gold'"),
        (ROWS, {"epochs": 2}, ConfigError, "Give one"),
        (ROWS, {"dev": ["a"]}, DataError, "no reward to score"),
    ],
)
def test_bad_rows_are_named(tune, rows, options, error, cause):
    with pytest.raises(error, match=cause):
        tune(None, rows, **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "precision": "bf16"}])
@pytest.mark.parametrize("stop", [2, 4, 6])
def test_the_reward_goes_on_from_the_labels_and_a_run_resumes_anywhere(tune, tmp_path, options, stop):
    def interrupt(metrics):
        if metrics["updates"] == stop:
            signal.raise_signal(signal.SIGINT)

    options = options | {"epochs": 4, "steps": 4, "dev": ROWS, "eval_every": 3}
    whole = tune(count_b, ROWS, run_dir=tmp_path / "whole", **options)
    lines = logged(tmp_path / "whole")
    assert ["nll" in line for line in lines] == [True] * 4 + [False] * 4
    assert lines[4]["kl"] == 0 != lines[5]["kl"]
    assert [each["updates"] for each in whole.evaluations] == [0, 1, 2, 3, 4, 7, 8]
    with pytest.raises(KeyboardInterrupt):
        tune(count_b, ROWS, run_dir=tmp_path / "cut", callback=interrupt, **options)
    assert same(text.resume(tmp_path / "cut", reward=count_b, progress=False), whole)
    assert logged(tmp_path / "cut") == lines


def test_the_kl_is_measured_from_where_the_labels_left_off(tune):
    assert abs(tune(count_b, ROWS, epochs=30, mle_lr=0.03, lr=1e-6).metrics["kl"]) < 0.01


@pytest.mark.slow
def test_the_best_model_on_dev_is_kept_and_the_last_can_be_had(tune, tmp_path):
    """Dev shares the first word of the label, so it gains until the second is learnt too."""
    rows, dev = [{"prompt": "a", "completion": "c c"}], [{"prompt": "a", "completion": "c b"}]
    tuned = tune(None, rows, dev=dev, steps=60, eval_every=3, lr=0.03, run_dir=tmp_path)
    nll = [each["nll"] for each in tuned.evaluations]
    assert min(nll) < min(nll[0], nll[-1])
    assert tuned.evaluate(dev)["nll"] == pytest.approx(min(nll), abs=1e-5)
    assert same(text.load(tmp_path), tuned)
    assert text.load(tmp_path, checkpoint="last").evaluate(dev)["nll"] == pytest.approx(nll[-1], abs=1e-5)


def test_a_run_that_only_harms_dev_says_so_and_gives_back_its_start(tune, make_lm):
    rows, dev = [{"prompt": "a", "completion": "c c c"}], [{"prompt": "a", "completion": "b b b b d d d d"}]
    with pytest.warns(UpswingWarning, match="no-gain"):
        tuned = tune(None, rows, dev=dev, steps=10, eval_every=10, lr=0.03)
    assert all(map(torch.equal, tuned.model.parameters(), make_lm().parameters()))


def test_the_defaults_follow_the_data():
    model, rows = tiny.model("llama", max_position_embeddings=99), [{"prompt": "a", "completion": "b " * 19}] * 40
    config = text.tune(model, rows, tokenizer=tiny.words(), progress=False, lr=1e-3).config
    assert (config.max_new_tokens, config.steps, config.mle_lr) == (40, 40, 1e-3)


@pytest.mark.parametrize(
    ("chat", "words", "expected"), [(True, 19, 32), (True, 39, 50), (False, 39, 50), (False, 199, 32)]
)
def test_the_default_length_cuts_no_answer_that_has_an_end_in_sight(chat, words, expected):
    tokenizer = tiny.pieces(special=[f"<{n}>" for n in range(words)], chat_template="{{ messages[0].content }}")
    model = tiny.parrot(tokenizer, ["x", *(f"<{n}>" for n in range(words)), "</s>"])
    model.config.max_position_embeddings = 1000
    tuned = text.tune(model, ["x"], count_b, tokenizer=tokenizer, chat=chat, steps=0, progress=False)
    assert tuned.config.max_new_tokens == expected


@pytest.mark.slow
def test_the_command_goes_from_a_labelled_file_to_answers_for_a_file(folder, tmp_path, monkeypatch, capsys):
    def command(*arguments):
        assert cli.main(arguments) == 0
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("Note;Gold\n" + "".join(f"{q};{a}\n" for q, a in ANSWERS.items()))
    (tmp_path / "new.txt").write_text("d\na\n")
    flags = "--input-column=note", "--output-column=gold", "--lr=0.03", "--steps=40", "--run-dir=run", "--seed=0"
    assert "On dev, the model of step" in command("text", "tune", str(folder), "rows.csv", "--dev=rows.csv", *flags).err
    command("resume", "run", "--steps=60")
    assert json.loads(command("text", "eval", "run", "rows.csv", "--json").out.splitlines()[-1])["exact"] == 1
    assert command("text", "sample", "run", "new.txt").out.split("\n") == [" b c a", " c c", ""]


def test_markup_that_a_template_puts_before_every_reply_is_no_part_of_the_answer():
    template = "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}:{% else %}<t>{{ m.content }}</s>"
    tokenizer = tiny.pieces(special=["<t>"], chat_template=template + "{% endif %}{% endfor %}")
    model, rows = tiny.parrot(tokenizer, ["<t>", "7", "</s>"]), [{"prompt": "a", "completion": "7"}]
    figures = text.tune(model, rows, tokenizer=tokenizer, steps=0, progress=False).evaluate(rows)
    assert figures["exact"] == 1 and figures["nll"] < 0.01


def test_dev_may_lack_the_columns_that_its_reward_can_do_without(tune):
    rows = [{"prompt": "a", "completion": "b", "hint": float("nan")}]
    assert (
        tune(lambda completions, **_: [1] * len(completions), rows, dev=["c"], epochs=1).evaluations[0]["reward"] == 1
    )
    with pytest.raises(DataError, match="Prompt 1 has no 'hint'"):
        tune(lambda prompt, completion, hint: 1, rows, dev=["c"])
