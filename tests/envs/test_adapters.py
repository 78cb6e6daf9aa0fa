"""Every way of giving a Gymnasium env yields the same transitions."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal

import upswing as up
from tests import toys
from upswing.base.errors import EnvError
from upswing.engines.choice import make_engine
from upswing.nn.trunk import Steps
from upswing.training import targets

MODES = [None, *AutoresetMode]
every_mode = pytest.mark.parametrize("mode", MODES)


def batch_of(factories, mode):
    """A vector env with reused buffers, or for None a callable that makes each env in turn."""
    if mode is None:
        remaining = iter(factories)
        return lambda: next(remaining)()
    return SyncVectorEnv(factories, copy=False, autoreset_mode=mode)


def transitions(collector, rollouts):
    """Each env's valid steps: observation, reward, both flags, value and next value."""
    rows = [[] for _ in range(collector.rollout.envs)]
    engine = make_engine(collector._policy)[0]
    for _ in range(rollouts):
        rollout = collector.collect()
        steps = targets.transitions(engine, rollout, 0)
        for t, b, a in np.argwhere(rollout.counted):
            numbers = steps.reward, steps.terminated, steps.truncated, steps.value, steps.next_value
            rows[b].append([rollout.obs[t, b, a, 0], *(part[t, b, a].item() for part in numbers)])
    return [np.array(own, float) for own in rows]


