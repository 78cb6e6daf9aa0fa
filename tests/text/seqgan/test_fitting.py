import json
import math

import numpy as np
import pytest
import torch

from upswing import UpswingWarning, text
from upswing.base.errors import ConfigError, GuardError, RunError
from upswing.runs import loop
from upswing.runs.folder import RunFolder
from upswing.text.seqgan.training import GeneratorTraining

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")


@pytest.fixture
def fit(lines, small):
    return lambda **options: text.fit(lines, small, **{"seed": 0, "progress": False, **options}).adversarial


def owls(sentence):
    return "owl" in sentence.split()


def share(check, generator):
    return np.mean([check(sentence) for sentence in generator.sample(500, seed=0)])


def codes(generator):
    return {finding.code for finding in generator.findings}


def same(first, second):
    return all(map(torch.equal, first.model.parameters(), second.model.parameters()))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_pretraining_learns_the_grammar(fit, lines, cell):
    assert share(lines.__contains__, fit(cell=cell, mle_epochs=25, patience=0, rounds=0)) > 0.85
    assert share(lines.__contains__, fit(cell=cell, mle_epochs=0, rounds=0)) < 0.05


def test_pretraining_stops_and_goes_back_to_its_best_epoch(small, tmp_path):
    noise = [" ".join(row) for row in np.random.default_rng(0).choice(list("abcdefgh"), (40, 6))]
    options = {"mle_epochs": 99, "held_out": 0.5, "rounds": 0, "seed": 0, "progress": False}
    generator = text.fit(noise, small, run_dir=tmp_path, **options)
    nll = [line["held_out_nll"] for line in RunFolder.open(tmp_path).metrics()]
    best = int(np.argmin(nll)) + 1
    assert len(nll) == best + small.patience
    assert same(generator, text.fit(noise, small, **options | {"mle_epochs": best, "patience": 0}))
    assert same(generator, generator.pretrained)


@pytest.mark.slow
@pytest.mark.parametrize("discriminator", ["cnn", "gru"])
def test_the_discriminator_alone_teaches_grammar(fit, lines, discriminator):
    options = {"discriminator_lr": 0.02, "discriminator_epochs": 4, "discriminator_steps": 1, "lr": 0.01}
    generator = fit(discriminator=discriminator, mle_epochs=4, rounds=50, batch_size=32, round_size=32, **options)
    assert share(lines.__contains__, generator) > share(lines.__contains__, generator.pretrained) + 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"completions": 0},
        {"completion_lag": 0.8},
        {"discriminator": "cnn"},
        {"batched_reward": True, "reward": lambda texts: torch.tensor([owls(each) for each in texts])},
    ],
    ids=["no completions", "lagged", "with a discriminator", "batched"],
)
def test_any_reward_steers_the_generator(fit, options):
    generator = fit(**{"reward": owls, "discriminator": "none", "mle_epochs": 6, "rounds": 30, "lr": 0.02, **options})
    assert share(owls, generator) > 0.75 > 0.4 > share(owls, generator.pretrained)


@pytest.mark.slow
def test_the_completion_policy_lags(fit, tmp_path):
    fit(completion_lag=0.8, rounds=1, lr=0.1, run_dir=tmp_path)
    networks = RunFolder.open(tmp_path).load()["networks"]
    for name, lagged in networks["lagged"].items():
        torch.testing.assert_close(lagged, 0.8 * networks["pretrained"][name] + 0.2 * networks["generator"][name])
    assert not same(fit(completion_lag=0.8, lr=0.1), fit(lr=0.1))


@pytest.mark.slow
def test_collapse_is_reported_and_either_penalty_prevents_it(fit, lines):
    def like_one_line(sentence):
        return np.mean([a == b for a, b in zip([*sentence.split(), "", ""], ["a", "cat", "sits"], strict=False)])

    options = {"reward": like_one_line, "discriminator": "none", "mle_epochs": 10, "rounds": 60, "lr": 0.02}
    free = fit(**options)
    assert "collapse" in codes(free)
    for anchor in ("kl_weight", "likelihood_weight"):
        held = fit(**options, **{anchor: 0.5})
        assert "collapse" not in codes(held)
        assert held.nll(lines) < 0.75 * free.nll(lines)


@pytest.mark.parametrize("discriminator", ["none", "cnn"])
def test_a_constant_reward_is_reported(fit, discriminator):
    with pytest.warns(UpswingWarning, match="reward is 0.3 for all .* carries no information"):
        assert "constant-reward" in codes(fit(reward=lambda _: 0.3, discriminator=discriminator))


def test_a_saturated_discriminator_is_reported_and_a_sound_run_is_silent(fit):
    assert codes(fit(mle_epochs=0, discriminator_epochs=25, discriminator_lr=0.03)) == {"saturated-discriminator"}
    assert not codes(fit(mle_epochs=10, reward=len))


