"""Several turns, with an env that answers."""

import random

import pytest
import torch

from tests.lm import tiny
from tests.text.tuning.test_gradient import completions_of
from tests.text.tuning.test_tuning import same
from upswing import text
from upswing.base.errors import ConfigError, DataError
from upswing.text.tuning.episodes import Turn
from upswing.text.tuning.objective import token_weights, turn_returns
from upswing.text.tuning.sampler import Completions, Sampler

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")


class Lookup:
    """Saying "d" brings a secret word, and repeating that is all that earns a reward."""

    def reset(self, seed):
        self.secret, self.has_asked = random.Random(seed).choice("bc"), False

    def step(self, reply):
        if self.has_asked:
            return None, float(reply.strip() == self.secret), True
        self.has_asked = reply.strip() == "d"
        return {"role": "tool", "content": f" {self.secret}"}, 0, not self.has_asked


class Endless:
    async def step(self, reply):
        return "c c", len(reply), False


@pytest.mark.slow
def test_a_reward_in_the_second_turn_teaches_both(tune):
    options = {"env": Lookup, "max_new_tokens": 1, "batch_size": 8, "group_size": 8, "chat": False, "kl_weight": 0.1}
    before, after = (tune(None, ["a"], steps=steps, **options) for steps in (0, 60))
    assert (
        before.evaluate(["a"] * 40, env=Lookup)["reward"] < 0.6
        and after.evaluate(["a"] * 40, env=Lookup)["reward"] == 1
    )
    (conversation,) = after.play("a", Lookup, temperature=0)
    assert [message["role"] for message in conversation] == ["user", "assistant", "tool", "assistant"]


def test_only_the_models_own_tokens_are_learnt_from_each_after_the_templates_prompt(tune, tokenizer, monkeypatch):
    learnt, conversations = [], []
    backward = Sampler.backward
    monkeypatch.setattr(Sampler, "backward", lambda *given, **more: (learnt.append(given[1]), backward(*given, **more)))

    def watch(prompt, completion, conversation, truncated):
        conversations.append(conversation)
        return truncated

    metrics = tune(watch, ["a"], env=Endless(), steps=1, batch_size=1, max_turns=2, max_new_tokens=3).metrics
    assert (metrics["turns"], metrics["truncated"], metrics["reward/watch"]) == (2, 1, 1)
    (batch,) = learnt
    for row, (owner, ids) in enumerate(zip(batch.owner, batch.ids(), strict=True)):
        *before, reply = conversations[row % 4][: 2 + row // 4 * 2]
        assert (
            list(batch.prompts[owner]) == tokenizer.apply_chat_template(before, add_generation_prompt=True)["input_ids"]
        )
        assert tokenizer.decode(ids) == reply["content"].strip()


def test_a_turn_is_credited_with_what_followed_it():
    played = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 0]]).bool()
    returns = turn_returns(torch.tensor([[9.0, 1, 2], [0, 4, 0], [8, 0, 0]]).double(), played, 0.5)
    assert returns.tolist() == [[11, 3, 2], [4, 4, 0], [8, 0, 0]]
    turns = [completions_of([(0,)] * count, [1], 1).spread(range(count), 3) for count in (3, 2, 1)]
    returns[1, 1] = 1
    weights = token_weights(Completions.joined(turns), returns, None, text.Tuning(group_size=3, max_new_tokens=1))
    assert (3 * weights).view(3, 3).tolist() == [[8.5, -3.5, -5], [3, -3, 0], [3, 0, 0]]


def test_an_episode_ends_where_the_context_does(tune):
    metrics = tune(None, env=Endless, steps=1, max_turns=99).metrics
    assert 2 <= metrics["turns"] <= 8 and metrics["truncated"] == 1


def test_a_group_shares_its_seed_and_reset_may_add_to_the_prompt(tune):
    class Riddle:
        def reset(self, seed, hint):
            self.word = f"{hint} {'abc'[seed % 3]}"
            return self.word

        def step(self, reply):
            return None, 0, True

    seen = []
    tune(lambda prompt, completion, env: seen.append((prompt, env.word)), [{"prompt": "a", "Hint": "d"}], env=Riddle)
    assert all(prompt == f"a\n\n{word}" for prompt, word in seen)
    assert len(set(seen)) == 3 and all(len(set(seen[start : start + 4])) == 1 for start in range(0, 36, 4))


def test_a_run_needs_its_env_again(tune, tmp_path):
    tune(None, env=Endless, max_turns=2, steps=1, run_dir=tmp_path)
    with pytest.raises(ConfigError, match="--env MODULE:CLASS"):
        text.resume(tmp_path, steps=2)
    assert same(
        text.resume(tmp_path, env=Endless, steps=2, progress=False), tune(None, env=Endless, max_turns=2, steps=2)
    )


def test_tool_calls_are_read_from_the_reply():
    reply = Turn(
        '<call>{"name": "f", "arguments": {"name": "g", "arguments": {}}}</call>'
        ' {"name": {oops} {"name": "h", "parameters": {}}'
    )
    assert [call["name"] for call in reply.tool_calls] == ["f", "h"]


def test_the_template_is_shown_the_envs_tools_or_the_run_is_refused(tune):
    def b(word: str):
        """Look a word up.

        Args:
            word: The word.
        """

    class WithTools(Lookup):
        tools = (b,)

    with pytest.raises(DataError, match="shows no tools"):
        tune(None, env=WithTools)
    tokenizer, read = tiny.words(), []
    tokenizer.chat_template = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}{{ messages[0].content }}"
    tuned = tune(None, ["a"], model=tiny.model("llama"), tokenizer=tokenizer, env=WithTools, steps=0)
    tuned.play("a", WithTools)
    tuned.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0]))
    tuned.play("a", WithTools)
    assert tokenizer.decode(read[0][0]) == "b a"


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({}, "no method step"),
        ({"step": lambda self, reply: ("a", 1)}, r"must return \(answer, reward, done\)"),
        ({"step": lambda self, reply: (None, 1, False)}, "the user's next text"),
        ({"step": lambda self, reply: ("a", "good", True)}, "must return one number"),
        ({"step": print, "reset": lambda self, answer: None}, "answer"),
        ({"step": print, "__init__": lambda self, answer: None}, "go to its method reset"),
    ],
)
def test_a_faulty_env_is_named(tune, methods, cause):
    with pytest.raises(ConfigError, match=cause):
        tune(None, env=type("Faulty", (), methods))
