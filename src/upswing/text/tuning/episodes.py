"""Playing rows: a reply to each prompt or, with an env that answers, a conversation until the env ends it."""

import copy
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError
from upswing.base.keywords import arguments_for, keywords_for, require_callable
from upswing.text.calling import NotedCall, as_rewards, results_of
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.prompts import PromptEncoder
from upswing.text.tuning.rows import Message, Row, as_messages, is_conversation
from upswing.text.tuning.sampler import Completions, Sampler


class Turn(str):
    """What an env's `step` gets: the text of the model's turn."""

    @cached_property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each JSON object in it that has a `name` and `arguments`, which some models call `parameters`."""
        calls, end = [], 0
        for start in (brace.start() for brace in re.finditer(r"\{", self)):
            try:
                found, stop = json.JSONDecoder().raw_decode(self, start)
            except (ValueError, RecursionError):
                continue
            arguments = found.get("arguments", found.get("parameters"))
            if start >= end and isinstance(found.get("name"), str) and isinstance(arguments, dict):
                calls.append({"name": found["name"], "arguments": arguments})
                end = stop
        return calls


class Episodes(NamedTuple):
    """N episodes, those of a row adjacent. `turns[k]` has N rows, of which those that had ended have no token.

    `messages` are what followed each prompt, `texts` and `ids` the last replies, and `rewards [K, N]` the env's.
    An episode is `truncated` if its last reply was cut off, or its env had not ended it.
    """

    rows: list[Row]
    turns: list[Completions]
    messages: list[list[Message]]
    texts: list[str]
    ids: list[list[int]]
    truncated: list[bool]
    rewards: Tensor
    envs: list[Any]

    def names(self) -> list[str]:
        """How an error names each."""
        return [f"{text!r} after {row.content!r:.200}" for row, text in zip(self.rows, self.texts, strict=True)]

    def last_prompts(self) -> list[Any]:
        """What each last reply answered: the row's prompt, with any turns since."""
        prompts = []
        for row, messages in zip(self.rows, self.messages, strict=True):
            last = max(place for place, message in enumerate(messages) if message["role"] == "assistant")
            prompts.append([*as_messages(row.content), *messages[:last]] if last else row.content)
        return prompts

    @property
    def played(self) -> Tensor:
        """`[K, N]`: whether each episode had each turn."""
        return torch.stack([turn.valid[0] for turn in self.turns])


class Env:
    """The user's class, or their object, of which every episode gets a new one. `columns` are those of the rows."""

    def __init__(self, env: Any, columns: Sequence[str]) -> None:
        is_object = hasattr(env, "step") and not isinstance(env, type)
        self.make: Callable[[], Any] = partial(copy.deepcopy, env) if is_object else env
        try:
            inspect.signature(self.make).bind()
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"env must be an object with a method step(reply), or a class that makes one with no arguments, and "
                f"{env!r:.60} is neither: {error}. A row's columns go to its method reset, by name."
            ) from None
        example = self.make()
        if not callable(getattr(example, "step", None)):
            raise ConfigError(f"{type(example).__name__} has no method step(reply), so it cannot answer the model.")
        self.name, self.tools = type(example).__name__, getattr(example, "tools", None)
        self._keywords = None
        if hasattr(example, "reset"):
            offered = ["prompt", "seed", *columns]
            self._keywords = keywords_for(example.reset, offered)
            require_callable(example.reset, 0, self._keywords, f"It gets any of these by name: {', '.join(offered)}.")

    def reset(self, env: Any, row: Row, seed: int) -> Any:
        if self._keywords is None:
            return None
        values = {"seed": seed, **row.columns, "prompt": row.content}
        return env.reset(**copy.deepcopy(arguments_for(env.reset, self._keywords, values, row.where)))


