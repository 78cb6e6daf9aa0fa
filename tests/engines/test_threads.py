import copy
import os
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import upswing as up
from tests import toys
from tests.engines.test_native import CASES, LOSSES, random_targets
from upswing.data.draws import Passes
from upswing.engines.native import crew, engine
from upswing.kernels import elementwise, handover
from upswing.kernels.program import Program


@pytest.fixture(autouse=True)
def share_even_small_work(monkeypatch):
    monkeypatch.setattr(engine, "LEAST_SHARE", 1)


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


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_results_do_not_depend_on_whether_the_helper_comes(memory, monkeypatch):
    def train():
        trainer = up.Trainer("upswing/CartPole-v1", up.PPO(), up.Network(memory=memory), seed=0, threads=2)
        losses = [trainer.step()["value_loss"] for _ in range(5)]
        return losses, toys.weights(trainer.policy).tolist()

    helped = train()
    monkeypatch.setattr(crew.Helper, "wake", lambda helper: None)
    assert train() == helped


@pytest.mark.skipif(not hasattr(os, "sched_yield"), reason="needs POSIX")
def test_a_helper_does_an_offered_job_exactly_once():
    helper, ones, sums = crew.Helper(), np.ones((1, 3), np.float32), np.zeros((1, 3), np.float32)
    job, offer, collect = Program(), Program(), Program()
    job.add(elementwise.add, sums, ones, sums)
    offer.add(handover.offer, helper.post, offer.as_call(job))
    collect.add(handover.collect, helper.post)
    offer.run()
    for _ in range(6000):
        if sums.any():
            break
        helper.wake()
        time.sleep(0.01)
    assert sums.any()
    collect.run()
    assert_array_equal(sums, ones)