@pytest.mark.slow
@every_mode
@pytest.mark.parametrize("steps", [1, 2, 3, 7])
@pytest.mark.parametrize("memory", [None, "lstm", "gtrxl"])
def test_transitions_and_bootstraps_are_those_of_each_episode_alone(mode, steps, memory):
    envs = [(2, "truncated"), (3, "terminated"), (1, "truncated"), (2, "both")]
    source = batch_of([lambda each=each: toys.Counter(*each) for each in envs], mode)
    collector = toys.collector(source, steps, 4, up.Network(hidden=(4,), memory=memory, memory_size=4))
    policy = collector._policy
    with torch.no_grad():
        episode = Steps(torch.arange(4.0).view(4, 1, 1, 1), torch.zeros(4, 1, 1, dtype=torch.bool))
        value = policy(episode, policy.initial_state(1)).value.flatten().numpy()

    for (length, ending), rows in zip(envs, transitions(collector, 14 // steps), strict=True):
        age = np.arange(len(rows)) % length
        last, cut = age == length - 1, ending == "truncated"
        assert len(rows) >= 6
        assert_array_equal(rows[:, :4].T, [age, np.ones_like(age), last & (not cut), last & cut])
        assert_allclose(rows[:, 4], value[age], atol=1e-5)
        assert_allclose(rows[~last | cut, 5], value[age + 1][~last | cut], atol=1e-5)


@every_mode
def test_a_reset_step_counts_nowhere(mode):
    envs = [toys.Counter(), toys.Counter()]
    trainer = toys.trainer(batch_of([lambda env=env: env for env in envs], mode), rollout_steps=6)
    metrics = trainer.step()
    real = 8 if mode is AutoresetMode.NEXT_STEP else 12
    assert (trainer.steps, metrics["episodes"], metrics["return"], metrics["episode_length"]) == (real, real / 2, 2, 2)
    assert trainer.policy.inputs.mean.item() == 0.5
    assert {key: value for key, value in metrics.items() if "info/" in key} == {"info/count": 2, "info/deep/flag": 1}


def test_subprocesses_keep_a_final_observation_in_a_reused_buffer():
    collector = toys.collector(toys.Counter, 2, vector="async")
    rollout = collector.collect()
    collector.close()
    assert rollout.obs[[0, 1, rollout.final(1), 2]].ravel().tolist() == [0, 1, 2, 0]


def test_a_rollout_of_nothing_but_reset_steps_is_passed_over():
    trainer = toys.trainer(batch_of([lambda: toys.Counter(1)] * 2, AutoresetMode.NEXT_STEP), rollout_steps=1)
    assert [trainer.step()["steps"] for _ in range(4)] == [2, 2, 4, 4]


SPACES = [
    Box(-2, 3, (2, 3)),
    Box(0, 9, (), np.int64),
    Box(np.float32([-np.inf, 0, 1]), np.float32([np.inf, np.inf, 1])),
    Discrete(3, start=-1),
    MultiDiscrete([[2, 3], [4, 5]], start=[[1, -7], [0, 2]]),
    MultiBinary([2, 2]),
    Dict(b=Tuple([Discrete(2, start=5), Box(0, 1, (2,), np.float64)]), a=Dict(c=MultiBinary(3))),
]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
@pytest.mark.filterwarnings("ignore:.*Box action space")
def test_any_space_trains_saves_and_acts(space, mode, tmp_path):
    network = up.Network(previous_action=True)
    trainer = toys.trainer(batch_of([lambda: toys.Random(space, space)] * 2, mode), None, network, run_dir=tmp_path)
    trainer.train(16)
    obs = space.sample()
    action = up.load(tmp_path).act(obs)
    assert space.contains(action)
    assert gymnasium.utils.env_checker.data_equivalence(action, trainer.agent().act(obs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "space", [Box(0, 255, (50, 20, 3), np.uint8), Box(0, 1, (2, 7, 7)), Box(0, 255, (20, 30), np.uint8)]
)
def test_an_image_gets_a_cnn(space):
    trainer = toys.trainer(lambda: toys.Random(Dict(image=space, speed=Box(0, 1))), up.PPO(epochs=1))
    convolution = trainer.policy.actor.encoder.images[0].layers[0]
    before = convolution.weight.clone()
    trainer.step()
    assert not torch.equal(convolution.weight, before)


def test_an_encoder_gets_observations_as_the_env_gave_them():
    seen, space = [], Dict(level=Discrete(3, start=7), arm=Tuple([Box(100, 101, (2,))]))

    class Encoder(torch.nn.Linear):
        def forward(self, obs):
            seen.append(obs)
            return super().forward(obs["arm"][0])

    network = up.Network(encoder=lambda space: Encoder(2, 4), previous_reward=True, previous_action=True)
    trainer = toys.trainer(lambda: toys.Random(space), None, network)
    trainer.step()
    trainer.agent().act({"level": 8, "arm": (np.float32([100.5, 101]),)})
    assert (seen[-1]["level"].tolist(), seen[-1]["arm"][0].tolist()) == ([8], [[100.5, 101]])


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_the_env_gets_the_clipped_action_and_the_rollout_the_drawn_one(engine):
    env = toys.Random(action_space=Box(np.float32([-1, 10]), np.float32([1, 30])))
    collector = toys.collector(env, 200, engine=engine)
    drawn = collector.collect().action[:, 0, 0]
    assert drawn[:, 0].max() > 2
    assert_allclose(env.actions, drawn.clip(-1, 1) * [1, 10] + [0, 20], rtol=1e-6)
    assert_allclose(
        make_engine(collector._policy, engine)[0].log_probs(collector.rollout), collector.rollout.log_prob, atol=1e-5
    )


@every_mode
def test_the_previous_action_and_reward_are_inputs_within_an_episode(mode):
    network = up.Network(previous_action=True, previous_reward=True)
    collector = toys.collector(batch_of([lambda: toys.Random(length=3)], mode), 9, 1, network)
    rollout = collector.collect()
    index, place = rollout.with_final_observations()
    shown = rollout.obs.reshape(-1, 5)[index[:, 0, 0]][:, [0, 4]]
    for t in np.flatnonzero(rollout.counted):
        assert_allclose(shown[place[t, 0] + 1], [rollout.action[t].item(), rollout.reward[t].item()], rtol=1e-6)
    assert (rollout.obs[:9][rollout.start[:9]][:, [0, 4]] == [-1, 0]).all()


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper])
def test_rows_that_share_an_env_are_refused(wrap):
    env = toys.Counter()
    shared = gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([toys.Counter, *[lambda: wrap(env)] * 2]))
    with pytest.raises(EnvError, match="3 rows share an env"):
        toys.collector(shared, 2)
    with pytest.raises(EnvError, match="the same env every time"):
        toys.collector(lambda: wrap(env), 2, 4, vector="pool", processes=2)


def test_a_vector_env_that_steps_only_some_of_its_envs_is_refused():
    env = pytest.importorskip("ale_py.vector_env").AtariVectorEnv("pong", 2, batch_size=1, num_threads=1)
    with pytest.raises(EnvError, match="batch_size=1 under num_envs=2"):
        toys.collector(env, 2)


class OldStep(toys.Counter):
    def step(self, action):
        return self.buffer, 1.0, False, {}


class OldReset(toys.Counter):
    def reset(self, *, seed=None, options=None):
        return self.buffer


class NoSeed(toys.Counter):
    def reset(self):
        return self.buffer


@pytest.mark.parametrize("old", [OldStep, OldReset, NoSeed])
@pytest.mark.parametrize("how", ["plain", "wrapped", "pool", SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_the_old_gym_api_is_named_wherever_the_env_runs(old, how):
    wrapped = lambda: gymnasium.wrappers.RecordEpisodeStatistics(old())  # noqa: E731
    env = {"plain": old, "wrapped": wrapped, "pool": wrapped}.get(how) or how([old] * 2)
    with pytest.raises(EnvError, match="old Gym API"):
        toys.collector(env, 2, vector="pool" if how == "pool" else "sync").collect()
