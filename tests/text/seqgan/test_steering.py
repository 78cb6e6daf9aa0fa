"""The small generator's defaults, its own rewards, and the choice between its two generators."""

import dataclasses
import errno
import itertools
import json
import os
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
import torch

from upswing import cli, text
from upswing.base.errors import ConfigError, DataError, RunError
from upswing.runs.folder import RunFolder
from upswing.text.seqgan.options import SeqGAN, with_defaults
from upswing.text.seqgan.rewards import UserReward

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")


@pytest.fixture(scope="module")
def run(lines, small, tmp_path_factory):
    path = tmp_path_factory.mktemp("pretrained")
    text.fit(lines, small, mle_epochs=10, rounds=0, held_out=0.2, seed=0, run_dir=path, progress=False)
    return path


def owls(sentence):
    return "owl" in sentence.split()


def share(check, generator):
    return np.mean([check(sentence) for sentence in generator.sample(500, seed=0)])


def same(first, second):
    return all(map(torch.equal, first.model.parameters(), second.model.parameters()))


def text_of(lines, length, words):
    return {"lines": lines, "tokens": lines * (length + 1), "vocabulary": words + 1}


def test_the_model_grows_with_the_text_unless_its_size_is_given():
    def shape(corpus, **options):
        config = with_defaults(SeqGAN(**options), **corpus, has_reward=False)
        return config.layers, config.size, config.generator_dropout

    molecules = text_of(9500, 31, 30)
    assert shape(text_of(100, 5, 30)) == (1, 64, 0)
    assert shape(text_of(9500, 10, 5000)) == (1, 128, 0.3)
    assert shape(molecules) == (2, 192, 0.1)
    assert shape(molecules, size=32) == (1, 32, 0)


def test_completions_are_the_default_only_where_they_are_quick():
    def completions(corpus, has_reward=False, **options):
        return with_defaults(SeqGAN(**options), **corpus, has_reward=has_reward).completions

    short, long = text_of(100, 5, 30), text_of(9500, 31, 30)
    assert (completions(short), completions(short, has_reward=True)) == (4, 0)
    assert (completions(long), completions(long, completions=2)) == (0, 2)


def test_dropout_is_for_pretraining_alone(lines, small):
    plain, dropped = (
        text.fit(lines, small, layers=2, generator_dropout=rate, rounds=0, seed=0, progress=False) for rate in (0, 0.5)
    )
    assert not same(plain, dropped)
    assert dropped.nll(lines) == dropped.nll(lines)


@pytest.mark.slow
def test_a_saved_generator_is_steered_without_pretraining_and_seldom_asks_about_a_text_again(run, tmp_path):
    asked = Counter()

    def reward(sentence):
        asked[sentence] += 1
        return owls(sentence)

    steered = text.steer(run, reward, rounds=30, lr=0.02, seed=0, run_dir=tmp_path, progress=False)
    assert share(owls, steered) > 0.8 > 0.4 > share(owls, steered.pretrained)
    assert same(steered.pretrained, text.load(run))
    assert {line["phase"] for line in RunFolder.open(tmp_path).metrics()} == {"adversarial"}
    assert np.median(list(asked.values())) == 1 and max(asked.values()) <= 5  # At uses 1, 4, 16, 64 and 256.
    assert steered.better is steered.pretrained and same(text.load(tmp_path).recommended, steered)
    longer = text.steer(run, owls, rounds=32, lr=0.02, seed=0, progress=False)
    assert same(text.resume(tmp_path, reward=owls, rounds=32, progress=False), longer)
    with pytest.raises(ConfigError, match="size was fixed"):
        text.steer(run, owls, size=8)


def test_the_default_kl_and_repeat_penalties_follow_the_rewards_scale(run):
    plain, scaled = (
        text.steer(run, lambda each, by=by: by * owls(each), rounds=20, lr=0.01, seed=0, progress=False)
        for by in (1, 0.01)
    )
    free = text.steer(run, owls, rounds=20, lr=0.01, kl_weight=0, repeat_penalty=0, seed=0, progress=False)
    assert abs(plain.held_out_nll - scaled.held_out_nll) < 0.2 * abs(plain.held_out_nll - free.held_out_nll)


def test_a_random_reward_is_not_frozen_and_a_fixed_one_is_remembered():
    rng, asked = np.random.default_rng(0), []
    coin = UserReward(lambda _: rng.random() < 0.5, SeqGAN())
    assert np.mean([coin(["a", "b"]).tolist() for _ in range(1000)], axis=0) == pytest.approx([0.5, 0.5], abs=0.1)
    fixed = UserReward(lambda each: asked.append(each) or len(each), SeqGAN())
    assert all(fixed(["a", "bb"]).tolist() == [1, 2] for _ in range(100))
    assert asked == ["a", "bb"] * 4


def test_only_a_text_that_is_written_too_often_is_penalised():
    texts = ["rare"] * 4 + ["common"] * 4 + ["new"]
    log_prob = torch.tensor([1e-6] * 4 + [0.5] * 4 + [1e-6]).log()
    rewards = torch.arange(9.0).double()
    penalty = UserReward(len, SeqGAN(repeat_penalty=2)).repeat_penalties(texts, rewards, log_prob)
    assert penalty.tolist() == pytest.approx([2 * rewards.std().item() * np.log(4)] * 4 + [0] * 5, abs=1e-3)


