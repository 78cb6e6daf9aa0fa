"""Labelled rows as things to learn: each reply of the assistant's after its prompt, with AWR's weight."""

import json
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from upswing.base.errors import DataError
from upswing.losses import awr_weights
from upswing.text.tuning.prompts import PromptEncoder
from upswing.text.tuning.rows import Row
from upswing.text.tuning.sampler import Completions


class LabelledReply(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    weight: float


class LabelledReplies:
    """The replies of all `rows` that have labels. `right[i]` are the last replies that count as right for `rows[i]`."""

    def __init__(self, rows: Sequence[Row], encoder: PromptEncoder, beta: float) -> None:
        labelled = [(row, label) for row in rows for label in row.labels()]
        prompts = [_key(row) for row, _ in labelled]
        weights = score_weights([label.score for _, label in labelled], prompts, beta)
        self.replies: list[LabelledReply] = []
        right = defaultdict(set)
        for (row, (messages, _)), weight in zip(labelled, weights, strict=True):
            if weight >= 1 - 1e-9:
                right[_key(row.before_last_reply())].add(str(messages[-1].get("content") or "").strip())
            for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
                prompt, tokens = (
                    encoder.prompt(row, messages[:turn]),
                    encoder.reply(row, messages[:turn], messages[turn]),
                )
                if encoder.room_after(prompt) < len(tokens):
                    raise DataError(
                        f"{row.where} has {len(prompt) + len(tokens):,} tokens with its completion, which is past the "
                        f"model's context of {encoder.context:,}. Shorten or remove it."
                    )
                self.replies.append(LabelledReply(prompt, tokens, weight))
        self.right = [right[_key(row.before_last_reply())] for row in rows]
        self.longest = max((len(reply.tokens) for reply in self.replies), default=0)
        self.tokens = sum(reply.weight * len(reply.tokens) for reply in self.replies)

    def __len__(self) -> int:
        return len(self.replies)

    def batch(self, chosen: Sequence[int]) -> tuple[Completions, Tensor]:
        """These replies, and the weight `[T, N]` of each token. Its expected sum over a batch is 1."""
        prompts, tokens, weights = zip(*(self.replies[index] for index in chosen), strict=True)
        completions = Completions.of(prompts, tokens)
        shares = torch.tensor(weights, dtype=torch.float32, device="cpu") * len(self) / self.tokens / len(chosen)
        return completions, completions.valid * shares


def score_weights(scores: Sequence[float | None], prompts: Sequence[str], beta: float) -> list[float]:
    """AWR's weights, with a mean of 1. A completion without a score is a demonstration, and counts as the best.

    A prompt's value is the mean of its scores and of one more, the mean of all. So rows that share a prompt are judged
    mostly against one another, and a row that stands alone against all the rest.
    """
    given = {score for score in scores if score is not None}
    if None in scores and len(given) == 1 and max(given) <= 0:  # Only the bad ones were marked.
        given.add(1.0)
    if len(given) < 2:
        return [1.0] * len(scores)
    filled, by_prompt = [max(given) if score is None else score for score in scores], defaultdict(list)
    for prompt, score in zip(prompts, filled, strict=True):
        by_prompt[prompt].append(score)
    overall = fmean(filled)
    value = {prompt: fmean([*own, overall]) for prompt, own in by_prompt.items()}
    advantage = [score - value[prompt] for prompt, score in zip(prompts, filled, strict=True)]
    weights = awr_weights(torch.tensor(advantage, dtype=torch.float64, device="cpu"), beta=beta)
    return (weights / weights.mean()).tolist()


def _key(row: Row) -> str:
    return json.dumps(row.content, default=str)
