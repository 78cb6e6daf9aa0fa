"""The schedule of a run: its three phases in order, with progress, metrics and checkpoints."""

import dataclasses
import secrets
import time
from os import PathLike
from typing import Any

from upswing.base.errors import ConfigError
from upswing.base.guards import Alerts
from upswing.base.progress import Progress, notice
from upswing.config.fields import checked
from upswing.config.text import SeqGAN
from upswing.runs.folder import RunFolder, require_unused
from upswing.runs.plots import draw_run
from upswing.text.corpus import Source, read_corpus
from upswing.text.generator import Generator
from upswing.text.judge import Reward, call_reward
from upswing.text.saving import KIND, create_run, read_setup, restoring
from upswing.text.training import PHASES, Training

SAVE_PERIOD = 15.0
HEADLINES = ("train_nll", "held_out_nll", "reward", "discriminator_score", "accuracy", "entropy")


def fit(
    text: Source,
    config: SeqGAN | None = None,
    *,
    reward: Reward | None = None,
    seed: int | None = None,
    run_dir: str | PathLike[str] | None = None,
    encoding: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Generator:
    """Train a generator on `text`: the path of a file with one sequence per line, or the lines themselves.

    `options` replace fields of `config`, as in `rounds=50`. `reward(text) -> float` joins the discriminator,
    or replaces it under `discriminator="none"`. A seed that is not given is drawn and recorded in `run_dir`.
    """
    config = _with_options(checked("config", config, SeqGAN | None) or SeqGAN(), options)
    seed = checked("seed", secrets.randbits(31) if seed is None else seed, int, at_least=0)
    _check_reward(reward, config)
    if run_dir is not None:
        require_unused(run_dir)
    alerts = Alerts()
    corpus = read_corpus(text, config, seed=seed, alerts=alerts, encoding=encoding)
    if reward is not None:
        # A faulty reward should fail now, not after the pretraining.
        examples = corpus.vocabulary.decode(corpus.train.batch(corpus.train.lengths.argsort()[[0, -1]]))
        call_reward(reward, examples, batched=config.batched_reward)
    training = Training(corpus, config, seed=seed, alerts=alerts, reward=reward)
    run = None if run_dir is None else create_run(run_dir, training)
    if progress:
        notice(
            f"{len(corpus.train):,} lines to train on, {len(corpus.held_out):,} held out, "
            f"{len(corpus.vocabulary.tokens):,} different tokens, seed {seed}."
            + (f" Saving to {run.path}." if run else "")
        )
    return finish(training, run, progress=progress)


def resume(
    run_dir: str | PathLike[str],
    *,
    reward: Reward | None = None,
    rounds: int | None = None,
    progress: bool = True,
) -> Generator:
    """Go on from a run's newest checkpoint, to the weights that it would have reached uninterrupted.

    `rounds` is a new total. A run saves no code, so one that had a `reward` needs it again.
    """
    run = RunFolder.open(run_dir, KIND)
    run.claim()
    with restoring(run.path):
        (corpus, config), seed, had_reward = read_setup(run), run.config["seed"], run.config["has_reward"]
    if had_reward != (reward is not None):
        raise ConfigError(
            f"{run.path} was trained with a reward, and a run saves no code. Give it again: "
            f"upswing text resume {run.path} --reward MODULE:FUNCTION, or reward= in Python."
            if had_reward
            else f"{run.path} was trained without a reward. Leave it out, or start a new run with it."
        )
    config = _with_options(config, {} if rounds is None else {"rounds": rounds})
    _check_reward(reward, config)
    with restoring(run.path):
        training = Training(corpus, config, seed=seed, alerts=Alerts(), reward=reward)
        training.load_state(run.load())
    played = training.done["adversarial"]
    if config.rounds < played:
        raise ConfigError(f"{run.path} has played {played:,} rounds already. rounds is the total: ask for more.")
    if progress and all(training.done[phase] >= training.total(phase) for phase in PHASES):
        notice(f"{run.path} has finished its {played:,} rounds. To go on, ask for more rounds.")
    if rounds is not None:
        run.update_config({"options": dataclasses.asdict(config)})
    run.rewind_metrics(sum(training.done.values()))
    return finish(training, run, progress=progress)


def finish(training: Training, run: RunFolder | None, *, progress: bool) -> Generator:
    """Run whatever is left of each phase."""
    for phase in PHASES:
        if training.done[phase] < training.total(phase):
            _run_phase(training, phase, run, progress)
    if run:
        draw_run(run)
    findings, run_dir = training.alerts.findings, run.path if run else None
    pretrained = Generator(training.pretrained, training.corpus, run_dir=run_dir)
    return Generator(training.generator, training.corpus, pretrained=pretrained, findings=findings, run_dir=run_dir)


def _run_phase(training: Training, phase: str, run: RunFolder | None, progress: bool) -> None:
    done, saved_at = training.done, time.monotonic()
    shown: dict[str, float] = {}
    unit = "rounds" if phase == "adversarial" else "epochs"
    with Progress(phase, training.total(phase), unit=unit, start=done[phase], enabled=progress) as display:
        while done[phase] < training.total(phase):
            metrics = training.advance(phase)
            if run:
                run.log(metrics)
            if run and (done[phase] == training.total(phase) or time.monotonic() - saved_at > SAVE_PERIOD):
                run.save(training.state())
                saved_at = time.monotonic()
            shown |= {name: metrics[name] for name in HEADLINES if name in metrics}
            display.update(done[phase], shown, training.seconds)
    if progress and phase == "pretraining" and training.best_epoch < done[phase]:
        notice(f"Keeping epoch {training.best_epoch:,}, with the best held-out NLL: {training.best_nll:.4g}.")


def _with_options(config: SeqGAN, options: dict[str, Any]) -> SeqGAN:
    names = [field.name for field in dataclasses.fields(config)]
    if unknown := options.keys() - names:
        raise ConfigError(f"There is no option {min(unknown)!r}. The options are: {', '.join(names)}.")
    return dataclasses.replace(config, **options)


def _check_reward(reward: Reward | None, config: SeqGAN) -> None:
    checked("reward", reward, Reward | None)
    if reward is None and config.discriminator == "none" and config.rounds:
        raise ConfigError(
            "With no discriminator and no reward, the rounds have nothing to learn from. "
            "Give a reward, or set rounds to 0 for pretraining alone."
        )