@pytest.mark.slow
def test_the_dense_discriminator_teaches_grammar(lines, small):
    options = {"discriminator_lr": 0.02, "discriminator_epochs": 4, "lr": 0.01, "batch_size": 32, "round_size": 64}
    config = dataclasses.replace(small, discriminator="generator", completions=None, mle_epochs=4, rounds=40, **options)
    generator = text.fit(lines, config, seed=0, progress=False).adversarial
    assert share(lines.__contains__, generator) > share(lines.__contains__, generator.pretrained) + 0.2


def test_without_a_reward_the_better_generator_is_the_result(lines, small, tmp_path):
    def fit(**options):
        return text.fit(lines, small, held_out=0.2, seed=0, progress=False, **options)

    spoilt = fit(lr=0.5, run_dir=tmp_path)
    for result in (spoilt, text.load(tmp_path), text.resume(tmp_path, progress=False)):
        assert result is result.pretrained and same(result, spoilt)
        assert result.held_out_nll < result.adversarial.held_out_nll
    curves = text.compare(spoilt, lines, temperatures=[1], samples=5)
    assert curves["adversarial"][0].nll == spoilt.adversarial.nll(lines) != curves["pretrained"][0].nll

    improved = fit(mle_epochs=0, likelihood_weight=10, lr=0.01)
    assert improved is improved.adversarial and improved.held_out_nll < improved.pretrained.held_out_nll
    rewarded = fit(lr=0.5, reward=owls)
    assert rewarded is rewarded.adversarial and rewarded.better is rewarded.pretrained

    config = json.loads((tmp_path / "config.json").read_text())
    del config["returns_recommended"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    older = text.load(tmp_path)
    assert same(older, spoilt.adversarial) and same(older.recommended, spoilt)


def test_the_command_names_the_better_generator_and_samples_from_it(run, tmp_path, capsys):
    def samples(*flags):
        assert cli.main(["text", "sample", str(path), "--seed", "0", *flags]) == 0
        return capsys.readouterr().out

    path = shutil.copytree(run, tmp_path / "run")
    folder = RunFolder.open(path)
    folder.update_config({"options": folder.config["options"] | {"lr": 0.5}})
    folder.release()
    assert cli.main(["text", "resume", str(path), "--rounds", "3"]) == 0
    assert "The pretrained generator is better" in capsys.readouterr().err
    assert samples() == samples("--pretrained") != samples("--adversarial")


@pytest.mark.slow
def test_a_signal_waits_for_the_epoch_and_saves_it(lines, small, tmp_path):
    def interrupt(metrics):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        text.fit(lines, small, seed=0, run_dir=tmp_path, progress=False, tensorboard=True, callback=interrupt)
    assert RunFolder.open(tmp_path).load()["done"]["pretraining"] == 1
    assert same(
        text.resume(tmp_path, progress=False).adversarial, text.fit(lines, small, seed=0, progress=False).adversarial
    )
    assert {"updates", "seconds", "lr", "policy_loss", "entropy", "kl", "grad_norm"} < {
        *RunFolder.open(tmp_path).metrics()[-1]
    }
    assert any((tmp_path / "tensorboard").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("writes", range(0, 11, 2))
def test_after_a_full_disk_the_run_starts_again_or_resumes(lines, small, tmp_path, monkeypatch, writes):
    def fit(**options):
        return text.fit(lines, small, mle_epochs=1, rounds=0, seed=0, progress=False, **options)

    def fsync(_):
        if next(written) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    written = itertools.count()
    with monkeypatch.context() as disk, pytest.raises(RunError, match="No space"):
        disk.setattr(os, "fsync", fsync)
        fit(run_dir=tmp_path)
    was_made = (tmp_path / "config.json").exists()
    assert same(text.resume(tmp_path, progress=False) if was_made else fit(run_dir=tmp_path), fit())


def test_a_run_that_lost_its_text_takes_it_again(run, lines, tmp_path):
    path = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(RunFolder.open(path).checkpoints("corpus")[0])
    with pytest.raises(RunError, match="--data FILE"):
        text.resume(path)
    with pytest.raises(DataError, match="not the text"):
        text.resume(path, data=lines[1:])
    text.resume(path, data=lines, progress=False)
    assert same(text.load(path), text.load(run))


@pytest.mark.cuda
@pytest.mark.parametrize("discriminator", ["cnn", "gru", "generator"])
def test_it_learns_on_cuda_and_opens_on_a_cpu(lines, small, tmp_path, discriminator):
    options = {"discriminator": discriminator, "layers": 2, "mle_epochs": 8, "rounds": 30, "lr": 0.02, "seed": 0}
    generator = text.fit(lines, small, reward=owls, reward_weight=5, device="cuda", run_dir=tmp_path, **options)
    assert generator.model.output.weight.is_cuda and share(owls, generator) > 0.6
    assert text.load(tmp_path).nll(lines) == pytest.approx(generator.nll(lines), rel=1e-2)
