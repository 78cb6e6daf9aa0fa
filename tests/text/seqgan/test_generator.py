import math

import pytest

from upswing import text
from upswing.base.errors import ConfigError


@pytest.fixture(scope="module")
def generator(lines, small):
    return text.fit(lines, small, mle_epochs=15, held_out=0, lr=0.01, seed=0, progress=False)


def test_a_seed_repeats_samples(generator):
    assert generator.sample(30, seed=1) == generator.sample(30, seed=1) != generator.sample(30, seed=2)
    assert generator.sample(0) == []


def test_temperature_and_top_k_narrow_the_samples(generator):
    def kinds(**options):
        return len(set(generator.sample(300, seed=0, **options)))

    assert kinds(temperature=2) > kinds() > kinds(top_k=2) > kinds(top_k=1) == kinds(temperature=0) == 1


def test_samples_begin_with_the_prefix(generator, lines, small):
    assert all(sample.startswith("the owl") for sample in generator.sample(50, prefix=" the\towl", seed=0))
    letters = text.fit(lines, small, tokens="char", mle_epochs=1, rounds=0, seed=0, progress=False)
    assert all(sample.startswith("the ") for sample in letters.sample(50, prefix="the ", seed=0))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prefix": "the emu"}, "'emu'"),
        ({"prefix": "a " * 7}, "at most 6"),
        ({"temperature": -1}, "temperature must be at least 0"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"n": 2.5}, "whole number"),
    ],
)
def test_bad_requests_are_named(generator, options, cause):
    with pytest.raises(ConfigError, match=cause):
        generator.sample(**options)


def test_nll_is_per_token_with_the_end_and_matches_how_often_a_line_is_sampled(generator):
    frequency = generator.sample(20_000, seed=0).count("a cat sits") / 20_000
    assert math.exp(-4 * generator.nll(["a cat sits"])) == pytest.approx(frequency, rel=0.3)


def test_what_cannot_be_written_is_left_out_and_counted(generator):
    lines = ["a cat sits", "a a a a a a a"]
    assert generator.nll(lines) == generator.nll(lines[:1])
    assert generator.coverage(lines) == 3 / 10
    assert generator.coverage(["an emu sits"]) == 1 / 3
    assert math.isfinite(generator.nll(["an emu sits"]))


def test_copies_are_whole_training_lines(generator):
    assert generator.copied(["a cat sits", "a  cat sits", "a cat", "a cat sits on", "an emu"]) == 2 / 5


def test_both_generators_are_scored_on_their_own_samples(generator, lines, tmp_path):
    curves = text.compare(generator, lines[::2], temperatures=(0.5, 1.5), samples=80, seed=3)
    for name, each in (("pretrained", generator.pretrained), ("adversarial", generator)):
        cold, hot = curves[name]
        samples = each.sample(80, temperature=1.5, seed=3)
        assert hot.bleu == text.bleu([s.split() for s in samples], [line.split() for line in lines[::2]])
        assert hot.copied == sum(sample in lines for sample in samples) / 80
        assert cold.copied > hot.copied and cold.distinct < hot.distinct
    assert curves["pretrained"][0].nll != curves["adversarial"][0].nll

    text.plot(curves, tmp_path / "plots" / "curves.svg")
    assert all(name in (tmp_path / "plots" / "curves.svg").read_text() for name in curves)
    with pytest.raises(ConfigError, match=r"\.png"):
        text.plot(curves, tmp_path / "curves.txt")
