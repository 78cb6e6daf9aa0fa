"""Loops around an env, in several styles. Each is recognised, stays silent under sound changes, and is named once
an edit leaves its graph whole and its mathematics wrong."""

import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from upswing.doctor import watch
from upswing.doctor.script import run_script

LOOPS = Path(__file__).parent / "corpus" / "loops"

RECOGNISED = {
    "vector_ppo": "GAE, gamma 0.99, lambda 0.95, clip 0.2, lambda-returns as value targets, cut at terminations",
    "numpy_buffer": "GAE, gamma 0.98, lambda 0.9, clip 0.1, returns as value targets, bootstrapped at truncations",
    "episode_lists": "discounted returns, gamma 0.97",
    "short_rollouts": "discounted returns less a baseline, gamma 0.9, returns as value targets, cut at terminations",
    "every_step": "one-step TD errors, gamma 0.95, one-step returns as value targets, cut at terminations",
    "corridor": "GAE, gamma 0.9, lambda 0.8, clip 0.3, one-step returns as value targets, cut at terminations",
    "team": "GAE, gamma 0.95, lambda 0.9",
    "replayed_lstm": "discounted returns, gamma 0.9, cut at terminations",
    "turns": "discounted returns, gamma 0.9",
    "padded_episodes": "discounted returns, gamma 1, cut at terminations",
    "own_normalisers": "GAE, gamma 0.97, lambda 0.9, lambda-returns as value targets, cut at terminations",
}

