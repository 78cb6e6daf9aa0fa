"""The schedule of a small generator's run: its three phases in order, on the common loop."""

import dataclasses
import math
from functools import partial
from os import PathLike
from typing import Any

import torch

from upswing.base.errors import ConfigError, RunError
from upswing.base.guards import Alerts
from upswing.base.progress import notice
from upswing.base.settings import checked
from upswing.engines.choice import usable_device
from upswing.runs.folder import RunFolder, require_unused
from upswing.runs.loop import Callback, Loop, Phase
from upswing.runs.tensorboard import require_tensorboard
from upswing.text import saving
from upswing.text.corpus import Lines, read_corpus
from upswing.text.generator import Generator
from upswing.text.judge import TextReward
from upswing.text.options import FIXED_BY_PRETRAINING, SeqGAN, with_options
from upswing.text.seeding import CPU, given_or_drawn
from upswing.text.training import PHASES, GeneratorTraining

HEADLINES = ("train_nll", "held_out_nll", "reward", "discriminator_score", "accuracy", "entropy", "sample")


def fit(
    text: Lines,
    config: SeqGAN | None = None,
    *,
    reward: TextReward | None = None,
    seed: int | None = None,
    run_dir: str | PathLike[str] | None = None,
    encoding: str | None = None,
    column: str | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    tensorboard: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> Generator:
    """Train a generator on `text`: a file with one sequence per line or in a table's `column`, or the lines themselves.

    `options` replace fields of `config`, as in `rounds=50`. `reward(text) -> float` takes the discriminator's place,
    or joins one that is named. A seed that is not given is drawn and recorded in `run_dir`. `callback` gets the
    metrics of each epoch and round, and stops the run by returning True.
    """
    config = with_options(checked("config", config, SeqGAN | None) or SeqGAN(), options)
    seed, alerts, reading = given_or_drawn(seed), Alerts(), {"encoding": encoding, "column": column}
    _check_run(reward, config, run_dir, tensorboard)
    corpus = read_corpus(text, config, seed=seed, alerts=alerts, **reading)
    training = GeneratorTraining(corpus, config, seed=seed, alerts=alerts, reward=reward, device=usable_device(device))
    return _begin(training, run_dir, {"tensorboard": tensorboard, "reading": reading}, progress, callback)


def steer(
    generator: Generator | str | PathLike[str],
    reward: TextReward,
    config: SeqGAN | None = None,
    *,
    seed: int | None = None,
    run_dir: str | PathLike[str] | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    tensorboard: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> Generator:
    """A new generator: a trained one after rounds toward `reward`, with no more pretraining. The rest is as in `fit`.

    Of a run folder it takes the `recommended` generator. The result's `pretrained` is that start.
    """
    config = with_options(checked("config", config, SeqGAN | None) or SeqGAN(), options)
    if fixed := options.keys() & FIXED_BY_PRETRAINING:
        raise ConfigError(f"{min(fixed)} was fixed when the generator was pretrained. Leave it out.")
    _check_run(checked("reward", reward, TextReward), config, run_dir, tensorboard)
    if not isinstance(generator, Generator):
        generator = saving.load_generator(RunFolder.open(generator, saving.KIND), CPU).recommended
    config = with_options(
        config, {**generator.model.shape, "tokens": generator.corpus.vocabulary.unit, "mle_epochs": 0}
    )
    seed, device = given_or_drawn(seed), usable_device(device)
    training = GeneratorTraining(generator.corpus, config, seed=seed, alerts=Alerts(), reward=reward, device=device)
    training.start_from(generator.model)
    return _begin(training, run_dir, {"tensorboard": tensorboard, "steered": True}, progress, callback)


def resume_generator(
    run: RunFolder,
    *,
    reward: TextReward | None,
    text: Lines | None,
    rounds: int | None,
    device: str | torch.device | None,
    progress: bool,
    callback: Callback | None,
) -> Generator:
    """What `upswing.text.resume` does with a small generator's run, which the caller has claimed."""
    with saving.restoring(run.path):
        config, seed, had_reward = saving.read_options(run), run.config["seed"], run.config["has_reward"]
        corpus = saving.saved_corpus(run) if text is None else saving.corpus_again(run, text)
    if had_reward != (reward is not None):
        raise ConfigError(
            f"{run.path} was trained with a reward, and a run saves no code. Give it again: "
            f"{saving.resume_with_reward(run)}, or reward= in Python."
            if had_reward
            else f"{run.path} was trained without a reward. Leave it out, or start a new run with: upswing text steer"
        )
    config = with_options(config, {} if rounds is None else {"rounds": rounds})
    _check_run(reward, config, None, run.config.get("tensorboard", False))
    device = usable_device(device or run.config.get("device", "cpu"))
    with saving.restoring(run.path):
        training = GeneratorTraining(corpus, config, seed=seed, alerts=Alerts(), reward=reward, device=device)
        if (state := run.load_to_resume()) is not None:
            training.load_state(state)
        elif run.config.get("steered"):
            raise RunError(f"{run.path} has no checkpoint of the generator that it began with. Steer that one again.")
    played = training.done["adversarial"]
    if training.config.rounds < played:
        raise ConfigError(f"{run.path} has played {played:,} rounds already. rounds is the total: ask for more.")
    if text is not None:
        saving.keep_corpus(run, corpus)
    if progress and all(training.done[phase] >= training.total(phase) for phase in PHASES):
        notice(f"{run.path} has finished its {played:,} rounds. To go on, ask for more rounds.")
    if rounds is not None:
        run.update_config({"options": dataclasses.asdict(config)})
    return finish(training, run, progress=progress, callback=callback)


def finish(
    training: GeneratorTraining, run: RunFolder | None, *, progress: bool, callback: Callback | None = None
) -> Generator:
    """Run whatever is left of each phase."""
    phases = [
        Phase(
            phase,
            "rounds" if phase == "adversarial" else "epochs",
            partial(training.advance, phase),
            partial(training.done.__getitem__, phase),
            partial(training.total, phase),
            HEADLINES,
            training.stopwatch.read,
        )
        for phase in PHASES
    ]
    hint = saving.resume_with_reward(run) if run and training.reward else None
    Loop(training, run, progress=progress, resume_hint=hint).run(*phases, callback=callback)
    run_dir = run.path if run else None
    result = Generator(
        training.generator,
        training.corpus,
        pretrained=Generator(training.pretrained, training.corpus, run_dir=run_dir),
        findings=training.alerts.findings,
        run_dir=run_dir,
        may_yield=run.config.get("samples_better", False) if run else training.reward is None,
    )
    if progress:
        notice(_verdict(result, training))
    return result


def _begin(
    training: GeneratorTraining,
    run_dir: str | PathLike[str] | None,
    settings: dict[str, Any],
    progress: bool,
    callback: Callback | None,
) -> Generator:
    corpus, config = training.corpus, training.config
    if training.reward:  # A faulty reward should fail now, not after the pretraining.
        training.reward(corpus.vocabulary.decode(corpus.train.batch(corpus.train.lengths.argsort()[[0, -1]])))
    run = None if run_dir is None else saving.create_run(run_dir, training, settings)
    if progress:
        notice(
            f"{len(corpus.train):,} lines to train on, {len(corpus.held_out):,} held out, "
            f"{len(corpus.vocabulary.tokens):,} different tokens, {config.cell.upper()} of {config.layers} x "
            f"{config.size}, seed {training.seed}." + (f" Saving to {run.path}." if run else "")
        )
    return finish(training, run, progress=progress, callback=callback)


def _verdict(generator: Generator, training: GeneratorTraining) -> str:
    before, after = generator.pretrained.held_out_nll, generator.held_out_nll
    if math.isnan(before):
        return "No lines were held out, so the generators cannot be compared. Give more lines, or raise held_out."
    epoch = f" (epoch {training.best_epoch:,})" if training.best_epoch else ""
    measured = f"Held-out NLL: {before:.4g} pretrained{epoch}"
    if not training.done["adversarial"]:
        return f"{measured}."
    better = "adversarial" if generator.better is generator else "pretrained"
    aside = ", but the other has learnt your reward" if training.reward and better == "pretrained" else ""
    return f"{measured}, {after:.4g} adversarial. The {better} generator is better on unseen text{aside}."


def _check_run(reward: Any, config: SeqGAN, run_dir: str | PathLike[str] | None, tensorboard: bool) -> None:
    checked("reward", reward, TextReward | None)
    if reward is None and config.discriminator == "none" and config.rounds != 0:
        raise ConfigError(
            "With no discriminator and no reward, the rounds have nothing to learn from. "
            "Give a reward, or set rounds to 0 for pretraining alone."
        )
    if tensorboard:
        require_tensorboard()
    if run_dir is not None:
        require_unused(run_dir)
