"""Writes reference/names.md from the docstrings of the public names: `make reference`."""

import ast
import dataclasses
import importlib
import inspect
import textwrap
from pathlib import Path

from upswing.agents.options import Options

MODULES = "", ".returns", ".losses", ".envs", ".nn", ".export", ".text", ".prompts", ".doctor", ".compat.ding"
HEAD = """# Names

Every public name, with its docstring. `make reference` writes this page. For the commands, see `upswing --help`.
"""


def signature(name, function):
    """As the source has it, without annotations."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.args = [each for each in arguments.args if each.arg not in ("self", "cls")]
    return f"{name}({ast.unparse(arguments)})"


def settings(kind, known=()):
    """A table of the fields that are not among `known`, and a line for those that are but have another default."""
    defaults = {field.name: field.default for field in known}
    fields = [field for field in dataclasses.fields(kind) if "help" in field.metadata or field.name in defaults]
    rows = [f"| `{f.name}` | `{f.default!r}` | {f.metadata['help']} |" for f in fields if f.name not in defaults]
    changed = [f"`{f.name}={f.default!r}`" for f in fields if defaults.get(f.name, f.default) != f.default]
    if changed:
        yield f"Its own defaults are {', '.join(changed)}."
    if rows:
        yield "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows])


def members(kind):
    for name, member in vars(kind).items():
        function = getattr(member, "fget", None) or getattr(member, "func", None) or getattr(member, "__func__", member)
        if not name.startswith("_") and inspect.isfunction(function) and function.__doc__:
            is_read = hasattr(member, "fget") or hasattr(member, "func")
            text = inspect.getdoc(function).replace("\n", "\n  ").replace("\n  \n", "\n\n")
            yield f"- `{name if is_read else signature(name, function)}`: {text}"


def entry(name, thing, bases):
    yield f"### {name}"
    if not callable(thing):
        yield f"A constant, of the type `{type(thing).__name__}`."
        return
    if inspect.isfunction(thing):
        yield f"`{signature(name, thing)}`"
    elif dataclasses.is_dataclass(thing) and not any("help" in field.metadata for field in dataclasses.fields(thing)):
        yield "Fields: " + ", ".join(f"`{field.name}`" for field in dataclasses.fields(thing) if field.repr) + "."
    elif inspect.isfunction(vars(thing).get("__init__")) and not dataclasses.is_dataclass(thing):
        yield f"`{signature(name, thing.__init__)}`"
    yield inspect.getdoc(thing)
    if dataclasses.is_dataclass(thing):
        shared = next((base for base in thing.__mro__[1:] if base in bases and dataclasses.is_dataclass(base)), None)
        yield from settings(thing, dataclasses.fields(shared) if shared else ())
    if name == "Trainer":
        yield from settings(Options)
    if inspect.isclass(thing):
        yield "\n".join(members(thing))


def page():
    parts = [HEAD.strip()]
    for module in (importlib.import_module(f"upswing{path}") for path in MODULES):
        things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        parts += [f"## {module.__name__}", inspect.getdoc(module)]
        parts += [part for name, thing in things.items() for part in entry(name, thing, list(things.values()))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    (Path(__file__).parent / "reference" / "names.md").write_text(page())
