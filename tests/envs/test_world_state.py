"""What a central critic is shown of a team."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from mpe2 import simple_spread_v4
from numpy.testing import assert_array_equal

import upswing as up
from tests import toys
from upswing.envs import tasks

CENTRAL = up.Network(hidden=(4,), central_critic=True)


def first_rollout(env, steps=4, **options):
    return toys.trainer(env, None, CENTRAL, num_envs=1, rollout_steps=steps, **options)._state.source.collect()


def with_state(state, space=None):
    return type("Stated", (toys.Shifts,), {"state": lambda env: state(env.clock), "state_space": space})


def test_without_a_state_it_is_all_observations_with_zeros_for_the_absent():
    rollout = first_rollout(toys.Shifts)
    expected = [[0, 0, 0, 1, 0, 0], [0, 0, 1, 1, 0, 0], [0, 0, 2, 1, 2, 2], [0, 0, 4, 1, 4, 2]]
    assert rollout.world[[0, 1, 2, rollout.final(3)], 0].tolist() == expected


@pytest.mark.parametrize(
    ("state", "space", "last"),
    [
        (lambda clock: np.full((1, 2), clock), Box(0, 9, (1, 2)), [4, 4]),
        (lambda clock: {"z": [clock, 7], "a": True}, None, [1, 4, 7]),
        (lambda clock: {"phase": clock % 3}, Dict(phase=Discrete(3)), [0, 1, 0]),
    ],
)
def test_a_state_is_read_before_the_reset_whatever_its_form(state, space, last):
    rollout = first_rollout(with_state(state, space))
    assert rollout.world[rollout.final(3), 0].tolist() == last
    assert_array_equal(rollout.world[4], rollout.world[0])


@pytest.mark.parametrize(
    ("state", "message"),
    [(lambda clock: "text", "returned 'text', which a central critic cannot read"), (np.ones, "one size")],
)
def test_a_state_that_is_no_input_is_named(state, message):
    with pytest.raises(up.UpswingError, match=message):
        first_rollout(with_state(lambda clock: state(clock + 1)))


def test_a_state_of_no_one_size_troubles_only_a_central_critic():
    env = with_state(lambda clock: (np.ones(2),) * (clock + 1), Sequence(Box(0, 1, (2,))))
    assert toys.trainer(env, engine="torch").step()["updates"] == 1
    with pytest.raises(up.UpswingError, match="one size"):
        first_rollout(env)


@pytest.mark.slow
def test_a_pool_shows_the_same_world():
    here, there = (first_rollout(simple_spread_v4.parallel_env, 26, vector=vector) for vector in ("sync", "pool"))
    assert here.world[here.final(24)].any()
    assert_array_equal(here.world, there.world)


def test_a_compiled_team_shows_its_state_as_the_plain_form_does():
    task = tasks.make_task("upswing/TrafficJunctionEasy-v0")
    compiled, plain = (first_rollout(source, 25) for source in (task, task.env()))
    rows = [*range(26), *map(compiled.final, np.flatnonzero(compiled.ended))]
    assert len(rows) > 26
    assert_array_equal(compiled.world[rows], plain.world[rows])
