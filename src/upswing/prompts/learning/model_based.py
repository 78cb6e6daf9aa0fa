"""Episodes that cost no call: AWR's target policy, worked out from a model of the reward.

A Gaussian process predicts from the calls so far what every example would be worth to every training question. Unlike
the policy, it may read a question's right output, so it can learn a rule such as "an example with the same output
helps" from a hundred calls, and apply it to questions that were never asked.

    k(call, call') = sum over a, b of  variance[a, b] * alike_a(question, question') * alike_b(examples, examples')
                     + sum over f of  variance[f] * f(call) . f(call')

Questions are alike in any case, by embedding, by output, or by being the same. Examples are alike in any case, by
being the same, by output, or by embedding. Each f compares the question with its examples. The variances are fitted
to the evidence, so whatever explains nothing drops out.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from upswing.prompts.data.examples import normalize_text
from upswing.prompts.data.pool import Splits
from upswing.prompts.learning.policy import WORD

# The predictor is fitted again whenever the calls have grown by the first factor, and at the end by the second.
GROWTH, LAST_GROWTH = 1.6, 1.05
TARGET_TEMPERATURE = 0.3  # AWR's temperature, in standard deviations of a question's predicted gains.
WIDTH = 256  # Of a one-hot code. More kinds than this get random codes.
TUNED_CALLS, TUNED_PARTS, TUNING_STEPS = 640, 6, 5  # The variances are fitted on parts that are quick to invert.
SOLVED_CALLS = 3200  # More are split into parts, whose predictions are averaged.
MOST_GAINS = 2**24
# The variance that each term is pulled towards, and how hard, in observations.
PRIOR, PRIOR_WEIGHT = 0.002, 0.3
COMPARISONS = 3


class ModelBasedEpisodes(NamedTuple):
    """Episodes of the questions `numbers` [B] with the picks `positions` [B, K].

    `weights` [B, K, N] is what each example's log-probability counts for as each pick, given the other picks.
    """

    numbers: Tensor
    positions: Tensor
    weights: Tensor


class ModelBasedTargets:
    """Episodes and proposals from predicted rewards. It has neither until it `is_ready`."""

    def __init__(self, splits: Splits, shots: int, generator: torch.Generator) -> None:
        self._splits, self._generator = splits, generator
        self._predictor = RewardPredictor(splits, shots)
        self._observations: tuple[Tensor, Tensor] | None = None

    @property
    def is_ready(self) -> bool:
        return self._observations is not None

    def state(self) -> dict[str, Any]:
        return {"predictor": self._predictor.state(), "evidence": self._observations}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._predictor.load_state(state["predictor"])
        if state["evidence"]:
            self._predict(*state["evidence"])

    def observe(self, calls: Tensor, results: Tensor, *, last: bool) -> None:
        """Take in all `calls` [C, 1 + K] so far, and their `results` [C]. With `last`, no more will come."""
        fitted = len(self._observations[0]) if self._observations else 0
        if len(calls) > fitted * (LAST_GROWTH if last else GROWTH) and results.min() < results.max():
            self._predictor.tune(calls, results)
            self._predict(calls, results)

    def episodes(self, count: int) -> ModelBasedEpisodes:
        rows = torch.randint(len(self._numbers), (count,), generator=self._generator)
        logits = self._logits[rows]
        positions = self._sample(logits)
        taken = torch.zeros_like(logits, dtype=torch.bool).scatter_(2, positions[..., None], True)
        weights = logits.masked_fill(taken.any(1, keepdim=True) & ~taken, -torch.inf).softmax(2)
        return ModelBasedEpisodes(self._numbers[rows], positions, weights * self._question_weights[rows, :, None])

    def propose(self, numbers: Tensor, temperature_scale: Tensor) -> Tensor:
        """Promising picks [B, K] for these questions, at `temperature_scale` [B] times the temperature."""
        rows = torch.searchsorted(self._numbers, numbers).clamp(max=len(self._numbers) - 1)
        is_predicted = self._numbers[rows] == numbers  # For the others, all examples are equally promising.
        logits = self._logits[rows].nan_to_num(neginf=0.0).where(is_predicted[:, None, None], 0.0)
        offered = self._splits.offered(numbers.tolist())[:, None]
        return self._sample((logits / temperature_scale[:, None, None]).masked_fill(~offered, -torch.inf))

    def _predict(self, calls: Tensor, results: Tensor) -> None:
        self._numbers, gains = self._predictor.gains(calls, results)
        offered = self._splits.offered(self._numbers.tolist())[:, None]
        size = offered.sum(2, keepdim=True)
        advantage = (gains - (gains * offered).sum(2, keepdim=True) / size) * offered
        spread = (advantage.square().sum(2, keepdim=True) / size).sqrt().clamp(min=1e-9)
        self._logits = (advantage / (TARGET_TEMPERATURE * spread)).masked_fill(~offered, -torch.inf)
        # A question counts for as much as the choice of its examples matters.
        best_gains = advantage.amax(2)
        self._question_weights = best_gains / best_gains.sum(1).mean().clamp(min=1e-9)
        self._order = self._question_weights.sum(0).argsort(descending=True, stable=True).tolist()
        self._observations = calls, results

    def _sample(self, logits: Tensor) -> Tensor:
        """Distinct picks [B, K] from `logits` [B, K, N]. The pick that matters most has the first choice."""
        positions = torch.zeros(logits.shape[:2], dtype=torch.long)
        noisy = logits - torch.empty_like(logits).exponential_(generator=self._generator).clamp_(min=1e-30).log_()
        for k in self._order:
            positions[:, k] = noisy[:, k].argmax(1)
            noisy.scatter_(2, positions[:, k, None, None].expand(-1, logits.shape[1], 1), -torch.inf)
        return positions


class Gains(NamedTuple):
    """`values[b, k, n]` is what example n as pick k adds for question `numbers[b]`, in no fixed unit."""

    numbers: Tensor
    values: Tensor


class RewardPredictor:
    def __init__(self, splits: Splits, shots: int) -> None:
        questions, pool = splits.examples("train"), splits.pool.examples
        self._shots, self._size = shots, len(questions)
        self._questions, self._pool = splits.question_vectors[: self._size], splits.pool_vectors
        self._length_scale = float(self._questions.var(0, correction=0).sum()) + 1e-6
        outputs = [normalize_text(example.output) for example in questions + pool]
        kinds = {output: kind for kind, output in enumerate(dict.fromkeys(outputs))}
        self._kinds = torch.tensor([kinds[output] for output in outputs]).split([self._size, len(pool)])
        words = _codes([WORD.findall(output) for output in outputs])
        self._words = words.split([self._size, len(pool)])
        self._outputs = _centred(_codes([[output] for output in outputs[: self._size]]), self._words[0])
        self._examples = [
            _centred(_codes([[place] for place in range(len(pool))])),
            _centred(_codes([[output] for output in outputs[self._size :]]), self._words[1]),
            _centred(self._pool),
        ]
        sample = self._comparisons(torch.arange(min(self._size, WIDTH))).flatten(1)
        self._centre, self._scale = sample.mean(1), sample.std(1, correction=0).clamp(min=0.05)
        # Four terms for each of three likenesses of questions, the same question, the comparisons, and noise.
        self._variances = torch.tensor([0.02] * 12 + [0.3] + [0.02] * COMPARISONS + [0.3])

    def state(self) -> dict[str, Any]:
        return {"variances": self._variances}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._variances = state["variances"]

    def tune(self, calls: Tensor, results: Tensor) -> None:
        """Fit the variances by MacKay's rule. A row of `calls` is a question's number and then its picks."""
        targets = _standardised(results)
        parts = [(self._terms(calls[part]), targets[part]) for part in _parts(calls, TUNED_CALLS)[:TUNED_PARTS]]
        for _ in range(TUNING_STEPS):
            explained, expected = torch.zeros(2, len(self._variances))
            for terms, target in parts:
                inverse = torch.cholesky_inverse(_cholesky(torch.tensordot(self._variances, terms, 1)))
                weights = inverse @ target
                explained += (terms @ weights) @ weights
                expected += terms.flatten(1) @ inverse.flatten()
            size, freedom = self._variances**2 * explained.clamp(min=0), self._variances * expected.clamp(min=0)
            self._variances = (size + PRIOR_WEIGHT * PRIOR) / (freedom + PRIOR_WEIGHT)

    def gains(self, calls: Tensor, results: Tensor) -> Gains:
        """The prediction for every training question, or for as many as fit in memory."""
        most = max(MOST_GAINS // (self._shots * len(self._pool)), 1)
        numbers = torch.randperm(self._size, generator=torch.Generator().manual_seed(len(calls)))[:most].sort().values
        targets, parts, weights = _standardised(results), _parts(calls, SOLVED_CALLS), torch.zeros(len(calls))
        for part in parts:
            covariance = torch.zeros(len(part), len(part))
            for variance, term in zip(self._variances, self._each_term(calls[part]), strict=True):
                covariance.add_(term, alpha=float(variance))
            weights[part] = torch.cholesky_solve(targets[part, None], _cholesky(covariance))[:, 0] / len(parts)
        return Gains(numbers, self._predict(numbers, calls, weights))

    def _predict(self, numbers: Tensor, calls: Tensor, weights: Tensor) -> Tensor:
        """The posterior mean [B, K, N], less the terms that are the same for all of a question's examples."""
        asked, rows = calls[:, 0].unique(return_inverse=True)
        question_kernels = self._question_kernels(numbers, asked)
        values = torch.zeros(len(numbers), self._shots, len(self._pool))
        for variances, codes in zip(self._variances[:12].view(3, 4).T[1:], self._examples, strict=True):
            shown = weights[:, None, None] * _by_pick(codes[calls[:, 1:]])
            summed = shown.new_zeros(len(asked), *shown.shape[1:]).index_add_(0, rows, shown)
            mixed = sum(variance * likeness for variance, likeness in zip(variances, question_kernels, strict=True))
            values += _by_pick(torch.tensordot(mixed, summed, 1)) @ codes.T
        slopes = _by_pick(torch.einsum("fck,c->fk", self._compared(calls), weights)[..., None])[..., 0]
        slopes *= (self._variances[13:-1] / self._scale)[:, None]
        return values + torch.einsum("fk,fbn->bkn", slopes, self._comparisons(numbers))

    def _terms(self, calls: Tensor) -> Tensor:
        return torch.stack(list(self._each_term(calls)))

    def _each_term(self, calls: Tensor) -> Iterator[Tensor]:
        """The covariance [C, C] of each term, in the order of the variances."""
        numbers = calls[:, 0]
        shown = [_by_pick(codes[calls[:, 1:]]).flatten(1) for codes in self._examples]
        examples = [codes @ codes.T for codes in shown]
        for questions in self._question_kernels(numbers, numbers):
            yield questions
            yield from (questions * likeness for likeness in examples)
        yield (numbers[:, None] == numbers).float()
        yield from (compared @ compared.T for compared in self._compared(calls))
        yield torch.eye(len(calls))

    def _question_kernels(self, these: Tensor, those: Tensor) -> list[Tensor]:
        """How alike two lists of questions are: in any case, by embedding and by output."""
        near = (
            (self._questions[these] @ self._questions[those].T).sub_(1).div_(self._length_scale).clamp_(-30, 0).exp_()
        )
        return [torch.ones(()).expand_as(near), near, self._outputs[these] @ self._outputs[those].T]

    def _comparisons(self, numbers: Tensor) -> Tensor:
        """[3, B, N]: whether question and example have one output, and how like their outputs and embeddings are."""
        same = self._kinds[0][numbers, None] == self._kinds[1]
        return torch.stack([same, self._words[0][numbers] @ self._words[1].T, self._questions[numbers] @ self._pool.T])

    def _compared(self, calls: Tensor) -> Tensor:
        """`_comparisons` [3, C, K] for the picks of some calls, standardised."""
        numbers, picks = calls[:, :1], calls[:, 1:]
        compared = torch.stack(
            [
                self._kinds[0][numbers] == self._kinds[1][picks],
                (self._words[0][numbers] * self._words[1][picks]).sum(2),
                (self._questions[numbers] * self._pool[picks]).sum(2),
            ]
        )
        return _by_pick(((compared - self._centre[:, None, None]) / self._scale[:, None, None])[..., None])[..., 0]


