"""Rewards that are async, that do not apply, or that were written for TRL."""

import asyncio

import pytest
import torch

from tests.lm import tiny
from tests.text.tuning.test_tuning import count_b, same
from upswing import UpswingWarning, text
from upswing.text.tuning.scoring import Scores

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")


def test_async_rewards_run_together_and_teach_as_plain_ones_do(tune):
    barrier = asyncio.Barrier(12 + 1)

    async def single(prompt, completion):
        await asyncio.wait_for(barrier.wait(), 60)
        return count_b(prompt, completion)

    async def batched(completions):
        await asyncio.wait_for(barrier.wait(), 60)
        return [0] * len(completions)

    assert same(tune([single, batched]), tune(count_b))


def test_async_rewards_keep_to_their_concurrency_inside_a_running_loop(tune):
    running, seen = set(), []

    async def reward(prompt, completion):
        running.add(asyncio.current_task())
        await asyncio.sleep(0)
        seen.append(len(running))
        running.remove(asyncio.current_task())
        return 0

    async def notebook():
        tune(reward, steps=1, concurrency=5)

    asyncio.run(notebook())
    assert max(seen) == 5


def test_an_async_rewards_error_names_its_text(tune):
    async def reward(prompt, completion):
        return 1 / (prompt != "b c")

    with pytest.raises(ZeroDivisionError, match="after 'b c'"):
        tune(reward)


def test_a_reward_that_does_not_apply_is_neither_for_nor_against():
    nan = torch.nan
    parts = {"a": torch.tensor([10, 12, nan, nan, nan, nan]), "b": torch.tensor([0, 0, 1, 1, 2, nan])}
    total = Scores(parts, [1, 2], {}).total(tiny.episodes([""] * 6, [""] * 6), 3)
    torch.testing.assert_close(total, torch.tensor([10, 12, 13, 2, 4, nan]), equal_nan=True)


def test_a_prompt_that_no_reward_applies_to_is_not_learnt_from(tune):
    def only_a(prompt, completion):
        return 5 + len(completion) if prompt == "a" else None

    metrics = tune(only_a, group_size=8).metrics
    assert metrics["reward"] >= 5 and metrics["learnt_from"] == pytest.approx(1 / 3)
    with pytest.warns(UpswingWarning, match="only returned None"):
        tune(lambda prompt, completion: None)


def test_trls_functions_get_what_trl_gives_them(tune, tokenizer):
    seen = {}

    def by_ids(completion_ids, **kwargs):
        seen.update(kwargs, ids=completion_ids)
        kwargs["log_metric"]("step", kwargs["trainer_state"].global_step)
        return list(map(len, completion_ids))

    def by_messages(prompts, completions, solution, **kwargs):
        seen.update(conversations=[prompt + own for prompt, own in zip(prompts, completions, strict=True)])
        return [float(own[0]["content"].strip() == right) for own, right in zip(completions, solution, strict=True)]

    rows = [{"prompt": "a", "solution": "b"}]
    metrics = tune([by_ids, text.Conversational(by_messages)], rows, steps=2).metrics
    assert metrics["logged/step"] == 1 and "reward/by_messages" in metrics
    assert tokenizer.batch_decode(seen["ids"]) == [each.strip() for each in seen["completions"]]
    assert seen["conversations"][0] == [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": seen["completions"][0]},
    ]
    with pytest.raises((TypeError, IndexError), match=r"text\.Conversational"):
        tune(by_messages, rows)


def test_a_reward_may_read_the_rows_own_completion(tune):
    seen = set()
    tune(lambda prompt, completion, reference: seen.add(reference) or 0, [{"prompt": "a", "completion": "b"}], epochs=0)
    assert seen == {"b"}
    tune(lambda prompt, completion, reference: seen.add(reference) or 0, [{"prompt": "a", "Reference": "c"}])
    assert seen == {"b", "c"}
