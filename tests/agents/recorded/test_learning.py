import functools
import gc
import shutil
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import upswing as up
from tests import toys
from tests.agents.recorded.episodes import Cue, cues, offline

FIXTURE = Path(__file__).parent / "format-1"
SPACES = {
    "boxes": (Box(-1, 1, (2, 3), np.float64), Box(np.float32([-2, 0]), np.float32([4, 1]))),
    "choices": (Discrete(300, start=-2), MultiDiscrete([2, 5], start=[1, -3])),
    "nests": (
        Dict(arm=Tuple((Box(-1, 1, (2,)), Discrete(3))), bits=MultiBinary(4)),
        Dict(grip=MultiBinary(2), move=Tuple((Discrete(3, start=1), Box(-3, 1, (2,))))),
    ),
    "images": (Dict(eye=Box(0, 255, (12, 10, 3), np.uint8), speed=Box(-1, 1, (1,))), Discrete(3)),
}


def played(env, episodes=4):
    return up.record(toys.trainer(env).agent(), env, episodes=episodes, seed=0)


@pytest.mark.parametrize(("objective", "score"), [(up.AWR(batches=16), 1), (up.Cloning(epochs=2), 0)])
def test_awr_beats_a_player_who_is_mostly_wrong_and_cloning_does_not(objective, score):
    trainer = offline(Cue, cues(500), objective, num_envs=32)
    trainer.train(4096)
    assert (trainer.steps, trainer.engine_name) == (4096, "native")
    assert up.evaluate(trainer.agent(), Cue, episodes=20).mean == score


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["gru", None])
def test_a_memory_learns_what_only_the_past_shows(memory):
    env, network = functools.partial(Cue, 5), up.Network(hidden=(16,), memory=memory)
    trainer = offline(env, cues(200, 5, right=1), up.Cloning(lr=0.01, epochs=2, minibatches=2), network, num_envs=16)
    trainer.train(4000)
    score = up.evaluate(trainer.agent(), env, episodes=50).mean
    assert score == 1 if memory else score < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["lstm", "gru", up.GTrXL(window=4), None], ids=str)
@pytest.mark.parametrize("objective", [up.AWR(batches=2, replay_steps=48, batch_size=16), None], ids=["awr", "cloning"])
def test_the_engines_agree_with_every_memory(objective, memory):
    data, network = played(toys.Random), up.Network(hidden=(8,), memory=memory)
    trainers = [offline(toys.Random, data, objective, network, engine=engine) for engine in ("auto", "torch")]
    first, second = (trainer.train(72) for trainer in trainers)
    assert first["log_likelihood"] == pytest.approx(second["log_likelihood"], rel=1e-3)
    assert first["value_loss"] == pytest.approx(second["value_loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("spaces", SPACES)
def test_every_space_goes_through_minari_unchanged(spaces, tmp_path):
    env = functools.partial(toys.Random, *SPACES[spaces])
    data = up.record(toys.trainer(env).agent(), env, tmp_path, episodes=3, seed=0)
    listed, filed = offline(env, data), offline(None, tmp_path)
    before = toys.weights(listed.policy)
    listed.train(48), filed.train(48)
    assert torch.equal(toys.weights(listed.policy), toys.weights(filed.policy))
    assert not torch.equal(before, toys.weights(listed.policy))


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_a_rollout_holds_what_playing_the_env_would_give(ending):
    """Counter's observation tells each step's place in its episode."""
    env, network = functools.partial(toys.Counter, 3, ending), up.Network(previous_action=True, previous_reward=True)
    data = [episode | {"actions": np.array([1, 0, 1])} for episode in played(env)]
    rollout = offline(env, data, network=network)._state.source.collect()
    layout, shown = rollout.observations, rollout.obs[:8]
    age = shown[..., layout.real][..., 0].astype(int)
    assert np.array_equal(age[1:], (age[:-1] + 1) % 3)
    assert np.array_equal(rollout.start[:8], age == 0)
    assert np.array_equal(getattr(rollout, ending), age == 2)
    assert (rollout.terminated | rollout.truncated).sum() == (age == 2).sum()
    assert np.array_equal(rollout.action[..., 0], np.array([1, 0, 1])[age])
    assert np.array_equal(shown[..., layout.previous_choices][..., 0], np.array([-1, 1, 0])[age])
    assert np.array_equal(shown[..., layout.previous_reward][..., 0], age > 0)
    assert (rollout.obs[9:][rollout.truncated][:, layout.real][:, 0] == 3).all()


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("truncated", 2)])
def test_only_an_episode_that_was_cut_short_has_a_future(ending, value):
    flags = {"terminations": [ending == "terminated"], "truncations": [ending == "truncated"]}
    episode = {"observations": [[0.5], [0.5]], "actions": [0], "rewards": [1.0], **flags}
    trainer = offline(Cue, [episode], up.Cloning(gamma=0.5, lr=0.01, normalize_returns=False, epochs=2, minibatches=2))
    trainer.train(1500)
    assert trainer.policy.distribution(np.float32([[0.5]]))[1].item() == pytest.approx(value, abs=0.05)


