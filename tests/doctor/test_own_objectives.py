"""Upswing's own training, held to what the doctor asks of others."""

from functools import partial

import pytest

import upswing as up
from upswing.doctor import check_algorithm, watch
from upswing.doctor.checks.probes import PROBES

OBJECTIVES = {
    "ppo": partial(up.PPO, epochs=2, minibatches=2),
    "impala": up.IMPALA,
    "awr": partial(up.AWR, batches=4, batch_size=96),
    "reinforce": up.Reinforce,
}
QUIET = {"seed": 0, "progress": False}


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_it_passes_the_probes(objective):
    def train(make_env, gamma):
        network = up.Network(hidden=(16,), memory="gru", memory_size=16)
        options = OBJECTIVES[objective](gamma=gamma, lr=0.01)
        trainer = up.Trainer(make_env, options, network, num_envs=8, rollout_steps=12, **QUIET)
        trainer.train(4000)
        agent = trainer.agent()

        def predict(observations):
            agent.reset()
            return [(agent.value(seen), agent.act(seen))[::-1] for seen in observations][-1]

        return predict

    report = check_algorithm(train, probes=list(PROBES))
    assert (report.findings, report.notes) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(("env", "memory"), [("CartPole-v1", None), ("Pendulum-v1", "lstm"), ("CartPole-v1", "gtrxl")])
def test_the_torch_engine_has_no_finding(objective, env, memory):
    with watch() as report:
        network = up.Network(hidden=(8,), memory=memory)
        up.Trainer(env, OBJECTIVES[objective](), network, num_envs=4, rollout_steps=8, engine="torch", **QUIET).train(
            96
        )
    assert (report.findings, report.notes) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["torch", "native"])
def test_both_kinds_of_end_have_no_finding(engine):
    options = {"env_kwargs": {"max_episode_steps": 19}, "num_envs": 3, "rollout_steps": 32, "engine": engine}
    with watch() as report:
        up.Trainer("CartPole-v1", OBJECTIVES["ppo"](), up.Network(hidden=(8,)), **options, **QUIET).train(288)
    assert report.findings == []
