import threading

import pytest

from tests.prompts.server import Server, completion, failure, prompt_of
from tests.toys import PATIENCE
from upswing.base.errors import ConfigError
from upswing.prompts import Endpoint, ModelError
from upswing.prompts.models.protocol import Decoding, Prompt


def ask(server, *texts, **options):
    model = Endpoint("m", base_url=server.url, **options)
    answers = dict(model.answers([Prompt(text) for text in texts], Decoding(7)))
    return [answers[place] for place in range(len(texts))]


def test_a_request_carries_the_prompt_the_limit_and_the_key(server):
    assert ask(server, "a {b}") == ["A {B}"]
    message = {"role": "user", "content": "a {b}"}
    assert server.requests == [{"model": "m", "messages": [message], "temperature": 0, "max_tokens": 7}]
    assert server.keys == ["Bearer sk-made-up-for-tests"]


@pytest.mark.parametrize(
    "fault",
    [
        *map(failure, (408, 409, 429, 500, 503)),
        completion(None),
        completion("half an ans", "error"),
        completion("half an ans", "insufficient_system_resource"),
        completion("half an ans", {"type": "new"}),
        completion("", None),
        failure(200, "overloaded"),
        (200, {}, {}),
        (200, b"<html>", {}),
    ],
)
def test_a_passing_fault_is_tried_again(server, fault):
    server.script = [fault, fault]
    assert ask(server, "a") == ["A"]
    assert len(server.requests) == 3


@pytest.mark.parametrize("header", [{"Retry_After": 0.3}, {"retry_after_ms": 300}])
def test_retry_after_is_honoured(server, header):
    server.script = [failure(429, **header)]
    assert ask(server, "a") == ["A"]
    assert server.times[1] - server.times[0] >= 0.3


def test_a_very_long_pause_stops_the_run(server):
    server.reply = failure(429, Retry_After="Fri, 01 Jan 2100 00:00:00 GMT")
    with pytest.raises(ModelError, match="asks for a pause"):
        ask(server, "a")


def test_a_time_out_is_tried_again(server):
    server.script = [server.hang]
    assert ask(server, "a", timeout=0.5, retries=100) == ["A"]  # On a busy machine, more than the first time out.


def test_a_lasting_fault_raises_after_the_last_try(server):
    server.reply = failure(500, "on fire")
    with pytest.raises(ModelError, match=r"after 3 tries: status 500, 'on fire'"):
        ask(server, "a", retries=2)
    assert len(server.requests) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (failure(429, code="insufficient_quota"), "no quota left"),
        (failure(404), "Check the base URL"),
        (failure(400, "Unknown parameter: 'top_k'", code="unknown_parameter"), "top_k"),
        (failure(401, "This key was flagged"), "Check OPENAI_API_KEY"),
        (failure(200, "No such deployment", code=404), "status 200, 'No such deployment'"),
        (completion(None, "length"), "Raise max_tokens"),
    ],
)
def test_a_permanent_fault_is_not_tried_again_and_stops_the_other_prompts(server, fault, message):
    server.reply = fault
    with pytest.raises(ModelError, match=message):
        ask(server, "a", "b", "c", concurrency=1)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("reply", "tries"),
    [
        (completion(None), 2),
        (completion("half an ans", "error"), 2),
        (completion(None, "content_filter"), 1),
        (completion("half an ans", "content_filter"), 1),
        (completion(None, refusal="I would rather not"), 1),
        (failure(400, "The prompt was filtered", code="content_filter"), 1),
        (completion("half an ans", "insufficient_system_resource"), 2),
        (completion("half an ans", "SAFETY"), 1),
        (completion("Let me look", "tool_calls"), 1),
        (failure(400, "We limited access for its temperature", code="invalid_prompt"), 1),
        (failure(200, code="invalid_prompt"), 1),
        (failure(400, "Content Exists Risk", code="invalid_request_error"), 1),
        (failure(400, "max_tokens and messages are too many", code="context_length_exceeded"), 1),
        (failure(403, "Your input was flagged", code=403), 1),
        ((413, b"<html>", {}), 1),
    ],
)
def test_a_reply_that_stays_empty_or_is_filtered_is_no_answer(server, reply, tries):
    server.reply = reply
    assert ask(server, "a", retries=1) == [None]
    assert len(server.requests) == tries


