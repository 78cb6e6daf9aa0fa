"""Turns config dataclasses into flags, and results into output."""

import dataclasses
import json
import math
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import tyro

from upswing.base.errors import ConfigError


def parse(
    program: str,
    description: str,
    arguments: Sequence[str],
    *defaults: Any,
    kinds: Mapping[str, Any] | None = None,
) -> list[Any]:
    """One copy of each dataclass in `defaults`, with the fields that `arguments` set.

    Every field made by `option` is a flag of its own name. A dataclass with required fields is given as its
    class. `kinds` replaces a field's annotation where Python accepts more than a flag can; None drops the flag.
    """
    flags = [flag for config in defaults for flag in _flags(config, kinds or {})]
    holder = dataclasses.make_dataclass("Flags", flags, kw_only=True)
    values = vars(tyro.cli(holder, prog=program, description=description, args=list(arguments)))
    configs = []
    for config in defaults:
        own = {field.name: values[field.name] for field in dataclasses.fields(config) if field.name in values}
        configs.append(config(**own) if isinstance(config, type) else dataclasses.replace(config, **own))
    return configs


def json_object(flag: str, text: str | None) -> dict[str, Any] | None:
    """The value of a flag that holds a JSON object."""
    if text is None:
        return None
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ConfigError(f"""{flag} takes a JSON object, such as '{{"delay": 3}}', not {text!r}.""")
    return value


def print_json(result: Any) -> None:
    """Print `result` as one line of strict JSON, where inf and NaN are null."""
    print(json.dumps(_strict(result)))


def _strict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _strict(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flags(config: Any, kinds: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    hints = typing.get_type_hints(config if isinstance(config, type) else type(config), include_extras=True)
    flags = []
    for field in dataclasses.fields(config):
        kind = kinds.get(field.name, hints[field.name])
        if kind is not None:
            default = getattr(config, field.name, dataclasses.MISSING)
            annotated = Annotated[kind, tyro.conf.arg(help=field.metadata["help"])]  # type: ignore[valid-type]
            flags.append((field.name, annotated, dataclasses.field(default=default)))
    return flags


def required(help: str) -> Any:
    """A field of a command's own dataclass that has no default."""
    return dataclasses.field(metadata={"help": help})
