import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import upswing as up
from tests import toys
from tests.agents.recorded.episodes import Cue, cues, offline
from tests.agents.recorded.test_learning import played

NAN = float("nan")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("observations", np.zeros((4, 1)), "4 observations for 4 rewards, so step 4 is missing"),
        ("observations", [[0], [0], [NAN], [0], [0]], "observations = nan at step 2"),
        ("observations", [[0], [0, 1], [0], [0], [0]], "at step 1, but each step needs numbers of shape"),
        ("actions", [0, 1, 0, 1, 0], "5 actions for 4 rewards, so step 4 is one too many"),
        ("actions", [0, 1, 0, 2], r"actions = 2 at step 3.*Discrete\(2\)"),
        ("actions", [0, 0.5, 0, 1], "actions = 0.5 at step 1"),
        ("actions", ["left"] * 4, "'left' at step 0"),
        ("rewards", [0, float("inf"), 0, 0], "rewards = inf at step 1"),
        ("rewards", [0, 0, None, 0], "rewards = None at step 2"),
        ("rewards", [], "no steps"),
        ("terminations", [False, True, False, True], "at step 1. Only an episode's last step"),
        ("truncations", [False], "1 truncations for 4 rewards"),
        ("truncations", None, "no 'truncations'"),
        ("infos", {"action_mask": np.tile([0, 1], (5, 1))}, "at step 0. The step's action mask rules that out"),
    ],
)
def test_a_bad_episode_is_refused_by_episode_and_step(key, value, message, tmp_path):
    data = cues(4, 4)
    data[2] |= {"actions": np.zeros(4, int)} | {key: value}
    with pytest.raises(up.UpswingError, match=f"episode 2 has .*{message}"):
        offline(Cue, data, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_box_action_may_pass_its_bound_only_by_rounding():
    env = functools.partial(toys.Random, action_space=Dict(arm=Box(-0.3, 0.3, (2,)), grip=Discrete(2)))
    data = played(env)
    data[1]["actions"]["arm"] = np.full((5, 2), 0.30000002)
    offline(env, data)
    data[1]["actions"]["arm"][3, 1] = 0.31
    with pytest.raises(up.UpswingError, match=r"episode 1 has actions.*arm.* = 0.31 at step 3, entry \[1\]"):
        offline(env, data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "respell",
    [
        np.ndarray.tolist,
        list,
        torch.tensor,
        lambda rows: rows.astype(np.float64),
        lambda rows: rows.reshape(len(rows), 1),
    ],
)
def test_lists_tensors_and_other_dtypes_read_alike(respell):
    data = cues(6, 3)
    clean, other = (
        offline(Cue, data),
        offline(Cue, ({key: respell(rows) for key, rows in each.items()} for each in data)),
    )
    assert clean.step()["loss"] == other.step()["loss"]


def test_a_nested_space_may_have_a_nest_for_each_step():
    env = functools.partial(toys.Random, Dict(a=Box(-1, 1, (2,)), b=Discrete(3)))
    data = played(env)
    stepwise = [
        each | {"observations": [{"a": a, "b": b} for a, b in zip(*each["observations"].values(), strict=True)]}
        for each in data
    ]
    assert offline(env, data).step()["loss"] == offline(env, stepwise).step()["loss"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": []}, "no episodes"),
        ({"data": cues(1)[0]}, "a list of episodes, not a dict"),
        ({"env": None}, "Give the env as well"),
        ({"env": toys.Shifts}, "a team"),
        ({"objective": up.PPO()}, "Use AWR or Cloning"),
        ({"workers": 2}, "No env is played"),
    ],
)
def test_what_cannot_learn_from_data_is_refused(changes, message):
    with pytest.raises(up.UpswingError, match=message):
        offline(**{"env": Cue, "data": cues(3)} | changes)
