"""What a text run keeps in its folder. Opening one reads JSON and tensors, and executes nothing.

config.json            the options, the seed, and whether there was a reward
checkpoints/corpus-*   the vocabulary, and the training and held-out lines as ids
checkpoints/last-*     both generators, the discriminator, the optimisers and the counters
"""

import dataclasses
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import torch

from upswing.base.findings import Finding
from upswing.config.fields import from_json
from upswing.config.text import SeqGAN
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.storage import DamagedError
from upswing.text.corpus import Corpus
from upswing.text.generator import Generator
from upswing.text.model import LanguageModel
from upswing.text.sequences import Sequences
from upswing.text.training import Training
from upswing.text.vocabulary import Vocabulary

KIND = "text"
SPLITS = ("train", "held_out")


def create_run(run_dir: str | PathLike[str], training: Training) -> RunFolder:
    corpus, vocabulary = training.corpus, training.corpus.vocabulary
    settings = {"seed": training.seed, "has_reward": training.reward is not None}
    run = RunFolder.create(run_dir, KIND, {**settings, "options": dataclasses.asdict(training.config)})
    splits = {name: {"ids": getattr(corpus, name).ids, "lengths": getattr(corpus, name).lengths} for name in SPLITS}
    words = {"unit": vocabulary.unit, "capped": vocabulary.capped, "tokens": vocabulary.tokens}
    run.save({"vocabulary": words, **splits}, "corpus")
    run.save(training.state())
    return run


def read_setup(run: RunFolder) -> tuple[Corpus, SeqGAN]:
    saved = run.load("corpus")
    corpus = Corpus(Vocabulary(**saved["vocabulary"]), *(Sequences(**saved[name]) for name in SPLITS))
    return corpus, from_json(SeqGAN, run.config["options"])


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


def load(run_dir: str | PathLike[str]) -> Generator:
    """The newest generator of a run, finished or not. Its `pretrained` is the one from before the rounds."""
    run = RunFolder.open(run_dir, KIND)
    with restoring(run.path), torch.random.fork_rng(devices=[]):
        (corpus, config), state = read_setup(run), run.load()
        models = {name: LanguageModel(corpus, config) for name in ("generator", "pretrained")}
        for name, model in models.items():
            model.load_state_dict(state["networks"][name])
    findings = [Finding(**finding) for finding in state["findings"]]
    pretrained = Generator(models["pretrained"], corpus, run_dir=run.path)
    return Generator(models["generator"], corpus, pretrained=pretrained, findings=findings, run_dir=run.path)
