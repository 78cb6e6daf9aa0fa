"""Importing by name: an optional dependency when a feature needs it, or a module that the user names."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from upswing.base.errors import ConfigError, MissingExtraError, UpswingError


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra installs it. `purpose` is the subject of that sentence."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingExtraError(
            f'{purpose} needs {package}, which is not installed. Run: pip install "upswing[{extra}]"'
        ) from None


def import_users(module: str, purpose: str, error: type[UpswingError] = ConfigError) -> ModuleType:
    # The `upswing` command, unlike `python`, does not look in the current folder by itself.
    if "" not in sys.path and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return import_module(module.removesuffix(".py"))
    except (ModuleNotFoundError, TypeError) as cause:
        raise error(f"Cannot import {module!r} for {purpose}: {cause}. Install it, or run from its folder.") from None


def import_function(name: str, purpose: str) -> Callable[..., Any]:
    """What `module:function` names."""
    module, _, attribute = name.rpartition(":")
    found: Callable[..., Any] | None = getattr(import_users(module, purpose), attribute, None)
    if not callable(found):
        raise ConfigError(f"{module} has no function {attribute!r} for {purpose}.")
    return found
