"""Turns config dataclasses into flags, and results into output."""

import dataclasses
import json
import math
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import tyro

from upswing.base.errors import ConfigError
from upswing.config.fields import checked


class Group(NamedTuple):
    """A config whose flags all begin with `prefix`, and whose fields in `without` are no flags."""

    config: Any
    prefix: str = ""
    without: tuple[str, ...] = ()


def parse(
    program: str,
    description: str,
    arguments: Sequence[str],
    *defaults: Any,
    kinds: Mapping[str, Any] | None = None,
) -> list[Any]:
    """One copy of each dataclass in `defaults`, with the fields that `arguments` set.

    Every field made by `option` is a flag of its own name. A dataclass with required fields is given as its
    class. `kinds` replaces a flag's annotation where Python accepts more than a flag can; None drops the flag.
    """
    groups = [each if isinstance(each, Group) else Group(each) for each in defaults]
    flags = [_flags(prefix, config, {**(kinds or {}), **dict.fromkeys(without)}) for config, prefix, without in groups]
    holder = dataclasses.make_dataclass("Flags", [flag for own in flags for flag in own], kw_only=True)
    values = vars(tyro.cli(holder, prog=program, description=description, args=list(arguments)))
    configs = []
    for (config, prefix, _), own in zip(groups, flags, strict=True):
        given = {name.removeprefix(prefix): values[name] for name, _, _ in own}
        for field in dataclasses.fields(config):
            # Checked here first, so that a number out of bounds is named by its flag.
            if isinstance(value := given.get(field.name), int | float):
                flag = f"--{prefix}{field.name}".replace("_", "-")
                checked(flag, value, type(value), **field.metadata.get("bounds", {}))
        configs.append(config(**given) if isinstance(config, type) else dataclasses.replace(config, **given))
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


def _flags(prefix: str, config: Any, kinds: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    hints = typing.get_type_hints(config if isinstance(config, type) else type(config), include_extras=True)
    flags = []
    for field in dataclasses.fields(config):
        kind = kinds.get(field.name, hints[field.name])
        if kind is not None:
            default = getattr(config, field.name, dataclasses.MISSING)
            annotated = Annotated[kind, tyro.conf.arg(help=field.metadata["help"])]  # type: ignore[valid-type]
            flags.append((prefix + field.name, annotated, dataclasses.field(default=default)))
    return flags


def required(help: str) -> Any:
    """A field of a command's own dataclass that has no default."""
    return dataclasses.field(metadata={"help": help})
