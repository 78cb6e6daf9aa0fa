"""From one labelled file to answers in the application, and the choice among instructions on the way."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.lm import tiny
from tests.prompts import toys
from tests.prompts.toys import BRIEF, DEV, POOL, QUICK, TEST, TRAIN, copying_model, encoder, quick_fit, resume_quietly
from upswing.base.errors import ConfigError, RunError
from upswing.cli import main
from upswing.prompts import Example, Labels, LocalModel, ModelReward, Template, load
from upswing.prompts.commands.reward_flags import with_defaults
from upswing.prompts.options import ModelOptions

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
COMMAND = ["prompts", "train", "--rounds=4", "--updates=2", "--seed=0", "--run-dir=run"]
INSTRUCTIONS = ("Guess.", "Copy ants.", "Copy.", "Say nothing.", "Copy bees.")


def obedient(prompt):
    """Copies the example, as far as its instruction says."""
    instruction, answer = prompt.partition("\n")[0], copying_model(prompt)
    return answer if instruction in ("Copy.", f"Copy {answer}s.") else "ant" if instruction == "Guess." else "no"


def test_a_local_model_is_opened_with_its_run_and_answers_as_in_the_table(tmp_path):
    labels = {"ant": "a", "bee": "b c", "cat": "d"}
    pool, train, test = ([replace(e, output=labels[e.output]) for e in split] for split in (POOL, TRAIN, TEST))
    folder = tiny.saved(tmp_path / "model", tiny.model("llama"), tiny.words())
    reward = ModelReward(LocalModel(folder), scorer=Labels(labels.values()))
    fitted = quick_fit(reward, pool, train, test=test, learning=BRIEF, run_dir=tmp_path / "run")
    assert "restricted to the 3 labels" in str(fitted.report)
    selector = load(tmp_path / "run", encoder=encoder)
    answers = selector.predict_many(test)
    assert answers == [fitted.predict(each.input) for each in test] and set(answers) <= set(labels.values())
    right = [answer == each.output for answer, each in zip(answers, test, strict=True)]
    assert sum(right) / len(test) == selector.report.scores["test"][selector.method].mean


def test_code_is_given_again_and_a_prediction_is_read_as_the_scorer_read_it(tmp_path):
    def wordy(prompt):
        return f"I would say {copying_model(prompt).upper()}."

    reward = ModelReward(wordy, scorer=Labels(toys.KINDS))
    selector = quick_fit(reward, dev=DEV, learning=BRIEF, run_dir=tmp_path)
    calls = reward.calls
    assert "restricted" not in str(selector.report)
    assert selector.predict("bee new") == load(tmp_path, encoder=encoder, model=wordy).predict("bee new") == "bee"
    assert reward.calls == calls
    with pytest.raises(RunError, match="give its model again"):
        load(tmp_path, encoder=encoder).predict("bee new")
    with pytest.raises(ConfigError, match="no model to ask"):
        quick_fit(toys.next_kind, learning=BRIEF).predict("bee new")


def test_the_table_has_the_row_that_needs_no_model(tmp_path):
    reward = ModelReward(lambda prompt: "bee" if len(prompt) % 2 else "ant")
    quick_fit(reward, dev=DEV, test=TEST * 2, learning=replace(BRIEF, rounds=0), run_dir=tmp_path)
    report = load(tmp_path, encoder=encoder).report
    assert report.copy["test"].mean == 1 > report.scores["test"]["nearest"].mean
    assert "\ncopy nearest, no model " in str(report) and "does at least as well" in str(report)


def test_held_out_rows_leave_the_pool_and_the_others_keep_their_places(tmp_path):
    reward = toys.Counted(toys.next_kind)
    quick_fit(reward, DEV + TRAIN + TEST, dev=DEV, test=TEST, learning=BRIEF, run_dir=tmp_path)
    assert {shot for _, shots in reward.calls for shot in shots} <= set(TRAIN)
    selector = load(tmp_path, encoder=encoder)
    assert selector.pool == dict(enumerate(TRAIN, len(DEV)))
    selector.remove([len(DEV)])
    selector.save()
    assert list(load(tmp_path, encoder=encoder).pool.values()) == TRAIN[1:]
    assert list(quick_fit(reward, None, learning=BRIEF).pool.values()) == TRAIN


def test_the_best_two_go_on_where_calls_are_short():
    train, test = toys.examples("train", 200), toys.examples("test", 90)
    report = quick_fit(toys.next_kind, train=train, dev=DEV, test=test, steps=800, zero_shot=True).report
    asked = {method: score.questions or report.questions["test"] for method, score in report.scores["test"].items()}
    assert sorted(asked.values())[-3:] == [asked["nearest"], 90, 90] and asked["learnt"] == 90 > asked["nearest"]
    assert report.train_calls["learnt"] > 2 / 3 * report.calls and " questions " in str(report).splitlines()[2]


@pytest.mark.slow
def test_the_best_instruction_is_found_within_the_calls_and_a_stopped_run_finds_it_too(tmp_path):
    template, train, asked = Template(instruction=list(INSTRUCTIONS)), toys.examples("train", 90), []

    class Stop(BaseException):
        pass

    def model(prompt):
        if len(asked) == stop_at:
            raise Stop
        asked.append(prompt)
        return obedient(prompt)

    stop_at, options = None, {"train": train, "test": TEST, "learning": replace(QUICK, round_calls=20), "steps": 300}
    whole = quick_fit(ModelReward(model, template=template), **options)
    assert whole.template.instruction == "Copy." and "best of 5 instructions: 'Copy.'" in str(whole.report)
    assert whole.report.calls == len(asked) and whole.report.train_calls["learnt"] <= 300
    assert whole.predict("cat new") == "cat" and whole.prompt("cat new").startswith("Copy.\n")
    assert (
        whole.evaluate(DEV, ModelReward(obedient, template=template), progress=False).scores["test"]["nearest"].mean
        == 1
    )

    stop_at = len(asked) + 50
    with pytest.raises(Stop):
        quick_fit(ModelReward(model, template=template), run_dir=tmp_path, **options)
    resumed = resume_quietly(tmp_path, ModelReward(obedient, template=template))
    assert (resumed.report, resumed.template) == (whole.report, whole.template)


def test_a_reward_written_for_tuning_is_a_scorer_too():
    async def reward(prompt, completion, answer, weight):
        return weight * (completion == answer) + len(prompt)

    assert ModelReward(lambda prompt: "4", scorer=reward)(Example("2+2", "4", metadata={"Weight": 10}), []) == 13


@pytest.mark.slow
def test_the_command_goes_from_one_file_to_predictions(toy_files, capsys):
    rows = [json.dumps({"prompt": each.input, "completion": each.output}) for each in toys.examples("row", 150)]
    Path("rows.jsonl").write_text("\n".join(rows + rows[:40]))
    model, instructions = f"--model={__name__}:obedient", [f"--instruction={each}" for each in ("--x", *INSTRUCTIONS)]
    assert (
        main([*COMMAND, "--train=rows.jsonl", model, *instructions, "--steps=400", "--max-new-tokens=9", "--json"]) == 0
    )
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (result["instruction"], result["instructions"]) == ("Copy.", 6)
    assert result["train_calls"]["learnt"] > 2 / 3 * result["calls"]
    assert "split-overlap" not in [finding["code"] for finding in result["findings"]]
    assert len({each.input for each in load("run").pool.values()}) < 150 - 30
    assert main(["prompts", "predict", "run", "bee new"]) == 2
    assert f"upswing prompts predict run --model {__name__}:obedient" in capsys.readouterr().err
    assert main(["prompts", "predict", "run", "--file=dev.jsonl", model]) == 0
    assert [json.loads(line)["answer"] for line in capsys.readouterr().out.splitlines()] == [
        each.output for each in DEV
    ]


def test_a_scorer_that_reads_only_the_models_format_costs_only_the_copy_row():
    reward = ModelReward(
        lambda prompt: json.dumps(copying_model(prompt)), scorer=lambda a, q: json.loads(a) == q.output
    )
    report = quick_fit(reward, dev=DEV, learning=BRIEF).report
    assert report.scores["dev"]["nearest"].mean == 1 and not report.copy


def test_free_text_is_not_taken_for_labels_because_its_file_is_the_pool_too():
    rows = [Example(f"question {n}", f"answer {n}") for n in range(30)]
    assert with_defaults(ModelOptions(model="hf:m"), rows + rows).scorer == "exact"
