import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from upswing import UpswingError
from upswing.text import bleu, self_bleu

# Few tokens make repeats, ties and clipping common. Empty and very short sentences are included.
sentence = st.lists(st.sampled_from("abcd"), max_size=9)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def nltk_mean(pairs):
    weights, smoothing = [(1 / n,) * n for n in range(1, 6)], SmoothingFunction().method1
    scores = [sentence_bleu(references, sample, weights, smoothing) for sample, references in pairs]
    return dict(enumerate(np.mean(scores, axis=0), start=1))


@quick
@given(st.lists(sentence, min_size=1, max_size=5), st.lists(sentence, min_size=1, max_size=7))
def test_bleu_equals_nltk(samples, references):
    expected = nltk_mean((sample, references) for sample in samples)
    assert bleu(samples, references) == pytest.approx(expected, abs=1e-12)


@quick
@given(st.lists(sentence, min_size=2, max_size=7))
def test_self_bleu_equals_nltk(samples):
    expected = nltk_mean((sample, samples[:i] + samples[i + 1 :]) for i, sample in enumerate(samples))
    assert self_bleu(samples) == pytest.approx(expected, abs=1e-12)


def test_a_sample_is_not_its_own_reference_but_its_twin_is():
    assert self_bleu([list("abcde"), list("vwxyz")])[2] == 0
    assert self_bleu([list("abcde"), list("abcde")])[5] == 1


def test_untokenised_or_too_few_sentences_are_refused():
    with pytest.raises(UpswingError, match="lists of tokens"):
        bleu(["a cat"], [["a", "cat"]])
    with pytest.raises(UpswingError, match="2 or more samples"):
        self_bleu([["a"]])
