import asyncio
import threading
from dataclasses import replace

import pytest

from tests.prompts.toys import POOL, QUICK, TRAIN, copying_model, examples, quick_fit
from tests.toys import PATIENCE
from upswing.prompts import FunctionModel, ModelError, ModelReward, Template
from upswing.prompts.models.protocol import Decoding, Prompt


def ask(function, texts, **options):
    answers = dict(FunctionModel(function, "f", **options).answers(map(Prompt, texts), Decoding(7)))
    return "".join(answers[place] for place in range(len(texts)))


def test_a_plain_callable_stays_in_the_caller_s_thread():
    assert ask(lambda prompt: threading.current_thread().name, "a") == threading.current_thread().name


def test_coroutines_wait_side_by_side():
    together = asyncio.Barrier(3)

    async def shout(prompt):
        await asyncio.wait_for(together.wait(), PATIENCE)
        return prompt.upper()

    assert ask(shout, "abcdef", concurrency=3) == "ABCDEF"


@pytest.mark.parametrize("concurrency", [1, 2])
def test_batches_keep_their_places(concurrency):
    sizes = []

    def shout(prompts):
        sizes.append(len(prompts))
        return [prompt.upper() for prompt in prompts]

    assert ask(shout, "abcdefg", batch_size=3, concurrency=concurrency) == "ABCDEFG"
    assert sorted(sizes) == [1, 3, 3]


@pytest.mark.parametrize("result", ["ab", ["a"], None])
def test_a_batch_needs_one_answer_for_each_prompt(result):
    with pytest.raises(ModelError, match="list of 2 prompts"):
        ask(lambda prompts: result, "ab", batch_size=2)


def test_under_a_chat_template_it_gets_messages():
    template = Template("{input}\n{output}", chat=True)
    assert ModelReward(lambda messages: messages[1]["content"], template=template)(TRAIN[0], POOL[:1]) == 1


def test_training_keeps_every_worker_busy():
    together = threading.Barrier(64, timeout=PATIENCE)

    def model(prompt):
        together.wait()
        return copying_model(prompt)

    reward = ModelReward(FunctionModel(model, "f", concurrency=64))
    quick_fit(reward, train=examples("train", 300), learning=replace(QUICK, train_calls=192, episodes=256, updates=1))
    assert reward.calls == 192
