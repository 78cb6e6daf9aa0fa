import math
import re
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from tests.prompts.server import completion, failure, prompt_of
from tests.prompts.toys import DEV, KINDS, POOL, TRAIN, copying_model, examples, quick_fit
from upswing.base.errors import ConfigError, DataError, RunError, UpswingWarning
from upswing.base.guards import Alerts
from upswing.prompts import Endpoint, Example, FunctionModel, Labels, ModelError, ModelReward, Template, numeric, plan
from upswing.prompts.models.cache import AnswerCache, request_key
from upswing.prompts.models.protocol import Decoding
from upswing.prompts.rewards.costs import Prices, UsageMeter
from upswing.prompts.rewards.monitor import ReplyMonitor


def test_only_the_same_full_request_is_answered_from_the_cache(tmp_path):
    def calls(name="copy", **options):
        with closing(ModelReward(FunctionModel(copying_model, name), cache=tmp_path / "a.sqlite", **options)) as reward:
            assert [reward(TRAIN[0], [shot]) for shot in (POOL[0], POOL[1], POOL[0])] == [1, 0, 1]
            return reward.calls

    assert [calls(), calls()] == [2, 0]
    assert [calls("other"), calls(max_tokens=9), calls(template=Template(instruction="Hi"))] == [2, 2, 2]


def test_the_key_of_a_request_never_changes():
    """Every saved cache depends on it."""
    assert request_key({"function": "f"}, Decoding(5, "\n", ("a",)), "hi")[:16] == "f1bf36b9fbc897b6"


def test_a_cache_keeps_any_text_and_refuses_other_files(tmp_path):
    with closing(AnswerCache(tmp_path / "ours")) as cache:
        cache.put("k", "'; \ud83d\x00")
        assert (cache.get("k"), cache.get("other")) == ("'; \ud83d\x00", None)
    for name, statement in [("ours", "PRAGMA user_version = 2"), ("theirs", "CREATE TABLE notes (text)")]:
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute(statement)
    (tmp_path / "text").write_text("some notes " * 20)
    for name, message in [("ours", "has format 2"), ("theirs", "not a cache"), ("text", "not a database")]:
        with pytest.raises(RunError, match=message):
            AnswerCache(tmp_path / name)
    assert (tmp_path / "text").read_text() == "some notes " * 20


def test_a_scorer_that_always_gives_zero_is_shown_with_the_model_s_answer():
    with pytest.warns(UpswingWarning, match=r"always 0 .* expects '\w+'; the model said 'hmm'"):
        quick_fit(ModelReward(lambda prompt: "hmm"))


