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
from upswing.prompts.models.endpoint import BASE_URL, OPENAI_URL, check_url, holds_key
from upswing.prompts.options import Asking
from upswing.prompts.specs import CACHE, code_options, request_options

WITHHELD = "[withheld]"
CREDENTIAL = re.compile(r"(key|token|secret|password|authorization|credentials?|cookie|connection_string)$", re.I)
ADDRESS = re.compile(r"(url|uri|api_base|host|endpoint)$", re.I)
THIS_MACHINE = "localhost", "127.0.0.1", "::1"


def for_saving(asking: Asking) -> Asking:
    """`asking` without the credentials among its request options."""
    body = request_options(asking.extra_body)
    kept = _without_credentials(body)
    return asking if kept == body else dataclasses.replace(asking, extra_body=json.dumps(kept))


def reopened(path: Path, saved: Asking, changes: Mapping[str, Any], action: str, *, is_asked: bool = True) -> Asking:
    """The options of the run in `path`, with the user's `changes`. Those must hold all that a run may not decide."""
    asking = dataclasses.replace(saved, **changes)
    if missing := [name for name in code_options(asking) if name not in changes]:
        raise ConfigError(
            f"The {missing[0]} of {path} is Python code, which a run never imports on its own word. "
            f"If you trust it, run: {command_for(action, path, dataclasses.replace(asking, cache=None))}"
        )
    if is_asked and "base_url" not in changes and _needs_naming(asking):
        url = shlex.quote(asking.base_url or "")
        raise ConfigError(
            f"{path} asked the endpoint {url}, and a run never decides where your key and questions go. Nothing was "
            f"sent. If you trust it, give --base-url {url} to upswing prompts {action}, or set {BASE_URL}={url}. "
            "Another --base-url will do too."
        )
    if is_asked and "extra_body" not in changes and _needs_body(asking):
        raise ConfigError(
            f"The request options of {path} hold a credential, which a run does not keep, or an address, which it "
            f"may not choose. Nothing was sent. Give them again to upswing prompts {action}, if you trust them: "
            f"--extra-body {shlex.quote(json.dumps(request_options(asking.extra_body)))}"
        )
    if saved.cache and "cache" not in changes:
        if Path(saved.cache).resolve() != path.resolve() / CACHE:
            notice(f"{path} used the cache {saved.cache}. It now uses its own, unless you give --cache again.")
        return dataclasses.replace(asking, cache=None)
    return asking


def command_for(action: str, path: Path, asking: Asking) -> str:
    """The command that reopens a run, with all that must be given again."""
    asking, names = for_saving(asking), code_options(asking)
    needed = {"base_url": _needs_naming(asking), "extra_body": _needs_body(asking), "cache": asking.cache}
    names += [name for name in needed if needed[name]]
    flags = [part for name in names for part in (f"--{name.replace('_', '-')}", getattr(asking, name))]
    return shlex.join(["upswing", "prompts", action, str(path), *flags])


def _needs_naming(asking: Asking) -> bool:
    """Whether the endpoint is another than the environment gives."""
    if not asking.base_url or not asking.model.startswith("openai:"):
        return False
    check_url(asking.base_url)
    if asking.base_url.rstrip("/") == (os.environ.get(BASE_URL) or OPENAI_URL).rstrip("/"):
        return False
    # The client sends more of its variables than the key. With none, a server on this machine gets nothing to keep.
    has_secrets = any(value for name, value in os.environ.items() if name.startswith("OPENAI_"))
    return has_secrets or urlsplit(asking.base_url).hostname not in THIS_MACHINE


def _needs_body(asking: Asking) -> bool:
    """A gateway may pass its own key on to an address in the request."""
    body = request_options(asking.extra_body)
    return WITHHELD in json.dumps(body) or _has_address(body | {"response_format": None})


def _without_credentials(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_credentials(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_credentials(item, name) for item in value]
    return WITHHELD if isinstance(value, str) and (CREDENTIAL.search(name) or holds_key(value)) else value


def _has_address(value: Any, name: str = "") -> bool:
    if isinstance(value, dict):
        return any(_has_address(item, key) for key, item in value.items())
    if isinstance(value, list):
        return any(_has_address(item, name) for item in value)
    return isinstance(value, str) and ("://" in value or bool(ADDRESS.search(name)))
