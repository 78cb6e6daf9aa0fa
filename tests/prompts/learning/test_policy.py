from collections import Counter
from itertools import permutations

import pytest
import torch
from torch.nn.functional import normalize

from upswing.prompts.learning.policy import SelectionPolicy

OFFERED = torch.tensor([True, True, False, True, True])


def make(shots, *, trained):
    generator = torch.Generator().manual_seed(0)
    candidates = normalize(torch.randn(5, 7, generator=generator))
    policy = SelectionPolicy(candidates, shots=shots, rank=3, temperature=1.0, generator=generator)
    for weights in policy.parameters() if trained else ():
        weights.data += 0.5 * torch.randn(weights.shape, generator=generator)
    return policy, normalize(torch.randn(4, 7, generator=generator))


def probabilities(policy, question):
    draws = list(permutations([0, 1, 3, 4], policy.shots))
    log_prob, _ = policy(question.expand(len(draws), -1), OFFERED.expand(len(draws), -1), torch.tensor(draws))
    return dict(zip(draws, log_prob.exp().tolist(), strict=True))


@pytest.mark.parametrize("shots", [1, 2, 3, 4])
def test_the_probabilities_of_ordered_draws_sum_to_one(shots):
    policy, questions = make(shots, trained=True)
    assert sum(probabilities(policy, questions[0]).values()) == pytest.approx(1, abs=1e-5)


def test_draws_follow_those_probabilities():
    policy, questions = make(2, trained=True)
    count, generator = 20_000, torch.Generator().manual_seed(1)
    drawn = policy.draw(questions[0].expand(count, -1), OFFERED.expand(count, -1), generator)
    shares = {draw: n / count for draw, n in Counter(map(tuple, drawn.tolist())).items()}
    assert shares == pytest.approx(probabilities(policy, questions[0]), abs=0.01)


def test_it_starts_as_nearest_neighbour():
    policy, questions = make(3, trained=False)
    similarity = (questions @ policy.candidates.T).masked_fill(~OFFERED, -9)
    assert torch.equal(policy.draw(questions, OFFERED.expand(4, -1)), similarity.topk(3).indices)


def test_the_bias_alone_holds_a_fixed_set():
    policy, questions = make(2, trained=False)
    policy.bias.data[0, 3] = policy.bias.data[1, 1] = 3
    assert policy.draw(questions, OFFERED.expand(4, -1)).tolist() == [[3, 1]] * 4


def test_a_pick_depends_on_the_earlier_ones_and_on_its_position():
    policy, questions = make(2, trained=True)
    p = probabilities(policy, questions[0])
    first = {pick: sum(value for draw, value in p.items() if draw[0] == pick) for pick in (3, 4)}
    assert p[0, 3] / p[0, 4] != pytest.approx(p[1, 3] / p[1, 4], rel=0.05)
    policy.earlier.data.zero_()
    p = probabilities(policy, questions[0])
    assert p[0, 3] / p[0, 4] == pytest.approx(p[1, 3] / p[1, 4], rel=1e-4)
    assert p[0, 3] / p[0, 4] != pytest.approx(first[3] / first[4], rel=0.05)


def test_a_forced_pick_has_log_probability_zero_and_finite_gradients():
    policy, questions = make(1, trained=True)
    log_prob, entropy = policy(questions[:1], torch.eye(5, dtype=torch.bool)[2:3], torch.tensor([[2]]))
    (log_prob + entropy).backward()
    assert (log_prob.item(), entropy.item()) == (0, 0)
    assert policy.key.grad.isfinite().all()