def test_a_scorer_that_raises_surfaces_and_loses_no_answer():
    reward = ModelReward(copying_model, scorer=lambda answer, question: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(reward.scores([(question, [POOL[1]]) for question in TRAIN]))
    assert {reward.reply(question, [POOL[1]]) for question in TRAIN} == {"bee"}


def test_answers_before_a_failed_call_are_scored_and_the_failed_one_is_not():
    replies = iter(["ant", None])
    scores = ModelReward(lambda prompt: next(replies)).scores([(TRAIN[0], []), (TRAIN[1], [])])
    assert next(scores) == (0, 1)
    with pytest.raises(ModelError, match="returned None"):
        next(scores)


@pytest.mark.slow
def test_a_declined_prompt_is_left_out_and_not_scored_as_wrong(server):
    def reply(request):
        prompt = prompt_of(request)
        return completion(None if "dev 4" in prompt or "train 7" in prompt else copying_model(prompt))

    server.reply = reply
    with pytest.warns(UpswingWarning, match="no content"):
        report = quick_fit(ModelReward(Endpoint("m", base_url=server.url, retries=0)), dev=DEV).report
    assert (report.questions["dev"], report.scores["dev"]["learnt"].mean) == (8, 1)


def test_a_model_that_declines_everything_stops_the_run(server):
    server.reply = completion(None)
    with pytest.warns(UpswingWarning), pytest.raises(ModelError, match=r"no content for (\d+) of \1 prompts"):
        quick_fit(ModelReward(Endpoint("m", base_url=server.url, retries=0)))


def test_the_longest_prompt_is_checked_before_any_call():
    pool = [*POOL, Example("cat " + "long " * 40, "cat")]
    reward = ModelReward(FunctionModel(copying_model, "copy", context=50), max_tokens=10)
    with pytest.raises(ConfigError, match=r"'cat long long .* room for 40"):
        quick_fit(reward, pool=pool)
    assert reward.calls == 0


def test_outputs_that_cannot_be_scored_are_named_before_any_call():
    reward = ModelReward(copying_model, scorer=numeric)
    with pytest.raises(DataError, match="'ant' of 'ant train 0' is not a number"):
        quick_fit(reward)
    assert reward.calls == 0


@pytest.mark.parametrize("reply", ["<think>Is it a bee?\n\nNo.</think>\n\nant", "Is it a bee?</think>ant"])
def test_thoughts_are_neither_scored_nor_kept(server, reply):
    server.reply = completion(reply)
    reward = ModelReward(Endpoint("m"))
    assert (reward(TRAIN[0], []), reward(TRAIN[1], []), reward.reply(TRAIN[0], [])) == (1, 0, "ant")


@pytest.mark.parametrize("reply", [completion("I think it is an", "length"), completion("<think>It is an ant")])
def test_a_reply_that_is_cut_short_is_reported_and_neither_scored_nor_kept(server, reply):
    server.script, server.reply = [reply], completion("ant")
    reward = ModelReward(Endpoint("m"))
    with pytest.warns(UpswingWarning, match="cut short.*Raise max_tokens"):
        assert list(reward.scores([(TRAIN[0], [])])) == [(0, None)]
    assert reward(TRAIN[0], []) == 1


def test_a_model_that_is_always_cut_short_stops_the_run_at_once(server):
    server.reply = completion("Let me see", "length")
    with pytest.warns(UpswingWarning), pytest.raises(ModelError, match=r"cut short.*'Let me see'.*Raise max_tokens"):
        quick_fit(ModelReward(Endpoint("m", concurrency=2)))
    assert len(server.requests) < 10


def test_a_reply_to_a_prompt_that_the_server_cut_is_neither_scored_nor_kept(server):
    server.reply, reward = completion("ant", tokens=(2048, 1)), ModelReward(Endpoint("m"))
    trials = [(Example("word " * 5000 + str(number), "ant"), []) for number in range(6)]
    with pytest.warns(UpswingWarning, match="truncated input.*counted 2,048 tokens.*Raise the server's context"):
        assert list(reward.scores(trials[:1])) == [(0, None)]
    assert reward.reply(*trials[0]) is None
    with pytest.warns(UpswingWarning), pytest.raises(ModelError, match="truncated input"):
        list(reward.scores(trials))


def test_a_low_count_is_scored_if_the_context_is_given_or_the_text_explains_it(server):
    server.reply = completion("ant", tokens=(2048, 1))
    with pytest.warns(UpswingWarning, match="fits the model's context seems to have been truncated"):
        assert ModelReward(Endpoint("m", context=10_000))(Example("word " * 5000, "ant"), []) == 1
    assert ModelReward(Endpoint("m"))(Example(("| a |" + "-" * 80) * 300, "ant"), []) == 1


def test_an_endpoint_s_log_probabilities_grade_a_miss_and_outlast_the_cache(server, tmp_path):
    top = [{"token": "b", "logprob": math.log(0.7)}, {"token": " Ant", "logprob": math.log(0.2)}]
    server.script = [completion("bee", logprobs={"content": [{"top_logprobs": top}]})]
    for calls in (1, 0):
        with closing(ModelReward(Endpoint("m"), scorer=Labels(KINDS), cache=tmp_path / "a.sqlite")) as reward:
            monitor = ReplyMonitor(Alerts(), UsageMeter(Prices()))
            ((_, outcome),) = reward.outcomes([(TRAIN[0], [])], monitor, lambda done: None)
        assert (*outcome, reward.calls) == (0, pytest.approx(math.log(0.2 / 0.8), abs=1e-3), calls)


def test_a_model_that_is_always_wrong_is_stopped_after_200_calls():
    reward = ModelReward(lambda prompt: "hmm")
    with pytest.warns(UpswingWarning, match=r"always 0 in 200 calls.*the model said 'hmm'.*Learning has stopped"):
        selector = quick_fit(reward, shots=3, learning=None, test=examples("test", 300))
    assert (selector.report.train_calls["learnt"], selector.report.train_calls["fixed"]) == (200, 0)
    assert reward.calls <= 240


def test_braces_that_match_a_column_are_pointed_out():
    pool = [replace(example, metadata={"Topic": "insects"}) for example in POOL]
    reward = ModelReward(copying_model, template=Template("{topic} {x} {input}\nOutput: {output}"))
    with pytest.warns(UpswingWarning, match=r"\{topic\} in the template is text.*--fields topic,"):
        assert plan(pool, TRAIN, reward).messages[0]["content"].startswith("{topic} {x} ")


def test_a_broken_reply_is_neither_scored_nor_kept_and_its_ending_is_named(server):
    server.script, server.reply = [completion("an", "insufficient_system_resource")], completion("ant")
    reward = ModelReward(Endpoint("m", retries=0))
    with pytest.warns(UpswingWarning, match="insufficient_system_resource"):
        assert list(reward.scores([(TRAIN[0], [])])) == [(0, None)]
    assert reward(TRAIN[0], []) == 1


def test_refused_prompts_are_left_out_also_when_all_others_are_cached(server):
    def reply(request):
        is_refused = re.search(r"test \d*7\n", prompt_of(request))
        return failure(400, "Not this.", code="invalid_prompt") if is_refused else completion("ant")

    server.reply, reward = reply, ModelReward(Endpoint("m"))
    trials = [(question, []) for question in examples("test", 50)]
    for calls in (50, 55):
        with pytest.warns(UpswingWarning, match=r"\(Not this\.\)"):
            assert [place for place, score in reward.scores(trials) if score is None] == [7, 17, 27, 37, 47]
        assert reward.calls == calls


def test_one_refused_question_among_few_does_not_stop_a_run(server):
    server.reply = failure(400, code="invalid_prompt")
    server.script = [completion("ant")]
    with pytest.warns(UpswingWarning, match="no content"):
        trials = [(TRAIN[1], []), *((TRAIN[0], [shot]) for shot in POOL)]
        assert len(list(ModelReward(Endpoint("m", concurrency=1)).scores(trials))) == 7
