"""Starting, resuming and opening a small generator's run. Opening one reads JSON and tensors, and executes nothing.

config.json            the options, the seed, and whether there was a reward
checkpoints/corpus-*   the vocabulary, and the training and held-out lines as ids
checkpoints/last-*     both generators, the discriminator, the optimisers and the counters
"""

import dataclasses
import math
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from upswing.base.errors import ConfigError, DataError, RunError
from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.base.progress import notice
from upswing.base.settings import checked, from_json
from upswing.engines.choice import usable_device
from upswing.runs.folder import RunFolder
from upswing.runs.lifecycle import blaming_config, check_new, create, restore, seed_or_drawn
from upswing.runs.loop import Callback, Loop, Phase
from upswing.text.calling import resume_command
from upswing.text.files import Lines
from upswing.text.seqgan.corpus import Corpus, Sequences, Vocabulary, read_corpus
from upswing.text.seqgan.generator import Generator
from upswing.text.seqgan.model import LanguageModel
from upswing.text.seqgan.options import FIXED_BY_PRETRAINING, SeqGAN
from upswing.text.seqgan.rewards import TextReward
from upswing.text.seqgan.training import PHASES, GeneratorTraining
from upswing.text.training import CPU, with_options

KIND = "text"
SPLITS = ("train", "held_out")
HEADLINES = ("train_nll", "held_out_nll", "reward", "discriminator_score", "accuracy", "entropy", "sample")
# Options that the first release did not have, at the values that do what it did.
FIRST_RELEASE = {
    "layers": 1,
    "generator_dropout": 0.0,
    "mle_average": 0.0,
    "group_by_length": False,
    "remember_rewards": False,
    "repeat_penalty": 0.0,
}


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

    Without a reward, it returns the pretrained generator if the rounds made the NLL of held-out lines worse.
    """
    config, seed = with_options(SeqGAN, config, options), seed_or_drawn(seed)
    _check_reward(reward, config)
    check_new(run_dir, tensorboard=tensorboard)
    alerts = Alerts()
    corpus = read_corpus(text, config, seed=seed, alerts=alerts, encoding=encoding, column=column)
    training = GeneratorTraining(corpus, config, seed=seed, alerts=alerts, reward=reward, device=usable_device(device))
    settings = {"tensorboard": tensorboard, "reading": {"encoding": encoding, "column": column}}
    return _begin(training, run_dir, settings, progress, callback)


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
    config, seed = with_options(SeqGAN, config, options), seed_or_drawn(seed)
    if fixed := options.keys() & FIXED_BY_PRETRAINING:
        raise ConfigError(f"{min(fixed)} was fixed when the generator was pretrained. Leave it out.")
    checked("reward", reward, TextReward)
    check_new(run_dir, tensorboard=tensorboard)
    if not isinstance(generator, Generator):
        generator = load(RunFolder.open(generator, KIND), CPU).recommended
    corpus, device = generator.corpus, usable_device(device)
    config = with_options(SeqGAN, config, {**generator.model.shape, "tokens": corpus.vocabulary.unit, "mle_epochs": 0})
    training = GeneratorTraining(corpus, config, seed=seed, alerts=Alerts(), reward=reward, device=device)
    training.start_from(generator.model)
    return _begin(training, run_dir, {"tensorboard": tensorboard, "steered": True}, progress, callback)


def resume(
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
    with blaming_config(run):
        config, seed, had_reward = _saved_options(run), run.config["seed"], run.config["has_reward"]
        corpus = _saved_corpus(run) if text is None else _corpus_again(run, text)
    if had_reward and reward is None:
        raise ConfigError(
            f"{run.path} was trained with a reward, and a run saves no code. Give it again: "
            f"{resume_command(run)}, or reward= in Python."
        )
    if reward is not None and not had_reward:
        raise ConfigError(
            f"{run.path} was trained without a reward. Leave it out, or start a new run with: upswing text steer"
        )
    if run.config.get("steered") and not run.checkpoints():
        raise RunError(f"{run.path} has no checkpoint of the generator that it began with. Steer that one again.")
    if rounds is not None:
        config = dataclasses.replace(config, rounds=rounds)
    _check_reward(reward, config)
    device = usable_device(device or run.config.get("device", "cpu"))
    with blaming_config(run):
        training = GeneratorTraining(corpus, config, seed=seed, alerts=Alerts(), reward=reward, device=device)
    restore(run, training, announce=progress)
    played = training.done["adversarial"]
    if training.config.rounds < played:
        raise ConfigError(f"{run.path} has played {played:,} rounds already. rounds is the total: ask for more.")
    if text is not None:
        _keep_corpus(run, corpus)
    if progress and all(training.done[phase] >= training.total(phase) for phase in PHASES):
        notice(f"{run.path} has finished its {played:,} rounds. To go on, ask for more rounds.")
    if rounds is not None:
        run.update_config({"options": dataclasses.asdict(config)})
    return finish(training, run, progress=progress, callback=callback)


def load(run: RunFolder, device: torch.device, checkpoint: str = "last") -> Generator:
    """The generator of a run's `checkpoint`, by default its newest."""
    with blaming_config(run), torch.random.fork_rng(devices=[]):
        corpus, config, state = _saved_corpus(run), _saved_options(run), run.load(checkpoint)
        models = {name: LanguageModel(corpus, config) for name in ("generator", "pretrained")}
        for name, model in models.items():
            model.to(device).load_state_dict(state["networks"][name])
    findings = [Finding(**finding) for finding in state["findings"]]
    return _result(models["generator"], models["pretrained"], corpus, findings, run.config, run.path)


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
    hint = resume_command(run) if run and training.reward else None
    Loop(training, run, progress=progress, resume_hint=hint).run(*phases, callback=callback)
    settings, run_dir = (run.config, run.path) if run else (_choices(training), None)
    generator = _result(
        training.generator, training.pretrained, training.corpus, training.alerts.findings, settings, run_dir
    )
    if progress:
        notice(_comparison(generator, training))
    return generator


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
    settings = {
        "seed": training.seed,
        "has_reward": training.reward is not None,
        **_choices(training),
        **settings,
        "device": str(training.device),
        "corpus": corpus.digest,
        "options": dataclasses.asdict(config),
    }
    with create(run_dir, KIND, settings, {"corpus": _tree_of(corpus), "last": training.state()}) as run:
        if progress:
            notice(
                f"{len(corpus.train):,} lines to train on, {len(corpus.held_out):,} held out, "
                f"{len(corpus.vocabulary.tokens):,} different tokens, {config.cell.upper()} of {config.layers} x "
                f"{config.size}, seed {training.seed}." + (f" Saving to {run.path}." if run else "")
            )
        return finish(training, run, progress=progress, callback=callback)


