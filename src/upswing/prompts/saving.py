"""A prompt run on disk. It is all data: opening it executes no code and imports nothing that it names.

config.json             `Settings`
checkpoints/pool-*      the examples and their embeddings
checkpoints/questions-* the splits and their embeddings
checkpoints/last-*      the learner after a round
checkpoints/selector-*  the finished policy, the fixed set and the report
rewards.jsonl           one line for each call: the question's number, its picks and the reward
"""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor

from upswing.base.errors import ConfigError, UpswingWarning
from upswing.base.findings import Finding
from upswing.config.fields import checked, from_json
from upswing.config.prompts import Learning
from upswing.prompts.encoders import Encoder, as_encoder
from upswing.prompts.examples import Example
from upswing.prompts.methods import Methods
from upswing.prompts.policy import SelectionPolicy
from upswing.prompts.pool import Pool
from upswing.prompts.report import Report
from upswing.prompts.selector import Selector
from upswing.prompts.task import Task
from upswing.prompts.templates import Template
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.storage import DamagedError

KIND, JOURNAL = "prompts", "rewards.jsonl"


@dataclass(frozen=True)
class Settings:
    """What a run was started with, besides its data and its reward. `encoder` is None for a callable."""

    shots: int
    seed: int
    zero_shot: bool
    max_calls: int | None
    encoder: str | None
    learning: Learning
    template: Template | None

    def __post_init__(self) -> None:
        values = {
            "shots": checked("shots", self.shots, int, at_least=1),
            "seed": checked("seed", self.seed, int, at_least=0, below=2**63),
            "zero_shot": checked("zero_shot", self.zero_shot, bool),
            "max_calls": checked("max_calls", self.max_calls, int | None, at_least=1),
            "encoder": checked("encoder", self.encoder, str | None),
            "learning": checked("learning", self.learning, Learning),
        }
        vars(self).update(values)

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        with reading(run):
            saved = run.config["settings"]
            template = saved["template"] and from_json(Template, saved["template"])
            return from_json(cls, saved | {"learning": from_json(Learning, saved["learning"]), "template": template})


@contextmanager
def reading(run: RunFolder) -> Iterator[None]:
    """Checkpoints have checksums, so what does not fit them is an edit to the config."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise DamagedError(f"{run.path / CONFIG} is damaged, or does not fit its checkpoints: {error!r}.") from None


def create_run(path: str | PathLike[str], settings: Settings, task: Task, more: Mapping[str, Any]) -> RunFolder:
    run = RunFolder.create(path, KIND, {"settings": dataclasses.asdict(settings), **more})
    run.save(_examples_tree(task.pool.examples, task.pool_vectors), "pool")
    run.save(_examples_tree(task.questions, task.question_vectors) | {"sizes": task.sizes}, "questions")
    return run


def load_task(run: RunFolder) -> Task:
    pool, questions = run.load("pool"), run.load("questions")
    return Task(Pool(_examples(pool)), pool["vectors"], _examples(questions), questions["vectors"], questions["sizes"])


def save_selector(run: RunFolder, methods: Methods, report: Report | None, findings: Sequence[Finding]) -> None:
    tree = {
        "policy": methods.policy.state_dict(),
        "fixed": methods.fixed,
        "report": report and dataclasses.asdict(report),
        "findings": list(map(dataclasses.asdict, findings)),
    }
    run.save(tree, "selector")


def is_finished(run: RunFolder) -> bool:
    return bool(run.checkpoints("selector"))


def load(run_dir: str | PathLike[str], *, encoder: str | Encoder | None = None, device: str = "cpu") -> Selector:
    """The selector that a run saved. `encoder` is needed only if the run's was a callable."""
    run = RunFolder.open(run_dir, KIND)
    settings, pool = Settings.of(run), run.load("pool")
    encoder = run_encoder(run, settings, encoder, device)
    tree = run.load("selector" if is_finished(run) else "last")
    if not is_finished(run):
        message = f"{run.path} stopped early, so this is its policy after round {tree['round']}. Resume it."
        warnings.warn(message, UpswingWarning, stacklevel=2)
    rank, temperature = settings.learning.rank, settings.learning.temperature
    policy = SelectionPolicy(
        pool["vectors"], shots=settings.shots, rank=rank, temperature=temperature, generator=torch.Generator()
    )
    with reading(run):
        policy.load_state_dict(tree["policy"])
    return Selector(
        Pool(_examples(pool)),
        Methods(policy, tree.get("fixed", ()), settings.seed),
        encoder,
        template=settings.template,
        report=Report.from_json(tree["report"]) if tree.get("report") else None,
        findings=[Finding(**finding) for finding in tree["findings"]],
    )


def run_encoder(run: RunFolder, settings: Settings, encoder: str | Encoder | None, device: str) -> Encoder:
    encoder = settings.encoder if encoder is None else encoder
    if encoder is None:
        raise ConfigError(
            f"{run.path} was trained with a callable as its encoder, and a run holds no code. "
            "In Python, pass the same one as encoder=."
        )
    return as_encoder(encoder, device)


def _examples_tree(examples: Sequence[Example], vectors: Tensor) -> dict[str, Any]:
    defaults = {field.name: field.default for field in dataclasses.fields(Example)}
    records = [{name: v for name, v in vars(example).items() if v != defaults[name]} for example in examples]
    return {"examples": records, "vectors": vectors}


def _examples(tree: Mapping[str, Any]) -> list[Example]:
    return [from_json(Example, record) for record in tree["examples"]]
