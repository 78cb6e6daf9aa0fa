import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode

import upswing as up
from tests import toys
from tests.envs.test_adapters import batch_of, every_mode
from upswing.nn.spaces.actions import ActionLayout


@pytest.mark.slow
@every_mode
@pytest.mark.parametrize("source", ["obs", "info", "method", "attribute"])
@pytest.mark.parametrize("engine", ["native", "torch"])
def test_the_only_legal_action_is_taken_and_certain(mode, source, engine):
    trainer = toys.trainer(batch_of([lambda: toys.Masked(source)] * 2, mode), engine=engine)
    metrics = trainer.step()
    rollout = trainer._state.source.rollout
    assert not rollout.log_prob[rollout.counted].any()
    assert (metrics["entropy"], metrics["kl"]) == (0, 0)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_thousands_of_actions(engine):
    metrics = toys.trainer(lambda: toys.Masked("obs", choices=5000, legal=40), engine=engine).step()
    assert metrics["entropy"] == pytest.approx(np.log(40), abs=0.05)


def test_an_agent_finds_the_mask_wherever_it_is():
    agent, obs = toys.trainer(lambda: toys.Masked("info")).agent(), np.zeros(1, np.float32)
    for legal in range(3):
        mask = np.arange(3) == legal
        assert agent.act(obs, mask=mask) == agent.act(obs, info={"action_mask": mask}, greedy=False) == legal - 1
    agent = toys.trainer(lambda: toys.Masked("obs")).agent()
    assert agent.act({"observation": obs, "action_mask": [0, 0, 1]}) == 1


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
def test_no_legal_action_for_a_live_agent_is_named(mode):
    envs = [lambda: toys.Masked("info"), lambda: toys.Masked("info", stuck_at=2)]
    with pytest.raises(
        up.UpswingError, match=r"In env 1 at step 2 \(episode step 2\): The mask leaves no legal action"
    ):
        toys.trainer(batch_of(envs, mode)).step()


@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], [0, 1, 1, 0, 1]),
        (MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1])), [0, 1, 1, 0, 1]),
        (MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (Dict(b=Discrete(2), a=Discrete(3), c=Box(0, 1)), {"a": [1, 0, 0], "b": None}, [1, 0, 0, 1, 1]),
        (Tuple([Box(0, 1), Discrete(2)]), (None, [0, 1]), [0, 1]),
    ],
)
def test_masks_line_up_with_sub_actions(space, mask, legal):
    row = np.zeros(len(legal), bool)
    ActionLayout([space]).write_mask(mask, row)
    assert row.tolist() == legal


@pytest.mark.parametrize(("mask", "message"), [([1, 1], "2 entries, but action has 3"), ([0, -np.inf, 0], "negative")])
def test_a_mask_that_cannot_be_one_is_named(mask, message):
    with pytest.raises(up.UpswingError, match=message):
        ActionLayout([Discrete(3)]).write_mask(mask, np.zeros(3, bool))