class Player:
    """Has the model of `sampler` answer rows, and then each answer of an `env`."""

    def __init__(self, sampler: Sampler, encoder: PromptEncoder, config: Tuning, env: Env | None) -> None:
        self._sampler, self._encoder, self._config, self._env = sampler, encoder, config, env

    def play(
        self, rows: Sequence[Row], count: int, length: int, temperature: float, rng: np.random.Generator
    ) -> Episodes:
        """`count` episodes of each row, whose replies have up to `length` tokens."""
        size = len(rows) * count
        rows, envs = self._started(rows, count, rng)
        messages: list[list[Message]] = [[] for _ in rows]
        texts, ids, truncated = [""] * size, [list[int]()] * size, [False] * size
        turns, rewards = [], []
        prompts = dict(enumerate(self._encoder.prompts(rows, length)))
        while prompts:
            live, written = list(prompts), self._sampler.generate(list(prompts.values()), 1, length, temperature, rng)
            turns.append(written.spread(live, size))
            rewards.append(torch.zeros(size, dtype=torch.float64, device="cpu"))
            replies = zip(live, self._sampler.texts(written), written.ids(), written.truncated.tolist(), strict=True)
            for n, texts[n], ids[n], truncated[n] in replies:
                messages[n].append({"role": "assistant", "content": texts[n]})
            prompts = {}
            if not envs:
                break
            names = [f"{texts[n]!r} in turn {len(turns)} of {rows[n].content!r:.200}" for n in live]
            answers, rewards[-1][live], ended = self._step([envs[n] for n in live], [texts[n] for n in live], names)
            for n, answer, has_ended in zip(live, answers, ended, strict=True):
                if not has_ended:
                    messages[n] += answer
                    prompt = self._encoder.prompt(rows[n], messages[n])
                    if len(turns) < self._config.max_turns and self._encoder.room_after(prompt) >= length:
                        prompts[n] = prompt
                    else:
                        truncated[n] = True
        return Episodes(list(rows), turns, messages, texts, ids, truncated, torch.stack(rewards), envs)

    def _started(self, rows: Sequence[Row], count: int, rng: np.random.Generator) -> tuple[list[Row], list[Any]]:
        """Each episode's row and env. A row's episodes share a seed, so that they differ only by what is written."""
        repeated = [row for row in rows for _ in range(count)]
        if self._env is None:
            return repeated, []
        envs, seeds = [self._env.make() for _ in repeated], rng.integers(2**31, size=len(rows)).repeat(count).tolist()
        calls = [
            NotedCall(partial(self._env.reset, env, row, seed), f"The env's reset raised this on {row.content!r:.200}.")
            for env, row, seed in zip(envs, repeated, seeds, strict=True)
        ]
        return list(map(_opened, repeated, results_of(calls, self._config.concurrency))), envs

    def _step(
        self, envs: Sequence[Any], texts: Sequence[str], names: Sequence[str]
    ) -> tuple[list[list[Message]], Tensor, list[bool]]:
        calls = [
            NotedCall(partial(env.step, Turn(text)), f"The env raised this on {name}.")
            for env, text, name in zip(envs, texts, names, strict=True)
        ]
        answers, rewards, ended = zip(*map(_checked, results_of(calls, self._config.concurrency), names), strict=True)
        return list(answers), as_rewards(rewards, names, optional=True).nan_to_num(), list(ended)


def _opened(row: Row, opening: Any) -> Row:
    """The row, with what its env said on `reset` at the end of its prompt."""
    if opening is None:
        return row
    if not isinstance(opening, str):
        raise ConfigError(
            f"The env's reset returned {opening!r:.60}. It may return a text to add to the prompt, or None."
        )
    *earlier, last = as_messages(row.content)
    if last["role"] != "user":
        return row._replace(content=[*earlier, last, *as_messages(opening)])
    text = "\n\n".join(filter(None, [last["content"], opening]))
    return row._replace(content=text if isinstance(row.content, str) else [*earlier, {**last, "content": text}])


def _checked(result: Any, name: str) -> tuple[list[Message], Any, bool]:
    if isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], bool | np.bool_):
        answer, reward, done = result
        if done:
            return [], reward, True
        messages = (
            as_messages(answer) if isinstance(answer, str) else [answer] if isinstance(answer, Mapping) else answer
        )
        if is_conversation(messages) and messages[-1]["role"] != "assistant":
            return list(messages), reward, False
    raise ConfigError(
        f"The env's step returned {result!r:.100} for {name}. It must return (answer, reward, done). Until it is done, "
        'the answer is the user\'s next text, a message such as {"role": "tool", "content": "7"}, or a list of them.'
    )
