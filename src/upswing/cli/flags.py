"""Turns config dataclasses into flags, and results into output."""

import dataclasses
import json
import math
import typing
from collections.abc import Callable, Container, Mapping, Sequence
from enum import EnumType
from functools import reduce
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, NewType, Union

import tyro

from upswing.base.errors import ConfigError
from upswing.base.progress import notice
from upswing.base.settings import checked, declared, hint

JsonObject = NewType("JsonObject", str)  # As a kind of flag: text that becomes a dict.

# What it means to give a flag of text twice. Any that is not here is refused, since one of its values would be lost.
JOINED = "instruction", "system"
MERGED = "env_kwargs", "extra_body", "fields", "policies"
REPLACED = "algo", "device", "encoder", "model", "run_dir", "scorer"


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
                if field.init and field.name not in without and not field.name.startswith("_"):
                    self._add(prefix + field.name, _field(place, config, field, kinds or {}))

    def read(self, description: str, arguments: Sequence[str], optional: Container[str] = ()) -> dict[str, Any]:
        """The values that `arguments` give. A required flag may be left out if it is in `optional`."""
        flags = {name: field for name, field in self.fields.items() if field.kind is not None}
        declarations = [(name, *_declaration(field, name in optional)) for name, field in flags.items()]
        holder = dataclasses.make_dataclass("Flags", declarations, kw_only=True)
        arguments = _each_flag_once(arguments, {name: field.kind for name, field in flags.items()})
        values = vars(tyro.cli(holder, prog=self._program, description=description, args=arguments))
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


def _each_flag_once(arguments: Sequence[str], kinds: Mapping[str, Any]) -> list[str]:
    """`arguments`, with the values of a repeated flag put together. tyro would keep only the last."""
    uses: list[list[str]] = [[]]  # Each is a flag and the words up to the next.
    for argument in arguments:
        if argument.startswith("--"):
            uses.append([])
        uses[-1].append(argument)
    for name in kinds.keys() & names_in(arguments):
        own = [use for use in uses if names_in(use) == [name]]
        if len(own) > 1 and bool not in _members(kinds[name]):
            _gather(name, kinds[name], own)
    return [argument for use in uses for argument in use]


def _gather(name: str, kind: Any, uses: Sequence[list[str]]) -> None:
    """Rewrite the `uses` of one flag, so that the last says what all of them mean."""
    flag = flag_for(name)
    words = [[*use[0].split("=", 1)[1:], *use[1:]] for use in uses]
    if any(typing.get_origin(each) is list or ... in typing.get_args(each) for each in _members(kind)):
        for use in uses:
            use.clear()
        uses[-1].extend([flag, *(word for each in words for word in each)])
        return
    if not all(words):
        return  # tyro says that a value is missing.
    is_text = any(each in (str, Path, JsonObject) for each in _members(kind))
    if not is_text or name in REPLACED:  # A script overrides its defaults so.
        if len({each[0] for each in words}) > 1:
            notice(f"{flag} is given {len(uses)} times, and the last holds.")
        return
    texts = list(dict.fromkeys(each[0] for each in words))
    if len(texts) == 1:
        return
    if name in JOINED:
        text = "\n".join(texts)
    elif kind is JsonObject or name in MERGED:
        text = json.dumps(reduce(_merged, (json_object(flag, text) for text in texts)))
    else:
        raise ConfigError(f"{flag} takes one value, and is given both {texts[0]!r} and {texts[1]!r}. Give it once.")
    for use, (_, *positionals) in zip(uses, words, strict=True):
        use[:] = [f"{flag}={text}", *positionals]


def _members(kind: Any) -> list[Any]:
    """The types that a union allows."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _members(members[0])
    return [each for member in members for each in _members(member)] if origin in (Union, UnionType) else [kind]


def _merged(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}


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
