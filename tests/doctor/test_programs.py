"""Whole training programs in many styles: each is silent as it stands, and named once one edit breaks it."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from upswing.doctor.script import run_script

PROGRAMS = Path(__file__).parent / "corpus" / "programs"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The program, the code, the text to replace and its replacement, and then, where it is not the edited line
# itself, some text on the line to blame.
EDITS = [
    ("ppo_single_file", "detached-graph", "= new_logp - ", "= new_logp.detach() - "),
    ("ppo_single_file", "broadcast", "new_value.view(-1) -", "new_value -"),
    ("ppo_single_file", "stale-gradient", "opt.zero_grad()", "pass", "loss.backward()"),
    (
        "ppo_single_file",
        "no-gradient",
        "nn.utils.clip_grad_norm_(agent.parameters(), 0.5)",
        "opt.zero_grad()",
    ),
    ("ppo_single_file", "not-optimized", "Adam(agent.parameters()", "Adam(agent.actor.parameters()"),
    ("ppo_single_file", "wrong-scale", "logits=self.actor(x))", "logits=self.actor(x).softmax(-1))"),
    (
        "ppo_single_file",
        "train-mode",
        "layer(16, 2, 0.01)",
        "nn.Dropout(), layer(16, 2)",
        "dist = Categorical",
    ),
    ("ppo_single_file", "softmax-axis", "logits=self.actor(x))", "probs=self.actor(x).softmax(0))"),
    ("reinforce_episodes", "wrong-sign", "[-lp * g", "[lp * g"),
    ("reinforce_episodes", "softmax-axis", "dim=1", "dim=0"),
    ("reinforce_episodes", "stale-graph", "del policy.saved[:]", "pass", "policy.saved.append"),
    ("reinforce_episodes", "detached-graph", "torch.cat(parts).sum()", "torch.Tensor(parts).sum()"),
    (
        "reinforce_episodes",
        "non-finite",
        "torch.tensor(gains)",
        "torch.tensor(gains) / torch.tensor(rewards).std()",
    ),
    ("actor_critic_steps", "leaky-target", "td.detach()", "td"),
    ("actor_critic_steps", "detached-graph", "torch.log(probs[a])", "torch.tensor(np.log(probs[a].item()))"),
    ("actor_critic_steps", "not-optimized", "critic_opt.step()", "critic_opt.step", "td.pow(2).backward()"),
    ("actor_critic_steps", "not-optimized", "RMSprop(critic.", "RMSprop(actor."),
    ("actor_critic_steps", "wrong-scale", "torch.log(probs[a])", "probs.log_softmax(-1)[a]"),
    ("dqn", "broadcast", "expected.unsqueeze(1)", "expected"),
    ("dqn", "broadcast", "keepdim=True)).squeeze(1)", "keepdim=True))", "expected = "),
    ("dqn", "not-optimized", "AdamW(online.", "AdamW(target."),
    ("dqn", "detached-graph", "q = online(s).gather", "q = online(s).data.gather"),
    ("sac", "detached-graph", "pi, logp = draw(s)", "pi, logp = (x.detach() for x in draw(s))"),
    ("sac", "not-optimized", "[*q1.parameters(), *q2.parameters()]", "q1.parameters()"),
    ("sac", "broadcast", "logp.sum(1, keepdim=True)", "logp.sum(1)", "y = r +"),
    ("sac", "stale-graph", "(logp - 1).detach()", "(logp - 1)", "return action, logp"),
    ("sac", "non-finite", "1 - action.pow(2) + 1e-6", "0.5 - action.pow(2)"),
    ("td3", "detached-graph", "[s, self.actor(s)]", "[s, torch.from_numpy(self.actor(s).detach().numpy())]"),
    ("td3", "stale-gradient", "self.actor_opt.zero_grad()", "pass", "actor_loss.backward()"),
    ("td3", "weights-overwritten", "self.critic.requires_grad_(True)", "self.actor[0].weight.data.normal_()"),
    ("gan", "detached-graph", "g_loss = -D(fake)", "g_loss = -D(fake.detach())"),
    ("gan", "stale-graph", "D(fake.detach()).mean()", "D(fake).mean()", "real, fake ="),
    ("gan", "stale-gradient", "G.zero_grad()", "D.zero_grad()", "g_loss.backward()"),
    ("vae", "wrong-scale", "with_logits(decoder(z),", "with_logits(decoder(z).sigmoid(),"),
    ("vae", "non-finite", "(0.5 * log_var).exp()", "log_var.sqrt()"),
    ("classifier", "wrong-scale", "F.cross_entropy(net(x),", "F.cross_entropy(F.softmax(net(x), 1),"),
    ("classifier", "stale-gradient", "opt.zero_grad()", "pass", ".backward()"),
    ("language_model", "non-finite", 'float("-inf")), 1)', 'float("-inf")), 0)', "attention = "),
    ("language_model", "softmax-axis", ".log_softmax(-1)", ".log_softmax(0)"),
    ("plain_tensors", "stale-gradient", "w.grad = None", "pass", "loss.backward()"),
    ("plain_tensors", "broadcast", "@ w2).squeeze(1)", "@ w2)", "action = "),
    ("plain_tensors", "no-gradient", "torch.randn(16)).detach()", "torch.randn(16))", "logp = "),
    ("plain_tensors", "leaky-target", "reward.mean()", "(state @ w1)[:, 0]"),
    ("recurrent_a2c", "stale-graph", "part.detach() for", "part for", "h, c = "),
    ("recurrent_a2c", "leaky-target", "advantage.detach()", "advantage"),
    ("recurrent_a2c", "state-shape", "(torch.zeros(1, 16), ", "(torch.zeros(16), ", "h, c = "),
    ("recurrent_a2c", "detached-graph", "log_prob.gather(1, action),", "log_prob.gather(1, action).data,"),
    ("recurrent_a2c", "wrong-scale", "= prob.multinomial", "= log_prob.multinomial"),
    ("ppo_two_policies", "broadcast", "values.detach().squeeze()", "values.detach()"),
    ("ppo_two_policies", "leaky-target", "values.detach().squeeze()", "values.squeeze()", "surrogate = "),
    ("ppo_two_policies", "not-optimized", "Adam(new.", "Adam(old."),
    ("discrete_sac", "softmax-axis", "dim=1)", "dim=0)"),
    ("discrete_sac", "detached-graph", "F.softmax(actor(s), dim=1)", "F.softmax(actor(s), dim=1).detach()"),
    ("sequence_reward", "wrong-sign", "loss = -(logp", "loss = (logp"),
    ("sequence_reward", "state-shape", "torch.zeros(1, 5, 12)", "torch.zeros(5, 1, 12)", "output, hidden ="),
    ("sequence_reward", "wrong-scale", "table[:, 0].exp()", "table[:, 0]"),
    ("sequence_reward", "broadcast", "logp.sum(1) *", "logp.sum(1, keepdim=True) *"),
    ("bernoulli_policy", "wrong-sign", "loss = -dist", "loss = dist"),
    ("bernoulli_policy", "wrong-scale", "Bernoulli(probs=", "Bernoulli(logits="),
]


def run(path):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return run_script(path)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(PROGRAMS.glob("*.py")), ids=lambda path: path.stem)
def test_the_program_is_healthy(path):
    outcome = run(path)
    assert (outcome.ending, outcome.report.findings, outcome.report.notes) == ("finished", [], [])


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: f"{edit[0]}-{edit[1]}")
def test_the_edit_is_named_first(edit, tmp_path):
    program, code, old, new, *elsewhere = edit
    source = (PROGRAMS / f"{program}.py").read_text()
    assert source.count(old) == 1
    broken = source.replace(old, new)
    place = broken.index(elsewhere[0]) if elsewhere else source.index(old)
    path = tmp_path / "broken.py"
    path.write_text(broken)
    report = run(path).report
    found = [(finding.code, finding.line) for finding in report.findings]
    assert found[:1] == [(code, broken.count("\n", 0, place) + 1)], str(report)
    assert not report.notes, str(report)
