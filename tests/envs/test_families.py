"""Standard tasks start from their ids, and keep the spaces that they had where they needed no preparation."""

import json
import sys
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from PIL import Image

import upswing as up
from tests import toys
from upswing.base.errors import EnvError
from upswing.cli import main
from upswing.envs.families import catalog as families
from upswing.envs.families.minigrid import WORDS, words_of
from upswing.envs.making import make_env, make_envs
from upswing.envs.preparation import Preparation
from upswing.training.presets import FAMILY_PRESETS, preset_for

TINY = {"num_envs": 2, "rollout_steps": 8, "engine": "torch"}


@pytest.mark.parametrize(
    ("id", "family"),
    [
        ("Humanoid-v5", families.MUJOCO),
        ("LunarLander-v3", families.BOX2D),
        ("minigrid:BabyAI-GoToObj-v0", families.MINIGRID),
        ("MinAtar/Seaquest-v0", families.MINATAR),
        ("ale_py:ALE/Pong-v5", families.ATARI),
        ("popgym-AutoencodeEasy-v0", families.POPGYM),
        ("CartPole-v1", None),
        ("my_envs:Hopper", None),
    ],
)
def test_an_id_brings_its_familys_preset(id, family):
    assert families.family_of(id) is family
    assert (preset_for(id) is FAMILY_PRESETS.get(family)) == (family is not None)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "popgym", None)
    with pytest.raises(EnvError, match="pip install popgym"):
        make_env("popgym-RepeatFirstEasy-v0")


@pytest.mark.parametrize(
    ("id", "arguments"),
    [
        ("MiniGrid-DoorKey-5x5-v0", {}),
        ("MiniGrid-KeyCorridorS3R2-v0", {"agent_view_size": 5}),
        ("MiniGrid-Dynamic-Obstacles-6x6-v0", {}),
        ("BabyAI-PutNextLocalS5N3-v0", {}),
    ],
)
def test_the_quick_view_is_minigrids_own(id, arguments):
    pytest.importorskip("minigrid")
    quick, plain = make_env(id, arguments, Preparation()), make_env(id, arguments)
    assert "gen_obs" in vars(quick.unwrapped) and "gen_obs" not in vars(plain.unwrapped)
    rng, ended = np.random.default_rng(0), True
    for seed in range(400):
        action = rng.integers(plain.action_space.n)
        ours, theirs = (env.reset(seed=seed) if ended else env.step(action) for env in (quick, plain))
        np.testing.assert_array_equal(ours[0]["image"], theirs[0]["image"])
        assert ours[0] in quick.observation_space and ours[1:4] == theirs[1:4]
        ended = any(theirs[2:4])


def test_missions_that_mean_the_same_read_the_same():
    said = ["you must fetch a red ball", "go get a red ball", "get a red key"]
    read = [[WORDS[place] for place in words_of(mission, 3)] for mission in said]
    assert read == [["red", "ball", ""], ["red", "ball", ""], ["red", "key", ""]]


@pytest.mark.slow
def test_a_minigrid_run_says_what_it_applied_and_its_agent_plays_the_raw_env(tmp_path, capsys):
    pytest.importorskip("minigrid")
    id = "MiniGrid-Fetch-5x5-N2-v0"
    up.Trainer(id, run_dir=tmp_path / "run", **TINY).train(16)
    said = capsys.readouterr().err
    assert "Prepared as usual for MiniGrid" in said and "From the preset for MiniGrid" in said
    agent = up.load(tmp_path / "run")
    raw, prepared = (env.reset(seed=3)[0] for env in (gymnasium.make(id), agent.make_env(id)))
    assert agent.value(raw) == agent.value(prepared) != agent.value(raw | {"mission": "get a box"})
    assert up.Trainer.resume(tmp_path / "run", progress=False).train(32)["steps"] == 32


