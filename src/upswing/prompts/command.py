"""What the actions of `upswing prompts` do between their flags and their output."""

import dataclasses
import random
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from upswing.base.errors import ConfigError, DataError, RunError
from upswing.base.progress import notice
from upswing.base.settings import from_json
from upswing.prompts import saving
from upswing.prompts.examples import Example
from upswing.prompts.files import read_examples
from upswing.prompts.fitting import fit, plan, resume
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.options import Asking, Columns, Learning, Money, TrainOptions
from upswing.prompts.planning import Plan
from upswing.prompts.report import Report
from upswing.prompts.selector import Selector
from upswing.prompts.specs import build_reward, code_options, request_options, settled
from upswing.prompts.spending import CostError
from upswing.prompts.trust import command_for, for_saving, reopened
from upswing.runs.folder import CONFIG, RunFolder, require_unused

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 500
# The options of `Asking` that decide a reward. The others, such as the time-out, may change between tries.
DECISIVE = "model", "template", "instruction", "system", "chat", "scorer", "extra_body"


def train(
    options: TrainOptions, columns: Columns, asking: Asking, learning: Learning, money: Money, path: Path
) -> Selector:
    """Train in `path`. If the same command stopped early there, go on with it."""
    splits = _read_splits(options, columns)
    solved = splits["pool"] + splits["train"]
    asking = settled(asking, solved)
    stopped = _stopped_early(path, options, splits, for_saving(asking), learning)
    if not stopped:
        require_unused(path)
    cache = asking.cache and str(Path(asking.cache).resolve())
    notes = {
        "asking": dataclasses.asdict(dataclasses.replace(for_saving(asking), cache=cache)),
        "columns": dataclasses.asdict(columns),
    }

    with closing(build_reward(asking, solved, path)) as reward, _resumable(path, asking):
        notice(f"{'Resuming' if stopped else 'Training in'} {path}, with the scorer {asking.scorer}.")
        if stopped:
            return resume(path, reward, device=asking.device, max_calls=money.max_calls, max_cost=money.max_cost)
        return fit(
            **_arguments(options, splits, learning, money),
            reward=reward,
            seed=options.seed,
            encoder=options.encoder,
            run_dir=path,
            device=asking.device,
            notes=notes,
            tensorboard=options.tensorboard,
        )


def rehearse(options: TrainOptions, columns: Columns, asking: Asking, learning: Learning, money: Money) -> Plan:
    splits = _read_splits(options, columns)
    solved = splits["pool"] + splits["train"]
    asking = settled(asking, solved)
    with closing(build_reward(asking, solved, None)) as reward:
        notice(f"A dry run, with the scorer {asking.scorer}. No call is made, and nothing is written.")
        return plan(**_arguments(options, splits, learning, money), reward=reward)


def go_on(run: RunFolder, changes: Mapping[str, Any], limits: Mapping[str, Any]) -> Selector:
    """Finish a run of `train`, with these `changes` to its options and these higher `limits`."""
    if not limits and saving.is_finished(run):
        notice(f"{run.path} had already finished. To learn more, give a higher --train-calls.")
        return saving.load(run.path)
    saved = _saved_asking(run, "Finish it with upswing.prompts.resume(run_dir, reward).")
    for name in ("model", "scorer"):
        if changes.get(name, getattr(saved, name)) != getattr(saved, name):
            raise ConfigError(
                f"{run.path} got its rewards with --{name} {getattr(saved, name)}. For another, start a new run."
            )
    asking = reopened(run.path, saved, changes, "resume")
    if request_options(for_saving(asking).extra_body) != request_options(for_saving(saved).extra_body):
        raise ConfigError(f"{run.path} got its rewards with another --extra-body. For this one, start a new run.")
    with closing(build_reward(asking, _solved(run), run.path)) as reward, _resumable(run.path, asking):
        return resume(run.path, reward, device=asking.device, **limits)


def evaluate(
    run: RunFolder, file: str | None, columns: Mapping[str, Any], changes: Mapping[str, Any], money: Money, *, dry: bool
) -> Report | Plan:
    """Compare a run's methods on the questions of `file`, or on its own held-out ones."""
    saved = _saved_asking(run, "Evaluate it with upswing.prompts.load(run_dir).evaluate(questions, reward).")
    if changes.get("model", saved.model) != saved.model:
        # These describe the old model. Another model of an endpoint is looked for at the same one.
        base_url = saved.base_url if changes["model"].startswith("openai:") else None
        saved = dataclasses.replace(saved, base_url=base_url, context=None, extra_body=None, batch_prompts=None)
    elif money.input_price is None and money.output_price is None:
        prices = saving.settings_of(run).prices
        money = dataclasses.replace(money, input_price=prices.input_price, output_price=prices.output_price)
    asking = reopened(run.path, saved, changes, "eval", is_asked=not dry)
    splits, selector = saving.load_splits(run), saving.load(run.path, device=asking.device)
    questions = read_file(run, file, columns) if file else splits.examples("test") or splits.examples("dev")
    solved = [*selector.pool.values(), *_solved(run)]
    with closing(build_reward(asking, solved, None if dry else run.path)) as reward:
        return (selector.plan_evaluation if dry else selector.evaluate)(questions, reward, **vars(money))


