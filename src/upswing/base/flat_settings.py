"""The fields of several config dataclasses under one set of names, as flags and config files give them."""

import dataclasses
import json
import typing
from collections.abc import Callable, Mapping
from enum import EnumType
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType

from upswing.base.errors import ConfigError
from upswing.base.settings import declared, hint

JsonObject = NewType("JsonObject", str)  # As a kind of flag: text that becomes a dict.


class Group(NamedTuple):
    """A config whose flags all begin with `prefix`, and whose fields in `without` are no flags."""

    config: Any
    prefix: str = ""
    without: tuple[str, ...] = ()


class Field(NamedTuple):
    """A field of the config at `place`. Its `kind` is None if no flag can give it."""

    place: int
    field: dataclasses.Field[Any]
    owner: type
    kind: Any
    default: Any


class FlatSettings:
    """`fields` has each by its name, which is also that of its flag.

    A dataclass with required fields is given as its class. `kinds` replaces a field's annotation where Python accepts
    more than a flag can; None drops the flag.
    """

    def __init__(self, *defaults: Any, kinds: Mapping[str, Any] | None = None) -> None:
        self._groups = [each if isinstance(each, Group) else Group(each) for each in defaults]
        self.fields: dict[str, Field] = {}
        for place, (config, prefix, without) in enumerate(self._groups):
            for field in dataclasses.fields(config):
                if field.init and field.name not in without and not field.name.startswith("_"):
                    self._add(prefix + field.name, _field(place, config, field, kinds or {}))

    def fill(self, values: Mapping[str, Any]) -> list[Any]:
        """One copy of each dataclass, with the fields that `values` name."""
        changes: list[dict[str, Any]] = [{} for _ in self._groups]
        for name, value in values.items():
            changes[self.fields[name].place][self.fields[name].field.name] = value
        return [
            config(**own) if isinstance(config, type) else dataclasses.replace(config, **own)
            for (config, _, _), own in zip(self._groups, changes, strict=True)
        ]

    def _add(self, name: str, field: Field) -> None:
        if name in self.fields and None not in (field.kind, self.fields[name].kind):
            raise ConfigError(f"{flag_for(name)} is a flag of this command already. Rename that setting.")
        if name not in self.fields or field.kind is not None:
            self.fields[name] = field


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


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


def _field(place: int, config: Any, field: dataclasses.Field[Any], kinds: Mapping[str, Any]) -> Field:
    owner = config if isinstance(config, type) else type(config)
    default = getattr(config, field.name, dataclasses.MISSING)
    kind = kinds[field.name] if field.name in kinds else hint(owner, field.name)
    made_by_code = callable(default) or (isinstance(config, type) and callable(field.default_factory))
    is_flag = kind is JsonObject or (kind is not None and not made_by_code and _is_plain(kind))
    return Field(place, declared(owner).get(field.name, (kind, field))[1], owner, kind if is_flag else None, default)


def _is_plain(kind: Any) -> bool:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (None, Literal):
        return origin is Literal or kind in (bool, int, float, str, Path, type(None), ...) or isinstance(kind, EnumType)
    return origin is not Callable and all(map(_is_plain, members[:1] if origin is Annotated else members))
