"""Tasks as users write them."""

import dataclasses
import inspect
import types

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

import upswing as up
from tests import toys
from upswing.envs import Task, TeamTask


def reset(state, obs, rng):
    state[0] = 0


def task_of(step, size=1, **options):
    return Task(Box(-np.inf, np.inf, (size,)), Discrete(4), [0], reset, step, **options)


def both_forms(task, steps=20):
    compiled, plain = (
        toys.collector(task, steps, compile_env=True),
        toys.collector(task.env(), steps, compile_env=False),
    )
    rollouts = compiled.collect(), plain.collect()
    assert compiled.is_exact
    return rollouts


GAIN, TABLE, SETTINGS = 0.0, np.zeros(2), {"gain": 0.0, "name": "mixed types"}
module, config = types.ModuleType("users_module"), types.SimpleNamespace(inner=types.SimpleNamespace(gain=0.0))


@njit
def numbas_helper():
    return 7.0


def plain_helper(depth):
    return GAIN if depth == 0 else plain_helper(depth - 1)


def test_a_task_sees_the_values_of_the_time(monkeypatch):
    def step(state, action, obs, rng):
        obs[:] = (
            GAIN,
            TABLE[1],
            SETTINGS["gain"],
            module.gain,
            config.inner.gain,
            plain_helper(2),
            gain,
            numbas_helper(),
        )
        return module.helper(0), False

    module.helper, module.gain, gain = plain_helper, 0.0, 0.0
    collector = toys.collector(task_of(step, 8), 1, size=2)
    for gain in (1.0, 2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        TABLE[1] = SETTINGS["gain"] = module.gain = config.inner.gain = gain
        assert collector.collect().obs[1, 0, 0].tolist() == [gain] * 7 + [7]
        assert (collector.rollout.reward == gain).all() and collector.is_exact


MOVES, PAIRS, BY_ACTION = (
    np.array([[0, 1], [1, 0], [0, -1], [-1, 0]]),
    [(0, 1), (1, 0.5), (2, 0), (3, 3)],
    {0: 5, 2: 1.5},
)
WALLS = {(0, 1), (1, 0)}


def test_actions_index_arrays_lists_and_dicts():
    def step(state, action, obs, rng):
        down, right = MOVES[action[0]]
        obs[0], obs[1], obs[2] = down, PAIRS[(action[0] + 1) % 4][1], (down, right) in WALLS
        return BY_ACTION.get(action[0], -1.0), False

    compiled, plain = both_forms(task_of(step, 3))
    assert_array_equal(compiled.obs, plain.obs)
    assert_array_equal(compiled.reward.ravel(), np.array([5, -1, 1.5, -1])[compiled.action.ravel().astype(int)])


def test_whole_actions_still_serve_as_floats():
    def step(state, action, obs, rng):
        action /= 8
        return action[0] + 2 ** -(action[0] + 1 / 16), False

    compiled, plain = both_forms(task_of(step))
    eighths = compiled.action.ravel() / 8
    assert_allclose([compiled.reward.ravel(), plain.reward.ravel()], [eighths + 2 ** -(eighths + 1 / 16)] * 2, 1e-6)


def test_everyday_numpy_gives_numpys_own_numbers():
    def step(state, action, obs, rng):
        obs[0], obs[1], obs[2] = rng.integers(5), rng.integers(state[0] + 9), rng.integers(-3, 3)
        obs[3], obs[4], obs[5] = rng.choice(5), rng.choice([-1, 1]), rng.choice(3, p=[0.2, 0.5, 0.3])
        obs[6:9], obs[9:11] = rng.choice(5, 3, replace=False), rng.integers(7, size=2)
        obs[11:13] = rng.choice(MOVES[:, 0], size=2)
        obs[13:] = rng.choice(range(2, 9)), 0.5, action[0] > 1, action[0].clip(max=1)
        return np.clip(rng.normal(), -0.5, 0.5) + np.clip(action[0], None, 2), False

    compiled, plain = both_forms(task_of(step, 17))
    assert_array_equal(compiled.obs, plain.obs)
    assert_array_equal(compiled.reward, plain.reward)


def three_values(state, action, obs, rng):
    return 1.0, False, False  # here


def no_value(state, action, obs, rng):
    state[0] += 1  # here


def float_index(state, action, obs, rng):
    obs[0] = 1
    return MOVES[state[0], 0], False  # here


def whole_array(state, action, obs, rng):
    return -action, False  # here


def misspells(state, action, obs, rng):
    obs[0] = 1
    return GIAN, False  # noqa: F821  # here


def reads_past_the_end(state):
    state[0] += 1
    return MOVES[int(state[0]), 0]  # here


def replaces(state, action, obs, rng):
    obs = np.ones(1)  # here
    return obs[0], False


def replaces_after_reading(state, action, obs, rng):
    state = state + action[0]  # here
    obs[:] = state
    return 0.0, False


def replaces_with_a_copy(state, action, obs, rng):
    obs[0] = 5
    obs = obs.clip(0, 1)  # here
    return 0.0, False


def helper_replaces(obs):
    obs = np.ones(1)  # here
    return obs[0]


def swaps(state, action, obs, rng):
    return state[0] > 3, -1.0  # here


def swaps_numbers(state, action, obs, rng):
    return int(state[0] > 3), -1.0  # here


@pytest.mark.parametrize(
    ("culprit", "message"),
    [
        (three_values, r"step must return \(reward, terminated\), but returns \(1.0, False, False\)"),
        (replaces, r"step replaces `obs`.*Write `obs\[:\] = ...`"),
        (replaces_after_reading, "step replaces `state`"),
        (replaces_with_a_copy, "step replaces `obs`"),
        (helper_replaces, "helper_replaces replaces `obs`"),
        (swaps, "the other way round"),
        (swaps_numbers, r"returns \(0, -1.0\), whose second is not True or False"),
        (no_value, "but returns None"),
        (whole_array, r"take an entry, as in `action\[0\]`"),
    ],
)
def test_a_slip_gets_a_short_error_with_its_line(culprit, message):
    is_helper = culprit.__code__.co_argcount == 1
    step = (lambda state, action, obs, rng: (culprit(state), False)) if is_helper else culprit
    with pytest.raises(up.UpswingError, match=message) as caught:
        collector = toys.collector(task_of(step), 3, size=2)
        collector.collect(), collector.collect()
    source, first = inspect.getsourcelines(culprit)
    line = first + next(i for i, text in enumerate(source) if text.endswith("# here\n"))
    assert f"test_own_tasks.py, line {line}:\n    {source[line - first].strip()}" in str(caught.value)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("culprit", "error", "step"),
    [(float_index, IndexError, 1), (misspells, NameError, 1), (reads_past_the_end, IndexError, 4)],
)
def test_an_error_is_the_tasks_own_with_its_place(culprit, error, step):
    is_helper = culprit.__code__.co_argcount == 1
    collector = toys.collector(
        task_of((lambda state, *_: (culprit(state), False)) if is_helper else culprit), 3, size=2
    )
    with pytest.raises(error, match=f"in env 0 at step {step} ") as caught:
        collector.collect(), collector.collect()
    assert str(caught.traceback[-1].statement).endswith("# here")


