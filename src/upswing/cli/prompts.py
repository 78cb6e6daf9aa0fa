"""`upswing prompts`: learn which examples to put in a prompt, and pick them for a question."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, UseAppendAction

from upswing.base.errors import ConfigError
from upswing.base.settings import option
from upswing.cli.flags import Group, json_object, parse, print_json, required
from upswing.prompts.options import Columns, CostOptions, Learning, ModelOptions, TrainOptions

if TYPE_CHECKING:
    from upswing.prompts import Example, Plan, Report, Selector
    from upswing.runs.folder import RunFolder

REPEATED = Annotated[tuple[str, ...], UseAppendAction]  # Each use of the flag takes one value.
ACTIONS = {
    "train": "Learn a selector, and compare it with simpler ones.",
    "select": "Print the examples that a run picks for a question, or for a file of them.",
    "predict": "Print the model's answer to a question or a file of them, asked as for the run's table.",
    "eval": "Compare a run's methods on new questions or with another model.",
    "resume": "Finish a run that stopped early, or give it more calls. No call is paid for twice.",
    "pool": "List a run's examples, or add and remove some without training again.",
}


@dataclass(frozen=True)
class Output:
    json: bool = option(False, "End with the result as one line of JSON.")


@dataclass(frozen=True)
class DryRun:
    dry_run: bool = option(False, "Show one full prompt and the planned calls and tokens, and stop.")


@dataclass(frozen=True)
class Run:
    run: Annotated[str, Positional] = required("The run folder.")


@dataclass(frozen=True)
class Question:
    text: Annotated[str | None, Positional] = option(None, "The question.")
    fields: str | None = option(None, "The question's fields, as a JSON object.")
    file: str | None = option(None, "A file of questions. Each gets one line of JSON.")
    candidates: tuple[int, ...] | None = option(None, "Choose only among these positions in the pool, from 0.")


@dataclass(frozen=True)
class Shown:
    prompt: bool = option(False, "Print the whole prompt, in the run's template.")
    messages: bool = option(False, "Print the prompt as the JSON messages of a chat request.")


@dataclass(frozen=True)
class Changes:
    """Options of the run's `ModelOptions` that are given anew."""

    model: str | None = option(None, "The run's MODULE:CALLABLE, if its model was one; for eval, any model.")
    scorer: str | None = option(
        None, "The run's MODULE:CALLABLE, if its scorer was one; for eval, any scorer.", also="reward"
    )
    base_url: str | None = option(None, "The endpoint: the run's again, unless OPENAI_BASE_URL names it, or another.")
    extra_body: str | None = option(None, "A JSON object to add to every request.")
    max_tokens: int | None = option(None, "A new limit on an answer.", also="max_new_tokens")
    context: int | None = option(None, "The model's context in tokens, if it does not say.")
    concurrency: int | None = option(None, "A new number of requests at one time.")
    batch_prompts: int | None = option(None, "Give a callable lists of so many prompts.")
    retries: int | None = option(None, "A new number of further tries.")
    timeout: float | None = option(None, "A new time-out in seconds.")
    cache: str | None = option(None, "The SQLite file of answers, if not the one in the run folder.")
    device: str | None = option(None, "Where a local model and the encoder run.")


@dataclass(frozen=True)
class Limits:
    train_calls: int | None = option(
        None, "More calls for learning, counted from the run's start.", also="steps", at_least=1
    )
    max_calls: int | None = option(None, "A higher cap on all of the run's calls.", at_least=1)
    max_cost: float | None = option(None, "A higher cap on the run's cost.", at_least=0)
    patience: int | None = option(None, "Learn on until so many calls all got one reward.", at_least=1)


@dataclass(frozen=True)
class TestFile:
    test: str | None = option(None, "Questions with answers; the run's own held-out ones if not given.")


@dataclass(frozen=True)
class Edits:
    add: str | None = option(None, "A file of examples to add.")
    remove: tuple[int, ...] = option((), "The positions of examples to remove. The others keep theirs.")


def main(arguments: Sequence[str]) -> int:
    action, *rest = arguments or ["--help"]
    if action in ("-h", "--help"):
        actions = "\n".join(f"  {name:<9}{summary}" for name, summary in ACTIONS.items())
        print(f"usage: upswing prompts ACTION [OPTIONS]\n\n{actions}")
        print("\nSee an action's options with: upswing prompts ACTION --help")
        return 0
    if action not in ACTIONS:
        raise ConfigError(f"{action!r} is not an action of upswing prompts. Choose from: {', '.join(ACTIONS)}.")
    heading, columns = (f"upswing prompts {action}", ACTIONS[action], rest), Group(Columns(), without=("fields",))
    if action == "train":
        groups = TrainOptions, Columns(), ModelOptions, CostOptions(), DryRun(), Learning(), Output()
        return _train(*parse(*heading, *groups, kinds={"instruction": REPEATED, "instruction_file": REPEATED}))
    if action == "select":
        return _select(*parse(*heading, Run, Question(), Shown(), columns, Output()))
    if action == "predict":
        of_model = Group(Changes(), without=("scorer", "max_tokens", "cache"))
        return _predict(*parse(*heading, Run, Question(), columns, of_model, Output()))
    if action == "eval":
        return _evaluate(*parse(*heading, Run, TestFile(), columns, Changes(), CostOptions(), DryRun(), Output()))
    if action == "pool":
        return _edit(*parse(*heading, Run, Edits(), columns, Output()))
    run, changes, limits, output = parse(*heading, Run, Changes(), Limits(), Output())
    return _resume(_open(run), changes, limits, output)


