"""Starting, resuming and opening a run of tuning. Opening one executes nothing from it.

config.json           the model's name, the options, the seed, and what kind each reward is
checkpoints/inputs-*  the prompts, a discriminator's real texts, and the starting model if it has no name
checkpoints/last-*    the weights that changed, Adam's moments and the counters
model/                the finished model, for transformers
"""

import dataclasses
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from upswing.base.errors import ConfigError, RunError
from upswing.base.findings import Finding
from upswing.base.progress import notice
from upswing.base.settings import from_json
from upswing.engines.choice import usable_device
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import blaming_config, check_new, create, restore, seed_or_drawn
from upswing.runs.loop import Callback, Loop, Phase
from upswing.runs.storage import writing
from upswing.text.files import read_lines
from upswing.text.rewards import resume_with_reward
from upswing.text.training import with_options
from upswing.text.tuning import weights
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.prompts import PromptRow, are_for_chat, read_prompts
from upswing.text.tuning.rewards import Classifier, Discriminator, describe, listed, matched, reward_name
from upswing.text.tuning.source import LATEST, Conventions, ModelSource, absolute_name, start_fingerprint
from upswing.text.tuning.training import Tuner
from upswing.text.tuning.tuned import TunedModel

KIND, MODEL = "tune", "model"
HEADLINES = ("reward", "kl", "length", "entropy", "accuracy", "prompt", "sample")
KEPT_CHECKPOINTS = 2  # Each holds three numbers for every weight that is tuned.


