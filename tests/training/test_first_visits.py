from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import upswing as up
from tests import toys
from upswing.training.reward_transforms import first_visits

SPACES = (
    Discrete(5),
    Dict(a=Discrete(2), b=Box(0, 1, (2,), np.int8)),
    Box(0, np.eye(20, dtype=np.uint8) * (np.arange(20) < 2), dtype=np.uint8),
)


@pytest.mark.parametrize("space", SPACES, ids=["choice", "nested", "image"])
def test_the_bonus_is_what_counting_by_hand_gives(space):
    network = up.Network((4,), previous_action=True)
    rollout = toys.collector(lambda: toys.Random(space), 17, 3, network, "torch").collect()
    layout, firsts, steps = rollout.observations, {}, []
    for b in range(3):
        met = set()
        for t in range(17):
            if rollout.ended[t, b]:
                met = set()
                continue
            steps.append((t, b, 0))
            own = np.delete(rollout.obs[t + 1, b, 0], layout.previous_choices)
            seen = own.tobytes() + rollout.pixels[t + 1, b, 0].tobytes()
            if seen not in met:
                met.add(seen)
                firsts[t, b, 0] = seen
    episodes, expected = Counter(firsts.values()), np.zeros((17, 3, 1))
    for at, seen in firsts.items():
        expected[at] = episodes[seen] ** -0.5
    expected[tuple(np.transpose(steps))] -= expected.sum() / len(steps)
    assert rollout.ended.any() and len(episodes) < len(firsts) < len(steps)
    np.testing.assert_allclose(first_visits(rollout), expected, atol=1e-6)


def test_the_bonus_moves_the_weights_until_it_has_faded_and_is_in_no_return():
    def after(bonus, steps_before):
        objective = up.PPO(epochs=1, first_visit_bonus=bonus, anneal_steps=100)
        trainer = toys.trainer(lambda: toys.Random(Discrete(5)), objective, engine="torch")
        trainer._state.totals.steps = steps_before
        return trainer.step()["return"], toys.weights(trainer.policy)

    (plain_return, plain), (own_return, own) = after(0, 0), after(1, 0)
    assert plain_return == own_return and not torch.equal(plain, own)
    assert torch.equal(after(0, 50)[1], after(1, 50)[1])