STANDARDISE = "(advantage - advantage.mean()) / (advantage.std() + 1e-8)"
SURROGATE = "torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))"
ACTING_COPY = "for _ in range(2):\n    for t", "import copy\ntwin = copy.deepcopy(actor)\nfor _ in range(4):\n    for t"
RELOAD = "optimizer.step()", "optimizer.step()\n            twin.load_state_dict(actor.state_dict())"
# For each loop: the codes, and then pairs of a text and its replacement.
EDITS = {
    "vector_ppo": [
        ("", "torch.tensor(reward)", "torch.tensor(reward) * 0.01"),
        ("", "torch.tensor(reward)", "torch.tensor(reward - 10.0 * terminated)"),
        ("", "torch.tensor(reward)", "torch.tensor(reward) + now[:, 2].abs()"),
        ("", "torch.Tensor(after)", "torch.Tensor((after - after.mean()) / after.std())"),
        ("", "= advantages.reshape(-1)[rows]", "= (advantages / 3).exp().clamp(max=20).reshape(-1)[rows]"),
        ("", "0.5 * value_loss", "0.5 * value_loss + (ratio - 1 - ratio.log()).mean()"),
        ("", SURROGATE, "(-advantage * ratio.clamp(max=1.5))"),
        ("", SURROGATE, "(-advantage * ratio.detach().clamp(0.8, 1.2) * new)"),
        ("", SURROGATE, "(-advantage * ratio * ~((ratio - 1) * advantage.sign() > 0.2))"),
        ("", "1.2)).mean()", "1.2)).minimum(3 * advantage.abs()).mean()"),
        (
            "",
            "policy_loss - 0.01",
            "-policy_loss + 0.01",
            "+ 0.5 * value",
            "- 0.5 * value",
            "3e-4",
            "3e-4, maximize=True",
        ),
        ("credit-leak", "following * alive", "following"),
        ("credit-leak", "LAMBDA * alive", "LAMBDA"),
        ("credit-leak", "terminated | truncated", "truncated"),
        ("misplaced-cut", "dones[t + 1]", "dones[t]"),
        ("misplaced-cut", "(1 - done, last)", "(done, last)", "1 - dones[t + 1]", "dones[t + 1]"),
        ("misplaced-cut", "critic(now).flatten(), 0,", "torch.zeros(N), 0,"),
        ("time-reversed", "reversed(range(T))", "range(T)"),
        ("time-reversed", "GAMMA * following * alive - values[t]", "GAMMA * values[t] * alive - following"),
        ("truncation-as-end", '"sync"', '"sync", max_episode_steps=15'),
        ("discount-mismatch", "GAMMA * following", "0.9 * following"),
        ("discount-mismatch", "GAMMA * LAMBDA", "LAMBDA"),
        ("", "0.99, 0.95", "0.993, 0.9371"),
        ("broken-clip", "clamp(0.8, 1.2)", "clamp(1.2, 0.8)"),
        ("value-target", "advantages + values", "advantages"),
        ("value-target", "advantages + values", "values"),
        ("value-target", "advantages + values", "rewards"),
        ("value-target", "advantages + values", "advantages - values"),
        ("value-target", "advantages + values", "(advantages - advantages.mean()) / advantages.std() + values"),
        ("mispaired", "= advantages.reshape(-1)[rows]", "= advantages.T.reshape(-1)[rows]"),
        ("mispaired", "= advantages.reshape(-1)[rows]", "= advantages.reshape(-1)[np.random.permutation(rows)]"),
        ("mispaired", "= advantages.reshape(-1)[rows]", "= advantages.roll(1, 0).reshape(-1)[rows]"),
        ("mispaired", "returns.reshape(-1)[rows]", "returns.reshape(-1)[np.sort(rows)]"),
        ("zero-advantage", STANDARDISE, "advantage - advantage[None].mean(0)"),
        ("zero-advantage", "= advantages.reshape(-1)[rows]", "= torch.zeros(T * N)[rows]"),
        ("broken-clip", "torch.max(", "torch.min("),
        ("broken-clip", "clamp(0.8, 1.2)", "clamp(-0.2, 0.2)"),
        ("broken-clip", "clamp(0.8, 1.2)", "clamp(0.8, 12)"),
        ("broken-clip", "-advantage * ratio.clamp(0.8, 1.2))", "-advantage * ratio + 0 * ratio.clamp(0.8, 1.2))"),
        ("broken-clip", SURROGATE, "(-advantage * ratio.clamp(0.8, 1.2))"),
        ("constant-ratio", "log_probs.reshape(-1)[rows]", "new.detach()"),
        ("missing-log", "(new - log_probs.reshape(-1)[rows])", "(new.exp() - log_probs.exp().reshape(-1)[rows])"),
        ("missing-log", "(new - log_probs.reshape(-1)[rows]).exp()", "new / log_probs.reshape(-1)[rows]"),
        ("wrong-sign", "loss = policy_loss -", "loss = -policy_loss -"),
        ("wrong-sign", "= advantages.reshape(-1)[rows]", "= (values - returns).reshape(-1)[rows]"),
        ("entropy-sign", "- 0.01", "+ 0.01"),
        ("stale-observation", "now, done = torch.Tensor(after),", "_, done = torch.Tensor(after),"),
        ("stale-observation", "logits=actor(now)", "logits=actor(obs[t - 1])"),
        ("wrong-action", "envs.step(action.numpy())", "envs.step(policy.sample().numpy())"),
        ("wrong-action", "envs.step(action.numpy())", "envs.step(policy.logits.argmax(-1).numpy())"),
        ("wrong-action", "log_prob(actions.reshape(-1)[rows])", "log_prob(current.sample())"),
        (
            "wrong-action",
            "obs[t], dones[t] = now, done",
            "dones[t] = done",
            "rewards[t] = t",
            "obs[t], rewards[t] = torch.Tensor(after), t",
        ),
        ("zero-gradient", "0.5 * value_loss", "0 * value_loss"),
        ("misplaced-cut", "critic(now).flatten(), 0,", "values[-1], 0,"),
        ("value-target", "returns.reshape(-1)[rows])", "(advantage + values.reshape(-1)[rows]))"),
        ("train-mode", "nn.Tanh(), nn.Linear(16, 2)", "nn.Tanh(), nn.Dropout(), nn.Linear(16, 2)"),
        ("", "actor(now)", "actor(now / 2)", "actor(seen)", "actor(seen / (2 + seen.std() / 99))"),
        ("reset-step", "SameStep", "NextStep"),
        ("credit-leak reset-step", "SameStep", "NextStep", "LAMBDA * alive", "LAMBDA"),
        ("off-policy", "logits=actor(now)", "logits=actor(now) / 2"),
        ("off-policy", "logits=actor(now)", "logits=twin(now)", *ACTING_COPY),
        ("", "logits=actor(now)", "logits=twin(now)", *ACTING_COPY, *RELOAD),
        ("off-policy", "logits=actor(now)", "logits=actor(now * 3)"),
        ("off-policy", "logits=actor(seen)", "logits=actor(seen / seen.std(0))"),
        ("mispaired", "log_probs.reshape(-1)[rows]", "log_probs.T.reshape(-1)[rows]"),
        (
            "zero-advantage",
            "reversed(range(T))",
            "reversed(range(T - 1))",
            "for _ in range(2):\n    for t",
            "for _ in range(3):\n    for t",
        ),
        ("wrong-credit", "= advantages.reshape(-1)[rows]", "= obs[..., 0].reshape(-1)[rows].mul(99).sin()"),
        (
            "credit-leak broken-clip entropy-sign",
            "LAMBDA * alive",
            "LAMBDA",
            "torch.max(",
            "torch.min(",
            "- 0.01",
            "+ 0.01",
        ),
    ],
    "numpy_buffer": [
        ("", "[1.0, 1.0, 1.0]", "[1.0, 1.0, 8.0]"),
        ("", "r / 10", "max(r, -1)"),
        ("", "r / 10", "r / (1 + step / 100)"),
        ("", "np.clip(a.numpy(), -2, 2)", "2 * np.tanh(a.numpy())"),
        ("truncation-as-end", "0.0 if terminated", "0.0 if truncated"),
        ("truncation-as-end", "0.0 if terminated", "0.0 if truncated", "[1.0, 1.0, 1.0]", "[1.0, 1.0, 8.0]"),
        (
            "credit-leak",
            "value(tensor(o / scale))",
            "value(tensor(o := env.reset()[0] if truncated else o))",
            "o = env.reset()[0]\n",
            "pass\n",
        ),
        ("discount-mismatch", "last], 0.98)", "last], 0.9)"),
        ("time-reversed", "reversed(range(len(x)))", "range(len(x))"),
        ("stale-observation", "                o = env.reset()[0]", "                env.reset()"),
        ("wrong-action", "np.clip(a.numpy(), -2, 2)", "np.clip(pi.sample().numpy(), -2, 2)"),
        ("wrong-action", "acts.append(a.numpy())", "acts.append(a.clamp(-1, 1).numpy())", "-2, 2", "-1, 1"),
        ("entropy-sign", "- 0.01", "+ 0.01"),
        (
            "mispaired zero-gradient",
            "states)), log_std.exp())",
            "states)), log_std.clamp(-3, -1).exp())",
            " - 0.01 * log_std.sum()",
            "",
        ),
    ],
    "episode_lists": [
        ("", "gains = torch.tensor(gains)", "gains = torch.tensor(gains) * 0.97 ** torch.arange(len(gains))"),
        ("time-reversed", "gains.insert(0, gain)", "gains.append(gain)"),
        ("wrong-sign", "-score * gain", "score * gain"),
        (
            "",
            "reward + 0.97 * gain",
            "len(rewards)",
            "(gains - gains.mean()) / (gains.std() + 1e-8)",
            "gains / len(gains)",
        ),
        ("wrong-credit", "gains = torch.tensor(gains)", "gains = torch.tensor(gains).mul(99).sin()"),
        ("ignored-end", "terminated or truncated", "len(rewards) == 50"),
        ("ignored-end", "terminated or truncated", "terminated", '"CartPole-v1"', '"CartPole-v1", max_episode_steps=9'),
        ("missing-log", "[action].log()", "[action]"),
        ("stale-observation", "    state = env.reset()[0]", "    env.reset()"),
        ("zero-gradient", "nn.ReLU()", "nn.Threshold(50, 0)"),
    ],
    "short_rollouts": [
        ("credit-leak", "0.9 * alive * gain", "0.9 * gain"),
        ("misplaced-cut", "[:, 0].detach(), 0", "[:, 0].detach() * 0, 0"),
        ("time-reversed", "reversed(steps)", "steps"),
        ("state-survives-reset", "hidden * alive[:, None]", "hidden"),
        ("entropy-sign", "-(log_p.exp()", "(log_p.exp()"),
        ("wrong-sign", "- score", "+ score"),
    ],
    "every_step": [
        ("credit-leak", " * (not terminated)", ""),
        ("truncation-as-end", "not terminated", "not done"),
        ("stale-observation", "        state = after", ""),
        ("wrong-sign", "(target - value)", "(value - target)"),
        ("leaky-target", "critic(after).detach()", "critic(after)"),
    ],
    "corridor": [
        ("credit-leak", "0.8 * goes_on", "0.8"),
        ("misplaced-cut", "torch.tensor(advantages[::-1])", "r.clone()"),
        ("time-reversed", "advantages[::-1]", "advantages"),
        ("broken-clip", "torch.min", "torch.max"),
        (
            "constant-ratio",
            "/ old[rows]",
            "/ pi(features).softmax(-1).gather(1, a[rows, None])[:, 0].detach()",
            "split(32)",
            "split(16)",
        ),
        ("stale-observation", "env.reset()[0] if done else after", "(env.reset(), after)[1] if done else after"),
    ],
    "team": [
        ("credit-leak", "0.9 * goes_on", "0.9"),
        ("truncation-as-end", "0.95 * following", "0.95 * following * goes_on"),
    ],
    "replayed_lstm": [
        ("state-survives-reset", "keep * state[1]", "state[1]"),
        ("state-survives-reset", "first, starts)", "first, starts * (torch.arange(T) == 0)[:, None])"),
        ("misplaced-cut", "1 - dones[t]", "1 - starts[t]"),
    ],
    "sliding_window": [
        ("wrong-sign", "square() - policy", "square() + policy"),
    ],
    "padded_episodes": [
        ("", "reward.flip(1).cumsum(1).flip(1)", "reward.sum(1, keepdim=True) * reward"),
        ("wrong-sign", "reward.flip(1).cumsum(1).flip(1)", "reward.sum(1, keepdim=True) * reward", "(-Cat", "(Cat"),
        ("wrong-sign", "(-Cat", "(Cat"),
        ("time-reversed", "reward.flip(1).cumsum(1).flip(1)", "reward.cumsum(1)"),
    ],
    "own_normalisers": [("credit-leak", "*ends, gamma", "ends[1], ends[1], gamma")],
    "turns": [("time-reversed", "reversed([", "(["), ("wrong-sign", "loss - score", "loss + score")],
}


