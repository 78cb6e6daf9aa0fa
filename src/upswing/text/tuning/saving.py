"""A run of tuning on disk. Opening one executes nothing from it.

config.json           the model's name, the options, the seed, and what kind each reward is
checkpoints/inputs-*  the rows, a discriminator's real texts, and whatever of the starting model has no name
checkpoints/last-*    the weights that changed, Adam's moments, the counters, and the best weights on dev
model/                the finished model for transformers, or its adapter for peft
"""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from upswing.base.errors import ConfigError, RunError
from upswing.base.findings import Finding
from upswing.base.settings import from_json
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import blaming_config
from upswing.runs.storage import writing
from upswing.text.calling import resume_command
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.rewards import Classifier, Discriminator, describe, listed, matched, reward_name
from upswing.text.tuning.rows import Row, RowReader
from upswing.text.tuning.source import LATEST, Conventions, ModelSource, absolute_name
from upswing.text.tuning.training import Task
from upswing.text.tuning.tuned import TunedModel

KIND, MODEL = "tune", "model"
FIRST_OPTIONS = {"kl_everywhere": True, "epochs": 0}  # What a run did whose config does not name them.


def packed_inputs(source: ModelSource, task: Task, *, by_name: bool) -> dict[str, Any]:
    real = [each.real for each in task.rewards if isinstance(each, Discriminator)]
    return {"prompts": _as_json(task.rows), "dev": _as_json(task.dev), "real": real, **source.packed(by_name=by_name)}


def load(run: RunFolder, device: torch.device, checkpoint: str = "best") -> TunedModel:
    """The model of a run's `checkpoint`. Where there are no dev rows, the best is the newest."""
    with blaming_config(run):
        state = run.load("last" if checkpoint == "best" else checkpoint)
        source = source_of(run, run.load("inputs") if _has_packed_start(run) else {})
        dev, weights = state.get("dev", {}), {name: parts["master"] for name, parts in state["adam"]["weights"].items()}
        tuned = TunedModel(
            source,
            dev["best"] if checkpoint == "best" and dev.get("history") else weights,
            options_of(run),
            reader_of(run),
            device,
            metrics=metrics_at(run, state["updates"]),
            evaluations=dev.get("history", ()),
            findings=[Finding(**finding) for finding in state["findings"]],
            run_dir=run.path,
        )
    require_same_start(run, tuned.fingerprint)
    return tuned


def export(tuned: TunedModel, run: RunFolder) -> None:
    """Write `model/`. An adapter stands alone where the model under it has a name."""
    is_adapter = tuned.config.lora_rank and run.config["model"] and "conventions" in run.config
    # A new name each time, since one that could be foreseen might be a link out of the run's folder.
    with run, writing(run.path / MODEL), tempfile.TemporaryDirectory(prefix=f".{MODEL}.", dir=run.path) as scratch:
        tuned.save_pretrained(Path(scratch, MODEL), merge=not is_adapter)
        if os.path.lexists(run.path / MODEL):
            (run.path / MODEL).rename(Path(scratch, "replaced"))
        Path(scratch, MODEL).rename(run.path / MODEL)


def options_of(run: RunFolder) -> Tuning:
    return from_json(Tuning, FIRST_OPTIONS | run.config["options"])


def reader_of(run: RunFolder) -> RowReader:
    return from_json(RowReader, run.config["reading"])


def inputs_of(run: RunFolder, reward: Any, rows: Any) -> dict[str, Any]:
    """The saved ones. If those are damaged or gone, the caller may give them again."""
    try:
        return run.load("inputs")
    except RunError as error:
        if _has_packed_start(run):
            raise
        real = [each.real for each in listed(reward) if isinstance(each, Discriminator)]
        if rows is None or len(real) != run.config["rewards"].count({"kind": "discriminator"}):
            advice = "It held the rows. To go on, give them again as --data, with any --dev, and any Discriminator."
            raise type(error)(f"{error} {advice}") from None
        return {"prompts": None, "dev": None if run.config.get("rows", {}).get("dev") else "[]", "real": real}


def task_of(run: RunFolder, inputs: Mapping[str, Any], *, rows: Any, dev: Any, reward: Any, env: Any) -> Task:
    """The run's task, with the parts that it does not save as they are given again."""
    if env is None and run.config.get("env"):
        raise ConfigError(
            f"{run.path} was trained with the env {run.config['env']}, and a run saves no code. Give it again: "
            f"{resume_hint(run)}, or env= in Python."
        )
    if env is not None and not run.config.get("env"):
        raise ConfigError(f"{run.path} was trained without an env. Leave it out, or start a new run with it.")
    return Task(
        _rows_again(run, inputs["prompts"], rows, "data"),
        _rows_again(run, inputs.get("dev", "[]"), dev, "dev"),
        rewards_again(run, reward, inputs["real"]),
        env,
    )