def read_file(run: RunFolder, file: str, changes: Mapping[str, Any], *, solved: bool = True) -> list[Example]:
    """The examples of `file`, whose columns are named as the run's own were, but for `changes`."""
    with saving.reading(run):
        saved = run.config["notes"].get("columns", {}) | {"encoding": None}
    saved["fields"] = list(saving.load_splits(run).pool.examples[0].fields)
    return read_examples(file, **vars(from_json(Columns, saved | dict(changes))), solved=solved)


def _arguments(options: TrainOptions, splits: Mapping[str, Any], learning: Learning, money: Money) -> dict[str, Any]:
    return {**splits, "shots": options.shots, "learning": learning, "zero_shot": True, **vars(money)}


def _solved(run: RunFolder) -> list[Example]:
    splits = saving.load_splits(run)
    return splits.pool.examples + splits.examples("train")


def _saved_asking(run: RunFolder, advice: str) -> Asking:
    with saving.reading(run):
        if "asking" not in run.config["notes"]:
            raise RunError(f"{run.path} was started from Python, and a run holds no code. {advice}")
        saved = from_json(Asking, run.config["notes"]["asking"])
    # The first release recorded a concurrency for callables too, but never called one from a thread.
    if "model" in code_options(saved) and "batch_prompts" not in run.config["notes"]["asking"]:
        return dataclasses.replace(saved, concurrency=1)
    return saved


def _read_splits(options: TrainOptions, columns: Columns) -> dict[str, list[Example]]:
    files = {"pool": options.pool, "train": options.train, "dev": options.dev, "test": options.test}
    splits = {name: read_examples(file, **vars(columns)) for name, file in files.items() if file is not None}
    questions = splits["train"]
    if columns.candidates_column and all(question.candidates is None for question in questions):
        raise DataError(f"{options.train} has nothing in a column named {columns.candidates_column!r}. Check the name.")
    if columns.answers_column and not any(question.answers for split in splits.values() for question in split):
        notice(f"No question has a further right answer in a column named {columns.answers_column!r}.")
    if options.dev is None and options.test is None:
        questions = random.Random(0).sample(questions, len(questions))
        if len(questions) < 2:
            raise DataError(f"{options.train} has one question, and some must be held out. Add more, or give --test.")
        count = min(max(round(HELD_OUT_SHARE * len(questions)), 1), MOST_HELD_OUT)
        splits["test"], splits["train"] = questions[:count], questions[count:]
        notice(f"With no --dev or --test, {count:,} of the {len(questions):,} questions are held out to test.")
    return splits


def _stopped_early(
    path: Path, options: TrainOptions, splits: Mapping[str, list[Example]], asking: Asking, learning: Learning
) -> bool:
    """Whether `path` holds an unfinished run that agrees with this command in all that decides a result."""
    if not (path / CONFIG).is_file():
        return False
    run = RunFolder.open(path)
    if run.kind != saving.KIND or "asking" not in run.config.get("notes", {}) or saving.is_finished(run):
        return False
    settings, saved, held = saving.settings_of(run), _saved_asking(run, ""), saving.load_splits(run)
    recorded = run.config["settings"]["learning"]
    pairs = [
        (options.shots, settings.shots),
        (options.encoder, settings.encoder),
        (settings.seed if options.seed is None else options.seed, settings.seed),
        (splits["pool"], held.pool.examples),
        *((splits.get(name, []), held.examples(name)) for name in held.sizes),
        *((getattr(asking, name), getattr(saved, name)) for name in DECISIVE),
        *(
            (value, getattr(settings.learning, name))
            for name, value in vars(learning).items()
            if name in recorded and (value is not None or name not in ("round_calls", "patience"))
        ),
    ]
    return all(given == kept for given, kept in pairs)


@contextmanager
def _resumable(path: Path, asking: Asking) -> Iterator[None]:
    try:
        yield
    except (ModelError, CostError, KeyboardInterrupt, SystemExit) as error:
        if (path / CONFIG).is_file():
            command = command_for("resume", path, asking)
            more = " --max-cost MORE" if isinstance(error, CostError) else ""
            notice(f"Every answer so far is saved. To go on, run: {command}{more}")
        raise
