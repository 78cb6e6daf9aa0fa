"""Starting and resuming a run of tuning."""

import dataclasses
from os import PathLike
from typing import Any

import torch

from upswing.base.errors import ConfigError
from upswing.base.progress import notice
from upswing.engines.choice import usable_device
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import blaming_config, check_new, create, restore, seed_or_drawn
from upswing.runs.loop import Callback, Loop, Phase
from upswing.text.training import with_options
from upswing.text.tuning import saving
from upswing.text.tuning.evaluation import as_text, best_of
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.prompts import are_for_chat
from upswing.text.tuning.rewards import describe, listed
from upswing.text.tuning.rows import RowReader, with_same_columns
from upswing.text.tuning.source import ModelSource
from upswing.text.tuning.training import Task, Tuner
from upswing.text.tuning.tuned import TunedModel

DEV_HEADLINES = ("dev/reward", "dev/exact", "dev/nll")
HEADLINES = ("reward", *DEV_HEADLINES[:2], "kl", "length", "turns", "entropy", "accuracy", "prompt", "sample")
KEPT_CHECKPOINTS = 2  # Each holds three numbers or more for every weight that is tuned.


def tune(
    model: Any,
    rows: Any = None,
    reward: Any = None,
    *,
    dev: Any = None,
    env: Any = None,
    prompts: Any = None,
    config: Tuning | None = None,
    tokenizer: Any = None,
    column: str | None = None,
    output_column: str | None = None,
    encoding: str | None = None,
    device: str | torch.device = "cpu",
    seed: int | None = None,
    run_dir: str | PathLike[str] | None = None,
    progress: bool = True,
    tensorboard: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> TunedModel:
    """Tune a causal language model on the labels of `rows`, and then so that its own completions earn more `reward`.

    `model` is a Hugging Face name, a folder, an adapter's folder, or a loaded model, which is left as it is. `rows`
    is a file, or a list of texts, of conversations, or of dicts with a "prompt", perhaps a "completion" and its
    "score", and other columns. `prompts` are further rows, such as a file with no labels. The model that does best on
    the `dev` rows is kept. `reward` is a function `(prompt, completion) -> float`, a `Classifier`, a `Discriminator`,
    or a list of these. An `env` has a method `step(reply) -> (answer, reward, done)`, and answers each reply.

    `options` are the fields of `Tuning`, such as `steps`, `epochs`, `max_new_tokens`, `lr` and `lora_rank`.
    `callback` gets each step's metrics, and stops the run by returning True.
    """
    config, rewards = with_options(Tuning, config, options), listed(reward)
    seed, device = seed_or_drawn(seed), usable_device(device)
    check_new(run_dir, tensorboard=tensorboard)
    reader = RowReader(column, encoding, output_column, has_reward=bool(rewards), has_env=env is not None)
    first, *more = [each for each in (rows, prompts) if each is not None] or [None]
    own = reader.read(first) + [row for each in more for row in reader.read(each, strict=False)]
    held_out = [] if dev is None else reader.read(dev, strict=False)
    task = Task(with_same_columns(own), held_out, rewards, env)
    source, config = _start(model, tokenizer, task, config)
    tuner = Tuner(source, task, config, seed=seed, device=device)
    name = source.name if source.is_named or (config.lora_rank and run_dir is not None) else None
    inputs = {} if run_dir is None else saving.packed_inputs(source, task, by_name=name is not None)
    settings = {
        "model": name,
        "packed": [part for part in ("tokenizer", "adapter") if inputs.get(part)],
        "fingerprint": tuner.fingerprint,
        "conventions": source.conventions.version,
        "seed": seed,
        "device": str(device),
        "rewards": list(map(describe, rewards)),
        "env": tuner.env and tuner.env.name,
        "rows": {"data": len(task.rows), "dev": len(task.dev)},
        "tensorboard": tensorboard,
        "reading": dataclasses.asdict(reader),
        "options": dataclasses.asdict(tuner.config),
    }
    with create(run_dir, saving.KIND, settings, {"inputs": inputs}) as run:
        del inputs  # They may hold a whole model.
        if progress:
            notice(_plan(tuner) + (f" Saving to {run.path}." if run else ""))
        return _finish(tuner, reader, device, run, progress, callback)


def resume(
    run: RunFolder,
    *,
    reward: Any,
    env: Any,
    rows: Any,
    dev: Any,
    steps: int | None,
    device: str | torch.device | None,
    progress: bool,
    callback: Callback | None,
) -> TunedModel:
    """What `upswing.text.resume` does with a run of tuning, which the caller has claimed."""
    inputs = saving.inputs_of(run, reward, rows)
    with blaming_config(run):
        config, seed, reader = saving.options_of(run), run.config["seed"], saving.reader_of(run)
        task = saving.task_of(run, inputs, rows=rows, dev=dev, reward=reward, env=env)
        device = usable_device(device or run.config["device"])
    if steps is not None:
        config = dataclasses.replace(config, steps=steps)
    tuner = Tuner(saving.source_of(run, inputs), task, config, seed=seed, device=device)
    del inputs  # They may be as large as the model.
    saving.require_same_start(run, tuner.fingerprint)
    restore(run, tuner, announce=progress)
    taken = tuner.updates - (tuner.label_steps if tuner.is_rewarded else 0)
    if tuner.total < tuner.updates:
        raise ConfigError(f"{run.path} has taken {taken:,} steps already. steps is the total: ask for more.")
    if progress and tuner.total == tuner.updates:
        notice(f"{run.path} has finished its {taken:,} steps. To go on, ask for more steps.")
    if steps is not None:
        run.update_config({"options": dataclasses.asdict(config)})
    return _finish(tuner, reader, device, run, progress, callback)


def _start(model: Any, tokenizer: Any, task: Task, config: Tuning) -> tuple[ModelSource, Tuning]:
    """The starting model, and the options with the `chat` and the `lora_rank` that it calls for."""
    chat, rank = config.chat, config.lora_rank
    if isinstance(model, TunedModel):
        source = model.as_start(tokenizer, rank)
        chat = model.config.chat if chat is None and tokenizer is None else chat
    else:
        source = ModelSource(model, tokenizer)
    if chat is None:
        chat = are_for_chat(task.rows, source.codec) if task.env is None else source.codec.template is not None
    if source.adapter:
        if rank not in (None, own := source.adapter.config["r"]):
            raise ConfigError(
                f"The model's adapter has the rank {own}, and tuning goes on with it. Leave lora_rank out, or merge "
                "the adapter first."
            )
        rank = own
    return source, dataclasses.replace(config, chat=chat, lora_rank=rank)


def _plan(tuner: Tuner) -> str:
    config, phases = tuner.config, []
    if tuner.label_steps:
        phases.append(f"{tuner.label_steps:,} steps on {len(tuner.labels):,} labelled replies")
    if tuner.is_rewarded:
        phases.append(f"{config.steps:,} steps on the rewards of {len(tuner.rows):,} prompts")
    tuned = f"LoRA of rank {config.lora_rank}" if config.lora_rank else "all weights"
    return (
        f"{', then '.join(phases) or 'No steps'}{', in the chat template' if config.chat else ''}, with replies of up "
        f"to {config.length:,} tokens: {tuned} in {config.precision}, seed {tuner.seed}."
    )


def _finish(
    tuner: Tuner,
    reader: RowReader,
    device: torch.device,
    run: RunFolder | None,
    progress: bool,
    callback: Callback | None,
) -> TunedModel:
    latest = saving.metrics_at(run, tuner.updates) if run else {}

    def step() -> dict[str, Any]:
        nonlocal latest
        latest = tuner.step()
        return latest

    def result(best: dict[str, torch.Tensor] | None) -> TunedModel:
        masters = tuner.release()
        facts = {"metrics": latest, "evaluations": tuner.dev.history, "findings": tuner.alerts.findings}
        weights, run_dir = masters if best is None else best, run.path if run else None
        return TunedModel(tuner.source, weights, tuner.config, reader, device, run_dir=run_dir, **facts)  # type: ignore[arg-type]

    labels, seconds = tuner.label_steps, tuner.stopwatch.read
    phases = (
        Phase("labels", "steps", step, lambda: tuner.updates, lambda: labels, ("nll", *DEV_HEADLINES), seconds),
        Phase(
            "tuning", "steps", step, lambda: tuner.updates - labels, lambda: tuner.total - labels, HEADLINES, seconds
        ),
    )
    hint = saving.resume_hint(run) if run else None
    loop = Loop(tuner, run, progress=progress, keep=KEPT_CHECKPOINTS, resume_hint=hint)
    try:
        loop.run(*phases, callback=callback)
        if tuner.evaluate() or (run and not run.checkpoints()):  # It was stopped between evaluations, or had no steps.
            loop.save()
            loop.pause()
    except BaseException as error:
        if run is None and tuner.updates and tuner.can_save_after(error):
            vars(error)["tuned"] = result(None)
            error.add_note(f"There is no run_dir. The model after step {tuner.updates:,} is this exception's .tuned.")
        raise
    if progress and (history := tuner.dev.history):
        best = best_of(history)
        notice(
            f"On dev, the model of step {best['updates']:,} is kept: {as_text(best)}. "
            f"At the start: {as_text(history[0])}."
        )
    tuned = result(tuner.dev.best)
    if run:
        saving.export(tuned, run)
    return tuned