def _choices(training: GeneratorTraining) -> dict[str, bool]:
    """Which of its two generators a new run gives. A saved run that lacks one of these gives the adversarial one."""
    return {"samples_better": training.reward is None, "returns_recommended": True}


def _result(
    adversarial: LanguageModel,
    pretrained: LanguageModel,
    corpus: Corpus,
    findings: Sequence[Finding],
    choices: Mapping[str, Any],
    run_dir: Path | None,
) -> Generator:
    generator = Generator(
        adversarial,
        corpus,
        pretrained=pretrained,
        findings=findings,
        run_dir=run_dir,
        recommends_better=choices.get("samples_better", False),
    )
    return generator.recommended if choices.get("returns_recommended") else generator


def _comparison(generator: Generator, training: GeneratorTraining) -> str:
    before, after = generator.pretrained.held_out_nll, generator.adversarial.held_out_nll
    if math.isnan(before):
        return "No lines were held out, so the generators cannot be compared. Give more lines, or raise held_out."
    epoch = f" (epoch {training.best_epoch:,})" if training.best_epoch else ""
    measured = f"Held-out NLL: {before:.4g} pretrained{epoch}"
    if not training.done["adversarial"]:
        return f"{measured}."
    better = generator.better.name
    aside = ", but the other has learnt your reward" if training.reward and better == "pretrained" else ""
    return f"{measured}, {after:.4g} adversarial. The {better} generator is better on unseen text{aside}."


def _check_reward(reward: Any, config: SeqGAN) -> None:
    checked("reward", reward, TextReward | None)
    if reward is None and config.discriminator == "none" and config.rounds != 0:
        raise ConfigError(
            "With no discriminator and no reward, the rounds have nothing to learn from. "
            "Give a reward, or set rounds to 0 for pretraining alone."
        )


def _saved_options(run: RunFolder) -> SeqGAN:
    return from_json(SeqGAN, {**FIRST_RELEASE, **run.config["options"]})


def _saved_corpus(run: RunFolder) -> Corpus:
    try:
        saved = run.load("corpus")
    except RunError as error:
        if run.config.get("steered"):
            raise
        advice = f"It held the training text. To mend it: upswing text resume {shlex.quote(str(run.path))} --data FILE"
        raise type(error)(f"{error} {advice}") from None
    return Corpus(Vocabulary(**saved["vocabulary"]), *(Sequences(**saved[name]) for name in SPLITS))


def _corpus_again(run: RunFolder, text: Lines) -> Corpus:
    """The run's corpus from the text that it was made of. `_keep_corpus` saves it."""
    corpus = read_corpus(
        text, _saved_options(run), seed=run.config["seed"], alerts=Alerts(), **run.config.get("reading", {})
    )
    if run.config.get("corpus", corpus.digest) != corpus.digest:
        raise DataError(f"That is not the text that {run.path} was trained on. Give the same file, unchanged.")
    return corpus


def _keep_corpus(run: RunFolder, corpus: Corpus) -> None:
    """Save it, unless the run has a whole one, which the first release gave no digest to check it against."""
    try:
        kept = _saved_corpus(run)
    except RunError:
        run.save(_tree_of(corpus), "corpus")
        return
    if kept.digest != corpus.digest:
        raise DataError(f"{run.path} has its training text, and that is another. Resume without it.")


def _tree_of(corpus: Corpus) -> dict[str, Any]:
    vocabulary = corpus.vocabulary
    splits = {name: {"ids": getattr(corpus, name).ids, "lengths": getattr(corpus, name).lengths} for name in SPLITS}
    return {"vocabulary": {"unit": vocabulary.unit, "capped": vocabulary.capped, "tokens": vocabulary.tokens}, **splits}
