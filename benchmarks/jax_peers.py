"""The peers that run on JAX, timed in a virtual environment of their own. Prints one line of JSON."""

import json
import statistics
import sys
import time

import jax
import numpy as np


def median_seconds(work, repeats):
    jax.block_until_ready(work())
    times = []
    for _ in range(repeats):
        began = time.process_time()
        jax.block_until_ready(work())
        times.append(time.process_time() - began)
    return statistics.median(times)


def time_rejax(envs, rollout_steps, epochs, minibatches, updates, lr):
    from rejax import PPO

    steps = int(envs * rollout_steps * updates)
    algorithm = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
        num_envs=int(envs),
        num_steps=int(rollout_steps),
        num_epochs=int(epochs),
        num_minibatches=int(minibatches),
        learning_rate=lr,
        max_grad_norm=0.5,
        ent_coef=0.0,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )
    # Its evaluation is left out of the time.
    train = jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train)
    key = jax.random.PRNGKey(0)
    speed = steps / median_seconds(lambda: train(key), 3)
    _, returns = algorithm.eval_callback(algorithm, train(key)[0], key)
    return speed, float(returns.mean())


def time_rlax(steps, batch):
    import rlax

    rng = np.random.default_rng(0)
    reward, value, ratio = (jax.numpy.asarray(rng.random((int(steps), int(batch)), np.float32)) for _ in range(3))
    values, discount = jax.numpy.concatenate([value, value[:1]]), 0.99 * (ratio > 0.01)
    gae = jax.jit(jax.vmap(lambda r, d, v: rlax.truncated_generalized_advantage_estimation(r, d, 0.95, v), 1, 1))
    vtrace = jax.jit(jax.vmap(rlax.vtrace_td_error_and_advantage, 1, 1))
    return {
        "gae": median_seconds(lambda: gae(reward, discount, values), 50),
        "vtrace": median_seconds(lambda: vtrace(value, value, reward, discount, ratio), 50),
    }


if __name__ == "__main__":
    print(json.dumps({"rejax": time_rejax, "rlax": time_rlax}[sys.argv[1]](*map(float, sys.argv[2:]))))
