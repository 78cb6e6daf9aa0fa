"""An OpenAI-compatible chat endpoint, through the official client."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from upswing.base.errors import ConfigError
from upswing.base.imports import require
from upswing.base.settings import checked
from upswing.prompts.models import completions
from upswing.prompts.models.protocol import Decoding, EstimatedTokens, ModelError, Prompt, Reply, map_concurrently

KEY, BASE_URL = "OPENAI_API_KEY", "OPENAI_BASE_URL"
OPENAI_URL = "https://api.openai.com/v1"
SHORTEST_KEY = 12  # A shorter one, such as "ollama", only stands in for a key and may be a word of any address.
ADVICE = {
    401: f"Check {KEY}.",
    403: f"Check {KEY}.",
    404: "Check the base URL and the model's name.",
    429: "Lower the concurrency, or go on later.",
}
NO_QUOTA, BAD_GATEWAY = "insufficient_quota", 502


class Endpoint(EstimatedTokens):
    """The model `name` at `base_url`, asked at temperature 0 with the key in `OPENAI_API_KEY`.

    Time-outs, lost connections, broken or empty replies and statuses 408, 409, 429 and 5xx are tried again, `retries`
    times at most. A prompt that is refused for its content or length gets no answer. `context` is the model's limit
    in tokens, so that long prompts can be refused before any call.
    `extra_body` is added to every request, and overrides its options.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        concurrency: int = 8,
        retries: int = 5,
        timeout: float = 60.0,
        context: int | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(context)
        self._name = checked("name", name, str)
        self.at_once = checked("concurrency", concurrency, int, at_least=1)
        self._timeout = checked("timeout", timeout, float, above=0)
        self._extra_body = _checked_body(extra_body)
        self._openai = require("openai", extra="prompts", purpose="An endpoint")
        base_url = checked("base_url", base_url, str | None) or os.environ.get(BASE_URL) or OPENAI_URL
        self._key = os.environ.get(KEY, "").strip()
        check_url(base_url)
        if base_url == OPENAI_URL and not self._key:
            raise ConfigError(f"{KEY} is not set. Set it, or give the base URL of a server that needs no key.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{KEY} holds a character that no key has. Copy the key again.")
        client = self._openai.OpenAI(
            api_key=self._key or "none",
            base_url=base_url,
            timeout=self._timeout,
            max_retries=checked("retries", retries, int, at_least=0),
            http_client=self._openai.DefaultHttpxClient(event_hooks={"response": [_keep_to_host, _correct_status]}),
        )
        self._create = client.chat.completions.with_raw_response.create
        self.base_url = str(client.base_url).rstrip("/")
        extra = {"extra_body": self._extra_body} if self._extra_body else {}
        self.identity: Mapping[str, Any] = {"endpoint": self.base_url, "model": name, **extra}
        self._refused = {"max_tokens"} if "max_completion_tokens" in self._extra_body else set()
        self._has_answered = False
        limits = [self._extra_body.get(name) for name in ("max_tokens", "max_completion_tokens")]
        self.own_max_tokens = max((limit for limit in limits if isinstance(limit, int)), default=0)
        self.last_refusal = ""  # Why a prompt got no answer, for messages.

    def answers(self, prompts: Iterable[Prompt], decoding: Decoding) -> Iterator[tuple[int, Reply | None]]:
        return map_concurrently(partial(self._ask, decoding=decoding), prompts, self.at_once)

    def _ask(self, prompt: Prompt, decoding: Decoding) -> Reply | None:
        options = {"temperature": 0, "max_tokens": decoding.max_tokens}
        options = {name: value for name, value in options.items() if name not in self._refused}
        if "max_tokens" not in options:
            options["max_completion_tokens"] = decoding.max_tokens
        try:
            raw = self._create(model=self._name, messages=prompt.messages, extra_body=self._extra_body, **options)
        except self._openai.APITimeoutError:
            raise self._error(f"gave no reply within {self._timeout:g} s. Check the server, or wait longer.") from None
        except self._openai.APIConnectionError:
            raise self._error("cannot be reached. Check the server and the base URL.") from None
        except self._openai.APIStatusError as error:
            body = _body(error.response)
            said = completions.error_message(body)
            if choice := completions.first_choice(body):
                return self._decline(f"finish_reason {choice.get('finish_reason')!r}")
            if _refuses_prompt(error.response):
                return self._decline(said)
            refused = {name for name in ("temperature", "max_tokens") if name in options and name in said}
            if error.status_code in (400, 422) and refused and "context" not in said:
                self._refused |= refused
                return self._ask(prompt, decoding)
            raise self._failure(error.response, said) from None
        body = _body(raw.http_response)
        if (reply := completions.reply_in(body, decoding)) is None:
            return self._decline(f"finish_reason {(completions.first_choice(body) or {}).get('finish_reason')!r}")
        self._has_answered |= bool(reply)
        if not self._has_answered and reply.ending == "stump":
            raise self._error(f"used all {decoding.max_tokens:,} tokens before it began to answer. Raise max_tokens.")
        return reply

    def _decline(self, cause: str) -> Reply | None:
        self.last_refusal = self._quotable(cause)
        return None

    def _quotable(self, said: str) -> str:
        """Some servers quote the key that they refuse."""
        return " ".join((said.replace(self._key, "[key]") if self._key else said).split())[:300]

    def _failure(self, response: Any, said: str) -> ModelError:
        if NO_QUOTA in response.text:
            return self._error(f"has no quota left for this key ({NO_QUOTA}). Add credit.")
        status, pause = response.status_code, response.headers.get("retry-after")
        if elsewhere := response.extensions.get("elsewhere"):
            return self._error(f"redirects to another server, {elsewhere}. If you trust that, make it the base URL.")
        sent = response.extensions.get("sent_status", status)
        tries = int(response.request.headers.get("x-stainless-retry-count", 0)) + 1
        what = f"still fails after {tries} tries" if tries > 1 else "refused a request"
        advice = f"It asks for a pause (Retry-After: {pause})." if pause else ADVICE.get(status, "")
        return self._error(f"{what}: status {sent}, {self._quotable(said)!r}. {advice}".rstrip())

    def _error(self, what: str) -> ModelError:
        return ModelError(f"{self._name} at {self.base_url} {what}")


