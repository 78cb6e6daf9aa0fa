"""Turns config dataclasses into flags, and results into output."""

import dataclasses
import json
import math
import typing
from collections.abc import Callable, Container, Mapping, Sequence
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


class Field(NamedTuple):
    """A field of the config at `place`. Its `kind` is None if no flag can give it."""

    place: int
    field: dataclasses.Field[Any]
    owner: type
    kind: Any
    default: Any


class Flags:
    """The fields of some dataclasses under one set of names. Each that text can give is a flag of its own name.

    A dataclass with required fields is given as its class. `kinds` replaces a flag's annotation where Python accepts
    more than a flag can; None drops the flag.
    """

    def __init__(self, program: str, *defaults: Any, kinds: Mapping[str, Any] | None = None) -> None:
        self._program, self._groups = program, [each if isinstance(each, Group) else Group(each) for each in defaults]
        self.fields: dict[str, Field] = {}
        for place, (config, prefix, without) in enumerate(self._groups):
            for field in dataclasses.fields(config):
                if field.init and field.name not in without:
                    self._add(prefix + field.name, _field(place, config, field, kinds or {}))

    def read(self, description: str, arguments: Sequence[str], optional: Container[str] = ()) -> dict[str, Any]:
        """The values that `arguments` give. A required flag may be left out if it is in `optional`."""
        flags = {name: field for name, field in self.fields.items() if field.kind is not None}
        declarations = [(name, *_declaration(field, name in optional)) for name, field in flags.items()]
        holder = dataclasses.make_dataclass("Flags", declarations, kw_only=True)
        values = vars(tyro.cli(holder, prog=self._program, description=description, args=list(arguments)))
        named, given = names_in(arguments), {}
        for name, _, declared_as in declarations:
            if name in named or f"no_{name}" in named or values[name] != declared_as.default:
                given[name] = self._checked(name, values[name])
        return given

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
            raise ConfigError(f"{flag_for(name)} is a flag of {self._program} already. Rename that setting.")
        if name not in self.fields or field.kind is not None:
            self.fields[name] = field

    def _checked(self, name: str, value: Any) -> Any:
        """The config checks it too, but would not name the flag."""
        if isinstance(value, int | float):
            checked(flag_for(name), value, type(value), **self.fields[name].field.metadata.get("bounds", {}))
        return json_object(flag_for(name), value) if self.fields[name].kind is JsonObject else value


def parse(
    program: str, description: str, arguments: Sequence[str], *defaults: Any, kinds: Mapping[str, Any] | None = None
) -> list[Any]:
    """One copy of each dataclass in `defaults`, with the fields that `arguments` set."""
    flags = Flags(program, *defaults, kinds=kinds)
    return flags.fill(flags.read(description, arguments))


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def names_in(arguments: Sequence[str]) -> list[str]:
    """The flags among `arguments`, spelt as fields are."""
    return [each[2:].partition("=")[0].replace("-", "_") for each in arguments if each.startswith("--")]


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


def _field(place: int, config: Any, field: dataclasses.Field[Any], kinds: Mapping[str, Any]) -> Field:
    owner = config if isinstance(config, type) else type(config)
    default = getattr(config, field.name, dataclasses.MISSING)
    kind = kinds[field.name] if field.name in kinds else hint(owner, field.name)
    made_by_code = callable(default) or (isinstance(config, type) and callable(field.default_factory))
    is_flag = kind is JsonObject or (kind is not None and not made_by_code and _is_plain(kind))
    return Field(place, declared(owner).get(field.name, (kind, field))[1], owner, kind if is_flag else None, default)


def _declaration(flag: Field, is_optional: bool) -> tuple[Any, Any]:
    kind, default = flag.kind, flag.default
    if kind is JsonObject:
        kind, default = str | None, None if default is None else json.dumps(default)
    if is_optional and default is dataclasses.MISSING:
        kind, default = kind | None, None
    return Annotated[kind, tyro.conf.arg(help=flag.field.metadata.get("help"))], dataclasses.field(default=default)


def _is_plain(kind: Any) -> bool:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (None, Literal):
        return origin is Literal or kind in (bool, int, float, str, Path, type(None), ...) or isinstance(kind, EnumType)
    return origin is not Callable and all(map(_is_plain, members[:1] if origin is Annotated else members))


def required(help: str) -> Any:
    """A field of a command's own dataclass that has no default."""
    return dataclasses.field(metadata={"help": help})
