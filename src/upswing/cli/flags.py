"""Reads config dataclasses from flags, and prints results."""

import dataclasses
import json
import math
import typing
from collections.abc import Container, Mapping, Sequence
from functools import reduce
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union

import tyro

from upswing.base.errors import ConfigError
from upswing.base.flat_settings import Field, FlatSettings, JsonObject, flag_for
from upswing.base.flat_settings import Group as Group
from upswing.base.flat_settings import json_object as json_object
from upswing.base.progress import notice
from upswing.base.settings import checked

# What it means to give a flag of text twice. Any that is not here is refused, since one of its values would be lost.
JOINED = ("system",)
MERGED = "env_kwargs", "extra_body", "fields", "policies"
REPLACED = "algo", "device", "encoder", "model", "run_dir", "scorer"


def parse(
    program: str, description: str, arguments: Sequence[str], *defaults: Any, kinds: Mapping[str, Any] | None = None
) -> list[Any]:
    """One copy of each dataclass in `defaults`, with the fields that `arguments` set. `kinds` is `FlatSettings`'."""
    settings = FlatSettings(*defaults, kinds=kinds)
    return settings.fill(read_flags(program, description, arguments, settings))


def read_flags(
    program: str, description: str, arguments: Sequence[str], settings: FlatSettings, optional: Container[str] = ()
) -> dict[str, Any]:
    """The values that `arguments` give. A required flag may be left out if it is in `optional`.

    Their bounds are checked here, so a command's own dataclass needs no check.
    """
    flags = {name: field for name, field in settings.fields.items() if field.kind is not None}
    declarations = [(name, *_declaration(name, field, name in optional)) for name, field in flags.items()]
    holder = dataclasses.make_dataclass("Flags", declarations, kw_only=True)
    own_words = {flag_for(also): flag_for(name) for name, field in flags.items() if (also := _also(field))}
    arguments = [
        own_words.get(flag, flag) + sign + value for flag, sign, value in (each.partition("=") for each in arguments)
    ]
    arguments = _each_flag_once(arguments, {name: field.kind for name, field in flags.items()})
    values = vars(tyro.cli(holder, prog=program, description=description, args=arguments))
    named, given = names_in(arguments), {}
    for name, _, declared_as in declarations:
        if name in named or f"no_{name}" in named or values[name] != declared_as.default:
            given[name] = _checked(flag_for(name), values[name], flags[name])
    return given


def required(help: str) -> Any:
    """A field of a command's own dataclass that has no default."""
    return dataclasses.field(metadata={"help": help})


def names_in(arguments: Sequence[str]) -> list[str]:
    """The flags among `arguments`, spelt as fields are."""
    return [each[2:].partition("=")[0].replace("-", "_") for each in arguments if each.startswith("--")]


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
    if tyro.conf.UseAppendAction in getattr(kind, "__metadata__", ()):
        return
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
    if origin in (Union, UnionType):
        return [each for member in members for each in _members(member)]
    return [kind]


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


def _declaration(name: str, flag: Field, is_optional: bool) -> tuple[Any, Any]:
    kind, default = flag.kind, flag.default
    if tyro.conf.Positional in getattr(kind, "__metadata__", ()) and len(kind.__metadata__) == 1:
        kind = Annotated[kind, tyro.conf.arg(metavar=name.upper())]  # Else the usage would show only its type.
    if kind is JsonObject:
        kind, default = str | None, None if default is None else json.dumps(default)
    if is_optional and default is dataclasses.MISSING:
        kind, default = kind | None, None
    aliases = [flag_for(also)] if (also := _also(flag)) else None
    shown = tyro.conf.arg(help=flag.field.metadata.get("help"), aliases=aliases)
    return Annotated[kind, shown], dataclasses.field(default=default)


def _also(flag: Field) -> str | None:
    return flag.field.metadata.get("also")


def _checked(flag: str, value: Any, field: Field) -> Any:
    if field.kind is JsonObject:
        return json_object(flag, value)
    if isinstance(value, int | float):
        return checked(flag, value, type(value), **field.field.metadata.get("bounds", {}))
    return value