def test_a_minigrid_env_that_its_maker_prepared_keeps_its_spaces():
    pytest.importorskip("minigrid")
    env = gymnasium.wrappers.FilterObservation(gymnasium.make("MiniGrid-Empty-5x5-v0"), ["image", "direction"])
    assert make_env(env, None, Preparation()) is env


@pytest.mark.slow
def test_minatar_starts_from_its_id_and_can_be_seen(tmp_path):
    pytest.importorskip("minatar")
    toys.trainer("MinAtar/Breakout-v1", run_dir=tmp_path / "run", **TINY).save()
    assert not main(["eval", str(tmp_path / "run"), "--episodes", "1", "--gif", str(tmp_path / "game.gif")])
    picture = np.asarray(Image.open(tmp_path / "game.gif").convert("RGB"))
    assert picture.shape == (240, 240, 3) and picture.max() > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "id", "raw", "stacked"),
    [("ale_py", "ALE/Backgammon-v5", (210, 160, 3), (4, 84, 84)), ("Box2D", "CarRacing-v3", (96, 96, 3), (2, 96, 96))],
)
def test_frames_are_prepared_unless_that_is_declined(package, id, raw, stacked):
    pytest.importorskip(package), pytest.importorskip("cv2")
    for prepare, shape in ((False, raw), (None, stacked)):
        batch = make_envs(id, None, 1, preparation=Preparation(prepare))
        assert batch.interface.observation_spaces[0].shape == shape
    assert batch.envs[0].reset(seed=0)[0].shape == stacked


@pytest.fixture
def asteroids():
    """Its rocks are drawn only in every other frame."""
    gymnasium.register_envs(pytest.importorskip("ale_py")), pytest.importorskip("cv2")
    return "ALE/Asteroids-v5"


def frames_of(env, steps=12):
    return np.array([env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(steps))])


@pytest.mark.slow
def test_every_way_in_gives_the_usual_atari_frames(asteroids):
    usual = wrappers.FrameStackObservation(wrappers.AtariPreprocessing(gymnasium.make(asteroids, frameskip=1)), 4)
    expected, ready = frames_of(usual), gymnasium.make(asteroids)
    for source in (asteroids, "Asteroids-v4", lambda: ready, ready, usual):
        np.testing.assert_array_equal(frames_of(make_env(source, None, Preparation())), expected)
    for mode in ("sync", "async"):
        with closing(gymnasium.make_vec(asteroids, 1, mode)) as raw, closing(make_env(raw, None, Preparation())) as env:
            np.testing.assert_array_equal(env.reset(seed=0)[0][0], expected[0])
    ready.reset()
    before, after = (ready.step(0)[4]["frame_number"] for _ in range(2))
    assert after - before == 4


@pytest.mark.slow
def test_an_atari_envs_own_limit_and_choice_of_observations_are_kept(asteroids):
    game = gymnasium.make(asteroids, max_episode_steps=3)
    env = make_env(game, None, Preparation())
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(3)] == [False, False, True]
    for preparation, shape in (
        (Preparation(wrappers=("GrayscaleObservation",)), (210, 160)),
        (Preparation(wrappers=("ClipReward(-1, 1)",)), (4, 84, 84)),
        (Preparation(True, wrappers=("FlattenObservation",)), (4 * 84 * 84,)),
    ):
        assert make_env(game, None, preparation).observation_space.shape == shape
    assert make_env(asteroids, {"obs_type": "ram"}, Preparation()).observation_space.shape == (128,)


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [False, True])
def test_a_run_from_before_keeps_its_frames(asteroids, prepare, tmp_path):
    toys.trainer("CartPole-v1", run_dir=tmp_path, engine="torch").save()
    config = json.loads((tmp_path / "config.json").read_text()) | {"prepare": prepare}
    del config["preparation_version"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    game = gymnasium.make(asteroids)
    then = wrappers.FrameStackObservation(wrappers.AtariPreprocessing(game, frame_skip=1), 4) if prepare else game
    np.testing.assert_array_equal(frames_of(up.load(tmp_path).make_env(game)), frames_of(then))