def edited(name, changes):
    source = (LOOPS / f"{name}.py").read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def run(source, folder, seed=0):
    (folder / "loop.py").write_text(source)
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)
    outcome = run_script(folder / "loop.py")
    assert (outcome.ending, outcome.report.notes) == ("finished", [])
    return outcome.report


@pytest.mark.slow
@pytest.mark.parametrize("name", RECOGNISED)
def test_the_loop_is_recognised(name, tmp_path):
    report = run(edited(name, ()), tmp_path)
    assert (report.findings, report.unchecked) == ([], [])
    assert ", ".join(report.recognised).startswith(RECOGNISED[name])


@pytest.mark.slow
def test_what_follows_no_exact_rule_is_measured_and_not_called_harmless(tmp_path):
    report = run(edited("sliding_window", ()), tmp_path)
    assert not report.findings and re.search(r"may have gone unseen.* estimator is 0\.9", report.unchecked[0])


@pytest.mark.slow
def test_a_buffer_that_is_never_emptied_is_named(tmp_path):
    kept = (
        "for _ in range(2):\n    steps = []",
        "steps = []\nfor _ in range(5):",
        "randperm(96)",
        "randperm(len(steps))",
    )
    pole = (
        "Corridor(), torch",
        'gym.make("CartPole-v1"), torch',
        "Linear(7",
        "Linear(4",
        "eye[s2]",
        "s2",
        "(eye[s])",
        "(s)",
        "), eye[s]",
        "), s",
    )
    report = run(edited("corridor", (*kept, *pole, "eye[state]", "torch.tensor(state)")), tmp_path)
    assert "Empty the buffer" in report.findings[0].message, report


def test_a_scripts_own_warning_stays_on_its_line():
    with pytest.warns(UserWarning, match="target size") as caught, watch():
        line = (torch.nn.functional.mse_loss(torch.ones(2), torch.ones(2, 1)), sys._getframe().f_lineno)[1]
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "codes", "changes"),
    [
        pytest.param(name, codes, changes, id=f"{name}-{codes or 'sound'}-{number}")
        for name, edits in EDITS.items()
        for number, (codes, *changes) in enumerate(edits)
    ],
)
def test_the_edit_gives_just_its_findings(name, codes, changes, tmp_path):
    report = run(edited(name, changes), tmp_path)
    assert [finding.code for finding in report.findings] == codes.split(), report
