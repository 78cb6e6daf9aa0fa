import itertools

import pytest
import torch

from upswing.text.seqgan.corpus import Corpus, Sequences, Vocabulary
from upswing.text.seqgan.model import LanguageModel
from upswing.text.seqgan.options import SeqGAN


@pytest.fixture
def make_model():
    """Random models over `words` tokens, with weights large enough that the context matters."""

    def make(words, longest, *, fixed=False, cell="lstm", seed=0):
        rows = [[1] * longest] if fixed else [[1] * longest, [1]]
        corpus = Corpus(Vocabulary([f"w{i}" for i in range(words)], "word"), Sequences.of(rows), Sequences.of([]))
        model = LanguageModel(corpus, SeqGAN(cell=cell, embedding_size=3, size=5))
        rng = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.8, generator=rng)
        return model

    return make


@pytest.fixture
def enumerate_all():
    """Every sequence that a model can write, `[longest, N]`, and its probability by plain softmaxes."""

    def every(model, temperature=1.0):
        words = range(1, model.output.out_features)
        lengths = range(model.shortest, model.longest + 1)
        rows = [row for length in lengths for row in itertools.product(words, repeat=length)]
        probabilities = []
        for row in rows:
            state, previous, probability = model.initial_state(1), 0, 1.0
            for t, token in enumerate((*row, 0)[: model.longest]):
                hidden, state = model.cell(model.embedding(torch.tensor([previous])), state)
                weights = (model.output(hidden)[0] / temperature).exp()
                probability = probability * weights[token] / weights[int(t < model.shortest) :].sum()
                previous = token
            probabilities.append(probability)
        tokens = torch.tensor([[*row, *[0] * (model.longest - len(row))] for row in rows]).T
        return tokens, torch.stack(probabilities)

    return every


@pytest.fixture(scope="session")
def lines():
    """A small grammar of 96 sentences, of three and six words."""
    subjects = [f"{article} {noun}" for article in ("a", "the") for noun in ("cat", "dog", "owl", "fox")]
    places = ("", " on the mat", " in a box", " by the door")
    return [f"{who} {verb}{where}" for who in subjects for verb in ("sits", "sleeps", "waits") for where in places]


@pytest.fixture(scope="session")
def small():
    return SeqGAN(
        embedding_size=8,
        size=16,
        batch_size=16,
        round_size=16,
        mle_epochs=2,
        mle_lr=0.03,
        discriminator_embedding_size=6,
        discriminator_size=5,
        discriminator_epochs=1,
        rounds=3,
        completions=2,
    )
