"""What a run leaves behind: the thing that chooses examples for a new question."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize

from upswing.base.errors import ConfigError, RunError, ShapeError, UpswingWarning
from upswing.base.findings import Finding
from upswing.base.guards import Alerts, require_finite
from upswing.base.settings import checked
from upswing.prompts.data.examples import (
    Example,
    Question,
    as_example,
    example_list,
    excerpt,
    normalize_text,
    part_names,
    positions,
)
from upswing.prompts.data.pool import Pool, Splits
from upswing.prompts.evaluation.comparison import compare
from upswing.prompts.evaluation.methods import BATCH, Method, Methods, compared_methods
from upswing.prompts.evaluation.report import Choice, Report
from upswing.prompts.models.encoders import Encoder, embed
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.planning import Budget, Plan, allocate_calls, plan_of, sample_trials, tightest, tokens_per_call
from upswing.prompts.rewards.calls import CallLog
from upswing.prompts.rewards.costs import Prices, Usage, UsageMeter
from upswing.prompts.rewards.model_reward import ModelReward, Reward
from upswing.prompts.rewards.templates import Template


class Selector:
    """Comes from `fit`, `resume` or `load`. A question is its text, or a dict of its input and fields.

    `method` is how it chooses: `learnt` if that was shown to beat the baselines. `report` is the comparison, or
    None if no question was held out. `findings` are the run's warnings, and `usage` its tokens. `template` is that of
    its `ModelReward`, with the instruction that was chosen.
    """

    def __init__(
        self,
        pool: Pool,
        methods: Methods,
        encoder: Encoder,
        *,
        template: Template | None,
        report: Report | None,
        findings: Sequence[Finding],
        reward: Callable[[], ModelReward] | None = None,
        method: Method | None = None,
        usage: Usage | None = None,
        save_pool: Callable[[Pool, Tensor], None] | None = None,
    ) -> None:
        self._pool, self._methods, self._encoder, self._save_pool = pool, methods, encoder, save_pool
        self.template, self.report, self.findings, self.usage = template, report, list(findings), usage or Usage()
        self.method: Method = method or (report.chosen if report else "learnt")
        self._parts, self._reward = part_names(pool.examples), reward and cache(reward)

    @property
    def pool(self) -> dict[int, Example]:
        """The examples that it chooses from, by position."""
        removed = set(self._pool.removed)
        return {place: example for place, example in enumerate(self._pool.examples) if place not in removed}

    @property
    def fixed_set(self) -> list[Example]:
        """The best set to show to every question. It is empty if the run held no question out."""
        if not self._methods.fixed:
            return []
        offered = torch.from_numpy(self._pool.available)[None]
        return self._pool.take(self._methods.picks("fixed", [""], torch.zeros(0), offered)[0])

    def select(self, text: Question, *, candidates: Iterable[int] | None = None) -> list[Example]:
        """The examples to show before the question `text`, in order, out of the pool or its `candidates`."""
        return self.select_many([text], candidates=candidates)[0]

    def select_many(
        self, questions: Iterable[Question], *, candidates: Iterable[int] | None = None
    ) -> list[list[Example]]:
        """`select` for each question, in batches. An `Example`'s own candidates hold unless `candidates` are given."""
        if isinstance(questions, str | dict | Example):
            raise ConfigError("select_many takes a list of questions. For one, use select.")
        listed, shared = list(questions), positions("candidates", candidates)
        chosen = []
        for batch in (listed[start : start + BATCH] for start in range(0, len(listed), BATCH)):
            texts = [self._question(question).text for question in batch]
            needs_vectors = self.method in ("learnt", "nearest")
            vectors = self._embed(texts) if needs_vectors else torch.zeros(0)
            own = [question.candidates if isinstance(question, Example) else None for question in batch]
            chosen += self._choose(texts, vectors, own if shared is None else [shared] * len(batch))
        return chosen

    def select_embedded(
        self, text: Question, embedding: Tensor | ArrayLike, *, candidates: Iterable[int] | None = None
    ) -> list[Example]:
        """`select` for a question whose `embedding` [D] the run's encoder has already made."""
        vector = torch.as_tensor(embedding, dtype=torch.float32).detach().cpu()
        self._require_shape(vector)
        require_finite(vector.numpy(), lambda value, at: f"embedding{list(at)} is {value}. Check the encoder.")
        texts = [self._question(text).text]
        return self._choose(texts, normalize(vector[None], dim=1), [positions("candidates", candidates)])[0]

    def prompt(self, question: Question, *, candidates: Iterable[int] | None = None) -> str:
        """The question's whole prompt as one text, in the run's template."""
        shots = self.select(question, candidates=candidates)
        return (self.template or Template()).render(self._question(question), shots)

    def messages(self, question: Question, *, candidates: Iterable[int] | None = None) -> list[dict[str, str]]:
        """The question's prompt as the `messages` of a chat request, just as training would have sent it."""
        shots = self.select(question, candidates=candidates)
        return (self.template or Template()).messages(self._question(question), shots)

    def predict(self, question: Question, *, candidates: Iterable[int] | None = None) -> str:
        """The model's answer, asked and read exactly as for the run's table. With labels, it is the one named."""
        (answer,) = self.predict_many([question], candidates=candidates)
        if answer is None:
            raise ModelError(
                f"The model gave no whole answer to {excerpt(self._question(question).text)}: it declined, or ran out "
                "of tokens."
            )
        return answer

    def predict_many(
        self, questions: Iterable[Question], *, candidates: Iterable[int] | None = None
    ) -> list[str | None]:
        """`predict` for each question, in batches. None stands for one that got no whole answer."""
        if isinstance(questions, str | dict | Example):
            raise ConfigError("predict_many takes a list of questions. For one, use predict.")
        if self._reward is None or self.template is None:
            raise ConfigError(
                "This selector's reward was a function, so it has no model to ask. Train it with a ModelReward, or "
                "send its messages to your model yourself."
            )
        listed, reward = list(questions), self._reward()
        instruction, chosen = self._instruction_in(reward), self.select_many(listed, candidates=candidates)
        return reward.predictions(
            [(self._question(q), shots, instruction) for q, shots in zip(listed, chosen, strict=True)]
        )

    def evaluate(
        self,
        questions: Iterable[Example],
        reward: Reward,
        *,
        max_calls: int | None = None,
        input_price: float | None = None,
        output_price: float | None = None,
        max_cost: float | None = None,
        progress: bool = True,
    ) -> Report:
        """Compare the run's methods on other `questions`, or under another `reward`. The selector stays as it is."""
        listed, prices = example_list("questions", questions), Prices(input_price, output_price, max_cost)
        names, budget, meter, _ = self._evaluation(listed, reward, max_calls, prices)
        vectors = self._embed([question.text for question in listed])
        sizes = {"train": 0, "dev": 0, "test": len(listed)}
        splits = Splits(self._pool, self._methods.policy.candidates, listed, vectors, sizes)
        calls, train_calls = CallLog(splits, reward, Alerts(), meter), dict.fromkeys(names, 0)
        calls.narrow([self._instruction_in(reward)])
        counts, choice = {"test": budget.test}, Choice(self.method)
        report = compare(splits, calls, self._methods, train_calls, counts, seed=0, progress=progress, choice=choice)
        return dataclasses.replace(report, choice=None, is_evaluation=True, usage=meter.usage)

    def plan_evaluation(
        self, questions: Iterable[Example], reward: Reward, *, max_calls: int | None = None, **prices: float | None
    ) -> Plan:
        """What `evaluate` would send and spend."""
        return self._evaluation(example_list("questions", questions), reward, max_calls, Prices(**prices))[-1]

    def add(self, examples: Iterable[Example]) -> list[int]:
        """Put examples at the end of the pool, with no call and no training, and return their positions."""
        new = example_list("examples", examples)
        for example in new:
            self._question(example)
        size = len(self._pool)
        self.add_embedded(new, self._embed(Pool(new).texts()))
        return list(range(size, len(self._pool)))

    def add_embedded(self, examples: Sequence[Example], vectors: Tensor) -> None:
        """`add` for examples whose unit `vectors` [M, D] the run's encoder has already made."""
        policy, outputs = (
            self._methods.policy,
            np.array([normalize_text(example.output) for example in self._pool.examples]),
        )
        # Each starts with the mean bias of the examples with its output, or of all if it has a new one.
        same_output = [torch.from_numpy(outputs == normalize_text(example.output)) for example in examples]
        bias = [policy.bias.detach()[:, same if same.any() else ~same].mean(1) for same in same_output]
        policy.add(vectors, torch.stack(bias, dim=1))
        self._methods = self._methods.refreshed()
        self._pool = Pool([*self._pool.examples, *examples], self._pool.removed)

    def remove(self, examples: Iterable[Example | int]) -> None:
        """Never pick these examples, or those at these positions, again. The others keep their positions."""
        present, removed = self.pool, set[int]()
        for each in examples:
            if isinstance(each, Example):
                found = {place for place, e in present.items() if (e.text, e.output) == (each.text, each.output)}
                described = excerpt(each.text)
            else:
                found, described = {checked("A position", each, int)} & present.keys(), f"position {each}"
            if not found:
                raise ConfigError(f"The pool has no {described}.")
            removed |= found
        pool = Pool(self._pool.examples, [*self._pool.removed, *removed])
        left, shots = pool.available.sum(), self._methods.policy.shots
        if left < shots:
            raise ConfigError(f"That would leave {left} distinct examples, and a prompt takes {shots}. Add some first.")
        if self.method == "fixed" and removed & set(self._methods.fixed):
            message = "That changes the fixed set: an early example of the pool stands in. Evaluate the run again."
            warnings.warn(message, UpswingWarning, stacklevel=2)
        self._pool = pool

    def save(self) -> None:
        """Keep the changes to the pool in the run that this came from."""
        if self._save_pool is None:
            raise RunError("This selector has no run folder to save into. Give fit a run_dir.")
        self._save_pool(self._pool, self._methods.policy.candidates)

    def _evaluation(
        self, questions: list[Example], reward: Reward, max_calls: int | None, prices: Prices
    ) -> tuple[list[Method], Budget, UsageMeter, Plan]:
        checked("reward", reward, Reward)
        prices.require_tokens(isinstance(reward, ModelReward))
        shots = self._methods.policy.shots
        for question in questions:
            self._pool.require_enough(self._question(question).text, question.candidates, shots)
        if isinstance(reward, ModelReward):
            reward.check(self._pool, questions, shots)
        names = list(self.report.train_calls) if self.report else compared_methods(isinstance(reward, ModelReward))
        names = [name for name in names if self._methods.fixed or name != "fixed"]
        trials = sample_trials(self._pool, questions, shots)
        meter = UsageMeter(prices, tokens_per_call(reward, trials))
        cap = tightest(checked("max_calls", max_calls, int | None, at_least=1), meter.affordable())
        budget = allocate_calls(None, dev=0, test=len(questions), methods=len(names), max_calls=cap)
        return names, budget, meter, plan_of(prices, budget, len(questions), reward, trials)

    def _instruction_in(self, reward: Reward) -> int:
        """The place of the chosen instruction, where `reward` has several."""
        given = reward.template.instructions if isinstance(reward, ModelReward) else ("",)
        chosen = self.template.instructions[0] if self.template else ""
        if len(given) > 1 and chosen not in given:
            raise ConfigError(f"The reward has {len(given)} instructions, and none is the selector's. Give it one.")
        return given.index(chosen) if len(given) > 1 else 0

    def _question(self, question: Question) -> Example:
        return as_example(question, self._parts)

    def _embed(self, texts: list[str]) -> Tensor:
        vectors = embed(self._encoder, texts)
        self._require_shape(vectors[0])
        return vectors

    def _require_shape(self, vector: Tensor) -> None:
        shape = self._methods.policy.candidates.shape[1:]
        if vector.shape != shape:
            raise ShapeError(
                f"The question's embedding has shape {list(vector.shape)}, and the run's have "
                f"{list(shape)}. Use the encoder that it was trained with."
            )

    def _choose(self, texts: list[str], vectors: Tensor, lists: Sequence[Sequence[int] | None]) -> list[list[Example]]:
        shots = 0 if self.method == "zero-shot" else self._methods.policy.shots
        offered = np.stack([self._pool.require_enough(*each, shots) for each in zip(texts, lists, strict=True)])
        picks = self._methods.picks(self.method, texts, vectors, torch.from_numpy(offered))
        return list(map(self._pool.take, picks))