def tune(
    model: Any,
    prompts: Any,
    reward: Any,
    *,
    config: Tuning | None = None,
    tokenizer: Any = None,
    column: str | None = None,
    encoding: str | None = None,
    device: str | torch.device = "cpu",
    seed: int | None = None,
    run_dir: str | PathLike[str] | None = None,
    progress: bool = True,
    tensorboard: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> TunedModel:
    """Tune a causal language model so that its completions of `prompts` earn more `reward`.

    `model` is a Hugging Face name, a folder, or a loaded model, which is left as it is. `prompts` is a file, or a
    list of texts, of conversations, or of dicts with a "prompt" and other columns. `reward` is a function
    `(prompt, completion) -> float`, a `Classifier`, a `Discriminator`, or a list of these. `options` are the fields
    of `Tuning`, such as `steps`, `batch_size`, `group_size`, `max_new_tokens`, `lr`, `lora_rank`, `kl_weight` and
    `precision`. `callback` gets each step's metrics, and stops the run by returning True.
    """
    config = with_options(Tuning, config, options)
    seed, device = seed_or_drawn(seed), usable_device(device)
    precision = weights.best_precision(device) if config.precision == "auto" else config.precision
    config = with_options(Tuning, config, {"lr": config.learning_rate, "precision": precision})
    rewards = [_with_texts_read(each) for each in listed(reward)]
    if not rewards or len(config.reward_weights or rewards) != len(rewards):
        raise ConfigError(f"Give at least one reward, and as many reward_weights if any: there are {len(rewards)}.")
    check_new(run_dir, tensorboard=tensorboard)
    if isinstance(model, TunedModel):
        if config.chat is None and tokenizer is None:
            config = dataclasses.replace(config, chat=model.config.chat)
        model, tokenizer = model.model, tokenizer or model.tokenizer
    rows, source = read_prompts(prompts, column=column, encoding=encoding), ModelSource(model, tokenizer)
    if config.chat is None:
        config = dataclasses.replace(config, chat=are_for_chat(rows, source.codec))
    tuner = Tuner(source, rows, rewards, config, seed=seed, device=device)
    settings = {
        "model": source.name,
        "fingerprint": tuner.fingerprint,
        "conventions": source.conventions.version,
        "seed": seed,
        "device": str(device),
        "rewards": list(map(describe, rewards)),
        "tensorboard": tensorboard,
        "reading": {"column": column, "encoding": encoding},
        "options": dataclasses.asdict(config),
    }
    # The inputs may hold a whole model, so they are made only for a folder, and not kept while it trains.
    with create(run_dir, KIND, settings, None if run_dir is None else _packed_inputs(source, rows, rewards)) as run:
        if progress:
            tuned = f"LoRA of rank {config.lora_rank}" if config.lora_rank else "all weights"
            read = f"{len(rows):,} prompts" + (" in the chat template" if config.chat else "")
            notice(f"{read}, {tuned} in {precision}, seed {seed}." + (f" Saving to {run.path}." if run else ""))
        return _finish(tuner, run, progress, callback)


def resume(
    run: RunFolder,
    *,
    reward: Any,
    prompts: Any,
    steps: int | None,
    device: str | torch.device | None,
    progress: bool,
    callback: Callback | None,
) -> TunedModel:
    """What `upswing.text.resume` does with a run of tuning, which the caller has claimed."""
    inputs = _saved_inputs(run, reward, prompts)
    with blaming_config(run):
        config, seed = from_json(Tuning, run.config["options"]), run.config["seed"]
        rewards = _rewards_again(run, reward, inputs["real"], config)
        device = usable_device(device or run.config["device"])
    rows = _prompts_again(run, inputs["prompts"], prompts)
    if steps is not None:
        config = dataclasses.replace(config, steps=steps)
    tuner = Tuner(_source_of(run, inputs), rows, rewards, config, seed=seed, device=device)
    del inputs  # They may be as large as the model.
    _require_same_start(run, tuner.fingerprint)
    restore(run, tuner, announce=progress)
    if config.steps < tuner.updates:
        raise ConfigError(f"{run.path} has taken {tuner.updates:,} steps already. steps is the total: ask for more.")
    if progress and config.steps == tuner.updates:
        notice(f"{run.path} has finished its {tuner.updates:,} steps. To go on, ask for more steps.")
    if steps is not None:
        run.update_config({"options": dataclasses.asdict(config)})
    return _finish(tuner, run, progress, callback)


def load(run: RunFolder, device: torch.device, checkpoint: str = "last") -> TunedModel:
    """The model of a run's `checkpoint`, by default its newest."""
    with blaming_config(run):
        config, state = from_json(Tuning, run.config["options"]), run.load(checkpoint)
        source = _source_of(run, {} if run.config["model"] else run.load("inputs"))
        model = source.load(torch.float32)
        _require_same_start(run, start_fingerprint(model))
        with torch.random.fork_rng(devices=[]):
            adapted = weights.with_adapters(model, config.lora_rank) if config.lora_rank else None
        weights.cast(model, weights.DTYPES[config.precision])  # The frozen weights were tuned against as rounded.
        weights.cast(model, torch.float32)
        for name, parts in state["adam"]["weights"].items():
            model.get_parameter(name).data.copy_(parts["master"])
    model = (adapted.merge_and_unload().requires_grad_() if adapted else model).to(device)
    findings, metrics = [Finding(**finding) for finding in state["findings"]], _metrics_at(run, state["updates"])
    return TunedModel(model, source.codec, config, metrics=metrics, findings=findings, run_dir=run.path)


def _finish(tuner: Tuner, run: RunFolder | None, progress: bool, callback: Callback | None) -> TunedModel:
    latest = _metrics_at(run, tuner.updates) if run else {}

    def step() -> dict[str, Any]:
        nonlocal latest
        latest = tuner.step()
        return latest

    def result() -> TunedModel:
        model, findings, run_dir = tuner.finished_model(), tuner.alerts.findings, run.path if run else None
        return TunedModel(model, tuner.codec, tuner.config, metrics=latest, findings=findings, run_dir=run_dir)

    phase = Phase(
        "tuning", "steps", step, lambda: tuner.updates, lambda: tuner.config.steps, HEADLINES, tuner.stopwatch.read
    )
    needs_code = run and any(each["kind"] == "function" for each in run.config["rewards"])
    hint = resume_with_reward(run) if run and needs_code else None
    loop = Loop(tuner, run, progress=progress, keep=KEPT_CHECKPOINTS, resume_hint=hint)
    try:
        loop.run(phase, callback=callback)
    except BaseException as error:
        if run is None and tuner.updates and tuner.can_save_after(error):
            vars(error)["tuned"] = result()
            error.add_note(f"There is no run_dir. The model after step {tuner.updates:,} is this exception's .tuned.")
        raise
    tuned = result()
    if run:
        _export(tuned, run)
    return tuned


def _export(tuned: TunedModel, run: RunFolder) -> None:
    # A new name each time, since one that could be foreseen might be a link out of the run's folder.
    with run, writing(run.path / MODEL), tempfile.TemporaryDirectory(prefix=f".{MODEL}.", dir=run.path) as scratch:
        tuned.save_pretrained(Path(scratch, MODEL))
        if os.path.lexists(run.path / MODEL):
            (run.path / MODEL).rename(Path(scratch, "replaced"))
        Path(scratch, MODEL).rename(run.path / MODEL)


def _with_texts_read(reward: Any) -> Any:
    if not isinstance(reward, Discriminator):
        return reward
    return Discriminator(list(read_lines(reward.real, encoding=reward.encoding, column=reward.column).values()))


def _packed_inputs(source: ModelSource, prompts: Sequence[PromptRow], rewards: Sequence[Any]) -> dict[str, Any]:
    inputs = {
        "prompts": _as_json(prompts),
        "real": [each.real for each in rewards if isinstance(each, Discriminator)],
        "model": None if source.name else source.packed(),
    }
    return {"inputs": inputs}


def _as_json(prompts: Sequence[PromptRow]) -> str | None:
    """None where JSON would not give the same values back."""
    rows = [list(prompt) for prompt in prompts]
    try:
        text = json.dumps(rows)
    except (TypeError, ValueError):
        return None
    return text if json.loads(text) == rows else None


def _saved_inputs(run: RunFolder, reward: Any, prompts: Any) -> dict[str, Any]:
    """The saved ones. If those are damaged or gone, the caller may give them again."""
    try:
        return run.load("inputs")
    except RunError as error:
        if not run.config.get("model"):
            raise
        real = [_with_texts_read(each).real for each in listed(reward) if isinstance(each, Discriminator)]
        if prompts is None or len(real) != run.config["rewards"].count({"kind": "discriminator"}):
            advice = "It held the prompts. To go on, give them again as --data, and any Discriminator in reward=."
            raise type(error)(f"{error} {advice}") from None
        return {"prompts": None, "real": real}


def _prompts_again(run: RunFolder, saved: str | None, given: Any) -> list[PromptRow]:
    if saved is None:
        if given is None:
            raise ConfigError(
                f"{run.path} could not save its prompts, since JSON cannot hold their columns. "
                "Give them again: data=..."
            )
        return read_prompts(given, **run.config["reading"])
    if given is not None:
        raise ConfigError(f"{run.path} has its prompts saved. Leave them out, or tune {run.path / MODEL} on others.")
    return [PromptRow(*row) for row in json.loads(saved)]


def _rewards_again(run: RunFolder, reward: Any, real: Sequence[Sequence[str]], config: Tuning) -> list[Any]:
    """The run's rewards in their order, with each given function in the place of its namesake."""
    functions, saved = list(filter(callable, listed(reward))), run.config["rewards"]
    names = [each["name"] for each in saved if each["kind"] == "function"]
    if functions and not names:
        raise ConfigError(
            f"{run.path} was trained without a function as its reward. Leave it out, or start a new run with it."
        )
    if len(functions) != len(names):
        raise ConfigError(
            f"{run.path} was trained with the reward {' and '.join(names)}, and a run saves no code. Give it again: "
            f"{resume_with_reward(run)}, or reward= in Python."
        )
    for given in (describe(each) for each in listed(reward) if isinstance(each, Classifier)):
        if given not in saved:
            raise ConfigError(
                f"{run.path} was not trained with this classifier of {given['model']}. Leave it out to go on with "
                "the run's own rewards, or start a new run."
            )
    weighed = zip(saved, config.reward_weights or [1.0] * len(saved), strict=True)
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


def _source_of(run: RunFolder, inputs: Mapping[str, Any]) -> ModelSource:
    version = run.config.get("conventions", 1)
    if version not in (1, LATEST.version):
        raise RunError(f"{run.path} reads text by the conventions of a newer Upswing. Upgrade Upswing.")
    # The first runs could start from pickles. Those that the user has open, but none that a run brings.
    names = filter(None, [run.config["model"], *(each.get("model") for each in run.config["rewards"])])
    are_own = all(absolute_name(name) == name and not Path(name).is_relative_to(run.path.resolve()) for name in names)
    conventions = Conventions(version, own_pickles=version == 1 and are_own)
    if run.config["model"]:
        return ModelSource(run.config["model"], conventions=conventions)
    return ModelSource.unpacked(inputs["model"], conventions)


def _require_same_start(run: RunFolder, found: str) -> None:
    if found != run.config["fingerprint"]:
        raise RunError(
            f"{run.config['model']} no longer holds the weights that {run.path} started from. Put them back, or "
            f'change "model" in its config.json to where they are. A finished run\'s {MODEL}/ needs neither.'
        )


def _metrics_at(run: RunFolder, updates: int) -> dict[str, Any]:
    return next((line for line in run.each_metrics() if line.get("updates") == updates), {})
