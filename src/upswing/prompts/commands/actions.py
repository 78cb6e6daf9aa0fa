"""The actions `train`, `resume` and `eval`."""

import dataclasses
import random
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from upswing.base.errors import ConfigError, DataError
from upswing.base.progress import notice
from upswing.base.settings import from_json
from upswing.prompts import saving
from upswing.prompts.asking import model_of, saved_options
from upswing.prompts.commands.reward_flags import build_reward, request_options, with_defaults
from upswing.prompts.commands.trust import command_for, trusted_options, without_credentials
from upswing.prompts.data.examples import Example, normalize_text
from upswing.prompts.data.files import read_examples
from upswing.prompts.evaluation.report import Report
from upswing.prompts.fitting import fit, plan, resume
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.options import Columns, CostOptions, Learning, ModelOptions, TrainOptions
from upswing.prompts.planning import Plan
from upswing.prompts.rewards.costs import CostError
from upswing.prompts.selector import Selector
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.lifecycle import blaming_config, check_new

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 500
# The options of `ModelOptions` that decide a reward. The others, such as the time-out, may change between tries.
REWARD_OPTIONS = "model", "template", "instruction", "system", "chat", "scorer", "extra_body"


def train(
    options: TrainOptions,
    columns: Columns,
    model_options: ModelOptions,
    learning: Learning,
    costs: CostOptions,
    path: Path,
) -> Selector:
    """Train in `path`. If the same command stopped early there, go on with it."""
    splits = _read_splits(options, columns)
    solved = splits["pool"] + splits["train"]
    model_options = with_defaults(model_options, solved)
    stopped = _stopped_early(path, options, splits, without_credentials(model_options), learning)
    if not stopped:
        check_new(path, tensorboard=options.tensorboard)
    cache = model_options.cache and str(Path(model_options.cache).resolve())
    notes = {
        "asking": dataclasses.asdict(dataclasses.replace(without_credentials(model_options), cache=cache)),
        "columns": dataclasses.asdict(columns),
    }

    with closing(build_reward(model_options, solved, path)) as reward, _resumable(path, model_options):
        notice(f"{'Resuming' if stopped else 'Training in'} {path}, with the scorer {model_options.scorer}.")
        if stopped:
            return resume(path, reward, device=model_options.device, max_calls=costs.max_calls, max_cost=costs.max_cost)
        return fit(
            **_arguments(options, splits, learning, costs),
            reward=reward,
            seed=options.seed,
            encoder=options.encoder,
            run_dir=path,
            device=model_options.device,
            notes=notes,
            tensorboard=options.tensorboard,
        )


def dry_run(
    options: TrainOptions, columns: Columns, model_options: ModelOptions, learning: Learning, costs: CostOptions
) -> Plan:
    splits = _read_splits(options, columns)
    solved = splits["pool"] + splits["train"]
    model_options = with_defaults(model_options, solved)
    with closing(build_reward(model_options, solved, None)) as reward:
        notice(f"A dry run, with the scorer {model_options.scorer}. No call is made, and nothing is written.")
        return plan(**_arguments(options, splits, learning, costs), reward=reward)


def resume_run(run: RunFolder, changes: Mapping[str, Any], limits: Mapping[str, Any]) -> Selector:
    """Finish a run of `train`, with these `changes` to its options and these higher `limits`."""
    if not limits and saving.is_finished(run):
        notice(f"{run.path} had already finished. To learn more, give a higher --train-calls.")
        return saving.load(run.path)
    saved = saved_options(run, "Finish it with upswing.prompts.resume(run_dir, reward).")
    for name in ("model", "scorer"):
        if changes.get(name, getattr(saved, name)) != getattr(saved, name):
            raise ConfigError(
                f"{run.path} got its rewards with --{name} {getattr(saved, name)}. For another, start a new run."
            )
    model_options = trusted_options(run.path, saved, changes, "resume")
    given, kept = (request_options(without_credentials(each).extra_body) for each in (model_options, saved))
    if given != kept:
        raise ConfigError(f"{run.path} got its rewards with another --extra-body. For this one, start a new run.")
    solved = saving.solved_examples(run)
    with closing(build_reward(model_options, solved, run.path)) as reward, _resumable(run.path, model_options):
        return resume(run.path, reward, device=model_options.device, **limits)