def test_extra_body_joins_the_request_and_the_identity(server):
    ask(server, "a", extra_body={"temperature": 1, "response_format": {"type": "json_object"}})
    assert (server.requests[0]["temperature"], server.requests[0]["response_format"]) == (1, {"type": "json_object"})
    assert (
        Endpoint("m").identity == {"endpoint": server.url, "model": "m"} != Endpoint("m", extra_body={"n": 1}).identity
    )
    with pytest.raises(ConfigError, match="may not set 'stream'"):
        Endpoint("m", extra_body={"stream": True})


def test_a_reply_has_its_tokens_and_not_its_reasoning(server):
    parts = [{"type": "thinking", "thinking": "hmm"}, {"type": "text", "text": "yes"}]
    server.script = [completion("no", tokens=(11, 3), reasoning_content="yes, or"), completion(parts)]
    first, second = ask(server, "a", "b", concurrency=1)
    assert (first, first.tokens, second, second.tokens) == ("no", (11, 3), "yes", None)


def test_options_that_the_server_refuses_are_replaced(server):
    server.script = [
        failure(400, "'max_tokens' is unsupported; use 'max_completion_tokens'"),
        failure(400, "'temperature' does not support 0"),
    ]
    assert ask(server, "a", "b", concurrency=1) == ["A", "B"]
    assert len(server.requests) == 4
    assert server.requests[-1].keys() == {"model", "messages", "max_completion_tokens"}


def test_requests_run_at_once_and_keep_their_places(server):
    together = threading.Barrier(3, timeout=PATIENCE)

    def reply(request):
        together.wait()
        return completion(prompt_of(request) * 2)

    server.reply = reply
    assert ask(server, *"abcdef", concurrency=3, retries=0) == ["aa", "bb", "cc", "dd", "ee", "ff"]


def test_answers_under_way_arrive_before_a_failure_does(server):
    slow_began = threading.Event()

    def reply(request):
        if prompt_of(request) == "bad":
            slow_began.wait(PATIENCE)
            return failure(429, code="insufficient_quota")
        slow_began.set()
        server.closing.wait(0.3)
        return completion("paid for")

    server.reply = reply
    answers = Endpoint("m", base_url=server.url).answers([Prompt("slow"), Prompt("bad")], Decoding(7))
    assert next(answers) == (0, "paid for")
    with pytest.raises(ModelError, match="quota"):
        next(answers)


def test_the_key_is_in_no_message(server):
    server.reply = failure(401, "Incorrect key: sk-made-up-for-tests")
    with pytest.raises(ModelError, match=r"Incorrect key: \[key\].*Check OPENAI_API_KEY") as raised:
        ask(server, "a")
    assert raised.value.__suppress_context__


def test_a_server_that_needs_no_key(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert ask(server, "a") == ["A"]


@pytest.mark.parametrize(
    "form",
    ["{}", "http://me:secret@{}", "http://{}?key=secret", "http://{}#secret", "http://{}/sk-made-up-for-tests/secret"],
)
def test_a_bad_url_is_refused_without_being_quoted(server, form):
    with pytest.raises(ConfigError, match="base URL") as raised:
        Endpoint("m", base_url=form.format(server.url.removeprefix("http://")))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("reason", "used", "ending"),
    [
        *((reason, 7, "whole") for reason in ("stop", "STOP", "eos", "end_turn", "stop_sequence")),
        (None, 6, "whole"),
        (None, 7, "stump"),
        ("length", 6, "stump"),
        ("MAX_TOKENS", 6, "stump"),
    ],
)
def test_each_server_s_word_for_an_ending(server, reason, used, ending):
    server.reply = completion("yes", reason, tokens=(3, used))
    assert ([reply.ending for reply in ask(server, "a")], len(server.requests)) == ([ending], 1)


def test_one_reply_that_is_all_reasoning_does_not_stop_the_others(server):
    server.script = [completion("yes"), completion(None, "length")]
    assert [reply.ending for reply in ask(server, *"abc", concurrency=1)] == ["whole", "stump", "whole"]


def test_a_redirect_is_followed_only_on_the_same_server(server):
    server.script = [(307, {}, {"Location": "/v2/chat/completions"})]
    assert ask(server, "a") == ["A"]
    with Server() as other:
        server.reply = 307, {}, {"Location": f"{other.url}/chat/completions"}
        with pytest.raises(ModelError, match=f"redirects to another server, http://127.0.0.1:{other.server_port}"):
            ask(server, "a")
    assert not other.requests
