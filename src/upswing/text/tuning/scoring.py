"""Scoring episodes: each reward gets the arguments that it asks for, and all add up by their weights."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError
from upswing.base.keywords import arguments_for, keywords_for, require_callable
from upswing.base.tables import column_key
from upswing.text.calling import RewardRequest, rewards_of
from upswing.text.tuning.episodes import Episodes
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.reward_models import ClassifierScorer, DiscriminatorScorer
from upswing.text.tuning.rewards import Classifier, Conversational, Discriminator, reward_name
from upswing.text.tuning.rows import Row, as_messages
from upswing.text.tuning.source import Conventions

FROM_TRL = ("completion_ids", "trainer_state", "log_metric", "log_extra")  # A batched function may take these too.


class Scores(NamedTuple):
    """`parts[name]` `[N]` is NaN where that reward does not apply, and `weights` are in their order."""

    parts: dict[str, Tensor]
    weights: list[float]
    logged: dict[str, Any]

    def total(self, episodes: Episodes, group_size: int = 1) -> Tensor:
        """`[N]`, without the env's, and NaN where nothing applies.

        A reward that applies to only some of a group gives the others its mean there, so it is neither for nor
        against them.
        """
        weighted = [weight * part for weight, part in zip(self.weights, self.parts.values(), strict=True)]
        if episodes.envs:
            weighted.append(episodes.rewards.new_zeros(len(episodes.rows)))
        parts = torch.stack(weighted).view(len(weighted), -1, group_size)
        filled = parts.where(~parts.isnan(), parts.nanmean(2, keepdim=True))
        return filled.nansum(0).masked_fill(parts.isnan().all(0), torch.nan).flatten()

    def metrics(self, episodes: Episodes) -> dict[str, Any]:
        """The mean reward, and that of each part if there are several."""
        from_env = episodes.rewards.sum(0)
        parts = self.parts | ({"reward/env": from_env} if episodes.envs else {})
        parts = {"reward": self.total(episodes) + from_env} | (parts if len(parts) > 1 else {})
        return self.logged | {name: float(part.nanmean()) for name, part in parts.items() if not part.isnan().all()}


class RewardSum:
    """The `rewards` of rows with these `columns`. Discriminators need the model, so they count from `attach` on."""

    def __init__(
        self,
        rewards: Sequence[Any],
        columns: Sequence[str],
        config: Tuning,
        device: torch.device,
        conventions: Conventions,
    ) -> None:
        if len(config.reward_weights or rewards) != len(rewards):
            raise ConfigError(f"Give as many reward_weights as rewards, of which there are {len(rewards)}.")
        self._rewards, self._config = dict(zip(_metric_names(rewards), rewards, strict=True)), config
        self._weights = dict(zip(self._rewards, config.reward_weights or [1.0] * len(rewards), strict=True))
        self._functions = {
            name: FunctionScorer(reward, columns, batched=config.batched_reward)
            for name, reward in self._rewards.items()
            if callable(reward)
        }
        self.classifiers = {
            name: ClassifierScorer(reward, device, chat=bool(config.chat), conventions=conventions)
            for name, reward in self._rewards.items()
            if isinstance(reward, Classifier)
        }
        self.discriminators: dict[str, DiscriminatorScorer] = {}

    def attach(self, tokenizer: Any, embedding: Any, length: int) -> None:
        for name, reward in self._rewards.items():
            if isinstance(reward, Discriminator):
                self.discriminators[name] = DiscriminatorScorer(list(reward.real), tokenizer, embedding, length)  # type: ignore[arg-type]

    @property
    def is_fixed_in_part(self) -> bool:
        """Whether any reward means the same from step to step, as a discriminator's does not."""
        return bool(self._functions or self.classifiers)

    def __call__(self, episodes: Episodes, step: int, *, fixed_only: bool = False) -> Scores:
        logged: dict[str, Any] = {}
        from_trl = {
            "completion_ids": episodes.ids,
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._config.steps),
            "log_metric": lambda name, value: logged.update({f"logged/{name}": float(value)}),
            "log_extra": lambda name, values: logged.update({f"logged/{name}": str(values[0])}),
        }
        requests = [function.request(episodes, from_trl) for function in self._functions.values()]
        try:
            answers = rewards_of(requests, episodes.names(), optional=True, concurrency=self._config.concurrency)
        except TypeError as error:
            if "string indices" in str(error):
                error.add_note("If it reads a completion as a list of messages, give text.Conversational(reward).")
            raise
        networks: dict[str, Callable[[Episodes], Tensor]] = {
            **self.classifiers,
            **({} if fixed_only else self.discriminators),
        }
        parts = dict(zip(self._functions, answers, strict=True)) | {
            name: each(episodes) for name, each in networks.items()
        }
        names = [name for name in self._rewards if name in parts]
        return Scores({name: parts[name] for name in names}, [self._weights[name] for name in names], logged)

    def learn(self, texts: Sequence[str], rng: np.random.Generator) -> dict[str, float]:
        return {key: value for each in self.discriminators.values() for key, value in each.learn(texts, rng).items()}