@pytest.mark.parametrize(
    ("reward", "batched", "error", "cause"),
    [
        (lambda _: math.nan, False, GuardError, "The reward is nan for '"),
        (lambda _: None, False, ConfigError, "returned None"),
        (lambda _: "1", False, ConfigError, "one number"),
        (lambda _: 1.0, True, ConfigError, "one number for each"),
        (lambda _: 1 / 0, False, ZeroDivisionError, "The reward raised this on '"),
        ("owls", False, ConfigError, "must be a callable"),
    ],
)
def test_a_faulty_reward_fails_before_any_training(fit, tmp_path, reward, batched, error, cause):
    with pytest.raises(error, match=cause):
        fit(reward=reward, batched_reward=batched, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"round": 3}, "no option 'round'"),
        ({"discriminator": "none"}, "nothing to learn"),
        ({"widths": ()}, "empty"),
        ({"tensorboard": True}, "needs a run_dir"),
    ],
)
def test_options_that_cannot_work_are_refused(fit, options, cause):
    with pytest.raises(ConfigError, match=cause):
        fit(**options)


@pytest.mark.parametrize("corpus", [["a"], ["a b"], ["a", "b c"]])
def test_the_smallest_corpora_train(small, corpus):
    samples = text.fit(corpus, small, seed=0, progress=False).sample(20, seed=0)
    assert all(samples) and set(" ".join(samples).split()) <= set("abc")


@pytest.mark.slow
def test_the_seed_decides_everything_and_torchs_own_is_left_alone(fit, tmp_path):
    before = torch.get_rng_state()
    drawn = fit(seed=None, run_dir=tmp_path)
    seed = RunFolder.open(tmp_path).config["seed"]
    assert same(text.load(tmp_path).adversarial, fit(seed=seed))
    assert not same(drawn, fit(seed=seed + 1))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
@pytest.mark.parametrize(("stop_at", "save_period"), [(1, 0), (2, 0), (4, 0), (5, 0), (7, 0), (7, math.inf)])
def test_a_stopped_run_resumes_bit_for_bit(fit, tmp_path, monkeypatch, stop_at, save_period):
    options = {"discriminator_epochs": 2, "completion_lag": 0.5, "kl_weight": 0.1, "likelihood_weight": 0.1}
    options |= {"discriminator": "cnn", "layers": 2, "generator_dropout": 0.2}
    fit(run_dir=tmp_path / "whole", reward=len, **options)

    def advance(training, phase, advance=GeneratorTraining.advance):
        if sum(training.done.values()) + 1 == stop_at:
            raise KeyboardInterrupt
        return advance(training, phase)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GeneratorTraining, "advance", advance)
        patch.setattr(loop, "SAVE_PERIOD", save_period)
        fit(run_dir=tmp_path / "cut", reward=len, **options)
    text.resume(tmp_path / "cut", reward=len, progress=False)

    whole, cut = RunFolder.open(tmp_path / "whole"), RunFolder.open(tmp_path / "cut")
    torch.testing.assert_close(cut.load()["networks"], whole.load()["networks"], atol=0, rtol=0)
    assert [line | {"seconds": 0} for line in cut.metrics()] == [line | {"seconds": 0} for line in whole.metrics()]


@pytest.mark.slow
def test_more_rounds_later_equal_more_rounds_at_first(fit, tmp_path):
    fit(rounds=0, run_dir=tmp_path)
    text.resume(tmp_path, rounds=2, progress=False)
    assert same(text.resume(tmp_path, rounds=4, progress=False).adversarial, fit(rounds=4))
    with pytest.raises(ConfigError, match="4 rounds already"):
        text.resume(tmp_path, rounds=3)


def test_a_run_needs_its_reward_again_only_to_resume(fit, tmp_path):
    generator = fit(reward=owls, run_dir=tmp_path)
    assert "owls" not in (tmp_path / "config.json").read_text()
    loaded = text.load(tmp_path)
    assert same(loaded, generator) and same(loaded.pretrained, generator.pretrained)
    assert not same(loaded, loaded.pretrained)
    with pytest.raises(ConfigError, match="--reward MODULE:FUNCTION"):
        text.resume(tmp_path)


def test_a_run_is_never_overwritten_and_an_edited_one_is_named(fit, tmp_path):
    fit(run_dir=tmp_path)
    with pytest.raises(RunError, match="never overwritten"):
        fit(run_dir=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["options"]["size"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    for opener in (text.load, text.resume):
        with pytest.raises(RunError, match=r"config\.json is damaged, or does not fit"):
            opener(tmp_path)
