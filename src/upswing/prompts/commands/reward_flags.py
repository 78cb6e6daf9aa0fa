"""The model, scorer and template that the command's flags describe."""

import dataclasses
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from upswing.base.errors import ConfigError, RunError
from upswing.base.progress import notice
from upswing.base.reading import read_text
from upswing.prompts.data.examples import Example, part_names
from upswing.prompts.data.files import is_tabmwp_example
from upswing.prompts.models.endpoint import BASE_URL, OPENAI_URL, Endpoint
from upswing.prompts.models.function import FunctionModel
from upswing.prompts.models.local import LocalModel
from upswing.prompts.models.protocol import Model
from upswing.prompts.options import ModelOptions
from upswing.prompts.rewards.model_reward import ModelReward
from upswing.prompts.rewards.scorers import Labels, Scorer, exact, json_match, json_overlap, numeric, read_number
from upswing.prompts.rewards.tabmwp import TABMWP_TEMPLATE, tabmwp_match
from upswing.prompts.rewards.templates import Template

CACHE = "answers.sqlite"
MODELS, SCORERS = "hf:NAME, openai:NAME", "auto, exact, numeric, labels, json, json-overlap, tabmwp"
# Outputs are a closed set of labels when at most this share of them occurs only once.
LONE_SHARE = 0.1
MAX_BYTES = 2**20


def with_defaults(options: ModelOptions, solved: Sequence[Example]) -> ModelOptions:
    """`options` with the choices that depend on the pool and training questions, `solved`, filled in."""
    is_tabmwp = all(map(is_tabmwp_example, solved))
    template, scorer, base_url = options.template, options.scorer, options.base_url
    if not template:
        template = TABMWP_TEMPLATE.example if is_tabmwp else _plain_template(solved, options.chat)
    if scorer == "auto":
        scorer = "tabmwp" if is_tabmwp else _likely_scorer(solved, is_local=options.model.startswith("hf:"))
    max_tokens = options.max_tokens or (512 if "{solution}" in template or scorer.startswith("json") else 64)
    if not base_url and options.model.startswith("openai:"):
        # A resumed run must ask the same server, whatever the environment says by then.
        base_url = os.environ.get(BASE_URL) or OPENAI_URL
    return dataclasses.replace(
        options,
        template=template,
        instruction=(
            *(_text("instruction", text, None) for text in options.instruction),
            *(_text("instruction", "", file) for file in options.instruction_file),
        ),
        instruction_file=(),
        system=_text("system", options.system, options.system_file),
        system_file=None,
        scorer=scorer,
        max_tokens=max_tokens,
        base_url=base_url,
    )


def code_options(options: ModelOptions) -> list[str]:
    """The options whose value names Python code."""
    is_code = {"model": not options.model.startswith(("hf:", "openai:")), "scorer": ":" in options.scorer}
    return [name for name in is_code if is_code[name]]


def build_reward(options: ModelOptions, solved: Sequence[Example], run_dir: Path | None) -> ModelReward:
    """The reward for options that `with_defaults` has filled in. It imports whatever `code_options` lists.

    With no `run_dir`, it is for a dry run.
    """
    if run_dir and not options.cache and (run_dir / CACHE).is_symlink():
        raise RunError(f"{run_dir / CACHE} is a link, and a run writes only inside itself. Name the file with --cache.")
    template = Template(
        _unescaped(options.template or ""),
        instruction=options.instruction,
        fields=tuple(solved[0].fields),
        system=options.system,
        chat=options.chat,
    )
    scorer = _scorer(options.scorer, solved)
    return ModelReward(
        build_model(options, is_asked=run_dir is not None),
        template=template,
        scorer=scorer,
        max_tokens=options.max_tokens or 0,
        cache=run_dir and (options.cache or run_dir / CACHE),
    )