def _by_pick(codes: Tensor) -> Tensor:
    """Mixes codes [..., K, W] so that an example is worth much the same as any pick. The map is its own transpose."""
    return (codes + codes.mean(-2, keepdim=True)) / (2 * math.sqrt(codes.shape[-2]))


def _codes(bags: Sequence[Sequence[Hashable]]) -> Tensor:
    """Unit vectors whose products say how many items two bags share."""
    places = {item: place for place, item in enumerate(dict.fromkeys(item for bag in bags for item in bag))}
    if len(places) <= WIDTH:
        table = torch.eye(max(len(places), 1))
    else:
        table = torch.randn(len(places), WIDTH, generator=torch.Generator().manual_seed(0))
    return normalize(torch.stack([table[[places[item] for item in dict.fromkeys(bag)]].sum(0) for bag in bags]), dim=1)


def _centred(*parts: Tensor) -> Tensor:
    """The parts side by side, with mean 0 and a mean square length of 1, unless all rows are equal."""
    codes = torch.cat(parts, dim=1)
    codes = codes - codes.mean(0)
    return codes / codes.square().sum(1).mean().sqrt().clamp(min=1e-3)


def _standardised(results: Tensor) -> Tensor:
    spread, mean = torch.std_mean(results / results.abs().max(), correction=0)
    return ((results / results.abs().max() - mean) / spread).float()


def _parts(calls: Tensor, most: int) -> tuple[Tensor, ...]:
    """Rows of `calls` in even parts. A question's calls stay together, since their differences tell the most."""
    scrambled = calls[:, 0] * 2654435761 % 2**32  # A file may be sorted by its outputs.
    return scrambled.argsort(stable=True).tensor_split(math.ceil(len(calls) / most))


def _cholesky(covariance: Tensor) -> Tensor:
    """Cholesky's factor, with enough on the diagonal to outweigh float32's rounding."""
    covariance.diagonal().add_(1e-6 * float(covariance.trace()))
    return torch.linalg.cholesky(covariance)