def _keep_to_host(response: Any) -> None:
    """The client would follow a redirect anywhere, with the prompt and all headers but one."""
    if response.has_redirect_location:
        here = response.request.url
        there = here.join(response.headers["location"])
        if there.netloc != here.netloc or there.scheme not in (here.scheme, "https"):
            response.extensions["elsewhere"] = f"{there.scheme}://{there.netloc.decode()}"
            del response.headers["location"]


def _refuses_prompt(response: Any) -> bool:
    body = _body(response)
    status = completions.error_status(body) or response.extensions.get("sent_status", response.status_code)
    return completions.refuses_prompt(status, body)


def _correct_status(response: Any) -> None:
    """Give a response the status that its body means, since the client decides by that whether to try again."""
    response.read()
    if response.status_code == 200:
        body = _body(response)
        choice = completions.first_choice(body)
        if choice is None or completions.has_failed(choice):
            response.extensions["sent_status"] = 200
            response.status_code = completions.error_status(body) or BAD_GATEWAY
    if response.is_error and (NO_QUOTA in response.text or _refuses_prompt(response)):
        response.headers["x-should-retry"] = "false"


def _body(response: Any) -> Any:
    try:
        return response.json()
    except ValueError:
        return response.text


def _checked_body(extra_body: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        body = json.loads(json.dumps(dict(checked("extra_body", extra_body, Mapping | None) or {})))
    except TypeError as error:
        raise ConfigError(f"extra_body must be JSON: {error}.") from None
    if ours := [name for name in ("model", "messages", "stream") if body.get(name)]:
        raise ConfigError(f"extra_body may not set {ours[0]!r}, which Upswing decides.")
    return dict(body)


def holds_key(text: str) -> bool:
    key = os.environ.get(KEY, "").strip()
    return len(key) >= SHORTEST_KEY and key in text


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    # The URL is not quoted, because it may hold a secret.
    if not valid:
        raise ConfigError("The base URL must look like http://127.0.0.1:8000/v1.")
    if parts.username or parts.password or parts.query or parts.fragment or holds_key(url):
        raise ConfigError(f"The base URL is saved with a run, so it may hold no login, query or key. Use {KEY}.")
