"""Turns config dataclasses into flags, and results into output."""

import dataclasses
import json
import math
import typing
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import EnumType
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType

import tyro

from upswing.base.errors import ConfigError
from upswing.config.fields import checked, declared, hint

JsonObject = NewType("JsonObject", str)  # As a kind of flag: text that becomes a dict.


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

    Every field that text can give is a flag of its own name. A dataclass with required fields is given as its
    class. `kinds` replaces a flag's annotation where Python accepts more than a flag can; None drops the flag.
    """
    groups = [each if isinstance(each, Group) else Group(each) for each in defaults]
    flags = [_flags(prefix, config, {**(kinds or {}), **dict.fromkeys(without)}) for config, prefix, without in groups]
    for name, count in Counter(name for own in flags for name, _, _ in own).items():
        if count > 1:
            raise ConfigError(f"--{name.replace('_', '-')} is a flag of {program} already. Rename that setting.")
    holder = dataclasses.make_dataclass("Flags", [flag for own in flags for flag in own], kw_only=True)
    values = vars(tyro.cli(holder, prog=program, description=description, args=list(arguments)))
    configs = []
    for (config, prefix, _), own in zip(groups, flags, strict=True):
        given = {name.removeprefix(prefix): values[name] for name, _, _ in own}
        for field in dataclasses.fields(config):
            # Checked here first, so that a number out of bounds is named by its flag.
            flag, value = f"--{prefix}{field.name}".replace("_", "-"), given.get(field.name)
            if isinstance(value, int | float):
                checked(flag, value, type(value), **field.metadata.get("bounds", {}))
            elif isinstance(value, str) and (kinds or {}).get(field.name) is JsonObject:
                given[field.name] = json_object(flag, value)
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
    owner = config if isinstance(config, type) else type(config)
    flags = []
    for field in dataclasses.fields(config):
        default = getattr(config, field.name, dataclasses.MISSING)
        kind = kinds[field.name] if field.name in kinds else hint(owner, field.name)
        if kind is JsonObject:
            kind, default = str | None, None if default is None else json.dumps(default)
        made_by_code = callable(default) or (isinstance(config, type) and callable(field.default_factory))
        if kind is not None and field.init and not made_by_code and _is_plain(kind):
            text = declared(owner).get(field.name, (kind, field))[1].metadata.get("help")
            annotated = Annotated[kind, tyro.conf.arg(help=text)]  # type: ignore[valid-type]
            flags.append((prefix + field.name, annotated, dataclasses.field(default=default)))
    return flags


def _is_plain(kind: Any) -> bool:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (None, Literal):
        return origin is Literal or kind in (bool, int, float, str, Path, type(None), ...) or isinstance(kind, EnumType)
    return origin is not Callable and all(map(_is_plain, members[:1] if origin is Annotated else members))


def required(help: str) -> Any:
    """A field of a command's own dataclass that has no default."""
    return dataclasses.field(metadata={"help": help})