def test_slips_that_need_no_compiler():
    with pytest.raises(up.UpswingError, match=r"step must take \(state, action, obs, rng\).*line \d+"):
        task_of(lambda state, action: (0.0, False))
    with pytest.raises(up.UpswingError, match=r"(?s)but returns \(1.0, False, False\).*# here"):
        task_of(three_values).env().step(0)


def test_the_plain_form_refuses_a_swap_and_a_reset_may_not_return_its_observation():
    with pytest.raises(up.UpswingError, match="the other way round"):
        task_of(swaps).env().step(0)
    with pytest.raises(up.UpswingError, match="reset must fill in `obs`"):
        dataclasses.replace(task_of(swaps), reset=lambda state, obs, rng: np.ones(1))


def test_a_name_may_be_given_to_its_own_arrays_memory():
    def step(state, action, obs, rng):
        state += 2
        obs = obs.reshape(2, 3)
        obs = obs[int(state[0]) - 1]
        obs[2] = state[0]
        return 0.0, 0

    assert task_of(step, 6).env().step(0)[0].tolist() == [0, 0, 0, 0, 0, 2]


def test_a_task_reshapes_its_arrays_and_shows_pictures():
    def paint(state, action, obs, rng):
        state[0] += 1
        obs.reshape(6, 7, 3)[action[0], int(state.reshape(1, 1)[0, 0]), 1] = 250 + action[0]
        return 0.0, False

    task = Task(Box(0, 255, (6, 7, 3), np.uint8), Discrete(4), [0], reset, paint, max_steps=3)
    compiled, plain = both_forms(task, 8)
    assert compiled.pixels[compiled.final(2)].max() == 250 + compiled.action[2].item()
    assert_array_equal(compiled.pixels, plain.pixels)


def tick(state, action, obs, rng):
    state[0] += 1
    return action[0], state[0] == state[1]


def allow_two(state, legal):
    if state[0] < 5:
        legal[int(state[0]) % 4] = legal[3] = True


def test_a_mask_is_kept_to_and_one_that_allows_nothing_is_named():
    task = dataclasses.replace(task_of(tick, mask=allow_two), state=[0, 5])
    compiled, plain = both_forms(task)
    assert_array_equal(compiled.legal, plain.legal)
    assert compiled.masked
    assert_array_equal(compiled.legal[:6, 0, 0].argmax(-1), [0, 1, 2, 3, 0, 0])
    assert np.take_along_axis(compiled.legal[:20], compiled.action.astype(int), -1).all()
    with pytest.raises(up.UpswingError, match=r"env 0 at step 5 .* mask leaves no legal action"):
        toys.collector(dataclasses.replace(task, state=[0, 9]), 8).collect()


def test_a_teams_mask_covers_each_agent_and_sub_action():
    def begin(state, obs, present, rng):
        state[0], present[0], present[2] = rng.random() < 0.5, True, True

    def mask(state, legal):
        for agent in range(3):
            legal[agent, int(state[0])] = legal[agent, 2 + agent] = True

    def step(state, action, obs, reward, present, left, rng):
        return True, False

    task = TeamTask(Discrete(1), MultiDiscrete([2, 3]), [0], begin, step, slots=3, mask=mask)
    compiled, plain = both_forms(task)
    assert_array_equal(compiled.legal, plain.legal)
    assert (compiled.action[:, 0, [0, 2], 1] == [0, 2]).all()
    assert set(compiled.action[:, 0, 0, 0]) == {0, 1}