def evaluate(
    run: RunFolder,
    file: str | None,
    columns: Mapping[str, Any],
    changes: Mapping[str, Any],
    costs: CostOptions,
    *,
    dry: bool,
) -> Report | Plan:
    """Compare a run's methods on the questions of `file`, or on its own held-out ones."""
    saved = saved_options(run, "Evaluate it with upswing.prompts.load(run_dir).evaluate(questions, reward).")
    if changes.get("model", saved.model) != saved.model:
        # These describe the old model. Another model of an endpoint is looked for at the same one.
        base_url = saved.base_url if changes["model"].startswith("openai:") else None
        saved = dataclasses.replace(saved, base_url=base_url, context=None, extra_body=None, batch_prompts=None)
    elif costs.input_price is None and costs.output_price is None:
        prices = saving.settings_of(run).prices
        costs = dataclasses.replace(costs, input_price=prices.input_price, output_price=prices.output_price)
    model_options = trusted_options(run.path, saved, changes, "eval", is_asked=not dry)
    splits, selector = saving.load_splits(run), saving.load(run.path, device=model_options.device)
    held_out = splits.examples("test") or splits.examples("dev")
    questions = read_file(run, file, columns) if file else held_out
    solved = [*selector.pool.values(), *saving.solved_examples(run)]
    with closing(build_reward(model_options, solved, None if dry else run.path)) as reward:
        if dry:
            return selector.plan_evaluation(questions, reward, **vars(costs))
        return selector.evaluate(questions, reward, **vars(costs))


def predicting(run: RunFolder, changes: Mapping[str, Any]) -> Selector:
    """The run's selector with its model, whose options have these `changes`."""
    return saving.load(run.path, device=changes.get("device", "cpu"), model=model_of(run, changes))


def read_file(run: RunFolder, file: str, changes: Mapping[str, Any], *, solved: bool = True) -> list[Example]:
    """The examples of `file`, whose columns are named as the run's own were, but for `changes`."""
    with blaming_config(run):
        saved = run.config["notes"].get("columns", {}) | {"encoding": None}
    saved["fields"] = list(saving.load_splits(run).pool.examples[0].fields)
    return read_examples(file, **vars(from_json(Columns, saved | dict(changes))), solved=solved)


def _arguments(
    options: TrainOptions, splits: Mapping[str, Any], learning: Learning, costs: CostOptions
) -> dict[str, Any]:
    return {**splits, "shots": options.shots, "learning": learning, "zero_shot": True, **vars(costs)}


def _read_splits(options: TrainOptions, columns: Columns) -> dict[str, list[Example]]:
    files = {"pool": options.pool, "train": options.train, "dev": options.dev, "test": options.test}
    splits = {name: read_examples(file, **vars(columns)) for name, file in files.items() if file is not None}
    questions = splits["train"]
    if columns.candidates_column and all(question.candidates is None for question in questions):
        raise DataError(f"{options.train} has nothing in a column named {columns.candidates_column!r}. Check the name.")
    if columns.answers_column and not any(question.answers for split in splits.values() for question in split):
        notice(f"No question has a further right answer in a column named {columns.answers_column!r}.")
    splits.setdefault("pool", questions)
    if options.dev is None and options.test is None:
        questions = random.Random(0).sample(questions, len(questions))
        if len(questions) < 2:
            raise DataError(f"{options.train} has one question, and some must be held out. Add more, or give --test.")
        count = min(max(round(HELD_OUT_SHARE * len(questions)), 1), MOST_HELD_OUT)
        splits["test"], splits["train"] = questions[:count], questions[count:]
        if options.pool is None:  # A copy of a held-out question would stay in the pool.
            tested = {normalize_text(question.text) for question in splits["test"]}
            splits["train"] = [q for q in splits["train"] if normalize_text(q.text) not in tested] or splits["train"]
        notice(f"With no --dev or --test, {count:,} of the {len(questions):,} questions are held out to test.")
    return splits


def _stopped_early(
    path: Path,
    options: TrainOptions,
    splits: Mapping[str, list[Example]],
    model_options: ModelOptions,
    learning: Learning,
) -> bool:
    """Whether `path` holds an unfinished run that agrees with this command in all that decides a result."""
    if not (path / CONFIG).is_file():
        return False
    run = RunFolder.open(path)
    if run.kind != saving.KIND or "asking" not in run.config.get("notes", {}) or saving.is_finished(run):
        return False
    settings, saved, held = saving.settings_of(run), saved_options(run, ""), saving.load_splits(run)
    pairs = [
        (options.shots, settings.shots),
        (options.encoder, settings.encoder),
        (settings.seed if options.seed is None else options.seed, settings.seed),
        (splits["pool"], held.pool.examples),
        *((splits.get(name, []), held.examples(name)) for name in held.sizes),
        *((getattr(model_options, name), getattr(saved, name)) for name in REWARD_OPTIONS),
    ]
    for name, value in vars(learning).items():
        is_left_to_fit = value is None and name in ("round_calls", "patience")
        if name in run.config["settings"]["learning"] and not is_left_to_fit:
            pairs.append((value, getattr(settings.learning, name)))
    return all(given == kept for given, kept in pairs)


@contextmanager
def _resumable(path: Path, model_options: ModelOptions) -> Iterator[None]:
    try:
        yield
    except (ModelError, CostError, KeyboardInterrupt, SystemExit) as error:
        if (path / CONFIG).is_file():
            command = command_for("resume", path, model_options)
            more = " --max-cost MORE" if isinstance(error, CostError) else ""
            notice(f"Every answer so far is saved. To go on, run: {command}{more}")
        raise