def _plain_template(solved: Sequence[Example], chat: bool) -> str:
    """A line for each field and the input. In a chat, the model's turn is the bare output."""
    names = part_names(solved)
    if chat and names == ["input"]:
        return "{input}\n{output}"
    lines = [f"{name[0].upper()}{name[1:]}: {{{name}}}" for name in names]
    return "\n".join([*lines, "{output}" if chat else "Output: {output}"])


def _text(name: str, text: str, file: str | None) -> str:
    if file is None:
        if "\\n" in text:
            notice(f"\\n in --{name} is a backslash and an n. For several lines, use --{name}-file.")
        return text
    if text:
        raise ConfigError(f"Give --{name} or --{name}-file, not both.")
    return read_text(file, max_bytes=MAX_BYTES).strip()


def _likely_scorer(solved: Sequence[Example], is_local: bool) -> str:
    solved = list({(example.text, example.output): example for example in solved}.values())  # One file may be both.
    outputs = Counter(example.output for example in solved)
    if all(read_number(output) is not None for output in outputs):
        return "numeric"
    lone = sum(count == 1 for count in outputs.values())
    is_closed = len(outputs) > 1 and lone <= LONE_SHARE * len(solved)
    # A local model can be held to a closed set, which spares it writing JSON by itself.
    if not (is_closed and is_local) and not any(isinstance(example.value, str) for example in solved):
        return "json"
    return "labels" if is_closed else "exact"


def _unescaped(text: str) -> str:
    """New lines are hard to type in a shell, so a backslash and an n make one. Two backslashes make one."""
    return "\\".join(part.replace("\\n", "\n") for part in text.split("\\\\"))


def _scorer(spec: str, solved: Sequence[Example]) -> Scorer:
    if spec == "labels":
        return Labels(output for example in solved for output in example.right_answers)
    built_in = {
        "exact": exact,
        "numeric": numeric,
        "json": json_match,
        "json-overlap": json_overlap,
        "tabmwp": tabmwp_match,
    }
    return built_in.get(spec) or _imported("--scorer", spec, SCORERS)


def build_model(options: ModelOptions, *, is_asked: bool) -> Model:
    kind, _, name = options.model.partition(":")
    if options.batch_prompts and kind in ("hf", "openai"):
        raise ConfigError(f"--batch-prompts goes with --model MODULE:CALLABLE, not with {options.model!r}.")
    if kind == "openai" and name:
        extra_body = request_options(options.extra_body)
        if not is_asked:
            return FunctionModel(str, name, context=options.context)  # It counts tokens alike, and needs no key.
        return Endpoint(
            name,
            base_url=options.base_url,
            concurrency=options.concurrency or 8,
            retries=options.retries,
            timeout=options.timeout,
            context=options.context,
            extra_body=extra_body,
        )
    if options.base_url or options.extra_body:
        flag = "--base-url" if options.base_url else "--extra-body"
        raise ConfigError(f"{flag} goes with --model openai:NAME, not with {options.model!r}.")
    if kind == "hf" and name:
        return LocalModel(name, device=options.device, context=options.context)
    function = _imported("--model", options.model, MODELS)
    return FunctionModel(
        function,
        options.model,
        context=options.context,
        concurrency=options.concurrency or 1,
        batch_size=options.batch_prompts,
    )


def request_options(text: str | None) -> dict[str, Any]:
    """The value of `--extra-body`. An error does not quote it, since it may hold a credential."""
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ConfigError("""--extra-body takes a JSON object, such as '{"seed": 1}'.""")
    return value


def _imported(flag: str, spec: str, others: str) -> Callable[..., Any]:
    forms = f"{flag} takes {others} or MODULE:CALLABLE"
    module, _, name = spec.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *name.split(".")]):
        raise ConfigError(f"{forms}, not {spec!r}.")
    # An installed command does not look in the current folder, as `python` does.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        imported = import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"{forms}, and {spec!r} cannot be imported: {error}.") from None
    try:
        found = attrgetter(name)(imported)
    except AttributeError:
        found = None
    if not callable(found):
        raise ConfigError(f"{forms}, and {module} has no callable named {name!r}.")
    return found
