"""Training plays Atari in `ale_py`'s vector env, and everything else in single games. Both show the same."""

import json
from contextlib import closing

import numpy as np
import pytest

import upswing as up
from tests import toys
from upswing.envs.families import frames
from upswing.envs.families.atari import vector_env_like
from upswing.envs.making import make_env, make_envs
from upswing.envs.preparation import Preparation
from upswing.envs.vector import VectorEnvs

pytest.importorskip("ale_py", "0.12"), pytest.importorskip("cv2")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("id", "arguments"),
    [
        ("ALE/Asteroids-v5", {"repeat_action_probability": 0.0, "max_num_frames_per_episode": 400}),
        ("PongNoFrameskip-v4", {"full_action_space": True, "max_num_frames_per_episode": 400}),
        ("ALE/Breakout-v5", {"repeat_action_probability": 0.0, "frameskip": 5}),
    ],
)
def test_the_vector_env_plays_as_a_single_game_does_once_chance_is_taken_out(id, arguments, monkeypatch):
    monkeypatch.setattr(frames, "NO_OPS", 0)
    game, rng, score = make_env(id, arguments, Preparation()), np.random.default_rng(0), 0
    with closing(vector_env_like(game, 2, 2)) as games:
        assert (games.single_observation_space, games.single_action_space) == (
            game.observation_space,
            game.action_space,
        )
        np.testing.assert_array_equal(games.reset(seed=2**31 - 1)[0][1], game.reset(seed=0)[0])
        for _ in range(2):
            is_over = False
            while not is_over:
                actions = rng.integers(game.action_space.n, size=2)
                (stacks, *rest, infos), (stack, *expected, info) = games.step(actions), game.step(actions[1])
                np.testing.assert_array_equal(stacks[1], stack)
                assert [part[1] for part in rest] == expected
                assert infos.keys() == info.keys() and infos["lives"][1] == info["lives"]
                is_over, score = any(expected[1:]), score + abs(expected[0])
            np.testing.assert_array_equal(games.step(actions)[0][1], game.reset()[0])
    assert score


def test_actions_stick_and_starts_vary_by_the_seed_alone():
    def stacks(threads, **arguments):
        with closing(vector_env_like(make_env("ALE/Pong-v5", arguments, Preparation()), 3, threads)) as games:
            assert len(set(games.reset(seed=0)[1]["episode_frame_number"])) > 1
            return np.array([games.step(np.full(3, 2 + t % 2))[0] for t in range(40)])

    sticky = stacks(1)
    assert np.array_equal(sticky, stacks(2)) and not np.array_equal(sticky, stacks(1, repeat_action_probability=0.0))


@pytest.mark.parametrize(
    ("source", "arguments", "preparation"),
    [
        ("ALE/Pong-v5", {"difficulty": 1}, Preparation()),
        ("ALE/Pong-v5", {"continuous": True}, Preparation()),
        ("ALE/Pong-v5", {"max_episode_steps": 5}, Preparation()),
        ("ALE/Pong-v5", {"obs_type": "ram"}, Preparation()),
        ("ALE/Pong-v5", None, Preparation(wrappers=("ClipReward(-1, 1)",))),
        ("ALE/Pong-v5", None, Preparation(True, version=1)),
        (lambda: make_env("ALE/Pong-v5"), None, Preparation()),
    ],
)
def test_what_needs_single_games_gets_them(source, arguments, preparation):
    assert not isinstance(make_envs(source, arguments, 1, vector="auto", preparation=preparation), VectorEnvs)


def test_training_takes_the_vector_env_and_a_run_from_before_keeps_single_games(tmp_path, capsys):
    arguments = {"max_num_frames_per_episode": 60}
    with closing(
        toys.trainer("ALE/Pong-v5", env_kwargs=arguments, run_dir=tmp_path, engine="torch", progress=True)
    ) as trainer:
        metrics = trainer.train(30)
        assert metrics["episode_length"] == 15 and "info/lives" in metrics and "info/env_id" not in metrics
        assert "Env: ale_py's vector env." in capsys.readouterr().err
    agent = up.load(tmp_path)
    assert agent.make_env("ALE/Pong-v5").observation_space == agent.interface.observation_spaces[0]

    config = json.loads((tmp_path / "config.json").read_text())
    assert config.pop("vector") == "auto"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with closing(up.Trainer.resume(tmp_path)) as trainer:
        assert not isinstance(trainer._batch, VectorEnvs)
