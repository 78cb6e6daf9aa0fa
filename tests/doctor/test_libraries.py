"""Real training by well-tested libraries gives no finding."""

import pytest
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from upswing.doctor import watch

REPLAY = {"learning_starts": 40, "batch_size": 16, "buffer_size": 200}
ROLLOUT = {"n_steps": 32, "batch_size": 16, "n_epochs": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        (PPO, "CartPole-v1", ROLLOUT),
        (PPO, "Pendulum-v1", {**ROLLOUT, "use_sde": True}),
        (A2C, "CartPole-v1", {}),
        (A2C, "Pendulum-v1", {}),
        (SAC, "Pendulum-v1", REPLAY),
        (TD3, "Pendulum-v1", REPLAY),
        (DQN, "CartPole-v1", {**REPLAY, "target_update_interval": 20}),
        (RecurrentPPO, "CartPole-v1", ROLLOUT),
    ],
)
def test_stable_baselines(algorithm, env, options):
    policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    with watch() as report:
        algorithm(policy, env, seed=0, policy_kwargs={"net_arch": [16]}, **options).learn(96)
    assert (report.findings, report.notes) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda envs: envs, VecNormalize, lambda envs: VecFrameStack(envs, 2)])
@pytest.mark.parametrize(("algorithm", "options"), [(PPO, ROLLOUT), (A2C, {})])
def test_stable_baselines_at_both_kinds_of_end(algorithm, options, wrap):
    with watch() as report:
        envs = wrap(make_vec_env("CartPole-v1", 3, seed=0, env_kwargs={"max_episode_steps": 19}))
        algorithm("MlpPolicy", envs, seed=0, policy_kwargs={"net_arch": [16]}, **options).learn(280)
    assert (report.findings, report.notes) == ([], [])
    assert wrap is VecNormalize or report.recognised[-2:] == ["cut at terminations", "bootstrapped at truncations"]
