"""`upswing prompts`: learn which examples to put in a prompt, and pick them for a question."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional

from upswing.base.errors import ConfigError
from upswing.cli.flags import parse, print_json, required
from upswing.config.fields import option
from upswing.config.prompts import Asking, Job, Learning

if TYPE_CHECKING:
    from upswing.prompts import Selector
    from upswing.runs.folder import RunFolder

ACTIONS = {
    "train": "Learn a selector, and compare it with simpler ones.",
    "select": "Print the examples that a run picks for a question.",
    "resume": "Finish a run that stopped early, without paying for any call twice.",
}


@dataclass(frozen=True)
class Output:
    json: bool = option(False, "End with the result as one line of JSON.")


@dataclass(frozen=True)
class Question:
    run: Annotated[str, Positional] = required("The run folder.")
    text: Annotated[str, Positional] = required("The question.")
    candidates: tuple[int, ...] | None = option(None, "Choose only among these positions in the pool, from 0.")
    prompt: bool = option(False, "Print the whole prompt, in the run's template.")


@dataclass(frozen=True)
class Restart:
    run: Annotated[str, Positional] = required("The run folder.")
    model: str | None = option(None, "The run's MODULE:CALLABLE, if its model was one.")
    scorer: str | None = option(None, "The run's MODULE:CALLABLE, if its scorer was one.")
    base_url: str | None = option(None, "The endpoint, if it has moved.")
    max_tokens: int | None = option(None, "A new limit on an answer.")
    concurrency: int | None = option(None, "A new number of requests at one time.")
    retries: int | None = option(None, "A new number of further tries.")
    timeout: float | None = option(None, "A new time-out in seconds.")


def main(arguments: Sequence[str]) -> int:
    action, *rest = arguments or ["--help"]
    if action in ("-h", "--help"):
        actions = "\n".join(f"  {name:<8}{summary}" for name, summary in ACTIONS.items())
        print(f"usage: upswing prompts ACTION [OPTIONS]\n\n{actions}")
        print("\nSee an action's options with: upswing prompts ACTION --help")
        return 0
    if action not in ACTIONS:
        raise ConfigError(f"{action!r} is not an action of upswing prompts. Choose from: {', '.join(ACTIONS)}.")
    heading = f"upswing prompts {action}", ACTIONS[action], rest
    if action == "train":
        return _train(*parse(*heading, Job, Asking, Learning(), Output()))
    if action == "select":
        return _select(*parse(*heading, Question, Output()))
    restart, output = parse(*heading, Restart, Output())

    from upswing.runs.folder import RunFolder

    changes = {name: value for name, value in vars(restart).items() if name != "run" and value is not None}
    return resume(RunFolder.open(restart.run, "prompts"), changes=changes, json=output.json)


def resume(run: "RunFolder", *, changes: Mapping[str, Any] | None = None, json: bool = False) -> int:
    """Finish a prompt run and print its table."""
    from upswing.prompts.command import go_on

    return _report(go_on(run, changes or {}), run.path, json)


def _train(job: Job, asking: Asking, learning: Learning, output: Output) -> int:
    from upswing.prompts.command import train
    from upswing.runs.folder import fresh_path

    path = Path(job.run_dir) if job.run_dir else fresh_path("prompts")
    return _report(train(job, asking, learning, path), path, output.json)


def _report(selector: "Selector", path: Path, json: bool) -> int:
    report = selector.report
    if report:
        print(report)
    print(f"It is saved in {path}.")
    if json:
        figures = dataclasses.asdict(report) | {"calls": report.calls} if report else {}
        print_json({"run_dir": str(path), **figures, "findings": list(map(dataclasses.asdict, selector.findings))})
    return 0


def _select(question: Question, output: Output) -> int:
    from upswing.prompts import Template, load

    selector = load(question.run)
    shots, template = (
        selector.select(question.text, candidates=question.candidates),
        selector.template or Template(),
    )
    prompt = template.render(question.text, shots)
    if output.json:
        examples = [{"input": shot.input, "output": shot.output} for shot in shots]
        print_json({"method": selector.method, "examples": examples, "prompt": prompt})
    else:
        print(prompt if question.prompt else template.separator.join(map(template.shot, shots)))
    return 0
