import copy
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import upswing as up
from tests import toys
from tests.engines.test_native import CASES, LOSSES, random_targets
from upswing.data.draws import Passes
from upswing.engines.native import actor, blocks, crew, engine, optimizer
from upswing.kernels import adam, handover
from upswing.kernels.program import Program


@pytest.fixture(autouse=True)
def share_even_small_work(monkeypatch):
    for module in (actor, blocks, optimizer):
        monkeypatch.setattr(module, "LEAST_SHARE", 100)


@pytest.mark.parametrize("case", ["mlp", "mixed", "embedding", "lstm", "lstm shared", "team", "comm", "comm lstm"])
@pytest.mark.parametrize(("threads", "envs"), [(2, 4), (3, 11), (4, 3)])
def test_threads_find_what_one_does(case, threads, envs):
    policy = toys.policy(*CASES[case])
    one, many = engine.NativeEngine(policy), engine.NativeEngine(copy.deepcopy(policy), threads=threads)
    rollout = toys.random_rollout(policy, 13, envs)
    rollout.truncated[:] = rollout.start[1:14]
    index, _ = rollout.with_final_observations()
    assert_allclose(many.values(rollout, index), one.values(rollout, index), atol=1e-6)
    assert_allclose(many.log_probs(rollout), one.log_probs(rollout), atol=1e-6)

    lesson = LOSSES["clipped"], random_targets(rollout, one), 1e-3
    for epoch in Passes(2, 2).indexes(rollout, np.random.default_rng(0)):
        assert many.fit(rollout, epoch, *lesson) == pytest.approx(one.fit(rollout, epoch, *lesson), rel=1e-3, abs=1e-5)
    torch.testing.assert_close(toys.weights(many.policy), toys.weights(one.policy), atol=3e-5, rtol=0)


needs_posix = pytest.mark.skipif(not crew.CAN_HELP, reason="needs POSIX")


@needs_posix
@pytest.mark.parametrize("memory", [None, "lstm"])
def test_results_do_not_depend_on_whether_the_helper_comes(memory, monkeypatch):
    def train(until):
        network = up.Network(memory=memory)
        trainer = toys.trainer("upswing/CartPole-v1", None, network, num_envs=16, engine="native", threads=2)
        (helper,), losses = trainer._parts.learner.engine._setting.crew._helpers, []
        while not until(len(losses), helper.post[handover.SERVED]):
            losses.append(trainer.step()["value_loss"])
        return helper.post[handover.SERVED], losses, toys.weights(trainer.policy).tolist()

    served, *helped = train(lambda updates, served: served >= 20 or updates == 3000)
    assert served >= 20
    monkeypatch.setattr(crew.Helper, "wake", lambda helper: None)
    assert train(lambda updates, _: updates == len(helped[0])) == (0, *helped)


@needs_posix
def test_a_helper_does_an_offered_job_exactly_once():
    helper, rows = crew.Helper(), np.float32([[0, 0, 0], [1, 1, 1]])
    job, offer, collect = Program(), Program(), Program()
    job.add(adam.add_up, rows, np.zeros(1))
    offer.add(handover.offer, helper.post, offer.as_call(job), np.zeros(1, np.int64))
    collect.add(handover.collect, helper.post)
    offer.run()
    for _ in range(6000):
        if rows.all():
            break
        helper.wake()
        time.sleep(0.01)
    assert rows.all()
    collect.run()
    assert_array_equal(rows, 1)
