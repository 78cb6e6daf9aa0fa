"""The numbers in each step's info: their sums, however the envs are played, and what reads them."""

from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import upswing as up
from tests import toys
from upswing.envs.measures import MOST_MEASURES, Measures, note_info


class Billed(gymnasium.Env):
    """Five steps. Its cost is 0 in the last, where alone it used to be read."""

    observation_space, action_space = Box(0, 5, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {"cost": 100.0}

    def step(self, action):
        self.t += 1
        info = {"cost": 5.0 - self.t, "by": np.array([1, self.t]), "kpi": {"late": self.t > 3}, "note": "text"}
        if self.t == 2:
            info["rare"] = 7
        return np.float32([self.t]), 1.0, False, self.t == 5, info


SUMS = {"cost": 10, "by/0": 5, "by/1": 15, "kpi/late": 2, "rare": 7}
LAST = {"cost": 0, "by/0": 1, "by/1": 5, "kpi/late": 1}
WAYS = {
    "python": lambda: (Billed, {}),
    "compiled": lambda: (Billed, {"compile_env": True}),
    "pool": lambda: (Billed, {"vector": "pool", "processes": 2}),
    "stable-baselines": lambda: (DummyVecEnv([Billed] * 2), {}),
    **{mode.name: lambda mode=mode: (SyncVectorEnv([Billed] * 2, autoreset_mode=mode), {}) for mode in AutoresetMode},
}


def under(prefix, metrics):
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}


@pytest.mark.parametrize("way", WAYS)
def test_sums_run_across_rollouts_and_leave_out_a_resets_info(way):
    env, options = WAYS[way]()
    trainer = toys.trainer(env, rollout_steps=3, engine="torch", **options)
    metrics = trainer.train(30)
    trainer.close()
    assert (under("info_sum/", metrics), under("info/", metrics)) == (SUMS, LAST)


def test_a_sum_that_is_under_way_outlasts_resuming(tmp_path):
    toys.trainer(Billed, rollout_steps=3, compile_env=True, run_dir=tmp_path).train(6)
    assert under("info_sum/", up.Trainer.resume(tmp_path, Billed, progress=False).step()) == SUMS


def test_evaluations_report_them():
    trainer = toys.trainer(Billed, eval_every=16, eval_episodes=2, engine="torch")
    metrics = trainer.step()
    assert (under("eval_info_sum/", metrics), under("eval_info/", metrics)) == (SUMS, LAST)
    for player in (trainer.agent(), lambda obs: 0):
        played = up.evaluate(player, Billed, episodes=3)
        assert (played.info_sum, played.info) == (SUMS, LAST)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_an_objective_reads_them_step_by_step(engine):
    @dataclass(frozen=True)
    class Reads(up.PPO):
        def targets(self, steps):
            steps.log("wrong", (steps.info("cost") - (4 - steps.observation[..., 0])).abs() + steps.info("never"))
            steps.log("cost", steps.info("cost"))
            return super().targets(steps)

    trainer = toys.trainer(Billed, Reads(epochs=1), rollout_steps=3, engine=engine)
    logged = [trainer.step() for _ in range(20)]  # From the 17th on, the native engine has compiled the targets.
    assert [metrics["wrong"] for metrics in logged] == [0] * 20
    assert [metrics["cost"] for metrics in logged[-5:]] == pytest.approx([3, 5 / 3, 2, 7 / 3, 1])
    assert engine == "torch" or trainer._state.learner._estimates.obstacle is None


def test_a_replay_keeps_them():
    seen = []

    def note(steps):
        seen.append(torch.equal(steps.info("cost"), (4 - steps.observation[..., 0]) * steps.valid))
        return steps.reward

    objective = up.AWR(batches=1, replay_steps=24, reward_transforms=[note])
    toys.trainer(Billed, objective, rollout_steps=3, engine="torch").train(36)
    assert seen == [True] * 6


def test_the_quick_way_notes_what_the_plain_one_does():
    info = {
        "a": 1,
        "b": np.float32(2),
        "list": [3, "x", 4],
        "picture": np.zeros((9, 9)),
        "action_mask": [1],
        5: {6: {"x": 7}},
    }
    quick, plain = Measures(2, 1, 1), Measures(2, 1, 1)
    for t in range(2):
        quick.note((t, 0, 0), info), note_info(plain, (t, 0, 0), info)
    assert list(quick.columns) == list(plain.columns) == ["a", "b", "list/0", "list/2", "5/6/x"]
    assert quick.values.tolist() == plain.values.tolist() == [[[[1, 2, 3, 4, 7]]]] * 2


def test_names_that_are_made_up_without_end_take_bounded_room():
    measures = Measures(1, 1, 1)
    measures.note((0, 0, 0), {f"order {k}": k for k in range(2 * MOST_MEASURES)})
    assert measures.values.size == MOST_MEASURES + 1 and measures.of("order 7") == 7
