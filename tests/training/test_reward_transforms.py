from dataclasses import dataclass

import pytest
import torch

import upswing as up
from tests import toys


def seen_rewards(env, **settings):
    seen = []

    @dataclass(frozen=True)
    class Watched(up.PPO):
        def targets(self, steps):
            seen.append(steps.reward * steps.reward_unit)
            return super().targets(steps)

    metrics = toys.trainer(env, Watched(epochs=1, **settings), engine="torch", rollout_steps=4).step()
    return seen[0], metrics


def test_own_transforms_follow_the_stock_ones_in_order_and_leave_returns_and_absent_agents_alone():
    own = lambda steps: steps.reward + 1 / steps.reward_unit, lambda steps: 2 * steps.reward
    reward, metrics = seen_rewards(toys.Shifts, team_reward=1, reward_transforms=own)
    torch.testing.assert_close(reward[2, 0], torch.tensor([0.0, 7, 7]))
    assert metrics["return"] == seen_rewards(toys.Shifts)[1]["return"]


@pytest.mark.parametrize(("share", "expected"), [(0, [0, 2, 3]), (0.5, [0, 2.25, 2.75]), (1, [0, 2.5, 2.5])])
def test_own_or_team_rewards(share, expected):
    assert seen_rewards(toys.Shifts, team_reward=share)[0][2, 0].tolist() == pytest.approx(expected)


def test_a_transform_that_returns_something_else_is_named():
    with pytest.raises(up.UpswingError, match=r"reward_transforms\[0\] returns the shape \[\].*\[4, 2, 1\]"):
        seen_rewards(toys.Counter, reward_transforms=[lambda steps: steps.reward.mean()])


class Counting:
    calls = 0

    def __call__(self, steps):
        self.calls += 1
        steps.log("calls", self.calls)
        return steps.reward

    def state(self):
        return {"calls": self.calls}

    def load_state(self, state):
        self.calls = state["calls"]


def test_a_transforms_state_is_saved_and_its_code_is_asked_for(tmp_path):
    toys.trainer("upswing/CartPole-v1", up.PPO(reward_transforms=[Counting()]), run_dir=tmp_path).train(32)
    with pytest.raises(up.UpswingError, match="your own reward_transforms"):
        up.Trainer.resume(tmp_path)
    resumed = up.Trainer.resume(tmp_path, objective=up.PPO(reward_transforms=[Counting()]), progress=False)
    assert resumed.step()["calls"] == 3 and resumed.engine_name == "native"


class Drifting(torch.nn.Linear):
    def forward(self, steps):
        self.bias += 1
        return steps.reward


def test_a_torch_modules_weights_are_saved(tmp_path):
    first, second = Drifting(1, 1), Drifting(1, 1)
    toys.trainer(toys.Random, up.PPO(reward_transforms=[first]), run_dir=tmp_path, engine="torch").train(32)
    up.Trainer.resume(tmp_path, toys.Random, objective=up.PPO(reward_transforms=[second]), progress=False)
    assert torch.equal(second.bias, first.bias)


def shifted(steps):
    return steps.reward + 1


def doubled(steps):
    return 2 * steps.reward


@dataclass(frozen=True)
class Shaped(up.PPO):
    reward_transforms: tuple = (shifted, doubled)


def test_a_run_resumes_with_all_its_code_in_order_or_not_at_all(tmp_path):
    def resumed(objective):
        return up.Trainer.resume(tmp_path, toys.Random, objective=objective, progress=False).objective

    toys.trainer(toys.Random, Shaped(lr=0.25), run_dir=tmp_path, engine="torch").close()
    assert (resumed(Shaped).reward_transforms, resumed(Shaped).lr) == ((shifted, doubled), 0.25)
    assert resumed(Shaped(reward_transforms=[shifted, abs])).reward_transforms == (shifted, abs)
    for wrong in ([], [shifted], [doubled, shifted]):
        with pytest.raises(up.UpswingError, match=r"reward_transforms holds your own code \(shifted, doubled\)"):
            resumed(Shaped(reward_transforms=wrong))


def test_a_nan_is_traced_to_the_transforms():
    with pytest.raises(up.UpswingError, match=r"reward is nan in env 0 at step 1 .* after your reward_transforms"):
        seen_rewards(toys.Counter, reward_transforms=[lambda steps: steps.reward * torch.nan])
