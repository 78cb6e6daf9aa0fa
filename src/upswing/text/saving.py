"""What a small generator's run keeps in its folder. Opening one reads JSON and tensors, and executes nothing.

config.json            the options, the seed, and whether there was a reward
checkpoints/corpus-*   the vocabulary, and the training and held-out lines as ids
checkpoints/last-*     both generators, the discriminator, the optimisers and the counters
"""

import dataclasses
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from upswing.base.errors import DataError, RunError
from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.base.settings import from_json
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.storage import DamagedError
from upswing.text.corpus import Corpus, Lines, read_corpus
from upswing.text.defaults import FIRST_RELEASE
from upswing.text.generator import Generator
from upswing.text.model import LanguageModel
from upswing.text.options import SeqGAN
from upswing.text.sequences import Sequences
from upswing.text.training import GeneratorTraining
from upswing.text.vocabulary import Vocabulary

KIND = "text"
SPLITS = ("train", "held_out")


def create_run(run_dir: str | PathLike[str], training: GeneratorTraining, settings: Mapping[str, Any]) -> RunFolder:
    has_reward = training.reward is not None
    config = {"seed": training.seed, "has_reward": has_reward, "samples_better": not has_reward, **settings}
    config |= {"device": str(training.device), "corpus": training.corpus.digest}
    checkpoints = {"corpus": _tree_of(training.corpus), "last": training.state()}
    return RunFolder.create(run_dir, KIND, {**config, "options": dataclasses.asdict(training.config)}, checkpoints)


def read_options(run: RunFolder) -> SeqGAN:
    return from_json(SeqGAN, {**FIRST_RELEASE, **run.config["options"]})


def saved_corpus(run: RunFolder) -> Corpus:
    try:
        saved = run.load("corpus")
    except RunError as error:
        advice = f"It held the training text. To mend it: upswing text resume {shlex.quote(str(run.path))} --data FILE"
        raise (error if run.config.get("steered") else type(error)(f"{error} {advice}")) from None
    return Corpus(Vocabulary(**saved["vocabulary"]), *(Sequences(**saved[name]) for name in SPLITS))


def corpus_again(run: RunFolder, text: Lines) -> Corpus:
    """The run's corpus from the text that it was made of. `keep_corpus` saves it."""
    corpus = read_corpus(
        text, read_options(run), seed=run.config["seed"], alerts=Alerts(), **run.config.get("reading", {})
    )
    if run.config.get("corpus", corpus.digest) != corpus.digest:
        raise DataError(f"That is not the text that {run.path} was trained on. Give the same file, unchanged.")
    return corpus


def keep_corpus(run: RunFolder, corpus: Corpus) -> None:
    """Save it, unless the run has a whole one, which the first release gave no digest to check it against."""
    try:
        kept = saved_corpus(run)
    except RunError:
        run.save(_tree_of(corpus), "corpus")
        return
    if kept.digest != corpus.digest:
        raise DataError(f"{run.path} has its training text, and that is another. Resume without it.")


def resume_with_reward(run: RunFolder) -> str:
    return f"upswing text resume {shlex.quote(str(run.path))} --reward MODULE:FUNCTION"


@contextmanager
def restoring(path: Path) -> Iterator[None]:
    """Checkpoints have checksums and `config.json` has none, so a mismatch points at that file."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        cause = textwrap.shorten(str(error), 150)
        raise DamagedError(
            f"{path / CONFIG} does not fit the run's checkpoints ({cause}). If it was edited, undo the edit."
        ) from error


def load_generator(run: RunFolder, device: torch.device, checkpoint: str = "last") -> Generator:
    """The newest generator of a run, finished or not. Its `pretrained` is the one from before the rounds."""
    with restoring(run.path), torch.random.fork_rng(devices=[]):
        corpus, config, state = saved_corpus(run), read_options(run), run.load(checkpoint)
        models = {name: LanguageModel(corpus, config) for name in ("generator", "pretrained")}
        for name, model in models.items():
            model.to(device).load_state_dict(state["networks"][name])
    return Generator(
        models["generator"],
        corpus,
        pretrained=Generator(models["pretrained"], corpus, run_dir=run.path),
        findings=[Finding(**finding) for finding in state["findings"]],
        run_dir=run.path,
        may_yield=run.config.get("samples_better", False),
    )


def _tree_of(corpus: Corpus) -> dict[str, Any]:
    vocabulary = corpus.vocabulary
    splits = {name: {"ids": getattr(corpus, name).ids, "lengths": getattr(corpus, name).lengths} for name in SPLITS}
    return {"vocabulary": {"unit": vocabulary.unit, "capped": vocabulary.capped, "tokens": vocabulary.tokens}, **splits}