def test_cloned_actions_come_back_in_the_envs_own_units():
    env = functools.partial(toys.Random, action_space=Box(np.float32([10, -3]), np.float32([20, 1])))
    data = [episode | {"actions": np.tile([18.0, -2.5], (5, 1))} for episode in played(env)]
    trainer = offline(env, data, up.Cloning(lr=0.003, epochs=2, minibatches=1))
    trainer.train(2400)
    assert trainer.agent().act(np.zeros(3, np.float32)) == pytest.approx([18, -2.5], abs=0.2)


@pytest.mark.parametrize("source", ["obs", "info", "method"])
def test_masks_are_recorded_and_learnt_under(source, tmp_path):
    env = functools.partial(toys.Masked, source)
    up.record(toys.trainer(env).agent(), env, tmp_path, episodes=4, seed=0)
    assert offline(None, tmp_path).step()["log_likelihood"] == pytest.approx(0, abs=1e-6)  # One action is legal.


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "lstm"])
def test_resuming_is_exact_and_needs_the_same_episodes(memory, tmp_path):
    data, objective, network = cues(30, 5), up.AWR(batches=2, replay_steps=48), up.Network(memory=memory)
    whole = offline(Cue, data, objective, network)
    whole.train(120)
    offline(Cue, data, objective, network, run_dir=tmp_path).train(
        120, callback=lambda metrics: metrics["updates"] == 2
    )
    with pytest.raises(up.UpswingError, match="Give them again"):
        up.Trainer.resume(tmp_path)
    with pytest.raises(up.UpswingError, match="not those that this run has learnt from"):
        up.Trainer.resume(tmp_path, data=data[1:])
    resumed = up.Trainer.resume(tmp_path, data=data, progress=False)
    resumed.train()
    assert torch.equal(toys.weights(resumed.policy), toys.weights(whole.policy))


@pytest.mark.slow
def test_init_from_goes_on_online(tmp_path):
    offline(Cue, cues(200, right=1), up.Cloning(lr=0.01), run_dir=tmp_path, num_envs=16).train(512)
    warm, cold = (toys.trainer(Cue, num_envs=16, init_from=start).step()["return"] for start in (tmp_path, None))
    assert warm > 0.95 > 0.7 > cold


def test_the_env_is_played_only_to_evaluate():
    class Unplayable(Cue):
        def step(self, action):
            raise AssertionError

    assert "return" not in offline(Unplayable, cues(9)).train(48)
    assert "eval_return" in offline(Cue, cues(9), eval_every=24).train(48)


def test_the_episodes_are_kept_in_less_than_their_own_size_and_left_as_they_were():
    data = cues(100, 5000)
    size = sum(array.nbytes for episode in data for array in episode.values())
    for array in (array for episode in data for array in episode.values()):
        array.flags.writeable = False
    offline(Cue, cues(3)).step()
    tracemalloc.start()
    offline(Cue, data).step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size


def test_a_saved_run_acts_and_resumes_as_it_did(tmp_path):
    """`format-1` is the first run of its kind. Every later release must open it, so never write it again."""
    assert up.load(FIXTURE).probabilities(np.float32([1]))[1] == pytest.approx(0.376282, abs=1e-5)
    data = cues(8, 3)
    trainer = up.Trainer.resume(shutil.copytree(FIXTURE, tmp_path / "run"), data=data, progress=False)
    assert (trainer.steps, type(trainer.objective)) == (24, up.Cloning)
    assert trainer.train()["log_likelihood"] == pytest.approx(-0.65478, rel=1e-3)


@pytest.mark.slow
def test_the_trainer_lets_go_of_a_list():
    data = cues(3)
    rewards, trainer = weakref.ref(data[0]["rewards"]), offline(Cue, data)
    del data
    gc.collect()
    assert rewards() is None and trainer.step()["steps"] == 24