def resume_hint(run: RunFolder) -> str:
    return resume_command(run, reward=bool(function_names(run)), env=bool(run.config.get("env")))


def function_names(run: RunFolder) -> list[str]:
    return [each["name"] for each in run.config["rewards"] if each["kind"] == "function"]


def rewards_again(run: RunFolder, reward: Any, real: Sequence[Sequence[str]]) -> list[Any]:
    """The run's rewards in their order, with each given function in the place of its namesake."""
    given, saved, names = listed(reward), run.config["rewards"], function_names(run)
    functions = list(filter(callable, given))
    if functions and not names:
        raise ConfigError(
            f"{run.path} was trained without a function as its reward. Leave it out, or start a new run with it."
        )
    if len(functions) != len(names):
        raise ConfigError(
            f"{run.path} was trained with the reward {' and '.join(names)}, and a run saves no code. Give it again: "
            f"{resume_hint(run)}, or reward= in Python."
        )
    for classifier in (describe(each) for each in given if isinstance(each, Classifier)):
        if classifier not in saved:
            raise ConfigError(
                f"{run.path} was not trained with this classifier of {classifier['model']}. Leave it out to go on with "
                "the run's own rewards, or start a new run."
            )
    weighed = zip(saved, options_of(run).reward_weights or [1.0] * len(saved), strict=True)
    are_alike = len({weight for each, weight in weighed if each["kind"] == "function"}) <= 1
    ordered = matched(functions, [each for each in saved if each["kind"] == "function"], in_order=are_alike)
    if ordered is None:
        raise ConfigError(
            f"{run.path} gives its rewards {' and '.join(names)} different weights, and there is no telling which of "
            f"{' and '.join(reward_name(each) for each in functions)} is which. Give each function a name of its "
            'own, and the same name under "rewards" in the run\'s config.json.'
        )
    others = {"function": iter(ordered), "discriminator": map(Discriminator, real)}
    return [
        Classifier(each["model"], each["label"], with_prompt=each["with_prompt"])
        if each["kind"] == "classifier"
        else next(others[each["kind"]])
        for each in saved
    ]


def source_of(run: RunFolder, inputs: Mapping[str, Any]) -> ModelSource:
    version = run.config.get("conventions", 1)
    if version not in (1, LATEST.version):
        raise RunError(f"{run.path} reads text by the conventions of a newer Upswing. Upgrade Upswing.")
    # The first runs could start from pickles. Those that the user has open, but none that a run brings.
    names = filter(None, [run.config["model"], *(each.get("model") for each in run.config["rewards"])])
    are_own = all(absolute_name(name) == name and not Path(name).is_relative_to(run.path.resolve()) for name in names)
    return ModelSource.unpacked(run.config["model"], inputs, Conventions(version, own_pickles=version == 1 and are_own))


def require_same_start(run: RunFolder, fingerprint: str) -> None:
    if run.config["model"] and fingerprint != run.config["fingerprint"]:
        raise RunError(
            f"{run.config['model']} no longer holds the weights that {run.path} started from. Put them back, or "
            'change "model" in its config.json to where they are.'
        )


def metrics_at(run: RunFolder, updates: int) -> dict[str, Any]:
    return next((line for line in run.each_metrics() if line.get("updates") == updates), {})


def _has_packed_start(run: RunFolder) -> bool:
    return not run.config["model"] or bool(run.config.get("packed"))


def _as_json(rows: Sequence[Row]) -> str | None:
    """None where JSON would not give the same values back."""
    lists = [list(row) for row in rows]
    try:
        text = json.dumps(lists)
    except (TypeError, ValueError):
        return None
    again = json.loads(text)
    return text if again == lists or repr(again) == repr(lists) else None  # A NaN equals nothing.


def _rows_again(run: RunFolder, saved: str | None, given: Any, name: str) -> list[Row]:
    if saved is None:
        if given is None:
            raise ConfigError(
                f"{run.path} has no copy of its rows, as where JSON cannot hold them. Give them again: {name}=..."
            )
        rows = reader_of(run).read(given, strict=name == "data")
        if (count := run.config.get("rows", {}).get(name, len(rows))) != len(rows):
            raise ConfigError(f"{run.path} had {count:,} rows, any prompts= among them, and {name} has {len(rows):,}.")
        return rows
    if given is not None:
        raise ConfigError(f"{run.path} has its rows saved. Leave {name} out, or tune {run.path / MODEL} on others.")
    return [Row(*row) for row in json.loads(saved)]
