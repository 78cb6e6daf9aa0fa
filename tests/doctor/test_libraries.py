"""Real training by well-tested libraries gives no finding."""

import pytest
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

from upswing.doctor import watch

REPLAY = {"learning_starts": 40, "batch_size": 16, "buffer_size": 200}
ROLLOUT = {"n_steps": 32, "batch_size": 16, "n_epochs": 2}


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
