"""An OpenAI-compatible chat endpoint, through the official client."""

import os
import random
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from upswing.base.errors import ConfigError
from upswing.base.extras import require
from upswing.config.fields import checked
from upswing.prompts.models.function import Untokenized
from upswing.prompts.models.protocol import Decoding, ModelError, Prompt

KEY, BASE_URL = "OPENAI_API_KEY", "OPENAI_BASE_URL"
FIRST_WAIT, LONGEST_WAIT, LONGEST_RETRY_AFTER = 0.5, 30.0, 600.0
ADVICE = {401: f"Check {KEY}.", 403: f"Check {KEY}.", 404: "Check the base URL and the model's name."}
# Its own source, so that retries leave the user's seeded generator alone.
JITTER = random.SystemRandom()


class _PassingError(Exception):
    """A failure that another try may get past, after `wait` seconds if the server named a time."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


class _NoContentError(_PassingError):
    pass


class Endpoint(Untokenized):
    """The model `name` at `base_url`, asked at temperature 0 with the key in `OPENAI_API_KEY`.

    Time-outs, lost connections, empty replies and statuses 408, 409, 429 and 5xx are tried again, `retries`
    times at most. `context` is the model's limit in tokens, so that long prompts can be refused before any
    call.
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
    ) -> None:
        super().__init__(context)
        self._name = checked("name", name, str)
        self._concurrency = checked("concurrency", concurrency, int, at_least=1)
        self._retries = checked("retries", retries, int, at_least=0)
        self._timeout = checked("timeout", timeout, float, above=0)
        self._openai = require("openai", extra="prompts", purpose="An endpoint")
        base_url = checked("base_url", base_url, str | None) or os.environ.get(BASE_URL)
        self._key = os.environ.get(KEY, "").strip()
        if base_url:
            _check_url(base_url)
        elif not self._key:
            raise ConfigError(f"{KEY} is not set. Set it, or give the base URL of a server that needs no key.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{KEY} holds a character that no key has. Copy the key again.")
        # The client's own retries would also repeat a request whose quota has run out.
        self._client = self._openai.OpenAI(
            api_key=self._key or "none", base_url=base_url or None, timeout=self._timeout, max_retries=0
        )
        self.base_url = str(self._client.base_url).rstrip("/")
        self.identity: Mapping[str, Any] = {"endpoint": self.base_url, "model": name}
        self._refused: set[str] = set()
        self._paused_until = 0.0

    def answers(self, prompts: Sequence[Prompt], decoding: Decoding) -> Iterator[tuple[int, str | None]]:
        halt = threading.Event()

        def ask(prompt: Prompt) -> str | None:
            try:
                return self._ask(prompt.text, decoding.max_tokens, halt)
            except BaseException:
                halt.set()
                raise

        with ThreadPoolExecutor(self._concurrency) as workers:
            waiting = {}
            try:
                for place, prompt in enumerate(prompts):
                    waiting[workers.submit(ask, prompt)] = place
                for future in as_completed(list(waiting)):
                    answer = future.result()
                    if answer is not None or not halt.is_set():
                        yield waiting.pop(future), answer
            except (Exception, KeyboardInterrupt):
                # Requests under way are paid for, so their answers are handed over before the failure is.
                halt.set()
                for future, place in waiting.items():
                    if future.exception() is None and future.result() is not None:
                        yield place, future.result()
                raise
            finally:
                halt.set()

    def _ask(self, prompt: str, max_tokens: int, halt: threading.Event) -> str | None:
        """The answer; or None if the model gives none, or if `halt` is set first."""
        for attempt in range(self._retries + 1):
            while (pause := self._paused_until - time.monotonic()) > 0 and not halt.wait(pause):
                pass
            if halt.is_set():
                break
            try:
                return self._request(prompt, max_tokens)
            except _PassingError as failure:
                if attempt == self._retries:
                    if isinstance(failure, _NoContentError):
                        break
                    tries = f" after {attempt + 1} tries" if attempt else ""
                    raise self._error(f"still fails{tries}: {failure}. Check the server.") from None
                if failure.wait is None:
                    halt.wait(min(FIRST_WAIT * 2.0 ** min(attempt, 16), LONGEST_WAIT) * JITTER.uniform(0.5, 1))
                else:
                    # A rate limit is on the key, so every worker waits.
                    self._paused_until = max(self._paused_until, time.monotonic() + failure.wait)
        return None

    def _request(self, prompt: str, max_tokens: int) -> str | None:
        options: dict[str, Any] = {"temperature": 0, "max_tokens": max_tokens}
        options = {name: value for name, value in options.items() if name not in self._refused}
        if "max_tokens" not in options:
            options["max_completion_tokens"] = max_tokens
        messages = [{"role": "user", "content": prompt}]
        try:
            reply = self._client.chat.completions.create(model=self._name, messages=messages, **options)
        except self._openai.APITimeoutError:
            raise _PassingError(f"no reply within {self._timeout:g} s") from None
        except self._openai.APIConnectionError:
            raise _PassingError("no connection") from None
        except self._openai.APIStatusError as error:
            refused = {name for name in ("temperature", "max_tokens") if name in options and name in str(error)}
            if error.status_code in (400, 422) and refused:
                self._refused |= refused
                return self._request(prompt, max_tokens)
            raise self._status_failure(error) from None
        except ValueError:
            raise _PassingError("its reply is not JSON") from None
        return self._content(reply, max_tokens)

    def _content(self, reply: Any, max_tokens: int) -> str | None:
        choices = getattr(reply, "choices", None)
        message = getattr(choices[0], "message", None) if isinstance(choices, list) and choices else None
        if choices is None or message is None:
            raise _PassingError("its reply is not a chat completion")
        content, ending = getattr(message, "content", None), choices[0].finish_reason
        if ending == "content_filter" or getattr(message, "refusal", None):
            return None
        if not content and ending == "length":
            raise self._error(f"used all {max_tokens:,} tokens before it began to answer. Raise max_tokens.")
        if not isinstance(content, str):
            raise _NoContentError("its reply has no content")
        return content

    def _status_failure(self, error: Any) -> Exception:
        status = error.status_code
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        cause = f"status {status}, {' '.join(self._hidden(str(said)).split())[:300]!r}"
        if "insufficient_quota" in (error.code, error.type):
            return self._error("has no quota left for this key (insufficient_quota). Add credit.")
        if status not in (408, 409, 429) and status < 500:
            return self._error(f"refused a request: {cause}. {ADVICE.get(status, '')}".rstrip())
        wait = _retry_after(error.response.headers.get("retry-after"))
        if wait is not None and wait > LONGEST_RETRY_AFTER:
            return self._error(f"asks for a pause of {wait:,.0f} s: {cause}. Go on after that.")
        return _PassingError(cause, wait)

    def _error(self, what: str) -> ModelError:
        return ModelError(f"{self._name} at {self.base_url} {what}")

    def _hidden(self, text: str) -> str:
        """Some servers quote the key that they refuse."""
        return text.replace(self._key, "[key]") if self._key else text


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    # The URL is not quoted, because it may hold a secret.
    if not valid:
        raise ConfigError("The base URL must look like http://127.0.0.1:8000/v1.")
    if parts.username or parts.password or parts.query:
        raise ConfigError(f"The base URL is saved with a run, so it may hold no login or query. Use {KEY}.")


def _retry_after(header: str | None) -> float | None:
    """Seconds to wait, from a number of them or a date."""
    if header is None:
        return None
    try:
        return max(0.0, float(header))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
        except ValueError:
            return None
