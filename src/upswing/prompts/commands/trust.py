"""What a run folder may not decide on its own word, since it may come from anyone, and what it may not keep.

Code is imported, a file outside the run is used and a key is sent only where the user says so, in the call or in the
environment.
"""

import dataclasses
import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from upswing.base.errors import ConfigError
from upswing.base.progress import notice
from upswing.prompts.commands.reward_flags import CACHE, code_options, request_options
from upswing.prompts.models.endpoint import BASE_URL, OPENAI_URL, check_url, holds_key
from upswing.prompts.options import ModelOptions

WITHHELD = "[withheld]"
CREDENTIAL = re.compile(r"(key|token|secret|password|authorization|credentials?|cookie|connection_string)$", re.I)
ADDRESS = re.compile(r"(url|uri|api_base|host|endpoint)$", re.I)
THIS_MACHINE = "localhost", "127.0.0.1", "::1"


def without_credentials(options: ModelOptions) -> ModelOptions:
    """`options` without the credentials among its request options."""
    body = request_options(options.extra_body)
    kept = _redacted(body)
    return options if kept == body else dataclasses.replace(options, extra_body=json.dumps(kept))


def trusted_options(
    path: Path, saved: ModelOptions, changes: Mapping[str, Any], action: str, *, is_asked: bool = True
) -> ModelOptions:
    """The options of the run in `path`, with the user's `changes`. Those must hold all that a run may not decide."""
    options = dataclasses.replace(saved, **changes)
    missing = [name for name in code_options(options) if name not in changes]
    if missing:
        raise ConfigError(
            f"The {missing[0]} of {path} is Python code, which a run never imports on its own word. "
            f"If you trust it, run: {command_for(action, path, dataclasses.replace(options, cache=None))}"
        )
    if is_asked and "base_url" not in changes and _needs_base_url(options):
        url = shlex.quote(options.base_url or "")
        raise ConfigError(
            f"{path} asked the endpoint {url}, and a run never decides where your key and questions go. Nothing was "
            f"sent. If you trust it, give --base-url {url} to upswing prompts {action}, or set {BASE_URL}={url}. "
            "Another --base-url will do too."
        )
    if is_asked and "extra_body" not in changes and _needs_extra_body(options):
        raise ConfigError(
            f"The request options of {path} hold a credential, which a run does not keep, or an address, which it "
            f"may not choose. Nothing was sent. Give them again to upswing prompts {action}, if you trust them: "
            f"--extra-body {shlex.quote(json.dumps(request_options(options.extra_body)))}"
        )
    if saved.cache and "cache" not in changes:
        if Path(saved.cache).resolve() != path.resolve() / CACHE:
            notice(f"{path} used the cache {saved.cache}. It now uses its own, unless you give --cache again.")
        return dataclasses.replace(options, cache=None)
    return options


def command_for(action: str, path: Path, options: ModelOptions) -> str:
    """The command that reopens a run, with all that must be given again."""
    options, names = without_credentials(options), code_options(options)
    needed = {
        "base_url": _needs_base_url(options),
        "extra_body": _needs_extra_body(options),
        "cache": options.cache,
    }
    names += [name for name in needed if needed[name]]
    flags = [part for name in names for part in (f"--{name.replace('_', '-')}", getattr(options, name))]
    return shlex.join(["upswing", "prompts", action, str(path), *flags])


def _needs_base_url(options: ModelOptions) -> bool:
    """Whether the endpoint is another than the environment gives."""
    if not options.base_url or not options.model.startswith("openai:"):
        return False
    check_url(options.base_url)
    if options.base_url.rstrip("/") == (os.environ.get(BASE_URL) or OPENAI_URL).rstrip("/"):
        return False
    # The client sends more of its variables than the key. With none, a server on this machine gets nothing to keep.
    has_secrets = any(value for name, value in os.environ.items() if name.startswith("OPENAI_"))
    return has_secrets or urlsplit(options.base_url).hostname not in THIS_MACHINE


def _needs_extra_body(options: ModelOptions) -> bool:
    """A gateway may pass its own key on to an address in the request."""
    body = request_options(options.extra_body)
    return WITHHELD in json.dumps(body) or _has_address(body | {"response_format": None})


def _redacted(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, name) for item in value]
    return WITHHELD if isinstance(value, str) and (CREDENTIAL.search(name) or holds_key(value)) else value


def _has_address(value: Any, name: str = "") -> bool:
    if isinstance(value, dict):
        return any(_has_address(item, key) for key, item in value.items())
    if isinstance(value, list):
        return any(_has_address(item, name) for item in value)
    return isinstance(value, str) and ("://" in value or bool(ADDRESS.search(name)))