def resume(arguments: Sequence[str]) -> int:
    """What `upswing resume` does with a prompt run."""
    return main(["resume", *arguments])


def _resume(run: "RunFolder", changes: Changes, limits: Limits, output: Output) -> int:
    from upswing.prompts.commands.actions import resume_run

    return _print_result(resume_run(run, _given(changes), _given(limits)), run.path, output.json)


def _train(
    options: TrainOptions,
    columns: Columns,
    model_options: ModelOptions,
    costs: CostOptions,
    dry: DryRun,
    learning: Learning,
    output: Output,
) -> int:
    from upswing.prompts.commands.actions import dry_run, train
    from upswing.runs.folder import fresh_path

    if dry.dry_run:
        return _show(dry_run(options, columns, model_options, learning, costs), output.json)
    path = Path(options.run_dir) if options.run_dir else fresh_path("prompts")
    return _print_result(train(options, columns, model_options, learning, costs, path), path, output.json)


def _evaluate(
    run: Run, test_file: TestFile, columns: Columns, changes: Changes, costs: CostOptions, dry: DryRun, output: Output
) -> int:
    from upswing.prompts.commands.actions import evaluate

    result = evaluate(_open(run), test_file.test, _given(columns), _given(changes), costs, dry=dry.dry_run)
    return _show(result, output.json)


def _questions(run: Run, question: Question, columns: Columns) -> Sequence[Any]:
    from upswing.prompts.commands.actions import read_file

    if (question.text is None and question.fields is None) == (question.file is None):
        raise ConfigError("Give either one question, as text or with --fields, or a --file of them.")
    if question.file:
        return read_file(_open(run), question.file, _given(columns), solved=False)
    text = {} if question.text is None else {"input": question.text}
    return [text | (json_object("--fields", question.fields) or {})]


def _predict(run: Run, question: Question, columns: Columns, changes: Changes, output: Output) -> int:
    from upswing.prompts.commands.actions import predicting

    questions, selector = _questions(run, question, columns), predicting(_open(run), _given(changes))
    if question.file:
        for answer in selector.predict_many(questions, candidates=question.candidates):
            print_json({"answer": answer})
    else:
        answer = selector.predict(questions[0], candidates=question.candidates)
        if output.json:
            print_json({"answer": answer})
        else:
            print(answer)
    return 0


def _select(run: Run, question: Question, shown: Shown, columns: Columns, output: Output) -> int:
    from upswing.prompts import Template, load

    questions, selector = _questions(run, question, columns), load(run.run)
    template = selector.template or Template()
    for asked, shots in zip(questions, selector.select_many(questions, candidates=question.candidates), strict=True):
        prompt = template.prompt(asked, shots)
        if shown.messages and not output.json:
            print_json(prompt.messages)
        elif output.json or question.file:
            examples = list(map(_record, shots))
            print_json(
                {"method": selector.method, "examples": examples, "prompt": prompt.text, "messages": prompt.messages}
            )
        else:
            print(prompt.text if shown.prompt else template.separator.join(map(template.shot, shots)))
    return 0


def _edit(run: Run, edits: Edits, columns: Columns, output: Output) -> int:
    from upswing.prompts import load
    from upswing.prompts.commands.actions import read_file

    selector = load(run.run)
    added = selector.add(read_file(_open(run), edits.add, _given(columns))) if edits.add else []
    if edits.remove:
        selector.remove(edits.remove)
    pool, changed = selector.pool, bool(added or edits.remove)
    if changed:
        selector.save()
    _list({place: pool[place] for place in (added if changed else pool) if place in pool})
    if changed:
        print(f"Added {len(added):,} and removed {len(set(edits.remove)):,}: the pool has {len(pool):,} examples.")
        print(f"To see how it does now, run: upswing prompts eval {run.run}")
    if output.json:
        print_json([{"position": place, **_record(example)} for place, example in pool.items()])
    return 0


def _print_result(selector: "Selector", path: Path, json: bool) -> int:
    from upswing.prompts import Template

    report = selector.report
    if report:
        print(report)
    if selector.method == "fixed":
        template = selector.template or Template()
        print(f"Every question gets this set:\n\n{template.separator.join(map(template.shot, selector.fixed_set))}\n")
    print(f"It is saved in {path}.")
    if json:
        figures = dataclasses.asdict(report) | {"calls": report.calls} if report else {}
        findings, fixed = list(map(dataclasses.asdict, selector.findings)), list(map(_record, selector.fixed_set))
        print_json({"run_dir": str(path), **figures, "fixed_set": fixed, "findings": findings})
    return 0


def _show(result: "Plan | Report", json: bool) -> int:
    print(result)
    if json:
        print_json(dataclasses.asdict(result) | {"calls": result.calls})
    return 0


def _list(pool: Mapping[int, "Example"]) -> None:
    from upswing.prompts.data.examples import excerpt

    for place, example in pool.items():
        print(f"{place:>5}  {excerpt(example.text, 70)} -> {excerpt(example.output, 40)}")


def _record(example: "Example") -> dict[str, Any]:
    extras = {name: value for name in ("fields", "metadata") if (value := getattr(example, name))}
    return {"input": example.input, "output": example.output, **extras}


def _open(run: Run) -> "RunFolder":
    from upswing.runs.folder import RunFolder

    return RunFolder.open(run.run, "prompts")


def _given(options: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value not in (None, ())}
