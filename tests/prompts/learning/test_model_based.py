from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.prompts.toys import QUICK, mean_reward, quick_fit
from upswing.base.errors import UpswingWarning
from upswing.prompts import Example
from upswing.prompts.data.pool import Pool, Splits
from upswing.prompts.learning.model_based import RewardPredictor

QUESTIONS, EXAMPLES, KINDS = 90, 14, 7


def observations(shots, reward, count=150):
    """Embeddings that tell nothing, and random calls."""
    generator = torch.Generator().manual_seed(0)
    pool, questions = ([Example(f"{n}{i}", f"k{i % KINDS}") for i in range(n)] for n in (EXAMPLES, QUESTIONS))
    vectors = normalize(torch.randn(EXAMPLES + QUESTIONS, 11, generator=generator)).split([EXAMPLES, QUESTIONS])
    splits = Splits(Pool(pool), vectors[0], questions, vectors[1], {"train": QUESTIONS, "dev": 0, "test": 0})
    picks = torch.rand(count, EXAMPLES, generator=generator).argsort(1)[:, :shots]
    calls = torch.cat([torch.randint(QUESTIONS // 2, (count, 1), generator=generator), picks], dim=1)
    predictor, results = RewardPredictor(splits, shots), reward(calls).double()
    predictor.tune(calls, results)
    return predictor, calls, results


@pytest.mark.parametrize(
    ("reward", "best"),
    [
        (lambda calls: calls[:, 0] % KINDS == calls[:, 1] % KINDS, lambda q, picks: picks % KINDS == q % KINDS),
        (lambda calls: calls[:, 1] == 9, lambda q, picks: picks == 9),
    ],
    ids=["the same output", "one example"],
)
def test_a_rule_carries_over_to_questions_that_were_never_asked(reward, best):
    predictor, calls, results = observations(1, reward)
    numbers, values = predictor.gains(calls, results)
    assert best(numbers, values[:, 0].argmax(1))[QUESTIONS // 2 :].all()


@pytest.mark.parametrize("shots", [1, 3])
def test_gains_differ_as_the_plain_posterior_mean_does(shots):
    predictor, calls, results = observations(shots, lambda calls: (calls * torch.arange(1, shots + 2)).sum(1) % 5)
    asked = torch.tensor([[3, 1, 5, 8], [3, 12, 0, 5]])[:, : 1 + shots]
    covariance = torch.tensordot(predictor.state()["variances"], predictor._terms(torch.cat([asked, calls])), 1)
    targets = ((results - results.mean()) / results.std(correction=0)).float()
    plain = covariance[:2, 2:] @ torch.linalg.solve(covariance[2:, 2:], targets)
    summed = predictor.gains(calls, results).values[3, torch.arange(shots), asked[:, 1:]].sum(1)
    assert float(summed[0] - summed[1]) == pytest.approx(float(plain[0] - plain[1]), rel=0.01)


@pytest.mark.slow
def test_model_based_episodes_teach_what_the_calls_alone_cannot():
    centres = np.random.default_rng(0).normal(size=(2, 20, 16))
    pool, train, test = (
        [Example(f"{name} {i}", str(i % 20)) for i in range(count)]
        for name, count in {"pool": 20, "train": 200, "test": 40}.items()
    )

    def encoder(texts):
        """An example's embedding is nowhere near those of its questions."""
        return np.array([centres[int(text.startswith("pool")), int(text.split()[1]) % 20] for text in texts])

    def copied(question, shots):
        return question.output == shots[0].output

    def accuracy(**changes):
        learning = replace(QUICK, train_calls=128, rank=16, **changes)
        return mean_reward(quick_fit(copied, pool, train, encoder=encoder, learning=learning), copied, test)

    assert accuracy() > 0.9 > 0.5 > accuracy(imagined=0)


@pytest.mark.slow
def test_words_tell_apart_what_the_encoder_cannot():
    pool = [Example("first", "a"), Example("second", "b")]
    train, test = (
        [Example(f"{word} is number {i}", label) for i in numbers for word, label in [("who", "a"), ("where", "b")]]
        for numbers in (range(12), range(20, 25))
    )

    def encoder(texts):
        return [[text.startswith("first"), text.startswith("second"), "number" in text] for text in texts]

    def copied(question, shots):
        return question.output == shots[0].output

    def accuracy(**changes):
        return mean_reward(
            quick_fit(copied, pool, train, encoder=encoder, learning=replace(QUICK, **changes)), copied, test
        )

    assert accuracy() == 1
    with pytest.warns(UpswingWarning, match="collapse"):
        assert accuracy(phrases=0) == 0.5
