"""Settings in files: TOML with the flags' names as keys, or a run's own `config.json`."""

import difflib
import json
import tomllib
import typing
from collections.abc import Iterable, Mapping
from enum import EnumType
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upswing.base import overrides
from upswing.base.errors import ConfigError
from upswing.base.flat_settings import Field, JsonObject, json_object
from upswing.base.imports import require
from upswing.base.reading import read_text
from upswing.base.settings import checked, declared, hint
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.json_values import Code, decode, encode

if TYPE_CHECKING:
    from upswing.agents.recipe import Recipe

MAX_BYTES = 2**26  # A run's config holds the bounds of its spaces.
SECTION_IMPLIES: dict[str, dict[str, Any]] = {
    "gtrxl": {"memory": "gtrxl"},
    "comm": {"comm": True},
    "entities": {"entities": True},
    "league": {"league": True},
}
# Each section, and the prefix of its keys.
SECTIONS = {"objective": "", "network": "", "training": ""} | {part: f"{part}_" for part in SECTION_IMPLIES}
# What other libraries call some settings. They are only for suggesting ours.
OTHERS_NAMES = {"algorithm": "algo", "env_id": "env", "learning_rate": "lr", "total_steps": "steps", "lambda": "lam"}


def read_config(path: str) -> dict[str, Any]:
    """A file's settings under the flags' names, with their values not yet checked."""
    file = Path(path, CONFIG) if Path(path).is_dir() else Path(path)
    content = read_table(file)
    if not {"format", "kind"} <= content.keys():
        return _flat(content, file)
    if content["kind"] != "agent":
        better = f" Give {file.with_name('best.toml')}." if content["kind"] == "sweep" else ""
        raise ConfigError(f"{file} is the config of a run of kind {content['kind']!r}, not of an agent.{better}")
    if content.get("is_agent_alone"):
        raise ConfigError(f"{file.parent} holds an agent, and no settings of its training. Give it as --init-from.")

    from upswing.agents.recipe import Recipe

    return settings_of(Recipe.of(RunFolder(file.parent, "agent", content)))


def read_table(file: Path) -> dict[str, Any]:
    text = read_text(file, max_bytes=MAX_BYTES)
    is_json = text.lstrip().startswith("{")
    try:
        return dict(json.loads(text) if is_json else tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        rules = "" if is_json else ' Write each setting as name = value, with text in "quotes", and true or false.'
        raise ConfigError(f"{file} is not valid {'JSON' if is_json else 'TOML'}: {error}.{rules}") from None


def settings_of(recipe: "Recipe") -> dict[str, Any]:
    """Every setting that a run has settled, so that no preset has a say. What was code stands as a `Code`."""
    config, network = recipe.to_json(), recipe.network
    objective = {key.removeprefix("$"): decode(value) for key, value in config["objective"].items() if key != "name"}
    if objective.get("anneal_steps") == recipe.target_steps:
        objective["anneal_steps"] = None  # It followed the target, and so it follows another.
    settings = recipe.options() | objective | overrides.settings(network)
    del settings["encoder"], settings["head"]
    settings |= {name: decode(config[name]) for name in ("init_from", "eval_env", "best_by")}
    settings["entities"] = bool(network.entities)
    settings |= {"algo": config["objective"]["name"], "wrappers": config["wrappers"], "comm": bool(network.comm)}
    settings |= {"memory": "gtrxl" if network.gtrxl else network.memory or "none", "league": bool(recipe.league)}
    settings |= {"env": recipe.env or (None if recipe.data else Code("an env"))}
    parts = {"gtrxl_": network.gtrxl, "comm_": network.comm, "entities_": network.entities, "league_": recipe.league}
    for prefix, part in parts.items():
        if part:
            settings |= {prefix + name: value for name, value in overrides.settings(part).items()}
    if recipe.target_steps:
        settings["steps"] = recipe.target_steps
    elif recipe.target_seconds:
        settings["seconds"] = recipe.target_seconds
    if recipe.aims:
        settings["aims"] = recipe.aims
    return {name: value for name, value in settings.items() if name not in recipe.open}


def converted(name: str, value: Any, field: Field) -> Any:
    """A file's value as its setting takes it. TOML has no null, so "none" stands for None."""
    kind = hint(field.owner, field.field.name, include_extras=False)
    members: Any = typing.get_args(kind) if type(None) in typing.get_args(kind) else (kind,)
    if value is None or ({type(None), Any} & {*members} and isinstance(value, str) and value.lower() == "none"):
        value = None
    elif field.field.name == "policies" and isinstance(value, Mapping):
        value = json.dumps(value)
    elif field.kind is JsonObject and isinstance(value, str):
        value = decode(json_object(name, value))
    elif isinstance(value, str) and any(typing.get_origin(each) is tuple for each in members) and str not in members:
        value = [value]
    elif isinstance(value, str) and Path in members:
        return Path(value)
    elif isinstance(value, str) and isinstance(members[0], EnumType):
        return _member(name, value, members[0])
    if field.field.name in declared(field.owner):
        return checked(name, value, declared(field.owner)[field.field.name][0], **field.field.metadata["bounds"])
    is_simple = {*members} <= {bool, int, float, str, type(None)} or typing.get_origin(kind) is tuple
    return checked(name, value, kind) if is_simple else value


def unknown_key(key: str, known: Iterable[str], where: object) -> ConfigError:
    names = {name: name for name in (*known, *SECTIONS)}
    names |= {alias: name for alias, name in OTHERS_NAMES.items() if name in names}
    close = difflib.get_close_matches(key.lower(), names, n=1, cutoff=0.5)
    advice = f"Did you mean {names[close[0]]!r}?" if close else "The keys are the flags of: upswing train --help"
    return ConfigError(f"{where} has the unknown key {key!r}. {advice}")


def as_toml(settings: Mapping[str, Any], comment: str) -> str:
    """What `read_config` reads back as `settings`."""
    table = {name: _for_toml(value) for name, value in settings.items()}
    heading = "".join(f"# {line}\n" for line in comment.splitlines())
    return str(heading + require("tomli_w", extra="sweep", purpose="Writing TOML").dumps(table))


def _for_toml(value: Any) -> Any:
    if isinstance(value, Mapping):
        table = encode(dict(value))
        return json.dumps(table) if _holds_none(table) else table
    if isinstance(value, tuple | list):
        return [*map(_for_toml, value)]
    if isinstance(type(value), EnumType):
        return value.name
    if isinstance(value, Path):
        return str(value)
    return "none" if value is None else value


def _holds_none(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_holds_none, value)) if isinstance(value, list) else value is None


def _member(name: str, text: str, kind: Any) -> Any:
    return kind[checked(name, text, typing.Literal[tuple(kind.__members__)])]


def _flat(table: Mapping[str, Any], file: Path, prefix: str = "") -> dict[str, Any]:
    """Sections are only for order, apart from those that stand for a prefix, as `[comm]` does for `comm_`."""
    settings, implied = dict[str, Any](), dict[str, Any]()
    for key, value in table.items():
        name = key.removeprefix("--").replace("-", "_")
        if name in SECTIONS and isinstance(value, dict):
            inner = {"algo" if (name, key) == ("objective", "name") else key: each for key, each in value.items()}
            found = _flat(inner, file, SECTIONS[name])
            implied |= SECTION_IMPLIES.get(name, {})
        else:
            found = {prefix + name: decode(value)}
        if twice := found.keys() & settings.keys():
            raise ConfigError(f"{file} sets {min(twice)} twice. Keep one.")
        settings |= found
    return implied | settings