class FunctionScorer:
    """Gives a function the prompt, the completion, and by keyword whichever columns it takes.

    One with a parameter named `completions` is batched: it gets a list for each of these, and returns a list.
    """

    def __init__(self, function: Callable[..., Any], columns: Sequence[str], *, batched: bool) -> None:
        parameters = list(inspect.signature(function).parameters)
        self._function, self._is_batched = function, batched or bool({"completions", "completion_ids"} & {*parameters})
        self._own = ("prompts", "completions") if self._is_batched else ("prompt", "completion")
        # A function that names the completion takes it wherever it likes, and need not take the prompt.
        named = [name for name in parameters if name in (self._own[1], "completion_ids")]
        self._positional = 0 if named and (self._own[0] in parameters or parameters[0] == named[0]) else 2
        keys = {column_key(str(name)) for name in columns}
        own = {"reference": bool(keys & {"completion", "chosen"}), "conversation": True, "env": True}
        offered = [
            *columns,
            "truncated",
            *(name for name in own if own[name] and name in parameters and name not in keys),
        ]
        offered += [*(FROM_TRL if self._is_batched else ()), *(() if self._positional else self._own)]
        self._keywords = keywords_for(function, offered, parameters[: self._positional])
        others = ", ".join(dict.fromkeys([*map(str, columns), "truncated", *filter(own.get, own)]))
        advice = f"A reward gets a prompt and a completion, and any of these by name: {others}."
        require_callable(function, self._positional, self._keywords, advice)

    def request(self, episodes: Episodes, from_trl: Mapping[str, Any]) -> RewardRequest:
        rows = episodes.rows
        pair: list[list[Any]] = [[row.content for row in rows], list(episodes.texts)]
        if isinstance(self._function, Conversational):
            pair = [[as_messages(row.content) for row in rows], [list(each) for each in episodes.messages]]
        values: dict[str, Any] = {
            **from_trl,
            "truncated": list(episodes.truncated),
            "reference": list(map(_reference, rows)),
            "conversation": [as_messages(row.content) + own for row, own in zip(rows, episodes.messages, strict=True)],
            "env": episodes.envs or [None] * len(rows),
            **{name: [row.columns[name] for row in rows] for name in rows[0].columns},
            **({} if self._positional else dict(zip(self._own, pair, strict=True))),
        }
        keywords = arguments_for(self._function, self._keywords, values, rows[0].where)
        return RewardRequest(self._function, pair[: self._positional], keywords, self._is_batched)


def _reference(row: Row) -> Any:
    """The row's own completion, or its chosen one."""
    return next((value for value in map(row.get, ("completion", "chosen")) if value is not None), None)


def _metric_names(rewards: Sequence[Any]) -> list[str]:
    """Namesakes are told apart by their place."""
    names = [reward_name(reward).strip("<>") for reward in rewards]
    return [
        f"reward/{name}_{place}" if names.count(name) > 1 else f"reward/{name}"
        for place, name in enumerate(names, start=1)
    ]
