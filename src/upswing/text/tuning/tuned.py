"""A tuned language model, as its user sees it."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError, UpswingWarning
from upswing.base.findings import Finding
from upswing.base.settings import checked
from upswing.lm.loading import save_pretrained
from upswing.runs.storage import writing
from upswing.text.tuning import adapters, weights
from upswing.text.tuning.episodes import Env, Player
from upswing.text.tuning.evaluation import ROWS_AT_ONCE, Evaluation
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.prompts import PromptEncoder
from upswing.text.tuning.rewards import Discriminator, listed
from upswing.text.tuning.rows import Message, Row, RowReader, as_messages
from upswing.text.tuning.sampler import Sampler
from upswing.text.tuning.scoring import RewardSum
from upswing.text.tuning.source import ModelSource


class TunedModel:
    """What `tune` returns, and `load` and `resume` for its runs.

    `model` and `tokenizer` are plain transformers objects, with any adapters merged in. `config` has the options of
    its training, `metrics` are the last step's, `evaluations` all those on dev, `findings` its warnings, and `run_dir`
    is where it is saved, if it is.
    """

    def __init__(
        self,
        source: ModelSource,
        tuned: Mapping[str, Tensor],
        config: Tuning,
        reader: RowReader,
        device: torch.device,
        *,
        metrics: dict[str, Any],
        evaluations: Sequence[dict[str, float]],
        findings: Sequence[Finding],
        run_dir: Path | None,
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            model, adapted, self.fingerprint = source.load(torch.float32, config.lora_rank)
        if source.conventions.are_first:  # Such a run gives its frozen weights back as it rounded them.
            weights.cast(model, weights.DTYPES[config.precision])
        weights.cast(model.to(device), torch.float32)
        for name, weight in tuned.items():
            model.get_parameter(name).data = weight.to(device).view_as(model.get_parameter(name))
        self._adapted = source.with_adapter(adapters.Adapter.of(adapted)) if adapted else None
        self.model = adapted.merge_and_unload().requires_grad_() if adapted else model
        self.tokenizer, self.config, self.run_dir = source.codec.tokenizer, config, run_dir
        self.metrics, self.evaluations, self.findings = metrics, list(evaluations), list(findings)
        self._codec, self._conventions, self._reader = source.codec, source.conventions, reader

    @property
    def was_rewarded(self) -> bool:
        """False if it learnt from labels alone."""
        return self._reader.has_reward or self._reader.has_env

    def sample(
        self,
        prompts: Any = "",
        n: int = 1,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        column: str | None = None,
        encoding: str | None = None,
    ) -> list[str]:
        """`n` completions of each prompt, in order and without the prompt. A string is one prompt, and a `Path` a file.

        The length and the temperature are by default those of training. Temperature 0 is greedy, as is the one answer
        of a model that learnt from labels alone.
        """
        rows = [
            row.before_last_reply()
            for row in self._read([prompts] if isinstance(prompts, str) else prompts, column, encoding)
        ]
        return [messages[-1]["content"] for messages in self._play(rows, None, n, max_new_tokens, temperature, seed)]

    def play(
        self,
        rows: Any,
        env: Any,
        n: int = 1,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> list[list[Message]]:
        """`n` conversations of each row with an `env`, each as all its messages. The rest is as in `sample`."""
        read = self._read([rows] if isinstance(rows, str) else rows, None, None)
        return self._play(read, Env(env, list(read[0].columns)), n, max_new_tokens, temperature, seed)

    def evaluate(
        self,
        rows: Any,
        reward: Any = None,
        *,
        env: Any = None,
        reward_weights: tuple[float, ...] | None = None,
        max_new_tokens: int | None = None,
        column: str | None = None,
        output_column: str | None = None,
        encoding: str | None = None,
    ) -> dict[str, float]:
        """Greedy answers to a file or a list of rows, judged as `dev` is: by their labels, and by any reward or env."""
        rewards = listed(reward)
        if any(isinstance(each, Discriminator) for each in rewards):
            raise ConfigError("A discriminator learns beside the model, so it cannot evaluate one. Leave it out.")
        has_reward = self._reader.has_reward and bool(rewards)
        reader = dataclasses.replace(self._reader, has_reward=has_reward, has_env=self._reader.has_env and bool(env))
        reader = reader.changed(column=column, output_column=output_column, encoding=encoding)
        read = reader.read(rows, strict=(column, output_column) != (None, None))
        columns = list(read[0].columns)
        config = dataclasses.replace(self.config, reward_weights=reward_weights)
        scorer = RewardSum(rewards, columns, config, self.model.device, self._conventions)
        played = None if env is None else Env(env, columns)
        encoder = self._encoder(played)
        evaluation = Evaluation(read, encoder, scorer, played, config.awr_beta)
        length = self._length(encoder, evaluation.rows, max_new_tokens)
        return {"rows": len(read), **evaluation.figures(self._sampler, config, length)}

    def save_pretrained(self, folder: str | PathLike[str], merge: bool = True) -> None:
        """Write the model and its tokenizer for `from_pretrained`, with any adapters merged in, so it needs no peft.

        With `merge=False`, write a peft adapter folder in place of the model.
        """
        folder = Path(folder)
        if not checked("merge", merge, bool) and self._adapted is None:
            raise ConfigError(
                "All weights were tuned, so there is no adapter. Leave merge out, or tune with lora_rank."
            )
        if (other := folder / (adapters.CONFIG if merge else "config.json")).exists():
            raise ConfigError(
                f"{other} is there already, and transformers would load a mix of both. Use another folder."
            )
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if not merge and self._adapted and self._adapted.adapter:
                self._adapted.adapter.save(folder, self._adapted.name)
                self.tokenizer.save_pretrained(folder)
                if self._adapted.name is None:
                    message = "The adapter names no model: it fits only the very one that tune was given."
                    warnings.warn(message, UpswingWarning, stacklevel=2)
            else:
                save_pretrained(self.model, self.tokenizer, folder)

    def as_start(self, tokenizer: Any, lora_rank: int | None) -> ModelSource:
        """What further tuning starts from. At its own rank, the adapter goes on, so that it still fits its model."""
        if self._adapted and lora_rank == self.config.lora_rank and not (tokenizer or self._conventions.are_first):
            return self._adapted
        return ModelSource(self.model, tokenizer or self.tokenizer)

    def _read(self, source: Any, column: str | None, encoding: str | None) -> list[Row]:
        reader = self._reader.changed(column=column, encoding=encoding)
        return (
            reader.read(source, strict=False)
            if column is None
            else dataclasses.replace(reader, output_column=None).read(source)
        )

    def _play(
        self, rows: list[Row], env: Env | None, n: int, length: int | None, temperature: float | None, seed: int | None
    ) -> list[list[Message]]:
        n, encoder = checked("n", n, int, at_least=1), self._encoder(env)
        if temperature is None:
            temperature = self.config.temperature if self.was_rewarded or n > 1 else 0.0
        temperature = checked("temperature", temperature, float, at_least=0)
        length = self._length(encoder, rows, length)
        rng = np.random.default_rng(checked("seed", seed, int | None, at_least=0))
        player = Player(self._sampler, encoder, self.config, env)
        rows, conversations = [row for row in rows for _ in range(n)], []
        for start in range(0, len(rows), ROWS_AT_ONCE):
            episodes = player.play(rows[start : start + ROWS_AT_ONCE], 1, length, temperature, rng)
            conversations += [
                as_messages(row.content) + own for row, own in zip(episodes.rows, episodes.messages, strict=True)
            ]
        return conversations

    def _length(self, encoder: PromptEncoder, rows: Sequence[Row], given: int | None) -> int:
        """The `given` one, or else that of training as far as the context has room."""
        given = checked("max_new_tokens", given, int | None, at_least=1)
        longest = max(encoder.prompts(rows, given or 1), key=len)
        return given or min(self.config.length, encoder.room_after(longest))

    def _encoder(self, env: Env | None) -> PromptEncoder:
        return PromptEncoder(
            self._codec, self.model.config, chat=bool(self.config.chat), tools=env.tools if env else None
        )

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.model, self._codec)
