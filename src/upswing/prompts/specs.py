"""The model, scorer and template that the command's flags describe."""

import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from upswing.base.errors import ConfigError
from upswing.config.prompts import Asking
from upswing.prompts.examples import Example
from upswing.prompts.models.endpoint import BASE_URL, Endpoint
from upswing.prompts.models.function import FunctionModel
from upswing.prompts.models.local import LocalModel
from upswing.prompts.models.protocol import Model
from upswing.prompts.reward import ModelReward
from upswing.prompts.scorers import Labels, Scorer, exact, numeric, read_number
from upswing.prompts.tabmwp import TABMWP_TEMPLATE, is_problem_example, tabmwp_match
from upswing.prompts.templates import Template

CACHE = "answers.sqlite"
MODELS, SCORERS = "hf:NAME, openai:NAME", "auto, exact, numeric, labels, tabmwp"
# Outputs are a closed set of labels when at most this share of them occurs only once.
LONE_SHARE = 0.1


def settled(asking: Asking, solved: Sequence[Example]) -> Asking:
    """`asking` with the choices that depend on the pool and training questions, `solved`, filled in."""
    problems = all(map(is_problem_example, solved))
    template = asking.template or (TABMWP_TEMPLATE if problems else Template()).example
    scorer = asking.scorer if asking.scorer != "auto" else "tabmwp" if problems else _likely_scorer(solved)
    max_tokens = asking.max_tokens or (512 if "{solution}" in template else 64)
    # A resumed run must ask the same server, whatever the environment says by then.
    from_environment = os.environ.get(BASE_URL) if asking.model.startswith("openai:") else None
    return dataclasses.replace(
        asking,
        template=template,
        scorer=scorer,
        max_tokens=max_tokens,
        base_url=asking.base_url or from_environment,
    )


def code_options(asking: Asking) -> list[str]:
    """The options whose value names Python code."""
    is_code = {"model": not asking.model.startswith(("hf:", "openai:")), "scorer": ":" in asking.scorer}
    return [name for name in is_code if is_code[name]]


def build_reward(asking: Asking, solved: Sequence[Example], run_dir: Path) -> ModelReward:
    """The reward for settled options. It imports whatever `code_options` lists."""
    template = Template(_unescaped(asking.template or ""), instruction=asking.instruction)
    scorer = _scorer(asking.scorer, solved)
    return ModelReward(
        _model(asking),
        template=template,
        scorer=scorer,
        max_tokens=asking.max_tokens or 0,
        cache=asking.cache or run_dir / CACHE,
    )


def _likely_scorer(solved: Sequence[Example]) -> str:
    outputs = Counter(example.output for example in solved)
    if all(read_number(output) is not None for output in outputs):
        return "numeric"
    lone = sum(count == 1 for count in outputs.values())
    return "labels" if len(outputs) > 1 and lone <= LONE_SHARE * len(solved) else "exact"


def _unescaped(text: str) -> str:
    """New lines are hard to type in a shell, so a backslash and an n make one. Two backslashes make one."""
    return "\\".join(part.replace("\\n", "\n") for part in text.split("\\\\"))


def _scorer(spec: str, solved: Sequence[Example]) -> Scorer:
    if spec == "labels":
        return Labels(example.output for example in solved)
    built_in = {"exact": exact, "numeric": numeric, "tabmwp": tabmwp_match}
    return built_in.get(spec) or _imported("--scorer", spec, SCORERS)


def _model(asking: Asking) -> Model:
    kind, _, name = asking.model.partition(":")
    if kind == "openai" and name:
        return Endpoint(
            name,
            base_url=asking.base_url,
            concurrency=asking.concurrency,
            retries=asking.retries,
            timeout=asking.timeout,
            context=asking.context,
        )
    if asking.base_url:
        raise ConfigError(f"--base-url goes with --model openai:NAME, not with {asking.model!r}.")
    if kind == "hf" and name:
        return LocalModel(name, device=asking.device, context=asking.context)
    return FunctionModel(_imported("--model", asking.model, MODELS), asking.model, context=asking.context)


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
