import copy
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import upswing as up
from tests import toys
from tests.engines.test_native import CASES, LOSSES, random_targets
from upswing.compiler import threads as thread_pool
from upswing.compiler.kernels import adam
from upswing.compiler.kernels.jit import kernel
from upswing.compiler.program import Program
from upswing.engines.native import actor, blocks, engine, optimizer
from upswing.envs import Task
from upswing.objectives.minibatches import Passes


@pytest.fixture(autouse=True)
def share_even_small_work(monkeypatch):
    for module in (actor, blocks, optimizer):
        monkeypatch.setattr(module, "LEAST_SHARE", 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "threads", "envs"),
    [
        *((case, 2, 4) for case in ("mlp", "lstm shared", "comm")),
        *((case, 3, 11) for case in ("mlp", "mixed", "embedding", "lstm", "team", "comm lstm")),
        *((case, 4, 3) for case in ("mixed", "lstm", "comm")),
    ],
)
def test_threads_find_what_one_does(case, threads, envs):
    policy = toys.policy(*CASES[case])
    one, many = engine.NativeEngine(policy), engine.NativeEngine(copy.deepcopy(policy), threads=threads)
    rollout = toys.random_rollout(policy, 13, envs)
    rollout.truncated[:] = rollout.start[1:14]
    index, _ = rollout.with_final_observations()
    assert_allclose(many.values(rollout, index), one.values(rollout, index), atol=1e-6)
    assert_allclose(many.log_probs(rollout), one.log_probs(rollout), atol=1e-6)

    arguments = LOSSES["clipped"], random_targets(rollout, one), 1e-3
    for epoch in Passes(2, 2).indexes(rollout, np.random.default_rng(0)).by_epoch():
        assert many.fit(rollout, epoch, *arguments) == pytest.approx(
            one.fit(rollout, epoch, *arguments), rel=1e-3, abs=1e-5
        )
    torch.testing.assert_close(toys.weights(many.policy), toys.weights(one.policy), atol=3e-5, rtol=0)


needs_posix = pytest.mark.skipif(not thread_pool.CAN_HELP, reason="needs POSIX")


@kernel
def wait_for_helper(mailbox):
    """In the place of `collect`, which would take the job back on a busy machine."""
    while not thread_pool._compare_and_swap(mailbox, thread_pool.EMPTY, thread_pool.EMPTY):
        thread_pool._yield_core()


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("memory", [None, "lstm"])
def test_results_do_not_depend_on_whether_the_helper_comes(memory, monkeypatch):
    def train(helps):
        network = up.Network((8,), memory=memory, memory_size=8)
        trainer = toys.trainer(
            "upswing/CartPole-v1", up.PPO(epochs=1), network, num_envs=16, engine="native", threads=2
        )
        (helper,), done = trainer._state.learner.engine._state.pool._helpers, threading.Event()

        def serve():
            while helps and not done.is_set():
                helper._serve.run()

        threading.Thread(target=serve).start()
        try:
            losses = [trainer.step()["value_loss"] for _ in range(3)]
        finally:
            done.set()
        return helper.mailbox[thread_pool.SERVED], losses, toys.weights(trainer.policy).tolist()

    monkeypatch.setattr(thread_pool.HelperThread, "wake", lambda helper: None)
    unserved, *alone = train(helps=False)
    monkeypatch.setattr(thread_pool, "collect", wait_for_helper)
    served, *helped = train(helps=True)
    assert unserved == 0 and served >= 3 * 8
    assert helped == alone


@needs_posix
def test_a_helper_does_an_offered_job_exactly_once():
    helper, rows = thread_pool.HelperThread(), np.float32([[0, 0, 0], [1, 1, 1]])
    job, offer, collect = Program(), Program(), Program()
    job.add(adam.add_up, rows, np.zeros(1))
    offer.add(thread_pool.offer, helper.mailbox, offer.as_call(job), np.zeros(1, np.int64))
    collect.add(thread_pool.collect, helper.mailbox)
    offer.run()
    for _ in range(100 * toys.PATIENCE):
        if rows.all():
            break
        helper.wake()
        time.sleep(0.01)
    assert rows.all()
    collect.run()
    assert_array_equal(rows, 1)


def lottery(limit):
    """Each step shows its draw, and raises if that is over `limit`."""

    def reset(state, obs, rng):
        obs[0] = rng.random()

    def step(state, action, obs, rng):
        obs[0] = rng.random()
        if obs[0] > limit:
            raise ValueError("unlucky")
        return 1.0, obs[0] < 0.2

    return Task(Box(0, 1, (1,)), Discrete(2), (0.0,), reset, step)


@pytest.mark.slow
def test_each_threads_envs_have_draws_of_their_own_and_resume_exactly(tmp_path):
    task, network = lottery(2.0), up.Network((8,), previous_action=True)
    trainer = toys.trainer(task, None, network, num_envs=13, threads=3, run_dir=tmp_path)
    trainer.train(208)
    resumed = up.Trainer.resume(shutil.copytree(tmp_path, tmp_path / "copy"), env=task)
    seen = []
    for each in (trainer, resumed):
        each.step()
        seen.append((rollout := each._state.source.rollout).obs[:9].copy())
    assert len(trainer._state.source._groups) == 3
    assert_array_equal(*seen)
    assert len(np.unique(seen[0][..., rollout.observations.real])) == 9 * 13
    remembered = rollout.obs[1:9, ..., rollout.observations.previous_choices]
    assert_array_equal(remembered, np.where(rollout.start[1:9, ..., None], -1, rollout.action))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_an_error_in_any_threads_envs_is_traced(seed):
    with pytest.raises(ValueError, match=r"unlucky\nRaised in env \d+ at step"):
        toys.trainer(lottery(0.995), None, up.Network((8,)), num_envs=13, threads=3, seed=seed).train(5000)
