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
from collections import deque
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from upswing.base.errors import ConfigError, RunError
from upswing.base.findings import Finding
from upswing.base.progress import notice
from upswing.base.settings import checked, from_json
from upswing.engines.choice import usable_device
from upswing.runs.folder import RunFolder, require_unused
from upswing.runs.loop import Callback, Loop, Phase
from upswing.runs.storage import writing
from upswing.runs.tensorboard import require_tensorboard
from upswing.text.corpus import read_lines
from upswing.text.options import Tuning, with_options
from upswing.text.saving import restoring, resume_with_reward
from upswing.text.seeding import given_or_drawn
from upswing.text.tuning import weights
from upswing.text.tuning.prompts import PromptRow, are_for_chat, read_prompts
from upswing.text.tuning.rewards import Classifier, Discriminator, describe, listed, matched
from upswing.text.tuning.source import LATEST, Conventions, ModelSource, lasting_name, start_fingerprint
from upswing.text.tuning.tuned import TunedModel
from upswing.text.tuning.tuner import Tuner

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
    config = with_options(checked("config", config, Tuning | None) or Tuning(), options)
    seed, device = given_or_drawn(seed), usable_device(device)
    precision = weights.best_precision(device) if config.precision == "auto" else config.precision
    config = with_options(config, {"lr": config.learning_rate, "precision": precision})
    rewards = [_with_texts_read(each) for each in listed(reward)]
    if not rewards or len(config.reward_weights or rewards) != len(rewards):
        raise ConfigError(f"Give at least one reward, and as many reward_weights if any: there are {len(rewards)}.")
    if tensorboard:
        require_tensorboard()
    if run_dir is not None:
        require_unused(run_dir)
    if isinstance(model, TunedModel):
        if config.chat is None and tokenizer is None:
            config = with_options(config, {"chat": model.config.chat})
        model, tokenizer = model.model, tokenizer or model.tokenizer
    rows, source = read_prompts(prompts, column=column, encoding=encoding), ModelSource(model, tokenizer)
    if config.chat is None:
        config = with_options(config, {"chat": are_for_chat(rows, source.codec)})
    tuner, run = Tuner(source, rows, rewards, config, seed=seed, device=device), None
    if run_dir is not None:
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
        inputs = {
            "prompts": _as_json(rows),
            "real": [each.real for each in rewards if isinstance(each, Discriminator)],
            "model": None if source.name else source.packed(),
        }
        run = RunFolder.create(run_dir, KIND, settings, {"inputs": inputs})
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
    inputs = _inputs(run, reward, prompts)
    with restoring(run.path):
        config, seed = from_json(Tuning, run.config["options"]), run.config["seed"]
        rewards = _rewards_again(run, reward, inputs["real"], config)
        device = usable_device(device or run.config["device"])
    if (inputs["prompts"] is None) == (prompts is None):
        raise ConfigError(
            f"{run.path} could not save its prompts, since JSON cannot hold their columns. Give them again: data=..."
            if prompts is None
            else f"{run.path} has its prompts saved. Leave them out, or tune {run.path / MODEL} on others."
        )
    if prompts is None:
        rows = [PromptRow(*row) for row in json.loads(inputs["prompts"])]
    else:
        rows = read_prompts(prompts, **run.config["reading"])
    config = with_options(config, {} if steps is None else {"steps": steps})
    tuner = Tuner(_source_of(run, inputs), rows, rewards, config, seed=seed, device=device)
    _require_same_start(run, tuner.fingerprint)
    if (state := run.load_to_resume()) is not None:
        with restoring(run.path):
            tuner.load_state(state)
    del state, inputs  # They are as large as the model, or larger.
    if config.steps < tuner.updates:
        raise ConfigError(f"{run.path} has taken {tuner.updates:,} steps already. steps is the total: ask for more.")
    if progress and config.steps == tuner.updates:
        notice(f"{run.path} has finished its {tuner.updates:,} steps. To go on, ask for more steps.")
    if steps is not None:
        run.update_config({"options": dataclasses.asdict(config)})
    return _finish(tuner, run, progress, callback)


def load(run: RunFolder, device: torch.device, checkpoint: str = "last") -> TunedModel:
    """The model of a run's `checkpoint`, by default its newest."""
    with restoring(run.path):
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
    latest = deque([_metrics_at(run, tuner.updates) if run else {}], maxlen=1)

    def step() -> dict[str, Any]:
        latest.append(tuner.step())
        return latest[0]

    def result() -> TunedModel:
        model, findings, run_dir = tuner.finished_model(), tuner.alerts.findings, run.path if run else None
        return TunedModel(model, tuner.codec, tuner.config, metrics=latest[0], findings=findings, run_dir=run_dir)

    phase = Phase(
        "tuning", "steps", step, lambda: tuner.updates, lambda: tuner.config.steps, HEADLINES, tuner.stopwatch.read
    )
    needs_code = run and any(each["kind"] == "function" for each in run.config["rewards"])
    loop = Loop(
        tuner,
        run,
        progress=progress,
        keep=KEPT_CHECKPOINTS,
        resume_hint=resume_with_reward(run) if run and needs_code else None,
    )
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
    run.claim()
    try:
        # A new name each time, since one that could be foreseen might be a link out of the run's folder.
        with writing(run.path / MODEL), tempfile.TemporaryDirectory(prefix=f".{MODEL}.", dir=run.path) as scratch:
            tuned.save_pretrained(Path(scratch, MODEL))
            if os.path.lexists(run.path / MODEL):
                (run.path / MODEL).rename(Path(scratch, "replaced"))
            Path(scratch, MODEL).rename(run.path / MODEL)
    finally:
        run.release()


def _with_texts_read(reward: Any) -> Any:
    if not isinstance(reward, Discriminator):
        return reward
    return Discriminator(list(read_lines(reward.real, encoding=reward.encoding, column=reward.column).values()))


def _as_json(prompts: Sequence[PromptRow]) -> str | None:
    """None where JSON would not give the same values back."""
    rows = [list(prompt) for prompt in prompts]
    try:
        text = json.dumps(rows)
    except (TypeError, ValueError):
        return None
    return text if json.loads(text) == rows else None


def _inputs(run: RunFolder, reward: Any, prompts: Any) -> dict[str, Any]:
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


def _rewards_again(run: RunFolder, reward: Any, real: Sequence[Sequence[str]], config: Tuning) -> list[Any]:
    """The run's rewards in their order, with each given function in the place of its namesake."""
    functions, saved = list(filter(callable, listed(reward))), run.config["rewards"]
    names = [each["name"] for each in saved if each["kind"] == "function"]
    if len(functions) != len(names):
        raise ConfigError(
            f"{run.path} was trained with the reward {' and '.join(names)}, and a run saves no code. Give it again: "
            f"{resume_with_reward(run)}, or reward= in Python."
            if names
            else f"{run.path} was trained without a function as its reward. Leave it out, or start a new run with it."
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
            f"{' and '.join(describe(each)['name'] for each in functions)} is which. Give each function a name of its "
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
    are_own = all(lasting_name(name) == name and not Path(name).is_relative_to(run.path.resolve()) for name in names)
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
